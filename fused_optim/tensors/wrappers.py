"""Unwraps tensor subclasses that only hold an ordinary tensor, as torchao's float8 weights do under FSDP2."""

import contextlib
from typing import Any

from torch import Tensor

from ..common import torch_private

_INNER_NAMES: dict[type, str] = {}  # of the classes that parameters have had


def inner(tensor: Any) -> Any:
    """Returns the tensor inside a known wrapper. Any other value is returned as it is."""
    name = _INNER_NAMES.get(type(tensor))
    return tensor if name is None else getattr(tensor, name)


def are_any_in(kinds: set[type]) -> bool:
    return not kinds.isdisjoint(_INNER_NAMES)


def learn(tensor: Tensor) -> None:
    """Records the tensor's class as a wrapper, if it holds just one tensor with its own layout."""
    if type(tensor) in _INNER_NAMES or not torch_private.has_own_dispatch(type(tensor)):
        return
    layout = tensor.shape, tensor.stride(), tensor.dtype, tensor.device
    alike = {
        held.data_ptr(): name
        for name, held in reversed(torch_private.tensors_in(tensor).items())
        if not torch_private.has_own_dispatch(type(held))
        and (held.shape, held.stride(), held.dtype, held.device) == layout
    }
    if len(alike) == 1:
        (_INNER_NAMES[type(tensor)],) = alike.values()


def check_transparent(name: str, tensor: Tensor) -> None:
    """Raises if a wrapper scales or masks the tensor that it holds, which then is not the weight."""
    if (held := inner(tensor)) is tensor or held.is_meta:
        return
    with contextlib.suppress(NotImplementedError, TypeError):
        if not (tensor.ne(held) & ~held.isnan()).any():
            return
    raise RuntimeError(
        f"{name} is a {type(tensor).__name__}, whose values differ from those of the tensor that it wraps, "
        "so it cannot be updated. Use a plain tensor."
    )
