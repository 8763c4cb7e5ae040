"""The collect stage: keeps a plan for as long as it fits, here and on every other rank."""

import functools
from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from fused_optim_kernels import select_backend

from .common.param_groups import Group
from .distributed.agreement import Agreement
from .distributed.matrices.ownership import Jobs
from .distributed.parallelism import Parallelism
from .distributed.planner import ShardedPlan, sharded_members
from .distributed.rank_group import Team
from .distributed.step_sync import Reading, Stage
from .planning import cuda_graphs
from .planning.cuda_graphs import GraphGuard
from .planning.device_plan import BoundPlan, DevicePlan
from .planning.hyperparameters import Hyperparameters
from .planning.planner import Plan, Roster, choose_members
from .state.checks import Member, check_gradient, check_state
from .state.store import StateStore
from .tensors.gradients import gradients_of
from .tensors.layout_guard import OutOfDate


class Request(NamedTuple):
    """What an optimizer asks of one step."""

    hyper: Hyperparameters
    backend: str | None
    workspace_cap: int
    max_grad_norm: float | None
    skip_nonfinite: bool


class Collected(NamedTuple):
    request: Request
    devices: list[BoundPlan]
    team: Team | None


class Collector:
    def __init__(self, parallelism: Parallelism, store: StateStore, guard: GraphGuard):
        self._parallelism, self._store, self.graphs = parallelism, store, guard
        self.plan: Plan | None = None
        self.pipeline: Team | None = None
        self._stage: Stage | None = None
        self._planned_for: Agreement | None = None

    def find_teams(self, groups: Sequence[Group], measures: bool) -> None:
        """Parameters may be sharded after the optimizer is built, so this looks again with each new plan."""
        if self._stage is None and self.plan is None:
            team, self.pipeline = self._parallelism.find_teams(_params(groups), measures)
            self._stage = Stage(team, self._parallelism) if team else None

    def check_capture(self, groups: Sequence[Group], device: torch.device) -> None:
        if self._stage or self.pipeline:
            raise cuda_graphs.refuse_capture("it spans several ranks, whose answers the host must read.")
        self.graphs.check_capture(groups, device)

    def collect(self, groups: Sequence[Group], read: Callable[[], Request]) -> Collected:
        if self._stage:
            return self._collect_sharded(self._stage, groups, read)
        request, params = read(), _params(groups)
        roster, grads = _roster(groups, params, request), gradients_of(params)
        if (devices := self._bind(roster, grads)) is None:
            self.graphs.refuse_novelty("a change in its parameters, gradients or state")
            previous, self.plan = self.plan, None
            self.find_teams(groups, request.max_grad_norm is not None or request.skip_nonfinite)
            if self._stage:
                return self._collect_sharded(self._stage, groups, read)
            members = choose_members(groups, request.hyper.rules, previous.member_ids if previous else set())
            del previous  # its workspace is freed before the next is allocated
            devices = self._replan(groups, roster, members, grads, DevicePlan)
        return Collected(request, devices, None)

    def _bind(self, roster: Roster, grads: Sequence[Tensor | None]) -> list[BoundPlan] | None:
        if self.plan is None or self.plan.roster != roster:
            return None
        self.plan.roster = roster  # next time, the same rules compare faster than equal ones
        try:
            return self.plan.bind(grads, self._store.entries, self.graphs.is_captured)
        except OutOfDate:
            return None

    def _replan(
        self,
        groups: Sequence[Group],
        roster: Roster,
        members: Sequence[Member],
        grads: Sequence[Tensor | None],
        device_plan: Callable[..., DevicePlan],
    ) -> list[BoundPlan]:
        state, precision = self._store.entries, self._store.precision
        self._store.complete(groups)
        for member in members:
            check_state(
                member, state[member.param], self._store.template(member.param, member.name), precision
            )
        device_plan = functools.partial(device_plan, precision=precision)
        plan = Plan(roster, _params(groups), members, grads, state, device_plan)
        devices = plan.bind(grads, state)
        self._store.confirm(member.param for member in members)
        self.plan = plan
        return devices

    def _collect_sharded(
        self, stage: Stage, groups: Sequence[Group], read: Callable[[], Request]
    ) -> Collected:
        read = functools.cache(read)

        def reading() -> Reading:
            hyper, backend, cap, max_norm, skip = read()
            # The limit itself is left out, so that a trainer can adapt it without a new plan in each step.
            clips = max_norm is not None
            settings = f"{backend=}, max_workspace_bytes={cap}, {clips=}, skip_nonfinite={skip}"
            return hyper.rules, f"{settings}, {self._store.precision}"

        local_grads = stage.gather_gradients(groups, reading)
        agreement, request, params = stage.agreement, read(), _params(groups)
        assert agreement
        roster, grads = _roster(groups, params, request), list(map(local_grads.get, range(len(params))))

        def replan() -> list[BoundPlan]:
            self.plan = None
            members, shardings = sharded_members(agreement), {h.position: h.sharding for h in agreement.held}
            for member in members:
                own, grad = shardings[member.position].local(member.param), grads[member.position]
                if grad is not None and (grad.numel() or own.numel()):  # an empty shard may have any shape
                    check_gradient(member.name, own, grad)
            kind = functools.partial(ShardedPlan, shardings=shardings, jobs=self._jobs, team=stage.team)
            return self._replan(groups, roster, members, grads, kind)

        if agreement is self._planned_for:
            devices = self._bind(roster, grads)
            return Collected(request, replan() if devices is None else devices, stage.team)

        with stage.team.failing_together():
            backend_of = functools.partial(select_backend, name=request.backend)
            self._jobs = Jobs(agreement, backend_of, request.workspace_cap)
        if rounds := self._jobs.rounds:
            most = stage.team.reduce(torch.tensor(list(rounds.values()), device="cpu"), "MAX")
            rounds.update(zip(list(rounds), most.tolist()))
        with stage.team.failing_together():
            devices = replan()
        self._planned_for = agreement
        return Collected(request, devices, stage.team)


def _params(groups: Sequence[Group]) -> list[Tensor]:
    return list(chain.from_iterable([group["params"] for group in groups]))


def _roster(groups: Sequence[Group], params: Sequence[Tensor], request: Request) -> Roster:
    sizes = [len(group["params"]) for group in groups]
    return Roster(list(map(id, params)), sizes, request.hyper.rules, request.backend, request.workspace_cap)
