import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

SCRIPT = Path(__file__).parents[1] / "examples" / "train_moe.py"


def losses(ranks, folder):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        f"--nproc-per-node={ranks}",
        SCRIPT,
    ]
    command += ["--checkpoints", folder, "--steps=12", "--save-every=4"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr[-4000:]
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss ([\d.]+)", run.stdout)}


@pytest.mark.skipif(0 < torch.cuda.device_count() < 4, reason="needs no GPU, or four")
def test_the_moe_example_learns_and_resumes(tmp_path):
    unbroken = losses(4, tmp_path)
    assert unbroken[12] < unbroken[4] < 5.5  # ln 256 is 5.55
    for step in (8, 12):
        shutil.rmtree(tmp_path / f"step-{step:08}")
    assert losses(4, tmp_path) == {step: unbroken[step] for step in (8, 12)}
