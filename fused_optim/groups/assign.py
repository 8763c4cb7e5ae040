"""Settles each parameter's options: its own group's first, then the rules', then routing's."""

import math
from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy

from fused_optim_kernels.introspection import warn

from ..algorithms import AdamWAlgorithm, Algorithm, MatrixAlgorithm, MuonAlgorithm, PoloraAlgorithm
from ..algorithms.matrix_view import MatrixView
from ..algorithms.selection import (
    ALGORITHM_KEY,
    NAME_KEY,
    algorithm_of,
    named_by,
    naming,
    per_algorithm,
    spelling,
)
from ..common import torch_private
from ..common.param_groups import Group, error_context, first_of
from ..tensors import frameworks
from .attention import kind_at, projection_at
from .layers import Role, Use
from .model_tree import Weight
from .name_rules import MUON_EPS, VIEW_KEYS, NameRule, foreign_keys, warn_of_no_match
from .routing import Routing

SHARDED_BY_HAND = (
    "its layer holds one tensor-parallel shard as a plain tensor without tensor-parallel attributes, but "
    "Muon needs the whole matrix."
)


@per_algorithm
def _unused(algorithm: type[Algorithm]) -> set[str]:
    """Returns the keys of a rule that an algorithm does not take. `eps` is Muon's only beside Muon's name."""
    if algorithm.IS_ELEMENTWISE:
        return foreign_keys(algorithm) | {MUON_EPS, *VIEW_KEYS}  # except under μP and Hyperball
    return foreign_keys(algorithm) | (
        {"eps"} if issubclass(algorithm, MatrixAlgorithm) else {"eps", MUON_EPS}
    )


class GroupedWeight(NamedTuple):
    """This is a parameter, with the options and the index of the group that the user put it in, if any."""

    weight: Weight
    options: Group = {}  # noqa: RUF012
    source: int = 0


class Assignment(NamedTuple):
    """An Assignment is a weight's settled role, algorithm and options."""

    weight: Weight
    source: int
    role: Role
    algorithm: type[Algorithm]
    frozen: bool
    view: Group  # how it divides into matrices, which μP needs under any algorithm
    options: Group  # the rest of what was set, where it applies
    shards: tuple[int, int]
    is_marked_no_decay: bool  # by the model
    has_decay_rule: bool  # which alone overrides that mark
    is_unrouted: bool  # routing cannot tell what it is, and the user has not said

    def taps(self) -> int:
        """Returns the size of a convolution's kernel, which is part of its fan-in, and otherwise 1."""
        shape = tuple(self.weight.param.shape)
        return math.prod(shape[MatrixView.of(self.view).count_batch_dims(shape) + 2 :])

    def fans(self, *, whole: bool = False, of: Tensor | None = None) -> tuple[int, int]:
        """Returns the global fan-out and fan-in of the largest part of this parameter, or of `of`."""
        param = self.weight.param if of is None else of
        with error_context(self.weight.name):
            if is_lazy(param) or param.ndim < 2:
                found = "is not initialised yet" if is_lazy(param) else f"has shape {tuple(param.shape)}"
                raise ValueError(f"μP needs this matrix's full shape, but it {found}.")
            unsplit = {"split": None, "interleaved": False, "per_head": False} if whole else {}
            view = MatrixView.of(self.view | unsplit)
            counts = self.shards if of is None else (1, 1)
            return view.fans((param.shape[0] * counts[0], param.shape[1] * counts[1], *param.shape[2:]))


class Assigner:
    """An Assigner makes `Assignment`s, and remembers which rules had an effect."""

    def __init__(
        self,
        routing: Routing,
        rules: Sequence[NameRule],
        for_hidden: Group,
        *,
        muon: bool,
        elementwise: type[Algorithm] = AdamWAlgorithm,
        paired: Container[str] = (),
    ):
        """Takes what decides the assignments.

        Args:
            for_hidden: The hidden matrices' `algorithm`, `hyperball`, `per_head` and `split_fused`.
            elementwise: The algorithm of all that does not get Muon.
            paired: The names of the LoRA factors that get PoLoRA.
        """
        self._routing, self._rules, self._muon = routing, rules, muon
        self._elementwise, self._paired = elementwise, paired
        self._for_hidden = {key: value for key, value in for_hidden.items() if value}
        self._has_heads, self._unsized = False, list[str]()
        self._matched: set[NameRule] = set()
        self._won: set[tuple[NameRule, str, type[Algorithm]]] = set()  # with the option, and what it met

    def assign(self, members: Iterable[GroupedWeight]) -> list[Assignment]:
        """Returns an assignment for each parameter that needs a gradient."""
        assignments = []
        for member in members:
            if member.weight.param.requires_grad:
                assignments.append(self.assign_one(member))
            else:
                self._matching(member.weight)
        return assignments

    def _matching(self, weight: Weight) -> list[NameRule]:
        matching = [rule for rule in self._rules if rule.matches(weight)]
        self._matched.update(matching)
        return matching

    def _winning_rules(self, member: GroupedWeight) -> dict[str, NameRule]:
        """Returns the first matching rule for each option that the parameter's own group does not set."""
        matching = self._matching(member.weight)
        return {key: rule for rule in reversed(matching) for key in rule.options if key not in member.options}

    def assign_one(self, member: GroupedWeight, *, unfrozen: bool = False) -> Assignment:
        """Settles one parameter. With `unfrozen` it has been unfrozen, so a rule's `frozen` is ignored."""
        winners = self._winning_rules(member)
        weight, use = member.weight, self._routing.use(member.weight)
        options = {key: rule.options[key] for key, rule in winners.items()} | member.options

        role = options.pop("role", None)
        algorithm = self._choose_algorithm(weight, use, role, options)
        is_unrouted = options.pop(ALGORITHM_KEY.name, None) is None and (role or use.role) == "unknown"
        frozen = options.pop("frozen", False) and not unfrozen
        if not frozen:
            self._check(weight, use, algorithm)
        has_matrices = issubclass(algorithm, MatrixAlgorithm) or options.get("hyperball", False)
        self._won.update(
            (rule, key, MuonAlgorithm if key in VIEW_KEYS and has_matrices else algorithm)
            for key, rule in winners.items()
            if (key == "frozen" or not frozen) and not _is_dropped_decay(key, rule, algorithm)
        )

        view = {key: options.pop(key) for key in VIEW_KEYS if key in options}
        view = self._full_view(weight, use, view, has_matrices, frozen)
        skipped = _unused(algorithm)
        options = {"eps" if k == MUON_EPS else k: value for k, value in options.items() if k not in skipped}
        return Assignment(
            weight,
            member.source,
            role or use.role,
            algorithm,
            frozen,
            view,
            options,
            use.shards,
            self._routing.is_marked_no_decay(weight),
            "weight_decay" in winners,
            is_unrouted,
        )

    def _choose_algorithm(
        self, weight: Weight, use: Use, role: Role | None, options: Group
    ) -> type[Algorithm]:
        """Returns the algorithm, removes its name from `options`, and adds the default of `hyperball`."""
        suits_muon = use.suits_muon if role is None else role in ("input", "hidden")
        is_paired = weight.name in self._paired
        routed = self._for_hidden | naming(
            MuonAlgorithm if self._muon and (suits_muon or is_paired) else AdamWAlgorithm
        )
        algorithm = algorithm_of(routed | options)
        if named_by(options) and ALGORITHM_KEY.name in options:
            del options[NAME_KEY.name]
        elif algorithm.IS_ELEMENTWISE:
            algorithm = self._elementwise
        elif algorithm is PoloraAlgorithm and not is_paired:
            algorithm = MuonAlgorithm
        is_hidden = issubclass(algorithm, MatrixAlgorithm) or (suits_muon and not self._muon)
        if "hyperball" in routed and is_hidden:
            options.setdefault("hyperball", True)
        return algorithm

    def _full_view(self, weight: Weight, use: Use, view: Group, has_matrices: bool, frozen: bool) -> Group:
        """Returns the user's `view` options, with the head sizes and the layout that routing has found."""
        heads = has_matrices and not frozen and self._head_sizes(weight, use, view)
        if heads:
            view = {"split": None, "interleaved": False} | view | {"per_head": heads}
        elif view.get("per_head") is True or not has_matrices:
            view.pop("per_head", None)
        # A rule that asks for a fused weight's own split need not say how the parts are stored.
        split = view.get("split", use.fused.get("split") if "split_fused" in self._for_hidden else None)
        return use.view | (use.fused if split == use.fused.get("split") else {}) | view

    def _head_sizes(self, weight: Weight, use: Use, view: Group) -> Any:
        """Returns the weight's `per_head`, if any. A rule's own split overrides the optimizer's option."""
        wanted = view.get("per_head", "per_head" in self._for_hidden and "split" not in view)
        if wanted is True:
            projections = (projection_at(site, weight.param, use) for site in weight.sites)
            found = next(filter(None, projections), None)
            if not found and "per_head" in view:
                raise ValueError(
                    f"{weight.name}: per_head=True, but the model does not show that it has heads, or how "
                    "large they are. Set per_head to the size of one head."
                )
            if not found and any(map(kind_at, weight.sites)):
                self._unsized.append(weight.name)
            wanted = found and (found.head if len(found.head) > 1 else found.head[0])
        self._has_heads |= bool(wanted) or "per_head" in view or "split" in view
        return wanted

    def warn_of_missed_heads(self) -> None:
        if "per_head" in self._for_hidden and (self._unsized or not self._has_heads):
            missed = "a projection for Q, K or V"
            if self._unsized:
                missed = f"the size of a head in {first_of(self._unsized)}"
            warn(
                f"per_head=True did not find {missed} among the matrices of Muon or Hyperball. Add the rule "
                '{"pattern": the weight\'s name, "per_head": the size of one head}.'
            )

    def _check(self, weight: Weight, use: Use, algorithm: type[Algorithm]) -> None:
        with error_context(weight.name):
            if algorithm is not self._elementwise and not self._muon:
                chosen = 'algorithm="adamw"' if algorithm is AdamWAlgorithm else spelling(algorithm)
                raise ValueError(
                    f"{chosen} contradicts this optimizer, which is {self._elementwise.NAME}. Only Muon, or "
                    'optimizer_type="muon", can have groups with different algorithms.'
                )
            is_unmarked_shard = use.shards != (1, 1) and frameworks.shard_of(weight.param) is None
            if not algorithm.IS_ELEMENTWISE and is_unmarked_shard:
                raise ValueError(SHARDED_BY_HAND)
            if self._muon and torch_private.is_flat_parameter(weight.param):
                raise ValueError(f"Muon needs whole matrices, but {frameworks.flat_partition(weight.param)}.")

    def warn_of_idle_rules(
        self, weights: Sequence[Weight], *, views_matter: bool = False, unmatched_only: bool = False
    ) -> None:
        """Warns of rules without effect. That is not an error, since a pipeline stage may hold no match."""
        always = VIEW_KEYS if views_matter else []
        used = {rule for rule, key, algorithm in self._won if key in always or key not in _unused(algorithm)}
        for rule in self._rules:
            if rule not in self._matched:
                warn_of_no_match(rule, weights)
            elif not (rule in used or unmatched_only or _may_be_idle(rule, weights)):
                warn(
                    f"{rule.label}: '{rule.text}' has no effect. Each parameter that the rule matches is "
                    "frozen for now, already gets these options from an earlier rule or its group, or does "
                    "not use them."
                )


def _is_dropped_decay(key: str, rule: NameRule, algorithm: type[Algorithm]) -> bool:
    return key == "weight_decay" and bool(algorithm.without_decay({})) and bool(rule.options[key])


def _may_be_idle(rule: NameRule, weights: Sequence[Weight]) -> bool:
    """Lists of what is free of decay overlap, and also name layers that are unfrozen later."""
    is_for_later = not any(weight.param.requires_grad for weight in filter(rule.matches, weights))
    return rule.label.startswith("no_decay") or (rule.options == {"weight_decay": 0} and is_for_later)
