"""The store makes and holds the parameters' state."""

import functools
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import KW_ONLY, astuple, dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from fused_optim_kernels.introspection import warn
from fused_optim_kernels.streaming import Streamer, buffer_bytes

from ..algorithms.selection import Choices, algorithm_of
from ..algorithms.slots import AVERAGE, Slots
from ..common.param_groups import Group, first_of, list_params, param_name
from ..tensors import dtensor
from ..tensors.gradients import gradient_of
from . import offload
from .formats import MASTER_KEY, Entry, StateFormat, scales_key
from .precision import Precision, optional_formats

_WIDENED = (torch.bfloat16, torch.float32)


def step_count(entry: Mapping[str, Any], device: torch.device) -> Tensor:
    step = dtensor.local(entry.get("step"))
    if isinstance(step, Tensor):
        return step.detach().to(device, torch.float32).reshape(())
    return torch.full((), float(step or 0), dtype=torch.float32, device=device)


@functools.lru_cache(maxsize=256)
def _signatures(slots: Slots, only_optional: bool = False) -> dict[str, str]:
    """Returns, as plain data, what each slot's shape and meaning depend on."""
    chosen = (slot for slot in slots if slot.is_optional or not only_optional)
    return {slot.key: repr((slot.is_for_long_side, slot.view and astuple(slot.view))) for slot in chosen}


def _made_for(param: Tensor, signature: object) -> tuple[Any, ...]:
    return (
        param.shape,
        param.dtype,
        dtensor.local(param).device,
        getattr(param, "placements", None),
        signature,
    )


def _is_blank(entry: Entry) -> bool:
    # Neither a copy of a weight that has had no update nor the scales of zeros hold anything.
    derived = {MASTER_KEY, AVERAGE.key, *map(scales_key, entry)}
    values = (dtensor.local(value) for key, value in entry.items() if key not in derived)
    return all(isinstance(value, Tensor) and (value.is_meta or not value.any()) for value in values)


def _carry_master(old: Entry, new: Entry) -> None:
    """Keeps a master, in which `scale_weight_` may have left more than its weight shows."""
    was, now = old.get(MASTER_KEY), new.get(MASTER_KEY)
    if was is None or now is None or (was.shape, was.dtype) != (now.shape, now.dtype):
        return
    if not (was.is_meta or now.is_meta) and (dtensor.is_whole(was) or dtensor.same_elements(was, now)):
        dtensor.local(now).copy_(dtensor.part_for(now, was))


@dataclass(eq=False)
class StateStore:
    """This holds the state of all trainable parameters, which is made when it is first read or stepped.

    Checkpoint loaders fill in what a fresh optimizer shows them, so even a read must make it. Yet a
    read must change nothing, and the model may be moved, cast or sharded after it. So an entry is
    provisional until its first update, and is made again if its parameter has changed by then.

    Attributes:
        template: Takes a parameter and its name, and returns a tensor that is sharded as its moments are.
        streams: Whether moments, masters and averages live on the host, as `state_device="cpu"` asks.
        rng_counter: Rounding noise is drawn by this count of steps. Unlike a step count, it is never reset
            and goes on past 2²⁴. While it is `None`, the next step starts it at `first_rng_counter`.
        provisional: What each entry was made for, unless it has been found to have had an update.
        filled: The optional slots that we have filled, and for which options. Other keys are a user's.
        unstarted: The names of the parameters whose averages still follow their weights, until an update.
        starting: Those of them that a step has since had a gradient for, with their step counts before it.
            The step may have been skipped, which only the device knows.
        scalings: How often `scale_weight_` has drawn noise for each parameter since the last step.
        homes: While the state is offloaded, the device that each parameter's state was on.
        undecayed: By name or by parameter, whether the model's mark exempts it from weight decay.
    """

    choices: Choices
    precision: Precision
    template: Callable[[Tensor, str], Tensor]
    streams: bool = False
    _: KW_ONLY  # the rest are what a run remembers, and go into its plain form
    entries: MutableMapping[Tensor, Entry] = field(default_factory=lambda: defaultdict(dict))
    rng_counter: Tensor | None = None
    provisional: dict[Tensor, tuple[Any, ...]] = field(default_factory=dict)
    filled: dict[Tensor, dict[str, str]] = field(default_factory=dict)
    unstarted: dict[Tensor, str] = field(default_factory=dict)
    starting: dict[Tensor, tuple[str, Tensor]] = field(default_factory=dict)
    scalings: dict[Tensor, int] = field(default_factory=dict)
    homes: dict[Tensor, torch.device] | None = None
    undecayed: dict[Any, bool] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.every_slot = tuple(slot for algorithm in self.choices for slot in algorithm.STATE)
        self.moment_keys = {key for slot in self.every_slot for key in (slot.key, scales_key(slot.key))}
        self._unused: dict[Tensor, set[str]] = {}  # filled slots whose option is now off
        self.late: Container[str] = ()  # the names of those that may join late, and draw their noise by name
        self._stale_masters: list[tuple[str, Entry]] = []
        self.is_just_loaded = False  # and the load has said which masters are missing
        self._streamed_keys = {
            MASTER_KEY,
            *(slot.key for slot in self.every_slot if slot.operand is not None),
        }
        self._streamed_keys |= set(map(scales_key, self._streamed_keys))
        self._streamers: dict[torch.device, Streamer] = {}

    def streams_to(self, device: torch.device) -> bool:
        """Returns whether the state of this device's parameters lives on the host."""
        return self.streams and offload.has_memory_of_its_own(device)

    def is_streamed(self, format: StateFormat, template: Tensor) -> bool:
        return format.operand is not None and self.streams_to(dtensor.local(template).device)

    def placed(self, format: StateFormat, template: Tensor, *, is_filled: bool = False) -> Tensor:
        """Returns the template from which a format makes its tensors. With `is_filled`, a load fills them."""
        if not self.is_streamed(format, template):
            return template
        return offload.on_host(template, with_values=format.is_optional and not is_filled)

    def streamer(self, device: torch.device) -> Streamer:
        if device not in self._streamers:
            self._streamers[device] = Streamer(device, self._buffer_bytes())
        return self._streamers[device]

    def _buffer_bytes(self) -> int:
        entries = (entry for param, entry in self.entries.items() if isinstance(param, Tensor))
        values = (
            dtensor.local(entry[key]) for entry in entries for key in self._streamed_keys & entry.keys()
        )
        return buffer_bytes(sum(value.nbytes for value in values if isinstance(value, Tensor)))

    def wait(self) -> None:
        """Waits until streamed state is back on the host. Whatever reads or writes it calls this first."""
        for streamer in self._streamers.values():
            streamer.wait()

    def _blank_entry(self, template: Tensor, slots: Slots) -> Entry:
        entry = {"step": step_count({}, dtensor.local(template).device)}
        for format in self.precision.formats(slots, template):
            entry |= format.allocate(self.placed(format, template))
        return entry

    def is_undecayed(self, param: Tensor, name: str) -> bool:
        """Returns whether the model's mark exempts a parameter from its group's weight decay.

        It gets no group of its own, since `dcp.load` fails on a group that its checkpoint lacks.
        """
        if name in self.undecayed:
            return self.undecayed[name]
        return bool(getattr(param, "_no_weight_decay", False) or (self.undecayed and param in self.undecayed))

    def _slots_for(self, group: Group) -> Slots:
        return algorithm_of(group, self.choices).slots_for(group)

    def complete(self, groups: Iterable[Group], *, are_all: bool = True) -> None:
        """Makes whatever state is missing. Without `are_all`, the groups have only some parameters."""
        listed, remade = set(), []
        self.wait()
        for group_index, group in enumerate(groups):
            slots = self._slots_for(group)
            has_optional, signature = any(slot.is_optional for slot in slots), _signatures(slots)
            for index, param in enumerate(group["params"]):
                listed.add(id(param))
                if not is_lazy(param):
                    self._complete_one(param, name := param_name(group, group_index, index), slots, signature)
                    if self._add_master(param, name):
                        remade.append(name)
                    if has_optional or (self.filled and param in self.filled):
                        self._add_optional(param, name, slots)
                    self.keep_offloaded(param, self.entries.get(param))
        if remade and not self.is_just_loaded:
            warn(f"{first_of(remade)} has state but no master weight, which now starts from the weight.")
        self.is_just_loaded = False
        if not are_all:
            return
        self.follow_weights()
        if any(streamer.size != self._buffer_bytes() for streamer in self._streamers.values()):
            self._streamers = {}  # parameters have joined
        # A trainer may read the state, and then swap the groups' parameters for sharded ones.
        for param in [param for param in self.provisional if id(param) not in listed]:
            del self.provisional[param]
            self.unstarted.pop(param, None)
            if _is_blank(self.entries.get(param, {})):
                self.entries.pop(param, None)

    def _complete_one(self, param: Tensor, name: str, slots: Slots, signature: object) -> None:
        made_for = _made_for(param, signature)
        if entry := self.entries.get(param):
            if self.provisional.get(param, made_for) == made_for:
                return
            if not _is_blank(entry):
                del self.provisional[param]
                return
        elif not param.requires_grad and gradient_of(param) is None:
            return
        with torch.inference_mode(False):
            self.entries[param] = self._blank_entry(self.template(param, name), slots)
            _carry_master(entry or {}, self.entries[param])
        self.provisional[param] = made_for
        if AVERAGE.key in self.entries[param]:
            self.unstarted[param] = name

    def _add_master(self, param: Tensor, name: str) -> bool:
        """Adds a master if the model has been cast to 16 bits since its state was made."""
        master, entry = self.precision.master(param.dtype), self.entries.get(param)
        if master is None or not entry or MASTER_KEY in entry:
            return False
        with torch.inference_mode(False):
            entry |= master.allocate(self.placed(master, self.template(param, name)))
        return True

    @torch.inference_mode(False)
    def _add_optional(self, param: Tensor, name: str, slots: Slots) -> None:
        """Fills the optional slots. An average starts as the weight that the first update finds."""
        if not (entry := self.entries.get(param)):
            return
        template = self.template(param, name)
        filled, wanted = self.filled.get(param, {}), _signatures(slots, only_optional=True)
        formats = optional_formats(slots, template)
        self.filled[param], self._unused[param] = filled | wanted, filled.keys() - {f.key for f in formats}
        for format in formats:
            if format.key not in entry or filled.get(format.key) not in (None, "", wanted[format.key]):
                entry |= format.allocate(self.placed(format, template))
                if format.key == AVERAGE.key:
                    self.unstarted[param] = name

    def _average_and_weight(self, param: Tensor, name: str) -> tuple[Tensor, Tensor] | None:
        """Returns this rank's part of both, if both have values."""
        average = dtensor.local(self.entries.get(param, {}).get(AVERAGE.key))
        weight = dtensor.local(self.template(param, name)).detach()
        is_there = isinstance(average, Tensor) and average.shape == weight.shape and not weight.is_meta
        return (average, weight) if is_there and weight.untyped_storage().nbytes() else None

    def _copy_weight(self, param: Tensor, name: str) -> None:
        if pair := self._average_and_weight(param, name):
            self.wait()
            pair[0].copy_(pair[1])

    @torch.inference_mode(False)
    def follow_weights(self) -> None:
        """Sets each average that has had no update to its weight."""
        for param, (name, count) in self.starting.items():
            if step_count(self.entries.get(param, {}), count.device) == count:
                self.unstarted[param] = name
        self.starting = {}
        for param, name in self.unstarted.items():
            self._copy_weight(param, name)

    def follow_scaling(self, param: Tensor) -> None:
        """Gives a scaled weight to its average if the only step so far was skipped. It does not wait."""
        name, count = self.starting.get(param, ("", None))
        if count is not None and (pair := self._average_and_weight(param, name)):
            average, weight = pair
            self.wait()
            was_skipped = (step_count(self.entries[param], count.device) == count).to(average.device)
            average.copy_(torch.where(was_skipped, weight.to(average), average))

    def start_averages(self, params: Iterable[Tensor]) -> None:
        """Starts averages as the weights that this step, which has gradients for them, finds."""
        for param in params:
            self._copy_weight(param, name := self.unstarted.pop(param))
            count = step_count(self.entries[param], dtensor.local(param).device)
            self.starting[param] = name, count.clone()

    def note_loaded(self, groups: Sequence[Group], unstepped: Container[Tensor]) -> None:
        """Notes that the entries now fit these groups. The `unstepped` have a step count of 0."""
        self.filled, self._unused, self.is_just_loaded = {}, {}, True
        self.provisional, self.unstarted, self.starting = {}, {}, {}
        for param, name, index in list_params(groups):
            if (entry := self.entries.get(param)) and not is_lazy(param):
                is_new = param in unstepped
                if is_new:
                    self.provisional[param] = _made_for(param, _signatures(self._slots_for(groups[index])))
                pair = self._average_and_weight(param, name) if AVERAGE.key in entry else None
                if pair and (is_new or torch.equal(pair[0], pair[1].to(pair[0]))):
                    self.unstarted[param] = name
        for group in groups:
            # The option of a saved slot may have been turned off just before the save.
            known = {s.key: "" for s in self.every_slot if s.is_optional and s.only_with in group}
            if optional := known | _signatures(self._slots_for(group), only_optional=True):
                for param in group["params"]:
                    entry = self.entries.get(param, {})
                    self.filled[param] = {key: made for key, made in optional.items() if made or key in entry}

    def preview(self, param: Tensor, name: str, group: Group) -> Entry:
        """Returns a parameter's entry, or one on the meta device that has the sizes it will have."""
        if (entry := self.entries.get(param)) or not param.requires_grad:
            return entry or {}
        sizes = dtensor.local(self.template(param, name)).detach().to("meta")
        return self._blank_entry(sizes, self._slots_for(group))

    def drop_unused(self) -> None:
        """Drops the state that is no longer needed. It is for a step that has passed its checks."""
        while self._unused:  # an idle parameter's too, or it would be stale if its option came back
            param, keys = self._unused.popitem()
            for key in keys:
                self.entries.get(param, {}).pop(key, None)
                del self.filled[param][key]
                if key == AVERAGE.key:
                    self.unstarted.pop(param, None)
        if stale := [(name, entry) for name, entry in self._stale_masters if MASTER_KEY in entry]:
            names, entries = zip(*stale)
            warn(f"{first_of(names)} is no longer in 16 bits, so its master weight is dropped.")
            for entry in entries:
                del entry[MASTER_KEY]
        self._stale_masters = []

    @torch.inference_mode(False)
    def follow_casts(self, groups: Sequence[Group]) -> None:
        """Widens the moments of weights that are now wider, as a load does, and finds needless masters."""
        self._stale_masters = []
        moments_of = functools.cache(functools.partial(self.precision.moments, self.every_slot))
        for param, name, _ in list_params(groups):
            entry = self.entries.get(param, {})
            if MASTER_KEY in entry and self.precision.has_masters and not self.precision.master(param.dtype):
                self._stale_masters.append((name, entry))
            dtypes = {} if self.precision.state_dtype else {f.key: f.dtype for f in moments_of(param.dtype)}
            if param.dtype == torch.float64:
                dtypes |= {slot.key: param.dtype for slot in self.every_slot if slot.is_optional}
            for key, dtype in dtypes.items():
                if isinstance(value := entry.get(key), Tensor) and value.dtype in _WIDENED:
                    entry[key] = value.to(torch.promote_types(value.dtype, dtype))
            self.keep_offloaded(param, entry)

    def _places(self, param: Tensor, entry: Entry) -> Iterator[offload.StateTensor]:
        """Yields the tensors that offloading moves. A user's own keys stay where they are."""
        assert self.homes is not None
        streamed = self._streamed_keys if self.streams_to(dtensor.local(param).device) else ()
        for key, value in entry.items():
            if (
                (key in self.moment_keys or key == MASTER_KEY)
                and key not in streamed
                and isinstance(value, Tensor)
            ):
                if not offload.is_on_host(values := dtensor.local(value)):
                    self.homes[param] = values.device
                yield offload.StateTensor(entry, key, self.homes.get(param) or dtensor.local(param).device)

    def _all_places(self) -> list[offload.StateTensor]:
        entries = ((param, entry) for param, entry in self.entries.items() if isinstance(param, Tensor))
        return [place for param, entry in entries for place in self._places(param, entry)]

    @torch.inference_mode(False)
    def offload(self) -> None:
        self.wait()
        self._streamers = {}
        before, self.homes = self.homes, self.homes or {}
        try:
            offload.to_host(self._all_places())
        except Exception:
            self.homes = before
            raise

    @torch.inference_mode(False)
    def keep_offloaded(self, param: Tensor, entry: Entry | None) -> None:
        """Offloads state that was just made or loaded, so only one parameter's is ever on the device."""
        if self.homes is not None and entry:
            offload.to_host(list(self._places(param, entry)))
        if entry and self.streams_to(device := dtensor.local(param).device):
            keys = [key for key in entry if key in self._streamed_keys and isinstance(entry[key], Tensor)]
            offload.to_host([offload.StateTensor(entry, key, device) for key in keys], to_stream=True)

    @torch.inference_mode(False)
    def reload(self) -> None:
        if self.homes is not None:
            offload.to_devices(self._all_places())
            self.homes = None
