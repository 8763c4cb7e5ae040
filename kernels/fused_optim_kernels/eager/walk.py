"""Walks a table in slabs, each of which loads and stores its operands in their formats."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import cast

import torch
from torch import Tensor

from ..int8_formats import BLOCK, Int8Format
from ..interface import Skips
from ..interface import StepScalar as C
from ..table import Norm, Operand, Operands, Segment, Table
from . import int8, masters
from .noise import random_bits, round_stochastically, weight_noise

PARAM, GRAD, STATE0, _, _, MATRIX, MASTER, AVERAGE = Operand

_SLAB = 1 << 22  # elements at a time, which bounds the temporaries


class Slab:
    """A Slab is a run of a segment's leading slices, which loads and stores their elements."""

    def __init__(
        self, table: Table, index: int, views: dict[Operand, Tensor], start: int, operands: Operands
    ):
        self.table, self.index, self.views, self.start, self.operands = table, index, views, start, operands
        self.segment = segment = table.segments[index]
        self.position = start * math.prod(segment.shape[1:])
        self.dtype = table.compute_dtype
        self.wide = operands.step_scalars[segment.param_index]
        self.k = self.wide.to(self.dtype).unbind()

    @cached_property
    def noise(self) -> Tensor:
        return random_bits(self.segment.noise_id, self.wide[C.CLOCK], self.position, self.views[PARAM].shape)

    def guard(self, is_sound: Tensor, *, blames_gradient: bool = True) -> Tensor:
        """Returns the elements to update, and reports any others. Without the guard, it returns them all."""
        if self.operands.skips is None:
            return torch.ones_like(is_sound)
        is_found = ~is_sound.all() & (self.k[C.ACTIVE] != 0)
        self.operands.skips[Skips.LATEST].add_(is_found)
        if blames_gradient:
            self.wide[C.IS_NONFINITE].add_(is_found)
        return is_sound

    @cached_property
    def segment_sum(self) -> Tensor:
        return self.table.segment_sums[self.index]

    def add_squares(self, norm: Norm, values: Tensor) -> Tensor:
        """Adds the squares of `values` to the table's `norm_sums`, and returns their sum."""
        total = values.to(self.table.norm_sums.dtype).square().sum()
        self.table.norm_sums[norm, self.table.first_chunks[self.index]].add_(total)
        return total

    def _scales(self, operand: Operand) -> Tensor:
        return cast(Tensor, self.operands.tensors[self.segment.regions[operand].tensor + 1])

    def load(self, operand: Operand) -> Tensor:
        view, region = self.views[operand], self.segment.regions[operand]
        if isinstance(format := self.table.formats[operand], Int8Format):
            offsets = torch.full((), region.offset + self.start * region.strides[0], device=view.device)
            for size, stride in zip(view.shape, region.strides):
                offsets = offsets[..., None] + torch.arange(size, device=view.device) * stride
            view = int8.decode(view, self._scales(operand)[offsets // BLOCK], format)
        return view.to(self.dtype)

    def write(self, view: Tensor, value: Tensor) -> None:
        torch.where(self.k[C.ACTIVE] != 0, value.to(view.dtype), view, out=view)

    def store_state(self, operand: Operand, value: Tensor) -> None:
        """Stores a moment. Low precision rounds stochastically: to nearest, x·0.999 would stay x forever."""
        view = self.views[operand]
        if isinstance(format := self.table.formats[operand], Int8Format):
            codes, scales = int8.encode(value.flatten(), self.noise.flatten(), format)
            self.write(self._scales(operand).narrow(0, self.position // BLOCK, len(scales)), scales)
            value = codes.view(view.shape)
        elif view.dtype == torch.bfloat16:
            value = round_stochastically(
                value, self.noise if operand == STATE0 else self.noise >> 16, view.dtype
            )
        self.write(view, value)

    def load_weight(self) -> Tensor:
        if MASTER in self.views:
            return masters.join(self.views[PARAM], self.views[MASTER]).to(self.dtype)
        return self.load(PARAM)

    def store_weight(self, value: Tensor, salt: Tensor) -> None:
        view = self.views[PARAM]
        if MASTER in self.views:
            master = torch.where(value.isnan(), math.nan, value.float())  # no payload that could carry
            self.write(self.views[MASTER], masters.stored_as(master, self.views[MASTER].dtype))
            value = masters.rounded(master, view.dtype)
        elif self.operands.stochastic and view.itemsize == 2:
            value = round_stochastically(value, weight_noise(self.noise, salt), view.dtype)
        self.write(view, value)
        if AVERAGE in self.views:  # of the weight as it is stored
            average = self.load(AVERAGE)
            self.write(
                self.views[AVERAGE], average + (self.load_weight() - average) * self.k[C.ONE_MINUS_EMA_DECAY]
            )


def view_of(base: Tensor, segment: Segment, operand: Operand) -> Tensor:
    base, region = torch.view_as_real(base) if base.is_complex() else base, segment.regions[operand]
    return base.as_strided(segment.shape, region.strides, int(base.storage_offset()) + region.offset)


def slabs(table: Table, operands: Operands, matrices: Tensor | None = None) -> Iterator[Slab]:
    """Yields the slabs of the segments that have a gradient."""
    for index, segment in enumerate(table.segments):
        if operands.tensors[segment.regions[GRAD].tensor] is None:
            continue
        views = {}
        for operand, region in segment.regions.items():
            base = matrices if operand == MATRIX else operands.tensors[region.tensor]
            if base is not None:
                views[operand] = view_of(base, segment, operand)
        slice_size = math.prod(segment.shape[1:])
        unit = BLOCK // math.gcd(BLOCK, slice_size) if table.is_int8 else 1  # each slab starts a block
        slices = max(1, _SLAB // (slice_size * unit)) * unit
        for start in range(0, segment.shape[0], slices):
            part = {operand: view[start : start + slices] for operand, view in views.items()}
            yield Slab(table, index, part, start, operands)
