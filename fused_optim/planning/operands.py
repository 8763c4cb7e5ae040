"""This finds one device's gradients, weights and state in each step, and checks that they are as planned."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress
from operator import attrgetter, is_, is_not, not_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_optim_kernels.interface import Backend, StepScalar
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

    @property
    def is_empty(self) -> bool:
        return 0 in self.whole.shape

    def divide(self) -> Iterable[tuple[LaunchKind, Segment]]:
        return () if self.is_empty else self.info.algorithm.divide(self.whole, self.formats, self.backend)


class _DeviceIntegers:
    """This keeps a list on the device, and sends it again only when it changes."""

    def __init__(self, device: torch.device):
        self._device = device
        self._values: list[int] | None = None

    def of(self, values: list[int]) -> Tensor:
        if cuda_graphs.capturing_device():
            # A graph needs a copy that no later step frees, and fills it only when it is replayed.
            return upload_integers(values, self._device)
        if values != self._values:
            self._tensor = upload_integers(values, self._device)
            self._values = values
        return self._tensor


class DeviceOperands:
    """This finds one device's tensors: the gradients, then the parameters, then their state.

    It holds no gradient, moment or parameter storage, so that users can free or offload them.

    Attributes:
        steps: The step counts, once `locate` has run.
        rng_counters: A copy of the store's RNG counter for each parameter, which the kernels advance.
    """

    def __init__(self, infos: Sequence[ParamInfo], grads: Sequence[Tensor | None], store: StateStore):
        self.device = device = dtensor.local(infos[0].param).device
        self.params = [info.param for info in infos]
        self.infos, self._is_stochastic = infos, store.precision.is_stochastic
        self._positions = [info.position for info in infos]
        self._groups = [info.group for info in infos]
        self._formats = [
            store.precision.formats(info.algorithm.slots, store.template(info.param, info.name))
            for info in infos
        ]
        self._state = [(i, key) for i, formats in enumerate(self._formats) for f in formats for key in f.keys]
        self._zero_indices = [index for index, info in enumerate(infos) if info.sharding.is_zero]

        stored = self._stored([store.entries[param] for param in self.params])
        self._has_subclasses = any(map(is_not, locals_of(stored), stored))
        outputs = self._local(stored)
        self._output_guard = LayoutGuard(list(map(Layout.of, outputs)), device)
        own = [_resolved(grads[position]) for position in self._positions]
        usual = {param.dtype: grad.dtype for param, grad in zip(self.params, own) if grad is not None}
        layouts = [
            _expected_gradient(param, local, usual) if grad is None else Layout.of(grad)
            for param, local, grad in zip(self.params, outputs, own)
        ]
        self._grad_guard = LayoutGuard(layouts, device)

        self.step_scalars = torch.zeros(len(infos), len(StepScalar), dtype=sum_dtype(device), device=device)
        self.rng_counters = self.step_scalars[:, StepScalar.CLOCK]
        if any(undecayed := [store.is_undecayed(info.param, info.name) for info in infos]):
            self.step_scalars[:, StepScalar.IS_UNDECAYED] = upload_integers(undecayed, device)
        self._key_ids: list[int] | None = None
        self._step_views: Sequence[Tensor] = ()
        self._step_addresses: list[int] = []
        self.shared_steps: Sequence[Entry] = ()
        self._addresses_on_device, self._groups_on_device = _DeviceIntegers(device), _DeviceIntegers(device)

    def _stored(self, entries: Sequence[Entry]) -> list[Tensor]:
        return self.params + [entries[index][key] for index, key in self._state]

    def _local(self, tensors: list[Tensor]) -> list[Tensor]:
        """Returns what this rank's kernels write of the `_stored` tensors."""
        outputs = locals_of(tensors) if self._has_subclasses else tensors
        for index in self._zero_indices:
            outputs[index] = self.infos[index].sharding.local(outputs[index])
        return outputs

    def local_params(self, backend: Backend) -> Iterator[LocalParam]:
        count = len(self.infos)
        layouts = [layout.as_real() for layout in (*self._grad_guard.layouts, *self._output_guard.layouts)]
        next_index = 2 * count
        for number, info in enumerate(self.infos):
            indices = {Operand.PARAM: count + number, Operand.GRAD: number}
            formats: Formats = {operand: layouts[index].dtype for operand, index in indices.items()}
            lines = {}
            for format in self._formats[number]:
                if format.operand is None:
                    lines[format.key] = Region(next_index, 0, layouts[next_index].strides), format.dtype
                else:
                    indices[format.operand] = next_index
                    formats[format.operand] = format.kernel_format(layouts[next_index].dtype)
                next_index += len(format.keys)
            regions = {operand: Region(at, 0, layouts[at].strides) for operand, at in indices.items()}
            whole = Segment(number, layouts[count + number].shape, regions, info.noise_id)
            yield LocalParam(info, whole, formats, lines, self.device, backend)

    def locate(
        self, all_grads: Sequence[Tensor | None], state: Mapping[Tensor, Entry], is_captured: bool
    ) -> tuple[Operands, Tensor, list[bool]]:
        """Returns the operands, `Control.groups`, and which gradients exist, or raises `OutOfDate`."""
        grads, grad_addresses, present = self._bind_gradients([all_grads[i] for i in self._positions])
        entries = self._entries(state)
        try:
            outputs = self._local(self._stored(entries))
        except (KeyError, TypeError):
            raise OutOfDate from None
        addresses = grad_addresses + self._output_guard.locate(outputs, on_change=self._check_overlap)
        self._adopt_steps(entries, is_captured)

        groups = self._groups if all(present) else [g if has else -1 for g, has in zip(self._groups, present)]
        on_device = self._addresses_on_device.of(addresses)
        operands = Operands(grads + outputs, on_device, self.step_scalars, self._is_stochastic)
        return operands, self._groups_on_device.of(groups), present

    def _entries(self, state: Mapping[Tensor, Entry]) -> list[Any]:
        """Finds the entries by position while the keys stay the same, since hashing a tensor is slow."""
        key_ids = list(map(id, state))
        if key_ids != self._key_ids:
            positions = dict(zip(key_ids, range(len(key_ids))))
            self._key_ids = key_ids
            self._entry_positions = [positions.get(id(param), -1) for param in self.params]
        return list(map([*state.values(), None].__getitem__, self._entry_positions))

    def _bind_gradients(self, grads: list[Any]) -> tuple[list[Any], list[int], list[bool]]:
        present = [grad is not None for grad in grads]
        try:
            addresses = self._grad_guard.locate(grads, present)
        except OutOfDate:
            if not any(map(memory.is_lazy_view, compress(grads, present))):
                raise
            return self._bind_gradients(list(map(_resolved, grads)))
        # A parameter that has been frozen is dropped, or its matrices would keep their slots.
        if not all(map(attrgetter("requires_grad"), compress(self.params, map(not_, present)))):
            raise OutOfDate
        return grads, addresses, present

    def _check_overlap(self, outputs: Sequence[Tensor]) -> None:
        names = [info.name for info in self.infos]
        names += [f"{key} of {names[index]}" for index, key in self._state]
        memory.check_disjoint(list(zip(names, outputs)))

    def _adopt_steps(self, entries: Sequence[Entry], is_captured: bool) -> None:
        """Keeps the step counts in one vector, of which each `state["step"]` is a view."""
        counts = [entry.get("step") for entry in entries]
        are_views = self._step_views and all(map(is_, counts, self._step_views))
        if are_views and list(map(Tensor.data_ptr, self._step_views)) == self._step_addresses:
            return
        if is_captured or cuda_graphs.capturing_device():
            raise OutOfDate  # a replay would count in the old vector, or start the new one again
        for info, entry in zip(self.infos, entries):
            if problem := why_no_count(entry, info.algorithm.slots):
                raise unfit(info.name, problem)
        self.steps = torch.stack([step_count(entry, self.device) for entry in entries])
        self.shared_steps = ()
        if any(isinstance(count, Tensor) and count.is_cpu and count.is_shared() for count in counts):
            self.shared_steps, self._step_views = entries, ()  # other processes count in these too
            return
        self._step_views = self.steps.unbind()
        self._step_addresses = list(map(Tensor.data_ptr, self._step_views))
        for entry, view in zip(entries, self._step_views):
            entry["step"] = view

    def share_steps(self, present: Sequence[bool]) -> None:
        """Writes the new counts to those of the entries, which are in shared memory."""
        for entry, count in compress(zip(self.shared_steps, self.steps), present):
            entry["step"] = entry["step"].copy_(count) if isinstance(entry.get("step"), Tensor) else count
        self.shared_steps = ()  # since a plan keeps no state alive


def _resolved(grad: Tensor | None) -> Tensor | None:
    """Resolves a lazy conjugate or negation, which autograd can leave as a gradient."""
    return None if grad is None else grad.resolve_conj().resolve_neg()


def _expected_gradient(param: Tensor, local: Tensor, usual: Mapping[torch.dtype, torch.dtype]) -> Layout:
    """Guesses a missing gradient's layout. `usual` has other gradients' dtypes, by their parameters'."""
    dtype = param.grad_dtype or usual.get(param.dtype, param.dtype)
    return Layout.of(torch.empty_like(local, dtype=dtype, device="meta"))
