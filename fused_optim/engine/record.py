"""A step leaves a record for those who look at it afterwards."""

from collections.abc import Sequence
from typing import NamedTuple

from ..distributed.rank_group import RankGroup
from ..planning.norm_sums import StepSums
from ..planning.operands import ParamInfo
from .policy import GradNorm


class StepRecord(NamedTuple):
    """This is one optimizer's last step, on this rank."""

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
        """Returns whether the whole step was skipped. It waits for the device."""
        return bool(self.may_skip and self.norm and not self.norm.deciding.isfinite())
