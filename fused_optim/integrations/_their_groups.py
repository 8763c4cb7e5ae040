"""A trainer groups the parameters for its own optimizer. These functions keep what its groups say."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..common import parse
from ..common.param_groups import params_of
from ..groups.model_tree import ModelTree
from ..groups.name_rules import PARSERS, read_rules
from ..types import Group

_OPTIONS = [name for name in PARSERS if name != "lr_scale"]  # which in a group is for a scheduler to apply


def as_groups(params: Iterable[Any]) -> list[Group]:
    """Returns new groups with lists of bare tensors, from anything that torch's optimizers take."""
    listed = list(params)
    groups = []
    for group in listed if listed and isinstance(listed[0], Mapping) else [{"params": listed}]:
        items = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
        groups.append({**group, "params": [item[1] if isinstance(item, tuple) else item for item in items]})
    return groups


def rules_for(
    model: nn.Module, groups: Sequence[Group], usual: Group, exempt: set[int], options: Mapping[str, Any]
) -> list[Group]:
    """Returns the user's rules, and then the groups' options as rules. A group's own would come first.

    Args:
        usual: The rates of the whole optimizer, which need no rule.
        exempt: The ids of the parameters that the trainer does not decay, frozen ones included.
        options: The user's. A `decay_vectors` among them takes the place of `exempt`.
    """
    given = parse.items("rules", options.get("rules"))
    users, rules = read_rules(given), dict[str, tuple[Group, list[str]]]()
    homes = {id(param): usual | group for group in groups for param in group["params"]}
    for key, weight in ModelTree(model).weights.items():
        trainers = usual | {"weight_decay": 0.0} if key in exempt else usual
        home = homes.get(key, trainers)
        own = {name: home[name] for name in _OPTIONS if name in home and home[name] != usual.get(name)}
        if "decay_vectors" in options and home["weight_decay"] == trainers["weight_decay"]:
            own.pop("weight_decay", None)
        taken = {name for rule in users if rule.matches(weight) for name in rule.options}
        own = {name: value for name, value in own.items() if name not in taken}
        if own:
            rules.setdefault(repr(own), (own, []))[1].append(re.escape(weight.name))
    return [*given, *({"pattern": f"^({'|'.join(names)})$", **own} for own, names in rules.values())]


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
