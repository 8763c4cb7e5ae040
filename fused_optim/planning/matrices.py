"""Describes what one rank holds of each of a parameter's matrices, and of their state."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fused_optim_kernels.line_table import Box
from fused_optim_kernels.table import Region, Segment

from ..algorithms import hyperball
from ..algorithms.matrix import noise_stream
from ..algorithms.parts import Part, Piece, dot, parts_of
from ..algorithms.slots import Axis, StateSlot, long_side
from ..tensors import dtensor
from ..tensors.dtensor import Span
from ..tensors.sharding import Sharding
from .operands import LocalParam, ParamInfo

AllReduce = Callable[[Tensor, Sharding, Sequence[int]], Tensor]
"""Sums a tensor, in place, over the ranks that hold the other shards along some dimensions of a parameter."""


def alone(tensor: Tensor, sharding: Sharding, dims: Sequence[int]) -> Tensor:
    return tensor


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


class LocalMatrix(NamedTuple):
    """A LocalMatrix is one matrix, of which this rank may hold all, some pieces or nothing."""

    param: LocalParam
    part: Part
    part_number: int
    batch: tuple[int, ...]  # in the local tensor
    segments: Sequence[Segment] = ()  # one for each piece

    @classmethod
    def of(cls, param: LocalParam, number: int, segments: Sequence[Segment] = ()) -> "LocalMatrix":
        """Returns matrix `number`, which counts this rank's batch within each part, like `Segment.matrix`."""
        parts, batch_shape = _parts_and_batch(param.info)
        part_number, within = divmod(number, math.prod(batch_shape))
        batch = tuple(
            within // stride % size for stride, size in zip(contiguous_strides(batch_shape), batch_shape)
        )
        return cls(param, parts[part_number], part_number, batch, segments)

    def _rows(self) -> Iterator[tuple[Piece, int]]:
        """Yields its rows as pieces of one column, each with its start among this rank's rows."""
        spans, start = self.param.info.sharding.spans(), 0
        one_column = [own if dim == self.part.dims[0] else (Span(0, 1),) for dim, own in enumerate(spans)]
        for piece in self.part.pieces(one_column):
            yield piece, start
            start += math.prod(piece.shape)

    def _in_shape(self) -> tuple[int, ...]:
        held = self.param.info.sharding.local_shape
        return tuple(held[dim] for dim in self.part.dims[1:])

    def lengths(self) -> tuple[int, int]:
        """Returns how many rows and columns this rank has factors for."""
        return sum(math.prod(piece.shape) for piece, _ in self._rows()), math.prod(self._in_shape())

    def boxes(self, index: int) -> Iterator[Box]:
        """Yields a box for each piece. `index` is the matrix's position in its batch."""
        starts = {piece.local_start[0]: start for piece, start in self._rows()}
        steps = contiguous_strides(self._in_shape())
        for piece, segment in zip(self.part.pieces(self.param.info.sharding.spans()), self.segments):
            row, *column = piece.local_start
            yield Box(index, segment, (starts[row], dot(column, steps)), (piece.shape[1], 1, *steps))

    def state_boxes(self, slot: StateSlot) -> Iterator[tuple[tuple[int, ...], Region, Region]]:
        """Yields each box of a slot: its shape, its region in the state, and that in this matrix's vector."""
        if slot.is_for_long_side and long_side(self.part.fans) != slot.along:
            return
        state, _ = self.param.lines[slot.key]
        if slot.along == Axis.ROWS:
            for piece, start in self._rows():
                region = self.part.in_shard(piece, self.batch, state)
                yield piece.shape, region, Region(0, start, contiguous_strides(piece.shape))
            return
        shape = self._in_shape() if slot.along == Axis.COLUMNS else (1,) * len(self.part.dims[1:])
        if 0 not in shape:
            out, *ins = (state.strides[dim] for dim in self.part.dims)
            offset = dot(self.batch, state.strides) + self.part_number * out
            yield shape, Region(state.tensor, offset, tuple(ins)), Region(0, 0, contiguous_strides(shape))


def _parts_and_batch(info: ParamInfo) -> tuple[list[Part], tuple[int, ...]]:
    view, shape = info.algorithm.stacked_view, info.sharding.shape
    assert view
    return parts_of(view, shape), info.sharding.local_shape[: view.count_batch_dims(shape)]


def all_matrices(param: LocalParam) -> Iterator[LocalMatrix]:
    """Yields each of a parameter's matrices, with segments of the parameter's own tensors."""
    if 0 in param.info.sharding.shape:
        return
    parts, batch_shape = _parts_and_batch(param.info)
    whole, spans = param.whole, param.info.sharding.spans()
    streams = itertools.count(1)
    for number in range(len(parts) * math.prod(batch_shape)):
        matrix = LocalMatrix.of(param, number)
        segments = [
            matrix.part.segment(piece, matrix.batch, whole, noise_stream(whole.noise_id, next(streams)))
            for piece in matrix.part.pieces(spans)
        ]
        yield matrix._replace(segments=segments)


def why_without_radius(infos: Iterable[ParamInfo], all_reduce: AllReduce) -> str | None:
    """Names a parameter that Hyperball could never move. It waits for the device, and may be a collective."""
    found = []
    for info in infos:
        has_radius = any(slot.key == hyperball.RADIUS.key for slot in info.algorithm.slots)
        if has_radius and 0 not in info.sharding.shape:
            (parts, batch_shape), sharding = _parts_and_batch(info), info.sharding
            weight = sharding.local(info.param).detach().reshape(sharding.local_shape)
            out, *ins = parts[0].dims
            rows = torch.tensor(dtensor.indices(sharding.spans()[out]), dtype=torch.int64, device="cpu")
            starts = torch.tensor([part.first for part in parts], device="cpu")
            numbers = torch.bucketize(rows % parts[0].period, starts, right=True) - 1
            is_live = torch.linalg.vector_norm(weight, 1, ins).ne(0).float().cpu()
            live_rows = is_live.new_zeros(*batch_shape, len(parts)).index_add_(-1, numbers, is_live)
            if not all_reduce(live_rows, sharding, parts[0].dims).all():
                found.append(f"{info.name}: {'it' if live_rows.numel() == 1 else 'one of its matrices'}")
    if not found:
        return None
    return (
        f"{found[0]} is all zeros, and hyperball=True keeps each matrix's initial norm, so it can never "
        "change. Initialise it with nonzero values, or give it hyperball=False."
    )
