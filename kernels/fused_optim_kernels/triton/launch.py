"""Compiles and launches kernels, for every other module here."""

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..interface import Launch
from .floats import INTERPRETED

# Without fused multiply-adds, a GPU rounds as the interpreter and the other backends do.
_COMPILE_OPTIONS = {"enable_fp_fusion": False}

Kernel = Callable[..., object]
"""This launches a compiled kernel. It takes the number of programs, and then the kernel's arguments."""


class Target(NamedTuple):
    """A Target is the GPU that Triton compiles for."""

    maker: str  # "cuda", "hip" or "interpreter"
    capability: int  # NVIDIA's, as in sm_90. Otherwise 0.
    warp_size: int

    @property
    def is_hopper_or_later(self) -> bool:
        """Counts only data-centre chips: sm_120's tensor cores read from registers, as sm_80's do."""
        return 90 <= self.capability < 120


def _launching_on(device: torch.device) -> AbstractContextManager[object]:
    """Makes `device` current, since Triton launches on the current device, and not on the tensors'."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


@functools.cache
def target_of(device: torch.device) -> Target:
    if INTERPRETED:
        return Target("interpreter", 0, 32)
    with _launching_on(device):
        target = triton.runtime.driver.active.get_current_target()
    return Target(target.backend, target.arch if target.backend == "cuda" else 0, target.warp_size)


class _CompiledKernel:
    """This launches a compiled kernel on its device's current stream, with little work for the host."""

    def __init__(self, kernel: Any, device: torch.device):
        """Loads the kernel. `device` must be the current one."""
        self._kernel, self._device, self._driver = kernel, device, triton.runtime.driver.active
        self._launcher, self._index = kernel.run, self._driver.get_current_device()
        self._heading = kernel.function, kernel.packed_metadata, None, None, None  # the last three: no hooks

    def _needs_tritons_launch(self) -> bool:
        is_profiled = getattr(triton.knobs.runtime.launch_enter_hook, "calls", True)
        return bool(is_profiled or self._driver.get_current_device() != self._index)

    def __call__(self, programs: int, *arguments: Any) -> None:
        if self._needs_tritons_launch():
            with _launching_on(self._device):
                self._kernel[programs, 1, 1](*arguments)
        else:
            stream = self._driver.get_current_stream(self._index)
            self._launcher(programs, 1, 1, stream, *self._heading, *arguments)

    def with_encoded_descriptors(self, programs: int, arguments: Sequence[Any]) -> Launch | None:
        """Returns a launch that encodes its TMA descriptors once, where Triton's does so every time.

        Triton wraps its C launcher in a function that encodes them. This notes what that wrapper passes on.
        It returns `None` if there is no such wrapper.
        """
        wrapper: Any = getattr(self._launcher, "launch", None)
        in_c = inspect.isfunction(wrapper) and inspect.getclosurevars(wrapper).nonlocals.get("launcher")
        metadata = self._kernel.metadata
        if not in_c or not getattr(metadata, "tensordesc_meta", None):
            return None
        if metadata.global_scratch_size or metadata.profile_scratch_size:  # which each launch allocates
            return None
        from triton.backends.nvidia.driver import wrap_handle_tensordesc

        noted, spy = list[tuple[Any, ...]](), copy.copy(self._launcher)
        signature = self._kernel.src.signature
        spy.launch = wrap_handle_tensordesc(
            lambda *got: noted.append(got), signature, metadata.tensordesc_meta
        )
        with _launching_on(self._device):
            spy(programs, 1, 1, 0, *self._heading, *arguments)
        after_stream = noted[0][4:]

        def launch() -> None:
            if self._needs_tritons_launch():
                self(programs, *arguments)
            else:
                in_c(programs, 1, 1, self._driver.get_current_stream(self._index), *after_stream)

        return launch


def compiled(
    function: Any,
    device: torch.device,
    arguments: Sequence[Any],
    registers: int | None = None,
    **options: int,
) -> Kernel:
    """Returns a kernel that launches on `device`'s current stream, without Triton's dispatch.

    That dispatch takes ten times as long as the launch. But it is also what notices another dtype, alignment
    or constant, so later arguments must match these. A dtype stands for an aligned tensor.

    Without a cap on `registers`, NVIDIA's assembler spills a few to fit one more program on a multiprocessor.
    """
    if INTERPRETED:
        return lambda programs, *given: function[programs, 1, 1](*given)
    if registers and target_of(device).maker == "cuda":
        options["maxnreg"] = registers
    with _launching_on(device):
        return _CompiledKernel(function.warmup(*arguments, grid=(1,), **options, **_COMPILE_OPTIONS), device)


def bound(
    function: Any, device: torch.device, programs: int, arguments: Sequence[Any], **options: Any
) -> Launch:
    """Returns a launch that can be repeated."""
    kernel = compiled(function, device, arguments, **options)
    encoded = (
        kernel.with_encoded_descriptors(programs, arguments) if isinstance(kernel, _CompiledKernel) else None
    )
    return encoded or functools.partial(kernel, programs, *arguments)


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
