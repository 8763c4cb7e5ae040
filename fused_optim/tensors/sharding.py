"""Describes how a parameter is sharded and replicated over the ranks of a pipeline stage."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from . import dtensor
from .dtensor import Placement, Spans

Coordinate = tuple[int, ...]


class Mesh:
    """A Mesh is an array of a stage's ranks. Parameters on one device mesh share one Mesh."""

    def __init__(self, sizes: Sequence[int], ranks: Sequence[int], own_rank: int, groups: Sequence[Any]):
        self.sizes = tuple(sizes)
        self.rank_at = dict(zip(itertools.product(*map(range, sizes)), ranks))
        self.coordinate_of = {rank: coordinate for coordinate, rank in self.rank_at.items()}
        self.coordinate = self.coordinate_of[own_rank]
        self.groups = groups  # along each axis, through this rank
        self._ranks_along: dict[tuple[int, ...], tuple[int, ...]] = {}

    @classmethod
    def of_device_mesh(cls, mesh: Any, stage: Sequence[int], own_rank: int) -> "Mesh":
        """Converts one of torch's device meshes. `stage` has the global number of each rank of the stage."""
        in_stage = {rank: index for index, rank in enumerate(stage)}
        ranks = mesh.mesh.flatten().tolist()
        if outside := [rank for rank in ranks if rank not in in_stage]:
            raise ValueError(
                f"its mesh has rank {outside[0]}, which is not in the optimizer's process_group. Pass a "
                "process_group that holds every rank of the mesh."
            )
        if len(stage) % len(ranks):
            raise ValueError(
                f"its mesh has {len(ranks)} ranks, which does not divide the {len(stage)} ranks of the "
                "optimizer's process group."
            )
        return cls(mesh.shape, [in_stage[rank] for rank in ranks], own_rank, mesh.get_all_groups())

    def __len__(self) -> int:
        return len(self.rank_at)

    def coordinates_along(self, axes: Sequence[int], through: Coordinate) -> list[Coordinate]:
        ranges = (range(size) if axis in axes else [through[axis]] for axis, size in enumerate(self.sizes))
        return list(itertools.product(*ranges))

    def ranks_along(self, axes: tuple[int, ...]) -> tuple[int, ...]:
        """Returns, sorted, the ranks whose coordinates differ from this rank's only along `axes`."""
        if axes not in self._ranks_along:
            coordinates = self.coordinates_along(axes, self.coordinate)
            self._ranks_along[axes] = tuple(sorted(self.rank_at[at] for at in coordinates))
        return self._ranks_along[axes]


_ALONE = Mesh((), [0], 0, ())


class Sharding(NamedTuple):
    """A Sharding is a parameter's mesh, and how each axis of it shards or replicates the parameter."""

    shape: tuple[int, ...]  # global
    mesh: Mesh
    placements: tuple[Placement | None, ...]
    copies: int = 1  # how many such meshes, in the whole job, hold the same values
    is_marked: bool = False  # the user gave `copies`; other ranks may have other parameters at this position
    is_zero: bool = False  # the last axis replicates the parameter, and shards only its state

    @classmethod
    def alone(cls, param: Tensor) -> "Sharding":
        return cls(tuple(param.shape), _ALONE, ())

    @property
    def is_common(self) -> bool:
        """Returns whether every rank of the stage has a counterpart of the parameter."""
        return bool(self.placements)

    def spans(self, coordinate: Coordinate | None = None) -> tuple[Spans, ...]:
        at = coordinate or self.mesh.coordinate
        return dtensor.spans_at(self.shape, self.placements, self.mesh.sizes, at)

    @property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(sum(span.length for span in spans) for spans in self.spans())

    def axes(self, dims: Sequence[int] | None) -> tuple[int, ...]:
        """Returns the axes of several ranks that shard one of `dims`, or with `None`, that replicate."""
        if dims is None:
            chosen = [placement is None for placement in self.placements]
        else:
            chosen = [placement is not None and placement.dim in dims for placement in self.placements]
        return tuple(axis for axis, size in enumerate(self.mesh.sizes) if size > 1 and chosen[axis])

    @property
    def replicas(self) -> int:
        """Returns how many ranks update each element."""
        return self.copies * math.prod(self.mesh.sizes[axis] for axis in self.axes(None))

    def local(self, tensor: Tensor) -> Tensor:
        """Returns the part of the parameter, or of its gradient, that this rank updates."""
        found: Tensor = dtensor.local(tensor)
        if not self.is_zero:
            return found
        assert self.placements[-1]
        return zero_slice(found, self.placements[-1].dim, self.mesh.sizes[-1], self.mesh.coordinate[-1])


def zero_slice(tensor: Tensor, dim: int, count: int, index: int) -> Tensor:
    size = -(-tensor.shape[dim] // count)
    start = min(index * size, tensor.shape[dim])
    return tensor.detach().narrow(dim, start, min(size, tensor.shape[dim] - start))
