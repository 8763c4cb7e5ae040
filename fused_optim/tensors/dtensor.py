"""Works out which elements of a tensor a rank holds, from a DTensor's placements."""

import functools
import itertools
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..common import torch_private
from . import wrappers


class Span(NamedTuple):
    """A Span is a range of consecutive indices of one dimension."""

    start: int
    length: int


Spans = tuple[Span, ...]  # along one dimension, in the order in which the local tensor stores them


class Placement(NamedTuple):
    """A Placement says how one axis of a mesh shards a tensor. An axis that replicates it has `None`."""

    dim: int
    stripes: int = 1  # the dimension is first divided into these, and a rank holds a chunk of each
    blocks: tuple[int, ...] = ()  # or into ones of these sizes


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # importing it takes a second
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Any) -> Any:
    """Returns the plain tensor inside a DTensor or a wrapper. Any other value is returned as it is."""
    return wrappers.inner(_shard(tensor))


def _shard(tensor: Any) -> Any:
    return torch_private.local_tensor(tensor) if is_dtensor(tensor) else tensor


def unwrapped(param: Any) -> Any:
    """Returns the parameter without its wrapper subclass, which its state must not inherit."""
    wrappers.learn(shard := _shard(param))
    if (values := wrappers.inner(shard)) is shard:
        return param
    if shard is param:
        return values
    sizes = {"shape": param.shape, "stride": param.stride()}
    return type(param).from_local(values.detach(), param.device_mesh, param.placements, **sizes)


def checked_local(name: str, param: Tensor) -> Any:
    """Returns `local(param)`, after checking any wrapper subclass. Planning calls this first."""
    wrappers.learn(shard := _shard(param))
    wrappers.check_transparent(name, shard)
    return wrappers.inner(shard)


def placements_of(tensor: Any) -> tuple[Placement | None, ...]:
    placements: list[Placement | None] = []
    for placement in tensor.placements:
        stripes = torch_private.stripes_of(placement)
        if stripes is None and not placement.is_replicate():
            raise ValueError(
                f"this DTensor has the placement {placement!r}, but only shards and replicas are supported."
            )
        placements.append(None if stripes is None else Placement(placement.dim % tensor.ndim, stripes))
    return tuple(placements)


def spans_at(
    shape: Sequence[int], placements: Sequence[Placement | None], sizes: Sequence[int], at: Sequence[int]
) -> tuple[Spans, ...]:
    """Returns, for each dimension, the spans that the rank `at` a place in a mesh of `sizes` holds."""
    axes = [(placed, size, index) for placed, size, index in zip(placements, sizes, at) if placed]
    spans = []
    for dim, length in enumerate(shape):
        own = tuple((one.blocks or one.stripes, size, index) for one, size, index in axes if one.dim == dim)
        spans.append(_apply((Span(0, length),), own))
    return tuple(spans)


@functools.lru_cache(maxsize=1 << 14)
def _apply(spans: Spans, placements: tuple[tuple[int | tuple[int, ...], int, int], ...]) -> Spans:
    if not placements:
        return _joined(spans)
    (stripes, count, index), later = placements[0], placements[1:]
    if isinstance(stripes, tuple):  # only a dimension's first placement has blocks
        blocks = map(Span, itertools.accumulate(stripes, initial=0), stripes)
        return _apply(sum((_chunk((block,), count, index) for block in blocks), ()), later)
    if later and stripes == math.prod(size for _, size, _ in later):
        # This is how FSDP2 says that it sharded last, and only that order gives its uneven sizes.
        return _joined(_chunk(_apply(spans, later), count, index))
    held = (_chunk(_chunk(spans, stripes, stripe), count, index) for stripe in range(stripes))
    return _apply(sum(held, ()), later)


def _chunk(spans: Spans, count: int, index: int) -> Spans:
    """Returns one chunk of the joined spans, as `torch.chunk` divides, with empty chunks at the end."""
    size = -(-sum(span.length for span in spans) // count)
    start, end, found = index * size, (index + 1) * size, []
    for span in spans:
        first, last = max(start, 0), min(end, span.length)
        if first < last:
            found.append(Span(span.start + first, last - first))
        start, end = start - span.length, end - span.length
    return tuple(found)


def _joined(spans: Spans) -> Spans:
    joined: list[Span] = []
    for span in spans:
        if joined and sum(joined[-1]) == span.start:
            joined[-1] = Span(joined[-1].start, joined[-1].length + span.length)
        elif span.length:
            joined.append(span)
    return tuple(joined)


def held_spans(tensor: Any) -> tuple[Spans, ...]:
    """Returns the spans that this rank holds, or for an unpickled DTensor, those its saving rank held."""
    if not is_dtensor(tensor):
        return spans_at(tensor.shape, (), (), ())
    mesh = tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        return tuple(() for _ in tensor.shape)
    return spans_at(tensor.shape, placements_of(tensor), mesh.shape, coordinate)


def indices(spans: Spans) -> list[int]:
    return [index for start, length in spans for index in range(start, start + length)]


def is_whole(tensor: Tensor) -> bool:
    return bool(local(tensor).shape == tensor.shape)


def same_elements(first: Tensor, second: Tensor) -> bool:
    """Returns whether this rank holds the same elements of two tensors of one shape."""
    return not (is_dtensor(first) or is_dtensor(second)) or held_spans(first) == held_spans(second)


def part_for(template: Tensor, source: Tensor) -> Tensor:
    """Returns the elements of `source` that this rank holds of `template`. `source` has those, or all."""
    values: Tensor = local(source).detach()
    if same_elements(source, template):
        return values
    if not local(template).numel():
        return values.new_empty(local(template).shape)
    for dim, spans in enumerate(held_spans(template)):
        parts = [values.narrow(dim, *span) for span in spans]
        values = parts[0] if len(parts) == 1 else torch.cat(parts, dim)
    return values


def resized(template: Any, sizes: dict[int, int]) -> Tensor:
    """Returns an empty tensor that is sharded like `template`, but is whole and resized in `sizes`' dims."""
    lengths = (sum(span.length for span in spans) for spans in held_spans(template))
    held = [sizes.get(dim, length) for dim, length in enumerate(lengths)]
    values: Tensor = local(template).new_empty(held)
    if not is_dtensor(template):
        return values
    from torch.distributed.tensor import DTensor, Replicate

    pairs = zip(placements_of(template), template.placements)
    placements = [Replicate() if own and own.dim in sizes else placement for own, placement in pairs]
    whole = torch.empty([sizes.get(dim, size) for dim, size in enumerate(template.shape)], device="meta")
    mesh = template.device_mesh
    return DTensor.from_local(values, mesh, placements, shape=whole.shape, stride=whole.stride())
