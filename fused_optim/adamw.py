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
    """This is a fused replacement for `torch.optim.AdamW`, with the same arguments, state and checkpoints.

    For each parameter p with gradient g, step t computes:

    ```text
    m ← β₁m + (1 − β₁)g
    v ← β₂v + (1 − β₂)g²
    p ← (1 − lr·weight_decay)p − lr/(1 − β₁ᵗ) · m / (√(v/(1 − β₂ᵗ)) + eps)
    ```

    `lr`, `betas`, `eps` and `weight_decay` can be one-element tensors. A tensor on a GPU is read by the
    kernel, so its value is not checked. A complex parameter is treated as pairs of real numbers.

    Args:
        params: A model, a list of model chunks, or parameters or parameter groups as in torch. The options
            `rules`, `mup` and `decay_vectors` need the model. If you pass a model, a layer that is frozen now
            joins the optimizer when you unfreeze it.
        route: The model, if `params` holds only its tensors or groups. The optimizer then treats each
            parameter as if you had passed the model, and your groups keep their own options. `True` finds the
            model from `model.parameters()`, for frameworks that pass nothing else.

    Examples:
        >>> import torch
        >>> from torch import nn
        >>> from fused_optim import AdamW
        >>> model = nn.Linear(8, 4)
        >>> optimizer = AdamW(model, lr=1e-3, weight_decay=0.1, max_grad_norm=1.0)
        >>> model(torch.ones(8)).sum().backward()
        >>> optimizer.step()
        >>> optimizer.zero_grad()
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
