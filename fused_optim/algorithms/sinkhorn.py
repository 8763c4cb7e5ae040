"""The Sinkhorn-balanced update is for embeddings and heads, with a row for each token and n columns:

U = Muon's (Nesterov) momentum, without the rows whose norm is at most τ times the mean
K times: divide each row by its norm, and in the next turn each column
W ← W − γ·lr·√n·U

U is never written: the divisions add up to one factor for each row and one for each column.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fused_optim_kernels.int8_formats import Int8Format
from fused_optim_kernels.interface import Backend, Pass, StepScalar
from fused_optim_kernels.line_table import LINE_EPS
from fused_optim_kernels.table import Formats, Operand, Segment

from ..types import Group
from .base import SHARED_OPTIONS, Algorithm, GroupScalars, Launches, check_matrix
from .matrix_view import VIEW_OPTIONS, MatrixView
from .muon import MOMENTUM
from .options import named
from .slots import AVERAGE, Axis
from .stack import Stack

_LARGEST_FACTOR = 2.0**126  # the kernels may take them as float32


def _divide(stack: Stack, side: Axis, norms: Tensor, least: Tensor | float = 0) -> None:
    """Divides each row or column by its norm, and drops those whose norm is at most `least`."""
    factors = stack.factors[side]
    if factors is None:
        factors = stack.factors[side] = stack.scratch(f"{side.name} factors", *norms.shape).fill_(1)
    is_small = torch.le(norms, least, out=stack.scratch("is small", *norms.shape, dtype=torch.bool))
    factors.div_(norms.add_(LINE_EPS)).clamp_(max=_LARGEST_FACTOR).masked_fill_(is_small, 0)


@dataclass(frozen=True)
class SinkhornAlgorithm(Algorithm):
    """This names Sinkhorn's options and state, and works out its factors."""

    NAME = "Sinkhorn"
    OPTIONS = (
        *SHARED_OPTIONS,
        *named("momentum", "nesterov", "sinkhorn_steps", "sinkhorn_threshold", "sinkhorn_scale", "hyperball"),
        *VIEW_OPTIONS,
    )
    STATE = (MOMENTUM, AVERAGE)
    SAVED_MARK = "momentum"

    view: MatrixView
    steps: int
    threshold: float
    scale: float

    def finish(self, stack: Stack) -> None:
        norms = stack.squares(Axis.ROWS).sqrt_()
        total = torch.sum(norms, 1, keepdim=True, out=stack.scratch("total", len(norms), 1))
        least = stack.over_ranks(total[None], Axis.ROWS)[0].mul_(self.threshold).div_(stack.fans[0])
        _divide(stack, Axis.ROWS, norms, least)
        rates = stack.scratch("rates", len(norms), 2).fill_(1)
        step = torch.mul(stack.scalar(StepScalar.LR), self.scale * math.sqrt(stack.fans[1]), out=rates[:, 1:])
        step.add_(least.mul_(0))  # so a NaN on another rank stops the whole matrix, even with one step
        columns = None
        for remaining in reversed(range(self.steps // 2)):
            if columns is None:
                columns = stack.squares(Axis.COLUMNS)
            _divide(stack, Axis.COLUMNS, columns.sqrt_())
            both = stack.squares_of_both() if remaining else None
            rows, columns = both or (stack.squares(Axis.ROWS), None)
            _divide(stack, Axis.ROWS, rows.sqrt_())
        stack.apply(rates)

    @property
    def stacked_view(self) -> MatrixView:
        return self.view

    @classmethod
    def from_options(cls, given: Group) -> tuple[Algorithm, GroupScalars]:
        for key in filter(given.get, ("hyperball", "per_head")):
            raise ValueError(f'{key} contradicts algorithm="sinkhorn". Remove one of them.')
        steps, threshold, scale = (given[f"sinkhorn_{key}"] for key in ("steps", "threshold", "scale"))
        if steps % 2 == 0:
            raise ValueError(
                f"sinkhorn_steps must be odd, so that the last step normalises the rows, but is {steps}."
            )
        if threshold >= 1:
            raise ValueError(f"sinkhorn_threshold must be below 1, but is {threshold}.")
        algorithm = cls(MatrixView.of(given), steps, threshold, scale, slots=cls.slots_for(given))
        return algorithm, GroupScalars.of(given, given["momentum"], nesterov=given["nesterov"])

    @classmethod
    def without_decay(cls, group: Group) -> str | None:
        return 'algorithm="sinkhorn"'

    def check(self, param: Tensor, shape: tuple[int, ...]) -> None:
        check_matrix(
            self.NAME, param, 'Leave this parameter out of the group or rule that sets algorithm="sinkhorn".'
        )
        self.view.check(shape)

    def divide(self, whole: Segment, formats: Formats, backend: Backend) -> Launches:
        is_int8 = isinstance(formats[Operand.STATE0], Int8Format)
        return [(Pass.MOMENTUM if is_int8 else Pass.SUM_SQUARES, whole)]
