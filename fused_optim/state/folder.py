"""This reads one optimizer's keys from a folder that `torch.distributed.checkpoint` wrote."""

import os
import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..algorithms.slots import AVERAGE
from ..common import torch_private, validate
from ..tensors import dtensor
from ..types import Group
from . import flat_checkpoint
from .formats import MASTER_KEY
from .store import StateStore

Owner = tuple[StateStore, Tensor, str]
"""This is the store, the parameter and the name that an entry is read for."""


class Folder:
    """This is one optimizer's part of a distributed checkpoint, which is nested or flat."""

    def __init__(self, checkpoint_id: str | os.PathLike[str], key: str | None):
        self._id, self._metadata = checkpoint_id, _read_metadata(checkpoint_id)
        items = self._metadata.state_dict_metadata
        matches = (re.fullmatch(r"(?:(.*?)\.)?param_groups\..+\.lr", name) for name in items)
        keys = sorted({match[1] or "" for match in matches if match})
        if not keys:
            raise ValueError(f"{checkpoint_id} holds no optimizer.")
        key = keys[0] if key is None and len(keys) == 1 else validate.choice("key", key, keys)
        self._prefix = key and f"{key}."
        own = [name for name in items if name.startswith(self._prefix)]
        self._items: dict[str, Any] = {name.removeprefix(self._prefix): items[name] for name in own}
        self.is_flat = "param_groups.0.params" not in self._items

    def _read(self, templates: Mapping[str, Any]) -> dict[str, Any]:
        import torch.distributed.checkpoint as dcp

        found = {self._prefix + name: template for name, template in templates.items()}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            try:
                dcp.load(found, checkpoint_id=self._id, no_dist=True)  # type: ignore[attr-defined]
            except dcp.CheckpointException as wrapper:  # type: ignore[attr-defined]
                error, _ = next(iter(wrapper.failures.values()))
                if not isinstance(error, Exception) or isinstance(
                    error, MemoryError | torch.OutOfMemoryError
                ):
                    raise error from None
                cause = self._incomplete_file() or f"{type(error).__name__}: {error}"
                raise ValueError(f"The checkpoint in {self._id} is damaged: {cause}") from error
        return {name: found[self._prefix + name] for name in templates}

    def _incomplete_file(self) -> str | None:
        """Says which file is missing or shorter than the metadata needs, if one is."""
        for item in self._metadata.storage_data.values():
            path = os.path.join(self._id, item.relative_path)
            if not os.path.exists(path):
                return f"{item.relative_path} is missing."
            if (size := os.path.getsize(path)) < item.offset + item.length:
                return f"{item.relative_path} is truncated, at {size} bytes."
        return None

    def _blank(self, name: str) -> Tensor | None:
        item = self._items[name]
        is_tensor = hasattr(item, "size")
        return torch.empty(item.size, dtype=item.properties.dtype, device="cpu") if is_tensor else None

    def read_groups(self) -> list[Group]:
        """Returns the saved groups, whose `"params"` are keys for `read_state`. A flat one has one key."""
        names = [name for name in self._items if name.startswith("param_groups.")]
        values = {n.partition(".")[2]: v for n, v in self._read({n: self._blank(n) for n in names}).items()}
        if self.is_flat:
            by_name = flat_checkpoint.by_prefix(values).items()
            return [group | {"params": [name], "param_names": [name]} for name, group in by_name]
        groups: dict[str, Group] = {}
        for name, value in values.items():
            _put(groups, name.split("."), value)
        return [groups[str(index)] for index in range(len(groups))]

    def read_state(self, owners: Mapping[str, Owner]) -> dict[str, Any]:
        """Reads this rank's shards of the entries with these keys."""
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

    def _template(self, name: str, key: str, store: StateStore, param: Tensor, own: str) -> Tensor | None:
        item = self._items[name]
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


def _read_metadata(folder: str | os.PathLike[str]) -> Any:
    from torch.distributed.checkpoint.filesystem import FileSystemReader  # importing it takes a second

    if not isinstance(folder, str | os.PathLike):
        hint = " Give a state dict to load_state_dict." if isinstance(folder, Mapping) else ""
        raise TypeError(f"checkpoint_id must be a folder's path, but is a {type(folder).__name__}.{hint}")
    if os.path.isfile(folder):
        raise ValueError(
            f"{folder} is a file, and not a distributed checkpoint's folder. If torch.save wrote it, call "
            "load_state_dict(torch.load(...))."
        )
    try:
        return FileSystemReader(folder).read_metadata()
    except FileNotFoundError:
        problem = "has no .metadata: its save did not finish, or it is not a distributed checkpoint"
        raise FileNotFoundError(
            f"{folder} {problem if os.path.isdir(folder) else 'does not exist'}."
        ) from None
    except (OSError, ImportError):
        raise
    except Exception as error:  # unpickling damaged bytes can raise anything
        raise ValueError(
            f"The checkpoint in {folder} is damaged: its .metadata is truncated or corrupt."
        ) from error


def _put(tree: dict[str, Any], path: list[str], value: Any) -> None:
    for key in path[:-1]:
        tree = tree.setdefault(key, {})
    tree[path[-1]] = value
