"""The checkpoint format, and fitting a saved optimizer to a live one. docs/checkpoints.md describes both."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_optim_kernels.warning import warn

from ..algorithms.base import Algorithm
from ..algorithms.selection import ALGORITHM_KEY, Choices, algorithm_of, merge_saved, naming
from ..common.errors import blaming, first_of
from ..common.param_groups import Group, group_label, list_params
from ..common.torch_private import WRAPPED_MODULE_NAMES
from ..tensors import dtensor
from .checks import has_master, saved_formats, why_unloadable
from .formats import MASTER_KEY, Entry, StateFormat, scales_key
from .precision import Precision
from .store import StateStore, step_count

FORMAT_VERSION = 1

_WRAPPERS = re.compile(rf"^(module\.|_orig_mod\.)+|({'|'.join(WRAPPED_MODULE_NAMES)})\.")


class GroupMetadata(NamedTuple):
    """What a group's JSON string holds. The counts show if a parameter's state has gone missing."""

    skipped_steps: int = 0
    entries: int = 0
    masters: int = 0


def _count(entries: Sequence[Entry | None]) -> tuple[int, int]:
    present = [entry for entry in entries if entry is not None]
    return len(present), sum(map(has_master, present))


def stamp(groups: Sequence[Group], skipped_steps: int, state: Mapping[Tensor, Entry]) -> None:
    """Writes what is not an option or a parameter's state into each group.

    `torch.distributed.checkpoint` drops other top-level keys, and fails on any group key that a
    checkpoint lacks. So whatever a later format adds goes inside the one JSON string.
    """
    for group in groups:
        counts = _count(list(map(state.get, group["params"]))) if state else ()
        extra = json.dumps(GroupMetadata(skipped_steps, *counts)._asdict())
        group.update(format_version=FORMAT_VERSION, fused_optim=extra)


def read_metadata(group: Group) -> GroupMetadata:
    """Also checks the version. torch's groups have neither."""
    version = group.get("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise ValueError(
            f"The checkpoint has format version {version!r}, but this fused_optim reads version "
            f"{FORMAT_VERSION}. Upgrade fused_optim."
        )
    try:
        extra = json.loads(group.get("fused_optim", "{}"))
        return GroupMetadata(*(int(extra.get(field, 0)) for field in GroupMetadata._fields))
    except (AttributeError, TypeError, ValueError):
        raise ValueError(f"The checkpoint's fused_optim is damaged: {group['fused_optim']!r}.") from None


def skipped_steps(groups: Sequence[Group]) -> int:
    return max((read_metadata(group).skipped_steps for group in groups), default=0)


@torch.inference_mode(False)
def export(state_dict: dict[str, Any], groups: Sequence[Group], store: StateStore) -> None:
    """Turns the live entries in a new state dict into their saved form. Only what changes is copied."""
    state, keys = state_dict["state"], (key for g in state_dict["param_groups"] for key in g["params"])

    @functools.cache
    def converted(dtype: torch.dtype) -> list[StateFormat]:
        # Every slot, since an entry keeps a moment whose option has been turned off.
        return [format for format in store.precision.formats(store.every_slot, dtype) if format.is_converted]

    for (param, name, _), key in zip(list_params(groups), keys):
        if state.get(key) and (formats := converted(param.dtype)):
            state[key], template = dict(state[key]), store.template(param, name)
            for format in formats:
                format.export(state[key], template)


@torch.inference_mode(False)
def _restore(entry: Entry, old: Entry, template: Tensor, formats: Sequence[StateFormat]) -> Entry:
    live = {"step": step_count(entry, dtensor.local(template).device).clone()}
    for format in formats:
        live |= format.restore(entry[format.key], old, template)
    others = entry.keys() - {*live, *(scales_key(format.key) for format in formats), MASTER_KEY}
    return live | {key: deepcopy(value) for key, value in entry.items() if key in others}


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
    is_our_muon = all("format_version" in group and ALGORITHM_KEY.name in group for group in saved_groups)
    if not (is_our_muon and ours and theirs and set(ours) == set(theirs)):
        return []

    def layout(names: list[str], among: Sequence[Group]) -> dict[str, tuple[int, type[Algorithm]]]:
        return dict(zip(names, ((i, algorithm_of(g)) for i, g in enumerate(among) for _ in g["params"])))

    now, then = layout(ours, groups), layout(theirs, saved_groups)
    if now == then:
        return []
    if changed := [name for name in ours if now[name][1] != then[name][1]]:
        warn(
            f"The checkpoint and routing disagree on the rule of {first_of(changed)}. The saved one is kept."
        )
    listed = dict(zip(ours, list_params(groups)))
    regrouped: list[Group] = [
        defaults | naming(algorithm_of(g)) | {"params": [], "param_names": []} for g in saved_groups
    ]
    for name in theirs:
        param, own_name, _ = listed[name]
        regrouped[then[name][0]]["params"].append(param)
        regrouped[then[name][0]]["param_names"].append(own_name)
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
        self.skipped_steps = skipped_steps(self._saved_groups)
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

    def merge_groups(self, choices: Choices) -> list[Group]:
        """New groups, with our parameters and names and the saved options."""
        groups = []
        for index, (group, saved) in enumerate(zip(self._groups, self._source_groups)):
            saved = deepcopy({k: v for k, v in saved.items() if k not in ("params", "param_names")})
            with blaming(group_label(group, index)):
                groups.append(merge_saved(group, saved, choices))
        return groups

    def check_state(self, algorithms: Sequence[Algorithm], store: StateStore) -> None:
        for (param, name, group), key in zip(list_params(self._groups), self._sources):
            if entry := self._state.get(key):
                template, slots = store.template(param, name), algorithms[group].slots
                if problem := why_unloadable(entry, template, slots, store.precision):
                    raise ValueError(f"{name}: saved {problem}")
        # torch.distributed.checkpoint, whose keys are names, has its own check.
        if not any(isinstance(key, str) for key in self._keys):
            self._check_whole(store.precision)
        if not store.precision.master_weights and any(read_metadata(g).masters for g in self._saved_groups):
            warn("The checkpoint has master weights, which are dropped. Pass master_weights to keep them.")

    def _check_whole(self, precision: Precision) -> None:
        counts: dict[Any, tuple[bool, bool]] = {}
        for group in self._saved_groups:
            _, entries, masters = read_metadata(group)
            found = _count(list(map(self._state.get, group["params"])))
            counts |= dict.fromkeys(group["params"], (found[0] < entries, found[1] < masters))
        for (param, name, _), key in zip(list_params(self._groups), self._sources):
            entry, (lacks_entries, lacks_masters) = self._state.get(key), counts[key]
            if lacks_masters and entry and precision.master(param.dtype) and not has_master(entry):
                raise ValueError(f"{name}: the checkpoint is truncated: its master weight is missing.")
            if lacks_entries and entry is None and param.requires_grad:
                problem = (
                    f"{name}: the checkpoint is truncated: its state is missing. To start a parameter's "
                    "state again, set its entry to {}."
                )
                if precision != Precision():
                    raise ValueError(problem)
                warn(problem)  # as in torch, a program may have deleted the entry on purpose
                return

    def restore_state(self, algorithms: Sequence[Algorithm], store: StateStore) -> None:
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
                template = store.template(param, name)
                formats = saved_formats(entry, template, algorithms[group].slots, store.precision)
                state[param] = _restore(entry, old, template, formats)
