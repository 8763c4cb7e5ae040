"""Divides a table's chunks into buckets, each of which needs a bounded part of the state."""

import bisect
import functools
import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

from .int8_formats import BLOCK, Int8Format
from .table import Operand, Region, Segment, Table

ALIGNMENT = 256
"""A span keeps its offset modulo this in a buffer, so that the kernels take an ordinary step's paths."""


class Span(NamedTuple):
    """A Span is a range of bytes of one of the step's tensors."""

    start: int
    end: int
    operand: Operand
    gradient: int  # the index of the tensor without which no kernel touches it


Spans = dict[int, Span]  # by the tensor's index


class Bucket(NamedTuple):
    """A Bucket is some consecutive chunks, and all the state that they can touch."""

    chunks: range
    spans: Spans


def size_of(spans: Spans) -> int:
    return sum(span.end - span.start + ALIGNMENT for span in spans.values())


def _reach(shape: tuple[int, ...], region: Region, first: int, last: int) -> tuple[int, int]:
    """Returns offsets between which a view has its elements from number `first` to number `last`."""
    offsets, positions, reach, is_ascending = [region.offset] * 2, [first, last], 0, True
    for size, stride in zip(reversed(shape), reversed(region.strides)):
        is_ascending &= size == 1 or stride > reach
        reach += (size - 1) * stride
        offsets = [offset + position % size * stride for offset, position in zip(offsets, positions)]
        positions = [position // size for position in positions]
    return (offsets[0], offsets[1]) if is_ascending else (region.offset, region.offset + reach)


def _spans(table: Table, segment: Segment, operands: Collection[Operand], units: range) -> Spans:
    elements, spans = table.unit_of(segment)[1], Spans()
    positions = units.start * elements, min(units.stop * elements, math.prod(segment.shape)) - 1
    for operand in operands:
        region, format = segment.regions[operand], table.formats[operand]
        first, last = _reach(segment.shape, region, *positions)
        owner = operand, segment.regions[Operand.GRAD].tensor
        spans[region.tensor] = Span(first * format.itemsize, (last + 1) * format.itemsize, *owner)
        if isinstance(format, Int8Format):
            spans[region.tensor + 1] = Span(first // BLOCK, last // BLOCK + 1, *owner)
    return spans


def _adding(
    table: Table, segment: Segment, operands: Collection[Operand], held: Spans, units: range, count: int
) -> tuple[int, Spans]:
    """Returns the bytes that the first units add, and their spans, widened by what is `held` already."""
    more = _spans(table, segment, operands, units[:count])
    shared = {index: held[index] for index in more if index in held}
    for index, old in shared.items():
        more[index] = old._replace(start=min(old.start, more[index].start), end=max(old.end, more[index].end))
    return size_of(more) - size_of(shared), more


def buckets_of(table: Table, operands: Collection[Operand], limit: int) -> Iterator[Bucket]:
    """Yields buckets whose spans of `operands` take at most `limit` bytes, unless one unit needs more."""
    start, held, size = 0, Spans(), 0
    for segment, first_chunk in zip(table.segments, table.first_chunks):
        chunks, elements = table.unit_of(segment)
        left = range(-(-math.prod(segment.shape) // elements))
        while left:
            adding = functools.partial(_adding, table, segment, operands, held, left)
            room = max(limit - size, 0 if held else adding(1)[0])
            count = len(left)
            if adding(count)[0] > room:
                count = bisect.bisect_left(range(1, count), True, key=lambda n: adding(n)[0] > room)
            if count:
                added, spans = adding(count)
                held.update(spans)
                size, left = size + added, left[count:]
            if left:
                end = first_chunk + left.start * chunks
                yield Bucket(range(start, end), held)
                start, held, size = end, Spans(), 0
    yield Bucket(range(start, len(table.chunks)), held)
