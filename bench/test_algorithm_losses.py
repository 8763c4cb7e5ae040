"""Each algorithm's held-out loss on the demo's text, at its best learning rate."""

import functools
from types import SimpleNamespace

import pytest
import torch
from einops import rearrange

from bench.sweep import tune
from bench.training import STEPS, held_out_losses
from fused_optim import build_optimizer

THRESHOLD = 10.0  # this model's logits never reach the usual 100
SINKHORN = [{"pattern": "tokens|head", "algorithm": "sinkhorn"}]
QK_CLIP = f"Muon with QK-clip at {THRESHOLD:g}"
VARIANTS = {  # each with its options, and the lr at which its sweep starts
    "AdamW": ({"optimizer_type": "adamw"}, 1e-2),
    "Muon": ({}, 2e-2),
    "NorMuon": ({"algorithm": "normuon"}, 2e-2),
    "Muon with `per_head`": ({"per_head": True}, 2e-2),
    "Muon, with Sinkhorn for the embedding and the head": ({"rules": SINKHORN}, 2e-2),
    "Muon with Hyperball": ({"hyperball": True}, 4e-2),
    "AdamW with Hyperball": ({"hyperball": True, "optimizer_type": "adamw"}, 2e-2),
    'Muon with `"deepseek_v4"`': ({"ns_coefficients": "deepseek_v4", "ns_steps": 10}, 2e-2),
    "Muon's average, with `ema_decay=0.95`": ({"ema_decay": 0.95}, 2e-2),
    QK_CLIP: ({}, 2e-2),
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
    options, start = VARIANTS[name]
    build, after_step = with_qk_clip() if name == QK_CLIP else (build_optimizer, None)
    mode = SimpleNamespace(dtype=torch.float32, options={"optimizer_type": "muon"} | options)

    def loss_of(seed, lr):
        losses = held_out_losses(build, mode, seed, lr, device, after_step=after_step, width=64, layers=2)
        return losses[STEPS]

    tuned = tune(loss_of, start, factor=2)
    report("algorithm losses", name, tuned.figures)
    assert max(tuned.losses) < 2.5  # it has learnt more than the bytes' pairs
