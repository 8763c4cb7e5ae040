"""C++ SIMD kernels for the elementwise passes. Products go to torch's BLAS."""

import ctypes
from collections.abc import Container, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from .. import int8_formats, newton_schulz
from ..eager import EagerBackend, product
from ..interface import Control, Iteration, Launch, Method, Pass, unknown_pass
from ..line_table import LineOperands, LinePass, LineTable
from ..restarts import Polynomial
from ..table import Operand, Operands, Table, matrix_scale
from . import library, rules

# The ids of `Format` in csrc/launch.h.
_FORMATS = (
    *(None, torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int16),
    *(int8_formats.ADAM_FIRST, int8_formats.ADAM_SECOND, int8_formats.MOMENTUM),
)


def mirror(matrix: Tensor, width: int) -> Iterator[Launch]:
    """Yields the launch that copies a contiguous matrix's lower half to its upper half."""
    run, side, size = library.load().fused_optim_mirror, len(matrix), matrix.itemsize
    yield lambda: run(matrix.data_ptr(), side, size, torch.get_num_threads())


class CpuBackend:
    """The `Backend` for CPUs."""

    name = "cpu"
    passes: Container[Pass] = set(Pass)
    matrix_dtype = torch.float32
    matrix_alignment = EagerBackend.matrix_alignment
    line_tile = (256, 1024)  # as in csrc/launch.h
    whole_line_bytes: float = 0  # it has no such pass

    normuon_factors = staticmethod(EagerBackend.normuon_factors)
    normuon_rates = staticmethod(EagerBackend.normuon_rates)
    hyperball_rates = staticmethod(EagerBackend.hyperball_rates)
    largest_batch = staticmethod(EagerBackend.largest_batch)
    methods = staticmethod(EagerBackend.methods)

    def __init__(self) -> None:
        self.instruction_set, self._kernel = library.choose_kernel()

    @staticmethod
    def iteration(buffers: Sequence[Tensor], steps: tuple[Polynomial, ...], method: Method) -> Iteration:
        bind = partial(product.bind, mirror=mirror)
        return newton_schulz.bind(buffers, steps, method.form, bind, product.full_precision)

    def sum_squares(self, table: Table, operands: Operands) -> Tensor:
        return self.segment_squares(table, operands).sum()

    def segment_squares(self, table: Table, operands: Operands) -> Tensor:
        self.update(Pass.SUM_SQUARES, table, operands)
        return table.segment_sums

    def prepare(self, control: Control, step_scalars: Tensor) -> None:
        arguments = library.Control(
            group_scalars=control.group_scalars.data_ptr(),
            groups=control.groups.data_ptr(),
            steps=control.steps.data_ptr(),
            sum_squares=None if control.sum_squares is None else control.sum_squares.data_ptr(),
            skips=control.skips.data_ptr(),
            max_norm=control.max_norm,
            param_count=len(control.groups),
            skip_nonfinite=control.skip_nonfinite,
            opens_step=control.opens_step,
            rules=rules.all_encoded(control.rules) if control.rules else None,
            rule_count=len(control.rules),
        )
        library.load().fused_optim_prepare(arguments, step_scalars.data_ptr())

    def update(self, kind: Pass, table: Table, operands: Operands, matrices: Tensor | None = None) -> None:
        self._run(kind, table, operands, matrices)

    def update_lines(
        self,
        kind: LinePass,
        table: LineTable,
        operands: Operands,
        lines: LineOperands,
        matrices: Tensor | None,
    ) -> None:
        addresses = map(Tensor.data_ptr, (table.place_records, *lines[:3]))
        given = library.Lines(*addresses, lines.numbers.stride(0), kind, lines.updates_moments)
        self._run(kind, table, operands, matrices, given)

    def _run(
        self,
        kind: Pass | LinePass,
        table: Table,
        operands: Operands,
        matrices: Tensor | None,
        lines: library.Lines | None = None,
    ) -> None:
        if not all(map(_FORMATS.__contains__, table.formats.values())):
            raise unknown_pass(self.name, kind)
        launch = library.Arguments(
            segments=table.records.data_ptr(),
            dims=table.dims.data_ptr(),
            chunk_segments=table.chunk_segments.data_ptr(),
            addresses=operands.addresses.data_ptr(),
            step_scalars=operands.step_scalars.data_ptr(),
            chunk_sums=table.chunk_sums.data_ptr(),
            segment_sums=table.segment_sums.data_ptr(),
            norm_sums=table.norm_sums.data_ptr(),
            skips=None if operands.skips is None else operands.skips.data_ptr(),
            matrices=None if matrices is None else matrices.data_ptr(),
            matrix_scale=1.0 if matrices is None else matrix_scale(matrices.dtype),
            segment_count=len(table.segments),
            chunk_count=len(table.chunk_segments),
            formats=tuple(_FORMATS.index(table.formats.get(operand)) for operand in Operand),
            kind=Pass.APPLY if lines else kind,  # whose constants the line passes use
            stochastic=operands.stochastic,
            tracking=operands.tracking,
            lines=ctypes.pointer(lines) if lines else None,
            rule=table.rule and ctypes.pointer(rules.encoded(table.rule)),
        )
        if not library.load().fused_optim_run(self._kernel, launch, torch.get_num_threads()):
            raise unknown_pass(self.name, kind)
