"""This is AdamW (Loshchilov and Hutter, arXiv 1711.05101), as torch defines it. It is one pass:

m ← β₁m + (1 − β₁)g
v ← β₂v + (1 − β₂)g²
p ← (1 − lr·wd)p − lr/(1 − β₁ᵗ) · m / (√(v/(1 − β₂ᵗ)) + ε)

AMSGrad divides by the largest v so far.
Under Hyperball, the pass that sums each matrix updates the moments. 8-bit ones take this pass first.
"""

from dataclasses import dataclass

from fused_optim_kernels import int8_formats
from fused_optim_kernels.interface import Backend, Pass
from fused_optim_kernels.table import Formats, Operand, Segment

from ..types import Group
from . import hyperball
from .base import SHARED_OPTIONS, Algorithm, GroupScalars, Launches
from .elementwise import BALL_OPTIONS, ElementwiseAlgorithm
from .options import named
from .slots import AVERAGE, StateSlot


@dataclass(frozen=True)
class AdamWAlgorithm(ElementwiseAlgorithm):
    """This names AdamW's options, state and pass."""

    NAME = "AdamW"
    OPTIONS = (
        *SHARED_OPTIONS,
        *named("betas", "amsgrad", "differentiable", "decoupled_weight_decay"),
        *BALL_OPTIONS,
    )
    STATE = (
        StateSlot("exp_avg", Operand.STATE0, int8_formats.ADAM_FIRST, is_debiased=True),
        StateSlot("exp_avg_sq", Operand.STATE1, int8_formats.ADAM_SECOND, is_debiased=True),
        StateSlot("max_exp_avg_sq", Operand.STATE2, int8_formats.ADAM_SECOND, only_with="amsgrad"),
        hyperball.RADIUS,
        AVERAGE,
    )
    SAVED_MARK = "betas"

    @classmethod
    def from_options(cls, given: Group) -> tuple[Algorithm, GroupScalars]:
        if given["differentiable"]:
            raise ValueError(
                "differentiable=True is not supported: the kernels run outside autograd. Leave "
                "differentiable at False."
            )
        if given["decoupled_weight_decay"] is not None and not given["decoupled_weight_decay"]:
            raise ValueError(
                "decoupled_weight_decay=False is not supported: that is Adam, not AdamW. Leave it at True, "
                "or use torch.optim.Adam."
            )
        view = cls.ball_view_of(given)
        return cls(view, slots=cls.slots_for(given)), GroupScalars.of(given, *given["betas"], debias=True)

    @classmethod
    def merge_saved(cls, group: Group, saved: Group) -> Group:
        merged = group | saved
        if "decoupled_weight_decay" in merged:
            merged["decoupled_weight_decay"] = True  # as in torch, when AdamW loads Adam's checkpoint
        return merged

    def divide(self, whole: Segment, formats: Formats, backend: Backend) -> Launches:
        if self.ball_view is None:
            return [(Pass.ADAMW, whole)]
        if not isinstance(formats[Operand.STATE0], int8_formats.Int8Format):
            return [(Pass.SUM_SQUARES, whole)]
        regions = dict(whole.regions)
        regions.pop(Operand.AVERAGE, None)
        return [(Pass.ADAMW, whole._replace(regions=regions, gain=0))]
