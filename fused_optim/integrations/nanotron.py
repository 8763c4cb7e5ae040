"""nanotron's interface to μP."""

from collections.abc import Iterable
from enum import Enum, auto
from typing import Any

from torch import Tensor

from ..algorithms import shape_scale
from ..common import parse
from ..groups.assign import Assigner, GroupedWeight
from ..groups.layers import MATRIX_ROLES
from ..groups.model_tree import Model, ModelTree
from ..groups.named_params import RoutedParams, StageGroups
from ..groups.routing import Routing


class ParametrizationMethod(Enum):
    """nanotron's choice between the standard parametrization, `STANDARD`, and its μP, `SPECTRAL_MUP`."""

    STANDARD = auto()
    SPECTRAL_MUP = auto()


def get_custom_lr_for_named_parameters(
    parametrization_method: ParametrizationMethod | str,
    lr: float,
    named_parameters: Iterable[tuple[str, Tensor]],
    model: Model,
) -> list[dict[str, Any]]:
    """Returns a group for each parameter, with its `"lr"` and its `"named_params"`, as nanotron does.

    `SPECTRAL_MUP` gives a matrix lr·fan_out/fan_in, from its global shape. That is nanotron's rule, but it
    is μP for SGD, and under AdamW it does not transfer across widths: `MuP` does. `Muon` takes that factor
    out again for the matrices that it orthogonalises, and scales them by √(fan_out/fan_in) instead.
    """
    given = getattr(parametrization_method, "name", parametrization_method)  # nanotron's own enum too
    method = parse.one_of(*ParametrizationMethod.__members__)("parametrization_method", given)
    is_spectral, lr = method == ParametrizationMethod.SPECTRAL_MUP.name, parse.real("lr", lr)
    tree = ModelTree(model)
    assigner = Assigner(routing := Routing(tree), (), muon=False)

    groups, seen = StageGroups(), set()
    for name, param in named_parameters:
        if id(param) not in tree.weights:
            raise ValueError(f"{name} is not a parameter of this model.")
        if id(param) in seen:
            continue
        seen.add(id(param))
        weight = tree.weights[id(param)]
        assignment = assigner.assign_one(GroupedWeight(weight))
        named = RoutedParams([(name, param)])
        named.suits_muon, named.is_shard = routing.use(weight).suits_muon, assignment.shards != (1, 1)
        named.muon_options = assignment.view | ({"adjust_lr_fn": shape_scale.SPECTRAL} if is_spectral else {})
        if is_spectral and assignment.role in MATRIX_ROLES:
            fan_out, fan_in = assignment.fans()
            named.lr_factor = fan_out / fan_in
        groups.append({"named_params": named, "lr": lr * named.lr_factor})
    return groups
