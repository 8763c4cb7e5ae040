"""One object holds all that a run remembers. Everything else in the engine is a cache."""

import math
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from ..algorithms import Algorithm, MatrixAlgorithm, selection
from ..common.param_groups import Group, error_context, group_label, param_name, params_of
from ..distributed.parallelism import Parallelism
from ..groups.model_info import ModelInfo
from ..planning.hyperparameters import check_group, read_rate
from ..state.metadata import read_metadata
from ..state.precision import Precision
from ..state.settings import Settings
from ..state.store import StateStore
from .policy import GradNorm, recent_norms, saved_norms
from .record import SkipCounter


class LrLink:
    """This keeps the lr of a group that we added at a ratio to another group's, unless someone sets it.

    A scheduler that multiplies all rates, the first group's too, does not count as setting it.
    """

    def __init__(self, follower: Group, leader: Group, first: Group, ratio: float):
        self._groups, self._ratio = (follower, leader, first), ratio
        self._seen = [group.get("lr") for group in self._groups]

    def follow(self) -> None:
        rates: list[Any] = [group.get("lr") for group in self._groups]
        if not all(isinstance(lr, int | float) for lr in (*rates[:2], *self._seen[:2])):
            self._seen = rates
            return
        if rates[1] != self._seen[1] and (rates[0] == self._seen[0] or self._is_only_scheduled(rates)):
            rates[0] = self._groups[0]["lr"] = rates[1] * self._ratio
        self._seen = rates

    def _is_only_scheduled(self, rates: list[Any]) -> bool:
        seen: list[Any] = self._seen
        if not all(isinstance(lr, float) and lr for lr in (rates[2], *seen)):
            return False
        own, leaders, schedules = (now / then for now, then in zip(rates, seen))
        was_in_step = math.isclose(seen[0], seen[1] * self._ratio)
        return was_in_step and math.isclose(own, schedules) and not math.isclose(leaders, schedules)


class RunState:
    """This is all that one optimizer's run remembers.

    It has one plain form: a dict of tensors and built-in values, which `to_plain` returns and the constructor
    takes. A copy or a pickle is that dict. A state dict is made from it, and a load makes a new one.

    Attributes:
        unset: The settings that the user has not set, which a checkpoint may.
        model_info: What is known of the model, if the optimizer was built from one.
        recent_norms: The norms that `skip_above_median` goes by.
        sibling: The optimizer's number in a `MultiOptimizer`, which sets its rounding noise apart.
        newcomers: The parameters that have been unfrozen, but have had no gradient yet.
    """

    def __init__(self, plain: Mapping[str, Any]):
        """Takes a plain form. It needs `algorithms`, `defaults` and `settings`, and the rest start empty."""
        self.algorithms = selection.from_plain(plain["algorithms"])
        self.defaults: Group = plain["defaults"]
        self.settings: Settings = dict(plain["settings"])
        self.unset: set[str] = set(plain.get("unset", ()))
        self.parallelism = Parallelism(**plain.get("parallelism", {}))
        precision = Precision(self.settings["master_weights"], self.settings["state_dtype"])
        template = self.parallelism.state_template
        self.store = StateStore(self.algorithms, precision, template, **plain.get("store", {}))
        self.model_info = ModelInfo.from_plain(plain["model_info"]) if plain.get("model_info") else None
        self.store.late = self.model_info.left_out if self.model_info else ()
        self.skips = SkipCounter(plain.get("skipped_steps", 0))
        self.recent_norms = recent_norms(plain.get("recent_norms", ()))
        self.grad_norm: GradNorm | Tensor | None = plain.get("grad_norm")
        self.sibling: int = plain.get("sibling", 0)
        self.newcomers: dict[str, Tensor] = dict(plain.get("newcomers", {}))
        self.set_groups(plain.get("groups", []))

    def to_plain(self) -> dict[str, Any]:
        """Returns the plain form, which shares the run's groups and entries. It waits for the device."""
        for link in self.links:
            link.follow()
        store = {one.name: getattr(self.store, one.name) for one in fields(self.store) if one.kw_only}
        # A plan's tensor has the live counter, and copying a parameter drops its attributes.
        store["rng_counter"] = None if self.store.rng_counter is None else self.store.rng_counter.clone()
        marked = [param for param in params_of(self.groups) if getattr(param, "_no_weight_decay", False)]
        store["undecayed"] = self.store.undecayed | dict.fromkeys(marked, True)
        return {
            "algorithms": selection.to_plain(self.algorithms),
            "defaults": self.defaults,
            "settings": self.settings,
            "unset": self.unset,
            "parallelism": self.parallelism.to_plain(),
            "store": store,
            "model_info": self.model_info and self.model_info.to_plain(),
            "skipped_steps": self.skips.total(),
            "recent_norms": saved_norms(self.recent_norms),
            "grad_norm": self.norm_value(),
            "sibling": self.sibling,
            "newcomers": self.newcomers,
            "groups": self.groups,
        }

    def norm_value(self) -> Tensor | None:
        return self.grad_norm.value() if isinstance(self.grad_norm, GradNorm) else self.grad_norm

    def set_model_info(self, info: ModelInfo | None) -> None:
        self.model_info, self.store.undecayed = info, dict(info.undecayed) if info else {}
        self.store.late = info.left_out if info else ()

    def set_groups(self, groups: list[Group]) -> None:
        self.groups, self.links = groups, list[LrLink]()
        self._ids, self._counted = set[int](), 0
        if self.model_info:
            self.model_info.look_again()
        self.link_groups(0)

    def link_groups(self, start: int) -> None:
        """Links each group from `start` on to the one whose lr its metadata says that it follows."""
        for index in range(start, len(self.groups)):
            if "follows" in str(self.groups[index].get("fused_optim")):  # only then is the JSON parsed
                distance, ratio = read_metadata(self.groups[index]).follows or (0, 1)
                if distance and 0 <= index + distance < len(self.groups):
                    leader = self.groups[index + int(distance)]
                    self.links.append(LrLink(self.groups[index], leader, self.groups[0], ratio))

    def listed_ids(self, *, recount: bool = False) -> set[int]:
        """Returns the parameters' ids. Only new groups are read, so adding many takes linear time."""
        if recount:
            self._ids, self._counted = set(), 0
        self._ids.update(map(id, params_of(self.groups[self._counted :])))
        self._counted = len(self.groups)
        return self._ids

    def joined(self, groups: list[Group] | None = None) -> set[str]:
        """Returns the left-out parameters that are in `groups` now. By default added groups do not count."""
        if not (self.model_info and self.model_info.left_out):
            return set()
        if groups is None:
            groups = [group for group in self.groups if not read_metadata(group).is_added]
        return self.model_info.left_out.keys() & (name for g in groups for name in g.get("param_names", ()))

    def absent(self) -> dict[str, Tensor]:
        """Returns the model's parameters that are not in the groups, by name."""
        return self.model_info.absent(self.groups) if self.model_info else {}

    def check_group(self, group: Group, index: int) -> Algorithm:
        """Returns a group's algorithm, or raises if the group cannot be stepped."""
        with error_context(group_label(group, index)):
            read_rate(group, "lr")
            algorithm, _ = check_group(group, self.algorithms, self.settings)
        needs_whole = isinstance(algorithm, MatrixAlgorithm) or algorithm.stacked_view
        for place, param in enumerate(group["params"]):
            if not is_lazy(param):
                with error_context(param_name(group, index, place)):
                    shape = self.parallelism.whole_shape(param) if needs_whole else tuple(param.shape)
                    algorithm.check(param, shape)
                    if param.requires_grad:
                        self.store.precision.check(param)
        return algorithm
