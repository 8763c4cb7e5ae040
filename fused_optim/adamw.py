"""This is the public `AdamW`. algorithms/adamw.py has its state and its pass."""

import torch
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from . import builder
from .algorithms import AdamWAlgorithm
from .algorithms.options import GROUP_OPTIONS, AdamWGroupOptions
from .common.option import spelt_out, with_defaults
from .optimizer import FusedOptimizer
from .presets import ADAMW
from .types import Model, Scalar


class AdamWOptions(builder.SharedOptions, AdamWGroupOptions, total=False):
    """These are the keyword options of `AdamW`, for type checkers."""


@spelt_out(AdamWOptions, ADAMW, GROUP_OPTIONS, like=torch.optim.AdamW)
class AdamW(FusedOptimizer):
    """This replaces `torch.optim.AdamW`, with the same arguments, state and checkpoints.

    ```text
    m ← β₁m + (1 − β₁)g
    v ← β₂v + (1 − β₂)g²
    p ← (1 − lr·weight_decay)p − lr/(1 − β₁ᵗ) · m / (√(v/(1 − β₂ᵗ)) + eps)
    ```

    `lr`, `betas`, `eps` and `weight_decay` can be one-element tensors. One on a GPU is read there, so its
    value is not checked. Complex parameters are pairs of reals.

    Args:
        params: A model, a list of its chunks, or parameters and groups as in torch. `rules`, `mup` and
            `decay_vectors` need the model. A layer of the model that is frozen now joins when it is unfrozen.
        route: The model, if `params` has only its tensors or groups. They are then routed, and keep their own
            options. `True` finds the model behind `model.parameters()`, for loaders that pass nothing else.
    """

    def __init__(
        self,
        params: ParamsT | Model,
        lr: Scalar = ADAMW.lr,
        betas: tuple[Scalar, Scalar] = ADAMW.betas,
        eps: float = ADAMW.eps,
        weight_decay: float = ADAMW.weight_decay,
        amsgrad: bool = GROUP_OPTIONS["amsgrad"].default,
        *,
        fused: bool | None = None,
        route: bool | Model = False,
        **options: Unpack[AdamWOptions],
    ):
        arguments = with_defaults("AdamW", options, AdamWOptions, ADAMW)
        arguments.update(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        arguments.update(amsgrad=amsgrad, fused=fused, route=route)
        self._build(builder.blueprint(params, arguments, ADAMW, [AdamWAlgorithm]))
