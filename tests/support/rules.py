"""Lion, AdEMAMix and PoLoRA in float64, straight from their formulas, and rules and models for them."""

import math

import torch
from torch import nn


def lion(grad, state, betas=(0.9, 0.99)):
    m = state.get("exp_avg", 0)
    state["exp_avg"] = betas[1] * m + (1 - betas[1]) * grad
    return torch.sign(betas[0] * m + (1 - betas[0]) * grad)


def ademamix(
    grad, state, betas=(0.9, 0.999, 0.9999), alpha=5, eps=1e-8, alpha_warmup_steps=0, beta3_warmup_steps=0
):
    t = state["t"] = state.get("t", 0) + 1
    b1, b2, b3 = betas
    alpha *= min(1, t / alpha_warmup_steps) if alpha_warmup_steps else 1
    if t < beta3_warmup_steps:
        first, last = (math.log(0.5) / math.log(beta) for beta in (b1, b3))
        b3 = 0.5 ** (1 / (first + (last - first) * t / beta3_warmup_steps))
    m1 = state["exp_avg"] = b1 * state.get("exp_avg", 0) + (1 - b1) * grad
    v = state["exp_avg_sq"] = b2 * state.get("exp_avg_sq", 0) + (1 - b2) * grad**2
    m2 = state["exp_avg_slow"] = b3 * state.get("exp_avg_slow", 0) + (1 - b3) * grad
    return (m1 / (1 - b1**t) + alpha * m2) / ((v / (1 - b2**t)).sqrt() + eps)


def adam_rule(grad, exp_avg, exp_avg_sq, *, step, beta1=0.9, beta2=0.999, eps=1e-8):
    exp_avg = beta1 * exp_avg + (1 - beta1) * grad
    exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * grad * grad
    root = exp_avg_sq.sqrt() / math.sqrt(1 - beta2**step)
    return exp_avg / (1 - beta1**step) / (root + eps), exp_avg, exp_avg_sq


def _root(gram):
    values, vectors = torch.linalg.eigh(gram)
    return vectors * (values + max(1e-4 * values[-1], 1e-12)).rsqrt() @ vectors.T


def _polar(matrix):
    u, values, v = torch.linalg.svd(matrix, full_matrices=False)
    return u * (values > 1e-10 * values[0]) @ v


def _unit(matrix):
    return matrix / (torch.linalg.matrix_norm(matrix, 2) or 1)


class Polora:
    """One pair, as A (r×in) and B (out×r). A factor without a gradient stays as it is, with its state."""

    def __init__(self, a, b, beta=0.95):
        self.a, self.b = (factor.detach().cpu().double().flatten(1).clone() for factor in (a, b))
        self.q, self.p = (torch.full((n,), 1e-12, dtype=torch.float64) for n in (self.a.shape[1], len(b)))
        self.beta, self.momenta = beta, [0, 0]

    def _nesterov(self, side, grad):
        self.momenta[side] = self.beta * self.momenta[side] + (1 - self.beta) * grad
        return self.beta * self.momenta[side] + (1 - self.beta) * grad

    def step(self, grad_a, grad_b, lr, lr_b=None):
        a, b, rank = self.a, self.b, len(self.a)
        q, p = self.q / self.q.max() + 1e-4, (self.p / self.p.max() + 1e-4)[:, None]
        root_b, root_a = _root(b.T @ (p * b)), _root((a * q) @ a.T)
        norms = torch.linalg.matrix_norm(a, 2) + torch.linalg.matrix_norm(b, 2)
        if grad_a is not None:
            grad = grad_a.cpu().double().flatten(1)
            direction = root_b @ _polar(root_b @ self._nesterov(0, grad) / q.sqrt()) / q.sqrt()
            self.a = a - lr / norms * _unit(direction)
            self.q = 0.99 * self.q + 0.01 * (root_b @ grad).square().sum(0) / rank
        if grad_b is not None:
            grad = grad_b.cpu().double().flatten(1)
            direction = _polar(self._nesterov(1, grad) / p.sqrt() @ root_a) / p.sqrt() @ root_a
            self.b = b - (lr_b or lr) / norms * _unit(direction)
            self.p = 0.99 * self.p + 0.01 * (grad @ root_a).square().sum(1) / rank


class Adapted(nn.Module):
    """A frozen linear layer with an adapter, whose B starts at zero."""

    def __init__(self, inputs, outputs, rank):
        super().__init__()
        self.base = nn.Linear(inputs, outputs).requires_grad_(False)
        self.lora_A, self.lora_B = nn.Linear(inputs, rank, bias=False), nn.Linear(rank, outputs, bias=False)
        nn.init.zeros_(self.lora_B.weight)

    @property
    def factors(self):
        return self.lora_A.weight, self.lora_B.weight

    def forward(self, x):
        return torch.tanh(self.base(x) + self.lora_B(self.lora_A(x)))


def adapted_mlp():
    """It has pairs of one shape, of other shapes, of another rank, and one whose rank exceeds a side."""
    torch.manual_seed(0)
    sizes = (20, 20, 4), (20, 20, 4), (20, 37, 4), (37, 11, 3), (11, 2, 3)
    return nn.Sequential(*(Adapted(*one) for one in sizes))
