"""Muon (Keller Jordan et al.), as `torch.optim.Muon` defines it. For each matrix W with gradient G:

M ← μM + (1 − μ)G                                            the MOMENTUM_AND_NORM pass
U = μM + (1 − μ)G with Nesterov momentum, and otherwise M
X = U / max(‖U‖, ε)                                          PACK
O = NewtonSchulz(X)                                          the transform
W ← (1 − lr·wd)W − lr·s·O, with s from W's shape             APPLY
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fused_optim_kernels import int8_formats
from fused_optim_kernels.table import Operand

from ..common import parse, validate
from ..common.option import Option
from ..common.param_groups import Group
from ..tensors import marks
from . import ns_coefficients, shape_scale
from .base import SHARED_OPTIONS, Algorithm, GroupScalars, StateSlot
from .matrix import MatrixAlgorithm
from .matrix_view import VIEW_OPTIONS, MatrixView
from .ns_coefficients import parse_coefficients
from .shape_scale import ShapeScale
from .transforms import MatrixTransform, NewtonSchulz, UserTransform

DEFAULT_STEPS = 5

_NS_DTYPES = (None, torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True)
class MuonAlgorithm(MatrixAlgorithm):
    """Muon's options and state."""

    NAME = "Muon"
    OPTIONS = (
        *SHARED_OPTIONS,
        Option("momentum", partial(validate.scalar, below=1), parse.fraction),
        Option("nesterov", validate.flag, parse.flag),
        Option("ns_coefficients", parse=parse_coefficients),
        Option("ns_steps", partial(validate.integer, least=0, below=100), parse.integer(least=0)),
        Option("ns_dtype", partial(validate.choice, choices=_NS_DTYPES), parse.optional(parse.dtype)),
        *shape_scale.OPTIONS,
        *VIEW_OPTIONS,
    )
    STATE = (StateSlot("momentum_buffer", Operand.STATE0, int8_formats.MOMENTUM),)
    SAVED_MARK = "ns_steps"

    @classmethod
    def from_options(cls, given: Group) -> tuple[Algorithm, GroupScalars]:
        steps = ns_coefficients.schedule(given["ns_coefficients"], given["ns_steps"])
        transform: MatrixTransform = NewtonSchulz(steps)
        if (function := given["orthogonalize_fn"]) is not None:
            if steps != (ns_coefficients.DEFAULT,) * DEFAULT_STEPS:
                raise ValueError(
                    "ns_steps and ns_coefficients contradict orthogonalize_fn, which replaces them."
                )
            transform = UserTransform.of(function)
        if given["ns_dtype"]:
            transform.in_dtype(given["ns_dtype"])  # refuses a schedule now, and not at the first step
        algorithm = cls(
            MatrixView.of(given), transform, given["ns_dtype"], ShapeScale.of(given), slots=cls.STATE
        )
        return algorithm, GroupScalars.of(given, given["momentum"], nesterov=given["nesterov"])

    @classmethod
    def merge_saved(cls, group: Group, saved: Group) -> Group:
        return group | {"matched_adamw_rms": None} | saved  # in torch's, `adjust_lr_fn` alone gives the scale

    @classmethod
    def describe(cls, group: Group) -> str:
        view = [
            f"{o.name}={group[o.name]}" for o in VIEW_OPTIONS if group.get(o.name, o.default) != o.default
        ]
        return " ".join([cls.NAME, group.get("adjust_lr_fn") or "original", *view]).replace("=True", "")

    def check(self, param: Tensor, shape: tuple[int, ...]) -> None:
        if param.ndim < 2 and (cause := marks.flat_partition(param)):
            raise ValueError(f"Muon needs whole matrices, but {cause}. AdamW works as it is.")
        if param.ndim < 2 or param.is_complex():
            found = f"dtype {param.dtype}" if param.is_complex() else f"shape {tuple(param.shape)}"
            raise ValueError(
                f"Muon updates real matrices, but this parameter has {found}. Put it in a group with "
                "use_muon=False, or pass the whole model, as Muon(model), to have it routed to AdamW. "
                "route=True does that for model.parameters()."
            )
        self.view.check(shape)
