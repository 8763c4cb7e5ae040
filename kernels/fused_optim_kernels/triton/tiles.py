"""Holds what the matrix kernels share: the numbering of tiles, and what happens to a finished one."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import Product
from .floats import INTERPRETED, decode

ALIGNMENT = 16
"""Loads are only pipelined when dimensions are multiples of this, so batches are padded with zeros.

Kernels take sizes in these units, so that one compiled kernel knows every size's alignment.
"""

UNIT = tl.constexpr(ALIGNMENT)
UNSPECIALISED = ["gains", "height_units", "width_units", "depth_units"]
# The tiles in a band of this many rows run together. Those that a GPU runs at once then make up nearly a
# square, which is the shape that reads the fewest operands into L2.
_BAND_HEIGHT = tl.constexpr(2048)


def as_stored(batch: Tensor) -> Tensor:
    """Views bfloat16 as uint16 for the interpreter, which lacks it. A GPU's conversions save registers."""
    return batch.view(torch.uint16) if INTERPRETED and batch.dtype == torch.bfloat16 else batch


def count_tiles(product: Product, tile: int) -> int:
    count, height, width = product.out.shape
    down, across = -(-height // tile), -(-width // tile)
    return count * (down * (down + 1) // 2 if product.symmetric else down * across)


def scalars(product: Product) -> tuple[float | int, ...]:
    """Returns a product kernel's arguments between its tensors and its tile sizes."""
    left, right, out, alpha, addend, beta, symmetric, gain, shift, gains = product
    return (
        *map(float, (alpha, 0 if addend is None else beta, gain, shift)),
        0 if gains is None else gains.data_ptr(),  # as an address, so that its absence compiles nothing
        *(size // ALIGNMENT for size in (*out.shape[1:], left.shape[2])),
        *(not left.is_contiguous(), not right.is_contiguous()),
        int(symmetric),  # Triton 3.6's interpreter takes a bool only as a constant
    )


@triton.jit
def _lower_tile(index: tl.tensor) -> tl.tuple:
    """Numbers the tiles on and below the diagonal row by row."""
    row = ((tl.sqrt(8.0 * index + 1.0) - 1.0) * 0.5).to(tl.int32)
    # The root is approximate.
    row -= (row * (row + 1) // 2 > index).to(tl.int32)
    row += ((row + 1) * (row + 2) // 2 <= index).to(tl.int32)
    return row, index - row * (row + 1) // 2


@triton.jit
def _lower_tile_in_bands(index: tl.tensor, down: tl.tensor, BAND: tl.constexpr) -> tl.tuple:
    """Numbers the same tiles band by band: a band's rectangle column by column, and then its triangle."""
    top = _lower_tile(index)[0] // BAND * BAND  # a band has the same numbers in either order
    rows = tl.minimum(down - top, BAND)
    index -= top * (top + 1) // 2
    row, column = _lower_tile(tl.maximum(index - rows * top, 0))
    in_rectangle = index < rows * top
    return top + tl.where(in_rectangle, index % rows, row), tl.where(
        in_rectangle, index // rows, top + column
    )


@triton.jit
def tile_at(
    index: tl.tensor, height: tl.tensor, width: tl.tensor, symmetric: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    """Returns a square tile's matrix in the batch, and its first row and column."""
    BAND: tl.constexpr = _BAND_HEIGHT // TILE
    down, across = tl.cdiv(height, TILE), tl.cdiv(width, TILE)
    if symmetric:
        tiles = down * (down + 1) // 2
        row, column = _lower_tile_in_bands(index % tiles, down, BAND)
    else:
        tiles = down * across
        row, column = tl.swizzle2d(index % tiles // across, index % across, down, across, BAND)
    return index // tiles, row * TILE, column * TILE


@triton.jit
def tile_offsets(
    rows: tl.tensor, columns: tl.tensor, height: tl.tensor, width: tl.tensor, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    if TRANSPOSED:
        return rows[:, None] + columns[None, :].to(tl.int64) * height
    else:
        return rows[:, None].to(tl.int64) * width + columns[None, :]


@triton.jit
def dot_operand(tile: tl.tensor) -> tl.tensor:
    if tile.dtype == tl.uint16:
        return decode(tile, tl.float32)
    else:
        return tile


@triton.jit
def gain_of(gains: tl.tensor, item: tl.tensor) -> tl.tensor:
    """Returns a matrix's entry in `Product.gains`, or 1 if their address is 0."""
    return tl.load(gains.to(tl.int64).to(tl.pointer_type(tl.float32)) + item, gains != 0, other=1.0)


@triton.jit
def with_diagonal(total: tl.tensor, gain: tl.tensor, shift: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    along = tl.arange(0, TILE)
    return tl.where(along[:, None] == along[None, :], total * gain + shift, total)


@triton.jit
def lower_half(tile: tl.tensor, mirrored: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Makes a tile on the diagonal symmetric, which rounding leaves it only nearly."""
    along = tl.arange(0, TILE)
    return tl.where(along[:, None] >= along[None, :], tile, mirrored)
