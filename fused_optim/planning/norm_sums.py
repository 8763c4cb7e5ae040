"""This adds up, for each parameter, the sums of squares that a step's kernels left in their tables.

That waits until someone reads them, so a step launches nothing for it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fused_optim_kernels.interface import StepScalar
from fused_optim_kernels.line_table import LineTable
from fused_optim_kernels.table import Norm, Table, upload_integers

from .operands import DeviceOperands, ParamInfo
from .tasks import Task

IS_UPDATED = len(Norm)
"""This is the row after the `Norm`s. Where it is 0, those of the update and the weight are 0 too."""


class NormSums:
    """This is where one device's plan leaves its sums. It keeps neither the plan nor its workspace alive."""

    def __init__(self, operands: DeviceOperands, tasks: Sequence[Task]):
        self.infos, self._step_scalars = operands.infos, operands.step_scalars
        self._measured = [task.table for task in tasks if task.table and task.replicas]
        self._of_gradients = [table for task in tasks for table in task.gradient_tables()]
        self._of_weights = [table for task in tasks for table in task.weight_tables()]

    def guarded(self) -> Tensor:
        """Stands in for the gradients' sums where none were taken: NaN where the guard has acted, or 0."""
        flags = self._step_scalars[None, :, StepScalar.IS_NONFINITE]
        return torch.where(flags != 0, torch.nan, flags)

    def ever_nonfinite(self) -> Tensor:
        """Flags each parameter whose gradient was not finite in any step of this plan."""
        return self._step_scalars[:, StepScalar.IS_NONFINITE : StepScalar.WAS_NONFINITE + 1].sum(1)

    def collect(self, present: Sequence[bool], is_measured: bool) -> Tensor:
        """Returns this rank's sums, as (`Norm`s and `IS_UPDATED`) x parameters."""
        scalars = self._step_scalars
        plain, in_lines = scalars.new_zeros(2, len(Norm), len(self.infos))
        for table in self._measured if is_measured else self._of_gradients:
            _add(plain, table, slice(Norm.UPDATE))
        for table in self._of_weights:
            _add(in_lines if isinstance(table, LineTable) else plain, table, slice(Norm.UPDATE, None))
        # Under Hyperball, the pass on 8-bit moments goes over the weights too, and leaves them as they are.
        flags = [*present, *(info.algorithm.stacked_view is not None for info in self.infos)]
        has_gradient, is_stacked = upload_integers(flags, scalars.device).bool().view(2, -1)
        is_updated = scalars[:, StepScalar.ACTIVE] != 0
        # A table that did not run has an earlier step's sums.
        gradients = torch.where(has_gradient | is_updated, plain[: Norm.UPDATE], 0)
        weights = torch.where(is_updated, torch.where(is_stacked, in_lines, plain)[Norm.UPDATE :], 0)
        return torch.cat([gradients, weights, is_updated[None]])


def _add(sums: Tensor, table: Table, rows: slice) -> None:
    sums[rows].index_add_(1, table.param_indices.index_select(0, table.chunk_segments), table.norm_sums[rows])


@dataclass(eq=False)
class StepSums:
    """These are one device's sums of one step. They last until its plan runs again, unless they are kept."""

    infos: Sequence[ParamInfo]
    source: NormSums
    present: Sequence[bool]
    is_tracked: bool  # whether the passes of the update summed squares
    is_measured: bool  # whether a pass before them summed the gradients'
    kept: Tensor | None = None

    def collect(self) -> Tensor:
        """Returns the sums. If the step summed no gradients, there is only the row of `NormSums.guarded`."""
        if self.kept is not None:
            return self.kept
        if self.is_tracked or self.is_measured:
            return self.source.collect(self.present, self.is_measured)
        return self.source.guarded()

    def ever_nonfinite(self) -> Tensor:
        """Returns `NormSums.ever_nonfinite`. After `keep`, it knows only of this step."""
        return self.source.ever_nonfinite() if self.kept is None else ~self.kept[Norm.GRADIENT].isfinite()

    def keep(self, device: torch.device | None = None) -> None:
        self.kept = self.collect().to(device)
        vars(self).pop("source", None)  # with its tables on the device
