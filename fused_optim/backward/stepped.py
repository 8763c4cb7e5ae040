"""Keeps the rest of a backward pass from reading a weight that has already been stepped.

Autograd notices that for a tensor that it has saved, but not for one that a checkpointed region reads again
without a gradient. Every gradient before that region would then be wrong.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, cast

from torch import Tensor, nn

from ..common import torch_private

_GET_GRAD = cast(Any, Tensor.grad).__get__
_names: dict[int, str] = {}
_is_allowed = ContextVar("is_allowed", default=False)


class SteppedParameter(nn.Parameter):
    """A plain parameter has this class from its update until the block ends. Its metadata can be read."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = nn.Parameter.__torch_function__(function, types, args, kwargs or {})
        is_harmless = _is_allowed.get() or function == _GET_GRAD
        if not is_harmless and torch_private.is_in_backward():
            given = torch_private.nested_tensors((args, kwargs))
            names = [_names[id(tensor)] for tensor in given if id(tensor) in _names]
            if names and torch_private.nested_tensors(result):
                raise RuntimeError(
                    f"{names[0]} was read in the backward pass after step_in_backward() had updated it. A "
                    "weight that checkpointed regions share needs use_reentrant=False. One that a region or "
                    "a hook reads without a gradient must be given to it as a copy."
                )
        return result


def guard(param: Tensor, name: str) -> None:
    if type(param) is nn.Parameter:
        param.__class__, _names[id(param)] = SteppedParameter, name


def release(params: Iterable[Tensor]) -> None:
    for param in params:
        if _names.pop(id(param), None) is not None:
            param.__class__ = nn.Parameter


@contextmanager
def allowing_reads() -> Iterator[None]:
    token = _is_allowed.set(True)
    try:
        yield
    finally:
        _is_allowed.reset(token)
