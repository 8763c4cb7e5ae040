"""A 16-bit weight and its float32 master, which is stored whole or as the int16 that bfloat16 leaves over."""

import torch
from torch import Tensor


def rounded(master: Tensor, dtype: torch.dtype) -> Tensor:
    """bfloat16's ties go away from zero, so that the remainder fits, and both forms give the same weight."""
    if dtype == torch.float16:
        return master.half()
    return ((master.view(torch.int32) + 0x8000) >> 16).short().view(dtype)


def join(weight: Tensor, stored: Tensor) -> Tensor:
    """The master, or the weight where the user has overwritten it so that the two no longer fit."""
    wide = weight.float()
    if stored.dtype == torch.float32:
        return torch.where(rounded(stored, weight.dtype) == weight, stored, wide)
    master = (wide.view(torch.int32) + stored.int()).view(torch.float32)
    return torch.where(master.isnan(), wide, master)  # as from a zeroed weight and a negative remainder


def stored_as(master: Tensor, dtype: torch.dtype) -> Tensor:
    return master if dtype == torch.float32 else master.view(torch.int32).short()
