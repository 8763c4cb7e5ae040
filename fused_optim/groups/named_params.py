"""Groups in nanotron's form, which list (name, parameter) pairs under `"named_params"`."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..common.param_groups import Group

SHARDED_BY_HAND = "its layer holds one shard as a plain tensor, but Muon needs the whole matrix."


class StageGroups(list[Group]):
    """Empty only on a pipeline stage without parameters, so an optimizer need not refuse it as a slip."""


class RoutedParams(list[tuple[str, Tensor]]):
    """Carries what Muon needs to know, since a group of nanotron's has no other keys than this and lr."""

    suits_muon = False
    is_shard = False
    muon_options: Mapping[str, Any] = {}
    lr_factor = 1.0  # already in the group's lr


def has_mup_lr(group: Mapping[str, Any]) -> bool:
    named = group.get("named_params")
    return isinstance(named, RoutedParams) and named.lr_factor != 1


def as_torch_group(group: Group, *, muon: bool) -> Group:
    """A new group without `"named_params"`, which would put the weights into every checkpoint."""
    if "named_params" not in group:
        return group
    if "params" in group:
        raise ValueError("it has both 'params' and 'named_params'. Give one of them.")
    group = dict(group)
    named = group.pop("named_params")
    group["params"] = list(named)
    if muon and isinstance(named, RoutedParams) and group.setdefault("use_muon", named.suits_muon):
        if named.is_shard:
            raise ValueError(f"{named[0][0]}: {SHARDED_BY_HAND}")
        group = {**named.muon_options, **group}
        if "lr" in group:
            group["lr"] = group["lr"] / named.lr_factor
    return group
