"""The launches of a step, in the order in which they run."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from fused_optim_kernels.interface import Backend, Pass, unknown_pass
from fused_optim_kernels.table import Operand, Operands, Segment, Table

from ..algorithms.base import LaunchKind
from ..algorithms.matrix import MatrixAlgorithm
from ..algorithms.transforms import BatchKind
from ..tuning.tuner import Tuner
from .matrices import AllReduce, LocalMatrix, all_matrices, alone
from .operands import LocalParam
from .stacks import MatrixStack, stacks_of
from .subset import EVERYTHING, Subset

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

    def weight_tables(self) -> Iterable[Table]:
        """Those over which it may update weights."""
        return [self.table] if self.table else []


class SinglePass(Task):
    """One launch over a table."""

    table: Table

    def __init__(self, kind: Pass, table: Table, replicas: int):
        self._kind, self.table, self.replicas = kind, table, replicas

    def run(self, backend: Backend, operands: Operands) -> None:
        backend.update(self._kind, self.table, operands)


class MatrixBatch:
    """Matrices of one bucket that are transformed together, each in a slot of the workspace."""

    def __init__(self, bucket: BatchKind, names: Sequence[str]):
        self._bucket, self._names = bucket, names
        self.workspace_bytes = len(names) * bucket.transform.workspace_bytes(bucket)

    def bind(self, workspace: Tensor, tuner: Tuner) -> None:
        self.slots, self._iteration = self._bucket.transform.bind(self._bucket, self._names, workspace, tuner)

    def transform(self) -> Tensor:
        """Returns the results, which are laid out as `slots` is."""
        self._iteration.run()
        return self._iteration.result


def in_batches(matrices: list[T], bucket: BatchKind, workspace_cap: int) -> Iterator[list[T]]:
    fitting = max(1, workspace_cap // bucket.transform.workspace_bytes(bucket))
    batches = -(-len(matrices) // fitting)
    size = -(-len(matrices) // batches)  # even batches, so that the last is not left nearly empty
    for start in range(0, len(matrices), size):
        yield matrices[start : start + size]


class MatrixUpdate(Task):
    """A matrix algorithm's whole step, for a batch of matrices that are whole on this rank."""

    table: Table

    def __init__(
        self, batch: MatrixBatch, table: Table, replicas: int, is_padded: bool, stacks: Sequence[MatrixStack]
    ):
        """Any `stacks` apply the results, in the place of the plain pass."""
        self._stacks = stacks
        self._batch, self.table, self.replicas, self._is_padded = batch, table, replicas, is_padded
        self.workspace_bytes = batch.workspace_bytes

    def bind(self, workspace: Tensor, tuner: Tuner) -> None:
        self._batch.bind(workspace, tuner)

    def run(self, backend: Backend, operands: Operands) -> None:
        if self._is_padded:
            self._batch.slots.zero_()
        backend.update(Pass.MOMENTUM_AND_NORM, self.table, operands)
        backend.update(Pass.PACK, self.table, operands, self._batch.slots)
        results = self._batch.transform()
        if not self._stacks:
            backend.update(Pass.APPLY, self.table, operands, results)
        for stack in self._stacks:
            stack.run(operands, results)

    def weight_tables(self) -> Iterable[Table]:
        return [table for stack in self._stacks for table in stack.tables] or [self.table]


class StackUpdate(Task):
    """The end of a step whose directions come straight from the moments, so that no matrix travels."""

    def __init__(self, stack: MatrixStack):
        self._stack = stack

    def run(self, backend: Backend, operands: Operands) -> None:
        self._stack.run(operands)

    def weight_tables(self) -> Iterable[Table]:
        return self._stack.tables


def local_tasks(
    params: Sequence[LocalParam],
    backend: Backend,
    device: torch.device,
    batch_cap: int,
    divide: Callable[[LocalParam, Backend], Iterable[tuple[LaunchKind, Segment]]] = LocalParam.divide,
    all_reduce: AllReduce = alone,
    subset: Subset = EVERYTHING,
) -> list[Task]:
    """Those in which no matrix leaves this rank. `params` are all the device's."""
    preludes: dict[tuple[LaunchKind, tuple[Any, ...], int, bool, int], list[Segment]] = defaultdict(list)
    buckets: dict[tuple[LaunchKind, tuple[Any, ...], int, bool, int], list[Segment]] = defaultdict(list)
    for param in params:
        items, replicas = tuple(param.formats.items()), param.info.sharding.replicas
        if not param.is_empty and (kind := param.info.algorithm.prelude(param.formats)):
            preludes[kind, items, 0, False, 0].append(param.whole)
        for bucket, segment in divide(param, backend):
            own = tuple(item for item in items if item[0] in segment.regions)
            is_stacked = param.info.algorithm.stacked_view is not None
            apart = subset.batch_of(param.info.position, segment.matrix)
            buckets[bucket, own, replicas, is_stacked, apart].append(segment)

    tasks: list[Task] = []
    for (bucket, items, replicas, is_stacked, _), segments in (preludes | buckets).items():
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
            placed = [_in_slot(segment, slot * size) for slot, segment in enumerate(some)]
            is_padded = any(math.prod(segment.shape) < size for segment in some)
            matrices = (LocalMatrix.of(params[s.param_index], s.matrix, [s]) for s in placed if is_stacked)
            stacks = stacks_of(matrices, bucket.dtype, backend, device, alone)
            tasks.append(MatrixUpdate(batch, Table(placed, formats, device), replicas, is_padded, stacks))

    direct = (
        p
        for p in params
        if p.info.algorithm.stacked_view and not isinstance(p.info.algorithm, MatrixAlgorithm)
    )
    stacks = stacks_of(
        (m for param in direct for m in all_matrices(param)), None, backend, device, all_reduce
    )
    return [*tasks, *map(StackUpdate, stacks)]


def _in_slot(segment: Segment, offset: int) -> Segment:
    region = segment.regions[Operand.MATRIX]._replace(offset=offset)
    return segment._replace(regions={**segment.regions, Operand.MATRIX: region})
