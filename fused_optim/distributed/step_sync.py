"""Keeps the ranks of one pipeline stage in step, whatever each of them finds."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

from torch import Tensor

from ..algorithms import Algorithm
from ..common.param_groups import Group, params_of
from ..planning.planner import EVERYTHING, Subset
from ..tensors import dtensor
from ..tensors.gradients import gradient_of, is_covered
from ..tensors.snapshot import Snapshot
from .agreement import Agreement, GradPlacement, NoiseSalt, check_global_gradient, find_params, grad_placement
from .gradients import local_gradients
from .numbers import Numbers
from .parallelism import Parallelism, devices_of
from .rank_group import RankGroup


def _signature(param: Any) -> tuple[Any, ...] | None:
    if not is_covered(param):
        return None
    # ZeRO-1 writes the whole of a plain tensor, but the kernels' own checks see only a slice.
    layout = (id(param.device_mesh), param.placements) if dtensor.is_dtensor(param) else param.stride()
    return id(param), param.shape, param.dtype, dtensor.local(param).device, layout


def _gradient_signature(grad: Any) -> tuple[Any, ...]:
    values = dtensor.local(grad)
    placed = None if values is grad else (grad.device_mesh, grad.placements)
    return type(values), values.layout, values.shape, values.dtype, values.device, placed


class StepSync:
    """A StepSync runs the all-reduce that opens each step of a stage.

    It says which gradients exist on any rank, and whether any rank has met an error or a change. Only then
    do the ranks compare their parameters again.
    """

    def __init__(self, stage: RankGroup, how: Parallelism, salt: NoiseSalt, subset: Subset = EVERYTHING):
        self.stage, self._parallelism, self._salt, self._subset = stage, how, salt, subset
        self.agreement: Agreement | None = None
        self._signature: object = None
        self._grad_placements: dict[int, GradPlacement] = {}
        self._passed: dict[int, object] = {}  # the signature of each position's last checked gradient
        self._checked_replicas: set[str] = set()  # by name, which is the same on every rank
        self._steady: tuple[object, Snapshot] | None = None  # of a step in which every check passed

    def forget(self) -> None:
        self._signature = self._steady = None

    def gather_gradients(
        self,
        groups: Sequence[Group],
        read: Callable[[], tuple[list[Algorithm], str, Numbers]],
        fits: Callable[[dict[int, Tensor]], bool] | None = None,
        *,
        moves: bool = True,
        before_change: Callable[[], None] = lambda: None,
    ) -> dict[int, Tensor]:
        """Returns local gradients by position. If `read` or a check raises on any rank, all ranks raise.

        Args:
            read: It gives each group's algorithm, the other settings on which the ranks must agree, and some
                numbers. They must agree on those too, but can change them without comparing all else again.
            fits: It says whether the last plan still fits the state and this rank's gradients. If no rank
                adds to those, that same dict is returned.
            moves: Without it the ranks only meet, and no gradient is returned.
            before_change: It runs before the ranks compare their parameters again, and may raise.
        """
        failure, signature, is_changed, numbers = None, self._signature, True, Numbers("")
        last, grads, here, own = self.agreement, list[Any](), None, dict[int, Tensor]()
        try:
            algorithms, settings, numbers = read()
            grads = self._subset.gradients(params := params_of(groups))
            signature, is_changed = self._look_for_changes(groups, params, grads, (algorithms, settings))
            if fits and last and not is_changed:
                moved = last.grad_placements
                here = [
                    grads[one.position] is not None and n not in moved for n, one in enumerate(last.common)
                ]
                is_changed = not fits(own := local_gradients(last, grads, here))
        except Exception as error:
            failure, is_changed = error, True

        if not last and self._may_start_apart():
            self._parallelism.check_gradients_alike(groups, self.stage)
        anywhere = self._all_reduce_flags(groups, grads, numbers, is_changed) if last else None
        if anywhere is None:
            # The agreement stays until these have passed, since a CUDA graph's step may go on under it.
            with self.stage.failing_together():
                if failure:
                    raise failure
            with self.stage.failing_together():
                before_change()
                infos = find_params(groups, algorithms, self._parallelism, self.stage, self._salt)
                infos = [one for one in infos if self._subset.covers(one.position)]
            self.agreement, self._passed, self._steady, here = None, {}, None, None
            self.stage.devices = devices_of(params)
            self.stage.start_over()
            agreement = Agreement(self.stage, infos, settings, self._grad_placements)
            self._checked_replicas |= agreement.check_replicas(self._checked_replicas)
            placed = agreement.grad_placements
            self._grad_placements = {id(agreement.common[number].param): placed[number] for number in placed}
            self.agreement, self._signature = agreement, signature
            anywhere = self._all_reduce_flags(groups, grads, numbers, is_changed=False)
        assert self.agreement
        assert anywhere is not None
        return own if anywhere == here or not moves else local_gradients(self.agreement, grads, anywhere)

    def _look_for_changes(
        self, groups: Sequence[Group], params: list[Tensor], grads: Sequence[Any], options: object
    ) -> tuple[object, bool]:
        """Returns the signature of this rank's parameters, and whether the ranks must compare them again."""
        present, sizes = [grad is not None for grad in grads], [len(group["params"]) for group in groups]
        active = [has_grad or param.requires_grad for has_grad, param in zip(present, params)]
        key = options, sizes, list(map(id, params)), present, active
        tensors = [*compress(params, active), *compress(grads, present)]
        if self._steady and self._steady[0] == key and self._steady[1].shows(tensors):
            return self._signature, False
        signature = options, [list(map(_signature, group["params"])) for group in groups]
        is_changed = signature != self._signature or not self._gradients_are_as_agreed()
        self._steady = None if is_changed else (key, Snapshot(tensors))
        return signature, is_changed

    def _may_start_apart(self) -> bool:
        """Under DDP the ranks vote before they first compare their weights, which local SGD lets differ."""
        wrapper = self._parallelism.data_parallel
        is_wrapped = wrapper is not None and bool(wrapper.wrappers)
        return is_wrapped and self.stage.any_of([self._parallelism.gradients_may_differ()])[0]

    def _gradients_are_as_agreed(self) -> bool:
        for one in self.agreement.params if self.agreement else ():
            grad, passed = gradient_of(one.param), self._passed.get(one.position)
            if grad is not None and (signature := _gradient_signature(grad)) != passed:
                check_global_gradient(one.param, one.name)
                if grad_placement(one.param) != self._grad_placements.get(id(one.param)):
                    return False
                self._passed[one.position] = signature
        return True

    def _all_reduce_flags(
        self, groups: Sequence[Group], grads: Sequence[Any], numbers: Numbers, is_changed: bool
    ) -> list[bool] | None:
        """Returns which common parameters have a gradient on any rank, or `None` after any change."""
        agreement = self.agreement
        assert agreement
        digest = numbers.digest(agreement)
        lacking = [not is_changed and grads[one.position] is None for one, _ in agreement.replicated]
        flags = [
            *[False] * agreement.flag_count,
            *digest,
            *lacking,
            self._parallelism.gradients_may_differ(),
            is_changed,
        ]
        if not is_changed:
            for one, index in zip(agreement.common, agreement.flag_indices):
                flags[index] = grads[one.position] is not None
        *flags, may_differ, is_changed = self.stage.any_of(flags)
        if may_differ:
            self._parallelism.check_gradients_alike(groups, self.stage)
        if is_changed:
            return None
        end = agreement.flag_count + len(digest)
        if flags[agreement.flag_count : end] != digest:
            raise numbers.disagreement(agreement, self.stage)
        for one, index in compress(agreement.replicated, flags[end:]):
            if flags[index]:
                raise RuntimeError(
                    f"{one.name}: some ranks have a gradient for this parameter and others have none, so "
                    "their copies would drift apart. Reduce the gradient across the ranks. If the parameter "
                    "is meant to differ between ranks, list it in replicas."
                )
        return [flags[index] for index in agreement.flag_indices]
