"""Gives all the ranks of a sharded weight the state of each head that one of them has stepped alone.

A radius, or a second moment for each column, is replicated along the axes that shard the rows.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_optim_kernels.interface import Backend
from fused_optim_kernels.table import Operands

from ...algorithms.slots import Axis
from ...planning.matrices import AllReduce
from ...planning.operands import LocalParam
from ...planning.tasks import Task
from ...tensors.sharding import Sharding


class PartStateSum(Task):
    """This is one all-reduce of state. Each value comes from just one rank, so the sum is exact."""

    def __init__(self, masks: dict[int, Tensor], sharding: Sharding, dim: int, all_reduce: AllReduce):
        """Takes a mask for some of the step's operands, which selects the values that this rank gives."""
        self._masks, self._sharding, self._dim, self._all_reduce = masks, sharding, dim, all_reduce

    def run(self, backend: Backend, operands: Operands) -> None:
        tensors: list[Any] = [operands.tensors[index] for index in self._masks]
        own = [torch.where(mask, tensor, 0).flatten() for mask, tensor in zip(self._masks.values(), tensors)]
        sums = self._all_reduce(torch.cat(own), self._sharding, [self._dim])
        for tensor, values in zip(tensors, sums.split(list(map(len, own)))):
            tensor.copy_(values.view(tensor.shape))


def part_state_sums(
    params: Sequence[LocalParam], answers_for: Mapping[int, list[bool]], all_reduce: AllReduce
) -> list[Task]:
    masks: dict[object, dict[int, Tensor]] = defaultdict(dict)
    examples = {}
    for param in params:
        info, view = param.info, param.info.algorithm.stacked_view
        for slot in info.algorithm.slots:
            if view and info.position in answers_for and slot.key in param.lines and slot.along != Axis.ROWS:
                shape, (region, dtype) = info.sharding.shape, param.lines[slot.key]
                out = view.matrix_dims(shape)[0]
                key = info.sharding.mesh, info.sharding.axes([out]), dtype
                mask = torch.tensor(answers_for[info.position], device=param.device)
                masks[key][region.tensor] = mask.view(-1, *[1] * (len(shape) - out - 1))
                examples[key] = info.sharding, out
    return [PartStateSum(masks[key], *example, all_reduce) for key, example in examples.items()]
