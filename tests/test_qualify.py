import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bench.qualify import contenders
from bench.qualify.__main__ import is_missed
from tests.support.reference import relative_error
from tests.support.targets import CPU


def test_the_gpu_qualification_runs_at_toy_size(tmp_path):
    command = [sys.executable, "-m", "bench.qualify", "--toy", "--json", tmp_path / "report.json"]
    run = subprocess.run(
        command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, text=True, check=True
    )
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["tests"] == "passed"
    timed = {row["against"] for row in report["rows"] if row["ratio"]}
    assert timed >= {"copy bandwidth", "torch fused", "torch.optim.Muon", "compiled, batched"}
    assert all(row["against"] in run.stdout for row in report["rows"])


@pytest.mark.parametrize(("ratio", "missed"), [(2.1, False), (1.9, True), (None, True)])
def test_a_target_that_was_not_measured_is_missed(ratio, missed):
    assert is_missed({"ratio": ratio, "target": 2.0}) == missed


@pytest.mark.parametrize("rival", ["torch", "batched"])
def test_the_rivals_do_the_work_of_our_muon(rival):
    def change(build):
        torch.manual_seed(0)
        param = CPU.param(2, 48, 16)
        start = param.detach().clone()
        build(param)
        return param.detach() - start

    def batched(param):
        def keeping(update):
            return lambda weights, *rest: (update(weights, *rest), param.data.copy_(weights))

        contenders._batched_muon([param], contenders._newton_schulz, keeping)()

    theirs = change(batched if rival == "batched" else lambda param: contenders.torch_muon([param])())
    assert relative_error(theirs, change(lambda param: contenders.our_muon([param])())) < 0.06  # bfloat16
