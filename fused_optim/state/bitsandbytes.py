"""This reads the state of bitsandbytes' AdamW as torch's. It does not import that library."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..common.param_groups import Group, error_context, param_name
from ..tensors import dtensor
from .formats import Entry, State

_NESTED = "__bnb_optimizer_quant_state__"  # under which its state dicts keep the tensors
_UNUSED_OPTIONS = ("alpha", "t_alpha", "t_beta3")  # AdEMAMix's, which its AdamW also saves
_BLOCK_SIZES = (256, 2048)  # the second is that of older releases
_SLAB = 1 << 22  # elements at a time, which bounds the temporaries on the device


def is_its_adamw(optimizer: object) -> bool:
    """Returns whether this is one of its Adam or AdamW classes, in any width, paged or not."""
    is_its = any(kind.__module__.startswith("bitsandbytes.") for kind in type(optimizer).__mro__)
    return is_its and getattr(optimizer, "optimizer_name", None) == "adam"


def is_its_entry(entry: object) -> bool:
    return isinstance(entry, Mapping) and (_NESTED in entry or "state1" in entry)


def torchs_entry(entry: Entry) -> Entry:
    """Returns an entry of its AdamW under torch's keys. 8-bit moments are decoded into host memory."""
    entry = _flat(entry)
    return {"step": entry.get("step"), "exp_avg": _moment(entry, 1), "exp_avg_sq": _moment(entry, 2)}


def torchs_checkpoint(state: State, groups: list[Group], *, may_restart: bool) -> tuple[State, list[Group]]:
    """Returns a checkpoint of its AdamW in torch's form, and any other library's as it is.

    Args:
        may_restart: The entries of its other optimizers are left as they are, where they would raise.
    """
    if any("format_version" in group for group in groups):  # a user's rule may call a moment `state1`
        return state, groups
    found = {}
    for index, group in enumerate(groups):
        for place, key in enumerate(group["params"]):
            if not is_its_entry(state.get(key)):
                continue
            with error_context(f"The checkpoint's {param_name(group, index, place)}"):
                if _is_adams(_flat(state[key]), group.get("betas")):
                    found[key] = torchs_entry(state[key])
                elif not may_restart:
                    raise ValueError(
                        "of bitsandbytes' optimizers, only Adam's and AdamW's state can be read. To reset "
                        "the moments instead, load with keep_options=True."
                    )
    if not found:
        return state, groups
    groups = [{key: value for key, value in group.items() if key not in _UNUSED_OPTIONS} for group in groups]
    return {**state, **found}, groups


def _flat(entry: Entry) -> Entry:
    return {**entry, **entry.get(_NESTED, {})}


def _is_adams(entry: Entry, betas: Any) -> bool:
    """Its Lion has no second moment, and its AdEMAMix has three betas."""
    return "state2" in entry and isinstance(betas, Sequence) and len(betas) == 2


def _moment(entry: Entry, number: int) -> Tensor:
    key = f"state{number}"
    values, levels, scales = entry.get(key), entry.get(f"qmap{number}"), entry.get(f"absmax{number}")
    if not isinstance(values, Tensor):
        raise ValueError(f"bitsandbytes' {key} must be a tensor, but is {values!r}.")
    if not values.is_contiguous():
        raise ValueError(f"bitsandbytes' {key} is not contiguous, so the order of its values is unknown.")
    if values.dtype != torch.uint8:
        return values
    if dtensor.is_dtensor(values):
        raise ValueError(f"bitsandbytes' 8-bit {key} is a DTensor, whose blocks cannot be read.")
    if not (isinstance(levels, Tensor) and levels.shape == (256,) and isinstance(scales, Tensor)):
        raise ValueError(
            f"bitsandbytes' 8-bit {key} needs a qmap{number} of 256 values and an absmax{number}. State "
            "that was kept with block_wise=False cannot be read."
        )
    block = next((size for size in _BLOCK_SIZES if scales.shape == (-(-values.numel() // size),)), None)
    if block is None:
        raise ValueError(
            f"bitsandbytes' absmax{number} has shape {tuple(scales.shape)}, which does not fit the "
            f"{values.numel()} elements of {key}."
        )
    return _decoded(values, levels.to(values.device), scales.to(values.device), block)


def _decoded(codes: Tensor, levels: Tensor, scales: Tensor, block: int) -> Tensor:
    """Each code picks one of 256 levels, which is multiplied by its block's largest magnitude."""
    found = torch.empty(codes.shape, dtype=torch.float32, device="cpu")
    slabs = found.view(-1).split(_SLAB), codes.view(-1).split(_SLAB), scales.split(_SLAB // block)
    for values, own_codes, own_scales in zip(*slabs):
        values.copy_(levels[own_codes.int()] * own_scales.repeat_interleave(block)[: len(values)])
    return found
