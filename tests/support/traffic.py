"""The bytes of weights, gradients, state and matrices that a pass reads and writes, from its table alone."""

import math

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


def bytes_moved(kind, table):
    assert torch.int8 not in table.formats.values(), "scales are not counted"
    if isinstance(kind, LinePass):
        times = {
            op: 1 + (kind == LinePass.APPLY and op in (PARAM, MASTER, AVERAGE))
            for op in operands_of(kind, table.formats)
        }
    else:
        times = _MOVES[kind]
    each = sum(times.get(operand, 0) * dtype.itemsize for operand, dtype in table.formats.items())
    return each * sum(math.prod(row.shape) for row in table.segments)
