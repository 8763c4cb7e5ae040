"""Finds the user's own options that a load replaces. Changes that a schedule has made do not count."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from fused_optim_kernels.introspection import warn

from ..algorithms.selection import Choices, algorithm_of
from ..common import clip_scopes
from ..common.option import Option
from ..common.param_groups import Group, first_of, list_params
from ..common.schedulers import own_schedulers
from .metadata import SCHEDULED, plain, read_metadata

_ALGORITHM = "algorithm"
_OF_ANY_GROUP = (Option("lr"), Option("lr_mult"), Option("wd_mult"), Option("capturable"))
# In a group that does not record its first options, these keys show that a scheduler has set an option.
_SCHEDULER_KEYS = {"weight_decay": "wd_mult", "momentum": "max_momentum", "betas": "max_momentum"}
_EXAMPLES = 3


class Overwritten(NamedTuple):
    """This is one parameter's overwritten option, with the user's value and the checkpoint's."""

    name: str
    key: str
    own: Any
    saved: Any


def find_overwritten(
    before: Sequence[Group], after: Sequence[Group], saved: Sequence[Group], choices: Choices
) -> list[Overwritten]:
    # `after` also has the keys that the checkpoint lacks, which tell nothing of the saved run's scheduler.
    unsaved = {key for key in _SCHEDULER_KEYS.values() if not any(key in group for group in saved)}
    found = list(_overwritten(before, after, choices, unsaved))
    if found and any(one.override_opt_param_scheduler for one in own_schedulers(before)):
        return [one for one in found if one.key not in ("lr", "weight_decay")]  # which it will set anew
    return found


def _overwritten(
    before: Sequence[Group], after: Sequence[Group], choices: Choices, unsaved: set[str]
) -> Iterator[Overwritten]:
    was_in = {id(param): group for param, _, group in list_params(before)}
    found: dict[tuple[int, int], list[tuple[str, Any, Any]]] = {}
    for param, name, group in list_params(after):
        if (old := was_in.get(id(param))) is not None:
            if (old, group) not in found:
                found[old, group] = list(_differences(before[old], after[group], choices, unsaved))
            yield from (Overwritten(name, *difference) for difference in found[old, group])


def _differences(
    live: Group, loaded: Group, choices: Choices, unsaved: set[str]
) -> Iterator[tuple[str, Any, Any]]:
    algorithm = algorithm_of(live, choices)
    if algorithm is not algorithm_of(loaded, choices):
        yield _ALGORITHM, None, None
        return
    given, saved_given = read_metadata(live).given, read_metadata(loaded).given
    for option in (*_OF_ANY_GROUP, *algorithm.OPTIONS, *clip_scopes.OPTIONS):
        key = option.name
        if not (option.is_omitted or (key in loaded and key in live)):
            continue
        own, saved = live.get(key, option.default), loaded.get(key, option.default)
        if key in SCHEDULED and "initial_lr" in live:
            own = given.get(key, own)
        origin = saved_given.get(key, loaded.get(f"initial_{key}", saved))
        if not saved_given and "initial_lr" in loaded and _SCHEDULER_KEYS.get(key) in loaded.keys() - unsaved:
            continue
        if not (_is_same(own, saved) or _is_same(own, origin)):
            yield key, plain(own), plain(origin if "initial_lr" in loaded else saved)


def _is_same(first: Any, second: Any) -> bool:
    first, second = plain(first), plain(second)
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(_is_same, first, second))
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-6)  # a tensor may be float32
    return first is second or (first == second) is True


def warn_of_overwritten(overwritten: Iterable[Overwritten]) -> None:
    names: dict[str, dict[str, list[str]]] = {}
    for name, key, own, saved in overwritten:
        names.setdefault(key, {}).setdefault(f"{own!r} becomes {saved!r}", []).append(name)
    sentences = []
    for rerouted in names.pop(_ALGORITHM, {}).values():
        sentences.append(
            f"The checkpoint and this optimizer disagree on the algorithm for {first_of(rerouted)}. The "
            "checkpoint's algorithm is used."
        )
    if names:
        listed = []
        for key, changes in names.items():
            examples = [f"{change} for {first_of(some)}" for change, some in changes.items()]
            if len(examples) > _EXAMPLES:
                examples[_EXAMPLES:] = ["and others"]
            listed.append(f"{key} ({', '.join(examples)})")
        sentences.append(f"The checkpoint overwrites this optimizer's {'; '.join(listed)}.")
    if sentences:
        warn(
            " ".join(
                [*sentences, "To keep your options and take only the state, load with keep_options=True."]
            )
        )
