"""Reads rules that set parameters' options. For each option, the first matching rule that sets it wins."""

import difflib
import re
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fused_optim_kernels.introspection import warn

from ..algorithms import AdamWAlgorithm, Algorithm, MuonAlgorithm, NorMuonAlgorithm, selection, shape_scale
from ..algorithms.matrix import MatrixAlgorithm
from ..algorithms.matrix_view import VIEW_OPTIONS
from ..algorithms.selection import ALGORITHM_KEY, ALGORITHMS, algorithm_of, per_algorithm
from ..common import clip_scopes, parse, validate
from ..common.option import parsers_of
from ..common.param_groups import Group, error_context
from .model_tree import Weight, class_names

Parsers = Mapping[str, parse.Parser]

_OF_GROUPING: dict[str, parse.Parser] = {
    "lr": parse.scalar,
    "lr_scale": parse.real,
    "frozen": parse.flag,
    "role": parse.one_of("embedding", "input", "hidden", "output", "vector", "filter"),
}
PARSERS = ChainMap(selection.PARSERS, _OF_GROUPING)
VIEW_KEYS = [option.name for option in VIEW_OPTIONS]
MUON_EPS, PLAN_SCALE = "Muon's eps", "the plan's scale"  # keys that no user can write
_NULLABLE = ("batch_dims", "split", "ns_dtype", "ema_decay")


@per_algorithm
def foreign_keys(algorithm: type[Algorithm]) -> set[str]:
    """Returns the options that only other algorithms have."""
    return {key for other in ALGORITHMS for key in parsers_of(other.OPTIONS)} - parsers_of(
        algorithm.OPTIONS
    ).keys()


@dataclass(eq=False)
class NameRule:
    """A NameRule is a test of a weight's names or modules, with the options that a match gets."""

    label: str
    text: str  # what it looks for
    matches: Callable[[Weight], bool]
    options: Group
    is_about_classes: bool = False


def parse_options(given: Mapping[str, Any], parsers: Parsers = PARSERS) -> Group:
    """Parses the options of one rule or group. `None` leaves an option unset, unless it is a valid value."""
    keys = [key for key, value in given.items() if key in _NULLABLE or not parse.is_none(value)]
    found = selection.with_both_keys({key: parsers[key](key, given[key]) for key in keys})
    selection.check_no_decay(found, algorithm_of(found))
    algorithm = algorithm_of(found) if ALGORITHM_KEY.name in found else None
    _check_contradictions(found, algorithm)
    shape_scale.select(found)
    if "adjust_lr_fn" in found:  # the two travel together, so that two rules cannot mix them
        default_rms = shape_scale.ADAMW_RMS if found["adjust_lr_fn"] == shape_scale.MATCH_RMS else None
        found["matched_adamw_rms"] = found.get("matched_adamw_rms") or default_rms
    if algorithm and issubclass(algorithm, MatrixAlgorithm) and "eps" in found:
        found[MUON_EPS] = found.pop("eps")
    return found


def _check_contradictions(options: Group, algorithm: type[Algorithm] | None) -> None:
    possible = [algorithm] if algorithm else []
    if "algorithm" not in options:  # beside `use_muon` alone, another rule or the optimizer may choose these
        possible += [NorMuonAlgorithm] if algorithm is MuonAlgorithm else []
        possible += [one for one in ALGORITHMS if one.IS_ELEMENTWISE and algorithm is AdamWAlgorithm]
    for key, value in options.items():
        is_idle_view = key in VIEW_KEYS and not options.get("hyperball")
        is_foreign = all(key in foreign_keys(one) for one in possible)
        if algorithm and (is_foreign or (is_idle_view and algorithm.IS_ELEMENTWISE)) and value:
            raise ValueError(f"{key} contradicts {selection.spelling(algorithm)}. Remove one of them.")
        if options.get("frozen") and key != "frozen":
            raise ValueError(f"{key} contradicts frozen=True. Remove one of them.")


def _on_names(test: Callable[[str], object]) -> Callable[[Weight], bool]:
    return lambda weight: any(map(test, weight.names))


def read_rules(rules: Any, own_parsers: Parsers | None = None) -> list[NameRule]:
    """Reads `rules`. `own_parsers` are for the options of an algorithm that `fuse` has made."""
    found, parsers = [], {**PARSERS, **(own_parsers or {})}
    for index, rule in enumerate(parse.items("rules", rules)):
        label = f"rules[{index}]"
        with error_context(label):
            given = parse.fields("a rule", rule)
            if "match" in given:
                raise ValueError("a rule's regular expression goes under the key 'pattern', not 'match'.")
            validate.known_keys("an option of a rule", given, ["pattern", *parsers])
            if "pattern" not in given:
                raise ValueError(
                    "the rule has no 'pattern'. Add a regular expression for the parameter names."
                )
            pattern, settings = validate.pattern(given.pop("pattern")), parse_options(given, parsers)
            if not settings:
                hint = " None stands for an option's default." if given else ""
                raise ValueError(f"the rule sets no option.{hint}")
            if {"lr", "lr_scale"} <= settings.keys():
                raise ValueError("lr contradicts lr_scale. Give one of them.")
        settings = clip_scopes.named(settings, pattern.pattern or ".")
        found.append(NameRule(label, pattern.pattern, _on_names(pattern.search), settings))
    return found


def read_plan(plan: Any) -> list[NameRule]:
    found = []
    for index, item in enumerate(parse.items("lr_scaling_plan", plan)):
        label = f"lr_scaling_plan[{index}]"
        with error_context(label):
            if isinstance(item, Mapping):
                validate.known_keys("a key of an lr_scaling_plan item", item, ["match", "scale"])
                match, scale = item.get("match"), item.get("scale")
            else:
                match, scale = getattr(item, "match", None), getattr(item, "scale", None)
            if match is None or scale is None:
                raise ValueError(f"the item needs a 'match' and a 'scale', but is {validate.shown(item)}.")
            pattern, settings = validate.pattern(match), {PLAN_SCALE: parse.real("scale", scale)}
        found.append(NameRule(label, pattern.pattern, _on_names(pattern.match), settings))
    return found


def read_no_decay(modules: Any, params: Any) -> list[NameRule]:
    def beneath(kind: str) -> Callable[[Weight], bool]:
        return lambda weight: kind in _classes_above(weight)

    def containing(part: str) -> Callable[[Weight], bool]:
        return _on_names(lambda name: part.lower() in name.lower())

    no_decay = {"weight_decay": 0.0}
    return [
        *(NameRule(label, text, beneath(text), no_decay, True) for label, text in _texts("modules", modules)),
        *(NameRule(label, text, containing(text), no_decay) for label, text in _texts("params", params)),
    ]


def _texts(what: str, given: Any) -> list[tuple[str, str]]:
    label = f"no_decay_{what}"
    listed = given if isinstance(given, set | frozenset) else parse.items(label, given)
    texts = [item.__name__ if isinstance(item, type) else item for item in listed]
    for text in texts:
        if not isinstance(text, str) or not text:
            raise ValueError(f"{label} must hold names, but holds {validate.shown(text)}.")
    return [(label, text) for text in texts]


def _classes_above(weight: Weight) -> set[str]:
    nodes = (node for site in weight.sites for node in site.node.lineage())
    return {name for node in nodes for name in class_names(node.module)}


def warn_of_no_match(rule: NameRule, weights: Sequence[Weight]) -> None:
    if rule.is_about_classes:
        names: Iterable[str] = sorted(set().union(*map(_classes_above, weights)) - {"object"})
    else:
        # One of each kind, since a model repeats its names in every layer.
        names = {re.sub(r"\d+", "", name): name for w in reversed(weights) for name in w.names}.values()
    wanted = re.sub(r"\\[a-zA-Z]|[^\w.]", "", rule.text.replace(".*", "")).strip(".").lower()
    near = sorted(names, key=lambda name: (-_likeness(wanted, name.lower()), name))[:3]
    hint = f" The nearest are {', '.join(near)}." if near else ""
    if rule.label.startswith("lr_scaling_plan") and any(re.search(rule.text, name) for name in near):
        hint += (
            " lr_scaling_plan matches from the start of a name, so begin the pattern with .* to match "
            "further in."
        )
    what = "module class" if rule.is_about_classes else "parameter"
    warn(f"{rule.label}: '{rule.text}' matches no {what}.{hint}")


def _likeness(wanted: str, name: str) -> float:
    """Scores `wanted` against the closest run of as many dotted parts, since a pattern names only a part."""
    parts, length = name.split("."), wanted.count(".") + 1
    runs = (".".join(parts[start : start + length]) for start in range(max(1, len(parts) - length + 1)))
    return max(difflib.SequenceMatcher(None, wanted, run).ratio() for run in runs)
