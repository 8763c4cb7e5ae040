"""Makes the parameters' state."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from fused_optim_kernels.introspection import warn

from ..algorithms.selection import Choices, algorithm_of
from ..algorithms.slots import AVERAGE, StateSlot
from ..common.errors import first_of
from ..common.param_groups import Group, param_name
from ..tensors import dtensor
from ..tensors.gradients import gradient_of
from . import offload
from .formats import MASTER_KEY, Entry, scales_key
from .precision import Precision, optional_formats


def step_count(entry: Mapping[str, Any], device: torch.device) -> Tensor:
    step = dtensor.local(entry.get("step"))
    if isinstance(step, Tensor):
        return step.detach().to(device, torch.float32).reshape(())
    return torch.full((), float(step or 0), dtype=torch.float32, device=device)


def _blank_entry(template: Tensor, slots: tuple[StateSlot, ...], precision: Precision) -> Entry:
    entry = {"step": step_count({}, dtensor.local(template).device)}
    for format in precision.formats(slots, template):
        entry |= format.allocate(template)
    return entry


def _is_blank(entry: Entry) -> bool:
    # Neither a copy of a weight that has had no update nor the scales of zeros hold anything.
    derived = {MASTER_KEY, AVERAGE.key, *map(scales_key, entry)}
    values = (dtensor.local(value) for key, value in entry.items() if key not in derived)
    return all(isinstance(value, Tensor) and (value.is_meta or not value.any()) for value in values)


def _carry_master(old: Entry, new: Entry) -> None:
    """`scale_weight_` may have left more in a master than its weight shows, before the model was moved."""
    was, now = old.get(MASTER_KEY), new.get(MASTER_KEY)
    if was is None or now is None or (was.shape, was.dtype) != (now.shape, now.dtype):
        return
    if not (was.is_meta or now.is_meta) and dtensor.is_whole(was):
        dtensor.local(now).copy_(dtensor.part_for(now, was))


class StateStore:
    """The state of all trainable parameters, which is made together when it is first read or stepped.

    Checkpoint loaders fill in what a fresh optimizer shows them, so even a read must make it. Yet a
    read must change nothing, and the model may be moved, cast or sharded after it. So an entry is
    provisional until its first update, and is made again if its parameter has changed by then.

    Attributes:
        clock: The steps taken, by which rounding noise is drawn. Unlike a step count, it is never reset and
            goes on past 2²⁴. While it is `None`, the next step starts it at `first_rng_counter`.
        homes: While the state is offloaded, the device that each parameter's was on.
    """

    def __init__(
        self,
        choices: Choices,
        template: Callable[[Tensor, str], Tensor],
        is_undecayed: Callable[[Tensor, str], bool],
        precision: Precision,
    ) -> None:
        """Both functions take a parameter and its name. `template` gives a tensor sharded as its moments."""
        self.is_undecayed = is_undecayed
        self.choices, self.template, self.precision = choices, template, precision
        self.every_slot = tuple(slot for algorithm in choices for slot in algorithm.STATE)
        self._keys = {
            MASTER_KEY,
            *(key for slot in self.every_slot for key in (slot.key, scales_key(slot.key))),
        }
        self.entries: MutableMapping[Tensor, Entry] = defaultdict(dict)
        self.provisional: dict[Tensor, tuple[Any, ...]] = {}
        # The optional slots that we have filled. A user's own key may have the same name as one.
        self._filled: dict[Tensor, dict[str, StateSlot]] = {}
        self._unused: dict[Tensor, set[str]] = {}
        self.rng_counter: Tensor | None = None
        self.homes: dict[Tensor, torch.device] | None = None
        self.is_just_loaded = False  # and the load has said which masters are missing

    def _slots_for(self, group: Group) -> tuple[StateSlot, ...]:
        return algorithm_of(group, self.choices).slots_for(group)

    def complete(self, groups: Iterable[Group]) -> None:
        listed, remade = set(), []
        for group_index, group in enumerate(groups):
            slots = self._slots_for(group)
            has_optional = any(slot.is_optional for slot in slots)
            for index, param in enumerate(group["params"]):
                listed.add(id(param))
                if not is_lazy(param):
                    self._complete_one(param, name := param_name(group, group_index, index), slots)
                    remade += [name] * self._add_master(param, name)
                    if has_optional or (self._filled and param in self._filled):
                        self._add_optional(param, name, slots)
                    self.keep_offloaded(param, self.entries.get(param))
        if remade and not self.is_just_loaded:
            warn(f"{first_of(remade)} has state but no master weight, which now starts from the weight.")
        self.is_just_loaded = False
        # Accelerate reads the state, and then swaps the groups' parameters for sharded ones.
        for param in [param for param in self.provisional if id(param) not in listed]:
            del self.provisional[param]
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
            if self.provisional.get(param, made_for) == made_for or not _is_blank(entry):
                return
        elif not param.requires_grad and gradient_of(param) is None:
            return
        with torch.inference_mode(False):
            self.entries[param] = _blank_entry(self.template(param, name), slots, self.precision)
            _carry_master(entry or {}, self.entries[param])
        self.provisional[param] = made_for

    def _add_master(self, param: Tensor, name: str) -> bool:
        """The model may have been cast to 16 bits since its state was made."""
        master, entry = self.precision.master(param.dtype), self.entries.get(param)
        if master is None or not entry or MASTER_KEY in entry:
            return False
        with torch.inference_mode(False):
            entry |= master.allocate(self.template(param, name))
        return True

    @torch.inference_mode(False)
    def _add_optional(self, param: Tensor, name: str, slots: tuple[StateSlot, ...]) -> None:
        """An average starts as the weight that the first update finds, which may have been loaded since."""
        if not (entry := self.entries.get(param)):
            return
        template = self.template(param, name)
        weight, average = dtensor.local(template).detach(), dtensor.local(entry.get(AVERAGE.key))
        filled, wanted = self._filled.get(param, {}), {slot.key: slot for slot in slots if slot.is_optional}
        formats = optional_formats(slots, template)
        self._filled[param], self._unused[param] = filled | wanted, filled.keys() - {f.key for f in formats}
        for format in formats:
            if format.key not in entry or filled.get(format.key, wanted[format.key]) != wanted[format.key]:
                entry |= format.allocate(template)
        is_there = isinstance(average, Tensor) and average.shape == weight.shape and not weight.is_meta
        if (
            is_there
            and param in self.provisional
            and weight.untyped_storage().nbytes()
            and not entry.get("step")
        ):
            average.copy_(weight)

    def note_loaded(self, groups: Sequence[Group]) -> None:
        """The entries now fit these groups, whatever the last ones were."""
        self._filled, self._unused, self.is_just_loaded = {}, {}, True
        for group in groups:
            if optional := {slot.key: slot for slot in self._slots_for(group) if slot.is_optional}:
                self._filled |= {param: dict(optional) for param in group["params"]}

    def preview(self, param: Tensor, name: str, group: Group) -> Entry:
        """A parameter's entry, or one on the meta device that has the sizes it will have."""
        if (entry := self.entries.get(param)) or not param.requires_grad:
            return entry or {}
        sizes = dtensor.local(self.template(param, name)).detach().to("meta")
        return _blank_entry(sizes, self._slots_for(group), self.precision)

    def confirm(self, params: Sequence[tuple[str, Tensor]]) -> None:
        """These parameters are being updated, which leaves behind the master of one that is now wide."""
        for _, param in params:
            self.provisional.pop(param, None)
        for param in (param for _, param in params if self._unused and param in self._unused):
            for key in self._unused.pop(param):  # or it would be stale if its option came back
                self.entries[param].pop(key, None)
                del self._filled[param][key]
        if self.precision.has_masters:
            wide = ((name, self.entries[p]) for name, p in params if not self.precision.master(p.dtype))
            if stale := [(name, entry) for name, entry in wide if MASTER_KEY in entry]:
                names = [name for name, _ in stale]
                warn(f"{first_of(names)} is no longer in 16 bits, so its master is dropped.")
                for _, entry in stale:
                    del entry[MASTER_KEY]

    def _places(self, param: Tensor, entry: Entry) -> Iterator[offload.StateTensor]:
        """A user's own keys stay where they are."""
        assert self.homes is not None
        for key, value in entry.items():
            if key in self._keys and isinstance(value, Tensor):
                if not offload.is_on_host(values := dtensor.local(value)):
                    self.homes[param] = values.device
                yield offload.StateTensor(entry, key, self.homes.get(param) or dtensor.local(param).device)

    def _all_places(self) -> list[offload.StateTensor]:
        entries = ((param, entry) for param, entry in self.entries.items() if isinstance(param, Tensor))
        return [place for param, entry in entries for place in self._places(param, entry)]

    @torch.inference_mode(False)
    def offload(self) -> None:
        before, self.homes = self.homes, self.homes or {}
        try:
            offload.to_host(self._all_places())
        except Exception:
            self.homes = before
            raise

    @torch.inference_mode(False)
    def keep_offloaded(self, param: Tensor, entry: Entry | None) -> None:
        """State that is made or loaded meanwhile passes through the device, one parameter's at a time."""
        if self.homes is not None and entry:
            offload.to_host(list(self._places(param, entry)))

    @torch.inference_mode(False)
    def reload(self) -> None:
        if self.homes is not None:
            offload.to_devices(self._all_places())
            self.homes = None
