"""These checks raise for what cannot be stepped inside the backward pass."""

from collections.abc import Container, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from ..algorithms import PoloraAlgorithm
from ..algorithms.selection import algorithm_of
from ..common.clip_scopes import has_scope
from ..common.param_groups import group_label, list_params, params_of
from ..engine.runtime import Runtime
from ..tensors import dtensor, frameworks
from .stepped import CLIPPING, GET_GRAD

_NO_CLIPPING = "track_norms=True still gives each gradient's norm"
_NO_SKIPPING = "the kernels still stop a NaN or an infinity from reaching the weights"
LOSS_SCALING = (
    "step_in_backward() does not support a scaled loss, since an overflow in any gradient must skip the "
    "whole step. Train in bfloat16 without a scaler, or use scaler.step(optimizer)."
)
_UNREDUCED = "where gradients are not yet reduced when they arrive. Use FSDP2's fully_shard, or step()."


def check_options(runtime: Runtime) -> None:
    groups, settings = runtime.run.groups, runtime.run.settings
    for name in ("max_grad_norm", "skip_nonfinite", "skip_above", "skip_above_median"):
        if settings[name]:
            advice = _NO_CLIPPING if name == "max_grad_norm" else _NO_SKIPPING
            raise ValueError(
                f"step_in_backward() does not support {name}={settings[name]}, which needs all the gradients "
                f"before any update. A checkpoint may have restored that option. Use step(), or assign "
                f"optimizer.{name} = None: {advice}."
            )
    for index, group in enumerate(groups):
        if has_scope(group):
            raise ValueError(
                f"{group_label(group, index)}: step_in_backward() does not support a group's max_grad_norm "
                "or clip_scope, which need all its gradients before any update. Use step(), or set them to "
                "None."
            )
        if algorithm_of(group, runtime.run.algorithms) is PoloraAlgorithm:
            raise ValueError(
                f'{group_label(group, index)}: step_in_backward() does not support algorithm="polora", which '
                "needs both factors' gradients at once. Use step(): an adapter's gradients are small."
            )
    if settings["fused_grad_scaler"]:
        raise ValueError(LOSS_SCALING)
    if runtime.was_scaled:
        raise ValueError(
            f"{LOSS_SCALING} The last step used a scaler. If you have since removed the scaler, call step() "
            "once first."
        )
    runtime.graphs.refuse("a step inside the backward pass")


def check_in_no_other_block(runtime: Runtime, taken: Container[int]) -> None:
    for param, name, _ in list_params(runtime.run.groups):
        if id(param) in taken:
            raise ValueError(
                f"{name} is in another optimizer's step_in_backward() too, which would free its gradient "
                "first. Use step()."
            )


class ClippingInPreHooks(TorchFunctionMode):
    """This raises if a step pre-hook looks for gradients under `no_grad`, as clippers and scalers do."""

    def __init__(self, runtimes: Sequence[Runtime]):
        self._runtimes = runtimes
        self._names: dict[int, str] | None = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function == GET_GRAD and not torch.is_grad_enabled():
            if self._names is None:
                self._names = {id(p): name for runtime in self._runtimes for p, name, _ in runtime.params()}
            if name := self._names.get(id(args[0])):
                raise RuntimeError(
                    f"{name}: a step pre-hook read its gradient, but under step_in_backward() those hooks "
                    f"run before the backward pass. {CLIPPING}"
                )
        return function(*args, **(kwargs or {}))


def check_gradients_are_final(runtime: Runtime) -> None:
    """Raises where a trainer or DDP still has to reduce the gradients after they have come."""
    groups = runtime.run.groups
    for param, name, _ in list_params(groups):
        if hasattr(param, "main_grad"):
            raise ValueError(
                f"{name}: step_in_backward() does not support a main_grad, because the trainer reduces that "
                "gradient itself. Use step()."
            )
    if not frameworks.is_distributed():
        return
    params = params_of(groups)
    if params and not any(map(dtensor.is_dtensor, params)):
        stages = runtime.pipeline.size if runtime.pipeline else 1
        if (others := (runtime.stage.size if runtime.stage else dist.get_world_size() // stages) - 1) > 0:
            raise ValueError(
                "step_in_backward() assumes that these parameters, which are not DTensors, have replicas on "
                f"{others} more of the job's ranks, as under DistributedDataParallel, {_UNREDUCED} If this "
                "rank trains alone, pass a process_group that contains only this rank."
            )
