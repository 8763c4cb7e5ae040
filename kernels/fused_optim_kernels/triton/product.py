"""Batched matrix products with a fused addend. A symmetric one computes only its lower tiles."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..eager.product import product as blas_product
from .codecs import INTERPRETED, decode, encode
from .launch import COMPILE_OPTIONS, launching_on, register_budget

ALIGNMENT = 16
"""Loads are only pipelined when dimensions are multiples of this, so batches are padded with zeros."""

_UNIT = tl.constexpr(ALIGNMENT)
_BAND = tl.constexpr(8)  # rows of tiles that run together, and so share their operands in L2


@triton.jit
def _lower_tile(index: tl.tensor) -> tl.tuple:
    """Numbers the tiles on and below the diagonal row by row."""
    row = ((tl.sqrt(8.0 * index + 1.0) - 1.0) * 0.5).to(tl.int32)
    # The root is approximate.
    row -= (row * (row + 1) // 2 > index).to(tl.int32)
    row += ((row + 1) * (row + 2) // 2 <= index).to(tl.int32)
    return row, index - row * (row + 1) // 2


@triton.jit
def _tile_offsets(
    rows: tl.tensor,
    columns: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    if TRANSPOSED:
        return rows[:, None] + columns[None, :].to(tl.int64) * height
    else:
        return rows[:, None].to(tl.int64) * width + columns[None, :]


@triton.jit
def _dot_operand(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if pointers.dtype.element_ty != tl.uint16:
        return tl.load(pointers, mask, other=0)
    elif INTERPRETED:  # which cannot multiply bfloat16
        return decode(tl.load(pointers, mask, other=0), tl.float32)
    else:
        return tl.load(pointers.to(tl.pointer_type(tl.bfloat16)), mask, other=0)


# Sizes come in units of 16, so that one compiled kernel knows every size's alignment.
@triton.jit(do_not_specialize=["height_units", "width_units", "depth_units"])
def _product(
    left: tl.tensor,
    right: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    alpha: tl.float32,
    beta: tl.float32,
    height_units: tl.int32,
    width_units: tl.int32,
    depth_units: tl.int32,
    LEFT_TRANSPOSED: tl.constexpr,
    RIGHT_TRANSPOSED: tl.constexpr,
    SYMMETRIC: tl.constexpr,
    TILE: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> None:
    height, width, depth = height_units * _UNIT, width_units * _UNIT, depth_units * _UNIT
    tiles_down, tiles_across = tl.cdiv(height, TILE), tl.cdiv(width, TILE)
    if SYMMETRIC:
        tiles = tiles_down * (tiles_down + 1) // 2
        tile_row, tile_column = _lower_tile(tl.program_id(0) % tiles)
    else:
        tiles = tiles_down * tiles_across
        index = tl.program_id(0) % tiles
        tile_row, tile_column = tl.swizzle2d(
            index // tiles_across, index % tiles_across, tiles_down, tiles_across, _BAND
        )
    item = (tl.program_id(0) // tiles).to(tl.int64)
    rows = tile_row * TILE + tl.arange(0, TILE)
    columns = tile_column * TILE + tl.arange(0, TILE)
    inner = tl.arange(0, TILE_DEPTH)

    left += item * height * depth
    right += item * depth * width
    left_offsets = _tile_offsets(rows, inner, height, depth, LEFT_TRANSPOSED)
    right_offsets = _tile_offsets(inner, columns, depth, width, RIGHT_TRANSPOSED)
    total = tl.zeros((TILE, TILE), tl.float32)
    for done in range(0, depth, TILE_DEPTH):
        left_mask = (rows[:, None] < height) & (inner[None, :] < depth - done)
        right_mask = (inner[:, None] < depth - done) & (columns[None, :] < width)
        left_tile = _dot_operand(left + left_offsets, left_mask)
        right_tile = _dot_operand(right + right_offsets, right_mask)
        total = tl.dot(left_tile, right_tile, total, input_precision="ieee")
        left += TILE_DEPTH * (height if LEFT_TRANSPOSED else 1)
        right += TILE_DEPTH * (1 if RIGHT_TRANSPOSED else width)

    offsets = item * height * width + _tile_offsets(rows, columns, height, width, False)
    mask = (rows[:, None] < height) & (columns[None, :] < width)
    total *= alpha
    if addend is not None:
        total += beta * decode(tl.load(addend + offsets, mask, other=0), tl.float32)
    result = encode(total, out.dtype.element_ty)
    if SYMMETRIC:
        mirrored = tl.trans(result)
        if tile_row == tile_column:
            # Rounding leaves a diagonal tile only nearly symmetric.
            result = tl.where(rows[:, None] >= columns[None, :], result, mirrored)
        else:
            mirror = item * height * width + _tile_offsets(columns, rows, height, width, False)
            tl.store(out + mirror, mirrored, (columns[:, None] < height) & (rows[None, :] < width))
    tl.store(out + offsets, result, mask)


class _Tiling(NamedTuple):
    side: int
    depth: int
    warps: int
    registers: int | None = None


def _tiling(out: Tensor) -> _Tiling:
    """Fixed by the shape: no autotuning, and every rank adds in the same order."""
    if out.dtype == torch.float32:
        return _Tiling(64, 16, 4)  # no tensor cores, so the operands live in registers
    # 128 is the largest side that does not spill; below 64, Hopper loses its wgmma instruction.
    # Under 512, or with a last tile that is mostly padding, large tiles leave a triangle little to save.
    side = min(out.shape[1:])
    # In bfloat16, whose rounding takes more registers, they spill on Triton 3.6.
    is_large = side >= 512 and -side % 128 <= side // 16 and out.dtype == torch.float16
    return _Tiling(128, 64, 8) if is_large else _Tiling(64, 64, 4, registers=168)


def _as_stored(batch: Tensor) -> Tensor:
    return batch.view(torch.uint16) if batch.dtype == torch.bfloat16 else batch


def product(
    left: Tensor,
    right: Tensor,
    out: Tensor,
    *,
    alpha: float = 1.0,
    addend: Tensor | None = None,
    beta: float = 0.0,
    symmetric: bool = False,
) -> None:
    if out.dtype == torch.float64:  # not every target has a float64 `tl.dot`
        blas_product(left, right, out, alpha=alpha, addend=addend, beta=beta, symmetric=symmetric)
        return
    count, height, width = out.shape
    tiling = _tiling(out)
    down, across = triton.cdiv(height, tiling.side), triton.cdiv(width, tiling.side)
    tiles = down * (down + 1) // 2 if symmetric else down * across
    with launching_on(out.device):
        _product[(count * tiles,)](
            _as_stored(left),
            _as_stored(right),
            None if addend is None else _as_stored(addend),
            _as_stored(out),
            float(alpha),
            float(beta),
            height // ALIGNMENT,
            width // ALIGNMENT,
            left.shape[2] // ALIGNMENT,
            LEFT_TRANSPOSED=not left.is_contiguous(),
            RIGHT_TRANSPOSED=not right.is_contiguous(),
            SYMMETRIC=symmetric,
            TILE=tiling.side,
            TILE_DEPTH=tiling.depth,
            num_warps=tiling.warps,
            num_stages=3,
            **register_budget(out.device, tiling.registers),
            **COMPILE_OPTIONS,
        )
