"""Gives every replica the parts of the weights that other replicas have updated, by bucketed all-gathers."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from fused_optim_kernels.interface import Backend
from fused_optim_kernels.table import Operands

from .rank_group import Team


class Portion(NamedTuple):
    """Equal boxes of one tensor, of which consecutive ranks have each updated one."""

    tensor: Tensor | int  # a plain parameter, or one of the step's operands
    first_rank: int
    shape: tuple[int, ...]  # the ranks, and then a box
    strides: tuple[int, ...]
    offset: int

    @property
    def box_size(self) -> int:
        return math.prod(self.shape[1:])

    def view(self, operands: Operands) -> Tensor:
        tensor = operands.tensors[self.tensor] if isinstance(self.tensor, int) else self.tensor
        values = cast(Tensor, tensor).data  # the step bumps the versions of those that it has changed
        found: Tensor = values.as_strided(self.shape, self.strides, values.storage_offset() + self.offset)
        return found

    def cut(self, limit: int) -> Iterator["Portion"]:
        """Into boxes of at most `limit` elements."""
        if self.box_size <= limit:
            yield self
            return
        dim = next(dim for dim in range(1, len(self.shape)) if self.shape[dim] > 1)
        length = self.shape[dim]
        step = max(1, limit * length // self.box_size)
        for start in range(0, length, step):
            shape = (*self.shape[:dim], min(step, length - start), *self.shape[dim + 1 :])
            part = self._replace(shape=shape, offset=self.offset + start * self.strides[dim])
            yield from part.cut(limit)


def zero_portions(param: Tensor, dim: int, ranks: int) -> Iterator[Portion]:
    """The full slices, and the short one after them."""
    size, strides = -(-param.shape[dim] // ranks), param.stride()
    full, rest = divmod(param.shape[dim], size)
    for first, count, length in ((0, full, size), (full, 1, rest)):
        if length:
            shape = (count, *param.shape[:dim], length, *param.shape[dim + 1 :])
            yield Portion(param, first, shape, (size * strides[dim], *strides), first * size * strides[dim])


class Sharing:
    def __init__(self, portions: Sequence[Portion], team: Team, dtype: torch.dtype, bucket_bytes: int):
        self._team, self._dtype = team, dtype
        limit = max(1024, bucket_bytes // ((team.size + 1) * dtype.itemsize))
        ends = [0] * team.size  # of each rank's stream, which is sent `limit` elements at a time
        self._buckets: dict[int, list[tuple[Portion, int]]] = defaultdict(list)
        for portion in (part for whole in portions for part in whole.cut(limit)):
            ranks = slice(portion.first_rank, portion.first_rank + portion.shape[0])
            bucket, start = divmod(max(ends[ranks]), limit)
            if start + portion.box_size > limit:
                bucket, start = bucket + 1, 0
            self._buckets[bucket].append((portion, start))
            ends[ranks] = [bucket * limit + start + portion.box_size] * portion.shape[0]
        self.workspace_bytes = min(limit, max(ends)) * (team.size + 1) * dtype.itemsize

    def run(self, backend: Backend, operands: Operands, workspace: Tensor) -> None:
        team, memory = self._team, workspace[: self.workspace_bytes].view(self._dtype)
        for placed in self._buckets.values():
            size = max(start + portion.box_size for portion, start in placed)
            own, everyones = memory[:size], memory[size : size * (team.size + 1)]
            views = [portion.view(operands) for portion, _ in placed]
            for (portion, start), view in zip(placed, views):
                if 0 <= team.rank - portion.first_rank < len(view):
                    own[start : start + portion.box_size].view(view.shape[1:]).copy_(
                        view[team.rank - portion.first_rank]
                    )
            team.gather(everyones.view(torch.uint8), own.view(torch.uint8))
            table = everyones.view(team.size, size)
            for (portion, start), view in zip(placed, views):
                rows = table[
                    portion.first_rank : portion.first_rank + len(view), start : start + portion.box_size
                ]
                view.copy_(rows.view(view.shape))
