"""This is Muon (Keller Jordan et al.), as torch defines it. For each matrix W with gradient G:

M ← μM + (1 − μ)G                                            the MOMENTUM_AND_NORM pass
U = μM + (1 − μ)G with Nesterov momentum, and otherwise M
X = U / max(‖U‖, ε)                                          PACK
O = NewtonSchulz(X)                                          the transform
W ← (1 − lr·wd)W − lr·s·O, with s from W's shape             APPLY
"""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from fused_optim_kernels import int8_formats
from fused_optim_kernels.table import Operand

from ..common.option import Option
from ..types import Group
from . import hyperball, ns_coefficients, shape_scale
from .base import SHARED_OPTIONS, Algorithm, GroupScalars, check_matrix
from .matrix import MatrixAlgorithm
from .matrix_view import VIEW_OPTIONS, MatrixView
from .options import GROUP_OPTIONS, named
from .shape_scale import ShapeScale
from .slots import AVERAGE, Slots, StateSlot
from .transforms import MatrixTransform, NewtonSchulz, UserTransform

MOMENTUM = StateSlot("momentum_buffer", Operand.STATE0, int8_formats.MOMENTUM)
_USE_ADAMW = (
    "Put it in a group with use_muon=False, or pass the whole model, as in Muon(model), which gives such "
    "parameters to AdamW. To get the same routing with tensors or groups, pass route=model. With "
    "model.parameters(), pass route=True."
)


@dataclass(frozen=True)
class MuonAlgorithm(MatrixAlgorithm):
    """This names Muon's options and state."""

    NAME = "Muon"
    OPTIONS: ClassVar[tuple[Option, ...]] = (
        *SHARED_OPTIONS,
        *named("momentum", "nesterov", "ns_coefficients", "ns_steps", "ns_dtype"),
        *shape_scale.OPTIONS,
        *VIEW_OPTIONS,
        *named("hyperball"),
    )
    STATE: ClassVar[Slots] = (MOMENTUM, hyperball.RADIUS, AVERAGE)
    SAVED_MARK = "ns_steps"

    @classmethod
    def from_options(cls, given: Group) -> tuple[Algorithm, GroupScalars]:
        steps = ns_coefficients.schedule(given["ns_coefficients"], given["ns_steps"])
        transform: MatrixTransform = NewtonSchulz(steps)
        if (function := given["orthogonalize_fn"]) is not None:
            if steps != (ns_coefficients.DEFAULT,) * GROUP_OPTIONS["ns_steps"].default:
                raise ValueError(
                    "ns_steps and ns_coefficients contradict orthogonalize_fn, which replaces them. Remove "
                    "them, or remove orthogonalize_fn."
                )
            transform = UserTransform.of(function)
        if given["ns_dtype"]:
            transform.in_dtype(given["ns_dtype"])  # refuses a schedule now, and not at the first step
        view, scale, slots = MatrixView.of(given), ShapeScale.of(given), cls.slots_for(given)
        algorithm = cls(view, transform, given["ns_dtype"], scale, given["hyperball"], slots=slots)
        return algorithm, GroupScalars.of(given, given["momentum"], nesterov=given["nesterov"])

    @classmethod
    def merge_saved(cls, group: Group, saved: Group) -> Group:
        return group | {"matched_adamw_rms": None} | saved  # in torch's, `adjust_lr_fn` alone gives the scale

    @classmethod
    def describe(cls, group: Group) -> str:
        name, *options = super().describe(group).split(" ", 1)
        scale = [] if group.get("hyperball") else [group.get("adjust_lr_fn") or "original"]
        return " ".join([name, *scale, *options])

    def check(self, param: Tensor, shape: tuple[int, ...]) -> None:
        check_matrix(self.NAME, param, _USE_ADAMW)
        self.view.check(shape)
