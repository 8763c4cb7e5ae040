"""This converts between nested state dicts and flat ones, which are keyed by the parameters' names."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import count, repeat
from typing import Any

from torch import Tensor

from ..types import Group
from .matching import NEWLY_TRAINABLE
from .metadata import read_metadata, with_extras, without_lists

_Groups = list[tuple[Group, list[tuple[str, str]]]]  # options, and each parameter's saved name and its own


def flatten(state_dict: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """Returns the flat form. `names` are those of the optimizer's parameters, in order."""
    flat: dict[str, Any] = {}
    for group in state_dict["param_groups"]:
        for index in group["params"]:
            name, entry = names[index], state_dict["state"].get(index, {})
            flat |= {f"state.{name}.{key}": value for key, value in entry.items()}
            # torch repeats the group's whole list of names for each member, which takes quadratic space.
            options = group | ({"param_names": [name]} if "param_names" in group else {})
            flat |= {f"param_groups.{name}.{key}": value for key, value in options.items() if key != "params"}
    return flat


def by_prefix(flat: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    prefixes: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in flat.items():
        prefix, _, option = str(key).rpartition(".")
        prefixes[prefix][option] = value
    return dict(prefixes)


def unflatten(
    prefixes: Mapping[str, Group],
    groups: Sequence[Group],
    names: Sequence[str],
    absent: Iterable[str] = (),
    optional: Container[str] = (),
    late: Iterable[str] = (),
) -> dict[str, Any]:
    """Returns the nested state dict of an optimizer with these groups. Other parameters' keys are left.

    A group whose parameters were saved with different options is divided. The checkpoint may lack `optional`
    names, and may have `absent` ones, which join their like. `late` has all names that could have joined
    late, in the order in which they stand at the end of their groups.
    """
    found: _Groups = []

    def place(name: str, own_name: str, among: int) -> None:
        options = with_extras(without_lists(prefixes[f"param_groups.{name}"]))
        members = next((some for other, some in found[among:] if _are_alike(options, other)), None)
        if members is None:
            found.append((options, members := []))
        members.append((name, own_name))

    remaining, is_named = iter(names), any("param_names" in group for group in groups)
    for group in groups:
        start = len(found)
        if not group["params"]:
            found.append((without_lists(group), []))
        for param, own_name, name in zip(group["params"], group.get("param_names") or repeat(""), remaining):
            if _holds(prefixes, name, param, is_optional=own_name in optional):
                place(name, own_name, start)
        if len(found) > start + 1 and not is_named:
            first, second = (some[0][0] for _, some in found[start : start + 2])
            raise ValueError(
                f"{second} and {first} share a group, but were saved with different options. Build the "
                "optimizer with the same groups as the run that saved the checkpoint."
            )
    for name in absent:
        if f"param_groups.{name}" in prefixes:
            place(name, name, 0)
    if is_named and any(read_metadata(options).place for options, _ in found):
        found = _in_saved_order(found, prefixes, late)
    return _nested(found, prefixes, is_named=is_named)


def _nested(found: _Groups, prefixes: Mapping[str, Group], *, is_named: bool) -> dict[str, Any]:
    keys, places, nested = [f"state.{name}" for _, members in found for name, _ in members], count(), []
    for options, members in found:
        own_names = {"param_names": [own for _, own in members]} if is_named else {}
        nested.append(options | {"params": [next(places) for _ in members]} | own_names)
    state = {place: prefixes[key] for place, key in enumerate(keys) if key in prefixes}
    return {"state": state, "param_groups": nested}


def _in_saved_order(found: _Groups, prefixes: Mapping[str, Group], late: Iterable[str]) -> _Groups:
    """Restores the order of unfreezing, on which schedulers' lists and rounding noise depend."""
    ranks, groups = {name: rank for rank, name in enumerate(late)}, {}
    for number, (options, members) in enumerate(found, 1):
        if not members:
            groups[number, "empty"] = options, members
        for name, own_name in members:
            saved = with_extras(without_lists(prefixes[f"param_groups.{name}"]))
            groups.setdefault((read_metadata(saved).place, ""), (saved, []))[1].append((name, own_name))
    for options, members in groups.values():
        if not read_metadata(options).is_added:
            members.sort(key=lambda member: ranks.get(member[1], -1))
    return [groups[key] for key in sorted(groups)]


def _holds(prefixes: Mapping[str, Group], name: str, param: Tensor, *, is_optional: bool) -> bool:
    """Returns whether the checkpoint has a parameter. It raises for a missing one that is not optional."""
    has_state = f"state.{name}" in prefixes or not param.requires_grad
    if is_optional or (has_state and f"param_groups.{name}" in prefixes):
        return f"param_groups.{name}" in prefixes
    is_flat = any(prefix.startswith("param_groups.") for prefix in prefixes)
    hint = f". {NEWLY_TRAINABLE}" if is_flat else ", which must be a flat one, keyed by parameter names."
    raise ValueError(f"{name} is not in the checkpoint{hint}")


def _are_alike(first: Group, second: Group) -> bool:
    return all(key == "fused_optim" or _same(first.get(key), second.get(key)) for key in first | second)


def _same(first: Any, second: Any) -> bool:
    equal = first == second
    return bool(equal.all() if isinstance(equal, Tensor) else equal)
