"""A run's groups grow by `add_param_group`, and by parameters that are unfrozen.

Whatever fails to join them changes nothing.
"""

import warnings
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from fused_optim_kernels.introspection import warn

from ..algorithms import AdamWAlgorithm, MatrixAlgorithm, MuonAlgorithm, selection, shape_scale
from ..algorithms.selection import ALGORITHM_KEY, algorithm_of, options_of, uninherited, with_both_keys
from ..common import clip_scopes, derived, validate
from ..common.param_groups import Group, error_context, group_label, keep_params, list_params, params_of
from ..groups.adapters import warn_of_shared_lr
from ..groups.stray_keys import refuse_bare_kernels, warn_of_stray_keys
from ..state.metadata import LIST_KEYS, METADATA_KEYS, SCHEDULED, GroupMetadata, as_json, read_metadata
from ..tensors import frameworks
from .run_state import RunState

_RATES = ("lr", "initial_lr", "max_lr", "min_lr")  # the last three are torch's schedulers'


def add_group(run: RunState, given: Group, *, is_routed: bool = False) -> None:
    """Adds a group. As in torch, the caller's dict becomes the group, or its last part if it is divided.

    Args:
        is_routed: The group was made from a model, so the shapes of its weights need no guessing.
    """
    keep_params(given)
    start, muon = len(run.groups), MuonAlgorithm in run.algorithms
    with error_context(label := group_label(given, start)):
        group = frameworks.torch_group(with_both_keys(given) if muon else given, muon=muon)
    if "params" not in group:
        raise ValueError(f"{label} has no 'params'.")
    is_torchs = "params" in given  # and not a framework's, which is left as it is
    group = _read_by_torch(dict(group), {})
    parts, routed = _routed(run, group, muon)
    with error_context(label):
        parts = [_completed(run, part) for part in parts]
    shrunk = _shrunk_groups(run, parts)
    for index, part in enumerate(parts):
        warn_of_stray_keys(part, start + index, run.algorithms)
        algorithm = run.check_group(part, start + index)
        is_known = is_routed or (
            routed and run.model_info and all(map(run.model_info.name_of, part["params"]))
        )
        if not is_known and (isinstance(algorithm, MatrixAlgorithm) or algorithm.stacked_view):
            refuse_bare_kernels(part, start + index)
        if run.model_info:
            _mark_as_added(part, leader=parts[-1], distance=len(parts) - 1 - index)
    if run.model_info and muon and ALGORITHM_KEY.name not in group:
        run.model_info.warn_of_unknown(routed)

    for old, lists in shrunk:
        old.update(lists)
    if is_torchs:
        given.clear()
        given.update(parts.pop())
        parts.append(given)
    run.groups += parts
    run.link_groups(start)


def _routed(run: RunState, group: Group, muon: bool) -> tuple[list[Group], list[tuple[str, Tensor]]]:
    """Names and routes a group by what is known of the model. Returns its parts, and what was routed."""
    if not (run.model_info and group["params"]):
        return [group], []
    start, names = len(run.groups), group.get("param_names")
    known = list(map(run.model_info.name_of, group["params"]))
    if names and not (muon and ALGORITHM_KEY.name not in group and any(known)):
        return [group], []
    names = names or [name or f"param_groups.{start}.{index}" for index, name in enumerate(known)]
    named = list(zip(names, group["params"]))
    return run.model_info.route(clip_scopes.named(group, f"param_groups[{start}]"), named, muon=muon), named


def _mark_as_added(part: Group, leader: Group, distance: int) -> None:
    """A caller knows only the last part of a divided group, so the others follow its lr."""
    follows = (distance, float(part["lr"] / leader["lr"]) if leader["lr"] else 1.0) if distance else ()
    read_metadata(part)._replace(is_added=True, follows=follows).stamp(part)


def _completed(run: RunState, given: Group) -> Group:
    """Returns a new group with all its keys, some of which `defaults` cannot give."""
    group, defaults = dict(given), run.defaults
    algorithm = algorithm_of(defaults | group, run.algorithms)
    if MuonAlgorithm in run.algorithms:
        shape_scale.select(group)
        if algorithm is AdamWAlgorithm and not selection.named_by(group):
            algorithm = selection.other_algorithm(run.settings)
            group.update(selection.naming(algorithm) if algorithm is not AdamWAlgorithm else {})
        group.update(uninherited(algorithm, defaults) | group)
        for key, default in selection.own_defaults(algorithm, run.settings).items():
            group.setdefault(
                key, group.pop(f"adamw_{key}", default) if algorithm is AdamWAlgorithm else default
            )
    if algorithm.without_decay(defaults | group):
        group.setdefault("weight_decay", 0.0)
    group.update({key: _kept(group[key]) for key in _option_keys(run) if key in group})
    group = _read_by_torch(group, defaults)
    GroupMetadata(as_json(group, SCHEDULED)).stamp(group)
    return group


def _kept(value: Any) -> Any:
    """Returns an option as a group keeps it. As in torch, a list of floats stays the caller's own."""
    is_own = type(value) is list and len(value) <= 3 and all(type(item) is float for item in value)
    return value if is_own else validate.as_plain(value)


def _option_keys(run: RunState) -> list[str]:
    return [option.name for option in options_of(run.algorithms)]


def _shrunk_groups(run: RunState, parts: list[Group]) -> list[tuple[Group, Group]]:
    """Returns each group that loses unfrozen parameters to `parts`, with its new lists. Duplicates raise."""
    first = next((group for group in run.groups if group["params"]), None)
    if len({"param_names" in group for group in (first, *parts) if group and group["params"]}) > 1:
        raise ValueError("Either all parameter groups must have parameter names, or none of them.")
    new = list(map(id, params_of(parts)))
    if run.listed_ids().isdisjoint(new) and len(set(new)) == len(new):
        return []
    taken, joined, changes = set(new), run.joined(), {}
    for index, group in enumerate(run.groups):
        pairs = zip(group.get("param_names", ()), group["params"])
        kept = [(name, param) for name, param in pairs if not (id(param) in taken and name in joined)]
        if len(kept) < len(group.get("param_names", ())):
            changes[index] = {"param_names": [name for name, _ in kept], "params": [p for _, p in kept]}
    list(list_params([*(group | changes.get(i, {}) for i, group in enumerate(run.groups)), *parts]))
    return [(run.groups[index], lists) for index, lists in changes.items()]


def admit(run: RunState, params: Mapping[str, Tensor]) -> None:
    """Puts each left-out parameter into the group that it would have been in, which may be a new one."""
    info, start = run.model_info, len(run.groups)
    assert info
    own = [group for group in run.groups if not read_metadata(group).is_added]
    grown, new, ranks = (
        list[tuple[Group, Group]](),
        list[Group](),
        {name: rank for rank, name in enumerate(info.left_out)},
    )
    for options, some in info.by_options(params):
        lists: Group = {"params": [params[name] for name in some], "param_names": some}
        if home := info.home_of(options, own):
            run.check_group(home | lists, start)
            # In the model's order, whenever each has joined, since a flat checkpoint keeps no order.
            named = [*zip(home["param_names"], home["params"]), *zip(some, lists["params"])]
            named.sort(key=lambda pair: ranks.get(pair[0], -1))
            grown.append((home, {"params": [p for _, p in named], "param_names": [n for n, _ in named]}))
        else:
            group = _completed(run, options | lists)
            _catch_up(run, group, start + len(new), own)
            run.check_group(group, start + len(new))
            new.append(group)
    for home, lists in grown:
        home.update(lists)
    run.groups += new
    run.listed_ids(recount=True)
    warn_of_shared_lr(new, run.groups)
    run.link_groups(start)


def _catch_up(run: RunState, group: Group, index: int, own: Sequence[Group]) -> None:
    """Does to a new group what schedulers have done to the lr and the decay of the others."""
    derived.follow([*own, group])
    made = dict(group)
    for key in ("lr", "weight_decay"):
        if (found := _leader(run, own, key)) is None:
            continue
        leader, built = found
        if key == "lr" and isinstance(built[key], Tensor):
            ratio = (made.get("lr_mult") or 1) / (built.get("lr_mult") or 1)
        else:
            ratio = float(made[key]) / float(built[key])
        for name in filter(leader.__contains__, _RATES if key == "lr" else [key]):
            group[name] = leader[name] if ratio == 1 else derived.scaled(leader[name], ratio)
        if key == "lr":
            skipped = {*built, *_option_keys(run), *LIST_KEYS, *METADATA_KEYS, *group}
            group.update({name: value for name, value in leader.items() if name not in skipped})
            if "wd_mult" in leader and "wd_mult" not in made and not made["weight_decay"]:
                group["wd_mult"] = 0.0  # and not the one that a scheduler has given the leader
            derived.separate([leader, group])
            _catch_up_momentum(group, leader, is_in_betas="betas" in run.defaults)
            place = next(place for place, other in enumerate(run.groups) if other is leader)
            read_metadata(group)._replace(follows=(place - index, ratio)).stamp(group)


def _catch_up_momentum(group: Group, leader: Group, *, is_in_betas: bool) -> None:
    """Starts a new group where `OneCycleLR` or `CyclicLR` has taken the others' momentum."""
    if "max_momentum" not in leader:
        return
    if is_in_betas:
        group["betas"] = (leader["betas"][0], *group["betas"][1:])
    else:
        group["momentum"] = leader["momentum"]


def _leader(run: RunState, groups: Sequence[Group], key: str) -> tuple[Group, Group] | None:
    """Returns the first group that was not built with `key` at 0, and the options that it was built with."""
    assert run.model_info
    options = run.model_info.options
    for group in groups:
        built = run.defaults | next((options[n] for n in group.get("param_names", ()) if n in options), {})
        # Schedulers change a tensor lr in place, so it no longer shows what it was built with.
        if (key == "lr" and isinstance(built[key], Tensor)) or float(built[key]):
            return group, built
    return None


def warn_of_frozen_additions(groups: Sequence[Group]) -> None:
    """Warns after a resume, on which fine-tuning callbacks bring back their groups but freeze them again."""
    for index, group in enumerate(groups):
        if read_metadata(group).is_added and not any(param.requires_grad for param in group["params"]):
            warn(
                f"{group_label(group, index)} was added during the run that saved this checkpoint, but its "
                "parameters are frozen now. To keep training them, set requires_grad=True again."
            )


def _read_by_torch(group: Group, defaults: Group) -> Group:
    """Has torch check and fill in the group alone, since it would compare it with all the others."""
    alone: Any = SimpleNamespace(param_groups=[], defaults=defaults)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*duplicate parameters")  # we raise, with the name
        Optimizer.add_param_group(alone, group)
    return group
