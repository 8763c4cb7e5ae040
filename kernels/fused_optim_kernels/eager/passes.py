"""The arithmetic of each pass."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import cast

import torch
from torch import Tensor

from ..int8_formats import BLOCK
from ..interface import Coefficient as C
from ..interface import Pass, matrix_scale
from ..table import Operand, Operands, Row, Table, code_of
from . import int8, masters
from .noise import random_bits, round_stochastically

PARAM, GRAD, FIRST, SECOND, PEAK, MATRIX, MASTER = Operand

_PIECE = 1 << 22  # elements at a time, which bounds the temporaries


class _Piece:
    """Some leading slices of a row, with the loads and stores that the arithmetic goes through."""

    def __init__(self, table: Table, row: Row, views: dict[Operand, Tensor], start: int, operands: Operands):
        self.row, self.views, self.start, self.operands = row, views, start, operands
        self.position = start * math.prod(row.shape[1:])
        self.dtype = table.compute_dtype
        self.wide = operands.coefficients[row.owner]
        self.k = self.wide.to(self.dtype).unbind()

    @cached_property
    def noise(self) -> Tensor:
        return random_bits(self.row.noise_id, self.wide[C.STEP], self.position, self.views[PARAM].shape)

    def _scales(self, operand: Operand) -> Tensor:
        return cast(Tensor, self.operands.tensors[self.row.regions[operand].tensor + 1])

    def load(self, operand: Operand) -> Tensor:
        view, region = self.views[operand], self.row.regions[operand]
        if view.dtype == torch.int8:
            offsets = torch.full((), region.offset + self.start * region.strides[0], device=view.device)
            for size, stride in zip(view.shape, region.strides):
                offsets = offsets[..., None] + torch.arange(size, device=view.device) * stride
            view = int8.decode(view, self._scales(operand)[offsets // BLOCK], code_of(operand, self.views))
        return view.to(self.dtype)

    def _write(self, view: Tensor, value: Tensor) -> None:
        torch.where(self.k[C.ACTIVE] != 0, value.to(view.dtype), view, out=view)

    def store_state(self, operand: Operand, value: Tensor) -> None:
        """A narrow moment is rounded stochastically: to nearest, one times 0.999 would never change."""
        view = self.views[operand]
        if view.dtype == torch.int8:
            codes, scales = int8.encode(value.flatten(), self.noise.flatten(), code_of(operand, self.views))
            self._write(self._scales(operand).narrow(0, self.position // BLOCK, len(scales)), scales)
            value = codes.view(view.shape)
        elif view.dtype == torch.bfloat16:
            value = round_stochastically(
                value, self.noise if operand == FIRST else self.noise >> 16, view.dtype
            )
        self._write(view, value)

    def load_weight(self) -> Tensor:
        if MASTER in self.views:
            return masters.join(self.views[PARAM], self.views[MASTER]).to(self.dtype)
        return self.load(PARAM)

    def store_weight(self, value: Tensor) -> None:
        view = self.views[PARAM]
        if MASTER in self.views:
            master = torch.where(value.isnan(), math.nan, value.float())  # no payload that could carry
            self._write(self.views[MASTER], masters.stored_as(master, self.views[MASTER].dtype))
            value = masters.rounded(master, view.dtype)
        elif self.operands.stochastic and view.itemsize == 2:
            # These bits are independent of either moment's.
            value = round_stochastically(value, self.noise ^ self.noise >> 16, view.dtype)
        self._write(view, value)

    def gradient(self) -> Tensor:
        return self.load(GRAD) * self.k[C.GRAD_SCALE]

    def averaged_with(self, grad: Tensor) -> Tensor:
        return self.load(FIRST) * self.k[C.BETA1] + grad * self.k[C.ONE_MINUS_BETA1]

    def muon_direction(self, grad: Tensor) -> Tensor:
        return torch.where(self.k[C.NESTEROV] != 0, self.averaged_with(grad), self.load(FIRST))

    def descend(self, update: Tensor, gain: float = 1.0) -> None:
        step_size = (self.wide[C.STEP_SIZE] * gain).to(self.dtype)
        weight = self.load_weight()
        is_spared = (self.k[C.CAUTIOUS] != 0) & (weight * update < 0)
        self.store_weight(torch.where(is_spared, weight, weight * self.k[C.DECAY]) - update * step_size)


def _adamw(piece: _Piece) -> None:
    k, grad = piece.k, piece.gradient()
    first = piece.averaged_with(grad)
    second = piece.load(SECOND) * k[C.BETA2] + grad * k[C.ONE_MINUS_BETA2] * grad
    piece.store_state(FIRST, first)
    piece.store_state(SECOND, second)
    if PEAK in piece.views:
        second = torch.maximum(piece.load(PEAK), second)
        piece.store_state(PEAK, second)
    piece.descend(first / (second.sqrt() * k[C.ROOT_DEBIAS2] + k[C.EPS]))


def _momentum(piece: _Piece, row_sum: Tensor) -> None:
    grad = piece.gradient()
    if piece.views[FIRST].dtype != torch.int8:
        piece.store_state(FIRST, piece.averaged_with(grad))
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
        unit = BLOCK // math.gcd(BLOCK, slice_size) if table.is_coded else 1  # each piece starts a block
        slices = max(1, _PIECE // (slice_size * unit)) * unit
        for start in range(0, row.shape[0], slices):
            part = {operand: view[start : start + slices] for operand, view in views.items()}
            yield index, _Piece(table, row, part, start, operands)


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
        elif kind == Pass.AVERAGE:
            piece.store_state(FIRST, piece.averaged_with(piece.gradient()))
        elif kind == Pass.MOMENTUM:
            _momentum(piece, table.row_sums[index])
        elif kind == Pass.PACK:
            _pack(piece, table.row_sums[index])
        else:
            _apply(piece)
