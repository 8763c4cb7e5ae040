"""Groups in nanotron's form, which list (name, parameter) pairs under `"named_params"`."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ..algorithms.adamw import AdamWAlgorithm
from ..algorithms.matrix import MatrixAlgorithm
from ..algorithms.muon import MuonAlgorithm
from ..algorithms.selection import algorithm_of, naming, with_both_keys
from ..common.param_groups import Group

SHARDED_BY_HAND = (
    "its layer holds one shard as a plain tensor without marks, but Muon needs the whole matrix."
)
_ROUTE = "_fused_optim_route"


class StageGroups(list[Group]):
    """A pipeline stage's groups. Empty means that it has no parameters, and is no slip to refuse."""


class Route(NamedTuple):
    """What Muon needs to know of a parameter, since nanotron's groups have only its name and an lr."""

    name: str
    lr: float
    lr_factor: float  # already in the lr
    suits_muon: bool
    is_unmarked_shard: bool
    muon_options: Mapping[str, Any]


class RoutedParams(list[tuple[str, Tensor]]):
    """One named parameter, with its route."""

    route: Route

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A release's pickle has the route's fields one by one, and some only if they were set."""
        fields = {"lr_factor": 1.0, "suits_muon": False, "is_shard": False, "muon_options": {}}
        self.route = state.get("route") or Route(
            self[0][0], math.nan, *(state.get(*item) for item in fields.items())
        )


def routed_group(param: Tensor, route: Route) -> Group:
    """The tensor gets the route too, since nanotron's `NamedOptimizer` passes on a bare list."""
    named = RoutedParams([(route.name, param)])
    named.route = route
    setattr(param, _ROUTE, tuple(route))  # plain, since `torch.save` keeps a tensor's attributes
    return {"named_params": named, "lr": route.lr}


def _route_of(group: Mapping[str, Any]) -> Route | None:
    if isinstance(named := group.get("named_params"), RoutedParams):
        return named.route
    params, lr = group.get("params"), group.get("lr")
    if not (isinstance(params, list) and len(params) == 1 and hasattr(params[0], _ROUTE)):
        return None
    # It outlives the groups that it was made for, so it must not apply to any other.
    route = Route(*getattr(params[0], _ROUTE))
    return route if isinstance(lr, float) and lr == route.lr else None


def has_mup_lr(group: Mapping[str, Any]) -> bool:
    route = _route_of(group)
    return route is not None and route.lr_factor != 1


def as_torch_group(group: Group, *, muon: bool) -> Group:
    """The group routed, and without `"named_params"`, which would put the weights into every checkpoint."""
    route = _route_of(group) if muon else None
    if muon:
        group = with_both_keys(group)
    if "named_params" in group:
        if "params" in group:
            raise ValueError("it has both 'params' and 'named_params'. Give one of them.")
        group = dict(group)
        group["params"] = list(group.pop("named_params"))
    if route is None:
        return group
    group = naming(MuonAlgorithm if route.suits_muon else AdamWAlgorithm) | group
    if issubclass(algorithm_of(group), MatrixAlgorithm):
        if route.is_unmarked_shard:
            raise ValueError(f"{route.name}: {SHARDED_BY_HAND}")
        group = {**route.muon_options, **group}
        if "lr" in group:
            group["lr"] = group["lr"] / route.lr_factor
    return group
