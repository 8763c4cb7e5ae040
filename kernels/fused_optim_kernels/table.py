"""Tables: many tensors' elementwise work, described once so that one launch can do it all.

A table holds geometry only. Addresses come with each launch, in `Operands`, so a table can neither
go stale when a tensor moves nor keep a replaced tensor's memory alive.
"""

import math
import struct
from array import array
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .int8_formats import Int8Format
from .rule import Rule

CHUNK = 8192
"""Elements in one unit of work: enough to hide a GPU program's table look-ups."""


class Operand(IntEnum):
    """The roles in which a pass meets tensors."""

    PARAM = 0
    GRAD = 1
    STATE0 = 2  # an algorithm names these three
    STATE1 = 3
    STATE2 = 4
    MATRIX = 5  # a slot in a batch of matrices
    MASTER = 6  # of a 16-bit parameter: float32, or int16 remainders
    AVERAGE = 7  # of the weight, over the steps


Format = torch.dtype | Int8Format
Formats = dict[Operand, Format]


class SegmentField(IntEnum):
    """The 64-bit words of an encoded segment, as in csrc/launch.h."""

    PARAM_INDEX = 0
    NUMEL = 1
    FIRST_CHUNK = 2
    NDIM = 3
    FIRST_DIM = 4
    DENSE = 5
    NOISE_ID = 6
    GAIN = 7
    TENSOR = 8
    BYTE_OFFSET = TENSOR + len(Operand)
    END = BYTE_OFFSET + len(Operand)


DIM_WORDS = 1 + len(Operand)
"""An encoded dimension is its size, then each operand's stride. The innermost comes first."""

_SEGMENT = struct.Struct(f"={SegmentField.GAIN:d}qd{2 * len(Operand)}q")


class Region(NamedTuple):
    """A strided view, in real elements, from the first element of `Operands.tensors[tensor]`."""

    tensor: int
    offset: int
    strides: tuple[int, ...]


class Segment(NamedTuple):
    """One entry of a table: views of one shape, whose elements correspond by index."""

    param_index: int  # selects the step_scalars
    shape: tuple[int, ...]
    regions: dict[Operand, Region]
    noise_id: int  # selects the stream of rounding noise
    gain: float = 1.0  # multiplies the step size
    matrix: int = 0  # for the planner: which of its parameter's matrices it is of


class Norm(IntEnum):
    """The rows of `Table.norm_sums`."""

    GRADIENT = 0  # as it was given
    UPDATE = 1  # the stored weight, or its master, less what it was
    WEIGHT = 2


class Tracking(IntEnum):
    """Which `Norm`s the passes sum on their way, as in csrc/launch.h. SUM_SQUARES always sums its own."""

    NOTHING = 0
    WEIGHTS = 1  # `UPDATE` and `WEIGHT`, in a pass that writes weights
    EVERYTHING = 2  # and `GRADIENT`, in one that updates a moment


class Operands(NamedTuple):
    """What the segments of a device's tables refer to in one step."""

    tensors: Sequence[Tensor | None]  # a missing gradient is None; an 8-bit moment is followed by its scales
    addresses: Tensor  # int64; a missing gradient is 0
    step_scalars: Tensor  # parameters x StepScalar
    stochastic: bool = False  # how 16-bit parameters without a master are rounded
    tracking: Tracking = Tracking.NOTHING
    skips: Tensor | None = None  # by `Skips`. With it, the passes guard against non-finite gradients.


def matrix_scale(dtype: torch.dtype) -> float:
    """Returns the factor by which a Newton-Schulz batch is stored too large.

    A large matrix of norm 1 has entries that float16 can only hold as subnormals.
    """
    return 1024.0 if dtype == torch.float16 else 1.0


def sum_dtype(device: torch.device) -> torch.dtype:
    """The dtype of sums and step_scalars."""
    if device.type == "xpu" and not torch.xpu.get_device_properties(device).has_fp64:
        return torch.float32
    return torch.float32 if device.type == "mps" else torch.float64


def upload(values: "array[Any] | bytearray", dtype: torch.dtype, device: torch.device) -> Tensor:
    """Moves host data to a device without waiting for it. `values` must not change afterwards."""
    if not values:
        return torch.empty(0, dtype=dtype, device=device)
    host = torch.frombuffer(values, dtype=dtype)
    if device.type == "cuda":
        # A fresh pinned block: torch will not hand it out again until this copy has run, or, in a
        # CUDA graph, while the graph lives.
        return host.pin_memory().to(device, non_blocking=True)
    return host.to(device, sum_dtype(device) if dtype.is_floating_point else dtype, copy=True)


def upload_integers(values: Iterable[int], device: torch.device) -> Tensor:
    return upload(array("q", values), torch.int64, device)


def _in_memory_order(segment: Segment, leader: Operand) -> Segment:
    """Sorts dimensions by one operand's strides, outermost first, and drops those of size 1."""
    strides = segment.regions[leader].strides
    order = sorted((d for d, size in enumerate(segment.shape) if size != 1), key=lambda d: -strides[d])
    regions = {
        operand: Region(region.tensor, region.offset, tuple(region.strides[d] for d in order) or (1,))
        for operand, region in segment.regions.items()
    }
    return segment._replace(shape=tuple(segment.shape[d] for d in order) or (1,), regions=regions)


def _encode_dims(segment: Segment) -> list[list[int]]:
    """Merges each dimension into the one inside it wherever all operands allow."""
    dims: list[list[int]] = []
    for d in reversed(range(len(segment.shape))):
        strides = [segment.regions[op].strides[d] if op in segment.regions else 0 for op in Operand]
        if dims and strides == [stride * dims[-1][0] for stride in dims[-1][1:]]:
            dims[-1][0] *= segment.shape[d]
        else:
            dims.append([segment.shape[d], *strides])
    return dims


class Table:
    """Segments with the same formats on one device.

    Their elements are numbered in the parameter's order in memory. With 8-bit moments it is in theirs, so
    that a segment for a whole tensor meets each block in one piece.
    """

    def __init__(
        self, segments: Sequence[Segment], formats: Formats, device: torch.device, rule: Rule | None = None
    ):
        """Encodes the segments. The passes RULE and DIRECTION need a `rule`."""
        self.rule = rule
        self.is_int8 = isinstance(formats.get(Operand.STATE0), Int8Format)
        self.segments = list(map(self._arranged, segments))
        self.formats = formats
        self.device = device
        self.compute_dtype = torch.float64 if torch.float64 in formats.values() else torch.float32

        records, all_dims, chunk_segments = bytearray(), array("q"), array("i")
        self.first_chunks: list[int] = []
        for index, segment in enumerate(self.segments):
            dims, regions = self._dims(segment), segment.regions
            self.first_chunks.append(len(chunk_segments))
            numel = torch.Size(segment.shape).numel()
            records += _SEGMENT.pack(
                segment.param_index,
                numel,
                len(chunk_segments),
                len(dims),
                len(all_dims) // DIM_WORDS,
                len(dims) == 1 and all(dims[0][1 + op] == 1 for op in regions),
                segment.noise_id,
                segment.gain,
                *(regions[op].tensor if op in regions else 0 for op in Operand),
                *(regions[op].offset * formats[op].itemsize if op in regions else 0 for op in Operand),
            )
            for dim in dims:
                all_dims.extend(dim)
            chunk_segments.extend(array("i", [index]) * self._chunk_count(segment))

        self.records = upload(records, torch.int64, device)
        self.dims = upload(all_dims, torch.int64, device)
        self.chunk_segments = upload(chunk_segments, torch.int32, device)
        # Sums of squares. A fixed order of addition, without atomics, makes every run repeat.
        self.chunk_sums = torch.zeros(len(chunk_segments), dtype=sum_dtype(device), device=device)
        self.segment_sums = torch.zeros(len(segments), dtype=sum_dtype(device), device=device)
        # These outlast the step. Only a segment's total means anything.
        self.norm_sums = torch.zeros(len(Norm), len(chunk_segments), dtype=sum_dtype(device), device=device)

    @property
    def param_indices(self) -> Tensor:
        """Each segment's."""
        return self.records.view(-1, SegmentField.END)[:, SegmentField.PARAM_INDEX]

    def _arranged(self, segment: Segment) -> Segment:
        return _in_memory_order(segment, Operand.STATE0 if self.is_int8 else Operand.PARAM)

    def _dims(self, segment: Segment) -> list[list[int]]:
        return _encode_dims(segment)

    def _chunk_count(self, segment: Segment) -> int:
        return -(-math.prod(segment.shape) // CHUNK)
