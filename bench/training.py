"""The demo's model, text and schedule, for the figures that need training."""

import contextlib

import torch
from torch.func import functional_call

from fused_optim import AdamW, DynamicLossScaler
from fused_optim.demo.model import GPT
from fused_optim.demo.text import load_text, sample_windows

CONTEXT, BATCH, STEPS = 64, 24, 300


def _loss(model, windows):
    """In float32, so that only the optimizer differs between modes, and any CPU can run them all."""
    return functional_call(model, {name: p.float() for name, p in model.named_parameters()}, windows)


def held_out_losses(kind, mode, seed, lr, device, every=STEPS, after_step=None, **sizes):
    """By step. `kind` is one of our classes, or a function like `build_optimizer`."""
    training, held_out = load_text()
    test_windows = sample_windows(held_out, 512, CONTEXT + 1, torch.Generator().manual_seed(0)).to(device)
    torch.manual_seed(seed)
    model = GPT(CONTEXT, **sizes).to(device, mode.dtype)
    options = {"lr": lr, "weight_decay": 0.1, "max_grad_norm": 1.0, **mode.options}
    optimizer = (
        AdamW(model.parameters(), betas=(0.9, 0.95), **options) if kind is AdamW else kind(model, **options)
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda t: min((t + 1) / (STEPS // 10), 1, 2 - 2 * t / STEPS)
    )
    scaler = DynamicLossScaler(enabled=mode.dtype == torch.float16)
    batches, losses = torch.Generator().manual_seed(seed + 1), {}
    for step in range(1, STEPS + 1):
        windows = sample_windows(training, BATCH, CONTEXT + 1, batches).to(device)
        scaler.scale(_loss(model, windows)).backward()
        scaler.step(optimizer)
        scaler.update()
        if after_step:
            after_step(model, optimizer)
        schedule.step()
        optimizer.zero_grad()
        if step % every == 0:
            with (
                torch.no_grad(),
                optimizer.averaged() if "ema_decay" in options else contextlib.nullcontext(),
            ):
                losses[step] = _loss(model, test_windows).item()
    return losses
