"""What an algorithm can ask of some matrices, if its update needs sums over their rows, columns or whole."""

from typing import Protocol

from torch import Tensor

from fused_optim_kernels.interface import StepScalar

from .slots import Axis, StateSlot


class Stack(Protocol):
    """Matrices of one shape. Each has its weights W, and a direction D that has a factor for each line.

    The tensors here are small and wide: (matrices, this rank's rows or columns), or (matrices, 1). Sums are
    those of whole matrices, on whichever ranks they lie. `squares`, `products` and `apply` are one pass each.
    """

    fans: tuple[int, int]
    factors: list[Tensor | None]  # for the rows and for the columns. `None`, as at the start, means ones.

    def scalar(self, column: StepScalar) -> Tensor: ...

    def squares(self, side: Axis) -> Tensor:
        """The sum of D² in each row, or each column."""

    def total(self, values: Tensor, side: Axis) -> Tensor:
        """The sum over all of a matrix's rows, or columns, of a value for each."""

    def products(self) -> Tensor:
        """‖W‖², ⟨W, D⟩ and ‖D‖²."""

    def load(self, slot: StateSlot) -> Tensor: ...

    def store(self, slot: StateSlot, values: Tensor) -> None:
        """After `load`. The old value stays for an idle matrix, and where the new one is not finite."""

    def apply(self, keep: Tensor, step: Tensor) -> None:
        """W ← keep·W − step·D"""
