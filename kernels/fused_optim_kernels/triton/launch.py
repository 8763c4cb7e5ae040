"""Compiles and launches kernels, for every other module here."""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..interface import Launch
from .floats import INTERPRETED

# Without fused multiply-adds, a GPU rounds as the interpreter and the other backends do.
COMPILE_OPTIONS = {"enable_fp_fusion": False}


class Target(NamedTuple):
    """A Target is the GPU that Triton compiles for."""

    maker: str  # "cuda", "hip" or "interpreter"
    capability: int  # NVIDIA's, as in sm_90. Otherwise 0.
    warp_size: int

    @property
    def is_hopper_or_later(self) -> bool:
        """Counts only data-centre chips: sm_120's tensor cores read from registers, as sm_80's do."""
        return 90 <= self.capability < 120


def launching_on(device: torch.device) -> AbstractContextManager[object]:
    """Makes `device` current, since Triton launches on the current device, and not on the tensors'."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


@functools.cache
def target_of(device: torch.device) -> Target:
    if INTERPRETED:
        return Target("interpreter", 0, 32)
    with launching_on(device):
        target = triton.runtime.driver.active.get_current_target()
    return Target(target.backend, target.arch if target.backend == "cuda" else 0, target.warp_size)


def compiled(
    function: Any,
    device: torch.device,
    arguments: Sequence[Any],
    registers: int | None = None,
    **options: int,
) -> Any:
    """Returns a kernel to launch as `kernel[programs, 1, 1](*arguments)`, without Triton's dispatch.

    That dispatch takes ten times as long as the launch. But it is also what notices another dtype, alignment
    or constant, so later arguments must match these. A dtype stands for an aligned tensor.

    Without a cap on `registers`, NVIDIA's assembler spills a few to fit one more program on a multiprocessor.
    """
    if INTERPRETED:
        return function
    if registers and target_of(device).maker == "cuda":
        options["maxnreg"] = registers
    with launching_on(device):
        return function.warmup(*arguments, grid=(1,), **options, **COMPILE_OPTIONS)


def bound(
    function: Any, device: torch.device, programs: int, arguments: Sequence[Any], **options: Any
) -> Launch:
    """Returns a launch that can be repeated while `device` is the current one."""
    with launching_on(device):
        return functools.partial(compiled(function, device, arguments, **options)[programs, 1, 1], *arguments)


@triton.jit
def _probe(flag: tl.tensor) -> None:
    tl.store(flag, 1)


def why_unusable(device: torch.device) -> str | None:
    """Compiles and loads a kernel, which takes a C compiler, Python's headers and a GPU that Triton knows."""
    if INTERPRETED:
        return None
    try:
        bound(_probe, device, 1, [torch.int32])
    except Exception as error:  # each cause has a class of its own, and they differ between releases
        cause = " ".join(str(error).split())[:300].rstrip(".")
        return (
            f"Triton cannot run a kernel here ({type(error).__name__}: {cause}). It needs a C compiler "
            "on the PATH or in CC, Python's headers, and a GPU that it supports"
        )
    return None
