"""Trains the same small GPT, on the same batches, with each optimizer."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fused_optim_kernels import select_backend

from ..adamw import AdamW
from ..muon import Muon
from .model import GPT
from .text import load_text
from .training import CONTEXT, MAX_NORM, default_device, gradients, held_out_loss

_ADAMW: dict[str, Any] = {"lr": 3e-3, "betas": (0.9, 0.95), "weight_decay": 0.1}


class _Contender(NamedTuple):
    """A _Contender is one of the optimizers that the demo compares."""

    name: str
    is_ours: bool
    build: Callable[[nn.Module], torch.optim.Optimizer]


_CONTENDERS = (
    _Contender("fused_optim.AdamW", True, lambda m: AdamW(m.parameters(), **_ADAMW, max_grad_norm=MAX_NORM)),
    _Contender("fused_optim.Muon", True, lambda m: Muon(m, lr=1e-2, max_grad_norm=MAX_NORM)),
    _Contender("torch.optim.AdamW", False, lambda m: torch.optim.AdamW(m.parameters(), **_ADAMW, fused=True)),
)


def run_demo(steps: int) -> None:
    device = default_device()
    training, held_out = load_text()
    print(f"Training a byte-level GPT on {len(training) / 1e6:.1f} MB of Python's library, on {device}.")

    lines = [f"\n{'optimizer':<20}{'held-out loss':>14}{'step, with clipping':>22}   backend"]
    for contender in _CONTENDERS:
        torch.manual_seed(0)
        model = GPT(CONTEXT).to(device)
        step_seconds = _train(model, contender, training, steps, device)
        loss = held_out_loss(model, held_out)
        backend = select_backend(device).name if contender.is_ours else "torch, fused"
        lines.append(f"{contender.name:<20}{loss:>14.4f}{step_seconds * 1e3:>19.2f} ms   {backend}")
    print("\n".join(lines))


def _train(model: GPT, contender: _Contender, text: Tensor, steps: int, device: torch.device) -> float:
    """Returns the median time of clipping and stepping."""
    optimizer, seconds = contender.build(model), []
    for _ in gradients(model, optimizer, text, steps, contender.name):
        start = _now(device)
        if not contender.is_ours:
            nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        seconds.append(_now(device) - start)
    return statistics.median(seconds)


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
