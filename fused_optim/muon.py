"""Muon (Keller Jordan et al.), as `torch.optim.Muon` defines it. For each matrix W with gradient G:

M ← μM + (1 − μ)G
U = μM + (1 − μ)G with Nesterov momentum, and otherwise M
O = NewtonSchulz(U / max(‖U‖, ε))
W ← (1 − lr·wd)W − lr·s·O, where `adjust_lr_fn` gives s from the matrix's shape
"""

from collections.abc import Collection, Sequence
from dataclasses import asdict
from typing import Any, cast

import torch
from torch import nn
from torch.optim.optimizer import ParamsT

from fused_optim_kernels.restarts import Step

from .adamw import AdamW
from .algorithms import ns_coefficients, shape_scale
from .algorithms.base import Numbers, Settings, flag_if_on, is_cautious
from .algorithms.matrix_view import MatrixView
from .algorithms.muon import STATE, MuonRule
from .common import parse, torch_private, validate
from .common.param_groups import Group
from .common.validate import Scalar
from .distributed.parallelism import Parallelism, Replicas
from .groups.assemble import Recipe, make_groups
from .groups.model_tree import Model, is_model
from .optimizer import DEFAULT_WORKSPACE_BYTES, FusedOptimizer
from .state import checkpoint
from .state.precision import Precision

_NS_DTYPES = (None, torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Muon(FusedOptimizer):
    """A replacement for `torch.optim.Muon` that also runs AdamW on the groups with `use_muon=False`.

    A 3-D weight is a stack of matrices, and one with more dimensions is a convolution. The group
    options `batch_dims`, `transposed`, `split` and `interleaved` describe other weights.
    The keyword arguments about clipping, cautious decay, precision, graphs, the backend and ranks are as
    in `AdamW`.

    Args:
        params: Parameters, groups, a model or a list of its chunks. A model's hidden matrices get Muon
            and the rest AdamW, with `matched_adamw_rms=0.2` unless a scale is given, so that one `lr`
            serves both.
        route: Takes `model.parameters()` for the model itself, for loaders that pass nothing else.
        ns_coefficients: One (a, b, c), one for each step, `"polar_express"`, or `"degree9"`, which needs
            `ns_steps=3`. A schedule that diverges is refused.
        adjust_lr_fn: `"original"` (the default), `"match_rms_adamw"` or `"spectral_unclamped"`.
        matched_adamw_rms: Selects `"match_rms_adamw"`, with this as the update's RMS.
        adamw_betas: For `use_muon=False` groups without `betas` of their own.
        adamw_eps: For `use_muon=False` groups without an `eps` of their own.
        ns_dtype: Newton-Schulz's operands. By default float16 on Triton and float32 elsewhere, or
            float64 for float64 weights.
        max_workspace_bytes: Bounds each device's scratch memory, unless one matrix needs more.
    """

    _OPTION_KEYS = (
        *AdamW._OPTION_KEYS,
        *("use_muon", "momentum", "nesterov", "ns_coefficients", "ns_steps", "ns_dtype"),
        *("adjust_lr_fn", "matched_adamw_rms", *asdict(MatrixView())),
    )
    _ATTRIBUTES = (*FusedOptimizer._ATTRIBUTES, "max_workspace_bytes", "adamw_betas", "adamw_eps")
    _is_routed = False

    def __init__(
        self,
        params: ParamsT | Model,
        lr: Scalar = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Step | Sequence[Step] | str = ns_coefficients.DEFAULT,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        route: bool = False,
        matched_adamw_rms: float | None = None,
        adamw_betas: tuple[Scalar, Scalar] = (0.9, 0.95),
        adamw_eps: float = 1e-8,
        ns_dtype: torch.dtype | str | None = None,
        maximize: bool = False,
        capturable: bool = False,
        cautious_weight_decay: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        master_weights: str | None = None,
        state_dtype: torch.dtype | str | None = None,
        fused_grad_scaler: bool = False,
        backend: str | None = None,
        max_workspace_bytes: int = DEFAULT_WORKSPACE_BYTES,
        process_group: Any = None,
        pipeline_group: Any = None,
        replicas: Replicas | None = None,
        use_distributed_optimizer: bool = False,
    ):
        if validate.flag("route", route) and not is_model(params):
            params = _model_behind(params)
        self._is_routed = is_model(params) and not isinstance(params, nn.ParameterList)
        if self._is_routed and adjust_lr_fn is None and matched_adamw_rms is None:
            matched_adamw_rms = shape_scale.ADAMW_RMS
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "matched_adamw_rms": matched_adamw_rms,
            "ns_dtype": parse.dtype("ns_dtype", ns_dtype) if isinstance(ns_dtype, str) else ns_dtype,
            "maximize": maximize,
            "use_muon": True,
            **asdict(MatrixView()),
            **flag_if_on("cautious_weight_decay", cautious_weight_decay),
            **flag_if_on("capturable", capturable),
        }
        shape_scale.select(defaults)
        # Not in `defaults`: a scheduler that finds betas there cycles them instead of the momentum.
        self.adamw_betas, self.adamw_eps = adamw_betas, adamw_eps
        self.max_workspace_bytes = max_workspace_bytes
        if self._is_routed:
            recipe = Recipe(muon=True, defaults=defaults, writes_multipliers=False)
            params = make_groups(cast(Model, params), recipe).groups
        parallelism = Parallelism(process_group, pipeline_group, replicas, use_distributed_optimizer)
        params, precision = cast(ParamsT, params), Precision.read(master_weights, state_dtype)
        super().__init__(
            params,
            defaults,
            max_grad_norm,
            skip_nonfinite,
            fused_grad_scaler,
            backend,
            parallelism,
            precision,
        )

    def _check_attributes(self) -> None:
        super()._check_attributes()
        validate.integer("max_workspace_bytes", self.max_workspace_bytes, least=0)
        validate.betas("adamw_betas", self.adamw_betas)
        validate.scalar("adamw_eps", self.adamw_eps)

    def _workspace_cap(self) -> int:
        return self.max_workspace_bytes

    def _groups_to_load_into(self, state_dict: dict[str, Any]) -> list[Group]:
        """Routing improves between releases, but a run must go on as it began."""
        regrouped = self._is_routed and checkpoint.regroup_as_saved(
            state_dict, self.param_groups, self.defaults
        )
        return regrouped or self.param_groups

    def _fill_in(self, group: Group) -> None:
        shape_scale.select(group)
        if not group.get("use_muon", True):
            group.setdefault("betas", group.pop("adamw_betas", self.adamw_betas))
            group.setdefault("eps", group.pop("adamw_eps", self.adamw_eps))
            group.setdefault("amsgrad", False)

    @staticmethod
    def _parse(group: Group) -> Settings:
        if not validate.flag("use_muon", group["use_muon"]):
            if "amsgrad" not in group:
                raise ValueError("use_muon=False must be set before the group is added.")
            return AdamW._parse(group)
        if group.get("amsgrad"):
            raise ValueError("amsgrad=True needs use_muon=False.")
        rule = MuonRule(
            MatrixView.parse(group),
            ns_coefficients.schedule(group["ns_coefficients"], group["ns_steps"]),
            validate.choice("ns_dtype", group["ns_dtype"], _NS_DTYPES),
            shape_scale.Scale.parse(group),
        )
        if rule.ns_dtype:
            ns_coefficients.bounded_in(rule.ns_dtype, rule.steps)
        numbers = Numbers(
            weight_decay=validate.scalar("weight_decay", group["weight_decay"]),
            beta1=validate.scalar("momentum", group["momentum"], below=1),
            beta2=0,
            eps=validate.scalar("eps", group["eps"]),
            sign=-1 if validate.flag("maximize", group["maximize"]) else 1,
            debias=False,
            nesterov=validate.flag("nesterov", group["nesterov"]),
            cautious=is_cautious(group),
        )
        return Settings(rule, numbers)

    @staticmethod
    def _moment_keys(group: Group) -> Collection[str]:
        return STATE if group.get("use_muon", True) else AdamW._moment_keys(group)

    @staticmethod
    def _merge_saved(group: Group, saved: Group) -> Group:
        if not group["use_muon"]:
            return AdamW._merge_saved(group, saved)
        if not saved.get("use_muon", "ns_steps" in saved):
            raise ValueError("it uses Muon, but the saved group did not.")
        # In torch's checkpoints, `adjust_lr_fn` alone gives the scale.
        return group | {"matched_adamw_rms": None} | saved


def _model_behind(params: object) -> nn.Module:
    if (model := torch_private.module_behind(params)) is None:
        raise ValueError(
            "route=True needs a model, or its parameters() or named_parameters() as they are returned, but "
            f"got a {type(params).__name__}. Bare tensors cannot show which is an embedding."
        )
    return model
