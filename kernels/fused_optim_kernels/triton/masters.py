"""Loads and stores a weight, with its master if it has one. eager/masters.py is the specification."""

import triton
import triton.language as tl

from . import constants as c
from .floats import as_bits, as_float, decode, encode, load, load_stored, store, without_payload
from .noise import round_stochastically


@triton.jit
def _rounded(master: tl.tensor, STORED: tl.constexpr) -> tl.tensor:
    if tl.uint16 == STORED:
        return ((master + 0x8000) >> 16).to(tl.uint16)
    else:
        return as_float(master).to(STORED)


@triton.jit
def load_weight(at: tl.tuple, mask: tl.tensor, VARIANT: tl.constexpr) -> tl.tensor:
    REAL: tl.constexpr = tl.dtype(VARIANT.real)
    if VARIANT.used[c.MASTER]:
        weight, stored = load(at[c.PARAM], mask, tl.float32), load_stored(at[c.MASTER], mask)
        if stored.dtype == tl.int16:
            master = as_float(as_bits(weight) + stored.to(tl.int32).to(tl.uint32, bitcast=True))
            fits = master == master
        else:
            master = stored
            fits = decode(_rounded(as_bits(master), at[c.PARAM].dtype.element_ty), tl.float32) == weight
        return tl.where(fits, master, weight).to(REAL)
    else:
        return load(at[c.PARAM], mask, REAL)


@triton.jit
def store_weight(
    at: tl.tuple,
    value: tl.tensor,
    noise: tl.tensor,
    ema_rest: tl.tensor,
    mask: tl.tensor,
    VARIANT: tl.constexpr,
) -> tl.tensor:
    """Returns the weight as it is stored, from which it also updates any average. `noise` is the weight's."""
    STORED: tl.constexpr = at[c.PARAM].dtype.element_ty
    if VARIANT.used[c.AVERAGE]:
        average = load(at[c.AVERAGE], mask, value.dtype)
    if VARIANT.used[c.MASTER]:
        master = without_payload(value)
        if at[c.MASTER].dtype.element_ty == tl.int16:
            tl.store(at[c.MASTER], master.to(tl.int16), mask)
        else:
            tl.store(at[c.MASTER], as_float(master), mask)
        tl.store(at[c.PARAM], _rounded(master, STORED), mask)
        stored = as_float(master)
    else:
        stored = round_stochastically(value, noise, STORED) if VARIANT.stochastic else encode(value, STORED)
        tl.store(at[c.PARAM], stored, mask)
    weight = decode(stored, value.dtype)
    if VARIANT.used[c.AVERAGE]:
        store(at[c.AVERAGE], average + (weight - average) * ema_rest, mask)
    return weight
