"""This gathers one optimizer's parameters into buckets, in the order in which their gradients come.

A bucket keeps its plan from step to step. Each parameter has the rounding noise of an ordinary step, and each
local matrix has the same batch, since BLAS may round differently in a batch of another size.
"""

import weakref
import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_optim_kernels.interface import GROUP_WIDTH
from fused_optim_kernels.introspection import warn

from ..common.param_groups import Group, first_of, list_params, params_of
from ..engine.record import StepRecord
from ..engine.runtime import Runtime
from ..planning.device_plan import ClipDecision, DevicePlan, Workspace
from ..planning.hyperparameters import Hyperparameters
from ..planning.norm_sums import StepSums
from ..planning.operands import ParamInfo
from ..planning.planner import BoundStep, PlanKey, Subset
from ..planning.tasks import MatrixUpdate
from ..state.store import StateStore
from ..tensors import dtensor
from ..tensors.layout_guard import OutOfDate
from . import gradient_memory, refusals
from .stepped import Readers

_NEGLIGIBLE_BYTES = 2**26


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


class _Whole(NamedTuple):
    """This is what all of an optimizer's buckets share."""

    groups: Sequence[Group]
    listed: list[tuple[Tensor, str, int]]  # each parameter, its name and its group's index
    noise_ids: dict[int, int]  # by position, as in an ordinary step
    batches: dict[tuple[int, int], int]  # by position and matrix
    workspaces: dict[torch.device, Workspace]


class _Bucket(Subset):
    """A bucket is some units, and their planner.

    Once it is closed, that planner sees an optimizer of just these parameters, so that its cost does not grow
    with the number of others.
    """

    def __init__(self, runtime: Runtime, whole: _Whole):
        self._whole, self._groups = whole, whole.groups
        self._order: Sequence[int] = range(len(whole.listed))  # the positions that the planner sees
        self._rows: Sequence[int] = range(len(whole.groups))  # and the groups
        self.positions: set[int] = set()
        self.ready: list[int] = []  # those whose gradients are final, and wait
        self.ready_bytes = self.arrived = 0
        self.sums: list[StepSums] = []  # of its last run in this step
        self.planner = runtime.new_planner(weakref.proxy(self))  # a cycle would outlive the optimizer

    def covers(self, position: int) -> bool:
        return self._order[position] in self.positions

    def close(self) -> None:
        """Makes its own groups, once its parameters are known."""
        self._order = sorted(self.positions)
        members: dict[int, list[tuple[Tensor, str]]] = defaultdict(list)
        for param, name, group in map(self._whole.listed.__getitem__, self._order):
            members[group].append((param, name))
        self._rows = list(members)
        self._groups = [
            self._whole.groups[row]
            | {"params": [p for p, _ in members[row]], "param_names": [name for _, name in members[row]]}
            for row in self._rows
        ]

    def prepare(self, hyper: Hyperparameters) -> BoundStep:
        """Binds its plan to the gradients that are ready. `hyper` is the whole optimizer's."""
        width, values, on_device = GROUP_WIDTH, hyper.values[:0], {}
        for row in self._rows:
            for place in range(row * width, (row + 1) * width) if hyper.on_device else ():
                if place in hyper.on_device:
                    on_device[len(values) + place % width] = hyper.on_device[place]
            values += hyper.values[row * width : (row + 1) * width]
        algorithms = [hyper.algorithms[row] for row in self._rows]
        own = hyper._replace(algorithms=algorithms, values=values, on_device=on_device)
        return self.planner.prepare(self._groups, lambda: own)

    def complete(self, store: StateStore, groups: Sequence[Group], infos: list[ParamInfo]) -> list[ParamInfo]:
        store.complete(groups, are_all=False)
        known = self._whole.noise_ids
        return [one._replace(noise_id=known.get(self._order[one.position], one.noise_id)) for one in infos]

    def gradients(self, params: Sequence[Tensor]) -> list[Any]:
        ready = set(self.ready)
        return [param.grad if position in ready else None for position, param in zip(self._order, params)]

    def batch_of(self, position: int, matrix: int) -> int:
        return self._whole.batches.get((self._order[position], matrix), 0)

    def workspace(self, device: torch.device) -> Workspace:
        return self._whole.workspaces.setdefault(device, Workspace(device))


def _is_partial_vector(param: Any) -> bool:
    """Finds gradients like a sequence-parallel norm's, which wait to be summed together as in `step()`."""
    return param.ndim < 2 and dtensor.is_dtensor(param.grad) and param.grad.placements != param.placements


def key_of(runtime: Runtime, hyper: Hyperparameters, count: int) -> tuple[object, ...] | None:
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
                "All ranks must pass the same value of buckets to step_in_backward(). This rank has "
                f"buckets={count}."
            )
        plans = [device.plan for device in runtime.new_planner(_Survey()).prepare(groups, lambda: hyper)[1]]
        self._infos = [plan.operands.infos for plan in plans]
        self._stored = [plan.operands.stored for plan in plans]
        noise_ids = {info.position: info.noise_id for infos in self._infos for info in infos}
        self._whole = _Whole(groups, list(list_params(groups)), noise_ids, {}, {})
        # On several ranks a plain tensor waits for the end: it may be one rank's own, or be reduced by then.
        early = [i for infos in self._infos for i in infos if not self._stage or dtensor.is_dtensor(i.param)]
        self.names = {info.position: info.name for info in early}
        self._numbers = {position: number for number, position in enumerate(self.names)}  # alike on all ranks
        self._units = {
            one.position: _Unit([one.position], one.param.numel() * one.param.itemsize) for one in early
        }
        self._limit = sum(unit.size for unit in self._units.values()) / count
        for plan in () if self._stage else plans:
            self._keep_batches(plan)
        self._closed: list[_Bucket] = []
        self._open = self._new_bucket()
        self._rest: _Bucket | None = None  # all that is in no other
        self.stepped: set[int] = set()

    def _keep_batches(self, plan: DevicePlan) -> None:
        """Notes which matrices an ordinary step would transform together, and puts them into one unit."""
        for number, task in enumerate(task for task in plan.tasks if isinstance(task, MatrixUpdate)):
            matrices = [(plan.operands.infos[s.param_index].position, s.matrix) for s in task.table.segments]
            self._whole.batches.update(dict.fromkeys(matrices, number))
            self._unite([position for position, _ in matrices])

    def _unite(self, positions: Sequence[int]) -> None:
        units = dict.fromkeys(self._units[position] for position in positions)
        first, *others = sorted(units, key=lambda unit: -len(unit.positions))
        for unit in others:
            first.positions += unit.positions
            first.size += unit.size
            self._units |= dict.fromkeys(unit.positions, first)

    def _new_bucket(self) -> _Bucket:
        return _Bucket(self._runtime, self._whole)

    def leave_devices(self) -> None:
        self._whole.workspaces.clear()
        for bucket in filter(None, (*self._closed, self._rest)):
            bucket.planner.plan = None

    def fit_their_tensors(self) -> bool:
        """Returns whether the weights and the state are as surveyed, so that no bucket will fail on them."""
        try:
            for stored in self._stored:
                stored.locate(self._runtime.run.store.entries)
        except OutOfDate:
            return False
        return True

    def begin(self, hyper: Hyperparameters, readers: Readers) -> None:
        self._hyper, self._readers, rng_counter = hyper, readers, self._runtime.run.store.rng_counter
        self._rng_counter = None if rng_counter is None else rng_counter.clone()
        self._seen: set[int] = set()
        self._counts: Counter[_Unit] = Counter()
        self._sums: list[StepSums] = []
        self._waiting: dict[_Bucket, None] = {}  # those with something ready
        self._waiting_bytes = self._held_bytes = 0
        self._held: list[int] = []
        self.stepped = set()
        for bucket in filter(None, (*self._closed, self._rest)):
            bucket.arrived, bucket.sums = 0, []

    def _read_again(self) -> None:
        """Takes the options that were set inside the block, before the backward pass."""
        runtime = self._runtime
        groups = runtime.settle_groups()
        refusals.check_options(runtime)
        self._hyper = runtime.reader.read(groups)
        if self.key and self.key[0] != PlanKey.of(groups, self._hyper, runtime.run.store):
            raise RuntimeError(
                "The optimizer's parameters or algorithms were changed inside step_in_backward(). Change "
                "them before the block."
            )

    def arrive(self, position: int) -> None:
        """Takes a parameter whose gradient is final, and steps any bucket that is full by now."""
        if position in self._seen:
            raise RuntimeError(
                f"{self.names[position]} got a second gradient inside step_in_backward(), which treats the "
                "first gradient as final. Wrap only the last backward pass. A weight that is shared between "
                "checkpointed regions needs use_reentrant=False."
            )
        if not self._seen:
            self._read_again()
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
        self._waiting[bucket] = None
        is_complete = bucket.arrived == len(bucket.positions)
        if bucket.ready_bytes >= self._limit if bucket is self._open else is_complete:
            self._step_early(bucket)
        while self._waiting_bytes > 2 * self._limit:  # as when buckets wait for experts that are idle now
            self._step_early(max(self._waiting, key=lambda one: one.ready_bytes))

    def _step_early(self, bucket: _Bucket) -> None:
        """Steps what is ready, except weights that the rest of the pass could read unseen. Those wait."""
        ready = sorted(bucket.ready, key=self._numbers.__getitem__)
        flags = [self._readers.may_miss(self.params[position]) for position in ready]
        is_held = self._agree("during", ready, flags)
        held = {self._units[position] for position in compress(ready, is_held)}
        bucket.ready = [position for position in ready if self._units[position] not in held]
        self._held_bytes += sum(unit.size for unit in held)
        self._held += compress(ready, is_held)
        if bucket is self._open:
            self._close()
        self._waiting_bytes -= bucket.ready_bytes
        bucket.ready_bytes = 0
        del self._waiting[bucket]
        if bucket.ready:
            self._readers.release(self.params[position] for position in bucket.positions)
            self._step(bucket)
            for position in bucket.positions & self.stepped:
                self._readers.guard(self.params[position], self.names[position])

    def _close(self) -> None:
        self._open.close()
        self._closed.append(self._open)
        self._open, self._rest = self._new_bucket(), None

    def _agree(self, moment: str, positions: Sequence[int], flags: Sequence[bool] = ()) -> Sequence[bool]:
        """Raises unless all ranks have these parameters next. It returns the flags that any rank has set."""
        if not self._stage:
            return flags
        digest = zlib.crc32(repr((moment, sorted(map(self._numbers.__getitem__, positions)))).encode())
        votes = self._stage.all_reduce(torch.tensor([digest, -digest, any(flags)], device="cpu"), "MAX")
        largest, minus_smallest, is_flagged = votes.tolist()
        if largest != -minus_smallest:
            own = f"next {self.names[positions[0]]}" if positions else "no more"
            raise RuntimeError(
                "step_in_backward() needs every rank to get gradients for the same DTensors, in the same "
                f"order, but the ranks differ. This rank has {own}. Use step() instead."
            )
        return self._stage.any_of(flags) if is_flagged else flags

    def _step(self, bucket: _Bucket) -> None:
        self._check_kept(bucket.ready)
        self._runtime.run.store.rng_counter = self._rng_counter  # every bucket takes the same step
        for sums in bucket.sums:  # it is running again in one step, for others of its parameters
            sums.keep()
        ranks_devices = self._stage.devices if self._stage else ()
        hyper, devices = bucket.prepare(self._hyper)
        if self._stage:  # which the bucket's planner narrows to its own
            self._stage.devices = ranks_devices
        skips = self._runtime.run.skips
        controls = [
            device.control(hyper, ClipDecision(), *skips.on(device.plan.device)) for device in devices
        ]
        self.stepped.update(bucket.ready)
        for device, control in zip(devices, controls):
            device.apply(hyper, ClipDecision(), control)
        bucket.sums = [device.sums(hyper.track_norms) for device in devices]
        self._sums += bucket.sums
        for position in bucket.ready:
            gradient_memory.drop(self.params[position])
        bucket.ready = []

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
            bucket.ready_bytes = 0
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

    def warn_of_held(self) -> None:
        """Says why the block has saved less memory than the user can expect, if it has."""
        if self._held_bytes > max(2 * self._limit, _NEGLIGIBLE_BYTES):
            warn(
                f"step_in_backward() kept the gradients of {first_of([self.names[p] for p in self._held])} "
                "until the end of the block, so it saved no memory on them. Each of those weights is a "
                "subclass of nn.Parameter, or shares its memory with another tensor, as in a state_dict() "
                "that is still alive or under retain_graph=True."
            )

    def set_rng_counter(self, is_taken: bool) -> None:
        start = self._rng_counter
        self._runtime.run.store.rng_counter = None if start is None else start + is_taken
