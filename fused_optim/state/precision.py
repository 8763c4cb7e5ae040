"""The dtypes in which an optimizer keeps each parameter's moments and master."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..common import parse, validate

MASTER_WEIGHTS = (None, "float32", "remainder", "stochastic")
STATE_DTYPES = (None, torch.float32, torch.bfloat16, torch.int8)

MASTER_KEY = "master_param"

_MASTER_DTYPES = {"float32": torch.float32, "remainder": torch.int16}
_WIDER = {torch.float16: torch.float32, torch.complex32: torch.complex64}


def read_state_dtype(name: str, value: object) -> torch.dtype:
    return parse.dtype(name, value, choices=tuple(filter(None, STATE_DTYPES)))


def scales_key(moment_key: str) -> str:
    return f"{moment_key}_scales"


def underflows(dtype: torch.dtype) -> bool:
    """float16 cannot hold the square of an ordinary gradient."""
    return dtype in _WIDER


@dataclass(frozen=True)
class Precision:
    master_weights: str | None = None
    state_dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        validate.choice("master_weights", self.master_weights, MASTER_WEIGHTS)
        validate.choice("state_dtype", self.state_dtype, STATE_DTYPES)

    @classmethod
    def read(cls, master_weights: str | None, state_dtype: torch.dtype | str | None) -> "Precision":
        """A config file can only name a dtype."""
        if isinstance(state_dtype, str):
            state_dtype = read_state_dtype("state_dtype", state_dtype)
        return cls(master_weights, state_dtype)

    @property
    def is_coded(self) -> bool:
        return self.state_dtype == torch.int8

    def check(self, param: Tensor) -> None:
        if self.master_weights == "remainder" and param.dtype == torch.float16:
            raise ValueError(
                'master_weights="remainder" needs bfloat16, which is the top half of a float32, but this '
                'parameter is float16. Use master_weights="float32".'
            )
        if self.master_weights and param.dtype == torch.complex32:
            raise ValueError("master_weights needs real parameters, but this one is complex32.")
        if param.is_complex() and self.state_dtype not in (None, torch.float32):
            raise ValueError(
                f"state_dtype={self.state_dtype} has no complex form, but this is {param.dtype}."
            )

    def master_dtype(self, param: Tensor) -> torch.dtype | None:
        is_narrow = param.dtype in (torch.bfloat16, torch.float16)
        return _MASTER_DTYPES.get(self.master_weights or "") if is_narrow else None

    def moment_dtype(self, param: Tensor) -> torch.dtype:
        if self.state_dtype:
            return torch.complex64 if param.is_complex() else self.state_dtype
        return torch.float32 if self.master_dtype(param) else _WIDER.get(param.dtype, param.dtype)
