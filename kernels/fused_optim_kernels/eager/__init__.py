"""This backend uses plain torch operations, on any device. It is also the others' specification."""

import math
from collections.abc import Container, Sequence

import torch
from torch import Tensor

from .. import newton_schulz
from ..interface import Iteration, Method, Pass
from ..restarts import Polynomial
from . import factors, lines, product
from .passes import PASSES, segment_squares, sum_squares, update
from .prepare import prepare


class EagerBackend:
    """This is the `Backend` that uses plain torch operations."""

    name = "eager"
    matrix_dtype = torch.float32
    # A CPU's BLAS rounds by an operand's address. With this, every slot of a batch is aligned alike.
    matrix_alignment = 4
    line_tile = lines.TILE
    whole_line_bytes = math.inf

    sum_squares = staticmethod(sum_squares)
    segment_squares = staticmethod(segment_squares)
    prepare = staticmethod(prepare)
    update = staticmethod(update)
    update_lines = staticmethod(lines.update_lines)
    normuon_factors = staticmethod(factors.normuon_factors)
    normuon_rates = staticmethod(factors.normuon_rates)
    hyperball_rates = staticmethod(factors.hyperball_rates)
    passes: Container[Pass] = PASSES

    @staticmethod
    def largest_batch(device: torch.device) -> float:
        # A batch that stays in cache through its twenty products is up to 30% faster.
        return 8 * 2**20 * torch.get_num_threads() if device.type == "cpu" else math.inf

    @staticmethod
    def methods(batch: Tensor) -> list[Method]:
        return [Method(newton_schulz.forms(batch)[0], "blas", "blas")]

    @staticmethod
    def iteration(buffers: Sequence[Tensor], steps: tuple[Polynomial, ...], method: Method) -> Iteration:
        return newton_schulz.bind(buffers, steps, method.form, product.bind, product.full_precision)
