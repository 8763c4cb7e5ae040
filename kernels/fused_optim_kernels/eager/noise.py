"""Rounds stochastically, by a counter. Every backend draws the same bits for the same element and step.

A full hash of the segment and the RNG counter gives a key, and element i draws scramble(key + i·GOLDEN). That
is a bijection of the key, so each element's noise is uniform and independent from step to step. The one
cheap round only has to hide the pattern along the segment.
"""

import torch
from torch import Tensor

_GOLDEN = 0x9E3779B1 - 2**32


def _scramble(x: Tensor) -> Tensor:
    return (x ^ (x >> 15 & 0x1FFFF)) * (0x846CA68B - 2**32)  # the mask makes int32's shift unsigned


def _mix(x: Tensor) -> Tensor:
    """This is Chris Wellons's "lowbias32" hash."""
    x = _scramble((x ^ (x >> 16 & 0xFFFF)) * 0x7FEB352D)
    return x ^ (x >> 16 & 0xFFFF)


def random_bits(noise_id: int, clock: Tensor, position: int, shape: torch.Size) -> Tensor:
    """Returns 32 bits for each element of `shape`. The first element is at `position` in its segment."""
    key = _mix(_mix(torch.full((), noise_id, device=clock.device).int()) + clock.long().int())
    counter = torch.arange(position, position + shape.numel(), device=clock.device).int()
    return _scramble(counter * _GOLDEN + key).view(shape)


def weight_noise(noise: Tensor, salt: Tensor) -> Tensor:
    """Returns the 16 bits that round a weight, which are independent of those that round either moment.

    `salt` is the element's gradient or direction. It gives other noise to an optimizer that is built anew,
    and the same to replicas. Only its top half counts, so runs that differ in their last bits draw alike.
    """
    return noise ^ noise >> 16 ^ (salt.float().view(torch.int32) >> 16) * _GOLDEN


def to_uniform(magnitude: Tensor, smallest_normal: Tensor | float) -> Tensor:
    """Moves a low-precision format's subnormals into a binade of their own, and doubles its normal values.

    The format is then float32 without its low bits, throughout its range.
    """
    return magnitude + magnitude.clamp(min=smallest_normal)


def round_stochastically(value: Tensor, noise: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds to 16 bits: away from zero as often as the dropped bits say, by the low 16 bits of `noise`."""
    value, noise = value.float(), noise & 0xFFFF
    if dtype == torch.bfloat16:
        result = ((value.view(torch.int32) + noise) & ~0xFFFF).view(torch.float32)
    else:
        bits = (to_uniform(value.abs(), 2.0**-14).view(torch.int32) + (noise >> 3)) & ~0x1FFF
        uniform = bits.view(torch.float32)
        result = torch.minimum(uniform * 0.5, uniform - 2.0**-14).copysign(value)
    return torch.where(value.isnan(), value, result).to(dtype)
