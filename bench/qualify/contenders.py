"""The steps that are timed. Each function takes parameters with gradients, and returns one step."""

import math

import torch

import fused_optim

_A, _B, _C = 3.4445, -4.775, 2.0315  # Keller Jordan's step, which is our default


def our_adamw(params, **options):
    return fused_optim.AdamW(params, **options).step


def torch_adamw(params, clips=False):
    optimizer = torch.optim.AdamW(params, fused=True)

    def step():
        if clips:
            torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        optimizer.step()

    return step


def flashoptim_adamw(params):
    import flashoptim

    # Its default keeps 24 bits of each weight, and so moves fewer bytes than our remainders do.
    return flashoptim.FlashAdamW(params, lr=1e-3, master_weight_bits=32).step


def our_muon(params):
    """Every 3-D parameter here is a stack of matrices, even if it is as small as a `Conv1d`'s weight."""
    groups = [
        {"params": [param for param in params if param.ndim == ndim], "batch_dims": ndim - 2}
        for ndim in sorted({param.ndim for param in params})
    ]
    return fused_optim.Muon(groups).step


def _as_matrices(params):
    """For optimizers that take no stacks. The matrices share their stack's memory."""
    matrices = []
    for param in params:
        shape = (-1, *param.shape[-2:])
        for weight, grad in zip(param.detach().view(shape), param.grad.view(shape)):
            matrices.append(torch.nn.Parameter(weight))
            matrices[-1].grad = grad
    return matrices


def torch_muon(params):
    return torch.optim.Muon(_as_matrices(params)).step


def emerging_muon(params):
    from emerging_optimizers.orthogonalized_optimizers import Muon

    options = {"lr": 1e-3, "momentum": 0.95, "weight_decay": 0.1, "nesterov": True}
    return Muon(_as_matrices(params), **options, use_syrk=True).step


def _plain_steps(x):
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return x


def _newton_schulz(x):
    is_tall = x.shape[-2] > x.shape[-1]
    x = (x.mT if is_tall else x).bfloat16()
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    x = _plain_steps(x)
    return x.mT if is_tall else x


def _gram_run(x, steps):
    """Takes several steps on the Gram matrix R alone, and then applies their product Q to the wide X."""
    r, q = x @ x.mT, None
    for step in range(steps):
        z = torch.baddbmm(r, r, r, beta=_B, alpha=_C)  # a step multiplies X by aI + Z
        if q is None:
            q = z + _A * torch.eye(z.shape[-1], dtype=z.dtype, device=z.device)
        else:
            q = torch.baddbmm(q, z, q, beta=_A)
        if step < steps - 1:
            half = torch.baddbmm(r, r, z, beta=_A)
            r = torch.baddbmm(half, z, half, beta=_A)
    return q @ x


def gram_iteration(x):
    """Five steps in float16, with a restart after the second. A square is cheaper in the plain form."""
    is_tall = x.shape[-2] > x.shape[-1]
    x = x.mT if is_tall else x
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).half()
    if x.shape[-2] == x.shape[-1]:
        return _plain_steps(x)  # a square was not transposed
    x = _gram_run(_gram_run(x, 2), 3)
    return x.mT if is_tall else x


def _batched_muon(params, orthogonalize, wrap):
    """Matrices of one shape are stacked beforehand, so this step pays for no gathering."""

    @wrap
    def update(weights, grads, momenta):
        direction = grads.lerp(momenta.lerp_(grads, 0.05), 0.95)
        scale = math.sqrt(max(1, weights.shape[1] / weights.shape[2]))
        weights.mul_(1 - 1e-4).add_(orthogonalize(direction), alpha=-1e-3 * scale)

    stacks = []
    for shape in dict.fromkeys(param.shape[-2:] for param in params):
        alike = [param for param in params if param.shape[-2:] == shape]
        weights = torch.cat([param.detach().view(-1, *shape) for param in alike])
        stacks.append(
            (weights, torch.cat([p.grad.view(-1, *shape) for p in alike]), torch.zeros_like(weights))
        )
    return lambda: [update(*stack) for stack in stacks]


def _compiled(function):
    return torch.compile(function, dynamic=False)


def compiled_muon(params, wrap=_compiled):
    return _batched_muon(params, _newton_schulz, wrap)


def compiled_gram_muon(params, wrap=_compiled):
    """gram-newton-schulz's method without its package, and so without its symmetric kernels."""
    return _batched_muon(params, gram_iteration, wrap)


def _has_gram_kernels(params):
    """They need Hopper or later. There, a missing quack must fail the row, and not time a slower form."""
    return params[0].is_cuda and torch.cuda.get_device_capability(params[0].device) >= (9, 0)


def batched_gram_muon(params, wrap=_compiled):
    """Its iteration, compiled together with the momentum and the update, on stacks made beforehand."""
    from gram_newton_schulz import GramNewtonSchulz

    iteration = GramNewtonSchulz(ns_use_kernels=_has_gram_kernels(params), compile_kwargs=None)
    return _batched_muon(params, iteration, wrap)


def gram_muon(params):
    """As it is shipped, with CUDA graphs, and with the one restart that it recommends."""
    from gram_newton_schulz import Muon

    return Muon(
        params, ns_use_kernels=_has_gram_kernels(params), gram_newton_schulz_restart_iterations=[2]
    ).step
