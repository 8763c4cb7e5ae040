"""Finds a live optimizer's parameters and groups in a saved one, by name or by position."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor

from ..algorithms.selection import ALGORITHM_KEY, Choices, algorithm_of, naming, uninherited
from ..common.param_groups import Group, list_params
from ..common.schedulers import is_positional, schedulers_of
from ..common.torch_private import WRAPPED_MODULE_NAMES
from .metadata import read_metadata

NEWLY_TRAINABLE = "If it was frozen then, load with keep_options=True."
_WRAPPERS = re.compile(rf"^(module\.|_orig_mod\.)+|({'|'.join(WRAPPED_MODULE_NAMES)})\.")


def plain_name(name: Any) -> str:
    return _WRAPPERS.sub("", str(name))


def _sizes(groups: Sequence[Group]) -> list[int]:
    return [len(group["params"]) for group in groups]


def plain_names(groups: Sequence[Group]) -> list[str] | None:
    """All the names without their wrappers' prefixes, if each parameter has one of its own."""
    names = [plain_name(name) for group in groups for name in group.get("param_names", ())]
    return names if len(set(names)) == len(names) == sum(_sizes(groups)) else None


def group_numbers(groups: Sequence[Group]) -> list[int]:
    """Of each parameter."""
    return [index for index, group in enumerate(groups) for _ in group["params"]]


def is_by_name(saved_groups: Sequence[Group]) -> bool:
    """Keys that are names come from `set_optimizer_state_dict`.

    That has put the parameters in the live groups and order, but left `param_names` as they were saved.
    """
    return any(isinstance(key, str) for group in saved_groups for key in group["params"])


def match(
    groups: Sequence[Group], saved_groups: Sequence[Group], optional: Collection[str]
) -> list[int | None]:
    """Each live parameter's place among the saved ones. Those whose names are `optional` may have none."""
    ours, theirs = plain_names(groups), plain_names(saved_groups)
    is_alike = _sizes(groups) == _sizes(saved_groups)
    if ours and theirs is not None and (theirs or optional) and not is_by_name(saved_groups):
        places = {name: place for place, name in enumerate(theirs)}
        # In an unchanged order, some may have been renamed.
        if not (is_alike and all(places.get(name, place) == place for place, name in enumerate(ours))):
            if differing := sorted(set(theirs) - set(ours) | set(ours) - {*theirs, *optional}):
                side = "checkpoint" if differing[0] in places else "optimizer"
                hint = f" {NEWLY_TRAINABLE}" if places.keys() <= set(ours) else ""
                raise ValueError(
                    f"{differing[0]} is only in the {side}. Names that differ: {len(differing)}.{hint}"
                )
            return list(map(places.get, ours))
    if not is_alike:
        raise ValueError(
            f"The checkpoint's groups have {_sizes(saved_groups)} parameters, but the optimizer's have "
            f"{_sizes(groups)}."
        )
    return list(range(sum(_sizes(groups))))


def regroup_as_saved(
    groups: Sequence[Group],
    saved_groups: Sequence[Group],
    late: Mapping[str, Tensor],
    optional: Collection[str],
    defaults: Group,
    choices: Choices,
    *,
    only_if_needed: bool,
) -> list[Group] | None:
    """A model's parameters in the groups of a checkpoint of ours, if that has them grouped otherwise.

    It may take in `late` parameters, and leave out `optional` ones.
    """
    ours, theirs = plain_names(groups), plain_names(saved_groups)
    has_key = len(choices) > 1
    is_our_kind = all("format_version" in g and (ALGORITHM_KEY.name in g) == has_key for g in saved_groups)
    if ours is None or theirs is None or not is_our_kind or is_by_name(saved_groups):
        return None
    named = {plain_name(name): (name, param) for name, param in late.items()}
    named |= {plain: (name, param) for plain, (param, name, _) in zip(ours, list_params(groups))}
    if not (named.keys() >= set(theirs) and set(ours) <= {*theirs, *optional}):
        return None

    now, then = dict(zip(ours, group_numbers(groups))), dict(zip(theirs, group_numbers(saved_groups)))
    if now.keys() == then.keys():
        pairs = {(now[name], then[name]) for name in ours}
        fits = len(pairs) == len(set(now.values())) and all(
            algorithm_of(groups[i], choices) is algorithm_of(saved_groups[j], choices) for i, j in pairs
        )
        # A run with late parameters has them in the order in which they came.
        has_history = any(read_metadata(group).late for group in saved_groups)
        is_enough = only_if_needed and not has_history
        if (
            fits
            and (ours == theirs or not has_history)
            and (now == then or (is_enough and not _has_saved_lists(groups, saved_groups)))
        ):
            return None
    regrouped: list[Group] = [
        defaults
        | (naming(algorithm_of(g)) | uninherited(algorithm_of(g), defaults) if has_key else {})
        | {"params": [], "param_names": []}
        for g in saved_groups
    ]
    for plain in theirs:
        for key, value in zip(("param_names", "params"), named[plain]):
            regrouped[then[plain]][key].append(value)
    return regrouped


def _has_saved_lists(groups: Sequence[Group], saved_groups: Sequence[Group]) -> bool:
    """Whether a scheduler's checkpoint may have an item for each of the saved groups, in their order."""
    return "initial_lr" in saved_groups[0] and all(is_positional(one) for one, _, _ in schedulers_of(groups))
