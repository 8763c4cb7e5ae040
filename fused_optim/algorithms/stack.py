"""Defines what an algorithm can ask for if its update needs sums over rows, columns or whole matrices."""

from typing import Protocol

import torch
from torch import Tensor

from fused_optim_kernels.interface import StepScalar

from .slots import Axis, StateSlot


class Stack(Protocol):
    """A Stack is a batch of matrices of one shape. Each has weights W and a direction D, scaled by `factors`.

    Its tensors are small and in high precision: (matrices, this rank's rows or columns), or (matrices, 1).
    Sums cover whole matrices, across ranks. `squares`, `products` and `apply` are one pass each.

    Other weights may have moved before `finish` runs, so it must not run out of memory. It works in place and
    in `scratch`, which a rehearsal allocates. A method's result lasts until that method is called again.
    """

    fans: tuple[int, int]
    rounding: Tensor  # the most by which a step's rounding can change each matrix's norm, relatively
    factors: list[Tensor | None]  # for the rows and for the columns. `None`, as at the start, means ones.

    def scratch(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Returns a tensor to work in, of any values. Those of one name share their memory."""

    def scalar(self, column: StepScalar) -> Tensor: ...

    def squares(self, axis: Axis) -> Tensor:
        """Returns the sum of D² in each row, or in each column."""

    def total(self, values: Tensor, axis: Axis) -> Tensor:
        """Sums `values`, which has one for each row or each column, over each whole matrix."""

    def products(self) -> Tensor:
        """Returns ‖W‖², ⟨W, D⟩ and ‖D‖² for each matrix."""

    def load(self, slot: StateSlot) -> Tensor:
        """Returns a slot's values, which only `store` may change."""

    def store(self, slot: StateSlot, values: Tensor) -> None:
        """Stores values after a `load`. An idle matrix keeps its old ones, as does a non-finite value."""

    def apply(self, keep: Tensor, step: Tensor) -> None:
        """Updates the weights: W ← keep·W − step·D."""
