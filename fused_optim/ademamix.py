"""This is AdEMAMix (Pagliardini et al., arXiv 2409.03137): its rule, and its public class."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from .algorithms.options import FRACTION, GROUP_OPTIONS, POSITIVE
from .algorithms.selection import offer
from .algorithms.traced import Definition, algorithm_for, tuple_of
from .common.option import SCALAR, spelt_out
from .fusing import RuleOptimizer, RuleOptions
from .presets import FUSED
from .types import Model, Scalar

_BETAS, _ALPHA = (0.9, 0.999, 0.9999), 5.0
_KINDS = {"betas": tuple_of(3, FRACTION), "eps": POSITIVE}
_KINDS |= dict.fromkeys(["alpha", "alpha_warmup_steps", "beta3_warmup_steps"], SCALAR)


# fmt: off
def ademamix(
    grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, exp_avg_slow: Tensor, *, step: Tensor,
    betas: Any = _BETAS, alpha: Any = _ALPHA, eps: Any = FUSED.eps,
    alpha_warmup_steps: Any = 0, beta3_warmup_steps: Any = 0,
) -> tuple[Tensor, ...]:
    beta1, beta2, beta3 = betas
    alpha = alpha * (step / alpha_warmup_steps).clamp(max=1)
    # 1/log β is in proportion to the half-life, which rises linearly from β₁'s.
    warming = torch.e ** (1 / torch.lerp(1 / beta1.log(), 1 / beta3.log(), step / beta3_warmup_steps))
    beta3 = torch.where((step < beta3_warmup_steps) & (beta3 > 0), warming, beta3)

    exp_avg = beta1 * exp_avg + (1 - beta1) * grad
    exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * (grad * grad)
    exp_avg_slow = beta3 * exp_avg_slow + (1 - beta3) * grad
    # The second moment's bias correction is moved to the scalars, which saves a product for each element.
    root = (1 - beta2**step).sqrt()
    mixed = root / (1 - beta1**step) * exp_avg + root * alpha * exp_avg_slow
    return mixed / (exp_avg_sq.sqrt() + root * eps), exp_avg, exp_avg_sq, exp_avg_slow
# fmt: on


@spelt_out(RuleOptions, FUSED, GROUP_OPTIONS)
class AdEMAMix(RuleOptimizer):
    """This is the AdEMAMix optimizer: AdamW with a second, slow average of the gradients, for long runs.

    ```text
    m₁ ← β₁m₁ + (1 − β₁)g
    m₂ ← β₃m₂ + (1 − β₃)g
    v ← β₂v + (1 − β₂)g²
    p ← (1 − lr·weight_decay)p − lr · (m₁/(1 − β₁ᵗ) + α·m₂) / (√(v/(1 − β₂ᵗ)) + eps)
    ```

    Args:
        params: A model, a list of model chunks, or parameters or parameter groups, as in `AdamW`.
        betas: β₁, β₂ and β₃ in the formulas above. They can be tensors.
        alpha: α, the weight of the slow average m₂.
        alpha_warmup_steps: The number of steps over which α rises linearly from 0.
        beta3_warmup_steps: The number of steps over which the half-life of β₃ rises linearly from that of β₁.
            AdEMAMix's authors set both warm-ups to the length of the run, to keep early training stable.
        route: The model, if `params` holds only its tensors or groups. See `AdamW`.

    Examples:
        >>> import torch
        >>> from torch import nn
        >>> from fused_optim import AdEMAMix
        >>> model = nn.Linear(8, 4)
        >>> optimizer = AdEMAMix(model, lr=1e-3, alpha_warmup_steps=1000, beta3_warmup_steps=1000)
        >>> model(torch.ones(8)).sum().backward()
        >>> optimizer.step()
    """

    _algorithm = offer(algorithm_for(Definition.of(ademamix, "exp_avg_sq")._replace(name="AdEMAMix"), _KINDS))

    def __init__(
        self,
        params: ParamsT | Model,
        lr: Scalar = FUSED.lr,
        betas: tuple[Scalar, Scalar, Scalar] = _BETAS,
        alpha: Scalar = _ALPHA,
        eps: float = FUSED.eps,
        weight_decay: float = FUSED.weight_decay,
        *,
        alpha_warmup_steps: int = 0,
        beta3_warmup_steps: int = 0,
        route: bool | Model = False,
        **options: Unpack[RuleOptions],
    ):
        own: dict[str, Any] = {"betas": betas, "alpha": alpha, "eps": eps, **options}
        own.update(alpha_warmup_steps=alpha_warmup_steps, beta3_warmup_steps=beta3_warmup_steps)
        super().__init__(params, lr, weight_decay=weight_decay, route=route, **own)
