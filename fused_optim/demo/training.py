"""Holds the training loop that every run of the demo shares."""

import sys
import time
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from .model import GPT
from .text import sample_windows

CONTEXT, _BATCH = 64, 24
MAX_NORM = 1.0


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def gradients(model: GPT, optimizer: Optimizer, text: Tensor, steps: int, label: str) -> Iterator[int]:
    """Yields each step's number once its gradients are there. The caller steps."""
    warm_up, (context, _) = max(1, steps // 10), model.positions.shape
    schedule = LambdaLR(optimizer, lambda t: min((t + 1) / warm_up, 1, 2 - 2 * t / steps))
    batches = torch.Generator().manual_seed(1)
    for step in _with_progress_bar(label, steps):
        model(sample_windows(text, _BATCH, context + 1, batches).to(model.positions.device)).backward()
        yield step
        schedule.step()
        optimizer.zero_grad()


@torch.no_grad()
def held_out_loss(model: GPT, text: Tensor) -> float:
    windows = sample_windows(text, 512, len(model.positions) + 1, torch.Generator().manual_seed(0))
    return float(model(windows.to(model.positions.device)))


def _with_progress_bar(label: str, total: int, width: int = 30) -> Iterator[int]:
    start = time.perf_counter()
    for done in range(1, total + 1):
        yield done - 1
        # A log gets the finished bar alone.
        if sys.stderr.isatty() or done == total:
            bar = f"[{'#' * (width * done // total):<{width}}] {done}/{total}"
            line = f"{label:<20}{bar} {time.perf_counter() - start:4.0f} s"
            print(line, end="\n" if done == total else "\r", file=sys.stderr, flush=True)
