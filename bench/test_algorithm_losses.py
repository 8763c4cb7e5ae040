"""Each algorithm's held-out loss on the demo's text. One seed picks the best of three rates for each."""

import functools
import statistics
from types import SimpleNamespace

import pytest
import torch
from einops import rearrange

from bench.training import SEEDS, STEPS, held_out_losses
from fused_optim import build_optimizer

GRID = (5e-3, 1e-2, 2e-2)
THRESHOLD = 10.0  # this model's logits never reach the usual 100
SINKHORN = [{"pattern": "tokens|head", "algorithm": "sinkhorn"}]
VARIANTS = {
    "muon": ({}, GRID),
    "normuon": ({"algorithm": "normuon"}, GRID),
    "per head": ({"per_head": True}, GRID),
    "sinkhorn": ({"rules": SINKHORN}, GRID),
    "hyperball": ({"hyperball": True}, (1e-2, 2e-2, 4e-2)),
    "adamw hyperball": ({"hyperball": True, "optimizer_type": "adamw"}, GRID),
    "deepseek_v4": ({"ns_coefficients": "deepseek_v4", "ns_steps": 10}, GRID),
    "averaged": ({"ema_decay": 0.95}, GRID),
    "qk-clip": ({}, GRID),
}


def with_qk_clip():
    maxima = {}

    @torch.no_grad()
    def measure(block, _, __, qkv):
        q, k, _ = rearrange(qkv, "b t (part head d) -> part b head t d", part=3, head=block.heads)
        maxima[block] = (q @ k.mT).tril().amax((0, 2, 3)) / q.shape[-1] ** 0.5

    def build(model, **options):
        maxima.clear()
        for block in model.blocks:
            block.qkv.register_forward_hook(functools.partial(measure, block))
        return build_optimizer(model, **options)

    return build, lambda _, optimizer: optimizer.qk_clip_(maxima, THRESHOLD, interleaved=False)


@pytest.mark.sweep
@pytest.mark.parametrize("name", VARIANTS)
def test_held_out_loss(report, device, name):
    (options, grid), (build, after_step) = (
        VARIANTS[name],
        with_qk_clip() if name == "qk-clip" else (build_optimizer, None),
    )
    mode = SimpleNamespace(dtype=torch.float32, options={"optimizer_type": "muon"} | options)

    @functools.cache
    def loss(seed, lr):
        return held_out_losses(build, mode, seed, lr, device, after_step=after_step, width=64, layers=2)[
            STEPS
        ]

    best = min(grid, key=functools.partial(loss, SEEDS[0]))
    losses = [loss(seed, best) for seed in SEEDS]
    tried = " ".join(f"{loss(SEEDS[0], lr):.3f}" for lr in grid)
    report(
        {
            "lr": best,
            "mean": f"{statistics.mean(losses):.4f}",
            "deviation": f"{statistics.stdev(losses):.4f}",
            "the grid": tried,
        }
    )
    assert max(losses) < 2.5  # it has learnt more than the bytes' pairs
