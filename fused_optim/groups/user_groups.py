"""This reads the groups that a user gives beside a model."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from fused_optim_kernels.introspection import warn

from ..algorithms.selection import NAME_KEY, named_by, with_both_keys
from ..common import clip_scopes, parse, validate
from ..common.param_groups import Group, error_context, first_of, keep_params
from ..tensors import frameworks
from ..types import Model
from .assign import GroupedWeight
from .model_tree import ModelTree, Weight
from .name_rules import PARSERS, Parsers, parse_options

_REPLACED = ("params", "param_names", "initial_lr")
_FOR_THE_SCHEDULER = ("lr_mult", "wd_mult", "max_lr", "min_lr", "start_wd", "end_wd")
_HIDDEN_SCALE = "the scheduler's own scale"  # a label that no user writes


def read_groups(
    groups: Any, tree: ModelTree, parsers: Parsers, *, muon: bool, mup: bool
) -> list[GroupedWeight]:
    members: dict[int, GroupedWeight] = {}
    for index, given in enumerate(parse.items("param_groups", groups)):
        with error_context(f"param_groups[{index}]"):
            if not isinstance(given, Mapping):
                raise ValueError(f"the group must be a dict with 'params', but is {type(given).__name__}.")
            keep_params(given)
            group = with_both_keys(dict(given)) if muon else dict(given)
            group = frameworks.torch_group(group, muon=muon, mup=mup)
            own = clip_scopes.named(_read_own_options(group, {**PARSERS, **parsers}), f"group {index}")
            for place, (name, param) in enumerate(_named(group)):
                outsider = Weight(param, [name or f"param_groups.{index}.{place}"], [])
                member = GroupedWeight(tree.weights.get(id(param), outsider), own, index)
                first = members.setdefault(id(param), member)
                if first.options != own:
                    raise ValueError(
                        f"{first.weight.name} is also in param_groups[{first.source}], with other options. "
                        "List each parameter in only one group."
                    )
    if missing := [w.name for key, w in tree.weights.items() if key not in members and w.param.requires_grad]:
        warn(f"param_groups leaves out {first_of(missing)}, which this optimizer will not update.")
    return list(members.values())


def check_some_are_in(model: Model, groups: Iterable[Any]) -> None:
    """Raises if the groups have parameters, and none is the model's. `read_groups` finds other mistakes."""
    given = set[int]()
    for group in groups:
        keep_params(group)
        with contextlib.suppress(TypeError, ValueError):
            given |= {id(param) for _, param in _named(group)}
    if given and given.isdisjoint(ModelTree(model).weights):
        raise ValueError(
            "None of these parameters is in the model that was passed as route. Is that model another copy?"
        )


def hide_scales(groups: Iterable[Any]) -> list[Any]:
    """Returns the groups with each `lr_scale` as a label, which grouping keeps and does not apply.

    timm's schedulers, and many training loops, multiply a group's lr by that key themselves.
    """
    hidden = []
    for group in groups:
        if isinstance(group, Mapping) and "lr_scale" in group:
            keep_params(group)
            group = {_HIDDEN_SCALE if key == "lr_scale" else key: value for key, value in group.items()}
        hidden.append(group)
    return hidden


def show_scales(groups: Iterable[Group]) -> None:
    """Gives the finished groups back the key that `hide_scales` has hidden."""
    for group in groups:
        if _HIDDEN_SCALE in group:
            group["lr_scale"] = group.pop(_HIDDEN_SCALE)


def _read_own_options(group: Group, parsers: Parsers) -> Group:
    labels = {} if named_by(group) else {key: group[key] for key in [NAME_KEY.name] if key in group}
    own = labels | parse_options(
        {k: value for k, value in group.items() if k in parsers and k not in labels}, parsers
    )
    for key, value in group.items():
        if key in _FOR_THE_SCHEDULER:
            own[key] = parse.real(key, value)
        elif key not in parsers and key not in _REPLACED:
            if hint := validate.suggestion(key, [*parsers, "params"], validate.NEAR_ENOUGH_FOR_A_TYPO):
                raise ValueError(f"{key!r} is not an option.{hint}")
            own[key] = validate.as_builtin(value)
    return own


def _named(group: Group) -> Iterator[tuple[str | None, Tensor]]:
    if "params" not in group:
        raise ValueError("the group has no 'params'.")
    params = group["params"]
    for item in [params] if isinstance(params, Tensor) else parse.items("params", params):
        name, param = item if isinstance(item, tuple) and len(item) == 2 else (None, item)
        if not isinstance(param, Tensor):
            raise ValueError(f"params must hold tensors, but holds {type(param).__name__}.")
        yield name, param
