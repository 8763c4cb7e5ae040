"""The prologue of a step, in one launch. eager/prepare.py is its specification."""

import triton
import triton.language as tl
from torch import Tensor

from ..interface import Control
from . import constants as c
from .launch import COMPILE_OPTIONS, launching_on

_BLOCK = 128


@triton.jit
def _power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    # libdevice's pow does not run in the interpreter. In float64 this is exact enough.
    return tl.where(base == 0, 0.0, tl.exp(exponent * tl.log(tl.where(base == 0, 1.0, base))))


@triton.jit(do_not_specialize=["owners", "skip_nonfinite"])
def _prepare(
    group_options: tl.tensor,
    groups: tl.tensor,
    steps: tl.tensor,
    sum_squares: tl.tensor,
    coefficients: tl.tensor,
    owners: tl.int64,
    max_norm: tl.float64,
    skip_nonfinite: tl.int32,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    owner = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = owner < owners
    group = tl.load(groups + owner, inside, other=-1)
    option = group_options + tl.maximum(group, 0) * c.OPTIONS
    active = group >= 0

    grad_scale = tl.load(option + c.OPTION_GRAD_FACTOR)
    if sum_squares is not None:
        norm = tl.sqrt(tl.load(sum_squares))
        if max_norm < float("inf"):
            clip = tl.full((), max_norm, tl.float64) / (norm + tl.full((), c.CLIP_EPS, tl.float64))
            grad_scale *= tl.where(clip > 1, 1.0, clip)  # not `minimum`, which would drop a NaN
        if skip_nonfinite != 0:
            active &= tl.broadcast_to(norm, (BLOCK,)) < float("inf")  # the interpreter mistypes a scalar one

    count = tl.load(steps + owner, inside, other=0) + active.to(tl.float32)
    step = tl.maximum(count, 1.0).to(tl.float64)

    lr = tl.load(option + c.OPTION_LR)
    beta1 = tl.load(option + c.OPTION_BETA1)
    beta2 = tl.load(option + c.OPTION_BETA2)
    debias = tl.load(option + c.OPTION_DEBIAS)
    out = coefficients + owner * c.COEFFICIENTS
    tl.store(out + c.ACTIVE, active.to(tl.float64), inside)
    tl.store(out + c.STEP, step, inside)
    tl.store(out + c.GRAD_SCALE, grad_scale, inside)
    tl.store(out + c.DECAY, 1 - lr * tl.load(option + c.OPTION_WEIGHT_DECAY), inside)
    tl.store(out + c.STEP_SIZE, lr / (1 - debias * _power(beta1, step)), inside)
    tl.store(out + c.BETA1, beta1, inside)
    tl.store(out + c.ONE_MINUS_BETA1, 1 - beta1, inside)
    tl.store(out + c.BETA2, beta2, inside)
    tl.store(out + c.ONE_MINUS_BETA2, 1 - beta2, inside)
    tl.store(out + c.ROOT_DEBIAS2, 1 / tl.sqrt(1 - debias * _power(beta2, step)), inside)
    tl.store(out + c.EPS, tl.maximum(tl.load(option + c.OPTION_EPS), c.SMALLEST_EPS), inside)
    tl.store(out + c.NESTEROV, tl.load(option + c.OPTION_NESTEROV), inside)
    tl.store(out + c.CAUTIOUS, tl.load(option + c.OPTION_CAUTIOUS), inside)
    # The compiler may let several warps load a count. None may find it already advanced.
    tl.debug_barrier()
    tl.store(steps + owner, count, inside)


def prepare(control: Control, coefficients: Tensor) -> None:
    owners = len(control.groups)
    with launching_on(coefficients.device):
        _prepare[(triton.cdiv(owners, _BLOCK),)](
            control.options,
            control.groups,
            control.steps,
            control.sum_squares,
            coefficients,
            owners,
            control.max_norm,
            int(control.skip_nonfinite),
            BLOCK=_BLOCK,
            COLUMNS=c.FINGERPRINT,
            **COMPILE_OPTIONS,
        )
