"""These are the kernels behind `fused_optim`. They know tensors, not optimizers, and are not public."""

import functools
import importlib.util

import torch

from .cpu import CpuBackend, library
from .eager import EagerBackend
from .interface import Backend
from .introspection import warn


def select_backend(device: torch.device, name: str | None = None) -> Backend:
    """Returns the named backend, or the fastest for the device. Raises if the named one cannot run there."""
    name = name or _default_name(device)
    if name == "eager":
        return EagerBackend()
    if name == "cpu" and device.type != "cpu":
        raise RuntimeError(
            f"backend='cpu' cannot update tensors on {device}. Leave backend out, so that each device gets "
            "its own."
        )
    if reason := _why_missing(name, device):
        raise RuntimeError(f"backend={name!r} is not available: {reason}.")
    if name == "cpu":
        return CpuBackend()
    from .triton import TritonBackend  # importing Triton takes a second

    return TritonBackend(device)


def _why_missing(name: str, device: torch.device) -> str | None:
    return library.why_missing() if name == "cpu" else _why_no_triton(device)


@functools.cache
def _why_no_triton(device: torch.device) -> str | None:
    if not importlib.util.find_spec("triton"):
        return "Triton is not installed"
    from .triton.launch import why_unusable

    return why_unusable(device) if device.type == "cuda" else None


def _default_name(device: torch.device) -> str:
    name = {"cpu": "cpu", "cuda": "triton"}.get(device.type)
    reason = _why_missing(name, device) if name else "it has no kernels for that device"
    if name and not reason:
        return name
    _warn_of_eager(device.type, reason)
    return "eager"


@functools.cache  # so that it comes once
def _warn_of_eager(device_type: str, reason: str) -> None:
    warn(
        f"fused_optim is using its slower eager backend on {device_type}: {reason}. "
        "Pass backend='eager' to accept that without this warning."
    )
