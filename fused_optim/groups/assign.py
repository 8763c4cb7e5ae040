"""Settles each parameter's options: its own group's first, then the rules', then routing's."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy

from fused_optim_kernels.warning import warn

from ..algorithms.adamw import AdamWAlgorithm
from ..algorithms.base import Algorithm
from ..algorithms.matrix import MatrixAlgorithm
from ..algorithms.matrix_view import MatrixView
from ..algorithms.muon import MuonAlgorithm
from ..algorithms.selection import ALGORITHM_KEY, algorithm_of, naming, spelling
from ..common import torch_private
from ..common.errors import blaming
from ..common.param_groups import Group
from ..tensors import marks
from .layers import Role, Use
from .model_tree import Weight
from .name_rules import FOREIGN_KEYS, MUON_EPS, VIEW_KEYS, NameRule, warn_of_no_match
from .named_params import SHARDED_BY_HAND
from .routing import Routing

# A rule's `eps` is AdamW's, unless the same rule names Muon.
_UNUSED = {one: keys | {"eps" if one is MuonAlgorithm else MUON_EPS} for one, keys in FOREIGN_KEYS.items()}


class GroupedWeight(NamedTuple):
    """A parameter, with the options and the place of the group that the user gave it, if any."""

    weight: Weight
    options: Group = {}  # noqa: RUF012
    source: int = 0


class Assignment(NamedTuple):
    """A weight's settled role, algorithm and options."""

    weight: Weight
    source: int
    role: Role
    algorithm: type[Algorithm]
    frozen: bool
    view: Group  # how it divides into matrices, which μP needs under any algorithm
    options: Group  # the rest of what was set, where it applies
    shards: tuple[int, int]
    is_marked_no_decay: bool
    is_unrouted: bool  # routing cannot tell what it is, and the user has not said

    def taps(self) -> int:
        """The size of a convolution's kernel, which is part of its fan-in, and otherwise 1."""
        shape = tuple(self.weight.param.shape)
        return math.prod(shape[MatrixView.of(self.view).count_batch_dims(shape) + 2 :])

    def fans(self, *, whole: bool = False, of: Tensor | None = None) -> tuple[int, int]:
        """The global fan-out and fan-in of the largest part, of this parameter or of its like."""
        param = self.weight.param if of is None else of
        with blaming(self.weight.name):
            if is_lazy(param) or param.ndim < 2:
                found = "is not initialised yet" if is_lazy(param) else f"has shape {tuple(param.shape)}"
                raise ValueError(f"μP needs this matrix's full shape, but it {found}.")
            unsplit = {"split": None, "interleaved": False} if whole else {}
            view = MatrixView.of(self.view | unsplit)
            counts = self.shards if of is None else (1, 1)
            return view.fans((param.shape[0] * counts[0], param.shape[1] * counts[1], *param.shape[2:]))


class Assigner:
    """What makes `Assignment`s, and remembers which rules had an effect."""

    def __init__(self, routing: Routing, rules: Sequence[NameRule], *, muon: bool, split_fused: bool = False):
        self._routing, self._rules = routing, rules
        self._muon, self._split_fused = muon, split_fused
        self._matched: set[NameRule] = set()
        self._won: set[tuple[NameRule, str, type[Algorithm]]] = set()  # with the option, and what it met

    def assign(self, members: Iterable[GroupedWeight]) -> list[Assignment]:
        """Leaves out the parameters that need no gradient."""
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

    def assign_one(self, member: GroupedWeight, *, thawed: bool = False) -> Assignment:
        """If it is `thawed`, a rule that freezes it does not count."""
        matching = self._matching(member.weight)
        weight, use = member.weight, self._routing.use(member.weight)
        winners = {
            key: rule for rule in reversed(matching) for key in rule.options if key not in member.options
        }
        options = {key: rule.options[key] for key, rule in winners.items()} | member.options

        role = options.pop("role", None)
        suits_muon = use.suits_muon if role is None else role in ("input", "hidden")
        routed = naming(MuonAlgorithm if self._muon and suits_muon else AdamWAlgorithm)
        algorithm = algorithm_of(routed | options)
        is_unrouted = options.pop(ALGORITHM_KEY.name, None) is None and (role or use.role) == "unknown"
        frozen = options.pop("frozen", False) and not thawed
        if not frozen:
            self._check(weight, use, algorithm)
        self._won.update(
            (rule, key, algorithm) for key, rule in winners.items() if key == "frozen" or not frozen
        )

        view = {key: options.pop(key) for key in VIEW_KEYS if key in options}
        # A rule that asks for a fused weight's own split need not say how the parts are stored.
        split = view.get("split", use.fused.get("split") if self._split_fused else None)
        view = use.view | (use.fused if split == use.fused.get("split") else {}) | view
        skipped = _UNUSED[algorithm]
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
            is_unrouted,
        )

    def _check(self, weight: Weight, use: Use, algorithm: type[Algorithm]) -> None:
        with blaming(weight.name):
            if algorithm is not AdamWAlgorithm and not self._muon:
                raise ValueError(f'{spelling(algorithm)} contradicts optimizer_type="adamw".')
            is_unmarked_shard = use.shards != (1, 1) and marks.shard_of(weight.param) is None
            if issubclass(algorithm, MatrixAlgorithm) and is_unmarked_shard:
                raise ValueError(SHARDED_BY_HAND)
            if self._muon and torch_private.is_flat_parameter(weight.param):
                raise ValueError(f"Muon needs whole matrices, but {marks.flat_partition(weight.param)}.")

    def warn_of_idle_rules(
        self, weights: Sequence[Weight], *, views_matter: bool = False, unmatched_only: bool = False
    ) -> None:
        """Not an error, since a pipeline stage may hold no match."""
        always = VIEW_KEYS if views_matter else []
        used = {rule for rule, key, algorithm in self._won if key in always or key not in _UNUSED[algorithm]}
        for rule in self._rules:
            if rule not in self._matched:
                warn_of_no_match(rule, weights)
            elif not (rule in used or unmatched_only or rule.label.startswith("no_decay")):  # lists overlap
                warn(
                    f"{rule.label}: '{rule.text}' has no effect. Each parameter that it matches is frozen "
                    "for now, has these options from an earlier rule or its group, or has no use for them."
                )
