"""Finds where a rank's shard meets one matrix of a weight. A matrix is indexed as (repeat, size, *in)."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fused_optim_kernels.table import Region, Segment

from ..tensors.dtensor import Span, Spans
from .matrix_view import MatrixView


class Piece(NamedTuple):
    """A Piece is a box of a matrix that lies in one shard."""

    shape: tuple[int, ...]
    start: tuple[int, ...]  # in the matrix
    local_start: tuple[int, ...]  # in the shard, as (out, *in)


@dataclass(frozen=True)
class Part:
    """A Part is one division of a weight's split. It has a matrix for each index of the batch."""

    dims: tuple[int, ...]  # the weight's out dimension, and then its in dimensions
    first: int  # its outputs are [first, first + size) in each period
    size: int
    period: int
    fans: tuple[int, int]

    def pieces(self, spans: Sequence[Spans]) -> Iterator[Piece]:
        """Yields this part's pieces in the shard that holds `spans` of the weight."""
        outs, *ins = (_with_local_starts(spans[dim]) for dim in self.dims)
        for (start, length, local_start), *inner in itertools.product(outs, *ins):
            in_start, in_shape, in_local = zip(*inner)
            row, end = self._rows_before(start), self._rows_before(start + length)
            while row < end:  # the end of a repeat, whole repeats, and the start of one
                repeat, within = divmod(row, self.size)
                count = min(self.size - within, end - row)
                repeats = (end - row) // self.size if count == self.size else 1
                local = local_start + repeat * self.period + self.first + within - start
                yield Piece((repeats, count, *in_shape), (repeat, within, *in_start), (local, *in_local))
                row += repeats * count

    def _rows_before(self, output: int) -> int:
        repeat, within = divmod(output, self.period)
        return repeat * self.size + min(max(within - self.first, 0), self.size)

    def in_shard(self, piece: Piece, batch: Sequence[int], whole: Region) -> Region:
        strides = [whole.strides[dim] for dim in self.dims]
        offset = whole.offset + dot(batch, whole.strides) + dot(piece.local_start, strides)
        return Region(whole.tensor, offset, (self.period * strides[0], *strides))

    def segment(self, piece: Piece, batch: Sequence[int], whole: Segment, noise_id: int) -> Segment:
        """Returns the segment of one piece, given `whole`, the segment of the shard."""
        regions = {operand: self.in_shard(piece, batch, region) for operand, region in whole.regions.items()}
        return Segment(whole.param_index, piece.shape, regions, noise_id)


def dot(indices: Sequence[int], strides: Sequence[int]) -> int:
    return sum(index * stride for index, stride in zip(indices, strides))


def _with_local_starts(spans: Spans) -> list[tuple[int, int, int]]:
    starts = itertools.accumulate((span.length for span in spans), initial=0)
    return [(*span, local_start) for span, local_start in zip(spans, starts)]


@functools.lru_cache(maxsize=256)
def parts_of(view: MatrixView, shape: tuple[int, ...]) -> list[Part]:
    """Returns the parts in `whole_matrices` order. It takes the global shape, so all ranks agree."""
    dims, sizes = view.matrix_dims(shape), view.part_sizes(shape)
    period, fan_in = sum(sizes), math.prod(shape[dim] for dim in dims[1:])
    return [
        Part(dims, first, size, period, (shape[dims[0]] // period * size, fan_in))
        for size, first in zip(sizes, itertools.accumulate(sizes, initial=0))
    ]


def whole_matrices(view: MatrixView, whole: Segment) -> Iterator[tuple[Part, Segment]]:
    """Yields each matrix of an unsharded weight, by part and then by its place in the batch."""
    spans = [(Span(0, size),) for size in whole.shape]
    batch_shape = whole.shape[: view.count_batch_dims(whole.shape)]
    for part in parts_of(view, whole.shape):
        (piece,) = part.pieces(spans)
        for batch in itertools.product(*map(range, batch_shape)):
            yield part, part.segment(piece, batch, whole, whole.noise_id)
