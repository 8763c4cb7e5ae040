import math
import subprocess
import sys

import pytest

pytestmark = pytest.mark.e2e


def demo(*arguments):
    command = [sys.executable, "-m", "fused_optim", "demo", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_all_three_optimizers_learn_and_the_two_adamws_agree():
    result = demo("--steps", "20")
    rows = {line.split()[0]: line.split()[1:] for line in result.stdout.splitlines()[-3:]}
    losses = {name: float(row[0]) for name, row in rows.items()}
    assert max(losses.values()) < 0.6 * math.log(256)  # guessing scores log(256)
    assert losses["fused_optim.AdamW"] == pytest.approx(losses["torch.optim.AdamW"], abs=1e-3)
    assert rows["fused_optim.Muon"][-1] in ("cpu", "triton")
    assert result.stderr.count("20/20") == 3


def test_a_bad_step_count_is_refused():
    result = demo("--steps", "0")
    assert result.returncode == 2
    assert "--steps: must be a whole number above 0" in result.stderr
