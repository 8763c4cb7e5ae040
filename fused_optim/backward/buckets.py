"""This gathers one optimizer's parameters into buckets, in the order in which their gradients come.

A bucket keeps its plan from step to step. Each parameter has the rounding noise of an ordinary step, and each
local matrix has the same batch, since BLAS may round differently in a batch of another size.
"""

import weakref
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..common.param_groups import Group, params_of
from ..engine.record import StepRecord
from ..engine.runtime import Runtime
from ..planning.device_plan import ClipDecision, DevicePlan, Workspace
from ..planning.hyperparameters import Hyperparameters
from ..planning.norm_sums import StepSums
from ..planning.planner import PlanKey, Subset
from ..planning.tasks import MatrixUpdate
from ..tensors import dtensor
from . import gradient_memory, stepped


class _Survey(Subset):
    """This is all the parameters, before any gradient. Planning for them has an ordinary step's checks."""

    expects_gradients = True

    def gradients(self, params: Sequence[Tensor]) -> list[Any]:
        return [None] * len(params)

    def workspace(self, device: torch.device) -> None:
        return None


@dataclass(eq=False)
class _Unit:
    """A unit is one parameter, or several that are stepped together since their matrices share batches."""

    positions: list[int]
    size: int  # in bytes, on all ranks together, so that they all fill their buckets alike
    bucket: "_Bucket | None" = None


class _Bucket(Subset):
    """A bucket is some units, and their planner."""

    def __init__(self, runtime: Runtime, batches: dict[tuple[int, int], int], shared: dict[Any, Workspace]):
        self._batches, self._workspaces = batches, shared
        self.positions: set[int] = set()
        self.ready: list[int] = []  # those whose gradients are final, and wait
        self.ready_bytes = self.arrived = 0
        self.sums: list[StepSums] = []  # of its last run
        self.planner = runtime.new_planner(weakref.proxy(self))  # a cycle would outlive the optimizer

    def covers(self, position: int) -> bool:
        return position in self.positions

    def gradients(self, params: Sequence[Tensor]) -> list[Any]:
        grads: list[Any] = [None] * len(params)
        for position in self.ready:
            grads[position] = params[position].grad
        return grads

    def batch_of(self, position: int, matrix: int) -> int:
        return self._batches.get((position, matrix), 0)

    def workspace(self, device: torch.device) -> Workspace:
        return self._workspaces.setdefault(device, Workspace(device))


def _is_partial_vector(param: Any) -> bool:
    """Finds gradients like a sequence-parallel norm's, which wait to be summed together as in `step()`."""
    return param.ndim < 2 and dtensor.is_dtensor(param.grad) and param.grad.placements != param.placements


def key_of(runtime: Runtime, hyper: Hyperparameters, count: int) -> object:
    """Returns all that the buckets depend on."""
    kinds = [(param.requires_grad, type(param)) for param in params_of(runtime.run.groups)]
    return PlanKey.of(runtime.run.groups, hyper, runtime.run.store), kinds, count


class Buckets:
    """These are one optimizer's buckets. Making them is a collective, as are `arrive` and `finish`.

    Attributes:
        names: By position, of the parameters whose gradients should be passed to `arrive`.
        stepped: The positions of those that this step has begun to change.
    """

    def __init__(self, runtime: Runtime, groups: Sequence[Group], hyper: Hyperparameters, count: int):
        self._runtime, self.key, self.params = runtime, key_of(runtime, hyper, count), params_of(groups)
        self._stage = runtime.stage if runtime.stage and runtime.stage.size > 1 else None
        if self._stage and self._stage.differ_in(count):
            raise ValueError(
                f"All ranks must give step_in_backward() the same buckets. This one has {count}."
            )
        plans = [device.plan for device in runtime.new_planner(_Survey()).prepare(groups, lambda: hyper)[1]]
        self._infos = [plan.operands.infos for plan in plans]
        # On several ranks a plain tensor waits for the end: it may be one rank's own, or be reduced by then.
        early = [i for infos in self._infos for i in infos if not self._stage or dtensor.is_dtensor(i.param)]
        self.names = {info.position: info.name for info in early}
        self._numbers = {position: number for number, position in enumerate(self.names)}  # alike on all ranks
        self._units = {
            one.position: _Unit([one.position], one.param.numel() * one.param.itemsize) for one in early
        }
        self._limit = sum(unit.size for unit in self._units.values()) / count
        self._batches: dict[tuple[int, int], int] = {}
        for plan in () if self._stage else plans:
            self._keep_batches(plan)
        self._workspaces: dict[Any, Workspace] = {}
        self._closed: list[_Bucket] = []
        self._open = self._new_bucket()
        self._rest: _Bucket | None = None  # all that is in no other
        self.stepped: set[int] = set()

    def _keep_batches(self, plan: DevicePlan) -> None:
        """Notes which matrices an ordinary step would transform together, and puts them into one unit."""
        for number, task in enumerate(task for task in plan.tasks if isinstance(task, MatrixUpdate)):
            matrices = [(plan.operands.infos[s.param_index].position, s.matrix) for s in task.table.segments]
            self._batches |= dict.fromkeys(matrices, number)
            self._unite([position for position, _ in matrices])

    def _unite(self, positions: Sequence[int]) -> None:
        units = dict.fromkeys(self._units[position] for position in positions)
        first, *others = sorted(units, key=lambda unit: -len(unit.positions))
        for unit in others:
            first.positions += unit.positions
            first.size += unit.size
            self._units |= dict.fromkeys(unit.positions, first)

    def _new_bucket(self) -> _Bucket:
        return _Bucket(self._runtime, self._batches, self._workspaces)

    def leave_devices(self) -> None:
        self._workspaces.clear()
        for bucket in filter(None, (*self._closed, self._rest)):
            bucket.planner.plan = None

    def begin(self, groups: Sequence[Group], hyper: Hyperparameters) -> None:
        self._groups, self._hyper, rng_counter = groups, hyper, self._runtime.run.store.rng_counter
        self._rng_counter = None if rng_counter is None else rng_counter.clone()
        self._seen: set[int] = set()
        self._counts: Counter[_Unit] = Counter()
        self._sums: list[StepSums] = []
        self._waiting_bytes = 0
        self.stepped = set()
        for bucket in self._closed:
            bucket.arrived = 0

    def arrive(self, position: int) -> None:
        """Takes a parameter whose gradient is final, and steps any bucket that is full by now."""
        if position in self._seen:
            raise RuntimeError(
                f"{self.names[position]} got a second gradient inside step_in_backward(), which takes its "
                "first as final. Wrap only the last backward pass. A weight that is shared between "
                "checkpointed regions needs use_reentrant=False."
            )
        self._seen.add(position)
        if _is_partial_vector(self.params[position]):
            return
        self._counts[unit := self._units[position]] += 1
        if self._counts[unit] < len(unit.positions):
            return
        bucket = unit.bucket = unit.bucket or self._open
        bucket.positions.update(unit.positions)
        bucket.ready += unit.positions
        bucket.arrived += len(unit.positions)
        bucket.ready_bytes += unit.size
        self._waiting_bytes += unit.size
        is_complete = bucket.arrived == len(bucket.positions)
        if bucket.ready_bytes >= self._limit if bucket is self._open else is_complete:
            self._step_early(bucket)
        while self._waiting_bytes > 2 * self._limit:  # as when buckets wait for experts that are idle now
            self._step_early(max((*self._closed, self._open), key=lambda one: one.ready_bytes))

    def _step_early(self, bucket: _Bucket) -> None:
        self._agree("during", bucket.ready)
        if bucket is self._open:
            self._close()
        self._step(bucket)
        for position in bucket.positions & self.stepped:
            stepped.guard(self.params[position], self.names[position])

    def _close(self) -> None:
        self._closed.append(self._open)
        self._open, self._rest = self._new_bucket(), None

    def _agree(self, moment: str, positions: Sequence[int]) -> None:
        if self._stage:
            digest = zlib.crc32(repr((moment, sorted(map(self._numbers.__getitem__, positions)))).encode())
            if self._stage.differ_in(digest):
                own = f"next {self.names[positions[0]]}" if positions else "no more"
                raise RuntimeError(
                    "step_in_backward() needs every rank to get gradients for the same DTensors, in the same "
                    f"order, but they differ. This rank has {own}. Use step()."
                )

    def _step(self, bucket: _Bucket) -> None:
        self._check_kept(bucket.ready)
        stepped.release(self.params[position] for position in bucket.positions)
        self._runtime.run.store.rng_counter = self._rng_counter  # every bucket takes the same step
        for sums in bucket.sums:  # it is running again in one step, for others of its parameters
            if sums in self._sums:
                sums.keep()
        _, devices = bucket.planner.prepare(self._groups, lambda: self._hyper)
        skips = self._runtime.run.skips
        controls = [one.control(self._hyper, ClipDecision(), *skips.on(one.plan.device)) for one in devices]
        self.stepped.update(bucket.ready)
        for device, control in zip(devices, controls):
            device.apply(self._hyper, ClipDecision(), control)
        bucket.sums = [device.sums(self._hyper.track_norms) for device in devices]
        self._sums += bucket.sums
        for position in bucket.ready:
            gradient_memory.drop(self.params[position])
        self._waiting_bytes -= bucket.ready_bytes
        bucket.ready, bucket.ready_bytes = [], 0

    def _check_kept(self, positions: Sequence[int]) -> None:
        for position in positions:
            if self.params[position].grad is None:
                raise RuntimeError(
                    f"{self.names[position]} had its gradient removed inside step_in_backward(), before it "
                    "was stepped. Leave zero_grad() out: the step frees every gradient."
                )

    def finish(self) -> None:
        """Steps what waits, and what has a gradient from an earlier microbatch alone."""
        self._check_kept(sorted(self._seen - self.stepped))
        self._agree("after", self._open.ready)
        if self._open.ready:
            self._close()
        if self._rest is None:
            self._rest = self._new_bucket()
            taken = (bucket.positions for bucket in self._closed)
            self._rest.positions = set(range(len(self.params))).difference(*taken)
        buckets = [*self._closed, self._rest]
        for bucket in buckets:
            bucket.ready = [p for p in bucket.positions - self.stepped if self.params[p].grad is not None]
        needed = [bool(bucket.ready) for bucket in buckets]
        for bucket, is_needed in zip(buckets, self._stage.any_of(needed) if self._stage else needed):
            if is_needed:
                self._step(bucket)
        runtime = self._runtime
        self.set_rng_counter(is_taken=bool(self.stepped or runtime.stage))  # as in an ordinary step
        hyper, ranks = self._hyper, (runtime.stage, runtime.pipeline)
        record = StepRecord(self._sums, self._infos, None, hyper.guards, hyper.track_norms, *ranks)
        runtime.end_step(record, is_scaled=False)

    def set_rng_counter(self, is_taken: bool) -> None:
        start = self._rng_counter
        self._runtime.run.store.rng_counter = None if start is None else start + is_taken
