"""One step, of one optimizer or of several that clip together: plan, measure, and apply."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_optim_kernels.table import wide_dtype

from .common import torch_private
from .common.param_groups import Group, params_of
from .distributed import scattered_gradients
from .distributed.agreement import NoiseSalt
from .distributed.parallelism import Parallelism
from .distributed.planner import ShardedPlanner
from .distributed.rank_group import RankGroup
from .planning import cuda_graphs
from .planning.cuda_graphs import GraphGuard
from .planning.device_plan import BoundPlan
from .planning.hyperparameters import Hyperparameters, OptionReader
from .planning.planner import LocalPlanner
from .state.store import StateStore
from .tensors import dtensor


class LossScale(NamedTuple):
    """What a loss scaler leaves on an optimizer for one step, which then skips if a gradient overflowed."""

    grad_scale: Tensor | None = None  # None once the gradients have been unscaled
    found_inf: Tensor | None = None  # None if the step must find out

    @classmethod
    def left_on(cls, optimizer: object) -> "LossScale | None":
        values = [getattr(optimizer, name, None) for name in cls._fields]
        if all(value is None for value in values):
            return None
        found = (torch.tensor(v, device="cpu") if isinstance(v, int | float) else v for v in values)
        return cls(*(v if v is None else dtensor.local(v).reshape(()) for v in found))


class GradNorm(NamedTuple):
    """What a step measured of its gradients, on the device."""

    sum_squares: Tensor  # of the unscaled gradients. Without `dtype`, it only says if they are finite.
    dtype: torch.dtype | None

    def value(self) -> Tensor | None:
        """Made only when it is read, which saves a step two launches."""
        return None if self.dtype is None else self.sum_squares.sqrt().to(self.dtype)


BoundStep = tuple[Hyperparameters, list[BoundPlan]]
"""One optimizer's step, checked and ready to run."""


class Engine:
    """What one optimizer keeps from step to step, beside its state: its plan, its norm and its skips."""

    def __init__(self, reader: OptionReader, store: StateStore, parallelism: Parallelism, graphs: GraphGuard):
        self.reader, self.graphs, self._store, self._parallelism = reader, graphs, store, parallelism
        self.planner: LocalPlanner | ShardedPlanner = LocalPlanner(store, graphs)
        self.stage: RankGroup | None = None
        self.pipeline: RankGroup | None = None
        self.stages_have_met = False
        self.norm: GradNorm | Tensor | None = None
        self.skipped: int | Tensor = 0
        self.sibling = 0  # its number in a `MultiOptimizer`
        self._scattered: list[scattered_gradients.Bucket] = []
        self._is_mid_step = False

    def begin(self) -> None:
        """A step that never reached `record` may have left any cache half written."""
        if self._is_mid_step:
            self.reader.forget()
            if not self.graphs.is_captured:  # a graph uses the plan's memory
                self.planner.forget()
        self._is_mid_step = True

    def find_ranks(self, groups: Sequence[Group], measures: bool) -> None:
        """Parameters may be sharded after the optimizer is built, so this looks again with each new plan."""
        if isinstance(self.planner, LocalPlanner) and self.planner.plan is None:
            self.stage, self.pipeline = self._parallelism.find_ranks(params_of(groups), measures)
            salt = (self.sibling << 27) + (self.pipeline.rank << 20 if self.pipeline else 0)
            self.planner.noise_salt = salt
            if self.stage:
                salted = NoiseSalt(salt, has_stages=self.pipeline is not None)
                self.planner = ShardedPlanner(self.stage, self._parallelism, self._store, self.reader, salted)

    def check_capture(self, groups: Sequence[Group], device: torch.device) -> None:
        if self.stage or self.pipeline:
            raise cuda_graphs.refuse_capture("it spans several ranks, whose answers the host must read.")
        self.graphs.check_capture(groups, device)

    def plan(self, groups: Sequence[Group], attributes: Mapping[str, Any]) -> BoundStep:
        if isinstance(self.planner, LocalPlanner):
            hyper = self.reader.read(groups, attributes)
            if (devices := self.planner.reuse(groups, hyper)) is not None:
                return hyper, devices
            self.find_ranks(groups, _measures(attributes))
        if isinstance(self.planner, LocalPlanner):
            return hyper, self.planner.replan(groups, hyper)
        return self.planner.prepare(groups, attributes)

    def inspect_marks(self, groups: Sequence[Group], measures: bool) -> list[scattered_gradients.Bucket]:
        """Once for each plan. Returns the gradients that the step must gather first."""
        plan = self.planner.plan
        assert plan
        if plan.is_inspected_for not in (True, measures):
            if measures:
                self._parallelism.check_norm(groups, self.pipeline is not None)
            self._scattered = scattered_gradients.find_buckets(params_of(groups))
            plan.is_inspected_for = measures
        return self._scattered

    def record(self, norm: GradNorm | None, skips: bool) -> None:
        # A graph's replays and the steps between them must all write to the same tensors.
        if self.graphs.is_captured and isinstance(self.norm, GradNorm) and norm:
            self.norm.sum_squares.copy_(norm.sum_squares)
        else:
            self.norm = norm
        if norm and skips:
            skipped = (norm.sum_squares < math.inf).logical_not()
            if isinstance(self.skipped, Tensor) and self.skipped.device == skipped.device:
                self.skipped += skipped
            else:
                self.skipped = skipped.long() + int(self.skipped)
        self._is_mid_step = False


StepInput = tuple[Engine, list[Group], dict[str, Any]]
"""An optimizer's engine, groups and attributes. They are checked in the step, where ranks fail together."""


@torch_private.never_compiled
def step(inputs: Sequence[StepInput], loss_scale: LossScale | None) -> None:
    """All the optimizers have the same `max_grad_norm` and `skip_nonfinite`."""
    measures = any(_measures(attributes) for _, _, attributes in inputs)
    if loss_scale:
        measures = measures or loss_scale.found_inf is None
        for _, _, attributes in inputs:
            attributes["skip_nonfinite"] = attributes["skip_nonfinite"] or True
    reduces, loss_scale = measures or loss_scale is not None, loss_scale or LossScale()
    engines = [engine for engine, _, _ in inputs]
    with torch.inference_mode(False), torch.no_grad():
        if graph_device := cuda_graphs.capturing_device():
            for engine, groups, _ in inputs:
                engine.check_capture(groups, graph_device)
        for engine in engines:
            engine.begin()
        steps = _plan(inputs, reduces)
        buckets = [
            bucket for engine, groups, _ in inputs for bucket in engine.inspect_marks(groups, measures)
        ]
        scattered_gradients.gather(buckets)
        for engine, (hyper, _) in zip(engines, steps):
            engine.graphs.begin_step((hyper.skip_nonfinite, measures, reduces))
        norm = _measure(engines, steps, measures, loss_scale) if reduces else None
        for hyper, devices in steps:
            for device in devices:
                device.apply(hyper, norm and norm.sum_squares, loss_scale.grad_scale)
        for (engine, groups, _), (hyper, _) in zip(inputs, steps):
            if graph_device:
                engine.graphs.freeze(groups)
            engine.record(norm, hyper.skip_nonfinite)


def _measures(attributes: Mapping[str, Any]) -> bool:
    return attributes["max_grad_norm"] is not None or bool(attributes["skip_nonfinite"])


def _with_pipeline(engines: Iterable[Engine]) -> Engine | None:
    return next((engine for engine in engines if engine.pipeline), None)


def _plan(inputs: Sequence[StepInput], reduces: bool) -> list[BoundStep]:
    all_groups = [group for _, groups, _ in inputs for group in groups]
    for engine, _, _ in inputs:  # they span the ranks that one optimizer of all would
        engine.find_ranks(all_groups, reduces)
    first = _with_pipeline(engine for engine, _, _ in inputs) if reduces else None
    if first and first.pipeline and not first.stages_have_met:
        first.pipeline.start_over()
        with first.pipeline.failing_together():
            return [engine.plan(groups, attributes) for engine, groups, attributes in inputs]
    return [engine.plan(groups, attributes) for engine, groups, attributes in inputs]


def _measure(
    engines: Sequence[Engine], steps: Sequence[BoundStep], measures: bool, loss_scale: LossScale
) -> GradNorm:
    plans = [device.plan for _, devices in steps for device in devices]
    home = plans[0].device if plans else torch.device("cpu")
    # One rank's overflow travels with the sums, so that all skip.
    overflow = [] if loss_scale.found_inf is None else [torch.where(loss_scale.found_inf != 0, math.inf, 0.0)]
    by_stage: dict[object, tuple[RankGroup | None, list[Tensor]]] = {}
    for stage, (_, devices) in zip((engine.stage for engine in engines), steps):
        parts = [part for device in devices for part in device.measure()] if measures else []
        sums = by_stage.setdefault(stage and stage.group, (stage, []))[1]
        sums += [part.to(home, wide_dtype(home)) for part in parts + overflow]
    totals = [stage.sum(_sum(sums, home)) if stage else _sum(sums, home) for stage, sums in by_stage.values()]
    total = _sum([part.to(totals[0].device) for part in totals], home)
    if (first := _with_pipeline(engines)) and first.pipeline:
        total, first.stages_have_met = first.pipeline.sum(total), True
    if loss_scale.grad_scale is not None:
        total = total / loss_scale.grad_scale.to(total).square()
    dtype = torch.float64 if any(plan.is_double for plan in plans) else torch.float32
    return GradNorm(total, dtype if measures else None)


def _sum(sums: Sequence[Tensor], device: torch.device) -> Tensor:
    if not sums:
        return torch.zeros((), dtype=wide_dtype(device), device=device)
    return sums[0] if len(sums) == 1 else torch.stack(list(sums)).sum()
