"""Defines how an algorithm declares its state."""

from enum import IntEnum
from typing import NamedTuple

from fused_optim_kernels.int8_formats import Int8Format
from fused_optim_kernels.table import Operand

from .matrix_view import MatrixView


class Axis(IntEnum):
    """An Axis selects a matrix's rows (one for each output), its columns, or the whole of it."""

    ROWS = 0
    COLUMNS = 1
    WHOLE = 2


def long_side(fans: tuple[int, int]) -> Axis:
    return Axis.ROWS if fans[0] >= fans[1] else Axis.COLUMNS


class StateSlot(NamedTuple):
    """A StateSlot is a tensor kept for each parameter. It has the parameter's shape unless `along` is set."""

    key: str  # in `optimizer.state`. Algorithms that share a key share its slot.
    operand: Operand | None = None
    int8_format: Int8Format | None = None  # only moments have one
    only_with: str | None = None  # the option that turns it on
    is_debiased: bool = False  # by the step count, which a checkpoint must then have
    along: Axis | None = None  # it has one value for each of these
    is_for_long_side: bool = False  # a weight then has it only if `along` is some matrix's longer axis
    view: MatrixView | None = None  # the group's, in a slot with `along`

    @property
    def is_optional(self) -> bool:
        """Returns whether it starts anew where it is missing, as when its option is turned on mid-run."""
        return self.int8_format is None


Slots = tuple[StateSlot, ...]
AVERAGE = StateSlot("ema", Operand.AVERAGE, only_with="ema_decay")
