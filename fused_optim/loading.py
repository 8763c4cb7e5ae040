"""Loads a state dict into one optimizer or several, all or nothing."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, cast

import torch
from torch.optim import Optimizer

from fused_optim_kernels.introspection import warn

from .algorithms.base import Algorithm
from .algorithms.selection import Choices
from .common import torch_private, validate
from .common.param_groups import Group, params_of
from .common.schedulers import is_positional, rebase_schedulers, resize_schedulers, schedulers_of
from .distributed import whole_state
from .distributed.parallelism import Parallelism, devices_of
from .group_list import GroupList, warn_of_frozen_additions
from .monitoring import spikes
from .monitoring.skips import SkipCounter
from .state import checkpoint, flat_checkpoint
from .state.matching import is_by_name, plain_name, plain_names, regroup_as_saved
from .state.metadata import with_extras
from .state.overwritten import Overwritten, find_overwritten
from .state.store import StateStore
from .state.unread import UnreadState
from .step import Engine
from .tensors import dtensor


class Loading:
    """The part of `FusedOptimizer` that does so. The rest of it defines what is declared here."""

    _ALGORITHMS: ClassVar[Choices]
    defaults: Group
    _list: GroupList
    _store: StateStore
    _engine: Engine
    _parallelism: Parallelism
    _state_is_complete: bool
    _unset: set[str]  # the options of the whole optimizer that a checkpoint may set
    _consolidated: dict[Any, Any] | None  # the whole state, or on the other ranks nothing, until it changes
    _exported: list[Group] | None  # the groups of the last state dict
    _after_load: list[Callable[[list[Group]], None]]  # they wait for the next step

    def _refuse_inside_block(self, action: str) -> None:
        raise NotImplementedError

    def _check_group(self, group: Group, index: int) -> Algorithm:
        raise NotImplementedError

    def _admit(self, names: Sequence[str]) -> None:
        raise NotImplementedError

    def _saved_options(self) -> dict[str, Any]:
        raise NotImplementedError

    def _restore_options(self, saved: Mapping[str, Any]) -> None:
        raise NotImplementedError

    def _undoer(self) -> Callable[[], None]:
        """A load replaces these, and writes into none of them."""
        store, engine, options = self._store, self._engine, self._saved_options()
        before = (
            dict(vars(self._list)),
            dict(vars(store)),
            engine.skips,
            engine.recent_norms,
            self._state_is_complete,
        )

        def undo() -> None:
            self._restore_options(options)
            lists, stored, engine.skips, engine.recent_norms, self._state_is_complete = before
            vars(self._list).update(lists)
            vars(store).update(stored)
            if self._list.late:
                self._list.late.look_again()

        return undo

    def _load(
        self, state_dict: dict[str, Any], keep_options: bool, *, owns: bool = False, is_filtered: bool = False
    ) -> list[Overwritten]:
        """With `owns` its tensors need no copy, and with `is_filtered` it has only the keys that we have."""
        self._engine.graphs.refuse("a loaded checkpoint")
        self._refuse_inside_block("Loading the optimizer")
        keep_options = validate.flag("keep_options", keep_options)
        is_filtered |= self._exported is not None and state_dict.get("param_groups") is self._exported
        state_dict = torch_private.run_load_pre_hooks(cast(Optimizer, self), dict(state_dict))
        saved_groups, state = checkpoint.saved_groups_of(state_dict), self._readable(state_dict["state"])
        if is_filtered := is_filtered or is_by_name(saved_groups):
            saved_groups = list(map(with_extras, saved_groups))

        before, optional = self._list.groups, set(map(plain_name, self._list.joined()))
        groups = self._groups_to_load_into(saved_groups, optional, keep_options)
        saved = checkpoint.Checkpoint(state, saved_groups, groups, optional, keep_options)
        had_masters = self._store.precision.has_masters
        if not keep_options:
            groups = saved.merge_groups(self._store)
            self._restore_options(saved.options())
        algorithms = [self._check_group(group, index) for index, group in enumerate(groups)]
        saved.check_state(
            algorithms,
            self._store,
            may_restart=keep_options,
            may_lack_masters=is_filtered and not had_masters,
        )
        late = self._list.late
        if (
            is_filtered
            and late
            and late.absent(groups)
            and saved.most("late") > len(self._list.joined(groups))
        ):
            warn(
                "The checkpoint has the state of parameters that joined the optimizer late, which was not "
                f"read. Unfreeze or add them before loading. {checkpoint.USE_LOAD_CHECKPOINT}"
            )

        self._store.entries = saved.make_state(algorithms, self._store, owns=owns)
        self._store.note_loaded(groups)
        rng_counter = saved.most("clock")
        self._store.rng_counter = torch.tensor(rng_counter, device="cpu") if rng_counter else None
        self._engine.skips = SkipCounter(saved.most("skipped_steps"))
        self._engine.recent_norms, self._consolidated = spikes.recent_norms(saved.recent_norms()), None
        cast(Optimizer, self).param_groups = groups
        torch_private.run_load_post_hooks(cast(Optimizer, self))
        self._after_load = [warn_of_frozen_additions]
        if not keep_options:
            return find_overwritten(before, groups, self._ALGORITHMS)
        if "initial_lr" in groups[0] and any(is_positional(one) for one, _, _ in schedulers_of(groups)):
            saved.advance_rates()
            self._after_load.append(rebase_schedulers)  # whose own load may yet bring back the old rates
        return []

    def _readable(self, state: Mapping[Any, Any]) -> Mapping[Any, Any]:
        if isinstance(state, UnreadState) and state.is_unread:
            return {}
        params = params_of(self._list.groups)
        if self._parallelism.divides_state or any(map(dtensor.is_dtensor, params)):
            return state
        return whole_state.joined(state, devices_of(params))

    def _unflatten(
        self, prefixes: Mapping[str, Group], names: Sequence[str], keep_options: bool
    ) -> dict[str, Any]:
        """Its own part of a flat state dict, whose keys have these `names` for its parameters."""
        late, groups = self._list.late, self._list.groups
        optional = self._list.joined()
        if keep_options and any(prefix.startswith("param_groups.") for prefix in prefixes):
            optional = {name for group in groups for name in group.get("param_names", ())}
        return flat_checkpoint.unflatten(
            prefixes, groups, names, late.absent(groups) if late else (), optional
        )

    def _groups_to_load_into(self, saved: list[Group], optional: set[str], keep_options: bool) -> list[Group]:
        """Rules and routing change, and parameters come late, but a run must go on as it was saved."""
        late, groups = self._list.late, self._list.groups
        if late is None:
            return groups
        absent = late.absent(groups)
        if not keep_options:
            regrouped = regroup_as_saved(
                groups,
                saved,
                absent,
                optional,
                self.defaults,
                self._ALGORITHMS,
                only_if_needed=not late.is_plain,
            )
            return groups if regrouped is None else regrouped
        names = set(plain_names(saved) or ())
        if joining := [name for name in absent if plain_name(name) in names]:
            cast(Optimizer, self).param_groups = list(map(dict, groups))
            self._admit(joining)
        return self._list.groups


def load_together(optimizers: Sequence[Optimizer], load: Callable[[], None]) -> None:
    """Runs a function that loads them, and puts them all back if it raises, on Ctrl-C too."""
    undoers = [one._undoer() if isinstance(one, Loading) else _torchs_undoer(one) for one in optimizers]
    ours = [(one, len(one._list.groups)) for one in optimizers if isinstance(one, Loading)]
    try:
        load()
        for optimizer, count in ours:
            resize_schedulers(optimizer._list.groups, count)
    except BaseException:
        for undo in undoers:
            undo()
        raise


def _torchs_undoer(optimizer: Optimizer) -> Callable[[], None]:
    return partial(vars(optimizer).update, state=optimizer.state, param_groups=optimizer.param_groups)
