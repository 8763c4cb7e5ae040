"""Rounds stochastically, by a counter. eager/noise.py is the specification."""

import triton
import triton.language as tl

from .floats import as_bits, as_float, to_bfloat16, without_payload


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    return (x ^ (x >> 15)) * 0x846CA68B


@triton.jit
def mix(x: tl.tensor) -> tl.tensor:
    x = _scramble((x ^ (x >> 16)) * 0x7FEB352D)
    return x ^ (x >> 16)


@triton.jit
def random_bits(key: tl.tensor, position: tl.tensor) -> tl.tensor:
    return _scramble(position.to(tl.uint32) * 0x9E3779B1 + key)


@triton.jit
def weight_noise(noise: tl.tensor, salt: tl.tensor) -> tl.tensor:
    return noise ^ (noise >> 16) ^ ((as_bits(salt) >> 16) * 0x9E3779B1)


@triton.jit
def to_uniform(magnitude: tl.tensor, smallest_normal: tl.tensor) -> tl.tensor:
    """Does what `to_uniform` in eager/noise.py does, but on float32's bits."""
    return as_bits(as_float(magnitude) + as_float(tl.maximum(magnitude, smallest_normal)))


@triton.jit
def round_stochastically(value: tl.tensor, noise: tl.tensor, STORED: tl.constexpr) -> tl.tensor:
    """Rounds by the low 16 bits of `noise`. A type of more than 16 bits is rounded to nearest."""
    if tl.uint16 == STORED:
        return to_bfloat16(value, noise & 0xFFFF)
    elif tl.float16 == STORED:
        bits, smallest_normal = without_payload(value), tl.full((), 113 << 23, tl.uint32)
        uniform = (to_uniform(bits & 0x7FFFFFFF, smallest_normal) + ((noise & 0xFFFF) >> 3)) >> 13 << 13
        halved, lowered = as_float(uniform) * 0.5, as_float(uniform) - as_float(smallest_normal)
        magnitude = tl.where(halved < lowered, halved, lowered)  # not `minimum`, which would drop a NaN
        return as_float(as_bits(magnitude) | bits >> 31 << 31).to(STORED)
    else:
        return value.to(STORED)
