"""Revalidates tensors on every step: users reallocate gradients, replace `p.data` and edit state."""

from collections.abc import Callable, Sequence
from itertools import compress, count, repeat
from operator import gt, is_not, ne
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ..common.torch_private import metadata_guard
from .memory import Layout, fits_storage, is_lazy_view, is_plain

_Check = Callable[[Sequence[Tensor]], None]
_BLOCK = 128  # tensors looked at together, so that each is fetched into the cache only once


def _fails(*tensors: Tensor) -> bool:
    return False


class OutOfDate(Exception):
    """This is raised when a tensor differs from the plan. Planning again adapts, or says what is wrong."""


class LayoutGuard:
    """A LayoutGuard checks that tensors have the layouts that a table was built for. It keeps none alive."""

    def __init__(self, layouts: Sequence[Layout], devices: Sequence[torch.device]):
        self.layouts = layouts
        self._spans = [layout.span() for layout in layouts]
        self._devices = devices
        self._guards: list[Callable[..., bool]] = [_fails] * len(layouts)  # one for each tensor
        self._block_guards: dict[int, Callable[..., bool]] = {}  # one for each block that has them all
        self._addresses = [0] * len(layouts)
        self._sizes = [0] * len(layouts)  # of the storages, which can shrink and keep their addresses
        self._present = [False] * len(layouts)
        self._unchecked: set[int] = set()  # storages

    def locate(
        self, tensors: Sequence[Any], present: list[bool] | None = None, on_change: _Check | None = None
    ) -> list[int]:
        """Returns the addresses of `tensors`, with 0 for each that is not `present`.

        `on_change` is a further check, too slow to run unless a tensor has moved or changed.
        """
        addresses: list[int] = []
        sizes: list[int] = []
        has_all = present is None or False not in present
        for start in range(0, len(tensors), _BLOCK):
            block = tensors[start : start + _BLOCK]
            if has_all or all(map(is_not, block, repeat(None))):
                if not self._block_guards.get(start, _fails)(*block):
                    self._check_layouts(block, start)
                    self._block_guards[start] = metadata_guard(block)
                addresses += map(Tensor.data_ptr, block)
                sizes += map(UntypedStorage.nbytes, map(Tensor.untyped_storage, block))
            else:
                for index, tensor in enumerate(block, start):
                    if tensor is not None and not self._guards[index](tensor):
                        self._check_layouts([tensor], index)
                        self._guards[index] = metadata_guard([tensor])
                addresses += [0 if tensor is None else tensor.data_ptr() for tensor in block]
                sizes += [0 if tensor is None else tensor.untyped_storage().nbytes() for tensor in block]

        if present and present != self._present:  # a freed storage's address is 0 too
            self._unchecked.update(compress(count(), map(gt, present, self._present)))
            self._present = present
        if addresses != self._addresses or sizes != self._sizes or self._unchecked:
            self._check_storages(tensors, addresses, sizes)
            if on_change:
                on_change(tensors)
            self._addresses, self._sizes, self._unchecked = addresses, sizes, set()
        return self._addresses  # the same integers as last time, which compare faster than equal ones

    def _check_storages(self, tensors: Sequence[Any], addresses: list[int], sizes: list[int]) -> None:
        moved = compress(count(), map(ne, addresses, self._addresses))
        resized = compress(count(), map(ne, sizes, self._sizes))
        for index in self._unchecked.union(moved, resized):
            if tensors[index] is not None and not fits_storage(tensors[index], self._spans[index]):
                raise OutOfDate

    def _check_layouts(self, tensors: Sequence[Any], start: int) -> None:
        own = slice(start, start + len(tensors))
        if not all(map(_has_layout, tensors, self.layouts[own], self._devices[own])):
            raise OutOfDate
        self._unchecked.update(range(start, start + len(tensors)))


def _has_layout(tensor: Any, layout: Layout, device: torch.device) -> bool:
    is_addressable = is_plain(tensor) and not is_lazy_view(tensor) and tensor.device == device
    return is_addressable and Layout.of(tensor) == layout
