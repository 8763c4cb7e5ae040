"""Gives plain tensors with tensor-parallel attributes the meshes and placements that DTensors have."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..tensors import dtensor, frameworks
from ..tensors.dtensor import Placement
from ..tensors.sharding import Mesh, Sharding, zero_slice
from .rank_group import RankGroup

GROUP_ARGUMENTS = ("tensor_parallel_group", "expert_parallel_group", "expert_tensor_parallel_group")


class Holders(NamedTuple):
    """These are the ranks that hold a parameter, as a mesh of (shards, replicas)."""

    mesh: Mesh
    replicas: RankGroup  # along the second axis, through this rank


class Stretch(NamedTuple):
    """A Stretch is the run of a flattened parameter's elements that this rank alone steps. It may be empty.

    The other `ranks` step the rest. A framework brings each its gradient, and gathers the weights.
    """

    start: int
    stop: int
    ranks: RankGroup

    def of(self, tensor: Tensor) -> Tensor:
        """Returns this part of a tensor of the parameter's shape. All of a tensor keeps that shape."""
        if self.stop - self.start == tensor.numel():
            return tensor
        return tensor.detach().reshape(-1)[self.start : self.stop]

    def joined(self, own: Tensor, param: Tensor) -> Tensor:
        """Returns the whole of which each rank passes its part, on `param`'s device. It is a collective."""
        whole = torch.zeros(param.shape, dtype=own.dtype, device=param.device)
        self.of(whole).copy_(own)
        self.ranks.all_reduce(whole.view(-1).view(torch.uint8))  # each byte has one giver, so it is exact
        return whole

    def whole_entry(self, entry: dict[str, Any], param: Tensor) -> dict[str, Any]:
        """Returns the parameter's state on the host, from each rank's own entry. It is a collective."""
        size, keys = self.stop - self.start, []
        if param.numel() not in self.ranks.all_gather_objects(size):  # or one rank has it all
            keys = sorted(key for key, value in entry.items() if getattr(value, "shape", None) == (size,))
        rest = {key: value for key, value in entry.items() if size and key not in keys}
        rest |= {key: value.cpu() for key, value in rest.items() if isinstance(value, Tensor)}
        found = next(filter(None, self.ranks.all_gather_objects(rest)))
        return {**found, **{key: self.joined(entry[key], param).cpu() for key in keys}}


class StretchSharding(Sharding):
    """This is the `Sharding` of a parameter of which this rank steps a `Stretch`, with no message."""

    stretch: Stretch

    @property
    def is_common(self) -> bool:
        return False

    def local(self, tensor: Tensor) -> Tensor:
        return self.stretch.of(dtensor.local(tensor))


class UngatheredSharding(Sharding):
    """This is ZeRO-1 by rows, where a framework gathers the weights.

    The step gathers along a mesh's last axis, so this mesh ends in an axis of one rank.
    """

    def local(self, tensor: Tensor) -> Tensor:
        return zero_slice(dtensor.local(tensor), 0, self.mesh.sizes[-2], self.mesh.coordinate[-2])


class PlainShards:
    """This holds the process groups of tensor and expert parallelism. Making one is a collective.

    Attributes:
        stage: All the ranks that those groups and `process_group` join.
    """

    def __init__(
        self,
        process: RankGroup | None,
        tensor: RankGroup | None,
        expert: RankGroup | None,
        expert_tensor: RankGroup | None,
    ):
        given = [group for group in (process, tensor, expert_tensor, expert) if group]
        me = given[0].global_ranks[given[0].rank]
        self.stage = _join_groups(given, me)
        self._has_experts = expert is not None
        self._shard_groups = {False: tensor, True: expert_tensor or tensor}  # by whether it is an expert

        own_rows = [tuple(group.global_ranks) if group else (me,) for group in self._shard_groups.values()]
        reports = self.stage.all_gather_objects((me, expert.rank if expert else 0, own_rows))
        self._holders: dict[tuple[bool, bool], Holders] = {}  # by whether it is an expert, and is sharded
        for is_expert in (False, True) if expert else (False,):
            peers = {r: rows for r, at, rows in reports if not (expert and is_expert) or at == expert.rank}
            self._holders[is_expert, False] = self._arrange([(rank,) for rank in peers], me, None)
            shards = {rows[is_expert] for rows in peers.values()}
            if all(rank in peers for row in shards for rank in row):
                group = self._shard_groups[is_expert]
                self._holders[is_expert, True] = self._arrange(list(shards), me, group)

    def __deepcopy__(self, memo: object) -> "PlainShards":
        return self

    def _arrange(self, rows: Sequence[tuple[int, ...]], me: int, own_row: RankGroup | None) -> Holders:
        """Builds a mesh from `rows`, each of which has the ranks that hold one replica's shards."""
        index = next(row.index(me) for row in rows if me in row)
        columns = list(zip(*sorted(rows)))
        replicas = RankGroup.of_ranks(columns[index])
        if len(set(map(len, rows))) > 1 or replicas.global_ranks != list(columns[index]):
            raise ValueError(
                "The tensor-parallel groups must all have the same size, and list their ranks in the same "
                "order."
            )
        place = {rank: place for place, rank in enumerate(self.stage.global_ranks)}
        ranks = [place[rank] for column in columns for rank in column]
        groups = [own_row and own_row.group, replicas.group]
        return Holders(Mesh((len(columns), len(rows)), ranks, self.stage.rank, groups), replicas)

    def count(self, param: Tensor, shard: frameworks.Shard) -> int | None:
        """Returns how many shards a tensor-parallel tensor has, or `None` if these groups cannot tell."""
        is_expert = frameworks.is_own_expert(param)
        group = self._shard_groups[is_expert]
        if group is None or (is_expert and (True, True) not in self._holders):
            return None
        return group.size if shard.ranks in (None, tuple(group.global_ranks)) else None

    def place(self, param: Tensor) -> tuple[Holders, Placement | None]:
        check_groups(self, param)
        placement = placement_of(self, param)
        is_expert = self._has_experts and frameworks.is_own_expert(param)
        return self._holders[is_expert, placement is not None], placement

    def knows_experts(self) -> bool:
        return self._has_experts


def _join_groups(groups: list[RankGroup], me: int) -> RankGroup:
    """Returns the group of all the ranks that `groups` connect to this one."""
    ranks = {me}
    for group in groups * 2:  # the experts' groups may cross the others
        ranks = set().union(*group.all_gather_objects(ranks))
    whole = (group for group in groups if group.size == len(ranks))
    return next(whole, None) or RankGroup.of_ranks(sorted(ranks))


def placement_of(groups: PlainShards | None, param: Tensor) -> Placement | None:
    """Returns how `param` is sharded, or `None` if it is whole. Raises if `groups` lacks its group."""
    shard = frameworks.shard_of(param)
    if shard is None or (shard.ranks and len(shard.ranks) == 1):
        return None
    if dtensor.is_dtensor(param):
        raise ValueError(
            "this parameter is a DTensor made from one tensor-parallel shard, which is not supported. Use "
            "the framework's DDP instead of FSDP."
        )
    if (count := groups.count(param, shard) if groups else None) is None:
        over = f" of ranks {list(shard.ranks)}" if shard.ranks else ""
        raise ValueError(
            f"this parameter is marked as one tensor-parallel shard{over}. Pass that group as "
            f"{GROUP_ARGUMENTS[2 if frameworks.is_own_expert(param) else 0]}."
        )
    return Placement(shard.dim, blocks=tuple(size * count for size in shard.chunks)) if count > 1 else None


def whole_shape(param: Tensor, placement: Placement | None) -> tuple[int, ...]:
    sharded_dim = {placement.dim: sum(placement.blocks)} if placement else {}
    return tuple(sharded_dim.get(dim, size) for dim, size in enumerate(param.shape))


def check_groups(groups: PlainShards | None, param: Tensor) -> None:
    """Raises unless all the ranks that hold its shards, or other experts in its place, are known."""
    is_one_of_many_experts = frameworks.is_own_expert(param) and not frameworks.is_alone()
    if is_one_of_many_experts and not (groups and groups.knows_experts()):
        raise ValueError("this parameter is marked as this rank's own expert. Pass expert_parallel_group.")
    placement_of(groups, param)
