"""Plots each parameter's norms over the steps."""

import itertools
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fused_optim_kernels.text import printable

from ..common import validate
from ..engine.norms import SKIPPED_KEY, Norms

Record = Norms | Mapping[str, Any]

_PANELS = {"gradient_norm": "gradient norm", "update_ratio": "update / weight", "weight_norm": "weight norm"}
_MOST_NAMED = 4


def plot_norms(records: Iterable[Record] | Mapping[int, Record], pattern: str = "") -> Any:
    """Plots each parameter's gradient norm, update-to-weight ratio and weight norm against the step.

    A dashed line marks a skipped step, and a cross at the top marks a gradient that was not finite. The
    legend names the parameters whose gradients stood out most. The result is a matplotlib figure, which you
    can save with `savefig`.

    Args:
        records: The results of `optimizer.norms()` or of `optimizer.norms().flat()`. Pass one for each step,
            or a mapping from step numbers to results. Other keys in a record, such as a loss, are ignored.
        pattern: A regular expression. Only the parameters in whose names `re.search` finds it are plotted.

    Examples:
        >>> import torch
        >>> from torch import nn
        >>> from fused_optim import AdamW, plot_norms
        >>> model = nn.Linear(8, 4)
        >>> optimizer, records = AdamW(model, track_norms=True), []
        >>> for _ in range(3):
        ...     model(torch.randn(8)).sum().backward()
        ...     optimizer.step()
        ...     optimizer.zero_grad()
        ...     records.append(optimizer.norms())
        >>> figure = plot_norms(records)  # figure.savefig("norms.png") saves it
    """
    steps, rows = _read(records)
    names = _matching_names(rows, pattern)
    gradients = {name: _series(rows, f"gradient_norm/{name}") for name in names}
    nonfinite = [name for name in names if not all(map(math.isfinite, gradients[name]))]
    named = _names_for_legend(gradients, nonfinite)
    skipped = [step for step, row in zip(steps, rows) if row.get(SKIPPED_KEY)]

    figure = new_figure(figsize=(9, 8))
    panels = figure.subplots(len(_PANELS), sharex=True)
    legend = []
    for axes, (key, label) in zip(panels, _PANELS.items()):
        for name in names:
            style = {"color": f"C{named.index(name)}", "zorder": 3} if name in named else {"color": "0.8"}
            values = [value if 0 < value < math.inf else math.nan for value in _series(rows, f"{key}/{name}")]
            (line,) = axes.plot(steps, values, linewidth=1, marker=".", markersize=2, **style)
            if name in named and axes is panels[0]:
                legend.append((line, name))
        dashed = [axes.axvline(step, color="black", linestyle="--", linewidth=0.6) for step in skipped]
        if dashed and axes is panels[0]:
            legend.append((dashed[0], "skipped"))
        axes.set(yscale="log", ylabel=label)
    if nonfinite:
        legend.append(_draw_crosses(panels[0], steps, {name: gradients[name] for name in nonfinite}))
    panels[-1].set_xlabel("step")
    add_legend(figure, legend, loc="outside upper center", ncols=3)
    return figure


def _matching_names(rows: list[Mapping[str, Any]], pattern: str) -> list[str]:
    prefix, search = "gradient_norm/", validate.pattern(pattern or ".").search
    keys = dict.fromkeys(key for row in rows for key in row if str(key).startswith(prefix))
    names = list(filter(search, (key.removeprefix(prefix) for key in keys)))
    if not names:
        cause = f" that match {pattern!r}" if keys else f": no key starts with {prefix!r}"
        raise ValueError(f"records has no parameter's norms{cause}.")
    return names


def _series(rows: list[Mapping[str, Any]], key: str) -> list[float]:
    values = (row.get(key, 0.0) for row in rows)  # JSON has no NaN, so loggers write None or a string
    return [math.nan if value is None else float(value) for value in values]


def _names_for_legend(gradients: Mapping[str, list[float]], nonfinite: list[str]) -> list[str]:
    rises = {name: _prominence(norms) for name, norms in gradients.items()}
    named = sorted(gradients, key=lambda name: -rises[name])[:_MOST_NAMED]
    if len(gradients) > _MOST_NAMED:  # beside a spike, the others' noise is not worth naming
        named = [name for name in named if rises[name] >= 0.1 * rises[named[0]]]
    return named + [name for name in nonfinite if name not in named and len(nonfinite) <= _MOST_NAMED]


def _draw_crosses(axes: Any, steps: list[int], gradients: Mapping[str, list[float]]) -> tuple[Any, str]:
    crosses = sorted({s for own in gradients.values() for s, v in zip(steps, own) if not math.isfinite(v)})
    which = ", ".join(gradients) if len(gradients) <= 2 else f"{len(gradients)} gradients"
    top = axes.get_xaxis_transform()
    (line,) = axes.plot(crosses, [1] * len(crosses), "kx", transform=top, clip_on=False)
    return line, f"not finite: {which}"


def _read(records: Any) -> tuple[list[int], list[Mapping[str, Any]]]:
    if isinstance(records, Mapping) and any(isinstance(key, str) and not key.isdecimal() for key in records):
        raise ValueError("records must hold one record for each step, but is a single one. Put it in a list.")
    pairs = [(int(k), v) for k, v in records.items()] if isinstance(records, Mapping) else enumerate(records)
    ordered = sorted(pairs, key=lambda pair: pair[0])
    for step, record in ordered:
        if not isinstance(record, Mapping):
            raise ValueError(f"records[{step}] must come from norms(), but is a {type(record).__name__}.")
    return [step for step, _ in ordered], [r.flat() if isinstance(r, Norms) else r for _, r in ordered]


def _prominence(norms: list[float]) -> float:
    """Returns the largest rise from one step to the next, relative to the median norm."""
    finite = [norm for norm in norms if 0 < norm < math.inf]
    rises = [later - earlier for earlier, later in itertools.pairwise(finite)]
    return max(*rises, 0.0) / statistics.median(finite) if rises else 0.0


def add_legend(owner: Any, entries: Sequence[tuple[Any, str]], **options: Any) -> None:
    """Labels lines with plain text. matplotlib would drop a label that starts with _, and read $…$ as TeX."""
    legend = owner.legend([line for line, _ in entries], ["name"] * len(entries), fontsize="small", **options)
    for text, (_, label) in zip(legend.get_texts(), entries):
        text.set(text=printable(label), parse_math=False, usetex=False)


def new_figure(**options: Any) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("The plot needs matplotlib: install it, or this package's `plot` extra.") from error
    return Figure(layout="constrained", **options)
