"""This holds what the user says about the ranks, and adds what the parameters' meshes show."""

import contextlib
import gc
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Annotated, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.parameter import is_lazy
from typing_extensions import TypedDict

from fused_optim_kernels.introspection import warn

from ..common import parse, torch_private, validate
from ..common.option import ANY, FLAG, Kind, option
from ..common.param_groups import Group, error_context, list_params, params_of
from ..tensors import dtensor, frameworks
from ..tensors.dtensor import Placement
from ..tensors.meshes import dim_names, lost_dim, root_size
from ..tensors.sharding import Mesh, Sharding, zero_slice
from ..types import Model, Replicas
from . import data_parallel
from .data_parallel import DataParallel, RanksApart, ddp_group, first_that_differs
from .plain_shards import (
    GROUP_ARGUMENTS,
    PlainShards,
    Stretch,
    StretchSharding,
    UngatheredSharding,
    check_groups,
    placement_of,
    whole_shape,
)
from .rank_group import RankGroup

NEEDS_REPLICAS = "With ZeRO-1, DTensors or replicas, all ranks must take every step, with reduced gradients."
_PIPELINE_DIM = "pp"
_EVEN_ENOUGH = 1.05  # the largest slice of ZeRO-1 over the mean


def _parse_replicas(name: str, value: Any) -> dict[Any, int]:
    read = parse.integer(least=1)
    return {key: read(f"each count in {name}", count) for key, count in parse.fields(name, value).items()}


# fmt: off
class RankOptions(TypedDict, total=False):
    """These options say which ranks hold the parameters. A process group can also be a device mesh."""

    process_group: Annotated[Any, option(ANY,
        "The ranks of this pipeline stage. A parameter that is not a DTensor is assumed to be the same on "
        "all of them. The default is the ranks of the DTensors' meshes, or this rank alone if there are no "
        "DTensors.", None)]
    pipeline_group: Annotated[Any, option(ANY,
        "A group with one rank of each pipeline stage, over which the gradient norm is summed. By default it "
        "is the `pp` dimension of the mesh that the DTensors' meshes were sliced from.", None)]
    replicas: Annotated[Replicas | None, option(Kind(ANY.check, _parse_replicas),
        "By default, every rank of `process_group` has a replica of each plain tensor. Use this for "
        "parameters that have another number of replicas. It maps parameters, or "
        "patterns of their names, to the number of ranks in the whole job that hold the same values. "
        '`{"experts": 1}` says that each expert is on one rank.', None)]
    tensor_parallel_group: Annotated[Any, option(ANY,
        "The ranks that hold the shards of each parameter that is not a DTensor but has a framework's "
        "tensor-parallel attributes. If you pass this group, `process_group` may be just the data-parallel "
        "ranks. If you pass this group or either of the two expert groups, all ranks must build the "
        "optimizer together.", None)]
    expert_parallel_group: Annotated[Any, option(ANY,
        "The ranks over which the experts are distributed. It applies to parameters that are not DTensors "
        "and have the attribute `allreduce=False`.", None)]
    expert_tensor_parallel_group: Annotated[Any, option(ANY,
        "The tensor-parallel group of those experts, if it differs from `tensor_parallel_group`.", None)]


class ParallelOptions(RankOptions, total=False):
    """An optimizer can also shard its state."""

    use_distributed_optimizer: Annotated[bool, option(FLAG,
        "If true, the state of parameters that are not DTensors is sharded over `process_group` "
        "(ZeRO-1).", False)]
# fmt: on


def as_rank_group(name: str, group: Any) -> RankGroup | None:
    if group is None:
        return None
    if hasattr(group, "get_coordinate") and group.get_coordinate() is not None:
        return _group_of_mesh(group)
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise ValueError(
            f"{name} must be a process group or a mesh that this rank is in, but is {validate.shown(group)}."
        )
    return RankGroup(group)


@dataclass(eq=False)
class Parallelism:
    """This holds an optimizer's `ParallelOptions`, and finds how each parameter lies on the ranks."""

    stage: RankGroup | None = None
    pipeline: RankGroup | None = None
    shards: PlainShards | None = None
    has_process_group: bool = False  # from the user, who has then said what the other ranks hold
    shards_state: bool = False
    marked: dict[Tensor, int] = field(default_factory=dict)  # `replicas`, by parameter and by pattern
    patterns: list[tuple[re.Pattern[str], int]] = field(default_factory=list)
    data_parallel: DataParallel | None = None
    # Where a framework has scattered the gradients, it sets these two before there is any state.
    stretches: dict[Tensor, Stretch] = field(default_factory=dict)
    by_rows: dict[Tensor, bool] = field(default_factory=dict)  # ZeRO-1's, and whether it gathers the weight

    def __post_init__(self) -> None:
        self._zero_meshes: dict[Any, Any] = {}

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Parallelism":
        """Reads the options. With a group for tensor or expert parallelism, it is a collective."""
        names = "process_group", "pipeline_group", *GROUP_ARGUMENTS
        stage, pipeline, *others = (as_rank_group(name, options.get(name)) for name in names)
        self = cls(stage, pipeline, has_process_group=stage is not None)
        is_zero = options.get("use_distributed_optimizer", False)
        self.shards_state = validate.flag("use_distributed_optimizer", is_zero)
        if self.shards_state and not stage:
            raise ValueError("use_distributed_optimizer=True needs a process_group, such as DDP's.")
        if any(others):
            self.shards = PlainShards(stage, *others)
            self.stage = stage = self.shards.stage
        if stage and pipeline and len({*stage.global_ranks} & {*pipeline.global_ranks}) > 1:
            raise ValueError(
                "process_group must hold only the ranks of one pipeline stage, but it shares more than one "
                "rank with pipeline_group. Pass this stage's own group."
            )
        if not isinstance(replicas := options.get("replicas"), Mapping | None):
            raise ValueError(
                f"replicas must map patterns or parameters to counts, but is {validate.shown(replicas)}."
            )
        for key, count in (replicas or {}).items():
            count = validate.integer("each count in replicas", count, least=1)
            if isinstance(key, Tensor):
                self.marked[key] = count
            else:
                self.patterns.append((validate.pattern(key), count))
        if (model := options.get("model")) is not None:
            self._read_wrappers(model, splits_work=options["splits_over_ddp"] and bool(ddp_group(model)))
        return self

    def _read_wrappers(self, model: Model, *, splits_work: bool) -> None:
        old, new = self.data_parallel, None if self.shards else DataParallel.of(model, self.stage)
        if new:
            self.data_parallel, new.splits_work, new.is_apart = new, splits_work, bool(old and old.is_apart)
            new.unchecked = {name: p for name, p in new.unchecked.items() if not self.mark(p, name)}

    def follow_wrappers(self, params: Sequence[Tensor]) -> None:
        """Takes note of a DDP or an FSDP1 that the optimizer was not given, or that has been made since."""
        old = self.data_parallel
        known = [one() for one in old.wrappers] if old else []
        if any(isinstance(one, DDP) and one not in known for one in data_parallel.wrappers_of(params)):
            gc.collect()  # or ranks could differ in which deleted wrappers they still see
        if (found := data_parallel.wrappers_of(params)) and set(found) != set(known):
            self._read_wrappers(found, splits_work=bool(old and old.splits_work))

    def to_plain(self) -> dict[str, Any]:
        return {one.name: getattr(self, one.name) for one in fields(self)}

    def mark(self, param: Tensor, name: str) -> int | None:
        """Returns the parameter's count in `replicas`, if it has one."""
        if param in self.marked:
            return self.marked[param]
        found = next((count for pattern, count in self.patterns if pattern.search(name)), None)
        return found or (1 if self._is_left_to_its_rank(param) else None)

    def _is_left_to_its_rank(self, param: Tensor) -> bool:
        is_listed = self.data_parallel is not None and param in self.data_parallel.own
        return (is_listed or torch_private.is_marked_as_ignored_by_ddp(param)) and not dtensor.is_dtensor(
            param
        )

    def rounds_as_if_alone(self, param: Tensor, name: str) -> bool:
        """Returns whether ranks that we know nothing of may have copies of it, which must round alike."""
        is_told = param in self.marked or any(pattern.search(name) for pattern, _ in self.patterns)
        return not is_told and self._is_left_to_its_rank(param)

    def can_step_alone(self, params: Sequence[Any]) -> bool:
        """Returns whether each rank has all that it needs to take a step of its own."""
        return not (
            self.divides_state or self.marked or self.patterns or any(map(dtensor.is_dtensor, params))
        )

    def gradients_may_differ(self) -> bool:
        wrapper = self.data_parallel
        return wrapper is not None and wrapper.may_differ(is_asked_for=self.stage is not None)

    def check_gradients_alike(self, groups: Sequence[Group], stage: RankGroup) -> None:
        """Raises on all ranks if DDP has left replicas with gradients of their own. It is a collective."""
        can_step_alone = self.can_step_alone(params_of(groups))
        if can_step_alone and not self.stage and self.data_parallel and not self.data_parallel.own:
            raise RanksApart  # nothing is lost but speed, so no gradient is read
        listed = ((name, param) for param, name, _ in list_params(groups) if not self.mark(param, name))
        if name := first_that_differs([pair for pair in listed if not dtensor.is_dtensor(pair[1])], stage):
            if can_step_alone:
                raise RanksApart
            raise RuntimeError(
                f"{name}: its gradient differs between the ranks, as under no_sync(). {NEEDS_REPLICAS}"
            )

    def _implied_stage(self, params: Sequence[Any], measures: bool) -> RankGroup | None:
        """Returns a wrapper's ranks, if they are to split the work, or hold different parts of the norm."""
        wrapper = self.data_parallel
        is_needed = wrapper and (wrapper.splits_work or (measures and not wrapper.own.isdisjoint(params)))
        return wrapper.ranks if wrapper and is_needed else None

    @property
    def divides_state(self) -> bool:
        """This says whether ZeRO-1 is on, with other ranks to divide the state among."""
        return self.shards_state and self.stage is not None and self.stage.size > 1

    def find_ranks(self, params: Sequence[Any], measures: bool) -> tuple[RankGroup | None, RankGroup | None]:
        """Returns the ranks of this stage, and those along the pipeline."""
        found = {id(param.device_mesh): param.device_mesh for param in params if dtensor.is_dtensor(param)}
        meshes = [mesh for mesh in found.values() if mesh.get_coordinate() is not None]
        stage = self.stage or (_stage_of(meshes) if meshes else None)
        if stage is None and (found or self.marked or self.patterns) and dist.is_initialized():
            if not (found or self.pipeline):
                raise ValueError("replicas needs a process_group or a pipeline_group.")
            stage = RankGroup(None)
        pipeline = self.pipeline or _pipeline_of(meshes, stage)
        if measures:
            self._warn_of_partial_norm(stage, pipeline)
        stage = stage or self._implied_stage(params, measures)
        if self.data_parallel and self.data_parallel.is_apart:
            stage = None
        for one in filter(None, (stage, pipeline)):
            one.devices = devices_of(params)
        return stage, pipeline

    def _warn_of_partial_norm(self, stage: RankGroup | None, pipeline: RankGroup | None) -> None:
        if stage and not (self.has_process_group or pipeline) and stage.size < dist.get_world_size():
            warn(
                f"The gradient norm covers only the {stage.size} ranks of the parameters' meshes or groups, "
                f"but the job has {dist.get_world_size()} ranks. If the other ranks hold other pipeline "
                "stages, pass pipeline_group. If they hold replicas, pass process_group to silence this "
                "warning."
            )

    def check_norm(self, groups: Sequence[Group], has_pipeline: bool) -> None:
        """Raises if the norm would cover only this rank's part of the model."""
        listed = [(param, name) for param, name, _ in list_params(groups) if not is_lazy(param)]
        for param, name in listed[:1]:  # FSDP1's user can say how its parts add up
            if not torch_private.is_flattened_by_fsdp1(param) and (cause := frameworks.flat_partition(param)):
                raise ValueError(
                    f"{name}: the gradient norm needs the whole parameter, but {cause}, or let the trainer "
                    "clip."
                )
        if not (self.stage or self.data_parallel):
            _check_fsdp1(listed)
        for param, name in listed:
            with error_context(name):
                if not self.mark(param, name):
                    check_groups(self.shards, param)
                if not has_pipeline and frameworks.attributes_of(param).pipeline_size() > 1:
                    raise ValueError(
                        "this parameter is in one of several pipeline stages, and the gradient norm must "
                        "cover them all. Pass pipeline_group."
                    )

    def replicas_of(self, param: Tensor) -> RankGroup | None:
        """Returns the ranks that have the same `param`, shape and all, if there are any that we know of."""
        return self.shards.place(param)[0].replicas if self.shards else self.find_ranks([param], False)[0]

    def whole_shape(self, param: Tensor) -> tuple[int, ...]:
        """Returns the unsharded shape. It raises for a plain shard whose group was not given."""
        return whole_shape(param, placement_of(self.shards, param))

    def _zero_placement(self, param: Tensor, name: str) -> tuple[int, RankGroup] | None:
        """Returns the dimension along which ZeRO-1 divides its state, the first even one, and the ranks."""
        if not self.shards_state or not (ranks := self.stage):
            return None
        if dtensor.is_dtensor(param) or is_lazy(param) or param.numel() < 2 or self.mark(param, name):
            return None
        if self.shards:
            with error_context(name):
                ranks = self.shards.place(param)[0].replicas
        if param in self.by_rows:
            return (0, ranks) if ranks.size > 1 else None
        waste = [-(-size // ranks.size) * ranks.size / size for size in param.shape]
        dim = min(range(param.ndim), key=lambda dim: max(waste[dim], _EVEN_ENOUGH))
        return (dim, ranks) if ranks.size > 1 else None

    def state_template(self, param: Tensor, name: str) -> Tensor:
        """Returns a tensor that lies on the ranks as the parameter's moments do."""
        if stretch := self.stretches.get(param):
            return stretch.of(dtensor.unwrapped(param))
        template = self._zero_slice(param, name)
        with contextlib.suppress(ValueError):  # the step refuses that, if it needs the whole
            if self.shards and (shape := self.whole_shape(param)) != param.shape:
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
        """Returns how a parameter lies on the stage's ranks. `meshes` is a cache."""
        found = self._usual_sharding(param, name, stage, meshes)
        if stretch := self.stretches.get(param):
            copies = found.copies * found.mesh.sizes[-1] // stretch.ranks.size
            alone = Mesh([1], [stage.rank], stage.rank, [None])
            own = StretchSharding(found.shape, alone, (None,), copies, is_marked=True, is_zero=True)
            own.stretch = stretch
            return own
        if not (found.is_zero and self.by_rows.get(param)):
            return found
        mesh = found.mesh
        if mesh not in meshes:
            meshes[mesh] = Mesh([*mesh.sizes, 1], list(mesh.coordinate_of), stage.rank, [*mesh.groups, None])
        return UngatheredSharding(*found._replace(mesh=meshes[mesh], placements=(*found.placements, None)))

    def steps_none_of(self, param: Tensor) -> bool:
        """Returns whether other ranks step all of a parameter."""
        stretch = self.stretches.get(param)
        return stretch is not None and stretch.start == stretch.stop

    def _usual_sharding(self, param: Any, name: str, stage: RankGroup, meshes: dict[Any, Mesh]) -> Sharding:
        mark, shape = self.mark(param, name), tuple(param.shape)
        zero = Placement(found[0]) if (found := self._zero_placement(param, name)) else None
        if self.shards and not (mark or dtensor.is_dtensor(param)):
            (mesh, _), cut = self.shards.place(param)
            attributes = frameworks.attributes_of(param)
            copies = attributes.stages_sharing(set(stage.global_ranks)) if self.pipeline else 1
            is_marked = copies > 1 or attributes.is_own_expert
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
        placements = dtensor.placements_of(param)
        sharding = Sharding(shape, mesh, placements, mark or others, is_marked=mark is not None)
        expected = sharding.local_shape
        if (held := tuple(dtensor.local(param).shape)) != expected and math.prod(held) + math.prod(expected):
            raise ValueError(
                f"its placements {param.placements} imply a local shape {expected}, but it has {held}."
            )
        return sharding


def _check_fsdp1(listed: Sequence[tuple[Tensor, str]]) -> None:
    """Raises for shards whose ranks are unknown. Under `NO_SHARD`, the weights keep their shapes."""
    flattened = [(param, name) for param, name in listed if torch_private.is_flattened_by_fsdp1(param)]
    is_whole = (param.ndim > 1 or torch_private.fsdp1_shard_count(param) == 1 for param, _ in flattened)
    if flattened and not any(is_whole) and not frameworks.is_alone():
        raise ValueError(
            f"{flattened[0][1]}: the gradient norm needs the ranks over which FSDP1 has sharded it. Pass "
            'them as process_group, with replicas={".": 1}.'
        )


def devices_of(params: Sequence[Any]) -> list[torch.device]:
    return list(dict.fromkeys(dtensor.local(param).device for param in params))


def _ranks(mesh: Any) -> set[int]:
    return set(mesh.mesh.flatten().tolist())


def _group_of_mesh(mesh: Any) -> RankGroup:
    return RankGroup(mesh.get_group()) if mesh.ndim == 1 else RankGroup.of_ranks(sorted(_ranks(mesh)))


def _stage_of(meshes: Sequence[Any]) -> RankGroup:
    """Returns the largest mesh if it holds all the others, or else the stage that they were sliced from."""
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
        raise ValueError(
            "No single device mesh holds the ranks of all the parameters. Pass those ranks as process_group."
        )
    return RankGroup.of_ranks(sorted(ranks))


def _pipeline_of(meshes: Sequence[Any], stage: RankGroup | None) -> RankGroup | None:
    for mesh in meshes:
        if (root_size(mesh, _PIPELINE_DIM) or 1) > 1:
            pipeline = RankGroup(torch_private.root_mesh(mesh).get_group(_PIPELINE_DIM))
            if stage and len({*stage.global_ranks} & {*pipeline.global_ranks}) > 1:
                raise ValueError(
                    "process_group must hold only the ranks of one pipeline stage, but it spans the "
                    f"{_PIPELINE_DIM} mesh. Pass this stage's own group."
                )
            return pipeline
    return None
