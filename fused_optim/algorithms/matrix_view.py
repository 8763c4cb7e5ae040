"""How Muon sees a weight as matrices."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from einops import rearrange

from fused_optim_kernels.table import Operand, Region, Row

from ..common import validate
from ..common.param_groups import Group


class Matrix(NamedTuple):
    """One matrix of a weight. The first two dimensions of `row` are its fan-out, and the rest its fan-in."""

    row: Row
    fan_out: int
    fan_in: int


class _Part(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class MatrixView:
    """A weight is (*batch, out, *in), or (*batch, in, out, *in) if transposed. `split` divides out."""

    batch_dims: int | None = None  # by default 1 for a 3-D stack of experts, and otherwise 0
    transposed: bool = False
    split: int | tuple[int, ...] | None = None  # a number of equal parts, or their sizes
    interleaved: bool = False  # the sizes are a pattern that repeats, and equal parts take turns

    @classmethod
    def parse(cls, group: Group) -> "MatrixView":
        batch_dims, split = group["batch_dims"], group["split"]
        if validate.is_sequence(split) and split:
            split = tuple(validate.integer("each size in split", size, least=1) for size in split)
        elif split is not None:
            split = validate.integer("split", split, least=1)
        elif group["interleaved"]:
            raise ValueError("interleaved=True needs a split.")
        return cls(
            None if batch_dims is None else validate.integer("batch_dims", batch_dims, least=0),
            validate.flag("transposed", group["transposed"]),
            split,
            validate.flag("interleaved", group["interleaved"]),
        )

    def check(self, shape: tuple[int, ...]) -> None:
        if len(shape) < self.count_batch_dims(shape) + 2:
            raise ValueError(f"batch_dims={self.batch_dims} leaves no matrix in shape {shape}.")
        self.part_sizes(shape)

    def fans(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """The fan-out and fan-in of the weight's largest matrix."""
        self.check(shape)
        sides, sizes = shape[self.count_batch_dims(shape) :], self.part_sizes(shape)
        if 0 in sides:
            return 1, 1  # nothing to scale
        out = sides[self.transposed]
        return out * max(sizes) // sum(sizes), math.prod(sides) // out

    def matrices(self, whole: Row) -> Iterator[Matrix]:
        batch_dims = self.count_batch_dims(whole.shape)
        parts = {op: _parts(self, whole.shape, region.strides) for op, region in whole.regions.items()}
        for number, first in enumerate(parts[Operand.PARAM]):
            shape = first.shape[batch_dims:]
            for index in itertools.product(*map(range, whole.shape[:batch_dims])):
                regions = {}
                for operand, region in whole.regions.items():
                    offset, _, strides = parts[operand][number]
                    offset += region.offset + sum(i * stride for i, stride in zip(index, strides))
                    regions[operand] = Region(region.tensor, offset, strides[batch_dims:])
                row = whole._replace(shape=shape, regions=regions)
                yield Matrix(row, math.prod(shape[:2]), math.prod(shape[2:]))

    def count_batch_dims(self, shape: tuple[int, ...]) -> int:
        return int(len(shape) == 3) if self.batch_dims is None else self.batch_dims

    def part_sizes(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The sizes in one repeat of the pattern."""
        out = shape[self.count_batch_dims(shape) + self.transposed]
        if self.split is None:
            return (out,)
        if isinstance(self.split, int):
            sizes, fits = (1 if self.interleaved else out // self.split,) * self.split, out % self.split == 0
        else:
            sizes = self.split
            fits = out % sum(sizes) == 0 if self.interleaved else out == sum(sizes)
        if not fits:
            raise ValueError(f"split={self.split} does not divide the {out} outputs of shape {shape}.")
        return sizes


@functools.lru_cache(maxsize=256)  # models repeat a few shapes
def _parts(view: MatrixView, shape: tuple[int, ...], strides: tuple[int, ...]) -> list[_Part]:
    """Each part of the split as (*batch, repeat, size, *in)."""
    weight = torch.empty_strided(shape, strides, device="meta")
    out_axis, sizes = view.count_batch_dims(shape), view.part_sizes(shape)
    if view.transposed:
        weight = weight.transpose(out_axis, out_axis + 1)
    batch = " ".join(f"batch{axis}" for axis in range(out_axis))
    weight = rearrange(weight, f"{batch} (repeat size) ... -> {batch} repeat size ...", size=sum(sizes))
    return [
        _Part(int(part.storage_offset()), tuple(part.shape), part.stride())
        for part in weight.split(list(sizes), out_axis + 1)
    ]
