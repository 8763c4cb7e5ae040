"""AdamW (Loshchilov and Hutter, arXiv 1711.05101), as `torch.optim.AdamW` defines it. It is one pass:

m ← β₁m + (1 − β₁)g
v ← β₂v + (1 − β₂)g²
p ← (1 − lr·wd)p − lr/(1 − β₁ᵗ) · m / (√(v/(1 − β₂ᵗ)) + ε)

AMSGrad divides by the largest v so far.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from fused_optim_kernels import int8_formats
from fused_optim_kernels.interface import Backend, Pass
from fused_optim_kernels.table import Formats, Operand, Segment

from ..common import parse, validate
from ..common.option import Option
from ..common.param_groups import Group
from .base import SHARED_OPTIONS, Algorithm, Bucket, GroupScalars, StateSlot


@dataclass(frozen=True)
class AdamWAlgorithm(Algorithm):
    """AdamW's options, state and pass."""

    NAME = "AdamW"
    OPTIONS = (
        *SHARED_OPTIONS,
        Option("betas", validate.betas, parse.betas),
        Option("amsgrad", validate.flag, parse.flag),
        Option("differentiable", default=False),
        Option("decoupled_weight_decay", default=True),
    )
    STATE = (
        StateSlot("exp_avg", Operand.STATE0, int8_formats.ADAM_FIRST, is_debiased=True),
        StateSlot("exp_avg_sq", Operand.STATE1, int8_formats.ADAM_SECOND, is_debiased=True),
        StateSlot("max_exp_avg_sq", Operand.STATE2, int8_formats.ADAM_SECOND, only_with="amsgrad"),
    )
    SAVED_MARK = "betas"

    @classmethod
    def from_options(cls, given: Group) -> tuple[Algorithm, GroupScalars]:
        if given["differentiable"]:
            raise ValueError("differentiable=True is not supported: the kernels run outside autograd.")
        if given["decoupled_weight_decay"] is False:
            raise ValueError("decoupled_weight_decay=False is not supported: that is Adam, not AdamW.")
        return cls(slots=cls.slots_for(given)), GroupScalars.of(given, *given["betas"], debias=True)

    @classmethod
    def merge_saved(cls, group: Group, saved: Group) -> Group:
        merged = group | saved
        if "decoupled_weight_decay" in merged:
            merged["decoupled_weight_decay"] = True  # as in torch, when AdamW loads Adam's checkpoint
        return merged

    def divide(self, whole: Segment, formats: Formats, backend: Backend) -> Iterable[tuple[Bucket, Segment]]:
        return [(Pass.ADAMW, whole)]
