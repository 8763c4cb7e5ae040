"""Gives the benchmarks their fixtures, and collects the figures that they report."""

import os
import statistics
import time
from pathlib import Path

import pytest
import torch
from torch import nn

from bench import results

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # for the accuracy figures; nothing interpreted is timed

POSITION = pytest.StashKey[int]()


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="the torch device to benchmark; targets are for the CPU")
    parser.addoption("--plots", type=Path, help="a folder to draw plots in")
    parser.addoption("--results", type=Path, help="a folder for the figures; what it has is not run again")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for position, item in enumerate(items):
        item.stash[POSITION] = position
    if folder := config.getoption("--results"):
        items[:] = [item for item in items if not results.path_of(folder, item.nodeid).exists()]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Keeps the figures of a benchmark that passed or missed its target, and none of one that broke."""
    report = yield
    rows = [row for name, row in item.user_properties if name == "row"]
    has_missed = call.excinfo is not None and call.excinfo.errisinstance(AssertionError) and rows
    if call.when == "call" and (report.passed or has_missed):
        missed = call.excinfo.exconly().splitlines()[0] if has_missed else None
        result = results.Result(item.nodeid, item.stash[POSITION], rows, missed)
        report.figures = list(result)  # xdist sends a report's plain attributes to the main process
        if folder := item.config.getoption("--results"):
            results.save(folder, result)
    return report


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.getreports("passed") + terminalreporter.getreports("failed")
    found = [results.Result(*report.figures) for report in reports if hasattr(report, "figures")]
    for name, rows in results.tables_of(found).items():
        terminalreporter.line(f"\n{results.markdown(rows, name)}")


@pytest.fixture
def device(request):
    return torch.device(request.config.getoption("--device"))


@pytest.fixture
def make_params(device):
    def make(shapes, dtype=torch.float32):
        torch.manual_seed(0)
        params = [nn.Parameter(0.02 * torch.randn(shape, dtype=dtype, device=device)) for shape in shapes]
        for param in params:
            param.grad = 0.01 * torch.randn_like(param)
        return params

    return make


@pytest.fixture
def report(record_property):
    """Adds figures, by column, to a row of one of the tables that `page.md.jinja` shows."""
    return lambda table, label, figures: record_property("row", [table, label, figures])


@pytest.fixture
def save_plot(request):
    """Writes a matplotlib figure into the folder of `--plots`, if there is one."""

    def save(figure, name):
        if folder := request.config.getoption("--plots"):
            figure.savefig(folder / f"{name}.png", dpi=90)

    return save


@pytest.fixture
def compare(benchmark, device, report):
    """Times our step and a baseline in alternation, so that both meet the same load on the machine."""

    def finished(step):
        def run():
            step()
            if device.type != "cpu":
                torch.accelerator.synchronize(device)

        return run

    def run_both(row, ours, baseline, *, rounds, at_least=None, work=1, against=None, show=None):
        """Reports our speed, which is the median over rounds of the baseline's time over ours.

        Args:
            row: A table's name and a row's label.
            at_least: The target for the speed.
            work: How much ours does, as a multiple of the baseline's.
            against: The baseline's name, where a table has several.
            show: Turns the speed into the figures to report, in place of the usual ones.
        """
        ours, baseline, baseline_times = finished(ours), finished(baseline), []

        def time_baseline():
            start = time.perf_counter()
            baseline()
            baseline_times.append(time.perf_counter() - start)

        benchmark.pedantic(ours, setup=time_baseline, rounds=rounds, warmup_rounds=1)
        our_times, baseline_times = benchmark.stats.stats.data, baseline_times[-rounds:]
        speed = statistics.median(work * theirs / own for theirs, own in zip(baseline_times, our_times))
        target = at_least if device.type == "cpu" else None
        benchmark.extra_info.update(baseline_seconds=baseline_times, ratio=speed, target=target)
        figures = {"baseline": against} if against else {}
        figures["ours, ms"] = milliseconds(our_times)
        figures["baseline, ms"] = milliseconds(baseline_times)
        figures["speed"] = f"{speed:.2f}×"
        report(*row, show(speed) if show else figures)
        assert target is None or speed >= target, f"missed the target of {target:.3}x with {speed:.3}x"

    return run_both


def milliseconds(seconds):
    median = 1e3 * statistics.median(seconds)
    return f"{median:,.0f}" if median >= 100 else f"{median:.1f}"
