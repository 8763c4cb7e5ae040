"""Runs an algorithm's `finish` on batches of matrices, by row and column passes and small all-reduces."""

from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_optim_kernels import line_table
from fused_optim_kernels.copies import Packed
from fused_optim_kernels.interface import StepScalar
from fused_optim_kernels.line_table import Box, Layers, LineOperands, LinePass, LineTable
from fused_optim_kernels.table import Operand, Operands, sum_dtype, upload, upload_integers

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
        self._backend, self._device, self._all_reduce = backend, device, all_reduce
        self._params = upload_integers([matrix.param.whole.param_index for matrix in matrices], device)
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
        self._scratch = first.scratch
        self.run(None)

    def _pack(self, matrices: Sequence[LocalMatrix], slot: StateSlot, axis: Axis) -> list[Packed]:
        boxes = defaultdict(list)
        for index, matrix in enumerate(matrices):
            for shape, own, packed in matrix.state_boxes(slot):
                packed = packed._replace(offset=packed.offset + index * self._shapes[axis][1])
                boxes[matrix.param.lines[slot.key][1]].append((shape, own, packed))
        return [Packed(some, dtype, self._device) for dtype, some in boxes.items()]

    def run(self, operands: Operands | None, slots: Tensor | None = None) -> None:
        """Runs `finish`. Without operands it launches and sends nothing, and only allocates its scratch."""
        self.factors: list[Tensor | None] = [None, None]
        self._operands, self._slots = operands, slots
        self._scalars = self.scratch("scalars", len(self._params), len(StepScalar))
        try:
            if operands:
                torch.index_select(operands.step_scalars, 0, self._params, out=self._scalars)
            self._algorithm.finish(self)
        finally:
            del self._operands, self._slots, self._scalars, self.factors  # or the gradients would stay alive

    def scratch(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self._scratch.get(name, shape, dtype or sum_dtype(self._device))

    def _factors(self, side: int, dtype: torch.dtype) -> Tensor:
        own = self.factors[side]
        if own is None:
            return self._ones[dtype][side]
        return own if own.dtype == dtype else self.scratch(f"cast {side}", *own.shape, dtype=dtype).copy_(own)

    def _launch(self, kinds: Sequence[LinePass], numbers: Tensor) -> None:
        """Runs a pass on each table. `kinds` has the pass for an outer axis of rows, and of columns."""
        for table in self.tables:
            side, real = table.outer_side, table.compute_dtype
            lines = LineOperands(self._factors(side, real), self._factors(1 - side, real), numbers)
            if self._operands:
                self._backend.update_lines(kinds[side], table, self._operands, lines, self._slots)

    def _sums(self, name: str, kinds: Sequence[LinePass], axis: Axis, shape: tuple[int, int]) -> Tensor:
        partial = self.scratch("partial sums", self._partial_sums[axis].count, *shape).zero_()
        self._launch(kinds, partial)
        return torch.sum(partial, 0, out=self.scratch(name, *shape))

    def _over_ranks(self, sums: Tensor, axis: int) -> Tensor:
        return self._all_reduce(sums, self._sharding, self._dims[axis]) if self._operands else sums

    def scalar(self, column: StepScalar) -> Tensor:
        return self._scalars[:, column, None]

    def squares(self, axis: Axis) -> Tensor:
        kinds = [LinePass.SUM_ALONG, LinePass.SUM_ACROSS]
        if axis != Axis.ROWS:
            kinds.reverse()
        return self._over_ranks(self._sums("squares", kinds, axis, self._shapes[axis]), 1 - axis)

    def total(self, values: Tensor, axis: Axis) -> Tensor:
        sums = torch.sum(values, -1, keepdim=True, out=self.scratch("total", *values.shape[:-1], 1))
        return self._over_ranks(sums, axis)

    def products(self) -> Tensor:
        shape = len(self._params), line_table.PRODUCTS
        sums = self._sums("products", [LinePass.SUM_PRODUCTS] * 2, Axis.WHOLE, shape)
        return self._over_ranks(sums, Axis.WHOLE).T[..., None]

    def load(self, slot: StateSlot) -> Tensor:
        assert slot.along is not None
        values = self.scratch(slot.key, *self._shapes[slot.along]).zero_()
        if self._operands:
            for packed in self._state[slot.key]:
                packed.read(self._backend, self._operands, values)
        return values

    def store(self, slot: StateSlot, values: Tensor) -> None:
        # For an idle matrix the limit is NaN, which nothing is below.
        limit = torch.mul(
            self.scalar(StepScalar.ACTIVE), torch.inf, out=self.scratch("limit", len(values), 1)
        )
        is_taken = torch.lt(values, limit, out=self.scratch("is taken", *values.shape, dtype=torch.bool))
        loaded = self.scratch(slot.key, *values.shape)
        torch.where(is_taken, values, loaded, out=loaded)
        if self._operands:
            for packed in self._state[slot.key]:
                packed.write(self._backend, self._operands, loaded)

    def apply(self, keep: Tensor, step: Tensor) -> None:
        numbers = torch.cat([keep, step], 1, out=self.scratch("keep and step", len(keep), 2))
        self._launch([LinePass.APPLY] * 2, numbers)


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
