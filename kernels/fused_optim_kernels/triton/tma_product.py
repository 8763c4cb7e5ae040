"""Runs the products of product.py on Hopper and later, whose copy engine (TMA) moves the tiles.

It pads ragged edges with zeros and clips stores, so there are no masks or addresses to keep in registers.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..interface import Launch, Product
from . import tiles
from .floats import decode, encode
from .launch import bound
from .tiles import UNIT, dot_operand, gain_of, lower_half, own_tile, with_diagonal

# With 4 warps and 3 stages, two programs share a multiprocessor: one multiplies while the other stores.
_TILE, _DEPTH = 128, 64


@triton.jit
def _load(
    batch: tl.tensor_descriptor,
    item: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    if TRANSPOSED:
        return tl.trans(batch.load([item, column, row]).reshape(WIDTH, HEIGHT))
    else:
        return batch.load([item, row, column]).reshape(HEIGHT, WIDTH)


@triton.jit(do_not_specialize=tiles.UNSPECIALISED)
def _tma_product(
    left: tl.tensor_descriptor,
    right: tl.tensor_descriptor,
    addend: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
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
    item, row, column = own_tile(height_units * UNIT, width_units * UNIT, SYMMETRIC, TILE)
    total = tl.zeros((TILE, TILE), tl.float32)
    for done in range(0, depth_units * UNIT, TILE_DEPTH):
        left_tile = dot_operand(_load(left, item, row, done, TILE, TILE_DEPTH, LEFT_TRANSPOSED))
        right_tile = dot_operand(_load(right, item, done, column, TILE_DEPTH, TILE, RIGHT_TRANSPOSED))
        total = tl.dot(left_tile, right_tile, total, input_precision="ieee")

    gain = gain_of(gains, item)
    total *= alpha * gain
    if addend is not None:
        total += beta * gain * decode(_load(addend, item, row, column, TILE, TILE, False), tl.float32)
    if SYMMETRIC and row == column:
        result = encode(with_diagonal(total, diagonal_gain, diagonal_shift * gain, TILE), out.dtype)
        result = lower_half(result, tl.trans(result), TILE)
    else:
        result = encode(total, out.dtype)
        if SYMMETRIC:
            out.store([item, column, row], tl.trans(result).reshape(1, TILE, TILE))
    out.store([item, row, column], result.reshape(1, TILE, TILE))


def _descriptor(batch: Tensor, height: int, width: int) -> TensorDescriptor:
    """Describes a batch as stored. A descriptor cannot be transposed, so the kernel transposes tiles."""
    if not batch.is_contiguous():
        return _descriptor(batch.mT, width, height)
    return TensorDescriptor.from_tensor(tiles.as_stored(batch), [1, height, width])


def bind(product: Product) -> list[Launch]:
    left, right, out, _, addend, *_ = product
    arguments = (
        _descriptor(left, _TILE, _DEPTH),
        _descriptor(right, _DEPTH, _TILE),
        None if addend is None else _descriptor(addend, _TILE, _TILE),
        _descriptor(out, _TILE, _TILE),
        *tiles.scalars(product),
        *(_TILE, _DEPTH),
    )
    programs = tiles.count_programs(product, _TILE)
    return [bound(_tma_product, out.device, programs, arguments, num_warps=4, num_stages=3)]
