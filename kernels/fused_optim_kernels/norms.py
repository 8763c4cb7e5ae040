"""Sums the squares of many tensors in one launch, without overflow or a temporary."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import select_backend
from .interface import STEP_WIDTH
from .table import Operand, Operands, Region, Segment, Table, sum_dtype, upload_integers


def sum_squares(tensors: Sequence[Tensor]) -> Tensor:
    """Returns the sum of the squares of tensors that have one dtype and one device."""
    device = tensors[0].device
    reals = [t.resolve_conj().resolve_neg() for t in tensors if t.numel()]
    reals = [torch.view_as_real(t) if t.is_complex() else t for t in reals]
    step_scalars = torch.zeros(1, STEP_WIDTH, dtype=sum_dtype(device), device=device)
    if not reals:
        return step_scalars.sum()
    operands = (Operand.PARAM, Operand.GRAD)  # a table follows the first's order in memory
    segments = [
        Segment(0, tuple(tensor.shape), dict.fromkeys(operands, Region(index, 0, tensor.stride())), 0)
        for index, tensor in enumerate(reals)
    ]
    addresses = upload_integers(map(Tensor.data_ptr, reals), device)
    table = Table(segments, dict.fromkeys(operands, reals[0].dtype), device)
    return select_backend(device).sum_squares(table, Operands(reals, addresses, step_scalars))
