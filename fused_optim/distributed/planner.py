"""One device's share of a step, where other ranks hold shards or replicas of its parameters."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_optim_kernels.interface import Backend
from fused_optim_kernels.table import Operand, Row

from ..algorithms.base import Bucket, Dtypes
from ..algorithms.matrix_batches import MOMENTUM_ONLY
from ..planning.device_plan import DevicePlan
from ..state.checks import Member
from ..state.precision import Precision
from ..state.store import Entry
from ..tensors.sharding import Sharding
from ..tensors.snapshot import locals_of
from .agreement import Agreement
from .matrices.exchange import Exchange, Traveller
from .matrices.ownership import Jobs, Shared
from .rank_group import Team
from .weight_gather import Portion, Sharing, zero_portions

_SHARING_BUCKETS_IN_THE_WORKSPACE = 4
_CPU_BUCKET_BYTES = 2**24  # gloo allocates a copy of each, and takes twice as long over larger ones


def sharded_members(agreement: Agreement) -> list[Member]:
    """Replicas must draw the same rounding noise, though the ranks' own parameters may differ in number."""
    numbers = {one.position: number for number, one in enumerate(agreement.common)}
    members = []
    for param, name, position, group, rule, sharding in agreement.held:
        assert rule
        shard = [index for index, cut in zip(sharding.grid.place, sharding.cuts) if cut]
        noise_id = zlib.crc32(repr((-1 if sharding.is_marked else numbers[position], shard)).encode())
        members.append(Member(param, name, position, group, rule, noise_id, sharding.replicas))
    return members


class ShardedPlan(DevicePlan):
    def __init__(
        self,
        members: Sequence[Member],
        grads: Sequence[Tensor | None],
        state: Mapping[Tensor, Entry],
        backend: Backend,
        cap: int,
        *,
        precision: Precision,
        shardings: Mapping[int, Sharding],
        jobs: Jobs,
        team: Team,
    ):
        self._shardings = [shardings[member.position] for member in members]
        self._jobs, self._team, self._cap = jobs, team, cap
        super().__init__(members, grads, state, backend, cap, precision=precision)

    def _written(self, entries: Sequence[Entry]) -> list[Tensor]:
        written = locals_of(super()._written(entries))
        for index, sharding in enumerate(self._shardings):
            if sharding.is_zero:
                written[index] = sharding.local(written[index])
        return written

    def _divide(self, member: Member, whole: Row, dtypes: Dtypes) -> Iterable[tuple[Bucket, Row]]:
        shared = self._jobs.shared.get(member.position)
        if shared is None:
            return super()._divide(member, whole, dtypes)
        if shared.cut_axes:
            return ()
        rows = zip(super()._divide(member, whole, dtypes), shared.jobs)
        return [(bucket if shared.is_in_replica(job) else MOMENTUM_ONLY, row) for (bucket, row), job in rows]

    def _build(self, wholes: Sequence[tuple[Row, Dtypes]], batch_cap: int) -> None:
        super()._build(wholes, batch_cap)
        travellers = {
            member.position: Traveller(self._jobs.shared[member.position], whole, dtypes)
            for member, (whole, dtypes) in zip(self._members, wholes)
            if member.position in self._jobs.shared
        }
        for lane, rounds in self._jobs.rounds.items():
            if lane.device == self.device:
                riding = [t for t in travellers.values() if t.shared.cut_axes and t.shared.lane == lane]
                exchange = Exchange(riding, lane, self._team, rounds, self._jobs.norm_count, batch_cap)
                self.updates += [update for update, _ in exchange.momenta]
                self.replicas += [replicas for _, replicas in exchange.momenta]
                self.collectives.append(exchange)

        # With several replicating axes, the owners' results spread along one after another.
        portions: dict[tuple[int, Any, torch.dtype], list[Portion]] = defaultdict(list)
        for member, sharding in zip(self._members, self._shardings):
            param, grid = member.param, sharding.grid
            if sharding.is_zero and (cut := sharding.cuts[0]):
                portions[0, grid.groups[0], param.dtype] += zero_portions(param, cut.dim, grid.sizes[0])
            elif traveller := travellers.get(member.position):
                # Only the owner has updated the master, and any replica may save it or be the next owner.
                for operand in filter(traveller.dtypes.__contains__, (Operand.PARAM, Operand.MASTER)):
                    for nth, axis in enumerate(sharding.axes(None)):
                        key = nth, grid.groups[axis], traveller.dtypes[operand]
                        portions[key] += self._portions(operand, traveller, nth)
        for (_, group, dtype), found in sorted(portions.items(), key=lambda item: item[0][0]):
            if found:
                bucket_bytes = self._cap // _SHARING_BUCKETS_IN_THE_WORKSPACE
                if self.device.type == "cpu":
                    bucket_bytes = min(bucket_bytes, _CPU_BUCKET_BYTES)
                line = Team(group, self._team.devices)
                self.collectives.append(Sharing(found, line, dtype, bucket_bytes))

    def _portions(self, operand: Operand, traveller: Traveller, nth: int) -> Iterator[Portion]:
        shared: Shared = traveller.shared
        grid, axes = shared.sharding.grid, shared.sharding.axes(None)
        axis, line = axes[nth], torch.distributed.get_process_group_ranks(grid.groups[axes[nth]])
        for job, _, row in traveller.rows():
            if shared.is_in_replica(job, axes[nth + 1 :]):
                source = grid.rank_at[(*grid.place[:axis], job.owner[axis], *grid.place[axis + 1 :])]
                tensor, offset, strides = row.regions[operand]
                rank = line.index(self._team.global_ranks[source])
                yield Portion(tensor, rank, (1, *row.shape), (0, *strides), offset)
