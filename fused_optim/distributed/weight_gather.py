"""Gives every replica the parts of the weights that other replicas have updated, by bucketed all-gathers.

A bucket leaves as soon as its weights are updated, and travels while later ones are.
"""

import bisect
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fused_optim_kernels.interface import Backend, Pass
from fused_optim_kernels.table import Operands

from ..planning.tasks import MatrixUpdate, SinglePass, Task
from ..tensors import dtensor
from ..tuning.tuner import Tuner
from .rank_group import RankGroup

_IN_FLIGHT = 2
LOCALLY = 2**30
"""This is the turn of a slice that some rank updates without an exchange. Those updates come last."""

Update = tuple[int, int | None]  # a parameter's index on its device, and one of its matrices or all of it


class GatherSlice(NamedTuple):
    """A GatherSlice is a run of equal boxes of one tensor, each updated by the next rank in turn."""

    tensor: Tensor | int  # a plain parameter, or item of the step's operands
    first_rank: int
    shape: tuple[int, ...]  # the ranks, and then a box
    strides: tuple[int, ...]
    offset: int
    update: Update
    turn: int  # the round of the exchanges that ends its update, counted over all of them, or `LOCALLY`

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


def zero_slices(param: Tensor, dim: int, rank_count: int, update: Update, turn: int) -> Iterator[GatherSlice]:
    """Yields the full slices of a ZeRO-1 parameter, and then the short one after them."""
    size, strides = -(-param.shape[dim] // rank_count), param.stride()
    full, rest = divmod(param.shape[dim], size)
    for first, count, length in ((0, full, size), (full, 1, rest)):
        if length:
            shape = (count, *param.shape[:dim], length, *param.shape[dim + 1 :])
            stride = size * strides[dim]
            yield GatherSlice(param, first, shape, (stride, *strides), first * stride, update, turn)


class _Bucket(NamedTuple):
    """A _Bucket is one all-gather: some slices of one dtype, each with its start in every rank's message."""

    placed: list[tuple[GatherSlice, int]]
    ranks: RankGroup
    dtype: torch.dtype

    @property
    def turn(self) -> int:
        return max(item.turn for item, _ in self.placed)

    @property
    def length(self) -> int:
        return max(start + item.box_size for item, start in self.placed)

    @property
    def size(self) -> int:
        """This counts the bytes of its own message, and of everyone's."""
        return self.length * (self.ranks.size + 1) * self.dtype.itemsize

    def start(self, operands: Operands, memory: Tensor) -> Callable[[], None]:
        """Sends it, and returns the function that waits for it and writes the weights."""
        own, everyones = memory[: self.size].view(self.dtype).tensor_split([self.length])
        views = [item.view(operands) for item, _ in self.placed]
        self._wait_for_host(operands, views)
        for (item, start), view in zip(self.placed, views):
            if 0 <= (index := self.ranks.rank - item.first_rank) < len(view):
                own[start : start + item.box_size].view(view.shape[1:]).copy_(view[index])
        wait = self.ranks.start_all_gather(everyones.view(torch.uint8), own.view(torch.uint8))
        return partial(self._finish, wait, operands, everyones.view(self.ranks.size, -1), views)

    def _finish(
        self, wait: Callable[[], None], operands: Operands, table: Tensor, views: list[Tensor]
    ) -> None:
        wait()
        self._wait_for_host(operands, views)
        for (item, start), view in zip(self.placed, views):
            rows = table[item.first_rank : item.first_rank + len(view), start : start + item.box_size]
            view.copy_(rows.view(view.shape))

    @staticmethod
    def _wait_for_host(operands: Operands, views: list[Tensor]) -> None:
        if operands.streaming and any(view.is_cpu for view in views):  # an owner's masters or averages
            operands.streaming.wait()


def _buckets_of(slices: list[GatherSlice], ranks: RankGroup, dtype: torch.dtype, size: int) -> list[_Bucket]:
    limit = max(1024, size // ((ranks.size + 1) * dtype.itemsize))
    ends = [0] * ranks.size  # of each rank's stream, which is sent `limit` elements at a time
    buckets: dict[int, list[tuple[GatherSlice, int]]] = defaultdict(list)
    for item in (part for whole in sorted(slices, key=lambda one: one.turn) for part in whole.split(limit)):
        senders = slice(item.first_rank, item.first_rank + item.shape[0])
        bucket, start = divmod(max(ends[senders]), limit)
        if start + item.box_size > limit:
            bucket, start = bucket + 1, 0
        buckets[bucket].append((item, start))
        ends[senders] = [bucket * limit + start + item.box_size] * item.shape[0]
    return [_Bucket(buckets[number], ranks, dtype) for number in sorted(buckets)]


class WeightGathers(Task):
    """These are all of a device's gathers. Earlier tasks start some, and as a task it ends them all.

    All ranks start them in one order, and in the same place among the step's other collectives. Only their
    places among the last updates, which have no collective, differ.
    """

    def __init__(self, gathers: Iterable[tuple[int, list[GatherSlice], RankGroup, torch.dtype]], size: int):
        """Takes each gather with the number of the replicating axis along which it spreads, in that order."""
        first: list[tuple[int, float, _Bucket]] = []
        self._later: list[_Bucket] = []  # which pass on what has come along an earlier axis
        for axis, slices, ranks, dtype in gathers:
            buckets = _buckets_of(slices, ranks, dtype, size // _IN_FLIGHT)
            if axis:
                self._later += buckets
            else:
                first += [(one.turn, (n + 1) / len(buckets), one) for n, one in enumerate(buckets)]
        self._buckets = [bucket for *_, bucket in sorted(first, key=lambda item: item[:2])]
        largest = max((bucket.size for bucket in self._buckets + self._later), default=0)
        self._box_bytes = -(-largest // 256) * 256
        self.own_bytes = self._box_bytes * min(_IN_FLIGHT, max(1, len(self._buckets)))
        self._turns = [bucket.turn for bucket in self._buckets]
        self._first_bucket: dict[Update, int] = {}
        for number, bucket in enumerate(self._buckets):
            for item, _ in bucket.placed:
                self._first_bucket.setdefault(item.update, number)
        self._started, self._in_flight = 0, deque[Callable[[], None]]()

    def launch_of(self, index: int) -> int:
        """Numbers a parameter's elementwise launch. Each bucket has its own, after which it can leave."""
        return self._first_bucket.get((index, None), 0)

    def _buckets_fed_by(self, task: Task) -> list[int]:
        is_update = isinstance(task, MatrixUpdate) or (
            isinstance(task, SinglePass) and task.kind in (Pass.ADAMW, Pass.RULE)
        )
        segments = task.table.segments if is_update and task.table else ()
        updates = ((one.param_index, matrix) for one in segments if one.gain for matrix in (None, one.matrix))
        return [self._first_bucket[update] for update in updates if update in self._first_bucket]

    def around(self, tasks: Sequence[Task]) -> list[Task]:
        """Returns all the step's tasks. The local updates that it waits for come last, between its starts."""
        if not self.own_bytes:
            return list(tasks)
        self._offset = -(-max((task.workspace_bytes for task in tasks), default=0) // 256) * 256
        self.workspace_bytes = self._offset + self.own_bytes  # which it keeps while they run
        firsts = {task: min(fed) for task in tasks if (fed := self._buckets_fed_by(task))}
        found = [_Begin(self), *(task for task in tasks if task not in firsts)]
        for task in sorted(firsts, key=firsts.__getitem__):
            found += [_Start(self, firsts[task]), task]
        return [*found, self]

    def bind(self, workspace: Tensor, tuner: Tuner) -> None:
        self._boxes = workspace[self._offset : self.workspace_bytes].split(self._box_bytes)

    def begin(self) -> None:
        self._started = 0
        self._in_flight.clear()  # of a step that was cut short

    def start(self, count: int, operands: Operands) -> None:
        """Starts the buckets up to this count."""
        while self._started < count:
            if len(self._in_flight) == _IN_FLIGHT:
                self._in_flight.popleft()()
            self._in_flight.append(
                self._buckets[self._started].start(operands, self._boxes[self._started % _IN_FLIGHT])
            )
            self._started += 1

    def after_round(self, turn: int, operands: Operands) -> None:
        self.start(bisect.bisect_right(self._turns, turn), operands)

    def run(self, backend: Backend, operands: Operands) -> None:
        self.start(len(self._buckets), operands)
        while self._in_flight:
            self._in_flight.popleft()()
        for bucket in self._later:
            bucket.start(operands, self._boxes[0])()


class _Begin(Task):
    """This opens a step's gathers."""

    def __init__(self, gathers: WeightGathers):
        self._gathers = gathers

    def run(self, backend: Backend, operands: Operands) -> None:
        self._gathers.begin()


class _Start(Task):
    """This starts the buckets that no later task writes to."""

    def __init__(self, gathers: WeightGathers, count: int):
        self._gathers, self._count = gathers, count

    def run(self, backend: Backend, operands: Operands) -> None:
        self._gathers.start(self._count, operands)
