"""This translates the keys of verl's and Megatron's configs that are no fields of ours.

One that we do not implement passes only at a value where it changes nothing.
"""

import math
from collections.abc import Mapping
from typing import Any, get_args

import torch

from ..algorithms import ns_coefficients, shape_scale
from ..common import parse, validate
from ..types import ElementwiseName

BETA_ALIASES = ("adam_beta1", "adam_beta2")
MUON_KEYS = "_muon_keys"  # they are read when the config builds, since `optimizer` can be set later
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
    **dict.fromkeys(("decoupled_lr", "decoupled_min_lr"), (parse.real, None, " Write a rule.")),
    "apply_wd_to_qk_layernorm": (parse.flag, False, " Write a rule."),
    "decoupled_weight_decay": (parse.flag, True, ""),
    "main_params_dtype": (parse.dtype, torch.float32, " See master_weights."),
    **dict.fromkeys(("fp8_recipe", "config_logger_dir"), (lambda _, value: value or None, None, "")),
    **dict.fromkeys(("reuse_grad_buf_for_mxfp8_param_ag", "optimizer_cpu_offload"), (parse.flag, False, "")),
    **dict.fromkeys(
        ("overlap_param_gather", "overlap_param_gather_with_optimizer_step"), (parse.flag, False, "")
    ),
    "log_num_zeros_in_grad": (parse.flag, False, ""),
}
_OFF_UNDER_COSINE: _Harmless = {
    "num_cycles": (parse.real, 0.5, ""),
    "zero_indexed_step": (parse.flag, True, ""),
    "lr_decay_ratio": (parse.real, 1.0, " Set lr_decay_steps."),
}
_OFF_UNDER_MUON: _Harmless = {
    "use_layer_wise_distributed_optimizer": (parse.flag, False, " Muon's work is divided anyway."),
    "use_layer_wise_param_layout": (parse.flag, False, ""),
}
# These belong to features that must be off, to timing, or to the trainer's own buffers.
_INERT = (
    *("optimizer_offload_fraction", "use_torch_optimizer_for_cpu_offload", "overlap_cpu_optimizer_d2h_h2d"),
    *("pin_cpu_grads", "pin_cpu_params", "sgd_momentum", "timers", "barrier_with_L1_time"),
    *("main_grads_dtype", "_target_", "route"),
)
_OF_MUONS_SCALE = (
    "muon_scale_mode",
    "muon_extra_scale_factor",
    "muon_match_adamw_update_rms",
    "muon_coefficient_type",
)
_MUONS_RENAMED = {"muon_momentum": "muon_momentum", "muon_nesterov": "nesterov"}
_MUONS_RENAMED |= {"muon_use_nesterov": "nesterov", "muon_num_ns_steps": "ns_steps"}
_OF_MUON = (*_OF_MUONS_SCALE, *_MUONS_RENAMED, "muon_fp32_matmul_prec", "muon_scalar_optimizer")
KEYS = (
    *(*RENAMED, *BETA_ALIASES, *_OFF, *_OFF_UNDER_COSINE, *_OFF_UNDER_MUON, *_INERT, *_OF_MUON),
    *("min_lr_ratio", "optimizer_impl"),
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


def translate(config: Mapping[str, Any], default_lr: float, default_betas: Any) -> dict[str, Any]:
    """Returns the same config in our fields."""
    own = {key: value for key, value in config.items() if key not in KEYS}
    foreign = {key: value for key, value in config.items() if key in KEYS and not parse.is_none(value)}
    overrides = {} if parse.is_none(own.get(OVERRIDES)) else parse.fields(OVERRIDES, own[OVERRIDES])
    for key in (overrides.keys() & KEYS) - {"muon_momentum", "adam_eps", *BETA_ALIASES}:
        foreign[key] = overrides.pop(key)

    own |= _renamed(own, foreign, default_betas)

    def setting(name: str) -> Any:
        return overrides.get(name, own.get(name))

    if foreign.get("min_lr_ratio"):
        lr = default_lr if parse.is_none(setting("lr")) else parse.real("lr", setting("lr"))
        own["min_lr"] = parse.real("min_lr_ratio", foreign["min_lr_ratio"]) * lr
    if "lr_start" in config or "optimizer_impl" in config:  # verl's FSDP and VeOmni engines
        own.setdefault("decay_vectors", True)
    if "decoupled_weight_decay" in config:
        own |= _megatrons_precision(own)

    _check_source(foreign.get("optimizer_impl"), overrides.get("optimizer_type", setting("optimizer")))
    is_cosine = _is_named(setting("lr_decay_style"), "cosine")
    _check_off(foreign, _OFF | (_OFF_UNDER_COSINE if is_cosine else {}))
    if of_muon := {key: value for key, value in foreign.items() if key in (*_OF_MUON, *_OFF_UNDER_MUON)}:
        own[MUON_KEYS] = of_muon
    return own | ({OVERRIDES: overrides} if overrides or own.get(OVERRIDES) else {})


def _renamed(own: Mapping[str, Any], foreign: Mapping[str, Any], default_betas: Any) -> dict[str, Any]:
    """Returns the fields that a config gives under other names. As in verl, its older names win."""
    found: dict[str, Any] = {}
    for key, name in RENAMED.items():
        if key in foreign:
            if key in ("adam_eps", "lr_min", "lr_start") and own.get(name) not in (None, foreign[key]):
                raise ValueError(f"{key}={foreign[key]} contradicts {name}={own[name]}.")
            found[name] = foreign[key]
    if foreign.keys() & BETA_ALIASES:
        betas = parse.betas("betas", own.get("betas") or default_betas)
        found["betas"] = tuple(map(foreign.get, BETA_ALIASES, betas))
    return found


def _is_named(value: Any, name: str) -> bool:
    return isinstance(value, str) and parse.spelling(value) == name


def _check_source(source: Any, optimizer: Any) -> None:
    if source and (source not in ("torch.optim", "fused_optim") or _is_named(optimizer, "adam")):
        raise ValueError(f"optimizer_impl={source!r} with optimizer={optimizer!r} is not one of ours.")


def _check_off(foreign: Mapping[str, Any], table: _Harmless) -> None:
    for key, (read, harmless, advice) in table.items():
        if not parse.is_none(foreign.get(key)) and read(key, foreign[key]) != harmless:
            raise ValueError(f"{key}={foreign[key]!r} is not implemented. Leave it at {harmless}.{advice}")


def _megatrons_precision(own: Mapping[str, Any]) -> dict[str, Any]:
    """Drops those of the defaults of Megatron's dataclass that count only beside other fields."""
    has_remainders = all(map(own.get, ("store_param_remainders", "use_precision_aware_optimizer", "bf16")))
    is_16_bit = own.get("bf16") or own.get("fp16")
    return {"store_param_remainders": has_remainders} | ({"params_dtype": None} if is_16_bit else {})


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
            raise ValueError("muon_match_adamw_update_rms contradicts muon_extra_scale_factor.")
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
