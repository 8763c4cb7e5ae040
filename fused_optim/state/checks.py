"""A parameter that a plan covers, and the checks that its gradient and state fit it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_optim_kernels.table import Operand

from ..algorithms.base import Rule
from ..common.errors import blaming
from ..tensors import dtensor, memory
from ..tensors.memory import Layout
from .precision import MASTER_KEY, Precision, scales_key, underflows
from .store import Entry, block_count, why_unfit


class Member(NamedTuple):
    param: Tensor
    name: str
    position: int  # among all the optimizer's parameters
    group: int
    rule: Rule
    noise_id: int
    replicas: int = 1  # how many ranks update each element, and so would count it in the norm


def check_gradient(name: str, param: Tensor, grad: Tensor | None) -> None:
    if grad is None:
        return
    memory.check_addressable(f"{name}: the gradient", grad, param.device)
    if grad.shape != param.shape or grad.is_complex() != param.is_complex():
        raise RuntimeError(
            f"{name}: the gradient has shape {tuple(grad.shape)} and dtype {grad.dtype}, but the "
            f"parameter has {tuple(param.shape)} and {param.dtype}."
        )


def state_keys(member: Member, precision: Precision) -> dict[str, Operand | None]:
    """The state that the kernels use, in their order. Scales are no operand, and follow their moment."""
    keys: dict[str, Operand | None] = {}
    for key, operand in member.rule.state.items():
        keys |= {key: operand, scales_key(key): None} if precision.is_coded else {key: operand}
    return keys | ({MASTER_KEY: Operand.MASTER} if precision.master_dtype(member.param) else {})


def check_state(member: Member, entry: Entry, template: Tensor, precision: Precision) -> None:
    """`template` lies on the ranks as the moments must."""
    with blaming(member.name):
        precision.check(member.param)
    keys, device = state_keys(member, precision), dtensor.local(template).device
    shaped = [key for key, operand in keys.items() if operand is not None]
    if problem := why_unfit(entry, template, shaped):
        raise unfit(member, problem)
    for key in keys:
        if problem := _why_unusable(key, entry.get(key), key in shaped, template, precision):
            raise unfit(member, problem)
        memory.check_writable(f"{member.name}: {key}", dtensor.local(entry[key]), device, [entry[key].dtype])


def _why_unusable(
    key: str, value: Any, is_shaped: bool, template: Tensor, precision: Precision
) -> str | None:
    if not is_shaped:
        wanted = Layout((block_count(template),), (1,), torch.uint8)
        fits = isinstance(value, Tensor) and Layout.of(value) == wanted
        return None if fits else f"{key} must be a contiguous uint8 tensor of shape {wanted.shape}."
    if not dtensor.same_elements(value, template):
        return f"{key} is not sharded as the parameter is."
    if key == MASTER_KEY or precision.is_coded:
        dtype = precision.master_dtype(template) if key == MASTER_KEY else torch.int8
        if value.dtype != dtype:
            return f"{key} has dtype {value.dtype}, but must have {dtype}."
        return (
            None
            if key == MASTER_KEY or dtensor.local(value).is_contiguous()
            else f"{key} must be contiguous."
        )
    if value.dtype not in memory.DTYPES or value.is_complex() != template.is_complex():
        return f"{key} has dtype {value.dtype}, but the parameter has {template.dtype}."
    return f"{key} is {value.dtype}, in which moments underflow." if underflows(value.dtype) else None


def unfit(member: Member, problem: str) -> RuntimeError:
    return RuntimeError(
        f"{member.name}: {problem} If the parameter or its options were meant to change, "
        "`del optimizer.state[parameter]` starts its state again."
    )
