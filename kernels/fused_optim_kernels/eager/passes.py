"""Defines the arithmetic of each pass."""

import math

import torch
from torch import Tensor

from ..interface import MOMENTS, OPERANDS_OF, UPDATES_MOMENTS, Pass, guard_limit, unknown_pass
from ..interface import StepScalar as C
from ..table import Norm, Operand, Operands, Table, Tracking, matrix_scale
from . import rules
from .walk import Slab, slabs, view_of

_, GRAD, STATE0, STATE1, STATE2, MATRIX, _, _ = Operand


def gradient(slab: Slab) -> Tensor:
    return slab.load(GRAD) * slab.k[C.GRAD_SCALE]


def _averaged(slab: Slab, grad: Tensor) -> Tensor:
    return slab.load(STATE0) * slab.k[C.BETA1] + grad * slab.k[C.ONE_MINUS_BETA1]


def muon_direction(slab: Slab, grad: Tensor) -> Tensor:
    return torch.where(slab.k[C.NESTEROV] != 0, _averaged(slab, grad), slab.load(STATE0))


def descend(
    slab: Slab, update: Tensor, decay: Tensor, step_size: Tensor, salt: Tensor, is_sound: Tensor
) -> None:
    weight = slab.load_weight()
    if slab.operands.tracking:
        weight = weight.clone()  # it may be the parameter itself
    is_spared = (slab.k[C.CAUTIOUS] != 0) & (weight * update < 0)
    moved = torch.where(is_spared, weight, weight * decay) - update * step_size
    slab.store_weight(torch.where(is_sound, moved, weight), salt)
    if slab.operands.tracking:
        stored = slab.load_weight()
        slab.add_squares(Norm.UPDATE, stored - weight)
        slab.add_squares(Norm.WEIGHT, stored)


def _descend(slab: Slab, update: Tensor, gain: float, salt: Tensor, is_sound: Tensor) -> None:
    descend(slab, update, slab.k[C.DECAY], (slab.wide[C.STEP_SIZE] * gain).to(slab.dtype), salt, is_sound)


def adam_direction(slab: Slab, first: Tensor, second: Tensor) -> Tensor:
    return first / (second.sqrt() * slab.k[C.ROOT_DEBIAS2] + slab.k[C.EPS])


def update_adams_moments(slab: Slab, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the two moments that the direction takes, unrounded, and which elements were updated."""
    k = slab.k
    second = slab.load(STATE1) * k[C.BETA2] + grad * k[C.ONE_MINUS_BETA2] * grad
    is_sound = slab.guard(second < guard_limit(slab.dtype))  # a finite gradient's square may overflow too
    first = torch.where(is_sound, _averaged(slab, grad), slab.load(STATE0))
    second = torch.where(is_sound, second, slab.load(STATE1))
    slab.store_state(STATE0, first)
    slab.store_state(STATE1, second)
    if STATE2 in slab.views:
        second = torch.maximum(slab.load(STATE2), second)
        slab.store_state(STATE2, second)
    return first, second, is_sound


def _adamw(slab: Slab) -> None:
    grad = gradient(slab)
    first, second, is_sound = update_adams_moments(slab, grad)
    _descend(slab, adam_direction(slab, first, second), slab.segment.gain, grad, is_sound)


def update_momentum(slab: Slab) -> None:
    grad = gradient(slab)
    is_sound = slab.guard(grad.abs() < guard_limit(slab.dtype))
    slab.store_state(STATE0, torch.where(is_sound, _averaged(slab, grad), slab.load(STATE0)))


def _momentum_and_norm(slab: Slab) -> None:
    if not slab.table.is_int8:
        update_momentum(slab)
    grad = gradient(slab)
    is_sound = slab.guard(grad.abs() < guard_limit(slab.dtype))
    direction = torch.where(is_sound, muon_direction(slab, grad), math.nan)
    slab.segment_sum.add_(direction.to(slab.segment_sum.dtype).square().sum())


def _is_sound_matrix(slab: Slab) -> Tensor:
    return (slab.segment_sum < math.inf) | (slab.operands.skips is None)


def _pack(slab: Slab) -> None:
    slot = slab.views[MATRIX]
    scale = matrix_scale(slot.dtype) / torch.maximum(slab.segment_sum.sqrt(), slab.wide[C.EPS])
    packed = muon_direction(slab, gradient(slab)) * scale.to(slab.dtype)
    slot.copy_(torch.where((slab.k[C.ACTIVE] != 0) & _is_sound_matrix(slab), packed, 0))


def _apply(slab: Slab) -> None:
    update = slab.load(MATRIX)
    gain = slab.segment.gain / matrix_scale(slab.views[MATRIX].dtype)
    _descend(slab, update, gain, update, _is_sound_matrix(slab))


def _follow_rule(slab: Slab, grad: Tensor) -> tuple[Tensor, Tensor]:
    """Updates the moments. It returns the direction, and which elements were updated."""
    rule = slab.table.rule
    assert rule
    moments = [slab.load(operand).clone() for operand in MOMENTS[: rule.moments]]  # a rule may pass one on
    results = rule.of_elements.run(rules.apply, [grad, *moments, *slab.k[len(C) :][: rule.coefficients]])
    is_sound = grad.abs() < guard_limit(slab.dtype)
    for result in results:
        is_sound &= result.abs() < guard_limit(slab.dtype)
    is_sound = slab.guard(is_sound)
    for operand, new, old in zip(MOMENTS, results[1:], moments):
        slab.store_state(operand, torch.where(is_sound, new, old))
    return results[0], is_sound


def _rule(slab: Slab) -> None:
    grad = gradient(slab)
    direction, is_sound = _follow_rule(slab, grad)
    _descend(slab, direction, slab.segment.gain, grad, is_sound)


def _direction(slab: Slab) -> None:
    direction, is_sound = _follow_rule(slab, gradient(slab))
    slab.write(slab.views[MATRIX], torch.where(is_sound, direction, math.nan))


PASSES = {
    Pass.RULE: _rule,
    Pass.DIRECTION: _direction,
    Pass.ADAMW: _adamw,
    Pass.MOMENTUM: update_momentum,
    Pass.MOMENTUM_AND_NORM: _momentum_and_norm,
    Pass.PACK: _pack,
    Pass.APPLY: _apply,
}


def segment_squares(table: Table, operands: Operands) -> Tensor:
    sums = table.segment_sums.zero_()
    table.norm_sums[Norm.GRADIENT].zero_()
    for slab in slabs(table, operands):
        squares = slab.add_squares(Norm.GRADIENT, slab.views[GRAD])
        slab.segment_sum.add_(squares)
        slab.wide[C.IS_NONFINITE].add_(~squares.isfinite())
    return sums


def sum_squares(table: Table, operands: Operands) -> Tensor:
    return segment_squares(table, operands).sum()


def update(kind: Pass, table: Table, operands: Operands, matrices: Tensor | None = None) -> None:
    if kind not in PASSES:
        raise unknown_pass("eager", kind)
    if kind == Pass.MOMENTUM_AND_NORM:
        table.segment_sums.zero_()
    elif kind == Pass.PACK and matrices is not None:
        for segment in table.segments:
            if operands.tensors[segment.regions[GRAD].tensor] is None:
                view_of(
                    matrices, segment, MATRIX
                ).zero_()  # an idle matrix is still multiplied with its batch
    tracks_gradient = operands.tracking == Tracking.EVERYTHING and kind in UPDATES_MOMENTS
    if tracks_gradient:
        table.norm_sums[Norm.GRADIENT].zero_()
    if operands.tracking and Operand.PARAM in OPERANDS_OF[kind]:
        table.norm_sums[Norm.UPDATE :].zero_()
    for slab in slabs(table, operands, matrices):
        if tracks_gradient:
            slab.add_squares(Norm.GRADIENT, slab.views[GRAD])
        PASSES[kind](slab)
