"""Gives each rank the gradient of the elements that it updates."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..planning.operands import ParamInfo
from ..tensors import dtensor
from ..tensors.gradients import gradient_of
from ..tensors.snapshot import locals_of
from .agreement import Agreement, GradPlacement


def local_gradients(agreement: Agreement, given: Sequence[Any], anywhere: list[bool]) -> dict[int, Tensor]:
    """Returns the local gradients by position, with zeros for those that exist only on other ranks."""
    # `given` is indexed by position, and `anywhere` by the number of a common parameter.
    moved = {number: found for number, found in agreement.grad_placements.items() if anywhere[number]}
    grads, values = _redistribute(agreement.common, moved) if moved else {}, locals_of(given)
    for number, one in enumerate(agreement.common):
        if anywhere[number] and number not in moved:
            if (grad := values[one.position]) is None:
                dtype = one.param.grad_dtype or one.param.dtype
                grad = torch.zeros_like(one.sharding.local(one.param), dtype=dtype)
            elif one.sharding.is_zero:
                grad = one.sharding.local(grad)
            grads[one.position] = grad
    for one in agreement.own:
        if (grad := values[one.position]) is not None:
            grads[one.position] = one.sharding.local(grad) if one.sharding.is_zero else grad
    return grads


def _redistribute(common: list[ParamInfo], grad_placements: dict[int, GradPlacement]) -> dict[int, Tensor]:
    """Redistributes gradients. Partial ones, as of sequence-parallel norms, are all-reduced together."""
    from torch.distributed.tensor import DTensor, Replicate, zeros

    grads, buckets = {}, defaultdict[Any, list[tuple[int, Tensor]]](list)
    for number, (placements, dtype) in grad_placements.items():
        position, param = common[number].position, common[number].param
        mesh, wanted = param.device_mesh, param.placements  # type: ignore[attr-defined]
        grad: Any = gradient_of(param)
        if grad is None:
            grad = zeros(param.shape, dtype=dtype, device_mesh=mesh, placements=placements)
        pairs = zip(placements, wanted)
        if all(had == want or (had.is_partial() and want.is_replicate()) for had, want in pairs):
            partial = tuple(placement if placement.is_partial() else Replicate() for placement in placements)
            buckets[mesh, partial, dtype].append((position, dtensor.local(grad)))
        else:
            grads[position] = dtensor.local(grad.redistribute(mesh, wanted)).to(dtensor.local(param).device)
    for (mesh, partial, _), parts in buckets.items():
        flat = DTensor.from_local(torch.cat([part.flatten() for _, part in parts]), mesh, partial)
        reduced = dtensor.local(flat.redistribute(mesh, [Replicate()] * mesh.ndim))
        for (position, part), values in zip(parts, reduced.split([part.numel() for _, part in parts])):
            grads[position] = values.view(part.shape).to(part.device)
    return grads
