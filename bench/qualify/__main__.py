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

from bench.qualify import cases, rows, timing
from bench.qualify.worker import Worker

_TEST_SECONDS = 600  # for each run of pytest
_TIMING_SECONDS = 300  # after which only rows with a target start
# tests/conftest.py gives out the marker. The fuzzer is left out, since its many variants are slow to compile.
GPU_TESTS = ["-m", "gpu and not thorough", "tests", "--ignore=tests/fuzz"]


def _pytest(*arguments):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--hypothesis-profile=brief", *arguments]
    try:
        failed = subprocess.run(command, cwd=Path(__file__).parents[2], timeout=_TEST_SECONDS).returncode
    except subprocess.TimeoutExpired:
        return f"unfinished after {_TEST_SECONDS} s"
    return "failed" if failed else "passed"


def run_tests(toy):
    if toy:
        return _pytest("--sample", "tests/planning/test_cuda_graphs.py")
    # Most of the time is Triton's compiler. The tests on NCCL start processes of their own.
    workers = ["-n", str(min(8, os.cpu_count()))] if importlib.util.find_spec("xdist") else []
    outcomes = _pytest(*GPU_TESTS, *workers), _pytest("tests/distributed/test_nccl.py")
    return next((outcome for outcome in outcomes if outcome != "passed"), "passed")


def line(row):
    numbers = "".join(
        f"{row[key]:>11.3g}" if row[key] else " " * 11 for key in ("ours_ms", "theirs_ms", "ratio", "target")
    )
    remarks = " ".join(filter(None, (row["verdict"], row["note"])))
    return f"{row['case']:<24}{row['against']:<30}{numbers}  {remarks}".rstrip()


def is_qualified(report):
    """A target that could not be measured has not been met."""
    verdicts = {row["verdict"] for row in report["rows"]}
    return report["tests"] in ("passed", "not run") and verdicts <= {"met", None}


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.qualify", description=__doc__)
    parser.add_argument(
        "--json", type=Path, default=Path("qualification.json"), help="where to write the figures"
    )
    parser.add_argument(
        "--toy", action="store_true", help="run this code on the CPU, tiny and without targets"
    )
    parser.add_argument("--no-tests", action="store_true", help="only time")
    parser.add_argument("--case", default="", help="time only the cases with this in their name")
    arguments = parser.parse_args()
    chosen = [case for case in cases.all_cases(arguments.toy) if arguments.case.lower() in case.name.lower()]
    if not chosen:
        parser.error(f"no case has {arguments.case!r} in its name.")
    if not (arguments.toy or torch.cuda.is_available()):
        parser.error("torch finds no GPU. --toy runs without one.")
    device, start = torch.device("cpu" if arguments.toy else "cuda"), time.monotonic()

    report = {
        "device": "cpu, toy sizes" if arguments.toy else torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "triton": importlib.util.find_spec("triton") and importlib.import_module("triton").__version__,
        "tests": "not run" if arguments.no_tests else run_tests(arguments.toy),
        "rows": [],
        "methods": {},
    }
    deadline = time.monotonic() + _TIMING_SECONDS
    with Worker() as worker:
        bandwidth = worker.call(timing.copy_bandwidth, device, 2**20 if arguments.toy else 2**30)
        report["copy_bytes_per_second"] = bandwidth
        print(f"\n{report['device']}: {bandwidth / 1e9:.0f} GB/s. Tests: {report['tests']}.")
        print(f"{'case':<24}{'against':<30}{'ours, ms':>11}{'theirs, ms':>11}{'ratio':>11}{'target':>11}")
        for row in rows.measure(chosen, device, bandwidth, deadline, worker):
            row["target"] = None if arguments.toy else row["target"]
            report["rows"].append(row | {"verdict": rows.verdict(row)})
            print(line(report["rows"][-1]), flush=True)
            report["methods"] |= worker.call(timing.chosen_methods, device)
            report["seconds"] = time.monotonic() - start
            arguments.json.write_text(json.dumps(report, indent=1))  # each time, in case the run is cut off
    for shape, choice in report["methods"].items():
        print(f"Newton-Schulz on {shape}: {choice}")
    sys.exit(not is_qualified(report))


if __name__ == "__main__":
    main()
