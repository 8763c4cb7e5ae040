"""NorMuon (arXiv 2510.05491) divides each row of Muon's O, or each column, by its usual size.

q = the mean of O² in each row, or in each column if there are more of those
v ← β₂v + (1 − β₂)q
Ô = O / √max(v, 1e-10)
W ← (1 − lr·wd)W − lr·s·Ô·‖O‖/‖Ô‖
"""

from dataclasses import dataclass, replace

import torch

from fused_optim_kernels.interface import StepScalar

from ..types import Group
from .base import Algorithm, GroupScalars
from .matrix_view import MatrixView
from .muon import MuonAlgorithm
from .options import named
from .slots import Axis, Slots, StateSlot, long_side
from .stack import Stack

_FLOOR = 1e-10
_MOMENTS = (
    StateSlot("row_exp_avg_sq", along=Axis.ROWS, is_for_long_side=True),
    StateSlot("column_exp_avg_sq", along=Axis.COLUMNS, is_for_long_side=True),
)


@dataclass(frozen=True)
class NorMuonAlgorithm(MuonAlgorithm):
    """This names NorMuon's options and state, and works out its factors."""

    NAME = "NorMuon"
    OPTIONS = (*MuonAlgorithm.OPTIONS, *named("normuon_beta2", "normuon_rows"))
    STATE = (*MuonAlgorithm.STATE, *_MOMENTS)

    by_rows: bool = False

    def finish(self, stack: Stack) -> None:
        side = Axis.ROWS if self.by_rows else long_side(stack.fans)
        squares = stack.squares(side)
        moment, pair = stack.scratch("moment", *squares.shape), stack.scratch("pair", 2, *squares.shape)
        mean = torch.div(squares, stack.fans[1 - side], out=pair[0])
        torch.lerp(stack.load(_MOMENTS[side]), mean, stack.scalar(StepScalar.ONE_MINUS_BETA2), out=moment)
        stack.store(_MOMENTS[side], moment)
        pair[0].copy_(squares)
        torch.div(squares, moment.clamp_(min=_FLOOR), out=pair[1])
        before, after = stack.total(pair, side)
        ratio = before.div_(after.clamp_(min=torch.finfo(after.dtype).tiny))
        stack.factors[side] = torch.div(ratio, moment, out=moment).sqrt_()
        super().finish(stack)

    @property
    def stacked_view(self) -> MatrixView:
        return self.view

    @classmethod
    def from_options(cls, given: Group) -> tuple[Algorithm, GroupScalars]:
        algorithm, scalars = super().from_options(given)
        assert isinstance(algorithm, cls)
        scalars = scalars._replace(beta2=given["normuon_beta2"])
        return replace(algorithm, by_rows=given["normuon_rows"]), scalars

    @classmethod
    def slots_for(cls, group: Group) -> Slots:
        slots = super().slots_for(group)
        if not group.get("normuon_rows"):
            return slots
        return tuple(slot._replace(is_for_long_side=False) for slot in slots if slot.along != Axis.COLUMNS)
