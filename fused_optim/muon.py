"""This is the public `Muon`. algorithms/muon.py has its state and its passes."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from . import builder
from .algorithms.options import GROUP_OPTIONS, MuonGroupOptions
from .algorithms.selection import ALGORITHMS, other_algorithm
from .base import Setting
from .common.option import spelt_out, with_defaults
from .optimizer import FusedOptimizer
from .presets import MUON
from .state.settings import SETTINGS, MuonSettings
from .types import Coefficients, Model, Scalar, ShapeScaleName


class MuonOptions(builder.SharedOptions, MuonGroupOptions, MuonSettings, total=False):
    """These are the keyword options of `Muon`, for type checkers."""


@spelt_out(MuonOptions, MUON, GROUP_OPTIONS | SETTINGS, like=torch.optim.Muon)
class Muon(FusedOptimizer):
    """This replaces `torch.optim.Muon`, and also runs AdamW on the groups with `use_muon=False`.

    For each matrix W, with A rows (fan-out), B columns (fan-in) and gradient G:

    ```text
    M ← μM + (1 − μ)G
    U = μM + (1 − μ)G            # or M, with nesterov=False
    O = NewtonSchulz(U / max(‖U‖, eps))
    W ← (1 − lr·weight_decay)W − lr·s·O
    ```

    A 3-D weight is a stack of matrices, and one with more dimensions is a convolution. The group options
    `batch_dims`, `transposed`, `split` and `interleaved` describe other weights.

    Args:
        params: A model, a list of its chunks, or parameters and groups as in torch. A model's hidden matrices
            get Muon and the rest AdamW, with `matched_adamw_rms=0.2` unless a scale is given, so that one
            `lr` serves both.
        eps: A floor under the Frobenius norm ‖U‖, below which a matrix gets a smaller update. With `1e-30`,
            the update does not depend on the gradient's size. It never reaches AdamW's groups.
        route: The model, if `params` has only its tensors or groups. They are then routed, and keep their own
            options. `True` finds the model behind `model.parameters()`, for loaders that pass nothing else.
    """

    orthogonalize_fn = Setting[Callable[[Tensor], Tensor] | None]()
    max_workspace_bytes = Setting[int]()
    adamw_betas = Setting[tuple[Scalar, Scalar]]()
    adamw_eps = Setting[float]()

    def __init__(
        self,
        params: ParamsT | Model,
        lr: Scalar = MUON.lr,
        weight_decay: float = MUON.weight_decay,
        momentum: float = GROUP_OPTIONS["momentum"].default,
        nesterov: bool = GROUP_OPTIONS["nesterov"].default,
        ns_coefficients: Coefficients = GROUP_OPTIONS["ns_coefficients"].default,
        eps: float = 1e-7,
        ns_steps: int = GROUP_OPTIONS["ns_steps"].default,
        adjust_lr_fn: ShapeScaleName | None = None,
        *,
        route: bool | Model = False,
        matched_adamw_rms: float | None = None,
        adamw_betas: tuple[Scalar, Scalar] = MUON.betas,
        adamw_eps: float = MUON.eps,
        **options: Unpack[MuonOptions],
    ):
        arguments = with_defaults("Muon", options, MuonOptions, MUON)
        arguments.update(lr=lr, weight_decay=weight_decay, momentum=momentum, nesterov=nesterov, eps=eps)
        arguments.update(ns_coefficients=ns_coefficients, ns_steps=ns_steps, adjust_lr_fn=adjust_lr_fn)
        arguments.update(matched_adamw_rms=matched_adamw_rms, adamw_betas=adamw_betas, adamw_eps=adamw_eps)
        if other_algorithm(arguments).RULE and (adamw_betas, adamw_eps) != (MUON.betas, MUON.eps):
            raise ValueError("adamw_betas and adamw_eps contradict other_algorithm. Set its betas in a rule.")
        self._build(builder.blueprint(params, arguments | {"route": route}, MUON, ALGORITHMS))
