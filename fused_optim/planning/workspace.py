"""The scratch memory of one device."""

import weakref

import torch
from torch import Tensor


class Workspace:
    """Bytes that plans share, and in which none may keep anything. They are allocated when first needed."""

    def __init__(self, device: torch.device):
        self._memory = torch.empty(0, dtype=torch.uint8, device=device)

    def at_least(self, size: int) -> Tensor:
        """Once it returns another tensor, the last one has no memory behind it."""
        storage = self._memory.untyped_storage()
        if min(len(self._memory), storage.nbytes()) < size:
            storage.resize_(0)  # at once, though idle plans have views of it
            self._memory = self._memory.new_empty(size)
        return self._memory

    def free_with(self, state: Tensor) -> None:
        """A trainer that takes the state away wants the device's memory for something else."""
        storage = self._memory.untyped_storage()
        self._watch = weakref.ref(state.untyped_storage(), lambda _: storage.resize_(0))
