"""Loads an optimizer from a distributed checkpoint by what that holds, and not by what the optimizer has."""

import os
import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .algorithms.slots import AVERAGE
from .common import torch_private, validate
from .common.param_groups import Group, list_params, unwrapped
from .loading import load_together
from .multi import MultiOptimizer
from .optimizer import FusedOptimizer
from .state import flat_checkpoint
from .state.formats import MASTER_KEY
from .state.matching import plain_name
from .state.overwritten import warn_of_overwritten
from .tensors import dtensor


def load_checkpoint(
    optimizer: Optimizer,
    checkpoint_id: str | os.PathLike[str],
    *,
    key: str | None = None,
    keep_options: bool = False,
) -> None:
    """Loads an optimizer from a folder that `torch.distributed.checkpoint` wrote, nested or flat.

    `dcp.load` reads the keys that the fresh optimizer has. This reads those that were saved, so it also
    works after rules, routing, precision or the trainable parameters have changed. Each rank reads its own
    shards, without a collective. It is all or nothing, and ends in `load_state_dict`'s checks and warnings.

    Args:
        optimizer: An `AdamW`, `Muon` or `MultiOptimizer`. A flat checkpoint needs its parameters' names.
        key: Where the optimizer is in what was saved, such as `"app.optim"`. Needed only among several.
        keep_options: As in `load_state_dict`.
    """
    target = unwrapped(optimizer)
    if not isinstance(target, FusedOptimizer | MultiOptimizer):
        raise TypeError(f"optimizer must be one of fused_optim's, but is {type(target).__name__}.")
    if isinstance(target, MultiOptimizer):
        target._require_ours("load_checkpoint")
    folder = _Folder(checkpoint_id, key)
    groups = folder.read_groups()
    is_nested = "params" in groups.get("0", {})
    if is_nested and isinstance(target, FusedOptimizer):
        nested = folder.read_nested(target, [groups[str(index)] for index in range(len(groups))])
        load_together([target], lambda: warn_of_overwritten(target._load(nested, keep_options, owns=True)))
        return

    stored_as = {name: name for name in groups}
    if is_nested:
        stored_as = {name: str(at) for g in groups.values() for name, at in zip(_saved_names(g), g["params"])}
        groups = {name: group for group in groups.values() for name in _saved_names(group)}
    if isinstance(target, MultiOptimizer):
        names = target._names()
        children: list[Any] = [target.optimizers_dict[child] for child in names]
    elif all("param_names" in group for group in target.param_groups if group["params"]):
        names, children = (
            {"": [plain_name(name) for _, name, _ in list_params(target.param_groups)]},
            [target],
        )
    else:
        raise ValueError(
            "This checkpoint is flat, so build the optimizer from a model or named_parameters()."
        )
    owners = {
        name: (child, *found)
        for child, own in zip(children, names.values())
        for name, found in _by_name(child, own).items()
        if name in groups
    }
    state = folder.read_state({stored_as[name]: owner for name, owner in owners.items()})
    flat = {f"param_groups.{name}.{k}": value for name in owners for k, value in groups[name].items()}
    flat |= {f"state.{name}.{k}": v for name in owners for k, v in state.get(stored_as[name], {}).items()}
    if isinstance(target, MultiOptimizer):
        target._load(flat, keep_options, owns=True)
    else:
        nested = target._unflatten(flat_checkpoint.by_prefix(flat), names[""], keep_options)
        load_together([target], lambda: warn_of_overwritten(target._load(nested, keep_options, owns=True)))


def _saved_names(group: Group) -> list[str]:
    return list(map(plain_name, group.get("param_names") or group["params"]))


def _by_name(optimizer: FusedOptimizer, names: list[str]) -> dict[str, tuple[Tensor, str]]:
    """Each parameter that it has or could have, with its own name for it."""
    groups, late = optimizer._list.groups, optimizer._list.late
    found = {name: (param, name) for name, param in (late.absent(groups) if late else {}).items()}
    return found | {name: (param, own) for name, (param, own, _) in zip(names, list_params(groups))}


class _Folder:
    """One optimizer's part of a distributed checkpoint."""

    def __init__(self, checkpoint_id: str | os.PathLike[str], key: str | None):
        from torch.distributed.checkpoint.filesystem import FileSystemReader  # importing it takes a second

        self._id = checkpoint_id
        items = FileSystemReader(checkpoint_id).read_metadata().state_dict_metadata
        matches = (re.fullmatch(r"(?:(.*?)\.)?param_groups\..+\.lr", name) for name in items)
        keys = sorted({match[1] or "" for match in matches if match})
        if not keys:
            raise ValueError(f"{checkpoint_id} holds no optimizer.")
        key = keys[0] if key is None and len(keys) == 1 else validate.choice("key", key, keys)
        self._prefix = key and f"{key}."
        self._items: dict[str, Any] = {
            name.removeprefix(self._prefix): item
            for name, item in items.items()
            if name.startswith(self._prefix)
        }

    def _read(self, templates: Mapping[str, Any]) -> dict[str, Any]:
        import torch.distributed.checkpoint as dcp

        found = {self._prefix + name: template for name, template in templates.items()}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            dcp.load(found, checkpoint_id=self._id, no_dist=True)  # type: ignore[attr-defined]
        return {name: found[self._prefix + name] for name in templates}

    def _blank(self, name: str) -> Tensor | None:
        item = self._items[name]
        return (
            torch.empty(item.size, dtype=item.properties.dtype, device="cpu")
            if hasattr(item, "size")
            else None
        )

    def read_groups(self) -> dict[str, Group]:
        """By number if it is nested, and otherwise by the parameter's name."""
        names = [name for name in self._items if name.startswith("param_groups.")]
        values = {n.partition(".")[2]: v for n, v in self._read({n: self._blank(n) for n in names}).items()}
        if "0.params" not in values:
            return flat_checkpoint.by_prefix(values)
        groups: dict[str, Group] = {}
        for name, value in values.items():
            _put(groups, name.split("."), value)
        return groups

    def read_nested(self, optimizer: FusedOptimizer, groups: list[Group]) -> dict[str, Any]:
        keys, names = [k for g in groups for k in g["params"]], [n for g in groups for n in _saved_names(g)]
        listed = list(list_params(optimizer._list.groups))
        found = _by_name(optimizer, [plain_name(name) for _, name, _ in listed])
        is_named = any("param_names" in g or isinstance(k, str) for g in groups for k in g["params"][:1])
        in_order = [(param, name) for param, name, _ in listed] if len(listed) == len(keys) else []
        owners = dict(zip(keys, in_order)) | {k: found[n] for k, n in zip(keys, names) if n in found}
        state = self.read_state({str(key): (optimizer, param, name) for key, (param, name) in owners.items()})
        places = {key: place for place, key in enumerate(keys)}
        return {
            "state": {place: state[str(key)] for key, place in places.items() if str(key) in state},
            "param_groups": [
                group
                | {"params": [places[key] for key in group["params"]]}
                | ({"param_names": _saved_names(group)} if is_named else {})
                for group in groups
            ],
        }

    def read_state(self, owners: Mapping[str, tuple[FusedOptimizer, Tensor, str]]) -> dict[str, Any]:
        """`owners` has the optimizer, the parameter and its name, by the key that it was saved under."""
        templates, paths = {}, {}
        for name in (name for name in self._items if name.startswith("state.")):
            parts = name.split(".")[1:]
            cut = next((n for n in range(len(parts) - 1, 0, -1) if ".".join(parts[:n]) in owners), 0)
            if cut:
                paths[name] = [".".join(parts[:cut]), *parts[cut:]]
                templates[name] = self._template(name, parts[-1], *owners[paths[name][0]])
        state: dict[str, Any] = {}
        for name, value in self._read(templates).items():
            _put(state, paths[name], value)
        return state

    def _template(
        self, name: str, key: str, optimizer: FusedOptimizer, param: Tensor, own: str
    ) -> Tensor | None:
        store, item = optimizer._store, self._items[name]
        # What is kept for rows or columns is small, and is read whole.
        keys = (slot.key for slot in store.every_slot if not slot.is_optional)
        is_average = key == AVERAGE.key and getattr(item, "size", None) == param.shape
        if not (is_average or key in (MASTER_KEY, *keys)) or not hasattr(item, "size"):
            return self._blank(name)
        if item.size != param.shape:
            saved, live = tuple(item.size), tuple(param.shape)
            raise ValueError(f"{own}: saved {key} has shape {saved}, but the parameter has {live}.")
        template = store.template(param, own)
        with torch.inference_mode(False):
            found = torch.empty_like(template, dtype=item.properties.dtype, requires_grad=False)
            if not dtensor.local(found).is_cuda:
                return found
            # The saved form may be larger than the live one, and the GPU need not have room for both.
            on_host = torch.empty_like(dtensor.local(found), device="cpu")
            return torch_private.with_local_tensor(found, on_host) if dtensor.is_dtensor(found) else on_host


def _put(tree: dict[str, Any], path: list[str], value: Any) -> None:
    for key in path[:-1]:
        tree = tree.setdefault(key, {})
    tree[path[-1]] = value
