"""The one way from a model to parameter groups: route, apply the rules and μP, and join equals."""

import gc
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from fused_optim_kernels.introspection import warn

from ..algorithms.adamw import AdamWAlgorithm
from ..algorithms.matrix import MatrixAlgorithm
from ..algorithms.selection import ALGORITHMS, NAME_KEY, algorithm_of, named_by, naming, uninherited
from ..algorithms.sinkhorn import SinkhornAlgorithm
from ..common import torch_private, validate
from ..common.param_groups import Group
from ..common.validate import Scalar
from .assign import Assigner, Assignment, GroupedWeight
from .gaps import unrouted_hint, warn_of_unsplit
from .late import LateParams, Place
from .model_tree import Model, ModelTree
from .mup import Factors, MuP, warn_of_gaps
from .name_rules import PLAN_SCALE, NameRule
from .routing import Routing
from .tied_logits import TiedLogits, scaled_logits
from .user_groups import read_groups

_OFF_IF_ABSENT = ("hyperball", "per_head")


@dataclass(frozen=True, kw_only=True)
class GroupingOptions:
    """All that `make_groups` needs beside the model."""

    muon: bool
    defaults: Group  # the optimizer's
    adamw_defaults: Group = field(default_factory=dict)  # where Muon's AdamW groups have others
    matrix_options: Group = field(default_factory=dict)  # for Muon's groups, beneath the rules
    for_hidden: Group = field(default_factory=dict)  # as `Assigner` takes it
    given_groups: Any = None
    rules: Sequence[NameRule] = ()
    decay_vectors: bool = True
    split_fused: bool = False
    mup: MuP | None = None
    # `Muon(model)` goes without: torch.distributed.checkpoint fails on a key that a checkpoint lacks.
    writes_multipliers: bool = True


def for_hidden(arguments: Group) -> Group:
    """Those of an optimizer's arguments that, given a model, are for its hidden matrices alone."""
    if named_by(arguments) is SinkhornAlgorithm:
        raise ValueError(
            'algorithm="sinkhorn" is for embeddings and heads, not for a whole model. Give build_optimizer '
            'a rule such as {"pattern": "embed|lm_head", "algorithm": "sinkhorn"}.'
        )
    return {key: arguments.get(key) for key in (NAME_KEY.name, *_OFF_IF_ABSENT)}


class ModelGroups(NamedTuple):
    """A model's groups, and the weights that are left out of them."""

    groups: list[Group]
    frozen: list[Assignment]  # by a rule
    late: LateParams
    tied_logits: list[TiedLogits]


class _Draft(NamedTuple):
    """A group, with what decides its place among the others."""

    group: Group
    is_unscaled: bool
    source: int
    params: list[tuple[str, Tensor]]


@contextmanager
def _collection_paused() -> Iterator[None]:
    """A large model's many small records would set off full collections, which find nothing to free."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def make_groups(model: Model, grouping: GroupingOptions) -> ModelGroups:
    """Changes nothing. The order follows the model's own, so it is the same on every rank and run."""
    with _collection_paused():
        return _make_groups(model, grouping)


def _make_groups(model: Model, grouping: GroupingOptions) -> ModelGroups:
    tree = ModelTree(model)
    tree.check_sharded()
    routing, weights = Routing(tree), list(tree.weights.values())
    members = list(map(GroupedWeight, weights))
    if grouping.given_groups is not None:
        members = read_groups(grouping.given_groups, tree, muon=grouping.muon, mup=grouping.mup is not None)
    assigner = Assigner(
        routing,
        grouping.rules,
        muon=grouping.muon,
        split_fused=grouping.split_fused,
        for_hidden=grouping.for_hidden,
    )
    assignments = assigner.assign(members)
    trained = [assignment for assignment in assignments if not assignment.frozen]

    drafts: dict[Hashable, _Draft] = {}
    late = LateParams({}, {}, {}, is_plain=not grouping.writes_multipliers)

    def settle(assignment: Assignment) -> _Draft:
        draft = _draft(assignment, grouping)
        draft = drafts.setdefault(frozenset(map(_comparable, draft.group.items())), draft)
        late.options[assignment.weight.name] = draft.group
        if assignment.is_marked_no_decay:
            late.undecayed[assignment.weight.name] = not assignment.has_decay_rule
        return draft

    for assignment in trained:
        settle(assignment).params.append((assignment.weight.name, assignment.weight.param))
    ordered = sorted(drafts.values(), key=lambda d: (d.source, ALGORITHMS.index(algorithm_of(d.group))))
    # Loggers show the first group's lr.
    first = next((draft for draft in ordered if draft.is_unscaled), None)
    ordered.sort(key=lambda draft: draft is not first)

    assigner.warn_of_idle_rules([member.weight for member in members], views_matter=grouping.mup is not None)
    if grouping.mup:
        warn_of_gaps(trained, routing.tied_heads)
    if weights and not trained:
        warn("Every parameter of this model is frozen, so the optimizer has nothing to update.")
    elif grouping.muon and trained and all(one.algorithm is AdamWAlgorithm for one in trained):
        hint = unrouted_hint(trained)
        warn(f"Muon found no hidden matrix to train, so AdamW updates all of this model.{hint and ' '}{hint}")
    elif grouping.muon and (hint := unrouted_hint(trained)):
        warn(hint)
    if grouping.muon and grouping.split_fused:
        warn_of_unsplit(trained)

    listed = {id(member.weight): member for member in members}
    for weight in weights:
        if weight.name not in late.options and (
            weight.param.is_floating_point() or weight.param.is_complex()
        ):
            (node, attribute), member = weight.sites[0], listed.get(id(weight))
            # A frozen rule leaves it trainable under DDP, so there nothing shows that it should join.
            joins = member is not None and not (node.under_ddp and weight.param.requires_grad)
            late.places[weight.name] = Place(torch_private.parameter_table(node.module), attribute, joins)
            try:
                settle(assigner.assign_one(member or GroupedWeight(weight), thawed=True))
            except ValueError as error:
                late.problems[weight.name] = str(error)

    assigner.warn_of_missed_heads()
    # A pipeline stage may have no parameters, and still needs an optimizer with an lr.
    groups = [draft.group | {"params": draft.params} for draft in ordered] or [{"params": []}]
    frozen = [assignment for assignment in assignments if assignment.frozen]
    return ModelGroups(groups, frozen, late, scaled_logits(routing.tied_heads))


def _draft(assignment: Assignment, grouping: GroupingOptions) -> _Draft:
    algorithm = assignment.algorithm
    is_matrix, apart = issubclass(algorithm, MatrixAlgorithm), uninherited(algorithm, grouping.defaults)
    defaults = grouping.defaults | apart | (grouping.adamw_defaults if algorithm is AdamWAlgorithm else {})
    own = (grouping.matrix_options if is_matrix else {}) | assignment.options
    if algorithm is not AdamWAlgorithm or own.get("hyperball"):
        own |= assignment.view
    if algorithm.without_decay(defaults | own):
        own["weight_decay"] = 0.0
    factors = grouping.mup._factors(assignment, defaults | own) if grouping.mup else Factors()
    lr_mult = own.pop("lr_mult", 1.0)  # whose place a `max_lr` takes
    lr_scale = (
        own.pop("lr_scale", 1.0) * own.pop(PLAN_SCALE, 1.0) * (1 if "max_lr" in own else lr_mult) * factors.lr
    )
    decay_scale = own.pop("wd_mult", 1.0) * factors.weight_decay
    if (assignment.role == "vector" or assignment.is_marked_no_decay) and not grouping.decay_vectors:
        own.setdefault("weight_decay", 0.0)
    lr, decay = own.pop("lr", None), own.pop("weight_decay", None)
    # A given group's own lr leaves it in its place.
    is_unscaled = lr_scale == 1 and (lr is None or grouping.given_groups is not None)

    group = {key: value for key, value in own.items() if not _is_default(key, value, defaults)}
    if grouping.muon:
        group |= naming(algorithm) | {key: value for key, value in apart.items() if key == NAME_KEY.name}
    group |= {key: group[key] * lr_scale for key in ("max_lr", "min_lr") if key in group}  # for the scheduler
    if grouping.writes_multipliers:
        group["lr"], group["lr_mult"] = _scaled(lr, defaults["lr"], lr_scale)
        group["weight_decay"], group["wd_mult"] = _scaled(decay, defaults["weight_decay"], decay_scale)
        if "end_wd" in group:  # which stands in the place of its own decay
            group["wd_mult"] = 0.0 if decay == 0 else decay_scale
    return _Draft(group, is_unscaled, assignment.source, [])


def _scaled(own: Scalar | None, default: Scalar, scale: float) -> tuple[Scalar, float | None]:
    """A group's value, and what a scheduler multiplies by: `None` if no factor of the default gives it."""
    value = default if own is None else own
    if scale != 1:
        value = value * scale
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
        return key, "tensor", float(value)  # scaling has made a tensor for each parameter
    value = validate.as_tuples(value)
    try:
        hash(value)
    except TypeError:  # a user's own label
        return key, id(item[1])
    return key, id(value) if isinstance(value, Tensor) else value
