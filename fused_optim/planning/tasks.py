"""Tasks are the launches of a step, in the order in which they run."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from fused_optim_kernels.interface import Backend, Pass, unknown_pass
from fused_optim_kernels.rule import Rule
from fused_optim_kernels.table import Operand, Operands, Segment, Table

from ..algorithms import MatrixAlgorithm
from ..algorithms.base import LaunchKind
from ..algorithms.transforms import BatchKind
from ..tuning.tuner import Tuner
from .matrices import AllReduce, LocalMatrix, all_matrices, alone
from .operands import LocalParam
from .stacks import MatrixStack, stacks_of

T = TypeVar("T")


class Task:
    """A task is some launches or collectives of one device, which are prepared once and run in each step.

    Attributes:
        table: What it updates. It is left out of a step in which none of that has a gradient. Without a
            table it always runs, as it must if other ranks wait for it.
        replicas: How many ranks have the table's gradients, or 0 if another task brings them to the norm.
        batches: The matrix batches that it binds.
    """

    table: Table | None = None
    replicas = 0
    workspace_bytes = 0
    batches: Sequence["MatrixBatch"] = ()

    def bind(self, workspace: Tensor, tuner: Tuner) -> None:
        """Gives it the workspace. All the tasks of a device share that, so none may keep anything in it."""

    def run(self, backend: Backend, operands: Operands) -> None:
        raise NotImplementedError

    def weight_tables(self) -> Iterable[Table]:
        """Returns the tables over which it may update weights."""
        return [self.table] if self.table else []

    def gradient_tables(self) -> Iterable[Table]:
        """Returns the tables in which its own passes leave the gradients' sums, if they are tracked."""
        return [self.table] if self.table and self.replicas else []


class Measured(Task):
    """This only brings a table's gradients to the norm. A stack updates those parameters."""

    def __init__(self, table: Table, replicas: int):
        self.table, self.replicas = table, replicas

    def run(self, backend: Backend, operands: Operands) -> None:
        pass

    def weight_tables(self) -> Iterable[Table]:
        return ()

    def gradient_tables(self) -> Iterable[Table]:
        return ()


class SinglePass(Task):
    """This is one launch over a table."""

    table: Table

    def __init__(self, kind: Pass, table: Table, replicas: int):
        self._kind, self.table, self.replicas = kind, table, replicas

    def run(self, backend: Backend, operands: Operands) -> None:
        backend.update(self._kind, self.table, operands)


class MatrixBatch:
    """These matrices of one kind are transformed together, each in a slot of the workspace."""

    def __init__(self, kind: BatchKind, names: Sequence[str]):
        self.kind, self._names = kind, names
        self.workspace_bytes = len(names) * kind.transform.workspace_bytes(kind)

    def bind(self, workspace: Tensor, tuner: Tuner) -> None:
        self.slots, self.iteration = self.kind.transform.bind(self.kind, self._names, workspace, tuner)

    def transform(self) -> Tensor:
        """Returns the results, which are laid out as `slots` is."""
        self.iteration.run()
        return self.iteration.result


def in_batches(matrices: list[T], kind: BatchKind, workspace_cap: int) -> Iterator[list[T]]:
    fitting = max(1, workspace_cap // kind.transform.workspace_bytes(kind))
    batches = -(-len(matrices) // fitting)
    size = -(-len(matrices) // batches)  # even batches, so that the last is not left nearly empty
    for start in range(0, len(matrices), size):
        yield matrices[start : start + size]


class MatrixUpdate(Task):
    """This is a matrix algorithm's whole step, for a batch of matrices that are whole on this rank."""

    table: Table

    def __init__(
        self, batch: MatrixBatch, table: Table, replicas: int, is_padded: bool, stacks: Sequence[MatrixStack]
    ):
        """Any `stacks` apply the results, in the place of the plain pass."""
        self._stacks = stacks
        self._batch, self.table, self.replicas, self._is_padded = batch, table, replicas, is_padded
        self.batches, self.workspace_bytes = [batch], batch.workspace_bytes

    def bind(self, workspace: Tensor, tuner: Tuner) -> None:
        self._batch.bind(workspace, tuner)
        from_moments = self._batch.iteration.from_moments
        self._pack_and_transform = from_moments and from_moments(self.table)

    def run(self, backend: Backend, operands: Operands) -> None:
        if self._is_padded:
            self._batch.slots.zero_()
        if self._pack_and_transform:
            self._pack_and_transform(operands)
        else:
            backend.update(Pass.MOMENTUM_AND_NORM, self.table, operands)
            backend.update(Pass.PACK, self.table, operands, self._batch.slots)
            self._batch.transform()
        results = self._batch.iteration.result
        if not self._stacks:
            backend.update(Pass.APPLY, self.table, operands, results)
        for stack in self._stacks:
            stack.run(operands, results)

    def weight_tables(self) -> Iterable[Table]:
        return [table for stack in self._stacks for table in stack.tables] or [self.table]


class StackUpdate(Task):
    """This ends a step whose directions come straight from the moments, so that no matrix travels."""

    def __init__(self, stack: MatrixStack):
        self._stack = stack

    def run(self, backend: Backend, operands: Operands) -> None:
        self._stack.run(operands)

    def weight_tables(self) -> Iterable[Table]:
        return self._stack.tables

    def gradient_tables(self) -> Iterable[Table]:
        return self._stack.moment_tables


class _Launch(NamedTuple):
    """Segments that agree in all of this can share their launches."""

    kind: LaunchKind
    formats: tuple[Any, ...]
    replicas: int = 0
    is_stacked: bool = False
    batch: int = 0


def local_tasks(
    params: Sequence[LocalParam],
    batch_cap: int,
    divide: Callable[[LocalParam], Iterable[tuple[LaunchKind, Segment]]] = LocalParam.divide,
    all_reduce: AllReduce = alone,
    batch_of: Callable[[int, int], int] = lambda position, matrix: 0,
) -> list[Task]:
    """Returns the tasks in which no matrix leaves this rank. `params` are all those of the device."""
    preludes, launches = defaultdict[_Launch, list[Segment]](list), defaultdict[_Launch, list[Segment]](list)
    for param in params:
        info, items = param.info, tuple(param.formats.items())
        if not param.is_empty and (prelude := info.algorithm.prelude(param.formats)):
            preludes[_Launch(prelude, items)].append(param.whole)
        for kind, segment in divide(param):
            formats = tuple(item for item in items if item[0] in segment.regions)
            is_stacked = info.algorithm.stacked_view is not None
            batch = batch_of(info.position, segment.matrix)
            launches[_Launch(kind, formats, info.sharding.replicas, is_stacked, batch)].append(segment)

    tasks, backend, device = list[Task](), params[0].backend, params[0].device
    for launch, segments in (preludes | launches).items():
        if isinstance(launch.kind, Rule):
            table = Table(segments, dict(launch.formats), device, launch.kind)
            tasks.append(SinglePass(Pass.RULE, table, launch.replicas))
        elif isinstance(launch.kind, BatchKind):
            for some in in_batches(segments, launch.kind, batch_cap):
                tasks.append(_matrix_update(launch, launch.kind, some, params))
        elif launch.kind == Pass.SUM_SQUARES:
            tasks.append(Measured(Table(segments, dict(launch.formats), device), launch.replicas))
        elif launch.kind in backend.passes:
            table = Table(segments, dict(launch.formats), device)
            tasks.append(SinglePass(launch.kind, table, launch.replicas))
        else:
            name = params[segments[0].param_index].info.name
            problem = unknown_pass(backend.name, launch.kind)
            raise NotImplementedError(f'{name}: {problem} Try backend="eager".')

    stacked = (
        param for param in params if param.info.algorithm.stacked_view and not param.info.algorithm.RULE
    )
    direct = (param for param in stacked if not isinstance(param.info.algorithm, MatrixAlgorithm))
    stacks = stacks_of((matrix for param in direct for matrix in all_matrices(param)), None, all_reduce)
    return [*tasks, *map(StackUpdate, stacks)]


def _matrix_update(
    launch: _Launch, kind: BatchKind, segments: Sequence[Segment], params: Sequence[LocalParam]
) -> MatrixUpdate:
    size, formats = kind.rows * kind.columns, {**dict(launch.formats), Operand.MATRIX: kind.dtype}
    batch = MatrixBatch(kind, [params[segment.param_index].info.name for segment in segments])
    placed = [_in_slot(segment, slot * size) for slot, segment in enumerate(segments)]
    is_padded = any(math.prod(segment.shape) < size for segment in segments)
    matrices = (LocalMatrix.of(params[s.param_index], s.matrix, [s]) for s in placed if launch.is_stacked)
    stacks, table = stacks_of(matrices, kind.dtype, alone), Table(placed, formats, params[0].device)
    return MatrixUpdate(batch, table, launch.replicas, is_padded, stacks)


def _in_slot(segment: Segment, offset: int) -> Segment:
    region = segment.regions[Operand.MATRIX]._replace(offset=offset)
    return segment._replace(regions={**segment.regions, Operand.MATRIX: region})
