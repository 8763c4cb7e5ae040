"""Making and checking a parameter's state."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, MutableMapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from . import shards
from .names import param_name
from .rule import Group

Entry = dict[str, Any]

_WIDER = {torch.float16: torch.float32, torch.complex32: torch.complex64}


def moment_dtype(param: Tensor) -> torch.dtype:
    """The parameter's, except that float16 cannot hold the square of an ordinary gradient."""
    return _WIDER.get(param.dtype, param.dtype)


def why_unfit(entry: Mapping[str, Any], param: Tensor, keys: Collection[str]) -> str | None:
    """What is wrong with the moments and step count of a saved or live entry."""
    for key in keys:
        if key not in entry:
            return f"state has {sorted(entry)}, but its group's options need {key}."
        moment = entry[key]
        if not isinstance(moment, Tensor):
            return f"{key} must be a tensor, but is {moment!r}."
        if moment.shape != param.shape:
            return f"{key} has shape {tuple(moment.shape)}, but the parameter has {tuple(param.shape)}."
        if not (moment.is_complex() if param.is_complex() else moment.is_floating_point()):
            return f"{key} has dtype {moment.dtype}, but the parameter has {param.dtype}."
    step = shards.local(entry.get("step"))
    if step is None:
        # torch's Muon keeps no count. Adam's bias correction cannot do without one.
        return "state has no step count." if "exp_avg" in keys else None
    if isinstance(step, Tensor) and step.numel() == 1 and not step.is_complex():
        if not step.is_cpu:
            return None  # reading it would mean waiting
        step = step.item()
    if not isinstance(step, Real) or not 0 <= float(step) < float("inf"):
        return f"step must be one number of at least 0, but is {step!r}."
    return None


def step_count(entry: Mapping[str, Any], device: torch.device) -> Tensor:
    step = shards.local(entry.get("step"))
    if isinstance(step, Tensor):
        return step.detach().to(device, torch.float32).reshape(())
    return torch.full((), float(step or 0), dtype=torch.float32, device=device)


def _blank_entry(param: Tensor, keys: Collection[str]) -> Entry:
    moments = {key: torch.zeros_like(param, dtype=moment_dtype(param)) for key in keys}
    return {"step": step_count({}, shards.local(param).device), **moments}


def _is_blank(entry: Entry) -> bool:
    values = map(shards.local, entry.values())
    return all(isinstance(value, Tensor) and (value.is_meta or not value.any()) for value in values)


class StateStore:
    """Makes the state of all trainable parameters together, when it is first read or stepped.

    Checkpoint loaders fill in what a fresh optimizer shows them, so even a read must make it. Yet a
    read must change nothing, and the model may be moved, cast or sharded after it. So an entry is
    provisional until its first update, and is made again if its parameter has changed by then.
    """

    def __init__(
        self, keys_of: Callable[[Group], Collection[str]], template: Callable[[Tensor, str], Tensor]
    ) -> None:
        """`template` gives, for a parameter and its name, a tensor that is sharded as its moments are."""
        self._keys_of, self.template = keys_of, template
        self.entries: MutableMapping[Tensor, Entry] = defaultdict(dict)
        self._provisional: dict[Tensor, tuple[Any, ...]] = {}

    def complete(self, groups: Iterable[Group]) -> None:
        listed = set()
        for group_index, group in enumerate(groups):
            keys = tuple(self._keys_of(group))
            for index, param in enumerate(group["params"]):
                listed.add(id(param))
                if not is_lazy(param):
                    self._complete_one(param, param_name(group, group_index, index), keys)
        # Accelerate reads the state, and then swaps the groups' parameters for sharded ones.
        for param in [param for param in self._provisional if id(param) not in listed]:
            del self._provisional[param]
            if _is_blank(self.entries.get(param, {})):
                self.entries.pop(param, None)

    def _complete_one(self, param: Tensor, name: str, keys: tuple[str, ...]) -> None:
        made_for = (
            param.shape,
            param.dtype,
            shards.local(param).device,
            getattr(param, "placements", None),
            keys,
        )
        if entry := self.entries.get(param):
            if self._provisional.get(param, made_for) == made_for or not _is_blank(entry):
                return
        elif not param.requires_grad and param.grad is None:
            return
        with torch.inference_mode(False):
            self.entries[param] = _blank_entry(self.template(param, name), keys)
        self._provisional[param] = made_for

    def preview(self, param: Tensor, name: str, group: Group) -> Entry:
        """A parameter's entry, or one on the meta device that has the sizes it will have."""
        if (entry := self.entries.get(param)) or not param.requires_grad:
            return entry or {}
        return _blank_entry(
            shards.local(self.template(param, name)).detach().to("meta"), self._keys_of(group)
        )

    def confirm(self, params: Iterable[Tensor]) -> None:
        """These parameters are being updated."""
        for param in params:
            self._provisional.pop(param, None)
