"""A rule is an elementwise update as data: two short programs, which each backend runs in its own way."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple, TypeVar

T = TypeVar("T")

MOST_MOMENTS = 3
MOST_OPTIONS = 16  # numbers, so a pair counts as two
MOST_COEFFICIENTS = 24
MOST_OPERATIONS = 256


class Op(IntEnum):
    """These are a program's operations, as in csrc/launch.h. A comparison gives 0 or 1."""

    ADD = 0
    SUB = 1
    MUL = 2
    DIV = 3
    POW = 4
    MAX = 5  # NaN if either is, as is MIN
    MIN = 6
    LT = 7
    LE = 8
    EQ = 9
    WHERE = 10
    SQRT = 11
    ABS = 12
    SIGN = 13  # 0 for NaN, as in torch
    LOG = 14


class Program(NamedTuple):
    """A Program numbers its values: first the inputs, and then the result of each operation."""

    inputs: int
    operations: tuple[tuple[Op, tuple[int, ...]], ...]
    outputs: tuple[int, ...]

    def run(self, apply: Callable[[Op, list[T]], T], inputs: Sequence[T]) -> list[T]:
        """Returns the outputs. `apply` may compute a value, or write the code that will."""
        values = list(inputs)
        for op, arguments in self.operations:
            values.append(apply(op, [values[number] for number in arguments]))
        return [values[number] for number in self.outputs]


@dataclass(frozen=True, repr=False)
class Rule:
    """A Rule gives an element's direction and new moments.

    Attributes:
        of_options: From the step count, the options and the constants to the coefficients. `prepare` runs it
            for each parameter in float64, in which 1 − β₂ᵗ keeps its digits.
        of_elements: From the gradient, the moments and the coefficients to the direction and the new moments.
    """

    constants: tuple[float, ...]
    of_options: Program
    of_elements: Program

    @property
    def options(self) -> int:
        return self.of_options.inputs - 1 - len(self.constants)

    @property
    def moments(self) -> int:
        return len(self.of_elements.outputs) - 1

    @property
    def coefficients(self) -> int:
        return len(self.of_options.outputs)

    @cached_property
    def number(self) -> int:
        """This marks its groups for `prepare`. It is never 0, and float32 holds it."""
        return zlib.crc32(repr((self.constants, self.of_options, self.of_elements)).encode()) >> 8 or 1

    def __hash__(self) -> int:
        return self.number

    def __repr__(self) -> str:
        return f"Rule({self.number:06x})"
