"""The launches of a step, in the order in which they run."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from fused_optim_kernels.interface import Backend, Pass, unknown_pass
from fused_optim_kernels.table import Operand, Operands, Segment, Table

from ..algorithms.base import Bucket
from ..algorithms.transforms import MatrixBucket
from ..tuning.tuner import Tuner
from .operands import LocalParam

T = TypeVar("T")


class Task:
    """Some launches or collectives of one device, which are prepared once and run in each step.

    Attributes:
        table: What it updates. It is left out of a step in which none of that has a gradient. Without a
            table it always runs, as it must if other ranks wait for it.
        replicas: How many ranks have the table's gradients, or 0 if another task brings them to the norm.
    """

    table: Table | None = None
    replicas = 0
    workspace_bytes = 0

    def bind(self, workspace: Tensor, tuner: Tuner) -> None:
        """All the tasks of a device share one workspace, so none may keep anything in it."""

    def run(self, backend: Backend, operands: Operands) -> None:
        raise NotImplementedError


class SinglePass(Task):
    """One launch over a table."""

    table: Table

    def __init__(self, kind: Pass, table: Table, replicas: int):
        self._kind, self.table, self.replicas = kind, table, replicas

    def run(self, backend: Backend, operands: Operands) -> None:
        backend.update(self._kind, self.table, operands)


class MatrixBatch:
    """Matrices of one bucket that are transformed together, each in a slot of the workspace."""

    def __init__(self, bucket: MatrixBucket, names: Sequence[str]):
        self._bucket, self._names = bucket, names
        self.workspace_bytes = len(names) * bucket.transform.workspace_bytes(bucket)

    def bind(self, workspace: Tensor, tuner: Tuner) -> None:
        self.slots, self._iteration = self._bucket.transform.bind(self._bucket, self._names, workspace, tuner)

    def transform(self) -> Tensor:
        """Returns the results, which are laid out as `slots` is."""
        self._iteration.run()
        return self._iteration.result


def in_batches(matrices: list[T], bucket: MatrixBucket, workspace_cap: int) -> Iterator[list[T]]:
    fitting = max(1, workspace_cap // bucket.transform.workspace_bytes(bucket))
    batches = -(-len(matrices) // fitting)
    size = -(-len(matrices) // batches)  # even batches, so that the last is not left nearly empty
    for start in range(0, len(matrices), size):
        yield matrices[start : start + size]


class MatrixUpdate(Task):
    """A matrix algorithm's whole step, for a batch of matrices that are whole on this rank."""

    table: Table

    def __init__(self, batch: MatrixBatch, table: Table, replicas: int, is_padded: bool):
        self._batch, self.table, self.replicas, self._is_padded = batch, table, replicas, is_padded
        self.workspace_bytes = batch.workspace_bytes

    def bind(self, workspace: Tensor, tuner: Tuner) -> None:
        self._batch.bind(workspace, tuner)

    def run(self, backend: Backend, operands: Operands) -> None:
        if self._is_padded:
            self._batch.slots.zero_()
        backend.update(Pass.MOMENTUM_AND_NORM, self.table, operands)
        backend.update(Pass.PACK, self.table, operands, self._batch.slots)
        backend.update(Pass.APPLY, self.table, operands, self._batch.transform())


def local_tasks(
    params: Sequence[LocalParam],
    backend: Backend,
    device: torch.device,
    batch_cap: int,
    divide: Callable[[LocalParam, Backend], Iterable[tuple[Bucket, Segment]]] = LocalParam.divide,
) -> list[Task]:
    """Those that need no other rank. `params` are all the device's."""
    preludes: dict[tuple[Bucket, tuple[Any, ...], int], list[Segment]] = defaultdict(list)
    buckets: dict[tuple[Bucket, tuple[Any, ...], int], list[Segment]] = defaultdict(list)
    for param in params:
        items, replicas = tuple(param.formats.items()), param.info.sharding.replicas
        if not param.is_empty and (kind := param.info.algorithm.prelude(param.formats)):
            preludes[kind, items, 0].append(param.whole)
        for bucket, segment in divide(param, backend):
            buckets[bucket, items, replicas].append(segment)

    tasks: list[Task] = []
    for (bucket, items, replicas), segments in (preludes | buckets).items():
        if isinstance(bucket, Pass):
            if bucket not in backend.passes:
                name = params[segments[0].param_index].info.name
                raise NotImplementedError(
                    f'{name}: {unknown_pass(backend.name, bucket)} Try backend="eager".'
                )
            tasks.append(SinglePass(bucket, Table(segments, dict(items), device), replicas))
            continue
        size, formats = bucket.rows * bucket.columns, {**dict(items), Operand.MATRIX: bucket.dtype}
        for some in in_batches(segments, bucket, batch_cap):
            batch = MatrixBatch(bucket, [params[segment.param_index].info.name for segment in some])
            table = Table(
                [_in_slot(segment, slot * size) for slot, segment in enumerate(some)], formats, device
            )
            is_padded = any(math.prod(segment.shape) < size for segment in some)
            tasks.append(MatrixUpdate(batch, table, replicas, is_padded))
    return tasks


def _in_slot(segment: Segment, offset: int) -> Segment:
    region = segment.regions[Operand.MATRIX]._replace(offset=offset)
    return segment._replace(regions={**segment.regions, Operand.MATRIX: region})
