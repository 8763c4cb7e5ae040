"""The formats of 8-bit moments. eager/blocks.py has their arithmetic.

A code is a small float, with subnormals and without Inf. Each `BLOCK` consecutive codes of a contiguous
tensor share a byte: the float32 exponent field of their smallest normal value, or `NAN_SCALE`. So every
value is also a bfloat16, which is how checkpoints hold it.
"""

from typing import NamedTuple

BLOCK = 32
SMALLEST_SCALE = 7  # keeps every value clear of float32's subnormals
NAN_SCALE = 255  # a first moment that is not finite must stay visible


class Code(NamedTuple):
    mantissa_bits: int
    signed: bool
    limit: int  # the float32 bits of the magnitude at which it saturates


def _power_of_two(exponent: int) -> int:
    return (127 + exponent) << 23


# Adam divides one moment by the root of the other. So the first has half the second's range, in a block and
# in all, and neither an element that is too small nor one that is too large gets a large update.
ADAM_FIRST = Code(3, True, _power_of_two(63))
ADAM_SECOND = Code(3, False, _power_of_two(126))
# Newton-Schulz magnifies noise, and does nothing for a matrix's smallest entries.
MOMENTUM = Code(5, True, _power_of_two(126))
