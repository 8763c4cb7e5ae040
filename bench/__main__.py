"""Runs every benchmark, and writes docs/performance.md and its plots from that one run."""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from bench import page, results

ROOT = Path(__file__).parents[1]
RUN = ROOT / "build/bench"
RESULTS, PLOTS, IDENTITY = RUN / "results", RUN / "plots", RUN / "identity.txt"


def start(resumes):
    """Makes the run's folders. A run goes on only with the code and the machine that began it."""
    identity = f"{page.machine()}\n{page.digest_of_the_code(ROOT)}\n"
    if resumes and not IDENTITY.exists():
        sys.exit(f"{RUN} has no run to resume.")
    if resumes and IDENTITY.read_text(encoding="utf-8") != identity:
        sys.exit("The library's code or the machine has changed since that run began. Leave out --resume.")
    if not resumes:
        shutil.rmtree(RUN, ignore_errors=True)
        RESULTS.mkdir(parents=True)
        PLOTS.mkdir()
        IDENTITY.write_text(identity, encoding="utf-8")


def run_pytest(*words, **options):
    command = [sys.executable, "-m", "pytest", "bench", f"--results={RESULTS}", f"--plots={PLOTS}", *words]
    return subprocess.run(command, cwd=ROOT, **options)


def main():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--resume", action="store_true", help="go on with a run that was cut short")
    start(parser.parse_args().resume)

    # Sweeps time nothing, so each core runs its own. The others have the machine to themselves.
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
    run_pytest("-m", "sweep", "-n", "auto", "--dist=worksteal", "--tb=short", env=one_thread)
    run_pytest("-m", "not sweep", "--tb=short", "--benchmark-quiet")
    left = run_pytest("-m", "", "--collect-only", "-q", capture_output=True, text=True)
    if left.returncode != pytest.ExitCode.NO_TESTS_COLLECTED:
        sys.exit(f"The page is unchanged, because these benchmarks broke or were skipped:\n{left.stdout}")

    found = results.load(RESULTS)
    text = page.render(results.tables_of(found), page.machine())
    (ROOT / "docs/performance.md").write_text(text, encoding="utf-8")
    shutil.copytree(PLOTS, ROOT / "docs/plots", dirs_exist_ok=True)
    print("Wrote docs/performance.md and its plots.")
    if missed := sorted(f"{result.name}: {result.missed}" for result in found if result.missed):
        sys.exit("\n".join(["These missed their targets:", *missed]))


if __name__ == "__main__":
    main()
