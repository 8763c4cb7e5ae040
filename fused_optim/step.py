"""One step, of one optimizer or of several that clip together: collect, measure, and apply."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fused_optim_kernels.table import wide_dtype

from . import torch_private
from .collector import Collected, Collector, Request
from .distributed.team import Team
from .rule import Group


class Participant(NamedTuple):
    collector: Collector
    groups: Sequence[Group]
    read: Callable[[], Request]


class Measurement(NamedTuple):
    sum_squares: Tensor
    norm: Tensor


class Stepper:
    def __init__(self) -> None:
        self._pipeline_device: torch.device | None = None  # known once the stages have met

    @torch_private.never_compiled
    def step(self, participants: Sequence[Participant], measures: bool) -> Measurement | None:
        """All participants have the same `max_grad_norm` and `skip_nonfinite`."""
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("fused_optim cannot be captured in a CUDA graph. Call step() outside it.")
        with torch.inference_mode(False), torch.no_grad():
            groups = [group for participant in participants for group in participant.groups]
            for participant in participants:  # they span the ranks that one optimizer of all would
                participant.collector.find_teams(groups, measures)
            if measures and self._pipeline_device is None and (pipeline := _pipeline(participants)):
                with pipeline.failing_together():
                    collected = _collect(participants)
            else:
                collected = _collect(participants)
            measured = self._measure(collected, _pipeline(participants)) if measures else None
            for request, devices, _ in collected:
                max_norm = math.inf if request.max_grad_norm is None else request.max_grad_norm
                for device in devices:
                    device.apply(
                        request.hyper, measured and measured.sum_squares, max_norm, request.skip_nonfinite
                    )
            return measured

    def _measure(self, collected: Sequence[Collected], pipeline: Team | None) -> Measurement:
        home = _home(collected)
        by_team: dict[object, tuple[Team | None, list[Tensor]]] = {}
        for _, devices, team in collected:
            sums = by_team.setdefault(team and team.group, (team, []))[1]
            sums += [part.to(home, wide_dtype(home)) for device in devices for part in device.measure()]
        totals = [
            team.reduce(_sum(sums, home)) if team else _sum(sums, home) for team, sums in by_team.values()
        ]
        total = _sum(totals, home)
        if pipeline:
            self._pipeline_device = self._pipeline_device or pipeline.common_device(home)
            total = pipeline.reduce(total.to(self._pipeline_device))
        is_double = any(device.plan.is_double for one in collected for device in one.devices)
        return Measurement(total, total.sqrt().to(torch.float64 if is_double else torch.float32))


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
