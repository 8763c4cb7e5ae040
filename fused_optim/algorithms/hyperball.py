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
    radius = stack.load(RADIUS)
    # Each step leaves the norm at the radius, so a matrix that is far from it has been given other values.
    norm = weights.sqrt()
    is_other = (norm - radius).abs() > stack.rounding * radius
    radius = torch.where(is_other & (norm > 0), norm, radius)
    step = stack.scalar(StepScalar.LR) * radius / directions.sqrt().clamp(min=_SMALLEST_NORM)
    moved = weights - 2 * step * product + step * step * directions
    keep = radius / moved.clamp(min=_SMALLEST_NORM**2).sqrt()
    stack.store(RADIUS, radius)
    stack.apply(keep, keep * step)
