"""What the user says about the ranks, and what the parameters' meshes add to it."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parameter import is_lazy

from fused_optim_kernels.warning import warn

from ..common import torch_private, validate
from ..tensors import dtensor
from ..tensors.dtensor import Cut
from ..tensors.sharding import Grid, Sharding, zero_slice
from .rank_group import RankGroup

EXPERT_DIMS = ("ep", "efsdp", "ep_fsdp")
_PIPELINE_DIM, _EXPERT_DIM = "pp", "ep"
_EVEN_ENOUGH = 1.05  # the largest slice of ZeRO-1 over the mean

Replicas = Mapping[str | Tensor, int]


def _as_rank_group(name: str, group: Any) -> RankGroup | None:
    if group is None:
        return None
    if hasattr(group, "get_coordinate") and group.get_coordinate() is not None:
        return _group_of_mesh(group)
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise ValueError(f"{name} must be a process group or a mesh that this rank is in, but is {group!r}.")
    return RankGroup(group)


class Parallelism:
    """An optimizer's `process_group`, `pipeline_group`, `replicas` and `use_distributed_optimizer`."""

    def __init__(
        self,
        process_group: Any = None,
        pipeline_group: Any = None,
        replicas: Replicas | None = None,
        use_distributed_optimizer: bool = False,
    ):
        self.stage, self.pipeline = (
            _as_rank_group("process_group", process_group),
            _as_rank_group("pipeline_group", pipeline_group),
        )
        self._shards_state = validate.flag("use_distributed_optimizer", use_distributed_optimizer)
        if self._shards_state and not self.stage:
            raise ValueError("use_distributed_optimizer=True needs a process_group, such as DDP's.")
        if (
            self.stage
            and self.pipeline
            and len({*self.stage.global_ranks} & {*self.pipeline.global_ranks}) > 1
        ):
            raise ValueError("process_group must hold one stage's ranks, but holds others of pipeline_group.")
        self._marked: dict[Tensor, int] = {}
        self._patterns: list[tuple[re.Pattern[str], int]] = []
        if not isinstance(replicas, Mapping | None):
            raise ValueError(f"replicas must map patterns or parameters to counts, but is {replicas!r}.")
        for key, count in (replicas or {}).items():
            count = validate.integer("each count in replicas", count, least=1)
            if isinstance(key, Tensor):
                self._marked[key] = count
            else:
                self._patterns.append((validate.pattern(key), count))
        self._zero_meshes: dict[str, Any] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        renamed = {"team": "stage"}  # in a release's pickles
        vars(self).update({renamed.get(key, key): value for key, value in state.items()})

    def mark(self, param: Tensor, name: str) -> int | None:
        if param in self._marked:
            return self._marked[param]
        return next((count for pattern, count in self._patterns if pattern.search(name)), None)

    @property
    def is_default(self) -> bool:
        return not (self.stage or self.pipeline or self._marked or self._patterns)

    def find_ranks(self, params: Sequence[Any], measures: bool) -> tuple[RankGroup | None, RankGroup | None]:
        """The ranks of this stage, and those along the pipeline."""
        found = {id(param.device_mesh): param.device_mesh for param in params if dtensor.is_dtensor(param)}
        meshes = [mesh for mesh in found.values() if mesh.get_coordinate() is not None]
        stage = self.stage or (_stage_of(meshes) if meshes else None)
        if stage is None and (found or self._marked or self._patterns) and dist.is_initialized():
            if not (found or self.pipeline):
                raise ValueError("replicas needs a process_group or a pipeline_group.")
            stage = RankGroup(None)
        pipeline = self.pipeline or _pipeline_of(meshes, stage)
        if measures and stage and not (self.stage or pipeline) and stage.size < dist.get_world_size():
            warn(
                f"The gradient norm covers the {stage.size} ranks of the parameters' meshes, of "
                f"{dist.get_world_size()}. If the others hold other stages, pass pipeline_group. If they "
                "hold replicas, pass process_group to say so."
            )
        if measures and not stage and any(map(torch_private.is_flattened_by_fsdp1, params)):
            warn('Under FSDP1, the gradient norm needs process_group and replicas={".": 1}.')
        for one in filter(None, (stage, pipeline)):
            one.devices = devices_of(params)
        return stage, pipeline

    def _zero_dim(self, param: Tensor, name: str) -> int | None:
        """The dimension along which ZeRO-1 divides a parameter's state: the first that divides evenly."""
        if not self._shards_state or not self.stage or self.stage.size == 1:
            return None
        if dtensor.is_dtensor(param) or is_lazy(param) or param.numel() < 2 or self.mark(param, name):
            return None
        waste = [-(-size // self.stage.size) * self.stage.size / size for size in param.shape]
        return min(range(param.ndim), key=lambda dim: max(waste[dim], _EVEN_ENOUGH))

    def state_template(self, param: Tensor, name: str) -> Tensor:
        """A tensor that lies on the ranks as the parameter's moments do."""
        if (dim := self._zero_dim(param, name)) is None or not self.stage:
            return param
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.tensor import DTensor, Shard

        kind = "cpu" if param.is_meta else param.device.type
        if kind not in self._zero_meshes:
            self._zero_meshes[kind] = DeviceMesh.from_group(self.stage.group, kind)
        own = zero_slice(param, dim, self.stage.size, self.stage.rank)
        strides = torch.empty(param.shape, device="meta").stride()
        return DTensor.from_local(
            own, self._zero_meshes[kind], [Shard(dim)], shape=param.shape, stride=strides
        )

    def sharding(self, param: Any, name: str, stage: RankGroup, grids: dict[Any, Grid]) -> Sharding:
        """`grids` is a cache."""
        mark, shape = self.mark(param, name), tuple(param.shape)
        key = param.device_mesh if dtensor.is_dtensor(param) else "alone" if mark else "plain"
        if key not in grids:
            if dtensor.is_dtensor(param):
                grids[key] = Grid.of_mesh(key, stage.global_ranks, stage.rank)
            elif mark:
                grids[key] = Grid((), [stage.rank], stage.rank, ())
            else:
                grids[key] = Grid([stage.size], range(stage.size), stage.rank, [stage.group])
        grid = grids[key]

        if not dtensor.is_dtensor(param):
            if mark:
                return Sharding(shape, grid, (), mark, is_marked=True)
            dim = self._zero_dim(param, name)
            return Sharding(shape, grid, (None if dim is None else Cut(dim),), is_zero=dim is not None)
        others = stage.size // len(grid)
        if mark is None and _is_stripped_of_ep(key):
            mark = max(1, others // (_root_size(key, _EXPERT_DIM) or others))
        sharding = Sharding(shape, grid, dtensor.cuts_of(param), mark or others, is_marked=mark is not None)
        expected = tuple(sum(span.length for span in spans) for spans in sharding.spans())
        if (found := tuple(dtensor.local(param).shape)) != expected and math.prod(found) + math.prod(
            expected
        ):
            raise ValueError(
                f"its placements {param.placements} imply a local shape {expected}, but it has {found}."
            )
        return sharding


def devices_of(params: Sequence[Any]) -> list[torch.device]:
    return list(dict.fromkeys(dtensor.local(param).device for param in params))


def _dim_names(mesh: Any) -> Sequence[str]:
    return mesh.mesh_dim_names or ()


def is_expert(param: Any, dims: Sequence[str]) -> bool:
    return dtensor.is_dtensor(param) and not set(dims).isdisjoint(_dim_names(param.device_mesh))


def _is_stripped_of_ep(mesh: Any) -> bool:
    """VeOmni gives each expert rank its experts as whole DTensors, on a mesh without the `ep` dimension."""
    return _EXPERT_DIM not in _dim_names(mesh) and not set(EXPERT_DIMS).isdisjoint(_dim_names(mesh))


def _root_size(mesh: Any, name: str) -> int | None:
    root = torch_private.root_mesh(mesh)
    return int(root.size(_dim_names(root).index(name))) if name in _dim_names(root) else None


def _ranks(mesh: Any) -> set[int]:
    return set(mesh.mesh.flatten().tolist())


def _group_of_mesh(mesh: Any) -> RankGroup:
    return RankGroup(mesh.get_group()) if mesh.ndim == 1 else RankGroup.of_ranks(sorted(_ranks(mesh)))


def _stage_of(meshes: Sequence[Any]) -> RankGroup:
    """The largest mesh, if it holds all the others. Otherwise the stage of the mesh that they came from."""
    largest = max(meshes, key=lambda mesh: mesh.size())
    ranks, needed = _ranks(largest), set().union(*map(_ranks, meshes))
    if needed == ranks and not _is_stripped_of_ep(largest):
        return _group_of_mesh(largest)
    root = torch_private.root_mesh(largest)
    mesh = root.mesh
    if _PIPELINE_DIM in _dim_names(root):
        mesh = mesh.select(_dim_names(root).index(_PIPELINE_DIM), root.get_local_rank(_PIPELINE_DIM))
    ranks = set(mesh.flatten().tolist())
    if not needed <= ranks:
        raise ValueError("No one mesh holds all the parameters' ranks. Pass them as process_group.")
    return RankGroup.of_ranks(sorted(ranks))


def _pipeline_of(meshes: Sequence[Any], stage: RankGroup | None) -> RankGroup | None:
    for mesh in meshes:
        if (_root_size(mesh, _PIPELINE_DIM) or 1) > 1:
            pipeline = RankGroup(torch_private.root_mesh(mesh).get_group(_PIPELINE_DIM))
            if stage and len({*stage.global_ranks} & {*pipeline.global_ranks}) > 1:
                raise ValueError(
                    f"process_group must hold one stage's ranks, but spans the {_PIPELINE_DIM} mesh."
                )
            return pipeline
    return None
