"""Checks that a live or saved entry fits its parameter. The algorithm's slots say what it must have."""

from collections.abc import Callable, Sequence
from numbers import Real

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ..algorithms.slots import Slots, StateSlot
from ..common.param_groups import error_context
from ..tensors import dtensor, memory
from .formats import MASTER_KEY, Entry, StateFormat
from .precision import Precision


def has_master(entry: Entry) -> bool:
    return isinstance(entry.get(MASTER_KEY), Tensor)  # unflattening puts {} for a key that is missing


def check_live(
    name: str,
    entry: Entry,
    template: Tensor,
    slots: Slots,
    precision: Precision,
    is_streamed: Callable[[StateFormat, Tensor], bool],
) -> None:
    with error_context(name):
        precision.check(template)
    formats = precision.formats(slots, template)
    if problem := _why_misshapen(entry, template, formats) or why_no_count(entry, slots):
        raise unfit(name, problem)
    for format in formats:
        if not dtensor.same_elements(entry[format.key], format.like(template)):
            raise unfit(name, f"{format.key} is not sharded as the parameter is.")
        if problem := format.why_unusable(entry, template):
            raise unfit(name, problem)
        device = torch.device("cpu") if is_streamed(format, template) else dtensor.local(template).device
        for key in format.keys:
            values = dtensor.local(entry[key])
            memory.check_writable(f"{name}: {key}", values, device, {values.dtype})


def unfit(name: str, problem: str) -> RuntimeError:
    return RuntimeError(
        f"{name}: {problem} If the parameter or its options were meant to change, reset its state with `del "
        "optimizer.state[parameter]`."
    )


def saved_formats(entry: Entry, template: Tensor, slots: Slots, precision: Precision) -> list[StateFormat]:
    """Returns the formats that a saved entry fills. It may lack the master, and the optional slots."""
    formats = precision.formats(slots, template)
    return [one for one in formats if not one.is_optional or isinstance(entry.get(one.key), Tensor)]


def why_unloadable(entry: Entry, template: Tensor, slots: Slots, precision: Precision) -> str | None:
    if is_lazy(template):
        return "state cannot be given to a parameter that is not initialised yet."
    formats = saved_formats(entry, template, slots, precision)
    if problem := _why_misshapen(entry, template, formats) or why_no_count(entry, slots):
        return f"{problem} Was the checkpoint written for another model?"
    for format in formats:
        key, saved = format.key, entry[format.key]
        if not (saved.is_complex() if template.is_complex() else saved.is_floating_point()):
            return f"{key} has dtype {saved.dtype}, but the parameter has {template.dtype}."
        if saved.is_meta != template.is_meta:
            return f"{key} is on {saved.device}, but the parameter is on {template.device}."
        if not (dtensor.is_whole(saved) or dtensor.same_elements(saved, format.like(template))):
            return (
                f"{key} holds a different shard from the one that this rank needs. Save a file for each "
                "rank, or use torch.distributed.checkpoint, which reshards."
            )
    return None


def why_unsavable(entry: Entry, template: Tensor, slots: Slots) -> str | None:
    """Says why an entry cannot be saved. Shapes are not compared, since an offloaded weight may be empty."""
    if missing := [s.key for s in slots if not (s.is_optional or isinstance(entry.get(s.key), Tensor))]:
        return f"state has no tensor {missing[0]}, which its group's options need."
    keys = {MASTER_KEY, *(slot.key for slot in slots)}
    needed = {key: value for key, value in entry.items() if key in keys}
    if has_master(entry) and not entry[MASTER_KEY].is_floating_point():
        remainder = entry[MASTER_KEY]
        if (remainder.shape, remainder.is_meta) != (template.shape, template.is_meta):
            return (
                'the weight is half of its master weight (master_weights="remainder"), but now has shape '
                f"{tuple(template.shape)} on {template.device}. Put the weight back first."
            )
        needed["the weight, which is half of its master weight,"] = template
    for key, value in needed.items():
        values = dtensor.local(value)
        if memory.is_plain(values) and values.numel() and not values.untyped_storage().nbytes():
            return f"{key} has had its storage freed. Restore the storage first."
    return why_no_count(entry, slots)


def _why_misshapen(entry: Entry, template: Tensor, formats: Sequence[StateFormat]) -> str | None:
    for format in formats:
        key, shape = format.key, tuple(format.like(template).shape)
        if key not in entry:
            return f"state has {sorted(entry)}, but its group's options need {key}."
        if not isinstance(entry[key], Tensor):
            return f"{key} must be a tensor, but is {entry[key]!r}."
        if entry[key].shape != shape:
            needed = "the parameter has" if format.operand is not None else "its group's options need"
            return f"{key} has shape {tuple(entry[key].shape)}, but {needed} {shape}."
    return None


def why_no_count(entry: Entry, slots: Sequence[StateSlot]) -> str | None:
    """Says what is wrong with the step count, if anything."""
    step = dtensor.local(entry.get("step"))
    if step is None:  # torch's Muon keeps none
        return "state has no step count." if any(slot.is_debiased for slot in slots) else None
    if isinstance(step, Tensor) and step.numel() == 1 and not step.is_complex():
        if not step.is_cpu:
            return None  # reading it would mean waiting
        step = step.item()
    if not isinstance(step, Real) or not 0 <= float(step) < float("inf"):
        return f"step must be one number of at least 0, but is {step!r}."
    return None
