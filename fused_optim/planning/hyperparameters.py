"""Reads and checks every group's options, on every step: schedulers and users change them at will."""

import math
from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from numbers import Real
from operator import is_, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_optim_kernels.interface import Option
from fused_optim_kernels.table import upload, upload_integers

from ..algorithms.base import Rule, Settings
from ..common import validate
from ..common.errors import blaming
from ..common.param_groups import Group, group_label


class Hyperparameters(NamedTuple):
    rules: list[Rule]  # one for each group
    values: "array[float]"  # groups x Option
    on_device: dict[int, Tensor]  # values that the host must not read, by position

    def to(self, device: torch.device) -> Tensor:
        table = upload(self.values, torch.float64, device)
        if self.on_device:
            positions = upload_integers(self.on_device, device)
            values = torch.stack([value.to(device).reshape(()) for value in self.on_device.values()])
            table.index_copy_(0, positions, values.to(table.dtype))
        return table.view(-1, len(Option))


def _is_immutable(value: object) -> bool:
    """A tensor or a list can change unseen."""
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    return value is None or isinstance(value, Real | str | torch.dtype)


class GroupReader:
    """Parses the groups again only when an option other than the learning rate may have changed."""

    def __init__(self, parse: Callable[[Group], Settings], keys: Sequence[str], refused: Sequence[str]):
        """`keys` are all that `parse` reads. `refused` are options that a group cannot have."""
        self._parse = parse
        self._keys = (*keys, *refused)
        self._refused = refused
        self._sizes: list[int] | None = None

    def read(self, groups: Sequence[Group]) -> Hyperparameters:
        if not self._is_unchanged(groups):
            self._parse_all(groups)
        rules, values, on_device = self._parsed
        values, on_device = values[:], dict(on_device)
        values[Option.LR :: len(Option)] = _learning_rates(groups, on_device)
        return Hyperparameters(rules, values, on_device)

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
        parsed = Hyperparameters([], array("d"), {})
        alike: dict[tuple[int, ...], Settings] = {}
        for index, group in enumerate(groups):
            identities = tuple(map(id, map(group.get, self._keys)))
            if identities not in alike:
                with blaming(group_label(group, index)):
                    alike[identities] = self._parse_one(group)
            rule, numbers = alike[identities]
            parsed.rules.append(rule)
            for column, number in enumerate(numbers, 1):
                if isinstance(number, Tensor):
                    parsed.on_device[index * len(Option) + column] = number
            parsed.values.extend(_on_host([math.nan, *numbers]))

        self._parsed = parsed
        present = [tuple(filter(group.__contains__, self._keys)) for group in groups]
        getters = {keys: itemgetter(*keys) for keys in set(present)}
        self._getters = [getters[keys] for keys in present]
        self._last_options = list(self._options(groups))
        distinct = dict(zip(map(id, self._last_options), self._last_options)).values()
        self._sizes = list(map(len, groups)) if all(map(_is_immutable, distinct)) else None

    def _parse_one(self, group: Group) -> Settings:
        for name in self._refused:
            if group.get(name) is not None:
                raise ValueError(f"{name} applies to the whole optimizer. Pass it to the constructor.")
        try:
            return self._parse(group)
        except KeyError as error:
            raise ValueError(f"the option {error} is missing.") from None


def _learning_rates(groups: Sequence[Group], on_device: dict[int, Tensor]) -> "array[float]":
    lrs: list[Any] = [group.get("lr") for group in groups]
    if set(map(type, lrs)) == {float} and min(lrs) >= 0 and math.isfinite(sum(lrs)):
        return array("d", lrs)
    for index, group in enumerate(groups):
        with blaming(group_label(group, index)):
            lrs[index] = validate.scalar("lr", lrs[index])
        if isinstance(lrs[index], Tensor):
            on_device[index * len(Option) + Option.LR] = lrs[index]
    return _on_host(lrs)


def _on_host(numbers: Sequence[validate.Scalar]) -> "array[float]":
    return array("d", [math.nan if isinstance(number, Tensor) else number for number in numbers])
