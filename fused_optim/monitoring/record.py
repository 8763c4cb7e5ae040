"""What a step leaves behind for those who look at it afterwards."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..distributed.rank_group import RankGroup
from ..planning.norm_sums import StepSums
from ..planning.operands import ParamInfo


class GradNorm(NamedTuple):
    """What a step measured of its gradients, on the device."""

    sum_squares: Tensor  # of the unscaled gradients. Without `dtype`, it only says if they are finite.
    dtype: torch.dtype | None
    spiked: Tensor | None = None  # `sum_squares`, but infinite above a threshold, if there is one
    loss_scale: Tensor | None = None  # only where norms are tracked
    by_scope: Tensor | None = None  # the sums of the groups without a scope, and then of each of `scopes`
    scopes: Sequence[str] = ()

    @property
    def deciding(self) -> Tensor:
        """What is not finite in a step that must be skipped."""
        return self.sum_squares if self.spiked is None else self.spiked

    def value(self) -> Tensor | None:
        """Made only when it is read, which saves a step two launches."""
        return None if self.dtype is None else self.sum_squares.sqrt().to(self.dtype)

    def copy_(self, other: "GradNorm") -> None:
        for own, theirs in zip(self, other):
            if isinstance(own, Tensor) and isinstance(theirs, Tensor):
                own.copy_(theirs)


class StepRecord(NamedTuple):
    """One optimizer's last step, on this rank."""

    sums: Sequence[StepSums]
    infos: Sequence[Sequence[ParamInfo]]  # all that it could have updated, by device
    norm: GradNorm | None
    may_skip: bool  # and, where it has no norm to skip by, guards
    is_tracked: bool
    stage: RankGroup | None
    pipeline: RankGroup | None

    @property
    def has_gradients(self) -> bool:
        return self.is_tracked or bool(self.norm and self.norm.dtype)

    def was_skipped(self) -> bool:
        """It waits for the device."""
        return bool(self.may_skip and self.norm and not self.norm.deciding.isfinite())
