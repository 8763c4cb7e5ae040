"""Joins and splits a 16-bit weight and its float32 master, which is stored whole or as an int16 remainder."""

import torch
from torch import Tensor


def rounded(master: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds a master. bfloat16's ties go away from zero, so the remainder fits and both forms agree."""
    if dtype == torch.float16:
        return master.half()
    return ((master.view(torch.int32) + 0x8000) >> 16).short().view(dtype)


def join(weight: Tensor, stored: Tensor) -> Tensor:
    """Returns the master, or the weight where the user has overwritten it so that the two no longer fit."""
    wide = weight.float()
    if stored.dtype == torch.float32:
        return torch.where(rounded(stored, weight.dtype) == weight, stored, wide)
    master = (wide.view(torch.int32) + stored.int()).view(torch.float32)
    return torch.where(master.isnan(), wide, master)  # as from a zeroed weight and a negative remainder


def stored_as(master: Tensor, dtype: torch.dtype) -> Tensor:
    return master if dtype == torch.float32 else master.view(torch.int32).short()
