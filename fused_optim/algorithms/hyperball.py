"""Hyperball keeps a matrix's norm at its first value R. With D the direction of Muon or of Adam:

W' = W − lr·R·D/‖D‖
W ← R·W'/‖W'‖

‖W'‖ follows from three sums, so W is read once and then written once.
"""

import torch

from fused_optim_kernels.interface import StepScalar

from .slots import Axis, StateSlot
from .stack import Stack

RADIUS = StateSlot("radius", only_with="hyperball", along=Axis.WHOLE)  # 0 until the first update

_SMALLEST_NORM = 1e-10


def descend(stack: Stack) -> None:
    weights, product, directions = stack.products()
    radius, step, spare = stack.scratch("ball", 3, *weights.shape)
    saved = stack.load(RADIUS)
    # Each step leaves the norm at the radius, so a matrix that is far from it has been given other values.
    norm = torch.sqrt(weights, out=spare)
    excess = torch.sub(norm, saved, out=step).abs_().addcmul_(stack.rounding, saved, value=-1)
    is_other = torch.gt(excess.mul_(norm), 0, out=stack.scratch("is other", *saved.shape, dtype=torch.bool))
    torch.where(is_other, norm, saved, out=radius)
    torch.mul(stack.scalar(StepScalar.LR), radius, out=step)
    step.div_(torch.sqrt(directions, out=spare).clamp_(min=_SMALLEST_NORM))
    moved = weights.sub_(torch.mul(step, 2, out=spare).mul_(product))
    moved.add_(torch.mul(step, step, out=spare).mul_(directions))
    keep = torch.div(radius, moved.clamp_(min=_SMALLEST_NORM**2).sqrt_(), out=spare)
    stack.store(RADIUS, radius)
    stack.apply(keep, step.mul_(keep))
