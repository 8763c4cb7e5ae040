"""The checkpoint format, and fitting a saved optimizer to a live one. docs/checkpoints.md describes both."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from . import shards
from .names import blaming, first_of, group_label, list_params, warn
from .rule import Group, Rule
from .state import Entry, StateStore, moment_dtype, step_count, why_unfit
from .torch_private import WRAPPED_MODULE_NAMES

FORMAT_VERSION = 1

_WRAPPERS = re.compile(rf"^(module\.|_orig_mod\.)+|({'|'.join(WRAPPED_MODULE_NAMES)})\.")


def stamp(groups: Sequence[Group], skipped_steps: int) -> None:
    """Writes what belongs to the whole optimizer into each group.

    `torch.distributed.checkpoint` drops other top-level keys, and fails on any group key that a
    checkpoint lacks. So whatever a later format adds goes inside the one JSON string.
    """
    extra = json.dumps({"skipped_steps": skipped_steps})
    for group in groups:
        group.update(format_version=FORMAT_VERSION, fused_optim=extra)


def read_stamp(groups: Sequence[Group]) -> int:
    """Checks the version, and returns the count of skipped steps. torch's groups have neither."""
    skipped_steps = 0
    for group in groups:
        version = group.get("format_version", FORMAT_VERSION)
        if version != FORMAT_VERSION:
            raise ValueError(
                f"The checkpoint has format version {version!r}, but this fused_optim reads version "
                f"{FORMAT_VERSION}. Upgrade fused_optim."
            )
        try:
            skipped_steps = int(json.loads(group.get("fused_optim", "{}")).get("skipped_steps", 0))
        except (AttributeError, TypeError, ValueError):
            raise ValueError(f"The checkpoint's fused_optim is damaged: {group['fused_optim']!r}.") from None
    return skipped_steps


def _sizes(groups: Sequence[Group]) -> list[int]:
    return [len(group["params"]) for group in groups]


def _plain_names(groups: Sequence[Group]) -> list[str] | None:
    """All the names without their wrappers' prefixes, if each parameter has one of its own."""
    names = [_WRAPPERS.sub("", name) for g in groups for name in g.get("param_names", ())]
    return names if len(set(names)) == len(names) == sum(_sizes(groups)) else None


def regroup_as_saved(state_dict: Mapping[str, Any], groups: Sequence[Group], defaults: Group) -> list[Group]:
    """Our parameters in the groups of a checkpoint of our Muon, if it has the same ones grouped otherwise."""
    saved_groups = state_dict.get("param_groups", ())
    ours, theirs = _plain_names(groups), _plain_names(saved_groups)
    is_our_muon = all("format_version" in group and "use_muon" in group for group in saved_groups)
    if not (is_our_muon and ours and theirs and set(ours) == set(theirs)):
        return []

    def layout(names: list[str], among: Sequence[Group]) -> dict[str, tuple[int, bool]]:
        return dict(zip(names, ((i, g["use_muon"]) for i, g in enumerate(among) for _ in g["params"])))

    now, then = layout(ours, groups), layout(theirs, saved_groups)
    if now == then:
        return []
    if changed := [name for name in ours if now[name][1] != then[name][1]]:
        warn(
            f"The checkpoint and routing disagree on the rule of {first_of(changed)}. The saved one is kept."
        )
    listed = dict(zip(ours, list_params(groups)))
    regrouped: list[Group] = [
        defaults | {"use_muon": g["use_muon"], "params": [], "param_names": []} for g in saved_groups
    ]
    for name in theirs:
        regrouped[then[name][0]]["params"].append(listed[name].param)
        regrouped[then[name][0]]["param_names"].append(listed[name].name)
    return regrouped


class Checkpoint:
    """A state dict being loaded. Only `restore_state` changes anything."""

    def __init__(self, state_dict: Mapping[str, Any], groups: Sequence[Group]):
        if missing := {"state", "param_groups"} - state_dict.keys():
            raise ValueError(
                f"This is not an optimizer's state dict: it has no {' or '.join(sorted(missing))}."
            )
        self._state: Mapping[Any, Any] = state_dict["state"]
        self._saved_groups: Sequence[Group] = state_dict["param_groups"]
        self.skipped_steps = read_stamp(self._saved_groups)
        self._groups = groups
        self._keys = [key for group in self._saved_groups for key in group["params"]]
        self._sources, self._source_groups = self._match_by_name() or self._match_by_position()

    def _match_by_name(self) -> tuple[list[Any], list[Group]] | None:
        """Returns each parameter's key in the saved state, and each group's saved group."""
        ours, theirs = _plain_names(self._groups), _plain_names(self._saved_groups)
        # Keys that are names come from torch.distributed.checkpoint, which has put them in our order
        # but left `param_names` in the saved one.
        if not ours or not theirs or any(isinstance(key, str) for key in self._keys):
            return None
        places = {name: place for place, name in enumerate(theirs)}
        in_order = all(places.get(name, place) == place for place, name in enumerate(ours))
        if in_order and _sizes(self._groups) == _sizes(self._saved_groups):
            return None  # though some may have been renamed
        if differing := sorted(set(ours) ^ set(theirs)):
            side = "checkpoint" if differing[0] in places else "optimizer"
            raise ValueError(f"{differing[0]} is only in the {side}. Names that differ: {len(differing)}.")

        group_at = [index for index, group in enumerate(self._saved_groups) for _ in group["params"]]
        remaining, source_groups = iter(ours), []
        for index, group in enumerate(self._groups):
            found = {group_at[places[next(remaining)]] for _ in group["params"]}
            if len(found) > 1:
                raise ValueError(
                    f"{group_label(group, index)}: its parameters were saved in different groups, "
                    "so the checkpoint has no one set of options for it."
                )
            source_groups.append(self._saved_groups[found.pop()] if found else group)
        return [self._keys[places[name]] for name in ours], source_groups

    def _match_by_position(self) -> tuple[list[Any], list[Group]]:
        ours, theirs = _sizes(self._groups), _sizes(self._saved_groups)
        if ours != theirs:
            raise ValueError(
                f"The checkpoint's groups have {theirs} parameters, but the optimizer's have {ours}."
            )
        return self._keys, list(self._saved_groups)

    def merge_groups(self, merge: Callable[[Group, Group], Group]) -> list[Group]:
        """New groups, with our parameters and names and the saved options."""
        groups = []
        for index, (group, saved) in enumerate(zip(self._groups, self._source_groups)):
            saved = deepcopy({k: v for k, v in saved.items() if k not in ("params", "param_names")})
            with blaming(group_label(group, index)):
                groups.append(merge(group, saved))
        return groups

    def check_state(self, rules: Sequence[Rule], store: StateStore) -> None:
        for (param, name, group), key in zip(list_params(self._groups), self._sources):
            entry = self._state.get(key)
            if entry and (problem := _why_unloadable(entry, store.template(param, name), rules[group])):
                raise ValueError(f"{name}: saved {problem}")

    def restore_state(self, rules: Sequence[Rule], store: StateStore) -> None:
        listed, state = list(list_params(self._groups)), store.entries
        entries = [self._state.get(key) for key in self._sources]
        own_keys = set(self._keys)
        extras = {key: deepcopy(value) for key, value in self._state.items() if key not in own_keys}
        live = {id(param): state.get(param) or {} for param, _, _ in listed}
        state.clear()
        state.update(extras)
        for (param, name, group), entry in zip(listed, entries):
            # One at a time, so that the old state is freed as the new is made.
            old = live.pop(id(param))
            if entry:
                state[param] = _copy_entry(entry, old, store.template(param, name), rules[group])


def _why_unloadable(entry: Entry, param: Tensor, rule: Rule) -> str | None:
    if is_lazy(param):
        return "state cannot be given to a parameter that is not initialised yet."
    if problem := why_unfit(entry, param, rule.state):
        return f"{problem} Was the checkpoint written for another model?"
    for key in rule.state:
        if entry[key].is_meta != param.is_meta:
            return f"{key} is on {entry[key].device}, but the parameter is on {param.device}."
        if not (shards.is_whole(entry[key]) or shards.same_elements(entry[key], param)):
            return (
                f"{key} holds another shard than this rank needs. Save a file for each rank, or use "
                "torch.distributed.checkpoint, which reshards."
            )
    return None


@torch.inference_mode(False)
def _copy_entry(entry: Entry, old: Entry, param: Tensor, rule: Rule) -> Entry:
    device = shards.local(param).device
    result = {"step": step_count(entry, device).clone()}
    for key in rule.state:
        saved: Tensor = entry[key]
        dtype = torch.promote_types(saved.dtype, moment_dtype(param))  # wider if need be, never rounded
        is_in_place = key in old and saved is old[key] and shards.same_elements(saved, param)
        if is_in_place and (saved.dtype, shards.local(saved).device) == (dtype, device):
            result[key] = saved  # ours already, and filled by the loader
        else:
            result[key] = torch.empty_like(param, dtype=dtype)
            shards.local(result[key]).copy_(shards.part_for(param, saved))
    return result | {key: deepcopy(value) for key, value in entry.items() if key not in result}
