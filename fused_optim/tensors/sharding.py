"""How a parameter lies on the ranks of a team."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..distributed.rank_group import Team
from . import dtensor
from .dtensor import Cut, Spans

Place = tuple[int, ...]


class Grid:
    """Ranks of a team, arranged as in a device mesh. Parameters on one mesh share one grid."""

    def __init__(self, sizes: Sequence[int], ranks: Sequence[int], own_rank: int, groups: Sequence[Any]):
        self.sizes = tuple(sizes)
        self.rank_at = dict(zip(itertools.product(*map(range, sizes)), ranks))
        self.place_of = {rank: place for place, rank in self.rank_at.items()}
        self.place = self.place_of[own_rank]
        self.groups = groups  # along each axis, through this rank
        self._lines: dict[tuple[int, ...], tuple[int, ...]] = {}

    @classmethod
    def of_mesh(cls, mesh: Any, team: Team) -> "Grid":
        in_team = {rank: index for index, rank in enumerate(team.global_ranks)}
        ranks = mesh.mesh.flatten().tolist()
        if outside := [rank for rank in ranks if rank not in in_team]:
            raise ValueError(
                f"its mesh has rank {outside[0]}, which is not in the optimizer's process_group."
            )
        if team.size % len(ranks):
            raise ValueError(f"its mesh of {len(ranks)} ranks does not divide the group of {team.size}.")
        return cls(mesh.shape, [in_team[rank] for rank in ranks], team.rank, mesh.get_all_groups())

    def __len__(self) -> int:
        return len(self.rank_at)

    def places_along(self, axes: Sequence[int], through: Place) -> list[Place]:
        ranges = (range(size) if axis in axes else [through[axis]] for axis, size in enumerate(self.sizes))
        return list(itertools.product(*ranges))

    def ranks_along(self, axes: tuple[int, ...]) -> tuple[int, ...]:
        """Sorted, and through this rank."""
        if axes not in self._lines:
            self._lines[axes] = tuple(
                sorted(map(self.rank_at.__getitem__, self.places_along(axes, self.place)))
            )
        return self._lines[axes]


class Sharding(NamedTuple):
    shape: tuple[int, ...]  # global
    grid: Grid
    cuts: tuple[Cut | None, ...]
    copies: int = 1  # how many such grids, in the whole job, hold the same values
    is_marked: bool = False  # the user has said how many; other ranks' parameters here may be other ones
    is_zero: bool = False  # every rank holds the whole parameter, and the cuts are its state's

    def spans(self, place: Place | None = None) -> tuple[Spans, ...]:
        return dtensor.spans_at(self.shape, self.cuts, self.grid.sizes, place or self.grid.place)

    def axes(self, dims: Sequence[int] | None) -> tuple[int, ...]:
        """The axes of more than one rank that cut one of `dims`, or with `None`, that replicate."""
        chosen = [cut is None if dims is None else cut is not None and cut.dim in dims for cut in self.cuts]
        return tuple(axis for axis, size in enumerate(self.grid.sizes) if size > 1 and chosen[axis])

    @property
    def replicas(self) -> int:
        """How many ranks update each element."""
        return self.copies * math.prod(self.grid.sizes[axis] for axis in self.axes(None))

    def local(self, tensor: Tensor) -> Tensor:
        """The part of the parameter, or of its gradient, that this rank updates."""
        if not self.is_zero:
            found: Tensor = dtensor.local(tensor)
            return found
        assert self.cuts[0]
        return zero_slice(tensor, self.cuts[0].dim, self.grid.sizes[0], self.grid.place[0])


def zero_slice(tensor: Tensor, dim: int, count: int, index: int) -> Tensor:
    size = -(-tensor.shape[dim] // count)
    start = min(index * size, tensor.shape[dim])
    return tensor.detach().narrow(dim, start, min(size, tensor.shape[dim] - start))
