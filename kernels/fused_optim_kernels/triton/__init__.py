"""This backend has Triton kernels for CUDA and ROCm. With `TRITON_INTERPRET=1` they run on CPU tensors."""

import math
from collections.abc import Container

import torch

from ..interface import Pass
from . import lines, methods, walk
from .floats import INTERPRETED
from .passes import PASSES
from .prepare import prepare
from .tiles import ALIGNMENT


class TritonBackend:
    """This is the `Backend` for GPUs."""

    name = "triton"
    passes: Container[Pass] = PASSES
    matrix_dtype = torch.float16  # as fast as bfloat16 on tensor cores, with three more bits
    matrix_alignment = ALIGNMENT
    line_tile = lines.TILE

    sum_squares = staticmethod(walk.sum_squares)
    segment_squares = staticmethod(walk.segment_squares)
    prepare = staticmethod(prepare)
    update = staticmethod(walk.update)
    update_lines = staticmethod(lines.update_lines)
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
    def largest_batch(device: torch.device) -> float:
        return math.inf
