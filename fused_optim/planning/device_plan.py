"""One device's share of a step: its tables, and the checks that they still describe its tensors."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_optim_kernels.interface import Backend, Coefficient, Control, Option, Pass
from fused_optim_kernels.table import Operand, Operands, Region, Row, Table, upload_integers, wide_dtype

from ..algorithms.base import Bucket, Dtypes, Iterating, OnePass, Update, Work
from ..state.checks import Member, state_keys, unfit
from ..state.precision import Precision
from ..state.store import Entry, step_count, why_unfit
from ..tensors import dtensor, memory
from ..tensors.layout_guard import OutOfDate, TensorWatch
from ..tensors.memory import Layout
from ..tuning import Tuner
from . import cuda_graphs
from .hyperparameters import Hyperparameters


class _Mirror:
    """Integers on the device, sent again only when they change."""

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


class DevicePlan:
    """Holds no gradient, moment or parameter storage, so that users can free or offload them.

    The operands are the members' gradients, then their parameters, then their state.

    Attributes:
        preludes: What runs before the updates, on the same gradients.
        replicas: Those of each update's parameters.
        collectives: What runs after the updates, in every step, since other ranks wait for it.
    """

    def __init__(
        self,
        members: Sequence[Member],
        grads: Sequence[Tensor | None],
        state: Mapping[Tensor, Entry],
        backend: Backend,
        cap: int,
        *,
        precision: Precision,
    ):
        self.stochastic = precision.master_weights == "stochastic"
        self.backend = backend
        self.device = device = dtensor.local(members[0].param).device
        self.params = [member.param for member in members]
        self._members = members
        self._positions = [member.position for member in members]
        self._groups = [member.group for member in members]
        self._keys = [state_keys(member, precision) for member in members]
        self._state = [(index, key) for index, keys in enumerate(self._keys) for key in keys]

        written = self._written([state[param] for param in self.params])
        self._written_watch = TensorWatch(list(map(Layout.of, written)), device)
        layouts = [_gradient_layout(m.param, local, grads[m.position]) for m, local in zip(members, written)]
        self._grad_watch = TensorWatch(layouts, device)

        self.preludes: list[Update] = []
        self.updates: list[Update] = []
        self.replicas: list[int] = []
        self.collectives: list[Work] = []
        wholes = list(self._wholes())
        self.is_double = any(torch.float64 in dtypes.values() for _, dtypes in wholes)
        self._build(wholes, int(min(cap, backend.largest_batch(device))))
        works = (*self.updates, *self.collectives)
        size = max((work.workspace_bytes for work in works), default=0)
        self.workspace = torch.empty(size, dtype=torch.uint8, device=device)
        self._tuner = Tuner(backend, device)
        for work in works:
            if isinstance(work, Iterating):
                work.bind(self.workspace, self._tuner)
        self.coefficients = torch.zeros(
            len(members), len(Coefficient), dtype=wide_dtype(device), device=device
        )
        self._key_ids: list[int] | None = None
        self._step_views: Sequence[Tensor] = ()
        self._step_addresses: list[int] = []
        self._addresses_on_device, self._groups_on_device = _Mirror(device), _Mirror(device)

    def _written(self, entries: Sequence[Entry]) -> list[Tensor]:
        return self.params + [entries[index][key] for index, key in self._state]

    def _wholes(self) -> Iterator[tuple[Row, Dtypes]]:
        """A row for all of each member."""
        count = len(self._members)
        layouts = [layout.as_real() for layout in (*self._grad_watch.layouts, *self._written_watch.layouts)]
        state_indices = iter(range(2 * count, len(layouts)))
        for owner, member in enumerate(self._members):
            indices = {Operand.PARAM: count + owner, Operand.GRAD: owner}
            for operand, index in zip(self._keys[owner].values(), state_indices):
                if operand is not None:
                    indices[operand] = index
            regions = {
                operand: Region(index, 0, layouts[index].strides) for operand, index in indices.items()
            }
            dtypes = {operand: layouts[index].dtype for operand, index in indices.items()}
            yield Row(owner, layouts[count + owner].shape, regions, member.noise_id), dtypes

    def _divide(self, member: Member, whole: Row, dtypes: Dtypes) -> Iterable[tuple[Bucket, Row]]:
        return () if 0 in whole.shape else member.rule.rows(whole, dtypes, self.backend)

    def _build(self, wholes: Sequence[tuple[Row, Dtypes]], batch_cap: int) -> None:
        buckets: dict[tuple[Bucket, tuple[Any, ...], int], list[Row]] = defaultdict(list)
        preludes: dict[tuple[Pass, tuple[Any, ...]], list[Row]] = defaultdict(list)
        for member, (whole, dtypes) in zip(self._members, wholes):
            if (kind := member.rule.prelude(dtypes)) and 0 not in whole.shape:
                preludes[kind, tuple(dtypes.items())].append(whole)
            for bucket, row in self._divide(member, whole, dtypes):
                buckets[bucket, tuple(dtypes.items()), member.replicas].append(row)
        for (kind, items), rows in preludes.items():
            self.preludes.append(OnePass(kind, Table(rows, dict(items), self.device)))
        for (bucket, items, replicas), rows in buckets.items():
            for update in bucket.updates(rows, dict(items), self.device, batch_cap):
                self.updates.append(update)
                self.replicas.append(replicas)

    def bind(
        self, all_grads: Sequence[Tensor | None], state: Mapping[Tensor, Entry], is_captured: bool
    ) -> "BoundPlan":
        if self._tuner.is_out_of_date():
            raise OutOfDate
        grads, grad_addresses, present = self._bind_gradients([all_grads[i] for i in self._positions])
        entries = self._entries(state)
        try:
            written = self._written(entries)
        except (KeyError, TypeError):
            raise OutOfDate from None
        addresses = grad_addresses + self._written_watch.locate(written, on_change=self._check_overlap)
        self._adopt_steps(entries, is_captured)

        groups = self._groups if all(present) else [g if has else -1 for g, has in zip(self._groups, present)]
        on_device = self._addresses_on_device.of(addresses)
        operands = Operands(grads + written, on_device, self.coefficients, self.stochastic)
        return BoundPlan(self, operands, self._groups_on_device.of(groups), present)

    def _entries(self, state: Mapping[Tensor, Entry]) -> list[Any]:
        """Hashing a tensor is a Python call, so they are found by position while the keys stay the same."""
        key_ids = list(map(id, state))
        if key_ids != self._key_ids:
            positions = dict(zip(key_ids, range(len(key_ids))))
            self._key_ids = key_ids
            self._entry_positions = [positions.get(id(param), -1) for param in self.params]
        return list(map([*state.values(), None].__getitem__, self._entry_positions))

    def _bind_gradients(self, grads: list[Any]) -> tuple[list[Any], list[int], list[bool]]:
        present = [grad is not None for grad in grads]
        given = list(compress(grads, present))
        try:
            addresses = self._grad_watch.locate(given, present)
        except OutOfDate:
            if not any(map(memory.is_lazy_view, given)):
                raise
            return self._bind_gradients(list(map(_resolved, grads)))
        if len(given) < len(grads):
            # A parameter that has been frozen is dropped, or its matrices would keep their slots.
            if not all(has_grad or param.requires_grad for has_grad, param in zip(present, self.params)):
                raise OutOfDate
            found = iter(addresses)
            addresses = [next(found) if has_grad else 0 for has_grad in present]
        return grads, addresses, present

    def _check_overlap(self, written: Sequence[Tensor]) -> None:
        names = [member.name for member in self._members]
        names += [f"{key} of {names[index]}" for index, key in self._state]
        memory.check_disjoint(list(zip(names, written)))

    def _adopt_steps(self, entries: Sequence[Entry], is_captured: bool) -> None:
        """Keeps the step counts in one vector, of which each `state["step"]` is a view."""
        counts = [entry.get("step") for entry in entries]
        if (
            self._step_views
            and all(map(is_, counts, self._step_views))
            and list(map(Tensor.data_ptr, self._step_views)) == self._step_addresses
        ):
            return
        if is_captured or cuda_graphs.capturing_device():
            raise OutOfDate  # a replay would count in the old vector, or start the new one again
        for member, entry in zip(self._members, entries):
            if problem := why_unfit(entry, member.param, member.rule.state):
                raise unfit(member, problem)
        self.steps = torch.stack([step_count(entry, self.device) for entry in entries])
        self._step_views = self.steps.unbind()
        self._step_addresses = list(map(Tensor.data_ptr, self._step_views))
        for entry, view in zip(entries, self._step_views):
            entry["step"] = view


def _resolved(grad: Tensor | None) -> Tensor | None:
    """Autograd can leave a lazy view as a gradient."""
    return None if grad is None else grad.resolve_conj().resolve_neg()


def _gradient_layout(param: Tensor, local: Tensor, grad: Tensor | None) -> Layout:
    if (grad := _resolved(grad)) is not None:
        return Layout.of(grad)
    return Layout.of(torch.empty_like(local, dtype=param.grad_dtype or param.dtype, device="meta"))


class BoundPlan(NamedTuple):
    """A device's plan with one step's tensors."""

    plan: DevicePlan
    operands: Operands
    groups: Tensor
    present: list[bool]

    def _is_needed(self, update: Update) -> bool:
        return any(self.present[row.owner] for row in update.table.rows)

    def measure(self) -> Iterator[Tensor]:
        """This rank's share of the sum of squares of each table's gradients."""
        for update, replicas in zip(self.plan.updates, self.plan.replicas):
            if self._is_needed(update):
                total = self.plan.backend.sum_squares(update.table, self.operands)
                yield total if replicas == 1 else total / replicas

    def apply(
        self,
        hyper: Hyperparameters,
        sum_squares: Tensor | None,
        max_norm: float,
        skip: bool,
        loss_scale: Tensor | None,
    ) -> None:
        """`sum_squares` is that of the gradients divided by `loss_scale`."""
        plan, options = self.plan, hyper.to(self.plan.device)
        if sum_squares is not None:
            sum_squares = sum_squares.to(plan.device, wide_dtype(plan.device))
        if loss_scale is not None:
            options[:, Option.GRAD_FACTOR] /= loss_scale.to(plan.device)
        control = Control(options, self.groups, plan.steps, sum_squares, max_norm, skip)
        plan.backend.prepare(control, plan.coefficients)
        for work in (*filter(self._is_needed, plan.preludes + plan.updates), *plan.collectives):
            work.run(plan.backend, self.operands, plan.workspace)
        # The kernels write behind autograd's back, which would let an old graph run on new weights.
        torch.autograd.graph.increment_version(list(compress(plan.params, self.present)))
