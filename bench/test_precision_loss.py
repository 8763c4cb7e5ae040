"""Held-out loss in each precision mode, with the demo's model, text and schedule.

Weights and gradients have the mode's dtype, but the model computes in float32. So only the optimizer
differs between modes, and a CPU without 16-bit units can run them all.
"""

import functools
import statistics

import pytest
import torch
from torch.func import functional_call

from bench.modes import MODES, Mode
from fused_optim import AdamW, DynamicLossScaler, Muon
from fused_optim.demo.model import GPT
from fused_optim.demo.text import load_text, sample_windows

CONTEXT, BATCH, STEPS, SEEDS = 64, 24, 300, range(3)
LEARNING_RATES = {AdamW: 3e-3, Muon: 1e-2}
SMALL_LR = 2e-5  # bfloat16 drops a step of this size from any weight above 0.008
FLOAT32, PLAIN = Mode(torch.float32), Mode(torch.bfloat16)


def loss_of(model, windows):
    return functional_call(model, {name: p.float() for name, p in model.named_parameters()}, windows)


@functools.cache
def held_out_loss(kind, mode, seed, lr, device):
    training, held_out = load_text()
    torch.manual_seed(seed)
    model = GPT(CONTEXT).to(device, mode.dtype)
    options = {"lr": lr, "weight_decay": 0.1, "max_grad_norm": 1.0, **mode.options}
    optimizer = (
        Muon(model, **options) if kind is Muon else AdamW(model.parameters(), betas=(0.9, 0.95), **options)
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda t: min((t + 1) / (STEPS // 10), 1, 2 - 2 * t / STEPS)
    )
    scaler, batches = DynamicLossScaler(enabled=mode.dtype == torch.float16), torch.Generator()
    batches.manual_seed(seed + 1)
    for _ in range(STEPS):
        scaler.scale(
            loss_of(model, sample_windows(training, BATCH, CONTEXT + 1, batches).to(device))
        ).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        optimizer.zero_grad()
    windows = sample_windows(held_out, 512, CONTEXT + 1, torch.Generator().manual_seed(0))
    with torch.no_grad():
        return loss_of(model, windows.to(device)).item()


@pytest.fixture
def excess(report, device):
    """How far a mode's mean loss is above float32's."""

    def measure(kind, mode, lr, seeds):
        ours, theirs = ([held_out_loss(kind, m, seed, lr, device) for seed in seeds] for m in (mode, FLOAT32))
        above = statistics.mean(ours) / statistics.mean(theirs) - 1
        by_seed = " ".join(f"{100 * (own / other - 1):+.2f}" for own, other in zip(ours, theirs))
        report({"loss": f"{statistics.mean(ours):.4f}", "above float32": f"{above:+.2%}", "by seed": by_seed})
        return above

    return measure


@pytest.mark.sweep
@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize("kind", [AdamW, Muon])
def test_loss(excess, kind, mode):
    assert abs(excess(kind, mode, LEARNING_RATES[kind], SEEDS)) <= 0.01 or mode == PLAIN


@pytest.mark.sweep
@pytest.mark.parametrize("mode", [mode for mode in MODES if mode.dtype == torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", [AdamW, Muon])
def test_small_lr(excess, kind, mode):
    above = excess(kind, mode, SMALL_LR, SEEDS[:1])
    assert above > 0.1 if mode == PLAIN else abs(above) <= 0.01
