"""C++ SIMD kernels for the elementwise passes. Products go to torch's BLAS."""

import torch
from torch import Tensor

from ..eager import EagerBackend
from ..interface import Control, Pass, matrix_scale
from ..table import Operand, Operands, Table
from . import library

_FORMATS = (None, torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int16, torch.int8)


class CpuBackend:
    name = "cpu"
    matrix_dtype = torch.float32
    matrix_alignment = 1

    largest_batch = staticmethod(EagerBackend.largest_batch)
    methods = staticmethod(EagerBackend.methods)
    iteration = staticmethod(EagerBackend.iteration)

    def __init__(self) -> None:
        self.instruction_set, self._kernel = library.choose_kernel()

    def sum_squares(self, table: Table, operands: Operands) -> Tensor:
        self.update(Pass.SUM_SQUARES, table, operands)
        return table.row_sums.sum()

    def prepare(self, control: Control, coefficients: Tensor) -> None:
        arguments = library.Control(
            options=control.options.data_ptr(),
            groups=control.groups.data_ptr(),
            steps=control.steps.data_ptr(),
            sum_squares=None if control.sum_squares is None else control.sum_squares.data_ptr(),
            max_norm=control.max_norm,
            owners=len(control.groups),
            skip_nonfinite=control.skip_nonfinite,
        )
        library.load().fused_optim_prepare(arguments, coefficients.data_ptr())

    def update(self, kind: Pass, table: Table, operands: Operands, matrices: Tensor | None = None) -> None:
        launch = library.Launch(
            rows=table.records.data_ptr(),
            dims=table.dims.data_ptr(),
            chunk_rows=table.chunk_rows.data_ptr(),
            addresses=operands.addresses.data_ptr(),
            coefficients=operands.coefficients.data_ptr(),
            chunk_sums=table.chunk_sums.data_ptr(),
            row_sums=table.row_sums.data_ptr(),
            matrices=None if matrices is None else matrices.data_ptr(),
            matrix_scale=1.0 if matrices is None else matrix_scale(matrices.dtype),
            row_count=len(table.rows),
            chunk_count=len(table.chunk_rows),
            formats=tuple(_FORMATS.index(table.dtypes.get(operand)) for operand in Operand),
            kind=kind,
            stochastic=operands.stochastic,
        )
        library.load().fused_optim_run(self._kernel, launch, torch.get_num_threads())
