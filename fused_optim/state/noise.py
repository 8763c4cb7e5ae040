"""Chooses the first value of the RNG counter, from which rounding noise is drawn."""

import zlib
from collections.abc import Container, Sequence

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from fused_optim_kernels.eager.noise import random_bits

from ..tensors import dtensor, frameworks
from .precision import HALF_DTYPES, Precision

_SAMPLES = 2**16
_RANGE = 2**22  # float32 counts exactly far beyond it


def fingerprint(weights: Sequence[Tensor]) -> Tensor:
    """Returns a hash of some 16-bit tensors of one device, on that device, from a sample of their values."""
    stride = sum(weight.numel() for weight in weights) // _SAMPLES | 1
    bits = torch.cat([weight.detach().flatten()[::stride].view(torch.int16) for weight in weights])
    return (random_bits(0, bits.new_zeros(()), 0, bits.shape) * bits).sum(dtype=torch.int32) % _RANGE


def first_rng_counter(steps: Tensor, params: Sequence[Tensor], precision: Precision) -> Tensor:
    """Returns the RNG counter of an optimizer that has none. `steps` are its step counts.

    An optimizer that is built anew gets other noise from other gradients. But gradients can repeat exactly,
    as the zeros of unused embeddings do, so it also starts from a hash of the weights. Only a lone process
    does that: ranks with different weights may still share some, which they must round alike.
    """
    taken = steps.max()
    if not precision.is_stochastic or frameworks.is_distributed():
        return taken
    trained = (dtensor.local(param) for param in params if param.requires_grad and not is_lazy(param))
    halves = (weight for weight in trained if weight.dtype in HALF_DTYPES and not weight.is_meta)
    weights = [weight for weight in halves if weight.untyped_storage().nbytes()]
    if not weights:
        return taken
    start = fingerprint([weight for weight in weights if weight.device == weights[0].device])
    return torch.where(taken > 0, taken, start.to(taken))


def noise_id_of(number: int, name: str, late: Container[str], salt: int) -> int:
    """Returns what sets a parameter's noise apart. `number` counts those that were there from the start."""
    return ((zlib.crc32(name.encode()) if name in late else number) + salt) % 2**32
