"""A group's `lr` or `weight_decay` may be a multiple of a tensor that the user holds, and fills later."""

import weakref
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from . import torch_private
from .param_groups import Group

_KEYS = ("lr", "weight_decay")


class _Link:
    """This keeps a tensor at a multiple of its source, except when something else has set both."""

    def __init__(self, own: Tensor, source: Tensor, factor: float):
        self.source, self.factor = source, factor
        self._seen = self._look(own)

    def _look(self, own: Tensor) -> tuple[int, int, float]:
        # A write through `.data` or NumPy is not counted, but shows in the value, if that is on the host.
        value = self.source.item() if self.source.is_cpu else 0.0
        return torch_private.writes_to(self.source), torch_private.writes_to(own), value

    def follow(self, own: Tensor, holders: int, is_stepping: bool) -> None:
        """`holders` counts the groups that have the source, each of which a scheduler writes."""
        to_source, to_own, change = (now - then for now, then in zip(self._look(own), self._seen))
        if (to_source or bool(change)) > to_own * holders:
            with torch.inference_mode(own.is_inference()), torch.no_grad():
                own.copy_(self.source * self.factor)
        if to_source or change or is_stepping:
            self._seen = self._look(own)


_LINKS: dict[int, _Link] = {}  # by the id of the multiple, for as long as that lives


def link(own: Tensor, source: Tensor, factor: float) -> None:
    _LINKS[id(own)] = _Link(own, source, factor)
    weakref.finalize(own, _LINKS.pop, id(own), None)


def origin(value: Tensor) -> tuple[Tensor, float]:
    """Returns the user's tensor that this one follows, and the factor."""
    found = _LINKS.get(id(value))
    return (found.source, found.factor) if found else (value, 1.0)


def scaled(value: Any, factor: float) -> Any:
    """Returns the product. That of a tensor follows it."""
    product = value * factor
    if isinstance(value, Tensor):
        source, earlier = origin(value)
        link(product, source, earlier * factor)
    return product


def separate(groups: Sequence[Group]) -> None:
    """Gives groups that share a tensor `lr` one each, since torch's schedulers fill them in place.

    One on a GPU stays shared, so that filling it reaches the replays of a CUDA graph.
    """
    seen = set()
    for group in groups:
        lr = group["lr"]
        if isinstance(lr, Tensor) and lr.is_cpu and id(lr) in seen:
            group["lr"] = scaled(lr, 1)
        seen.add(id(lr))


def _values(groups: Iterable[Group]) -> Iterator[Any]:
    return (group.get(key) for group in groups for key in _KEYS)


@torch_private.never_compiled
def follow(groups: Sequence[Group], *, is_stepping: bool = False) -> None:
    """Brings the groups' multiples up to date."""
    holders = Counter(map(id, _values(groups)))
    for value in _values(groups):
        if found := _LINKS.get(id(value)):
            found.follow(value, holders[id(found.source)], is_stepping)


def links_of(groups: Sequence[Group]) -> list[tuple[Tensor, Tensor, float]]:
    """Returns the arguments of `link` that give a copy of these groups the same links."""
    follow(groups)
    return [(value, *origin(value)) for value in _values(groups) if id(value) in _LINKS]


def note_loaded(groups: Sequence[Group], defaults: Group, held: Container[int]) -> None:
    """Links the tensors that a load has made or filled, at the saved multipliers, from their values on.

    Args:
        held: The ids of the options that the groups had before. Those that follow nothing are the user's.
    """
    for group in groups:
        for key, multiplier in zip(_KEYS, ("lr_mult", "wd_mult")):
            if not isinstance(value := group.get(key), Tensor):
                continue
            source, factor = origin(value) if id(value) in held else (defaults.get(key), None)
            if source is defaults.get(key):
                factor = group.get(multiplier) or factor
            if isinstance(source, Tensor) and source is not value and factor is not None:
                link(value, source, factor)


def ids_in(groups: Sequence[Group]) -> set[int]:
    return set(map(id, _values(groups)))
