"""An optimizer's list of groups, as it grows: by `add_param_group`, and by parameters that are unfrozen."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from fused_optim_kernels.introspection import warn

from .algorithms.muon import MuonAlgorithm
from .algorithms.selection import ALGORITHM_KEY, Choices, options_of
from .common import clip_scopes, validate
from .common.errors import error_context
from .common.param_groups import Group, group_label, list_params, params_of
from .groups.late import LateParams
from .groups.named_params import as_torch_group
from .groups.routing import has_no_decay_mark
from .groups.stray_keys import warn_of_stray_keys
from .state.metadata import LIST_KEYS, METADATA_KEYS, SCHEDULED, GroupMetadata, as_json, read_metadata

_RATES = ("lr", "initial_lr", "max_lr", "min_lr")  # the last three are torch's schedulers'

CheckGroup = Callable[[Group, int], object]
"""Raises if a group, at this place in the list, cannot be stepped."""


class _Link:
    """A group that the optimizer made itself, whose lr follows another's unless someone sets its own."""

    def __init__(self, follower: Group, leader: Group, ratio: float):
        self._follower, self._leader, self._ratio = follower, leader, ratio
        self._seen = follower["lr"], leader["lr"]

    def follow(self) -> None:
        own, leaders = self._follower.get("lr"), self._leader.get("lr")
        if isinstance(own, Tensor) or isinstance(leaders, Tensor) or not isinstance(leaders, int | float):
            return
        if own == self._seen[0] and leaders != self._seen[1]:
            own = self._follower["lr"] = leaders * self._ratio
        self._seen = own, leaders


class GroupList:
    """One optimizer's groups. Whatever fails to join them changes nothing.

    Attributes:
        late: What is known of the model, if the optimizer was built from one.
    """

    def __init__(self, choices: Choices):
        self._choices, self._keys = choices, [option.name for option in options_of(choices)]
        self.late: LateParams | None = None
        self.replace([])

    def replace(self, groups: list[Group]) -> None:
        self.groups = groups
        self._ids: set[int] = set()  # of the parameters of the first `_counted` groups, when they were added
        self._counted = 0
        self._links: list[_Link] = []
        if self.late:
            self.late.look_again()
        self._link(0)

    def is_undecayed(self, param: Tensor, name: str) -> bool:
        """Whether the model's mark exempts a parameter from its group's weight decay.

        It gets no group of its own, since `dcp.load` fails on a group that its checkpoint lacks.
        """
        if self.late and name in self.late.undecayed:
            return self.late.undecayed[name]
        return has_no_decay_mark(param)

    def _link(self, start: int) -> None:
        for index in range(start, len(self.groups)):
            if "follows" in str(self.groups[index].get("fused_optim")):
                distance, ratio = read_metadata(self.groups[index]).follows or (0, 1)
                if distance and 0 <= index + distance < len(self.groups):
                    self._links.append(_Link(self.groups[index], self.groups[index + int(distance)], ratio))

    def follow_leaders(self) -> None:
        for link in self._links:
            link.follow()

    def _complete(self, group: Group, defaults: Group, fill_in: Callable[[Group], None]) -> Group:
        """A new group with all its keys."""
        group = dict(group)
        fill_in(group)
        group.update({key: validate.as_tuples(group[key]) for key in self._keys if key in group})
        group = _read_by_torch(group, defaults)
        GroupMetadata(as_json(group, SCHEDULED)).stamp(group)
        return group

    def add(self, given: Group, defaults: Group, fill_in: Callable[[Group], None], check: CheckGroup) -> None:
        """The caller's dict becomes the group, as in torch, or its last part if routing divides it."""
        start, muon = len(self.groups), MuonAlgorithm in self._choices
        with error_context(label := group_label(given, start)):
            group = as_torch_group(given, muon=muon)
        if "params" not in group:
            raise ValueError(f"{label} has no 'params'.")
        group = _read_by_torch(dict(group), {})
        parts, routed = [group], []
        if self.late and group["params"]:
            names = group.get("param_names")
            known = list(map(self.late.name_of, group["params"]))
            if not names or (muon and ALGORITHM_KEY.name not in group and any(known)):
                names = names or [name or f"param_groups.{start}.{i}" for i, name in enumerate(known)]
                scoped = clip_scopes.named(group, f"param_groups[{start}]")
                parts = self.late.route(scoped, routed := list(zip(names, group["params"])), muon=muon)
        with error_context(label):
            parts = [self._complete(part, defaults, fill_in) for part in parts]

        others = self._without(parts)
        for index, part in enumerate(parts):
            warn_of_stray_keys(part, start + index, self._choices)
            check(part, start + index)
            if self.late:
                lr, distance = parts[-1]["lr"], len(parts) - 1 - index
                follows = (distance, float(part["lr"] / lr)) if distance and lr else (distance, 1.0)
                read_metadata(part)._replace(is_added=True, follows=follows if distance else ()).stamp(part)
        if self.late and muon and ALGORITHM_KEY.name not in group:
            self.late.warn_of_strangers(routed)
        for old, lists in others:
            old.update(lists)
        if "named_params" not in given:
            given.clear()
            given.update(parts.pop())
            parts.append(given)
        self.groups += parts
        self._link(start)

    def _without(self, parts: list[Group]) -> list[tuple[Group, Group]]:
        """Refuses a parameter that is listed already, unless it joined unasked: its group must give it up."""
        self._ids.update(map(id, params_of(self.groups[self._counted :])))
        self._counted, new = len(self.groups), list(map(id, params_of(parts)))
        first = next((group for group in self.groups if group["params"]), None)
        if len({"param_names" in group for group in (first, *parts) if group and group["params"]}) > 1:
            raise ValueError("Either all parameter groups must have names, or none.")
        if self._ids.isdisjoint(new) and len(set(new)) == len(new):
            return []
        taken, joined, changes = set(new), self.joined(), {}
        for index, group in enumerate(self.groups):
            pairs = zip(group.get("param_names", ()), group["params"])
            kept = [(name, param) for name, param in pairs if not (id(param) in taken and name in joined)]
            if len(kept) < len(group.get("param_names", ())):
                changes[index] = {"param_names": [name for name, _ in kept], "params": [p for _, p in kept]}
        list(list_params([*(group | changes.get(i, {}) for i, group in enumerate(self.groups)), *parts]))
        return [(self.groups[index], lists) for index, lists in changes.items()]

    def _own(self) -> list[Group]:
        return [group for group in self.groups if not read_metadata(group).is_added]

    def joined(self, groups: Iterable[Group] | None = None) -> set[str]:
        """The late parameters in these groups. By default, those that joined by being unfrozen."""
        if not (self.late and self.late.places):
            return set()
        names = (
            name for g in (self._own() if groups is None else groups) for name in g.get("param_names", ())
        )
        return self.late.places.keys() & names

    def admit(
        self, names: Sequence[str], defaults: Group, fill_in: Callable[[Group], None], check: CheckGroup
    ) -> None:
        """Each goes to the group that it would have been in, or to a new one that is as far on as they."""
        late, own, start = self.late, self._own(), len(self.groups)
        assert late
        grown, new = [], list[Group]()
        for options, some in late.by_options(names):
            lists = {"params": [late.places[name].param for name in some], "param_names": some}
            if home := late.home_of(options, own):
                check(home | lists, start)
                grown.append((home, {key: [*home[key], *lists[key]] for key in lists}))
            else:
                group = self._complete(options | lists, defaults, fill_in)
                self._catch_up(group, start + len(new), own, defaults)
                check(group, start + len(new))
                new.append(group)
        for home, lists in grown:
            home.update(lists)
        self.groups += new
        self._counted = 0
        self._link(start)

    def _catch_up(self, group: Group, index: int, own: Sequence[Group], defaults: Group) -> None:
        """Gives a new group what schedulers have done to the first that has an lr, and a decay."""
        assert self.late
        options, made = self.late.options, dict(group)
        for key in ("lr", "weight_decay"):
            for leader in own:
                built = defaults | next(
                    (options[n] for n in leader.get("param_names", ()) if n in options), {}
                )
                if unit := 1.0 if _is_tensor_lr(built, key) else float(built[key]):
                    break
            else:
                continue
            ratio = float(made[key]) / unit
            if _is_tensor_lr(built, key):
                ratio = (made.get("lr_mult") or 1) / (built.get("lr_mult") or 1)
            for name in _RATES if key == "lr" else [key]:
                if name in leader:
                    group[name] = leader[name] if ratio == 1 else leader[name] * ratio
            if key == "lr":
                skipped = {*built, *self._keys, *LIST_KEYS, *METADATA_KEYS, *group}
                group.update({name: value for name, value in leader.items() if name not in skipped})
                place = next(place for place, other in enumerate(self.groups) if other is leader)
                read_metadata(group)._replace(follows=(place - index, ratio)).stamp(group)


def warn_of_frozen_additions(groups: Sequence[Group]) -> None:
    """On a resume, Lightning's fine-tuning callbacks bring back their groups, but freeze the layers again."""
    for index, group in enumerate(groups):
        if read_metadata(group).is_added and not any(param.requires_grad for param in group["params"]):
            warn(
                f"{group_label(group, index)} was added to the run that has been loaded, but is frozen now. "
                "To go on training it, set requires_grad again."
            )


def _read_by_torch(group: Group, defaults: Group) -> Group:
    """torch sees the group alone, since it compares each with all before it in quadratic time."""
    alone: Any = SimpleNamespace(param_groups=[], defaults=defaults)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*duplicate parameters")  # refused by name
        Optimizer.add_param_group(alone, group)
    return group


def _is_tensor_lr(group: Group, key: str) -> bool:
    """Schedulers change such a one in place, so it no longer shows what it was built with."""
    return key == "lr" and isinstance(group[key], Tensor)
