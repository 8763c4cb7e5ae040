"""Revalidates tensors on every step: users reallocate gradients, replace `p.data` and edit state."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ..common.torch_private import metadata_guard
from .memory import Layout, fits_storage, is_lazy_view, is_plain

_BLOCK = 128  # tensors looked at together, so that each is fetched into the cache only once


class OutOfDate(Exception):
    """A difference from what was planned. Planning again adapts, or says what is wrong."""


class LayoutGuard:
    """A check that tensors have the layouts that a table was built for. It keeps none of them alive."""

    def __init__(self, layouts: Sequence[Layout], device: torch.device):
        self.layouts = layouts
        self._spans = [layout.span() for layout in layouts]
        self._device = device
        self._present: list[bool] | None = None
        self._guards: list[Callable[..., bool]] = []  # one for each block
        self._addresses: list[int] | None = None

    def locate(
        self,
        tensors: Sequence[Any],
        present: list[bool] | None = None,
        on_change: Callable[[Sequence[Tensor]], None] | None = None,
    ) -> list[int]:
        """Returns the addresses of `tensors`, which stand for the `present` layouts, or for all.

        `on_change` is a further check, too slow to run unless a tensor has moved or changed.
        """
        blocks = [tensors[start : start + _BLOCK] for start in range(0, len(tensors), _BLOCK)]
        known = self._addresses is not None and present == self._present
        layouts = self.layouts if present is None else list(compress(self.layouts, present))
        addresses: list[int] = []
        for index, block in enumerate(blocks):
            if not (known and self._guards[index](*block)):
                known = False
                if not all(map(self._has_layout, block, layouts[index * _BLOCK : (index + 1) * _BLOCK])):
                    raise OutOfDate
            addresses += map(Tensor.data_ptr, block)

        # Resizing a storage moves it, so storages need no look while every address stays.
        if not known or addresses != self._addresses:
            spans = self._spans if present is None else compress(self._spans, present)
            if not all(map(fits_storage, tensors, spans)):
                raise OutOfDate
            if on_change:
                on_change(tensors)
            self._addresses = addresses
        if not known:
            self._present, self._guards = present, list(map(metadata_guard, blocks))
        assert self._addresses is not None
        return self._addresses  # the same integers as last time, which compare faster than equal ones

    def _has_layout(self, tensor: Any, layout: Layout) -> bool:
        return (
            is_plain(tensor)
            and not is_lazy_view(tensor)
            and tensor.device == self._device
            and Layout.of(tensor) == layout
        )
