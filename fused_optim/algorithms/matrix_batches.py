"""Packs Muon's matrices into batches that fit the workspace, and runs each batch."""

from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from fused_optim_kernels import newton_schulz
from fused_optim_kernels.interface import Backend, Iteration, Pass
from fused_optim_kernels.restarts import Step
from fused_optim_kernels.table import Operand, Operands, Region, Row, Table

from ..tuning import Tuner
from .base import Dtypes, OnePass, Update
from .matrix_view import Matrix
from .ns_coefficients import bounded_in

T = TypeVar("T")


class MatrixBucket(NamedTuple):
    """Matrices that can be orthogonalised together."""

    rows: int
    columns: int
    dtype: torch.dtype
    steps: tuple[Step, ...]

    def updates(
        self, rows: list[Row], dtypes: Dtypes, device: torch.device, workspace_cap: int
    ) -> Iterator[Update]:
        for batch in in_batches(rows, self, workspace_cap):
            yield _Batch(self, batch, dtypes, device)

    def bind(self, count: int, workspace: Tensor, tuner: Tuner) -> tuple[Tensor, Iteration]:
        """A batch's slots in the workspace, and what orthogonalises them."""
        buffers = newton_schulz.carve(workspace, count, self.rows, self.columns, self.dtype)
        return buffers[0], tuner.iteration(buffers, self.steps)


def in_batches(matrices: list[T], bucket: MatrixBucket, workspace_cap: int) -> Iterator[list[T]]:
    fitting = max(1, workspace_cap // newton_schulz.workspace_bytes(*bucket[:3]))
    batches = -(-len(matrices) // fitting)
    size = -(-len(matrices) // batches)  # even batches, so that the last is not left nearly empty
    for start in range(0, len(matrices), size):
        yield matrices[start : start + size]


class _MomentumBucket:
    def updates(
        self, rows: list[Row], dtypes: Dtypes, device: torch.device, workspace_cap: int
    ) -> Iterator[Update]:
        slotless = [r._replace(regions={operand: r.regions[operand] for operand in dtypes}) for r in rows]
        yield OnePass(Pass.MOMENTUM, Table(slotless, dtypes, device))


MOMENTUM_ONLY = _MomentumBucket()


def assign(
    matrix: Matrix, dtype: torch.dtype, steps: tuple[Step, ...], alignment: int
) -> tuple[MatrixBucket, Row]:
    """Lays a matrix out in a slot, padded to `alignment`, and returns its bucket and row.

    Transposing a matrix or permuting its rows or columns does the same to the result. So the slot
    follows the parameter's memory order, and packing is a plain copy.
    """
    shape, param_strides = matrix.row.shape, matrix.row.regions[Operand.PARAM].strides
    inner_first = sorted((d for d in range(len(shape)) if shape[d] > 1), key=lambda d: param_strides[d])
    out_is_inner = bool(inner_first) and inner_first[0] < 2
    across = [d for d in inner_first if (d < 2) == out_is_inner]
    down = [d for d in inner_first if (d < 2) != out_is_inner]

    strides, sides, unit = [0] * len(shape), [], 1
    for dims in (across, down):
        length = 1
        for d in dims:
            strides[d] = length * unit
            length *= shape[d]
        unit = -(-length // alignment) * alignment
        sides.append(unit)
    regions = {**matrix.row.regions, Operand.MATRIX: Region(0, 0, tuple(strides))}
    return MatrixBucket(sides[1], sides[0], dtype, bounded_in(dtype, steps)), matrix.row._replace(
        regions=regions
    )


class _Batch:
    def __init__(self, bucket: MatrixBucket, rows: list[Row], dtypes: Dtypes, device: torch.device):
        self._bucket = bucket
        slot_size = bucket.rows * bucket.columns
        self._is_padded = any(torch.Size(row.shape).numel() < slot_size for row in rows)
        placed = []
        for slot, row in enumerate(rows):
            region = row.regions[Operand.MATRIX]._replace(offset=slot * slot_size)
            placed.append(row._replace(regions={**row.regions, Operand.MATRIX: region}))
        self.table = Table(placed, {**dtypes, Operand.MATRIX: bucket.dtype}, device)
        self.workspace_bytes = len(rows) * newton_schulz.workspace_bytes(*bucket[:3])

    def bind(self, workspace: Tensor, tuner: Tuner) -> None:
        self._slots, self._iteration = self._bucket.bind(len(self.table.rows), workspace, tuner)

    def run(self, backend: Backend, operands: Operands, workspace: Tensor) -> None:
        if self._is_padded:
            self._slots.zero_()
        backend.update(Pass.MOMENTUM, self.table, operands)
        backend.update(Pass.PACK, self.table, operands, self._slots)
        self._iteration.run()
        backend.update(Pass.APPLY, self.table, operands, self._iteration.result)
