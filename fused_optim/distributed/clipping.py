"""This clips by the global norm, for trainers that do it before the step."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from fused_optim_kernels.interface import CLIP_EPS
from fused_optim_kernels.norms import sum_squares
from fused_optim_kernels.table import sum_dtype

from ..algorithms import Algorithm
from ..common import torch_private, validate
from ..common.option import spelt_out, with_defaults
from ..common.param_groups import Group, list_params
from ..tensors import dtensor, frameworks
from ..tensors.gradients import gradient_of
from ..tensors.memory import check_addressable
from .agreement import NoiseSalt, find_params, grad_placement
from .numbers import Numbers
from .parallelism import Parallelism, RankOptions
from .rank_group import RankGroup
from .step_sync import StepSync


@torch.no_grad()
@spelt_out(RankOptions, None, {})
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor] | Iterable[tuple[str, Tensor]],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    **options: Unpack[RankOptions],
) -> Tensor:
    """Clips gradients like `torch.nn.utils.clip_grad_norm_`, but under any sharding.

    The parameters can be any mix of plain tensors and DTensors, on several meshes and pipeline stages. The
    result is the norm before clipping, as a plain tensor. Prefer the optimizers' `max_grad_norm` option: it
    is faster because it rewrites no gradient, and it also checks that the ranks agree.

    Args:
        parameters: The parameters whose gradients are clipped, with or without their names.
        max_norm: The largest allowed norm of all the gradients together.
        norm_type: Must be 2.
        error_if_nonfinite: If true, a norm that is not finite raises an error.
        foreach: Accepted for compatibility with torch. It has no effect.

    Examples:
        >>> import torch
        >>> from fused_optim import clip_grad_norm_
        >>> weight = torch.zeros(2, requires_grad=True)
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> clip_grad_norm_([weight], max_norm=1.0).item()
        5.0
        >>> weight.grad
        tensor([0.6000, 0.8000])
    """
    arguments = with_defaults("clip_grad_norm_", options, RankOptions, None)
    max_norm = validate.positive("max_norm", max_norm, finite=False)
    if norm_type != 2:
        raise ValueError(f"norm_type must be 2, but is {norm_type!r}.")
    listed: list[Any] = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    names = {id(item[1]): item[0] for item in reversed(listed) if isinstance(item, tuple)}
    params = list(dict.fromkeys(item[1] if isinstance(item, tuple) else item for item in listed))
    group = {"params": params, "param_names": [names[id(p)] for p in params if id(p) in names]}

    norm = _norm(group, Parallelism.of(arguments))
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(
            "The gradients' norm is not finite, so they cannot be clipped. To clip anyway, pass "
            "error_if_nonfinite=False."
        )
    is_double = any(param.dtype in (torch.float64, torch.complex128) for param in params)
    dtype = torch.float64 if is_double else torch.float32
    if max_norm < math.inf:
        _multiply_gradients(params, (max_norm / (norm + CLIP_EPS)).clamp(max=1).to(dtype))
    return norm.to(dtype)


def _norm(group: Group, parallelism: Parallelism) -> Tensor:
    params = group["params"]
    if any(map(torch_private.is_flattened_by_fsdp1, params)):
        parallelism.follow_wrappers(params)
    stage, pipeline = parallelism.find_ranks(params, measures=True)
    parallelism.check_norm([group], pipeline is not None)
    for complete_gradients in frameworks.before_step(params).values():
        complete_gradients()
    if stage:
        counted = _local_gradients(group, parallelism, stage)
    else:
        counted = []
        for param, name, _ in list_params([group]):
            if (grad := gradient_of(param)) is not None:
                check_addressable(f"{name}: the gradient", grad, grad.device)
                counted.append((grad, 1))

    home = dtensor.local(params[0]).device if params else torch.device("cpu")
    total = torch.zeros((), dtype=sum_dtype(home), device=home)
    alike: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
    for grad, copies in counted:
        alike[grad.device, grad.dtype, copies].append(grad)
    for (_, _, copies), tensors in alike.items():
        total += sum_squares(tensors).to(total) / copies
    for ranks in filter(None, (stage, pipeline)):
        total = ranks.sum(total)
    return (total.to(home) if params else total).sqrt()


def _multiply_gradients(params: list[Tensor], factor: Tensor) -> None:
    alike: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
    for grad in (dtensor.local(grad) for grad in map(gradient_of, params) if grad is not None):
        alike[grad.device, grad.dtype].append(grad)
    for (device, _), tensors in alike.items():
        torch_private.multiply_all(tensors, factor.to(device))


def _local_gradients(group: Group, parallelism: Parallelism, stage: RankGroup) -> list[tuple[Tensor, int]]:
    """Returns each local gradient with its number of replicas. Ranks compare only if one must be moved."""
    algorithms = [Algorithm()]
    with stage.failing_together():
        infos = find_params([group], algorithms, parallelism, stage, NoiseSalt())
    given = {one.position: one for one in infos if gradient_of(one.param) is not None}
    grads = {position: dtensor.local(gradient_of(one.param)) for position, one in given.items()}
    if stage.any_of([any(grad_placement(one.param) for one in given.values())])[0]:
        sync = StepSync(stage, parallelism, NoiseSalt())
        grads = sync.gather_gradients([group], lambda: (algorithms, "clip_grad_norm_", Numbers("")))
    return [(grads[one.position], one.sharding.replicas) for one in infos if one.position in grads]
