"""The benchmarks' own machinery: the sweep, the tables, and the page that they fill."""

import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from bench import page, results
from bench.results import Result
from bench.sweep import sweep, tune

ROOT = Path(__file__).parents[2]


def valley_at(best):
    return lambda lr: math.log2(lr / best) ** 2


@pytest.mark.parametrize("best", [2**-7, 0.5, 1, 2**5])
def test_a_sweep_goes_on_until_the_best_rate_is_inside(best):
    losses = sweep(valley_at(best), start=1, factor=2)
    assert min(losses, key=losses.get) == best
    assert list(losses) == sorted(losses)
    assert {best / 2, best * 2} <= set(losses)


def test_a_sweep_walks_down_from_rates_that_diverge():
    losses = sweep(lambda lr: math.nan if lr > 0.1 else valley_at(2**-5)(lr), start=1, factor=2)
    assert min(losses, key=losses.get) == 2**-5


def test_a_sweep_without_a_minimum_raises():
    with pytest.raises(RuntimeError, match="still at the edge"):
        sweep(lambda lr: -lr, start=1, factor=2)


def test_tuning_reports_every_seed_at_the_best_rate():
    tuned = tune(lambda seed, lr: seed + valley_at(4)(lr) * (3 if lr > 4 else 1), start=1, factor=2)
    assert list(tuned.figures.values()) == ["4", "1.000", "0.000 to 2.000", "+1.000", "+3.000"]


def test_benchmarks_share_a_row_but_never_a_cell():
    speed = Result("speed", 1, [["modes", "b", {"speed": 2}], ["modes", "c", {"speed": 3}]], None)
    size = Result("size", 0, [["modes", "b", {"bytes": 8}]], None)
    table = results.markdown(results.tables_of([speed, size])["modes"], "mode")
    assert table.splitlines() == [
        "| mode | bytes | speed |",
        "|---|---|---|",
        "| b | 8 | 2 |",
        "| c |  | 3 |",
    ]
    with pytest.raises(ValueError, match="again"):
        results.tables_of([size, size])


def tables_in(text):
    return re.findall(r'{{ table\("([^"]+)"', text)


def test_the_page_shows_each_table_exactly_once():
    tables = {name: {"row": {"column": f"<{name}>"}} for name in tables_in(page.TEMPLATE.read_text())}
    text = page.render(tables, "a machine")
    assert all(text.count(f"<{name}>") == 1 for name in tables)
    with pytest.raises(ValueError, match="does not show the tables"):
        page.render(tables | {"another": {}}, "a machine")
    with pytest.raises(ValueError, match="no benchmark reports it"):
        page.render({}, "a machine")


def test_the_published_page_has_the_templates_text():
    parts = re.split(r"{{.*?}}", page.TEMPLATE.read_text())
    pattern = r"(?:(?:\|.*\|\n)+\|.*\||.*)".join(map(re.escape, parts))
    assert re.fullmatch(pattern, (ROOT / "docs/performance.md").read_text()), "Run python -m bench."


def test_the_readme_repeats_only_the_pages_figures():
    section = (ROOT / "README.md").read_text().split("## Figures")[1].split("\n## ")[0]
    figures = re.findall(r"\d+\.\d+×?", section)
    published = re.findall(r"\d+\.\d+×?", (ROOT / "docs/performance.md").read_text())
    assert figures
    assert set(figures) <= set(published)


TOYS = """
def test_passes(report):
    report("toys", "passes", {"figure": 1})

def test_misses(report):
    report("toys", "misses", {"figure": 2})
    assert False, "too slow"

def test_breaks(report):
    report("toys", "breaks", {"figure": 3})
    raise RuntimeError
"""


@pytest.mark.e2e
def test_a_run_keeps_missed_targets_and_repeats_only_what_broke(tmp_path):
    (tmp_path / "test_toys.py").write_text(TOYS)
    command = [sys.executable, "-m", "pytest", "-p", "bench.conftest", f"--results={tmp_path}"]
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(ROOT)}, "text": True}
    first = subprocess.run([*command, "-n1"], capture_output=True, **options).stdout  # as the sweeps run
    second = subprocess.run(command, capture_output=True, **options).stdout
    assert "2 failed, 1 passed" in first
    assert "| passes | 1 |\n| misses | 2 |\n" in first
    assert "1 failed in" in second
    missed = {result.name.split("::")[1]: result.missed for result in results.load(tmp_path)}
    assert missed == {"test_passes": None, "test_misses": "AssertionError: too slow"}
