"""Defines the results that `norms()` returns."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fused_optim_kernels.text import printable

SKIPPED_KEY = "skipped"
_NORMS = {f"{name}_norm": name for name in ("gradient", "update", "weight")}
FLAT_KEYS = _NORMS | {name: name for name in ("update_ratio", "gradient_rms", "update_rms", "weight_rms")}


class ParamNorms(NamedTuple):
    """These are the 2-norms of one whole parameter in one step.

    Attributes:
        gradient: The norm of the unscaled gradient, before clipping.
        update: The norm of the step's total change to the weight, including weight decay and rounding. If
            there is a master weight, it is the change to the master weight.
        weight: The norm of the weight, or of its master weight, after the step.
        numel: The number of elements in the parameter, on all ranks together.
    """

    gradient: float
    update: float
    weight: float
    numel: int

    @property
    def update_ratio(self) -> float:
        """Returns `update / weight`, or 0 for a weight of zeros that has not moved."""
        if self.weight:
            return self.update / self.weight
        return math.inf if self.update else 0.0

    @property
    def gradient_rms(self) -> float:
        """Returns `gradient / √numel`. `update_rms` and `weight_rms` do the same for their norms."""
        return self.gradient / math.sqrt(self.numel or 1)

    @property
    def update_rms(self) -> float:
        return self.update / math.sqrt(self.numel or 1)

    @property
    def weight_rms(self) -> float:
        return self.weight / math.sqrt(self.numel or 1)


class Norms(dict[str, ParamNorms]):
    """This is a dict from each trainable parameter's name to its `ParamNorms`. Print it to see a table.

    Attributes:
        skipped: Whether the whole step was skipped. It is false if the step left out only the elements or
            matrices whose gradients were not finite, as it does without clipping.
    """

    def __init__(self, norms: Mapping[str, ParamNorms], skipped: bool):
        super().__init__(norms)
        self.skipped = skipped

    def flat(self) -> dict[str, float]:
        """Returns a flat dict of floats for a logger, with keys such as `"gradient_norm/lm_head.weight"`.

        The other prefixes are `update_norm`, `weight_norm`, `update_ratio`, `gradient_rms`, `update_rms` and
        `weight_rms`. The key `"skipped"` says whether the step was skipped.
        """
        flat = {SKIPPED_KEY: float(self.skipped)}
        for key, field in FLAT_KEYS.items():
            flat |= {f"{key}/{name}": getattr(own, field) for name, own in self.items()}
        return flat

    def __str__(self) -> str:
        rows = [["skipped" if self.skipped else "", "gradient", "update", "weight", "ratio"]]
        rows += [[name, *map("{:.3g}".format, (*own[:3], own.update_ratio))] for name, own in self.items()]
        return as_table(rows)


def as_table(rows: Sequence[Sequence[str]]) -> str:
    rows = [list(map(printable, row)) for row in rows]
    indent = max(len(row[0]) for row in rows)
    return "\n".join(row[0].ljust(indent) + "".join(cell.rjust(10) for cell in row[1:]) for row in rows)
