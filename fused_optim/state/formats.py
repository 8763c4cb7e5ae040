"""The formats in which moments and masters are kept. docs/extending.md says how to add one.

Whatever the format, a checkpoint holds a floating-point tensor of the parameter's shape: 8-bit moments as
bfloat16, and remainders as the float32 master. Both are exact, and reshard like any other tensor.

A `template` is a tensor with the weight's values, which lies on the ranks as its state must.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from fused_optim_kernels.eager import int8, masters
from fused_optim_kernels.int8_formats import BLOCK, Int8Format
from fused_optim_kernels.table import Format, Operand

from ..tensors import dtensor, memory
from ..tensors.memory import Layout

Entry = dict[str, Any]
"""One parameter's state."""

MASTER_KEY = "master_param"
WIDER = {torch.float16: torch.float32, torch.complex32: torch.complex64}
"""For the dtypes that cannot hold the square of an ordinary gradient."""

_SLAB = 1 << 20  # elements at a time, which bounds the temporaries


def scales_key(moment_key: str) -> str:
    return f"{moment_key}_scales"


@dataclass(frozen=True)
class StateFormat:
    """How one of an entry's tensors is made, checked, saved and loaded. This base has one fixed dtype."""

    is_converted: ClassVar[bool] = False  # whether a checkpoint has it in another form

    key: str
    operand: Operand
    dtype: torch.dtype

    @property
    def keys(self) -> tuple[str, ...]:
        """Those of its tensors. The kernels find any others right after the first."""
        return (self.key,)

    def kernel_format(self, found: torch.dtype) -> Format:
        return found

    def allocate(self, template: Tensor) -> Entry:
        return {self.key: torch.zeros_like(template, dtype=self.dtype)}

    def why_unusable(self, entry: Entry, template: Tensor) -> str | None:
        """What is wrong with a live tensor that has the right shape."""
        found = entry[self.key].dtype
        return None if found == self.dtype else f"{self.key} has dtype {found}, but must have {self.dtype}."

    def export(self, entry: Entry, template: Tensor) -> None:
        """Puts the saved form in place of the live one, in a copy of an entry, if that has it."""

    def restore(self, saved: Tensor, old: Entry, template: Tensor) -> Entry:
        """Its live tensors. They share nothing with `saved`, unless that is the `old` entry's own."""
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
    """A moment in a floating-point dtype. The kernels take whichever one it has."""

    is_chosen: bool  # only a `state_dtype` that was asked for rounds what is loaded

    def why_unusable(self, entry: Entry, template: Tensor) -> str | None:
        found = entry[self.key].dtype
        if found not in memory.DTYPES or found.is_complex != template.is_complex():
            return f"{self.key} has dtype {found}, but the parameter has {template.dtype}."
        return f"{self.key} is {found}, in which moments underflow." if found in WIDER else None

    def restore(self, saved: Tensor, old: Entry, template: Tensor) -> Entry:
        dtype = self.dtype if self.is_chosen else torch.promote_types(saved.dtype, self.dtype)
        return StateFormat(self.key, self.operand, dtype).restore(saved, old, template)


@dataclass(frozen=True)
class Int8Moment(StateFormat):
    """A moment in 8-bit codes, with a scale for each block of them."""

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
        codes, scales = (found := self.allocate(template)).values()
        int8.encode_into(dtensor.local(codes), scales, dtensor.part_for(template, saved), self.int8_format)
        return found


def _block_count(template: Tensor) -> int:
    return int(-(-dtensor.local(template).numel() // BLOCK))


class Float32Master(StateFormat):
    """A float32 copy of a 16-bit weight."""

    def allocate(self, template: Tensor) -> Entry:
        found = super().allocate(template)
        dtensor.local(found[self.key]).copy_(dtensor.local(template).detach())
        return found


class RemainderMaster(StateFormat):
    """The int16 that makes a bfloat16 weight the same float32."""

    is_converted = True

    def export(self, entry: Entry, template: Tensor) -> None:
        live = entry.get(self.key)
        if isinstance(live, Tensor) and live.dtype == self.dtype and live.shape == template.shape:
            entry[self.key] = torch.empty_like(live, dtype=torch.float32)
            for whole, weight, remainder in zip(*map(_slabs, (entry[self.key], template, live))):
                whole.copy_(masters.join(weight.to(whole.device, torch.bfloat16), remainder))

    def _encoded(self, values: Tensor) -> Tensor:
        return masters.stored_as(values.float(), self.dtype)


def _slabs(tensor: Tensor) -> tuple[Tensor, ...]:
    values: Tensor = torch.atleast_1d(dtensor.local(tensor).detach())
    return values.split(max(1, _SLAB * len(values) // values.numel())) if values.numel() else ()
