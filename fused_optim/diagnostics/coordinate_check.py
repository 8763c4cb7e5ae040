"""The coordinate check (arXiv 2203.03466): under μP, training moves activations alike at every width."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..common import validate
from ..engine.norms import as_table
from ..groups.model_tree import ModelTree
from .plot_norms import add_legend, new_figure

Loss = Callable[[Any, Any], Tensor]


@dataclass(frozen=True)
class CoordinateCheck:
    """What `coordinate_check` found. Printing it gives a table.

    Attributes:
        changes: For each layer, the RMS change of its output at each of `widths`.
    """

    widths: tuple[int, ...]
    changes: dict[str, list[float]]

    @property
    def spread(self) -> float:
        """The largest ratio between two widths' changes in any layer. μP keeps it below about 2."""
        return max(map(_spread, self.changes.values()))

    def __str__(self) -> str:
        rows = [("layer", *map(str, self.widths), "spread")]
        rows += [(name, *map("{:.3g}".format, c), f"{_spread(c):.2f}") for name, c in self.changes.items()]
        return as_table(rows)

    def plot(self, axes: Any = None) -> Any:
        """Draws on matplotlib's `axes`, or on new ones, and returns the figure, which has `savefig`."""
        axes = axes or new_figure().subplots()
        worst = sorted(self.changes, key=lambda name: -_spread(self.changes[name]))[:3]
        lines = {}
        for name, changes in self.changes.items():
            style = {"zorder": 3} if name in worst else {"color": "0.75"}
            (lines[name],) = axes.loglog(self.widths, changes, marker=".", **style)
        axes.set_xticks(self.widths, labels=map(str, self.widths))
        axes.set_xticks([], minor=True)
        axes.set(xlabel="width", ylabel="RMS change of a layer's output", title=f"spread {self.spread:.2f}×")
        add_legend(axes, [(line, name) for name, line in lines.items() if name in worst])
        return axes.figure


def _spread(changes: Sequence[float]) -> float:
    return max(changes) / min(changes) if all(0 < change < math.inf for change in changes) else math.inf


def coordinate_check(
    build: Callable[[int], tuple[nn.Module, Optimizer]],
    loss: Loss,
    batches: Iterable[Any],
    widths: Sequence[int] = (64, 128, 256, 512, 1024),
    *,
    steps: int = 4,
    seeds: int = 3,
) -> CoordinateCheck:
    """Trains a model briefly at each width, and measures how far each layer's output moves.

    Args:
        build: Returns an initialised model of the given width, and its optimizer.
        loss: Takes the model and a batch, and returns the loss.
        batches: The first is held out to measure on, and the next `steps` are trained on.
        seeds: How many runs to average at each width. The caller's random state is left as it was.
    """
    widths = tuple(sorted({validate.integer("each of widths", width, least=1) for width in widths}))
    if len(widths) < 2:
        raise ValueError(f"widths must hold at least two different widths, but holds {widths}.")
    validate.integer("seeds", seeds, least=1)
    taken = [batch for _, batch in zip(range(validate.integer("steps", steps, least=1) + 1), batches)]
    if len(taken) <= steps:
        raise ValueError(f"steps={steps} needs {steps + 1} batches, but there are {len(taken)}.")

    runs: dict[str, list[float]] = defaultdict(list)
    with torch.random.fork_rng():
        for width in widths:
            for seed in range(seeds):
                torch.manual_seed(seed)
                for name, change in _changes(*build(width), loss, taken).items():
                    runs[name].append(change)
    changes = {
        name: [sum(found[start : start + seeds]) / seeds for start in range(0, len(found), seeds)]
        for name, found in runs.items()
        if len(found) == len(widths) * seeds and any(found)
    }
    if not changes:
        raise ValueError("No layer's output changed. Is the lr 0, or the optimizer another model's?")
    return CoordinateCheck(widths, changes)


def _changes(model: nn.Module, optimizer: Optimizer, loss: Loss, batches: Sequence[Any]) -> dict[str, float]:
    before = _outputs(model, loss, batches[0])
    for batch in batches[1:]:
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()
    after = _outputs(model, loss, batches[0])
    return {
        name: (after[name] - old).square().mean().sqrt().item()
        for name, old in before.items()
        if name in after and after[name].shape == old.shape and old.numel()
    }


@torch.no_grad()
def _outputs(model: nn.Module, loss: Loss, batch: Any) -> dict[str, Tensor]:
    """Returns the outputs of each layer that has parameters of its own."""
    calls: dict[str, list[Tensor]] = defaultdict(list)

    def record(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        first = output[0] if isinstance(output, tuple | list) and output else output
        if isinstance(first, Tensor) and first.is_floating_point() and first.ndim:
            calls[name].append(first.flatten().to("cpu", torch.float64, copy=True))

    # One expert among many sees other tokens after training, so its outputs cannot be compared.
    layers = [n for n in ModelTree(model).nodes if n.params and not (n.parent and "experts" in n.parent.path)]
    with ExitStack() as hooks, torch.random.fork_rng():
        for node in layers:
            hook = partial(record, ".".join(node.path) or "model")
            hooks.enter_context(node.module.register_forward_hook(hook, prepend=True))
        torch.manual_seed(0)  # the same dropout both times
        loss(model, batch)
    return {name: torch.cat(outputs) for name, outputs in calls.items()}
