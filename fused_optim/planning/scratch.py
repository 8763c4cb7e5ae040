"""This holds the small tensors that a step works in, so that it allocates none once a weight has moved."""

import math

import torch
from torch import Tensor


class Scratch:
    """This is one plan's small tensors, by name. Its tasks run in turn, so they share those of a name."""

    def __init__(self, device: torch.device):
        self._device = device
        self._memory: dict[tuple[str, torch.dtype], Tensor] = {}
        self._views: dict[tuple[str, torch.dtype, tuple[int, ...]], Tensor] = {}

    def get(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Returns a tensor of any values. It allocates only for a larger size than the name has had."""
        if (name, dtype, shape) not in self._views:
            size, memory = math.prod(shape), self._memory.get((name, dtype))
            if memory is None or len(memory) < size:
                memory = self._memory[name, dtype] = torch.zeros(size, dtype=dtype, device=self._device)
                self._views.clear()  # or they would keep the smaller one alive
            self._views[name, dtype, shape] = memory[:size].view(shape)
        return self._views[name, dtype, shape]
