"""The arithmetic of each pass."""

import math
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from ..interface import Coefficient as C
from ..interface import Pass, matrix_scale
from ..table import Operand, Operands, Row, Table
from .noise import random_bits, round_to_bfloat16

PARAM, GRAD, FIRST, SECOND, PEAK, MATRIX = Operand

_PIECE = 1 << 22  # elements at a time, which bounds the temporaries


class _Piece:
    """Some leading slices of a row, with the loads and stores that the arithmetic goes through."""

    def __init__(self, table: Table, row: Row, views: dict[Operand, Tensor], position: int, wide: Tensor):
        self.row, self.views, self.position = row, views, position
        self.dtype = table.compute_dtype
        self.wide = wide
        self.k = wide.to(self.dtype).unbind()

    @cached_property
    def noise(self) -> Tensor:
        return random_bits(self.row.noise_id, self.wide[C.STEP], self.position, self.views[PARAM].shape)

    def load(self, operand: Operand) -> Tensor:
        return self.views[operand].to(self.dtype)

    def store(self, operand: Operand, value: Tensor) -> None:
        view = self.views[operand]
        if view.dtype == torch.bfloat16 and operand != PARAM:
            # Rounded to nearest, a moment times 0.999 would never change.
            value = round_to_bfloat16(value, self.noise if operand == FIRST else self.noise >> 16)
        torch.where(self.k[C.ACTIVE] != 0, value.to(view.dtype), view, out=view)

    def gradient(self) -> Tensor:
        return self.load(GRAD) * self.k[C.GRAD_SCALE]

    def averaged_with(self, grad: Tensor) -> Tensor:
        return self.load(FIRST) * self.k[C.BETA1] + grad * self.k[C.ONE_MINUS_BETA1]

    def muon_direction(self, grad: Tensor) -> Tensor:
        return torch.where(self.k[C.NESTEROV] != 0, self.averaged_with(grad), self.load(FIRST))

    def descend(self, update: Tensor, gain: float = 1.0) -> None:
        step_size = (self.wide[C.STEP_SIZE] * gain).to(self.dtype)
        self.store(PARAM, self.load(PARAM) * self.k[C.DECAY] - update * step_size)


def _adamw(piece: _Piece) -> None:
    k, grad = piece.k, piece.gradient()
    first = piece.averaged_with(grad)
    second = piece.load(SECOND) * k[C.BETA2] + grad * k[C.ONE_MINUS_BETA2] * grad
    piece.store(FIRST, first)
    piece.store(SECOND, second)
    if PEAK in piece.views:
        second = torch.maximum(piece.load(PEAK), second)
        piece.store(PEAK, second)
    piece.descend(first / (second.sqrt() * k[C.ROOT_DEBIAS2] + k[C.EPS]))


def _momentum(piece: _Piece, row_sum: Tensor) -> None:
    grad = piece.gradient()
    piece.store(FIRST, piece.averaged_with(grad))
    row_sum += _sum_squares(piece.muon_direction(grad), row_sum.dtype)


def _pack(piece: _Piece, row_sum: Tensor) -> None:
    slot = piece.views[MATRIX]
    scale = matrix_scale(slot.dtype) / torch.maximum(row_sum.sqrt(), piece.wide[C.EPS])
    packed = piece.muon_direction(piece.gradient()) * scale.to(piece.dtype)
    slot.copy_(torch.where(piece.k[C.ACTIVE] != 0, packed, 0))


def _apply(piece: _Piece) -> None:
    piece.descend(piece.load(MATRIX), piece.row.gain / matrix_scale(piece.views[MATRIX].dtype))


def _sum_squares(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.to(dtype).square().sum()


def _view(base: Tensor, row: Row, operand: Operand) -> Tensor:
    base, region = torch.view_as_real(base) if base.is_complex() else base, row.regions[operand]
    return base.as_strided(row.shape, region.strides, int(base.storage_offset()) + region.offset)


def _pieces(table: Table, operands: Operands, matrices: Tensor | None = None) -> Iterator[tuple[int, _Piece]]:
    """Yields the pieces of the rows that have a gradient, each with its row's index."""
    for index, row in enumerate(table.rows):
        if operands.tensors[row.regions[GRAD].tensor] is None:
            continue
        views = {}
        for operand, region in row.regions.items():
            base = matrices if operand == MATRIX else operands.tensors[region.tensor]
            if base is not None:
                views[operand] = _view(base, row, operand)
        slice_size = math.prod(row.shape[1:])
        slices = max(1, _PIECE // slice_size)
        for start in range(0, row.shape[0], slices):
            part = {operand: view[start : start + slices] for operand, view in views.items()}
            yield index, _Piece(table, row, part, start * slice_size, operands.coefficients[row.owner])


def sum_squares(table: Table, operands: Operands) -> Tensor:
    total = table.row_sums.new_zeros(())
    for _, piece in _pieces(table, operands):
        total += _sum_squares(piece.views[GRAD], total.dtype)
    return total


def update(kind: Pass, table: Table, operands: Operands, matrices: Tensor | None = None) -> None:
    if kind == Pass.MOMENTUM:
        table.row_sums.zero_()
    elif kind == Pass.PACK and matrices is not None:
        for row in table.rows:
            if operands.tensors[row.regions[GRAD].tensor] is None:
                _view(matrices, row, MATRIX).zero_()  # an idle matrix is still multiplied with its batch
    for index, piece in _pieces(table, operands, matrices):
        if kind == Pass.ADAMW:
            _adamw(piece)
        elif kind == Pass.MOMENTUM:
            _momentum(piece, table.row_sums[index])
        elif kind == Pass.PACK:
            _pack(piece, table.row_sums[index])
        else:
            _apply(piece)
