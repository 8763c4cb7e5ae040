"""Which of an optimizer's parameters a planner is for."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..tensors.gradients import gradients_of
from .workspace import Workspace


class Subset:
    """This base is all of them, as in an ordinary step. A step inside the backward pass has others."""

    expects_gradients = False  # for the trainable parameters that have none yet

    def covers(self, position: int) -> bool:
        return True

    def gradients(self, params: Sequence[Tensor]) -> list[Any]:
        """For each of the optimizer's parameters: the gradient to step by now, or `None`."""
        return gradients_of(params)

    def batch_of(self, position: int, matrix: int) -> int:
        """Local matrices of different numbers are not transformed together."""
        return 0

    def workspace(self, device: torch.device) -> Workspace | None:
        """For a new plan. One that gets none can be looked at, but not run."""
        return Workspace(device)


EVERYTHING = Subset()
