"""What the user says about the ranks, and what the parameters' meshes add to it."""

import contextlib
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parameter import is_lazy

from fused_optim_kernels.introspection import warn

from ..common import torch_private, validate
from ..common.errors import error_context
from ..common.param_groups import Group, list_params
from ..tensors import dtensor, frameworks
from ..tensors.dtensor import Placement
from ..tensors.meshes import dim_names, lost_dim, root_size
from ..tensors.sharding import Mesh, Sharding, zero_slice
from .plain_shards import GROUP_ARGUMENTS, PlainShards, check_groups, placement_of, whole_shape
from .rank_group import RankGroup

_PIPELINE_DIM = "pp"
_EVEN_ENOUGH = 1.05  # the largest slice of ZeRO-1 over the mean

Replicas = Mapping[str | Tensor, int]


def as_rank_group(name: str, group: Any) -> RankGroup | None:
    if group is None:
        return None
    if hasattr(group, "get_coordinate") and group.get_coordinate() is not None:
        return _group_of_mesh(group)
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise ValueError(f"{name} must be a process group or a mesh that this rank is in, but is {group!r}.")
    return RankGroup(group)


class Parallelism:
    """An optimizer's process groups, `replicas` and `use_distributed_optimizer`."""

    ARGUMENTS = ("process_group", "pipeline_group", "replicas", "use_distributed_optimizer", *GROUP_ARGUMENTS)

    _shards: PlainShards | None = None  # a release's pickle lacks it

    def __init__(
        self,
        process_group: Any = None,
        pipeline_group: Any = None,
        replicas: Replicas | None = None,
        use_distributed_optimizer: bool = False,
        **groups: Any,
    ):
        """With any of `GROUP_ARGUMENTS` among `groups`, it is a collective."""
        self.stage, self.pipeline = (
            as_rank_group("process_group", process_group),
            as_rank_group("pipeline_group", pipeline_group),
        )
        self._shards_state = validate.flag("use_distributed_optimizer", use_distributed_optimizer)
        if self._shards_state and not self.stage:
            raise ValueError("use_distributed_optimizer=True needs a process_group, such as DDP's.")
        if any(found := [as_rank_group(name, groups.get(name)) for name in GROUP_ARGUMENTS]):
            self._has_process_group = self.stage is not None
            self._shards = PlainShards(self.stage, *found)
            self.stage = self._shards.stage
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
        self._zero_meshes: dict[Any, Any] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        renamed = {"team": "stage"}  # in a release's pickles
        vars(self).update({renamed.get(key, key): value for key, value in state.items()})

    def mark(self, param: Tensor, name: str) -> int | None:
        if param in self._marked:
            return self._marked[param]
        return next((count for pattern, count in self._patterns if pattern.search(name)), None)

    @property
    def divides_state(self) -> bool:
        """Whether ZeRO-1 is on, with other ranks to divide the state among."""
        return self._shards_state and self.stage is not None and self.stage.size > 1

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
        is_said = self._has_process_group if self._shards else self.stage
        if measures and stage and not (is_said or pipeline) and stage.size < dist.get_world_size():
            warn(
                f"The gradient norm covers the {stage.size} ranks of the parameters' meshes or groups, of "
                f"{dist.get_world_size()}. If the others hold other stages, pass pipeline_group. If they "
                "hold replicas, pass process_group to say so."
            )
        if measures and not stage and any(map(torch_private.is_flattened_by_fsdp1, params)):
            warn('Under FSDP1, the gradient norm needs process_group and replicas={".": 1}.')
        for one in filter(None, (stage, pipeline)):
            one.devices = devices_of(params)
        return stage, pipeline

    def check_norm(self, groups: Sequence[Group], has_pipeline: bool) -> None:
        """Refuses a norm that would cover only this rank's part of the model."""
        listed = [(param, name) for param, name, _ in list_params(groups) if not is_lazy(param)]
        for param, name in listed[:1]:  # FSDP1's user can say how its parts add up
            if not torch_private.is_flattened_by_fsdp1(param) and (cause := frameworks.flat_partition(param)):
                raise ValueError(
                    f"{name}: the gradient norm needs all of it, but {cause}, or let the trainer clip."
                )
        for param, name in listed:
            with error_context(name):
                if not self.mark(param, name):
                    check_groups(self._shards, param)
                stages = (
                    frameworks.is_megatrons(param) and not has_pipeline and frameworks.megatron_group("pp")
                )
                if stages and stages.size() > 1:
                    raise ValueError("it is in one of Megatron's pipeline stages. Pass pipeline_group.")

    def replicas_of(self, param: Tensor) -> RankGroup | None:
        """The ranks that have the same `param`, shape and all, if there are any that we know of."""
        return self._shards.place(param)[0].replicas if self._shards else self.find_ranks([param], False)[0]

    def whole_shape(self, param: Tensor) -> tuple[int, ...]:
        """It raises for a marked shard whose group was not given."""
        return whole_shape(param, placement_of(self._shards, param))

    def _zero_placement(self, param: Tensor, name: str) -> tuple[int, RankGroup] | None:
        """The dimension along which ZeRO-1 divides its state, the first even one, and the ranks."""
        if not self._shards_state or not (ranks := self.stage):
            return None
        if dtensor.is_dtensor(param) or is_lazy(param) or param.numel() < 2 or self.mark(param, name):
            return None
        if self._shards:
            with error_context(name):
                ranks = self._shards.place(param)[0].replicas
        waste = [-(-size // ranks.size) * ranks.size / size for size in param.shape]
        dim = min(range(param.ndim), key=lambda dim: max(waste[dim], _EVEN_ENOUGH))
        return (dim, ranks) if ranks.size > 1 else None

    def state_template(self, param: Tensor, name: str) -> Tensor:
        """A tensor that lies on the ranks as the parameter's moments do."""
        template = self._zero_slice(param, name)
        with contextlib.suppress(ValueError):  # the step refuses that, if it needs the whole
            if self._shards and (shape := self.whole_shape(param)) != param.shape:
                template = template.detach()
                setattr(template, frameworks.WHOLE_SHAPE, shape)
        return template

    def _zero_slice(self, param: Tensor, name: str) -> Tensor:
        values: Tensor = dtensor.unwrapped(param)
        if (found := self._zero_placement(param, name)) is None:
            return values
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.tensor import DTensor, Shard

        (dim, ranks), kind = found, "cpu" if param.is_meta else param.device.type
        if (kind, ranks.group) not in self._zero_meshes:
            self._zero_meshes[kind, ranks.group] = DeviceMesh.from_group(ranks.group, kind)
        own, mesh = zero_slice(values, dim, ranks.size, ranks.rank), self._zero_meshes[kind, ranks.group]
        strides = torch.empty(param.shape, device="meta").stride()
        return DTensor.from_local(own, mesh, [Shard(dim)], shape=param.shape, stride=strides)

    def sharding(self, param: Any, name: str, stage: RankGroup, meshes: dict[Any, Mesh]) -> Sharding:
        """`meshes` is a cache."""
        mark, shape = self.mark(param, name), tuple(param.shape)
        zero = Placement(found[0]) if (found := self._zero_placement(param, name)) else None
        if self._shards and not (mark or dtensor.is_dtensor(param)):
            (mesh, _), cut = self._shards.place(param)
            copies = frameworks.stages_sharing(param, set(stage.global_ranks)) if self.pipeline else 1
            is_marked = copies > 1 or frameworks.is_own_expert(param)
            return Sharding(whole_shape(param, cut), mesh, (cut, zero), copies, is_marked, zero is not None)
        key = param.device_mesh if dtensor.is_dtensor(param) else "alone" if mark else "plain"
        if key not in meshes:
            if dtensor.is_dtensor(param):
                meshes[key] = Mesh.of_device_mesh(key, stage.global_ranks, stage.rank)
            elif mark:
                meshes[key] = Mesh((), [stage.rank], stage.rank, ())
            else:
                meshes[key] = Mesh([stage.size], range(stage.size), stage.rank, [stage.group])
        mesh = meshes[key]

        if not dtensor.is_dtensor(param):
            if mark:
                return Sharding(shape, mesh, (), mark, is_marked=True)
            return Sharding(shape, mesh, (zero,), is_zero=zero is not None)
        others = stage.size // len(mesh)
        if mark is None and (lost := lost_dim(key)):
            mark = max(1, others // (root_size(key, lost) or others))
        sharding = Sharding(
            shape, mesh, dtensor.placements_of(param), mark or others, is_marked=mark is not None
        )
        expected = sharding.local_shape
        if (held := tuple(dtensor.local(param).shape)) != expected and math.prod(held) + math.prod(expected):
            raise ValueError(
                f"its placements {param.placements} imply a local shape {expected}, but it has {held}."
            )
        return sharding


def devices_of(params: Sequence[Any]) -> list[torch.device]:
    return list(dict.fromkeys(dtensor.local(param).device for param in params))


def _ranks(mesh: Any) -> set[int]:
    return set(mesh.mesh.flatten().tolist())


def _group_of_mesh(mesh: Any) -> RankGroup:
    return RankGroup(mesh.get_group()) if mesh.ndim == 1 else RankGroup.of_ranks(sorted(_ranks(mesh)))


def _stage_of(meshes: Sequence[Any]) -> RankGroup:
    """The largest mesh, if it holds all the others. Otherwise the stage of the mesh that they came from."""
    largest = max(meshes, key=lambda mesh: mesh.size())
    ranks, needed = _ranks(largest), set().union(*map(_ranks, meshes))
    if needed == ranks and not lost_dim(largest):
        return _group_of_mesh(largest)
    root = torch_private.root_mesh(largest)
    mesh = root.mesh
    if _PIPELINE_DIM in dim_names(root):
        mesh = mesh.select(dim_names(root).index(_PIPELINE_DIM), root.get_local_rank(_PIPELINE_DIM))
    ranks = set(mesh.flatten().tolist())
    if not needed <= ranks:
        raise ValueError("No one mesh holds all the parameters' ranks. Pass them as process_group.")
    return RankGroup.of_ranks(sorted(ranks))


def _pipeline_of(meshes: Sequence[Any], stage: RankGroup | None) -> RankGroup | None:
    for mesh in meshes:
        if (root_size(mesh, _PIPELINE_DIM) or 1) > 1:
            pipeline = RankGroup(torch_private.root_mesh(mesh).get_group(_PIPELINE_DIM))
            if stage and len({*stage.global_ranks} & {*pipeline.global_ranks}) > 1:
                raise ValueError(
                    f"process_group must hold one stage's ranks, but spans the {_PIPELINE_DIM} mesh."
                )
            return pipeline
    return None
