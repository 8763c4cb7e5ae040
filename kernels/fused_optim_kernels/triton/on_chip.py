"""Runs all of Newton-Schulz in one launch, for float16 matrices whose short axis fits in registers.

A program streams its matrix to find R, runs the Gram form on chip, and streams the matrix again to replace
it by QX. Where the registers allow, each square operand is split into two float16 halves. That gives tensor
cores nearly float32's precision, and the default schedule then needs no restart.
"""

from array import array

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import newton_schulz, restarts
from ..interface import Iteration
from ..restarts import Polynomial
from ..table import matrix_scale, upload
from .launch import bound, target_of
from .tiles import ALIGNMENT, UNIT

LARGEST_SIDE = 64
LONGEST_SIDE = 2**20  # which keeps offsets within 32 bits

_SPLIT_EPS = 2.0**-19  # two halves have 22 bits, and tensor cores truncate their sums
_CHUNK_ELEMENTS = 4096
_SCALE = tl.constexpr(matrix_scale(torch.float16))
_SMALLEST_NORM = tl.constexpr(newton_schulz.SMALLEST_RESCALE**2)
_RUN_WORDS = tl.constexpr(2)
_STEP_WORDS = tl.constexpr(5)


@triton.jit
def _halves(matrix: tl.tensor) -> tl.tuple:
    high = matrix.to(tl.float16)
    return high, (matrix - high.to(tl.float32)).to(tl.float16)


@triton.jit
def _times(left: tl.tensor, right: tl.tensor, SPLIT: tl.constexpr) -> tl.tensor:
    left_high, left_low = _halves(left)
    right_high, right_low = _halves(right)
    if SPLIT:
        return tl.dot(left_high, right_high, tl.dot(left_high, right_low, tl.dot(left_low, right_high)))
    else:
        return tl.dot(left_high, right_high)


@triton.jit
def _chunk(
    x: tl.tensor,
    done: tl.tensor,
    side: tl.tensor,
    length: tl.tensor,
    TALL: tl.constexpr,
    SIDE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tuple:
    """Returns the addresses of a stretch of the long axis, and their mask."""
    short, long = tl.arange(0, SIDE), done + tl.arange(0, CHUNK)
    if TALL:
        rows, columns, height, width = long[:, None], short[None, :], length, side
    else:
        rows, columns, height, width = short[:, None], long[None, :], side, length
    return x + (rows * width + columns), (rows < height) & (columns < width)


@triton.jit
def _run_factor(
    r: tl.tensor,
    steps: tl.tensor,
    count: tl.tensor,
    DEGREE_9: tl.constexpr,
    SPLIT: tl.constexpr,
    SIDE: tl.constexpr,
) -> tl.tensor:
    """Returns Q, the product of the factors of `count` steps. R is scaled as X is."""
    along = tl.arange(0, SIDE)
    q = (along[:, None] == along[None, :]).to(tl.float32)
    if not SPLIT:
        q, r = q.to(tl.float16), r.to(tl.float16)  # large terms cancel only if all have the same R
    for _ in tl.range(count, num_stages=1, disable_licm=True):
        root = r
        if DEGREE_9:
            root = _times(r, r, SPLIT) * (1 / _SCALE) + tl.load(steps + 3) * r
            root += tl.where(along[:, None] == along[None, :], _SCALE * tl.load(steps + 4), 0.0)
        factor = _times(root, root, SPLIT) * (tl.load(steps + 2) * (1 / (_SCALE * _SCALE)))
        factor += r * (tl.load(steps + 1) * (1 / _SCALE))
        factor += tl.where(along[:, None] == along[None, :], tl.load(steps), 0.0)
        q = _times(factor, q, SPLIT).to(q.dtype)
        r = _times(_times(factor, r, SPLIT), tl.trans(factor), SPLIT).to(r.dtype)
        steps += _STEP_WORDS
    return q


@triton.jit(do_not_specialize=["gains", "runs", "side_units", "length_units"])
def _iterate(
    x: tl.tensor,
    schedule: tl.tensor,
    gains: tl.tensor,
    runs: tl.int32,
    side_units: tl.int32,
    length_units: tl.int32,
    DEGREE_9: tl.constexpr,
    SPLIT: tl.constexpr,
    TALL: tl.constexpr,
    SIDE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    side, length = side_units * UNIT, length_units * UNIT
    x += tl.program_id(0).to(tl.int64) * side * length
    # Addresses that were hoisted out of this loop would fill the registers.
    for run in tl.range(runs, num_stages=1, disable_licm=True):
        r = tl.zeros((SIDE, SIDE), tl.float32)
        for done in range(0, length, CHUNK):
            pointers, mask = _chunk(x, done, side, length, TALL, SIDE, CHUNK)
            chunk = tl.load(pointers, mask, other=0)
            part = tl.dot(tl.trans(chunk), chunk) if TALL else tl.dot(chunk, tl.trans(chunk))
            r += part * (1 / _SCALE)  # scaled here, which keeps the long sum from tensor cores' truncation

        count, shrinkage, along = tl.load(schedule).to(tl.int32), tl.load(schedule + 1), tl.arange(0, SIDE)
        gain = tl.load(gains + tl.program_id(0), run == 0, other=1.0)
        if DEGREE_9:
            norm = tl.maximum(tl.sqrt_rn(tl.sum(r * r)) * (gain * gain * (1 / _SCALE)), _SMALLEST_NORM)
            gain = tl.where(run == 0, tl.div_rn(gain, tl.sqrt_rn(norm)), gain)
        r *= gain * gain * tl.where(along[:, None] == along[None, :], 1.0, 1 - shrinkage)
        q = gain * _run_factor(r, schedule + _RUN_WORDS, count, DEGREE_9, SPLIT, SIDE)
        high, low = _halves(tl.trans(q) if TALL else q)
        schedule += _RUN_WORDS + count * _STEP_WORDS

        for done in range(0, length, CHUNK):
            pointers, mask = _chunk(x, done, side, length, TALL, SIDE, CHUNK)
            chunk = tl.load(pointers, mask, other=0)
            if TALL:
                result = tl.dot(chunk, high, tl.dot(chunk, low))
            else:
                result = tl.dot(high, chunk, tl.dot(low, chunk))
            tl.store(pointers, result.to(tl.float16), mask)
        tl.debug_barrier()  # other threads load these elements in the next run


def _step_words(step: Polynomial) -> tuple[float, ...]:
    """Returns (a, b, c, p, h) for the factor aI + bR + cY². Y is R, or in degree 9 is R² + pR + hI."""
    if len(step) == 3:
        return (*step, 0, 0)
    p, h, v, k = restarts.completed_square(step)
    return step[0] + k, v, step[4], p, h


def _splits(tile: int, device: torch.device) -> bool:
    """Returns whether each square operand is split into two float16 halves."""
    # At 64, the halves overflow sm_80's registers, and on Triton 3.6 also sm_100's tensor memory.
    return tile < LARGEST_SIDE or target_of(device).capability == 90


def iteration(x: Tensor, steps: tuple[Polynomial, ...], gains: Tensor) -> Iteration:
    """Binds the iteration, which first multiplies each matrix by its gain."""
    count, rows, columns = x.shape
    side, length = sorted((rows, columns))
    tile = triton.next_power_of_2(side)
    splits = _splits(tile, x.device)
    if splits:
        eps, runs = _SPLIT_EPS, restarts.longest_runs(steps, _SPLIT_EPS)
    else:
        eps, runs = torch.finfo(x.dtype).eps, newton_schulz.runs_of(steps, rows, columns, x.dtype)
    words = array("f")
    for run in runs:
        words.extend([len(run), newton_schulz.shrinkage(run, eps)])
        words.extend(word for step in run for word in _step_words(step))
    arguments = (
        *(
            x,
            upload(words, torch.float32, x.device).float(),
            gains,
            len(runs),
            side // ALIGNMENT,
            length // ALIGNMENT,
        ),
        *(newton_schulz.is_degree_9(steps), splits, rows > columns, tile, _CHUNK_ELEMENTS // tile),
    )
    return Iteration(bound(_iterate, x.device, count, arguments, registers=255, num_warps=4, num_stages=3), x)
