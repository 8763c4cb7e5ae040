"""Making and checking a parameter's state."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, MutableMapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from fused_optim_kernels.int8_formats import BLOCK

from ..common.param_groups import Group, param_name
from ..tensors import dtensor
from ..tensors.gradients import gradient_of
from .precision import MASTER_KEY, Precision, scales_key

Entry = dict[str, Any]


def why_unfit(entry: Mapping[str, Any], param: Tensor, keys: Collection[str]) -> str | None:
    """What is wrong with the shapes and the step count of a saved or live entry."""
    for key in keys:
        if key not in entry:
            return f"state has {sorted(entry)}, but its group's options need {key}."
        moment = entry[key]
        if not isinstance(moment, Tensor):
            return f"{key} must be a tensor, but is {moment!r}."
        if moment.shape != param.shape:
            return f"{key} has shape {tuple(moment.shape)}, but the parameter has {tuple(param.shape)}."
    step = dtensor.local(entry.get("step"))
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
    step = dtensor.local(entry.get("step"))
    if isinstance(step, Tensor):
        return step.detach().to(device, torch.float32).reshape(())
    return torch.full((), float(step or 0), dtype=torch.float32, device=device)


def block_count(template: Tensor) -> int:
    return int(-(-dtensor.local(template).numel() // BLOCK))


def blank_moment(key: str, template: Tensor, precision: Precision) -> Entry:
    if not precision.is_coded:
        return {key: torch.zeros_like(template, dtype=precision.moment_dtype(template))}
    # Blocks follow the logical order, so they are the same under any memory format.
    codes = torch.zeros_like(template, dtype=torch.int8, memory_format=torch.contiguous_format)
    return {
        key: codes,
        scales_key(key): dtensor.local(codes).new_zeros(block_count(codes), dtype=torch.uint8),
    }


def _first_master(template: Tensor, precision: Precision) -> Entry:
    if not (dtype := precision.master_dtype(template)):
        return {}
    master = torch.zeros_like(template, dtype=dtype)
    if dtype.is_floating_point:
        dtensor.local(master).copy_(dtensor.local(template).detach())
    return {MASTER_KEY: master}


def _blank_entry(template: Tensor, keys: Collection[str], precision: Precision) -> Entry:
    entry = {"step": step_count({}, dtensor.local(template).device)}
    for key in keys:
        entry |= blank_moment(key, template, precision)
    return entry | _first_master(template, precision)


def _is_blank(entry: Entry) -> bool:
    # Neither a master that has had no update nor the scales of zeros hold anything.
    derived = {MASTER_KEY, *map(scales_key, entry)}
    values = (dtensor.local(value) for key, value in entry.items() if key not in derived)
    return all(isinstance(value, Tensor) and (value.is_meta or not value.any()) for value in values)


class StateStore:
    """Makes the state of all trainable parameters together, when it is first read or stepped.

    Checkpoint loaders fill in what a fresh optimizer shows them, so even a read must make it. Yet a
    read must change nothing, and the model may be moved, cast or sharded after it. So an entry is
    provisional until its first update, and is made again if its parameter has changed by then.
    """

    def __init__(
        self,
        keys_of: Callable[[Group], Collection[str]],
        template: Callable[[Tensor, str], Tensor],
        precision: Precision,
    ) -> None:
        """`template` gives, for a parameter and its name, a tensor that is sharded as its moments are."""
        self._keys_of, self.template, self.precision = keys_of, template, precision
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
            dtensor.local(param).device,
            getattr(param, "placements", None),
            keys,
        )
        if entry := self.entries.get(param):
            if self._provisional.get(param, made_for) == made_for or not _is_blank(entry):
                self._fit_master(param, name, entry)
                return
        elif not param.requires_grad and gradient_of(param) is None:
            return
        with torch.inference_mode(False):
            self.entries[param] = _blank_entry(self.template(param, name), keys, self.precision)
        self._provisional[param] = made_for

    def _fit_master(self, param: Tensor, name: str, entry: Entry) -> None:
        """A checkpoint may have had none, and the model may have been cast."""
        if self.precision.master_dtype(param) is None:
            if self.precision.master_weights:
                entry.pop(MASTER_KEY, None)
        elif MASTER_KEY not in entry:
            with torch.inference_mode(False):
                entry |= _first_master(self.template(param, name), self.precision)

    def preview(self, param: Tensor, name: str, group: Group) -> Entry:
        """A parameter's entry, or one on the meta device that has the sizes it will have."""
        if (entry := self.entries.get(param)) or not param.requires_grad:
            return entry or {}
        sizes = dtensor.local(self.template(param, name)).detach().to("meta")
        return _blank_entry(sizes, self._keys_of(group), self.precision)

    def confirm(self, params: Iterable[Tensor]) -> None:
        """These parameters are being updated."""
        for param in params:
            self._provisional.pop(param, None)
