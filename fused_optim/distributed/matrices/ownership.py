"""Gives an owner to each matrix that lies on several ranks."""

import bisect
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from fused_optim_kernels.interface import Backend
from fused_optim_kernels.table import Segment

from ...algorithms.matrix import MatrixAlgorithm, noise_stream
from ...algorithms.parts import Piece
from ...tensors import dtensor
from ...tensors.dtensor import Placement
from ...tensors.sharding import Coordinate, Sharding
from ..agreement import Agreement
from .balance import Cost, Pool, choose_owners
from .pieces import SlottedPart, slotted_parts

_ROUNDS_IN_THE_WORKSPACE = 16  # three rounds are under way at once, each with two buffers
_STREAMS_OF_PIECES = 2**24


class Channel(NamedTuple):
    """The device and dtype of matrices that can travel in one message."""

    device: torch.device
    dtype: torch.dtype


class MatrixJob(NamedTuple):
    """One matrix of a distributed weight, with the rank and the round that transform it."""

    part: SlottedPart
    batch: tuple[int, ...]  # in the local tensor
    number: int  # as `Segment.matrix`
    norm_index: int
    owner: Coordinate
    round: int


class DistributedWeight(NamedTuple):
    """Matrices of one weight that lie on several ranks alike, as shards, replicas or both.

    A sharded weight with a split may have two: the parts that are whole on this rank, and those that are cut.
    """

    position: int
    sharding: Sharding
    sharded_axes: tuple[int, ...]  # those that divide its matrices
    channel: Channel
    jobs: list[MatrixJob]  # in the order of `MatrixView.matrices`

    def is_in_replica(self, job: MatrixJob, axes: tuple[int, ...] | None = None) -> bool:
        """Whether this rank is in the owner's replica, going by all replicating axes or by some."""
        axes = self.sharding.axes(None) if axes is None else axes
        return all(job.owner[axis] == self.sharding.mesh.coordinate[axis] for axis in axes)

    def segments(self, whole: Segment) -> Iterator[tuple[MatrixJob, Piece, Segment]]:
        """One for each piece of a matrix in this rank's shard, which is `whole`."""
        spans, streams = (
            self.sharding.spans(),
            itertools.count(0 if self.sharded_axes else _STREAMS_OF_PIECES),
        )
        for job in self.jobs:
            for piece in job.part.pieces(spans):
                segment = job.part.segment(
                    piece, job.batch, whole, noise_stream(whole.noise_id, next(streams))
                )
                yield job, piece, segment._replace(gain=job.part.gain, matrix=job.number)


_Found = tuple[SlottedPart, tuple[int, ...], int, int]


class Ownership:
    """The matrices that this rank holds together with others, and the owner of each.

    Making it needs no communication, and a rank plans only for the pools that it is in.

    Attributes:
        weights: By position. A weight whose matrices are all this rank's alone is not there.
        answers_for: By position, for a sharded weight with parts that one rank has whole: whether this is the
            one of its shards' ranks that has the right state of each part.
        rounds: How many each channel needs here. Another rank may need more.
    """

    def __init__(
        self, agreement: Agreement, backend_of: Callable[[torch.device], Backend], workspace_cap: int
    ):
        self.weights: dict[int, list[DistributedWeight]] = {}
        self.answers_for: dict[int, list[bool]] = {}
        self.rounds: dict[Channel, int] = {}
        planned: list[tuple[DistributedWeight, list[_Found]]] = []
        counts = []
        for one in agreement.common:
            counts.append(0)
            sharding, shape = one.sharding, one.sharding.shape
            if not isinstance(one.algorithm, MatrixAlgorithm) or 0 in shape:
                continue
            batch_dims, device = one.algorithm.view.count_batch_dims(shape), dtensor.local(one.param).device
            sharded_axes, backend = sharding.axes(range(batch_dims, len(shape))), backend_of(device)
            if not sharded_axes and not sharding.axes(None):
                continue
            channel = Channel(device, one.algorithm.slot_dtype(one.param.dtype, backend))
            parts = slotted_parts(
                one.algorithm, shape, channel.dtype, one.algorithm.transform.alignment(backend)
            )
            matrices, spans = _local_matrices(sharding, batch_dims, parts), sharding.spans()
            uncut = _uncut_starts(sharding, parts) if sharded_axes else {part.first for part in parts}
            whole = [m for m in matrices if m[0].first in uncut and any(m[0].pieces(spans))]
            planned.append((DistributedWeight(one.position, sharding, (), channel, []), whole))
            if len(uncut) < len(parts):
                cut = [m for m in matrices if m[0].first not in uncut]
                planned.append((DistributedWeight(one.position, sharding, sharded_axes, channel, []), cut))
                counts[-1] = len(parts) * math.prod(shape[:batch_dims])
                self.rounds.setdefault(channel, 0)
            if sharded_axes and uncut:
                is_first = not any(sharding.mesh.coordinate[axis] for axis in sharded_axes)
                held = {part.first for part, *_ in whole}
                self.answers_for[one.position] = [
                    p.first in held if p.first in uncut else is_first for p in parts
                ]
            self.weights[one.position] = []

        starts, self.norm_count = agreement.number(counts)
        first_indices = {one.position: start for one, start in zip(agreement.common, starts)}
        # Replicas of whole matrices need no rounds, and so are balanced by themselves.
        costs: dict[Channel | None, dict[Pool, list[Cost]]] = defaultdict(lambda: defaultdict(list))
        planned = [(weight, matrices) for weight, matrices in planned if matrices]
        for weight, matrices in planned:
            costs[_channel_of(weight)][_pool_of(weight)] += [part.cost for part, *_ in matrices]
        choices = {
            (channel, pool): iter(found)
            for channel, pools in costs.items()
            for pool, found in choose_owners(
                pools, workspace_cap / _ROUNDS_IN_THE_WORKSPACE if channel else math.inf
            ).items()
        }
        for weight, matrices in planned:
            self.weights[weight.position].append(weight)
            for (part, batch, number, overall), choice in zip(
                matrices, choices[_channel_of(weight), _pool_of(weight)]
            ):
                owner = weight.sharding.mesh.coordinate_of[choice.owner]
                weight.jobs.append(
                    MatrixJob(
                        part, batch, number, first_indices[weight.position] + overall, owner, choice.round
                    )
                )
                if weight.sharded_axes:
                    self.rounds[weight.channel] = max(self.rounds[weight.channel], choice.round + 1)


def _channel_of(weight: DistributedWeight) -> Channel | None:
    return weight.channel if weight.sharded_axes else None


def _pool_of(weight: DistributedWeight) -> Pool:
    return weight.sharding.mesh.ranks_along(weight.sharded_axes + weight.sharding.axes(None))


def _uncut_starts(sharding: Sharding, parts: list[SlottedPart]) -> set[int]:
    """The first outputs of the parts that some rank holds in one piece, as it may a head."""
    (out, *ins), period = parts[0].dims, parts[0].period
    if len(parts) == 1 or period < sharding.shape[out] or sharding.axes(ins):
        return set()
    ends = _span_ends(sharding.shape, sharding.placements, sharding.mesh.sizes, out)
    return {part.first for part in parts if ends[bisect.bisect(ends, part.first)] >= part.first + part.size}


@functools.lru_cache(maxsize=256)
def _span_ends(
    shape: tuple[int, ...], placements: tuple[Placement | None, ...], sizes: tuple[int, ...], dim: int
) -> list[int]:
    """Of all the ranks' spans of one dimension, in order."""
    indices = (range(size if cut and cut.dim == dim else 1) for cut, size in zip(placements, sizes))
    shards = (dtensor.spans_at(shape, placements, sizes, at)[dim] for at in itertools.product(*indices))
    return sorted(span.start + span.length for spans in shards for span in spans)


def _local_matrices(sharding: Sharding, batch_dims: int, parts: list[SlottedPart]) -> list[_Found]:
    """Each with its index in the local batch, and its numbers among this rank's matrices and the weight's."""
    batch_shape = sharding.shape[:batch_dims]
    held = list(map(dtensor.indices, sharding.spans()[:batch_dims]))
    found: list[_Found] = []
    for number, part in enumerate(parts):
        for pairs in itertools.product(*map(enumerate, held)):
            flat = number
            for (_, index), size in zip(pairs, batch_shape):
                flat = flat * size + index
            found.append((part, tuple(local for local, _ in pairs), len(found), flat))
    return found
