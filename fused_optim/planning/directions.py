"""These tasks have a rule write its directions to the workspace, for a step that needs whole matrices."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from fused_optim_kernels.interface import MOMENTS, Backend, Pass
from fused_optim_kernels.rule import Rule
from fused_optim_kernels.table import Operand, Operands, Region, Table

from ..tuning.tuner import Tuner
from .matrices import AllReduce, all_matrices, contiguous_strides
from .operands import LocalParam
from .stacks import stacks_of
from .tasks import Task

T = TypeVar("T")


def slot_dtype(param: LocalParam) -> torch.dtype:
    return torch.promote_types(param.info.param.dtype, torch.float32)


def in_slot(param: LocalParam, offset: int, strides: tuple[int, ...]) -> LocalParam:
    regions = param.whole.regions | {Operand.MATRIX: Region(0, offset, strides)}
    return param._replace(whole=param.whole._replace(regions=regions))


def tables_of(
    params: Iterable[LocalParam], operands: Iterable[Operand], rule: Rule | None = None
) -> list[Table]:
    """Returns tables of parameters that are `in_slot`. Of their other operands, they have those given."""
    alike, wanted = defaultdict[Any, list[LocalParam]](list), {Operand.PARAM, Operand.GRAD, *operands}
    for param in params:
        own = [item for item in param.formats.items() if item[0] in wanted]
        if not param.is_empty:
            alike[(*own, (Operand.MATRIX, slot_dtype(param)))].append(param)
    tables = []
    for items, some in alike.items():
        formats = dict(items)
        segments = [one.whole._replace(regions={op: one.whole.regions[op] for op in formats}) for one in some]
        tables.append(Table(segments, formats, some[0].device, rule))
    return tables


def layout_of(param: LocalParam) -> Hashable:
    """Returns what parameters must share to be in one batch. It is the same on all their ranks."""
    sharding = param.info.sharding
    return sharding.shape, param.info.param.dtype, sharding.mesh, sharding.placements


def within(cap: int, sized: Iterable[tuple[T, int]]) -> Iterator[list[T]]:
    """Yields runs of items whose sizes add up to at most `cap`, or single items."""
    batch, total = list[T](), 0
    for item, size in sized:
        if batch and total + size > cap:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size
    if batch:
        yield batch


class StackedRule(Task):
    """This is a rule's step under Hyperball. Unlike Adam's, its direction is lost once the moments move."""

    def __init__(self, params: Sequence[LocalParam], all_reduce: AllReduce):
        shape, self._dtype = params[0].whole.shape, slot_dtype(params[0])
        size, strides = math.prod(shape), contiguous_strides(shape)
        placed = [in_slot(param, number * size, strides) for number, param in enumerate(params)]
        self._tables = tables_of(placed, MOMENTS, params[0].info.algorithm.RULE)
        self._stacks = stacks_of(
            (one for param in placed for one in all_matrices(param)), self._dtype, all_reduce
        )
        self.workspace_bytes = len(params) * size * self._dtype.itemsize

    def bind(self, workspace: Tensor, tuner: Tuner) -> None:
        self._slots = workspace[: self.workspace_bytes].view(self._dtype)

    def run(self, backend: Backend, operands: Operands) -> None:
        for table in self._tables:
            backend.update(Pass.DIRECTION, table, operands, self._slots)
        for stack in self._stacks:
            stack.run(operands, self._slots)

    def weight_tables(self) -> Iterable[Table]:
        return [table for stack in self._stacks for table in stack.tables]

    def gradient_tables(self) -> Iterable[Table]:
        return self._tables


def stacked_rules(params: Sequence[LocalParam], workspace_cap: int, all_reduce: AllReduce) -> Iterator[Task]:
    alike = defaultdict[Hashable, list[tuple[LocalParam, int]]](list)
    for param in params:
        if (algorithm := param.info.algorithm).RULE and algorithm.stacked_view:
            size = math.prod(param.info.sharding.shape) * slot_dtype(param).itemsize
            alike[algorithm, layout_of(param)].append((param, size))
    return (
        StackedRule(some, all_reduce) for sized in alike.values() for some in within(workspace_cap, sized)
    )
