"""Converts to and from the 8-bit formats of int8_formats.py."""

import torch
from torch import Tensor

from ..int8_formats import BLOCK, INFINITE_SCALE, SMALLEST_SCALE, Int8Format
from .noise import to_uniform

_SLAB = BLOCK << 13  # elements at a time, so that the temporaries stay in cache
_INF_BITS = 0x7F800000


def decode(codes: Tensor, scales: Tensor, format: Int8Format) -> Tensor:
    """Returns the values of `codes`. `scales` has one scale for each element."""
    shift = 10 - format.mantissa_bits
    halves = codes.short() << shift & (0x7F << shift | -0x8000 if format.signed else 0xFF << shift)
    return halves.view(torch.float16) * (scales.int() << 23).view(torch.float32)


def encode(values: Tensor, noise: Tensor | None, format: Int8Format) -> tuple[Tensor, Tensor]:
    """Returns the codes and scales of a vector whose first element starts a block.

    A first moment is rounded by the low bits of `noise`, and a second by the high ones.
    """
    count, dropped = len(values), 23 - format.mantissa_bits
    bits = values.float().view(torch.int32)
    magnitude = torch.nn.functional.pad(bits & 0x7FFFFFFF, (0, -count % BLOCK)).view(-1, BLOCK)
    largest = magnitude.amax(1, keepdim=True)

    # The block's top binade holds its largest value, even if that is rounded up.
    top = (largest.clamp(max=format.limit) + (1 << dropped) - 1) >> 23
    scales = (top + 16 - format.binades).clamp(min=SMALLEST_SCALE)
    base = (scales - 14) << 23  # the smallest normal value, which in float16 is 2^-14
    uniform = to_uniform(magnitude.clamp(max=format.limit).view(torch.float32), base.view(torch.float32))
    codes = (uniform.view(torch.int32) - base).view(-1)[:count]
    nudge = 1 << (dropped - 1) if noise is None else noise >> (0 if format.signed else 32 - dropped)
    codes = (codes + (nudge & ((1 << dropped) - 1))) >> dropped
    if format.signed:
        codes |= bits >> 24 & 0x80
        scales = torch.where(largest < _INF_BITS, scales, INFINITE_SCALE)
    else:
        # A second moment that became zero would leave the first to be divided by eps.
        codes = torch.maximum(codes, (bits & 0x7FFFFFFF).clamp(max=1))
    return codes.to(torch.int8), scales.view(-1).to(torch.uint8)


def decode_into(values: Tensor, codes: Tensor, scales: Tensor, format: Int8Format) -> None:
    """Decodes a whole tensor into `values`, which must be contiguous."""
    slabs = values.view(-1).split(_SLAB), codes.view(-1).split(_SLAB), scales.split(_SLAB // BLOCK)
    for slab, its_codes, its_scales in zip(*slabs):
        slab.copy_(decode(its_codes, its_scales.repeat_interleave(BLOCK)[: len(slab)], format))


def encode_into(codes: Tensor, scales: Tensor, values: Tensor, format: Int8Format) -> None:
    """Encodes a whole tensor, rounding to nearest. What `decode_into` gave comes back unchanged."""
    slabs = values.reshape(-1).split(_SLAB), codes.view(-1).split(_SLAB), scales.split(_SLAB // BLOCK)
    for slab, *targets in zip(*slabs):
        for target, found in zip(targets, encode(slab.to(codes.device), None, format)):
            target.copy_(found)
