"""This moves the state of live optimizers into one of ours. It makes a checkpoint of it, and loads that."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from fused_optim_kernels.introspection import warn

from .algorithms import AdamWAlgorithm, Algorithm, MuonAlgorithm
from .algorithms.selection import algorithm_of
from .algorithms.slots import AVERAGE, Slots
from .common import torch_private
from .common.param_groups import Group, error_context, first_of, list_params, unwrapped
from .engine import late_params, loading, saving
from .engine.run_state import RunState
from .engine.runtime import Runtime
from .multi import MultiOptimizer, ours_in
from .optimizer import FusedOptimizer
from .state import bitsandbytes
from .state.formats import MASTER_KEY, Entry
from .state.metadata import GroupMetadata, without_lists

_NO_SOURCE = "{} is in none of the other optimizers, so it starts without state."
_NOT_HELD = "{} is not in the adopting optimizer, so its state is not copied."
_OPTION_IS_OFF = "The KEY of {} is not copied, because the adopting optimizer's options have no use for it."

_Notes = defaultdict[str, list[str]]  # each warning, with the names of the parameters that it is about


class _Held(NamedTuple):
    """This is one parameter's state in one optimizer."""

    name: str
    entry: Entry  # as a checkpoint has it
    algorithm: type[Algorithm]
    slots: Slots
    run: RunState | None  # if the optimizer is ours


@torch_private.never_compiled
def adopt_state(optimizer: Optimizer, *others: Optimizer) -> None:
    """Copies each parameter's state into `optimizer` from the optimizers that trained it before.

    The state is the moments, the step count, the master weight and the moving average. The optimizers must
    hold the same parameter objects, but their groups, order and names may differ. `optimizer` keeps its own
    groups and options, and `others` keep their state. If the call raises, nothing is changed.

    If a parameter had another algorithm, its moments are reset, with a warning. A parameter that is in none
    of `others` keeps its current state, with a warning if it has none.

    Args:
        optimizer: The optimizer that receives the state: a fused_optim optimizer, or a `MultiOptimizer` of
            them. It may be inside a framework's wrapper.
        others: The optimizers to copy from: any fused_optim optimizer, torch's `Adam`, `AdamW` and `Muon`,
            and bitsandbytes' Adam and AdamW in 8 or 32 bits. No parameter may be in two of them.

    Examples:
        >>> import torch
        >>> from torch import nn
        >>> from fused_optim import AdamW, adopt_state
        >>> model = nn.Linear(8, 4)
        >>> old = torch.optim.AdamW(model.parameters())
        >>> model(torch.ones(8)).sum().backward()
        >>> old.step()
        >>> new = AdamW(model)
        >>> adopt_state(new, old)
        >>> int(new.state[model.weight]["step"])
        1
    """
    target = ours_in(optimizer)
    runtimes = target._all_runtimes("adopt_state")
    target._refuse_inside_block("adopt_state")
    children = target._ours if isinstance(target, MultiOptimizer) else [target]
    sources = [source for other in others for source in _sources_in(other)]
    if not sources:
        raise TypeError(
            "adopt_state needs at least one optimizer to copy the state from. Call "
            "adopt_state(new_optimizer, old_optimizer)."
        )
    if any(source is child for source in sources for child in children):
        raise ValueError(
            "An optimizer cannot adopt its own state. Pass the optimizer that receives the state first, and "
            "only once: adopt_state(new_optimizer, old_optimizer)."
        )

    for runtime in runtimes:
        runtime.settle_groups()
    have_state = any(_has_state(source) for source in sources)
    held, notes = _by_parameter(sources), _Notes(list)
    groups = _groups_to_fill([runtime.run for runtime in runtimes], held)
    _check_overlap(groups, held, notes)
    runs = [source._runtime.run for source in sources if isinstance(source, FusedOptimizer)]
    checkpoints = [_checkpoint(*pair, held, runs, notes) for pair in zip(runtimes, groups)]
    with loading.all_or_nothing(runtimes):
        for child, checkpoint in zip(children, checkpoints):
            loading.load(child, child._runtime, checkpoint, keep_options=True, may_alias=False)
        if not have_state:
            warn("The other optimizers have no state to adopt. Load their checkpoints into them first.")
        for note, names in notes.items():
            warn(note.format(first_of(names)))


def _sources_in(other: Any) -> list[Optimizer]:
    source = unwrapped(other)
    if isinstance(source, MultiOptimizer):
        return [one for child in source.optimizers_dict.values() for one in _sources_in(child)]
    if not isinstance(source, Optimizer):
        raise TypeError(
            f"adopt_state takes optimizer objects, but got a {type(source).__name__}. Load a checkpoint into "
            "the kind of optimizer that saved it, and pass that optimizer."
        )
    # Equal keys prove nothing: SGD's momentum_buffer is a sum, and Muon's is an average.
    is_known = isinstance(source, FusedOptimizer | torch.optim.Adam | torch.optim.Muon)
    if not (is_known or bitsandbytes.is_its_adamw(source)):
        raise TypeError(
            f"adopt_state cannot read the state of {type(source).__module__}.{type(source).__name__}. It "
            "reads fused_optim's optimizers, torch's Adam, AdamW and Muon, and bitsandbytes' Adam and AdamW."
        )
    return [source]


def _has_state(source: Optimizer) -> bool:
    """Returns whether it has any entry, without making ours allocate theirs."""
    state = source._runtime.run.store.entries if isinstance(source, FusedOptimizer) else source.state
    return any(state.values())


def _by_parameter(sources: Sequence[Optimizer]) -> dict[int, _Held]:
    """Returns the sources' state by each parameter's id."""
    found: dict[int, _Held] = {}
    for source in sources:
        for param, held in _of_ours(source._runtime) if isinstance(source, FusedOptimizer) else _of(source):
            if found.setdefault(id(param), held) is not held:
                raise ValueError(
                    f"{held.name} is in two of the other optimizers, so adopt_state cannot tell which state "
                    "to copy. Pass only one of the two."
                )
    return found


def _of_ours(runtime: Runtime) -> Iterator[tuple[Tensor, _Held]]:
    runtime.refuse_inside_block("adopt_state")
    run, groups = runtime.run, runtime.settle_groups()
    state = saving.state_dict(runtime)["state"] if run.store.entries else {}
    for place, (param, name, index) in enumerate(list_params(groups)):
        algorithm = algorithm_of(groups[index], run.algorithms)
        yield param, _Held(name, state.get(place, {}), algorithm, algorithm.slots_for(groups[index]), run)


def _of(source: Optimizer) -> Iterator[tuple[Tensor, _Held]]:
    algorithm = MuonAlgorithm if isinstance(source, torch.optim.Muon) else AdamWAlgorithm
    for param, name, index in list_params(source.param_groups):
        if bitsandbytes.is_its_entry(entry := source.state.get(param, {})):
            with error_context(name):
                entry = bitsandbytes.torchs_entry(entry)
        slots = algorithm.slots_for({"amsgrad": source.param_groups[index].get("amsgrad")})
        yield param, _Held(name, entry, algorithm, slots, None)


def _groups_to_fill(runs: Sequence[RunState], held: dict[int, _Held]) -> list[list[Group]]:
    """Returns each run's groups, and one more for each frozen parameter that a source has trained."""
    found = []
    for run, names in late_params.divide_absent(runs, ()).items():
        groups, absent, info = list(run.groups), run.absent(), run.model_info
        for name in names:
            assert info
            has_state = id(absent[name]) in held and held[id(absent[name])].entry
            if has_state and info.left_out[name].joins_when_trainable:
                options = info.home_of(info.options_of(name), run.groups) or info.options_of(name)
                groups.append(run.defaults | options | {"params": [absent[name]], "param_names": [name]})
        found.append(groups)
    return found


def _check_overlap(groups: Sequence[list[Group]], held: dict[int, _Held], notes: _Notes) -> None:
    ours = {id(param): name for own in groups for param, name, _ in list_params(own)}
    if ours and ours.keys().isdisjoint(held):
        raise ValueError(
            f"None of this optimizer's parameters, such as {next(iter(ours.values()))}, is in the other "
            "optimizers. Build them all on the same model object, after any sharding."
        )
    for key, one in held.items():
        if one.entry and key not in ours:
            notes[_NOT_HELD].append(one.name)


def _checkpoint(
    runtime: Runtime, groups: list[Group], held: dict[int, _Held], runs: Sequence[RunState], notes: _Notes
) -> dict[str, Any]:
    """Returns a state dict that has these groups, and the sources' entries."""
    run, own = runtime.run, {id(param): one.entry for param, one in _of_ours(runtime)}
    saved: list[Group] = [without_lists(group) | {"params": []} for group in groups]
    state, scalings, givers = {}, {}, [run]
    for place, (param, name, index) in enumerate(list_params(groups)):
        saved[index]["params"].append(place)
        source = held.get(id(param))
        if source and source.entry:
            algorithm = algorithm_of(groups[index], run.algorithms)
            with error_context(name):
                state[place] = _fitted(source._replace(name=name), algorithm, groups[index], notes)
        elif own.get(id(param)):
            state[place] = own[id(param)]
        elif not source and param.requires_grad:
            notes[_NO_SOURCE].append(name)
        giver = source.run if source and source.run else run
        givers.append(giver)
        if param in giver.store.scalings:
            scalings[name] = giver.store.scalings[param]

    metadata = _counters([run, *runs], set(givers))._replace(scalings=scalings)
    for group, live in zip(saved, groups):
        group.pop("initial_lr", None)  # or the load would work out the lr anew
        if "param_names" in live:
            group["param_names"] = live["param_names"]
        metadata.stamp(group)
    return {"state": state, "param_groups": saved}


def _counters(runs: Sequence[RunState], givers: set[RunState]) -> GroupMetadata:
    """Returns the largest of each count. Rounding noise goes on from the runs that had these parameters."""
    plain = [run.to_plain() for run in runs]
    clocks = [int(run.store.rng_counter) for run in givers if run.store.rng_counter is not None]
    return GroupMetadata(
        skipped_steps=max(one["skipped_steps"] for one in plain),
        recent_norms=max((one["recent_norms"] for one in reversed(plain)), key=len),
        clock=max(clocks, default=None),
    )


def _fitted(source: _Held, algorithm: type[Algorithm], group: Group, notes: _Notes) -> Entry:
    """Returns the part of an entry that this group can use."""
    entry, slots = dict(source.entry), algorithm.slots_for(group)
    unused = [slot.key for slot in source.slots if slot not in slots and slot.key in entry]
    if not _share_moments(source.algorithm, algorithm):
        # The load starts the moments again, and says so.
        kept = {key: entry[key] for key in (MASTER_KEY, AVERAGE.key) if key in entry and key not in unused}
        return kept | {"step": entry.get("step", 0)}
    for slot in slots:
        if not slot.is_optional and slot.only_with and slot.key not in entry:
            raise ValueError(
                f"{slot.only_with}=True needs {slot.key}, which the other optimizer does not have. Adopt the "
                f"state without {slot.only_with}."
            )
    for key in unused:
        notes[_OPTION_IS_OFF.replace("KEY", key)].append(source.name)
        del entry[key]
    return entry


def _share_moments(first: type[Algorithm], second: type[Algorithm]) -> bool:
    """As in a load, the moments' names decide. So NorMuon takes Muon's, and Lion does not take AdamW's."""

    def moments(algorithm: type[Algorithm]) -> set[Any]:
        return {slot.key for slot in algorithm.STATE if not (slot.is_optional or slot.only_with)}

    return moments(first) == moments(second)
