"""The order of a product's tiles decides how many operands the programs that run together keep in L2."""

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from fused_optim_kernels.triton.tiles import tile_at  # noqa: E402
from tests.support.targets import HAS_GPU  # noqa: E402

pytestmark = pytest.mark.interpreter


@triton.jit
def _write_places(places, height, width, SYMMETRIC: tl.constexpr, TILE: tl.constexpr, COUNT: tl.constexpr):
    index = tl.program_id(0) * COUNT + tl.arange(0, COUNT)
    item, row, column = tile_at(index, height, width, SYMMETRIC, TILE)
    tl.store(places + 3 * index, item)
    tl.store(places + 3 * index + 1, row)
    tl.store(places + 3 * index + 2, column)


def row_by_row(matrices, height, width, symmetric, tile):
    return [
        (item, row, column)
        for item in range(matrices)
        for row in range(0, height, tile)
        for column in range(0, row + 1 if symmetric else width, tile)
    ]


def in_our_order(matrices, height, width, symmetric, tile):
    count = len(row_by_row(matrices, height, width, symmetric, tile))
    places = torch.empty(-(-count // 1024), 1024, 3, dtype=torch.int32, device="cuda" if HAS_GPU else "cpu")
    _write_places[(len(places),)](places, height, width, symmetric, tile, 1024)
    return list(map(tuple, places.view(-1, 3)[:count].tolist()))


@pytest.mark.parametrize("tile", [64, 128, 256])
@pytest.mark.parametrize("height", [16, 2048, 2064, 4368, 14336])
@pytest.mark.parametrize("symmetric", [False, True])
def test_each_tile_has_one_number(symmetric, height, tile):
    shape = 2, height, height if symmetric else 592, symmetric, tile
    assert sorted(in_our_order(*shape)) == row_by_row(*shape)


def mebibytes_read(places, programs):
    """Returns the mean of the distinct bytes that consecutive programs of XXᵀ read, in 1,024 columns of X."""
    runs = [places[start : start + programs] for start in range(len(places) - programs + 1)]
    strips = [len({(item, first) for item, *firsts in run for first in firsts}) for run in runs]
    return sum(strips) / len(strips) * 128 * 1024 * 2 / 2**20


@pytest.mark.parametrize(
    ("side", "programs", "in_rows", "in_bands"),
    [
        (4096, 132, 7.0, 6.4),
        (4096, 264, 8.9, 8.4),
        (8192, 132, 11.5, 6.5),
        (8192, 264, 12.4, 8.8),
    ],
)
def test_programs_that_run_together_read_the_documented_bytes(side, programs, in_rows, in_bands):
    shape = 4, side, side, True, 128
    found = [mebibytes_read(order(*shape), programs) for order in (row_by_row, in_our_order)]
    assert [round(mebibytes, 1) for mebibytes in found] == [in_rows, in_bands]
