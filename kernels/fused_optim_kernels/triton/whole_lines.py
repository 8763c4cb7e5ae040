"""Runs SUM_BOTH on a momentum. A program holds one whole line at a time, so it reads each element once."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl

from ..line_table import LineOperands, LinePass, LineTable
from ..table import Operands
from . import constants as c
from .floats import load
from .launch import Kernel, compiled, target_of
from .lines import TILE
from .passes import segment_constants
from .variant import Variant, variant_for
from .walk import locate

_FEWEST_THREADS, _MOST_THREADS = 128, 512
_REGISTERS = 65536 // _MOST_THREADS
_THREAD_BYTES = 64  # of a line. With more, a thread's float64 sums no longer fit its registers.
MOST_BYTES = _THREAD_BYTES * _MOST_THREADS
_OUTER, _INNER = map(tl.constexpr, TILE)
_UNIT = tl.constexpr(8)  # the most elements in one vector load


@triton.jit
def _line(
    bases: tl.tuple,
    dims: tl.tensor,
    outer: tl.tensor,
    OPERAND: tl.constexpr,
    ALIGNED: tl.constexpr,
    VARIANT: tl.constexpr,
) -> tl.tensor:
    pointer = bases[OPERAND].to(tl.pointer_type(tl.dtype(VARIANT.stored[OPERAND])))
    stride = tl.load(dims + c.DIM_WORDS + 1 + OPERAND)
    if ALIGNED:
        BYTES: tl.constexpr = VARIANT.alignments[OPERAND]
        pointer, stride = tl.multiple_of(pointer, BYTES), stride // _UNIT * _UNIT
    return pointer + outer * stride


@triton.jit
def _walk_lines(
    bases: tl.tuple,
    dims: tl.tensor,
    place: tl.tensor,
    block: tl.tensor,
    lines: tl.tuple,
    step_scalars: tl.tensor,
    constants: tl.tuple,
    ALIGNED: tl.constexpr,
    LENGTH: tl.constexpr,
    VARIANT: tl.constexpr,
) -> None:
    REAL: tl.constexpr = tl.dtype(VARIANT.real)
    outer_factors, inner_factors, numbers, line_sums, layer_size = lines
    grad_scale, beta1, rest1, _, _, _, _, _, _, nesterov, _, _, _ = constants
    width = tl.load(dims).to(tl.int32)
    if ALIGNED:
        width = width // _UNIT * _UNIT
    inner, first_inner = tl.arange(0, LENGTH), tl.load(place + c.INNER_START)
    mask = inner < width
    inner_factor = tl.load(inner_factors + first_inner + inner, mask, other=0)
    inner_factor = tl.where(tl.load(step_scalars + c.IS_NONFINITE) != 0, float("nan"), inner_factor)

    across = tl.zeros((LENGTH,), tl.float64)
    outer = block * _OUTER
    remaining = tl.minimum(tl.load(dims + c.DIM_WORDS) - outer, _OUTER).to(tl.int32)
    while remaining > 0:
        momentum = load(_line(bases, dims, outer, c.STATE0, ALIGNED, VARIANT) + inner, mask, REAL)
        grad = load(_line(bases, dims, outer, c.GRAD, ALIGNED, VARIANT) + inner, mask, REAL)
        index = tl.load(place + c.OUTER_START) + outer * tl.load(place + c.OUTER_STEP)
        direction = tl.where(nesterov, momentum * beta1 + grad * grad_scale * rest1, momentum)
        wide = (direction * tl.load(outer_factors + index) * inner_factor).to(tl.float64)
        along = tl.sum(wide * wide)
        tl.store(line_sums + index, along)
        wide *= 1 / (tl.sqrt(along) + tl.full((), c.LINE_EPS, tl.float64))
        across += wide * wide
        outer += 1
        remaining -= 1
    layer = numbers + (tl.load(place + c.ACROSS_LAYER) + block) * layer_size
    tl.store(layer + tl.load(place + c.INNER_START) + inner, across, mask)


@triton.jit(do_not_specialize=["layer_size", "first_chunk"])
def _sum_both(
    segments: tl.tensor,
    dims: tl.tensor,
    places: tl.tensor,
    chunk_segments: tl.tensor,
    addresses: tl.tensor,
    step_scalars: tl.tensor,
    outer_factors: tl.tensor,
    inner_factors: tl.tensor,
    numbers: tl.tensor,
    line_sums: tl.tensor,
    layer_size: tl.int64,
    first_chunk: tl.int32,
    LENGTH: tl.constexpr,
    VARIANT: tl.constexpr,
    FINGERPRINT: tl.constexpr,
) -> None:
    chunk = first_chunk + tl.program_id(0)
    segment_index = tl.load(chunk_segments + chunk).to(tl.int64)
    segment, place = segments + segment_index * c.SEGMENT_WORDS, places + segment_index * c.PLACE_WORDS
    step_scalars += tl.load(segment + c.PARAM_INDEX) * c.STEP_SCALARS
    dims += tl.load(segment + c.FIRST_DIM) * c.DIM_WORDS
    # The table has a program for each tile. The first of each row of tiles takes it, and the others end here.
    tile, strips = chunk - tl.load(segment + c.FIRST_CHUNK), tl.cdiv(tl.load(dims), _INNER)
    block = tile // strips
    if tile % strips != 0:
        return
    if tl.load(step_scalars + c.ACTIVE) != 0:
        constants = segment_constants(segment, step_scalars, step_scalars, c.APPLY, VARIANT)
        bases, _ = locate(segment, addresses, tl.zeros((), tl.int64), VARIANT)
        lines = (outer_factors, inner_factors, numbers, line_sums, layer_size)

        # A GPU trusts an alignment hint, so every one is checked against this step's addresses.
        aligned = tl.load(dims) % _UNIT == 0
        for operand in tl.static_range(c.GRAD, c.STATE1):
            aligned &= bases[operand] % VARIANT.alignments[operand] == 0
            aligned &= tl.load(dims + c.DIM_WORDS + 1 + operand) % _UNIT == 0
        if aligned:
            _walk_lines(bases, dims, place, block, lines, step_scalars, constants, True, LENGTH, VARIANT)
        else:
            _walk_lines(bases, dims, place, block, lines, step_scalars, constants, False, LENGTH, VARIANT)


@functools.cache
def _kernel(
    length: int, variant: Variant, real: torch.dtype, device: torch.device
) -> tuple[Kernel, tuple[Any, ...]]:
    """Returns the kernel and its constants. Each tensor that it takes is a whole allocation, so aligned."""
    constants = length, variant, c.FINGERPRINT
    tensors = (*[torch.int64] * 3, torch.int32, torch.int64, torch.float64, real, real, *[torch.float64] * 2)
    warps = max(length * real.itemsize // _THREAD_BYTES, _FEWEST_THREADS) // target_of(device).warp_size
    return compiled(_sum_both, device, (*tensors, 0, 0, *constants), _REGISTERS, num_warps=warps), constants


def sum_both(table: LineTable, operands: Operands, lines: LineOperands) -> None:
    length = max(triton.next_power_of_2(table.segments[0].shape[1]), _UNIT.value * _FEWEST_THREADS)
    variant = variant_for(LinePass.SUM_BOTH, table, operands)
    kernel, constants = _kernel(length, variant, table.compute_dtype, table.device)
    for chunks in operands.launches(LinePass.SUM_BOTH, table):
        kernel(
            len(chunks),
            table.records,
            table.dims,
            table.place_records,
            table.chunk_segments,
            operands.addresses,
            operands.step_scalars,
            *lines[:4],
            lines.numbers.stride(0),
            chunks.start,
            *constants,
        )
