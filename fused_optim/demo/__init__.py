"""Trains the same small GPT, on the same batches, with each optimizer."""

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fused_optim_kernels import select_backend

from ..adamw import AdamW
from ..muon import Muon
from .model import GPT
from .text import load_text, sample_windows

_CONTEXT, _BATCH = 64, 24
_MAX_NORM = 1.0
_ADAMW: dict[str, Any] = {"lr": 3e-3, "betas": (0.9, 0.95), "weight_decay": 0.1}


class _Contender(NamedTuple):
    """One of the optimizers that the demo compares."""

    name: str
    is_ours: bool
    build: Callable[[nn.Module], torch.optim.Optimizer]


_CONTENDERS = (
    _Contender("fused_optim.AdamW", True, lambda m: AdamW(m.parameters(), **_ADAMW, max_grad_norm=_MAX_NORM)),
    _Contender("fused_optim.Muon", True, lambda m: Muon(m, lr=1e-2, max_grad_norm=_MAX_NORM)),
    _Contender("torch.optim.AdamW", False, lambda m: torch.optim.AdamW(m.parameters(), **_ADAMW, fused=True)),
)


def run_demo(steps: int) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    training, held_out = load_text()
    test_windows = sample_windows(held_out, 512, _CONTEXT + 1, torch.Generator().manual_seed(0)).to(device)
    print(f"Training a byte-level GPT on {len(training) / 1e6:.1f} MB of Python's library, on {device}.")

    lines = [f"\n{'optimizer':<20}{'held-out loss':>14}{'step, with clipping':>22}   backend"]
    for contender in _CONTENDERS:
        torch.manual_seed(0)
        model = GPT(_CONTEXT).to(device)
        step_seconds = _train(model, contender, training, steps, device)
        with torch.no_grad():
            loss = model(test_windows).item()
        backend = select_backend(device).name if contender.is_ours else "torch, fused"
        lines.append(f"{contender.name:<20}{loss:>14.4f}{step_seconds * 1e3:>19.2f} ms   {backend}")
    print("\n".join(lines))


def _train(model: GPT, contender: _Contender, text: Tensor, steps: int, device: torch.device) -> float:
    """Returns the median time of clipping and stepping."""
    optimizer = contender.build(model)
    warm_up = max(1, steps // 10)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda t: min((t + 1) / warm_up, 1, 2 - 2 * t / steps)
    )
    batches, seconds = torch.Generator().manual_seed(1), []
    for _ in _with_progress_bar(contender.name, steps):
        model(sample_windows(text, _BATCH, _CONTEXT + 1, batches).to(device)).backward()
        start = _now(device)
        if not contender.is_ours:
            nn.utils.clip_grad_norm_(model.parameters(), _MAX_NORM)
        optimizer.step()
        seconds.append(_now(device) - start)
        schedule.step()
        optimizer.zero_grad()
    return statistics.median(seconds)


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _with_progress_bar(label: str, total: int, width: int = 30) -> Iterator[None]:
    start = time.perf_counter()
    for done in range(1, total + 1):
        yield
        # A log gets the finished bar alone.
        if sys.stderr.isatty() or done == total:
            bar = f"[{'#' * (width * done // total):<{width}}] {done}/{total}"
            end = "\n" if done == total else "\r"
            print(
                f"{label:<20}{bar} {time.perf_counter() - start:4.0f} s", end=end, file=sys.stderr, flush=True
            )
