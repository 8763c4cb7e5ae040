"""One device's share of a step: its tasks and their workspace."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from fused_optim_kernels.interface import Backend, Control, GroupScalar
from fused_optim_kernels.table import Operands, wide_dtype

from ..tensors.layout_guard import OutOfDate
from ..tuning.tuner import Tuner
from .hyperparameters import Hyperparameters
from .operands import DeviceOperands, LocalParam
from .tasks import Task

MakeTasks = Callable[[Sequence[LocalParam], Backend, torch.device, int], list[Task]]
"""Its last argument is the most workspace that a batch of matrices should take."""


class DevicePlan:
    """The tasks of one device, for as long as its tensors keep their layouts."""

    def __init__(self, operands: DeviceOperands, backend: Backend, workspace_cap: int, make_tasks: MakeTasks):
        self.operands, self.backend, self.device = operands, backend, operands.device
        params = list(operands.local_params())
        self.is_double = any(torch.float64 in param.formats.values() for param in params)
        batch_cap = int(min(workspace_cap, backend.largest_batch(self.device)))
        self.tasks = make_tasks(params, backend, self.device, batch_cap)
        size = max((task.workspace_bytes for task in self.tasks), default=0)
        self.workspace = torch.empty(size, dtype=torch.uint8, device=self.device)
        self._tuner = Tuner(backend, self.device)
        for task in self.tasks:
            task.bind(self.workspace, self._tuner)

    def bind(self, grads: Sequence[Tensor | None], is_captured: bool) -> "BoundPlan":
        if self._tuner.is_out_of_date():
            raise OutOfDate
        return BoundPlan(self, *self.operands.locate(grads, is_captured))


class BoundPlan(NamedTuple):
    """A device's plan with one step's tensors."""

    plan: DevicePlan
    operands: Operands
    groups: Tensor
    present: list[bool]

    def _is_needed(self, task: Task) -> bool:
        return not task.table or any(self.present[segment.param_index] for segment in task.table.segments)

    def measure(self) -> Iterator[Tensor]:
        """This rank's share of the sum of squares of each table's gradients."""
        for task in self.plan.tasks:
            if task.table and task.replicas and self._is_needed(task):
                total = self.plan.backend.sum_squares(task.table, self.operands)
                yield total if task.replicas == 1 else total / task.replicas

    def apply(self, hyper: Hyperparameters, sum_squares: Tensor | None, loss_scale: Tensor | None) -> None:
        """`sum_squares` is that of the gradients divided by `loss_scale`."""
        plan, scalars = self.plan, hyper.to(self.plan.device)
        if sum_squares is not None:
            sum_squares = sum_squares.to(plan.device, wide_dtype(plan.device))
        if loss_scale is not None:
            scalars[:, GroupScalar.GRAD_FACTOR] /= loss_scale.to(plan.device)
        max_norm = math.inf if hyper.max_grad_norm is None else hyper.max_grad_norm
        control = Control(
            scalars, self.groups, plan.operands.steps, sum_squares, max_norm, hyper.skip_nonfinite
        )
        plan.backend.prepare(control, self.operands.step_scalars)
        for task in filter(self._is_needed, plan.tasks):
            task.run(plan.backend, self.operands)
        # The kernels write behind autograd's back, which would let an old graph run on new weights.
        torch.autograd.graph.increment_version(list(compress(plan.operands.params, self.present)))
