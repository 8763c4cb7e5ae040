"""This plans a step where other ranks hold shards or replicas of the parameters."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_optim_kernels import select_backend
from fused_optim_kernels.interface import Pass
from fused_optim_kernels.table import Operand, Region, Segment

from ..algorithms.base import Algorithm, LaunchKind
from ..common import torch_private
from ..common.param_groups import Group, params_of
from ..planning.device_plan import BoundPlan
from ..planning.hyperparameters import Hyperparameters
from ..planning.matrices import LocalMatrix, why_without_radius
from ..planning.operands import LocalParam
from ..planning.planner import BoundStep, PlanKey, Planner, Subset, directed_tasks
from ..planning.stacks import stacks_of
from ..planning.tasks import Task, local_tasks
from ..state.store import StateStore
from ..tensors.gradients import check_gradient
from ..tensors.sharding import Sharding
from .agreement import Agreement
from .matrices.exchange import Exchange
from .matrices.ownership import DistributedWeight, MatrixJob, Ownership
from .matrices.part_state import part_state_sums
from .numbers import Numbers
from .rank_group import RankGroup
from .step_sync import StepSync
from .weight_gather import GatherSlice, WeightGather, zero_slices

_GATHER_BUCKETS_IN_THE_WORKSPACE = 4
_THRESHOLDS = ("skip_above", "skip_above_median")
_CPU_BUCKET_BYTES = 2**24  # gloo allocates a copy of each, and takes twice as long over larger ones


class ShardedPlanner(Planner):
    """This plans for an optimizer on the ranks of a stage. Each of them plans for itself."""

    def __init__(self, store: StateStore, subset: Subset, sync: StepSync):
        super().__init__(store, subset)
        self._stage, self._sync = sync.stage, sync
        self._planned_for: Agreement | None = None
        self._counts: object = None  # `_step_counts` at the end of the last step

    def forget(self) -> None:
        """Has all the ranks check and plan anew in the next step."""
        self.plan = self._planned_for = None
        self._sync.forget()

    def prepare(self, groups: Sequence[Group], read: Callable[[], Hyperparameters]) -> BoundStep:
        """Binds a plan. It is a collective, in which a bad option on any rank raises on all."""
        read = functools.cache(read)
        tried: list[tuple[dict[int, Tensor], list[BoundPlan]]] = []
        params = params_of(groups)

        def fits(own: dict[int, Tensor]) -> bool:
            """Binds the last plan before the ranks meet, so that they hear of state that no longer fits."""
            if self.plan and self._sync.agreement is self._planned_for:
                key, before = PlanKey.of(groups, read(), self.store), self._counts or self._step_counts()
                devices = self.plan.reuse(key, list(map(own.get, range(len(params)))), self.store)
                if devices is not None and self._step_counts() == before:
                    tried.append((own, devices))
            return bool(tried)

        local_grads = self._sync.gather_gradients(groups, lambda: self._to_agree_on(read()), fits)
        agreement, hyper, self._counts = self._sync.agreement, read(), None
        if tried and tried[0][0] is local_grads:
            return hyper, tried[0][1]
        assert agreement
        key, grads = PlanKey.of(groups, hyper, self.store), list(map(local_grads.get, range(len(params))))

        def replan() -> list[BoundPlan]:
            self.plan = None
            for info in agreement.params:
                own, grad = info.sharding.local(info.param), grads[info.position]
                if grad is not None and (grad.numel() or own.numel()):  # an empty shard may have any shape
                    check_gradient(info.name, own, grad)
            tasks = functools.partial(sharded_tasks, self._ownership, self._stage, key.workspace_cap)
            return self._make(key, groups, agreement.params, grads, tasks)

        if agreement is self._planned_for:
            devices = self.plan.reuse(key, grads, self.store) if self.plan else None
            return hyper, replan() if devices is None else devices

        with self._stage.failing_together():
            backend_of = functools.partial(select_backend, name=key.backend)
            self._ownership = Ownership(agreement, backend_of, key.workspace_cap)
        if rounds := self._ownership.rounds:
            most = self._stage.all_reduce(torch.tensor(list(rounds.values()), device="cpu"), "MAX")
            rounds.update(zip(list(rounds), most.tolist()))
        problem = why_without_radius(agreement.params, _ShardSums(self._stage))
        with self._stage.failing_together():
            if problem:
                raise ValueError(problem)
            devices = replan()
        agreement.check_step_counts([device.plan.operands for device in devices])
        self._planned_for = agreement
        return hyper, devices

    def _step_counts(self) -> list[object]:
        """Returns what shows, without a read of the device, that a load or the user has set a step count."""
        plans = [device.operands for device in self.plan.devices] if self.plan else []
        return [(one.steps.data_ptr(), torch_private.writes_to_each(one.step_views)) for one in plans]

    def end_step(self) -> None:
        self._counts = self._step_counts()

    def meet_for_backward(self, groups: Sequence[Group], read: Callable[[], Hyperparameters]) -> None:
        """Sends the message that opens a step, so that a rank which has called `step()` raises with us."""
        self._sync.gather_gradients(
            groups, lambda: self._to_agree_on(read(), "step_in_backward()"), moves=False
        )

    def _to_agree_on(
        self, hyper: Hyperparameters, kind: str = "step()"
    ) -> tuple[list[Algorithm], str, Numbers]:
        backend, clips = hyper.backend, hyper.max_grad_norm is not None
        skips = [name for name in _THRESHOLDS if getattr(hyper, name)]
        settings = (
            f"{backend=}, max_workspace_bytes={hyper.workspace_cap}, {clips=}, "
            f"{', '.join(skips) or f'skip_nonfinite={hyper.skip_nonfinite}'}, {self.store.precision}"
            + "".join(f", clip_scope={one.name!r} for group {n}" for n, one in hyper.scopes.items())
        )
        limits = [f"{name}={getattr(hyper, name)}" for name in ("max_grad_norm", *_THRESHOLDS)]
        limits += [f"a group's max_grad_norm={one.threshold(None)}" for one in hyper.scopes.values()]
        return hyper.algorithms, settings, Numbers(f"{kind} with {', '.join(limits)}", hyper.values)


class _ShardSums:
    """This is a stage's `AllReduce`. It sums along one axis of a parameter's mesh after another."""

    def __init__(self, stage: RankGroup):
        self._ranks_of = functools.cache(lambda group: RankGroup(group, stage.devices))

    def __call__(self, tensor: Tensor, sharding: Sharding, dims: Sequence[int]) -> Tensor:
        for axis in sharding.axes(dims):
            self._ranks_of(sharding.mesh.groups[axis]).all_reduce(tensor)
        return tensor


def sharded_tasks(
    ownership: Ownership, stage: RankGroup, workspace_cap: int, params: Sequence[LocalParam], batch_cap: int
) -> list[Task]:
    """Returns the local tasks, then the exchanges of sharded matrices, and then the replicas' gathers."""
    weights, all_reduce, device = ownership.weights, _ShardSums(stage), params[0].device

    def divide(param: LocalParam) -> Iterator[tuple[LaunchKind, Segment]]:
        if param.info.position not in weights:
            yield from param.divide()
        for weight in weights.get(param.info.position, ()):
            for job, kind, segment in () if weight.sharded_axes else _whole_matrices(weight, param):
                if weight.is_in_replica(job):
                    yield kind, segment
                else:  # another replica owns the matrix, and this one only keeps the momentum
                    regions = {operand: segment.regions[operand] for operand in param.formats}
                    yield Pass.MOMENTUM_AND_NORM, segment._replace(regions=regions)

    tasks = directed_tasks(params, workspace_cap, all_reduce) + local_tasks(
        params, batch_cap, divide, all_reduce
    )
    cut = [(w, p) for p in params for w in weights.get(p.info.position, ()) if w.sharded_axes]
    make_stacks = functools.partial(stacks_of, all_reduce=all_reduce)
    for channel, rounds in ownership.rounds.items():
        if channel.device == device:
            own = [(weight, param) for weight, param in cut if weight.channel == channel]
            exchange = Exchange(own, channel, stage, rounds, ownership.norm_count, batch_cap, make_stacks)
            tasks += [*exchange.momenta, exchange]

    bucket_bytes = workspace_cap // _GATHER_BUCKETS_IN_THE_WORKSPACE
    if device.type == "cpu":
        bucket_bytes = min(bucket_bytes, _CPU_BUCKET_BYTES)
    by_axis = sorted(_to_gather(params, weights, stage).items(), key=lambda item: item[0][0])
    for (_, group, dtype), slices in by_axis:
        if slices:
            tasks.append(WeightGather(slices, RankGroup(group, stage.devices), dtype, bucket_bytes))
    return tasks + part_state_sums(params, ownership.answers_for, all_reduce)


def _whole_matrices(
    weight: DistributedWeight, param: LocalParam
) -> Iterator[tuple[MatrixJob, LaunchKind, Segment]]:
    if not weight.sharding.axes(weight.jobs[0].part.dims):
        yield from ((job, *pair) for job, pair in zip(weight.jobs, param.divide()))
        return
    for job, _, segment in weight.segments(param.whole):
        slot = {Operand.MATRIX: Region(0, 0, job.part.slot_strides)}
        yield job, job.part.bucket, segment._replace(regions=segment.regions | slot)


def _to_gather(
    params: Sequence[LocalParam], weights: Mapping[int, list[DistributedWeight]], stage: RankGroup
) -> dict[tuple[int, Any, Any], list[GatherSlice]]:
    """Returns the slices by replicating axis, group and dtype. They spread along one axis after another."""
    slices: dict[tuple[int, Any, Any], list[GatherSlice]] = defaultdict(list)
    for param in params:
        tensor, sharding, mesh = param.info.param, param.info.sharding, param.info.sharding.mesh
        if sharding.is_zero and (cut := sharding.placements[-1]):
            slices[0, mesh.groups[-1], tensor.dtype] += zero_slices(tensor, cut.dim, mesh.sizes[-1])
            continue
        for weight in weights.get(param.info.position, ()):
            for nth, axis in enumerate(sharding.axes(None)):
                for dtype, one in _owners_slices(weight, param, nth, stage):
                    slices[nth, mesh.groups[axis], dtype].append(one)
    return slices


def _owners_slices(
    weight: DistributedWeight, param: LocalParam, nth: int, stage: RankGroup
) -> Iterator[tuple[Any, GatherSlice]]:
    mesh, axes = weight.sharding.mesh, weight.sharding.axes(None)
    axis, line = axes[nth], torch.distributed.get_process_group_ranks(mesh.groups[axes[nth]])
    for job, dtype, shape, (tensor, offset, strides) in _written_by_owners(weight, param):
        if weight.is_in_replica(job, axes[nth + 1 :]):
            source = mesh.rank_at[(*mesh.coordinate[:axis], job.owner[axis], *mesh.coordinate[axis + 1 :])]
            rank = line.index(stage.global_ranks[source])
            yield dtype, GatherSlice(tensor, rank, (1, *shape), (0, *strides), offset)


def _written_by_owners(
    weight: DistributedWeight, param: LocalParam
) -> Iterator[tuple[MatrixJob, Any, tuple[int, ...], Region]]:
    """Yields all that an owner writes, since any replica may save the state, or be the next owner."""
    for operand in filter(param.formats.__contains__, (Operand.PARAM, Operand.MASTER, Operand.AVERAGE)):
        for job, _, segment in weight.segments(param.whole):
            yield job, param.formats[operand], segment.shape, segment.regions[operand]
    for slot in (slot for slot in param.info.algorithm.slots if slot.key in param.lines):
        for job in weight.jobs:
            for shape, region, _ in LocalMatrix.of(param, job.number).state_boxes(slot):
                yield job, param.lines[slot.key][1], shape, region
