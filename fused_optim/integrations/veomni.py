"""`build_optimizer` has VeOmni's arguments, and returns what its clipper and its checkpoints expect."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, get_args

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import Unpack

from fused_optim_kernels.introspection import warn

from .. import builder
from ..adamw import AdamW
from ..ademamix import AdEMAMix
from ..algorithms import AdamWAlgorithm, Algorithm, MuonAlgorithm, selection, shape_scale
from ..algorithms.matrix_view import MatrixView
from ..algorithms.options import GROUP_OPTIONS, AdamWGroupOptions, MuonGroupOptions, TorchOptions
from ..algorithms.selection import ALGORITHM_KEY, algorithm_of, naming
from ..common import derived, parse, validate
from ..common.option import ANY, SCALAR, declared, option, parsers_of, spelt_out
from ..common.param_groups import Group, error_context, first_of, list_params
from ..groups.model_tree import ModelTree, class_names
from ..groups.name_rules import MUON_EPS, VIEW_KEYS, parse_options, read_no_decay, read_plan
from ..lion import Lion
from ..multi import MultiOptimizer
from ..muon import Muon
from ..optimizer import FusedOptimizer
from ..presets import BUILDER, MUON_KWARGS
from ..state.settings import MuonSettings
from ..tensors import dtensor
from ..tensors.meshes import EXPERT_DIMS, is_expert, lost_dim
from ..types import Model, OptimizerType, Scalar

read_optimizer_type = parse.one_of(*get_args(OptimizerType))
_CLASSES: dict[str, type[FusedOptimizer]] = {"adamw": AdamW, "muon": Muon, "lion": Lion, "ademamix": AdEMAMix}
_OF_ADEMAMIX = ("alpha", "alpha_warmup_steps", "beta3_warmup_steps")

OTHERS = "non_extra_parallel"
_KEYS = ("lr", "momentum", "nesterov", "weight_decay", "ns_steps", "ns_coefficients", "eps", "adjust_lr_fn")
_OF_ITS_KERNELS = ("ns_implementation", "gram_ns_reset_iterations", "expert_zero_comm", "head_split_modules")
_ORIGINAL_LR_FACTOR = 25  # VeOmni's, from AdamW's lr to that of Muon with its original scale


# fmt: off
class BuildOptions(
    builder.SharedOptions, TorchOptions, AdamWGroupOptions, MuonGroupOptions, MuonSettings, total=False
):
    """These are the keyword options of `build_optimizer`, for type checkers."""

    alpha: Annotated[float | None, option(SCALAR, "As in `AdEMAMix`.", None)]
    alpha_warmup_steps: Annotated[int | None, option(SCALAR, "As in `AdEMAMix`.", None)]
    beta3_warmup_steps: Annotated[int | None, option(SCALAR, "As in `AdEMAMix`.", None)]
    expert_mesh_dims: Annotated[Iterable[str], option(ANY,
        "The names of the mesh dimensions for expert parallelism. A DTensor whose mesh has such a dimension "
        "is treated as an expert.", EXPERT_DIMS)]
    muon_kwargs: Annotated[Mapping[str, Any] | None, option(ANY,
        "VeOmni's options for the Muon groups. Those that you leave out get VeOmni's defaults, which include "
        "no weight decay.", None)]
    optimizer_config: Annotated[Any, option(ANY,
        "VeOmni's optimizer config, whose `muon_*` fields are read as `muon_kwargs`. If you pass it, or if "
        "VeOmni has sharded the model, the result has the same child optimizers as VeOmni's, under the same "
        "names.", None)]
# fmt: on


class TrainerOptions(BuildOptions, total=False):
    """These are `build_optimizer`'s arguments, except those that come from a trainer's own config."""

    optimizer_type: OptimizerType
    fused: bool
    param_groups: Iterable[Mapping[str, Any]] | None
    no_decay_modules: Iterable[str | type] | None
    no_decay_params: Iterable[str] | None
    matched_adamw_rms: float
    muon_momentum: float
    ns_steps: int
    lr_scaling_plan: Iterable[Any] | None


class ConfigOptions(TrainerOptions, total=False):
    """These are `build_optimizer`'s arguments, except `lr` and `weight_decay`, which a schedule sets."""

    betas: tuple[float, ...]
    eps: float


@spelt_out(BuildOptions, BUILDER, GROUP_OPTIONS)
def build_optimizer(
    model: Model,
    lr: Scalar = BUILDER.lr,
    betas: tuple[float, ...] | None = BUILDER.betas,
    eps: float | None = BUILDER.eps,
    weight_decay: float = BUILDER.weight_decay,
    fused: bool = False,
    optimizer_type: OptimizerType = "adamw",
    param_groups: Iterable[Mapping[str, Any]] | None = None,
    no_decay_modules: Iterable[str | type] | None = None,
    no_decay_params: Iterable[str] | None = None,
    matched_adamw_rms: float = shape_scale.ADAMW_RMS,
    muon_momentum: float = GROUP_OPTIONS["momentum"].default,
    ns_steps: int = GROUP_OPTIONS["ns_steps"].default,
    lr_scaling_plan: Iterable[Any] | None = None,
    **options: Unpack[BuildOptions],
) -> FusedOptimizer | MultiOptimizer:
    """Builds an optimizer for a model, from the arguments of VeOmni's function of the same name.

    The result is `AdamW(model)`, `Muon(model)` or another optimizer, as `optimizer_type` says. Values may be
    strings, as they come from a config file. With expert parallelism, the result is a `MultiOptimizer` with
    the children `"ep"` and `"non_ep"`. Under DDP, the ranks divide Muon's work.

    If an option is set in several places, a group in `param_groups` takes precedence, then `rules`, then the
    no-decay lists, then the other arguments. The learning-rate scales of `rules`, `lr_scaling_plan` and `mup`
    are multiplied together.

    Args:
        model: A model, or a list of model chunks. A frozen parameter joins the optimizer when you unfreeze
            it.
        betas: The betas of AdamW, or of the algorithm that replaces AdamW. If you leave them out, Lion and
            AdEMAMix use their own defaults. If you give only two, AdEMAMix keeps its default β₃.
        eps: The eps of AdamW, or of the algorithm that replaces AdamW, which otherwise uses its own default.
            It never sets Muon's `eps`.
        optimizer_type: `"adamw"`, `"lion"`, `"ademamix"` or `"muon"`. With `"muon"`, the hidden matrices get
            Muon, and the other parameters get AdamW or `other_algorithm`.
        param_groups: Your own parameter groups. The other arguments still apply to them. A parameter that is
            in none of the groups is not updated, with a warning.
        no_decay_modules: Module classes, or their names. No parameter inside a module of such a class, or of
            a subclass, gets weight decay.
        no_decay_params: Substrings of parameter names, in any letter case. The parameters that match get no
            weight decay.
        muon_momentum: Muon's `momentum`.
        lr_scaling_plan: A list of items that have a regular expression `match` and a factor `scale`, as keys
            or attributes. A parameter's learning rate is scaled by the first item for which `re.match`
            accepts its name.

    Examples:
        >>> import torch
        >>> from torch import nn
        >>> from fused_optim import build_optimizer
        >>> model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 8), nn.Linear(8, 10))
        >>> optimizer = build_optimizer(model, lr=1e-3, optimizer_type="muon", no_decay_params=["bias"])
        >>> model(torch.tensor([1, 2, 3])).sum().backward()
        >>> optimizer.step()
    """
    given: Group = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, **options}
    given.update(optimizer_type=optimizer_type, muon_momentum=muon_momentum, ns_steps=ns_steps)
    given.update(matched_adamw_rms=matched_adamw_rms, param_groups=param_groups)
    _check_keywords(options)
    given = {key: value for key, value in given.items() if not parse.is_none(value)}
    values = _defaults_of(build_optimizer) | given
    name = read_optimizer_type("optimizer_type", values["optimizer_type"])
    name = "adamw" if name == "adam" else name
    is_muon, config = name == "muon", values["optimizer_config"]
    if values["muon_kwargs"] and not is_muon:
        raise ValueError(
            f'muon_kwargs contradicts optimizer_type="{name}". Remove muon_kwargs, or set '
            'optimizer_type="muon".'
        )
    elementwise = selection.other_algorithm(values) if is_muon else selection.BY_NAME[name]
    own = _elementwise_options(elementwise, values)
    arguments = _arguments(values, given.keys() & options.keys() - {*_OF_ADEMAMIX}, name)
    if not is_muon or elementwise is AdamWAlgorithm:
        arguments |= {"adamw_" * is_muon + key: value for key, value in own.items()}
    if adapters := shared_adapters(model):
        copies = torch.distributed.get_world_size() // adapters[0].device_mesh.size()  # type: ignore[attr-defined]
        arguments["replicas"] = dict.fromkeys(adapters, copies) | (arguments["replicas"] or {})

    blueprint = builder.from_model(
        model,
        arguments,
        BUILDER,
        selection.ALGORITHMS if is_muon else [elementwise],
        given_groups=values["param_groups"],
        more_rules=[*read_plan(lr_scaling_plan), *read_no_decay(no_decay_modules, no_decay_params)],
        matrix_options=muon_options(config, values["muon_kwargs"], arguments["lr"]) if is_muon else {},
        other_options=own if is_muon and elementwise is not AdamWAlgorithm else {},
    )
    check_whole_matrices(model, blueprint.params)
    dims = parse.items("expert_mesh_dims", values["expert_mesh_dims"])
    has_veomnis_names = bool(dims) and (has_cut(model) or (is_muon and config is not None))
    return _assemble(model, blueprint, dims, has_veomnis_names)


def _defaults_of(function: Callable[..., Any]) -> Group:
    parameters = inspect.signature(function).parameters.values()
    return {one.name: one.default for one in parameters if one.default is not one.empty}


KEYWORDS = tuple(_defaults_of(build_optimizer))


def _check_keywords(keys: Iterable[str]) -> None:
    for key in keys:
        if (key in VIEW_KEYS and key not in KEYWORDS) or key.startswith("sinkhorn_"):
            raise TypeError(
                f"{key} describes a single weight, so it cannot apply to the whole optimizer. Set it in a "
                "rule or a group."
            )
        if key == "layer_decay":
            raise TypeError(
                "layer_decay is an argument of timm's factory: see use_in_timm. Otherwise give each layer a "
                'rule, as in rules=[{"pattern": r"layers\\.0\\.", "lr_scale": 0.75**12}, ...].'
            )
        if key not in KEYWORDS:
            raise TypeError(f"build_optimizer has no argument {key!r}.{validate.suggestion(key, KEYWORDS)}")


def _elementwise_options(algorithm: type[Algorithm], values: Group) -> Group:
    """Parses `betas`, `eps` and their like. AdamW's defaults are no other algorithm's."""
    given = {key: values[key] for key in ("betas", "eps", *_OF_ADEMAMIX) if values[key] is not None}
    if algorithm is not AdamWAlgorithm:
        if given["betas"] is BUILDER.betas:
            del given["betas"]
        else:
            betas = parse.all_betas("betas", given["betas"])
            given["betas"] = betas + algorithm.own_defaults()["betas"][len(betas) :]
        if parse.as_number(given["eps"]) == BUILDER.eps:
            del given["eps"]
    parsers = parsers_of(algorithm.OPTIONS)
    for key in given.keys() - parsers.keys():
        raise ValueError(
            f"{key} is not an option of {algorithm.NAME}, which this optimizer uses. Leave it out."
        )
    return {key: parsers[key](key, value) for key, value in given.items()}


def _arguments(values: Group, keywords: set[str], name: str) -> builder.Arguments:
    """Parses `build_optimizer`'s values, of which `keywords` were given, into those of a class."""
    arguments = _defaults_of(_CLASSES[name]) | {"decay_vectors": BUILDER.decay_vectors}
    for key in sorted(keywords - {"expert_mesh_dims", "muon_kwargs", "optimizer_config"}):
        if key not in arguments:
            raise ValueError(
                f'{key} contradicts optimizer_type="{name}". Remove it, or choose an optimizer_type that '
                "uses it."
            )
        read = parse.flag if key in ("per_head", "differentiable") else declared(BuildOptions)[key].parse
        arguments[key] = read(key, values[key]) if read else values[key]
    arguments |= {key: parse.scalar(key, values[key]) for key in ("lr", "weight_decay")}
    if name != "muon":
        return arguments
    rms = parse.positive("matched_adamw_rms", values["matched_adamw_rms"])
    is_default = rms == shape_scale.ADAMW_RMS and arguments["adjust_lr_fn"] != shape_scale.MATCH_RMS
    arguments["momentum"] = parse.fraction("muon_momentum", values["muon_momentum"])
    arguments["ns_steps"] = parse.integer(least=0)("ns_steps", values["ns_steps"])
    return arguments | {"matched_adamw_rms": None if is_default else rms}


def _assemble(
    model: Model, whole: builder.Blueprint, dims: list[str], has_veomnis_names: bool
) -> FusedOptimizer | MultiOptimizer:
    """Makes one optimizer, or a `MultiOptimizer` with a child for the experts."""

    def child_of(param: Tensor, options: Mapping[str, Any]) -> str:
        if has_veomnis_names:
            return _veomnis_child(param, options, is_cut=has_cut(model))
        return "ep" if is_expert(param, dims) else "non_ep"

    kind = _CLASSES[whole.choices[0].NAME.lower()]
    children = {name: kind._from(part) for name, part in _divide(whole, child_of, has_veomnis_names).items()}
    optimizer: FusedOptimizer | MultiOptimizer
    if list(children) == ["non_ep"]:
        optimizer = children["non_ep"]
    else:
        optimizer = MultiOptimizer(model, children)
        leave_lists(model)
        if has_veomnis_names:
            optimizer.register_load_state_dict_pre_hook(restore_placements)
            optimizer.register_load_state_dict_post_hook(warn_of_unread_state)
    assert whole.found
    builder.freeze(whole.found.frozen, optimizer)
    return optimizer


def _divide(
    whole: builder.Blueprint, child_of: Callable[[Tensor, Group], str], has_veomnis_names: bool
) -> dict[str, builder.Blueprint]:
    """Returns each child's blueprint. The last gets the hooks, and frozen parameters without a child."""
    assert whole.found
    groups: dict[str, list[Group]] = {}
    for group in whole.params:
        parts: dict[str, list[Any]] = {}
        for name, param in group["params"]:
            parts.setdefault(child_of(param, group), []).append((name, param))
        for child, named in parts.items():
            groups.setdefault(child, []).append(group | {"params": named})
    if not (has_veomnis_names and groups):
        groups.setdefault("non_ep", [{"params": []}])
    names = sorted(groups, key=lambda name: ("muon" not in name, "non_" in name, name))

    info = whole.found.model_info
    infos = {child: replace(info, left_out={}) for child in names}
    for name, slot in info.left_out.items():
        child = child_of(slot.param, info.options.get(name, {}))
        infos.get(child, infos[names[-1]]).left_out[name] = slot
    blueprints = {}
    for child in names:
        hooks = whole.found.hooks if child == names[-1] else []
        found = whole.found._replace(model_info=infos[child], frozen=[], hooks=hooks)
        blueprints[child] = whole._replace(params=groups[child], defaults=dict(whole.defaults), found=found)
    return blueprints


def has_cut(model: Model) -> bool:
    return getattr(model, "_fqn2spec_info", None) is not None


def muon_options(optimizer_config: Any, muon_kwargs: Any, lr: Scalar) -> Group:
    """Returns the options of Muon's groups, with VeOmni's defaults, if either of its arguments was given."""
    if optimizer_config is None and muon_kwargs is None:
        return {}
    fields = {} if optimizer_config is None else parse.fields("optimizer_config", optimizer_config)
    given = {key.removeprefix("muon_"): value for key, value in fields.items() if key.startswith("muon_")}
    given |= {} if muon_kwargs is None else parse.fields("muon_kwargs", muon_kwargs)
    validate.known_keys("an option of VeOmni's Muon", given, [*_KEYS, *_OF_ITS_KERNELS, "head_group_size"])
    if given.get("head_group_size"):
        raise ValueError(
            "muon_head_group_size is not supported. Give the attention weights a rule with a split instead."
        )
    defaults = {"weight_decay": MUON_KWARGS.weight_decay, "adjust_lr_fn": shape_scale.MATCH_RMS}
    options = parse_options(naming(MuonAlgorithm) | defaults | {k: given[k] for k in _KEYS if k in given})
    if options.get("adjust_lr_fn") != shape_scale.MATCH_RMS:
        options.setdefault("lr", derived.scaled(lr, _ORIGINAL_LR_FACTOR))
    return {"eps" if k == MUON_EPS else k: value for k, value in options.items() if k != ALGORITHM_KEY.name}


def _parallelism_of(param: Any) -> str:
    return (dtensor.is_dtensor(param) and lost_dim(param.device_mesh)) or OTHERS


def _veomnis_child(param: Tensor, options: Mapping[str, Any], *, is_cut: bool) -> str:
    """Returns VeOmni's name for a parameter's optimizer. Its checkpoints hold a scheduler under each."""
    is_muon = ALGORITHM_KEY.name in options and not algorithm_of(options).IS_ELEMENTWISE
    if not is_cut:
        return "muon" if is_muon else "adamw"
    return "muon_" * is_muon + _parallelism_of(param)


def check_whole_matrices(model: Model, groups: Sequence[Group]) -> None:
    """Raises if VeOmni has sharded a matrix by hand, which a mesh that has lost a dimension cannot show."""
    plan = getattr(model, "_fqn2spec_info", None) or {}
    for group in (group for group in groups if group.get(ALGORITHM_KEY.name) or group.get("hyperball")):
        for name, param in group["params"]:
            dim = getattr(getattr(plan.get(name), "placement", None), "dim", -math.inf)
            with error_context(name):
                if dim >= MatrixView.of(group).count_batch_dims(param.shape):
                    raise ValueError(
                        "the parallel plan splits this parameter's matrices across ranks, but Muon needs "
                        f"whole matrices. Give the parameter a rule with {ALGORITHM_KEY.name}=False."
                    )


def shared_adapters(model: Model) -> list[Tensor]:
    """Returns the adapters that lie on the experts' mesh, but are the same on every expert rank."""
    nodes = ModelTree(model).nodes if has_cut(model) else ()
    modules = (node.module for node in nodes if "LoraSharedExperts" in class_names(node.module))
    return [param for module in modules for param in module.parameters() if param.requires_grad]


def leave_lists(model: Model) -> None:
    """Leaves on the model the lists of parameters that VeOmni's clipper reads, in each version's form."""
    if not isinstance(model, nn.Module):
        return
    lists: dict[str, list[Tensor]] = {OTHERS: []}
    for param in model.parameters():
        lists.setdefault(_parallelism_of(param), []).append(param)
    if len(lists) > 1:
        vars(model).update(
            _extra_parallel_param_groups=lists,
            _ep_param_groups={"ep": lists.get("ep", []), "non_ep": lists[OTHERS]},
            _ep_replicated_lora_param_ids=set(map(id, shared_adapters(model))),
        )


def warn_of_unread_state(optimizer: Optimizer) -> None:
    """Warns after a load, since VeOmni's checkpointer passes over the keys that a checkpoint lacks."""

    def is_blank(param: Tensor) -> bool:
        values = (dtensor.local(v) for k, v in optimizer.state.get(param, {}).items() if k != "master_param")
        return not any(value.any() for value in values if isinstance(value, Tensor))

    listed = [(p, name) for p, name, _ in list_params(optimizer.param_groups) if dtensor.local(p).numel()]
    if 0 < len(blank := [name for param, name in listed if is_blank(param)]) < len(listed):
        warn(
            f"The checkpoint has no state for {first_of(blank)}, so its state starts from zero. If it was "
            f"saved under another algorithm, select that algorithm in a rule with {ALGORITHM_KEY.name}. "
            "VeOmni's own builder uses Muon for MoE routers."
        )


def restore_placements(optimizer: Optimizer, flat: dict[str, Any]) -> None:
    """Runs before a load, since VeOmni hands back all state as if it were sharded as the weight is."""
    for param, name, _ in list_params(optimizer.param_groups):
        for key, live in optimizer.state.get(param, {}).items():
            saved = flat.get(f"state.{name}.{key}")
            if dtensor.is_dtensor(saved) and dtensor.is_dtensor(live) and live.shape != param.shape:
                own, sizes = dtensor.local(saved), {"shape": live.shape, "stride": live.stride()}
                if own.shape == dtensor.local(live).shape:
                    placed = type(live).from_local(own, live.device_mesh, live.placements, **sizes)
                    flat[f"state.{name}.{key}"] = placed


# VeOmni knows a `MultiOptimizer` by the first of these, and saves it by the second.
MultiOptimizer._is_multi_optimizer = True  # type: ignore[attr-defined]
MultiOptimizer._sparse_state_dict = lambda self: self.state_dict()  # type: ignore[attr-defined]
