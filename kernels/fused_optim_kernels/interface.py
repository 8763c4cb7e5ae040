"""What a backend provides. Planning, validation and Newton-Schulz are written once, above this."""

from collections.abc import Callable, Container, Sequence
from enum import IntEnum
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .line_table import LineOperands, LinePass, LineTable
from .restarts import Polynomial
from .rule import MOST_COEFFICIENTS, MOST_OPTIONS, Rule
from .table import Operand, Operands, Table

CLIP_EPS = 1e-6
"""Added to the norm before dividing by it, as in `torch.nn.utils.clip_grad_norm_`."""

SMALLEST_EPS = 2.0**-110
"""With `eps=0`, a zero gradient still gives no 0/0. Scaled for float16, 1/eps still fits float32."""


SMALLEST_MOMENT = 1e-10
"""NorMuon divides by the root of no smaller second moment."""

SMALLEST_NORM = 1e-10
"""Hyperball divides by no smaller norm."""


def guard_limit(dtype: torch.dtype) -> float:
    """Half the range of `dtype`. The guard keeps each moment below it, so that none can round to infinity."""
    return 2.0**1023 if dtype == torch.float64 else 2.0**127


class Pass(IntEnum):
    """The elementwise operations, each of which one launch runs over a whole table."""

    SUM_SQUARES = 0
    ADAMW = 1
    # Leaves each segment's sum of squares in the table. It updates the momentum first, unless that is 8-bit.
    MOMENTUM_AND_NORM = 2
    PACK = 3  # writes each segment, normalised, to its slot in the batch
    APPLY = 4  # decays the parameter and subtracts its slot
    MOMENTUM = 5  # updates an 8-bit momentum, of whole tensors, since a block may span several matrices
    RULE = 6  # updates the moments and the parameter by the table's rule
    DIRECTION = 7  # updates the moments by that rule, and writes the direction to its slot


_WEIGHTS = {Operand.PARAM, Operand.MASTER, Operand.AVERAGE}
MOMENTS = (Operand.STATE0, Operand.STATE1, Operand.STATE2)
OPERANDS_OF = {
    Pass.SUM_SQUARES: {Operand.GRAD},
    Pass.ADAMW: {*_WEIGHTS, Operand.GRAD, *MOMENTS},
    Pass.MOMENTUM_AND_NORM: {Operand.GRAD, Operand.STATE0},
    Pass.PACK: {Operand.GRAD, Operand.STATE0, Operand.MATRIX},
    Pass.APPLY: {*_WEIGHTS, Operand.MATRIX},
    Pass.MOMENTUM: {Operand.GRAD, Operand.STATE0},
    Pass.RULE: {*_WEIGHTS, Operand.GRAD, *MOMENTS},
    Pass.DIRECTION: {Operand.GRAD, *MOMENTS, Operand.MATRIX},
}
"""What each pass reads or writes, of those that its table has. `used_by` in csrc/passes.h mirrors it."""

UPDATES_MOMENTS = {Pass.ADAMW, Pass.MOMENTUM_AND_NORM, Pass.MOMENTUM, Pass.RULE, Pass.DIRECTION}


def unknown_pass(backend: str, kind: Pass | LinePass) -> NotImplementedError:
    return NotImplementedError(f"The {backend} backend has no kernel for the pass {kind!r} on these formats.")


class GroupScalar(IntEnum):
    """The columns of `Control.group_scalars`: a group's options, as numbers."""

    LR = 0
    WEIGHT_DECAY = 1
    BETA1 = 2
    BETA2 = 3
    EPS = 4
    GRAD_FACTOR = 5  # -1 to maximise, over the loss scale
    DEBIAS = 6  # 1 for Adam's bias correction
    NESTEROV = 7
    CAUTIOUS = 8
    EMA_DECAY = 9
    RULE = 10  # the `number` of the group's rule, or 0


GROUP_WIDTH = len(GroupScalar) + MOST_OPTIONS
"""A rule's options follow the named columns."""


class StepScalar(IntEnum):
    """The columns of `Operands.step_scalars`: one parameter's numbers for one step, as in csrc/launch.h."""

    ACTIVE = 0
    CLOCK = 1  # counts the unskipped steps, in place and in every row. Rounding noise is drawn by it.
    GRAD_SCALE = 2
    DECAY = 3
    STEP_SIZE = 4
    BETA1 = 5
    ONE_MINUS_BETA1 = 6
    BETA2 = 7
    ONE_MINUS_BETA2 = 8
    ROOT_DEBIAS2 = 9
    EPS = 10
    NESTEROV = 11
    CAUTIOUS = 12
    LR = 13
    ONE_MINUS_EMA_DECAY = 14
    IS_NONFINITE = 15  # not 0 once a pass has met such a gradient. `prepare` moves it to the next column.
    WAS_NONFINITE = 16
    IS_UNDECAYED = 17  # the planner sets it, and `prepare` keeps it


STEP_WIDTH = len(StepScalar) + MOST_COEFFICIENTS
"""A rule's coefficients follow the named columns."""


class Skips(IntEnum):
    """The numbers by which a device counts the steps that were skipped, wholly or in part."""

    EARLIER = 0  # of the steps before the latest
    STREAK = 1  # how many of those came in a row, up to the latest
    LATEST = 2  # not 0 if the latest step is one


class Control(NamedTuple):
    """What decides a step's scalars."""

    group_scalars: Tensor  # groups x GROUP_WIDTH
    groups: Tensor  # int64: each parameter's row of `group_scalars`, or -1 if it has no gradient
    steps: Tensor  # float32: each parameter's step count
    sum_squares: Tensor | None  # of all gradients, if it was measured
    max_norm: float  # inf never clips
    skip_nonfinite: bool
    skips: Tensor  # wide, by `Skips`
    opens_step: bool  # false for the second plan that a step runs on one device, which shares `skips`
    rules: tuple[Rule, ...] = ()  # those of the groups


class StackScalars(NamedTuple):
    """This is what the operations on a stack's small vectors know of its matrices."""

    step_scalars: Tensor  # the device's
    params: Tensor  # int64: each matrix's row of `step_scalars`
    real: torch.dtype  # of the factors
    # This returns a tensor of any values, given a name, a shape and a dtype. It allocates only at first.
    scratch: Callable[[str, tuple[int, ...], torch.dtype], Tensor]


class Product(NamedTuple):
    """`out = alpha * left @ right + beta * addend`, for batches of matrices.

    `left` and `right` are contiguous or transposed. `out` and `addend` are contiguous, and `out` overlaps
    no input.
    """

    left: Tensor
    right: Tensor
    out: Tensor
    alpha: float = 1.0
    addend: Tensor | None = None
    beta: float = 0.0
    symmetric: bool = False  # promises a symmetric result, so that half of it may be mirrored
    # The diagonal of a symmetric result is then multiplied by the gain, and the shift is added to it.
    diagonal_gain: float = 1.0
    diagonal_shift: float = 0.0
    # A float32 factor for each matrix's whole result. Only Triton's kernels take it.
    gains: Tensor | None = None


class Method(NamedTuple):
    """One way to run Newton-Schulz on a batch. Methods differ in their speed, and in their last bits."""

    form: str  # "gram", "plain", or "on-chip", which is one kernel and has no separate products
    symmetric: str = ""  # what runs the symmetric products: "blas", or a Triton kernel
    general: str = ""  # and the others

    def __str__(self) -> str:
        return "/".join(filter(None, self))


Launch = Callable[[], object]


class Iteration(NamedTuple):
    """Newton-Schulz, bound to a batch's buffers."""

    run: Launch
    result: Tensor  # the buffer in which `run` leaves it
    # If a backend can save bytes that way, this binds MOMENTUM_AND_NORM, PACK and `run` to a table, as one.
    from_moments: Callable[[Table], Callable[[Operands], None]] | None = None


class Backend(Protocol):
    """The kernels for one kind of device. No method waits for the device or writes a gradient."""

    name: str
    passes: Container[Pass]  # those that `update` has
    matrix_dtype: torch.dtype  # Newton-Schulz's default
    matrix_alignment: int  # a batch's dimensions must be multiples of this
    line_tile: tuple[int, int]  # the outer and inner sides of one unit of a `LineTable`'s work
    whole_line_bytes: float  # of the longest line that SUM_BOTH takes, in the dtype of the arithmetic

    def largest_batch(self, device: torch.device) -> float:
        """The bytes of workspace beyond which a Newton-Schulz batch gets slower."""

    def sum_squares(self, table: Table, operands: Operands) -> Tensor:
        """Sums the squares of the table's gradients, without overflowing float32. It fills `norm_sums`."""

    def segment_squares(self, table: Table, operands: Operands) -> Tensor:
        """`sum_squares`, with a sum for each segment. The table's next pass may overwrite them."""

    def prepare(self, control: Control, step_scalars: Tensor) -> None:
        """Advances the clock, the step counts and the count of skips, and fills in `step_scalars`."""

    def update(self, kind: Pass, table: Table, operands: Operands, matrices: Tensor | None = None) -> None:
        """Runs one pass over the table. PACK and DIRECTION write `matrices`, and APPLY reads it.

        With `operands.skips` it guards against gradients that are not finite. Such an element keeps its
        moments, and under ADAMW or RULE its weight, and is reported there and in `IS_NONFINITE`. Its
        matrix's sum is then not finite, so PACK gives zeros for that matrix, and APPLY keeps its weights. A
        rule's element is also kept if a result is not finite. DIRECTION then gives NaN for it.

        A pass that the backend lacks raises `unknown_pass`, before anything is written.
        """

    def update_lines(
        self,
        kind: LinePass,
        table: LineTable,
        operands: Operands,
        lines: LineOperands,
        matrices: Tensor | None,
    ) -> None:
        """Runs one pass over the table, except for its parameters that are idle in this step.

        The direction of a parameter with `IS_NONFINITE` is NaN, which the sums carry to the other ranks.
        With `operands.skips`, APPLY keeps each weight whose update is not finite, and reports that there.
        A sum that updates the moments guards them as `update` does. It sets that flag, and never reads it.
        """

    # The next three take sums in layers, as (layers, matrices, ...), and add those up. The rates that two of
    # them return are each matrix's keep and step. State stays as it is where its matrix is idle, or where the
    # new value is not finite.

    def normuon_factors(
        self, stack: StackScalars, squares: Tensor, moment: Tensor, length: int
    ) -> tuple[Tensor, Tensor]:
        """Averages each line's mean square into `moment`. The lines have `length` elements.

        It returns each line's factor, and layers of each matrix's ‖D‖² without and with those factors.
        """

    def normuon_rates(self, stack: StackScalars, totals: Tensor, scale: float) -> Tensor:
        """Returns the rates for `scale` times lr, with D brought back to its norm without the factors."""

    def hyperball_rates(
        self, stack: StackScalars, products: Tensor, radius: Tensor, rounding: Tensor
    ) -> Tensor:
        """Returns the rates that keep each matrix on its sphere, from the sums of SUM_PRODUCTS.

        A norm that differs from `radius` by more than `rounding`, relatively, becomes the new radius.
        """

    def methods(self, batch: Tensor) -> list[Method]:
        """Those worth trying on matrices of this shape and dtype. The first is the best guess."""

    def iteration(
        self, buffers: Sequence[Tensor], steps: tuple[Polynomial, ...], method: Method
    ) -> Iteration:
        """Prepares to orthogonalise `buffers[0]`, which `newton_schulz.carve` made, as often as needed.

        The input has spectral norm at most 1. It and the result are stored times `matrix_scale`. The steps
        already have the safety factor that the dtype needs.
        """
