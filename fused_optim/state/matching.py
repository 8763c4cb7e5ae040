"""This finds a live optimizer's parameters and groups in a saved one, by name or by position."""

import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..algorithms.selection import ALGORITHM_KEY, Choices, adoption_hint, algorithm_of, naming, uninherited
from ..common.param_groups import Group
from ..common.schedulers import own_schedulers
from ..common.torch_private import WRAPPED_MODULE_NAMES
from .metadata import read_metadata

NEWLY_TRAINABLE = "If that parameter was frozen when the checkpoint was saved, load with keep_options=True."
_WRAPPERS = re.compile(rf"^(module\.|_orig_mod\.)+|({'|'.join(WRAPPED_MODULE_NAMES)})\.")


def plain_name(name: Any) -> str:
    return _WRAPPERS.sub("", str(name))


def _sizes(groups: Sequence[Group]) -> list[int]:
    return [len(group["params"]) for group in groups]


def plain_names(groups: Sequence[Group]) -> list[str] | None:
    """Returns all the names without their wrappers' prefixes, if each parameter has one of its own."""
    names = [plain_name(name) for group in groups for name in group.get("param_names", ())]
    return names if len(set(names)) == len(names) == sum(_sizes(groups)) else None


def group_numbers(groups: Sequence[Group]) -> list[int]:
    """Returns the number of each parameter's group."""
    return [index for index, group in enumerate(groups) for _ in group["params"]]


def is_by_name(saved_groups: Sequence[Group]) -> bool:
    """Returns whether the parameters' keys are names, as `set_optimizer_state_dict` gives them.

    That has put the parameters in the live groups and order, but left `param_names` as they were saved.
    """
    return any(isinstance(key, str) for group in saved_groups for key in group["params"])


def pair_up(ours: Sequence[str], theirs: Sequence[str], *, may_rename: bool) -> list[int | None]:
    """Returns the place of each of our parameters among the saved ones. Every kind of checkpoint comes here.

    Names decide. But if `may_rename`, and both lists are as long and no name has moved, the order does, so
    that parameters without names or with new ones are found too.
    """
    places = {name: place for place, name in enumerate(theirs)}
    found = list(map(places.get, ours))
    is_in_order = len(ours) == len(theirs) and all(place in (None, own) for own, place in enumerate(found))
    return list(range(len(ours))) if may_rename and is_in_order else found


def match(groups: list[Group], saved_groups: list[Group], optional: set[str]) -> list[int | None]:
    """Pairs up the parameters of some groups, and raises unless only `optional` ones are left over."""
    ours, theirs = plain_names(groups), plain_names(saved_groups)
    is_alike = _sizes(groups) == _sizes(saved_groups)
    if not (ours and theirs is not None and (theirs or optional)) or is_by_name(saved_groups):
        if not is_alike:
            raise ValueError(
                f"The numbers of parameters in the checkpoint's groups are {_sizes(saved_groups)}, but in "
                f"the optimizer's groups they are {_sizes(groups)}.{adoption_hint(saved_groups)}"
            )
        return list(range(sum(_sizes(groups))))
    places = pair_up(ours, theirs, may_rename=is_alike)
    only_saved = {theirs[place] for place in set(range(len(theirs))).difference(places)}
    only_ours = {name for name, place in zip(ours, places) if place is None and name not in optional}
    if differing := sorted(only_saved | only_ours):
        side = "checkpoint" if differing[0] in only_saved else "optimizer"
        hint = "" if only_saved else f" {NEWLY_TRAINABLE}"
        hint += adoption_hint(saved_groups)
        raise ValueError(f"{differing[0]} is only in the {side}. Names that differ: {len(differing)}.{hint}")
    return places


def may_keep_groups(groups: list[Group], saved: list[Group], choices: Choices, only_if_needed: bool) -> bool:
    """Returns whether a run keeps its groups. Without `only_if_needed`, they must be the checkpoint's too."""
    ours, theirs, has_key = plain_names(groups), plain_names(saved), len(choices) > 1
    is_our_kind = all("format_version" in one and (ALGORITHM_KEY.name in one) == has_key for one in saved)
    if ours is None or theirs is None or not is_our_kind or is_by_name(saved):
        return True
    now, then = dict(zip(ours, group_numbers(groups))), dict(zip(theirs, group_numbers(saved)))
    pairs = {(now[name], then[name]) for name in now.keys() & then.keys()}
    if now.keys() != then.keys() or len(pairs) != len(set(now.values())):  # or a group has several sources
        return False
    if any(algorithm_of(groups[i], choices) is not algorithm_of(saved[j], choices) for i, j in pairs):
        return False
    if any(read_metadata(group).late for group in saved):  # which stand in the order of their unfreezing
        return ours == theirs and now == then
    # The checkpoint of one of torch's schedulers has an item for each of the saved groups, in their order.
    has_lists = "initial_lr" in saved[0] and not own_schedulers(groups)
    return now == then or (only_if_needed and not has_lists)


def regroup(
    groups: list[Group], saved: list[Group], known: dict[str, Tensor], optional: set[str], defaults: Group
) -> list[Group] | None:
    """Puts `known` parameters into the checkpoint's groups, if that leaves out only `optional` ones."""
    theirs, named = plain_names(saved) or [], list(known.items())
    places = pair_up(theirs, list(map(plain_name, known)), may_rename=False)
    if None in places or not set(plain_names(groups) or ()) <= {*theirs, *optional}:
        return None
    regrouped: list[Group] = []
    for algorithm in map(algorithm_of, saved):
        own = naming(algorithm) | uninherited(algorithm, defaults) if ALGORITHM_KEY.name in defaults else {}
        regrouped.append(defaults | own | {"params": [], "param_names": []})
    for number, place in zip(group_numbers(saved), places):
        for key, value in zip(("param_names", "params"), named[place or 0]):
            regrouped[number][key].append(value)
    return regrouped
