"""A runtime is one optimizer's run, with the caches that make its steps fast."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ..algorithms.selection import options_of
from ..common import torch_private
from ..common.clip_scopes import has_scope
from ..common.param_groups import Group, list_params, params_of
from ..common.schedulers import resize_schedulers
from ..distributed import data_parallel
from ..distributed.agreement import NoiseSalt
from ..distributed.data_parallel import DataParallel, RanksApart
from ..distributed.parallelism import NEEDS_REPLICAS
from ..distributed.planner import ShardedPlanner
from ..distributed.rank_group import RankGroup
from ..distributed.step_sync import StepSync
from ..planning import cuda_graphs
from ..planning.hyperparameters import Hyperparameters, OptionReader
from ..planning.planner import EVERYTHING, BoundStep, LocalPlanner, Planner, Subset
from ..tensors import frameworks
from ..tensors.gradients import gradient_of
from . import growth, late_params
from .policy import Policy
from .record import SkipCounter, StepRecord
from .run_state import RunState


class Runtime:
    """This is what steps, saves, loads and edits work on. Only `run` decides results.

    Attributes:
        last: The record of the last step.
        averaged: Inside `averaged()`, the name of a parameter that holds its average.
        consolidated: The whole state on the rank that gathered it, and an empty dict on the others.
        saved_groups: The groups of the last state dict, by which a load knows that it was only a template.
        after_load: Checks that wait for the first step after a load.
        defers_next_save: Whether the next state dict is taken only to be loaded back, and so needs no state.
    """

    def __init__(self, run: RunState):
        self.graphs = cuda_graphs.GraphGuard([option.name for option in options_of(run.algorithms)])
        self.planner: Planner = LocalPlanner(run.store, self.graphs)
        self.stage: RankGroup | None = None
        self.pipeline: RankGroup | None = None
        self.scopes_of_stages: set[str] | None = None  # once the pipeline's stages have met
        self.last: StepRecord | None = None
        self.was_scaled = False  # whether the last step had a loss scale
        self.averaged: str | None = None
        self.is_in_backward_step = False
        self.saved_groups: list[Group] | None = None
        self.after_load: list[Callable[[RunState, object], None]] = []
        self.defers_next_save = False
        self._is_mid_step = False
        self._wrappers_seen = 0
        self._hooks: dict[Hashable, Callable[[], None]] = {}  # of `framework_hooks`
        self.run = run
        self.assign(run)

    def assign(self, run: RunState) -> None:
        """Goes on with another run, as after a load."""
        late_params.LIVE_RUNS.discard(self.run)
        late_params.LIVE_RUNS.add(run)
        self.run, self.reader = run, OptionReader(run.algorithms, run.settings)
        self.planner.store = run.store  # whose plan checks in each step that it still fits
        self.buckets: Any = None  # of `step_in_backward`
        self.consolidated: dict[Any, Any] | None = None
        self.has_all_state = False
        self.cut_short_by: str | None = None  # the error that stopped a step while it was updating

    def params(self) -> Iterator[tuple[Tensor, str, Group]]:
        groups = self.run.groups
        return ((p, name, groups[index]) for p, name, index in list_params(groups) if not is_lazy(p))

    def refuse_inside_block(self, action: str) -> None:
        if self.averaged:
            raise RuntimeError(
                f"{self.averaged} currently holds its moving average instead of its training weight. "
                f"{action} must wait for the end of the averaged() block."
            )
        if self.is_in_backward_step:
            raise RuntimeError(
                f"{action} must wait for the end of the step_in_backward() block, because that block is "
                "taking a step."
            )

    # Groups and state

    @torch_private.never_compiled
    def admit_unfrozen(self, *, with_a_gradient: bool = False) -> None:
        """Adds the parameters that have been unfrozen, and extends torch's schedulers to any new group."""
        info, groups = self.run.model_info, self.run.groups
        if info and info.left_out and (found := info.unfrozen(groups, with_a_gradient=with_a_gradient)):
            taken = late_params.leave_to_others(self.run, found)
            if found := {name: param for name, param in found.items() if name not in taken}:
                self.graphs.refuse(f"the unfrozen {next(iter(found))}")
                count, self.has_all_state = len(groups), False
                growth.admit(self.run, found)
                self.run.newcomers |= found
                resize_schedulers(groups, count, owner=self)
        if self.run.newcomers:
            late_params.release_newcomers(self.run)

    def settle_groups(self) -> list[Group]:
        """Returns the groups as a step or a save takes them."""
        self.admit_unfrozen()
        for link in self.run.links:
            link.follow()
        return self.run.groups

    def make_state(self) -> None:
        self.admit_unfrozen()
        self.run.store.complete(self.run.groups)
        self.has_all_state = True

    def offload(self) -> None:
        """Frees the plans, with their tables and workspaces, and moves the state to the host."""
        self.refuse_inside_block("offload()")
        self.graphs.refuse("an offload")
        store = self.run.store
        self.run.skips.look(wait=True)  # while the plan can still name a parameter
        self.planner.plan = None
        if store.rng_counter is not None:  # a view of the plan's scalars
            store.rng_counter = store.rng_counter.clone()
        for sums in self.last.sums if self.last else ():
            sums.keep(torch.device("cpu"))
        if self.buckets:
            self.buckets.leave_devices()
        store.offload()

    # The step

    def begin_step(self) -> None:
        self.refuse_inside_block("A step")
        if self.cut_short_by:
            raise RuntimeError(
                f"The last step was partial: {self.cut_short_by} interrupted it, so a retry would update "
                "some weights twice. Load a checkpoint. Or, to continue from the partly updated weights, "
                "call optimizer.load_state_dict(optimizer.state_dict())."
            )
        store = self.run.store
        if store.homes is not None:
            store.reload()
        store.scalings, self.consolidated = {}, None
        groups = self.settle_groups()
        if self._wrappers_seen != data_parallel.wrappers_made:
            self._look_for_wrappers()
        while self.after_load:
            self.after_load.pop()(self.run, self)
        if device := cuda_graphs.capturing_device():
            self._check_capture(groups, device)
        if self._is_mid_step:  # the last step was cut short, and may have left any cache half written
            self.reader = OptionReader(self.run.algorithms, self.run.settings)
            if not self.graphs.is_captured:  # a graph uses the plan's memory
                self.planner.forget()
        self._is_mid_step = True
        if not self.graphs.is_captured:
            self.last = None

    def _check_capture(self, groups: Sequence[Group], device: torch.device) -> None:
        """Raises if a replay would be wrong. Ranks' hosts meet at the capture, but at no replay."""
        self.graphs.check_capture(groups, device)
        if self.run.store.streams_to(device):
            raise cuda_graphs.refuse_capture(
                'with state_device="cpu", copies between the host and the GPU continue after the step ends. '
                "Remove state_device."
            )
        for ranks in filter(None, (self.stage, self.pipeline)):
            if problem := ranks.why_not_capturable(device):
                raise cuda_graphs.refuse_capture(problem)
        for param, name, _ in self.params() if self.stage else ():
            if param.requires_grad and gradient_of(param) is None:
                raise cuda_graphs.refuse_capture(
                    f"{name} has no gradient on this rank, so no replay would update it. Give it a gradient, "
                    "or freeze it."
                )

    def _look_for_wrappers(self) -> None:
        how, self._wrappers_seen = self.run.parallelism, data_parallel.wrappers_made
        before = how.data_parallel
        how.follow_wrappers(params_of(self.run.groups))
        if how.data_parallel is not before and not self.graphs.is_captured:
            self.planner.forget()

    def _follow_join(self, wrapper: DataParallel) -> None:
        """Steps alone or raises, without a message, since some ranks may never come."""
        how = self.run.parallelism
        if not wrapper.is_apart and wrapper.is_joining():
            self.graphs.refuse_change("some ranks running out of batches under join()")
            if not how.can_step_alone(params_of(self.run.groups)):
                raise RuntimeError(
                    f"Under join(), a rank that has run out of batches takes no step. {NEEDS_REPLICAS}"
                )
            self._step_alone()

    def _step_alone(self) -> None:
        """Has this rank take its own steps from now on. Each replica already has all the state."""
        assert self.run.parallelism.data_parallel
        self.run.parallelism.data_parallel.is_apart = True
        self.stage = self.buckets = None
        self.planner = self.new_planner(EVERYTHING)

    def end_step(self, record: StepRecord, *, is_scaled: bool) -> None:
        self.last, self.run.grad_norm = record, record.norm
        self.was_scaled, self._is_mid_step, self.run.store.is_just_loaded = is_scaled, False, False
        self.planner.end_step()

    def find_ranks(self, groups: Sequence[Group], measures: bool) -> None:
        """Chooses the planner. It looks before each new local plan, since a model can be sharded later."""
        plan, wrapper = self.planner.plan, self.run.parallelism.data_parallel
        starts_to_measure = measures and wrapper and wrapper.own and plan and not plan.was_checked_to_measure
        if isinstance(self.planner, LocalPlanner) and (not plan or starts_to_measure):
            measures = measures or any(map(has_scope, groups))
            self.stage, self.pipeline = self.run.parallelism.find_ranks(params_of(groups), measures)
            self.planner.noise_salt = self._noise_salt()
            if self.stage:
                self.planner = self.new_planner(EVERYTHING)

    def _noise_salt(self) -> int:
        return (self.run.sibling << 27) + (self.pipeline.rank << 20 if self.pipeline else 0)

    def new_planner(self, subset: Subset) -> Planner:
        if not self.stage:
            return LocalPlanner(self.run.store, self.graphs, subset, self._noise_salt())
        salt = NoiseSalt(self._noise_salt(), self.pipeline is not None, self.run.store.late)
        sync = StepSync(self.stage, self.run.parallelism, salt, subset)
        return ShardedPlanner(self.run.store, self.graphs, subset, sync)

    def plan(self, policy: Policy, failure: Exception | None = None) -> BoundStep:
        """Reads the options, and binds the last plan to this step's tensors, or makes a new one.

        Args:
            failure: An error that this rank has met. It is raised when the other ranks can hear of it.
        """
        groups = self.run.groups
        if wrapper := self.run.parallelism.data_parallel:
            self._follow_join(wrapper)

        def read() -> Hyperparameters:
            if failure:
                raise failure
            return self.reader.read(groups, policy.loss_scale is not None)

        if isinstance(self.planner, LocalPlanner) and self.planner.plan:
            hyper = read()
            if (devices := self.planner.reuse(groups, hyper)) is not None:
                return hyper, devices
            self.find_ranks(groups, policy.needs_norm or policy.tracks)  # since `reuse` has dropped the plan
        try:
            return self.planner.prepare(groups, read)
        except RanksApart:
            self.graphs.refuse_change(
                "the ranks starting to train separately, without reducing their gradients"
            )
            self._step_alone()
            return self.planner.prepare(groups, read)

    def check_replicas(self) -> None:
        if (wrapper := self.run.parallelism.data_parallel) and wrapper.unchecked:
            wrapper.check_unfrozen(self.run.listed_ids())

    def framework_hooks(self, policy: Policy) -> dict[Hashable, Callable[[], None]]:
        """Returns what a framework must do to complete the gradients. It asks once for each plan."""
        plan, measures = self.planner.plan, policy.measures or policy.tracks
        assert plan
        if plan.was_checked_to_measure is None or (measures and not plan.was_checked_to_measure):
            if measures:
                self.run.parallelism.check_norm(self.run.groups, self.pipeline is not None)
            self._hooks = frameworks.before_step(params_of(self.run.groups))
            plan.was_checked_to_measure = measures
        return self._hooks


def find_ranks(runtimes: Sequence[Runtime], measures: bool) -> None:
    """Has optimizers that step together span the ranks that one optimizer of all their groups would."""
    groups = [group for runtime in runtimes for group in runtime.run.groups]
    for runtime in runtimes:
        is_alone = len(runtimes) > 1 and not frameworks.is_distributed()  # so the others' groups say nothing
        runtime.find_ranks(runtime.run.groups if is_alone else groups, measures)


def shared_skips(runtimes: Sequence[Runtime]) -> SkipCounter:
    """Returns the one counter of optimizers that step together, ready for a step."""
    skips = runtimes[0].run.skips
    for runtime in runtimes[1:]:
        if runtime.run.skips is not skips:
            skips.raise_to(runtime.run.skips.total())
            runtime.run.skips = skips
    skips.begin_step()
    return skips
