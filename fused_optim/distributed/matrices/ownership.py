"""Lists the matrices that this rank holds together with others, and gives each an owner."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch

from fused_optim_kernels.interface import Backend

from ...algorithms.muon import MuonRule
from ...tensors import dtensor
from ...tensors.sharding import Place, Sharding
from ..agreement import Agreement
from .balance import Cost, Pool, choose_owners
from .pieces import Part, parts_of

_ROUNDS_IN_THE_WORKSPACE = 16  # three rounds are under way at once, each with two buffers


class Lane(NamedTuple):
    """Matrices that can travel in one message."""

    device: torch.device
    dtype: torch.dtype


class Job(NamedTuple):
    part: Part
    batch: tuple[int, ...]  # in the local tensor
    norm_slot: int
    owner: Place
    round: int


class Shared(NamedTuple):
    """A weight whose matrices lie on several ranks, as shards, replicas or both."""

    sharding: Sharding
    cut_axes: tuple[int, ...]  # those that divide its matrices
    lane: Lane
    jobs: list[Job]  # in the order of `MatrixView.matrices`

    def is_in_replica(self, job: Job, axes: tuple[int, ...] | None = None) -> bool:
        """Whether this rank is in the owner's replica, going by all replicating axes or by some."""
        axes = self.sharding.axes(None) if axes is None else axes
        return all(job.owner[axis] == self.sharding.grid.place[axis] for axis in axes)


class Jobs:
    """It needs no communication, and a rank plans only for the pools that it is in.

    Attributes:
        shared: By position. A weight whose matrices are all this rank's alone is not there.
        rounds: How many each lane needs here. Another rank may need more.
    """

    def __init__(
        self, agreement: Agreement, backend_of: Callable[[torch.device], Backend], workspace_cap: int
    ):
        self.shared: dict[int, Shared] = {}
        self.rounds: dict[Lane, int] = {}
        matrices: dict[int, list[tuple[Part, tuple[int, ...], int]]] = {}
        counts = []
        for one in agreement.common:
            counts.append(0)
            sharding, shape = one.sharding, one.sharding.shape
            if not isinstance(one.rule, MuonRule) or 0 in shape:
                continue
            batch_dims, device = one.rule.view.count_batch_dims(shape), dtensor.local(one.param).device
            cut_axes, backend = sharding.axes(range(batch_dims, len(shape))), backend_of(device)
            if not cut_axes and not sharding.axes(None):
                continue
            lane = Lane(device, one.rule.iteration_dtype(one.param.dtype, backend))
            parts = parts_of(one.rule, shape, lane.dtype, backend.matrix_alignment)
            self.shared[one.position] = Shared(sharding, cut_axes, lane, [])
            matrices[one.position] = _local_matrices(sharding, batch_dims, parts)
            if cut_axes:
                counts[-1] = len(parts) * math.prod(shape[:batch_dims])
                self.rounds.setdefault(lane, 0)

        starts, self.norm_count = agreement.number(counts)
        first_slots = {one.position: start for one, start in zip(agreement.common, starts)}
        # Replicas of whole matrices need no rounds, and so are balanced by themselves.
        costs: dict[Lane | None, dict[Pool, list[Cost]]] = defaultdict(lambda: defaultdict(list))
        for position, shared in self.shared.items():
            costs[_lane_of(shared)][_pool_of(shared)] += [part.cost for part, _, _ in matrices[position]]
        turns = {
            (lane, pool): iter(found)
            for lane, pools in costs.items()
            for pool, found in choose_owners(
                pools, workspace_cap / _ROUNDS_IN_THE_WORKSPACE if lane else math.inf
            ).items()
        }
        for position, shared in self.shared.items():
            for (part, batch, number), turn in zip(
                matrices[position], turns[_lane_of(shared), _pool_of(shared)]
            ):
                owner = shared.sharding.grid.place_of[turn.owner]
                shared.jobs.append(Job(part, batch, first_slots[position] + number, owner, turn.round))
                if shared.cut_axes:
                    self.rounds[shared.lane] = max(self.rounds[shared.lane], turn.round + 1)


def _lane_of(shared: Shared) -> Lane | None:
    return shared.lane if shared.cut_axes else None


def _pool_of(shared: Shared) -> Pool:
    return shared.sharding.grid.ranks_along(shared.cut_axes + shared.sharding.axes(None))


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
