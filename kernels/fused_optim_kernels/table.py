"""Tables: many tensors' elementwise work, described once so that one launch can do it all.

A table holds geometry only. Addresses come with each launch, in `Operands`, so a table can neither
go stale when a tensor moves nor keep a replaced tensor's memory alive.
"""

import struct
from array import array
from collections.abc import Container, Iterable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import int8_formats

CHUNK = 8192
"""Elements in one unit of work: enough to hide a GPU program's table look-ups."""


class Operand(IntEnum):
    PARAM = 0
    GRAD = 1
    FIRST = 2  # the first moment, or Muon's momentum
    SECOND = 3
    PEAK = 4  # AMSGrad's largest second moment
    MATRIX = 5  # a slot in a Newton-Schulz batch
    MASTER = 6  # of a 16-bit parameter: float32, or int16 remainders


class RowField(IntEnum):
    """The 64-bit words of an encoded row, as in csrc/launch.h."""

    OWNER = 0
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

_ROW = struct.Struct(f"={RowField.GAIN:d}qd{2 * len(Operand)}q")


class Region(NamedTuple):
    """A strided view, in real elements, from the first element of `Operands.tensors[tensor]`."""

    tensor: int
    offset: int
    strides: tuple[int, ...]


class Row(NamedTuple):
    """Views of one shape whose elements correspond by index."""

    owner: int  # selects the coefficients
    shape: tuple[int, ...]
    regions: dict[Operand, Region]
    noise_id: int  # selects the stream of rounding noise
    gain: float = 1.0  # multiplies the step size


class Operands(NamedTuple):
    """What the rows of a device's tables refer to in one step."""

    tensors: Sequence[Tensor | None]  # a missing gradient is None; an 8-bit moment is followed by its scales
    addresses: Tensor  # int64; a missing gradient is 0
    coefficients: Tensor  # owners x Coefficient
    stochastic: bool = False  # how 16-bit parameters without a master are rounded


def code_of(operand: Operand, operands: Container[Operand]) -> int8_formats.Code:
    """The format of an 8-bit moment, in a rule that has these operands."""
    if operand != Operand.FIRST:
        return int8_formats.ADAM_SECOND
    return int8_formats.ADAM_FIRST if Operand.SECOND in operands else int8_formats.MOMENTUM


def wide_dtype(device: torch.device) -> torch.dtype:
    """The dtype of sums and coefficients."""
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
    return host.to(device, wide_dtype(device) if dtype.is_floating_point else dtype, copy=True)


def upload_integers(values: Iterable[int], device: torch.device) -> Tensor:
    return upload(array("q", values), torch.int64, device)


def _in_memory_order(row: Row, leader: Operand) -> Row:
    """Sorts dimensions by one operand's strides, outermost first, and drops those of size 1."""
    strides = row.regions[leader].strides
    order = sorted((d for d, size in enumerate(row.shape) if size != 1), key=lambda d: -strides[d])
    regions = {
        operand: Region(region.tensor, region.offset, tuple(region.strides[d] for d in order) or (1,))
        for operand, region in row.regions.items()
    }
    return row._replace(shape=tuple(row.shape[d] for d in order) or (1,), regions=regions)


def _encode_dims(row: Row) -> list[list[int]]:
    """Merges each dimension into the one inside it wherever all operands allow."""
    dims: list[list[int]] = []
    for d in reversed(range(len(row.shape))):
        strides = [row.regions[op].strides[d] if op in row.regions else 0 for op in Operand]
        if dims and strides == [stride * dims[-1][0] for stride in dims[-1][1:]]:
            dims[-1][0] *= row.shape[d]
        else:
            dims.append([row.shape[d], *strides])
    return dims


class Table:
    """Rows with the same dtypes on one device.

    Their elements are numbered in the parameter's order in memory. With 8-bit moments it is in theirs, so
    that a row for a whole tensor meets each block in one piece.
    """

    def __init__(self, rows: Sequence[Row], dtypes: dict[Operand, torch.dtype], device: torch.device):
        self.is_coded = dtypes.get(Operand.FIRST) == torch.int8
        self.rows = [_in_memory_order(row, Operand.FIRST if self.is_coded else Operand.PARAM) for row in rows]
        self.dtypes = dtypes
        self.device = device
        self.compute_dtype = torch.float64 if torch.float64 in dtypes.values() else torch.float32

        records, all_dims, chunk_rows = bytearray(), array("q"), array("i")
        for index, row in enumerate(self.rows):
            dims, regions = _encode_dims(row), row.regions
            numel = torch.Size(row.shape).numel()
            records += _ROW.pack(
                row.owner,
                numel,
                len(chunk_rows),
                len(dims),
                len(all_dims) // DIM_WORDS,
                len(dims) == 1 and all(dims[0][1 + op] == 1 for op in regions),
                row.noise_id,
                row.gain,
                *(regions[op].tensor if op in regions else 0 for op in Operand),
                *(regions[op].offset * dtypes[op].itemsize if op in regions else 0 for op in Operand),
            )
            for dim in dims:
                all_dims.extend(dim)
            chunk_rows.extend(array("i", [index]) * -(-numel // CHUNK))

        self.records = upload(records, torch.int64, device)
        self.dims = upload(all_dims, torch.int64, device)
        self.chunk_rows = upload(chunk_rows, torch.int32, device)
        # Sums of squares. A fixed order of addition, without atomics, makes every run repeat.
        self.chunk_sums = torch.zeros(len(chunk_rows), dtype=wide_dtype(device), device=device)
        self.row_sums = torch.zeros(len(rows), dtype=wide_dtype(device), device=device)
