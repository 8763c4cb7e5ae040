"""Qualifies a GPU, offline: `python -m bench.qualify`. It runs the GPU tests, and then the timings."""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

from bench.qualify import cases, timing

_TEST_SECONDS, _ALL_SECONDS = 240, 420  # after which nothing new starts
_ON_A_GPU = "triton-cuda or test_graphs or test_check or waits_for_a_gpu"
_TESTS = ["tests/test_check.py", "tests/kernels", "tests/optimizers", "tests/precision"]


def run_tests(toy):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--hypothesis-profile=brief"]
    command += ["tests/optimizers/test_graphs.py"] if toy else ["-k", _ON_A_GPU, *_TESTS]
    if not toy and importlib.util.find_spec("xdist"):  # most of the time is Triton's compiler
        command += ["-n", str(min(8, os.cpu_count()))]
    try:
        failed = subprocess.run(command, cwd=Path(__file__).parents[2], timeout=_TEST_SECONDS).returncode
    except subprocess.TimeoutExpired:
        return f"unfinished after {_TEST_SECONDS} s"
    return "failed" if failed else "passed"


def is_missed(row):
    return row["target"] is not None and not (row["ratio"] or 0) >= row["target"]


def line(row):
    numbers = "".join(
        f"{row[key]:>11.3g}" if row[key] else " " * 11 for key in ("ours_ms", "theirs_ms", "ratio", "target")
    )
    return (
        f"{row['case']:<24}{row['against']:<30}{numbers}  {'MISSED ' * is_missed(row)}{row['note']}".rstrip()
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.qualify", description=__doc__)
    parser.add_argument(
        "--json", type=Path, default=Path("qualification.json"), help="where to write the figures"
    )
    parser.add_argument(
        "--toy", action="store_true", help="run this code on the CPU, tiny and without targets"
    )
    parser.add_argument("--no-tests", action="store_true", help="only time")
    arguments = parser.parse_args()
    if not (arguments.toy or torch.cuda.is_available()):
        parser.error("torch finds no GPU. --toy runs without one.")
    device, start = torch.device("cpu" if arguments.toy else "cuda"), time.monotonic()

    report = {
        "device": "cpu, toy sizes" if arguments.toy else torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "triton": importlib.util.find_spec("triton") and importlib.import_module("triton").__version__,
        "tests": "not run" if arguments.no_tests else run_tests(arguments.toy),
        "copy_bytes_per_second": timing.copy_bandwidth(device, 2**20 if arguments.toy else 2**30),
        "rows": [],
    }
    print(
        f"\n{report['device']}: {report['copy_bytes_per_second'] / 1e9:.0f} GB/s. Tests: {report['tests']}."
    )
    print(f"{'case':<24}{'against':<30}{'ours, ms':>11}{'theirs, ms':>11}{'ratio':>11}{'target':>11}")
    for case in cases.all_cases(arguments.toy):
        for row in timing.rows_of(case, device, report["copy_bytes_per_second"], start + _ALL_SECONDS):
            report["rows"].append(row | {"target": None} if arguments.toy else row)
            print(line(report["rows"][-1]), flush=True)
            report["seconds"] = time.monotonic() - start
            arguments.json.write_text(json.dumps(report, indent=1))  # each time, in case the run is cut off
    sys.exit(report["tests"] not in ("passed", "not run") or any(map(is_missed, report["rows"])))


if __name__ == "__main__":
    main()
