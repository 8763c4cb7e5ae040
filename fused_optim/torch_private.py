"""Every use of a private torch API."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from torch import Tensor
from torch._C._dynamo.guards import TensorGuards
from torch._compile import _disable_dynamo
from torch.optim import Optimizer

F = TypeVar("F", bound=Callable[..., Any])

WRAPPED_MODULE_NAMES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
"""Where `torch.compile`, activation checkpointing and FSDP1 keep the module that they wrap."""

FLAT_PARAMETER_NAME = "_flat_param"
"""FSDP1 replaces a module's parameters with one vector of this name."""


def never_compiled(function: F) -> F:
    """`torch.compiler.disable`, without importing Dynamo (and so Triton) until the first call."""
    return cast(F, _disable_dynamo(function))


def has_own_dispatch(kind: type[Tensor]) -> bool:
    """Whether a tensor class, such as DTensor, may keep its values somewhere other than `data_ptr()`."""
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def metadata_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A check that as many other tensors match these in all but their addresses and values.

    It compares class, device, dtype, shape, strides and lazy views, eight times as fast as Python
    can. It may say no for other reasons, such as a tensor given twice.
    """
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def run_load_pre_hooks(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    for hook in optimizer._optimizer_load_state_dict_pre_hooks.values():
        result = hook(optimizer, state_dict)
        state_dict = state_dict if result is None else result
    return state_dict


def run_load_post_hooks(optimizer: Optimizer) -> None:
    for hook in optimizer._optimizer_load_state_dict_post_hooks.values():
        hook(optimizer)
