"""Reads and checks every group's options, on every step: schedulers and users change them at will."""

import math
from array import array
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from numbers import Real
from operator import is_, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_optim_kernels.interface import GroupScalar
from fused_optim_kernels.table import upload, upload_integers

from ..algorithms.base import Algorithm, GroupScalars
from ..algorithms.selection import Choices, options_of, read_group
from ..common import validate
from ..common.errors import blaming
from ..common.option import Option, read_options
from ..common.param_groups import Group, group_label

DEFAULT_WORKSPACE_BYTES = 2**30


class Hyperparameters(NamedTuple):
    """All that an optimizer's options say of one step."""

    algorithms: list[Algorithm]  # one for each group
    values: "array[float]"  # groups x GroupScalar
    on_device: dict[int, Tensor]  # values that the host must not read, by position
    backend: str | None
    workspace_cap: int
    max_grad_norm: float | None
    skip_nonfinite: bool

    def to(self, device: torch.device) -> Tensor:
        table = upload(self.values, torch.float64, device)
        if self.on_device:
            positions = upload_integers(self.on_device, device)
            values = torch.stack([value.to(device).reshape(()) for value in self.on_device.values()])
            table.index_copy_(0, positions, values.to(table.dtype))
        return table.view(-1, len(GroupScalar))


def _is_immutable(value: object) -> bool:
    """A tensor or a list can change unseen."""
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    return value is None or isinstance(value, Real | str | torch.dtype)


class OptionReader:
    """One optimizer's reader. It parses the groups again only when more than an lr may have changed."""

    def __init__(self, choices: Choices, attributes: Sequence[Option], fixed: Group):
        """`attributes` and `fixed` belong to the whole optimizer, so a group cannot have them."""
        self._choices, self._attributes, self._fixed = choices, attributes, fixed
        self._refused = (*(option.name for option in attributes), *fixed)
        self._keys = (*(option.name for option in options_of(choices)), *self._refused)
        self._sizes: list[int] | None = None

    def read(self, groups: Sequence[Group], attributes: Mapping[str, Any]) -> Hyperparameters:
        checked = read_options(self._attributes, attributes)
        cap = checked.get("max_workspace_bytes", DEFAULT_WORKSPACE_BYTES)
        limit, skips = checked["max_grad_norm"], checked["skip_nonfinite"]
        return Hyperparameters(*self.read_groups(groups), checked["backend"], cap, limit, skips)

    def read_groups(
        self, groups: Sequence[Group]
    ) -> tuple[list[Algorithm], "array[float]", dict[int, Tensor]]:
        if not self._is_unchanged(groups):
            self._parse_all(groups)
        values, on_device = self._values[:], dict(self._on_device)
        values[GroupScalar.LR :: len(GroupScalar)] = _learning_rates(groups, on_device)
        return self._algorithms, values, on_device

    def _options(self, groups: Sequence[Group]) -> Iterator[Any]:
        return chain.from_iterable([getter(group) for getter, group in zip(self._getters, groups)])

    def _is_unchanged(self, groups: Sequence[Group]) -> bool:
        if list(map(len, groups)) != self._sizes:
            return False
        try:
            # By identity: `==` on a tensor would wait for its device.
            return all(map(is_, self._options(groups), self._last_options))
        except KeyError:
            return False

    def _parse_all(self, groups: Sequence[Group]) -> None:
        algorithms, values, on_device = [], array("d"), {}
        alike: dict[tuple[int, ...], tuple[Algorithm, GroupScalars]] = {}
        for index, group in enumerate(groups):
            identities = tuple(map(id, map(group.get, self._keys)))
            if identities not in alike:
                with blaming(group_label(group, index)):
                    alike[identities] = self._parse_one(group)
            algorithm, scalars = alike[identities]
            algorithms.append(algorithm)
            for column, number in enumerate(scalars, 1):
                if isinstance(number, Tensor):
                    on_device[index * len(GroupScalar) + column] = number
            values.extend(_on_host([math.nan, *scalars]))

        self._algorithms, self._values, self._on_device = algorithms, values, on_device
        present = [tuple(filter(group.__contains__, self._keys)) for group in groups]
        getters = {keys: itemgetter(*keys) for keys in set(present)}
        self._getters = [getters[keys] for keys in present]
        self._last_options = list(self._options(groups))
        distinct = dict(zip(map(id, self._last_options), self._last_options)).values()
        self._sizes = list(map(len, groups)) if all(map(_is_immutable, distinct)) else None

    def _parse_one(self, group: Group) -> tuple[Algorithm, GroupScalars]:
        for name in self._refused:
            if group.get(name) is not None:
                raise ValueError(f"{name} applies to the whole optimizer. Pass it to the constructor.")
        return read_group(group, self._choices, self._fixed)


def _learning_rates(groups: Sequence[Group], on_device: dict[int, Tensor]) -> "array[float]":
    lrs: list[Any] = [group.get("lr") for group in groups]
    if set(map(type, lrs)) == {float} and min(lrs) >= 0 and math.isfinite(sum(lrs)):
        return array("d", lrs)
    for index, group in enumerate(groups):
        with blaming(group_label(group, index)):
            lrs[index] = validate.scalar("lr", lrs[index])
        if isinstance(lrs[index], Tensor):
            on_device[index * len(GroupScalar) + GroupScalar.LR] = lrs[index]
    return _on_host(lrs)


def _on_host(scalars: Sequence[validate.Scalar]) -> "array[float]":
    return array("d", [math.nan if isinstance(number, Tensor) else number for number in scalars])
