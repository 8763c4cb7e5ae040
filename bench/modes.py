"""The precision modes that the figures are for."""

from typing import NamedTuple

import torch


class Mode(NamedTuple):
    dtype: torch.dtype
    master_weights: str | None = None
    state_dtype: torch.dtype | None = None

    @property
    def options(self):
        return {"master_weights": self.master_weights, "state_dtype": self.state_dtype}

    def __str__(self):
        """Returns the mode's label in a table, such as "bfloat16, stochastic, int8 state"."""
        master = "float32 master" if self.master_weights == "float32" else self.master_weights
        parts = [self.dtype, master, self.state_dtype and f"{self.state_dtype} state"]
        return ", ".join(str(part) for part in parts if part).replace("torch.", "")


MODES = [
    Mode(torch.float32),
    Mode(torch.float32, None, torch.int8),
    Mode(torch.bfloat16, "nearest"),
    Mode(torch.bfloat16, "float32"),
    Mode(torch.bfloat16, "remainder"),
    Mode(torch.bfloat16, "remainder", torch.bfloat16),
    Mode(torch.bfloat16, "stochastic"),
    Mode(torch.bfloat16, "stochastic", torch.int8),
    Mode(torch.float16, "float32"),
    Mode(torch.float16, "stochastic", torch.int8),
]
