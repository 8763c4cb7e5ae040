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
from ...planning.operands import ParamInfo
from ...tensors import dtensor
from ...tensors.dtensor import Placement
from ...tensors.sharding import Coordinate, Sharding
from ..agreement import Agreement
from .balance import Cost, Pool, choose_owners
from .pieces import SlottedPart, slotted_parts

_ROUNDS_IN_THE_WORKSPACE = 16  # three rounds are under way at once, each with two buffers
_STREAMS_OF_PIECES = 2**24


class Channel(NamedTuple):
    """A Channel is the device and dtype of matrices that can travel in one message."""

    device: torch.device
    dtype: torch.dtype


class MatrixJob(NamedTuple):
    """A MatrixJob is one matrix of a distributed weight, with the rank and round that transform it."""

    part: SlottedPart
    batch: tuple[int, ...]  # in the local tensor
    number: int  # as `Segment.matrix`
    norm_index: int
    owner: Coordinate
    round: int


class DistributedWeight(NamedTuple):
    """This holds the matrices of one weight that are spread alike over ranks, as shards, replicas or both.

    A sharded weight with a split may have two: one for the parts that are whole here, and one for the rest.
    """

    position: int
    sharding: Sharding
    sharded_axes: tuple[int, ...]  # those that divide its matrices
    channel: Channel
    jobs: list[MatrixJob]  # in the order of `whole_matrices`

    def is_in_replica(self, job: MatrixJob, axes: tuple[int, ...] | None = None) -> bool:
        """Returns whether this rank is in the owner's replica, along `axes` or all replicating axes."""
        axes = self.sharding.axes(None) if axes is None else axes
        return all(job.owner[axis] == self.sharding.mesh.coordinate[axis] for axis in axes)

    def segments(self, whole: Segment) -> Iterator[tuple[MatrixJob, Piece, Segment]]:
        """Yields a segment for each piece of a matrix in this rank's shard, whose segment is `whole`."""
        spans = self.sharding.spans()
        streams = itertools.count(0 if self.sharded_axes else _STREAMS_OF_PIECES)
        for job in self.jobs:
            for piece in job.part.pieces(spans):
                noise_id = noise_stream(whole.noise_id, next(streams))
                segment = job.part.segment(piece, job.batch, whole, noise_id)
                yield job, piece, segment._replace(gain=job.part.gain, matrix=job.number)


_Found = tuple[SlottedPart, tuple[int, ...], int, int]
_Planned = list[tuple[DistributedWeight, list[_Found]]]
_BackendOf = Callable[[torch.device], Backend]


class Ownership:
    """An Ownership lists the matrices that this rank holds together with others, and the owner of each.

    Making it needs no communication, and a rank plans only for the pools that it is in.

    Attributes:
        weights: The distributed weights, by position. A weight that no other rank shares is left out.
        answers_for: For each part, whether this is the one shard's rank that has its right state. It lists,
            by position, the sharded weights that have parts that one rank holds whole.
        rounds: How many rounds each channel needs here. Another rank may need more.
    """

    def __init__(self, agreement: Agreement, backend_of: _BackendOf, workspace_cap: int):
        self.weights: dict[int, list[DistributedWeight]] = {}
        self.answers_for: dict[int, list[bool]] = {}
        self.rounds: dict[Channel, int] = {}
        planned: _Planned = []
        counts = []
        for one in agreement.common:
            found, norm_count = self._find_matrices(one, backend_of)
            planned += [(weight, matrices) for weight, matrices in found if matrices]
            counts.append(norm_count)
        starts, self.norm_count = agreement.number(counts)
        first_norms = {one.position: start for one, start in zip(agreement.common, starts)}
        self._assign_owners(planned, first_norms, workspace_cap / _ROUNDS_IN_THE_WORKSPACE)

    def _find_matrices(self, one: ParamInfo, backend_of: _BackendOf) -> tuple[_Planned, int]:
        """Returns a weight's whole and sharded matrices, and how many norms it needs all-reduced."""
        sharding, shape, algorithm = one.sharding, one.sharding.shape, one.algorithm
        if not isinstance(algorithm, MatrixAlgorithm) or 0 in shape:
            return [], 0
        batch_dims, device = algorithm.view.count_batch_dims(shape), dtensor.local(one.param).device
        sharded_axes, backend = sharding.axes(range(batch_dims, len(shape))), backend_of(device)
        if not sharded_axes and not sharding.axes(None):
            return [], 0
        self.weights[one.position] = []
        channel = Channel(device, algorithm.slot_dtype(one.param.dtype, backend))
        parts = slotted_parts(algorithm, shape, channel.dtype, algorithm.transform.alignment(backend))
        matrices, spans = _local_matrices(sharding, batch_dims, parts), sharding.spans()
        unsharded = _unsharded_starts(sharding, parts) if sharded_axes else {part.first for part in parts}
        whole = [m for m in matrices if m[0].first in unsharded and any(m[0].pieces(spans))]
        if sharded_axes and unsharded:
            is_first = not any(sharding.mesh.coordinate[axis] for axis in sharded_axes)
            held = {part.first for part, *_ in whole}
            answers = [part.first in held if part.first in unsharded else is_first for part in parts]
            self.answers_for[one.position] = answers
        found = [(DistributedWeight(one.position, sharding, (), channel, []), whole)]
        if len(unsharded) >= len(parts):
            return found, 0
        sharded = [m for m in matrices if m[0].first not in unsharded]
        found.append((DistributedWeight(one.position, sharding, sharded_axes, channel, []), sharded))
        self.rounds.setdefault(channel, 0)
        return found, len(parts) * math.prod(shape[:batch_dims])

    def _assign_owners(self, planned: _Planned, first_norms: dict[int, int], round_bytes: float) -> None:
        # Replicas of whole matrices need no rounds, and so are balanced by themselves.
        costs: dict[Channel | None, dict[Pool, list[Cost]]] = defaultdict(lambda: defaultdict(list))
        for weight, matrices in planned:
            costs[_channel_of(weight)][_pool_of(weight)] += [part.cost for part, *_ in matrices]
        choices = {
            (channel, pool): iter(found)
            for channel, pools in costs.items()
            for pool, found in choose_owners(pools, round_bytes if channel else math.inf).items()
        }
        for weight, matrices in planned:
            self.weights[weight.position].append(weight)
            own_choices = choices[_channel_of(weight), _pool_of(weight)]
            for (part, batch, number, overall), choice in zip(matrices, own_choices):
                owner = weight.sharding.mesh.coordinate_of[choice.owner]
                norm_index = first_norms[weight.position] + overall
                weight.jobs.append(MatrixJob(part, batch, number, norm_index, owner, choice.round))
                if weight.sharded_axes:
                    self.rounds[weight.channel] = max(self.rounds[weight.channel], choice.round + 1)


def _channel_of(weight: DistributedWeight) -> Channel | None:
    return weight.channel if weight.sharded_axes else None


def _pool_of(weight: DistributedWeight) -> Pool:
    return weight.sharding.mesh.ranks_along(weight.sharded_axes + weight.sharding.axes(None))


def _unsharded_starts(sharding: Sharding, parts: list[SlottedPart]) -> set[int]:
    """Returns the first output of each part, such as a head, that some rank holds in one piece."""
    (out, *ins), period = parts[0].dims, parts[0].period
    if len(parts) == 1 or period < sharding.shape[out] or sharding.axes(ins):
        return set()
    ends = _span_ends(sharding.shape, sharding.placements, sharding.mesh.sizes, out)
    return {part.first for part in parts if ends[bisect.bisect(ends, part.first)] >= part.first + part.size}


@functools.lru_cache(maxsize=256)
def _span_ends(
    shape: tuple[int, ...], placements: tuple[Placement | None, ...], sizes: tuple[int, ...], dim: int
) -> list[int]:
    """Returns where every rank's spans of one dimension end, in order."""
    indices = (range(size if placed and placed.dim == dim else 1) for placed, size in zip(placements, sizes))
    shards = (dtensor.spans_at(shape, placements, sizes, at)[dim] for at in itertools.product(*indices))
    return sorted(span.start + span.length for spans in shards for span in spans)


def _local_matrices(sharding: Sharding, batch_dims: int, parts: list[SlottedPart]) -> list[_Found]:
    """Returns each local matrix: its part, local batch index, number here, and number in the weight."""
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
