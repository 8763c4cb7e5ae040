"""This puts our optimizers into nanotron's trainer, reads its models and groups, and has its form of μP."""

import importlib
import json
from collections.abc import Iterable, Mapping
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import Unpack

from ..algorithms import AdamWAlgorithm, MatrixAlgorithm, MuonAlgorithm, shape_scale
from ..algorithms.selection import algorithm_of, naming
from ..common import parse, validate
from ..common.param_groups import Group, list_params
from ..groups.assign import SHARDED_BY_HAND, Assigner, GroupedWeight
from ..groups.layers import MATRIX_ROLES
from ..groups.model_tree import ModelTree, class_names
from ..groups.name_rules import read_rules
from ..groups.routing import Routing
from ..optimizer import FusedOptimizer
from ..state.metadata import LIST_KEYS, METADATA_KEYS, as_json
from ..tensors import frameworks
from ..tensors.frameworks import FRAMEWORKS, Framework, ParallelAttributes, Shard, ShardedLayer
from ..types import Model
from .veomni import KEYWORDS, TrainerOptions, build_optimizer, read_optimizer_type

__all__ = ["ParametrizationMethod", "get_custom_lr_for_named_parameters", "use_in_nanotron"]

# Options that stay nanotron's, and their places under `optimizer` in its config.
_NANOTRONS = {
    "lr": "learning_rate_scheduler.learning_rate",
    "betas": "optimizer_factory.adam_beta1 and adam_beta2",
    "eps": "optimizer_factory.adam_eps",
    "weight_decay": "weight_decay",
    "max_grad_norm": "clip_grad",
    "use_distributed_optimizer": "zero_stage",
}
_NOT_INHERITED = (*LIST_KEYS, *METADATA_KEYS, "lr_mult", "wd_mult")
_PROCESS_GROUPS = {  # with their names in nanotron's `ParallelContext`
    "process_group": "dp_cp_pg",
    "pipeline_group": "pp_pg",
    "tensor_parallel_group": "tp_pg",
    "expert_parallel_group": "ep_pg",
    "expert_tensor_parallel_group": "tp_pg",
}
# These are attributes of tensors. A float32 copy that is stepped in a parameter's place holds that parameter.
_ROUTE, _ORIGINAL = "_fused_optim_route", "_fused_optim_original"


class ParametrizationMethod(Enum):
    """This is nanotron's choice between the standard parametrization, `STANDARD`, and μP, `SPECTRAL_MUP`.

    Examples:
        >>> from torch import nn
        >>> from fused_optim import ParametrizationMethod, get_custom_lr_for_named_parameters
        >>> model, method = nn.Linear(8, 4), ParametrizationMethod.STANDARD
        >>> groups = get_custom_lr_for_named_parameters(method, 0.01, model.named_parameters(), model)
        >>> [group["lr"] for group in groups]
        [0.01, 0.01]
    """

    STANDARD = auto()
    SPECTRAL_MUP = auto()


class StageGroups(list[Group]):
    """These are a pipeline stage's groups. An empty list means that it has no parameters, and is no slip."""


class Route(NamedTuple):
    """This is what Muon needs to know of a parameter, since nanotron's groups have only a name and an lr."""

    name: str
    lr: float
    lr_factor: float  # already in the lr
    suits_muon: bool
    is_unmarked_shard: bool
    muon_options: Mapping[str, Any]


class RoutedParams(list[tuple[str, Tensor]]):
    """This is a list of one named parameter, with its route."""

    route: Route


def get_custom_lr_for_named_parameters(
    parametrization_method: ParametrizationMethod | Literal["STANDARD", "SPECTRAL_MUP"],
    lr: float,
    named_parameters: Iterable[tuple[str, Tensor]],
    model: Model,
) -> list[dict[str, Any]]:
    """Returns one group for each parameter, with the keys `"lr"` and `"named_params"`, as nanotron does.

    `SPECTRAL_MUP` gives a matrix the learning rate lr·fan_out/fan_in, from its unsharded shape. That is
    nanotron's formula, but it is μP for SGD. Under AdamW it does not transfer across widths, so use `MuP`
    instead. `Muon` removes this factor from the matrices that it orthogonalises, and scales their updates by
    √(fan_out/fan_in).

    Args:
        parametrization_method: `STANDARD` or `SPECTRAL_MUP`, as a `ParametrizationMethod` or by name.
        lr: The learning rate before scaling.
        named_parameters: The (name, parameter) pairs to make groups for.
        model: The model that holds those parameters.

    Examples:
        >>> from torch import nn
        >>> from fused_optim import get_custom_lr_for_named_parameters
        >>> model = nn.Sequential(nn.Linear(8, 16, bias=False), nn.Linear(16, 8, bias=False))
        >>> groups = get_custom_lr_for_named_parameters("SPECTRAL_MUP", 0.01, model.named_parameters(), model)
        >>> [group["lr"] for group in groups]
        [0.02, 0.005]
    """
    given = getattr(parametrization_method, "name", parametrization_method)  # nanotron's own enum too
    method = parse.one_of(*ParametrizationMethod.__members__)("parametrization_method", given)
    is_spectral, lr = method == ParametrizationMethod.SPECTRAL_MUP.name, parse.real("lr", lr)
    tree = ModelTree(model)
    assigner = Assigner(routing := Routing(tree), (), {}, muon=False)

    groups, seen = StageGroups(), set()
    for name, param in named_parameters:
        if id(param) not in tree.weights:
            raise ValueError(f"{name} is not a parameter of this model.")
        if id(param) in seen:
            continue
        seen.add(id(param))
        weight = tree.weights[id(param)]
        assignment = assigner.assign_one(GroupedWeight(weight))
        factor = 1.0
        if is_spectral and assignment.role in MATRIX_ROLES:
            fan_out, fan_in = assignment.fans()
            factor = fan_out / fan_in
        is_unmarked = assignment.shards != (1, 1) and frameworks.shard_of(param) is None
        options = assignment.view | ({"adjust_lr_fn": shape_scale.SPECTRAL} if is_spectral else {})
        route = Route(name, lr * factor, factor, routing.use(weight).suits_muon, is_unmarked, options)
        named = RoutedParams([(name, param)])
        named.route = route
        # The tensor gets the route too, since nanotron's `NamedOptimizer` passes on a bare list.
        setattr(param, _ROUTE, tuple(route))  # plain, since `torch.save` keeps a tensor's attributes
        groups.append({"named_params": named, "lr": route.lr})
    return groups


def use_in_nanotron(**given: Unpack[TrainerOptions]) -> None:
    """Makes every nanotron `DistributedTrainer` that is created after this call use a fused_optim optimizer.

    nanotron still controls the learning rate and its schedule, betas, eps, weight decay, clipping, float32
    accumulation, ZeRO-1 and the checkpoints. Muon needs `zero_stage: 0`. Under nanotron's μP, Muon scales the
    update of each of its matrices by √(fan_out/fan_in), instead of by nanotron's factor.

    Args:
        given: Options of `build_optimizer`, such as `optimizer_type="muon"`, `rules` or `mup`.

    Examples:
        >>> from fused_optim import use_in_nanotron
        >>> from nanotron.trainer import DistributedTrainer  # doctest: +SKIP
        >>> use_in_nanotron(optimizer_type="muon")  # doctest: +SKIP
        >>> trainer = DistributedTrainer("config.yaml")  # doctest: +SKIP
    """
    options: Group = {key: value for key, value in given.items() if not parse.is_none(value)}
    for key in options:
        if key in _NANOTRONS:
            raise ValueError(
                f"{key} is controlled by nanotron. Set optimizer.{_NANOTRONS[key]} in its config."
            )
        if key == "ema_decay":
            raise ValueError(
                "ema_decay cannot be given, because nanotron may give the optimizer copies of the weights, "
                "which the model does not read."
            )
        if key == "param_groups":
            raise ValueError("param_groups cannot be given, since nanotron makes the groups. Use rules.")
        if key not in KEYWORDS:
            raise TypeError(f"use_in_nanotron has no option {key!r}.{validate.suggestion(key, KEYWORDS)}")
    options["optimizer_type"] = read_optimizer_type("optimizer_type", options.get("optimizer_type", "adamw"))
    if "rules" in options:
        options["rules"] = parse.items("rules", options["rules"])
        if any(rule.options.get("frozen") for rule in read_rules(options["rules"])):
            raise ValueError(
                "A rule with frozen=True would take effect too late, after nanotron has made its gradient "
                "buffers. Remove frozen from the rule."
            )

    trainer: Any = importlib.import_module("nanotron.trainer")
    trainer.init_optimizer_and_grad_accumulator = partial(_init_optimizer, options)
    trainer.load_optimizer = _load_optimizer
    # nanotron's loads leave the state on the CPU until the first step, and assert that. Ours do not.
    trainer.state_dict_to_device = lambda state_dict, device: None


def _init_optimizer(
    options: Group, parametrization_method: Any, model: Model, optimizer_args: Any, parallel_context: Any
) -> tuple[Any, Any]:
    factory, is_muon = optimizer_args.optimizer_factory, options["optimizer_type"] == "muon"
    if factory.name != "adamW":
        raise ValueError(f"optimizer_factory.name is {factory.name!r}, but use_in_nanotron needs 'adamW'.")
    if is_muon and optimizer_args.zero_stage:
        raise ValueError("Muon needs whole matrices, but nanotron's ZeRO-1 flattens them. Set zero_stage=0.")
    if parametrization_method.name == ParametrizationMethod.SPECTRAL_MUP.name:
        if "mup" in options:
            raise ValueError(
                "init_method.use_mup already applies nanotron's μP to the lr, which mup= would scale again. "
                "Use only one of them."
            )
        options = ({"adjust_lr_fn": shape_scale.SPECTRAL} if is_muon else {}) | options
    lr, betas = optimizer_args.learning_rate_scheduler.learning_rate, (factory.adam_beta1, factory.adam_beta2)
    built = build_optimizer(model, lr, betas, factory.adam_eps, optimizer_args.weight_decay, **options)
    ours = cast(FusedOptimizer, built)  # only DTensors make a MultiOptimizer
    if optimizer_args.zero_stage:
        for param, name, _ in list_params(ours.param_groups):
            is_16_bit = param.itemsize == 2 and not optimizer_args.accumulate_grad_in_fp32
            has_noisy_weight = is_16_bit and ours._runtime.run.store.precision.is_stochastic
            is_noisy = has_noisy_weight or ours.state_dtype in (torch.bfloat16, torch.int8)
            tie = is_noisy and frameworks.attributes_of(param).tie() and cast(Any, param).get_tied_info()
            if tie and len(tie.global_ranks) > parallel_context.tp_pg.size():
                raise ValueError(
                    f"{name} is tied across pipeline stages, whose ZeRO-1 slices would round it differently. "
                    "Set zero_stage=0, or leave state_dtype out and set accumulate_grad_in_fp32=True."
                )

    outer, accumulator = importlib.import_module("nanotron.helpers").init_optimizer_and_grad_accumulator(
        parametrization_method, model, optimizer_args, parallel_context
    )
    named = outer
    while named.optimizer is not outer.get_base_optimizer():
        named = named.optimizer
    if accumulator is not None:
        _mark_copies(accumulator)
    _regroup(ours, named.param_groups, named.id_to_name)
    _check_tied(ours.param_groups, parallel_context.pp_pg)
    named.optimizer = ours
    named.state_dict, named.load_state_dict = partial(_state_dict, ours), partial(_load_state_dict, ours)
    return outer, accumulator


def _mark_copies(accumulator: Any) -> None:
    for pair in accumulator.parameters.values():
        setattr(pair["fp32"], _ORIGINAL, pair["half"])
    marked = accumulator.state_dict  # `torch.save` would follow the marks
    accumulator.state_dict = lambda: {name: copy.detach() for name, copy in marked().items()}


def _regroup(ours: FusedOptimizer, theirs: list[Group], names: Mapping[int, str]) -> None:
    """Gives it nanotron's groups, which its checkpoints count on: one a parameter, or a copy or a slice."""
    built, defaults, run = ours.param_groups, ours.defaults, ours._runtime.run
    settled = {id(param): built[index] for param, _, index in list_params(built)}
    undecayed = {id(param) for param, name, _ in list_params(built) if run.store.is_undecayed(param, name)}
    run.set_model_info(None)
    ours.param_groups = []
    for group in theirs:
        own: Group = {"params": []}  # as ZeRO leaves it, for a frozen parameter or an empty slice
        for tensor in group["params"]:
            param = getattr(tensor, _ORIGINAL, tensor)
            param = getattr(param, "orig_data", param)
            if found := settled.get(id(param)):
                own = {key: value for key, value in found.items() if key not in _NOT_INHERITED}
                own["params"] = [(names[id(tensor)], tensor)]
                if algorithm_of(own, run.algorithms) is AdamWAlgorithm and group["lr"] != defaults["lr"]:
                    own["lr"] = group["lr"] * (own["lr"] / defaults["lr"])
                if group["weight_decay"] != defaults["weight_decay"]:
                    own["weight_decay"] = group["weight_decay"]
                if id(param) in undecayed:
                    own["weight_decay"] = 0.0
        ours.add_param_group(own)


def _check_tied(groups: list[Group], pipeline: Any) -> None:
    """A rule may match a tied weight under one stage's name for it alone, and then the copies would drift."""
    if pipeline.size() == 1:
        return
    listed = ((name, groups[index]) for _, name, index in list_params(groups))
    own = {name: as_json(group, group.keys() - set(_NOT_INHERITED)) for name, group in listed}
    stages: list[Any] = [None] * pipeline.size()
    dist.all_gather_object(stages, own, group=pipeline)
    first: dict[str, Group] = {}
    for name, options in (item for stage in stages for item in stage.items()):
        other = first.setdefault(name, options)
        if differing := [key for key in {**other, **options} if other.get(key) != options.get(key)]:
            raise ValueError(
                f"{name} is tied across pipeline stages, which give it different values of {differing[0]}. "
                "Make each rule match all of its names."
            )


def _names(ours: FusedOptimizer) -> dict[int, str]:
    return {index: name for index, (_, name, _) in enumerate(list_params(ours.param_groups))}


def _state_dict(ours: FusedOptimizer) -> dict[str, Any]:
    """`NamedOptimizer`'s finds the names by the entries' identity, which 8-bit state does not keep."""
    return ours.state_dict() | {"names": _names(ours)}


def _load_state_dict(ours: FusedOptimizer, state_dict: dict[str, Any], map_location: Any = None) -> None:
    """`NamedOptimizer`'s wants the same keys in all entries, and casts them to the weights' dtype."""
    saved, names = state_dict["names"], _names(ours)
    for index in sorted({*saved, *names}):
        if saved.get(index) != names.get(index):
            raise ValueError(
                f"Parameter {index} is {names.get(index)}, but in the checkpoint it is {saved.get(index)}. "
                "Was the checkpoint written for another model?"
            )
    ours.load_state_dict(state_dict)


def _load_optimizer(optimizer: Any, parallel_context: Any, root_folder: Path, **others: Any) -> None:
    """nanotron's resharding does not find its own files, and would want the same keys in all entries."""
    saved = json.loads((root_folder / "optimizer" / "optimizer_config.json").read_text())["parallelism"]
    then = int(saved["tp_size"]), int(saved["pp_size"])
    if then != (parallel_context.tp_pg.size(), parallel_context.pp_pg.size()):
        raise ValueError(
            f"nanotron cannot reshard this optimizer. Resume with tp={then[0]} and pp={then[1]}, as it was "
            "saved, or set checkpoints.load_optimizer to false."
        )
    load = importlib.import_module("nanotron.serialize.optimizer").load_optimizer
    load(optimizer, parallel_context, root_folder, **others)


def _route_of(group: Group) -> Route | None:
    if isinstance(named := group.get("named_params"), RoutedParams):
        return named.route
    params, lr = group.get("params"), group.get("lr")
    if not (isinstance(params, list) and len(params) == 1 and hasattr(params[0], _ROUTE)):
        return None
    # It outlives the groups that it was made for, so it must not apply to any other.
    route = Route(*getattr(params[0], _ROUTE))
    return route if isinstance(lr, float) and lr == route.lr else None


class _Attributes(ParallelAttributes):
    """This reads what a `NanotronParameter` says of itself."""

    def __init__(self, param: Tensor):
        self._shape, self.is_copy = tuple(param.shape), hasattr(param, _ORIGINAL)
        self._param: Any = getattr(param, _ORIGINAL, param)
        self._tie = self._param.get_tied_info() if getattr(self._param, "is_tied", False) else None

    def shard(self) -> Shard | None:
        if not getattr(self._param, "is_sharded", False):
            return None
        info = self._param.get_sharded_info()
        pairs = [pair.global_slices for pair in info.local_global_slices_pairs]
        dim = next(dim for dim, part in enumerate(pairs[0]) if part != slice(None))
        chunks = tuple(int(parts[dim].stop - parts[dim].start) for parts in pairs)
        return Shard(dim, chunks, tuple(map(int, info.global_ranks)))

    def tie(self) -> str | None:
        return f"{self._tie.name} {self._shape}" if self._tie else None

    def stages_sharing(self, stage: set[int]) -> int:
        ranks = set(map(int, self._tie.global_ranks)) if self._tie else stage
        return len(ranks) // max(1, len(ranks & stage))


class _Nanotron(Framework):
    """This answers the core's questions about nanotron's models and groups."""

    def attributes_of(self, param: Tensor) -> ParallelAttributes | None:
        is_ours = any(hasattr(param, name) for name in (_ORIGINAL, "get_sharded_info", "get_tied_info"))
        return _Attributes(param) if is_ours else None

    def why_flattened(self, param: Tensor) -> str | None:
        is_flat = hasattr(getattr(param, _ORIGINAL, param), "sliced_flat_tensor")
        return "nanotron's ZeRO-1 has flattened it. Set zero_stage=0" if is_flat else None

    def process_groups(self, model: Model) -> dict[str, Any] | None:
        for node in ModelTree(model).nodes:
            if hasattr(context := vars(node.module).get("parallel_context"), "tp_pg"):
                groups = {key: getattr(context, name, None) for key, name in _PROCESS_GROUPS.items()}
                return {argument: group for argument, group in groups.items() if group}
        return None

    def sharded_layer(self, layer: Any, label: str, weight: Tensor) -> ShardedLayer | None:
        if "TensorParallelColumnLinear" in class_names(layer):
            return ShardedLayer((layer.world_size, 1))
        is_row = "TensorParallelRowLinear" in class_names(layer)
        return ShardedLayer((1, layer.world_size)) if is_row else None

    def read_params(self, params: Any, *, route: bool, muon: bool) -> tuple[Model | None, Any] | None:
        return (None, [{"params": []}]) if isinstance(params, StageGroups) and not params else None

    def read_group(self, group: Group, *, muon: bool, mup: bool) -> Group | None:
        """Routes the group, and drops `"named_params"`, which would put the weights into every checkpoint."""
        route = _route_of(group)
        if mup and route and route.lr_factor != 1:
            raise ValueError(
                "this group's lr already has nanotron's μP scaling, which mup= would scale again. Use only "
                "one of them."
            )
        if "named_params" in group:
            if "params" in group:
                raise ValueError("the group has both 'params' and 'named_params'. Give one of them.")
            group = dict(group)
            group["params"] = list(group.pop("named_params"))
        elif route is None:
            return None
        if route is None or not muon:
            return group
        group = naming(MuonAlgorithm if route.suits_muon else AdamWAlgorithm) | group
        if issubclass(algorithm_of(group), MatrixAlgorithm):
            if route.is_unmarked_shard:
                raise ValueError(f"{route.name}: {SHARDED_BY_HAND}")
            group = {**route.muon_options, **group}
            if "lr" in group:
                group["lr"] = group["lr"] / route.lr_factor
        return group


FRAMEWORKS.append(_Nanotron())
