"""Decides, on the device, whether a step's gradient norm is a spike."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

WINDOW = 32
"""The median is taken over this many norms. Spikes count too, or a lasting rise would stop the run."""


def recent_norms(saved: Sequence[float]) -> Tensor | None:
    """Returns the window of saved norms, oldest first. A norm that has not been seen yet is infinite."""
    if not saved:
        return None
    return torch.tensor([*[math.inf] * WINDOW, *saved][-WINDOW:], dtype=torch.float64, device="cpu")


def saved_norms(recent: Tensor | None) -> Sequence[float]:
    return () if recent is None else list(filter(math.isfinite, recent.tolist())) or ()


def judge(sum_squares: Tensor, limit: float | None, factor: float | None, recent: Tensor | None) -> Tensor:
    """Returns `sum_squares`, or infinity for a spike. With a `factor`, the norm joins `recent`."""
    norm = sum_squares.sqrt()
    is_spike = norm > (limit or math.inf)
    if factor:
        assert recent is not None
        is_spike = is_spike | ((recent * factor < norm).sum() > WINDOW // 2)  # a median, without a sort
        counts = (norm > 0) & (norm < math.inf)
        recent.copy_(torch.where(counts, torch.cat([recent[1:], norm[None]]), recent))
    return torch.where(is_spike, math.inf, sum_squares)
