"""From a model to a ready optimizer, with VeOmni's arguments."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .adamw import AdamW
from .algorithms import shape_scale
from .common import parse, validate
from .common.clip_scopes import has_scope
from .common.option import parsers_of
from .common.param_groups import Group
from .common.validate import Scalar
from .distributed.plain_shards import GROUP_ARGUMENTS
from .groups import children, veomni
from .groups.assemble import GroupingOptions, for_hidden, make_groups
from .groups.assign import Assignment
from .groups.model_ranks import ddp_group, framework_groups
from .groups.model_tree import Model
from .groups.mup import MuP, read_mup
from .groups.name_rules import PARSERS, VIEW_KEYS, read_no_decay, read_plan, read_rules
from .multi import MultiOptimizer
from .muon import Muon
from .optimizer import FusedOptimizer
from .state.precision import MASTER_WEIGHTS, parse_state_dtype
from .step import SHARED_ATTRIBUTES
from .tensors.meshes import EXPERT_DIMS, is_expert

read_optimizer_type = parse.one_of("adamw", "adam", "muon")


def _read_replicas(name: str, value: Any) -> dict[Any, int]:
    read = parse.integer(least=1)
    return {key: read(f"each count in {name}", count) for key, count in parse.fields(name, value).items()}


# An argument without a parser, such as a process group, is passed as it is.
_PARSERS: dict[str, parse.Parser] = {
    **PARSERS,
    **parsers_of(Muon._ATTRIBUTES),
    **dict.fromkeys(("capturable", "foreach", "differentiable", "use_distributed_optimizer"), parse.flag),
    "master_weights": parse.one_of(*MASTER_WEIGHTS),
    "state_dtype": parse_state_dtype,
    "replicas": _read_replicas,
}


def build_optimizer(
    model: Model,
    lr: Scalar = 1e-3,
    betas: tuple[float, float] = (0.9, 0.95),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
    fused: bool = False,
    optimizer_type: str = "adamw",
    param_groups: Iterable[Mapping[str, Any]] | None = None,
    no_decay_modules: Iterable[str | type] | None = None,
    no_decay_params: Iterable[str] | None = None,
    matched_adamw_rms: float = shape_scale.ADAMW_RMS,
    muon_momentum: float = 0.95,
    ns_steps: int = 5,
    lr_scaling_plan: Iterable[Any] | None = None,
    *,
    rules: Iterable[Mapping[str, Any]] | None = None,
    decay_vectors: bool = True,
    split_fused: bool = False,
    per_head: bool = False,
    mup: MuP | Mapping[str, Any] | str | None = None,
    expert_mesh_dims: Iterable[str] = EXPERT_DIMS,
    muon_kwargs: Mapping[str, Any] | None = None,
    optimizer_config: Any = None,
    **optimizer_options: Any,
) -> FusedOptimizer | MultiOptimizer:
    """Returns an `AdamW` or a `Muon` over the trainable parameters of a model or a list of model chunks.

    A given group's own options come first, then the rules', the no-decay lists' and the arguments'. The
    scales of rules, the plan and μP multiply. `describe` shows the result. With expert parallelism, it
    returns a `MultiOptimizer` of two, `"ep"` and `"non_ep"`. The positional arguments are VeOmni's.

    Args:
        model: A model, or a list of its chunks. A frozen parameter joins when it is unfrozen.
        betas: AdamW's, as is `eps`, under either `optimizer_type`.
        fused: Changes nothing: the step is always fused.
        optimizer_type: `"adamw"`, or `"muon"` for Muon on the hidden matrices and AdamW on the rest.
        param_groups: Your own groups. The other arguments still apply to them. A parameter that they leave
            out is not updated, with a warning.
        no_decay_modules: Class names, or classes. Nothing beneath such a module or a subclass decays.
        no_decay_params: Parts of names, in any letter case.
        matched_adamw_rms: Muon's, as are `muon_momentum` and `ns_steps`.
        lr_scaling_plan: Items with a `match` and a `scale`, as keys or attributes. The first `re.match`
            wins.
        rules: Mappings of a `"pattern"`, for `re.search`, and any of `lr_scale`, `frozen`, `role` and
            the group options. For each option, the first matching rule that sets it wins.
        decay_vectors: Whether norms and biases decay. What the model marks as free of decay never does,
            unless a rule gives it a `weight_decay`.
        split_fused: Has Muon treat the parts of the fused weights that routing knows as separate matrices.
        per_head: Makes each head of Q, K and V a matrix of its own. A rule can give the sizes.
        mup: Scales each matrix's learning rate and decay for its width.
        expert_mesh_dims: A DTensor whose mesh has a dimension of one of these names is an expert.
        muon_kwargs: VeOmni's options for Muon's groups, with its defaults: no decay, for one.
        optimizer_config: VeOmni's, of which the `muon_*` fields are read as `muon_kwargs`. With it, or on a
            model that VeOmni has cut, the result has VeOmni's children, under its names.
        optimizer_options: The optimizer's other keyword arguments, such as `max_grad_norm`. `algorithm`
            and `hyperball` are for the hidden matrices.
    """
    given = {key: value for key, value in locals().items() if not parse.is_none(value)}
    given = {name: argument.default for name, argument in _ARGUMENTS.items()} | given
    is_muon = read_optimizer_type("optimizer_type", given["optimizer_type"]) == "muon"
    mup = read_mup("mup", mup)
    arguments = {key: PARSERS[key](key, given[key]) for key in ("lr", "weight_decay")}
    arguments |= _read_optimizer_options(optimizer_options, is_muon)
    of_hidden = for_hidden(arguments | {"per_head": parse.flag("per_head", given["per_head"])})
    if of_hidden["per_head"] and not (is_muon or of_hidden["hyperball"] or rules):
        raise ValueError('per_head needs optimizer_type="muon", or hyperball=True.')
    if not is_muon:
        arguments.pop("hyperball", None)
    divides_work = is_muon or arguments.get("use_distributed_optimizer")
    read = [
        *read_rules(rules),
        *read_plan(lr_scaling_plan),
        *read_no_decay(no_decay_modules, no_decay_params),
    ]
    measures = any(map(arguments.get, SHARED_ATTRIBUTES)) or any(has_scope(rule.options) for rule in read)
    needs_ranks = divides_work or of_hidden["hyperball"] or measures
    if needs_ranks and arguments.keys().isdisjoint(("replicas", *GROUP_ARGUMENTS)):
        arguments = framework_groups(model) | arguments
    if divides_work:  # otherwise, replicas have nothing to say
        arguments.setdefault("process_group", ddp_group(model))
    adamw = {key: PARSERS[key](key, given[key]) for key in ("betas", "eps")}
    if is_muon:
        arguments |= {f"adamw_{key}": value for key, value in adamw.items()}
        arguments |= _muon_arguments(given, arguments.get("adjust_lr_fn"), mup)
    else:
        arguments |= adamw
    if adapters := veomni.shared_adapters(model):
        copies = torch.distributed.get_world_size() // adapters[0].device_mesh.size()  # type: ignore[attr-defined]
        arguments["replicas"] = dict.fromkeys(adapters, copies) | arguments.get("replicas", {})
    if given["muon_kwargs"] and not is_muon:
        raise ValueError('muon_kwargs contradicts optimizer_type="adamw".')
    of_veomni = given["optimizer_config"], given["muon_kwargs"]
    kind = Muon if is_muon else AdamW

    grouping = GroupingOptions(
        muon=is_muon,
        defaults=kind([{"params": []}], **arguments).defaults,
        adamw_defaults=adamw | {"amsgrad": False} if is_muon else {},
        matrix_options=veomni.muon_options(*of_veomni, arguments["lr"]) if is_muon else {},
        for_hidden=of_hidden,
        given_groups=None if parse.is_none(param_groups) else param_groups,
        rules=read,
        decay_vectors=parse.flag("decay_vectors", given["decay_vectors"]),
        split_fused=parse.flag("split_fused", given["split_fused"]),
        mup=mup,
    )
    groups, frozen, late, hooks = make_groups(model, grouping)
    dims = parse.items("expert_mesh_dims", given["expert_mesh_dims"])
    veomni.check_whole_matrices(model, groups)
    has_veomnis = bool(dims) and (
        veomni.has_cut(model) or (is_muon and given["optimizer_config"] is not None)
    )

    def child_of(param: Tensor, options: Mapping[str, Any]) -> str:
        if has_veomnis:
            return veomni.child_of(param, options, is_cut=veomni.has_cut(model))
        return "ep" if is_expert(param, dims) else "non_ep"

    parts = children.divide(groups, child_of)
    if not (has_veomnis and parts):
        parts.setdefault("non_ep", [{"params": []}])
    names = sorted(parts, key=lambda name: ("muon" not in name, "non_" in name, name))
    built = {name: kind(parts[name], **arguments) for name in names}
    for name, own in children.divide_late(late, child_of, names).items():
        built[name]._adopt(own, hooks if name == names[-1] else ())
    optimizer: FusedOptimizer | MultiOptimizer = built[names[-1]]
    if names != ["non_ep"]:
        optimizer = MultiOptimizer(model, built)
        veomni.leave_lists(model)
        if has_veomnis:
            optimizer.optimizers_dict = veomni.Children(built)
            optimizer.register_load_state_dict_pre_hook(veomni.restore_placements)
            optimizer.register_load_state_dict_post_hook(veomni.warn_of_unread_state)
    _freeze(frozen, optimizer)
    return optimizer


_ARGUMENTS = inspect.signature(build_optimizer).parameters
_SET_HERE = ("params", "route", "momentum", "adamw_betas", "adamw_eps", *_ARGUMENTS)
_PASSED_ON = {
    kind: [name for name in inspect.signature(kind).parameters if name not in _SET_HERE]
    for kind in (AdamW, Muon)
}
KEYWORDS = (
    *(name for name in _ARGUMENTS if name not in ("model", "optimizer_options")),
    *dict.fromkeys(_PASSED_ON[AdamW] + _PASSED_ON[Muon]),
)


def _read_optimizer_options(given: Group, is_muon: bool) -> Group:
    for key, value in given.items():
        if key in VIEW_KEYS or key.startswith("sinkhorn_"):
            raise TypeError(f"{key} describes one weight. Set it in a rule or a group.")
        if key not in KEYWORDS:
            raise TypeError(f"build_optimizer has no argument {key!r}.{validate.suggestion(key, KEYWORDS)}")
        if key not in _PASSED_ON[Muon if is_muon else AdamW] and not parse.is_none(value):
            raise ValueError(f'{key} contradicts optimizer_type="{"muon" if is_muon else "adamw"}".')
    given = {key: value for key, value in given.items() if not parse.is_none(value)}
    return {key: _PARSERS[key](key, value) if key in _PARSERS else value for key, value in given.items()}


def _muon_arguments(given: Group, scale: str | None, mup: MuP | None) -> Group:
    rms = parse.positive("matched_adamw_rms", given["matched_adamw_rms"])
    if mup and mup._is_spectral and scale is None:
        if rms != shape_scale.ADAMW_RMS:
            raise ValueError("matched_adamw_rms contradicts spectral μP. Use the base-width form.")
        scale = shape_scale.SPECTRAL
    is_default_beside_another_scale = rms == shape_scale.ADAMW_RMS and scale not in (
        None,
        shape_scale.MATCH_RMS,
    )
    return {
        "momentum": parse.fraction("muon_momentum", given["muon_momentum"]),
        "ns_steps": PARSERS["ns_steps"]("ns_steps", given["ns_steps"]),
        "adjust_lr_fn": scale,
        "matched_adamw_rms": None if is_default_beside_another_scale else rms,
    }


def _freeze(frozen: Sequence[Assignment], optimizer: Optimizer) -> None:
    """DDP waits for the gradient of all that was trainable when it was built, so there it is dropped."""
    under_ddp = []
    for assignment in frozen:
        if any(site.node.under_ddp for site in assignment.weight.sites):
            under_ddp.append(assignment.weight.param)
        else:
            assignment.weight.param.requires_grad_(False)
            assignment.weight.param.grad = None

    def drop_gradients(*_: object) -> None:
        for param in under_ddp:
            param.grad = None

    if under_ddp:
        optimizer.register_step_post_hook(drop_gradients)
