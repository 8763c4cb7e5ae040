"""Converts to and from the 8-bit formats of int8_formats.py. eager/int8.py is the specification.

`VARIANT.int8_formats[OPERAND]` has an `Int8Format`'s fields: Triton 3.6 cannot pass that tuple by itself.
`scales` points to the scale of each element, or of each block.
"""

import triton
import triton.language as tl

from . import constants as c
from .floats import as_bits, as_float, load_stored
from .noise import to_uniform


@triton.jit
def _for_each_element(of_blocks: tl.tensor) -> tl.tensor:
    BLOCKS: tl.constexpr = of_blocks.shape[0]
    return tl.reshape(tl.broadcast_to(of_blocks[:, None], (BLOCKS, c.BLOCK)), (BLOCKS * c.BLOCK,))


@triton.jit
def load_int8(
    pointers: tl.tensor, scales: tl.tensor, mask: tl.tensor, OPERAND: tl.constexpr, VARIANT: tl.constexpr
) -> tl.tensor:
    SHIFT: tl.constexpr = 10 - VARIANT.int8_formats[OPERAND][0]
    IN_HALF: tl.constexpr = 0x8000 | 0x7F << SHIFT if VARIANT.int8_formats[OPERAND][1] else 0xFF << SHIFT
    halves = (load_stored(pointers, mask).to(tl.int32) << SHIFT & IN_HALF).to(tl.uint16)
    scale = as_float(load_stored(scales, mask).to(tl.uint32) << 23)
    if scales.shape[0] < pointers.shape[0]:
        scale = _for_each_element(scale)
    return halves.to(tl.float16, bitcast=True).to(tl.float32) * scale


@triton.jit
def store_int8(
    pointers: tl.tensor,
    scales: tl.tensor,
    value: tl.tensor,
    noise: tl.tensor,
    mask: tl.tensor,
    OPERAND: tl.constexpr,
    VARIANT: tl.constexpr,
) -> None:
    """Encodes and stores values, of which the first must start a block."""
    DROPPED: tl.constexpr = 23 - VARIANT.int8_formats[OPERAND][0]
    SIGNED: tl.constexpr = VARIANT.int8_formats[OPERAND][1]
    BINADES: tl.constexpr = VARIANT.int8_formats[OPERAND][2]
    LIMIT: tl.constexpr = VARIANT.int8_formats[OPERAND][3]
    COUNT: tl.constexpr = pointers.shape[0]
    bits = as_bits(value)
    magnitude = bits & 0x7FFFFFFF
    if mask is not None:
        magnitude = tl.where(mask, magnitude, 0)
    largest = tl.max(tl.reshape(magnitude, (COUNT // c.BLOCK, c.BLOCK)), axis=1)
    top = (tl.minimum(largest, LIMIT) + ((1 << DROPPED) - 1)) >> 23
    scale = tl.maximum(top + 16, c.SMALLEST_SCALE + BINADES) - BINADES

    base = _for_each_element((scale - 14) << 23)
    uniform = to_uniform(tl.minimum(magnitude, LIMIT), base)
    nudge = noise & ((1 << DROPPED) - 1) if SIGNED else noise >> (32 - DROPPED)
    codes = (uniform - base + nudge) >> DROPPED
    if SIGNED:
        codes |= (bits >> 24) & 0x80
        scale = tl.where(largest < 0x7F800000, scale, c.INFINITE_SCALE)
    else:
        codes = tl.maximum(codes, tl.minimum(magnitude, 1))
    tl.store(pointers, codes.to(tl.int8), mask)
    if scales.shape[0] < COUNT:
        tl.store(scales, scale.to(tl.uint8))
    else:
        tl.store(scales, _for_each_element(scale).to(tl.uint8), mask & (tl.arange(0, COUNT) % c.BLOCK == 0))
