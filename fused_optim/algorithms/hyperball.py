"""Hyperball keeps a matrix's norm at its first value R. With D the direction of Muon or of Adam:

W' = W − lr·R·D/‖D‖
W ← R·W'/‖W'‖

‖W'‖ follows from three sums, so W is read once and then written once.
"""

from .slots import Axis, StateSlot
from .stack import Stack

RADIUS = StateSlot("radius", only_with="hyperball", along=Axis.WHOLE)  # 0 until the first update


def descend(stack: Stack) -> None:
    products, radius = stack.products(), stack.load(RADIUS)
    rates = stack.backend.hyperball_rates(stack.scalars, products, radius, stack.rounding)
    stack.store(RADIUS, radius)
    stack.apply(rates)
