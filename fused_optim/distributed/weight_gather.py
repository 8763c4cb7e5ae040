"""Gives every replica the parts of the weights that other replicas have updated, by bucketed all-gathers."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fused_optim_kernels.interface import Backend
from fused_optim_kernels.table import Operands

from ..planning.tasks import Task
from ..tensors import dtensor
from ..tuning.tuner import Tuner
from .rank_group import RankGroup


class GatherSlice(NamedTuple):
    """A GatherSlice is a run of equal boxes of one tensor, each updated by the next rank in turn."""

    tensor: Tensor | int  # a plain parameter, or item of the step's operands
    first_rank: int
    shape: tuple[int, ...]  # the ranks, and then a box
    strides: tuple[int, ...]
    offset: int

    @property
    def box_size(self) -> int:
        return math.prod(self.shape[1:])

    def view(self, operands: Operands) -> Tensor:
        tensor = operands.tensors[self.tensor] if isinstance(self.tensor, int) else self.tensor
        values = dtensor.local(tensor).data  # the step bumps the versions of those that it has changed
        found: Tensor = values.as_strided(self.shape, self.strides, values.storage_offset() + self.offset)
        return found

    def split(self, limit: int) -> Iterator["GatherSlice"]:
        """Yields slices whose boxes have at most `limit` elements."""
        if self.box_size <= limit:
            yield self
            return
        dim = next(dim for dim in range(1, len(self.shape)) if self.shape[dim] > 1)
        length = self.shape[dim]
        step = max(1, limit * length // self.box_size)
        for start in range(0, length, step):
            shape = (*self.shape[:dim], min(step, length - start), *self.shape[dim + 1 :])
            part = self._replace(shape=shape, offset=self.offset + start * self.strides[dim])
            yield from part.split(limit)


def zero_slices(param: Tensor, dim: int, rank_count: int) -> Iterator[GatherSlice]:
    """Yields the full slices of a ZeRO-1 parameter, and then the short one after them."""
    size, strides = -(-param.shape[dim] // rank_count), param.stride()
    full, rest = divmod(param.shape[dim], size)
    for first, count, length in ((0, full, size), (full, 1, rest)):
        if length:
            shape = (count, *param.shape[:dim], length, *param.shape[dim + 1 :])
            stride = size * strides[dim]
            yield GatherSlice(param, first, shape, (stride, *strides), first * stride)


class WeightGather(Task):
    """A WeightGather all-gathers slices of one dtype among the ranks of one group."""

    def __init__(self, slices: list[GatherSlice], ranks: RankGroup, dtype: torch.dtype, bucket_bytes: int):
        self._ranks, self._dtype = ranks, dtype
        limit = max(1024, bucket_bytes // ((ranks.size + 1) * dtype.itemsize))
        ends = [0] * ranks.size  # of each rank's stream, which is sent `limit` elements at a time
        self._buckets: dict[int, list[tuple[GatherSlice, int]]] = defaultdict(list)
        for item in (part for whole in slices for part in whole.split(limit)):
            senders = slice(item.first_rank, item.first_rank + item.shape[0])
            bucket, start = divmod(max(ends[senders]), limit)
            if start + item.box_size > limit:
                bucket, start = bucket + 1, 0
            self._buckets[bucket].append((item, start))
            ends[senders] = [bucket * limit + start + item.box_size] * item.shape[0]
        self.workspace_bytes = min(limit, max(ends)) * (ranks.size + 1) * dtype.itemsize

    def bind(self, workspace: Tensor, tuner: Tuner) -> None:
        self._memory = workspace[: self.workspace_bytes].view(self._dtype)

    def run(self, backend: Backend, operands: Operands) -> None:
        ranks, memory = self._ranks, self._memory
        for placed in self._buckets.values():
            size = max(start + item.box_size for item, start in placed)
            own, everyones = memory[:size], memory[size : size * (ranks.size + 1)]
            views = [item.view(operands) for item, _ in placed]
            for (item, start), view in zip(placed, views):
                index = ranks.rank - item.first_rank
                if 0 <= index < len(view):
                    own[start : start + item.box_size].view(view.shape[1:]).copy_(view[index])
            ranks.all_gather(everyones.view(torch.uint8), own.view(torch.uint8))
            table = everyones.view(ranks.size, size)
            for (item, start), view in zip(placed, views):
                rows = table[item.first_rank : item.first_rank + len(view), start : start + item.box_size]
                view.copy_(rows.view(view.shape))
