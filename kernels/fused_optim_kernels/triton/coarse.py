"""Packs matrices in the pass that updates their momenta, before their norms are known.

A matrix is multiplied by a coarse scale: the next power of 8 above the factor that would normalise it. The
rest of that factor, its gain, goes into Newton-Schulz's products. A norm seldom leaves its power of 8, so the
pass uses the last step's scale. A matrix whose scale turns out to be another is packed again. So the result
depends on this step's values alone, and the guess decides only the speed.
"""

import functools
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import Iteration, Launch, Pass
from ..table import Operands, Table, matrix_scale
from . import constants as c
from . import walk
from .launch import Kernel, compiled
from .walk import ALREADY_PACKED, sum_of_segment

# A float16 matrix then has a norm below 2¹³, which the steps can raise fivefold without an overflow.
_BINADES = tl.constexpr(3)
_MANTISSA_BITS = tl.constexpr(52)


@triton.jit
def _next_power(value: tl.tensor) -> tl.tensor:
    """Rounds a float64 up to a power of 8. Its exponent's bias, 1023, is a multiple of `_BINADES`."""
    exponent = ((value.to(tl.int64, bitcast=True) - 1) >> _MANTISSA_BITS) + 1
    return (tl.cdiv(exponent, _BINADES) * _BINADES << _MANTISSA_BITS).to(tl.float64, bitcast=True)


@triton.jit
def _settle_scales(
    segments: tl.tensor,
    chunk_sums: tl.tensor,
    step_scalars: tl.tensor,
    segment_sums: tl.tensor,
    guesses: tl.tensor,
    repacks: tl.tensor,
    gains: tl.tensor,
    matrix_scale: tl.float32,
    BLOCK: tl.constexpr,
    FINGERPRINT: tl.constexpr,
) -> None:
    matrix = tl.program_id(0)
    segment = segments + matrix.to(tl.int64) * c.SEGMENT_WORDS
    step_scalars += tl.load(segment + c.PARAM_INDEX) * c.STEP_SCALARS
    total, guess = sum_of_segment(segment, chunk_sums, BLOCK), tl.load(guesses + matrix)
    is_packed = (tl.load(step_scalars + c.ACTIVE) != 0) & (total < float("inf"))
    norm = tl.where(is_packed, tl.maximum(tl.sqrt(total), tl.load(step_scalars + c.EPS)), 1.0)
    exact = matrix_scale / norm
    scale = _next_power(exact)
    gain = exact / scale
    tl.debug_barrier()  # every warp has read the guess
    tl.store(segment_sums + matrix, total)
    tl.store(guesses + matrix, scale, is_packed)
    # PACK zeroes a matrix that is idle, or whose scale is not finite.
    tl.store(repacks + matrix, tl.where(is_packed, tl.where(scale == guess, ALREADY_PACKED, scale), total))
    tl.store(gains + matrix, (gain * gain).to(tl.float32))
    tl.store(gains + tl.num_programs(0) + matrix, gain.to(tl.float32))


@functools.cache
def _settle_kernel(device: torch.device) -> Kernel:
    tensors = torch.int64, *[torch.float64] * 5, torch.float32
    return compiled(_settle_scales, device, (*tensors, 1.0, walk.SUM_BLOCK, c.FINGERPRINT))


def new_gains(slots: Tensor) -> Tensor:
    """Returns room for each matrix's gain squared, and in the second row for the gain itself."""
    return slots.new_empty(2, len(slots), dtype=torch.float32)


def with_packing(iteration: Iteration, slots: Tensor, gains: Tensor) -> Iteration:
    """Completes an iteration that multiplies its input by `gains`."""

    def run_normalised() -> None:
        gains.fill_(1)
        iteration.run()

    return Iteration(run_normalised, iteration.result, functools.partial(_bind, iteration.run, slots, gains))


def _bind(iterate: Launch, slots: Tensor, gains: Tensor, table: Table) -> Callable[[Operands], None]:
    guesses, repacks = torch.zeros_like(table.segment_sums), torch.empty_like(table.segment_sums)
    settle, count, scale = _settle_kernel(table.device), len(table.segments), matrix_scale(slots.dtype)

    def run(operands: Operands) -> None:
        walk.run_chunks(Pass.MOMENTUM_AND_NORM, table, operands, slots, guesses)
        tensors = table.records, table.chunk_sums, operands.step_scalars, table.segment_sums
        settle(count, *tensors, guesses, repacks, gains, scale, walk.SUM_BLOCK, c.FINGERPRINT)
        walk.run_chunks(Pass.PACK, table, operands, slots, repacks)
        iterate()

    return run
