"""Runs the products of product.py on Hopper and later, whose copy engine (TMA) moves the tiles.

It pads ragged edges with zeros and clips stores, so there are no masks or addresses to keep in registers.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..interface import Launch, Product
from . import tiles
from .floats import decode, encode
from .launch import bound
from .tiles import UNIT, dot_operand, gain_of, lower_half, tile_at, with_diagonal

_TILE, _DEPTH = 128, 64


class Configuration(NamedTuple):
    """A Configuration is one way to compile and launch the kernel."""

    width: int  # of a tile, whose height is always 128
    warps: int
    stages: int
    is_persistent: bool = False  # whether one program on each multiprocessor loops over the tiles


# Only the first lets two programs share a multiprocessor. The others fill its shared memory with stages.
CONFIGURATIONS = {
    # One program multiplies while the other stores.
    "tma": Configuration(width=128, warps=4, stages=3),
    # A program that has no neighbour hides the memory's latency by loading further ahead.
    "tma-deep": Configuration(width=128, warps=8, stages=6),
    # The next tile's operands arrive while this tile is stored.
    "tma-persistent": Configuration(width=128, warps=8, stages=4, is_persistent=True),
    # Wide tiles load a quarter fewer bytes for each FLOP.
    "tma-wide": Configuration(width=256, warps=8, stages=4),
    "tma-wide-persistent": Configuration(width=256, warps=8, stages=3, is_persistent=True),
}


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


@triton.jit
def _finish(
    total: tl.tensor,
    addend: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    factors: tl.tuple,
    item: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    symmetric: tl.tensor,
) -> None:
    """Scales and stores a square of sums, and in a symmetric product its mirror image too."""
    TILE: tl.constexpr = total.shape[0]
    alpha, beta, diagonal_gain, diagonal_shift = factors
    total *= alpha
    if addend is not None:
        total += beta * decode(_load(addend, item, row, column, TILE, TILE, False), tl.float32)
    if symmetric and row == column:
        result = encode(with_diagonal(total, diagonal_gain, diagonal_shift, TILE), out.dtype)
        result = lower_half(result, tl.trans(result), TILE)
    else:
        result = encode(total, out.dtype)
        if symmetric:
            out.store([item, column, row], tl.trans(result).reshape(1, TILE, TILE))
    out.store([item, row, column], result.reshape(1, TILE, TILE))


@triton.jit(do_not_specialize=[*tiles.UNSPECIALISED, "symmetry", "tile_count"])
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
    symmetry: tl.int32,  # 0 or 1. It is no constant, so that tuning has fewer variants to compile
    tile_count: tl.int32,
    PERSISTENT: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> None:
    SQUARES: tl.constexpr = TILE_WIDTH // TILE
    height, width, depth = height_units * UNIT, width_units * UNIT, depth_units * UNIT
    symmetric = symmetry != 0
    tl.assume(depth > 0)  # or flattening compiles a second loop, for sums of nothing
    turns = tl.cdiv(tile_count - tl.program_id(0), tl.num_programs(0)) if PERSISTENT else 1
    for turn in tl.range(turns, flatten=PERSISTENT):
        index = tl.program_id(0) + turn * tl.num_programs(0)
        # A wide tile is the upper or the lower half of a larger square.
        item, row, column = tile_at(index // SQUARES, height, width, symmetric, TILE_WIDTH)
        row += index % SQUARES * TILE
        total = tl.zeros((TILE, TILE_WIDTH), tl.float32)
        for done in range(0, depth, TILE_DEPTH):
            left_tile = dot_operand(_load(left, item, row, done, TILE, TILE_DEPTH, LEFT_TRANSPOSED))
            right_tile = dot_operand(
                _load(right, item, done, column, TILE_DEPTH, TILE_WIDTH, RIGHT_TRANSPOSED)
            )
            total = tl.dot(left_tile, right_tile, total, input_precision="ieee")

        gain = gain_of(gains, item)
        factors = alpha * gain, beta * gain, diagonal_gain, diagonal_shift * gain
        if SQUARES == 1:
            _finish(total, addend, out, factors, item, row, column, symmetric)
        else:
            first, second = total.reshape(TILE, 2, TILE).permute(0, 2, 1).split()
            # The second square may lie above the diagonal. It goes first, because Triton cannot flatten a
            # loop that ends with an `if`.
            if not symmetric or column < row:
                _finish(second, addend, out, factors, item, row, column + TILE, symmetric)
            _finish(first, addend, out, factors, item, row, column, symmetric)


def _descriptor(batch: Tensor, height: int, width: int) -> TensorDescriptor:
    """Describes a batch as stored. A descriptor cannot be transposed, so the kernel transposes tiles."""
    if not batch.is_contiguous():
        return _descriptor(batch.mT, width, height)
    return TensorDescriptor.from_tensor(tiles.as_stored(batch), [1, height, width])


def configurations_for(side: int, length: int) -> list[str]:
    """Returns the configurations that could be the fastest for matrices with this short and long side."""
    names = ["tma"]
    # On the diagonal, wide tiles compute squares that nobody needs: a ninth more work at a side of 1,024.
    if side >= 1024 and -side % 256 <= side // 16:
        names += ["tma-wide-persistent", "tma-wide"]
    if side <= 2048:  # Longer sums leave little of a tile's time to its first loads and its store.
        names.append("tma-persistent")
    if side <= 1024 and length >= 2048:  # The sums are long, and the tiles may be too few to run in pairs.
        names.append("tma-deep")
    return names


def _multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return 4  # few, so that the interpreter's programs loop too
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def bind(product: Product, configuration: Configuration) -> list[Launch]:
    left, right, out, _, addend, *_ = product
    width, warps, stages, is_persistent = configuration
    tile_count = tiles.count_tiles(product, width) * (width // _TILE)
    arguments = (
        _descriptor(left, _TILE, _DEPTH),
        _descriptor(right, _DEPTH, width),
        None if addend is None else _descriptor(addend, _TILE, _TILE),
        _descriptor(out, _TILE, _TILE),
        *tiles.scalars(product),
        *(tile_count, is_persistent, width, _TILE, _DEPTH),
    )
    programs = min(tile_count, _multiprocessors(out.device)) if is_persistent else tile_count
    return [bound(_tma_product, out.device, programs, arguments, num_warps=warps, num_stages=stages)]
