"""Streams state that lives on the host through a ring of buffers on the device.

One stream fills the buffers, the current one runs the kernels on them, and a third writes them back. Events
order the three, so the host never waits, and copies in both directions run beside the kernels.

A kernel finds its tensors by their addresses. So for each bucket, a tensor's address becomes the one that it
would have if all of it lay around the span that is in the buffer, and the kernel runs as in an ordinary step.
"""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from .buckets import ALIGNMENT, Bucket, buckets_of, size_of
from .interface import MOMENTS, OPERANDS_OF, UPDATES_MOMENTS, Pass
from .line_table import LinePass, operands_of
from .table import Operand, Operands, Table, upload_integers

BUFFERS = 6  # enough that a batch of Muon's momenta is still there for its second pass
LARGEST_BUFFER = 2**27
SMALLEST_BUFFER = 2**18

_COPIES_OF_WEIGHTS = {Operand.MASTER, Operand.AVERAGE}


def buffer_bytes(state_bytes: int) -> int:
    """Returns a size at which the ring holds well under half of the state."""
    return min(LARGEST_BUFFER, max(SMALLEST_BUFFER, state_bytes // 16))


def _touched(kind: IntEnum, table: Table, updates_moments: bool) -> tuple[frozenset[Operand], set[Operand]]:
    """Returns the state that a pass reads, and the part of it that the pass writes."""
    if isinstance(kind, LinePass):
        read, writes_weights = operands_of(kind, table.formats, updates_moments), kind == LinePass.APPLY
    else:
        read, writes_weights = OPERANDS_OF[Pass(kind)] & table.formats.keys(), True
        updates_moments = kind in UPDATES_MOMENTS and not (kind == Pass.MOMENTUM_AND_NORM and table.is_int8)
    written = {*(MOMENTS if updates_moments else ()), *(_COPIES_OF_WEIGHTS if writes_weights else ())}
    return frozenset(read & {*MOMENTS, *_COPIES_OF_WEIGHTS}), written


class _Copy(NamedTuple):
    """A _Copy is one span: its bytes on the host, and their place in a buffer."""

    host: Tensor
    offset: int
    is_written: bool


_Ranges = list[tuple[int, int]]  # of the host's addresses


def _overlap(first: _Ranges, second: _Ranges) -> bool:
    merged = sorted(first + second)  # neither list overlaps itself
    return any(start < end for (_, end), (start, _) in itertools.pairwise(merged))


@dataclass
class _Buffer:
    """A _Buffer holds one bucket's state. It is free again, and the host has its results, after `is_done`."""

    memory: Tensor
    is_done: Any = None  # an event
    holds: _Ranges = field(default_factory=list)  # while those are the host's values too
    has_written: _Ranges = field(default_factory=list)


class _NoStream:
    """A CPU runs each copy at once."""

    def wait_stream(self, other: Any) -> None: ...
    def wait_event(self, event: Any) -> None: ...
    def record_event(self) -> None: ...
    def synchronize(self) -> None: ...


class Streamer:
    """A Streamer is one device's `Streaming`."""

    def __init__(self, device: torch.device, size: int):
        """Takes the size of each buffer."""
        self.size, self._device, self._turn = size, device, 0
        self._inward: Any = torch.cuda.Stream(device) if device.type == "cuda" else _NoStream()
        self._outward: Any = torch.cuda.Stream(device) if device.type == "cuda" else _NoStream()
        self._buffers = [_Buffer(self._allocate(size)) for _ in range(BUFFERS)]
        self._buckets = WeakKeyDictionary[Table, dict[frozenset[Operand], list[Bucket]]]()

    def _current(self) -> Any:
        return torch.cuda.current_stream(self._device) if self._device.type == "cuda" else self._inward

    def _on(self, stream: Any) -> Any:
        return torch.cuda.stream(stream) if self._device.type == "cuda" else contextlib.nullcontext()

    def _allocate(self, size: int) -> Tensor:
        memory = torch.empty(size, dtype=torch.uint8, device=self._device)
        self._inward.wait_stream(self._current())  # whose earlier work may still use that memory
        for stream in (self._inward, self._outward) if memory.is_cuda else ():
            memory.record_stream(stream)
        return memory

    def forget(self) -> None:
        """Has each bucket be copied in again, since the host may have changed its state."""
        for buffer in self._buffers:
            buffer.holds = []

    def wait(self) -> None:
        if any(buffer.is_done for buffer in self._buffers):
            self._outward.synchronize()
        self.forget()
        for buffer in self._buffers:
            buffer.is_done, buffer.has_written = None, []

    def launches(
        self, kind: IntEnum, table: Table, operands: Operands, updates_moments: bool
    ) -> Iterator[range]:
        read, written = _touched(kind, table, updates_moments)
        known = self._buckets.setdefault(table, {})
        if read not in known:
            known[read] = list(buckets_of(table, read, self.size)) if read else [Bucket(table.chunks, {})]
        for bucket in known[read]:
            copies, starts = _lay_out(bucket, operands, written)
            if not copies:
                yield bucket.chunks
                continue
            buffer = self._bring(copies, size_of(bucket.spans))
            addresses = [buffer.memory.data_ptr() + start for start in starts.values()]
            operands.addresses.index_copy_(
                0, *upload_integers([*starts, *addresses], self._device).view(2, -1)
            )
            try:
                yield bucket.chunks
            finally:
                self._send_back(buffer, [copy for copy in copies if copy.is_written])

    def _bring(self, copies: list[_Copy], size: int) -> _Buffer:
        """Returns a buffer that has these spans, by the time that the current stream gets there."""
        wanted = _ranges_of(copies)
        buffer = next((one for one in self._buffers if one.holds == wanted), None)
        if buffer and not any(copy.is_written for copy in copies):
            return buffer
        buffer, self._turn = self._buffers[self._turn], (self._turn + 1) % BUFFERS
        for other in self._buffers:
            if other.is_done and (other is buffer or _overlap(wanted, other.has_written)):
                self._inward.wait_event(other.is_done)
        if len(buffer.memory) < size:  # as for state whose layout is not its weight's
            buffer.memory = self._allocate(size)
        with self._on(self._inward):
            for host, offset, _ in copies:
                buffer.memory[offset : offset + len(host)].copy_(host, non_blocking=True)
        self._current().wait_stream(self._inward)
        buffer.holds, buffer.has_written = wanted, []
        return buffer

    def _send_back(self, buffer: _Buffer, copies: list[_Copy]) -> None:
        self._outward.wait_stream(self._current())
        with self._on(self._outward):
            for host, offset, _ in copies:
                host.copy_(buffer.memory[offset : offset + len(host)], non_blocking=True)
        buffer.is_done = self._outward.record_event()
        if copies:
            buffer.has_written = _ranges_of(copies)
            for other in self._buffers:
                if other is not buffer and _overlap(buffer.has_written, other.holds):
                    other.holds = []


def _ranges_of(copies: list[_Copy]) -> _Ranges:
    return [(copy.host.data_ptr(), copy.host.data_ptr() + len(copy.host)) for copy in copies]


def _lay_out(bucket: Bucket, operands: Operands, written: set[Operand]) -> tuple[list[_Copy], dict[int, int]]:
    """Returns the copies for parameters with gradients, and where each tensor would start in the buffer."""
    copies, starts, end = [], {}, 0
    for index, span in bucket.spans.items():
        tensor = operands.tensors[index]
        if tensor is not None and operands.tensors[span.gradient] is not None:
            offset, first = (
                end + (span.start - end) % ALIGNMENT,
                int(tensor.storage_offset()) * tensor.itemsize,
            )
            host = tensor.new_empty(0, dtype=torch.uint8)
            host.set_(tensor.untyped_storage(), first + span.start, [span.end - span.start], [1])
            copies.append(_Copy(host, offset, span.operand in written))
            starts[index], end = offset - span.start, offset + len(host)
    return copies, starts
