"""What every launch shares."""

import functools
from contextlib import AbstractContextManager, nullcontext

import torch
import triton

from .codecs import INTERPRETED

# Without fused multiply-adds, a GPU rounds as the interpreter and the other backends do.
COMPILE_OPTIONS = {"enable_fp_fusion": False}


def launching_on(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the current device, which need not be the tensors'."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


@functools.cache
def warp_size(device: torch.device) -> int:
    """It is 64 on AMD's data-centre cards. The device must be the current one."""
    return 32 if INTERPRETED else int(triton.runtime.driver.active.get_current_target().warp_size)
