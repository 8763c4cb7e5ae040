"""Where a parameter's gradient is."""

from collections.abc import Iterable, Sequence
from itertools import repeat
from operator import attrgetter, is_not
from typing import Any

from torch import Tensor

from . import dtensor


def gradient_of(param: Tensor) -> Any:
    """Megatron's `main_grad` comes first. It is never set to `None`, so a frozen parameter's is stale."""
    main_grad = getattr(param, "main_grad", None)
    return param.grad if main_grad is None or not param.requires_grad else main_grad


def gradients_of(params: Sequence[Tensor]) -> list[Any]:
    """`gradient_of` each, without a Python call for any unless there is a `main_grad`."""
    has_main = any(map(is_not, map(getattr, params, repeat("main_grad"), repeat(None)), repeat(None)))
    return list(map(gradient_of if has_main else attrgetter("grad"), params))


def zero_main_grads(params: Iterable[Tensor]) -> None:
    """In place: they are views of a buffer that the trainer accumulates into."""
    for param in params:
        if (grad := gradient_of(param)) is not param.grad:
            dtensor.local(grad).detach().zero_()
