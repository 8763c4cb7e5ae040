"""Reads and writes what a group holds beside its options: a format version, and one JSON string.

`torch.distributed.checkpoint` drops other top-level keys, fails on any group key that a checkpoint lacks,
and reads only those that the fresh optimizer has. So all that a format adds goes inside the string.
"""

import contextlib
import json
from collections.abc import Collection, Container, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..common import validate
from ..types import Group

FORMAT_VERSION = 1
METADATA_KEYS = ("format_version", "fused_optim")
LIST_KEYS = ("params", "param_names")
SCHEDULED = ("lr", "weight_decay", "momentum", "betas")


class GroupMetadata(NamedTuple):
    """These are the fields of the JSON string. A live group has the first three, and saving adds the rest."""

    given: Mapping[str, Any] = {}  # the `SCHEDULED` options, as they were when the group was made
    is_added: bool = False  # by `add_param_group`, to an optimizer that was built from a model
    follows: Sequence[float] = ()  # the distance to the group whose lr it follows, and the ratio
    skipped_steps: int = 0
    recent_norms: Sequence[float] = ()  # for `skip_above_median`, oldest first
    clock: int | None = None  # the RNG counter
    entries: int = 0  # these two counts show if a parameter's state has gone missing
    masters: int = 0
    late: int = 0  # how many of the optimizer's parameters joined it after it was built
    place: int = 0  # with any such, the group's number, counted from 1, which a flat checkpoint would lose
    scalings: Mapping[str, int] = {}  # by name, how often `scale_weight_` has drawn noise since the last step
    extras: Mapping[str, Any] = {}  # a copy of the keys that a fresh optimizer may lack
    options: Mapping[str, Any] = {}  # those of the whole optimizer that are not at their defaults

    def stamp(self, group: Group) -> None:
        fields = {key: value for key, value in self._asdict().items() if value != self._field_defaults[key]}
        group.update(format_version=FORMAT_VERSION, fused_optim=json.dumps(fields))


# The type of each field in JSON, unless it is `int`.
_KINDS: dict[str, Any] = dict.fromkeys(("given", "scalings", "extras", "options"), dict)
_KINDS |= {"follows": list, "recent_norms": list, "clock": int | None}


def read_metadata(group: Mapping[str, Any]) -> GroupMetadata:
    """Returns a group's metadata, and checks its format version. torch's own groups have neither."""
    version = group.get("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise ValueError(
            f"The checkpoint has format version {version!r}, but this fused_optim reads version "
            f"{FORMAT_VERSION}. Upgrade fused_optim."
        )
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        fields = json.loads(group.get("fused_optim", "{}")).items()
        known = {key: value for key, value in fields if key in GroupMetadata._fields}
        if all(isinstance(value, _KINDS.get(key, int)) for key, value in known.items()):
            return GroupMetadata(**known)
    raise ValueError(f"The checkpoint's 'fused_optim' entry is damaged: {group['fused_optim']!r}.")


def plain(value: Any) -> Any:
    """Returns the value with numbers in place of one-element tensors, even if that waits for a device."""
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_meta:
        return value.item()
    if validate.is_sequence(value) and validate.is_small(value):
        return tuple(map(plain, value))
    return validate.as_builtin(value)


def as_json(group: Mapping[str, Any], keys: Container[str]) -> dict[str, Any]:
    """Returns the group's values for `keys`, except those that JSON cannot hold."""
    values = ((key, plain(value)) for key, value in group.items() if isinstance(key, str) and key in keys)
    return {key: value for key, value in values if _fits_json(value)}


def _fits_json(value: Any) -> bool:
    if isinstance(value, tuple):
        return validate.is_small(value) and all(map(_fits_json, value))
    return isinstance(value, str | int | float | None)


def with_builtin_values(state_dict: dict[str, Any]) -> dict[str, Any]:
    """Replaces the NumPy numbers that a schedule has left, which `weights_only=True` would refuse."""
    for group in state_dict["param_groups"]:
        for key, value in without_lists(group).items():
            if type(value) in (list, tuple):
                group[key] = type(value)(map(validate.as_builtin, value))
            else:
                group[key] = value if isinstance(value, Tensor) else validate.as_plain(value)
    return state_dict


def check_form(state: Any, groups: Any) -> None:
    """Raises unless these can be the `"state"` and the `"param_groups"` of a state dict."""
    if not isinstance(state, Mapping):
        raise ValueError(f"The checkpoint's state must be a dict, but is {type(state).__name__}.")
    if not validate.is_sequence(groups):
        raise ValueError(f"The checkpoint's param_groups must be a list, but is {type(groups).__name__}.")
    for index, group in enumerate(groups):
        if not (isinstance(group, Mapping) and isinstance(group.get("params"), Collection)):
            raise ValueError(
                f"The checkpoint's param_groups[{index}] must be a dict with a list of 'params'."
            )


def without_lists(group: Group) -> Group:
    return {key: value for key, value in group.items() if key not in LIST_KEYS}


def with_extras(saved: Group) -> Group:
    """Returns a saved group with the keys restored that `torch.distributed.checkpoint` did not read."""
    return {key: validate.as_plain(value) for key, value in read_metadata(saved).extras.items()} | saved
