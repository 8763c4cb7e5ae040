"""This makes a model's parameter groups: it routes, applies the rules and μP, and joins equal options."""

import gc
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from fused_optim_kernels.introspection import warn

from ..algorithms import AdamWAlgorithm, Algorithm, MatrixAlgorithm, PoloraAlgorithm, SinkhornAlgorithm
from ..algorithms.selection import ALGORITHMS, NAME_KEY, algorithm_of, named_by, naming, uninherited
from ..common import derived, torch_private, validate
from ..types import Group, Model, Scalar
from .adapters import paired_names
from .assign import Assigner, Assignment, GroupedWeight
from .gaps import unrouted_hint, warn_of_unsplit
from .model_info import ModelInfo, ParamSlot
from .model_tree import ModelTree, Weight
from .mup import Factors, MuP, warn_of_gaps
from .name_rules import PLAN_SCALE, NameRule, Parsers
from .routing import Routing
from .tied_logits import TiedLogits, scaled_logits
from .user_groups import read_groups

_OFF_IF_ABSENT = ("hyperball", "per_head")


@dataclass(frozen=True, kw_only=True)
class GroupingOptions:
    """This is all that `make_groups` needs beside the model."""

    muon: bool
    defaults: Group  # the optimizer's
    elementwise: type[Algorithm]  # for all that does not get Muon
    own_defaults: Mapping[type[Algorithm], Group]  # where the groups of an algorithm have others
    matrix_options: Group  # for Muon's groups, beneath the rules
    other_options: Group  # likewise, for those of `elementwise`
    for_hidden: Group  # as `Assigner` takes it
    given_groups: Any
    parsers: Parsers  # for their options, if the optimizer has one algorithm
    rules: Sequence[NameRule]
    decay_vectors: bool
    mup: MuP | None
    # A plain `Muon(model)` goes without, since `dcp.load` fails on a key that a checkpoint lacks.
    writes_multipliers: bool


def for_hidden(arguments: Group) -> Group:
    """Returns those of an optimizer's arguments that apply only to a model's hidden matrices."""
    if named_by(arguments) is SinkhornAlgorithm:
        raise ValueError(
            'algorithm="sinkhorn" is for embeddings and heads, not for a whole model. Select those layers '
            'with a rule such as {"pattern": "embed|lm_head", "algorithm": "sinkhorn"}.'
        )
    return {key: arguments.get(key) for key in (NAME_KEY.name, "split_fused", *_OFF_IF_ABSENT)}


class ModelGroups(NamedTuple):
    """These are a model's groups, and what else its optimizer must know or do."""

    groups: list[Group]
    frozen: list[Assignment]  # by a rule
    model_info: ModelInfo
    hooks: list[TiedLogits]  # to run before each step


class _Draft(NamedTuple):
    """This is a group, with what decides its place among the others."""

    group: Group
    is_unscaled: bool
    source: int
    params: list[tuple[str, Tensor]]


@contextmanager
def _collection_paused() -> Iterator[None]:
    """Pauses the collector, which a large model's many small records would set off for nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collection_paused()
def make_groups(model: Model, grouping: GroupingOptions) -> ModelGroups:
    """Returns the groups, in an order that is the same on every rank and run. It changes nothing."""
    tree = ModelTree(model)
    tree.check_sharded()
    routing, weights = Routing(tree), list(tree.weights.values())
    members = list(map(GroupedWeight, weights))
    if grouping.given_groups is not None:
        members = read_groups(
            grouping.given_groups, tree, grouping.parsers, muon=grouping.muon, mup=grouping.mup is not None
        )
    assigner = Assigner(
        routing,
        grouping.rules,
        grouping.for_hidden,
        muon=grouping.muon,
        elementwise=grouping.elementwise,
        paired=paired_names(weights) if named_by(grouping.for_hidden) is PoloraAlgorithm else (),
    )
    assignments = assigner.assign(members)
    trained = [assignment for assignment in assignments if not assignment.frozen]

    drafts = _Drafts(grouping)
    for assignment in trained:
        drafts.settle(assignment).params.append((assignment.weight.name, assignment.weight.param))
    groups = drafts.groups()

    assigner.warn_of_idle_rules([member.weight for member in members], views_matter=grouping.mup is not None)
    if grouping.mup:
        warn_of_gaps(trained, routing.tied_heads, grouping.mup, tree.nodes)
    if weights and not trained:
        warn("Every parameter of this model is frozen, so the optimizer has nothing to update.")
    elif grouping.muon:
        _warn_of_routing(trained, grouping.for_hidden["split_fused"])
    listed = {id(member.weight): member for member in members}
    for weight in weights:
        is_numeric = weight.param.is_floating_point() or weight.param.is_complex()
        if is_numeric and weight.name not in drafts.info.options:
            drafts.remember(weight, listed.get(id(weight)), assigner)
    drafts.info.statistics = tree.statistics()
    assigner.warn_of_missed_heads()
    frozen = [assignment for assignment in assignments if assignment.frozen]
    return ModelGroups(groups, frozen, drafts.info, scaled_logits(routing.tied_heads))


def _warn_of_routing(trained: Sequence[Assignment], split_fused: bool) -> None:
    hint = unrouted_hint(trained)
    if trained and all(one.algorithm.IS_ELEMENTWISE for one in trained):
        name = trained[0].algorithm.NAME
        warn(f"Muon found no hidden matrix to train, so {name} updates all of this model. {hint}".strip())
    elif hint:
        warn(hint)
    if split_fused:
        warn_of_unsplit(trained)


class _Drafts:
    """This collects one draft of a group for each distinct set of options, and notes them in `info`."""

    def __init__(self, grouping: GroupingOptions):
        self._grouping, self._drafts = grouping, dict[Hashable, _Draft]()
        self.info = ModelInfo({}, {}, {}, is_plain=not grouping.writes_multipliers)

    def settle(self, assignment: Assignment) -> _Draft:
        draft = _draft(assignment, self._grouping)
        draft = self._drafts.setdefault(frozenset(map(_comparable, draft.group.items())), draft)
        self.info.options[assignment.weight.name] = draft.group
        if assignment.is_marked_no_decay:
            self.info.undecayed[assignment.weight.name] = not assignment.has_decay_rule
        return draft

    def groups(self) -> list[Group]:
        drafts = self._drafts.values()
        ordered = sorted(drafts, key=lambda one: (one.source, ALGORITHMS.index(algorithm_of(one.group))))
        # The first group has the unscaled lr, because most loggers report only that one.
        first = next((draft for draft in ordered if draft.is_unscaled), None)
        ordered.sort(key=lambda draft: draft is not first)
        # A pipeline stage may have no parameters, and still needs an optimizer with an lr.
        return [draft.group | {"params": draft.params} for draft in ordered] or [{"params": []}]

    def remember(self, weight: Weight, member: GroupedWeight | None, assigner: Assigner) -> None:
        """Works out the options of a parameter that is left out, for the day that it joins."""
        node, attribute = weight.sites[0]
        # A frozen rule leaves it trainable under DDP, so there nothing shows that it should join.
        joins = member is not None and not (node.under_ddp and weight.param.requires_grad)
        table = torch_private.parameter_table(node.module)
        self.info.left_out[weight.name] = ParamSlot(table, attribute, joins)
        try:
            self.settle(assigner.assign_one(member or GroupedWeight(weight), unfrozen=True))
        except ValueError as error:
            self.info.problems[weight.name] = str(error)


def _own_options(assignment: Assignment, grouping: GroupingOptions, defaults: Group) -> Group:
    algorithm = assignment.algorithm
    own = grouping.other_options if algorithm is grouping.elementwise else {}
    own = (grouping.matrix_options if issubclass(algorithm, MatrixAlgorithm) else own) | assignment.options
    if not (algorithm.IS_ELEMENTWISE or algorithm is PoloraAlgorithm) or own.get("hyperball"):
        own |= assignment.view
    if algorithm.without_decay(defaults | own):
        own["weight_decay"] = 0.0
    if (assignment.role == "vector" or assignment.is_marked_no_decay) and not grouping.decay_vectors:
        own.setdefault("weight_decay", 0.0)
    return own


def _mup_factors(assignment: Assignment, mup: MuP | None, options: Group) -> Factors:
    if mup is None or assignment.algorithm is PoloraAlgorithm:  # whose lr is a spectral norm already
        return Factors()
    factors = mup._factors(assignment, options)
    has_eps = any(option.name == "eps" for option in assignment.algorithm.OPTIONS)
    return factors if has_eps else factors._replace(eps=1.0)


def _draft(assignment: Assignment, grouping: GroupingOptions) -> _Draft:
    algorithm = assignment.algorithm
    apart = uninherited(algorithm, grouping.defaults)
    defaults = grouping.defaults | apart | grouping.own_defaults.get(algorithm, {})
    own = _own_options(assignment, grouping, defaults)
    factors = _mup_factors(assignment, grouping.mup, defaults | own)
    if factors.eps != 1:
        own["eps"] = (defaults | own)["eps"] * factors.eps
    lr_mult = own.pop("lr_mult", 1.0)  # whose place a `max_lr` takes
    lr_scale = own.pop("lr_scale", 1.0) * own.pop(PLAN_SCALE, 1.0) * (1 if "max_lr" in own else lr_mult)
    lr_scale, decay_scale = lr_scale * factors.lr, own.pop("wd_mult", 1.0) * factors.weight_decay
    lr, decay = own.pop("lr", None), own.pop("weight_decay", None)
    # A given group's own lr leaves it in its place.
    is_unscaled = lr_scale == 1 and (lr is None or grouping.given_groups is not None)

    group = {key: value for key, value in own.items() if not _is_default(key, value, defaults)}
    if grouping.muon:
        group |= naming(algorithm) | {key: value for key, value in apart.items() if key == NAME_KEY.name}
        if algorithm is AdamWAlgorithm and grouping.elementwise is not AdamWAlgorithm:
            group[NAME_KEY.name] = "adamw"
    group |= {key: group[key] * lr_scale for key in ("max_lr", "min_lr") if key in group}  # for the scheduler
    if grouping.writes_multipliers:
        group["lr"], group["lr_mult"] = _scaled(lr, defaults["lr"], lr_scale)
        group["weight_decay"], group["wd_mult"] = _scaled(decay, defaults["weight_decay"], decay_scale)
        if "end_wd" in group:  # which stands in the place of its own decay
            group["wd_mult"] = 0.0 if decay == 0 else decay_scale
    return _Draft(group, is_unscaled, assignment.source, [])


def _scaled(own: Scalar | None, default: Scalar, scale: float) -> tuple[Scalar, float | None]:
    """Returns a group's value and its multiplier, which is `None` if no factor of the default gives it."""
    value = default if own is None else own
    if scale != 1:
        value = derived.scaled(value, scale)
    if own is None:
        return value, scale
    return value, float(value / default) if default else None if value else 0.0


def _is_default(key: str, value: Any, defaults: Group) -> bool:
    if key not in defaults and key in _OFF_IF_ABSENT:
        return not value
    return key in defaults and _comparable((key, value)) == _comparable((key, defaults[key]))


def _comparable(item: tuple[str, Any]) -> Hashable:
    key, value = item
    if isinstance(value, float):
        return key, float(f"{value:.12g}")  # the same factor, reached from other shapes
    if isinstance(value, Tensor) and key in ("lr", "weight_decay"):
        source, factor = derived.origin(value)  # scaling has made a tensor for each parameter
        return key, id(source), _comparable((key, factor))
    if not validate.is_small(value):
        return key, id(value)
    value = validate.as_plain(value)
    try:
        hash(value)
    except TypeError:  # a user's own label
        return key, id(item[1])
    return key, id(value) if isinstance(value, Tensor) else value
