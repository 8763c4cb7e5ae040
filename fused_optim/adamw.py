"""AdamW (Loshchilov and Hutter, arXiv 1711.05101), as `torch.optim.AdamW` defines it.

m ← β₁m + (1 − β₁)g
v ← β₂v + (1 − β₂)g²
p ← (1 − lr·wd)p − lr/(1 − β₁ᵗ) · m / (√(v/(1 − β₂ᵗ)) + ε)
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim_kernels.interface import Backend, Pass
from fused_optim_kernels.table import Operand, Row, Table

from .algorithms.base import Bucket, Dtypes, Numbers, OnePass, Settings, Update, flag_if_on, is_cautious
from .common import validate
from .common.param_groups import Group
from .common.validate import Scalar
from .distributed.parallelism import Parallelism, Replicas
from .optimizer import FusedOptimizer
from .state.precision import Precision


class AdamW(FusedOptimizer):
    """A replacement for `torch.optim.AdamW`, with the same arguments, state and checkpoints.

    `foreach` and `fused` are accepted and change nothing. `capturable` permits capture in a CUDA graph.

    Args:
        cautious_weight_decay: Decay an element only where the update does not move it away from zero
            (arXiv 2510.12402). A group can have its own.
        max_grad_norm: Clip the 2-norm of all gradients together to this, inside the step and without
            rewriting them. `inf` only measures. The norm is left in `grad_norm`.
        skip_nonfinite: Change nothing in a step with an Inf or NaN gradient, and count it in
            `skipped_steps`.
        master_weights: Keeps the small updates that 16-bit parameters would lose: in a `"float32"` copy, in
            an int16 `"remainder"` that makes bfloat16 the same float32, or by `"stochastic"` rounding.
        state_dtype: The moments': `torch.float32`, `torch.bfloat16`, or `torch.int8` for block-scaled 8 bits.
            By default it is the parameter's, but float32 for float16 or beside a master.
        fused_grad_scaler: Has `torch.amp.GradScaler` leave unscaling and skipping to the step, so that the
            host never waits.
        backend: `"triton"`, `"cpu"` or `"eager"`. By default each device gets its fastest.
        process_group: The ranks of this pipeline stage, on all of which a plain tensor is taken to be the
            same. By default they are those of the DTensors' meshes, and without DTensors, this rank alone.
        pipeline_group: One rank of each stage, over which the norm is summed. By default it is the `pp`
            dimension of the mesh that the DTensors' meshes were sliced from.
        replicas: The exceptions. It maps parameters, or patterns of their names, to the number of ranks
            in the whole job that hold the same values: 1 for a rank's own experts.
        use_distributed_optimizer: Shard the state of plain tensors over `process_group` (ZeRO-1).
    """

    _OPTION_KEYS = (
        *("weight_decay", "betas", "eps", "amsgrad", "maximize"),
        *("differentiable", "decoupled_weight_decay", "cautious_weight_decay"),
    )

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        cautious_weight_decay: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        master_weights: str | None = None,
        state_dtype: torch.dtype | str | None = None,
        fused_grad_scaler: bool = False,
        backend: str | None = None,
        process_group: Any = None,
        pipeline_group: Any = None,
        replicas: Replicas | None = None,
        use_distributed_optimizer: bool = False,
    ):
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": True,
            **flag_if_on("cautious_weight_decay", cautious_weight_decay),
        }
        parallelism = Parallelism(process_group, pipeline_group, replicas, use_distributed_optimizer)
        precision = Precision.read(master_weights, state_dtype)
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

    @staticmethod
    def _parse(group: Group) -> Settings:
        if group.get("differentiable"):
            raise ValueError("differentiable=True is not supported: the kernels run outside autograd.")
        if group.get("decoupled_weight_decay") is False:
            raise ValueError("decoupled_weight_decay=False is not supported: that is Adam, not AdamW.")
        numbers = Numbers(
            validate.scalar("weight_decay", group["weight_decay"]),
            *validate.betas("betas", group["betas"]),
            eps=validate.scalar("eps", group["eps"]),
            sign=-1 if validate.flag("maximize", group["maximize"]) else 1,
            debias=True,
            nesterov=False,
            cautious=is_cautious(group),
        )
        return Settings(_AdamWRule(validate.flag("amsgrad", group["amsgrad"])), numbers)

    @staticmethod
    def _moment_keys(group: Group) -> Collection[str]:
        return _AdamWRule(bool(group.get("amsgrad"))).state

    @staticmethod
    def _merge_saved(group: Group, saved: Group) -> Group:
        if "betas" not in saved or saved.get("use_muon"):
            raise ValueError("it uses AdamW, but the saved group did not.")
        merged = group | saved
        if "decoupled_weight_decay" in merged:
            merged["decoupled_weight_decay"] = True  # as in torch, when AdamW loads Adam's checkpoint
        return merged


@dataclass(frozen=True)
class _AdamWRule:
    """Also its own bucket: one launch serves all parameters with the same dtypes."""

    amsgrad: bool

    @property
    def state(self) -> dict[str, Operand]:
        peak = {"max_exp_avg_sq": Operand.PEAK} if self.amsgrad else {}
        return {"exp_avg": Operand.FIRST, "exp_avg_sq": Operand.SECOND, **peak}

    def check(self, param: Tensor) -> None:
        """Any shape will do."""

    def prelude(self, dtypes: Dtypes) -> None:
        """One pass does it all."""

    def rows(self, whole: Row, dtypes: Dtypes, backend: Backend) -> Iterator[tuple[Bucket, Row]]:
        yield self, whole

    def updates(
        self, rows: list[Row], dtypes: Dtypes, device: torch.device, workspace_cap: int
    ) -> Iterator[Update]:
        yield OnePass(Pass.ADAMW, Table(rows, dtypes, device))
