"""What the guard against non-finite gradients costs a step that measures no norm, on GPT-2 small's shapes."""

import pytest
import torch

from bench import shapes
from bench.modes import MODES
from fused_optim import AdamW, Muon

AT_LEAST = 1 / 1.03


def with_and_without(optimizer):
    """Both step the same tensors, since their places in memory change a step's time by more than 3%."""

    def step(skip_nonfinite):
        optimizer.skip_nonfinite = skip_nonfinite
        optimizer.step()

    return lambda: step(None), lambda: step(False)


def added(speed):
    return {"the check for NaNs adds": f"{1 / speed - 1:+.1%}"}


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_adamw(compare, make_params, mode):
    optimizer = AdamW(make_params(shapes.gpt2(), mode.dtype), **mode.options)
    compare(
        ("guard", f"AdamW: {mode}"), *with_and_without(optimizer), rounds=61, at_least=AT_LEAST, show=added
    )


@pytest.mark.parametrize("algorithm", ["Muon", "NorMuon"])
def test_muon(compare, make_params, algorithm):
    optimizer = Muon(make_params(shapes.gpt2_matrices()[:4], torch.bfloat16), algorithm=algorithm.lower())
    row = "guard", f"{algorithm}: bfloat16"
    compare(row, *with_and_without(optimizer), rounds=21, at_least=AT_LEAST, show=added)
