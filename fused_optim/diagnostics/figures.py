"""Imports matplotlib on demand, since only the plots need it."""

from typing import Any


def new_figure(**options: Any) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("The plot needs matplotlib: install it, or this package's `plot` extra.") from error
    return Figure(layout="constrained", **options)
