"""Muon multiplies an orthogonalised update by a factor s, which depends on the matrix's shape."""

import math
from typing import NamedTuple

from ..common.option import read_options
from ..common.validate import shown
from ..types import Group
from .options import named

MATCH_RMS, SPECTRAL = "match_rms_adamw", "spectral_unclamped"
ADAMW_RMS = 0.2  # the typical size of an AdamW update (Liu et al., arXiv 2502.16982)
OPTIONS = named("adjust_lr_fn", "matched_adamw_rms")


class ShapeScale(NamedTuple):
    """This is one of the functions from a matrix's fan-out and fan-in to s."""

    name: str | None
    adamw_rms: float

    @classmethod
    def of(cls, given: Group) -> "ShapeScale":
        name, rms = read_options(OPTIONS, given).values()
        return cls(name, ADAMW_RMS) if rms is None else cls(name or MATCH_RMS, rms)

    def __call__(self, fan_out: float, fan_in: float) -> float:
        if self.name == MATCH_RMS:
            return self.adamw_rms * math.sqrt(max(fan_out, fan_in))
        if self.name == SPECTRAL:
            return math.sqrt(fan_out / fan_in)
        return math.sqrt(max(1, fan_out / fan_in))


def select(given: Group) -> None:
    """Giving `matched_adamw_rms` selects its scale, in a way that torch's Muon also reads."""
    if given.get("matched_adamw_rms") is not None:
        if given.get("adjust_lr_fn") not in (None, MATCH_RMS):
            raise ValueError(
                f"matched_adamw_rms contradicts adjust_lr_fn={shown(given['adjust_lr_fn'])}. Remove one of "
                "them."
            )
        given["adjust_lr_fn"] = MATCH_RMS
    elif given.get("adjust_lr_fn", MATCH_RMS) != MATCH_RMS:
        given["matched_adamw_rms"] = None  # or the constructor's would stand beside another scale
