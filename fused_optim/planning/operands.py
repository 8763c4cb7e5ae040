"""This finds one device's gradients, weights and state in each step, and checks that they are as planned."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, compress
from operator import attrgetter, getitem, is_, is_not, not_
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from fused_optim_kernels.interface import STEP_WIDTH, Backend, StepScalar
from fused_optim_kernels.table import Formats, Operand, Operands, Region, Segment, sum_dtype, upload_integers

from ..algorithms.base import Algorithm, LaunchKind
from ..state.checks import unfit, why_no_count
from ..state.formats import Entry
from ..state.store import StateStore, step_count
from ..tensors import dtensor, memory
from ..tensors.layout_guard import LayoutGuard, OutOfDate
from ..tensors.memory import Layout
from ..tensors.sharding import Sharding
from ..tensors.snapshot import locals_of
from . import cuda_graphs
from .scratch import Scratch


class ParamInfo(NamedTuple):
    """This describes a parameter that a step covers."""

    param: Tensor
    name: str
    position: int  # among all the optimizer's parameters
    group: int
    algorithm: Algorithm
    sharding: Sharding
    noise_id: int


class LocalParam(NamedTuple):
    """This is all that this rank holds of a parameter, as the kernels see it."""

    info: ParamInfo
    whole: Segment
    formats: Formats
    lines: dict[str, tuple[Region, torch.dtype]]  # its state for rows, columns or matrices, by key
    device: torch.device
    backend: Backend
    scratch: Scratch
    step_scalars: Tensor  # of all the device's parameters

    @property
    def is_empty(self) -> bool:
        return 0 in self.whole.shape

    def divide(self) -> Iterable[tuple[LaunchKind, Segment]]:
        return () if self.is_empty else self.info.algorithm.divide(self.whole, self.formats, self.backend)


class _DeviceIntegers:
    """This keeps some lists on the device as one vector, and sends that again only when it changes."""

    def __init__(self, device: torch.device):
        self._device = device
        self._parts: tuple[list[int], ...] = ()

    def of(self, *parts: list[int]) -> Tensor:
        if cuda_graphs.capturing_device():
            # A graph needs a copy that no later step frees, and fills it only when it is replayed.
            return upload_integers(chain.from_iterable(parts), self._device)
        if parts != self._parts:  # which is quick while they are the same lists
            self._tensor = upload_integers(chain.from_iterable(parts), self._device)
            self._parts = parts
        return self._tensor


class StoredTensors:
    """This finds what a step writes on one device: the parameters, and then their state."""

    def __init__(self, infos: Sequence[ParamInfo], store: StateStore, device: torch.device):
        self._infos, self._params = infos, [info.param for info in infos]
        self.formats = [
            store.precision.formats(info.algorithm.slots, store.template(info.param, info.name))
            for info in infos
        ]
        self._owners = [index for index, some in enumerate(self.formats) for one in some for _ in one.keys]
        self._keys = [key for some in self.formats for one in some for key in one.keys]
        self._zero_indices = [index for index, info in enumerate(infos) if info.sharding.is_zero]
        self._key_ids: list[int] | None = None
        for info in infos:
            memory.check_addressable(f"{info.name}: the parameter", dtensor.local(info.param), device)
        stored = self._stored(self._entries(store.entries))
        self._has_subclasses = any(map(is_not, locals_of(stored), stored))
        self.guard = LayoutGuard(list(map(Layout.of, self._local(stored))), device)

    def locate(self, state: Mapping[Tensor, Entry]) -> tuple[list[Entry], list[Tensor], list[int]]:
        """Returns the entries, the local tensors and their addresses, or raises `OutOfDate`."""
        entries = self._entries(state)
        try:
            outputs = self._local(self._stored(entries))
        except (KeyError, TypeError):
            raise OutOfDate from None
        return entries, outputs, self.guard.locate(outputs, on_change=self._check_overlap)

    def _entries(self, state: Mapping[Tensor, Entry]) -> list[Any]:
        """Finds the entries by position while the keys stay the same, since hashing a tensor is slow."""
        if len(state) > 8 * len(self._params):  # as for a bucket, which must not read all the others' keys
            return list(map(state.get, self._params))
        key_ids = list(map(id, state))
        if key_ids != self._key_ids:
            positions = dict(zip(key_ids, range(len(key_ids))))
            self._key_ids = key_ids
            self._entry_positions = [positions.get(id(param), -1) for param in self._params]
        return list(map([*state.values(), None].__getitem__, self._entry_positions))

    def _stored(self, entries: Sequence[Entry]) -> list[Tensor]:
        return [*self._params, *map(getitem, map(entries.__getitem__, self._owners), self._keys)]

    def _local(self, tensors: list[Tensor]) -> list[Tensor]:
        """Returns what this rank's kernels write of the `_stored` tensors."""
        outputs = locals_of(tensors) if self._has_subclasses else tensors
        for index in self._zero_indices:
            if not memory.is_backed(outputs[index]):  # the other ranks' slices are written too
                raise OutOfDate
            outputs[index] = self._infos[index].sharding.local(outputs[index])
        return outputs

    def _check_overlap(self, outputs: Sequence[Tensor]) -> None:
        names = [info.name for info in self._infos]
        names += [f"{key} of {names[index]}" for index, key in zip(self._owners, self._keys)]
        memory.check_disjoint(list(zip(names, outputs)))


class DeviceOperands:
    """This finds one device's tensors: the gradients, then the parameters, then their state.

    It holds no gradient, moment or parameter storage, so that users can free or offload them.

    Attributes:
        steps: The step counts, once `locate` has run.
        rng_counters: A copy of the store's RNG counter for each parameter, which the kernels advance.
    """

    steps: Tensor

    def __init__(self, infos: Sequence[ParamInfo], grads: Sequence[Tensor | None], store: StateStore):
        self.device = device = dtensor.local(infos[0].param).device
        self.params = [info.param for info in infos]
        self.infos, self._is_stochastic = infos, store.precision.is_stochastic
        self._positions = [info.position for info in infos]
        self._groups = [info.group for info in infos]
        self.stored = StoredTensors(infos, store, device)

        own = [_resolved(grads[position]) for position in self._positions]
        usual = {param.dtype: grad.dtype for param, grad in zip(self.params, own) if grad is not None}
        layouts = [
            _expected_gradient(param, layout, usual) if grad is None else Layout.of(grad)
            for param, layout, grad in zip(self.params, self.stored.guard.layouts, own)
        ]
        self._grad_guard = LayoutGuard(layouts, device)

        self.step_scalars = torch.zeros(len(infos), STEP_WIDTH, dtype=sum_dtype(device), device=device)
        self.rng_counters = self.step_scalars[:, StepScalar.CLOCK]
        if any(undecayed := [store.is_undecayed(info.param, info.name) for info in infos]):
            self.step_scalars[:, StepScalar.IS_UNDECAYED] = upload_integers(undecayed, device)
        self.step_views: Sequence[Tensor] = ()
        self._step_addresses: list[int] = []
        self.shared_steps: Sequence[Entry] = ()
        self._addresses_on_device, self._groups_on_device = _DeviceIntegers(device), _DeviceIntegers(device)

    def local_params(self, backend: Backend) -> Iterator[LocalParam]:
        count = len(self.infos)
        layouts = [layout.as_real() for layout in (*self._grad_guard.layouts, *self.stored.guard.layouts)]
        next_index, scratch = 2 * count, Scratch(self.device)
        for number, info in enumerate(self.infos):
            indices = {Operand.PARAM: count + number, Operand.GRAD: number}
            formats: Formats = {operand: layouts[index].dtype for operand, index in indices.items()}
            lines = {}
            for format in self.stored.formats[number]:
                if format.operand is None:
                    lines[format.key] = Region(next_index, 0, layouts[next_index].strides), format.dtype
                else:
                    indices[format.operand] = next_index
                    formats[format.operand] = format.kernel_format(layouts[next_index].dtype)
                next_index += len(format.keys)
            regions = {operand: Region(at, 0, layouts[at].strides) for operand, at in indices.items()}
            whole = Segment(number, layouts[count + number].shape, regions, info.noise_id)
            yield LocalParam(info, whole, formats, lines, self.device, backend, scratch, self.step_scalars)

    def locate(
        self, all_grads: Sequence[Tensor | None], state: Mapping[Tensor, Entry], is_captured: bool
    ) -> tuple[Operands, Tensor, list[bool]]:
        """Returns the operands, `Control.groups`, and which gradients exist, or raises `OutOfDate`."""
        grads, grad_addresses, present = self._bind_gradients([all_grads[i] for i in self._positions])
        entries, outputs, addresses = self.stored.locate(state)
        self._adopt_steps(entries, is_captured)

        groups = self._groups if all(present) else [g if has else -1 for g, has in zip(self._groups, present)]
        on_device = self._addresses_on_device.of(grad_addresses, addresses)
        operands = Operands(grads + outputs, on_device, self.step_scalars, self._is_stochastic)
        return operands, self._groups_on_device.of(groups), present

    def _bind_gradients(self, grads: list[Any]) -> tuple[list[Any], list[int], list[bool]]:
        present = [grad is not None for grad in grads]
        try:
            addresses = self._grad_guard.locate(grads, present)
        except OutOfDate:
            if not any(map(memory.is_lazy_view, compress(grads, present))):
                raise
            return self._bind_gradients(list(map(_resolved, grads)))
        # A parameter that has been frozen is dropped, or its matrices would keep their slots.
        idle = compress(self.params, map(not_, present)) if False in present else ()
        if not all(map(attrgetter("requires_grad"), idle)):
            raise OutOfDate
        return grads, addresses, present

    def _adopt_steps(self, entries: Sequence[Entry], is_captured: bool) -> None:
        """Keeps the step counts in one vector, of which each `state["step"]` is a view."""
        counts = [entry.get("step") for entry in entries]
        are_views = self.step_views and all(map(is_, counts, self.step_views))
        is_in_place = are_views and list(map(Tensor.data_ptr, self.step_views)) == self._step_addresses
        if is_in_place and self.steps.untyped_storage().nbytes() >= self.steps.nbytes:
            return
        if is_captured or cuda_graphs.capturing_device():
            raise OutOfDate  # a replay would count in the old vector, or start the new one again
        for info, entry in zip(self.infos, entries):
            memory.check_backed(f"{info.name}: step", dtensor.local(entry.get("step")))
        for info, entry in zip(self.infos, entries):
            if problem := why_no_count(entry, info.algorithm.slots):
                raise unfit(info.name, problem)
        self.steps = torch.stack([step_count(entry, self.device) for entry in entries])
        self.shared_steps = ()
        if any(isinstance(count, Tensor) and count.is_cpu and count.is_shared() for count in counts):
            self.shared_steps, self.step_views = entries, ()  # other processes count in these too
            return
        are_distinct = len(set(map(id, counts))) == len(counts)
        views = self.steps.unbind()
        self.step_views = list(map(_moved_to, counts, views)) if are_distinct else views
        self._step_addresses = list(map(Tensor.data_ptr, self.step_views))
        for entry, view in zip(entries, self.step_views):
            entry["step"] = view

    def share_steps(self, present: Sequence[bool]) -> None:
        """Writes the new counts to those of the entries, which are in shared memory."""
        for entry, count in compress(zip(self.shared_steps, self.steps), present):
            entry["step"] = entry["step"].copy_(count) if isinstance(entry.get("step"), Tensor) else count
        self.shared_steps = ()  # since a plan keeps no state alive


def _moved_to(count: Any, view: Tensor) -> Tensor:
    """Returns the view, in the tensor that was the count if it can be, since a user may hold that."""
    is_plain = type(count) is Tensor and not (count.requires_grad or count.is_inference())
    if not (is_plain and (count.shape, count.dtype, count.device) == (view.shape, view.dtype, view.device)):
        return view
    count.data = view
    return cast(Tensor, count)


def _resolved(grad: Tensor | None) -> Tensor | None:
    """Resolves a lazy conjugate or negation, which autograd can leave as a gradient."""
    return None if grad is None else grad.resolve_conj().resolve_neg()


def _expected_gradient(param: Tensor, layout: Layout, usual: Mapping[torch.dtype, torch.dtype]) -> Layout:
    """Guesses a missing gradient's layout. `usual` has other gradients' dtypes, by their parameters'."""
    dtype = param.grad_dtype or usual.get(param.dtype, param.dtype)
    local = torch.empty_strided(layout.shape, layout.strides, device="meta")
    return Layout.of(torch.empty_like(local, dtype=dtype))
