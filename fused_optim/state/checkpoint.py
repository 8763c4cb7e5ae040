"""This fits a saved optimizer's groups and entries to a live one. docs/checkpoints.md has the rules."""

from collections import defaultdict
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from fused_optim_kernels.introspection import warn

from ..algorithms import Algorithm
from ..algorithms.selection import ALGORITHMS, Choices, algorithm_of, is_saved_by, merge_saved
from ..algorithms.slots import StateSlot
from ..common.param_groups import Group, error_context, first_of, group_label, list_params, params_of
from ..tensors import dtensor
from .checks import has_master, saved_formats, why_unloadable
from .formats import MASTER_KEY, Entry, State, scales_key
from .matching import group_numbers, is_by_name, match, plain_name, plain_names
from .metadata import GroupMetadata, read_metadata, without_lists
from .precision import Precision, optional_formats
from .store import StateStore, step_count

USE_LOAD_CHECKPOINT = "Use fused_optim.load_checkpoint to read everything in a distributed checkpoint."
_RESTARTED = "For {}, the moments are reset, because they were saved under another algorithm."
_STARTS_NOW = f"The loaded state has no KEY for {{}}, so it is initialised now. {USE_LOAD_CHECKPOINT}"
_MASTERS_MISSING = "The checkpoint has no master weights for {}, so they start from the weights."
_MASTERS_UNREAD = (
    "The checkpoint's master weights for {} were not read, so they start from the weights. Build the "
    f"optimizer with the run's master_weights before dcp.load. {USE_LOAD_CHECKPOINT}"
)
_MASTERS_DROPPED = (
    "The checkpoint has master weights for {}, but they are dropped. Master weights are kept only for 16-bit "
    'weights, with master_weights="float32" or "remainder".'
)


def count_entries(entries: Sequence[Entry | None]) -> tuple[int, int]:
    present = [entry for entry in entries if entry is not None]
    return len(present), sum(map(has_master, present))


def _copied(value: Any) -> Any:
    """Copies a value, even a tensor that autograd has made, on which `deepcopy` raises."""
    if isinstance(value, Tensor):
        return deepcopy(value) if value.is_leaf else value.detach().clone()
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    return {k: _copied(v) for k, v in value.items()} if type(value) is dict else deepcopy(value)


class Checkpoint:
    """This is a state dict that has been matched to a run's groups. Nothing here changes the run."""

    def __init__(
        self, state: State, saved: list[Group], groups: list[Group], optional: set[str], may_lack_any: bool
    ):
        """It may lack the `optional` parameters. Lacking another raises, or with `may_lack_any`, warns."""
        self._state, self._saved_groups, self._groups = state, saved, groups
        self._metadata, self._saved_in = list(map(read_metadata, saved)), group_numbers(saved)
        names = plain_names(groups) or []
        self._places = match(
            groups, saved, set(names) if may_lack_any else optional
        )  # of ours, among the saved
        if lacking := [n for n, place in zip(names, self._places) if place is None and n not in optional]:
            warn(f"{first_of(lacking)} is not in the checkpoint, and starts without state.")
        self._keys = [key for group in saved for key in group["params"]]
        self._entries = [None if place is None else state.get(self._keys[place]) for place in self._places]
        self._restarted: set[int] = set()

    def largest(self, field: str) -> int:
        """Returns the largest value that any group's metadata has for a count."""
        return max((getattr(metadata, field) or 0 for metadata in self._metadata), default=0)

    def unstepped(self) -> set[Tensor]:
        """Returns the parameters that were saved before their first update."""
        pairs = ((p, e) for p, e in zip(params_of(self._groups), self._entries) if e and not p.is_meta)
        return {param for param, entry in pairs if not step_count(entry, torch.device("cpu"))}

    def scalings(self) -> dict[Tensor, int]:
        saved = {plain_name(name): n for metadata in self._metadata for name, n in metadata.scalings.items()}
        named = ((param, plain_name(name)) for param, name, _ in list_params(self._groups) if saved)
        return {param: saved[name] for param, name in named if name in saved}

    def recent_norms(self) -> Sequence[float]:
        return max((metadata.recent_norms for metadata in self._metadata), key=len, default=())

    def merge_groups(self, store: StateStore) -> list[Group]:
        """Returns new groups, with our parameters and names and the saved options."""
        saved_in, sources = self._saved_in, defaultdict[int, set[int]](set)
        for index, place in zip(group_numbers(self._groups), self._places):
            if place is not None:
                sources[index].add(saved_in[place])
        is_positional = self._places == list(range(len(self._keys))) and (
            group_numbers(self._groups) == saved_in and len(self._groups) == len(self._saved_groups)
        )
        groups, unmatched = [], []
        for index, group in enumerate(self._groups):
            label, found = group_label(group, index), {index} if is_positional else sources[index]
            if len(found) > 1:
                raise ValueError(
                    f"{label}: its parameters were saved in different groups, so the checkpoint has no "
                    "single set of options for this group. Load with keep_options=True to keep the group's "
                    "current options."
                )
            saved = self._saved_groups[found.pop()] if found else group
            if is_by_name([saved]) and not _is_same_group(group, saved):
                unmatched.append(label)
                saved = saved if "lr" in saved else group
            elif not (saved["params"] or "lr" in saved):  # the flat form has no keys for an empty group
                saved = group
            with error_context(label):
                merged = merge_saved(group, _copied(without_lists(saved)), store.choices)
            # A link to another group counts places, so it is the checkpoint's only in the checkpoint's order.
            links = read_metadata(saved if is_positional else group)
            GroupMetadata(read_metadata(saved).given, links.is_added, links.follows).stamp(merged)
            groups.append(merged)
        if unmatched:
            warn(
                f"{first_of(unmatched)} was saved in other groups, so set_optimizer_state_dict has not "
                f"passed on all of its options. {USE_LOAD_CHECKPOINT}"
            )
        return groups

    def advance_rates(self) -> None:
        """Moves each group's own lr as far along its schedule as the saved one was."""
        pairs = zip(group_numbers(self._groups), self._places)
        sources = {index: self._saved_in[place] for index, place in pairs if place is not None}
        for index, group in enumerate(self._groups):
            saved = self._saved_groups[sources.get(index, 0)]
            if saved.get("initial_lr") and "initial_lr" in group:
                lr = float(group["initial_lr"]) * float(saved["lr"]) / float(saved["initial_lr"])
                group["lr"] = group["lr"].fill_(lr) if isinstance(group["lr"], Tensor) else lr

    def check_state(
        self, algorithms: Sequence[Algorithm], store: StateStore, *, may_restart: bool, may_lack_masters: bool
    ) -> None:
        """Raises if an entry does not fit its parameter, and warns of what is dropped or starts anew.

        Args:
            may_restart: Another algorithm's moments are dropped, where they would raise.
            may_lack_masters: Masters may be missing because a distributed load has not asked for them.
        """
        notes, saved_in = defaultdict[str, list[str]](list), self._saved_in
        for index, (param, name, group) in enumerate(list_params(self._groups)):
            entry, place, slots = self._entries[index], self._places[index], algorithms[group].slots
            if entry and _is_placeholder(entry, param, slots):
                entry = self._entries[index] = {}
            if not entry or place is None:
                continue
            if may_restart:
                saved = self._saved_groups[saved_in[place]]
                entry = self._entries[index] = _without_stale(entry, saved, slots, store.choices)
                if _has_other_moments(entry, saved, algorithms[group]):
                    self._restarted.add(index)
                    notes[_RESTARTED].append(name)
                    slots = ()
            template = store.template(param, name)
            if problem := why_unloadable(entry, template, slots, store.precision):
                raise ValueError(f"{name}: saved {problem}")
            for format in optional_formats(slots, template):
                if not isinstance(entry.get(format.key), Tensor):
                    notes[_STARTS_NOW.replace("KEY", format.key)].append(name)
            if note := _note_on_master(entry, param, self._metadata[saved_in[place]], store.precision):
                notes[note].append(name)
        self._check_whole(store.precision, may_lack_masters=may_lack_masters)
        for note, names in notes.items():
            warn(note.format(first_of(names)))

    def _check_whole(self, precision: Precision, *, may_lack_masters: bool) -> None:
        lacks, is_named = list[tuple[bool, bool]](), is_by_name(self._saved_groups)
        for group, counts in zip(self._saved_groups, self._metadata):
            entries, masters = count_entries(list(map(self._state.get, group["params"])))
            lacking = entries < counts.entries, masters < counts.masters
            if is_named:  # torch has checked the entries, and may have regrouped them
                lacking = False, lacking[1] and counts.entries in (entries, counts.masters)
            lacks += [lacking] * len(group["params"])
        for (param, name, _), place, entry in zip(list_params(self._groups), self._places, self._entries):
            lacks_entries, lacks_masters = (False, False) if place is None else lacks[place]
            lacks_masters &= not may_lack_masters
            if lacks_masters and entry and precision.master(param.dtype) and not has_master(entry):
                raise ValueError(f"{name}: the checkpoint is truncated: its master weight is missing.")
            if lacks_entries and entry is None and param.requires_grad:
                problem = (
                    f"{name}: the checkpoint is truncated: its state is missing. To reset a parameter's "
                    "state, set its entry to {}."
                )
                if precision != Precision():
                    raise ValueError(problem)
                warn(problem)  # as in torch, a program may have deleted the entry on purpose
                return

    @torch.inference_mode(False)
    def make_state(
        self, algorithms: Sequence[Algorithm], store: StateStore, *, may_alias: bool
    ) -> dict[Any, Entry]:
        """Returns new entries, and leaves the old. With `may_alias`, saved tensors need not be copied."""
        own_keys, state = set(self._keys), defaultdict[Any, Entry](dict)
        state.update({key: _copied(value) for key, value in self._state.items() if key not in own_keys})
        for index, ((param, name, group), entry) in enumerate(zip(list_params(self._groups), self._entries)):
            if not entry:
                continue
            template, slots = store.template(param, name), algorithms[group].slots
            if index in self._restarted:
                dropped = {
                    "step",
                    *store.moment_keys,
                    *(slot.key for one in ALGORITHMS for slot in one.STATE),
                }
                entry = {key: value for key, value in entry.items() if key not in dropped}
            live = {"step": step_count(entry, dtensor.local(template).device).clone()}
            kept = saved_formats(entry, template, () if index in self._restarted else slots, store.precision)
            old = entry if may_alias else store.entries.get(param) or {}
            for format in store.precision.formats(slots, template):
                placed = store.placed(format, template, is_filled=True)
                if format in kept:
                    live |= format.restore(entry[format.key], old, placed)
                elif not format.is_optional:  # the others wait for the weights, which may be loaded next
                    live |= format.allocate(placed)
            others = entry.keys() - {*live, *(scales_key(slot.key) for slot in store.every_slot), MASTER_KEY}
            others -= {slot.key for slot in slots}
            state[param] = live | {key: _copied(value) for key, value in entry.items() if key in others}
            store.keep_offloaded(param, state[param])
        return state


def _without_stale(entry: Entry, saved: Group, slots: Sequence[StateSlot], choices: Choices) -> Entry:
    """Leaves out what was kept for an option that is off now, or for other matrices."""
    had = algorithm_of(saved, choices).slots_for(saved)
    stale = {slot.key for slot in had if slot.is_optional and slot not in slots}
    return {key: value for key, value in entry.items() if key not in stale} if stale else entry


def _has_other_moments(entry: Entry, saved: Group, algorithm: Algorithm) -> bool:
    """Returns whether an entry is another algorithm's, though the two may share a key such as `exp_avg`."""
    moments = [slot.key for slot in algorithm.slots if slot.int8_format and not slot.only_with]
    if is_saved_by(saved, type(algorithm)):
        return any(key not in entry for key in moments[:1])
    others = {slot.key for one in ALGORITHMS for slot in one.STATE if slot.int8_format and not slot.only_with}
    return entry.keys() & {*moments, *others} != set(moments)


def _note_on_master(entry: Entry, param: Tensor, counts: GroupMetadata, precision: Precision) -> str | None:
    """A distributed load reads no master that its template lacks, and may leave one that it has unfilled."""
    if not precision.master(param.dtype):
        is_unread = counts.masters and (not precision.has_masters or counts.masters == counts.entries)
        return _MASTERS_DROPPED if has_master(entry) or is_unread else None
    if not has_master(entry):
        return _MASTERS_UNREAD if counts.masters else _MASTERS_MISSING
    return _MASTERS_MISSING if counts.entries and not counts.masters else None


def _is_same_group(group: Group, saved: Group) -> bool:
    """Returns whether `set_optimizer_state_dict` has given a live group the options of its own saved one."""
    ours, theirs = (set(map(plain_name, g.get("param_names", ()))) for g in (group, saved))
    is_abridged = len(theirs) == 1 and read_metadata(saved).entries > 1  # by a MultiOptimizer
    return "lr" in saved and (ours <= theirs or ours.isdisjoint(theirs) or is_abridged)


def _is_placeholder(entry: Entry, param: Tensor, slots: Sequence[StateSlot]) -> bool:
    """Returns whether it was made, and saved, while an empty tensor stood in for the weight."""
    moment = entry.get(slots[0].key) if slots else None
    is_empty = isinstance(moment, Tensor) and not moment.numel() and moment.shape != param.shape
    return is_empty and not entry.get("step", 1)
