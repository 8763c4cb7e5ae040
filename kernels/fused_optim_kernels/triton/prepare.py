"""Computes the step scalars in one launch. eager/prepare.py is the specification."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import Control
from ..rule import Rule
from . import constants as c
from .launch import Kernel, compiled
from .rules import of_options

_BLOCK = 128


@triton.jit
def _power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    # libdevice's pow does not run in the interpreter. In float64 this is exact enough.
    return tl.where(base == 0, 0.0, tl.exp(exponent * tl.log(tl.where(base == 0, 1.0, base))))


@triton.jit(do_not_specialize=["sum_squares", "param_count", "skip_nonfinite", "opens_step"])
def _prepare(
    group_scalars: tl.tensor,
    groups: tl.tensor,
    steps: tl.tensor,
    sum_squares: tl.tensor,
    step_scalars: tl.tensor,
    skips: tl.tensor,
    param_count: tl.int64,
    max_norm: tl.float64,
    skip_nonfinite: tl.int32,
    opens_step: tl.int32,
    BLOCK: tl.constexpr,
    RULES: tl.constexpr,
    FINGERPRINT: tl.constexpr,
) -> None:
    param_index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = param_index < param_count
    group = tl.load(groups + param_index, inside, other=-1)
    scalars = group_scalars + tl.maximum(group, 0) * c.GROUP_SCALARS
    is_taken = inside

    grad_scale = tl.load(scalars + c.GROUP_GRAD_FACTOR)
    if sum_squares is not None:
        norm = tl.sqrt(tl.load(sum_squares))
        if max_norm < float("inf"):
            clip = tl.full((), max_norm, tl.float64) / (norm + tl.full((), c.CLIP_EPS, tl.float64))
            grad_scale *= tl.where(clip > 1, 1.0, clip)  # not `minimum`, which would drop a NaN
        if skip_nonfinite != 0:
            # The interpreter mistypes a scalar comparison.
            is_taken &= tl.broadcast_to(norm, (BLOCK,)) < float("inf")

    active = is_taken & (group >= 0)
    count = tl.load(steps + param_index, inside, other=0) + active.to(tl.float32)
    out = step_scalars + param_index * c.STEP_SCALARS
    clock = tl.load(out + c.CLOCK, inside, other=0) + is_taken.to(tl.float64)
    was_nonfinite = tl.maximum(
        tl.load(out + c.IS_NONFINITE, inside, other=0), tl.load(out + c.WAS_NONFINITE, inside, other=0)
    )
    # The first parameter's lane counts the step.
    counts, skips = (param_index == 0) & (tl.full((BLOCK,), opens_step, tl.int32) != 0), skips + param_index
    was_skipped = (tl.load(skips + c.LATEST_SKIP, counts, other=0) != 0).to(tl.float64)
    earlier = tl.load(skips + c.EARLIER_SKIPS, counts, other=0) + was_skipped
    streak = (tl.load(skips + c.SKIP_STREAK, counts, other=0) + 1) * was_skipped
    # The compiler may let several warps load a count. None may find it already advanced.
    tl.debug_barrier()
    tl.store(steps + param_index, count, inside)
    tl.store(out + c.CLOCK, clock, inside)
    tl.store(out + c.IS_NONFINITE, 0.0, inside)
    tl.store(out + c.WAS_NONFINITE, was_nonfinite, inside)
    tl.store(skips + c.EARLIER_SKIPS, earlier, counts)
    tl.store(skips + c.SKIP_STREAK, streak, counts)
    tl.store(skips + c.LATEST_SKIP, 1 - is_taken.to(tl.float64), counts)

    # The counts are stored first. Held in registers through the float64 arithmetic below, they would spill.
    step = tl.maximum(count, 1.0).to(tl.float64)
    lr = tl.load(scalars + c.GROUP_LR)
    beta1 = tl.load(scalars + c.GROUP_BETA1)
    beta2 = tl.load(scalars + c.GROUP_BETA2)
    debias = tl.load(scalars + c.GROUP_DEBIAS)
    decay = tl.load(scalars + c.GROUP_WEIGHT_DECAY) * (1 - tl.load(out + c.IS_UNDECAYED, inside, other=0))
    tl.store(out + c.ACTIVE, active.to(tl.float64), inside)
    tl.store(out + c.GRAD_SCALE, grad_scale, inside)
    tl.store(out + c.DECAY, 1 - lr * decay, inside)
    tl.store(out + c.STEP_SIZE, lr / (1 - debias * _power(beta1, step)), inside)
    tl.store(out + c.BETA1, beta1, inside)
    tl.store(out + c.ONE_MINUS_BETA1, 1 - beta1, inside)
    tl.store(out + c.BETA2, beta2, inside)
    tl.store(out + c.ONE_MINUS_BETA2, 1 - beta2, inside)
    tl.store(out + c.ROOT_DEBIAS2, 1 / tl.sqrt(1 - debias * _power(beta2, step)), inside)
    tl.store(out + c.EPS, tl.maximum(tl.load(scalars + c.GROUP_EPS), c.SMALLEST_EPS), inside)
    tl.store(out + c.NESTEROV, tl.load(scalars + c.GROUP_NESTEROV), inside)
    tl.store(out + c.CAUTIOUS, tl.load(scalars + c.GROUP_CAUTIOUS), inside)
    tl.store(out + c.LR, lr, inside)
    tl.store(out + c.ONE_MINUS_EMA_DECAY, 1 - tl.load(scalars + c.GROUP_EMA_DECAY), inside)
    if RULES is not None:
        RULES(scalars, step, out, inside)


@functools.cache
def _kernel(has_norm: bool, rules: tuple[Rule, ...], device: torch.device) -> tuple[Kernel, tuple[Any, ...]]:
    wide, constants = torch.float64, (_BLOCK, of_options(rules) if rules else None, c.FINGERPRINT)
    tensors = wide, torch.int64, torch.float32, wide if has_norm else None, wide, wide
    return compiled(_prepare, device, (*tensors, 0, 0.0, 0, 0, *constants)), constants


def prepare(control: Control, step_scalars: Tensor) -> None:
    param_count = control.groups.numel()
    kernel, constants = _kernel(control.sum_squares is not None, control.rules, step_scalars.device)
    kernel(
        -(-param_count // _BLOCK),
        control.group_scalars,
        control.groups,
        control.steps,
        control.sum_squares,
        step_scalars,
        control.skips,
        param_count,
        float(control.max_norm),
        int(control.skip_nonfinite),
        int(control.opens_step),
        *constants,
    )
