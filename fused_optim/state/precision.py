"""This chooses the formats of each parameter's moments and master."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fused_optim_kernels.table import Operand

from ..algorithms.slots import AVERAGE, Slots
from . import formats
from .formats import MASTER_KEY, PROMOTED_DTYPES, FloatMoment, Int8Moment, StateFormat, WeightCopy

HALF_DTYPES = (torch.bfloat16, torch.float16)

_MASTERS: dict[str | None, StateFormat] = {
    "float32": WeightCopy(MASTER_KEY, Operand.MASTER, torch.float32),
    "remainder": formats.RemainderMaster(MASTER_KEY, Operand.MASTER, torch.int16),
}


@dataclass(frozen=True)
class Precision:
    """This is an optimizer's `master_weights` and `state_dtype`, and the formats that follow from them."""

    master_weights: str | None = None
    state_dtype: torch.dtype | None = None

    @property
    def has_masters(self) -> bool:
        return self.master_weights in _MASTERS

    @property
    def is_stochastic(self) -> bool:
        """This says whether 16-bit weights are rounded at random, which is the default."""
        return self.master_weights in (None, "stochastic")

    def check(self, param: Tensor) -> None:
        if self.master_weights == "remainder" and param.dtype == torch.float16:
            raise ValueError(
                'master_weights="remainder" needs bfloat16, which is the top half of a float32, but this '
                'parameter is float16. Use master_weights="float32".'
            )
        if self.has_masters and param.dtype == torch.complex32:
            raise ValueError(
                "master_weights needs real parameters, but this one is complex32. Remove master_weights, or "
                "use complex64."
            )
        if param.is_complex() and self.state_dtype not in (None, torch.float32):
            raise ValueError(
                f"state_dtype={self.state_dtype} has no complex form, but this parameter is {param.dtype}. "
                "Remove state_dtype."
            )

    def master(self, dtype: torch.dtype) -> StateFormat | None:
        """Returns the master's format for a parameter of this dtype, if it has a master."""
        return _MASTERS.get(self.master_weights) if dtype in HALF_DTYPES else None

    def formats(self, slots: Slots, template: Tensor) -> list[StateFormat]:
        """Returns all the formats of an entry: those of the moments, any master, and the optional slots."""
        masters = filter(None, [self.master(template.dtype)])
        return [*self.moments(slots, template.dtype), *masters, *optional_formats(slots, template)]

    def moments(self, slots: Slots, dtype: torch.dtype) -> list[StateFormat]:
        if self.state_dtype == torch.int8:
            return [Int8Moment(s.key, s.operand, torch.int8, s.int8_format) for s in slots if s.int8_format]
        if self.state_dtype:
            dtype = torch.complex64 if dtype.is_complex else self.state_dtype
        else:
            dtype = torch.float32 if self.master(dtype) else PROMOTED_DTYPES.get(dtype, dtype)
        return [FloatMoment(s.key, s.operand, dtype, bool(self.state_dtype)) for s in slots if s.int8_format]


def optional_formats(slots: Slots, template: Tensor) -> list[StateFormat]:
    """Returns the optional slots' formats, in float32 or more: they are small, or move by tiny steps."""
    found: list[StateFormat | None] = [formats.LineState.of(slot, template) for slot in slots if slot.view]
    if AVERAGE in slots:
        dtype = torch.promote_types(template.dtype, torch.float32)
        found.append(WeightCopy(AVERAGE.key, AVERAGE.operand, dtype))
    return list(filter(None, found))
