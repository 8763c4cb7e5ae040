"""Finds a parameter's gradient, and checks that it fits the parameter."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from . import dtensor, memory


def gradient_of(param: Tensor) -> Any:
    """Returns `main_grad`, or else `grad`. A frozen parameter's `main_grad` is stale, and is ignored."""
    main_grad = getattr(param, "main_grad", None)  # a framework sets it, and never resets it to `None`
    return param.grad if main_grad is None or not param.requires_grad else main_grad


def is_covered(param: Any) -> bool:
    """Returns whether a step on several ranks covers the parameter on this one."""
    if is_lazy(param) or (dtensor.is_dtensor(param) and param.device_mesh.get_coordinate() is None):
        return False
    return bool(param.requires_grad or gradient_of(param) is not None)


def zero_main_grads(params: Iterable[Tensor]) -> None:
    """Zeroes each `main_grad` in place, since it is a view of a buffer that the trainer accumulates into."""
    for param in params:
        if (grad := gradient_of(param)) is not param.grad:
            dtensor.local(grad).detach().zero_()


def check_gradient(name: str, param: Tensor, grad: Tensor | None) -> None:
    if grad is None:
        return
    memory.check_addressable(f"{name}: the gradient", grad, param.device)
    if grad.shape != param.shape or grad.is_complex() != param.is_complex():
        raise RuntimeError(
            f"{name}: the gradient has shape {tuple(grad.shape)} and dtype {grad.dtype}, but the "
            f"parameter has {tuple(param.shape)} and {param.dtype}."
        )
