"""Works out NorMuon's and Hyperball's factors from a stack's sums, in place and in its scratch memory."""

import torch
from torch import Tensor

from ..interface import SMALLEST_MOMENT, SMALLEST_NORM, STEP_WIDTH, StackScalars
from ..interface import StepScalar as C


def _wide(stack: StackScalars, name: str, *shape: int) -> Tensor:
    return stack.scratch(name, shape, stack.step_scalars.dtype)


def _scalars(stack: StackScalars) -> Tensor:
    """Returns a column of the matrices' values for each `StepScalar`."""
    rows = _wide(stack, "scalars", len(stack.params), STEP_WIDTH)
    return torch.index_select(stack.step_scalars, 0, stack.params, out=rows).T[..., None]


def _added(stack: StackScalars, layers: Tensor) -> Tensor:
    return torch.sum(layers, 0, out=_wide(stack, "added", *layers.shape[1:]))


def _update_state(stack: StackScalars, state: Tensor, values: Tensor, is_active: Tensor) -> None:
    # For an idle matrix the limit is NaN, which nothing is below.
    limit = torch.mul(is_active, torch.inf, out=_wide(stack, "limit", *is_active.shape))
    is_taken = torch.lt(values, limit, out=stack.scratch("is taken", tuple(values.shape), torch.bool))
    torch.where(is_taken, values, state, out=state)


def normuon_factors(
    stack: StackScalars, squares: Tensor, moment: Tensor, length: int
) -> tuple[Tensor, Tensor]:
    k, squares = _scalars(stack), _added(stack, squares)
    new, spare = _wide(stack, "lines", 2, *squares.shape)
    torch.lerp(moment, torch.div(squares, length, out=spare), k[C.ONE_MINUS_BETA2], out=new)
    _update_state(stack, moment, new, k[C.ACTIVE])
    new.clamp_(min=SMALLEST_MOMENT)
    totals = _wide(stack, "totals", 1, len(squares), 2)
    torch.sum(squares, 1, out=totals[0, :, 0])
    torch.sum(torch.div(squares, new, out=spare), 1, out=totals[0, :, 1])
    return stack.scratch("factors", tuple(new.shape), stack.real).copy_(new.rsqrt_()), totals


def normuon_rates(stack: StackScalars, totals: Tensor, scale: float) -> Tensor:
    k, (before, after) = _scalars(stack), _added(stack, totals).T[..., None]
    step = before.div_(after.clamp_(min=torch.finfo(after.dtype).tiny)).sqrt_().mul_(k[C.LR]).mul_(scale)
    return torch.cat([k[C.DECAY], step], 1, out=_wide(stack, "rates", len(step), 2))


def hyperball_rates(stack: StackScalars, products: Tensor, radius: Tensor, rounding: Tensor) -> Tensor:
    k, (weights, product, directions) = _scalars(stack), _added(stack, products).T[..., None]
    new, step, spare = _wide(stack, "ball", 3, *weights.shape)
    # Each step leaves the norm at the radius, so a matrix that is far from it has been given other values.
    norm = torch.sqrt(weights, out=spare)
    excess = torch.sub(norm, radius, out=step).abs_().addcmul_(rounding, radius, value=-1)
    is_other = torch.gt(excess.mul_(norm), 0, out=stack.scratch("is other", tuple(new.shape), torch.bool))
    torch.where(is_other, norm, radius, out=new)
    _update_state(stack, radius, new, k[C.ACTIVE])
    torch.mul(k[C.LR], new, out=step).div_(torch.sqrt(directions, out=spare).clamp_(min=SMALLEST_NORM))
    moved = weights.sub_(torch.mul(step, 2, out=spare).mul_(product))
    moved.add_(torch.mul(step, step, out=spare).mul_(directions))
    keep = torch.div(new, moved.clamp_(min=SMALLEST_NORM**2).sqrt_(), out=spare)
    return torch.cat([keep, step.mul_(keep)], 1, out=_wide(stack, "rates", len(keep), 2))
