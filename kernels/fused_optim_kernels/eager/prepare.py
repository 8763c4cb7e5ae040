"""From hyperparameters and the gradient norm to each parameter's coefficients."""

import math

import torch
from torch import Tensor

from ..interface import CLIP_EPS, SMALLEST_EPS, Coefficient, Control


def prepare(control: Control, coefficients: Tensor) -> None:
    options = control.options.index_select(0, control.groups.clamp(min=0))
    lr, weight_decay, beta1, beta2, eps, grad_scale, debias, nesterov, cautious = options.unbind(1)
    active = control.groups >= 0
    if control.sum_squares is not None:
        norm = control.sum_squares.sqrt()
        if control.max_norm < math.inf:
            grad_scale = grad_scale * (control.max_norm / (norm + CLIP_EPS)).clamp(max=1)
        if control.skip_nonfinite:
            active &= norm.isfinite()
    step = control.steps.add_(active).clamp(min=1).to(options.dtype)

    columns = {
        Coefficient.ACTIVE: active.to(options.dtype),
        Coefficient.STEP: step,
        Coefficient.GRAD_SCALE: grad_scale,
        Coefficient.DECAY: 1 - lr * weight_decay,
        Coefficient.STEP_SIZE: lr / (1 - debias * beta1**step),
        Coefficient.BETA1: beta1,
        Coefficient.ONE_MINUS_BETA1: 1 - beta1,
        Coefficient.BETA2: beta2,
        Coefficient.ONE_MINUS_BETA2: 1 - beta2,
        Coefficient.ROOT_DEBIAS2: (1 - debias * beta2**step).rsqrt(),
        Coefficient.EPS: eps.clamp(min=SMALLEST_EPS),
        Coefficient.NESTEROV: nesterov,
        Coefficient.CAUTIOUS: cautious,
    }
    torch.stack([columns[column] for column in Coefficient], dim=1, out=coefficients)
