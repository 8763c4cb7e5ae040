"""The arithmetic of each pass."""

import torch
from torch import Tensor

from ..interface import OPERANDS_OF, UPDATES_MOMENTS, Pass, matrix_scale, unknown_pass
from ..interface import StepScalar as C
from ..table import Norm, Operand, Operands, Table, Tracking
from .walk import Slab, slabs, view_of

_, GRAD, STATE0, STATE1, STATE2, MATRIX, _, _ = Operand


def gradient(slab: Slab) -> Tensor:
    return slab.load(GRAD) * slab.k[C.GRAD_SCALE]


def _averaged(slab: Slab, grad: Tensor) -> Tensor:
    return slab.load(STATE0) * slab.k[C.BETA1] + grad * slab.k[C.ONE_MINUS_BETA1]


def muon_direction(slab: Slab, grad: Tensor) -> Tensor:
    return torch.where(slab.k[C.NESTEROV] != 0, _averaged(slab, grad), slab.load(STATE0))


def descend(slab: Slab, update: Tensor, decay: Tensor, step_size: Tensor) -> None:
    weight = slab.load_weight()
    if slab.operands.tracking:
        weight = weight.clone()  # it may be the parameter itself
    is_spared = (slab.k[C.CAUTIOUS] != 0) & (weight * update < 0)
    slab.store_weight(torch.where(is_spared, weight, weight * decay) - update * step_size)
    if slab.operands.tracking:
        stored = slab.load_weight()
        slab.add_squares(Norm.UPDATE, stored - weight)
        slab.add_squares(Norm.WEIGHT, stored)


def _descend(slab: Slab, update: Tensor, gain: float) -> None:
    descend(slab, update, slab.k[C.DECAY], (slab.wide[C.STEP_SIZE] * gain).to(slab.dtype))


def adam_direction(slab: Slab, first: Tensor, second: Tensor) -> Tensor:
    return first / (second.sqrt() * slab.k[C.ROOT_DEBIAS2] + slab.k[C.EPS])


def _adamw(slab: Slab) -> None:
    k, grad = slab.k, gradient(slab)
    first = _averaged(slab, grad)
    second = slab.load(STATE1) * k[C.BETA2] + grad * k[C.ONE_MINUS_BETA2] * grad
    slab.store_state(STATE0, first)
    slab.store_state(STATE1, second)
    if STATE2 in slab.views:
        second = torch.maximum(slab.load(STATE2), second)
        slab.store_state(STATE2, second)
    _descend(slab, adam_direction(slab, first, second), slab.segment.gain)


def _momentum(slab: Slab) -> None:
    slab.store_state(STATE0, _averaged(slab, gradient(slab)))


def _momentum_and_norm(slab: Slab) -> None:
    grad = gradient(slab)
    if not slab.table.is_int8:
        slab.store_state(STATE0, _averaged(slab, grad))
    slab.segment_sum.add_(muon_direction(slab, grad).to(slab.segment_sum.dtype).square().sum())


def _pack(slab: Slab) -> None:
    slot = slab.views[MATRIX]
    scale = matrix_scale(slot.dtype) / torch.maximum(slab.segment_sum.sqrt(), slab.wide[C.EPS])
    packed = muon_direction(slab, gradient(slab)) * scale.to(slab.dtype)
    slot.copy_(torch.where(slab.k[C.ACTIVE] != 0, packed, 0))


def _apply(slab: Slab) -> None:
    _descend(slab, slab.load(MATRIX), slab.segment.gain / matrix_scale(slab.views[MATRIX].dtype))


PASSES = {
    Pass.ADAMW: _adamw,
    Pass.MOMENTUM: _momentum,
    Pass.MOMENTUM_AND_NORM: _momentum_and_norm,
    Pass.PACK: _pack,
    Pass.APPLY: _apply,
}


def segment_squares(table: Table, operands: Operands) -> Tensor:
    sums = table.segment_sums.zero_()
    table.norm_sums[Norm.GRADIENT].zero_()
    for slab in slabs(table, operands):
        slab.segment_sum.add_(slab.add_squares(Norm.GRADIENT, slab.views[GRAD]))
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
