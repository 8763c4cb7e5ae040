"""The public `Muon`. algorithms/muon.py has its options, state and passes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from fused_optim_kernels.restarts import Polynomial

from .algorithms import ns_coefficients, shape_scale
from .algorithms.adamw import AdamWAlgorithm
from .algorithms.matrix_view import PER_HEAD
from .algorithms.muon import DEFAULT_STEPS
from .algorithms.normuon import NorMuonAlgorithm
from .algorithms.selection import ALGORITHMS, BY_NAME, algorithm_of, naming, uninherited
from .common import parse, torch_private, validate
from .common.callers import caller_in
from .common.option import Option, group_defaults
from .common.param_groups import Group
from .common.validate import Scalar
from .distributed.parallelism import Replicas
from .distributed.plain_shards import GROUP_ARGUMENTS
from .groups.assemble import GroupingOptions, for_hidden, make_groups
from .groups.model_ranks import framework_groups
from .groups.model_tree import Model, is_model
from .groups.stray_keys import warn_of_idle_options
from .optimizer import FusedOptimizer

_CAPTURABLE = Option("capturable", validate.flag, default=False, is_omitted=True)
_TRAINERS = {"params", "weight_decay"}


class Muon(FusedOptimizer):
    """A replacement for `torch.optim.Muon` that also runs AdamW on the groups with `use_muon=False`.

    For each matrix W, with A rows (fan-out), B columns (fan-in) and gradient G:

    ```text
    M ← μM + (1 − μ)G
    U = μM + (1 − μ)G            # or M, with nesterov=False
    O = NewtonSchulz(U / max(‖U‖, eps))
    W ← (1 − lr·weight_decay)W − lr·s·O
    ```

    A 3-D weight is a stack of matrices, and one with more dimensions is a convolution. The group options
    `batch_dims`, `transposed`, `split` and `interleaved` describe other weights. The arguments that are not
    listed here are as in `AdamW`.

    Args:
        params: Parameters, groups, a model or a list of its chunks. A model's hidden matrices get Muon
            and the rest AdamW, with `matched_adamw_rms=0.2` unless a scale is given, so that one `lr`
            serves both.
        momentum: μ, which can be a one-element tensor.
        nesterov: Chooses U, as above.
        ns_steps: How many polynomials Newton-Schulz applies.
        ns_coefficients: One (a, b, c), one for each of `ns_steps`, `"polar_express"`, `"degree9"` with
            `ns_steps=3`, or `"deepseek_v4"` with `ns_steps=10`. A schedule that diverges is refused.
        eps: A floor under the Frobenius norm ‖U‖, below which a matrix gets a smaller update. With `1e-30`,
            the update does not depend on the gradient's size.
        adjust_lr_fn: Chooses s. `None` or `"original"` gives √max(1, A/B), `"match_rms_adamw"` gives
            `matched_adamw_rms`·√max(A, B), and `"spectral_unclamped"` gives √(A/B).
        route: Takes `model.parameters()` for the model itself, for loaders that pass nothing else.
        algorithm: `"muon"`, `"normuon"` or `"sinkhorn"`, for the groups that name none and have no
            `use_muon=False`. A group or a rule can also name `"adamw"`. docs/algorithms.md has them all.
        per_head: Makes each head of a model's Q, K and V a matrix of its own. In a group it is a head's size.
        hyperball: As in `AdamW`, for the groups of Muon and NorMuon. An AdamW group can have its own.
        normuon_beta2: NorMuon's β₂.
        normuon_rows: Gives NorMuon a second moment for each row, and not for each line of the long side.
        matched_adamw_rms: The update's RMS under `"match_rms_adamw"`, which giving it selects. At the
            default of 0.2, AdamW's `lr` and decay carry over.
        adamw_betas: For `use_muon=False` groups without `betas` of their own.
        adamw_eps: For `use_muon=False` groups without an `eps` of their own. Muon's never reaches them.
        ns_dtype: Newton-Schulz's operands. By default float16 on Triton and float32 elsewhere, or float64
            for float64 weights. On a CPU, try bfloat16 only if it has units for that.
        orthogonalize_fn: Replaces Newton-Schulz. It takes a batch of whole matrices U/‖U‖, of shape
            (count, A, B), and returns a tensor of that shape and dtype. The dtype is `ns_dtype`, by default
            float32, or float64 for float64 weights. It works under every sharding. A load raises if the
            checkpoint's run had one and this optimizer has none.
        max_workspace_bytes: Bounds each device's scratch memory, unless one matrix needs more. The default
            is 1 GiB. It can be set between steps, and a checkpoint keeps it.
    """

    _ALGORITHMS = ALGORITHMS
    _ATTRIBUTES = (
        *FusedOptimizer._ATTRIBUTES,
        Option("max_workspace_bytes", partial(validate.integer, least=0), parse.integer(least=0)),
        # Not in `defaults`: a scheduler that finds betas there cycles them instead of the momentum.
        Option("adamw_betas", validate.betas),
        Option("adamw_eps", validate.scalar),
    )

    _orthogonalize_fn: Callable[[Tensor], Tensor] | None
    max_workspace_bytes: int
    adamw_betas: tuple[Scalar, Scalar]
    adamw_eps: float

    def __init__(
        self,
        params: ParamsT | Model,
        lr: Scalar = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Polynomial | Sequence[Polynomial] | str = ns_coefficients.DEFAULT,
        eps: float = 1e-7,
        ns_steps: int = DEFAULT_STEPS,
        adjust_lr_fn: str | None = None,
        *,
        route: bool = False,
        algorithm: str | None = None,
        per_head: bool = False,
        hyperball: bool = False,
        ema_decay: Scalar | None = None,
        normuon_beta2: Scalar = 0.95,
        normuon_rows: bool = False,
        matched_adamw_rms: float | None = None,
        adamw_betas: tuple[Scalar, Scalar] = (0.9, 0.95),
        adamw_eps: float = 1e-8,
        ns_dtype: torch.dtype | str | None = None,
        orthogonalize_fn: Callable[[Tensor], Tensor] | None = None,
        maximize: bool = False,
        capturable: bool = False,
        cautious_weight_decay: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool | None = None,
        skip_above: float | None = None,
        skip_above_median: float | None = None,
        track_norms: bool | None = None,
        master_weights: str | None = None,
        state_dtype: torch.dtype | str | None = None,
        fused_grad_scaler: bool | None = None,
        backend: str | None = None,
        max_workspace_bytes: int | None = None,
        process_group: Any = None,
        pipeline_group: Any = None,
        replicas: Replicas | None = None,
        use_distributed_optimizer: bool = False,
        tensor_parallel_group: Any = None,
        expert_parallel_group: Any = None,
        expert_tensor_parallel_group: Any = None,
    ):
        arguments = dict(locals())
        if not (orthogonalize_fn is None or callable(orthogonalize_fn)):
            raise ValueError(f"orthogonalize_fn must be a function, but is {orthogonalize_fn!r}.")
        self._orthogonalize_fn = orthogonalize_fn
        route, given_groups = validate.flag("route", route), None
        if (trained := _trainers_model(params, route)) is not None:
            params, given_groups = trained, params
        elif route and not is_model(params):
            params = _model_behind(params)
        is_routed = is_model(params) and not isinstance(params, nn.ParameterList)
        hidden = BY_NAME[parse.one_of("muon", "normuon", "sinkhorn")("algorithm", algorithm or "muon")]
        if validate.flag("per_head", per_head) and not is_routed:
            PER_HEAD.check("per_head", True)
        defaults = {"lr": lr, **naming(hidden)} | group_defaults(
            (*NorMuonAlgorithm.OPTIONS, _CAPTURABLE), arguments | {"per_head": False}
        )
        if isinstance(ns_dtype, str):
            defaults["ns_dtype"] = parse.dtype("ns_dtype", ns_dtype)
        if is_routed and adjust_lr_fn is None and matched_adamw_rms is None:
            defaults["matched_adamw_rms"] = shape_scale.ADAMW_RMS
        shape_scale.select(defaults)
        found = None
        if is_routed:
            grouping = GroupingOptions(
                muon=True,
                defaults=defaults,
                for_hidden=for_hidden(arguments),
                given_groups=given_groups,
                writes_multipliers=given_groups is not None,
            )
            found = make_groups(cast(Model, params), grouping)
            if all(arguments[name] is None for name in ("replicas", *GROUP_ARGUMENTS)):
                known = framework_groups(cast(Model, params))
                arguments |= {name: group for name, group in known.items() if arguments[name] is None}
        super().__init__(found.groups if found else cast(ParamsT, params), defaults, arguments)
        warn_of_idle_options(self._list.groups, self.defaults)
        if found:
            self._adopt(found.late, found.tied_logits)

    @property
    def orthogonalize_fn(self) -> Callable[[Tensor], Tensor] | None:
        """It is fixed. Copies and pickles keep it, and a state dict holds only its name."""
        return self._orthogonalize_fn

    def _fixed_options(self) -> Group:
        return super()._fixed_options() | {"orthogonalize_fn": self._orthogonalize_fn}

    def __getstate__(self) -> dict[str, Any]:
        function = self._orthogonalize_fn
        return super().__getstate__() | ({} if function is None else {"orthogonalize_fn": function})

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        self._orthogonalize_fn = state.pop("orthogonalize_fn", None)
        super().__setstate__(state)

    def _fill_in(self, group: Group) -> None:
        shape_scale.select(group)
        algorithm = algorithm_of(self.defaults | group)
        group.update(uninherited(algorithm, self.defaults) | group)
        super()._fill_in(group)
        if algorithm is AdamWAlgorithm:
            group.setdefault("betas", group.pop("adamw_betas", self.adamw_betas))
            group.setdefault("eps", group.pop("adamw_eps", self.adamw_eps))
            group.setdefault("amsgrad", False)


def _trainers_model(params: Any, route: bool) -> nn.Module | None:
    """transformers' Trainer passes bare tensors, in a group with decay and one without."""
    if not (isinstance(params, list) and all(isinstance(g, dict) and g.keys() == _TRAINERS for g in params)):
        return None
    if not params or (frame := caller_in("transformers.trainer")) is None:
        return None
    needs_routing = route or any(param.ndim < 2 for group in params for param in group["params"])
    return frame.f_locals.get("opt_model") if needs_routing else None


def _model_behind(params: object) -> nn.Module:
    if (model := torch_private.module_behind(params)) is None:
        raise ValueError(
            "route=True needs a model, or its parameters() or named_parameters() as they are returned, but "
            f"got a {type(params).__name__}. Bare tensors cannot show which is an embedding."
        )
    return model
