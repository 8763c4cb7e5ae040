"""A planner keeps a plan from step to step, for as long as it fits."""

import contextlib
import functools
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import repeat
from operator import attrgetter, is_not
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from fused_optim_kernels import select_backend

from ..algorithms.base import Algorithm
from ..common.errors import error_context
from ..common.param_groups import list_params, params_of
from ..state.checks import check_live
from ..state.noise import first_rng_counter
from ..state.store import StateStore
from ..tensors import dtensor, frameworks, memory
from ..tensors.gradients import check_gradient, gradient_of
from ..tensors.layout_guard import OutOfDate
from ..tensors.sharding import Sharding
from ..types import Group
from .cuda_graphs import GraphGuard
from .device_plan import BoundPlan, DevicePlan, MakeTasks, Workspace
from .hyperparameters import Hyperparameters
from .matrices import alone, why_without_radius
from .operands import DeviceOperands, ParamInfo
from .tasks import local_tasks


class Subset:
    """This says which parameters a planner covers: all of them, except in a step inside the backward pass."""

    expects_gradients = False  # for the trainable parameters that have none yet

    def covers(self, position: int) -> bool:
        return True

    def gradients(self, params: Sequence[Tensor]) -> list[Any]:
        """Returns, for each of the optimizer's parameters, the gradient to step by now, or `None`."""
        # This is `gradient_of` each, without a Python call for any unless there is a `main_grad`.
        has_main = any(map(is_not, map(getattr, params, repeat("main_grad"), repeat(None)), repeat(None)))
        return list(map(gradient_of if has_main else attrgetter("grad"), params))

    def batch_of(self, position: int, matrix: int) -> int:
        """Numbers a local matrix. Matrices with different numbers are not transformed together."""
        return 0

    def workspace(self, device: torch.device) -> Workspace | None:
        """Returns a new plan's workspace. A plan without one can be looked at, but not run."""
        return Workspace(device)


EVERYTHING = Subset()


class PlanKey(NamedTuple):
    """This is all that a plan takes from the optimizer itself. It is compared on every step."""

    param_ids: list[int]
    group_sizes: list[int]
    algorithms: list[Algorithm]
    backend: str | None
    workspace_cap: int

    @classmethod
    def of(cls, groups: Sequence[Group], params: Sequence[Tensor], hyper: Hyperparameters) -> "PlanKey":
        sizes = [len(group["params"]) for group in groups]
        return cls(list(map(id, params)), sizes, hyper.algorithms, hyper.backend, hyper.workspace_cap)


class Plan:
    """A plan says which launches update which parameters. Making one makes and checks their state."""

    def __init__(
        self,
        key: PlanKey,
        groups: Sequence[Group],
        infos: Sequence[ParamInfo],
        grads: Sequence[Tensor | None],
        store: StateStore,
        make_tasks: MakeTasks,
        subset: Subset,
    ):
        store.complete(groups)
        by_device: dict[torch.device, list[ParamInfo]] = defaultdict(list)
        for info in infos:
            entry, template = store.entries[info.param], store.template(info.param, info.name)
            check_live(info.name, entry, template, info.algorithm.slots, store.precision)
            by_device[dtensor.local(info.param).device].append(info)
        self._key = key
        self._params = params_of(groups)  # held, so that no other tensor can take one of the key's ids
        self._others = set(range(len(self._params))) - {info.position for info in infos}
        self.devices = [
            DevicePlan(
                DeviceOperands(own, grads, store),
                select_backend(device, key.backend),
                key.workspace_cap,
                make_tasks,
                subset.workspace(device),
            )
            for device, own in by_device.items()
        ]
        self._store = store
        self._rng_counter: object = object()
        self.is_inspected_for: bool | None = None  # a step that measures the norm, or one that does not
        self.bind(grads)  # which has the last checks
        store.confirm([(info.name, info.param) for info in infos if grads[info.position] is not None])

    def bind(self, grads: Sequence[Tensor | None], is_captured: bool = False) -> list[BoundPlan]:
        devices = [plan.bind(grads, is_captured) for plan in self.devices]
        start = self._store.rng_counter
        if devices and start is not self._rng_counter:  # the plan is new, or another has counted since
            first = self.devices[0].operands
            if start is None:
                start = first_rng_counter(first.steps, self._params, self._store.precision)
            for plan in self.devices:
                plan.operands.rng_counters.copy_(start)
            self._store.rng_counter = self._rng_counter = first.rng_counters[0]
        return devices

    def reuse(
        self, key: PlanKey, grads: Sequence[Tensor | None], is_captured: bool = False
    ) -> list[BoundPlan] | None:
        """Binds it to a later step, unless anything differs from what its tables describe."""
        if key != self._key or any(grads[position] is not None for position in self._others):
            return None
        self._key = key  # next time, the same algorithms compare faster than equal ones
        try:
            return self.bind(grads, is_captured)
        except OutOfDate:
            return None


class LocalPlanner:
    """This plans for an optimizer whose parameters are this process's alone."""

    def __init__(self, store: StateStore, graphs: GraphGuard, subset: Subset = EVERYTHING):
        self._store, self._graphs, self._subset = store, graphs, subset
        self.plan: Plan | None = None
        self.noise_salt = 0
        self._covered: set[int] = set()  # the ids of the last plan's parameters

    def forget(self, store: StateStore) -> None:
        self.plan, self._store = None, store

    def reuse(self, groups: Sequence[Group], hyper: Hyperparameters) -> list[BoundPlan] | None:
        """Binds the last plan, or drops it, so that its workspace is freed before the next is allocated."""
        params = params_of(groups)
        key, grads = PlanKey.of(groups, params, hyper), self._subset.gradients(params)
        if (devices := self.plan.reuse(key, grads, self._graphs.is_captured) if self.plan else None) is None:
            self._graphs.refuse_change("a change in its parameters, gradients or state")
            self.plan = None
        return devices

    def replan(self, groups: Sequence[Group], hyper: Hyperparameters) -> list[BoundPlan]:
        """Makes a new plan, for the parameters with gradients, so that one which never has any costs nothing.

        Once a first gradient has come after the first step, as idle experts' do, it covers all that train.
        """
        params = params_of(groups)
        key, grads = PlanKey.of(groups, params, hyper), self._subset.gradients(params)

        def plan(covers_all: bool) -> list[BoundPlan]:
            infos = list(self._choose(groups, hyper.algorithms, grads, covers_all))
            if problem := why_without_radius(infos, alone):
                raise ValueError(problem)
            tasks = functools.partial(local_tasks, batch_of=self._subset.batch_of)
            self.plan = Plan(key, groups, infos, grads, self._store, tasks, self._subset)
            self._covered = {id(info.param) for info in infos}
            return self.plan.bind(grads)

        if self._covered and any(g is not None and id(p) not in self._covered for p, g in zip(params, grads)):
            # An idle parameter that cannot be stepped is an error only when it has a gradient.
            with contextlib.suppress(RuntimeError, ValueError):
                return plan(covers_all=True)
        return plan(covers_all=self._subset.expects_gradients)

    def _choose(
        self,
        groups: Sequence[Group],
        algorithms: Sequence[Algorithm],
        grads: Sequence[Tensor | None],
        covers_all: bool,
    ) -> Iterator[ParamInfo]:
        """Checks the parameters and gradients that the next plan will cover.

        A trainable parameter stays while its gradient is missing, so that gradients which come and go
        rebuild nothing.
        """
        for position, (param, name, group) in enumerate(list_params(groups)):
            if is_lazy(param) or not self._subset.covers(position):
                continue
            grad, stays = grads[position], covers_all or id(param) in self._covered or param.is_meta
            if grad is None and not (param.requires_grad and stays):
                continue
            label = f"{name}: the parameter"
            is_sharded = dtensor.is_dtensor(param)  # without a process group
            memory.check_writable(
                label, param if is_sharded else dtensor.checked_local(label, param), param.device
            )
            with error_context(name):
                algorithms[group].check(param, tuple(param.shape))
            check_gradient(name, param, grad)
            noise_id = (position + self.noise_salt) % 2**32
            if tie := frameworks.attributes_of(param).tie():  # copies on other stages must round alike
                noise_id = zlib.crc32(tie.encode())
            yield ParamInfo(param, name, position, group, algorithms[group], Sharding.alone(param), noise_id)
