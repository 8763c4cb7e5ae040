"""Under the maximal update parametrization, a learning rate that is tuned at one width serves them all.

With fan-out A and fan-in B, a matrix and its updates should have a spectral norm in proportion to √(A/B)
(arXiv 2310.17813). AdamW's update has one of about lr·√(AB), and Muon's of lr·s. The decay in a step,
lr·wd, should fall as 1/width (arXiv 2512.05620). In depth, each residual branch's output falls as 1/depth,
and the learning rates stay (arXiv 2505.01618).
"""

import inspect
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fused_optim_kernels.introspection import warn

from ..algorithms import MatrixAlgorithm, shape_scale
from ..algorithms.selection import ALGORITHM_KEY
from ..algorithms.shape_scale import ShapeScale
from ..common import parse, validate
from ..common.param_groups import Group, error_context, first_of
from ..tensors import dtensor, frameworks
from ..types import Model
from . import residuals, saved_logits, saved_residuals, tied_logits
from .assign import Assigner, Assignment, GroupedWeight
from .layers import MATRIX_ROLES
from .model_tree import ModelTree, Node, Weight
from .multipliers import keep_factor
from .name_rules import read_rules
from .routing import Routing, tied_weight

_BASE_STD = 0.02


class Factors(NamedTuple):
    """These are what μP multiplies one weight's options by."""

    lr: float = 1.0
    weight_decay: float = 1.0
    eps: float = 1.0


class MuP:
    """This describes how μP scales a model, so that hyperparameters tuned on a small model suit a large one.

    Call `initialize` on the new model, and pass this object to the optimizer as `mup`.

    There are two forms. `MuP()` is the spectral form, which needs only each matrix's own shape. The
    base-width form leaves the hyperparameters of a narrow base model unchanged, and scales them for a wider
    model. Either form can also take `depth` and `base_depth`. You must then call `scale_residuals` too.

    Args:
        width: This model's width. Every fan-in and fan-out is assumed to have grown by `width / base_width`,
            except the dimensions of the input data and of the output scores, a LoRA's rank, and any dimension
            so small that the base model's would be less than 1.
        base_width: The width at which the hyperparameters were tuned.
        base_model: The model at the base width, as an alternative to `width` and `base_width`. Each weight's
            fan-in and fan-out are compared with those of the same weight in this model. The base model may be
            on the meta device, and may have fewer layers.
        depth: This model's number of blocks. Without `width` or `base_model`, only the depth is scaled.
        base_depth: The number of blocks at which the hyperparameters were tuned.
        spectral: Pass `True` to use the spectral form together with `depth`.

    Examples:
        The model is 4 times as wide as the base, so its hidden matrix gets a quarter of the learning rate.

        >>> from torch import nn
        >>> from fused_optim import AdamW, MuP
        >>> model = nn.Sequential(nn.Embedding(10, 32), nn.Linear(32, 32), nn.Linear(32, 10))
        >>> mup = MuP(width=32, base_width=8)
        >>> mup.initialize(model)
        >>> optimizer = AdamW(model, lr=0.01, mup=mup)
        >>> [group["lr"] for group in optimizer.param_groups if "1.weight" in group["param_names"]]
        [0.0025]
    """

    _residual_factor: float | None = None  # for the pickles that lack it

    def __init__(
        self,
        *,
        width: int | None = None,
        base_width: int | None = None,
        base_model: Model | None = None,
        depth: int | None = None,
        base_depth: int | None = None,
        spectral: bool | None = None,
    ):
        read = parse.optional(parse.integer(least=1))
        width, base_width = read("width", width), read("base_width", base_width)
        depth, base_depth = read("depth", depth), read("base_depth", base_depth)
        if (width is None) != (base_width is None):
            raise ValueError(
                "width and base_width go together. Give both, or give neither for the spectral form."
            )
        if (depth is None) != (base_depth is None):
            raise ValueError(
                "depth and base_depth go together. Give both, or give neither to leave the depth unscaled."
            )
        if width is not None and base_model is not None:
            raise ValueError("base_model contradicts width and base_width. Give one or the other.")
        self._ratio = width / base_width if width and base_width else None
        self._base = None if base_model is None else _global_shapes(base_model)
        self._residual_factor = base_depth / depth if depth and base_depth else None
        has_base = self._ratio is not None or self._base is not None
        self._is_spectral = _read_spectral(spectral, has_base=has_base, has_depth=depth is not None)

    @torch.no_grad()
    def initialize(self, model: Model, *, std: float | None = None, rules: Any = None) -> None:
        """Initializes the trainable matrices and embeddings at μP's scale. Norms and biases are unchanged.

        Args:
            model: The model, or a list of model chunks.
            std: The standard deviation of the matrices and embeddings at the base width. The default is 0.02.
            rules: The rules that you give the optimizer. Pass them if they freeze parameters, or change a
                parameter's role or how it is viewed as a matrix.
        """
        if self._is_spectral and std is not None:
            raise ValueError(
                "std is for the base-width form of μP. The spectral form chooses its own standard "
                "deviations, so remove std."
            )
        std = _BASE_STD if std is None else parse.positive("std", std)
        tree, name_rules = ModelTree(model), read_rules(rules)
        tree.check_sharded()
        for rule in name_rules:
            rule.options.pop(ALGORITHM_KEY.name, None)  # both optimizers start from the same weights
        assigner = Assigner(Routing(tree), name_rules, {}, muon=False)
        assignments = [a for a in assigner.assign(map(GroupedWeight, tree.weights.values())) if not a.frozen]
        draws = [(a.weight, self._std(a, std)) for a in assignments if a.role in ("embedding", *MATRIX_ROLES)]
        _warn_of_unknown(assignments)
        assigner.warn_of_idle_rules(list(tree.weights.values()), unmatched_only=True)
        for weight, deviation in draws:
            _draw(weight, deviation)

    def scale_tied_logits(self, model: Model, *, at: str | None = None) -> float:
        """Scales the input of an output head that shares the embedding's weight, and returns the factor.

        A tied weight must keep an embedding's initial scale and learning rate, so μP scales its logits
        instead. The factor is applied by a forward hook, so call this method wherever you build the model. A
        model without the hook raises an error when it loads the state dict of a scaled model. transformers'
        `save_pretrained` writes a model that needs no hook.

        Args:
            model: The model, or a list of model chunks.
            at: The name of the module whose output is scaled, or the name of the head to scale its input. The
                default is the final norm, because a fused loss cannot bypass it. If no final norm is found,
                the default is the head.
        """
        tree, factor = ModelTree(model), 1.0
        tied_logits.node_at(tree.nodes, at)  # which raises for a wrong name
        for untied in [node.module for node in tree.nodes if saved_logits.was_untied(node.module)]:
            embedding: Any = untied.get_input_embeddings()  # type: ignore[operator]
            if saved_logits.was_untied(untied):  # unless it shares the config of one that is tied by now
                saved_logits.check_saved_factor(
                    untied, self._logit_factor(tree.weights[id(embedding.weight)])
                )
            saved_logits.tie_again(untied)
        routing = Routing(tree := ModelTree(model))
        changes = []
        for head in routing.tied_heads:
            factor = self._logit_factor(tree.weights[id(tied_weight(head))])
            is_only_head = {*routing.heads, *routing.tied_heads} == {head}
            changes.append((head, tied_logits.find_source(tree, head, at, is_only_head=is_only_head), factor))
        for head, source, own_factor in changes:  # now that nothing can fail
            tied_logits.scale_logits(head, source, own_factor)
            keep_factor(saved_logits.ScaledHead, [node.module for node in head.lineage()], own_factor)
        return factor

    def scale_residuals(
        self, model: Model, *, branches: str | re.Pattern[str] | Sequence[str | re.Pattern[str]] | None = None
    ) -> float:
        """Multiplies the output of each residual branch by `base_depth / depth`, and returns that factor.

        The factor is applied by forward hooks, so call this method wherever you build the model. Loading
        a state dict raises an error if only one of the two models has the hooks. transformers'
        `save_pretrained` writes a model that needs no hook. A second call does not scale twice.

        Args:
            model: The model, or a list of model chunks.
            branches: Names or regular expressions for the modules whose outputs are added to the residual
                stream, such as `["attn.out_proj", "mlp"]`. Each must match the last parts of some module's
                name. By default the usual blocks of transformers, timm and torch are recognised, and any
                other block raises an error.
        """
        factor = self._residual_factor
        if factor is None:
            raise ValueError("scale_residuals needs a MuP with depth and base_depth.")
        tree = ModelTree(model)
        tree.check_sharded()
        ends = residuals.find_ends(tree, branches)
        if factor != 1:
            saved_residuals.warn_if_unfoldable(ends)
        saved_residuals.take_out_folded(tree, ends, factor)
        residuals.scale(ends, factor)
        return factor

    @property
    def _scales_width(self) -> bool:
        return self._is_spectral or self._ratio is not None or self._base is not None

    def _logit_factor(self, weight: Weight) -> float:
        fan_in = weight.param.shape[-1]
        if self._base is not None:
            return _counterpart(self._base, weight.names).shape[-1] / fan_in
        return 1 / (fan_in if self._is_spectral else self._ratio or 1)

    def _growth(self, assignment: Assignment) -> tuple[float, float]:
        """Returns the fan-out and the fan-in, as multiples of the base model's."""
        fan_out, fan_in = assignment.fans(whole=True)
        if self._base is not None:
            base = assignment.fans(whole=True, of=_counterpart(self._base, assignment.weight.names))
            return fan_out / base[0], fan_in / base[1]
        ratio, parts = self._ratio or 1.0, assignment.weight.name.split(".")
        # A kernel's taps do not grow, a side below the ratio cannot have, and an adapter's rank is fixed.
        is_out_fixed = assignment.role == "output" or fan_out < ratio or "lora_A" in parts
        is_in_fixed = assignment.role == "input" or fan_in < ratio * assignment.taps() or "lora_B" in parts
        return 1.0 if is_out_fixed else ratio, 1.0 if is_in_fixed else ratio

    def _std(self, assignment: Assignment, base_std: float) -> float:
        if assignment.role == "embedding":
            return 1.0 if self._is_spectral else base_std
        if self._is_spectral:
            return _spectral_std(*assignment.fans())
        return base_std * _spectral_std(*self._growth(assignment))

    def _factors(self, assignment: Assignment, scale_options: Group) -> Factors:
        factors = self._width_factors(assignment, scale_options)
        # Muon's eps only keeps it from dividing by zero.
        if self._residual_factor is None or issubclass(assignment.algorithm, MatrixAlgorithm):
            return factors
        if not residuals.is_in_block(assignment.weight):
            return factors
        return factors._replace(eps=self._residual_factor / self._width_growth(assignment))

    def _width_growth(self, assignment: Assignment) -> float:
        """Returns the growth of the width. Beside a base model, it is that of the side that changes most."""
        if self._base is None:
            return self._ratio or 1.0
        growths: Sequence[float]
        if assignment.role in MATRIX_ROLES:
            growths = self._growth(assignment)
        else:
            base = _counterpart(self._base, assignment.weight.names)
            growths = [own / other for own, other in zip(assignment.weight.param.shape, base.shape) if own]
        return max(growths, key=lambda growth: abs(math.log(growth)), default=1.0)

    def _width_factors(self, assignment: Assignment, scale_options: Group) -> Factors:
        if assignment.role not in MATRIX_ROLES or scale_options.get("hyperball"):  # whose lr is relative
            return Factors()
        fan_out, fan_in = assignment.fans()
        out_growth, in_growth = (1.0, fan_in) if self._is_spectral else self._growth(assignment)
        if not issubclass(assignment.algorithm, MatrixAlgorithm):
            return Factors(lr=1 / in_growth)

        with error_context(assignment.weight.name):
            scale = ShapeScale.of(scale_options)
            if self._is_spectral and scale.name != shape_scale.SPECTRAL:
                raise ValueError(
                    f"spectral μP contradicts adjust_lr_fn={scale.name!r}. Remove adjust_lr_fn, or use "
                    "MuP(width=..., base_width=...)."
                )
        lr = 1.0
        if scale.name != shape_scale.SPECTRAL:
            growth_of_s = scale(fan_out, fan_in) / scale(fan_out / out_growth, fan_in / in_growth)
            lr = math.sqrt(out_growth / in_growth) / growth_of_s
        return Factors(lr, 1 / (in_growth * lr))


def _read_spectral(value: Any, *, has_base: bool, has_depth: bool) -> bool:
    spectral: bool | None = parse.optional(parse.flag)("spectral", value)
    if spectral is None:
        return not (has_base or has_depth)
    if spectral and has_base:
        raise ValueError(
            "spectral=True contradicts width and base_model. The spectral form has no base width, so remove "
            "them, or remove spectral=True."
        )
    if not (spectral or has_base or has_depth):
        raise ValueError("spectral=False needs width and base_width, base_model, or depth and base_depth.")
    return spectral


def _draw(weight: Weight, std: float) -> None:
    param, own = weight.param, dtensor.local(weight.param)
    if dtensor.is_dtensor(param) and own.is_cpu:  # where torch would give all shards the same values
        own.copy_(dtensor.part_for(param, own.new_empty(param.shape).normal_(std=std)))
    elif place := _place_of(param):  # all ranks may have one seed
        seed = hash((int(torch.randint(2**31, (), device="cpu")), *place)) % 2**63
        own.normal_(std=std, generator=None if own.is_meta else torch.Generator(own.device).manual_seed(seed))
    else:
        nn.init.normal_(param, std=std)
    for node, _ in weight.sites:
        if isinstance(node.module, nn.Embedding) and node.module.padding_idx is not None:
            rows = dtensor.indices(dtensor.held_spans(param)[0])
            if node.module.padding_idx in rows:
                own[rows.index(node.module.padding_idx)] = 0


def _place_of(param: Tensor) -> list[int]:
    """Returns the numbers that tell this rank's plain shard or expert from the other ranks'."""
    attributes, place = frameworks.attributes_of(param), []
    if (shard := attributes.shard()) and shard.ranks and len(shard.ranks) > 1:
        place.append(shard.ranks.index(torch.distributed.get_rank()))
    if (expert := attributes.expert_rank()) is not None:
        place.append(expert)
    return place


def _spectral_std(fan_out: float, fan_in: float) -> float:
    return min(1, math.sqrt(fan_out / fan_in)) / math.sqrt(fan_in)


def _global_shapes(model: Model) -> dict[str, set[tuple[int, ...]]]:
    """Returns the shapes that go by each name, with its layer's number and without."""
    tree, shapes = ModelTree(model), dict[str, set[tuple[int, ...]]]()
    routing = Routing(tree)
    for weight in tree.weights.values():
        shape = list(weight.param.shape)
        for axis, count in enumerate(routing.use(weight).shards[: len(shape)]):
            shape[axis] *= count
        for name in weight.names:
            shapes.setdefault(_without_layer_number(name), set()).add(tuple(shape))
            shapes[name] = {tuple(shape)}
    return shapes


def _counterpart(base: dict[str, set[tuple[int, ...]]], names: Sequence[str]) -> Tensor:
    """Returns a meta tensor with the base model's shape for a weight, or for its like in another layer."""
    shapes = next((base[name] for name in (*names, _without_layer_number(names[-1])) if name in base), set())
    if len(shapes) != 1:
        hint = validate.suggestion(names[0], [name for name in base if "#" not in name])
        raise ValueError(
            f"{names[0]}: base_model has no parameter that matches this one, or has several with different "
            f"shapes.{hint}"
        )
    return torch.empty(*shapes, device="meta")


def _without_layer_number(name: str) -> str:
    return re.sub(r"(^|\.)\d+\.", r"\1#.", name, count=1)


def read_mup(name: str, value: Any) -> MuP | None:
    """Reads `mup`. A config gives "spectral", or the arguments as a mapping."""
    if isinstance(value, MuP):
        return value
    if isinstance(value, str | None):
        return MuP() if parse.one_of(None, "spectral")(name, value) else None
    if not hasattr(value, "keys"):
        raise ValueError(
            f'{name} must be a MuP, its arguments as a mapping, or "spectral", '
            f"but is {validate.shown(value)}."
        )
    validate.known_keys(f"a key of {name}", value, list(inspect.signature(MuP).parameters))
    return MuP(**value)


def _warn_of_unknown(assignments: Sequence[Assignment]) -> None:
    if names := [a.weight.name for a in assignments if a.role == "unknown" and not a.frozen]:
        warn(
            f"μP cannot tell what {first_of(names)} is for, and leaves it unscaled. Set its role with a rule."
        )


def warn_of_gaps(
    assignments: Sequence[Assignment],
    tied_heads: Sequence[Node],
    mup: MuP,
    nodes: Sequence[Node],
) -> None:
    if mup._residual_factor is not None:
        residuals.warn_of_unscaled(nodes, mup._residual_factor)
    if not mup._scales_width:
        return
    _warn_of_unknown(assignments)
    if unscaled := [".".join(head.path) for head in tied_heads if not tied_logits.is_scaled(head.module)]:
        warn(
            f"{first_of(unscaled)} shares the embedding's weight, so under μP its logits need a multiplier. "
            "Call MuP.scale_tied_logits(model) first, unless the model scales its logits by 1/width itself."
        )
