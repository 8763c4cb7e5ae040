"""Trains the small GPT through a planted spike and a planted NaN, and plots its norms."""

import math
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from ..diagnostics.plot_norms import new_figure, plot_norms
from ..engine.norms import Norms
from ..muon import Muon
from .model import GPT
from .text import load_text
from .training import CONTEXT, MAX_NORM, default_device, gradients, held_out_loss

FEWEST_STEPS = 40  # the median needs some norms before the spike comes
LAYER = "blocks.1.mlp.1.weight"


def train_through(model: GPT, text: Tensor, steps: int, faults: Mapping[int, float]) -> list[Norms]:
    """Trains and returns each step's norms. `faults` maps a step to a factor for `LAYER`'s gradient."""
    optimizer = Muon(model, lr=1e-2, max_grad_norm=MAX_NORM, skip_above_median=5, track_norms=True)
    records = []
    for step in gradients(model, optimizer, text, steps, "fused_optim.Muon"):
        if step in faults and (grad := model.get_parameter(LAYER).grad) is not None:
            grad *= faults[step]
        optimizer.step()
        records.append(norms := optimizer.norms())
        if norms.skipped and (names := optimizer.nonfinite_gradients()):
            print(f"\nStep {step} was skipped: a NaN or an infinity in {', '.join(names)}.")
        elif norms.skipped:
            name = max(norms, key=lambda name: norms[name].gradient)
            print(f"\nStep {step} was skipped: a gradient norm of {norms[name].gradient:.3g} in {name}.")
    return records


def run_faults(steps: int, path: Path) -> None:
    try:
        new_figure().savefig(path)  # which fails now, if it would after the training
    except (ImportError, OSError, ValueError) as error:
        raise SystemExit(f"--plot cannot write {path}: {error}") from error
    training, held_out = load_text()
    spike, nan = steps // 2, 3 * steps // 4
    print(f"Planting a spike at step {spike} and a NaN at step {nan}, in the gradient of {LAYER}.")
    torch.manual_seed(0)
    model = GPT(CONTEXT).to(default_device())
    plot_norms(train_through(model, training, steps, {spike: 3000, nan: math.nan})).savefig(path)
    print(f"The held-out loss is {held_out_loss(model, held_out):.4f}. The plot is in {path}.")
