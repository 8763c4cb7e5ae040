"""One step, of one optimizer or of several that clip together: collect, measure, and apply."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fused_optim_kernels.table import wide_dtype

from .collector import Collected, Collector, Request
from .common import torch_private
from .common.param_groups import Group
from .distributed.rank_group import Team
from .planning import cuda_graphs
from .tensors import dtensor


class Participant(NamedTuple):
    collector: Collector
    groups: list[Group]
    read: Callable[[], Request]

    def skipping(self) -> "Participant":
        return self._replace(read=lambda: self.read()._replace(skip_nonfinite=True))


class Scaling(NamedTuple):
    """What a loss scaler leaves on an optimizer for one step, which then skips if a gradient overflowed."""

    grad_scale: Tensor | None  # None once the gradients have been unscaled
    found_inf: Tensor | None  # None if the step must find out

    @classmethod
    def left_on(cls, optimizer: object) -> "Scaling | None":
        values = [getattr(optimizer, name, None) for name in cls._fields]
        if all(value is None for value in values):
            return None
        return cls(*(v if v is None else torch.as_tensor(dtensor.local(v)).reshape(()) for v in values))


class Measurement(NamedTuple):
    sum_squares: Tensor  # of the unscaled gradients. Without `norm_dtype`, it only says if they are finite.
    norm_dtype: torch.dtype | None
    skips: bool  # whether a sum that is not finite skips the step

    def norm(self) -> Tensor | None:
        """Made only when it is read, which saves a step two launches."""
        return None if self.norm_dtype is None else self.sum_squares.sqrt().to(self.norm_dtype)


class Stepper:
    def __init__(self) -> None:
        self._stages_have_met = False

    @torch_private.never_compiled
    def step(
        self, participants: Sequence[Participant], measures: bool, scaling: Scaling | None
    ) -> Measurement | None:
        """All participants have the same `max_grad_norm` and `skip_nonfinite`."""
        if scaling:
            participants = list(map(Participant.skipping, participants))
            measures = measures or scaling.found_inf is None
        reduces, scaling = measures or scaling is not None, scaling or Scaling(None, None)
        with torch.inference_mode(False), torch.no_grad():
            groups = [group for participant in participants for group in participant.groups]
            if graph_device := cuda_graphs.capturing_device():
                for collector, own_groups, _ in participants:
                    collector.check_capture(own_groups, graph_device)
            for participant in participants:  # they span the ranks that one optimizer of all would
                participant.collector.find_teams(groups, reduces)
            if reduces and not self._stages_have_met and (pipeline := _pipeline(participants)):
                pipeline.start_over()
                with pipeline.failing_together():
                    collected = _collect(participants)
            else:
                collected = _collect(participants)
            for participant, one in zip(participants, collected):
                participant.collector.graphs.begin_step((one.request.skip_nonfinite, measures, reduces))
            measured = (
                self._measure(collected, _pipeline(participants), measures, scaling) if reduces else None
            )
            for request, devices, _ in collected:
                max_norm = math.inf if request.max_grad_norm is None else request.max_grad_norm
                for device in devices:
                    total = measured and measured.sum_squares
                    device.apply(request.hyper, total, max_norm, request.skip_nonfinite, scaling.grad_scale)
            if graph_device:
                for collector, own_groups, _ in participants:
                    collector.graphs.freeze(own_groups)
            return measured

    def _measure(
        self, collected: Sequence[Collected], pipeline: Team | None, measures: bool, scaling: Scaling
    ) -> Measurement:
        home = _home(collected)
        # One rank's overflow travels with the sums, so that all skip.
        overflow = [] if scaling.found_inf is None else [torch.where(scaling.found_inf != 0, math.inf, 0.0)]
        by_team: dict[object, tuple[Team | None, list[Tensor]]] = {}
        for _, devices, team in collected:
            parts = [part for device in devices for part in device.measure()] if measures else []
            sums = by_team.setdefault(team and team.group, (team, []))[1]
            sums += [part.to(home, wide_dtype(home)) for part in parts + overflow]
        totals = [
            team.add_up(_sum(sums, home)) if team else _sum(sums, home) for team, sums in by_team.values()
        ]
        total = _sum([part.to(totals[0].device) for part in totals], home)
        if pipeline:
            total, self._stages_have_met = pipeline.add_up(total), True
        if scaling.grad_scale is not None:
            total = total / scaling.grad_scale.to(total).square()
        is_double = any(device.plan.is_double for one in collected for device in one.devices)
        norm_dtype = (torch.float64 if is_double else torch.float32) if measures else None
        return Measurement(total, norm_dtype, skips=collected[0].request.skip_nonfinite)


def _collect(participants: Sequence[Participant]) -> list[Collected]:
    return [collector.collect(groups, read) for collector, groups, read in participants]


def _pipeline(participants: Sequence[Participant]) -> Team | None:
    return next((one.collector.pipeline for one in participants if one.collector.pipeline), None)


def _home(collected: Sequence[Collected]) -> torch.device:
    return next((device.plan.device for one in collected for device in one.devices), torch.device("cpu"))


def _sum(sums: Sequence[Tensor], device: torch.device) -> Tensor:
    if not sums:
        return torch.zeros((), dtype=wide_dtype(device), device=device)
    return sums[0] if len(sums) == 1 else torch.stack(list(sums)).sum()
