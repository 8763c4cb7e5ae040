"""A load makes a new `RunState` from a state dict, and assigns it. So a load that fails changes nothing."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from fused_optim_kernels.text import make_printable

from ..common import derived, torch_private, validate
from ..common.param_groups import Group, list_params, params_of
from ..common.schedulers import rebase_schedulers, resize_schedulers, torch_schedulers
from ..distributed import whole_state
from ..distributed.parallelism import devices_of
from ..state import bitsandbytes, flat_checkpoint, settings
from ..state.checkpoint import USE_LOAD_CHECKPOINT, Checkpoint
from ..state.lazy import DeferredState
from ..state.matching import is_by_name, may_keep_groups, plain_name, plain_names, regroup
from ..state.metadata import check_form, read_metadata, with_extras
from ..state.overwritten import Overwritten, find_overwritten
from ..tensors import dtensor
from . import growth, held_groups
from .run_state import RunState
from .runtime import Runtime


@contextmanager
def all_or_nothing(runtimes: Sequence[Runtime], others: Sequence[Optimizer] = ()) -> Iterator[None]:
    """Puts back the old runs, and the state of torch's optimizers, if the block raises or is stopped."""
    backups = [held_groups.Backup(runtime.run) for runtime in runtimes]
    checks = [runtime.after_load for runtime in runtimes]
    theirs = [{"state": other.state, "param_groups": other.param_groups} for other in others]
    try:
        yield
        for runtime, backup in zip(runtimes, backups):
            resize_schedulers(runtime.run.groups, len(backup.contents), owner=runtime)
    except BaseException as error:
        make_printable(error)  # it may quote the checkpoint
        for runtime, backup, after_load in zip(runtimes, backups, checks):
            backup.restore()
            runtime.after_load = after_load
            if runtime.run is not backup.run:
                runtime.assign(backup.run)
        for other, before in zip(others, theirs):
            vars(other).update(before)
        raise


def load(
    optimizer: Optimizer,
    runtime: Runtime,
    state_dict: dict[str, Any],
    keep_options: bool,
    may_alias: bool,
    shared_settings: Mapping[str, Any] | None = None,
) -> list[Overwritten]:
    """Loads a nested state dict, and returns the options of the user's that it has replaced.

    Args:
        may_alias: Its tensors were read just for this load, so the state may keep them without a copy.
        shared_settings: For a child of a `MultiOptimizer`, the settings that any child has saved.
    """
    runtime.graphs.refuse("a loaded checkpoint")
    runtime.refuse_inside_block("Loading the optimizer")
    keep_options = validate.flag("keep_options", keep_options)
    # `dcp.load` reads only the keys of a state dict that it is given, which is ours or a `MultiOptimizer`'s.
    may_lack_keys = shared_settings is not None or state_dict.get("param_groups", ()) is runtime.saved_groups
    state_dict = torch_private.run_load_pre_hooks(optimizer, dict(state_dict))
    old = runtime.run

    # Read
    if missing := {"state", "param_groups"} - state_dict.keys():
        raise ValueError(f"This is not an optimizer's state dict: it has no {' or '.join(sorted(missing))}.")
    check_form(state_dict["state"], state_dict["param_groups"])
    saved_groups, state = list(state_dict["param_groups"]), _whole_if_needed(old, state_dict["state"])
    state, saved_groups = bitsandbytes.torchs_checkpoint(state, saved_groups, may_restart=keep_options)
    may_lack_keys |= is_by_name(saved_groups)
    if may_lack_keys:
        saved_groups = list(map(with_extras, saved_groups))

    # Match
    optional = set(map(plain_name, old.joined()))  # unfrozen late, so the checkpoint need not have them
    groups = _groups_to_load_into(old, saved_groups, optional, keep_options)
    saved = Checkpoint(state, saved_groups, groups, optional, keep_options)

    # Make the new run, beside the old
    plain: dict[str, Any] = old.to_plain() | {"groups": groups}
    if not keep_options:
        plain["groups"] = saved.merge_groups(old.store)
        own_settings = {**(shared_settings or {}), **saved_settings(saved_groups)}
        plain["settings"] = settings.restored(old.settings, old.unset, own_settings)
    plain.update(skipped_steps=saved.largest("skipped_steps"), recent_norms=saved.recent_norms())
    counter = saved.largest("clock")
    plain["store"]["rng_counter"] = torch.tensor(counter, device="cpu") if counter else None
    plain["store"].update(homes=copy.copy(old.store.homes), scalings=saved.scalings())
    new = RunState(plain)
    algorithms = [new.check_group(group, index) for index, group in enumerate(new.groups)]
    may_lack_masters = may_lack_keys and not old.store.precision.has_masters
    saved.check_state(algorithms, new.store, may_restart=keep_options, may_lack_masters=may_lack_masters)
    lacks_late = may_lack_keys and new.absent() and saved.largest("late") > len(new.joined(new.groups))
    if lacks_late and not keep_options:
        raise ValueError(
            "The checkpoint has state for parameters that joined the optimizer during the run, and that "
            f"state was not read. Unfreeze or add those parameters before loading. {USE_LOAD_CHECKPOINT} To "
            "continue without them, load with keep_options=True."
        )
    new.store.entries = saved.make_state(algorithms, new.store, may_alias=may_alias)
    new.store.note_loaded(new.groups, saved.unstepped())
    overwritten = (
        [] if keep_options else find_overwritten(old.groups, new.groups, saved_groups, old.algorithms)
    )
    is_scheduled = keep_options and "initial_lr" in groups[0] and torch_schedulers(old.groups, owner=runtime)
    if is_scheduled:
        saved.advance_rates()

    # Assign
    held_groups.replace_items(old.store.entries, new.store.entries)
    new.store.entries = old.store.entries
    held = derived.ids_in(old.groups)
    held_groups.write_into(old.groups, new.groups)
    new.set_groups(old.groups)
    runtime.assign(new)
    derived.note_loaded(new.groups, new.defaults, held)
    runtime.after_load = [lambda run, _: growth.warn_of_frozen_additions(run.groups)]
    if is_scheduled:  # the scheduler's own load may yet bring back the old rates
        runtime.after_load.append(lambda run, owner: rebase_schedulers(run.groups, owner))
    torch_private.run_load_post_hooks(optimizer)
    return overwritten


def saved_settings(saved_groups: Sequence[Group]) -> Mapping[str, Any]:
    """Returns the settings that a checkpoint holds. Those at their defaults are left out."""
    return max((read_metadata(group).options for group in saved_groups), key=len, default={})


def own_part(
    run: RunState,
    prefixes: Mapping[str, Group],
    names: Sequence[str],
    keep_options: bool,
    absent: Iterable[str] | None = None,
) -> dict[str, Any]:
    """Returns a run's part of a flat state dict, whose keys have these `names` for its parameters.

    Args:
        absent: The parameters that join the run if they were saved. By default all of its model's can.
    """
    absent = run.absent() if absent is None else absent
    optional = run.joined()
    if keep_options and any(prefix.startswith("param_groups.") for prefix in prefixes):
        optional = {name for group in run.groups for name in group.get("param_names", ())}
    late = run.model_info.left_out if run.model_info else ()
    return flat_checkpoint.unflatten(prefixes, run.groups, names, absent, optional, late)


def _whole_if_needed(run: RunState, state: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """Joins the files of a ZeRO-1 run's ranks, if this run does not shard its state."""
    if isinstance(state, DeferredState) and state.is_unread:
        return {}
    params = params_of(run.groups)
    if run.parallelism.divides_state or any(map(dtensor.is_dtensor, params)):
        return state
    return whole_state.joined(state, devices_of(params))


def _groups_to_load_into(
    run: RunState, saved: list[Group], optional: set[str], keep_options: bool
) -> list[Group]:
    """Returns groups with the checkpoint's parameters, since rules, routing and what is frozen may differ."""
    if run.model_info is None:
        return run.groups
    if not keep_options:
        known = run.absent() | {name: param for param, name, _ in list_params(run.groups)}
        if may_keep_groups(run.groups, saved, run.algorithms, only_if_needed=not run.model_info.is_plain):
            return run.groups
        return regroup(run.groups, saved, known, optional, run.defaults) or run.groups
    names = set(plain_names(saved) or ())
    if not (joining := {name: param for name, param in run.absent().items() if plain_name(name) in names}):
        return run.groups
    grown = RunState(run.to_plain() | {"groups": list(map(dict, run.groups))})
    growth.admit(grown, joining)
    return grown.groups
