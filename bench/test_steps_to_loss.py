"""How soon Muon reaches the held-out loss at which AdamW ends, each with its best learning rate."""

import functools
import statistics

import pytest
import torch
from matplotlib.figure import Figure

from bench.modes import Mode
from bench.sweep import SEEDS, tune
from bench.training import STEPS, held_out_losses
from fused_optim import AdamW, Muon

STARTS = {AdamW: 3e-3, Muon: 1e-2}
EVERY = 15


def draw(curves):
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for colour, ((kind, lr), runs) in enumerate(curves.items()):
        for seed, losses in enumerate(runs):
            label = None if seed else f"{kind.__name__}, lr {lr:g}"
            axes.plot(list(losses), list(losses.values()), color=f"C{colour}", linewidth=1, label=label)
        if kind is AdamW:
            final = statistics.mean(losses[STEPS] for losses in runs)
            axes.axhline(final, color="grey", linestyle=":", label="AdamW's final loss")
    axes.set(xlabel="step", ylabel="held-out loss, nats a byte", ylim=(1.7, 3))
    axes.legend()
    return figure


@pytest.mark.sweep
def test_steps_to_adamws_loss(report, device, save_plot):
    curves = {}
    for kind, start in STARTS.items():
        run = functools.cache(
            functools.partial(held_out_losses, kind, Mode(torch.float32), device=device, every=EVERY)
        )
        tuned = tune(lambda seed, lr, run=run: run(seed, lr)[STEPS], start, factor=2)
        report("pretraining", kind.__name__, tuned.figures)
        curves[kind, tuned.lr] = [run(seed, tuned.lr) for seed in SEEDS]
    save_plot(draw(curves), "steps_to_loss")

    # Muon keeps the long schedule, so it gets there with its lr still high. A shorter one would be sooner.
    shares = []
    for seed, adamw, muon in zip(SEEDS, *curves.values()):
        needed = min((step for step, loss in muon.items() if loss <= adamw[STEPS]), default=torch.inf)
        shares.append(needed / STEPS)
        report("steps", "share of the steps that Muon needs", {str(seed): f"{shares[-1]:.2f}"})
    assert statistics.mean(shares) <= 0.7
