"""How soon Muon reaches the held-out loss at which AdamW ends, each with its best learning rate."""

import functools
import statistics

import pytest
import torch

from bench.modes import Mode
from bench.training import SEEDS, STEPS, held_out_losses
from fused_optim import AdamW, Muon

GRIDS = {AdamW: (1.5e-3, 3e-3, 6e-3, 1.2e-2), Muon: (5e-3, 1e-2, 2e-2, 4e-2)}
EVERY = 15


def draw(curves, path):
    from matplotlib.figure import Figure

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
    figure.savefig(path, dpi=100)


@pytest.mark.sweep
def test_steps_to_adamws_loss(request, report, device):
    curves = {}
    for kind, grid in GRIDS.items():
        run = functools.cache(
            functools.partial(held_out_losses, kind, Mode(torch.float32), device=device, every=EVERY)
        )
        finals = {lr: run(SEEDS[0], lr)[STEPS] for lr in grid}
        for lr, loss in finals.items():
            report({"optimizer": kind.__name__, "lr": lr, "final loss": f"{loss:.4f}"})
        best = min(grid, key=finals.get)
        assert best in grid[1:-1], "the best lr is at the edge of its grid"
        curves[kind, best] = [run(seed, best) for seed in SEEDS]
    if folder := request.config.getoption("--plots"):
        draw(curves, folder / "steps_to_loss.png")

    # Muon keeps the long schedule, so it gets there with its lr still high. A shorter one would be sooner.
    needed = []
    for seed, adamw, muon in zip(SEEDS, *curves.values()):
        needed.append(min((step for step, loss in muon.items() if loss <= adamw[STEPS]), default=torch.inf))
        report(
            {"seed": seed, "AdamW": f"{adamw[STEPS]:.4f}", "Muon": f"{muon[STEPS]:.4f}", "steps": needed[-1]}
        )
    assert statistics.mean(needed) / STEPS <= 0.7
