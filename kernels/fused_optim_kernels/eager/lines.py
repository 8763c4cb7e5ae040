"""Runs the passes over rows and columns, which line_table.py describes."""

import math

import torch
from torch import Tensor

from ..interface import StepScalar as C
from ..interface import guard_limit
from ..line_table import LINE_EPS, LineOperands, LinePass, LineTable
from ..table import Norm, Operand, Operands, Tracking, matrix_scale
from .passes import adam_direction, descend, gradient, muon_direction, update_adams_moments, update_momentum
from .walk import Slab, slabs

TILE = (2**62, 2**62)  # slabs bound the temporaries


def _direction(slab: Slab) -> Tensor:
    if Operand.MATRIX in slab.views:
        return slab.load(Operand.MATRIX) / matrix_scale(slab.views[Operand.MATRIX].dtype)
    if Operand.STATE1 in slab.views:
        second = slab.load(Operand.STATE2 if Operand.STATE2 in slab.views else Operand.STATE1)
        return adam_direction(slab, slab.load(Operand.STATE0), second)
    return muon_direction(slab, gradient(slab))


def _update_moments(slab: Slab) -> None:
    if slab.operands.tracking == Tracking.EVERYTHING:
        slab.add_squares(Norm.GRADIENT, slab.views[Operand.GRAD])
    if Operand.STATE1 in slab.views:
        update_adams_moments(slab, gradient(slab))
    else:
        update_momentum(slab)


def update_lines(
    kind: LinePass, table: LineTable, operands: Operands, lines: LineOperands, matrices: Tensor | None
) -> None:
    if operands.tracking and kind == LinePass.APPLY:
        table.norm_sums[Norm.UPDATE :].zero_()
    if lines.updates_moments:
        table.norm_sums[Norm.GRADIENT].zero_()
    for slab in slabs(table, operands, matrices):
        if lines.updates_moments:
            _update_moments(slab)
        place, (height, width) = table.places[slab.index], slab.views[Operand.PARAM].shape
        first = place.outer_start + slab.start * place.outer_step
        outer = slice(first, first + height * place.outer_step, place.outer_step)
        inner = slice(place.inner_start, place.inner_start + width * place.inner_step, place.inner_step)
        update = (
            _direction(slab) * lines.outer_factors.view(-1, 1)[outer] * lines.inner_factors.view(-1)[inner]
        )
        if not lines.updates_moments:
            update = torch.where(slab.k[C.IS_NONFINITE] != 0, math.nan, update)
        if kind == LinePass.APPLY:
            keep, step = lines.numbers[place.matrix].to(slab.dtype)
            is_sound = slab.guard((update * step).abs() < guard_limit(slab.dtype), blames_gradient=False)
            descend(slab, update, keep, step, update, is_sound)
            continue
        update, layers = update.to(lines.numbers.dtype), lines.numbers.flatten(1)
        if kind == LinePass.SUM_BOTH:
            assert lines.line_sums is not None
            along = lines.line_sums.view(-1)[outer].copy_(update.square().sum(1))
            update = update / (along.sqrt() + LINE_EPS)[:, None]
        if kind == LinePass.SUM_ALONG:
            out, sums = layers[place.along_layer, outer], update.square().sum(1)
        elif kind in (LinePass.SUM_ACROSS, LinePass.SUM_BOTH):
            out, sums = layers[place.across_layer, inner], update.square().sum(0)
        else:
            weight, out = (
                slab.load_weight().to(update.dtype),
                lines.numbers[place.products_layer, place.matrix],
            )
            sums = torch.stack(
                [(a * b).sum() for a, b in ((weight, weight), (weight, update), (update, update))]
            )
        out += torch.where(slab.k[C.ACTIVE] != 0, sums, 0)
