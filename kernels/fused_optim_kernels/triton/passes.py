"""Defines the arithmetic of each pass, on one block. eager/passes.py is the specification."""

import triton
import triton.language as tl

from ..interface import Pass
from . import constants as c
from .floats import decode, load, store
from .int8 import load_int8, store_int8
from .masters import load_weight, store_weight
from .noise import mix, random_bits, round_stochastically, weight_noise
from .rules import divide, root

PASSES = set(Pass)
"""These are the passes that `run_block` implements."""


@triton.jit
def segment_constants(
    segment: tl.tensor,
    step_scalars: tl.tensor,
    segment_sum: tl.tensor,
    PASS: tl.constexpr,
    VARIANT: tl.constexpr,
) -> tl.tuple:
    """Returns the values that stay the same along a segment, in the order that `run_block` unpacks."""
    REAL: tl.constexpr = tl.dtype(VARIANT.real)
    eps = tl.load(step_scalars + c.EPS)
    if VARIANT.is_coarse:
        scale = tl.load(segment_sum)
    elif PASS == c.PACK:
        norm = tl.sqrt(tl.load(segment_sum))
        scale = VARIANT.matrix_scale / tl.where(norm < eps, eps, norm)
    else:
        gain = tl.load(segment + c.GAIN).to(tl.float64, bitcast=True)
        scale = tl.load(step_scalars + c.STEP_SIZE) * gain / VARIANT.matrix_scale
    clock = tl.load(step_scalars + c.CLOCK).to(tl.uint32)
    return (
        tl.load(step_scalars + c.GRAD_SCALE).to(REAL),
        tl.load(step_scalars + c.BETA1).to(REAL),
        tl.load(step_scalars + c.ONE_MINUS_BETA1).to(REAL),
        tl.load(step_scalars + c.BETA2).to(REAL),
        tl.load(step_scalars + c.ONE_MINUS_BETA2).to(REAL),
        tl.load(step_scalars + c.ROOT_DEBIAS2).to(REAL),
        eps.to(REAL),
        tl.load(step_scalars + c.DECAY).to(REAL),
        scale.to(REAL),
        tl.load(step_scalars + c.NESTEROV) != 0,
        tl.load(step_scalars + c.CAUTIOUS) != 0,
        mix(mix(tl.load(segment + c.NOISE_ID).to(tl.uint32)) + clock),
        tl.load(step_scalars + c.ONE_MINUS_EMA_DECAY).to(REAL),
    )


@triton.jit
def rule_coefficients(step_scalars: tl.tensor, RULE: tl.constexpr, VARIANT: tl.constexpr) -> tl.tuple:
    """Loads them all, once for a chunk. The compiler drops those that the rule does not read."""
    found = (tl.load(step_scalars + c.COEFFICIENTS).to(tl.dtype(VARIANT.real)),)
    if RULE is not None:
        for column in tl.static_range(c.COEFFICIENTS + 1, c.STEP_SCALARS):
            found = found + (tl.load(step_scalars + column).to(tl.dtype(VARIANT.real)),)  # type: ignore[assignment]  # noqa: RUF005
    return found


@triton.jit
def is_sound(size: tl.tensor, VARIANT: tl.constexpr) -> tl.tensor:
    """Returns which elements the guard lets through. A NaN is below no limit."""
    return size < tl.full((), VARIANT.guard_limit, size.dtype)


@triton.jit
def guarded(sound: tl.tensor, updated: tl.tensor, kept: tl.tensor, VARIANT: tl.constexpr) -> tl.tensor:
    if VARIANT.guards:
        updated = tl.where(sound, updated, kept)
    return updated


@triton.jit
def raise_flag(flag: tl.tensor) -> None:
    """Sets a flag atomically, since several programs may set the same one."""
    tl.atomic_add(flag, 1.0, sem="relaxed")


@triton.jit
def adam_direction(first: tl.tensor, second: tl.tensor, root_debias2: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return divide(first, root(second) * root_debias2 + eps)


@triton.jit
def load_moment(
    at: tl.tuple, scales: tl.tuple, mask: tl.tensor, OPERAND: tl.constexpr, VARIANT: tl.constexpr
) -> tl.tensor:
    REAL: tl.constexpr = tl.dtype(VARIANT.real)
    if VARIANT.int8:
        return load_int8(at[OPERAND], scales[OPERAND - c.STATE0], mask, OPERAND, VARIANT).to(REAL)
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
    VARIANT: tl.constexpr,
) -> None:
    if VARIANT.int8:
        store_int8(at[OPERAND], scales[OPERAND - c.STATE0], value, noise, mask, OPERAND, VARIANT)
    else:
        half = noise if OPERAND == c.STATE0 else noise >> 16
        tl.store(at[OPERAND], round_stochastically(value, half, at[OPERAND].dtype.element_ty), mask)


@triton.jit
def _moment_or(
    absent: tl.tensor,
    at: tl.tuple,
    scales: tl.tuple,
    mask: tl.tensor,
    OPERAND: tl.constexpr,
    VARIANT: tl.constexpr,
) -> tl.tensor:
    if VARIANT.used[OPERAND]:
        return load_moment(at, scales, mask, OPERAND, VARIANT)
    else:
        return absent


@triton.jit
def _follow_rule(
    at: tl.tuple,
    scales: tl.tuple,
    grad: tl.tensor,
    noise: tl.tensor,
    mask: tl.tensor,
    coefficients: tl.tuple,
    RULE: tl.constexpr,
    VARIANT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Updates the moments. It returns the direction, and which elements were updated."""
    moments = (
        _moment_or(grad, at, scales, mask, c.STATE0, VARIANT),
        _moment_or(grad, at, scales, mask, c.STATE1, VARIANT),
        _moment_or(grad, at, scales, mask, c.STATE2, VARIANT),
    )
    results = RULE(grad, moments, coefficients)
    sound, direction = is_sound(tl.abs(grad), VARIANT), results[0]
    for n in tl.static_range(4):
        sound &= is_sound(tl.abs(results[n]), VARIANT)
    if mask is not None:  # a rule can make anything of the zeros beyond the end
        sound, direction = sound | ~mask, tl.where(mask, direction, 0.0)
    for n in tl.static_range(3):
        if VARIANT.used[c.STATE0 + n]:
            value = guarded(sound, results[1 + n], moments[n], VARIANT)
            _store_moment(at, scales, value, noise, mask, c.STATE0 + n, VARIANT)
    return direction, sound


@triton.jit
def descended(
    weight: tl.tensor, update: tl.tensor, decay: tl.tensor, cautious: tl.tensor, step_size: tl.tensor
) -> tl.tensor:
    return weight * tl.where(weight * update < 0, tl.where(cautious, 1.0, decay), decay) - update * step_size


@triton.jit
def plus_squares(sums: tl.tensor, values: tl.tensor, IS_WANTED: tl.constexpr) -> tl.tensor:
    if IS_WANTED:
        wide = values.to(tl.float64)
        sums += wide * wide
    return sums


@triton.jit
def run_block(
    at: tl.tuple,
    scales: tl.tuple,
    position: tl.tensor,
    mask: tl.tensor,
    constants: tl.tuple,
    coefficients: tl.tuple,
    is_sound_matrix: tl.tensor,
    sums: tl.tuple,
    PASS: tl.constexpr,
    RULE: tl.constexpr,
    VARIANT: tl.constexpr,
) -> tl.tuple:
    """Runs a pass on one block. `at` has each operand's pointers, and `scales` each 8-bit moment's.

    Returns `sums` with this block's squares: one for each `Norm`, and then those of a matrix's direction.
    Last come the lanes in which the guard has left an element as it was.
    """
    REAL: tl.constexpr = tl.dtype(VARIANT.real)
    grad_scale, beta1, rest1, beta2, rest2, root_debias2, eps, decay, scale, nesterov, cautious, key, ema = (
        constants
    )
    noise = random_bits(key, position)
    gradients, updates, weights, directions, is_guarded = sums

    if PASS == c.SUM_SQUARES:
        gradients = plus_squares(gradients, load(at[c.GRAD], mask, tl.float64), True)
    elif PASS == c.ADAMW:
        # Every load comes before the first store, so that all are in flight together.
        grad = load(at[c.GRAD], mask, REAL)
        gradients = plus_squares(gradients, grad, VARIANT.tracks_gradient)
        grad *= grad_scale
        first = load_moment(at, scales, mask, c.STATE0, VARIANT)
        second = load_moment(at, scales, mask, c.STATE1, VARIANT)
        weight = load_weight(at, mask, VARIANT)
        averaged = second * beta2 + grad * rest2 * grad
        sound = is_sound(averaged, VARIANT)
        is_guarded |= ~sound
        first = guarded(sound, first * beta1 + grad * rest1, first, VARIANT)
        second = guarded(sound, averaged, second, VARIANT)
        salt = grad
        peak = second
        if VARIANT.used[c.STATE2]:
            peak = load_moment(at, scales, mask, c.STATE2, VARIANT)
            peak = tl.where(peak > second, peak, second)
            _store_moment(at, scales, peak, noise, mask, c.STATE2, VARIANT)
        _store_moment(at, scales, first, noise, mask, c.STATE0, VARIANT)
        _store_moment(at, scales, second, noise, mask, c.STATE1, VARIANT)
        update = adam_direction(first, peak, root_debias2, eps)
    elif PASS == c.RULE or PASS == c.DIRECTION:
        grad = load(at[c.GRAD], mask, REAL)
        gradients = plus_squares(gradients, grad, VARIANT.tracks_gradient)
        salt = grad * grad_scale
        if PASS == c.RULE:
            weight = load_weight(at, mask, VARIANT)
        update, sound = _follow_rule(at, scales, salt, noise, mask, coefficients, RULE, VARIANT)
        is_guarded |= ~sound
        if PASS == c.DIRECTION:
            store(at[c.MATRIX], guarded(sound, update, float("nan"), VARIANT), mask)
    elif PASS == c.APPLY:
        weight, update = load_weight(at, mask, VARIANT), load(at[c.MATRIX], mask, REAL)
        salt, sound = update, is_sound_matrix
    elif PASS == c.MOMENTUM or PASS == c.MOMENTUM_AND_NORM or PASS == c.PACK:
        grad = load(at[c.GRAD], mask, REAL)
        gradients = plus_squares(gradients, grad, VARIANT.tracks_gradient)
        grad *= grad_scale
        momentum = load_moment(at, scales, mask, c.STATE0, VARIANT)
        sound = is_sound(tl.abs(grad), VARIANT)
        is_guarded |= ~sound
        averaged = guarded(sound, momentum * beta1 + grad * rest1, momentum, VARIANT)
        if PASS == c.MOMENTUM:
            _store_moment(at, scales, averaged, noise, mask, c.STATE0, VARIANT)
        elif PASS == c.MOMENTUM_AND_NORM and not VARIANT.int8:
            # Both passes use the momentum as stored, so that the norm is that of the packed matrix.
            stored = round_stochastically(averaged, noise, at[c.STATE0].dtype.element_ty)
            tl.store(at[c.STATE0], stored, mask)
            momentum = decode(stored, REAL)
        direction = tl.where(nesterov, momentum * beta1 + grad * rest1, momentum)
        if PASS == c.MOMENTUM_AND_NORM:
            directions = plus_squares(directions, guarded(sound, direction, float("nan"), VARIANT), True)
        if VARIANT.used[c.MATRIX]:
            store(at[c.MATRIX], direction * scale, mask)
    else:
        tl.static_assert(False, "a pass in PASSES needs a branch here")
    if VARIANT.used[c.PARAM]:
        value = guarded(sound, descended(weight, update, decay, cautious, scale), weight, VARIANT)
        value = store_weight(at, value, weight_noise(noise, salt), ema, mask, VARIANT)
        updates = plus_squares(updates, value - weight, VARIANT.tracks_weights)
        weights = plus_squares(weights, value, VARIANT.tracks_weights)
    return gradients, updates, weights, directions, is_guarded
