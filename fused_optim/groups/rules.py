"""Ordered rules that set parameters' options. For each option, the first matching rule that sets it wins."""

import difflib
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .. import options, scales, written
from ..names import blaming, warn
from ..rule import Group
from .tree import Weight, class_names

ADAMW_READERS: dict[str, written.Reader] = {"betas": written.betas, "amsgrad": written.flag}
VIEW_READERS: dict[str, written.Reader] = {
    "batch_dims": written.optional(written.integer(least=0)),
    "transposed": written.flag,
    "split": written.optional(written.sizes),
    "interleaved": written.flag,
}
MUON_READERS: dict[str, written.Reader] = {
    "momentum": written.fraction,
    "nesterov": written.flag,
    "ns_coefficients": written.coefficients,
    "ns_steps": written.integer(least=0),
    "ns_dtype": written.optional(written.dtype),
    "adjust_lr_fn": written.one_of(*scales.NAMES),
    "matched_adamw_rms": written.optional(written.positive),
    **VIEW_READERS,
}
READERS: dict[str, written.Reader] = {
    "lr": written.scalar,
    "lr_scale": written.real,
    "weight_decay": written.scalar,
    "eps": written.scalar,
    "maximize": written.flag,
    "cautious_weight_decay": written.flag,
    "frozen": written.flag,
    "role": written.one_of("embedding", "input", "hidden", "output", "vector"),
    "use_muon": written.flag,
    **ADAMW_READERS,
    **MUON_READERS,
}
MUON_EPS, PLAN_SCALE = "Muon's eps", "the plan's scale"  # keys that no user can write
_NULLABLE = ("batch_dims", "split", "ns_dtype")


@dataclass(eq=False)
class NameRule:
    label: str
    text: str  # what it looks for
    matches: Callable[[Weight], bool]
    options: Group
    is_about_classes: bool = False


def read_options(given: Mapping[str, Any]) -> Group:
    """Cleans the options of one rule or group. `None` leaves one unset, unless it is a value of it."""
    found = {
        key: READERS[key](key, value)
        for key, value in given.items()
        if key in _NULLABLE or not written.is_none(value)
    }
    use_muon = found.get("use_muon")
    excluded: Collection[str] = () if use_muon is None else ADAMW_READERS if use_muon else MUON_READERS
    for key in found:
        if key in excluded and found[key]:
            raise ValueError(f"{key} contradicts use_muon={use_muon}.")
        if found.get("frozen") and key != "frozen":
            raise ValueError(f"{key} contradicts frozen=True.")
    scales.select(found)
    if "adjust_lr_fn" in found:  # the two travel together, so that two rules cannot mix them
        is_matched = found["adjust_lr_fn"] == scales.MATCH_RMS
        found["matched_adamw_rms"] = found.get("matched_adamw_rms") or (
            scales.ADAMW_RMS if is_matched else None
        )
    if use_muon and "eps" in found:
        found[MUON_EPS] = found.pop("eps")
    return found


def _on_names(test: Callable[[str], object]) -> Callable[[Weight], bool]:
    return lambda weight: any(map(test, weight.names))


def read_rules(rules: Any) -> list[NameRule]:
    found = []
    for index, rule in enumerate(written.items("rules", rules)):
        label = f"rules[{index}]"
        with blaming(label):
            given = written.fields("a rule", rule)
            if "match" in given:
                raise ValueError("a rule's regular expression is called 'pattern', not 'match'.")
            options.known_keys("an option of a rule", given, ["pattern", *READERS])
            if "pattern" not in given:
                raise ValueError("it has no 'pattern'.")
            pattern, settings = options.pattern(given.pop("pattern")), read_options(given)
            if not settings:
                raise ValueError("it sets no option.")
            if {"lr", "lr_scale"} <= settings.keys():
                raise ValueError("lr contradicts lr_scale. Give one of them.")
        found.append(NameRule(label, pattern.pattern, _on_names(pattern.search), settings))
    return found


def read_plan(plan: Any) -> list[NameRule]:
    found = []
    for index, item in enumerate(written.items("lr_scaling_plan", plan)):
        label = f"lr_scaling_plan[{index}]"
        with blaming(label):
            if isinstance(item, Mapping):
                options.known_keys("a key of a plan", item, ["match", "scale"])
            match, scale = (
                item.get(key) if isinstance(item, Mapping) else getattr(item, key, None)
                for key in ("match", "scale")
            )
            if match is None or scale is None:
                raise ValueError(f"it needs a 'match' and a 'scale', but is {item!r}.")
            pattern, settings = options.pattern(match), {PLAN_SCALE: written.real("scale", scale)}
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
    listed = given if isinstance(given, set | frozenset) else written.items(label, given)
    texts = [item.__name__ if isinstance(item, type) else item for item in listed]
    for text in texts:
        if not isinstance(text, str) or not text:
            raise ValueError(f"{label} must hold names, but holds {text!r}.")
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
        hint += " A plan matches from the start of a name, so begin the pattern with .* to match further in."
    what = "module class" if rule.is_about_classes else "parameter"
    warn(f"{rule.label}: '{rule.text}' matches no {what}.{hint}")


def _likeness(wanted: str, name: str) -> float:
    """Against the best run of as many dotted parts, because a pattern names only a part."""
    parts, length = name.split("."), wanted.count(".") + 1
    runs = (".".join(parts[start : start + length]) for start in range(max(1, len(parts) - length + 1)))
    return max(difflib.SequenceMatcher(None, wanted, run).ratio() for run in runs)
