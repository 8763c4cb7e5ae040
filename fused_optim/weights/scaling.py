"""This multiplies a weight by a factor, through its master."""

import contextlib
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from fused_optim_kernels.eager import masters
from fused_optim_kernels.eager.noise import random_bits, round_stochastically

from ..common import validate
from ..common.param_groups import Group, error_context, param_name
from ..engine.runtime import Runtime
from ..state.formats import MASTER_KEY
from ..state.noise import fingerprint
from ..tensors import dtensor, memory
from ..tensors.gradients import gradient_of


class Target(NamedTuple):
    """This is a parameter that can be scaled."""

    param: Tensor
    name: str
    runtime: Runtime


_places: WeakKeyDictionary[Runtime, dict[int, tuple[int, int]]] = WeakKeyDictionary()
"""This has each parameter's group and place in it, by id, as they were last seen."""


class Targets:
    """This finds the parameters of some optimizers, at a cost that does not grow with their number."""

    def __init__(self, runtimes: Sequence[Runtime]):
        self._runtimes = runtimes

    def find(self, param: Tensor, label: str) -> Target:
        """Returns a parameter that can be scaled, or raises."""
        found = self._at_its_last_place(param)
        if found is None:
            for runtime in self._runtimes:
                lists = enumerate(group["params"] for group in runtime.run.groups)
                _places[runtime] = {id(p): (g, place) for g, some in lists for place, p in enumerate(some)}
            found = self._at_its_last_place(param)
        if found is None or is_lazy(param):
            raise ValueError(f"{label} is not one of this optimizer's parameters.")
        target, group = found
        if group.get("hyperball"):
            raise ValueError(
                f"{target.name}: hyperball=True keeps this weight's norm fixed, so the next step would undo "
                "the scaling. Give the weight hyperball=False."
            )
        master = target.runtime.run.store.entries.get(param, {}).get(MASTER_KEY)
        memory.check_backed(f"{target.name}: the parameter", dtensor.local(param))
        memory.check_backed(f"{target.name}: {MASTER_KEY}", dtensor.local(master))
        return target

    def _at_its_last_place(self, param: Tensor) -> tuple[Target, Group] | None:
        for runtime in self._runtimes:
            with contextlib.suppress(LookupError):
                index, place = _places[runtime][id(param)]
                group = runtime.run.groups[index]
                if group["params"][place] is param:
                    return Target(param, param_name(group, index, place), runtime), group
        return None


def read_factor(target: Target, factor: float | Tensor) -> Tensor:
    """Returns the factor with the parameter's dimensions. One on a GPU is not checked, as that would wait."""
    with error_context(target.name):
        if not isinstance(factor, Tensor):
            factor = torch.tensor(validate.real("factor", factor), dtype=torch.float64, device="cpu")
        values: Tensor = factor.full_tensor() if dtensor.is_dtensor(factor) else factor  # type: ignore[attr-defined]
        if values.is_complex() or (values.is_cpu and not values.isfinite().all()):
            raise ValueError("factor must be real and finite.")
        shape, given = tuple(target.param.shape), tuple(values.shape)
        padded = given + (1,) * (len(shape) - len(given))
        has_its_dimensions = len(given) == len(shape) or len(given) < min(2, len(shape))
        if not has_its_dimensions or any(n not in (1, size) for n, size in zip(padded, shape)):
            raise ValueError(
                f"factor has shape {given}, but the weight has shape {shape}. Pass a number, a vector with "
                "one value for each row, or a tensor that has as many dimensions as the weight and "
                "broadcasts to it."
            )
        return values.detach().reshape(padded)


@torch.no_grad()
def scale(target: Target, factor: Tensor) -> None:
    (param, name, runtime), store = target, target.runtime.run.store
    runtime.consolidated = None
    entry, has_master = store.entries.get(param, {}), bool(store.precision.master(param.dtype))
    if has_master and not (param.requires_grad or gradient_of(param) is not None):
        has_master = bool(entry.get("step"))  # an entry that only a read has made must not count
    if has_master and MASTER_KEY not in entry:
        store.complete(runtime.run.groups)
    stored = dtensor.local(store.entries.get(param, {}).get(MASTER_KEY)) if has_master else None
    # Under ZeRO-1, each rank has one slice of the master.
    template: Any = dtensor.unwrapped(param) if stored is None else runtime.run.store.template(param, name)
    weight = dtensor.local(template).detach()
    dtype = torch.promote_types(weight.dtype, torch.float32)
    factor = dtensor.part_for(template, factor.to(weight.device, dtype).expand(param.shape))
    if stored is not None:
        stretch = runtime.run.parallelism.stretches.get(param)
        factor = stretch.of(factor) if stretch else factor
        store.wait()
        master = masters.join(weight, stored.to(weight.device)) * factor
        stored.copy_(masters.stored_as(master, stored.dtype))
        weight.copy_(masters.rounded(master, weight.dtype))
        if dtensor.is_dtensor(template) and not dtensor.is_dtensor(param):
            dtensor.local(param).detach().copy_(template.full_tensor())
        elif stretch:
            param.detach().copy_(stretch.joined(weight, param))
    elif weight.itemsize == 2 and store.precision.master_weights != "nearest":
        count = store.scalings[param] = store.scalings.get(param, 0) + 1
        stream = zlib.crc32(repr((dtensor.held_spans(template), count)).encode())  # the same on replicas
        # The weight's own hash gives other noise to an optimizer that is built anew.
        steps = 0 if store.rng_counter is None else store.rng_counter.to(weight.device)
        noise = random_bits(stream, fingerprint([weight]) + steps, 0, weight.shape)
        weight.copy_(round_stochastically(weight * factor, noise ^ noise >> 16, weight.dtype))
    else:
        weight.copy_(weight * factor)
    store.follow_scaling(param)
    torch.autograd.graph.increment_version(param)
