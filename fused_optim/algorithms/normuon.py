"""NorMuon (arXiv 2510.05491) divides each row of Muon's O, or each column, by its usual size.

q = the mean of O² in each row, or in each column if there are more of those
v ← β₂v + (1 − β₂)q
Ô = O / √max(v, 1e-10)
W ← (1 − lr·wd)W − lr·s·Ô·‖O‖/‖Ô‖
"""

from dataclasses import dataclass, replace

from ..types import Group
from .base import Algorithm, GroupScalars
from .matrix_view import MatrixView
from .muon import MuonAlgorithm
from .options import named
from .slots import Axis, Slots, StateSlot, long_side
from .stack import Stack

_MOMENTS = (
    StateSlot("row_exp_avg_sq", along=Axis.ROWS, is_for_long_side=True),
    StateSlot("column_exp_avg_sq", along=Axis.COLUMNS, is_for_long_side=True),
)


@dataclass(frozen=True)
class NorMuonAlgorithm(MuonAlgorithm):
    """This names NorMuon's options and state, and runs its passes."""

    NAME = "NorMuon"
    OPTIONS = (*MuonAlgorithm.OPTIONS, *named("normuon_beta2", "normuon_rows"))
    STATE = (*MuonAlgorithm.STATE, *_MOMENTS)

    by_rows: bool = False

    def finish(self, stack: Stack) -> None:
        side = Axis.ROWS if self.by_rows else long_side(stack.fans)
        squares, moment = stack.squares_in_layers(side), stack.load(_MOMENTS[side])
        backend, scalars = stack.backend, stack.scalars
        stack.factors[side], totals = backend.normuon_factors(scalars, squares, moment, stack.fans[1 - side])
        stack.store(_MOMENTS[side], moment)
        if self.hyperball:  # which divides by ‖Ô‖ itself
            super().finish(stack)
        else:
            totals = stack.over_ranks(totals, side)
            stack.apply(backend.normuon_rates(scalars, totals, self.scale(*stack.fans)))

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
