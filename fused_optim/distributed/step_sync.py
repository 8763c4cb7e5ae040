"""Keeps the ranks of one pipeline stage in step, whatever each of them finds."""

from collections.abc import Callable, Sequence
from itertools import chain, compress
from typing import Any

from torch import Tensor

from ..algorithms.base import Rule
from ..common.param_groups import Group
from ..tensors import dtensor
from ..tensors.gradients import gradient_of, gradients_of
from ..tensors.snapshot import Snapshot
from .agreement import Agreement, Oddity, check_global_gradient, find_held, is_covered, oddity
from .gradients import local_gradients
from .parallelism import Parallelism, devices_of
from .rank_group import Team

Reading = tuple[Sequence[Rule | None], str]  # each group's rule, and the other settings that must agree


def _outline(param: Any) -> tuple[Any, ...] | None:
    if not is_covered(param):
        return None
    # ZeRO-1 writes the whole of a plain tensor, but the kernels' own checks see only a slice.
    layout = (id(param.device_mesh), param.placements) if dtensor.is_dtensor(param) else param.stride()
    return id(param), param.shape, param.dtype, dtensor.local(param).device, layout


def _gradient_outline(grad: Any) -> tuple[Any, ...]:
    values = dtensor.local(grad)
    placed = None if values is grad else (grad.device_mesh, grad.placements)
    return type(values), values.layout, values.shape, values.dtype, values.device, placed


class Stage:
    """Each step opens with a roll call: one all-reduce that says which gradients exist on any rank, and
    whether any rank has met an error or a change. Only then do the ranks compare their parameters again.
    """

    def __init__(self, team: Team, parallelism: Parallelism):
        self.team, self._parallelism = team, parallelism
        self.agreement: Agreement | None = None
        self._outline: object = None
        self._oddities: dict[int, Oddity] = {}
        self._passed: dict[int, object] = {}  # the outline of each position's last checked gradient
        self._has_checked_replicas = False
        self._steady: tuple[object, Snapshot] | None = None  # of a step in which every check passed

    def gather_gradients(self, groups: Sequence[Group], read: Callable[[], Reading]) -> dict[int, Tensor]:
        """Returns local gradients by position. If `read` or a check raises on any rank, all ranks raise."""
        failure, outline, is_changed = None, self._outline, True
        grads: list[Any] = []
        try:
            rules, settings = read()
            params = list(chain.from_iterable(group["params"] for group in groups))
            grads = gradients_of(params)
            present, sizes = [grad is not None for grad in grads], [len(group["params"]) for group in groups]
            active = [has_grad or param.requires_grad for has_grad, param in zip(present, params)]
            roster = rules, settings, sizes, list(map(id, params)), present, active
            tensors = [*compress(params, active), *compress(grads, present)]
            if self._steady and self._steady[0] == roster and self._steady[1].shows(tensors):
                is_changed = False
            else:
                outline = rules, settings, [list(map(_outline, group["params"])) for group in groups]
                is_changed = outline != self._outline or not self._gradients_are_as_agreed()
                self._steady = None if is_changed else (roster, Snapshot(tensors))
        except Exception as error:
            failure, is_changed = error, True

        anywhere = None if self.agreement is None else self._roll_call(self.agreement, grads, is_changed)
        if anywhere is None:
            self.agreement, self._passed, self._steady = None, {}, None
            with self.team.failing_together():
                if failure:
                    raise failure
                held = find_held(groups, rules, self._parallelism, self.team)
            self.team.devices = devices_of(params)
            self.team.start_over()
            agreement = Agreement(self.team, held, settings, self._oddities)
            if not self._has_checked_replicas:
                agreement.check_replicas()
            self._oddities = {id(agreement.common[n].param): odd for n, odd in agreement.oddities.items()}
            self.agreement, self._outline, self._has_checked_replicas = agreement, outline, True
            anywhere = self._roll_call(agreement, grads, is_changed=False)
        assert self.agreement
        assert anywhere is not None
        return local_gradients(self.agreement, grads, anywhere)

    def _gradients_are_as_agreed(self) -> bool:
        for one in self.agreement.held if self.agreement else ():
            grad = gradient_of(one.param)
            if grad is not None and (outline := _gradient_outline(grad)) != self._passed.get(one.position):
                check_global_gradient(one.param, one.name)
                if oddity(one.param) != self._oddities.get(id(one.param)):
                    return False
                self._passed[one.position] = outline
        return True

    def _roll_call(self, agreement: Agreement, grads: Sequence[Any], is_changed: bool) -> list[bool] | None:
        """Which common parameters have a gradient on any rank, or `None` if the agreement has lapsed."""
        flags = [False] * agreement.slot_count + [is_changed]
        if not is_changed:
            for one, slot in zip(agreement.common, agreement.slots):
                flags[slot] = grads[one.position] is not None
        flags = self.team.any_of(flags)
        return None if flags[-1] else [flags[slot] for slot in agreement.slots]
