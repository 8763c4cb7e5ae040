"""A planner keeps a plan from step to step, for as long as it fits."""

import contextlib
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, repeat
from operator import attrgetter, is_not, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from fused_optim_kernels import select_backend

from ..algorithms import Algorithm, PoloraAlgorithm
from ..common.param_groups import Group, error_context, list_params, params_of
from ..state.checks import check_live
from ..state.noise import first_rng_counter, noise_id_of
from ..state.precision import Precision
from ..state.store import StateStore
from ..tensors import dtensor, frameworks, memory
from ..tensors.gradients import check_gradient, gradient_of
from ..tensors.layout_guard import OutOfDate
from ..tensors.sharding import Sharding
from .cuda_graphs import GraphGuard, capturing_device
from .device_plan import BoundPlan, DevicePlan, MakeTasks, Workspace
from .directions import stacked_rules
from .hyperparameters import Hyperparameters
from .matrices import AllReduce, alone, why_without_radius
from .operands import DeviceOperands, LocalParam, ParamInfo
from .pairs import pair_updates
from .tasks import Task, local_tasks

Gradients = Sequence[Tensor | None]  # by the parameter's position
BoundStep = tuple[Hyperparameters, list[BoundPlan]]
"""This is one optimizer's step, checked and ready to run."""


class Subset:
    """This says which parameters a planner covers: all of them, except in a step inside the backward pass."""

    expects_gradients = False  # for the trainable parameters that have none yet

    def covers(self, position: int) -> bool:
        return True

    def complete(self, store: StateStore, groups: Sequence[Group], infos: list[ParamInfo]) -> list[ParamInfo]:
        """Makes any missing state, and returns the parameters as the plan is to have them."""
        store.complete(groups)
        store.follow_casts(groups)
        return infos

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


def directed_tasks(params: Sequence[LocalParam], workspace_cap: int, all_reduce: AllReduce) -> list[Task]:
    """Returns the tasks that work on a rule's directions. Ranks must agree on the cap."""
    return [
        *pair_updates(params, workspace_cap, all_reduce),
        *stacked_rules(params, workspace_cap, all_reduce),
    ]


class PlanKey(NamedTuple):
    """This is all that a plan takes from the optimizer itself. It is compared on every step."""

    param_ids: list[int]
    group_sizes: list[int]
    algorithms: list[Algorithm]
    precision: Precision
    backend: str | None
    workspace_cap: int

    @classmethod
    def of(cls, groups: Sequence[Group], hyper: Hyperparameters, store: StateStore) -> "PlanKey":
        lists = list(map(itemgetter("params"), groups))
        ids, sizes = list(map(id, chain.from_iterable(lists))), list(map(len, lists))
        return cls(ids, sizes, hyper.algorithms, store.precision, hyper.backend, hyper.workspace_cap)


class Plan:
    """A plan says which launches update which parameters. It keeps no gradient and no state."""

    def __init__(self, key: PlanKey, params: list[Tensor], devices: list[DevicePlan]):
        self._key, self.devices = key, devices
        self._params = params  # held, so that no other tensor can take one of the key's ids
        covered = {info.position for one in devices for info in one.operands.infos}
        self._others = set(range(len(params))) - covered
        self._rng_counter: object = object()
        self.was_checked_to_measure: bool | None = None  # `None` until `Runtime.framework_hooks` has seen it

    def bind(self, grads: Gradients, store: StateStore, is_captured: bool = False) -> list[BoundPlan]:
        devices, start = [plan.bind(grads, store, is_captured) for plan in self.devices], store.rng_counter
        if devices and start is not self._rng_counter:  # the plan is new, or the run has been loaded
            first = self.devices[0].operands
            if start is None:
                start = first_rng_counter(first.steps, self._params, store.precision)
            for plan in self.devices:
                plan.operands.rng_counters.copy_(start)
            store.rng_counter = self._rng_counter = first.rng_counters[0]
        if store.unstarted:
            due = [p for p, grad in zip(self._params, grads) if grad is not None and p in store.unstarted]
            if due and capturing_device():
                raise OutOfDate  # each replay would start them again
            store.start_averages(due)
        return devices

    def reuse(
        self, key: PlanKey, grads: Gradients, store: StateStore, is_captured: bool = False
    ) -> list[BoundPlan] | None:
        """Binds it to a later step, unless anything differs from what its tables describe."""
        if key != self._key or any(grads[position] is not None for position in self._others):
            return None
        self._key = key  # next time, the same algorithms compare faster than equal ones
        try:
            return self.bind(grads, store, is_captured)
        except OutOfDate:
            return None


class Planner:
    """A planner keeps the plan of some parameters, and makes a new one when that no longer fits."""

    def __init__(self, store: StateStore, subset: Subset):
        self.store, self._subset = store, subset
        self.plan: Plan | None = None

    def forget(self) -> None:
        self.plan = None

    def end_step(self) -> None:
        """Hears that the step has been launched."""

    def prepare(self, groups: Sequence[Group], read: Callable[[], Hyperparameters]) -> BoundStep:
        """Reads the options, and binds a plan that fits them to this step's tensors."""
        raise NotImplementedError

    def _make(
        self,
        key: PlanKey,
        groups: Sequence[Group],
        infos: list[ParamInfo],
        grads: Gradients,
        tasks: MakeTasks,
    ) -> list[BoundPlan]:
        """Makes and checks the parameters' state, and then a plan for them, which it binds."""
        store, by_device = self.store, defaultdict[torch.device, list[ParamInfo]](list)
        infos = self._subset.complete(store, groups, infos)
        for info in infos:
            entry, template = store.entries[info.param], store.template(info.param, info.name)
            check_live(info.name, entry, template, info.algorithm.slots, store.precision)
            by_device[dtensor.local(info.param).device].append(info)
        plans = []
        for device, own in by_device.items():
            operands, backend = DeviceOperands(own, grads, store), select_backend(device, key.backend)
            workspace = self._subset.workspace(device)
            plans.append(DevicePlan(operands, backend, key.workspace_cap, tasks, workspace))
        plan = Plan(key, params_of(groups), plans)
        devices = plan.bind(grads, store)  # which has the last checks
        store.drop_unused()
        self.plan = plan
        return devices


class LocalPlanner(Planner):
    """This plans for an optimizer whose parameters are this process's alone."""

    def __init__(self, store: StateStore, graphs: GraphGuard, subset: Subset = EVERYTHING, salt: int = 0):
        super().__init__(store, subset)
        self._graphs, self.noise_salt = graphs, salt
        self._covered: set[int] = set()  # the ids of the last plan's parameters

    def prepare(self, groups: Sequence[Group], read: Callable[[], Hyperparameters]) -> BoundStep:
        hyper = read()
        devices = self.reuse(groups, hyper)
        return hyper, self._replan(groups, hyper) if devices is None else devices

    def reuse(self, groups: Sequence[Group], hyper: Hyperparameters) -> list[BoundPlan] | None:
        """Binds the last plan, or drops it, so that its workspace is freed before the next is allocated."""
        key, grads = PlanKey.of(groups, hyper, self.store), self._subset.gradients(params_of(groups))
        devices = self.plan.reuse(key, grads, self.store, self._graphs.is_captured) if self.plan else None
        if devices is None:
            self._graphs.refuse_change("a change in its parameters, gradients or state")
            self.plan = None
        return devices

    def _replan(self, groups: Sequence[Group], hyper: Hyperparameters) -> list[BoundPlan]:
        """Plans for the parameters with gradients, so that one which never has any costs nothing.

        Once a first gradient has come after the first step, as idle experts' do, it covers all that train.
        """
        params = params_of(groups)
        key, grads = PlanKey.of(groups, hyper, self.store), self._subset.gradients(params)

        def plan(covers_all: bool) -> list[BoundPlan]:
            infos = list(self._choose(groups, hyper.algorithms, grads, covers_all))
            if problem := why_without_radius(infos, alone):
                raise ValueError(problem)

            def tasks(params: Sequence[LocalParam], cap: int) -> list[Task]:
                return directed_tasks(params, cap, alone) + local_tasks(
                    params, cap, batch_of=self._subset.batch_of
                )

            devices = self._make(key, groups, infos, grads, tasks)
            self._covered = {id(info.param) for info in infos}
            return devices

        if self._covered and any(g is not None and id(p) not in self._covered for p, g in zip(params, grads)):
            # An idle parameter that cannot be stepped is an error only when it has a gradient.
            with contextlib.suppress(RuntimeError, ValueError):
                return plan(covers_all=True)
        return plan(covers_all=self._subset.expects_gradients)

    def _choose(
        self, groups: Sequence[Group], algorithms: Sequence[Algorithm], grads: Gradients, covers_all: bool
    ) -> Iterator[ParamInfo]:
        """Checks the parameters and gradients that the next plan will cover.

        A trainable parameter stays while its gradient is missing, so that gradients which come and go
        rebuild nothing.
        """
        early = -1  # so that it makes no difference to the noise when, or in which order, others have joined
        for position, (param, name, group) in enumerate(list_params(groups)):
            early += name not in self.store.late
            if is_lazy(param) or not self._subset.covers(position):
                continue
            grad, stays = grads[position], covers_all or id(param) in self._covered or param.is_meta
            is_paired = isinstance(algorithms[group], PoloraAlgorithm)  # its partner reads it
            if grad is None and not (param.requires_grad and (stays or is_paired)):
                continue
            label = f"{name}: the parameter"
            is_sharded = dtensor.is_dtensor(param)  # without a process group
            values = param if is_sharded else dtensor.checked_local(label, param)
            memory.check_writable(label, values, param.device)
            with error_context(name):
                algorithms[group].check(param, tuple(param.shape))
            check_gradient(name, param, grad)
            noise_id = noise_id_of(early, name, self.store.late, self.noise_salt)
            if tie := frameworks.attributes_of(param).tie():  # copies on other stages must round alike
                noise_id = zlib.crc32(tie.encode())
            yield ParamInfo(param, name, position, group, algorithms[group], Sharding.alone(param), noise_id)
