"""Defines what an algorithm can ask for if its update needs sums over rows, columns or whole matrices."""

from typing import Protocol

import torch
from torch import Tensor

from fused_optim_kernels.interface import Backend, StackScalars, StepScalar

from .slots import Axis, StateSlot


class Stack(Protocol):
    """A Stack is a batch of matrices of one shape. Each has weights W and a direction D, scaled by `factors`.

    Its tensors are small and in high precision: (matrices, this rank's rows or columns), or (matrices, 1).
    Sums cover whole matrices, across ranks. `squares`, `products` and `apply` are one pass each.
    Some sums come in layers, which a backend's operations on vectors add up in their own launch.

    If D comes straight from the moments, the first pass of a step also updates those.

    Other weights may have moved before `finish` runs, so it must not run out of memory. It works in place and
    in `scratch`, which a rehearsal allocates. A method's result lasts until that method is called again.
    """

    fans: tuple[int, int]
    backend: Backend
    scalars: StackScalars
    rounding: Tensor  # the most by which a step's rounding can change each matrix's norm, relatively
    factors: list[Tensor | None]  # for the rows and for the columns. `None`, as at the start, means ones.

    def scratch(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Returns a tensor to work in, of any values. Those of one name share their memory."""

    def scalar(self, column: StepScalar) -> Tensor: ...

    def squares(self, axis: Axis) -> Tensor:
        """Returns the sum of D² in each row, or in each column."""

    def squares_in_layers(self, axis: Axis) -> Tensor: ...

    def squares_of_both(self) -> tuple[Tensor, Tensor] | None:
        """Returns the rows' squares, and the columns' as they are once each row is divided by its norm.

        That is one pass. It returns `None`, with nothing done, unless the backend can hold whole rows.
        """

    def over_ranks(self, layers: Tensor, axis: Axis) -> Tensor:
        """Completes layers of sums along an axis with those of the ranks that have the rest of that axis."""

    def products(self) -> Tensor:
        """Returns layers of ‖W‖², ⟨W, D⟩ and ‖D‖² for each matrix."""

    def load(self, slot: StateSlot) -> Tensor:
        """Returns a copy of a slot's values."""

    def store(self, slot: StateSlot, values: Tensor) -> None:
        """Stores values for all the matrices, idle ones too."""

    def apply(self, rates: Tensor) -> None:
        """Updates the weights by each matrix's keep and step: W ← keep·W − step·D."""
