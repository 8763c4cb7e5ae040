"""The held-out loss in each precision mode, beside float32's."""

import functools
import statistics

import pytest
import torch

from bench import modes
from bench.modes import Mode
from bench.sweep import SEEDS
from bench.training import STEPS, held_out_losses
from fused_optim import AdamW, Muon

LEARNING_RATES = {AdamW: 3e-3, Muon: 1e-2}
SMALL_LR = 2e-5  # bfloat16 drops a step of this size from any weight above 0.008
FLOAT32, NEAREST = Mode(torch.float32), Mode(torch.bfloat16, "nearest")
# Remainders give the bits of a float32 master, so they need no runs of their own.
MODES = [mode for mode in modes.MODES if mode not in (FLOAT32, Mode(torch.bfloat16, "remainder"))]


@functools.cache
def held_out_loss(kind, mode, seed, lr, device):
    return held_out_losses(kind, mode, seed, lr, device)[STEPS]


@pytest.fixture
def excess(report, device):
    """How far a mode's mean loss is above float32's."""

    def measure(kind, mode, lr, seeds):
        ours, theirs = ([held_out_loss(kind, m, seed, lr, device) for seed in seeds] for m in (mode, FLOAT32))
        above = statistics.mean(ours) / statistics.mean(theirs) - 1
        report("mode losses", str(mode), {f"{kind.__name__}, lr {lr:g}": f"{above:+.2%}"})
        return above

    return measure


@pytest.mark.sweep
@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize("kind", [AdamW, Muon])
def test_loss(excess, kind, mode):
    assert abs(excess(kind, mode, LEARNING_RATES[kind], SEEDS)) <= 0.01 or mode == NEAREST


@pytest.mark.sweep
@pytest.mark.parametrize("mode", [mode for mode in MODES if mode.dtype == torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", [AdamW, Muon])
def test_small_lr(excess, kind, mode):
    above = excess(kind, mode, SMALL_LR, SEEDS[:1])
    assert above > 0.1 if mode == NEAREST else abs(above) <= 0.01
