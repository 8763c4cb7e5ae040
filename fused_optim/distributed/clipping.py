"""Clipping by the global norm, for trainers that do it before the step."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fused_optim_kernels.interface import CLIP_EPS
from fused_optim_kernels.norms import sum_squares
from fused_optim_kernels.table import sum_dtype

from ..algorithms.base import Algorithm
from ..common import torch_private, validate
from ..common.param_groups import Group, list_params
from ..tensors import dtensor
from ..tensors.gradients import gradient_of
from ..tensors.memory import check_addressable
from . import scattered_gradients
from .agreement import find_params, grad_placement
from .parallelism import Parallelism, Replicas
from .plain_shards import GROUP_ARGUMENTS
from .rank_group import RankGroup
from .step_sync import StepSync


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor] | Iterable[tuple[str, Tensor]],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    process_group: Any = None,
    pipeline_group: Any = None,
    replicas: Replicas | None = None,
    tensor_parallel_group: Any = None,
    expert_parallel_group: Any = None,
    expert_tensor_parallel_group: Any = None,
) -> Tensor:
    """As `torch.nn.utils.clip_grad_norm_`, over any mix of meshes, plain tensors and pipeline stages.

    Returns the norm before clipping, as a plain tensor. The keyword arguments are the optimizers'. Their
    `max_grad_norm` is faster, since it rewrites no gradient, and it also checks that the ranks agree.
    """
    max_norm = validate.positive("max_norm", max_norm, finite=False)
    if norm_type != 2:
        raise ValueError(f"norm_type must be 2, but is {norm_type!r}.")
    listed: list[Any] = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    named = {id(item[1]): item for item in reversed(listed) if isinstance(item, tuple)}
    params = list(dict.fromkeys(item[1] if isinstance(item, tuple) else item for item in listed))
    group = {"params": params, "param_names": [named[id(p)][0] for p in params if id(p) in named]}
    groups = dict(
        zip(GROUP_ARGUMENTS, (tensor_parallel_group, expert_parallel_group, expert_tensor_parallel_group))
    )
    parallelism = Parallelism(process_group, pipeline_group, replicas, **groups)
    stage, pipeline = parallelism.find_ranks(params, measures=True)
    parallelism.check_norm([group], pipeline is not None)
    scattered_gradients.gather(scattered_gradients.find_buckets(params))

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
    if stage:
        total = stage.sum(total)
    if pipeline:
        total = pipeline.sum(total)
    norm = (total.to(home) if params else total).sqrt()
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError("The gradients' norm is not finite, so they cannot be clipped.")

    dtype = (
        torch.float64
        if any(param.dtype in (torch.float64, torch.complex128) for param in params)
        else torch.float32
    )
    if max_norm < math.inf:
        factor = (max_norm / (norm + CLIP_EPS)).clamp(max=1).to(dtype)
        own: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
        for grad in (dtensor.local(grad) for grad in map(gradient_of, params) if grad is not None):
            own[grad.device, grad.dtype].append(grad)
        for (device, _), tensors in own.items():
            torch_private.multiply_all(tensors, factor.to(device))
    return norm.to(dtype)


def _local_gradients(group: Group, parallelism: Parallelism, stage: RankGroup) -> list[tuple[Tensor, int]]:
    """Each with its number of replicas. The ranks need to agree only if a gradient must be redistributed."""
    algorithms = [Algorithm()]
    with stage.failing_together():
        infos = find_params([group], algorithms, parallelism, stage)
    given = {one.position: one for one in infos if gradient_of(one.param) is not None}
    grads = {position: dtensor.local(gradient_of(one.param)) for position, one in given.items()}
    if stage.any_of([any(grad_placement(one.param) for one in given.values())])[0]:
        sync = StepSync(stage, parallelism)
        grads = sync.gather_gradients([group], lambda: (algorithms, "clip_grad_norm_", ""))
    return [(grads[one.position], one.sharding.replicas) for one in infos if one.position in grads]
