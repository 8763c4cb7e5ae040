"""Finds the best learning rate, and never one at the edge of the rates that were tried."""

import math
import statistics
from typing import NamedTuple

SEEDS = range(3)
MOST_RATES = 12


def sweep(loss_at, start, factor, reach=1):
    """Returns the loss by rate, in rising order. A run that diverges has an infinite loss.

    It tries `start` and `reach` rates on each side of it, and then adds rates until the best is inside.
    """
    losses, powers = {}, range(-reach, reach + 1)
    while len(losses) < MOST_RATES:
        for power in powers:
            loss = loss_at(start * factor**power)
            losses[power] = loss if math.isfinite(loss) else math.inf
        best = min(sorted(losses), key=losses.get)
        powers = [power for power in (best - 1, best + 1) if power not in losses]
        if not powers:
            return {start * factor**power: losses[power] for power in sorted(losses)}
    raise RuntimeError(f"The best of {MOST_RATES} learning rates around {start:g} is still at the edge.")


class Tuned(NamedTuple):
    """A Tuned is the result of a sweep on the first seed, with every seed's loss at the best rate."""

    lr: float
    losses: list[float]
    by_rate: dict[float, float]

    @property
    def mean(self):
        return statistics.mean(self.losses)

    @property
    def figures(self):
        rates = list(self.by_rate)
        lower, best, higher = (self.by_rate[rates[rates.index(self.lr) + step]] for step in (-1, 0, 1))
        return {
            "best lr": f"{self.lr:.2g}",
            "loss": f"{self.mean:.3f}",
            "the seeds' range": f"{min(self.losses):.3f} to {max(self.losses):.3f}",
            "next lower lr": f"{lower - best:+.3f}",
            "next higher lr": f"{higher - best:+.3f}",
        }


def tune(loss_of, start, factor):
    """Sweeps `loss_of(seed, lr)` on the first seed, and runs the other seeds at the best rate."""
    by_rate = sweep(lambda lr: loss_of(SEEDS[0], lr), start, factor)
    lr = min(by_rate, key=by_rate.get)
    return Tuned(lr, [by_rate[lr], *(loss_of(seed, lr) for seed in SEEDS[1:])], by_rate)
