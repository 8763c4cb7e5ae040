"""A view says how an algorithm sees a weight as matrices."""

import math
from dataclasses import dataclass

from ..common.option import read_options
from ..types import Group
from .options import named

VIEW_OPTIONS = named("batch_dims", "transposed", "split", "interleaved", "per_head")


@dataclass(frozen=True)
class MatrixView:
    """This says how a weight divides into matrices.

    The weight is (*batch, out, *in), or (*batch, in, out, *in) if transposed. `split` divides out.
    """

    batch_dims: int | None  # by default 1 for a 3-D stack of experts, and otherwise 0
    transposed: bool
    split: int | tuple[int, ...] | None  # a number of equal parts, or their sizes
    interleaved: bool  # the sizes are a pattern that repeats, and equal parts take turns
    per_head: int | tuple[int, ...] = False  # sizes that repeat, each of which is a part of its own

    @classmethod
    def of(cls, given: Group) -> "MatrixView":
        view = cls(**read_options(VIEW_OPTIONS, given))
        if view.interleaved and view.split is None:
            raise ValueError(
                "interleaved=True needs a split. Set split to the sizes that repeat, or remove interleaved."
            )
        if view.per_head and view.split is not None:
            raise ValueError(f"per_head={view.per_head} contradicts split={view.split}. Give one of them.")
        return view

    def check(self, shape: tuple[int, ...]) -> None:
        if len(shape) < self.count_batch_dims(shape) + 2:
            raise ValueError(
                f"batch_dims={self.batch_dims} leaves no matrix in shape {shape}. Lower batch_dims, so that "
                "at least two dimensions remain."
            )
        self.part_sizes(shape)

    def fans(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """Returns the fan-out and fan-in of the weight's largest matrix."""
        self.check(shape)
        sides, sizes = shape[self.count_batch_dims(shape) :], self.part_sizes(shape)
        if 0 in sides:
            return 1, 1  # nothing to scale
        out = sides[self.transposed]
        return out * max(sizes) // sum(sizes), math.prod(sides) // out

    def matrix_dims(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the weight's out dimension, and then its in dimensions."""
        batch_dims = self.count_batch_dims(shape)
        out = batch_dims + self.transposed
        return out, *(dim for dim in range(batch_dims, len(shape)) if dim != out)

    def count_batch_dims(self, shape: tuple[int, ...]) -> int:
        return int(len(shape) == 3) if self.batch_dims is None else self.batch_dims

    def part_sizes(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the sizes in one repeat of the pattern."""
        out = shape[self.count_batch_dims(shape) + self.transposed]
        split = self.split
        if self.per_head and out:
            head = (self.per_head,) if isinstance(self.per_head, int) else self.per_head
            if out % sum(head):
                raise ValueError(
                    f"per_head={self.per_head} does not divide the {out} outputs of shape {shape}. Set "
                    "per_head to the size of one attention head."
                )
            return head * (out // sum(head))
        if split is None or (isinstance(split, int) and not out):
            return (out,)
        total = split if isinstance(split, int) else sum(split)
        if out % total if isinstance(split, int) or self.interleaved else out != total:
            raise ValueError(
                f"split={split} does not divide the {out} outputs of shape {shape}. Give a number of equal "
                "parts, or the sizes of the parts."
            )
        return (1 if self.interleaved else out // split,) * split if isinstance(split, int) else split
