"""Gives the marked plain tensors of Megatron and nanotron the grids and cuts that DTensors have."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..tensors import dtensor, frameworks
from ..tensors.dtensor import Placement
from ..tensors.sharding import Mesh
from .rank_group import RankGroup

GROUP_ARGUMENTS = ("tensor_parallel_group", "expert_parallel_group", "expert_tensor_parallel_group")


class Holders(NamedTuple):
    """The ranks that hold a parameter, as a grid of (shards, replicas)."""

    mesh: Mesh
    replicas: RankGroup  # along the second axis, through this rank


class PlainShards:
    """The groups of tensor and expert parallelism. Making one is a collective.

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
        ranks = {me}
        for group in given * 2:  # the experts' groups may cut across the others
            ranks = set().union(*group.all_gather_objects(ranks))
        whole = (group for group in given if group.size == len(ranks))
        self.stage = stage = next(whole, None) or RankGroup.of_ranks(sorted(ranks))
        self._has_experts = expert is not None
        self._cutters = {False: tensor, True: expert_tensor or tensor}

        own_lines = [tuple(group.global_ranks) if group else (me,) for group in self._cutters.values()]
        reports = stage.all_gather_objects((me, expert.rank if expert else 0, own_lines))
        self._holders: dict[tuple[bool, bool], Holders] = {}  # by whether it is an expert, and is cut
        for is_expert in (False, True) if expert else (False,):
            peers = {r: lines for r, at, lines in reports if not (expert and is_expert) or at == expert.rank}
            self._holders[is_expert, False] = self._arrange([(rank,) for rank in peers], me, None)
            shards = {lines[is_expert] for lines in peers.values()}
            if all(rank in peers for line in shards for rank in line):
                self._holders[is_expert, True] = self._arrange(list(shards), me, self._cutters[is_expert])

    def __deepcopy__(self, memo: object) -> "PlainShards":
        return self

    def _arrange(self, lines: Sequence[tuple[int, ...]], me: int, own_line: RankGroup | None) -> Holders:
        """Each line has the ranks that hold one replica's shards."""
        index = next(line.index(me) for line in lines if me in line)
        columns = list(zip(*sorted(lines)))
        replicas = RankGroup.of_ranks(columns[index])
        if len(set(map(len, lines))) > 1 or replicas.global_ranks != list(columns[index]):
            raise ValueError("The tensor-parallel groups must have one size, and rank their members alike.")
        place = {rank: place for place, rank in enumerate(self.stage.global_ranks)}
        ranks = [place[rank] for column in columns for rank in column]
        return Holders(
            Mesh(
                (len(columns), len(lines)),
                ranks,
                self.stage.rank,
                [own_line and own_line.group, replicas.group],
            ),
            replicas,
        )

    def count(self, param: Tensor, shard: frameworks.Shard) -> int | None:
        """Of a marked tensor's shards, if these groups can say."""
        is_expert = frameworks.is_own_expert(param)
        if (group := self._cutters[is_expert]) is None or (is_expert and (True, True) not in self._holders):
            return None
        return group.size if shard.ranks in (None, tuple(group.global_ranks)) else None

    def place(self, param: Tensor) -> tuple[Holders, Placement | None]:
        check_groups(self, param)
        cut = placement_of(self, param)
        return self._holders[self._has_experts and frameworks.is_own_expert(param), cut is not None], cut

    def knows_experts(self) -> bool:
        return self._has_experts


def placement_of(groups: PlainShards | None, param: Tensor) -> Placement | None:
    """`None` if this rank has all of it. It raises if the group that has the rest is not among `groups`."""
    shard = frameworks.shard_of(param)
    if shard is None or (shard.ranks and len(shard.ranks) == 1):
        return None
    if dtensor.is_dtensor(param):
        raise ValueError(
            "it is a DTensor of one tensor-parallel shard. Use Megatron's own DDP, and not FSDP."
        )
    if (count := groups.count(param, shard) if groups else None) is None:
        over = f" of ranks {list(shard.ranks)}" if shard.ranks else ""
        raise ValueError(
            f"it is marked as one tensor-parallel shard{over}. Pass that group as "
            f"{GROUP_ARGUMENTS[2 if frameworks.is_own_expert(param) else 0]}."
        )
    return Placement(shard.dim, blocks=tuple(size * count for size in shard.chunks)) if count > 1 else None


def whole_shape(param: Tensor, cut: Placement | None) -> tuple[int, ...]:
    return tuple(sum(cut.blocks) if cut and dim == cut.dim else size for dim, size in enumerate(param.shape))


def check_groups(groups: PlainShards | None, param: Tensor) -> None:
    """Raises unless all the ranks that hold its shards, or other experts in its place, are known."""
    if (
        frameworks.is_own_expert(param)
        and not frameworks.is_alone()
        and not (groups and groups.knows_experts())
    ):
        raise ValueError("it is marked as this rank's own expert. Pass expert_parallel_group.")
    placement_of(groups, param)
