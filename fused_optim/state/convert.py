"""One parameter's state, to and from a checkpoint.

Whatever the precision, a checkpoint holds floating-point tensors of the parameter's shape: 8-bit moments
as bfloat16, and remainders as the float32 master. Both are exact, and reshard like any other tensor.
"""

from collections.abc import Collection
from copy import deepcopy

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from fused_optim_kernels import int8_formats
from fused_optim_kernels.eager import int8, masters

from ..tensors import dtensor
from .precision import MASTER_KEY, Precision, scales_key
from .store import Entry, blank_moment, step_count, why_unfit

_CODES = {
    "exp_avg": int8_formats.ADAM_FIRST,
    "exp_avg_sq": int8_formats.ADAM_SECOND,
    "max_exp_avg_sq": int8_formats.ADAM_SECOND,
    "momentum_buffer": int8_formats.MOMENTUM,
}
_NEVER_SAVED = {*map(scales_key, _CODES)}
_PIECE = 1 << 20  # elements at a time, which bounds the temporaries


@torch.inference_mode(False)
def export(entry: Entry, template: Tensor) -> Entry:
    """`template` has this rank's part of the weight. State that needs no conversion is not copied."""
    saved = {key: value for key, value in entry.items() if key not in _NEVER_SAVED}
    for key, code in _CODES.items():
        if scales_key(key) in entry:
            saved[key] = torch.empty_like(entry[key], dtype=torch.bfloat16)
            int8.decode_into(
                dtensor.local(saved[key]), dtensor.local(entry[key]), entry[scales_key(key)], code
            )
    master = entry.get(MASTER_KEY)
    if isinstance(master, Tensor) and master.dtype == torch.int16 and master.shape == template.shape:
        saved[MASTER_KEY] = torch.empty_like(master, dtype=torch.float32)
        for whole, weight, remainder in zip(*map(_pieces, (saved[MASTER_KEY], template, master))):
            whole.copy_(masters.join(weight.to(whole.device), remainder))
    return saved


def _pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    values: Tensor = torch.atleast_1d(dtensor.local(tensor).detach())
    return values.split(max(1, _PIECE * len(values) // values.numel())) if values.numel() else ()


def has_master(entry: Entry) -> bool:
    return isinstance(entry.get(MASTER_KEY), Tensor)  # unflattening puts {} for a key that is missing


def why_unloadable(entry: Entry, template: Tensor, keys: Collection[str], precision: Precision) -> str | None:
    if is_lazy(template):
        return "state cannot be given to a parameter that is not initialised yet."
    if precision.master_dtype(template) and has_master(entry):
        keys = [*keys, MASTER_KEY]
    if problem := why_unfit(entry, template, keys):
        return f"{problem} Was the checkpoint written for another model?"
    for key in keys:
        if not (entry[key].is_complex() if template.is_complex() else entry[key].is_floating_point()):
            return f"{key} has dtype {entry[key].dtype}, but the parameter has {template.dtype}."
        if entry[key].is_meta != template.is_meta:
            return f"{key} is on {entry[key].device}, but the parameter is on {template.device}."
        if not (dtensor.is_whole(entry[key]) or dtensor.same_elements(entry[key], template)):
            return (
                f"{key} holds another shard than this rank needs. Save a file for each rank, or use "
                "torch.distributed.checkpoint, which reshards."
            )
    return None


@torch.inference_mode(False)
def restore(entry: Entry, old: Entry, template: Tensor, keys: Collection[str], precision: Precision) -> Entry:
    """A live entry that shares nothing with the saved one, unless that is `old`'s own."""

    def copy_of(key: str, dtype: torch.dtype) -> Tensor:
        saved: Tensor = entry[key]
        is_in_place = saved is old.get(key) and dtensor.same_elements(saved, template)
        if is_in_place and (saved.dtype, dtensor.local(saved).device) == (dtype, device):
            return saved  # ours already, and filled by the loader
        found, values = torch.empty_like(template, dtype=dtype), dtensor.part_for(template, saved)
        dtensor.local(found).copy_(masters.stored_as(values.float(), dtype) if key == MASTER_KEY else values)
        return found

    device, dtype = dtensor.local(template).device, precision.moment_dtype(template)
    result = {"step": step_count(entry, device).clone()}
    for key in keys:
        if precision.is_coded:
            result |= blank_moment(key, template, precision)
            values = dtensor.part_for(template, entry[key])
            int8.encode_into(dtensor.local(result[key]), result[scales_key(key)], values, _CODES[key])
        else:
            # Only a `state_dtype` that was asked for rounds anything.
            wide_enough = dtype if precision.state_dtype else torch.promote_types(entry[key].dtype, dtype)
            result[key] = copy_of(key, wide_enough)
    if (master_dtype := precision.master_dtype(template)) and has_master(entry):
        result[MASTER_KEY] = copy_of(MASTER_KEY, master_dtype)
    others = entry.keys() - {*result, *_NEVER_SAVED, MASTER_KEY}
    return result | {key: deepcopy(value) for key, value in entry.items() if key in others}
