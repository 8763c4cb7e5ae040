"""What an algorithm tells the rest of the library. docs/extending.md says how to add one."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from torch import Tensor

from fused_optim_kernels.int8_formats import Int8Format
from fused_optim_kernels.interface import Backend, Pass
from fused_optim_kernels.table import Formats, Operand, Segment

from ..common import parse, validate
from ..common.option import Option
from ..common.param_groups import Group
from ..common.validate import Scalar
from .transforms import MatrixBucket

SHARED_OPTIONS = (
    Option("weight_decay", validate.scalar, parse.scalar),
    Option("eps", validate.scalar, parse.scalar),
    Option("maximize", validate.flag, parse.flag),
    Option("cautious_weight_decay", validate.flag, parse.flag, default=False, is_omitted=True),
)


class StateSlot(NamedTuple):
    """One moment that an algorithm keeps for each parameter, in that parameter's shape."""

    key: str  # in `optimizer.state`. Algorithms that share a key share its slot.
    operand: Operand
    int8_format: Int8Format
    only_with: str | None = None  # the flag that turns it on
    is_debiased: bool = False  # by the step count, which a checkpoint must then have


class GroupScalars(NamedTuple):
    """The options that reach the kernels as data, in the order of `GroupScalar` after the learning rate."""

    weight_decay: Scalar
    beta1: Scalar
    beta2: Scalar
    eps: Scalar
    sign: float
    debias: bool
    nesterov: bool
    cautious: bool

    @classmethod
    def of(
        cls, given: Group, beta1: Scalar, beta2: Scalar = 0, *, debias: bool = False, nesterov: bool = False
    ) -> "GroupScalars":
        """`given` has the `SHARED_OPTIONS`."""
        sign, cautious = -1 if given["maximize"] else 1, given["cautious_weight_decay"]
        return cls(given["weight_decay"], beta1, beta2, given["eps"], sign, debias, nesterov, cautious)


Bucket = Pass | MatrixBucket
"""Segments with equal buckets and formats share their launches, whichever groups they come from."""


@dataclass(frozen=True)
class Algorithm:
    """An update rule, with those of a group's options that shape its launches. This base updates nothing.

    A plan lasts while the groups' algorithms stay equal. Numbers are `GroupScalars`, and change freely.
    """

    NAME: ClassVar[str]
    OPTIONS: ClassVar[tuple[Option, ...]]
    STATE: ClassVar[tuple[StateSlot, ...]]
    SAVED_MARK: ClassVar[str]  # an option by which its saved groups are known, as torch's name no algorithm

    slots: tuple[StateSlot, ...] = field(default=(), repr=False, kw_only=True)  # those of `STATE` in use

    @classmethod
    def from_options(cls, given: Group) -> "tuple[Algorithm, GroupScalars]":
        """`given` has the checked `OPTIONS`, and the optimizer's fixed ones."""
        raise NotImplementedError

    @classmethod
    def slots_for(cls, group: Group) -> tuple[StateSlot, ...]:
        """It checks nothing, since reading the state must work beside a bad option."""
        return tuple(slot for slot in cls.STATE if not slot.only_with or group.get(slot.only_with))

    @classmethod
    def merge_saved(cls, group: Group, saved: Group) -> Group:
        """The options that `group` takes from a checkpoint, which torch may have written."""
        return group | saved

    @classmethod
    def describe(cls, group: Group) -> str:
        return cls.NAME

    def check(self, param: Tensor, shape: tuple[int, ...]) -> None:
        """Raises a `ValueError` if it cannot update this parameter, whose whole has `shape`."""

    def prelude(self, formats: Formats) -> Pass | None:
        """A pass over all of a parameter, which runs before its segments' own."""
        return None

    def divide(self, whole: Segment, formats: Formats, backend: Backend) -> Iterable[tuple[Bucket, Segment]]:
        """A parameter's work: segments that between them have each element once."""
        return ()
