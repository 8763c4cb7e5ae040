"""This is one device's share of a step: its tasks and their workspace."""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from fused_optim_kernels.interface import Backend, Control, GroupScalar
from fused_optim_kernels.table import Operands, Table, Tracking, sum_dtype, upload_integers

from ..state.store import StateStore
from ..tensors.layout_guard import OutOfDate
from ..tuning.tuner import Tuner
from .hyperparameters import Hyperparameters
from .norm_sums import NormSums, StepSums
from .operands import DeviceOperands, LocalParam
from .tasks import Task

MakeTasks = Callable[[Sequence[LocalParam], int], list[Task]]
"""This makes a device's tasks. Its last argument is the most workspace that a batch should take."""


class Workspace:
    """This is one device's scratch memory. Plans share it, so none may keep anything in it."""

    def __init__(self, device: torch.device):
        self._memory = torch.empty(0, dtype=torch.uint8, device=device)

    def at_least(self, size: int) -> Tensor:
        """Returns the memory. Once that is another tensor, the last one has no memory behind it."""
        storage = self._memory.untyped_storage()
        if min(len(self._memory), storage.nbytes()) < size:
            storage.resize_(0)  # at once, though idle plans have views of it
            self._memory = self._memory.new_empty(size)
        return self._memory

    def free_with(self, state: Tensor) -> None:
        """Frees the memory when this state is freed, since a trainer that moves state wants the device."""
        storage = self._memory.untyped_storage()
        # This calls `resize_(0)` without running Python code, in which a Ctrl-C would be dropped.
        self._watch = weakref.ref(state.untyped_storage(), partial(next, map(storage.resize_, [0])))


class DevicePlan:
    """This holds the tasks of one device, for as long as its tensors keep their layouts."""

    def __init__(
        self,
        operands: DeviceOperands,
        backend: Backend,
        workspace_cap: int,
        make_tasks: MakeTasks,
        workspace: Workspace | None,
    ):
        self.operands, self.backend, self.device = operands, backend, operands.device
        if operands.stored.is_streamed and backend.name == "eager":
            raise ValueError(
                f'state_device="cpu" needs the Triton backend, but {self.device} uses the eager backend. '
                'Remove state_device, or use backend="triton".'
            )
        params = list(operands.local_params(backend))
        self.is_double = any(torch.float64 in param.formats.values() for param in params)
        self.tasks = make_tasks(params, int(min(workspace_cap, backend.largest_batch(self.device))))
        self.rules = tuple(dict.fromkeys(filter(None, (param.info.algorithm.RULE for param in params))))
        self.norm_sums = NormSums(operands, self.tasks)
        self.workspace_bytes = max((task.workspace_bytes for task in self.tasks), default=0)
        shapes = len({batch.kind for task in self.tasks for batch in task.batches})
        self._workspace, self._tuner = workspace, Tuner(backend, self.device, shapes)
        self.memory: Tensor | None = None  # the workspace's, to which the tasks are bound

    def bind(self, grads: Sequence[Tensor | None], store: StateStore, is_captured: bool) -> "BoundPlan":
        if self._tuner._is_tuning is not None and self._tuner.is_out_of_date():
            raise OutOfDate
        operands, groups, present = self.operands.locate(grads, store.entries, is_captured)
        if self.operands.stored.is_streamed and self._workspace:
            (streamer := store.streamer(self.device)).forget()
            operands = operands._replace(streaming=streamer)
        bound = BoundPlan(self, operands, groups, present)
        if self._workspace:
            if (memory := self._workspace.at_least(self.workspace_bytes)) is not self.memory:
                self._tuner.forget_buffers()
                for task in self.tasks:
                    task.bind(memory, self._tuner)
                self.memory = memory
            if self.workspace_bytes and (state := bound.operands.tensors[-1]) is not None:
                self._workspace.free_with(state)
        return bound


class ClipDecision(NamedTuple):
    """This tells the kernels how to clip, unscale or skip. Its tensors stay on the device."""

    sum_squares: Tensor | None = None  # after unscaling. It clips, and if it is not finite, it may skip.
    loss_scale: Tensor | None = None
    clip_factors: Tensor | None = None  # for each group, in the place of clipping by `sum_squares`
    is_measured: bool = False  # whether a pass has summed each gradient's squares


class BoundPlan(NamedTuple):
    """This is a device's plan, with the tensors of one step."""

    plan: DevicePlan
    operands: Operands
    groups: Tensor
    present: list[bool]

    def _is_needed(self, task: Task) -> bool:
        return not task.table or any(self.present[segment.param_index] for segment in task.table.segments)

    def _measured(self) -> Iterator[tuple[Table, int]]:
        for task in self.plan.tasks:
            if task.table and task.replicas and self._is_needed(task):
                yield task.table, task.replicas

    def measure(self) -> Iterator[Tensor]:
        """Yields this rank's share of the sum of squares of each table's gradients."""
        for table, replicas in self._measured():
            total = self.plan.backend.sum_squares(table, self.operands)
            yield total if replicas == 1 else total / replicas

    def measure_scopes(self, scope_of_group: Sequence[int], count: int) -> Iterator[Tensor]:
        """Measures as `measure` does, but yields a vector with a sum for each of `count` scopes."""
        if measured := list(self._measured()):
            squares = self.plan.backend.segment_squares
            parts = [squares(table, self.operands) / replicas for table, replicas in measured]
            groups = self.groups[torch.cat([table.param_indices for table, _ in measured])]
            # A segment without a gradient has the group -1, and adds 0 to whichever scope that gives.
            scopes = upload_integers(scope_of_group, self.plan.device)[groups]
            # Unlike `index_add_`, this adds in a fixed order on a GPU.
            yield parts[0].new_zeros(count).index_put_((scopes,), torch.cat(parts), accumulate=True)

    def sums(self, is_tracked: bool, is_measured: bool = False) -> StepSums:
        return StepSums(self.plan.operands.infos, self.plan.norm_sums, self.present, is_tracked, is_measured)

    def control(
        self, hyper: Hyperparameters, decision: ClipDecision, skips: Tensor, opens_step: bool
    ) -> Control:
        """Makes the last tensors that `apply` needs. The last two arguments are those of `Control`."""
        plan, scalars = self.plan, hyper.to(self.plan.device)
        sum_squares, loss_scale, clip_factors, _ = decision
        if sum_squares is not None:
            sum_squares = sum_squares.to(plan.device, sum_dtype(plan.device))
        if loss_scale is not None:
            scalars[:, GroupScalar.GRAD_FACTOR] /= loss_scale.to(plan.device)
        if clip_factors is not None:
            scalars[:, GroupScalar.GRAD_FACTOR] *= clip_factors.to(plan.device, scalars.dtype)
        max_norm = hyper.max_grad_norm if hyper.max_grad_norm and clip_factors is None else math.inf
        decided = sum_squares, max_norm, hyper.guards
        return Control(scalars, self.groups, plan.operands.steps, *decided, skips, opens_step, plan.rules)

    def apply(self, hyper: Hyperparameters, decision: ClipDecision, control: Control) -> None:
        """Runs the tasks, which update the weights."""
        plan, is_measured = self.plan, decision.is_measured
        operands = self.operands._replace(skips=control.skips) if hyper.guards else self.operands
        if hyper.track_norms:
            operands = operands._replace(tracking=Tracking.WEIGHTS if is_measured else Tracking.EVERYTHING)
        plan.backend.prepare(control, self.operands.step_scalars)
        if plan.operands.shared_steps:
            plan.operands.share_steps(self.present)
        for task in filter(self._is_needed, plan.tasks):
            task.run(plan.backend, operands)
        # The kernels write behind autograd's back, which would let an old graph run on new weights.
        torch.autograd.graph.increment_version(list(compress(plan.operands.params, self.present)))
