"""This task steps LoRA pairs in batches: kernels fill the workspace, torch works there, and kernels apply.

Factors are small, so each rank that has a shard of one gets all of it, by one all-reduce for each shape.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_optim_kernels.copies import Packed
from fused_optim_kernels.interface import MOMENTS, Backend, Pass, StepScalar
from fused_optim_kernels.table import Operand, Operands, Region, Table, sum_dtype, upload_integers

from ..algorithms import PoloraAlgorithm, lora_pairs, polora
from ..tuning.tuner import Tuner
from .directions import in_slot, layout_of, slot_dtype, tables_of, within
from .matrices import AllReduce, contiguous_strides
from .operands import LocalParam
from .tasks import Task

Pair = tuple[LocalParam, LocalParam]
_ALIGNMENT = 64  # elements


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class _Batch:
    """These are A's or B's of one layout. Its memory has their G, N, weights and s, in that order."""

    def __init__(self, params: Sequence[LocalParam], is_second: bool, start: int, all_reduce: AllReduce):
        first, self._is_second, self._all_reduce = params[0], is_second, all_reduce
        self._sharding = sharding = first.info.sharding
        if any(len(spans) > 1 for spans in sharding.spans()):
            raise ValueError(
                f'{first.info.name}: algorithm="polora" needs each rank\'s shard to be one contiguous piece '
                "of the factor. Shard it differently, or use another algorithm."
            )
        spans = [spans[0] if spans else (0, 0) for spans in sharding.spans()]
        self._shape, size = (len(params), *sharding.shape), math.prod(sharding.shape)
        self._own = (slice(None), *(slice(at, at + length) for at, length in spans))
        self._weights = [] if first.is_empty else [one.whole.regions[Operand.PARAM].tensor for one in params]

        # s lies along B's rows, or along all A's dimensions but its rank.
        line_dims = [0] if is_second else list(range(1, len(spans)))
        self._length = math.prod(sharding.shape[dim] for dim in line_dims)
        others = sharding.axes([dim for dim in range(len(spans)) if dim not in line_dims])
        self._gives_lines = not any(sharding.mesh.coordinate[axis] for axis in others)
        self._lines = self._pack_lines(params, spans, line_dims)
        self._line_values = torch.zeros(
            len(params), 1, self._length, dtype=sum_dtype(first.device), device=first.device
        )

        self._start, self._stride = start, _padded(len(params) * size)
        self.end = start + 3 * self._stride + _padded(len(params) * self._length)
        strides = contiguous_strides(sharding.shape)
        start += sum(at * stride for (at, _), stride in zip(spans, strides))
        self.with_gradients, self.with_momenta = (
            [in_slot(param, at + number * size, strides) for number, param in enumerate(params)]
            for at in (start, start + self._stride)
        )

    def _pack_lines(
        self, params: Sequence[LocalParam], spans: Sequence[Any], dims: list[int]
    ) -> Packed | None:
        key, strides = (
            polora.LINES[self._is_second].key,
            contiguous_strides([self._shape[1 + d] for d in dims]),
        )
        shape, start = tuple(spans[d][1] for d in dims), sum(spans[d][0] * s for d, s in zip(dims, strides))
        boxes = []
        for number, param in enumerate(params):
            own = param.lines[key][0]
            own = own._replace(strides=tuple(own.strides[dim] for dim in dims))
            boxes.append((shape, own, Region(0, start + number * self._length, strides)))
        return None if 0 in shape else Packed(boxes, params[0].lines[key][1], params[0].device)

    def bind(self, memory: Tensor) -> None:
        self._memory = memory = memory[self._start : self.end]
        count, wide = self._shape[0], self._line_values.dtype

        def matrices(values: Tensor) -> Tensor:
            values = values[: math.prod(self._shape)].view(count, self._shape[1], -1)
            return values.mT if self._is_second else values

        gradients, momenta, weights, lines = memory.tensor_split([self._stride * n for n in (1, 2, 3)])
        self._own_weights = weights[: math.prod(self._shape)].view(self._shape)[self._own]
        lines = lines[: count * self._length].view(count, 1, -1)
        both = memory[: 2 * self._stride].view(wide)
        self.factors = polora.Factors(
            matrices(weights), matrices(gradients), matrices(momenta), lines, matrices(both)
        )

    def fill(self, backend: Backend, operands: Operands) -> None:
        """Adds the weights and s to the gradients and momenta, and then the other ranks' shards."""
        if self._weights:
            weights: list[Any] = [operands.tensors[index] for index in self._weights]
            self._own_weights.copy_(torch.stack(weights))
        if self._lines and self._gives_lines:
            self._lines.read(backend, operands, self._line_values.zero_())
            self.factors.lines.copy_(self._line_values)
        self._all_reduce(self._memory, self._sharding, range(len(self._shape) - 1))
        self._line_values.copy_(self.factors.lines)

    def store_lines(self, backend: Backend, operands: Operands, is_active: Tensor) -> None:
        lines, old = self.factors.lines, self._line_values
        is_kept = ~(lines.sum(2, keepdim=True).isfinite() & is_active)
        if self._lines:
            self._lines.write(backend, operands, torch.where(is_kept, old, lines, out=old))


class PairUpdate(Task):
    """This is PoLoRA's whole step, for pairs of one rank r."""

    def __init__(self, pairs: Sequence[Pair], all_reduce: AllReduce):
        alike = defaultdict[tuple[bool, Hashable], list[LocalParam]](list)
        for pair in pairs:
            for is_second, param in zip((False, True), pair):
                alike[is_second, layout_of(param)].append(param)
        self._batches, end = list[_Batch](), 0
        for (is_second, _), params in alike.items():
            self._batches.append(_Batch(params, is_second, end, all_reduce))
            end = self._batches[-1].end
        self._dtype, device = slot_dtype(pairs[0][0]), pairs[0][0].device
        self.workspace_bytes = end * self._dtype.itemsize

        placed = [param for batch in self._batches for param in batch.with_momenta]
        self._of_momenta = tables_of(placed, MOMENTS, polora.MOMENTUM_RULE)
        self._of_weights = tables_of(placed, (Operand.MASTER, Operand.AVERAGE))
        gradients = (param for batch in self._batches for param in batch.with_gradients)
        self._of_gradients = tables_of(gradients, (), polora.GRADIENT_RULE)

        place = {param.whole.param_index: number for number, param in enumerate(placed)}
        partner = {a.whole.param_index: b.whole.param_index for pair in pairs for a, b in (pair, pair[::-1])}
        self._params = upload_integers(place, device)
        self._partners = upload_integers((place[partner[index]] for index in place), device)
        self._places = [
            upload_integers((place[segment.param_index] for segment in table.segments), device)
            for table in self._of_weights
        ]

    def bind(self, workspace: Tensor, tuner: Tuner) -> None:
        self._memory = workspace[: self.workspace_bytes].view(self._dtype)
        for batch in self._batches:
            batch.bind(self._memory)

    def run(self, backend: Backend, operands: Operands) -> None:
        self._memory.zero_()  # for the idle factors, and the other ranks' shards
        for table in (*self._of_gradients, *self._of_momenta):
            backend.update(Pass.DIRECTION, table, operands, self._memory)
        for batch in self._batches:
            batch.fill(backend, operands)
        squares = polora.find_directions([batch.factors for batch in self._batches], self._partners)
        is_active = operands.step_scalars[self._params, StepScalar.ACTIVE, None, None] != 0
        for batch, own in zip(
            self._batches, is_active.split([len(one.with_momenta) for one in self._batches])
        ):
            batch.store_lines(backend, operands, own)
        for table, places in zip(self._of_weights, self._places):
            torch.index_select(squares, 0, places, out=table.segment_sums)  # by which APPLY knows of a NaN
            backend.update(Pass.APPLY, table, operands, self._memory)

    def weight_tables(self) -> Iterable[Table]:
        return self._of_weights

    def gradient_tables(self) -> Iterable[Table]:
        return self._of_momenta


def pair_updates(params: Sequence[LocalParam], workspace_cap: int, all_reduce: AllReduce) -> Iterator[Task]:
    by_name = {
        param.info.name: param for param in params if isinstance(param.info.algorithm, PoloraAlgorithm)
    }
    shapes = {name: param.info.sharding.shape for name, param in by_name.items()}
    alike = defaultdict[Hashable, list[tuple[Pair, int]]](list)
    for first, second in lora_pairs.check_paired(shapes).items():
        pair, dtype = (by_name[first], by_name[second]), slot_dtype(by_name[first])
        if dtype != slot_dtype(pair[1]):
            raise ValueError(f"{first}: this LoRA factor and {second} must both be float64, or neither.")
        size = 4 * (math.prod(shapes[first]) + math.prod(shapes[second])) * dtype.itemsize
        alike[shapes[first][0], dtype].append((pair, size))
    return (PairUpdate(some, all_reduce) for sized in alike.values() for some in within(workspace_cap, sized))
