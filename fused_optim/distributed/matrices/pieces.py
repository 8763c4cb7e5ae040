"""Where a rank's shard meets one matrix of a weight. A matrix is indexed as (repeat, size, *in)."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from fused_optim_kernels.table import Operand, Region, Segment

from ...algorithms.matrix import MatrixAlgorithm
from ...algorithms.transforms import MatrixBucket
from ...tensors.dtensor import Spans
from .balance import Cost

_ALIGNMENT = 8  # elements, so that every piece of a message can use vector loads


class Piece(NamedTuple):
    """A box of a matrix."""

    shape: tuple[int, ...]
    start: tuple[int, ...]  # in the matrix
    local_start: tuple[int, ...]  # in the shard, as (out, *in)

    @property
    def message_size(self) -> int:
        return -(-math.prod(self.shape) // _ALIGNMENT) * _ALIGNMENT


class Part(NamedTuple):
    """One part of a weight's split, which is a matrix for each index of the batch."""

    dims: tuple[int, ...]  # the weight's out dimension, and then its in dimensions
    first: int  # its outputs are [first, first + size) in each period
    size: int
    period: int
    bucket: MatrixBucket
    slot_strides: tuple[int, ...]
    gain: float
    cost: Cost

    def pieces(self, spans: Sequence[Spans]) -> Iterator[Piece]:
        """Of the shard that holds `spans` of the weight."""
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
        offset = whole.offset + _dot(batch, whole.strides) + _dot(piece.local_start, strides)
        return Region(whole.tensor, offset, (self.period * strides[0], *strides))

    def in_slot(self, piece: Piece, slot: int) -> Region:
        offset = slot * self.bucket.rows * self.bucket.columns + _dot(piece.start, self.slot_strides)
        return Region(0, offset, self.slot_strides)

    def in_message(self, piece: Piece, offset: int) -> Region:
        """Dense, in the order of a contiguous weight."""
        order = list(range(len(piece.shape)))
        if self.dims[0] > self.dims[1]:  # transposed
            order.insert(0, order.pop(2))
        strides, stride = [0] * len(order), 1
        for dim in reversed(order):
            strides[dim], stride = stride, stride * piece.shape[dim]
        return Region(0, offset, tuple(strides))


def _dot(indices: Sequence[int], strides: Sequence[int]) -> int:
    return sum(index * stride for index, stride in zip(indices, strides))


def _with_local_starts(spans: Spans) -> list[tuple[int, int, int]]:
    starts = itertools.accumulate((span.length for span in spans), initial=0)
    return [(*span, local_start) for span, local_start in zip(spans, starts)]


@functools.lru_cache(maxsize=256)
def parts_of(
    algorithm: MatrixAlgorithm, shape: tuple[int, ...], dtype: torch.dtype, alignment: int
) -> list[Part]:
    """In the order of `MatrixView.matrices`. Only the global shape counts, so all ranks agree."""
    view, batch_dims = algorithm.view, algorithm.view.count_batch_dims(shape)
    out = batch_dims + view.transposed
    dims = (out, *(dim for dim in range(batch_dims, len(shape)) if dim != out))
    one = (1,) * batch_dims + shape[batch_dims:]
    whole = Segment(0, one, {Operand.PARAM: Region(0, 0, torch.empty(one, device="meta").stride())}, 0)
    sizes, parts = view.part_sizes(shape), []
    for matrix, size, first in zip(view.matrices(whole), sizes, itertools.accumulate(sizes, initial=0)):
        bucket, segment = algorithm.lay_out(matrix, dtype, alignment)
        message_bytes, transform = matrix.fan_out * matrix.fan_in * dtype.itemsize, bucket.transform
        cost = Cost(transform.flops(bucket), message_bytes, transform.workspace_bytes(bucket))
        gain, strides = segment.gain, segment.regions[Operand.MATRIX].strides
        parts.append(Part(dims, first, size, sum(sizes), bucket, strides, gain, cost))
    return parts
