"""Copies many strided boxes from one buffer to another in a single launch."""

from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from .interface import STEP_WIDTH, Backend, Pass, StepScalar
from .table import (
    Formats,
    Operand,
    Operands,
    Region,
    Segment,
    Table,
    matrix_scale,
    sum_dtype,
    upload,
    upload_integers,
)


class Copies:
    """This copies boxes exactly, by running the APPLY pass with a decay factor of 0 and a step of −1.

    A destination element that is not finite becomes NaN, because it is multiplied by zero.
    """

    def __init__(
        self,
        boxes: Sequence[tuple[tuple[int, ...], Region, Region]],
        dtype: torch.dtype,
        device: torch.device,
    ):
        """Takes each box as a shape, its source and its destination."""
        operands = (Operand.MATRIX, Operand.PARAM, Operand.GRAD)  # a segment without a gradient is skipped
        segments = [
            Segment(0, shape, dict(zip(operands, (source, target, target))), 0, gain=-matrix_scale(dtype))
            for shape, source, target in boxes
        ]
        self._table = Table(segments, dict.fromkeys(operands, dtype), device)
        self._coefficients = _copying_scalars(device)
        self._address: int | None = None

    def run(self, backend: Backend, source: Tensor, destination: Tensor) -> None:
        if destination.data_ptr() != self._address:
            self._address = destination.data_ptr()
            self._addresses = upload_integers([self._address], destination.device)
        backend.update(
            Pass.APPLY, self._table, Operands([destination], self._addresses, self._coefficients), source
        )


class Packed:
    """This copies boxes of a step's tensors exactly: into one buffer by PACK, and back by APPLY."""

    def __init__(
        self,
        boxes: Sequence[tuple[tuple[int, ...], Region, Region]],
        dtype: torch.dtype,
        device: torch.device,
    ):
        """Takes each box as a shape, its region in a `dtype` tensor, and that in the `sum_dtype` buffer."""
        operands = (Operand.PARAM, Operand.GRAD, Operand.STATE0)
        segments = [
            Segment(0, shape, {**dict.fromkeys(operands, own), Operand.MATRIX: packed}, 0, gain=-1)
            for shape, own, packed in boxes
        ]
        formats: Formats = {**dict.fromkeys(operands, dtype), Operand.MATRIX: sum_dtype(device)}
        self._table, self._scalars = Table(segments, formats, device), _copying_scalars(device)
        self._table.segment_sums.fill_(1)

    def read(self, backend: Backend, operands: Operands, buffer: Tensor) -> None:
        backend.update(Pass.PACK, self._table, Operands(*operands[:2], self._scalars), buffer)

    def write(self, backend: Backend, operands: Operands, buffer: Tensor) -> None:
        backend.update(Pass.APPLY, self._table, Operands(*operands[:2], self._scalars), buffer)


def _copying_scalars(device: torch.device) -> Tensor:
    ones = [float(column in (StepScalar.ACTIVE, StepScalar.STEP_SIZE)) for column in range(STEP_WIDTH)]
    return upload(array("d", ones), torch.float64, device).to(sum_dtype(device))[None]
