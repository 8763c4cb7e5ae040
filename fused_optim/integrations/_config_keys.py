"""This translates the keys of verl's and Megatron's configs that are no fields of ours.

One that we do not implement passes only at a value where it changes nothing.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any, get_args

import torch

from fused_optim_kernels.introspection import warn

from ..algorithms import ns_coefficients, shape_scale
from ..common import parse, validate
from ..types import ElementwiseName

BETA_ALIASES = ("adam_beta1", "adam_beta2")
MUON_KEYS = (
    "_muon_keys"  # Muon's and Lion's are read when the config builds, since `optimizer` can be set later
)
OVERRIDES = "override_optimizer_config"
RENAMED = {
    "adam_eps": "eps",
    "grad_clip": "clip_grad",
    "lr_min": "min_lr",
    "lr_start": "lr_warmup_init",
    "lr_scheduler_type": "lr_decay_style",
    "warmup_style": "lr_decay_style",
}
# Each with its reader, its one harmless value, and what to do in its place.
_Harmless = dict[str, tuple[parse.Parser, Any, str]]
_OFF: _Harmless = {
    **dict.fromkeys(
        ("decoupled_lr", "decoupled_min_lr", "rmsnorm_weight_decay_mult"),
        (parse.real, None, " Use a rule instead."),
    ),
    "dsa_indexer_clip_grad": (parse.real, None, " Use a rule with a max_grad_norm instead."),
    "embedding_min_norm": (parse.real, None, ""),
    "apply_wd_to_qk_layernorm": (parse.flag, False, " Use a rule instead."),
    "decoupled_weight_decay": (parse.flag, True, ""),
    "main_params_dtype": (parse.dtype, torch.float32, " See master_weights."),
    **dict.fromkeys(("fp8_recipe", "config_logger_dir"), (lambda _, value: value or None, None, "")),
    "reuse_grad_buf_for_mxfp8_param_ag": (parse.flag, False, ""),
    "optimizer_cpu_offload": (parse.flag, False, ' To keep the state on the host, pass state_device="cpu".'),
    **dict.fromkeys(
        ("overlap_param_gather", "overlap_param_gather_with_optimizer_step"), (parse.flag, False, "")
    ),
    **dict.fromkeys(("log_num_zeros_in_grad", "optimizer_cuda_graph"), (parse.flag, False, "")),
}
_OFF_UNDER_COSINE: _Harmless = {
    "num_cycles": (parse.real, 0.5, ""),
    "zero_indexed_step": (parse.flag, True, ""),
    "lr_decay_ratio": (parse.real, 1.0, " Set lr_decay_steps."),
}
_OFF_UNDER_MUON: _Harmless = {
    "use_layer_wise_distributed_optimizer": (
        parse.flag,
        False,
        " Muon's work is divided among the ranks anyway.",
    ),
    "use_layer_wise_param_layout": (parse.flag, False, ""),
    "layer_wise_param_layout": (lambda _, value: value, "padded", ""),
    "muon_split_mla_qkv": (parse.flag, False, " Use a rule with a split instead."),
}
# These belong to features that must be off, to timing, or to the trainer's own buffers.
_INERT = (
    *("optimizer_offload_fraction", "use_torch_optimizer_for_cpu_offload", "overlap_cpu_optimizer_d2h_h2d"),
    *("pin_cpu_grads", "pin_cpu_params", "sgd_momentum", "timers", "barrier_with_L1_time"),
    *("main_grads_dtype", "_target_", "route"),
    *("muon_use_syrk", "muon_ns_batch_size", "muon_concurrent_groups"),
)
# Megatron's fields begin with the name of the optimizer that they belong to.
_MEGATRONS_OPTIMIZERS = ("adam", "sgd", "muon", "lion", "soap", "adaptive_muon")
_MEGATRONS_MARK = "decoupled_weight_decay"
_LIONS_BETAS = {"lion_beta1": 0.95, "lion_beta2": 0.98}  # with Megatron's defaults
PER_HEAD = "muon_split_qkv_per_head"
_OF_MUONS_SCALE = (
    "muon_scale_mode",
    "muon_extra_scale_factor",
    "muon_match_adamw_update_rms",
    "muon_coefficient_type",
)
_MUONS_RENAMED = {"muon_momentum": "muon_momentum", "muon_nesterov": "nesterov"}
_MUONS_RENAMED |= {"muon_use_nesterov": "nesterov", "muon_num_ns_steps": "ns_steps"}
_OF_MUON = (*_OF_MUONS_SCALE, *_MUONS_RENAMED, "muon_fp32_matmul_prec", "muon_scalar_optimizer", PER_HEAD)
KEYS = (
    *(*RENAMED, *BETA_ALIASES, *_OFF, *_OFF_UNDER_COSINE, *_OFF_UNDER_MUON, *_INERT, *_OF_MUON),
    *("min_lr_ratio", "optimizer_impl", "grad_norm_skip_threshold", *_LIONS_BETAS),
)

_SCALES = {
    "spectral": shape_scale.MATCH_RMS,
    "shape_scaling": "original",
    "unit_rms_norm": shape_scale.SPECTRAL,
}
_COEFFICIENTS = {
    "simple": ns_coefficients.DEFAULT,
    "polar_express": "polar_express",
    # From modded-nanogpt, by way of NVIDIA's Emerging-Optimizers.
    "quintic": (
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
}


def without_idle_fields(config: Any, given: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Drops those of Megatron's fields that we do not know, and that the run does not use.

    Args:
        config: The object that `given` was read from. If it is a dataclass, it has the fields' defaults.
    """
    if _MEGATRONS_MARK not in given:
        return dict(given)
    chosen = [str(given.get("optimizer") or "adam").lower()]
    if chosen == ["muon"]:
        chosen.append(str(given.get("muon_scalar_optimizer") or "adam").lower())
    idle = tuple(f"{name}_" for name in _MEGATRONS_OPTIMIZERS if not any(name in one for one in chosen))
    kept = {key: value for key, value in given.items() if key in known or not str(key).startswith(idle)}
    declared = dataclasses.fields(config) if dataclasses.is_dataclass(config) else ()
    for field in declared:
        if field.name in kept and field.name not in known and kept[field.name] == field.default:
            warn(f"Megatron's {field.name} is not implemented, and is left at {kept.pop(field.name)!r}.")
    return kept


def translate(config: Mapping[str, Any], default_lr: float) -> dict[str, Any]:
    """Returns the same config in our fields, apart from betas that it gives one by one."""
    own = {key: value for key, value in config.items() if key not in KEYS}
    foreign = {key: value for key, value in config.items() if key in KEYS and not parse.is_none(value)}
    overrides = {} if parse.is_none(own.get(OVERRIDES)) else parse.fields(OVERRIDES, own[OVERRIDES])
    for key in (overrides.keys() & KEYS) - {"muon_momentum", "adam_eps", *BETA_ALIASES}:
        foreign[key] = overrides.pop(key)

    own |= _renamed(own, foreign)

    def setting(name: str) -> Any:
        return overrides.get(name, own.get(name))

    if foreign.get("min_lr_ratio"):
        lr = default_lr if parse.is_none(setting("lr")) else parse.real("lr", setting("lr"))
        own["min_lr"] = parse.real("min_lr_ratio", foreign["min_lr_ratio"]) * lr
    if "lr_start" in config or "optimizer_impl" in config:  # verl's FSDP and VeOmni engines
        own.setdefault("decay_vectors", True)
    if _MEGATRONS_MARK in config:
        own |= _megatrons_precision(own)
    if own.get("muon_tp_mode") in ("auto", "layer_sharded"):  # which also orthogonalise whole matrices
        own["muon_tp_mode"] = "duplicated"
    overrides = _skip_above(foreign) | overrides

    _check_source(foreign.get("optimizer_impl"), overrides.get("optimizer_type", setting("optimizer")))
    is_cosine = _is_named(setting("lr_decay_style"), "cosine")
    _check_off(foreign, _OFF | (_OFF_UNDER_COSINE if is_cosine else {}))
    if deferred := {
        key: foreign[key] for key in (*_OF_MUON, *_OFF_UNDER_MUON, *_LIONS_BETAS) if key in foreign
    }:
        own[MUON_KEYS] = deferred
    return own | ({OVERRIDES: overrides} if overrides or own.get(OVERRIDES) else {})


def _skip_above(foreign: Mapping[str, Any]) -> dict[str, float]:
    limit = parse.norm_limit("grad_norm_skip_threshold", foreign.get("grad_norm_skip_threshold", math.inf))
    return {"skip_above": limit} if limit < math.inf else {}


def _renamed(own: Mapping[str, Any], foreign: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields that a config gives under other names. As in verl, its older names win."""
    found: dict[str, Any] = {}
    for key, name in RENAMED.items():
        if key in foreign:
            if key in ("adam_eps", "lr_min", "lr_start") and own.get(name) not in (None, foreign[key]):
                raise ValueError(f"{key}={foreign[key]} contradicts {name}={own[name]}. Remove one of them.")
            found[name] = foreign[key]
    return found


def _is_named(value: Any, name: str) -> bool:
    return isinstance(value, str) and parse.spelling(value) == name


def _check_source(source: Any, optimizer: Any) -> None:
    if source and (source not in ("torch.optim", "fused_optim") or _is_named(optimizer, "adam")):
        raise ValueError(
            f"optimizer_impl={source!r} with optimizer={optimizer!r} is not an optimizer that fused_optim "
            "provides."
        )


def _check_off(foreign: Mapping[str, Any], table: _Harmless) -> None:
    for key, (read, harmless, advice) in table.items():
        if not parse.is_none(foreign.get(key)) and read(key, foreign[key]) != harmless:
            raise ValueError(f"{key}={foreign[key]!r} is not implemented. Leave it at {harmless}.{advice}")


def _megatrons_precision(own: Mapping[str, Any]) -> dict[str, Any]:
    """Drops those of the defaults of Megatron's dataclass that count only beside other fields."""
    has_remainders = all(map(own.get, ("store_param_remainders", "use_precision_aware_optimizer", "bf16")))
    is_16_bit = own.get("bf16") or own.get("fp16")
    return {"store_param_remainders": has_remainders} | ({"params_dtype": None} if is_16_bit else {})


def lion_arguments(foreign: Mapping[str, Any]) -> dict[str, Any]:
    """Returns Lion's betas, if the config has its own. Then the config's eps is Adam's alone."""
    if foreign.keys().isdisjoint(_LIONS_BETAS):
        return {}
    betas = tuple(parse.fraction(key, foreign.get(key, usual)) for key, usual in _LIONS_BETAS.items())
    return {"betas": betas, "eps": None}


def muon_arguments(foreign: Mapping[str, Any], betas: Any) -> dict[str, Any]:
    _check_off(foreign, _OFF_UNDER_MUON)
    found = {name: foreign[key] for key, name in _MUONS_RENAMED.items() if key in foreign}
    read_other = parse.one_of("adam", *get_args(ElementwiseName))
    if (other := read_other("muon_scalar_optimizer", foreign.get("muon_scalar_optimizer", "adam"))) != "adam":
        found["other_algorithm"] = other
    if "muon_fp32_matmul_prec" in foreign:
        precision = foreign["muon_fp32_matmul_prec"]
        validate.choice("muon_fp32_matmul_prec", precision, ("medium", "high", "highest"))
        found |= {"ns_dtype": torch.float32} if precision == "highest" else {}
    if foreign.keys().isdisjoint(_OF_MUONS_SCALE):
        return found

    def read(parser: parse.Parser, key: str, default: Any) -> Any:
        return parser(key, foreign.get(key, default))

    kind = read(parse.one_of(*_COEFFICIENTS), "muon_coefficient_type", "quintic")
    mode = read(parse.one_of(*_SCALES), "muon_scale_mode", "spectral")
    factor = read(parse.positive, "muon_extra_scale_factor", 1.0)
    if read(parse.flag, "muon_match_adamw_update_rms", False):
        if factor != 1:
            raise ValueError(
                "muon_match_adamw_update_rms contradicts muon_extra_scale_factor. Remove one of them."
            )
        beta = float(parse.all_betas("betas", betas)[0])
        factor = math.sqrt((1 - beta) / (1 + beta))
    if mode != "spectral" and factor != 1:
        raise ValueError("muon_extra_scale_factor is implemented only for muon_scale_mode='spectral'.")
    scale = {"matched_adamw_rms": factor} if mode == "spectral" else {"adjust_lr_fn": _SCALES[mode]}
    coefficients: Any = _COEFFICIENTS[kind]
    if kind == "quintic":  # which Megatron repeats from its start
        steps = read(parse.integer(least=1), "muon_num_ns_steps", 5)
        coefficients = tuple(coefficients[step % len(coefficients)] for step in range(min(steps, 100)))
    return found | scale | {"ns_coefficients": coefficients}
