"""This makes a table of what an optimizer will do to each parameter."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from fused_optim_kernels.text import printable

from ..algorithms import MatrixAlgorithm
from ..algorithms.selection import ALGORITHM_KEY, ALGORITHMS, algorithm_of
from ..algorithms.transforms import UserTransform
from ..common.clip_scopes import scope_of
from ..common.param_groups import Group, param_name, unwrapped
from ..multi import MultiOptimizer
from ..optimizer import FusedOptimizer
from ..types import Model
from .memory import state_bytes
from .summary import summary
from .trainers import is_trainer, optimizer_of

_COLUMNS = ("group", "rule", "lr", "decay", "tensors", "elements", "state bytes", "parameters")
_NUMBER = re.compile(r"(?<![^.])(?:0|[1-9][0-9]{0,8})(?![^.])")  # only those that `int` gives back


def describe(optimizer: Any, model: Model | None = None) -> str:
    """Returns a printable report of the memory that training needs, with a table of the parameter groups.

    The memory covers this process's weights, gradients, optimizer state and scratch buffers, but not
    activations. For a fused_optim optimizer it is known before anything is allocated, even on the meta
    device. The table shows each group's algorithm, learning rate, weight decay, size, state and parameters.

    Args:
        optimizer: An optimizer, a framework's wrapper around one, or a Hugging Face `Trainer`.
        model: The model. With it, the report also counts frozen weights, and names trainable weights that the
            optimizer lacks. The default is a Trainer's model, or the model that the optimizer was built from.
            Pass the model if you have added or replaced layers since then.

    Examples:
        >>> from torch import nn
        >>> from fused_optim import Muon, describe
        >>> model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 8), nn.Linear(8, 10))
        >>> report = describe(Muon(model))  # print(report) shows it
        >>> "1.weight" in report
        True
    """
    if is_trainer(optimizer):
        with optimizer_of(optimizer) as (own, notes):
            return _described(own, optimizer.model if model is None else model, notes)
    return _described(optimizer, model, [])


def _described(given: Any, model: Model | None, notes: list[str]) -> str:
    optimizer = unwrapped(given)
    if not isinstance(optimizer, Optimizer):
        hint = (
            " A Trainer has no optimizer before it trains, so pass the Trainer itself."
            if given is None
            else ""
        )
        raise TypeError(f"describe needs an optimizer or a Trainer, but got {type(given).__name__}.{hint}")
    children = (
        list(optimizer.optimizers_dict.values()) if isinstance(optimizer, MultiOptimizer) else [optimizer]
    )
    table, state = _table(optimizer, children)
    return "\n".join([*map(printable, summary(children, model, state) + notes), table])


def _table(optimizer: Optimizer, children: Sequence[Optimizer]) -> tuple[str, int]:
    """Returns the table, and its total of state bytes."""
    rows: list[Sequence[str]] = [_COLUMNS]
    totals = [0, 0, 0]
    child_of = {id(group): child for child in children for group in child.param_groups}
    for index, group in enumerate(optimizer.param_groups):
        child = child_of[id(group)]
        params = [param for param in group["params"] if not is_lazy(param)]
        counts = len(group["params"]), sum(map(Tensor.numel, params)), state_bytes(child, group, index)
        totals = [total + count for total, count in zip(totals, counts)]
        rates = map(group.get, ("lr", "weight_decay"))
        numbers = ("" if rate is None else f"{float(rate):.4g}" for rate in rates)
        first, *others = _listing(child, group, index) or [""]
        rule = _algorithm(child, group) + _scope(child, group)
        rows.append((str(index), rule, *numbers, *map("{:,}".format, counts), first))
        rows += [(*[""] * (len(_COLUMNS) - 1), name) for name in others]
    rows.append(("total", "", "", "", *map("{:,}".format, totals), ""))

    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows)]
    line = "  ".join(f"{{:{side}{width}}}" for side, width in zip("<<>>>>><", widths))
    return "\n".join(line.format(*row).rstrip() for row in rows), totals[-1]


def _algorithm(optimizer: Optimizer, group: Group) -> str:
    choices = optimizer._runtime.run.algorithms if isinstance(optimizer, FusedOptimizer) else ALGORITHMS
    if ALGORITHM_KEY.name not in group:
        options = choices[0].describe(group) if len(choices) == 1 else ""
        return type(optimizer).__name__ + options.removeprefix(choices[0].NAME)
    algorithm = algorithm_of(group, choices)
    is_matrix = issubclass(algorithm, MatrixAlgorithm)
    function = getattr(optimizer, "orthogonalize_fn", None) if is_matrix else None
    return algorithm.describe(group) + ("" if function is None else f" by {UserTransform.of(function).name}")


def _scope(optimizer: Optimizer, group: Group) -> str:
    if not (isinstance(optimizer, FusedOptimizer) and (scope := scope_of(group))):
        return ""
    name = f"scope {scope.name!r}" if scope.name else "its own scope"
    return f", {name} at {scope.threshold(optimizer.max_grad_norm):g}"


def _listing(optimizer: Optimizer, group: Group, index: int) -> list[str]:
    """Returns a group's lines. Parameters that the model exempts from the group's decay come last."""
    if not (isinstance(optimizer, FusedOptimizer) and group["weight_decay"]):
        return _names(group)
    store, params = optimizer._runtime.run.store, enumerate(group["params"])
    marked = [store.is_undecayed(param, param_name(group, index, place)) for place, param in params]

    def part(is_marked: bool) -> Group:
        keys = group.keys() & {"params", "param_names"}
        return {key: [item for item, mark in zip(group[key], marked) if mark == is_marked] for key in keys}

    return _names(part(False)) + [f"{name} (no decay)" for name in _names(part(True))]


def _names(group: Group) -> list[str]:
    """Returns one line for names that differ only in a number. Parameters without names show shapes."""
    if "param_names" not in group:
        shapes = ["uninitialised" if is_lazy(param) else str(tuple(param.shape)) for param in group["params"]]
        return [f"{count} × {shape}" for shape, count in Counter(shapes).items()]
    names = list(map(str, group["param_names"]))
    for nth in reversed(range(max((len(_NUMBER.findall(name)) for name in names), default=0))):
        names = list(_join_numbers(names, nth))
    return names


def _join_numbers(names: Sequence[str], nth: int) -> Iterator[str]:
    numbers: dict[tuple[str, str, bool], list[int]] = {}
    for name in names:
        found = list(_NUMBER.finditer(name))
        if nth < len(found):
            start, end = found[nth].span()
            numbers.setdefault((name[:start], name[end:], True), []).append(int(name[start:end]))
        else:
            numbers[name, "", False] = []
    for (before, after, _), listed in numbers.items():
        consecutive = groupby(enumerate(sorted(listed)), lambda pair: pair[1] - pair[0])
        runs = [[number for _, number in run] for _, run in consecutive]
        text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
        yield f"{before}{{{text}}}{after}" if len(listed) > 1 else f"{before}{text}{after}"
