"""`OptimizerConfig` has verl's and Megatron's field names, and builds through `build_optimizer`."""

import contextlib
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import InitVar, dataclass, fields, replace
from typing import Any, Literal, get_args, get_origin

import torch
from torch.optim import Optimizer
from typing_extensions import Unpack

from fused_optim_kernels.introspection import warn

from ..algorithms.selection import BY_NAME, other_algorithm
from ..common import parse, validate
from ..common.param_groups import error_context, params_of
from ..distributed.data_parallel import ddp_group
from ..groups.model_tree import ModelTree, chunks_of
from ..groups.mup import MuP, read_mup
from ..groups.name_rules import read_rules
from ..groups.routing import Routing
from ..loss_scaler import DynamicLossScaler, LossScalerOptions
from ..multi import MultiOptimizer
from ..optimizer import FusedOptimizer
from ..presets import CONFIG
from ..schedule import OptimizerParamScheduler
from ..tensors.frameworks import is_alone
from ..types import DecayStyle, FinalDecayStyle, IncreaseStyle, Model, OptimizerType
from . import _config_keys as keys
from . import veomni

# A field is parsed by its type, unless its name is here.
_PARSERS: dict[Any, parse.Parser] = {
    **{bool: parse.flag, float: parse.real, torch.dtype: parse.dtype},
    int: parse.integer(least=-math.inf),  # verl writes -1 for "not set"
    **{"betas": parse.all_betas, "clip_grad": parse.norm_limit},
    **dict.fromkeys(("loss_scale_window", "hysteresis"), parse.integer(least=1)),
    **dict.fromkeys(("initial_loss_scale", "min_loss_scale", "loss_scale"), parse.positive),
}
# The names by which Megatron and `build_optimizer` know the same things.
_ALIASES = {"adam_eps": "eps", "optimizer_type": "optimizer", "max_grad_norm": "clip_grad"}
_DERIVABLE = ("betas", "bf16", "fp16", "params_dtype", "initial_loss_scale", "min_loss_scale")


@dataclass(kw_only=True)
class OptimizerConfig:
    """This is one config for an optimizer, its scheduler and its loss scaler.

    docs/schedules.md lists the fields. Values are checked and converted when the config is created, and again
    by each `build_` method, so you can set a field such as `total_training_steps` in between. `None` selects
    a field's default, except that `clip_grad=None` turns clipping off.

    Examples:
        >>> from torch import nn
        >>> from fused_optim import OptimizerConfig
        >>> config = OptimizerConfig.from_dict({"lr": "1e-3", "lr_warmup_steps": 10, "clip_grad": 1.0})
        >>> config.total_training_steps = 100
        >>> optimizer = config.build_optimizer(nn.Linear(8, 4))
        >>> scheduler = config.build_scheduler(optimizer)
        >>> optimizer.max_grad_norm
        1.0
    """

    optimizer: OptimizerType = "adam"
    lr: float = CONFIG.lr
    betas: tuple[float, ...] | None = None
    eps: float = CONFIG.eps
    weight_decay: float = CONFIG.weight_decay
    decay_vectors: bool = CONFIG.decay_vectors
    clip_grad: float = CONFIG.max_grad_norm or 0.0
    rules: Sequence[Mapping[str, Any]] | None = None
    mup: MuP | Mapping[str, Any] | Literal["spectral"] | None = None

    total_training_steps: int | None = None
    min_lr: float = 0.0
    lr_warmup_init: float = 0.0
    lr_warmup_steps: int = -1
    lr_warmup_steps_ratio: float = 0.0
    lr_decay_steps: int | None = None
    lr_decay_style: DecayStyle = "linear"
    lr_wsd_decay_steps: int | None = None
    lr_wsd_decay_style: FinalDecayStyle = "exponential"
    start_weight_decay: float | None = None
    weight_decay_incr_style: IncreaseStyle = "constant"
    use_checkpoint_opt_param_scheduler: bool = False

    use_distributed_optimizer: bool | None = None
    bf16: bool | None = None
    fp16: bool | None = None
    params_dtype: torch.dtype | None = None
    initial_loss_scale: float | None = None
    min_loss_scale: float | None = None
    loss_scale: float | None = None
    loss_scale_window: int = 1000
    hysteresis: int = 2
    use_precision_aware_optimizer: bool = False
    exp_avg_dtype: torch.dtype | None = None
    exp_avg_sq_dtype: torch.dtype | None = None
    store_param_remainders: bool = False

    muon_split_qkv: bool = False
    muon_tp_mode: Literal["duplicated", "distributed", "blockwise"] = "duplicated"

    override_optimizer_config: Mapping[str, Any] | None = None

    # The values that were worked out from other fields. It is no field, but `replace` passes it on.
    _derived: InitVar[Mapping[str, Any] | None] = None
    _muon_keys: InitVar[Mapping[str, Any] | None] = None  # Megatron's, likewise

    @classmethod
    def from_dict(cls, mapping: Any) -> "OptimizerConfig":
        """Makes a config from a mapping, such as OmegaConf's, or from a config of verl or Megatron.

        Their dataclasses are accepted too.
        """
        return cls._from_fields(mapping, parse.fields("The config", mapping))

    @classmethod
    def _from_fields(cls, config: Any, values: Mapping[str, Any]) -> "OptimizerConfig":
        """Takes the `values` that were read from `config`, which its caller may have changed."""
        names = [field.name for field in fields(cls)]
        used = keys.without_idle_fields(config, values, {*names, *keys.KEYS})
        given = keys.translate(used, cls.lr)
        for key in given:
            if key not in names and key in (*veomni.KEYWORDS, *_ALIASES):
                place = f"Call it {_ALIASES[key]}" if key in _ALIASES else f"Put it in {keys.OVERRIDES}"
                raise ValueError(f"{key!r} is not a config key. {place}.")
        validate.known_keys("a config key", given.keys() - {keys.MUON_KEYS}, [*names, *keys.KEYS])
        made = cls(**given)
        return replace(made, betas=betas) if (betas := made._betas_with(used)) else made

    def _betas_with(self, values: Mapping[str, Any]) -> tuple[Any, ...] | None:
        """Returns the betas with those that `values` gives one by one, or None if it gives none."""
        given = {key: values[key] for key in keys.BETA_ALIASES if not parse.is_none(values.get(key))}
        betas = self.betas or self._default_betas({})
        return (*map(given.get, keys.BETA_ALIASES, betas), *betas[2:]) if given else None

    def _default_betas(self, arguments: Mapping[str, Any]) -> tuple[float, ...]:
        """Returns those of the algorithm that gets `betas`, which these `arguments` may choose."""
        optimizer_type = arguments.get("optimizer_type") or self.optimizer
        chosen = self._muon_arguments(optimizer_type) | self._overrides() | dict(arguments)
        name = _elementwise_name(chosen | {"optimizer_type": optimizer_type})
        return CONFIG.betas if name in ("adam", "adamw") else BY_NAME[name].own_defaults()["betas"]

    def __post_init__(self, _derived: Mapping[str, Any] | None, _muon_keys: Mapping[str, Any] | None) -> None:
        vars(self)[keys.MUON_KEYS] = _muon_keys
        for name, value in (_derived or {}).items():  # equal betas may be the user's, for another algorithm
            if self.betas is value if name == "betas" else getattr(self, name) == value:
                vars(self)[name] = None
        with error_context("override_optimizer_config"):
            overrides = self._overrides()
        for field in fields(self):
            value = overrides.get(field.name, getattr(self, field.name))
            parsers = map(_PARSERS.get, (field.name, field.type, *get_args(field.type)))
            if parse.is_none(value):
                value = 0.0 if field.name == "clip_grad" else field.default
            elif get_origin(field.type) is Literal:
                value = parse.one_of(*get_args(field.type))(field.name, value)
            elif read := next(filter(None, parsers), None):
                value = read(field.name, value)
            setattr(self, field.name, value)
        if betas := self._betas_with(overrides):
            self.betas = parse.all_betas("betas", betas)  # type: ignore[assignment]
        read_rules(self.rules)
        read_mup("mup", self.mup)
        self._muon_arguments(self.optimizer)
        self._check_schedule()
        self._state_dtype()
        unset = [name for name in _DERIVABLE if getattr(self, name) is None]
        self.betas = self.betas or self._default_betas({})
        self._settle_precision()
        vars(self)["_derived"] = {name: getattr(self, name) for name in unset}

    def __setattr__(self, name: str, value: Any) -> None:
        """Sets a field. Betas and precisions that were worked out from it follow the change."""
        if field := keys.RENAMED.get(name):
            warn(
                f"Only from_dict reads the name {name!r}. The config's field is called {field}, and has been "
                "set instead."
            )
            setattr(self, field, value)
        elif name in keys.KEYS:
            warn(
                f"Only from_dict reads {name!r}, so setting it here changes nothing. Set it in the mapping "
                "that you pass to from_dict."
            )
        elif not hasattr(self, name) and (hint := validate.suggestion(name, self.__dataclass_fields__)):
            warn(f"{name!r} is not a field of OptimizerConfig, and changes nothing.{hint}")
        super().__setattr__(name, value)
        if name in (*_DERIVABLE, "optimizer") and (derived := vars(self).get("_derived")) is not None:
            vars(self)["_derived"] = derived = {key: was for key, was in derived.items() if key != name}
            with contextlib.suppress(ValueError):  # another field may be set next. Building raises it.
                settled = replace(self)
                following = {key: getattr(settled, key) for key in derived}
                vars(self).update(following, _derived=following)

    def _overrides(self) -> dict[str, Any]:
        if parse.is_none(self.override_optimizer_config):
            return {}
        given = parse.fields("it", self.override_optimizer_config)
        known = [field.name for field in fields(self) if field.name != "override_optimizer_config"]
        known += [*_ALIASES, *keys.BETA_ALIASES, *veomni.KEYWORDS]
        validate.known_keys("a config key or an argument of build_optimizer", given, known)
        return {_ALIASES.get(key, key): value for key, value in given.items()}

    def _muon_arguments(self, optimizer_type: Any) -> dict[str, Any]:
        given = getattr(self, keys.MUON_KEYS)
        is_muon = veomni.read_optimizer_type("optimizer_type", optimizer_type) == "muon"
        return keys.muon_arguments(given, self.betas or CONFIG.betas) if given and is_muon else {}

    def _lion_arguments(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        given = getattr(self, keys.MUON_KEYS)
        return keys.lion_arguments(given) if given and _elementwise_name(arguments) == "lion" else {}

    def _check_schedule(self) -> None:
        if self.lr_warmup_steps_ratio >= 1:
            raise ValueError(f"lr_warmup_steps_ratio must be below 1, but is {self.lr_warmup_steps_ratio}.")
        for name, limit in ("min_lr", "lr"), ("lr_warmup_init", "lr"), ("start_weight_decay", "weight_decay"):
            if (value := getattr(self, name) or 0) > getattr(self, limit):
                raise ValueError(f"{name}={value} must not be above {limit}={getattr(self, limit)}.")
        decay_changes = self.start_weight_decay not in (None, self.weight_decay)
        if decay_changes and self.weight_decay_incr_style == "constant":
            raise ValueError(
                "start_weight_decay contradicts weight_decay_incr_style='constant'. Remove "
                "start_weight_decay, or choose 'linear' or 'cosine'."
            )
        if self.lr_decay_style == "WSD" and (self.lr_wsd_decay_steps or 0) <= 0:
            raise ValueError("lr_decay_style='WSD' needs lr_wsd_decay_steps.")

    def _state_dtype(self) -> torch.dtype | None:
        dtypes = {self.exp_avg_dtype, self.exp_avg_sq_dtype} - {None}
        if len(dtypes) > 1:
            raise ValueError(
                "exp_avg_dtype must equal exp_avg_sq_dtype, because both moments are kept in one dtype."
            )
        if self.use_precision_aware_optimizer:
            return dtypes.pop() if dtypes else torch.bfloat16
        if dtypes - {torch.float32}:
            raise ValueError(f"exp_avg_dtype={dtypes.pop()} needs use_precision_aware_optimizer=True.")
        return None

    def _megatrons_muon_rules(self, model: Model) -> list[dict[str, Any]]:
        if self.optimizer != "muon":
            return []
        is_per_head = parse.flag(
            keys.PER_HEAD, (getattr(self, keys.MUON_KEYS) or {}).get(keys.PER_HEAD, False)
        )
        if is_per_head and not self.muon_split_qkv:
            raise ValueError(f"{keys.PER_HEAD} needs muon_split_qkv=True.")
        if not (self.muon_split_qkv or self.muon_tp_mode == "blockwise"):
            return []
        routing = Routing(tree := ModelTree(model))
        uses = {weight: routing.use(weight) for weight in tree.weights.values()}
        if self.muon_tp_mode == "blockwise" and any(use.shards != (1, 1) for use in uses.values()):
            raise ValueError(
                "muon_tp_mode='blockwise' would orthogonalise each shard alone, which is not implemented. "
                "Set it to 'duplicated'."
            )
        return _qkv_rules(uses, is_per_head) if self.muon_split_qkv else []

    def _settle_precision(self) -> None:
        flags = {torch.bfloat16: "bf16", torch.float16: "fp16"}
        if self.bf16 and self.fp16:
            raise ValueError("bf16=True contradicts fp16=True. Set only one of them.")
        if self.params_dtype is None:
            is_wide = self.bf16 is False and not self.fp16
            self.params_dtype = torch.float16 if self.fp16 else torch.float32 if is_wide else torch.bfloat16
        for dtype, name in flags.items():
            if getattr(self, name) not in (None, self.params_dtype == dtype):
                raise ValueError(
                    f"{name}={getattr(self, name)} contradicts params_dtype={self.params_dtype}. Make them "
                    "agree."
                )
            setattr(self, name, self.params_dtype == dtype)
        if not self.fp16:
            return
        if self.store_param_remainders:
            raise ValueError(
                "store_param_remainders contradicts fp16: only bf16 is the top half of a float32. Turn it "
                "off, or train in bf16."
            )
        self.initial_loss_scale = self.initial_loss_scale or 32768.0
        self.min_loss_scale = self.min_loss_scale or 1.0
        if self.min_loss_scale > self.initial_loss_scale:
            raise ValueError(
                f"min_loss_scale must not be above initial_loss_scale={self.initial_loss_scale}."
            )

    def build_optimizer(
        self, model: Model, **options: Unpack[veomni.ConfigOptions]
    ) -> FusedOptimizer | MultiOptimizer:
        """Builds the optimizer for `model`, with the function `build_optimizer`.

        Use `options` for arguments that a config cannot hold, such as `param_groups`.
        """
        config, arguments = replace(self), dict[str, Any](options)
        names = {field.name for field in fields(config)}
        own = {key: getattr(config, key) for key in veomni.KEYWORDS if key in names}
        own |= {"optimizer_type": config.optimizer, "max_grad_norm": config.clip_grad or None}
        own["master_weights"] = "remainder" if config.store_param_remainders else CONFIG.master_weights
        own["state_dtype"] = config._state_dtype()
        for key in arguments.keys() & {"lr", "weight_decay"}:
            raise ValueError(
                f"Set {key} in the config instead of passing it as an argument, because the scheduler also "
                "reads it there."
            )
        extra = {k: v for k, v in config._overrides().items() if k not in {*names, *keys.BETA_ALIASES}}
        if config.use_distributed_optimizer is None:
            own["use_distributed_optimizer"] = _scatters_gradients(model)
        elif (extra | arguments).get("process_group") is None and not (
            ddp_group(model) or _scatters_gradients(model)
        ):
            del own["use_distributed_optimizer"]  # there is nothing to shard over
        own |= config._muon_arguments(arguments.get("optimizer_type") or config.optimizer)
        if "betas" in vars(config)["_derived"]:
            own["betas"] = config._default_betas(arguments)
        own |= config._lion_arguments(own | extra | arguments) | extra | arguments
        own["rules"] = [*parse.items("rules", own["rules"]), *config._megatrons_muon_rules(model)]
        optimizer = veomni.build_optimizer(model, **own)
        if optimizer.max_grad_norm is None:
            optimizer.max_grad_norm = None  # once it is set, no checkpoint turns clipping back on
        dtypes = {param.dtype for param in params_of(optimizer.param_groups)}
        if torch.float16 in dtypes and not config.fp16:
            warn(
                "The model has float16 weights, but without fp16=True the config's loss scaler does not "
                "scale the loss. Set fp16=True."
            )
        return optimizer

    def build_loss_scaler(self, **options: Unpack[LossScalerOptions]) -> DynamicLossScaler:
        """Builds a `DynamicLossScaler` with these extra `options`. Without `fp16`, it is disabled."""
        config = replace(self)
        scales = dict[str, Any](initial_scale=config.initial_loss_scale, min_scale=config.min_loss_scale)
        if config.loss_scale:
            scales = dict.fromkeys(scales, config.loss_scale) | {"growth_factor": 1.0}
        scales |= {"growth_interval": config.loss_scale_window, "hysteresis": config.hysteresis}
        own: dict[str, Any] = scales if config.fp16 else {"enabled": False}
        return DynamicLossScaler(**{**own, **options})

    def build_scheduler(self, optimizer: Optimizer) -> OptimizerParamScheduler:
        """Builds the scheduler. The config must have `total_training_steps` or `lr_decay_steps`."""
        config = replace(self)
        total, decay_steps = max(0, config.total_training_steps or 0), max(0, config.lr_decay_steps or 0)
        if not (total or decay_steps):
            raise ValueError("A schedule needs total_training_steps, or lr_decay_steps.")
        decay_steps, warmup_steps = decay_steps or total, config.lr_warmup_steps
        if warmup_steps <= 0:
            warmup_steps = int(config.lr_warmup_steps_ratio * decay_steps)
        start_wd = config.weight_decay if config.start_weight_decay is None else config.start_weight_decay
        return OptimizerParamScheduler(
            optimizer,
            init_lr=config.lr_warmup_init,
            max_lr=config.lr,
            min_lr=config.min_lr,
            lr_warmup_steps=warmup_steps,
            lr_decay_steps=decay_steps,
            lr_decay_style=config.lr_decay_style,
            start_wd=start_wd,
            end_wd=config.weight_decay,
            wd_incr_steps=total or decay_steps,
            wd_incr_style=config.weight_decay_incr_style,
            use_checkpoint_opt_param_scheduler=config.use_checkpoint_opt_param_scheduler,
            override_opt_param_scheduler=not config.use_checkpoint_opt_param_scheduler,
            wsd_decay_steps=config.lr_wsd_decay_steps if config.lr_decay_style == "WSD" else None,
            lr_wsd_decay_style=config.lr_wsd_decay_style,
        )


def _scatters_gradients(model: Model) -> bool:
    """Returns whether Megatron's DDP wraps the model, and expects a distributed optimizer."""
    configs = (getattr(chunk, "ddp_config", None) for chunk in chunks_of(model))
    return not is_alone() and any(getattr(one, "use_distributed_optimizer", False) for one in configs)


def _qkv_rules(uses: Mapping[Any, Any], is_per_head: bool) -> list[dict[str, Any]]:
    """Returns a rule for each of Megatron's fused projections, which splits it by Q, K and V, or by head."""
    rules = []
    for weight, use in uses.items():
        if not (weight.param.requires_grad and weight.name.endswith("linear_qkv.weight")):
            continue
        view = use.fused
        if is_per_head:
            if not view.get("interleaved"):
                raise ValueError(
                    f"{weight.name}: {keys.PER_HEAD} cannot find the attention heads in this weight. Give it "
                    "a rule with a split."
                )
            head_size = view["split"][-1]
            view = {"split": weight.param.shape[0] * use.shards[0] // head_size, "interleaved": False}
        if view:
            rules.append({"pattern": f"^{re.escape(weight.name)}$", **view})
        else:
            warn(
                f"{weight.name}: muon_split_qkv cannot find Q, K and V in this weight, so it is treated as "
                "one matrix. To divide it, give it a rule with a split."
            )
    return rules


def _elementwise_name(arguments: Mapping[str, Any]) -> str:
    """Returns the name of the algorithm to which `build_optimizer` would give `betas`."""
    name: str = veomni.read_optimizer_type("optimizer_type", arguments["optimizer_type"])
    return other_algorithm(arguments).NAME.lower() if name == "muon" else name
