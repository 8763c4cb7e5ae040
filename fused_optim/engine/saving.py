"""This makes a state dict from a run's plain form. docs/checkpoint_format.md describes it."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..algorithms import Algorithm
from ..algorithms.selection import options_of
from ..common import validate
from ..common.param_groups import list_params, params_of
from ..distributed import whole_state
from ..state import settings
from ..state.checkpoint import count_entries
from ..state.checks import why_unsavable
from ..state.formats import StateFormat
from ..state.lazy import DeferredState
from ..state.metadata import LIST_KEYS, METADATA_KEYS, as_json, read_metadata
from ..tensors import dtensor
from .run_state import RunState
from .runtime import Runtime


def state_dict(runtime: Runtime) -> dict[str, Any]:
    """Returns torch's form of a state dict, with an entry for every trainable parameter."""
    runtime.settle_groups()
    is_deferred, runtime.defers_next_save = runtime.defers_next_save, False
    if is_deferred and not runtime.run.store.entries:
        saved = _packed(runtime)
        saved["state"] = DeferredState(lambda: state_dict(runtime)["state"])
    else:
        runtime.make_state()
        saved = _packed(runtime)
        saved["state"] |= {place: dict(entry) for place, entry in (runtime.consolidated or {}).items()}
    runtime.saved_groups = saved["param_groups"]
    return saved


def consolidate(runtime: Runtime, to: int) -> None:
    """Gathers the sharded state on one rank, where it stays until the state changes."""
    run = runtime.run
    params = params_of(runtime.settle_groups())
    stage, _ = run.parallelism.find_ranks(params, measures=False)
    if stage is None or not (run.parallelism.divides_state or any(map(dtensor.is_dtensor, params))):
        return
    to = validate.integer("to", to, least=0, below=stage.size)
    counts = stage.all_gather_objects(run.skips.total())  # a guarded step counts where it was met
    run.skips.raise_to(max(counts))
    runtime.make_state()
    runtime.consolidated = None
    devices = {index: dtensor.local(param).device for index, param in enumerate(params)}
    whole = whole_state.consolidated(_packed(runtime)["state"], devices, keeps=stage.rank == to)
    for index, param in enumerate(params):
        if stretch := run.parallelism.stretches.get(param):
            entry = stretch.whole_entry(whole[index], param)
            whole[index] = entry if stage.rank == to else {}
    runtime.consolidated = whole if stage.rank == to else {}


def _packed(runtime: Runtime) -> dict[str, Any]:
    """Returns the state dict of the state that exists, with numbers in the place of the parameters."""
    run, numbers = runtime.run, itertools.count()
    plain = run.to_plain()
    places = {id(param): place for place, param in enumerate(params_of(plain["groups"]))}
    state = {
        places[id(key)] if isinstance(key, Tensor) else key: entry
        for key, entry in plain["store"]["entries"].items()
        if id(key) in places or not isinstance(key, Tensor)  # the second is a user's own key
    }
    _export_entries(run, runtime.reader.read_groups(run.groups)[0], state)

    counter = plain["store"]["rng_counter"]
    totals = {key: plain[key] for key in ("skipped_steps", "recent_norms")}
    totals["clock"] = None if counter is None else int(counter)
    totals.update(late=len(run.joined(run.groups)), options=settings.as_saved(plain["settings"]))
    never_omitted = [option.name for option in options_of(run.algorithms) if not option.is_omitted]
    always_there = {"lr", *LIST_KEYS, *METADATA_KEYS, *never_omitted}
    groups = [group | {"params": [next(numbers) for _ in group["params"]]} for group in plain["groups"]]
    for number, (group, scalings) in enumerate(zip(groups, _scalings(run)), 1):
        totals.update(place=number if totals["late"] else 0, scalings=scalings)
        entries, masters = count_entries(list(map(state.get, group["params"])))
        extras = as_json(group, group.keys() - always_there)
        read_metadata(group)._replace(entries=entries, masters=masters, extras=extras, **totals).stamp(group)
    return {"state": state, "param_groups": groups}


def _scalings(run: RunState) -> list[dict[str, int]]:
    found = [dict[str, int]() for _ in run.groups]
    for param, name, index in list_params(run.groups) if run.store.scalings else ():
        if param in run.store.scalings:
            found[index][name] = run.store.scalings[param]
    return found


@torch.inference_mode(False)
def _export_entries(run: RunState, algorithms: Sequence[Algorithm], state: dict[Any, Any]) -> None:
    """Checks that the entries would load, and puts copies in the place of those with another saved form."""
    store = run.store
    listed = [(*one, place) for place, one in enumerate(list_params(run.groups)) if state.get(place)]
    for param, name, group, place in listed:
        if problem := why_unsavable(state[place], store.template(param, name), algorithms[group].slots):
            raise RuntimeError(f"{name}: {problem} A checkpoint saved now could not be loaded.")

    @functools.cache
    def converted(dtype: torch.dtype) -> list[StateFormat]:
        # Every slot, since an entry keeps a moment whose option has been turned off.
        formats = store.precision.moments(store.every_slot, dtype)
        # The model may have been cast since its masters were made.
        return [f for f in {*formats, store.precision.master(torch.bfloat16)} if f and f.is_converted]

    for param, name, _, place in listed:
        if formats := converted(param.dtype):
            state[place], template = dict(state[place]), store.template(param, name)
            for format in formats:
                format.export(state[place], template)
