"""Gives an owner to each matrix that lies on several ranks."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from fused_optim_kernels.interface import Backend
from fused_optim_kernels.table import Segment

from ...algorithms.matrix import MatrixAlgorithm, noise_stream
from ...tensors import dtensor
from ...tensors.sharding import Coordinate, Sharding
from ..agreement import Agreement
from .balance import Cost, Pool, choose_owners
from .pieces import Part, Piece, parts_of

_ROUNDS_IN_THE_WORKSPACE = 16  # three rounds are under way at once, each with two buffers


class Channel(NamedTuple):
    """The device and dtype of matrices that can travel in one message."""

    device: torch.device
    dtype: torch.dtype


class MatrixJob(NamedTuple):
    """One matrix of a distributed weight, with the rank and the round that transform it."""

    part: Part
    batch: tuple[int, ...]  # in the local tensor
    norm_index: int
    owner: Coordinate
    round: int


class DistributedWeight(NamedTuple):
    """A weight whose matrices lie on several ranks, as shards, replicas or both."""

    sharding: Sharding
    cut_axes: tuple[int, ...]  # those that divide its matrices
    channel: Channel
    jobs: list[MatrixJob]  # in the order of `MatrixView.matrices`

    def is_in_replica(self, job: MatrixJob, axes: tuple[int, ...] | None = None) -> bool:
        """Whether this rank is in the owner's replica, going by all replicating axes or by some."""
        axes = self.sharding.axes(None) if axes is None else axes
        return all(job.owner[axis] == self.sharding.grid.coordinate[axis] for axis in axes)

    def segments(self, whole: Segment) -> Iterator[tuple[MatrixJob, Piece, Segment]]:
        """One for each piece of a matrix in this rank's shard, which is `whole`."""
        spans, regions, number = self.sharding.spans(), whole.regions, 0
        for job in self.jobs:
            for piece in job.part.pieces(spans):
                placed = {op: job.part.in_shard(piece, job.batch, region) for op, region in regions.items()}
                noise_id, number = noise_stream(whole.noise_id, number), number + 1
                yield job, piece, Segment(whole.param_index, piece.shape, placed, noise_id, job.part.gain)


class Ownership:
    """The matrices that this rank holds together with others, and the owner of each.

    Making it needs no communication, and a rank plans only for the pools that it is in.

    Attributes:
        weights: By position. A weight whose matrices are all this rank's alone is not there.
        rounds: How many each channel needs here. Another rank may need more.
    """

    def __init__(
        self, agreement: Agreement, backend_of: Callable[[torch.device], Backend], workspace_cap: int
    ):
        self.weights: dict[int, DistributedWeight] = {}
        self.rounds: dict[Channel, int] = {}
        matrices: dict[int, list[tuple[Part, tuple[int, ...], int]]] = {}
        counts = []
        for one in agreement.common:
            counts.append(0)
            sharding, shape = one.sharding, one.sharding.shape
            if not isinstance(one.algorithm, MatrixAlgorithm) or 0 in shape:
                continue
            batch_dims, device = one.algorithm.view.count_batch_dims(shape), dtensor.local(one.param).device
            cut_axes, backend = sharding.axes(range(batch_dims, len(shape))), backend_of(device)
            if not cut_axes and not sharding.axes(None):
                continue
            channel = Channel(device, one.algorithm.slot_dtype(one.param.dtype, backend))
            parts = parts_of(one.algorithm, shape, channel.dtype, one.algorithm.transform.alignment(backend))
            self.weights[one.position] = DistributedWeight(sharding, cut_axes, channel, [])
            matrices[one.position] = _local_matrices(sharding, batch_dims, parts)
            if cut_axes:
                counts[-1] = len(parts) * math.prod(shape[:batch_dims])
                self.rounds.setdefault(channel, 0)

        starts, self.norm_count = agreement.number(counts)
        first_indices = {one.position: start for one, start in zip(agreement.common, starts)}
        # Replicas of whole matrices need no rounds, and so are balanced by themselves.
        costs: dict[Channel | None, dict[Pool, list[Cost]]] = defaultdict(lambda: defaultdict(list))
        for position, weight in self.weights.items():
            costs[_channel_of(weight)][_pool_of(weight)] += [part.cost for part, _, _ in matrices[position]]
        choices = {
            (channel, pool): iter(found)
            for channel, pools in costs.items()
            for pool, found in choose_owners(
                pools, workspace_cap / _ROUNDS_IN_THE_WORKSPACE if channel else math.inf
            ).items()
        }
        for position, weight in self.weights.items():
            for (part, batch, number), choice in zip(
                matrices[position], choices[_channel_of(weight), _pool_of(weight)]
            ):
                owner = weight.sharding.grid.coordinate_of[choice.owner]
                weight.jobs.append(
                    MatrixJob(part, batch, first_indices[position] + number, owner, choice.round)
                )
                if weight.cut_axes:
                    self.rounds[weight.channel] = max(self.rounds[weight.channel], choice.round + 1)


def _channel_of(weight: DistributedWeight) -> Channel | None:
    return weight.channel if weight.cut_axes else None


def _pool_of(weight: DistributedWeight) -> Pool:
    return weight.sharding.grid.ranks_along(weight.cut_axes + weight.sharding.axes(None))


def _local_matrices(
    sharding: Sharding, batch_dims: int, parts: list[Part]
) -> list[tuple[Part, tuple[int, ...], int]]:
    """Each with its index in the local batch, and its number among all the weight's matrices."""
    batch_shape = sharding.shape[:batch_dims]
    held = list(map(dtensor.indices, sharding.spans()[:batch_dims]))
    found = []
    for number, part in enumerate(parts):
        for pairs in itertools.product(*map(enumerate, held)):
            flat = number
            for (_, index), size in zip(pairs, batch_shape):
                flat = flat * size + index
            found.append((part, tuple(local for local, _ in pairs), flat))
    return found
