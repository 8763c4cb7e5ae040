"""Divides a model's groups among the children of a `MultiOptimizer`, where it has experts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from torch import Tensor

from ..common.param_groups import Group
from .late import LateParams


class ChildOf(Protocol):
    """Names the child of a parameter that has these options."""

    def __call__(self, param: Tensor, options: Mapping[str, Any]) -> str: ...


def divide(groups: Sequence[Group], child_of: ChildOf) -> dict[str, list[Group]]:
    children: dict[str, list[Group]] = {}
    for group in groups:
        parts: dict[str, list[Any]] = {}
        for name, param in group["params"]:
            parts.setdefault(child_of(param, group), []).append((name, param))
        for child, named in parts.items():
            children.setdefault(child, []).append(group | {"params": named})
    return children


def divide_late(late: LateParams, child_of: ChildOf, children: Sequence[str]) -> dict[str, LateParams]:
    """The last child takes those whose own does not exist."""
    divided = {child: replace(late, places={}) for child in children}
    for name, place in late.places.items():
        child = child_of(place.param, late.options.get(name, {}))
        divided[child if child in divided else children[-1]].places[name] = place
    return divided
