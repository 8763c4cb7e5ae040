"""This is Megatron's interface to an optimizer."""

import contextlib
import math
import re
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from ..algorithms.selection import ALGORITHM_KEY
from ..common import parse, validate
from ..common.param_groups import Group, params_of
from ..groups.model_tree import ModelTree, chunks_of
from ..groups.name_rules import read_rules
from ..optimizer import FusedOptimizer
from ..state.formats import MASTER_KEY
from ..types import Model
from . import _megatron_checkpoints as checkpoints
from ._megatron_model import model_groups, wrappers_in
from ._megatron_ranges import Ranges
from .veomni import ConfigOptions, read_optimizer_type
from .verl import OptimizerConfig

# Megatron turns these into overrides.
_OF_DECAY = ("apply_wd_to_qk_layernorm", "rmsnorm_weight_decay_mult")
_OF_OVERRIDES = ("decoupled_lr", "decoupled_min_lr", *_OF_DECAY)
# These say how its DDP wrapper lays out and gathers the weights, which is read from the wrapper itself.
_LAYER_WISE = "use_layer_wise_distributed_optimizer"
_OF_THE_WRAPPER = ("overlap_param_gather", "use_layer_wise_param_layout", _LAYER_WISE)
# The attributes by which Megatron steps a parameter in a way that we lack.
_UNSUPPORTED = {
    "is_gtp_weight_remat": "this parameter is sharded by gtp_weight_remat_size, which is not implemented. "
    "Set gtp_weight_remat_size=1.",
    "grad_norm_group": "Megatron clips this parameter by a separate norm. Delete its grad_norm_group, and "
    "give it a rule with a clip_scope.",
}


def get_megatron_optimizer(
    config: Any,
    model_chunks: Model,
    config_overrides: Mapping[Any, Any] | None = None,
    use_gloo_process_groups: bool = True,
    pg_collection: Any = None,
    dump_param_to_param_group_map: None = None,
    param_group_process_group: Any = None,
    *,
    resumes_megatrons_adam: bool = False,
    **options: Unpack[ConfigOptions],
) -> "MegatronOptimizer":
    """Builds an optimizer for Megatron, as a replacement for Megatron's function of the same name.

    All ranks must call this function together. The result's `step()` returns three values: whether the step
    succeeded, the gradient norm, and `None` for Megatron's count of zeros. The result also has `scale_loss`,
    `get_loss_scale`, `reload_model_params` and `sharded_state_dict`. Its attribute `optimizer` is the
    fused_optim optimizer.

    Args:
        config: Megatron's `OptimizerConfig`, or fused_optim's.
        model_chunks: This rank's model chunks.
        config_overrides: Megatron's overrides for particular parameters. The default is Megatron's standard
            overrides for `config`.
        use_gloo_process_groups: Accepted for compatibility. It has no effect.
        pg_collection: Megatron's process groups. The default is the model's groups.
        dump_param_to_param_group_map: Not supported: any value except `None` raises an error. Use `describe`
            to see the groups.
        param_group_process_group: Accepted for compatibility. It has no effect, because the parameter groups
            need not be the same on all ranks.
        resumes_megatrons_adam: Pass `True` if the first distributed checkpoint that you load was saved by
            Megatron's own Adam.
        options: Options of `build_optimizer`, such as `rules`, `mup` and `state_dtype`.

    Examples:
        In a Megatron training script, where `model_chunks` is the list of this rank's DDP-wrapped models:

        >>> from fused_optim import OptimizerConfig, get_megatron_optimizer
        >>> config = OptimizerConfig(optimizer="muon", lr=1e-3, clip_grad=1.0)
        >>> optimizer = get_megatron_optimizer(config, model_chunks)  # doctest: +SKIP
        >>> succeeded, grad_norm, _ = optimizer.step()  # doctest: +SKIP
    """
    if dump_param_to_param_group_map is not None:
        raise ValueError(
            "dump_param_to_param_group_map is not implemented. To see the groups, print "
            "fused_optim.describe(result.optimizer)."
        )
    _check_supported(model_chunks)
    ours, arguments, overrides = config, dict[str, Any](options), config_overrides
    if not isinstance(config, OptimizerConfig):
        ours = _our_config(config, arguments.get("optimizer_type"))
        if overrides is None:
            overrides = _standard_overrides(config, arguments)
    if overrides is not None:
        groups = _groups(model_chunks, overrides, getattr(config, "optimizer", None))
        arguments = {"param_groups": groups, "decay_vectors": True} | arguments
    name = read_optimizer_type("optimizer_type", arguments.get("optimizer_type") or ours.optimizer)
    if name == "muon" and (rules := _without_muon(model_chunks)):
        arguments["rules"] = [*parse.items("rules", arguments.get("rules", ours.rules)), *rules]
    defaults = {"max_grad_norm": ours.clip_grad or math.inf} | model_groups(model_chunks, pg_collection)
    optimizer = ours.build_optimizer(model_chunks, **defaults | arguments)
    if not isinstance(optimizer, FusedOptimizer):
        raise ValueError("Megatron's FSDP is not supported. Use its DistributedDataParallel.")
    build_adam = None
    if validate.flag("resumes_megatrons_adam", resumes_megatrons_adam):
        if config is ours or config.optimizer != "adam" or name not in ("adam", "adamw"):
            raise ValueError("resumes_megatrons_adam needs Megatron's own config, with optimizer='adam'.")
        if config.use_precision_aware_optimizer:
            raise ValueError("resumes_megatrons_adam is not implemented for use_precision_aware_optimizer.")
        from megatron.core.optimizer import get_megatron_optimizer as build

        given = (
            config,
            list(chunks_of(model_chunks)),
            config_overrides,
            use_gloo_process_groups,
            pg_collection,
        )
        more = {"param_group_process_group": param_group_process_group} if param_group_process_group else {}
        build_adam = partial(build, *given, **more)
    return MegatronOptimizer(
        optimizer, ours, config, Ranges.of(optimizer, wrappers_in(model_chunks)), build_adam
    )


def _check_supported(model: Model) -> None:
    for weight in ModelTree(model).weights.values():
        for attribute, problem in _UNSUPPORTED.items():
            if weight.param.requires_grad and getattr(weight.param, attribute, None):
                raise ValueError(f"{weight.name}: {problem}")


def _our_config(config: Any, optimizer_type: str | None) -> OptimizerConfig:
    fields = parse.fields("config", config)
    if fields.get("optimizer") == "dist_muon":
        fields |= {"optimizer": "muon", _LAYER_WISE: True}
    if fields.get(_LAYER_WISE):  # the state is then sharded if the gradients are
        fields["use_distributed_optimizer"] = None
    fields["optimizer"] = optimizer_type or fields.get("optimizer")
    read = {key: value for key, value in fields.items() if key not in (*_OF_OVERRIDES, *_OF_THE_WRAPPER)}
    return OptimizerConfig._from_fields(config, read)


def _standard_overrides(config: Any, arguments: dict[str, Any]) -> Mapping[Any, Any]:
    """Returns Megatron's overrides. Where they would silence our decay, `decay_vectors` takes their place."""
    from megatron.core.optimizer import get_standard_config_overrides

    overrides: Mapping[Any, Any] = get_standard_config_overrides(config)
    rules = read_rules(arguments.get("rules"))
    if "decay_vectors" not in arguments and not any("weight_decay" in rule.options for rule in rules):
        return overrides
    for name in _OF_DECAY:
        value = getattr(config, name, None)
        if value is not None and value is not False:
            raise ValueError(
                f"{name} in Megatron's config contradicts decay_vectors, and any rule that sets the weight "
                "decay. Choose which parameters decay in only one of these ways."
            )
    arguments.setdefault("decay_vectors", False)
    return {key: own for key, own in overrides.items() if "wd_mult" not in own}


def _without_muon(model: Model) -> list[dict[str, Any]]:
    """Returns a rule for each weight that Megatron has marked as not for Muon."""
    marked = (w for w in ModelTree(model).weights.values() if not getattr(w.param, ALGORITHM_KEY.name, True))
    return [{"pattern": f"^{re.escape(weight.name)}$", ALGORITHM_KEY.name: False} for weight in marked]


def _groups(model: Model, overrides: Mapping[Any, Any], optimizer: str | None) -> list[Group]:
    if any(own.get("optimizer", optimizer) != optimizer for own in overrides.values()):
        raise ValueError("config_overrides cannot choose another optimizer. Write a rule with an algorithm.")
    groups: dict[frozenset[Any], list[Tensor]] = {frozenset(): []}
    for weight in ModelTree(model).weights.values():
        matching = (own for key, own in overrides.items() if key.matches(weight.param, weight.names[-1]))
        items = frozenset(item for own in matching for item in own.items() if item[0] != "optimizer")
        if len(dict(items)) < len(items):
            raise ValueError(f"{weight.name}: config_overrides contradict each other: {sorted(items)}.")
        groups.setdefault(items, []).append(weight.param)
    return [dict(sorted(items), params=params) for items, params in groups.items()]


class MegatronOptimizer:
    """This wraps a fused_optim optimizer and its loss scaler in the interface of Megatron's optimizers.

    `get_megatron_optimizer` returns it.
    """

    is_stub_optimizer = False

    def __init__(
        self,
        optimizer: FusedOptimizer,
        ours: OptimizerConfig,
        config: Any,
        _ranges: Ranges | None = None,
        _build_adam: Callable[[], Any] | None = None,
    ):
        self.optimizer, self.config, self.grad_scaler = optimizer, config, ours.build_loss_scaler()
        self.chained_optimizers = [self]
        self._ranges, self._build_adam = _ranges, _build_adam
        self._adam: Any = None  # Megatron's own optimizer, while it reads its checkpoint
        for group in optimizer.param_groups:  # Megatron's scheduler reads limits, and no `lr_mult`
            group["initial_lr"] = group["lr"]
            if (scale := group.get("lr_mult", 1)) != 1 and "max_lr" not in group:
                group.update(max_lr=group["lr"], min_lr=group.get("min_lr", ours.min_lr * (scale or 0)))
            if group.get("wd_mult", 1) is None:
                group.update(start_wd=group["weight_decay"], end_wd=group["weight_decay"], wd_mult=1.0)
            group["default_config"] = "max_lr" not in group
        optimizer._runtime.make_state()  # now, since verl frees the weights before it reads the state

    @property
    def param_groups(self) -> list[Group]:
        return self.optimizer.param_groups

    @property
    def state(self) -> MutableMapping[Tensor, Any]:
        return self.optimizer.state

    def get_parameters(self) -> list[Tensor]:
        return params_of(self.param_groups)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the gradients. As in Megatron, the model's `zero_grad_buffer` clears each `main_grad`."""
        torch.optim.Optimizer.zero_grad(self.optimizer, set_to_none)

    def scale_loss(self, loss: Tensor) -> Tensor:
        return self.grad_scaler.scale(loss)

    def get_loss_scale(self) -> Tensor:
        params = self.get_parameters()
        return self.scale_loss(torch.ones(1, device=params[0].device if params else None))

    def step(self) -> tuple[bool, float | None, None]:
        with self._ranges.gradients_in_place() if self._ranges else contextlib.nullcontext():
            self.grad_scaler.step(self.optimizer)
        self.grad_scaler.update()
        assert self.optimizer.grad_norm is not None
        norm = self.optimizer.grad_norm.item()
        record = self.optimizer._runtime.last
        is_skipped = bool(record and record.was_skipped())
        return not is_skipped, None if is_skipped and not math.isfinite(norm) else norm, None

    def reload_model_params(self, state_dict: None = None) -> None:
        """Resets the master weights to the model's current weights."""
        if state_dict is not None:
            raise ValueError(
                "Master weights cannot be loaded from a model's state_dict. Load the model first, then call "
                "reload_model_params() without arguments, which copies them from the model's weights."
            )
        for entry in self.state.values():
            entry.pop(MASTER_KEY, None)
        self.optimizer._runtime.run.store.is_just_loaded = True
        self.optimizer._runtime.make_state()

    def prepare_model_params_for_param_sync(self) -> None:
        """Does nothing, since a step leaves the weights in Megatron's buffers."""

    def state_dict(self) -> dict[str, Any]:
        """Returns this rank's own state. Under the distributed optimizer, every rank must save it."""
        saved = {"optimizer": self.optimizer.state_dict(), "grad_scaler": self.grad_scaler.state_dict()}
        return saved | ({"ranges": self._ranges.layout()} if self._ranges else {})

    def sharded_state_dict(
        self, model_sharded_state_dict: Any, is_loading: bool = False, metadata: Any = None
    ) -> dict[str, Any]:
        """Returns the state for Megatron's distributed checkpoints. All ranks must call it together.

        The moments are sharded like the model's weights. Everything else is the same on every rank.
        """
        if is_loading and self._build_adam:
            self._adam = self._adam or checkpoints.ready_to_load(self._build_adam())
            return dict(self._adam.sharded_state_dict(model_sharded_state_dict, True, metadata=metadata))
        saved = checkpoints.sharded_state(self.optimizer, model_sharded_state_dict, is_loading)
        return saved | {"grad_scaler": self.grad_scaler.state_dict()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads a checkpoint that was saved from `state_dict()` or from `sharded_state_dict()`.

        A sharded checkpoint restores the learning rate and the weight decay. The other options keep their
        current values.
        """
        if self._adam:
            self._load_adam(state_dict)
            return
        keys = state_dict if isinstance(state_dict, Mapping) else {}  # Megatron's own may be a list
        if "clock" not in keys and "format_version" not in keys.get("grad_scaler", {}):
            raise ValueError(
                "This checkpoint was not saved by fused_optim. A checkpoint of Megatron's own optimizer can "
                "be loaded only if it is a distributed one: build with resumes_megatrons_adam=True, and load "
                "what sharded_state_dict() asks for."
            )
        if "moments" in state_dict:
            checkpoints.load_sharded(self.optimizer, state_dict)
        else:
            self._check_ranges(state_dict.get("ranges", {}))
            self.optimizer.load_state_dict(state_dict["optimizer"])
        self.grad_scaler.load_state_dict(state_dict["grad_scaler"])

    def _check_ranges(self, saved: Mapping[str, Any]) -> None:
        own = self._ranges.layout() if self._ranges else {}
        for name, elements in saved.items():
            if own.get(name) != list(elements):
                raise ValueError(
                    f"{name}: the checkpoint has this parameter's elements {elements}, but this rank updates "
                    "other elements. Give each rank the file that it saved and keep the same DDP buckets, or "
                    "use sharded_state_dict()."
                )

    def _load_adam(self, saved: Mapping[str, Any]) -> None:
        """Has Megatron's own optimizer read its checkpoint, takes the state from it, and drops it."""
        if "clock" in saved:
            raise ValueError("This checkpoint was saved by fused_optim. Leave resumes_megatrons_adam out.")
        self._adam.load_state_dict(saved)
        state = checkpoints.state_of_adam(self._adam, self.optimizer)
        saved_groups = self._adam.param_groups
        scaler = getattr(self._adam.chained_optimizers[0], "grad_scaler", None)
        self._adam = None
        for param in self.get_parameters():  # or these would keep its masters alive
            vars(param).pop("main_param", None)
            vars(param).pop("main_param_sharded", None)
        checkpoints.load_sharded(self.optimizer, state)
        if scaler and self.config.fp16 and not self.config.loss_scale:
            self.grad_scaler.load_state_dict(scaler.state_dict())
        self._build_adam = None  # later checkpoints are ours
        checkpoints.warn_of_other_options(saved_groups, self.param_groups)
