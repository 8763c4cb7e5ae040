"""The bytes of weights, gradients, state and matrices that a pass reads and writes, from its table alone."""

import contextlib
import math
from unittest import mock

import torch

from fused_optim_kernels.interface import Pass
from fused_optim_kernels.line_table import LinePass, operands_of
from fused_optim_kernels.table import Operand

PARAM, GRAD, STATE0, STATE1, STATE2, MATRIX, MASTER, AVERAGE = Operand
# 2 for an operand that is read and written.
_MOVES = {
    Pass.SUM_SQUARES: {GRAD: 1},
    Pass.ADAMW: {GRAD: 1, PARAM: 2, MASTER: 2, AVERAGE: 2, STATE0: 2, STATE1: 2, STATE2: 2},
    Pass.MOMENTUM_AND_NORM: {GRAD: 1, STATE0: 2},
    Pass.PACK: {GRAD: 1, STATE0: 1, MATRIX: 1},
    Pass.APPLY: {MATRIX: 1, PARAM: 2, MASTER: 2, AVERAGE: 2},
}


def bytes_moved(kind, table, is_coarse=False, updates_moments=False):
    """A coarse PACK counts as nothing, which it is in a step in which no matrix's scale has changed."""
    assert torch.int8 not in table.formats.values(), "scales are not counted"
    if isinstance(kind, LinePass):
        written = (PARAM, MASTER, AVERAGE) * (kind == LinePass.APPLY) + (
            STATE0,
            STATE1,
            STATE2,
        ) * updates_moments
        times = {op: 1 + (op in written) for op in operands_of(kind, table.formats, updates_moments)}
    elif is_coarse:
        times = {} if kind == Pass.PACK else _MOVES[kind] | {MATRIX: 1}
    else:
        times = _MOVES[kind]
    each = sum(times.get(operand, 0) * dtype.itemsize for operand, dtype in table.formats.items())
    return each * sum(math.prod(row.shape) for row in table.segments)


@contextlib.contextmanager
def counting_passes(after_each):
    """Calls `after_each` with the kind and the bytes of each pass that the Triton backend has launched."""
    from fused_optim_kernels.triton import TritonBackend, walk

    def run_chunks(kind, table, operands, matrices, scales=None, run=walk.run_chunks):
        run(kind, table, operands, matrices, scales)
        after_each(kind, bytes_moved(kind, table, is_coarse=scales is not None))

    def update_lines(kind, table, operands, lines, matrices, run=TritonBackend.update_lines):
        run(kind, table, operands, lines, matrices)
        after_each(kind, bytes_moved(kind, table, updates_moments=lines.updates_moments))

    with (
        mock.patch.object(walk, "run_chunks", run_chunks),
        mock.patch.object(TritonBackend, "update_lines", staticmethod(update_lines)),
    ):
        yield
