"""Builds tables of matrices, for the passes that sum along rows or columns, or give each of those a factor.

Such a pass works on a direction D, times a factor for its row and one for its column. The table's operands
say what D is: a `MATRIX`, or else Adam's quotient if there is a `STATE1`, or else the (Nesterov) momentum.
The kernels know no rows or columns, only an outer axis and an inner one, along which memory runs.
"""

import itertools
import math
import zlib
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from .table import Formats, Operand, Region, Segment, Table, upload_integers


class LinePass(IntEnum):
    """A LinePass is an operation on a `LineTable`. Tiles write partial sums, which the caller adds up."""

    SUM_ALONG = 0  # D², for each index of the outer axis
    SUM_ACROSS = 1  # D², for each index of the inner axis
    SUM_PRODUCTS = 2  # W², W·D and D², for each matrix
    APPLY = 3  # W ← keep·W − step·D
    # SUM_ALONG, and SUM_ACROSS with each line divided by its norm, in one read. Lines must be whole.
    SUM_BOTH = 4


PRODUCTS = 3
LINE_EPS = 1e-20
"""Added to a line's norm before dividing by it."""


class Place(NamedTuple):
    """A Place locates a segment's factors and its partial sums. It is 64-bit words, as in csrc/launch.h."""

    matrix: int
    outer_start: int  # in that axis's factors, and in each of its partial sums
    outer_step: int
    inner_start: int
    inner_step: int
    along_layer: int  # the first partial sum that its tiles write, in the order of `LinePass`
    across_layer: int
    products_layer: int


class LineOperands(NamedTuple):
    """These are the small tensors of a launch. They are contiguous."""

    outer_factors: Tensor  # matrices x (rows or columns), in the table's `compute_dtype`
    inner_factors: Tensor
    numbers: Tensor  # in high precision: zeroed partial sums, or for APPLY each matrix's keep and step
    line_sums: Tensor | None = None  # matrices x lines, zeroed. SUM_BOTH leaves its sums along lines here.
    # Whether a sum first updates the moments, as ADAMW or MOMENTUM would. 8-bit ones cannot be.
    updates_moments: bool = False


class Box(NamedTuple):
    """A Box is a block of a matrix. Its first two dimensions number its rows, and the others its columns."""

    matrix: int
    segment: Segment
    start: tuple[int, int]  # of its first element, in the factors of the matrix's rows and of its columns
    steps: tuple[int, ...]  # in the same, for each dimension


def runs_along_rows(box: Box) -> bool:
    """Returns whether the box's columns are its inner axis."""
    shape, strides = box.segment.shape, box.segment.regions[Operand.PARAM].strides
    return min((d for d, size in enumerate(shape) if size > 1), key=strides.__getitem__, default=2) >= 2


def operands_of(kind: LinePass, formats: Formats, updates_moments: bool = False) -> set[Operand]:
    """Returns the operands that a pass reads or writes. `used_by` in csrc/lines.h mirrors it."""
    used = {Operand.GRAD, Operand.STATE0}
    if updates_moments:
        used |= {Operand.STATE1, Operand.STATE2}
    elif Operand.MATRIX in formats:
        used = {Operand.MATRIX}
    elif Operand.STATE1 in formats:
        used = {Operand.STATE0, Operand.STATE2 if Operand.STATE2 in formats else Operand.STATE1}
    if kind in (LinePass.SUM_PRODUCTS, LinePass.APPLY):
        used |= {Operand.PARAM, Operand.MASTER}
    return (used | ({Operand.AVERAGE} if kind == LinePass.APPLY else set())) & formats.keys()


class _Axis(NamedTuple):
    """An _Axis is one or more dimensions that are walked as one."""

    size: int
    strides: tuple[int, ...]  # each operand's, and last the factors'


def _axes(box: Box, dims: range) -> list[_Axis]:
    """Returns the rows' or the columns' dimensions, merged wherever they can be. The longest comes last."""
    found: list[_Axis] = []
    for d in reversed(dims):
        size = box.segment.shape[d]
        strides = (*(region.strides[d] for region in box.segment.regions.values()), box.steps[d])
        if found and strides == tuple(stride * found[-1].size for stride in found[-1].strides):
            found[-1] = found[-1]._replace(size=found[-1].size * size)
        elif size > 1:
            found.append(_Axis(size, strides))
    return sorted(found) or [_Axis(1, (1,) * (len(box.segment.regions) + 1))]


def _runs(box: Box, dims: range, start: int) -> list[tuple[_Axis, tuple[int, ...]]]:
    """Returns the longest of the merged `dims`, with its offsets at each index of the others."""
    *others, longest = _axes(box, dims)
    offsets = [(0,) * len(box.segment.regions) + (start,)]
    for size, strides in others:
        offsets = [tuple(o + i * s for o, s in zip(at, strides)) for at in offsets for i in range(size)]
    return [(longest, at) for at in offsets]


class Layers:
    """This hands out partial sums, so that no two tiles write to one. Tables that add up share it."""

    def __init__(self) -> None:
        self._first: dict[tuple[int, object], int] = {}
        self._used: dict[int, int] = {}
        self.count = 1

    def take(self, matrix: int, summed: object, count: int) -> int:
        """Reserves `count` partial sums, and returns the first.

        Segments that sum over the same indices of a matrix write to different rows or columns, and so share
        them.
        """
        if (matrix, summed) not in self._first:
            self._first[matrix, summed] = first = self._used.get(matrix, 0)
            self._used[matrix] = first + count
            self.count = max(self.count, first + count)
        return self._first[matrix, summed]


class LineTable(Table):
    """A LineTable holds boxes with the same formats and inner axis, as tiled segments of (outer, inner)."""

    def __init__(
        self,
        boxes: Sequence[Box],
        formats: Formats,
        device: torch.device,
        tile: tuple[int, int],
        lengths: tuple[int, int],
        layers: tuple[Layers, Layers, Layers],
    ):
        """Takes the `lengths` of a matrix's factors, and `layers` for rows, columns and products."""
        self._tile, self.outer_side = tile, int(not runs_along_rows(boxes[0]))
        outer, inner = self.outer_side, 1 - self.outer_side
        segments, self.places = [], list[Place]()
        for box in boxes:
            dims, regions = (range(2), range(2, len(box.steps))), box.segment.regions
            runs = (_runs(box, dims[s], box.matrix * lengths[s] + box.start[s]) for s in (outer, inner))
            for number, ((down, at), (across, plus)) in enumerate(itertools.product(*runs)):
                placed = {
                    op: Region(r.tensor, r.offset + at[n] + plus[n], (down.strides[n], across.strides[n]))
                    for n, (op, r) in enumerate(regions.items())
                }
                noise_id = zlib.crc32(bytes(str(number), "ascii"), box.segment.noise_id)
                segments.append(Segment(box.segment.param_index, (down.size, across.size), placed, noise_id))
                blocks, strips = self._tiles(segments[-1])
                lines = (at[-1], down.strides[-1], down.size), (plus[-1], across.strides[-1], across.size)
                self.places.append(
                    Place(
                        box.matrix,
                        *lines[0][:2],
                        *lines[1][:2],
                        layers[outer].take(box.matrix, lines[1], strips),
                        layers[inner].take(box.matrix, lines[0], blocks),
                        layers[2].take(box.matrix, lines, blocks * strips),
                    )
                )
        super().__init__(segments, formats, device)
        self.place_records = upload_integers(itertools.chain.from_iterable(self.places), device)

    def has_whole_lines(self, length: int) -> bool:
        """Returns whether every segment's lines have this length, and are contiguous, as SUM_BOTH needs."""
        return not self.is_int8 and all(
            segment.shape[1] == length
            and {place.inner_step, *(r.strides[1] for r in segment.regions.values())} == {1}
            for segment, place in zip(self.segments, self.places)
        )

    def unit_of(self, segment: Segment) -> tuple[int, int]:
        return self._tiles(segment)[1], self._tile[0] * segment.shape[1]

    def _tiles(self, segment: Segment) -> list[int]:
        return [-(-size // most) for size, most in zip(segment.shape, self._tile)]

    def _arranged(self, segment: Segment) -> Segment:
        return segment

    def _dims(self, segment: Segment) -> list[list[int]]:
        regions = segment.regions
        return [
            [segment.shape[d], *(regions[op].strides[d] if op in regions else 0 for op in Operand)]
            for d in (1, 0)
        ]

    def _chunk_count(self, segment: Segment) -> int:
        return math.prod(self._tiles(segment))
