"""Tests quickly whether a step's parameters and gradients are as they were in the last step."""

from collections.abc import Sequence
from itertools import compress
from operator import is_
from typing import Any

from torch import Tensor

from ..common import torch_private
from . import dtensor, wrappers


def _are_dtensors(tensors: Sequence[Any]) -> list[bool]:
    kinds = list(map(type, tensors))
    verdicts = {kind: dtensor.is_dtensor(one) for kind, one in dict(zip(kinds, tensors)).items()}
    return list(map(verdicts.__getitem__, kinds))


def locals_of(tensors: Sequence[Any]) -> list[Any]:
    """Returns `dtensor.local` of each tensor, several times as fast as a loop."""
    are_dtensors = _are_dtensors(tensors)
    found = torch_private.local_tensors(list(compress(tensors, are_dtensors)))
    if len(found) < len(tensors):
        take = iter(found).__next__
        found = [take() if is_dtensor else tensor for tensor, is_dtensor in zip(tensors, are_dtensors)]
    return list(map(wrappers.inner, found)) if wrappers.are_any_in(set(map(type, found))) else found


class Snapshot:
    """A Snapshot records some tensors' classes, layouts and placements. It keeps none of them alive."""

    def __init__(self, tensors: Sequence[Tensor]):
        self._are_dtensors = _are_dtensors(tensors)
        dtensors = list(compress(tensors, self._are_dtensors))
        self._meshes, self._placements = torch_private.meshes_and_placements(dtensors)
        self._guard = torch_private.metadata_guard([*tensors, *torch_private.local_tensors(dtensors)])

    def shows(self, tensors: Sequence[Tensor]) -> bool:
        """Returns whether `tensors` still match. It can give a false no, but never a false yes."""
        if _are_dtensors(tensors) != self._are_dtensors:
            return False
        dtensors = list(compress(tensors, self._are_dtensors))
        meshes, placements = torch_private.meshes_and_placements(dtensors)
        is_placed_alike = all(map(is_, meshes, self._meshes)) and placements == self._placements
        return is_placed_alike and self._guard(*tensors, *torch_private.local_tensors(dtensors))
