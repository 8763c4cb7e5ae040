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
def _target(device: torch.device) -> tuple[str, int]:
    """Its maker's backend, and its warp size. The device must be the current one."""
    if INTERPRETED:
        return "interpreter", 32
    target = triton.runtime.driver.active.get_current_target()
    return target.backend, target.warp_size


def warp_size(device: torch.device) -> int:
    return _target(device)[1]


def register_budget(device: torch.device, registers: int | None) -> dict[str, int]:
    """Without one, NVIDIA's assembler spills a few registers to fit one more program on a multiprocessor."""
    return {"maxnreg": registers} if registers and _target(device)[0] == "cuda" else {}
