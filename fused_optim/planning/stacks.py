"""Runs an algorithm's `finish` on batches of matrices, by row and column passes and small all-reduces."""

import math
from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_optim_kernels import line_table
from fused_optim_kernels.copies import Packed
from fused_optim_kernels.interface import STEP_WIDTH, StackScalars, StepScalar
from fused_optim_kernels.line_table import Box, Layers, LineOperands, LinePass, LineTable
from fused_optim_kernels.table import Operand, Operands, upload, upload_integers

from ..algorithms.slots import Axis, StateSlot
from .matrices import AllReduce, LocalMatrix

_LEAST_ROUNDING = 2e-3  # the sums behind a norm are rounded too


class MatrixStack:
    """This is the `Stack` of matrices that share an algorithm, a shape and a sharding of rows and columns."""

    def __init__(self, matrices: list[LocalMatrix], slot_dtype: torch.dtype | None, all_reduce: AllReduce):
        """Builds the tables. With `slot_dtype`, the directions are in a `MATRIX` operand of that dtype."""
        first, part = matrices[0].param, matrices[0].part
        info, backend, device = first.info, first.backend, first.device
        self._algorithm, self._sharding, self.fans = info.algorithm, info.sharding, part.fans
        self._dims = part.dims[:1], part.dims[1:], part.dims  # by `Axis`
        self.backend, self._device, self._all_reduce = backend, device, all_reduce
        params = upload_integers([matrix.param.whole.param_index for matrix in matrices], device)
        limits = (max(_LEAST_ROUNDING, torch.finfo(one.param.info.param.dtype).eps) for one in matrices)
        self.rounding = upload(array("d", limits), torch.float64, device)[:, None]
        rows, columns = (max(1, *lengths) for lengths in zip(*map(LocalMatrix.lengths, matrices)))
        self._shapes = [(len(matrices), length) for length in (rows, columns, 1)]

        alike: dict[tuple[tuple[Any, ...], bool], list[Box]] = defaultdict(list)
        for index, matrix in enumerate(matrices):
            formats = matrix.param.formats | ({Operand.MATRIX: slot_dtype} if slot_dtype else {})
            for box in matrix.boxes(index):
                alike[tuple(formats.items()), line_table.runs_along_rows(box)].append(box)
        self._partial_sums = Layers(), Layers(), Layers()
        sizes = rows, columns
        self.tables = [
            LineTable(boxes, dict(items), device, backend.line_tile, sizes, self._partial_sums)
            for (items, _), boxes in alike.items()
        ]
        self._ones = {
            dtype: [torch.ones(shape, dtype=dtype, device=device) for shape in self._shapes[:2]]
            for dtype in {table.compute_dtype for table in self.tables}
        }
        slots = info.algorithm.slots
        self._state = {
            one.key: self._pack(matrices, one, one.along) for one in slots if one.along is not None
        }
        self._scratch, has_slots = first.scratch, slot_dtype is not None
        real = torch.float64 if torch.float64 in self._ones else torch.float32
        self.scalars = StackScalars(first.step_scalars, params, real, first.scratch.get)
        self.moment_tables = [table for table in self.tables if not (has_slots or table.is_int8)]
        self._is_shared = [bool(info.sharding.axes(dims)) for dims in self._dims]
        self._has_whole_rows = not has_slots and self._can_hold_rows(columns)
        self.run(None)

    def _can_hold_rows(self, length: int) -> bool:
        row_bytes = length * self.scalars.real.itemsize
        if self._is_shared[Axis.COLUMNS] or row_bytes > self.backend.whole_line_bytes:
            return False
        return all(table.outer_side == Axis.ROWS and table.has_whole_lines(length) for table in self.tables)

    def _pack(
        self, matrices: Sequence[LocalMatrix], slot: StateSlot, axis: Axis
    ) -> tuple[list[Packed], bool]:
        """Returns a slot's copies, and whether they leave gaps, as where the matrices' shards differ."""
        boxes, size = defaultdict(list), 0
        for index, matrix in enumerate(matrices):
            for shape, own, packed in matrix.state_boxes(slot):
                packed = packed._replace(offset=packed.offset + index * self._shapes[axis][1])
                boxes[matrix.param.lines[slot.key][1]].append((shape, own, packed))
                size += math.prod(shape)
        copies = [Packed(some, dtype, self._device) for dtype, some in boxes.items()]
        return copies, size < math.prod(self._shapes[axis])

    def run(self, operands: Operands | None, slots: Tensor | None = None) -> None:
        """Runs `finish`. Without operands it runs no pass and sends nothing, and so allocates its scratch."""
        self.factors: list[Tensor | None] = [None, None]
        self._operands, self._slots, self._to_update = operands, slots, self.moment_tables
        try:
            self._algorithm.finish(self)
        finally:
            del self._operands, self._slots, self.factors  # or the gradients would stay alive

    def scratch(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self._scratch.get(name, shape, dtype or self.scalars.step_scalars.dtype)

    def _factors(self, side: int, dtype: torch.dtype) -> Tensor:
        own = self.factors[side]
        if own is None:
            return self._ones[dtype][side]
        return own if own.dtype == dtype else self.scratch(f"cast {side}", *own.shape, dtype=dtype).copy_(own)

    def _launch(self, kinds: Sequence[LinePass], numbers: Tensor, line_sums: Tensor | None = None) -> None:
        """Runs a pass on each table. `kinds` has the pass for an outer axis of rows, and of columns."""
        for table in self.tables:
            side, real = table.outer_side, table.compute_dtype
            factors = self._factors(side, real), self._factors(1 - side, real)
            lines = LineOperands(*factors, numbers, line_sums, table in self._to_update)
            if self._operands:
                self.backend.update_lines(kinds[side], table, self._operands, lines, self._slots)

    def _layers(self, kinds: Sequence[LinePass], axis: Axis, line_sums: Tensor | None = None) -> Tensor:
        """Returns the sums for each row, column or matrix."""
        count, length = self._shapes[axis]
        shape = self._partial_sums[axis].count, count, line_table.PRODUCTS if axis == Axis.WHOLE else length
        layers = self.scratch("partial sums", *shape).zero_()
        self._launch(kinds, layers, line_sums)
        if self._to_update:  # only now is it known which gradients are not finite
            is_flagged = self.scratch("is flagged", count, 1, dtype=torch.bool)
            torch.ne(self.scalar(StepScalar.IS_NONFINITE), 0, out=is_flagged)
            layers[0].masked_fill_(is_flagged, math.nan)
            self._to_update = []
        return self.over_ranks(layers, Axis.WHOLE if axis == Axis.WHOLE else Axis(1 - axis))

    def _added(self, layers: Tensor) -> Tensor:
        return torch.sum(layers, 0, out=self.scratch("squares", *layers.shape[1:]))

    def over_ranks(self, layers: Tensor, axis: Axis) -> Tensor:
        if not self._is_shared[axis]:
            return layers
        sums = torch.sum(layers, 0, keepdim=True, out=self.scratch("sums over ranks", 1, *layers.shape[1:]))
        return self._all_reduce(sums, self._sharding, self._dims[axis]) if self._operands else sums

    def scalar(self, column: StepScalar) -> Tensor:
        table, params = self.scalars[:2]
        rows = torch.index_select(table, 0, params, out=self.scratch("scalars", len(params), STEP_WIDTH))
        return rows[:, column, None]

    def squares(self, axis: Axis) -> Tensor:
        return self._added(self.squares_in_layers(axis))

    def squares_in_layers(self, axis: Axis) -> Tensor:
        kinds = LinePass.SUM_ALONG, LinePass.SUM_ACROSS
        return self._layers(kinds if axis == Axis.ROWS else kinds[::-1], axis)

    def squares_of_both(self) -> tuple[Tensor, Tensor] | None:
        if not self._has_whole_rows:
            return None
        rows = self.scratch("row squares", *self._shapes[Axis.ROWS]).zero_()
        return rows, self._added(self._layers([LinePass.SUM_BOTH], Axis.COLUMNS, rows))

    def products(self) -> Tensor:
        return self._layers([LinePass.SUM_PRODUCTS] * 2, Axis.WHOLE)

    def load(self, slot: StateSlot) -> Tensor:
        assert slot.along is not None
        values, (copies, has_gaps) = self.scratch(slot.key, *self._shapes[slot.along]), self._state[slot.key]
        if has_gaps:
            values.zero_()
        if self._operands:
            for packed in copies:
                packed.read(self.backend, self._operands, values)
        return values

    def store(self, slot: StateSlot, values: Tensor) -> None:
        if self._operands:
            for packed in self._state[slot.key][0]:
                packed.write(self.backend, self._operands, values)

    def apply(self, rates: Tensor) -> None:
        self._launch([LinePass.APPLY] * 2, rates)


def stacks_of(
    matrices: Iterable[LocalMatrix], slot_dtype: torch.dtype | None, all_reduce: AllReduce
) -> list[MatrixStack]:
    """Batches the matrices by global facts only, so that the ranks that share one run its batch together."""
    alike: dict[Hashable, list[LocalMatrix]] = defaultdict(list)
    for matrix in matrices:
        info, dims = matrix.param.info, matrix.part.dims
        axes = info.sharding.axes(dims[:1]), info.sharding.axes(dims[1:])
        ranks = (info.sharding.mesh, axes, info.sharding.axes(None)) if any(axes) else None
        alike[info.algorithm, matrix.part.fans, dims, ranks].append(matrix)
    return [MatrixStack(some, slot_dtype, all_reduce) for some in alike.values()]
