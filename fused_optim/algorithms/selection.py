"""This module says which algorithm a group has. No other reads or writes `use_muon` and `algorithm`.

`use_muon=False` is AdamW. Beside `True`, `algorithm` chooses among the others, and is left out for Muon.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from ..common import clip_scopes, parse, validate
from ..common.option import Option, read_options
from ..types import Group
from .adamw import AdamWAlgorithm
from .base import Algorithm, GroupScalars
from .matrix import MatrixAlgorithm
from .muon import MuonAlgorithm
from .normuon import NorMuonAlgorithm
from .options import named
from .sinkhorn import SinkhornAlgorithm

Choices = Sequence[type[Algorithm]]
"""These are the algorithms that an optimizer has. The first is its default."""

ALGORITHMS: Choices = (MuonAlgorithm, NorMuonAlgorithm, SinkhornAlgorithm, AdamWAlgorithm)
BY_NAME = {algorithm.NAME.lower(): algorithm for algorithm in ALGORITHMS}
ALGORITHM_KEY, NAME_KEY = named("use_muon", "algorithm")
_ONLY_IN_DION = ("dion", "dion2", "lion")
_OF_THE_RULE = ("hyperball", "per_head")  # omitted options that a run cannot take up without `keep_options`


def named_by(group: Mapping[str, Any]) -> type[Algorithm] | None:
    """Returns the algorithm that a group names. Any other value of `algorithm` is a user's label."""
    name = group.get("algorithm")
    return BY_NAME.get(parse.spelling(name)) if isinstance(name, str) else None


def algorithm_of(group: Mapping[str, Any], choices: Choices = ALGORITHMS) -> type[Algorithm]:
    """Returns the algorithm of a live group, a saved one, or a rule's options. It checks nothing."""
    if len(choices) == 1 or "use_muon" not in group:
        return choices[0]
    if not group["use_muon"]:
        return AdamWAlgorithm
    chosen = named_by(group)
    return MuonAlgorithm if chosen is None or chosen is AdamWAlgorithm else chosen


def with_both_keys(given: Group) -> Group:
    """Returns a group or a rule with the `use_muon` that goes with the algorithm that it names."""
    if (chosen := named_by(given)) is None:
        return given
    if bool(given.get("use_muon", chosen is not AdamWAlgorithm)) == (chosen is AdamWAlgorithm):
        raise ValueError(f"algorithm={given['algorithm']!r} contradicts use_muon={given['use_muon']}.")
    return given | {"use_muon": chosen is not AdamWAlgorithm}


def naming(algorithm: type[Algorithm]) -> Group:
    """Returns the fewest options by which a group has this algorithm."""
    name = {} if algorithm in (MuonAlgorithm, AdamWAlgorithm) else {"algorithm": algorithm.NAME.lower()}
    return {"use_muon": algorithm is not AdamWAlgorithm} | name


def uninherited(algorithm: type[Algorithm], defaults: Group) -> Group:
    """Returns what a group has in the place of those of `Muon`'s defaults that are for other algorithms."""
    if "use_muon" not in defaults:
        return {}
    own: Group = {"algorithm": algorithm.NAME.lower()}
    own |= {} if issubclass(algorithm, MatrixAlgorithm) else {"hyperball": False}
    return {key: value for key, value in own.items() if key in defaults}


def spelling(algorithm: type[Algorithm]) -> str:
    """Returns the option that chooses an algorithm, as a message shows it."""
    *_, (key, value) = naming(algorithm).items()
    return f"{key}={value!r}"


def options_of(choices: Choices) -> list[Option]:
    """Returns all the options that a group is read for, except its learning rate."""
    own: dict[str, Option] = {}
    for algorithm in choices:
        own |= {option.name: option for option in algorithm.OPTIONS if option.name not in own}
    return [*[ALGORITHM_KEY, NAME_KEY] * (len(choices) > 1), *own.values(), *clip_scopes.OPTIONS]


def read_group(group: Group, choices: Choices, fixed: Group) -> tuple[Algorithm, GroupScalars]:
    """Checks a group's options. `fixed` has the optimizer's `orthogonalize_fn`."""
    algorithm = algorithm_of(group, choices)
    if len(choices) > 1:
        read_options([ALGORITHM_KEY], group)
        with_both_keys(group)
        if algorithm is AdamWAlgorithm and "amsgrad" not in group:
            raise ValueError("use_muon=False must be set before the group is added.")
        if algorithm is not AdamWAlgorithm and group.get("amsgrad"):
            raise ValueError("amsgrad=True needs use_muon=False.")
    found = algorithm.from_options(read_options(algorithm.OPTIONS, group) | fixed)
    check_no_decay(group, algorithm)
    clip_scopes.scope_of(group)
    return found


def check_name(group: Group, choices: Choices) -> None:
    """Raises if `algorithm` asks for another algorithm than the group would get. Otherwise it is a label."""
    name = group.get("algorithm")
    if not isinstance(name, str) or len(choices) == 1 or named_by(group):
        return
    hint = validate.suggestion(name.strip(), BY_NAME, validate.NEAR_ENOUGH_FOR_A_TYPO)
    is_misspelt = hint and repr(algorithm_of(group).NAME.lower()) not in hint
    if is_misspelt or parse.spelling(name) in _ONLY_IN_DION:
        raise ValueError(f"algorithm must be one of {', '.join(BY_NAME)}, but is {name!r}.{hint}")


def check_no_decay(group: Group, algorithm: type[Algorithm]) -> None:
    decay = group.get("weight_decay", 0)
    if (cause := algorithm.without_decay(group)) and (not getattr(decay, "is_cpu", True) or decay != 0):
        raise ValueError(
            f"weight_decay={decay} contradicts {cause}, which has no decay. Set it to 0, and "
            "wd_mult too if a scheduler writes it."
        )


def merge_saved(group: Group, saved: Group, choices: Choices) -> Group:
    algorithm = algorithm_of(group, choices)
    saved_as = algorithm_of(saved) if "use_muon" in saved else None
    is_marked = algorithm.SAVED_MARK in saved or saved_as is MuonAlgorithm  # other Muons save no `ns_steps`
    if saved_as not in (None, algorithm) or not is_marked:
        had = f": it had {saved_as.NAME}" if saved_as else ""
        raise ValueError(
            f"it uses {algorithm.NAME}, but the saved group did not{had}. "
            "To keep it, load with keep_options=True."
        )
    is_complete = "format_version" in saved or (algorithm.without_decay(group) and saved.get("weight_decay"))
    turned_off = {key: False for key in _OF_THE_RULE if is_complete and key in group}
    return algorithm.merge_saved(group | turned_off, saved)
