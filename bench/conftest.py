"""Times our step and a baseline in alternation, so that both meet the same load on the machine."""

import os
import statistics
import time
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from torch import nn

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # for the accuracy figures; nothing interpreted is timed

_tables = defaultdict(list)


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="the torch device to benchmark; targets are for the CPU")
    parser.addoption("--plots", type=Path, help="a folder to draw plots in")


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
def report(request):
    """Adds a row of figures, by column, to a table at the end of the run."""
    return lambda figures: _tables[tuple(figures)].append((request.node.name, *figures.values()))


@pytest.fixture
def compare(benchmark, device, report):
    """Records the median over rounds of the baseline's time over ours, and holds it to a target."""

    def finished(step):
        def run():
            step()
            if device.type != "cpu":
                torch.accelerator.synchronize(device)

        return run

    def run_both(ours, baseline, *, rounds, at_least=None, work=1):
        """`work` is how much ours does, as a multiple of the baseline's."""
        ours, baseline, baseline_times = finished(ours), finished(baseline), []

        def time_baseline():
            start = time.perf_counter()
            baseline()
            baseline_times.append(time.perf_counter() - start)

        benchmark.pedantic(ours, setup=time_baseline, rounds=rounds, warmup_rounds=1)
        our_times, baseline_times = benchmark.stats.stats.data, baseline_times[-rounds:]
        ratios = [work * theirs / own for theirs, own in zip(baseline_times, our_times)]
        low, ratio, high = statistics.quantiles(ratios, n=4, method="inclusive")
        target = at_least if device.type == "cpu" else None
        benchmark.extra_info.update(baseline_seconds=baseline_times, ratio=ratio, target=target)
        report(
            {
                "ours, ms": f"{1e3 * statistics.median(our_times):.1f}",
                "baseline, ms": f"{1e3 * statistics.median(baseline_times):.1f}",
                "ratio": f"{ratio:.3g}",
                "quartiles": f"{low:.3g} to {high:.3g}",
                "target": f"{target or '':.3}",
            }
        )
        assert target is None or ratio >= target, f"missed the target of {target:.3}x with {ratio:.3}x"

    return run_both


def pytest_terminal_summary(terminalreporter):
    for columns, rows in _tables.items():
        terminalreporter.section(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
        for name, *figures in [("case", *columns), *rows]:
            terminalreporter.line(f"{name:<56}" + "".join(f"{figure:>19}" for figure in figures))
