"""Where a parameter's gradient is."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from . import shards


def gradient_of(param: Tensor) -> Any:
    """Megatron's `main_grad` comes first. It is never set to `None`, so a frozen parameter's is stale."""
    main_grad = getattr(param, "main_grad", None)
    return param.grad if main_grad is None or not param.requires_grad else main_grad


def zero_main_grads(params: Iterable[Tensor]) -> None:
    """In place: they are views of a buffer that the trainer accumulates into."""
    for param in params:
        if (grad := gradient_of(param)) is not param.grad:
            shards.local(grad).detach().zero_()
