"""Computes each parameter's step scalars from its group's hyperparameters and the gradient norm."""

import math

import torch
from torch import Tensor

from ..interface import CLIP_EPS, SMALLEST_EPS, Control, GroupScalar, Skips, StepScalar
from .rules import coefficients


def _count(skips: Tensor, is_taken: Tensor | bool) -> None:
    was_skipped = skips[Skips.LATEST] != 0
    skips[Skips.EARLIER].add_(was_skipped)
    skips[Skips.STREAK].add_(1).mul_(was_skipped)
    skips[Skips.LATEST].zero_().add_(is_taken ^ True)


def prepare(control: Control, step_scalars: Tensor) -> None:
    group_scalars = control.group_scalars.index_select(0, control.groups.clamp(min=0))
    named, options = group_scalars.tensor_split([len(GroupScalar)], dim=1)
    lr, weight_decay, beta1, beta2, eps, grad_scale, debias, nesterov, cautious, ema, number = named.unbind(1)
    is_taken: Tensor | bool = True
    if control.sum_squares is not None:
        norm = control.sum_squares.sqrt()
        if control.max_norm < math.inf:
            grad_scale = grad_scale * (control.max_norm / (norm + CLIP_EPS)).clamp(max=1)
        if control.skip_nonfinite:
            is_taken = norm.isfinite()
    if control.opens_step:
        _count(control.skips, is_taken)
    active = (control.groups >= 0) & is_taken
    step = control.steps.add_(active).clamp(min=1).to(group_scalars.dtype)
    is_undecayed = step_scalars[:, StepScalar.IS_UNDECAYED].clone()
    flags = step_scalars[:, StepScalar.IS_NONFINITE], step_scalars[:, StepScalar.WAS_NONFINITE]

    columns = {
        StepScalar.ACTIVE: active.to(group_scalars.dtype),
        StepScalar.CLOCK: step_scalars[:, StepScalar.CLOCK] + is_taken,
        StepScalar.GRAD_SCALE: grad_scale,
        StepScalar.DECAY: 1 - lr * weight_decay * (1 - is_undecayed),
        StepScalar.STEP_SIZE: lr / (1 - debias * beta1**step),
        StepScalar.BETA1: beta1,
        StepScalar.ONE_MINUS_BETA1: 1 - beta1,
        StepScalar.BETA2: beta2,
        StepScalar.ONE_MINUS_BETA2: 1 - beta2,
        StepScalar.ROOT_DEBIAS2: (1 - debias * beta2**step).rsqrt(),
        StepScalar.EPS: eps.clamp(min=SMALLEST_EPS),
        StepScalar.NESTEROV: nesterov,
        StepScalar.CAUTIOUS: cautious,
        StepScalar.LR: lr,
        StepScalar.ONE_MINUS_EMA_DECAY: 1 - ema,
        StepScalar.IS_NONFINITE: torch.zeros_like(lr),
        StepScalar.WAS_NONFINITE: torch.maximum(*flags),
        StepScalar.IS_UNDECAYED: is_undecayed,
    }
    step_scalars[:, : len(StepScalar)] = torch.stack([columns[column] for column in StepScalar], dim=1)
    for rule in control.rules:
        for column, values in enumerate(coefficients(rule, step, options), len(StepScalar)):
            step_scalars[:, column] = torch.where(number == rule.number, values, step_scalars[:, column])
