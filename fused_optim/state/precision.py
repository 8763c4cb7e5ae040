"""Chooses the formats of each parameter's moments and master."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fused_optim_kernels.table import Operand

from ..algorithms.slots import AVERAGE, StateSlot
from ..common import parse, validate
from .formats import (
    MASTER_KEY,
    PROMOTED_DTYPES,
    FloatMoment,
    Int8Moment,
    LineState,
    RemainderMaster,
    StateFormat,
    WeightCopy,
)

MASTER_WEIGHTS = (None, "float32", "remainder", "stochastic", "nearest")
HALF_DTYPES = (torch.bfloat16, torch.float16)
STATE_DTYPES = (None, torch.float32, torch.bfloat16, torch.int8)

_MASTERS: dict[str | None, StateFormat] = {
    "float32": WeightCopy(MASTER_KEY, Operand.MASTER, torch.float32),
    "remainder": RemainderMaster(MASTER_KEY, Operand.MASTER, torch.int16),
}


def parse_state_dtype(name: str, value: object) -> torch.dtype:
    return parse.dtype(name, value, choices=tuple(filter(None, STATE_DTYPES)))


@dataclass(frozen=True)
class Precision:
    """An optimizer's `master_weights` and `state_dtype`."""

    master_weights: str | None = None
    state_dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        validate.choice("master_weights", self.master_weights, MASTER_WEIGHTS)
        validate.choice("state_dtype", self.state_dtype, STATE_DTYPES)

    @classmethod
    def read(cls, master_weights: str | None, state_dtype: torch.dtype | str | None) -> "Precision":
        """A config file can only name a dtype."""
        if isinstance(state_dtype, str):
            state_dtype = parse_state_dtype("state_dtype", state_dtype)
        return cls(master_weights, state_dtype)

    @property
    def has_masters(self) -> bool:
        return self.master_weights in _MASTERS

    @property
    def is_stochastic(self) -> bool:
        """Whether 16-bit weights are rounded at random, which is the default."""
        return self.master_weights in (None, "stochastic")

    def check(self, param: Tensor) -> None:
        if self.master_weights == "remainder" and param.dtype == torch.float16:
            raise ValueError(
                'master_weights="remainder" needs bfloat16, which is the top half of a float32, but this '
                'parameter is float16. Use master_weights="float32".'
            )
        if self.has_masters and param.dtype == torch.complex32:
            raise ValueError("master_weights needs real parameters, but this one is complex32.")
        if param.is_complex() and self.state_dtype not in (None, torch.float32):
            raise ValueError(
                f"state_dtype={self.state_dtype} has no complex form, but this is {param.dtype}."
            )

    def master(self, dtype: torch.dtype) -> StateFormat | None:
        """That of a parameter of this dtype, if it has one."""
        return _MASTERS.get(self.master_weights) if dtype in HALF_DTYPES else None

    def formats(self, slots: tuple[StateSlot, ...], template: Tensor) -> list[StateFormat]:
        """All of an entry's: the moments', any master's, and the optional slots'."""
        return [
            *self.moments(slots, template.dtype),
            *filter(None, [self.master(template.dtype)]),
            *optional_formats(slots, template),
        ]

    def moments(self, slots: tuple[StateSlot, ...], dtype: torch.dtype) -> list[StateFormat]:
        if self.state_dtype == torch.int8:
            return [Int8Moment(s.key, s.operand, torch.int8, s.int8_format) for s in slots if s.int8_format]
        if self.state_dtype:
            dtype = torch.complex64 if dtype.is_complex else self.state_dtype
        else:
            dtype = torch.float32 if self.master(dtype) else PROMOTED_DTYPES.get(dtype, dtype)
        return [FloatMoment(s.key, s.operand, dtype, bool(self.state_dtype)) for s in slots if s.int8_format]


def optional_formats(slots: tuple[StateSlot, ...], template: Tensor) -> list[StateFormat]:
    """Always float32 or wider: they are small, or move by steps that 16 bits would lose."""
    found: list[StateFormat | None] = [LineState.of(slot, template) for slot in slots if slot.view]
    if AVERAGE in slots:
        found.append(
            WeightCopy(AVERAGE.key, AVERAGE.operand, torch.promote_types(template.dtype, torch.float32))
        )
    return list(filter(None, found))
