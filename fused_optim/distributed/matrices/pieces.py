"""Says where the pieces of a sharded matrix lie in the messages, and in its owner's slot."""

import functools
import math
from dataclasses import dataclass

import torch

from fused_optim_kernels.table import Operand, Region, Segment

from ...algorithms import MatrixAlgorithm
from ...algorithms.parts import Part, Piece, dot, whole_matrices
from ...algorithms.transforms import BatchKind
from .balance import Cost

_ALIGNMENT = 8  # elements, so that every piece of a message can use vector loads


def message_size(piece: Piece) -> int:
    return -(-math.prod(piece.shape) // _ALIGNMENT) * _ALIGNMENT


@dataclass(frozen=True)
class SlottedPart(Part):
    """A SlottedPart is a part of a weight, with the slot layout and the cost of its transform."""

    bucket: BatchKind
    slot_strides: tuple[int, ...]
    gain: float
    cost: Cost

    def in_slot(self, piece: Piece, slot: int) -> Region:
        offset = slot * self.bucket.rows * self.bucket.columns + dot(piece.start, self.slot_strides)
        return Region(0, offset, self.slot_strides)

    def in_message(self, piece: Piece, offset: int) -> Region:
        """Returns the piece's region of a message. It is dense, in the order of a contiguous weight."""
        order = list(range(len(piece.shape)))
        if self.dims[0] > self.dims[1]:  # transposed
            order.insert(0, order.pop(2))
        strides, stride = [0] * len(order), 1
        for dim in reversed(order):
            strides[dim], stride = stride, stride * piece.shape[dim]
        return Region(0, offset, tuple(strides))


@functools.lru_cache(maxsize=256)
def slotted_parts(
    algorithm: MatrixAlgorithm, shape: tuple[int, ...], dtype: torch.dtype, alignment: int
) -> list[SlottedPart]:
    view, batch_dims = algorithm.view, algorithm.view.count_batch_dims(shape)
    one = (1,) * batch_dims + shape[batch_dims:]
    whole = Segment(0, one, {Operand.PARAM: Region(0, 0, torch.empty(one, device="meta").stride())}, 0)
    parts = []
    for part, matrix in whole_matrices(view, whole):
        kind, segment = algorithm.lay_out(matrix, part.fans, dtype, alignment)
        message_bytes, transform = math.prod(part.fans) * dtype.itemsize, kind.transform
        cost = Cost(transform.flops(kind), message_bytes, transform.workspace_bytes(kind))
        strides = segment.regions[Operand.MATRIX].strides
        parts.append(
            SlottedPart(**vars(part), bucket=kind, slot_strides=strides, gain=segment.gain, cost=cost)
        )
    return parts
