"""Defines what AdamW and the rules of `fuse` share: they suit any parameter, and can have Hyperball."""

from dataclasses import dataclass

from torch import Tensor

from ..types import Group
from . import hyperball
from .base import Algorithm, check_matrix
from .matrix_view import VIEW_OPTIONS, MatrixView
from .options import named
from .stack import Stack

BALL_OPTIONS = (*named("hyperball"), *(option._replace(is_omitted=True) for option in VIEW_OPTIONS))


@dataclass(frozen=True)
class ElementwiseAlgorithm(Algorithm):
    """An ElementwiseAlgorithm finds each element's direction from its own gradient and moments."""

    IS_ELEMENTWISE = True

    ball_view: MatrixView | None = None

    @classmethod
    def ball_view_of(cls, given: Group) -> MatrixView | None:
        if given["per_head"] and not given["hyperball"]:
            raise ValueError(
                f"per_head has no effect with {cls.NAME} unless hyperball=True. Remove per_head, or set "
                "hyperball=True."
            )
        return MatrixView.of(given) if given["hyperball"] else None

    def check(self, param: Tensor, shape: tuple[int, ...]) -> None:
        if self.ball_view:
            advice = (
                "Leave this parameter out of the group or rule that sets hyperball. AdamW(model, "
                "hyperball=True) leaves such parameters out automatically."
            )
            check_matrix("Hyperball", param, advice)
            self.ball_view.check(shape)

    @property
    def stacked_view(self) -> MatrixView | None:
        return self.ball_view

    def finish(self, stack: Stack) -> None:
        hyperball.descend(stack)

    @classmethod
    def describe(cls, group: Group) -> str:
        return super().describe(group if group.get("hyperball") else {"ema_decay": group.get("ema_decay")})
