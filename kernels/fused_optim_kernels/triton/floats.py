"""Converts between a storage format and the type that does the arithmetic, in loads and stores.

In the elementwise passes, bfloat16 travels as uint16 and is converted with integer operations. Triton's
interpreter truncates where a GPU rounds, and this way both run the same code.
"""

import torch
import triton
import triton.language as tl

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))

STORED_AS = {
    **{torch.float64: "fp64", torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "uint16"},
    **{torch.int16: "int16", torch.int8: "int8"},  # remainders, and 8-bit moments
}


@triton.jit
def as_bits(value: tl.tensor) -> tl.tensor:
    return value.to(tl.float32).to(tl.uint32, bitcast=True)


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def without_payload(value: tl.tensor) -> tl.tensor:
    """Returns the bits, with one fixed NaN. A GPU's NaN has all bits set, so rounding would flip its sign."""
    return tl.where(value == value, as_bits(value), 0x7FC00000)


@triton.jit
def to_bfloat16(value: tl.tensor, nudge: tl.tensor) -> tl.tensor:
    """Adds `nudge` (below 2^16) to the bits that bfloat16 drops, and then drops them."""
    return ((without_payload(value) + nudge) >> 16).to(tl.uint16)


@triton.jit
def decode(stored: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    if stored.dtype == tl.uint16:
        return as_float(stored.to(tl.uint32) << 16).to(REAL)
    else:
        return stored.to(REAL)


@triton.jit
def encode(value: tl.tensor, STORED: tl.constexpr) -> tl.tensor:
    """Rounds to nearest, ties to even."""
    if tl.uint16 == STORED:
        return to_bfloat16(value, ((as_bits(value) >> 16) & 1) + 0x7FFF)
    else:
        return value.to(STORED)


@triton.jit
def load_stored(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if mask is None:
        return tl.load(pointers)
    else:
        return tl.load(pointers, mask, other=0)


@triton.jit
def load(pointers: tl.tensor, mask: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    return decode(load_stored(pointers, mask), REAL)


@triton.jit
def store(pointers: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, encode(value, pointers.dtype.element_ty), mask)
