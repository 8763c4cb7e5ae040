"""This is Lion (Chen et al., arXiv 2302.06675): its rule, and its public class."""

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from .algorithms.options import GROUP_OPTIONS
from .algorithms.selection import offer
from .algorithms.traced import Definition, algorithm_for
from .common.option import BETAS, spelt_out
from .fusing import RuleOptimizer, RuleOptions
from .presets import FUSED
from .types import Model, Scalar

_BETAS = (0.9, 0.99)


def lion(grad: Tensor, exp_avg: Tensor, *, betas: tuple[Scalar, Scalar] = _BETAS) -> tuple[Tensor, Tensor]:
    beta1, beta2 = betas
    direction = (beta1 * exp_avg + (1 - beta1) * grad).sign()
    return direction, beta2 * exp_avg + (1 - beta2) * grad


@spelt_out(RuleOptions, FUSED, GROUP_OPTIONS)
class Lion(RuleOptimizer):
    """This is the Lion optimizer, which moves each weight by ±lr and keeps half as much state as AdamW.

    ```text
    p ← (1 − lr·weight_decay)p − lr·sign(β₁m + (1 − β₁)g)
    m ← β₂m + (1 − β₂)g
    ```

    Lion's authors advise a learning rate 3 to 10 times smaller than AdamW's, and a weight decay that is
    larger by the same factor.

    Args:
        params: A model, a list of model chunks, or parameters or parameter groups, as in `AdamW`.
        betas: β₁ and β₂ in the formulas above. They can be tensors.
        route: The model, if `params` holds only its tensors or groups. See `AdamW`.

    Examples:
        >>> import torch
        >>> from torch import nn
        >>> from fused_optim import Lion
        >>> model = nn.Linear(8, 4)
        >>> optimizer = Lion(model, lr=1e-4, weight_decay=1.0)
        >>> model(torch.ones(8)).sum().backward()
        >>> optimizer.step()
    """

    _algorithm = offer(algorithm_for(Definition.of(lion)._replace(name="Lion"), {"betas": BETAS}))

    def __init__(
        self,
        params: ParamsT | Model,
        lr: Scalar = 1e-4,
        betas: tuple[Scalar, Scalar] = _BETAS,
        weight_decay: float = FUSED.weight_decay,
        *,
        route: bool | Model = False,
        **options: Unpack[RuleOptions],
    ):
        super().__init__(params, lr, betas=betas, weight_decay=weight_decay, route=route, **options)
