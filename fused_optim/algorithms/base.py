"""This is what an algorithm tells the rest of the library. docs/extending.md says how to add one."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from torch import Tensor

from fused_optim_kernels.interface import Backend, Pass
from fused_optim_kernels.rule import MOST_OPTIONS, Rule
from fused_optim_kernels.table import Formats, Segment

from ..common.option import Option
from ..tensors import frameworks
from ..types import Group, Scalar
from .matrix_view import VIEW_OPTIONS, MatrixView
from .options import named
from .slots import AVERAGE, Slots
from .stack import Stack
from .transforms import BatchKind

SHARED_OPTIONS = named("weight_decay", "eps", "maximize", "cautious_weight_decay", "ema_decay")
WITHOUT_EPS = tuple(option for option in SHARED_OPTIONS if option.name != "eps")


class GroupScalars(NamedTuple):
    """These options reach the kernels as data, in the order of `GroupScalar` after the learning rate."""

    weight_decay: Scalar
    beta1: Scalar
    beta2: Scalar
    eps: Scalar
    sign: float
    debias: bool
    nesterov: bool
    cautious: bool
    ema_decay: Scalar
    rule: int = 0
    rule_options: tuple[Scalar, ...] = ()

    def row(self) -> list[Scalar]:
        return [*self[:-1], *self.rule_options, *[0] * (MOST_OPTIONS - len(self.rule_options))]

    @classmethod
    def for_rule(cls, given: Group, rule: Rule, options: Iterable[Scalar]) -> "GroupScalars":
        return cls.of(given | {"eps": 0}, 0)._replace(rule=rule.number, rule_options=tuple(options))

    @classmethod
    def of(
        cls, given: Group, beta1: Scalar, beta2: Scalar = 0, *, debias: bool = False, nesterov: bool = False
    ) -> "GroupScalars":
        """Takes the others from `given`, which has the `SHARED_OPTIONS`."""
        sign, cautious = -1 if given["maximize"] else 1, given["cautious_weight_decay"]
        ema = 0 if given["ema_decay"] is None else given["ema_decay"]
        return cls(given["weight_decay"], beta1, beta2, given["eps"], sign, debias, nesterov, cautious, ema)


LaunchKind = Pass | Rule | BatchKind
"""Segments with equal kinds and formats share their launches, whichever groups they come from."""
Launches = Iterable[tuple[LaunchKind, Segment]]


@dataclass(frozen=True)
class Algorithm:
    """An algorithm is an update rule, with the options that shape its launches. This base updates nothing.

    A plan lasts while the groups' algorithms stay equal. Numbers are `GroupScalars`, and change freely.
    """

    NAME: ClassVar[str]
    OPTIONS: ClassVar[tuple[Option, ...]]
    STATE: ClassVar[Slots]
    SAVED_MARK: ClassVar[str]  # an option by which its saved groups are known, as torch's name no algorithm
    IS_ELEMENTWISE: ClassVar[bool] = (
        False  # and so among `Muon`'s groups, it is for those with `use_muon=False`
    )
    RULE: ClassVar[Rule | None] = None  # if one updates its moments

    slots: Slots = field(default=(), repr=False, kw_only=True)  # those of `STATE` in use

    @classmethod
    def from_options(cls, given: Group) -> "tuple[Algorithm, GroupScalars]":
        """Builds it from a group's checked `OPTIONS`, and the optimizer's `orthogonalize_fn`."""
        raise NotImplementedError

    @classmethod
    def own_defaults(cls) -> Group:
        """Returns the options that its groups in `Muon` start with, beside `defaults` or in their place."""
        return {}

    @classmethod
    def slots_for(cls, group: Group) -> Slots:
        """Returns a group's slots. It checks nothing, so that state can be read beside a bad option."""
        slots = []
        for slot in cls.STATE:
            value = group.get(slot.only_with) if slot.only_with else True
            if value is not None if slot is AVERAGE else value:
                with contextlib.suppress(ValueError):
                    slots.append(slot if slot.along is None else slot._replace(view=MatrixView.of(group)))
        return tuple(slots)

    @classmethod
    def without_decay(cls, group: Group) -> str | None:
        """Returns the option by which a group has no weight decay, if there is one."""
        return "hyperball=True" if group.get("hyperball") else None

    @classmethod
    def merge_saved(cls, group: Group, saved: Group) -> Group:
        """Returns the options that `group` has after loading a checkpoint, which torch may have written."""
        return group | saved

    @classmethod
    def describe(cls, group: Group) -> str:
        """Returns its name, with the options that change what a reader would take it to do."""
        shown = [o for o in cls.OPTIONS if o in VIEW_OPTIONS or (o.is_omitted and "cautious" not in o.name)]
        given = ((o.name, group[o.name]) for o in shown if group.get(o.name, o.default) != o.default)
        return " ".join([cls.NAME, *(key if value is True else f"{key}={value}" for key, value in given)])

    def check(self, param: Tensor, shape: tuple[int, ...]) -> None:
        """Raises a `ValueError` if it cannot update this parameter, whose whole has `shape`."""

    def prelude(self, formats: Formats) -> Pass | None:
        """Returns a pass over all of a parameter, if one must run before those over its segments."""
        return None

    def divide(self, whole: Segment, formats: Formats, backend: Backend) -> Launches:
        """Divides a parameter into segments, which between them have each element once.

        A segment with `SUM_SQUARES` only counts in the gradient's norm. `finish` updates its moments.
        """
        return ()

    @property
    def stacked_view(self) -> MatrixView | None:
        """This says how a weight divides into matrices, if `finish` updates them."""
        return None

    def finish(self, stack: Stack) -> None:
        """Updates some matrices' weights, after their segments' own passes."""
        raise NotImplementedError


def check_matrix(needer: str, param: Tensor, advice: str) -> None:
    if param.ndim < 2 and (cause := frameworks.flat_partition(param)):
        raise ValueError(f"{needer} needs whole matrices, but {cause}. AdamW needs no such change.")
    if param.ndim < 2 or param.is_complex():
        found = f"dtype {param.dtype}" if param.is_complex() else f"shape {tuple(param.shape)}"
        raise ValueError(f"{needer} updates real matrices, but this parameter has {found}. {advice}")
