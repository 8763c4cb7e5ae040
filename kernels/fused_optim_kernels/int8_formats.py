"""Defines the formats of 8-bit moments. eager/int8.py has their arithmetic.

A code is some of a float16's bits: the sign if it has one, the low bits of the exponent, and the high bits
of the mantissa. Each `BLOCK` consecutive codes of a contiguous tensor share a scale, a power of two, which
is stored as its float32 exponent field. So every value is also a bfloat16, which is how checkpoints hold it.
"""

from typing import NamedTuple

BLOCK = 32
SMALLEST_SCALE = 21  # keeps every value clear of float32's subnormals
INFINITE_SCALE = 255  # a first moment that is not finite must stay visible


class Int8Format(NamedTuple):
    """An Int8Format is one 8-bit encoding. In a table it stands where another operand has its dtype."""

    mantissa_bits: int
    signed: bool
    binades: int  # the exponents in use, of which the lowest is subnormal
    limit: int  # the float32 bits of the magnitude at which it saturates

    @property
    def itemsize(self) -> int:
        return 1


def _power_of_two(exponent: int) -> int:
    return (127 + exponent) << 23


# Adam divides one moment by the root of the other. So the first has half the second's range, in a block and
# in all, and neither an element that is too small nor one that is too large gets a large update.
ADAM_FIRST = Int8Format(3, True, 16, _power_of_two(63))
ADAM_SECOND = Int8Format(3, False, 31, _power_of_two(126))
# Newton-Schulz magnifies noise, and does nothing for a matrix's smallest entries.
MOMENTUM = Int8Format(5, True, 4, _power_of_two(115))
