"""This tells a step inside the backward pass whether that pass started from a scaled loss.

Nothing in a loss shows that torch's `GradScaler` has scaled it, and no optimizer hears of that before its
`step()`. So `GradScaler.scale` is wrapped here, to mark its results as `DynamicLossScaler` marks its own.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, TypeVar, cast
from weakref import WeakSet

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from ..common import torch_private

T = TypeVar("T")


@dataclass(eq=False)
class _ScaledPass:
    """This stands for one backward pass from a scaled loss. It lives as long as that pass, which holds it."""

    number: int
    thread: int  # that scaled the loss

    def __call__(self) -> None:
        with _lock:
            _passes.discard(self)


_passes: WeakSet[_ScaledPass] = WeakSet()
_blocks: set[object] = set()
_lock = threading.Lock()


def marked(scaled: T) -> T:
    """Returns a scaled loss, or several, with a hook that notes when a backward pass starts from it."""
    if torch.compiler.is_compiling():
        return scaled
    if isinstance(scaled, map):
        return cast(T, map(marked, scaled))
    for loss in torch_private.nested_tensors(scaled):
        if loss.requires_grad:
            loss.register_hook(partial(_note_pass, threading.get_ident()))
    return scaled


def _note_pass(thread: int, _: Tensor) -> None:
    if _blocks:
        started = _ScaledPass(torch_private.backward_pass_id(), thread)
        torch_private.call_after_backward_pass(started)
        with _lock:
            _passes.add(started)


def is_running(thread: int) -> bool:
    """Returns whether a scaled pass is giving a gradient to the block that `thread` has opened."""
    if not _passes:
        return False
    number = torch_private.backward_pass_id()
    with _lock:  # The pass of a reentrant checkpoint has another number, and is known by its thread.
        return any(one.number == number or one.thread == thread for one in _passes)


@contextmanager
def watching() -> Iterator[None]:
    """Opens a block in which scaled passes are noted. Outside all blocks, the marks do nothing."""
    _wrap_scale(GradScaler)  # for any subclass that is new
    _blocks.add(block := object())
    try:
        yield
    finally:
        _blocks.discard(block)


def _wrap_scale(kind: Any) -> None:
    scale = vars(kind).get("scale")
    if scale and not hasattr(scale, "marks_its_results"):

        @wraps(scale)
        def marking(scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
            scaled = scale(scaler, *args, **kwargs)
            return marked(scaled) if scaler.is_enabled() else scaled

        vars(marking)["marks_its_results"] = True
        kind.scale = marking
    for subclass in kind.__subclasses__():
        _wrap_scale(subclass)


_wrap_scale(GradScaler)  # now, since a loss may be scaled before the first block opens
