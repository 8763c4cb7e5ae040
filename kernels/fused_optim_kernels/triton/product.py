"""Runs batched matrix products with a fused addend on any GPU. A symmetric one computes only lower tiles."""

import torch
import triton
import triton.language as tl

from ..interface import Launch, Product
from . import tiles
from .floats import decode, encode
from .launch import bound, target_of
from .tiles import UNIT, dot_operand, gain_of, lower_half, tile_at, tile_offsets, with_diagonal


@triton.jit(do_not_specialize=tiles.UNSPECIALISED)
def _product(
    left: tl.tensor,
    right: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    alpha: tl.float32,
    beta: tl.float32,
    diagonal_gain: tl.float32,
    diagonal_shift: tl.float32,
    gains: tl.int64,
    height_units: tl.int32,
    width_units: tl.int32,
    depth_units: tl.int32,
    LEFT_TRANSPOSED: tl.constexpr,
    RIGHT_TRANSPOSED: tl.constexpr,
    SYMMETRIC: tl.constexpr,
    TILE: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> None:
    height, width, depth = height_units * UNIT, width_units * UNIT, depth_units * UNIT
    item, row, column = tile_at(tl.program_id(0), height, width, SYMMETRIC, TILE)
    item = item.to(tl.int64)
    rows, columns = row + tl.arange(0, TILE), column + tl.arange(0, TILE)
    inner = tl.arange(0, TILE_DEPTH)

    left += item * height * depth
    right += item * depth * width
    left_offsets = tile_offsets(rows, inner, height, depth, LEFT_TRANSPOSED)
    right_offsets = tile_offsets(inner, columns, depth, width, RIGHT_TRANSPOSED)
    total = tl.zeros((TILE, TILE), tl.float32)
    for done in range(0, depth, TILE_DEPTH):
        left_mask = (rows[:, None] < height) & (inner[None, :] < depth - done)
        right_mask = (inner[:, None] < depth - done) & (columns[None, :] < width)
        left_tile = dot_operand(tl.load(left + left_offsets, left_mask, other=0))
        right_tile = dot_operand(tl.load(right + right_offsets, right_mask, other=0))
        total = tl.dot(left_tile, right_tile, total, input_precision="ieee")
        left += TILE_DEPTH * (height if LEFT_TRANSPOSED else 1)
        right += TILE_DEPTH * (1 if RIGHT_TRANSPOSED else width)

    offsets = item * height * width + tile_offsets(rows, columns, height, width, False)
    mask = (rows[:, None] < height) & (columns[None, :] < width)
    total *= alpha
    if addend is not None:
        total += beta * decode(tl.load(addend + offsets, mask, other=0), tl.float32)
    gain = gain_of(gains, item)  # after the addend, since any earlier it spills on Hopper with Triton 3.6
    total *= gain
    if SYMMETRIC and row == column:
        result = encode(
            with_diagonal(total, diagonal_gain, diagonal_shift * gain, TILE), out.dtype.element_ty
        )
        result = lower_half(result, tl.trans(result), TILE)
    else:
        result = encode(total, out.dtype.element_ty)
        if SYMMETRIC:
            mirror = item * height * width + tile_offsets(columns, rows, height, width, False)
            tl.store(out + mirror, tl.trans(result), (columns[:, None] < height) & (rows[None, :] < width))
    tl.store(out + offsets, result, mask)


def bind(product: Product, tile: int) -> list[Launch]:
    """Binds a product in tiles of 64 or 128. Larger ones spill, and below 64 Hopper loses wgmma."""
    left, right, out, _, addend, *_ = product
    tensors = [None if tensor is None else tiles.as_stored(tensor) for tensor in (left, right, addend, out)]
    if out.dtype == torch.float32:  # no tensor cores, so the operands live in registers
        depth, warps, registers = 16, 4, None
    elif tile == 64:
        depth, warps, registers = 64, 4, 168
    else:  # Hopper's operands stay in shared memory, and so two programs can share a multiprocessor
        depth, warps, registers = 64, 8, 128 if target_of(out.device).capability == 90 else None
    arguments, programs = (
        (*tensors, *tiles.scalars(product), tile, depth),
        tiles.count_tiles(product, tile),
    )
    return [
        bound(_product, out.device, programs, arguments, registers=registers, num_warps=warps, num_stages=3)
    ]
