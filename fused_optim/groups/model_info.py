"""An optimizer remembers its model, so that a parameter which joins later gets the right options."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import repeat
from typing import Any, NamedTuple

from torch import Tensor

from fused_optim_kernels.introspection import warn

from ..algorithms import AdamWAlgorithm
from ..algorithms.matrix_view import VIEW_OPTIONS
from ..algorithms.selection import ALGORITHM_KEY, NAME_KEY, algorithm_of, named_by, naming
from ..common import derived
from ..common.param_groups import Group, first_of, params_of
from ..common.torch_private import fsdp2_shards_by_gathered_id
from ..tensors.gradients import gradient_of
from .model_tree import Statistics
from .name_rules import VIEW_KEYS, foreign_keys


class ParamSlot(NamedTuple):
    """This is where a model keeps a parameter. Holding the tensor would keep one that sharding replaced."""

    table: dict[str, Any]
    attribute: str
    joins_when_trainable: bool  # and not only through `add_param_group`

    @property
    def param(self) -> Any:
        return self.table.get(self.attribute)


@dataclass
class ModelInfo:
    """This is what building from a model found.

    Attributes:
        left_out: The parameters that were frozen or not in the given groups, by name.
        options: The group options of every parameter. Parameters with equal options share one dict.
        problems: What building would have raised, had a parameter been trainable.
        is_plain: Whether routing alone made the groups, without rules or multipliers.
        undecayed: For each parameter that the model marks as free of decay, whether the mark counts.
        statistics: Where its running statistics are, which `averaged()` puts back.
    """

    left_out: dict[str, ParamSlot]
    options: dict[str, Group]
    problems: dict[str, str]
    is_plain: bool
    undecayed: dict[str, bool] = field(default_factory=dict)
    statistics: Statistics = field(default_factory=dict)
    _waiting: tuple[list[Any], list[str]] | None = field(default=None, init=False)
    _names: dict[int, str] = field(default_factory=dict, init=False)

    def to_plain(self) -> dict[str, Any]:
        plain = {one.name: getattr(self, one.name) for one in fields(self) if one.init}
        return plain | {"left_out": {name: tuple(slot) for name, slot in self.left_out.items()}}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "ModelInfo":
        left_out = {name: ParamSlot(*slot) for name, slot in plain["left_out"].items()}
        return replace(cls(**plain), left_out=left_out)

    def look_again(self) -> None:
        """Has `unfrozen` find the waiting parameters anew, since the groups have been replaced."""
        self._waiting = None

    def stop_waiting_for(self, names: Iterable[str]) -> None:
        self.left_out = self.left_out | {
            n: self.left_out[n]._replace(joins_when_trainable=False) for n in names
        }
        self.look_again()

    def absent(self, groups: Sequence[Group]) -> dict[str, Tensor]:
        """Returns the left-out parameters that are still not in the groups, under any name."""
        ids = set(map(id, params_of(groups)))
        names = {name for group in groups for name in group.get("param_names", ())}
        shards = fsdp2_shards_by_gathered_id() if self.left_out else {}
        slots = ((name, slot) for name, slot in self.left_out.items() if name not in names)
        found = ((name, shards.get(id(slot.param), slot.param)) for name, slot in slots)
        return {name: param for name, param in found if param is not None and id(param) not in ids}

    def unfrozen(self, groups: Sequence[Group], *, with_a_gradient: bool) -> dict[str, Tensor]:
        """Returns those that should join now. It runs on each read of the groups, so it must be quick."""
        if self._waiting is not None:
            params = list(map(dict.get, *self._waiting))
            if not any(map(getattr, params, repeat("requires_grad"), repeat(False))):
                return {}
            if with_a_gradient and all(param is None or gradient_of(param) is None for param in params):
                return {}
        waiting = {n: p for n, p in self.absent(groups).items() if self.left_out[n].joins_when_trainable}
        slots = [self.left_out[name] for name in waiting]
        self._waiting = [slot.table for slot in slots], [slot.attribute for slot in slots]
        for param, slot in zip(waiting.values(), slots):
            if slot.param.requires_grad and not param.requires_grad:  # FSDP2's gathered copy was unfrozen
                param.requires_grad_()
        found = {name: param for name, param in waiting.items() if param.requires_grad}
        return {} if with_a_gradient and all(gradient_of(p) is None for p in found.values()) else found

    def name_of(self, param: Tensor) -> str | None:
        name = self._names.get(id(param))
        if name is None or self.left_out[name].param is not param:
            self._names = {id(slot.param): name for name, slot in self.left_out.items()}
        return self._names.get(id(param))

    def options_of(self, name: str) -> Group:
        if name in self.problems:
            raise ValueError(self.problems[name])
        return self.options[name]

    def by_options(self, names: Iterable[str]) -> Iterator[tuple[Group, list[str]]]:
        found: dict[int, tuple[Group, list[str]]] = {}
        for name in names:
            options = self.options_of(name)
            found.setdefault(id(options), (options, []))[1].append(name)
        return iter(found.values())

    def home_of(self, options: Group, groups: Iterable[Group]) -> Group | None:
        """Returns the group that such parameters would have been in, unless a load has rerouted it."""
        keys = [(option.name, option.default) for option in VIEW_OPTIONS]
        for group in groups:
            has_same_view = all(group.get(*key) == options.get(*key) for key in keys)
            is_routed_alike = algorithm_of(group) is algorithm_of(options) and has_same_view
            if is_routed_alike and any(self.options.get(n) is options for n in group.get("param_names", ())):
                return group
        return None

    def route(self, given: Group, named: Sequence[tuple[str, Tensor]], *, muon: bool) -> list[Group]:
        """Divides an added group into parts. Its own options come first, and other scales multiply."""
        own = {key: value for key, value in given.items() if key not in ("params", "param_names")}
        parts: list[Group] = []
        made: dict[int, Group] = {}
        for name, param in named:
            known = self.name_of(param)
            options = self.options_of(known) if known else _UNKNOWN[muon]
            if id(options) not in made:
                part: Group = _beneath(own, options) | {"params": []}
                made[id(options)] = next((other for other in parts if _are_alike(other, part)), part)
                if made[id(options)] is part:
                    parts.append(part)
            made[id(options)]["params"].append((name, param))
        return parts

    def warn_of_unknown(self, named: Sequence[tuple[str, Tensor]]) -> None:
        if unknown := [name for name, param in named if self.name_of(param) is None and param.ndim > 1]:
            warn(
                f"{first_of(unknown)} was not in the model when the optimizer was built, so its role is "
                f"unknown, and it gets AdamW. Give its group {ALGORITHM_KEY.name}=True or False."
            )


_UNKNOWN = {False: {}, True: naming(AdamWAlgorithm)}


def _beneath(own: Group, options: Group) -> Group:
    part = options | own
    if "lr" in own and "lr_mult" not in own:  # which a scheduler works out anew
        scale = part.pop("lr_mult", None)
        part["lr"] = own["lr"] if scale in (None, 1) else derived.scaled(own["lr"], scale)
    if "weight_decay" in own and "wd_mult" not in own:
        part.pop("wd_mult", None)
    if ALGORITHM_KEY.name in own and (
        own[ALGORITHM_KEY.name] != options.get(ALGORITHM_KEY.name, True)
        or named_by(own) not in (None, algorithm_of(options))
    ):
        views = VIEW_KEYS if algorithm_of(own).IS_ELEMENTWISE else ()
        unused = {
            *foreign_keys(algorithm_of(own)),
            *views,
            "eps",
            "betas",
            "hyperball",
            NAME_KEY.name,
        } - own.keys()
        return {key: value for key, value in part.items() if key not in unused}
    return part


def _are_alike(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    return first.keys() == second.keys() and all(
        key == "params" or first[key] is second[key] or (first[key] == second[key]) is True for key in first
    )
