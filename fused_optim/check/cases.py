"""Defines short runs that together reach every kernel and format, and computes their float64 results.

There are few, since on a GPU each variant of a kernel takes about a second to compile. Every product kernel
that tuning could choose is compared with float64 too.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fused_optim_kernels import newton_schulz, select_backend
from fused_optim_kernels.interface import Backend, Method
from fused_optim_kernels.table import matrix_scale

from ..adamw import AdamW
from ..ademamix import AdEMAMix
from ..algorithms.ns_coefficients import DEFAULT
from ..algorithms.slots import AVERAGE
from ..muon import Muon
from ..state.formats import MASTER_KEY

_STEPS, _LR, _DECAY, _MOMENTUM = 2, 0.1, 0.1, 0.9
_VECTORS = ((9300,), (33, 40), (5,))  # two chunks and a tail; a transposed gradient; a tail alone
_WIDE, _LARGE = (32, 80), (512, 640)
_FLOAT16_LIMIT = 2e-2  # of Newton-Schulz
_WITH_EVERY_KERNEL = (1024, 2048)  # a shape for which tuning has all the product kernels
_SHAPE = (272, 432)  # on which they are checked: more than one of the widest tiles, with ragged edges
_GPU_MATRICES = 64  # in a batch, which then has more tiles than a GPU has multiprocessors
_GRAM_STEPS = 3  # which is one run of the Gram form


class Case(NamedTuple):
    """A Case is one short run of an optimizer."""

    name: str
    kind: type[AdamW | Muon | AdEMAMix]
    dtype: torch.dtype
    shapes: Sequence[tuple[int, ...]]
    options: Mapping[str, Any]
    limit: float  # of the largest error in a tensor, over its largest change


_STOCHASTIC, _INT8 = {"master_weights": "stochastic"}, {"state_dtype": torch.int8}
_CLIPPED, _MASTER = {"max_grad_norm": 1.0}, {"master_weights": "float32"}
_NORMUON, _BALL = {"algorithm": "normuon", "per_head": 16, "ema_decay": 0.5}, _MASTER | {"hyperball": True}
_REMAINDER, _AMSGRAD = {"master_weights": "remainder"}, {"amsgrad": True}
CASES = (
    Case("AdamW, float32, clipped", AdamW, torch.float32, _VECTORS, _CLIPPED, 1e-5),
    Case("AdamW, bfloat16, remainders", AdamW, torch.bfloat16, _VECTORS, _REMAINDER, 1e-5),
    Case("AdamW, float16, master, AMSGrad", AdamW, torch.float16, _VECTORS, _MASTER | _AMSGRAD, 1e-5),
    Case("AdamW, bfloat16, stochastic", AdamW, torch.bfloat16, _VECTORS, _STOCHASTIC, 2e-2),
    Case("AdamW, bfloat16, stochastic, 8-bit", AdamW, torch.bfloat16, _VECTORS, _STOCHASTIC | _INT8, 1e-1),
    Case("Muon, float32, clipped", Muon, torch.float32, (_WIDE, (3, 40, 24), (48, 48)), _CLIPPED, 1e-3),
    Case("Muon, float32, large tiles", Muon, torch.float32, (_LARGE,), {"ns_steps": 1}, 1e-3),
    Case("Muon, bfloat16, master, 8-bit", Muon, torch.bfloat16, (_WIDE,), _MASTER | _INT8, 5e-2),
    Case("NorMuon, per head, averaged", Muon, torch.float32, (_WIDE, (48, 12)), _NORMUON, 1e-3),
    Case("Sinkhorn, float32", Muon, torch.float32, ((136, 24),), {"algorithm": "sinkhorn"}, 1e-5),
    Case("AdamW, Hyperball, bfloat16, master", AdamW, torch.bfloat16, (_WIDE, (33, 40)), _BALL, 1e-5),
    Case("AdEMAMix, float32, clipped", AdEMAMix, torch.float32, _VECTORS, _CLIPPED, 1e-5),
    Case("AdEMAMix, Hyperball, bfloat16, master", AdEMAMix, torch.bfloat16, (_WIDE,), _BALL, 1e-5),
)


def error_of(case: Case, device: torch.device, backend: str | None) -> tuple[float, float]:
    """Runs a case, and returns the worst tensor's error and its limit."""
    generator = torch.Generator().manual_seed(0)

    def draw(scale: float) -> list[Tensor]:
        return [(scale * torch.randn(shape, generator=generator)).to(case.dtype) for shape in case.shapes]

    start, gradients = draw(0.01), [draw(1) for _ in range(_STEPS)]
    params = [nn.Parameter(weight.to(device, copy=True)) for weight in start]
    options: dict[str, Any] = dict(case.options) | ({"momentum": _MOMENTUM} if case.kind is Muon else {})
    options["backend"] = backend
    group = {"params": params, "per_head": options.pop("per_head", False)}
    optimizer = case.kind([group], lr=_LR, weight_decay=_DECAY, **options)
    for step, grads in enumerate(gradients):
        for param, grad in zip(params, grads):
            param.grad = _laid_out(grad, device, awkwardly=step > 0)
        optimizer.step()

    state, errors = optimizer.state_dict()["state"], []
    for index, expected in enumerate(_in_float64(case, start, gradients)):
        found = state[index].get(AVERAGE.key, state[index].get(MASTER_KEY, params[index]))
        found = found.detach().cpu().double()
        errors.append((found - expected).abs().max() / (expected - start[index].double()).abs().max())
    iterates = case.kind is Muon and case.options.get("algorithm") != "sinkhorn"
    is_half = iterates and select_backend(device, backend).matrix_dtype == torch.float16
    return torch.stack(errors).max().item(), max(case.limit, _FLOAT16_LIMIT if is_half else 0.0)


def _laid_out(grad: Tensor, device: torch.device, awkwardly: bool) -> Tensor:
    if not awkwardly:
        return grad.to(device)
    memory = torch.empty(grad.numel() + 1, dtype=grad.dtype, device=device)[1:]  # misaligned, as in FSDP2
    is_transposed = grad.shape == _VECTORS[1]
    return (memory.view(grad.shape[::-1]).mT if is_transposed else memory.view(grad.shape)).copy_(grad)


def _iterated(x: Tensor, steps: int) -> Tensor:
    """Runs Newton-Schulz straight from its definition."""
    x = x / x.norm(dim=(-2, -1), keepdim=True)
    for _ in range(steps):
        gram = x @ x.mT
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x


def _balanced(x: Tensor) -> Tensor:
    """Returns Sinkhorn's update for a matrix without small rows."""
    for step in range(1, 12):
        x = x / x.norm(dim=step % 2, keepdim=True)
    return 0.18 * math.sqrt(x.shape[1]) * x


def _muons(x: Tensor, options: Mapping[str, Any], state: dict[str, Any]) -> Tensor:
    """Returns Muon's or NorMuon's update, given the Nesterov momentum."""
    heads = _iterated(x.unflatten(-2, (-1, options.get("per_head", x.shape[-2]))), options.get("ns_steps", 5))
    rows, columns = heads.shape[-2:]
    if options.get("algorithm") == "normuon":
        squares = heads.square().mean(-1 if rows >= columns else -2, keepdim=True)
        state["v"] = 0.95 * state.get("v", 0) + 0.05 * squares
        scaled = heads / state["v"].sqrt()
        heads = scaled * heads.norm(dim=(-2, -1), keepdim=True) / scaled.norm(dim=(-2, -1), keepdim=True)
    return math.sqrt(max(1, rows / columns)) * heads.reshape(x.shape)


@torch.no_grad()
def _in_float64(case: Case, start: Sequence[Tensor], gradients: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Runs a case in float64, and returns the weights, or their averages if it keeps any."""
    weights, averages, options = [w.double() for w in start], [w.double() for w in start], case.options
    states: list[dict[str, Any]] = [{"m": torch.zeros_like(weight)} for weight in weights]
    decay = 0 if options.get("hyperball") else _DECAY
    adamw = torch.optim.AdamW(weights, _LR, weight_decay=decay, amsgrad=options.get("amsgrad", False))
    for grads in gradients:
        for weight, grad in zip(weights, grads):
            weight.grad = grad.double()
        nn.utils.clip_grad_norm_(weights, options.get("max_grad_norm", math.inf))
        before = [weight.clone() for weight in weights]
        if case.kind is not Muon:
            adamw.step()
        for weight, old, average, state in zip(weights, before, averages, states):
            assert weight.grad is not None
            x = weight.grad.lerp(state["m"].lerp_(weight.grad, 1 - _MOMENTUM), _MOMENTUM)
            if case.kind is AdEMAMix:  # whose slow average adds to AdamW's step
                state["slow"] = 0.9999 * state.get("slow", 0) + 1e-4 * weight.grad
                second = adamw.state[weight]["exp_avg_sq"] / (1 - 0.999 ** adamw.state[weight]["step"].item())
                weight.sub_(_LR * 5 * state["slow"] / (second.sqrt() + 1e-8))
            if options.get("hyperball"):
                moved = old + (weight - old) * (_LR * old.norm() / (weight - old).norm())
                weight.copy_(moved * (old.norm() / moved.norm()))
            elif options.get("algorithm") == "sinkhorn":
                weight.sub_(_LR * _balanced(x))
            elif case.kind is Muon:
                weight.mul_(1 - _LR * _DECAY).sub_(_LR * _muons(x, options, state))
            average.lerp_(weight, 1 - options.get("ema_decay", 0))
    return averages


def methods_to_check(backend: Backend, device: torch.device) -> list[Method]:
    """Returns one method for each kernel, or none if the backend has no choice."""

    def methods_for(shape: tuple[int, int]) -> list[Method]:
        return backend.methods(torch.empty(0, *shape, dtype=backend.matrix_dtype, device=device))

    methods = dict.fromkeys(methods_for(_WITH_EVERY_KERNEL) + methods_for(_WIDE))
    unmixed = [one for one in methods if one.form != "plain" and one.symmetric == one.general]
    return unmixed if len(methods) > 1 else []


def error_of_method(backend: Backend, device: torch.device, method: Method) -> tuple[float, float]:
    """Returns the largest error divided by the largest entry, and its limit."""
    shape = _WIDE if method.form == "on-chip" else _SHAPE
    dtype, count = backend.matrix_dtype, 1 if device.type == "cpu" else _GPU_MATRICES
    batch = torch.randn(count, *shape, generator=torch.Generator().manual_seed(0))
    size = count * newton_schulz.workspace_bytes(*shape, dtype)
    buffers = newton_schulz.carve(torch.empty(size, dtype=torch.uint8, device=device), count, *shape, dtype)
    iteration = backend.iteration(buffers, (DEFAULT,) * _GRAM_STEPS, method)
    buffers[0].copy_(batch * (matrix_scale(dtype) / batch.norm(dim=(1, 2), keepdim=True)))
    iteration.run()
    found = iteration.result.cpu().double() / matrix_scale(dtype)
    expected = _iterated(batch.double(), _GRAM_STEPS)
    return ((found - expected).abs().max() / expected.abs().max()).item(), _FLOAT16_LIMIT
