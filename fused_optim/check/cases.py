"""Short runs that between them reach every kernel and format, and their results in float64.

There are few, since on a GPU each variant of a kernel takes about a second to compile.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fused_optim_kernels import select_backend

from ..adamw import AdamW
from ..muon import Muon
from ..state.formats import MASTER_KEY

_STEPS, _LR, _DECAY, _MOMENTUM = 2, 0.1, 0.1, 0.9
_VECTORS = ((9300,), (33, 40), (5,))  # two chunks and a tail; a transposed gradient; a tail alone
_WIDE, _LARGE = (32, 80), (512, 640)
FLOAT16_LIMIT = 2e-2  # of Newton-Schulz


class Case(NamedTuple):
    """One short run."""

    name: str
    kind: type[AdamW | Muon]
    dtype: torch.dtype
    shapes: Sequence[tuple[int, ...]]
    options: Mapping[str, Any]
    limit: float  # of the largest error in a tensor, over its largest change


_STOCHASTIC, _INT8 = {"master_weights": "stochastic"}, {"state_dtype": torch.int8}
_CLIPPED, _MASTER = {"max_grad_norm": 1.0}, {"master_weights": "float32"}
CASES = (
    Case("AdamW, float32, clipped", AdamW, torch.float32, _VECTORS, _CLIPPED, 1e-5),
    Case(
        "AdamW, bfloat16, remainders", AdamW, torch.bfloat16, _VECTORS, {"master_weights": "remainder"}, 1e-5
    ),
    Case(
        "AdamW, float16, master, AMSGrad", AdamW, torch.float16, _VECTORS, _MASTER | {"amsgrad": True}, 1e-5
    ),
    Case("AdamW, bfloat16, stochastic", AdamW, torch.bfloat16, _VECTORS, _STOCHASTIC, 2e-2),
    Case("AdamW, bfloat16, stochastic, 8-bit", AdamW, torch.bfloat16, _VECTORS, _STOCHASTIC | _INT8, 1e-1),
    Case("Muon, float32, clipped", Muon, torch.float32, (_WIDE, (3, 40, 24), (48, 48)), _CLIPPED, 1e-3),
    Case("Muon, float32, large tiles", Muon, torch.float32, (_LARGE,), {"ns_steps": 1}, 1e-3),
    Case("Muon, bfloat16, master, 8-bit", Muon, torch.bfloat16, (_WIDE,), _MASTER | _INT8, 5e-2),
)


def error_of(case: Case, device: torch.device, backend: str | None) -> tuple[float, float]:
    """The worst tensor's error, and its limit."""
    generator = torch.Generator().manual_seed(0)

    def draw(scale: float) -> list[Tensor]:
        return [(scale * torch.randn(shape, generator=generator)).to(case.dtype) for shape in case.shapes]

    start, gradients = draw(0.01), [draw(1) for _ in range(_STEPS)]
    params = [nn.Parameter(weight.to(device, copy=True)) for weight in start]
    momentum: dict[str, Any] = {"momentum": _MOMENTUM} if case.kind is Muon else {}
    optimizer = case.kind(params, lr=_LR, weight_decay=_DECAY, backend=backend, **momentum, **case.options)
    for step, grads in enumerate(gradients):
        for param, grad in zip(params, grads):
            param.grad = _laid_out(grad, device, awkwardly=step > 0)
        optimizer.step()

    state, errors = optimizer.state_dict()["state"], []
    for index, expected in enumerate(_in_float64(case, start, gradients)):
        found = state[index].get(MASTER_KEY, params[index]).detach().cpu().double()
        errors.append((found - expected).abs().max() / (expected - start[index].double()).abs().max())
    is_half = case.kind is Muon and select_backend(device, backend).matrix_dtype == torch.float16
    return torch.stack(errors).max().item(), max(case.limit, FLOAT16_LIMIT * is_half)


def _laid_out(grad: Tensor, device: torch.device, awkwardly: bool) -> Tensor:
    if not awkwardly:
        return grad.to(device)
    memory = torch.empty(grad.numel() + 1, dtype=grad.dtype, device=device)[1:]  # misaligned, as in FSDP2
    is_transposed = grad.shape == _VECTORS[1]
    return (memory.view(grad.shape[::-1]).mT if is_transposed else memory.view(grad.shape)).copy_(grad)


def iterated(x: Tensor, steps: int) -> Tensor:
    """Newton-Schulz as it is defined."""
    x = x / x.norm(dim=(-2, -1), keepdim=True)
    for _ in range(steps):
        gram = x @ x.mT
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x


@torch.no_grad()
def _in_float64(case: Case, start: Sequence[Tensor], gradients: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    weights = [weight.double() for weight in start]
    momenta = list(map(torch.zeros_like, weights))
    adamw = torch.optim.AdamW(weights, _LR, weight_decay=_DECAY, amsgrad=case.options.get("amsgrad", False))
    for grads in gradients:
        for weight, grad in zip(weights, grads):
            weight.grad = grad.double()
        nn.utils.clip_grad_norm_(weights, case.options.get("max_grad_norm", math.inf))
        if case.kind is AdamW:
            adamw.step()
            continue
        for weight, momentum in zip(weights, momenta):
            assert weight.grad is not None
            x = weight.grad.lerp(momentum.lerp_(weight.grad, 1 - _MOMENTUM), _MOMENTUM)
            x = iterated(x, case.options.get("ns_steps", 5))
            weight.mul_(1 - _LR * _DECAY).sub_(_LR * math.sqrt(max(1, x.shape[-2] / x.shape[-1])) * x)
    return weights
