"""The arithmetic of each pass, on one block. eager/passes.py is its specification."""

import triton
import triton.language as tl

from . import constants as c
from .floats import decode, load, mix, random_bits, round_stochastically, store
from .int8 import load_coded, store_coded
from .masters import load_weight, store_weight


@triton.jit
def row_constants(
    row: tl.tensor, coefficients: tl.tensor, row_sum: tl.tensor, PASS: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tuple:
    """What stays the same along a row, in the order in which `run_block` unpacks it."""
    REAL: tl.constexpr = tl.dtype(FORMAT.real)
    eps = tl.load(coefficients + c.EPS)
    if PASS == c.PACK:
        norm = tl.sqrt(tl.load(row_sum))
        scale = FORMAT.matrix_scale / tl.where(norm < eps, eps, norm)
    else:
        gain = tl.load(row + c.GAIN).to(tl.float64, bitcast=True)
        scale = tl.load(coefficients + c.STEP_SIZE) * gain / FORMAT.matrix_scale
    step = tl.load(coefficients + c.STEP).to(tl.uint32)
    return (
        tl.load(coefficients + c.GRAD_SCALE).to(REAL),
        tl.load(coefficients + c.BETA1).to(REAL),
        tl.load(coefficients + c.ONE_MINUS_BETA1).to(REAL),
        tl.load(coefficients + c.BETA2).to(REAL),
        tl.load(coefficients + c.ONE_MINUS_BETA2).to(REAL),
        tl.load(coefficients + c.ROOT_DEBIAS2).to(REAL),
        eps.to(REAL),
        tl.load(coefficients + c.DECAY).to(REAL),
        scale.to(REAL),
        tl.load(coefficients + c.NESTEROV) != 0,
        tl.load(coefficients + c.CAUTIOUS) != 0,
        mix(mix(tl.load(row + c.NOISE_ID).to(tl.uint32)) + step),
    )


@triton.jit
def _adam_direction(
    first: tl.tensor, second: tl.tensor, root_debias2: tl.tensor, eps: tl.tensor
) -> tl.tensor:
    if first.dtype == tl.float64:
        return first / (tl.sqrt(second) * root_debias2 + eps)
    else:
        # Plain float32 `sqrt` and `/` are approximate on a GPU, and the root flushes subnormals.
        return tl.div_rn(first, tl.sqrt_rn(second) * root_debias2 + eps)


@triton.jit
def _load_moment(
    at: tl.tuple, scales: tl.tuple, mask: tl.tensor, OPERAND: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tensor:
    REAL: tl.constexpr = tl.dtype(FORMAT.real)
    if FORMAT.coded:
        return load_coded(at[OPERAND], scales[OPERAND - c.FIRST], mask, OPERAND, FORMAT).to(REAL)
    else:
        return load(at[OPERAND], mask, REAL)


@triton.jit
def _store_moment(
    at: tl.tuple,
    scales: tl.tuple,
    value: tl.tensor,
    noise: tl.tensor,
    mask: tl.tensor,
    OPERAND: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    if FORMAT.coded:
        store_coded(at[OPERAND], scales[OPERAND - c.FIRST], value, noise, mask, OPERAND, FORMAT)
    else:
        half = noise if OPERAND == c.FIRST else noise >> 16
        tl.store(at[OPERAND], round_stochastically(value, half, at[OPERAND].dtype.element_ty), mask)


@triton.jit
def _descended(
    weight: tl.tensor, update: tl.tensor, decay: tl.tensor, cautious: tl.tensor, step_size: tl.tensor
) -> tl.tensor:
    return weight * tl.where(weight * update < 0, tl.where(cautious, 1.0, decay), decay) - update * step_size


@triton.jit
def run_block(
    at: tl.tuple,
    scales: tl.tuple,
    position: tl.tensor,
    mask: tl.tensor,
    constants: tl.tuple,
    squares: tl.tensor,
    PASS: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """`at` has each operand's pointers, and `scales` each 8-bit moment's.

    Returns `squares` plus the pass's own, if it has any.
    """
    REAL: tl.constexpr = tl.dtype(FORMAT.real)
    grad_scale, beta1, rest1, beta2, rest2, root_debias2, eps, decay, scale, nesterov, cautious, key = (
        constants
    )
    noise = random_bits(key, position)

    if PASS == c.SUM_SQUARES:
        wide = load(at[c.GRAD], mask, tl.float64)
        squares += wide * wide
    elif PASS == c.ADAMW:
        # Every load comes before the first store, so that all are in flight together.
        grad = load(at[c.GRAD], mask, REAL) * grad_scale
        first = _load_moment(at, scales, mask, c.FIRST, FORMAT) * beta1 + grad * rest1
        second = _load_moment(at, scales, mask, c.SECOND, FORMAT) * beta2 + grad * rest2 * grad
        weight = load_weight(at, mask, FORMAT)
        peak = second
        if FORMAT.used[c.PEAK]:
            peak = _load_moment(at, scales, mask, c.PEAK, FORMAT)
            peak = tl.where(peak > second, peak, second)
            _store_moment(at, scales, peak, noise, mask, c.PEAK, FORMAT)
        _store_moment(at, scales, first, noise, mask, c.FIRST, FORMAT)
        _store_moment(at, scales, second, noise, mask, c.SECOND, FORMAT)
        update = _adam_direction(first, peak, root_debias2, eps)
        store_weight(at, _descended(weight, update, decay, cautious, scale), noise, mask, FORMAT)
    elif PASS == c.APPLY:
        weight, update = load_weight(at, mask, FORMAT), load(at[c.MATRIX], mask, REAL)
        store_weight(at, _descended(weight, update, decay, cautious, scale), noise, mask, FORMAT)
    else:
        grad = load(at[c.GRAD], mask, REAL) * grad_scale
        momentum = _load_moment(at, scales, mask, c.FIRST, FORMAT)
        if PASS == c.AVERAGE:
            _store_moment(at, scales, momentum * beta1 + grad * rest1, noise, mask, c.FIRST, FORMAT)
        elif PASS == c.MOMENTUM and not FORMAT.coded:
            # Both passes use the momentum as stored, so that the norm is that of the packed matrix.
            stored = round_stochastically(
                momentum * beta1 + grad * rest1, noise, at[c.FIRST].dtype.element_ty
            )
            tl.store(at[c.FIRST], stored, mask)
            momentum = decode(stored, REAL)
        direction = tl.where(nesterov, momentum * beta1 + grad * rest1, momentum)
        if PASS == c.MOMENTUM:
            wide = direction.to(tl.float64)
            squares += wide * wide
        elif PASS == c.PACK:
            store(at[c.MATRIX], direction * scale, mask)
    return squares
