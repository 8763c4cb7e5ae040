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
    """This is a fused replacement for `torch.optim.Muon`, which also runs AdamW where Muon does not apply.

    Groups with `use_muon=False` get AdamW. In the other groups, each matrix W with A rows (fan-out), B
    columns (fan-in) and gradient G is updated as follows:

    ```text
    M ← μM + (1 − μ)G
    U = μM + (1 − μ)G            # or M, with nesterov=False
    O = NewtonSchulz(U / max(‖U‖, eps))
    W ← (1 − lr·weight_decay)W − lr·s·O
    ```

    μ is `momentum`, and `adjust_lr_fn` chooses the factor s. A 3-D weight is treated as a stack of matrices,
    and a weight with more dimensions as a convolution. For other layouts, use the group options `batch_dims`,
    `transposed`, `split` and `interleaved`.

    Args:
        params: A model, a list of model chunks, or parameters or parameter groups as in torch. If you pass a
            model, its hidden matrices get Muon and its other parameters get AdamW. Muon then uses
            `matched_adamw_rms=0.2` unless you choose another scale, so that one `lr` suits both algorithms.
        eps: A lower limit on the Frobenius norm ‖U‖. A matrix whose norm is below it gets a smaller update.
            With `1e-30`, the update does not depend on the gradient's size. The AdamW groups use `adamw_eps`
            instead.
        route: Pass the model here if `params` has to be tensors or groups. The optimizer then treats each
            parameter as if you had passed the model, and your groups keep their own options. `True` finds the
            model from `model.parameters()`, for frameworks that pass nothing else.

    Examples:
        The hidden matrix gets Muon. The embedding, the output layer and the biases get AdamW.

        >>> import torch
        >>> from torch import nn
        >>> from fused_optim import Muon
        >>> model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 8), nn.Linear(8, 10))
        >>> optimizer = Muon(model, lr=1e-3, weight_decay=0.1)
        >>> [group["param_names"] for group in optimizer.param_groups if group["use_muon"]]
        [['1.weight']]
        >>> model(torch.tensor([1, 2, 3])).sum().backward()
        >>> optimizer.step()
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
            raise ValueError(
                "adamw_betas and adamw_eps contradict other_algorithm. Remove them, and set that algorithm's "
                "betas in a rule."
            )
        self._build(builder.blueprint(params, arguments | {"route": route}, MUON, ALGORITHMS))
