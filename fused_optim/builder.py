"""Every entry point builds its optimizer here: from its arguments to a blueprint of groups and defaults."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, get_args

from torch import Tensor, nn
from torch.optim import Optimizer

from fused_optim_kernels.introspection import module_behind

from .algorithms import AdamWAlgorithm, Algorithm, NorMuonAlgorithm, selection, shape_scale
from .algorithms.options import GROUP_OPTIONS, SharedGroupOptions
from .algorithms.selection import BY_NAME, Choices, naming
from .common import parse, validate
from .common.clip_scopes import has_scope
from .common.option import ANY, FLAG, group_defaults, option, parsers_of
from .common.torch_private import is_flat_parameter
from .distributed.data_parallel import ddp_group
from .distributed.experts import check_divide_factors
from .distributed.parallelism import ParallelOptions
from .distributed.plain_shards import GROUP_ARGUMENTS
from .engine.policy import STEP_SETTINGS
from .groups.assemble import GroupingOptions, ModelGroups, for_hidden, make_groups
from .groups.assign import Assignment
from .groups.model_tree import ModelTree, chunks_of, is_model
from .groups.mup import MuP, read_mup
from .groups.name_rules import NameRule, read_rules
from .groups.user_groups import check_some_are_in, hide_scales, show_scales
from .presets import Preset
from .state.settings import SharedSettings
from .tensors import dtensor, frameworks
from .types import Group, Model, MuonVariant

Arguments = dict[str, Any]
"""These are all the arguments of `AdamW` or of `Muon`, by name, except for the parameters.

Given a model, they also have `model` and `splits_over_ddp`, from which `Parallelism` finds its ranks.
"""


# fmt: off
class SharedOptions(SharedGroupOptions, SharedSettings, ParallelOptions, total=False):
    """Every entry point takes these. The four that are declared here need a model."""

    rules: Annotated[Iterable[Mapping[str, Any]] | None, option(ANY,
        'Options for parameters that are selected by name. Each rule is a mapping with a `"pattern"`, which '
        "`re.search` looks for in the parameter names, and any of `lr_scale`, `frozen`, `role` and the group "
        "options. For each option, the first matching rule that sets it wins.", None)]
    mup: Annotated[MuP | Mapping[str, Any] | Literal["spectral"] | None, option(ANY,
        "A `MuP`, or a mapping of its arguments. It scales each matrix's learning rate and weight decay for "
        "the model's width.", None)]
    decay_vectors: Annotated[bool, option(FLAG,
        "Whether weight decay applies to a model's norms and biases. A parameter that the model itself marks "
        "as exempt never decays, unless a rule gives it a `weight_decay`.")]
    split_fused: Annotated[bool, option(FLAG,
        "If true, each part of GPT-2's `c_attn`, of a `gate_up_proj`, and of an LSTM's or GRU's gates is a "
        "separate matrix. Any other fused weight gets a warning, and needs a `split` in a rule.", False)]
# fmt: on


class Blueprint(NamedTuple):
    """This is all that an optimizer is made from. Making one changes nothing."""

    choices: Choices  # of algorithms. Only `Muon` has several.
    params: Any  # as torch's constructor takes them
    defaults: Group
    arguments: Arguments
    found: ModelGroups | None = None  # what grouping has found, if there was a model

    @property
    def muon(self) -> bool:
        return len(self.choices) > 1


def blueprint(params: Any, arguments: Arguments, preset: Preset, choices: Choices) -> Blueprint:
    """Returns a constructor's blueprint. `params` is a model, leads to one, or is tensors and groups."""
    if is_model(arguments["route"]):
        listed = hide_scales(_as_groups(params))
        check_some_are_in(arguments["route"], listed)
        routed = from_model(arguments["route"], arguments, preset, choices, given_groups=listed)
        assert routed.found
        show_scales([*routed.params, *routed.found.model_info.options.values()])
        return routed
    route, groups, muon = validate.flag("route", arguments["route"]), None, len(choices) > 1
    if answer := frameworks.ask(lambda framework: framework.read_params(params, route=route, muon=muon)):
        model, given = answer
        params, groups = (given, None) if model is None else (model, given)
    elif route and not is_model(params):
        if (model := module_behind(params)) is None:
            raise ValueError(
                "route=True needs a model, or the unchanged result of its parameters() or "
                f"named_parameters(), but got a {type(params).__name__}. Tensors alone do not show which one "
                "is an embedding, so pass route=model."
            )
        params = model
    if is_model(params) and not isinstance(params, nn.ParameterList):
        return from_model(params, arguments, preset, choices, given_groups=groups)

    for name, unused in (("rules", None), ("mup", None), ("decay_vectors", True), ("split_fused", False)):
        if arguments[name] != unused and arguments[name] != []:
            raise ValueError(
                f"{name} needs the model, as in {choices[0].NAME}(model, {name}=...), but got a "
                f"{type(params).__name__}. With tensors or groups, pass route=model."
            )
    GROUP_OPTIONS["per_head"].check("per_head", validate.flag("per_head", arguments["per_head"]))
    return Blueprint(choices, params, _defaults(arguments, choices), arguments)


def _as_groups(params: Any) -> list[Any]:
    """Returns the groups that torch would make of a constructor's parameters."""
    if is_model(params) and not isinstance(params, nn.ParameterList):
        raise ValueError("route=model is for tensors or groups, but params is a model too. Leave route out.")
    if isinstance(params, Tensor):
        raise TypeError("params must be a list of tensors or of groups, but is a tensor.")
    listed = parse.items("params", params)
    return listed if listed and isinstance(listed[0], Mapping) else [{"params": listed}]


def from_model(
    model: Model,
    arguments: Arguments,
    preset: Preset,
    choices: Choices,
    *,
    given_groups: Any = None,
    more_rules: Sequence[NameRule] = (),
    matrix_options: Group | None = None,
    other_options: Group | None = None,
) -> Blueprint:
    """Routes a model's parameters, applies the rules and μP, and finds the model's process groups."""
    muon = len(choices) > 1
    parsers = {} if muon else parsers_of(choices[0].OPTIONS)
    rules, mup = [*read_rules(arguments["rules"], parsers), *more_rules], read_mup("mup", arguments["mup"])
    for name in ("decay_vectors", "split_fused", "per_head"):
        validate.flag(name, arguments[name])
    hidden = for_hidden(arguments)
    if hidden["per_head"] and not (muon or hidden["hyperball"] or rules):
        raise ValueError('per_head needs optimizer_type="muon" or Muon, or hyperball=True.')
    arguments = arguments | _process_groups(model, arguments, preset, muon, rules)
    # Under AdamW, Hyperball is for the hidden matrices alone, so it is no default.
    arguments |= _muon_scale(arguments, mup) if muon else {"hyperball": False}
    for name in ("lr", "weight_decay"):  # which grouping multiplies
        validate.scalar(name, arguments[name])
    defaults = _defaults(arguments, choices)
    is_scaled = rules or mup or given_groups is not None or not arguments["decay_vectors"]
    grouping = GroupingOptions(
        muon=muon,
        defaults=defaults,
        elementwise=selection.other_algorithm(arguments) if muon else choices[0],
        own_defaults={one: selection.own_defaults(one, arguments) for one in choices if muon},
        matrix_options=matrix_options or {},
        other_options=other_options or {},
        for_hidden=hidden,
        given_groups=given_groups,
        parsers=parsers,
        rules=rules,
        decay_vectors=bool(arguments["decay_vectors"]),
        mup=mup,
        writes_multipliers=preset.has_multipliers or bool(is_scaled),
    )
    _refuse_flat_parameters(model, arguments | {"mup": mup, "hyperball": hidden["hyperball"]})
    found = make_groups(model, grouping)
    check_divide_factors(model)
    arguments |= {"model": model, "splits_over_ddp": muon and preset.splits_over_ddp}
    return Blueprint(choices, found.groups, defaults, arguments, found)


def _refuse_flat_parameters(model: Model, arguments: Arguments) -> None:
    """FSDP1 joins matrices and vectors in one vector, on which options that tell them apart are lost."""
    spares_vectors = not arguments["decay_vectors"] and arguments["weight_decay"]
    needs = {
        "mup": arguments["mup"],
        "hyperball": arguments["hyperball"],
        "decay_vectors=False": spares_vectors,
    }
    params = (param for chunk in chunks_of(model) for param in chunk.parameters())
    if (name := next(filter(needs.get, needs), None)) and any(map(is_flat_parameter, params)):
        raise ValueError(
            f"{name} needs to distinguish matrices from vectors, but FSDP1 has flattened them together. "
            "Leave the option out, or use FSDP2. For weight decay alone, FSDP1's use_orig_params=True is "
            "enough."
        )


def _defaults(arguments: Arguments, choices: Choices) -> Group:
    """Returns what every group starts from. It has all the keys of the namesake in `torch.optim`."""
    given = arguments | {"per_head": False}  # each group has its own size of a head
    if choices[0] is AdamWAlgorithm:
        torchs = {name: arguments[name] for name in ("lr", "foreach", "capturable", "fused")}
        return torchs | group_defaults(AdamWAlgorithm.OPTIONS, given)
    if len(choices) == 1:
        defaults = {"lr": arguments["lr"], selection.NAME_KEY.name: choices[0].NAME.lower()}
        return defaults | group_defaults((*choices[0].OPTIONS, GROUP_OPTIONS["capturable"]), given)
    algorithm = _matrix_algorithm(arguments)
    if isinstance(given["ns_dtype"], str):
        given["ns_dtype"] = parse.dtype("ns_dtype", given["ns_dtype"])
    defaults = {"lr": arguments["lr"], **naming(algorithm)}
    defaults |= group_defaults((*NorMuonAlgorithm.OPTIONS, GROUP_OPTIONS["capturable"]), given)
    shape_scale.select(defaults)
    return defaults


def _matrix_algorithm(arguments: Arguments) -> type[Algorithm]:
    if (named := selection.named_by(arguments)) and named.IS_ELEMENTWISE:
        raise ValueError(
            f"algorithm must be one of {', '.join(get_args(MuonVariant))}. To use {named.NAME} for the "
            f"parameters that Muon does not update, pass other_algorithm={named.NAME.lower()!r}."
        )
    return BY_NAME[
        parse.one_of(None, *get_args(MuonVariant))("algorithm", arguments["algorithm"] or None) or "muon"
    ]


def _muon_scale(arguments: Arguments, mup: MuP | None) -> Arguments:
    """Unless the user has chosen a scale, one lr serves both Muon and AdamW, or spectral μP sets its own."""
    if arguments["adjust_lr_fn"] is not None:
        return {}
    if not (mup and mup._is_spectral):
        is_given = arguments["matched_adamw_rms"] is not None
        return {} if is_given else {"matched_adamw_rms": shape_scale.ADAMW_RMS}
    if arguments["matched_adamw_rms"] is not None:
        raise ValueError(
            "matched_adamw_rms contradicts spectral μP. Remove matched_adamw_rms, or use MuP(width=..., "
            "base_width=...)."
        )
    return {"adjust_lr_fn": shape_scale.SPECTRAL}


def _process_groups(
    model: Model, arguments: Arguments, preset: Preset, muon: bool, rules: Sequence[NameRule]
) -> Arguments:
    """Returns the model's groups that the optimizer needs and was not given. Plain AdamW needs none."""
    is_zero, found = arguments["use_distributed_optimizer"], dict[str, Any]()
    measures = any(map(arguments.get, STEP_SETTINGS)) or any(has_scope(rule.options) for rule in rules)
    needs_ranks = muon or is_zero or arguments["hyperball"] or measures
    is_told = any(arguments[name] is not None for name in ("replicas", *GROUP_ARGUMENTS))
    if needs_ranks and not is_told and not frameworks.is_alone():
        has_dtensors = any(dtensor.is_dtensor(weight.param) for weight in ModelTree(model).weights.values())
        found = {} if has_dtensors else frameworks.ask(lambda one: one.process_groups(model)) or {}
    if is_zero or (
        muon and preset.splits_over_ddp and ddp_group(model) and _needs_ranks_of_ddp(model, arguments | found)
    ):
        found.setdefault("process_group", ddp_group(model))
    return {name: group for name, group in found.items() if arguments[name] is None}


def _needs_ranks_of_ddp(model: Model, arguments: Arguments) -> bool:
    """Returns whether the ranks hold different things, and so cannot each step alone if DDP lets them."""
    is_told = any(arguments[name] is not None for name in ("replicas", *GROUP_ARGUMENTS))
    return is_told or any(dtensor.is_dtensor(weight.param) for weight in ModelTree(model).weights.values())


def freeze(frozen: Sequence[Assignment], optimizer: Optimizer) -> None:
    """Applies the `frozen` rules. DDP would wait for such a gradient, so there it is dropped instead."""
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
