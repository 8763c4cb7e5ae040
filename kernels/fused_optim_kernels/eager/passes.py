"""The arithmetic of each pass."""

import torch
from torch import Tensor

from ..interface import Pass, matrix_scale, unknown_pass
from ..interface import StepScalar as C
from ..table import Operand, Operands, Table
from .walk import Piece, pieces, view_of

_, GRAD, STATE0, STATE1, STATE2, MATRIX, _ = Operand


def _gradient(piece: Piece) -> Tensor:
    return piece.load(GRAD) * piece.k[C.GRAD_SCALE]


def _averaged(piece: Piece, grad: Tensor) -> Tensor:
    return piece.load(STATE0) * piece.k[C.BETA1] + grad * piece.k[C.ONE_MINUS_BETA1]


def _muon_direction(piece: Piece, grad: Tensor) -> Tensor:
    return torch.where(piece.k[C.NESTEROV] != 0, _averaged(piece, grad), piece.load(STATE0))


def _descend(piece: Piece, update: Tensor, gain: float = 1.0) -> None:
    step_size, weight = (piece.wide[C.STEP_SIZE] * gain).to(piece.dtype), piece.load_weight()
    is_spared = (piece.k[C.CAUTIOUS] != 0) & (weight * update < 0)
    piece.store_weight(torch.where(is_spared, weight, weight * piece.k[C.DECAY]) - update * step_size)


def _adamw(piece: Piece) -> None:
    k, grad = piece.k, _gradient(piece)
    first = _averaged(piece, grad)
    second = piece.load(STATE1) * k[C.BETA2] + grad * k[C.ONE_MINUS_BETA2] * grad
    piece.store_state(STATE0, first)
    piece.store_state(STATE1, second)
    if STATE2 in piece.views:
        second = torch.maximum(piece.load(STATE2), second)
        piece.store_state(STATE2, second)
    _descend(piece, first / (second.sqrt() * k[C.ROOT_DEBIAS2] + k[C.EPS]))


def _momentum(piece: Piece) -> None:
    piece.store_state(STATE0, _averaged(piece, _gradient(piece)))


def _momentum_and_norm(piece: Piece) -> None:
    grad = _gradient(piece)
    if not piece.table.is_int8:
        piece.store_state(STATE0, _averaged(piece, grad))
    piece.segment_sum.add_(_sum_squares(_muon_direction(piece, grad), piece.segment_sum.dtype))


def _pack(piece: Piece) -> None:
    slot = piece.views[MATRIX]
    scale = matrix_scale(slot.dtype) / torch.maximum(piece.segment_sum.sqrt(), piece.wide[C.EPS])
    packed = _muon_direction(piece, _gradient(piece)) * scale.to(piece.dtype)
    slot.copy_(torch.where(piece.k[C.ACTIVE] != 0, packed, 0))


def _apply(piece: Piece) -> None:
    _descend(piece, piece.load(MATRIX), piece.segment.gain / matrix_scale(piece.views[MATRIX].dtype))


_PASSES = {
    Pass.ADAMW: _adamw,
    Pass.MOMENTUM: _momentum,
    Pass.MOMENTUM_AND_NORM: _momentum_and_norm,
    Pass.PACK: _pack,
    Pass.APPLY: _apply,
}


def _sum_squares(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.to(dtype).square().sum()


def sum_squares(table: Table, operands: Operands) -> Tensor:
    total = table.segment_sums.new_zeros(())
    for piece in pieces(table, operands):
        total += _sum_squares(piece.views[GRAD], total.dtype)
    return total


def update(kind: Pass, table: Table, operands: Operands, matrices: Tensor | None = None) -> None:
    if kind not in _PASSES:
        raise unknown_pass("eager", kind)
    if kind == Pass.MOMENTUM_AND_NORM:
        table.segment_sums.zero_()
    elif kind == Pass.PACK and matrices is not None:
        for segment in table.segments:
            if operands.tensors[segment.regions[GRAD].tensor] is None:
                view_of(
                    matrices, segment, MATRIX
                ).zero_()  # an idle matrix is still multiplied with its batch
    for piece in pieces(table, operands, matrices):
        _PASSES[kind](piece)
