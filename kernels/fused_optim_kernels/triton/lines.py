"""Runs the passes over rows and columns, one program per tile. eager/lines.py is the specification."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..line_table import LineOperands, LinePass, LineTable
from ..table import Operand, Operands
from . import constants as c
from .floats import decode, load
from .launch import Kernel, compiled, target_of
from .masters import load_weight, store_weight
from .noise import random_bits, round_stochastically, weight_noise
from .passes import (
    adam_direction,
    descended,
    guarded,
    is_sound,
    load_moment,
    plus_squares,
    raise_flag,
    segment_constants,
)
from .variant import Variant, skips_of, variant_for
from .walk import REGISTERS, THREADS, locate, scale_at, store_norm

TILE = (128, 256)
_OUTER, _INNER = map(tl.constexpr, TILE)
_LANES = tl.constexpr(8)  # the most elements in one vector load
_OPERANDS = tl.constexpr(len(Operand))


@triton.jit
def _pointers(
    bases: tl.tuple,
    dims: tl.tensor,
    outer: tl.tensor,
    inner: tl.tensor,
    OPERAND: tl.constexpr,
    DENSE: tl.constexpr,
    VARIANT: tl.constexpr,
) -> tl.tensor:
    pointer = bases[OPERAND].to(tl.pointer_type(tl.dtype(VARIANT.stored[OPERAND])))
    stride = tl.load(dims + c.DIM_WORDS + 1 + OPERAND)
    if DENSE:
        BYTES: tl.constexpr = VARIANT.alignments[OPERAND]
        pointer = tl.multiple_of(pointer, BYTES)
        return pointer + (
            outer * (stride // _LANES * _LANES) + inner
        )  # so that the compiler sees the multiple
    else:
        return pointer + (outer * stride + inner * tl.load(dims + 1 + OPERAND))


@triton.jit
def _direction(
    at: tl.tuple, origins: tl.tuple, mask: tl.tensor, constants: tl.tuple, VARIANT: tl.constexpr
) -> tl.tensor:
    REAL: tl.constexpr = tl.dtype(VARIANT.real)
    grad_scale, beta1, rest1, _, _, root_debias2, eps, _, _, nesterov, _, _, _ = constants
    if VARIANT.used[c.MATRIX]:
        return load(at[c.MATRIX], mask, REAL) * (1 / VARIANT.matrix_scale)
    else:
        scales = (
            scale_at(origins[0], at[c.STATE0].to(tl.int64)),
            scale_at(origins[1], at[c.STATE1].to(tl.int64)),
            scale_at(origins[2], at[c.STATE2].to(tl.int64)),
        )
        first = load_moment(at, scales, mask, c.STATE0, VARIANT)
        if VARIANT.used[c.GRAD]:
            return tl.where(
                nesterov, first * beta1 + load(at[c.GRAD], mask, REAL) * grad_scale * rest1, first
            )
        elif VARIANT.used[c.STATE2]:
            return adam_direction(first, load_moment(at, scales, mask, c.STATE2, VARIANT), root_debias2, eps)
        else:
            return adam_direction(first, load_moment(at, scales, mask, c.STATE1, VARIANT), root_debias2, eps)


@triton.jit
def _stored(pointers: tl.tensor, value: tl.tensor, noise: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Stores a moment, and returns it as later passes will find it."""
    rounded = round_stochastically(value, noise, pointers.dtype.element_ty)
    tl.store(pointers, rounded, mask)
    return decode(rounded, value.dtype)


@triton.jit
def _update_moments(
    at: tl.tuple,
    grad: tl.tensor,
    noise: tl.tensor,
    mask: tl.tensor,
    constants: tl.tuple,
    VARIANT: tl.constexpr,
) -> tl.tuple:
    """Does what the elementwise passes do. It returns the direction, and which elements were updated."""
    grad_scale, beta1, rest1, beta2, rest2, root_debias2, eps, _, _, nesterov, _, _, _ = constants
    grad *= grad_scale
    first, size = load(at[c.STATE0], mask, grad.dtype), tl.abs(grad)
    if VARIANT.used[c.STATE1]:
        second = load(at[c.STATE1], mask, grad.dtype)
        size = second * beta2 + grad * rest2 * grad
    sound = is_sound(size, VARIANT)
    first = _stored(at[c.STATE0], guarded(sound, first * beta1 + grad * rest1, first, VARIANT), noise, mask)
    if VARIANT.used[c.STATE1]:
        second = guarded(sound, size, second, VARIANT)
        divisor = _stored(at[c.STATE1], second, noise >> 16, mask)
        if VARIANT.used[c.STATE2]:
            peak = load(at[c.STATE2], mask, grad.dtype)
            divisor = _stored(at[c.STATE2], tl.where(peak > second, peak, second), noise >> 16, mask)
        direction = adam_direction(first, divisor, root_debias2, eps)
    else:
        direction = tl.where(nesterov, first * beta1 + grad * rest1, first)
    return direction, sound


@triton.jit
def _walk_tile(
    bases: tl.tuple,
    origins: tl.tuple,
    dims: tl.tensor,
    place: tl.tensor,
    tile: tl.tensor,
    lines: tl.tuple,
    constants: tl.tuple,
    DENSE: tl.constexpr,
    PASS: tl.constexpr,
    VARIANT: tl.constexpr,
) -> None:
    REAL: tl.constexpr = tl.dtype(VARIANT.real)
    # So many lines go at a time. 64-bit offsets for each element crowd the registers, as do float64 moments.
    DENSE_LINES: tl.constexpr = 2 if VARIANT.updates_moments and VARIANT.real == "fp64" else 4
    LINES: tl.constexpr = DENSE_LINES if DENSE else 1
    outer_factors, inner_factors, numbers, layer_size, norm_sums, skips, flag = lines
    _, _, _, _, _, _, _, _, _, _, cautious, key, ema = constants
    width, height = tl.load(dims), tl.load(dims + c.DIM_WORDS)
    if DENSE:
        width = width // _LANES * _LANES
    strips = tl.cdiv(width, _INNER)
    block, strip = tile // strips, tile % strips
    inner = (strip * _INNER + tl.arange(0, _INNER))[None, :]
    inner_index = tl.load(place + c.INNER_START) + inner * tl.load(place + c.INNER_STEP)
    inner_factor = tl.load(inner_factors + inner_index, inner < width, other=0)
    if not VARIANT.updates_moments:
        inner_factor = tl.where(tl.load(flag) != 0, float("nan"), inner_factor)
    matrix = tl.load(place + c.MATRIX_NUMBER)

    squares = tl.zeros((LINES, _INNER), tl.float64)
    weights, products, gradients = squares, squares, squares
    is_guarded = tl.zeros((LINES, _INNER), tl.int1)
    start, end = block * _OUTER, tl.minimum(height, (block + 1) * _OUTER)
    while start < end:
        outer = (start + tl.arange(0, LINES))[:, None]
        mask = (outer < end) & (inner < width)
        at = (
            _pointers(bases, dims, outer, inner, c.PARAM, DENSE, VARIANT),
            _pointers(bases, dims, outer, inner, c.GRAD, DENSE, VARIANT),
            _pointers(bases, dims, outer, inner, c.STATE0, DENSE, VARIANT),
            _pointers(bases, dims, outer, inner, c.STATE1, DENSE, VARIANT),
            _pointers(bases, dims, outer, inner, c.STATE2, DENSE, VARIANT),
            _pointers(bases, dims, outer, inner, c.MATRIX, DENSE, VARIANT),
            _pointers(bases, dims, outer, inner, c.MASTER, DENSE, VARIANT),
            _pointers(bases, dims, outer, inner, c.AVERAGE, DENSE, VARIANT),
        )
        outer_index = tl.load(place + c.OUTER_START) + outer * tl.load(place + c.OUTER_STEP)
        outer_factor = tl.load(outer_factors + outer_index, outer < end, other=0)
        noise = random_bits(key, outer * width + inner)
        if VARIANT.updates_moments:
            grad = load(at[c.GRAD], mask, REAL)
            gradients = plus_squares(gradients, grad, VARIANT.tracks_gradient)
            direction, sound = _update_moments(at, grad, noise, mask, constants, VARIANT)
            is_guarded |= ~sound
        else:
            direction = _direction(at, origins, mask, constants, VARIANT)
        update = direction * outer_factor * inner_factor
        if PASS == c.APPLY_LINES:
            keep, step = tl.load(numbers + 2 * matrix).to(REAL), tl.load(numbers + 2 * matrix + 1).to(REAL)
            before = load_weight(at, mask, VARIANT)
            sound = is_sound(tl.abs(update * step), VARIANT)
            is_guarded |= ~sound
            value = guarded(sound, descended(before, update, keep, cautious, step), before, VARIANT)
            value = store_weight(at, value, weight_noise(noise, update), ema, mask, VARIANT)
            squares = plus_squares(squares, value - before, VARIANT.tracks_weights)
            weights = plus_squares(weights, value, VARIANT.tracks_weights)
        else:
            wide = update.to(tl.float64)
            if PASS == c.SUM_ALONG:
                layer = numbers + (tl.load(place + c.ALONG_LAYER) + strip) * layer_size
                tl.store(layer + outer_index, tl.sum(wide * wide, 1, keep_dims=True), outer < end)
            else:
                squares += wide * wide
            if PASS == c.SUM_PRODUCTS:
                weight = load_weight(at, mask, VARIANT).to(tl.float64)
                weights += weight * weight
                products += weight * wide
        start += LINES

    if PASS == c.SUM_ACROSS:
        sums = numbers + (tl.load(place + c.ACROSS_LAYER) + block) * layer_size
        tl.store(sums + inner_index, tl.sum(squares, 0, keep_dims=True), inner < width)
    elif PASS == c.SUM_PRODUCTS:
        sums = numbers + (tl.load(place + c.PRODUCTS_LAYER) + tile) * layer_size + 3 * matrix
        tl.store(sums, tl.sum(weights))
        tl.store(sums + 1, tl.sum(products))
        tl.store(sums + 2, tl.sum(squares))
    elif VARIANT.tracks_weights:
        store_norm(norm_sums, c.UPDATE_NORM, tl.sum(squares))
        store_norm(norm_sums, c.WEIGHT_NORM, tl.sum(weights))
    if VARIANT.tracks_gradient:
        store_norm(norm_sums, c.GRADIENT_NORM, tl.sum(gradients))
    if VARIANT.guards:  # noqa: SIM102 - this test is at compile time
        if tl.max(is_guarded.to(tl.int32)) != 0:
            raise_flag(skips + c.LATEST_SKIP)
            if VARIANT.updates_moments:
                raise_flag(flag)


@triton.jit(do_not_specialize=["layer_size", "matrices", "first_chunk", "chunk_count"])
def _run_tile(
    segments: tl.tensor,
    dims: tl.tensor,
    places: tl.tensor,
    chunk_segments: tl.tensor,
    addresses: tl.tensor,
    step_scalars: tl.tensor,
    outer_factors: tl.tensor,
    inner_factors: tl.tensor,
    numbers: tl.tensor,
    norm_sums: tl.tensor,
    skips: tl.tensor,
    layer_size: tl.int64,
    matrices: tl.int64,
    first_chunk: tl.int32,
    chunk_count: tl.int64,
    PASS: tl.constexpr,
    VARIANT: tl.constexpr,
    FINGERPRINT: tl.constexpr,
) -> None:
    chunk, norms = first_chunk + tl.program_id(0), (norm_sums, first_chunk, chunk_count)
    segment_index = tl.load(chunk_segments + chunk).to(tl.int64)
    segment = segments + segment_index * c.SEGMENT_WORDS
    step_scalars += tl.load(segment + c.PARAM_INDEX) * c.STEP_SCALARS
    if tl.load(step_scalars + c.ACTIVE) != 0:
        constants = segment_constants(segment, step_scalars, step_scalars, c.APPLY, VARIANT)
        bases, origins = locate(segment, addresses, matrices, VARIANT)
        dims += tl.load(segment + c.FIRST_DIM) * c.DIM_WORDS
        place, tile = places + segment_index * c.PLACE_WORDS, chunk - tl.load(segment + c.FIRST_CHUNK)
        flag = step_scalars + c.IS_NONFINITE
        lines = (outer_factors, inner_factors, numbers, layer_size, norms, skips, flag)

        # A GPU trusts an alignment hint, so every one is checked against this step's addresses.
        dense = tl.load(dims) % _LANES == 0
        for operand in tl.static_range(_OPERANDS):
            if VARIANT.used[operand]:
                dense &= bases[operand] % VARIANT.alignments[operand] == 0
                dense &= tl.load(dims + 1 + operand) == 1
                dense &= tl.load(dims + c.DIM_WORDS + 1 + operand) % _LANES == 0
        if dense:
            _walk_tile(bases, origins, dims, place, tile, lines, constants, True, PASS, VARIANT)
        else:
            _walk_tile(bases, origins, dims, place, tile, lines, constants, False, PASS, VARIANT)
    elif VARIANT.tracks_gradient:
        store_norm(norms, c.GRADIENT_NORM, tl.zeros((), tl.float64))


@functools.cache
def _tile_kernel(
    kind: LinePass, variant: Variant, real: torch.dtype, device: torch.device
) -> tuple[Kernel, tuple[Any, ...]]:
    """Returns the kernel and its constants. Each tensor that it takes is a whole allocation, so aligned."""
    constants = int(kind), variant, c.FINGERPRINT
    tensors = (*[torch.int64] * 3, torch.int32, torch.int64, torch.float64, real, real, *[torch.float64] * 3)
    warps = THREADS // target_of(device).warp_size
    return compiled(
        _run_tile, device, (*tensors, 0, 0, 0, 0, *constants), REGISTERS, num_warps=warps
    ), constants


def update_lines(
    kind: LinePass, table: LineTable, operands: Operands, lines: LineOperands, matrices: Tensor | None
) -> None:
    variant = variant_for(kind, table, operands, updates_moments=lines.updates_moments)
    kernel, constants = _tile_kernel(kind, variant, table.compute_dtype, table.device)
    for chunks in operands.launches(kind, table, lines.updates_moments):
        kernel(
            len(chunks),
            table.records,
            table.dims,
            table.place_records,
            table.chunk_segments,
            operands.addresses,
            operands.step_scalars,
            *lines[:3],
            table.norm_sums,
            skips_of(operands),
            lines.numbers.stride(0),
            0 if matrices is None else matrices.data_ptr(),
            chunks.start,
            len(table.chunks),
            *constants,
        )
