"""Copies many strided boxes from one buffer to another in a single launch."""

from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from .interface import Backend, Pass, StepScalar, matrix_scale
from .table import Operand, Operands, Region, Segment, Table, upload, upload_integers, wide_dtype


class Copies:
    """This is the APPLY pass with no decay left and a step of −1, which is exact.

    So a destination element that is not finite becomes NaN: it is multiplied by zero.
    """

    def __init__(
        self,
        boxes: Sequence[tuple[tuple[int, ...], Region, Region]],
        dtype: torch.dtype,
        device: torch.device,
    ):
        """Each box is a shape, its source and its destination."""
        operands = (Operand.MATRIX, Operand.PARAM, Operand.GRAD)  # a segment without a gradient is skipped
        segments = [
            Segment(0, shape, dict(zip(operands, (source, target, target))), 0, gain=-matrix_scale(dtype))
            for shape, source, target in boxes
        ]
        self._table = Table(segments, dict.fromkeys(operands, dtype), device)
        ones = [float(column in (StepScalar.ACTIVE, StepScalar.STEP_SIZE)) for column in StepScalar]
        self._coefficients = upload(array("d", ones), torch.float64, device).to(wide_dtype(device))[None]
        self._address: int | None = None

    def run(self, backend: Backend, source: Tensor, destination: Tensor) -> None:
        if destination.data_ptr() != self._address:
            self._address = destination.data_ptr()
            self._addresses = upload_integers([self._address], destination.device)
        backend.update(
            Pass.APPLY, self._table, Operands([destination], self._addresses, self._coefficients), source
        )
