"""Groups in nanotron's form, which list (name, parameter) pairs under `"named_params"`."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..algorithms.adamw import AdamWAlgorithm
from ..algorithms.muon import MuonAlgorithm
from ..algorithms.selection import algorithm_of, naming
from ..common.param_groups import Group

SHARDED_BY_HAND = "its layer holds one shard as a plain tensor, but Muon needs the whole matrix."


class StageGroups(list[Group]):
    """A pipeline stage's groups. Empty means that it has no parameters, and is no slip to refuse."""


class RoutedParams(list[tuple[str, Tensor]]):
    """Named parameters with what Muon needs to know, since nanotron's groups have only these and an lr."""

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
    if not (muon and isinstance(named, RoutedParams)):
        return group
    group = naming(MuonAlgorithm if named.suits_muon else AdamWAlgorithm) | group
    if algorithm_of(group) is MuonAlgorithm:
        if named.is_shard:
            raise ValueError(f"{named[0][0]}: {SHARDED_BY_HAND}")
        group = {**named.muon_options, **group}
        if "lr" in group:
            group["lr"] = group["lr"] / named.lr_factor
    return group
