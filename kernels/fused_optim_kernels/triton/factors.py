"""Works out NorMuon's and Hyperball's factors, in one launch each. eager/factors.py is the specification."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import SMALLEST_MOMENT, SMALLEST_NORM, StackScalars
from . import constants as c
from .launch import Kernel, compiled

_BLOCK = 512  # lines, or layers


@triton.jit
def _at_least(value: tl.tensor, floor: tl.tensor) -> tl.tensor:
    return tl.where(value < floor, floor, value)  # not `maximum`, which would drop a NaN


@triton.jit
def _own_scalars(step_scalars: tl.tensor, indices: tl.tensor, matrix: tl.tensor) -> tl.tensor:
    return step_scalars + tl.load(indices + matrix) * c.STEP_SCALARS


@triton.jit
def _added(first: tl.tensor, layers: tl.tensor, layer_size: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Adds up one number of every layer."""
    sums, done = tl.zeros((BLOCK,), tl.float64), tl.zeros((), tl.int64)
    while done < layers:
        layer = done + tl.arange(0, BLOCK)
        sums += tl.load(first + layer * layer_size, layer < layers, other=0)
        done += BLOCK
    return tl.sum(sums)


@triton.jit(do_not_specialize=["layers", "count", "lines"])
def _normuon_factors(
    step_scalars: tl.tensor,
    indices: tl.tensor,
    squares: tl.tensor,
    moment: tl.tensor,
    factors: tl.tensor,
    totals: tl.tensor,
    layers: tl.int64,
    count: tl.int64,
    lines: tl.int64,
    length: tl.float64,
    FLOOR: tl.constexpr,
    BLOCK: tl.constexpr,
    FINGERPRINT: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    matrix, line = program % count, program // count * BLOCK + tl.arange(0, BLOCK)
    scalars, at, inside = _own_scalars(step_scalars, indices, matrix), matrix * lines + line, line < lines
    sums, layer = tl.zeros((BLOCK,), tl.float64), tl.zeros((), tl.int64)
    while layer < layers:
        sums += tl.load(squares + layer * count * lines + at, inside, other=0)
        layer += 1
    old = tl.load(moment + at, inside, other=0)
    new = old + (sums / length - old) * tl.load(scalars + c.ONE_MINUS_BETA2)
    if tl.load(scalars + c.ACTIVE) != 0:
        tl.store(moment + at, tl.where(new < float("inf"), new, old), inside)
    new = _at_least(new, tl.full((), FLOOR, tl.float64))
    tl.store(factors + at, (1 / tl.sqrt(new)).to(factors.dtype.element_ty), inside)
    tl.store(totals + 2 * program, tl.sum(sums))
    tl.store(totals + 2 * program + 1, tl.sum(sums / new))


@triton.jit(do_not_specialize=["layers"])
def _normuon_rates(
    step_scalars: tl.tensor,
    indices: tl.tensor,
    totals: tl.tensor,
    rates: tl.tensor,
    layers: tl.int64,
    scale: tl.float64,
    FLOOR: tl.constexpr,
    BLOCK: tl.constexpr,
    FINGERPRINT: tl.constexpr,
) -> None:
    matrix, layer_size = tl.program_id(0), 2 * tl.num_programs(0)
    scalars = _own_scalars(step_scalars, indices, matrix)
    before = _added(totals + 2 * matrix, layers, layer_size, BLOCK)
    after = _added(totals + 2 * matrix + 1, layers, layer_size, BLOCK)
    ratio = before / _at_least(after, tl.full((), FLOOR, tl.float64))
    tl.store(rates + 2 * matrix, tl.load(scalars + c.DECAY))
    tl.store(
        rates + 2 * matrix + 1, tl.sqrt(ratio) * tl.load(scalars + c.LR) * tl.full((), scale, tl.float64)
    )


@triton.jit(do_not_specialize=["layers"])
def _hyperball_rates(
    step_scalars: tl.tensor,
    indices: tl.tensor,
    products: tl.tensor,
    radii: tl.tensor,
    roundings: tl.tensor,
    rates: tl.tensor,
    layers: tl.int64,
    FLOOR: tl.constexpr,
    BLOCK: tl.constexpr,
    FINGERPRINT: tl.constexpr,
) -> None:
    matrix, layer_size = tl.program_id(0), 3 * tl.num_programs(0)
    scalars, floor = _own_scalars(step_scalars, indices, matrix), tl.full((), FLOOR, tl.float64)
    weights = _added(products + 3 * matrix, layers, layer_size, BLOCK)
    product = _added(products + 3 * matrix + 1, layers, layer_size, BLOCK)
    directions = _added(products + 3 * matrix + 2, layers, layer_size, BLOCK)
    norm, saved = tl.sqrt(weights), tl.load(radii + matrix)
    is_other = (tl.abs(norm - saved) - tl.load(roundings + matrix) * saved) * norm > 0
    radius = tl.where(is_other, norm, saved)
    step = tl.load(scalars + c.LR) * radius / _at_least(tl.sqrt(directions), floor)
    keep = radius / tl.sqrt(_at_least(weights - step * 2 * product + step * step * directions, floor * floor))
    tl.debug_barrier()  # every warp has read the radius
    if tl.load(scalars + c.ACTIVE) != 0:
        tl.store(radii + matrix, tl.where(radius < float("inf"), radius, saved))
    tl.store(rates + 2 * matrix, keep)
    tl.store(rates + 2 * matrix + 1, step * keep)


_kernels: dict[tuple[Any, ...], Kernel] = {}


def _launch(function: Any, programs: int, stack: StackScalars, floor: float, *given: Any) -> None:
    """Launches a kernel of this module. Each tensor that it takes starts an allocation, and so is aligned."""
    arguments = stack.step_scalars, stack.params, *given, floor, _BLOCK, c.FINGERPRINT
    key = id(function), stack.real, stack.params.device
    if key not in _kernels:
        _kernels[key] = compiled(function, stack.params.device, arguments)
    _kernels[key](programs, *arguments)


def normuon_factors(
    stack: StackScalars, squares: Tensor, moment: Tensor, length: int
) -> tuple[Tensor, Tensor]:
    layers, count, lines = squares.shape
    blocks = triton.cdiv(lines, _BLOCK)
    factors = stack.scratch("factors", (count, lines), stack.real)
    totals = stack.scratch("totals", (blocks, count, 2), torch.float64)
    tensors, sizes = (squares, moment, factors, totals), (layers, count, lines, float(length))
    _launch(_normuon_factors, blocks * count, stack, SMALLEST_MOMENT, *tensors, *sizes)
    return factors, totals


def normuon_rates(stack: StackScalars, totals: Tensor, scale: float) -> Tensor:
    layers, count, _ = totals.shape
    rates = stack.scratch("rates", (count, 2), torch.float64)
    _launch(
        _normuon_rates, count, stack, torch.finfo(torch.float64).tiny, totals, rates, layers, float(scale)
    )
    return rates


def hyperball_rates(stack: StackScalars, products: Tensor, radius: Tensor, rounding: Tensor) -> Tensor:
    layers, count, _ = products.shape
    rates = stack.scratch("rates", (count, 2), torch.float64)
    _launch(_hyperball_rates, count, stack, SMALLEST_NORM, products, radius, rounding, rates, layers)
    return rates
