"""This reads and checks the options on every step, since schedulers and users change them at will."""

import math
from array import array
from collections.abc import Iterator, Sequence
from itertools import chain, compress, repeat
from numbers import Real
from operator import is_
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from fused_optim_kernels.interface import GROUP_WIDTH, GroupScalar
from fused_optim_kernels.table import upload, upload_integers

from ..algorithms.base import Algorithm, GroupScalars
from ..algorithms.selection import Choices, check_name, check_no_decay, options_of, read_group
from ..common import derived, validate
from ..common.clip_scopes import ClipScope, scope_of
from ..common.param_groups import Group, error_context, group_label
from ..common.schedulers import MomentumCycle
from ..state.metadata import plain, read_metadata
from ..state.settings import FUNCTION, SETTINGS, Settings, checked
from ..types import Scalar

_SCHEDULED = {"lr": GroupScalar.LR, "weight_decay": GroupScalar.WEIGHT_DECAY}  # new in every step
_ABSENT = object()
_Values: TypeAlias = "array[float]"


class Hyperparameters(NamedTuple):
    """This is all that an optimizer's options say of one step."""

    algorithms: list[Algorithm]  # one for each group
    values: _Values  # groups x GROUP_WIDTH
    on_device: dict[int, Tensor]  # values that the host must not read, by position
    backend: str | None
    workspace_cap: int
    max_grad_norm: float | None
    skip_nonfinite: bool | None  # `True`, which either threshold implies, has the step measure its norm
    skip_above: float | None
    skip_above_median: float | None
    track_norms: bool
    scopes: dict[int, ClipScope]  # by group, of those that have one

    @property
    def guards(self) -> bool:
        """This says whether non-finite gradients are kept from the weights, by skipping or in the kernels."""
        return self.skip_nonfinite is not False

    def to(self, device: torch.device) -> Tensor:
        table = upload(self.values, torch.float64, device)
        if self.on_device:
            positions = upload_integers(self.on_device, device)
            values = torch.stack([value.to(device).reshape(()) for value in self.on_device.values()])
            table.index_copy_(0, positions, values.to(table.dtype))
        return table.view(-1, GROUP_WIDTH)


def _is_immutable(value: object, depth: int = 2) -> bool:
    """Returns false for a tensor or a list, which can change unseen."""
    if isinstance(value, tuple):
        return depth > 0 and all(map(_is_immutable, value, repeat(depth - 1)))
    return value is None or isinstance(value, Real | str | torch.dtype) or callable(value)


def check_group(group: Group, choices: Choices, settings: Settings) -> tuple[Algorithm, GroupScalars]:
    for name in settings:
        if name != "max_grad_norm" and group.get(name) is not None:
            raise ValueError(f"{name} applies to the whole optimizer. Pass it to the constructor.")
    if "weight_decay" in group:
        group = group | {"weight_decay": read_rate(group, "weight_decay")}
    return read_group(group, choices, {FUNCTION: settings.get(FUNCTION)})


class OptionReader:
    """This reads one optimizer's options. It checks them again when more than lr and decay have changed."""

    def __init__(self, choices: Choices, settings: Settings):
        self._choices, self._settings = choices, settings
        self._keys = (*(one.name for one in options_of(choices) if one.name not in _SCHEDULED), *settings)
        self._group_keys: tuple[list[int], list[str]] | None = None
        self._last_settings: list[Any] | None = None
        self._cycle = MomentumCycle() if len(choices) > 1 else None

    def catch_up(self, groups: Sequence[Group]) -> None:
        """Writes into the groups what the user's tensors and torch's schedulers have set elsewhere."""
        first = groups[0] if groups else {}
        if self._cycle and "max_momentum" in first:
            self._cycle.follow(groups)
        if isinstance(first.get("lr"), Tensor) or isinstance(first.get("weight_decay"), Tensor):
            derived.follow(groups)

    def read(self, groups: Sequence[Group], is_scaled: bool = False) -> Hyperparameters:
        """Returns this step's values. A step with a loss scale always skips on an overflow."""
        values = list(self._settings.values())
        if self._last_settings is None or not all(map(is_, values, self._last_settings)):
            self._checked = checked(self._settings)
            self._last_settings = values if all(map(_is_immutable, values)) else None
        settings = self._checked
        thresholds = settings["skip_above"], settings["skip_above_median"]
        return Hyperparameters(
            *self.read_groups(groups, is_stepping=True),
            settings["backend"],
            settings.get("max_workspace_bytes", SETTINGS["max_workspace_bytes"].default),
            settings["max_grad_norm"],
            is_scaled or any(thresholds) or settings["skip_nonfinite"],
            *thresholds,
            settings["track_norms"],
            self._scopes,
        )

    def read_groups(
        self, groups: Sequence[Group], *, is_stepping: bool = False
    ) -> tuple[list[Algorithm], _Values, dict[int, Tensor]]:
        self.catch_up(groups)
        if not self._is_unchanged(groups):
            self._parse_all(groups)
        for index in self._undecayed:
            with error_context(group_label(groups[index], index)):
                check_no_decay(groups[index], type(self._algorithms[index]))
        values, on_device = self._values[:], dict(self._on_device)
        for key, column in _SCHEDULED.items():
            values[column::GROUP_WIDTH] = _read_column(groups, key, on_device, is_stepping)
        return self._algorithms, values, on_device

    def _options(self, groups: Sequence[Group]) -> Iterator[Any]:
        return compress(chain.from_iterable(map(dict.values, groups)), self._are_options)

    def _is_unchanged(self, groups: Sequence[Group]) -> bool:
        # By identity: `==` on a tensor would wait for its device.
        has_same_keys = _keys_of(groups) == self._group_keys
        if not (has_same_keys and all(map(is_, self._options(groups), self._last_options))):
            return False
        return not self._lists or all(
            len(now) == len(then) and all(map(is_, now, then)) for now, then in self._lists
        )

    def _parse_all(self, groups: Sequence[Group]) -> None:
        self._group_keys = None
        algorithms, values, on_device = [], array("d"), {}
        alike: dict[tuple[int, ...], tuple[Algorithm, GroupScalars]] = {}
        for index, group in enumerate(groups):
            identities = tuple(map(id, map(group.get, self._keys, repeat(_ABSENT))))
            if identities not in alike:
                with error_context(group_label(group, index)):
                    check_name(group, self._choices)
                    alike[identities] = check_group(group, self._choices, self._settings)
            algorithm, scalars = alike[identities]
            algorithms.append(algorithm)
            row = scalars.row()
            for column, number in enumerate(row, 1):
                if isinstance(number, Tensor) and column not in _SCHEDULED.values():
                    on_device[index * GROUP_WIDTH + column] = number
            values.extend(_on_host([math.nan, *row]))

        self._algorithms, self._values, self._on_device = algorithms, values, on_device
        self._scopes = {i: scope for i, group in enumerate(groups) if (scope := scope_of(group))}
        self._undecayed = [i for i, group in enumerate(groups) if algorithms[i].without_decay(group)]
        self._are_options = list(map(set(self._keys).__contains__, _keys_of(groups)[1]))
        self._last_options = list(self._options(groups))
        distinct = dict(zip(map(id, self._last_options), self._last_options)).values()
        self._lists = [(value, tuple(value)) for value in distinct if type(value) is list]
        if all(_is_immutable(tuple(value) if type(value) is list else value) for value in distinct):
            self._group_keys = _keys_of(groups)


def _keys_of(groups: Sequence[Group]) -> tuple[list[int], list[str]]:
    return list(map(len, groups)), list(chain.from_iterable(map(dict.keys, groups)))


def read_rate(group: Group, key: str, *, is_stepping: bool = False) -> Scalar:
    """Returns a group's checked `lr` or `weight_decay`.

    A schedule that falls to 0 may end a rounding error below it, which counts as 0. One of torch's that has
    run past its end may be further below. That cannot be stepped, but it can be saved and loaded.
    """
    value = group.get(key)
    is_tensor = isinstance(value, Tensor) and value.is_cpu and value.numel() == 1
    number = plain(value) if is_tensor else value
    if isinstance(number, Real) and -math.inf < validate.real(key, number) < 0:
        first = plain(group.get(f"initial_{key}", read_metadata(group).given.get(key)))
        rounding = (1e-9 if isinstance(value, float) else 1e-6) * (
            first if isinstance(first, int | float) else 0
        )
        if -float(number) <= rounding or (f"initial_{key}" in group and not is_stepping):
            return 0.0
    return validate.rate(key, value)


def _read_column(
    groups: Sequence[Group], key: str, on_device: dict[int, Tensor], is_stepping: bool
) -> _Values:
    values: list[Any] = list(map(dict.get, groups, repeat(key)))
    are_plain = set(map(type, values)) <= {float, int}
    if are_plain and min(values, default=0) >= 0 and sum(values) <= validate.LARGEST_RATE:
        return array("d", values)
    derived.follow(groups, is_stepping=is_stepping)
    for index, group in enumerate(groups):
        with error_context(group_label(group, index)):
            values[index] = read_rate(group, key, is_stepping=is_stepping)
        if isinstance(values[index], Tensor):
            on_device[index * GROUP_WIDTH + _SCHEDULED[key]] = values[index]
    return _on_host(values)


def _on_host(scalars: Sequence[Scalar]) -> _Values:
    return array("d", [math.nan if isinstance(number, Tensor) else number for number in scalars])
