"""This loads a distributed checkpoint by what it holds, and not by what the optimizer has."""

import itertools
import os
from typing import Any

from torch.optim import Optimizer

from .common.param_groups import Group, list_params
from .engine import loading
from .multi import MultiOptimizer, ours_in
from .optimizer import FusedOptimizer
from .state import flat_checkpoint
from .state.folder import Folder, Owner
from .state.matching import is_by_name, pair_up, plain_name


def load_checkpoint(
    optimizer: Optimizer,
    checkpoint_id: str | os.PathLike[str],
    *,
    key: str | None = None,
    keep_options: bool = False,
) -> None:
    """Loads an optimizer's state from a folder that `torch.distributed.checkpoint` wrote.

    `dcp.load` reads only the keys that the new optimizer already has. This function reads the keys that were
    saved, so it also works after the rules, the routing, the precision or the set of trainable parameters has
    changed. The checkpoint can be nested or flat. Each rank reads its own shards, without a collective. The
    function runs the same checks, and gives the same warnings, as `load_state_dict`. If it raises, nothing is
    changed.

    Args:
        optimizer: An `AdamW`, `Muon` or `MultiOptimizer`. To load a flat checkpoint, the optimizer must know
            its parameters' names.
        checkpoint_id: The path of the checkpoint's folder.
        key: The optimizer's key in the saved dict, such as `"app.optim"`. It is needed only if the checkpoint
            holds several optimizers.
        keep_options: If true, only the state is loaded, and the optimizer keeps its groups and options.

    Examples:
        >>> import tempfile
        >>> import torch.distributed.checkpoint as dcp
        >>> from torch import nn
        >>> from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
        >>> from fused_optim import AdamW, load_checkpoint
        >>> model = nn.Linear(8, 4)
        >>> saved, resumed = AdamW(model), AdamW(model)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = dcp.save({"optimizer": get_optimizer_state_dict(model, saved)}, checkpoint_id=folder)
        ...     load_checkpoint(resumed, folder)
    """
    target = ours_in(optimizer)
    runtimes = target._all_runtimes("load_checkpoint")
    folder = Folder(checkpoint_id, key)
    is_nested = isinstance(target, FusedOptimizer) and not folder.is_flat
    names = _names_of(target, is_nested)
    groups = folder.read_groups()
    saved_names = [name for group in groups for name in _names_in(group)]
    candidates: list[tuple[str, Owner]] = []
    for run, own_names in zip((runtime.run for runtime in runtimes), names):
        listed = zip(own_names, list_params(run.groups))
        candidates += [(name, (run.store, param, own)) for name, (param, own, _) in listed]
        absent = run.absent()
        candidates += [(name, (run.store, absent[name], name)) for name in saved_names if name in absent]
    places = pair_up([name for name, _ in candidates], saved_names, may_rename=is_nested)
    owners = {place: owner for place, (_, owner) in zip(places, candidates) if place is not None}
    nested = _read(folder, groups, owners)

    if isinstance(target, MultiOptimizer):
        target._load(flat_checkpoint.flatten(nested, saved_names), keep_options, may_alias=True)
        return
    if folder.is_flat:
        prefixes = flat_checkpoint.by_prefix(flat_checkpoint.flatten(nested, saved_names))
        nested = loading.own_part(runtimes[0].run, prefixes, names[0], keep_options)
    target._load(nested, keep_options, may_alias=True)


def _names_of(target: FusedOptimizer | MultiOptimizer, is_nested: bool) -> list[list[str]]:
    """Returns the names by which a checkpoint knows each optimizer's parameters."""
    if isinstance(target, MultiOptimizer):
        return list(target._names().values())
    if not (is_nested or all("param_names" in group for group in target.param_groups if group["params"])):
        raise ValueError(
            "This checkpoint is flat, which means that it is keyed by parameter names. Build the optimizer "
            "from a model or named_parameters(), so that it knows those names."
        )
    return [[plain_name(name) for _, name, _ in list_params(target._runtime.run.groups)]]


def _names_in(group: Group) -> list[str]:
    return list(map(plain_name, group.get("param_names") or group["params"]))


def _read(folder: Folder, groups: list[Group], owners: dict[int, Owner]) -> dict[str, Any]:
    """Returns the folder as a nested state dict, with the entries at the places that have an owner."""
    keys, places = [str(key) for group in groups for key in group["params"]], itertools.count()
    state = folder.read_state({keys[place]: owner for place, owner in owners.items()})
    is_named = is_by_name(groups) or any("param_names" in group for group in groups if group["params"])
    numbered = []
    for group in groups:
        names = {"param_names": _names_in(group)} if is_named else {}
        numbered.append(group | names | {"params": [next(places) for _ in group["params"]]})
    return {"state": {i: state[key] for i, key in enumerate(keys) if key in state}, "param_groups": numbered}
