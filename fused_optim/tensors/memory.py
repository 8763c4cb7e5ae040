"""Checks that tensors are plain memory, which a kernel can address without leaving it."""

from collections.abc import Sequence
from math import gcd
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ..common.torch_private import has_own_dispatch

Named = tuple[str, Tensor]

RESHARD = (
    "A forward pass without a backward pass leaves the gathered weights in the model: build the optimizer "
    "before it, or call reshard() on each fully_shard module first."
)
_PAST_THE_END = "reaches past the end of its storage. Was the storage freed or resized?"

DTYPES = {
    *(torch.float64, torch.float32, torch.bfloat16, torch.float16),
    *(torch.complex128, torch.complex64, torch.complex32),
}


class Layout(NamedTuple):
    """A Layout is all that a table knows of a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def as_real(self) -> "Layout":
        """Returns the layout in which each complex number is a pair of reals."""
        if not self.dtype.is_complex:
            return self
        return Layout((*self.shape, 2), (*(2 * stride for stride in self.strides), 1), self.dtype.to_real())

    def span(self) -> int:
        """Returns the number of bytes from the first element to the end of the last."""
        if 0 in self.shape:
            return 0
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))
        return (last + 1) * self.dtype.itemsize


def is_plain(value: object) -> bool:
    if not isinstance(value, Tensor):
        return False
    return value.layout == torch.strided and not value.is_nested and not has_own_dispatch(type(value))


def is_lazy_view(tensor: Tensor) -> bool:
    """Returns whether the tensor is a conjugate or negation that its memory does not show."""
    return tensor.is_conj() or tensor.is_neg()


def fits_storage(tensor: Tensor, span: int) -> bool:
    end = int(tensor.storage_offset()) * tensor.itemsize + span
    return span == 0 or (end <= tensor.untyped_storage().nbytes() and tensor.data_ptr() != 0)


def is_backed(tensor: Tensor) -> bool:
    """Returns whether the storage has room for every element. It has not if it was freed or shrunk."""
    return fits_storage(tensor, tensor.nbytes if tensor.is_contiguous() else Layout.of(tensor).span())


def check_backed(name: str, value: Any) -> None:
    """Raises for a plain tensor on which torch's own operations would leave the storage."""
    if is_plain(value) and not value.is_meta and not is_backed(value):
        raise RuntimeError(f"{name} {_PAST_THE_END}")


def check_addressable(name: str, tensor: Tensor, device: torch.device, dtypes: set[Any] = DTYPES) -> None:
    if problem := _why_not_addressable(tensor, device, dtypes):
        raise RuntimeError(f"{name} {problem}")


def check_writable(name: str, tensor: Tensor, device: torch.device, dtypes: set[Any] = DTYPES) -> None:
    check_addressable(name, tensor, device, dtypes)
    if is_lazy_view(tensor):
        raise RuntimeError(f"{name} is a lazily conjugated or negated view. Clone it first.")


def _why_not_addressable(tensor: Tensor, device: torch.device, dtypes: set[Any]) -> str | None:
    if is_lazy(tensor):
        return "is not initialised yet. Run a forward pass first."
    if tensor.layout != torch.strided:
        return f"is sparse ({tensor.layout}), which is not supported. An embedding needs sparse=False."
    if not is_plain(tensor):
        kind = "nested tensor" if tensor.is_nested else type(tensor).__name__
        return (
            f"is a {kind}, but only plain tensors, and subclasses that wrap one plain tensor, are supported."
        )
    if tensor.is_meta:
        return "is on the meta device, and so has no values. Materialise the model before step()."
    if tensor.device != device:
        return f"is on {tensor.device}, but the parameter is on {device}."
    if tensor.dtype not in dtypes:
        return f"has dtype {tensor.dtype}. Use float64, float32, bfloat16, float16 or a complex dtype."
    if not is_backed(tensor):
        is_freed = not tensor.untyped_storage().nbytes()
        cause = f" FSDP2 frees the weights that it gathers. {RESHARD}" if is_freed else ""
        return _PAST_THE_END + cause
    return None


def check_disjoint(tensors: Sequence[Named]) -> None:
    """Raises if a tensor shares an element with itself or with another. All must be on one device."""
    extents = []
    for name, tensor in tensors:
        if tensor.numel():
            span = tensor.nbytes if tensor.is_contiguous() else Layout.of(tensor).span()
            extents.append((tensor.data_ptr(), span, (name, tensor)))
    extents.sort(key=itemgetter(0))

    cluster: list[Named] = []
    cluster_end = 0
    for start, span, named in extents:
        if start >= cluster_end:
            _check_cluster(cluster, cluster_end)
            cluster = []
        cluster.append(named)
        cluster_end = max(cluster_end, start + span)
    _check_cluster(cluster, cluster_end)


def _plainly_has_no_repeats(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return True
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape)):
        if size > 1 and stride <= reach:
            return False
        reach += (size - 1) * stride
    return True


def _check_cluster(cluster: Sequence[Named], end: int) -> None:
    """Checks element by element, since tensors whose extents meet may only interleave, as columns do."""
    if not cluster or (len(cluster) == 1 and _plainly_has_no_repeats(cluster[0][1])):
        return
    start = cluster[0][1].data_ptr()
    unit = gcd(*(n for _, tensor in cluster for n in (tensor.itemsize, tensor.data_ptr() - start)))
    marks = torch.zeros((end - start) // unit, dtype=torch.bool, device="cpu")

    def cells(tensor: Tensor) -> Tensor:
        width = tensor.itemsize // unit
        strides = (*(stride * width for stride in tensor.stride()), 1)
        return marks.as_strided((*tensor.shape, width), strides, (tensor.data_ptr() - start) // unit)

    for index, (name, tensor) in enumerate(cluster):
        if cells(tensor).any():
            marks.zero_()
            cells(tensor).fill_(True)
            other = next(earlier for earlier, values in cluster[:index] if cells(values).any())
            raise RuntimeError(
                f"{name} shares memory with {other}, so their updates would race. "
                "To tie weights, use one Parameter in both places."
            )
        marked = None if _plainly_has_no_repeats(tensor) else marks.count_nonzero()
        cells(tensor).fill_(True)
        if marked is not None and marks.count_nonzero() - marked != cells(tensor).numel():
            raise RuntimeError(f"{name} overlaps itself (strides {tensor.stride()}). Clone it first.")
