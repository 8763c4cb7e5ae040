"""This module says which algorithm a group has. No other reads or writes `use_muon` and `algorithm`.

Beside `use_muon=False`, `algorithm` chooses among the elementwise ones, and is left out for AdamW. Beside
`True`, it chooses among the others, and is left out for Muon.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from ..common import clip_scopes, parse, validate
from ..common.option import Option, parsers_of, read_options
from ..types import Group
from .adamw import AdamWAlgorithm
from .base import Algorithm, GroupScalars
from .matrix import MatrixAlgorithm
from .muon import MuonAlgorithm
from .normuon import NorMuonAlgorithm
from .options import named
from .polora import PoloraAlgorithm
from .sinkhorn import SinkhornAlgorithm
from .traced import Definition, TracedAlgorithm, users_algorithm

Choices = Sequence[type[Algorithm]]
"""These are the algorithms that an optimizer has. The first is its default."""

A = TypeVar("A", bound=type[Algorithm])
T = TypeVar("T")

ALGORITHMS: list[type[Algorithm]] = []
"""These are the algorithms that a group of `Muon` can name. Lion and AdEMAMix join from their own files."""
BY_NAME: dict[str, type[Algorithm]] = {}
PARSERS: dict[str, parse.Parser] = {}
"""These read the options of all those algorithms, as a rule gives them."""

ALGORITHM_KEY = named("use_muon")[0]
NAME_KEY = named("algorithm")[0]._replace(parse=lambda name, value: parse.one_of(*BY_NAME)(name, value))
_ONLY_IN_DION = ("dion", "dion2")
_OF_THE_RULE = ("hyperball", "per_head")  # omitted options that a run cannot take up without `keep_options`


def offer(algorithm: A) -> A:
    """Lets groups, rules and configs choose an algorithm by its name."""
    ALGORITHMS.append(algorithm)
    BY_NAME[algorithm.NAME.lower()] = algorithm
    PARSERS.update(parsers_of(options_of(ALGORITHMS)), betas=parse.all_betas)
    return algorithm


def per_algorithm(function: Callable[[type[Algorithm]], T]) -> Callable[[type[Algorithm]], T]:
    """Caches a function of an algorithm, which must not be called before all of ours have been offered."""
    return functools.cache(function)  # type: ignore[return-value]


def to_plain(choices: Choices) -> list[Any]:
    """Returns an optimizer's algorithms as built-in values: the names of ours, or a user's definition."""
    if issubclass(own := choices[0], TracedAlgorithm) and own not in ALGORITHMS:
        return [own.DEFINITION.to_plain()]
    return [algorithm.NAME.lower() for algorithm in choices]


def from_plain(plain: Sequence[Any]) -> Choices:
    if len(plain) > 1:  # `Muon` has all of today's
        return tuple(ALGORITHMS)
    return (
        BY_NAME[plain[0]] if isinstance(plain[0], str) else users_algorithm(Definition.from_plain(plain[0])),
    )


def other_algorithm(settings: Mapping[str, Any]) -> type[Algorithm]:
    """Returns the algorithm of those of `Muon`'s groups that have `use_muon=False`, and name none."""
    read = parse.one_of(None, *(name for name, algorithm in BY_NAME.items() if algorithm.IS_ELEMENTWISE))
    return BY_NAME[read("other_algorithm", settings.get("other_algorithm")) or "adamw"]


def own_defaults(algorithm: type[Algorithm], settings: Mapping[str, Any]) -> Group:
    """Returns the options that one of `Muon`'s groups starts with, beside `defaults` or in their place."""
    if algorithm is AdamWAlgorithm:
        return {"betas": settings["adamw_betas"], "eps": settings["adamw_eps"], "amsgrad": False}
    return algorithm.own_defaults()


def is_named(group: Mapping[str, Any], algorithm: type[Algorithm]) -> bool:
    name = group.get("algorithm")
    return isinstance(name, str) and parse.spelling(name) == parse.spelling(algorithm.NAME)


def named_by(group: Mapping[str, Any]) -> type[Algorithm] | None:
    """Returns the algorithm that a group names. Any other value of `algorithm` is a user's label."""
    name = group.get("algorithm")
    return BY_NAME.get(parse.spelling(name)) if isinstance(name, str) else None


def algorithm_of(group: Mapping[str, Any], choices: Choices = ALGORITHMS) -> type[Algorithm]:
    """Returns the algorithm of a live group, a saved one, or a rule's options. It checks nothing."""
    if len(choices) == 1 or "use_muon" not in group:
        return choices[0]
    usual, chosen = MuonAlgorithm if group["use_muon"] else AdamWAlgorithm, named_by(group)
    return chosen if chosen and chosen.IS_ELEMENTWISE == usual.IS_ELEMENTWISE else usual


def with_both_keys(given: Group) -> Group:
    """Returns a group or a rule with the `use_muon` that goes with the algorithm that it names."""
    if (chosen := named_by(given)) is None:
        return given
    if bool(given.get("use_muon", not chosen.IS_ELEMENTWISE)) == chosen.IS_ELEMENTWISE:
        raise ValueError(
            f"algorithm={given['algorithm']!r} contradicts use_muon={given['use_muon']}. Remove one of them."
        )
    return given | {"use_muon": not chosen.IS_ELEMENTWISE}


def naming(algorithm: type[Algorithm]) -> Group:
    """Returns the fewest options by which a group has this algorithm."""
    name = {} if algorithm in (MuonAlgorithm, AdamWAlgorithm) else {"algorithm": algorithm.NAME.lower()}
    return {"use_muon": not algorithm.IS_ELEMENTWISE} | name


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
            raise ValueError(
                "use_muon=False must be set before the group is added. Pass it to the constructor or to "
                "add_param_group."
            )
        if not algorithm.own_defaults().keys() <= group.keys():
            raise ValueError(
                f"{spelling(algorithm)} must be set before the group is added. Pass it to the constructor or "
                "to add_param_group."
            )
    if group.get("amsgrad") and not any(option.name == "amsgrad" for option in algorithm.OPTIONS):
        raise ValueError(
            f"amsgrad=True needs AdamW, but this group uses {algorithm.NAME}. Remove amsgrad. In a Muon "
            "optimizer, you can instead give the group use_muon=False."
        )
    if len(choices) == 1 and algorithm.RULE and not is_named(group, algorithm):
        raise ValueError(
            f"algorithm={group.get('algorithm')!r} contradicts this optimizer, which is {algorithm.NAME}. "
            "Remove algorithm from the group."
        )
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
            f"weight_decay={decay} contradicts {cause}, which has no weight decay. Set weight_decay=0. If a "
            "scheduler sets the weight decay, also set the group's wd_mult=0."
        )


def is_saved_by(saved: Group, algorithm: type[Algorithm]) -> bool:
    """Returns whether a saved group had this algorithm. torch's, and other libraries', name none."""
    if issubclass(algorithm, TracedAlgorithm):
        if "format_version" in saved:
            return is_named(saved, algorithm)
        has_options = all(option.name in saved for option in algorithm.OWN_OPTIONS)
        return has_options and not ("amsgrad" in saved or MuonAlgorithm.SAVED_MARK in saved)
    if "use_muon" in saved:  # other Muons save no `ns_steps`
        return algorithm_of(saved) is algorithm and (
            algorithm.SAVED_MARK in saved or algorithm is MuonAlgorithm
        )
    is_traced = "format_version" in saved and "algorithm" in saved and "amsgrad" not in saved
    return algorithm.SAVED_MARK in saved and not is_traced


def adoption_hint(saved_groups: Sequence[Group]) -> str:
    """Returns the advice that ends an error, if the checkpoint that does not fit is another library's."""
    if any("format_version" in group for group in saved_groups):
        return ""
    return (
        " To move a run to different groups, build its old optimizer or optimizers, load the checkpoint into "
        "them, and call fused_optim.adopt_state(optimizer, *others). Each parameter whose algorithm is "
        "unchanged then keeps its moments."
    )


def merge_saved(group: Group, saved: Group, choices: Choices) -> Group:
    algorithm = algorithm_of(group, choices)
    if not is_saved_by(saved, algorithm):
        name = algorithm_of(saved).NAME if "use_muon" in saved else saved.get("algorithm")
        had = f": it had {name}" if isinstance(name, str) else ""
        raise ValueError(
            f"this group uses {algorithm.NAME}, but the saved group did not{had}. To keep the new algorithm, "
            f"and reset the group's moments, load with keep_options=True.{adoption_hint([saved])}"
        )
    is_complete = "format_version" in saved or (algorithm.without_decay(group) and saved.get("weight_decay"))
    turned_off = {key: False for key in _OF_THE_RULE if is_complete and key in group}
    return algorithm.merge_saved(group | turned_off, saved)


for _algorithm in (MuonAlgorithm, NorMuonAlgorithm, SinkhornAlgorithm, PoloraAlgorithm, AdamWAlgorithm):
    offer(_algorithm)
