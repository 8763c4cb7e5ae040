"""Which launches update which parameters, kept from step to step."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence, Set
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from fused_optim_kernels import select_backend

from ..algorithms.base import Rule
from ..common.errors import blaming
from ..common.param_groups import Group, list_params
from ..state.checks import Member, check_gradient
from ..state.store import Entry
from ..tensors import dtensor
from ..tensors.gradients import gradient_of
from ..tensors.layout_guard import OutOfDate
from ..tensors.memory import check_writable
from .device_plan import BoundPlan, DevicePlan


class Roster(NamedTuple):
    """All that a plan takes from the optimizer itself. It is compared on every step."""

    param_ids: list[int]
    group_sizes: list[int]
    rules: list[Rule]
    backend: str | None
    workspace_cap: int


def choose_members(groups: Sequence[Group], rules: Sequence[Rule], covered: Set[int]) -> list[Member]:
    """Checks the parameters and gradients that the next plan will cover.

    A trainable parameter whose id the last plan `covered` stays while its gradient is missing, so that
    gradients which come and go rebuild nothing.
    """
    members = []
    for position, (param, name, group) in enumerate(list_params(groups)):
        grad = None if is_lazy(param) else gradient_of(param)
        if grad is None and not (param.requires_grad and (id(param) in covered or param.is_meta)):
            continue
        check_writable(f"{name}: the parameter", param, param.device)
        with blaming(name):
            rules[group].check(param)
        check_gradient(name, param, grad)
        members.append(Member(param, name, position, group, rules[group], noise_id=position))
    return members


class Plan:
    def __init__(
        self,
        roster: Roster,
        params: list[Tensor],
        members: Sequence[Member],
        grads: Sequence[Tensor | None],
        state: Mapping[Tensor, Entry],
        device_plan: Callable[..., DevicePlan],
    ):
        self.roster = roster
        self.member_ids = {id(member.param) for member in members}
        self._params = params  # held, so that no other tensor can take one of the roster's ids
        self._others = [position for position, param in enumerate(params) if id(param) not in self.member_ids]
        by_device: dict[torch.device, list[Member]] = defaultdict(list)
        for member in members:
            by_device[dtensor.local(member.param).device].append(member)
        self._devices = [
            device_plan(local, grads, state, select_backend(device, roster.backend), roster.workspace_cap)
            for device, local in by_device.items()
        ]

    def bind(
        self, grads: Sequence[Tensor | None], state: Mapping[Tensor, Entry], is_captured: bool = False
    ) -> list[BoundPlan]:
        """Finds this step's tensors. Raises `OutOfDate` unless they are as the tables describe them."""
        if any(grads[position] is not None for position in self._others):
            raise OutOfDate
        return [plan.bind(grads, state, is_captured) for plan in self._devices]
