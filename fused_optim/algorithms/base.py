"""What an update rule gives the step pipeline."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from fused_optim_kernels.interface import Backend, Pass
from fused_optim_kernels.table import Operand, Operands, Row, Table

from ..common import validate
from ..common.param_groups import Group
from ..common.validate import Scalar
from ..tuning import Tuner

Dtypes = dict[Operand, torch.dtype]


class Work(Protocol):
    workspace_bytes: int

    def run(self, backend: Backend, operands: Operands, workspace: Tensor) -> None: ...


@runtime_checkable
class Iterating(Protocol):
    """Work that runs Newton-Schulz, whose launches are bound to the workspace once."""

    def bind(self, workspace: Tensor, tuner: Tuner) -> None: ...


class Update(Work, Protocol):
    """A fixed number of launches that update every row of a table."""

    table: Table


@dataclass
class OnePass:
    """An update of one launch: AdamW's, or a part of Muon's."""

    kind: Pass
    table: Table
    workspace_bytes: int = 0

    def run(self, backend: Backend, operands: Operands, workspace: Tensor) -> None:
        backend.update(self.kind, self.table, operands)


class Bucket(Hashable, Protocol):
    """Rows with equal buckets and dtypes share launches, whichever groups they come from."""

    def updates(
        self, rows: list[Row], dtypes: Dtypes, device: torch.device, workspace_cap: int
    ) -> Iterator[Update]: ...


class Rule(Hashable, Protocol):
    """The options of a group that shape the work. Changing one rebuilds the tables."""

    @property
    def state(self) -> dict[str, Operand]:
        """The keys of a parameter's moments."""

    def check(self, param: Tensor) -> None:
        """Raises a `ValueError` if the rule cannot update this parameter."""

    def prelude(self, dtypes: Dtypes) -> Pass | None:
        """A pass over all of the parameter, which must run before its rows' updates."""

    def rows(self, whole: Row, dtypes: Dtypes, backend: Backend) -> Iterable[tuple[Bucket, Row]]:
        """Divides a parameter's work."""


class Numbers(NamedTuple):
    """The options that reach the kernels as data, in the order of `Option` after the learning rate."""

    weight_decay: Scalar
    beta1: Scalar
    beta2: Scalar
    eps: Scalar
    sign: float
    debias: bool
    nesterov: bool
    cautious: bool


class Settings(NamedTuple):
    rule: Rule
    numbers: Numbers


def flag_if_on(name: str, value: bool) -> Group:
    """A default that is left out while off: `dcp.load` fails on a group key that the checkpoint lacks."""
    return {name: True} if validate.flag(name, value) else {}


def is_cautious(group: Group) -> bool:
    return validate.flag("cautious_weight_decay", group.get("cautious_weight_decay", False))
