"""Makes the parameters' state."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ..algorithms.base import StateSlot
from ..algorithms.selection import Choices, algorithm_of
from ..common.param_groups import Group, param_name
from ..tensors import dtensor
from ..tensors.gradients import gradient_of
from .formats import MASTER_KEY, Entry, scales_key
from .precision import Precision


def step_count(entry: Mapping[str, Any], device: torch.device) -> Tensor:
    step = dtensor.local(entry.get("step"))
    if isinstance(step, Tensor):
        return step.detach().to(device, torch.float32).reshape(())
    return torch.full((), float(step or 0), dtype=torch.float32, device=device)


def _blank_entry(template: Tensor, slots: tuple[StateSlot, ...], precision: Precision) -> Entry:
    entry = {"step": step_count({}, dtensor.local(template).device)}
    for format in precision.formats(slots, template.dtype):
        entry |= format.allocate(template)
    return entry


def _is_blank(entry: Entry) -> bool:
    # Neither a master that has had no update nor the scales of zeros hold anything.
    derived = {MASTER_KEY, *map(scales_key, entry)}
    values = (dtensor.local(value) for key, value in entry.items() if key not in derived)
    return all(isinstance(value, Tensor) and (value.is_meta or not value.any()) for value in values)


class StateStore:
    """The state of all trainable parameters, which is made together when it is first read or stepped.

    Checkpoint loaders fill in what a fresh optimizer shows them, so even a read must make it. Yet a
    read must change nothing, and the model may be moved, cast or sharded after it. So an entry is
    provisional until its first update, and is made again if its parameter has changed by then.
    """

    def __init__(
        self,
        choices: Choices,
        template: Callable[[Tensor, str], Tensor],
        precision: Precision,
    ) -> None:
        """`template` gives, for a parameter and its name, a tensor that is sharded as its moments are."""
        self._choices, self.template, self.precision = choices, template, precision
        self.every_slot = tuple(slot for algorithm in choices for slot in algorithm.STATE)
        self.entries: MutableMapping[Tensor, Entry] = defaultdict(dict)
        self._provisional: dict[Tensor, tuple[Any, ...]] = {}

    def _slots_for(self, group: Group) -> tuple[StateSlot, ...]:
        return algorithm_of(group, self._choices).slots_for(group)

    def complete(self, groups: Iterable[Group]) -> None:
        listed = set()
        for group_index, group in enumerate(groups):
            slots = self._slots_for(group)
            for index, param in enumerate(group["params"]):
                listed.add(id(param))
                if not is_lazy(param):
                    self._complete_one(param, param_name(group, group_index, index), slots)
        # Accelerate reads the state, and then swaps the groups' parameters for sharded ones.
        for param in [param for param in self._provisional if id(param) not in listed]:
            del self._provisional[param]
            if _is_blank(self.entries.get(param, {})):
                self.entries.pop(param, None)

    def _complete_one(self, param: Tensor, name: str, slots: tuple[StateSlot, ...]) -> None:
        made_for = (
            param.shape,
            param.dtype,
            dtensor.local(param).device,
            getattr(param, "placements", None),
            slots,
        )
        if entry := self.entries.get(param):
            if self._provisional.get(param, made_for) == made_for or not _is_blank(entry):
                self._fit_master(param, name, entry)
                return
        elif not param.requires_grad and gradient_of(param) is None:
            return
        with torch.inference_mode(False):
            self.entries[param] = _blank_entry(self.template(param, name), slots, self.precision)
        self._provisional[param] = made_for

    def _fit_master(self, param: Tensor, name: str, entry: Entry) -> None:
        """A checkpoint may have had none, and the model may have been cast."""
        if (master := self.precision.master(param.dtype)) is None:
            if self.precision.master_weights:
                entry.pop(MASTER_KEY, None)
        elif MASTER_KEY not in entry:
            with torch.inference_mode(False):
                entry |= master.allocate(self.template(param, name))

    def preview(self, param: Tensor, name: str, group: Group) -> Entry:
        """A parameter's entry, or one on the meta device that has the sizes it will have."""
        if (entry := self.entries.get(param)) or not param.requires_grad:
            return entry or {}
        sizes = dtensor.local(self.template(param, name)).detach().to("meta")
        return _blank_entry(sizes, self._slots_for(group), self.precision)

    def confirm(self, params: Iterable[Tensor]) -> None:
        """These parameters are being updated."""
        for param in params:
            self._provisional.pop(param, None)
