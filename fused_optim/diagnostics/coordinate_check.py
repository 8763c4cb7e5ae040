"""The coordinate check (arXiv 2203.03466): under μP, training moves activations alike at every size."""

import math
import re
from collections import Counter, defaultdict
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
from ..groups.model_tree import ModelTree, Node
from ..groups.saved_residuals import is_scaled
from .plot_norms import add_legend, new_figure

Loss = Callable[[Any, Any], Tensor]
Layers = list[tuple[str, nn.Module]]
_WIDTHS = (64, 128, 256, 512, 1024)


@dataclass(frozen=True)
class CoordinateCheck:
    """This is the result of `coordinate_check`. Print it to see a table.

    Attributes:
        changes: For each layer, the RMS change of its output at each of `widths`, or at each of `depths`.
        depths: The depths that were compared. Either `depths` or `widths` is empty.
    """

    widths: tuple[int, ...]
    changes: dict[str, list[float]]
    depths: tuple[int, ...] = ()

    @property
    def spread(self) -> float:
        """This is the largest ratio between one layer's changes at two sizes. μP keeps it below about 2."""
        return max(map(_spread, self.changes.values()))

    def __str__(self) -> str:
        rows = [("layer", *map(str, self.depths or self.widths), "spread")]
        rows += [(name, *map("{:.3g}".format, c), f"{_spread(c):.2f}") for name, c in self.changes.items()]
        return as_table(rows)

    def plot(self, axes: Any = None) -> Any:
        """Plots the changes on matplotlib's `axes`, or on new axes, and returns the figure.

        Save the figure with its `savefig` method.
        """
        axes = axes or new_figure().subplots()
        worst = sorted(self.changes, key=lambda name: -_spread(self.changes[name]))[:3]
        lines, sizes = {}, self.depths or self.widths
        for name, changes in self.changes.items():
            style = {"zorder": 3} if name in worst else {"color": "0.75"}
            (lines[name],) = axes.loglog(sizes, changes, marker=".", **style)
        axes.set_xticks(sizes, labels=map(str, sizes))
        axes.set_xticks([], minor=True)
        axes.set_xlabel("depth" if self.depths else "width")
        axes.set(ylabel="RMS change of a layer's output", title=f"spread {self.spread:.2f}×")
        add_legend(axes, [(line, name) for name, line in lines.items() if name in worst])
        return axes.figure


def _spread(changes: Sequence[float]) -> float:
    return max(changes) / min(changes) if all(0 < change < math.inf for change in changes) else math.inf


def coordinate_check(
    build: Callable[[int], tuple[nn.Module, Optimizer]],
    loss: Loss,
    batches: Iterable[Any],
    widths: Sequence[int] | None = None,
    *,
    depths: Sequence[int] | None = None,
    steps: int = 4,
    seeds: int = 3,
) -> CoordinateCheck:
    """Trains a model briefly at each width or depth, and measures how much each layer's output changes.

    Use it to test a μP setup. If the setup is right, the changes are about the same at every size.

    Args:
        build: A function that takes a width or a depth, and returns an initialised model and its optimizer.
        loss: A function that takes the model and a batch, and returns the loss.
        batches: The data. The outputs are measured on the first batch, and the model is trained on the next
            `steps` batches.
        widths: The widths to compare. The default is the powers of 2 from 64 to 1,024.
        depths: The numbers of blocks to compare, instead of widths. The check then covers the output of the
            last block, which is the residual stream, and the layers outside the blocks.
        steps: The number of training steps in each run.
        seeds: The number of runs to average at each size. The caller's random state is left unchanged.

    Examples:
        >>> import torch
        >>> from torch import nn
        >>> from fused_optim import AdamW, MuP, coordinate_check
        >>> def build(width):
        ...     model = nn.Sequential(nn.Embedding(10, width), nn.Linear(width, width), nn.Linear(width, 10))
        ...     mup = MuP(width=width, base_width=16)
        ...     mup.initialize(model)
        ...     return model, AdamW(model, lr=0.01, mup=mup)
        >>> def loss(model, tokens):
        ...     return nn.functional.cross_entropy(model(tokens), tokens)
        >>> check = coordinate_check(build, loss, [torch.arange(10)] * 5, widths=[16, 64], seeds=1)
        >>> check.spread < 2
        True
    """
    if depths is None:
        sizes = _read_sizes("widths", _WIDTHS if widths is None else widths)
    elif widths is None:
        sizes = _read_sizes("depths", depths)
    else:
        raise ValueError(
            "depths contradicts widths, because build takes only one size. Pass either depths or widths."
        )
    validate.integer("seeds", seeds, least=1)
    taken = [batch for _, batch in zip(range(validate.integer("steps", steps, least=1) + 1), batches)]
    if len(taken) <= steps:
        raise ValueError(f"steps={steps} needs {steps + 1} batches, but there are {len(taken)}.")

    runs: dict[str, list[float]] = defaultdict(list)
    stacks: dict[str, set[tuple[str, ...]]] = defaultdict(set)  # the names of its members at each depth
    with torch.random.fork_rng():
        for size in sizes:
            for seed in range(seeds):
                torch.manual_seed(seed)
                model, optimizer = build(size)
                nodes = ModelTree(model).nodes
                layers = _layers(nodes)
                for name, members in ({} if depths is None else _stacks(nodes)).items():
                    stacks[name].add(tuple(map(_name, members)))
                    layers += [(name, node.module) for node in members[-1:] if _may_be_block(node)]
                for name, change in _changes(model, optimizer, layers, loss, taken).items():
                    runs[name].append(change)
                del model, optimizer, nodes, layers  # before the next is built
    changes = {
        name: [sum(found[start : start + seeds]) / seeds for start in range(0, len(found), seeds)]
        for name, found in (runs if depths is None else _comparable(runs, stacks)).items()
        if len(found) == len(sizes) * seeds and any(found)
    }
    if not changes:
        raise ValueError(
            "No layer's output changed. Is the lr 0, or was the optimizer built for another model?"
        )
    return CoordinateCheck(sizes, changes) if depths is None else CoordinateCheck((), changes, sizes)


def _read_sizes(name: str, given: Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(sorted({validate.integer(f"each of {name}", size, least=1) for size in given}))
    if len(sizes) < 2:
        raise ValueError(f"{name} must hold at least two different {name}, but holds {sizes}.")
    return sizes


def _name(node: Node) -> str:
    return ".".join(node.path) or "model"


def _layers(nodes: Sequence[Node]) -> Layers:
    """Returns the layers that have parameters of their own."""
    # One expert among many sees other tokens after training, so its outputs cannot be compared.
    return [(_name(n), n.module) for n in nodes if n.params and not (n.parent and "experts" in n.parent.path)]


def _stacks(nodes: Sequence[Node]) -> dict[str, list[Node]]:
    """Returns each run of numbered modules of one class, under a name for its last, such as `layers[-1]`."""
    stacks: dict[str, list[Node]] = defaultdict(list)
    for node in nodes:
        if numbered := re.fullmatch(r"(.*?)\.?\d+", _name(node)):
            stacks[f"{numbered[1] or 'model'}[-1]"].append(node)
    for members in stacks.values():  # a Sequential may hold an embedding and a head too
        kinds = Counter(type(node.module) for node in members if node.children)
        if kinds:
            members[:] = [node for node in members if type(node.module) is max(kinds, key=kinds.__getitem__)]
    return stacks


def _may_be_block(node: Node) -> bool:
    """Rules out a member of a list of bare branches, whose output is not the residual stream."""
    return bool(node.children) and not is_scaled(node.module) and type(node.module) is not nn.Sequential


def _comparable(
    runs: dict[str, list[float]], stacks: dict[str, set[tuple[str, ...]]]
) -> dict[str, list[float]]:
    """Leaves out the layers inside the blocks, since a layer's number is another place at another depth."""
    growing = {name for name, members in stacks.items() if len(members) > 1}
    if not growing:
        raise ValueError(
            "depths needs a model with a list of numbered blocks, such as an nn.ModuleList, whose length "
            "grows with the depth. The models that build returned have no such list."
        )
    blocks = tuple(f"{block}." for name in growing for members in stacks[name] for block in members)
    return {
        name: found
        for name, found in runs.items()
        if (name in growing or name not in stacks) and not f"{name}.".startswith(blocks)
    }


def _changes(
    model: nn.Module, optimizer: Optimizer, layers: Layers, loss: Loss, batches: Sequence[Any]
) -> dict[str, float]:
    before = _outputs(model, layers, loss, batches[0])
    for batch in batches[1:]:
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()
    after = _outputs(model, layers, loss, batches[0])
    return {
        name: (after[name] - old).square().mean().sqrt().item()
        for name, old in before.items()
        if name in after and after[name].shape == old.shape and old.numel()
    }


@torch.no_grad()
def _outputs(model: nn.Module, layers: Layers, loss: Loss, batch: Any) -> dict[str, Tensor]:
    """Returns the outputs of each layer, over all its calls."""
    calls: dict[str, list[Tensor]] = defaultdict(list)

    def record(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        first = output[0] if isinstance(output, tuple | list) and output else output
        if isinstance(first, Tensor) and first.is_floating_point() and first.ndim:
            calls[name].append(first.flatten().to("cpu", torch.float64, copy=True))

    with ExitStack() as hooks, torch.random.fork_rng():
        for name, module in layers:
            hooks.enter_context(module.register_forward_hook(partial(record, name), prepend=True))
        torch.manual_seed(0)  # the same dropout both times
        loss(model, batch)
    return {name: torch.cat(outputs) for name, outputs in calls.items()}
