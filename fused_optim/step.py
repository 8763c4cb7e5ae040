"""One step, of one optimizer or of several that clip together: plan, measure, and apply."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_optim_kernels.table import sum_dtype

from .common import torch_private
from .common.clip_scopes import has_scope
from .common.param_groups import Group, params_of
from .distributed import scattered_gradients
from .distributed.agreement import NoiseSalt
from .distributed.parallelism import Parallelism
from .distributed.planner import ShardedPlanner
from .distributed.rank_group import RankGroup
from .monitoring import spikes
from .monitoring.record import GradNorm, StepRecord
from .monitoring.scopes import Scopes, scope_names
from .monitoring.skips import SkipCounter
from .planning import cuda_graphs
from .planning.cuda_graphs import GraphGuard
from .planning.device_plan import BoundPlan, Verdict
from .planning.hyperparameters import Hyperparameters, OptionReader
from .planning.planner import LocalPlanner
from .planning.subset import EVERYTHING, Subset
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


_LIMITS = ("max_grad_norm", "skip_above", "skip_above_median")
SHARED_ATTRIBUTES = {**dict.fromkeys(_LIMITS), "skip_nonfinite": None, "track_norms": False}
"""Those that optimizers which step together have in common, with their defaults."""

BoundStep = tuple[Hyperparameters, list[BoundPlan]]
"""One optimizer's step, checked and ready to run."""


Planner = LocalPlanner | ShardedPlanner


class Engine:
    """What one optimizer keeps from step to step, beside its state: its plan, its norm and its skips."""

    def __init__(self, reader: OptionReader, store: StateStore, parallelism: Parallelism, graphs: GraphGuard):
        self.reader, self.graphs, self.store, self.parallelism = reader, graphs, store, parallelism
        self.planner: Planner = LocalPlanner(store, graphs)
        self.stage: RankGroup | None = None
        self.pipeline: RankGroup | None = None
        self.scopes_of_stages: set[str] | None = None  # once the pipeline's stages have met
        self.norm: GradNorm | Tensor | None = None
        self.skips = SkipCounter()
        self.recent_norms: Tensor | None = None
        self.last: StepRecord | None = None
        self.is_scaled = False  # whether the last step had a loss scale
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
        if not self.graphs.is_captured:
            self.last = None

    def find_ranks(self, groups: Sequence[Group], measures: bool) -> None:
        """Parameters may be sharded after the optimizer is built, so this looks again with each new plan."""
        if isinstance(self.planner, LocalPlanner) and self.planner.plan is None:
            measures = measures or any(map(has_scope, groups))
            self.stage, self.pipeline = self.parallelism.find_ranks(params_of(groups), measures)
            self.planner.noise_salt = self._salt()
            if self.stage:
                self.planner = self.new_planner(EVERYTHING)

    def _salt(self) -> int:
        return (self.sibling << 27) + (self.pipeline.rank << 20 if self.pipeline else 0)

    def new_planner(self, subset: Subset) -> Planner:
        if self.stage:
            salt = NoiseSalt(self._salt(), has_stages=self.pipeline is not None)
            return ShardedPlanner(self.stage, self.parallelism, self.store, salt, subset)
        planner = LocalPlanner(self.store, self.graphs, subset)
        planner.noise_salt = self._salt()
        return planner

    def check_capture(self, groups: Sequence[Group], device: torch.device) -> None:
        if self.stage or self.pipeline:
            raise cuda_graphs.refuse_capture("it spans several ranks, whose answers the host must read.")
        self.graphs.check_capture(groups, device)

    def plan(self, groups: Sequence[Group], attributes: Mapping[str, Any]) -> BoundStep:
        if isinstance(self.planner, LocalPlanner):
            hyper = self.reader.read(groups, attributes)
            if (devices := self.planner.reuse(groups, hyper)) is not None:
                return hyper, devices
            self.find_ranks(groups, measures_norm(attributes) or hyper.track_norms)
        if isinstance(self.planner, LocalPlanner):
            return hyper, self.planner.replan(groups, hyper)
        return self.planner.prepare(groups, lambda: self.reader.read(groups, attributes))

    def inspect_marks(self, groups: Sequence[Group], measures: bool) -> list[scattered_gradients.Bucket]:
        """Once for each plan. Returns the gradients that the step must gather first."""
        plan = self.planner.plan
        assert plan
        if plan.is_inspected_for not in (True, measures):
            if measures:
                self.parallelism.check_norm(groups, self.pipeline is not None)
            self._scattered = scattered_gradients.find_buckets(params_of(groups))
            plan.is_inspected_for = measures
        return self._scattered

    def record(self, norm: GradNorm | None, step: BoundStep) -> None:
        hyper, devices = step
        # A graph's replays and the steps between them must all write to the same tensors.
        if self.graphs.is_captured and isinstance(self.norm, GradNorm) and norm:
            self.norm.copy_(norm)
            norm = self.norm
        self.norm = norm
        sums = [device.sums(hyper.track_norms or bool(norm and norm.dtype)) for device in devices]
        self.finish(
            StepRecord(
                sums,
                [one.infos for one in sums],
                norm,
                hyper.guards,
                hyper.track_norms,
                self.stage,
                self.pipeline,
            )
        )

    def finish(self, record: StepRecord) -> None:
        self.last, self._is_mid_step = record, False

    def leave_devices(self) -> None:
        """Frees the plan, with its tables and its workspace. The next step makes it again, by itself."""
        self.skips.look(wait=True)  # while the plan can still name a parameter
        self.planner.plan = None
        if self.store.rng_counter is not None:  # a view of the plan's scalars
            self.store.rng_counter = self.store.rng_counter.clone()
        for sums in self.last.sums if self.last else ():
            sums.keep(torch.device("cpu"))


StepInput = tuple[Engine, list[Group], dict[str, Any]]
"""An optimizer's engine, groups and attributes. They are checked in the step, where ranks fail together."""


@torch_private.never_compiled
def step(inputs: Sequence[StepInput], loss_scale: LossScale | None) -> None:
    """All the optimizers have the same `SHARED_ATTRIBUTES`."""
    if not inputs:
        return
    measures = any(measures_norm(attributes) for _, _, attributes in inputs)
    tracks = any(attributes["track_norms"] for _, _, attributes in inputs)
    is_scaled = loss_scale is not None
    if loss_scale:
        # A step that is skipped has no other pass over the gradients.
        measures = measures or loss_scale.found_inf is None or tracks
        for _, _, attributes in inputs:
            attributes["skip_nonfinite"] = attributes["skip_nonfinite"] or True
    reduces, loss_scale = measures or is_scaled, loss_scale or LossScale()
    engines = [engine for engine, _, _ in inputs]
    with torch.inference_mode(False), torch.no_grad():
        if graph_device := cuda_graphs.capturing_device():
            for engine, groups, _ in inputs:
                engine.check_capture(groups, graph_device)
        for engine in engines:
            engine.begin()
        steps = _plan(inputs, reduces)
        scopes = _find_scopes(engines, [hyper for hyper, _ in steps], reduces)
        if scopes:
            measures = reduces = True
        buckets = [
            bucket
            for engine, groups, _ in inputs
            for bucket in engine.inspect_marks(groups, measures or tracks)
        ]
        scattered_gradients.gather(buckets)
        for engine, (hyper, _) in zip(engines, steps):
            kind = bool(hyper.skip_above), bool(hyper.skip_above_median), tracks, scopes and scopes.names
            engine.graphs.begin_step((hyper.skip_nonfinite, measures, reduces, kind))
        norm = None
        if reduces:
            norm = _judge(engines, steps[0][0], _measure(engines, steps, measures, loss_scale, scopes))
            if tracks and loss_scale.grad_scale is not None:
                norm = norm._replace(loss_scale=loss_scale.grad_scale.clone())
        for engine, (hyper, _) in zip(engines, steps):
            if not hyper.skip_above_median:  # or they would be stale when it came back
                engine.recent_norms = None
        skips = begin_counting(engines)
        for number, (hyper, devices) in enumerate(steps):
            verdict = Verdict(norm and norm.deciding, loss_scale.grad_scale, None, measures)
            if scopes and norm and norm.by_scope is not None:
                verdict = verdict._replace(clip_factors=scopes.clip_factors(number, hyper, norm.by_scope))
            for device in devices:
                device.apply(hyper, verdict, *skips.on(device.plan.device))
        for (engine, groups, _), own in zip(inputs, steps):
            if graph_device:
                engine.graphs.freeze(groups)
            engine.record(norm, own)
            engine.is_scaled = is_scaled
        skips.end_step([engine.last for engine in engines if engine.last], is_scaled)
        if not graph_device:
            skips.look()


def begin_counting(engines: Sequence[Engine]) -> SkipCounter:
    """Returns the one counter of optimizers that step together, ready for a step."""
    skips = engines[0].skips
    for engine in engines:
        skips.absorb(engine.skips)
        engine.skips = skips
    skips.begin_step()
    return skips


def measures_norm(attributes: Mapping[str, Any]) -> bool:
    return any(attributes[name] is not None for name in _LIMITS) or bool(attributes["skip_nonfinite"])


def _with_pipeline(engines: Iterable[Engine]) -> Engine | None:
    return next((engine for engine in engines if engine.pipeline), None)


def _plan(inputs: Sequence[StepInput], reduces: bool) -> list[BoundStep]:
    all_groups = [group for _, groups, _ in inputs for group in groups]
    for engine, _, attributes in inputs:  # they span the ranks that one optimizer of all would
        engine.find_ranks(all_groups, reduces or attributes["track_norms"])
    first = _with_pipeline(engine for engine, _, _ in inputs) if reduces else None
    if first and first.pipeline and first.scopes_of_stages is None:
        first.pipeline.start_over()
        with first.pipeline.failing_together(names := set[str]()):
            steps = [engine.plan(groups, attributes) for engine, groups, attributes in inputs]
            names.update(name for own in scope_names([hyper for hyper, _ in steps]) for name in own.values())
        first.scopes_of_stages = names
        return steps
    return [engine.plan(groups, attributes) for engine, groups, attributes in inputs]


def _find_scopes(
    engines: Sequence[Engine], hypers: Sequence[Hyperparameters], reduces: bool
) -> Scopes | None:
    first = _with_pipeline(engines)
    of_stages = first.scopes_of_stages if first and reduces else None
    if not (of_stages or any(hyper.scopes for hyper in hypers)):
        return None
    if first and not reduces:  # a stage without such a group would not join in
        raise ValueError(
            "Under a pipeline, a group's max_grad_norm or clip_scope needs a max_grad_norm on every stage's "
            "optimizer. inf leaves the other groups unclipped."
        )
    return Scopes(hypers, of_stages)


def _measure(
    engines: Sequence[Engine],
    steps: Sequence[BoundStep],
    measures: bool,
    loss_scale: LossScale,
    scopes: Scopes | None,
) -> GradNorm:
    plans = [device.plan for _, devices in steps for device in devices]
    home, size = plans[0].device if plans else torch.device("cpu"), [len(scopes.names) + 1] if scopes else []
    # One rank's overflow travels with the sums, so that all skip.
    overflow = [] if loss_scale.found_inf is None else [torch.where(loss_scale.found_inf != 0, math.inf, 0.0)]
    by_stage: dict[object, tuple[RankGroup | None, list[Tensor]]] = {}
    for number, (stage, (_, devices)) in enumerate(zip((engine.stage for engine in engines), steps)):
        parts = [part.repeat(size) for part in overflow] if scopes else overflow
        if scopes:
            parts = [
                p for one in devices for p in one.measure_scopes(scopes.of_groups[number], *size)
            ] + parts
        elif measures:
            parts = [part for device in devices for part in device.measure()] + parts
        sums = by_stage.setdefault(stage and stage.group, (stage, []))[1]
        sums += [part.to(home, sum_dtype(home)) for part in parts]
    own = [(stage, _sum(sums, size, home)) for stage, sums in by_stage.values()]
    totals = [stage.sum(part) if stage else part for stage, part in own]
    total = _sum([part.to(totals[0].device) for part in totals], size, home)
    if (first := _with_pipeline(engines)) and first.pipeline:
        total = first.pipeline.sum(total)
    if loss_scale.grad_scale is not None:
        total = total / loss_scale.grad_scale.to(total).square()
    dtype = torch.float64 if any(plan.is_double for plan in plans) else torch.float32
    if scopes:
        return GradNorm(total.sum(), dtype, by_scope=total, scopes=scopes.names)
    return GradNorm(total, dtype if measures else None)


def _judge(engines: Sequence[Engine], hyper: Hyperparameters, norm: GradNorm) -> GradNorm:
    if not (hyper.skip_above or hyper.skip_above_median):
        return norm
    total, recent = norm.sum_squares, None
    if hyper.skip_above_median:
        recent = next((engine.recent_norms for engine in engines if engine.recent_norms is not None), None)
        recent = total.new_full([spikes.WINDOW], math.inf) if recent is None else recent.to(total)
        for engine in engines:
            engine.recent_norms = recent
    return norm._replace(spiked=spikes.judge(total, hyper.skip_above, hyper.skip_above_median, recent))


def _sum(sums: Sequence[Tensor], size: Sequence[int], device: torch.device) -> Tensor:
    if not sums:
        return torch.zeros(size, dtype=sum_dtype(device), device=device)
    return sums[0] if len(sums) == 1 else torch.stack(list(sums)).sum(0)
