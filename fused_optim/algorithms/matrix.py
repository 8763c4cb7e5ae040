"""Defines what Muon and its relatives share: a momentum is packed into batches, transformed and applied."""

from dataclasses import dataclass

import torch

from fused_optim_kernels.int8_formats import Int8Format
from fused_optim_kernels.interface import Backend, Pass
from fused_optim_kernels.table import Format, Formats, Operand, Region, Segment

from . import hyperball
from .base import Algorithm, Launches
from .matrix_view import MatrixView
from .parts import whole_matrices
from .shape_scale import ShapeScale
from .stack import Stack
from .transforms import BatchKind, MatrixTransform


def noise_stream(noise_id: int, number: int) -> int:
    """Returns the id of one of the many streams of rounding noise within a parameter."""
    return (noise_id + number * 0x9E3779B1) % 2**32


@dataclass(frozen=True)
class MatrixAlgorithm(Algorithm):
    """A MatrixAlgorithm updates each matrix by a transform of that whole matrix's momentum."""

    view: MatrixView
    transform: MatrixTransform
    dtype: torch.dtype | None  # the transform's, if the user chose one
    scale: ShapeScale
    hyperball: bool

    @property
    def stacked_view(self) -> MatrixView | None:
        return self.view if self.hyperball else None

    def finish(self, stack: Stack) -> None:
        hyperball.descend(stack)

    def slot_dtype(self, param_format: Format, backend: Backend) -> torch.dtype:
        if self.dtype:
            return self.dtype
        return torch.float64 if param_format == torch.float64 else self.transform.default_dtype(backend)

    def prelude(self, formats: Formats) -> Pass | None:
        return Pass.MOMENTUM if isinstance(formats[Operand.STATE0], Int8Format) else None

    def divide(self, whole: Segment, formats: Formats, backend: Backend) -> Launches:
        dtype, alignment = self.slot_dtype(formats[Operand.PARAM], backend), self.transform.alignment(backend)
        for number, (part, matrix) in enumerate(whole_matrices(self.view, whole)):
            kind, segment = self.lay_out(matrix, part.fans, dtype, alignment)
            yield kind, segment._replace(noise_id=noise_stream(segment.noise_id, number), matrix=number)

    def lay_out(
        self, segment: Segment, fans: tuple[int, int], dtype: torch.dtype, alignment: int
    ) -> tuple[BatchKind, Segment]:
        """Gives a matrix its shape scale, and its strides in a slot that is padded to `alignment`."""
        shape = segment.shape
        inner_first, out_is_inner = [d for d in range(len(shape)) if shape[d] > 1], False
        if self.transform.is_equivariant:  # the slot follows the weight's memory, so packing is a plain copy
            inner_first.sort(key=segment.regions[Operand.PARAM].strides.__getitem__)
            out_is_inner = bool(inner_first) and inner_first[0] < 2
        else:
            inner_first.reverse()
        across = [d for d in inner_first if (d < 2) == out_is_inner]
        down = [d for d in inner_first if (d < 2) != out_is_inner]

        strides, padded, unit = [0] * len(shape), [], 1
        for dims in (across, down):
            length = 1
            for d in dims:
                strides[d] = length * unit
                length *= shape[d]
            unit = -(-length // alignment) * alignment
            padded.append(unit)
        regions = {**segment.regions, Operand.MATRIX: Region(0, 0, tuple(strides))}
        kind = BatchKind(padded[1], padded[0], dtype, self.transform.in_dtype(dtype))
        return kind, segment._replace(regions=regions, gain=self.scale(*fans))
