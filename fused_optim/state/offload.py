"""Moves state between a device and the host, many tensors to a copy. If that fails, nothing has moved."""

import itertools
import mmap
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..common import torch_private
from ..tensors import dtensor
from .formats import Entry

COPY_BYTES = 2**28  # the most in one copy, unless a tensor is larger. The device needs as much to gather it.
_PORTABLE = 1  # cudaHostRegister's flag for memory that counts as pinned on every device


class StateTensor(NamedTuple):
    """A StateTensor is one tensor of an entry, with the device that it belongs on."""

    entry: Entry
    key: str
    home: torch.device

    @property
    def values(self) -> Tensor:
        found: Tensor = dtensor.local(self.entry[self.key])
        return found


def is_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu or tensor.is_meta


class _PinnedPages(mmap.mmap):
    """This is host memory that stays pinned until the last tensor on it dies, and is then released.

    torch's own pinned blocks are rounded up to a power of two, and stay pinned after they are freed.
    """

    _pinned: tuple[int, torch.device, int] | None = None  # the address, the device and the process

    def pin(self, address: int, device: torch.device) -> None:
        with torch.cuda.device(device):
            error = int(torch.cuda.cudart().cudaHostRegister(address, len(self), _PORTABLE))
            if error:
                with suppress(RuntimeError):  # CUDA reports the error again at the next launch
                    torch.ones(1, device=device)
                raise RuntimeError(
                    f"The optimizer could not pin {len(self):,} more bytes of host memory (CUDA error "
                    f"{error}). Free some host memory, or keep the state on the GPU."
                )
        self._pinned = address, device, os.getpid()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._pinned is None or is_finalizing():
            return
        address, device, process = self._pinned
        if process == os.getpid():  # a forked child cannot call CUDA
            with torch.cuda.device(device):
                torch.cuda.synchronize()  # a trainer's own asynchronous copy may still be reading it
                torch.cuda.cudart().cudaHostUnregister(address)


def has_memory_of_its_own(device: torch.device) -> bool:
    return not is_on_host(torch.empty(0, device=device))


def is_ready_to_stream(tensor: Tensor) -> bool:
    return tensor.is_cpu and (not tensor.numel() or tensor.is_pinned())


def on_host(template: Tensor, *, with_values: bool) -> Tensor:
    """Returns a tensor like this one on the CPU, so that state made like it never meets the device."""
    own = dtensor.local(template).detach()
    values = own.to("cpu") if with_values else torch.empty_like(own, device="cpu")
    return torch_private.with_local_tensor(template, values) if dtensor.is_dtensor(template) else values


def host_buffer(like: Tensor, device: torch.device) -> Tensor:
    """Returns memory for a tensor's values, which is pinned if they belong on a GPU."""
    if not (device.type == "cuda" and like.numel()):
        return torch.empty(like.shape, dtype=like.dtype, device="cpu")
    private = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
    pages = _PinnedPages(-1, like.nbytes, **private)
    buffer = torch.frombuffer(pages, dtype=like.dtype)  # its storage keeps the pages alive
    pages.pin(buffer.data_ptr(), device)
    return buffer.view(like.shape)


def to_host(places: Sequence[StateTensor], *, to_stream: bool = False) -> None:
    """Moves what is on a device. With `to_stream`, it also pins what is on the host already."""
    moved: list[tuple[StateTensor, Tensor]] = []
    is_there = is_ready_to_stream if to_stream else is_on_host
    for some in _in_copies([place for place in places if not is_there(place.values)]):
        joined = _joined(some)
        moved += zip(some, _parts(host_buffer(joined, some[0].home).copy_(joined), some))
        del joined
    _replace(moved)


def to_devices(places: Sequence[StateTensor]) -> None:
    moved: list[tuple[StateTensor, Tensor]] = []
    away = [p for p in places if p.values.is_cpu and is_on_host(p.values) and has_memory_of_its_own(p.home)]
    for some in _in_copies(away):
        parts = _parts(_joined(some).to(some[0].home, copy=True), some)
        # Each gets memory of its own again, which a trainer can free or a file can hold alone.
        moved += zip(some, parts if len(parts) == 1 else [part.clone() for part in parts])
        del parts
    _replace(moved)


def _in_copies(places: Sequence[StateTensor]) -> Iterator[list[StateTensor]]:
    alike = defaultdict(list)
    for place in places:
        alike[place.values.device, place.home, place.values.dtype].append(place)
    for same in alike.values():
        some, size = list[StateTensor](), 0
        for place in same:
            if some and size + place.values.nbytes > COPY_BYTES:
                yield some
                some, size = [], 0
            some.append(place)
            size += place.values.nbytes
        yield some


def _outermost_first(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.ndim), key=lambda dim: -tensor.stride()[dim])


def _joined(places: Sequence[StateTensor]) -> Tensor:
    """Joins the tensors' elements in memory order. It is a view if they adjoin, as `to_host` leaves them."""
    flats = [place.values.permute(_outermost_first(place.values)).reshape(-1) for place in places]
    if len(flats) == 1:
        return flats[0]
    if all(_follows(first, second) for first, second in itertools.pairwise(flats)):
        return flats[0].as_strided([sum(map(len, flats))], [1])
    return torch.cat(flats)


def _follows(first: Tensor, second: Tensor) -> bool:
    is_next = first.storage_offset() + len(first) == second.storage_offset()
    is_dense = first.is_contiguous() and second.is_contiguous()
    return bool(is_next) and is_dense and first.untyped_storage() is second.untyped_storage()


def _parts(joined: Tensor, places: Sequence[StateTensor]) -> list[Tensor]:
    parts = []
    for place, flat in zip(places, joined.split([place.values.numel() for place in places])):
        order = _outermost_first(place.values)
        inverse = [order.index(dim) for dim in range(len(order))]
        parts.append(flat.view([place.values.shape[dim] for dim in order]).permute(inverse))
    return parts


def _replace(moved: Sequence[tuple[StateTensor, Tensor]]) -> None:
    for (entry, key, _), values in moved:
        old: Any = entry[key]
        entry[key] = torch_private.with_local_tensor(old, values) if dtensor.is_dtensor(old) else values
