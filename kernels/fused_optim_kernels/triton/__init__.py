"""This backend has Triton kernels for CUDA and ROCm. With `TRITON_INTERPRET=1` they run on CPU tensors."""

import math
from collections.abc import Container

import torch
from torch import Tensor

from ..interface import Pass
from ..line_table import LineOperands, LinePass, LineTable
from ..table import Operands
from . import factors, methods, walk, whole_lines
from .floats import INTERPRETED
from .lines import TILE, update_lines
from .passes import PASSES
from .prepare import prepare
from .tiles import ALIGNMENT


class TritonBackend:
    """This is the `Backend` for GPUs."""

    name = "triton"
    passes: Container[Pass] = PASSES
    matrix_dtype = torch.float16  # as fast as bfloat16 on tensor cores, with three more bits
    matrix_alignment = ALIGNMENT
    line_tile = TILE
    whole_line_bytes: float = whole_lines.MOST_BYTES

    sum_squares = staticmethod(walk.sum_squares)
    segment_squares = staticmethod(walk.segment_squares)
    prepare = staticmethod(prepare)
    update = staticmethod(walk.update)
    normuon_factors = staticmethod(factors.normuon_factors)
    normuon_rates = staticmethod(factors.normuon_rates)
    hyperball_rates = staticmethod(factors.hyperball_rates)
    iteration = staticmethod(methods.iteration)
    methods = staticmethod(methods.methods)

    def __init__(self, device: torch.device):
        # The kernels follow raw addresses, so on the wrong device they would crash.
        if INTERPRETED and device.type != "cpu":
            raise RuntimeError(
                f"With TRITON_INTERPRET=1, backend='triton' cannot update tensors on {device}."
            )
        if not INTERPRETED and device.type != "cuda":
            raise RuntimeError(f"backend='triton' needs a CUDA or ROCm device, not {device}.")

    @staticmethod
    def update_lines(
        kind: LinePass, table: LineTable, operands: Operands, lines: LineOperands, matrices: Tensor | None
    ) -> None:
        if kind == LinePass.SUM_BOTH:
            whole_lines.sum_both(table, operands, lines)
        else:
            update_lines(kind, table, operands, lines, matrices)

    @staticmethod
    def largest_batch(device: torch.device) -> float:
        return math.inf
