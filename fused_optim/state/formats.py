"""Defines the formats in which moments and masters are kept. docs/extending.md says how to add one.

Whatever the format, a checkpoint holds a floating-point tensor of the parameter's shape: 8-bit moments as
bfloat16, and remainders as the float32 master. Both are exact, and reshard like any other tensor. What is
kept for each row, column or matrix has the parameter's dimensions too, and is sharded along those it keeps.

A `template` is a tensor with the weight's values, which lies on the ranks as its state must.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from fused_optim_kernels.eager import int8, masters
from fused_optim_kernels.int8_formats import BLOCK, Int8Format
from fused_optim_kernels.table import Format, Operand

from ..algorithms.parts import parts_of
from ..algorithms.slots import Axis, StateSlot, long_side
from ..tensors import dtensor, frameworks, memory
from ..tensors.memory import Layout

Entry = dict[str, Any]
"""An Entry is one parameter's state."""

State = Mapping[Any, Any]
"""This is the `"state"` of a state dict."""

MASTER_KEY = "master_param"
PROMOTED_DTYPES = {torch.float16: torch.float32, torch.complex32: torch.complex64}
"""These replace the dtypes that cannot hold the square of an ordinary gradient."""

_SLAB = 1 << 20  # elements at a time, which bounds the temporaries


def scales_key(moment_key: str) -> str:
    return f"{moment_key}_scales"


@dataclass(frozen=True)
class StateFormat:
    """A StateFormat makes, checks, saves and loads one tensor of an entry. This base has one fixed dtype."""

    is_converted: ClassVar[bool] = False  # whether a checkpoint has it in another form
    is_optional: ClassVar[bool] = False  # whether it starts anew where an entry lacks it

    key: str
    operand: Operand | None
    dtype: torch.dtype

    @property
    def keys(self) -> tuple[str, ...]:
        """Returns the keys of its tensors. The kernels find any others right after the first."""
        return (self.key,)

    def kernel_format(self, found: torch.dtype) -> Format:
        return found

    def like(self, template: Tensor) -> Tensor:
        """Returns a tensor with the shape and the sharding that this state has."""
        return template

    def allocate(self, template: Tensor) -> Entry:
        return {self.key: torch.zeros_like(self.like(template), dtype=self.dtype)}

    def why_unusable(self, entry: Entry, template: Tensor) -> str | None:
        """Says what is wrong, if anything, with a live tensor that has the right shape."""
        found = entry[self.key].dtype
        return None if found == self.dtype else f"{self.key} has dtype {found}, but must have {self.dtype}."

    def export(self, entry: Entry, template: Tensor) -> None:
        """Replaces the live tensor, if there is one, with its saved form. `entry` must be a copy."""

    def restore(self, saved: Tensor, old: Entry, template: Tensor) -> Entry:
        """Returns the live tensors. They share no memory with `saved`, unless that is already in `old`."""
        template = self.like(template)
        is_in_place = saved is old.get(self.key) and dtensor.same_elements(saved, template)
        device = dtensor.local(template).device
        if is_in_place and (saved.dtype, dtensor.local(saved).device) == (self.dtype, device):
            return {self.key: saved}  # a loader has filled it
        found = torch.empty_like(template, dtype=self.dtype)
        dtensor.local(found).copy_(self._encoded(dtensor.part_for(template, saved)))
        return {self.key: found}

    def _encoded(self, values: Tensor) -> Tensor:
        return values


@dataclass(frozen=True)
class FloatMoment(StateFormat):
    """This format keeps a moment in a floating-point dtype. The kernels take whichever one it has."""

    is_chosen: bool  # only a `state_dtype` that was asked for rounds what is loaded

    def why_unusable(self, entry: Entry, template: Tensor) -> str | None:
        found = entry[self.key].dtype
        if found not in memory.DTYPES or found.is_complex != template.is_complex():
            return f"{self.key} has dtype {found}, but the parameter has {template.dtype}."
        return (
            f"{self.key} is {found}, in which moments underflow. Convert it to float32."
            if found in PROMOTED_DTYPES
            else None
        )

    def restore(self, saved: Tensor, old: Entry, template: Tensor) -> Entry:
        dtype = self.dtype if self.is_chosen else torch.promote_types(saved.dtype, self.dtype)
        return StateFormat(self.key, self.operand, dtype).restore(saved, old, template)


@dataclass(frozen=True)
class Int8Moment(StateFormat):
    """This format keeps a moment in 8-bit codes, with a scale for each block of them."""

    is_converted = True

    int8_format: Int8Format

    @property
    def keys(self) -> tuple[str, ...]:
        return self.key, scales_key(self.key)

    def kernel_format(self, found: torch.dtype) -> Format:
        return self.int8_format

    def allocate(self, template: Tensor) -> Entry:
        # Blocks follow the logical order, so they are the same under any memory format.
        codes = torch.zeros_like(template, dtype=self.dtype, memory_format=torch.contiguous_format)
        scales = dtensor.local(codes).new_zeros(_block_count(codes), dtype=torch.uint8)
        return dict(zip(self.keys, (codes, scales)))

    def why_unusable(self, entry: Entry, template: Tensor) -> str | None:
        if problem := super().why_unusable(entry, template):
            return problem
        if not dtensor.local(entry[self.key]).is_contiguous():
            return f"{self.key} must be contiguous."
        scales, wanted = entry.get(scales_key(self.key)), Layout((_block_count(template),), (1,), torch.uint8)
        if not isinstance(scales, Tensor) or Layout.of(scales) != wanted:
            return f"{scales_key(self.key)} must be a contiguous uint8 tensor of shape {wanted.shape}."
        return None

    def export(self, entry: Entry, template: Tensor) -> None:
        if scales_key(self.key) in entry:
            codes, scales = entry[self.key], entry.pop(scales_key(self.key))
            entry[self.key] = values = torch.empty_like(codes, dtype=torch.bfloat16)
            int8.decode_into(dtensor.local(values), dtensor.local(codes), scales, self.int8_format)

    def restore(self, saved: Tensor, old: Entry, template: Tensor) -> Entry:
        found = self.allocate(template)
        codes, scales = found.values()
        int8.encode_into(dtensor.local(codes), scales, dtensor.part_for(template, saved), self.int8_format)
        return found


def _block_count(template: Tensor) -> int:
    return int(-(-dtensor.local(template).numel() // BLOCK))


class WeightCopy(StateFormat):
    """This format keeps a high-precision tensor that starts as the weight: a master, or an average."""

    is_optional = True

    def allocate(self, template: Tensor) -> Entry:
        found = super().allocate(template)
        dtensor.local(found[self.key]).copy_(dtensor.local(template).detach())
        return found


class RemainderMaster(StateFormat):
    """This format keeps the int16 that extends a bfloat16 weight to its float32 master."""

    is_converted = is_optional = True

    def export(self, entry: Entry, template: Tensor) -> None:
        live = entry.get(self.key)
        if isinstance(live, Tensor) and live.dtype == self.dtype and live.shape == template.shape:
            entry[self.key] = torch.empty_like(live, dtype=torch.float32)
            for whole, weight, remainder in zip(*map(_slabs, (entry[self.key], template, live))):
                whole.copy_(masters.join(weight.to(whole.device, torch.bfloat16), remainder))

    def _encoded(self, values: Tensor) -> Tensor:
        return masters.stored_as(values.float(), self.dtype)


@dataclass(frozen=True)
class LineState(StateFormat):
    """This format keeps a value for each row, each column or each matrix.

    For a (rows, columns) weight in n parts, the shapes are (rows, 1), (n, columns) and (n, 1).
    """

    is_optional = True

    sizes: tuple[tuple[int, int], ...]  # the dimensions in which it differs from the weight, with its sizes

    @classmethod
    def of(cls, slot: StateSlot, template: Tensor) -> "LineState | None":
        """Returns a slot's format, or `None` if this weight has no use for it or cannot be stepped."""
        shape = getattr(template, frameworks.WHOLE_SHAPE, None) or tuple(template.shape)
        if slot.view is None or 0 in shape:
            return None
        try:
            slot.view.check(shape)
        except ValueError:
            return None
        parts = parts_of(slot.view, shape)
        if slot.is_for_long_side and all(long_side(part.fans) != slot.along for part in parts):
            return None
        out, *ins = parts[0].dims
        sizes = [] if slot.along == Axis.ROWS else [(out, len(parts))]
        sizes += [(dim, 1) for dim in ins if slot.along != Axis.COLUMNS]
        return cls(slot.key, None, torch.promote_types(template.dtype, torch.float32), tuple(sizes))

    def like(self, template: Tensor) -> Tensor:
        return dtensor.resized(template, dict(self.sizes))


def _slabs(tensor: Tensor) -> tuple[Tensor, ...]:
    values: Tensor = torch.atleast_1d(dtensor.local(tensor).detach())
    return values.split(max(1, _SLAB * len(values) // values.numel())) if values.numel() else ()
