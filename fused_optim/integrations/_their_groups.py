"""A trainer groups the parameters for its own optimizer. These functions keep what its groups say."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..common.param_groups import params_of
from ..groups.model_tree import ModelTree
from ..groups.name_rules import PARSERS
from ..types import Group


def as_groups(params: Iterable[Any]) -> list[Group]:
    """Returns new groups with lists of bare tensors, from anything that torch's optimizers take."""
    listed = list(params)
    groups = []
    for group in listed if listed and isinstance(listed[0], Mapping) else [{"params": listed}]:
        items = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
        groups.append({**group, "params": [item[1] if isinstance(item, tuple) else item for item in items]})
    return groups


def _rule(names: Iterable[str], options: Group) -> Group:
    return {"pattern": f"^({'|'.join(map(re.escape, names))})$", **options}


def rules_for(
    model: nn.Module, groups: Sequence[Group], usual: Group, exempt: set[int], *, keep_exempt: bool
) -> list[Group]:
    """Returns the groups' options as rules. A group's own would come before the user's rules.

    Args:
        usual: The options of the whole optimizer, which need no rule.
        exempt: The ids of the parameters that the trainer does not decay, frozen ones included.
        keep_exempt: Whether those get a rule. If not, the optimizer's `decay_vectors` decides.
    """
    weights, rules = ModelTree(model).weights, []
    undecayed = {key: weight.name for key, weight in weights.items() if key in exempt}
    for group in groups:
        own = {key: value for key, value in group.items() if key in PARSERS and value != usual.get(key)}
        own.pop("lr_scale", None)  # which is for a scheduler to apply
        decay = group.get("weight_decay", usual["weight_decay"])
        own.pop("weight_decay", None)
        members = [key for key in map(id, group["params"]) if key in weights]
        if own and members:
            rules.append(_rule((weights[key].name for key in members), own))
        unusual = [key for key in members if decay != (0 if key in exempt else usual["weight_decay"])]
        if unusual:
            rules.append(_rule((weights[key].name for key in unusual), {"weight_decay": decay}))
        for key in unusual:
            undecayed.pop(key, None)
    if keep_exempt and undecayed and usual["weight_decay"]:
        rules.append(_rule(undecayed.values(), {"weight_decay": 0.0}))
    return rules


def lay_out_as(groups: Sequence[Group], optimizer: Optimizer) -> None:
    """Gives the optimizer these groups' sizes and order, unless its options divide one of them.

    torch loads only a checkpoint with its own groups, even those that are empty or alike.
    """
    ours = optimizer.param_groups
    homes = {id(param): group for group in ours for param in group["params"]}
    listed = list(map(id, params_of(groups)))
    if sorted(listed) != sorted(homes) or not listed:
        return
    names = {id(p): name for group in ours for name, p in zip(group["param_names"], group["params"])}
    laid_out = []
    for params in (group["params"] for group in groups):
        home = homes[id(params[0])] if params else homes[listed[0]]
        if any(homes[id(param)] is not home for param in params):
            return
        laid_out.append(home | {"params": list(params), "param_names": [names[id(p)] for p in params]})
    optimizer.param_groups = laid_out


def name_their_checkpoints(model: nn.Module, groups: Sequence[Group], optimizer: Optimizer) -> None:
    """Lets the optimizer load a checkpoint of these groups, which has no names, whatever its own are."""
    weights = ModelTree(model).weights
    if not all(id(param) in weights for param in params_of(groups)):
        return
    names = [[weights[id(param)].name for param in group["params"]] for group in groups if group["params"]]

    def add_names(_: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any] | None:
        saved = state_dict.get("param_groups", ())
        keys = params_of(saved)
        is_bare = all(isinstance(key, int) for key in keys) and not any("param_names" in one for one in saved)
        sizes = [len(group["params"]) for group in saved if group["params"]]
        if not is_bare or sizes != list(map(len, names)):
            return None
        lists = iter(names)
        named = [group | {"param_names": next(lists) if group["params"] else []} for group in saved]
        return state_dict | {"param_groups": named}

    optimizer.register_load_state_dict_pre_hook(add_names)
