"""Guard zones around every buffer, and a check of every access that Triton's interpreter makes."""

import contextlib
from collections import Counter
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

_GUARD = 256  # bytes, which keeps every alignment
_POISON = 0xFF  # NaN in every floating dtype
_UNFILLED = {"empty", "empty_like", "empty_strided", "new_empty"}
_FILLED = {
    "zeros",
    "zeros_like",
    "new_zeros",
    "full",
    "randn",
    "clone",
    "stack",
    "_to_copy",
    "sum",
    "ones",
    "where",
    "cat",
    "sqrt",
}


class Fences(TorchDispatchMode):
    """Moves each new buffer between two guard zones, and poisons those that torch leaves unfilled."""

    def __init__(self):
        super().__init__()
        self._buffers = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result, name = operation(*args, **(kwargs or {})), operation.overloadpacket.__name__
        if name not in _UNFILLED | _FILLED or result.is_meta or result.dtype == torch.bool:
            return result
        size = result.untyped_storage().nbytes()
        buffer = torch.full((size + 2 * _GUARD,), _POISON, dtype=torch.uint8, device=result.device)
        self._buffers.append(buffer)
        fenced = result.new_empty(0).set_(
            buffer.untyped_storage(), _GUARD // result.itemsize, result.shape, result.stride()
        )
        return fenced.copy_(result) if name in _FILLED else fenced

    def _alive(self):
        """A workspace is freed in place."""
        return [buffer for buffer in self._buffers if buffer.untyped_storage().nbytes()]

    def extents(self):
        return sorted((b.data_ptr() + _GUARD, b.data_ptr() + len(b) - _GUARD) for b in self._alive())

    def assert_intact(self):
        guards = [guard for buffer in self._alive() for guard in (buffer[:_GUARD], buffer[-_GUARD:])]
        assert not guards or torch.cat([guard.cpu() for guard in guards]).eq(_POISON).all()


@contextlib.contextmanager
def checked_accesses(fences):
    """Fails before an access outside the fenced buffers, and at an alignment hint that is false.

    Yields the bytes loaded and stored so far, by the address of their buffer.
    """
    from triton.runtime import interpreter

    builder, traffic, known = interpreter.InterpreterBuilder, Counter(), {}

    def check(pointers, mask):
        if known.get("count") != len(fences._buffers):
            known.update(count=len(fences._buffers), extents=np.array(fences.extents(), np.uint64).T.copy())
        addresses, width = (
            pointers.data[mask.data.astype(bool)],
            pointers.get_element_ty().primitive_bitwidth // 8,
        )
        if addresses.size:
            starts, ends = known["extents"]
            low, high = addresses.min(), addresses.max()
            index = np.searchsorted(starts, low, "right") - 1
            assert starts[index] <= low, "an access before every buffer, or through a false alignment hint"
            assert high + np.uint64(width) <= ends[index], "an access outside its buffer"
            traffic[int(starts[index])] += addresses.size * width

    def load(self, pointers, mask, *rest, run=builder.create_masked_load):
        check(pointers, mask)
        return run(self, pointers, mask, *rest)

    def store(self, pointers, value, mask, *rest, run=builder.create_masked_store):
        check(pointers, mask)
        return run(self, pointers, value, mask, *rest)

    def hint(pointer, name, values):
        # An operand that a pass does not use gets a hint too, so only a use of the pointer can be wrong.
        if name == "tt.divisibility" and (pointer.data % np.uint64(values[0])).any():
            pointer.data = np.ones_like(pointer.data)

    with (
        mock.patch.object(builder, "create_masked_load", load),
        mock.patch.object(builder, "create_masked_store", store),
        mock.patch.object(interpreter.TensorHandle, "set_attr", hint),
    ):
        yield traffic
