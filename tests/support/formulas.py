"""NorMuon, Sinkhorn, Hyperball, per-head Muon and averaging as they are published, one matrix at a time."""

import math

import torch

from fused_optim import Muon
from tests.support.reference import JORDAN, matrix_indices, newton_schulz

_OF_A_VIEW = ("batch_dims", "transposed", "split", "interleaved", "per_head")

VIEWS = [
    ((18, 7), {}),
    ((5, 40), {}),
    ((1, 32), {}),
    ((7, 19), {"transposed": True}),
    ((24, 8), {"split": (12, 6, 6)}),  # one part is tall, and two are wide
    ((24, 6), {"split": (4, 1, 1), "interleaved": True}),
    ((3, 10, 6), {"split": 2}),
    ((5, 6, 14), {"split": 2, "interleaved": True, "transposed": True}),
    ((2, 3, 4, 5), {"batch_dims": 2}),
    ((6, 3, 2, 2), {}),
    ((3, 8, 2), {"batch_dims": 0, "transposed": True}),
    ((24, 16), {"per_head": 4}),
    ((30, 3), {"per_head": (4, 2)}),
    ((6, 24), {"per_head": 3, "transposed": True}),
    ((2, 12, 5), {"per_head": 2}),
]
RULES = {
    "muon": {},
    "normuon": {"algorithm": "normuon"},
    "normuon rows": {"algorithm": "normuon", "normuon_rows": True, "normuon_beta2": 0.8},
    "sinkhorn": {"algorithm": "sinkhorn", "sinkhorn_threshold": 0.3},
    "muon ball": {"hyperball": True},
    "normuon ball": {"algorithm": "normuon", "hyperball": True},
    "adam ball": {"algorithm": "adamw", "hyperball": True},
    "amsgrad ball": {"algorithm": "adamw", "hyperball": True, "amsgrad": True},
}
ONE_OF_EACH = [RULES[name] for name in ("normuon", "sinkhorn", "muon ball", "adam ball")]


def one_of_each(target, dtype=torch.float32, **options):
    torch.manual_seed(0)
    params = [target.param(6, 8, dtype=dtype) for _ in ONE_OF_EACH]
    groups = [{"params": [(f"w{n}", p)], **rule} for n, (p, rule) in enumerate(zip(params, ONE_OF_EACH))]
    return params, Muon(groups, 0.05, backend=target.backend, ema_decay=0.5, **options)


def draw_options(rng):
    """A weight's shape, and its group's options."""
    (shape, view), rule = rng.choice(VIEWS), rng.choice(list(RULES.values()))
    if "per_head" in view and rule.get("algorithm") == "sinkhorn":
        view = {}
    return shape, view | rule | rng.choice([{}, {"ema_decay": 0.7}]) | rng.choice(
        [{}, {}, {"maximize": True}]
    )


def sinkhorn(u, steps=11, threshold=1e-3):
    norms = u.norm(dim=1, keepdim=True)
    u = u * (norms > threshold * norms.mean())
    for k in range(1, steps + 1):
        u = u / (u.norm(dim=k % 2, keepdim=True) + 1e-20)
    return math.sqrt(u.shape[1]) * u


class Formulas:
    """One weight's run in float64, with the defaults of `Muon` on bare tensors."""

    def __init__(self, weight, options, lr):
        self.weight, self.options, self.lr = weight.detach().cpu().double().contiguous().clone(), options, lr
        self.average = self.weight.clone()
        self._states = [
            (index, {"t": 0})
            for index in matrix_indices(weight.shape, **{k: options[k] for k in _OF_A_VIEW if k in options})
        ]

    def step(self, grad):
        flat, grad = self.weight.view(-1), grad.cpu().double().flatten()
        for index, state in self._states:
            flat[index] = self._stepped(
                flat[index], -grad[index] if self.options.get("maximize") else grad[index], state
            )
        self.average.lerp_(self.weight, 1 - self.options.get("ema_decay", 1))

    def _stepped(self, w, g, state):
        options, lr, (rows, columns) = self.options, self.lr, w.shape
        name, state["t"] = options.get("algorithm"), state["t"] + 1
        if name == "adamw":
            state["m"], state["v"] = (
                0.9 * state.get("m", 0) + 0.1 * g,
                0.95 * state.get("v", 0) + 0.05 * g * g,
            )
            state["peak"] = state["v"].maximum(state.get("peak", 0 * g) * options.get("amsgrad", 0))
            d = (
                state["m"]
                / (1 - 0.9 ** state["t"])
                / ((state["peak"] / (1 - 0.95 ** state["t"])).sqrt() + 1e-8)
            )
        else:
            state["m"] = 0.95 * state.get("m", 0) + 0.05 * g
            u = 0.95 * state["m"] + 0.05 * g if options.get("nesterov", True) else state["m"]
            if name == "sinkhorn":
                return w - 0.18 * lr * sinkhorn(
                    u, options.get("sinkhorn_steps", 11), options.get("sinkhorn_threshold", 1e-3)
                )
            d = newton_schulz(u, options.get("steps", [JORDAN] * 5))
        if name == "normuon":
            beta2, dim = (
                options.get("normuon_beta2", 0.95),
                int(options.get("normuon_rows") or rows >= columns),
            )
            state["v"] = beta2 * state.get("v", 0) + (1 - beta2) * d.square().mean(dim, keepdim=True)
            scaled = d / state["v"].clamp(min=1e-10).sqrt()
            d = scaled * d.norm() / scaled.norm().clamp(min=1e-300)
        if options.get("hyperball"):
            radius = state.setdefault("radius", w.norm())
            w = w - lr * radius * d / d.norm().clamp(min=1e-10)
            return radius * w / w.norm()
        is_spared = (w * d < 0) & options.get("cautious_weight_decay", False)
        return torch.where(is_spared, w, w * (1 - lr * 0.1)) - lr * math.sqrt(max(1, rows / columns)) * d
