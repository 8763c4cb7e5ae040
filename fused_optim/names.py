"""How errors and warnings refer to parameters, groups and the caller."""

import inspect
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor


class Listed(NamedTuple):
    """A parameter, and where the optimizer lists it."""

    param: Tensor
    name: str
    group: int


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Says which parameter or group a `ValueError` is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def warn(message: str) -> None:
    """Warns at the first line outside this package, however deep the call."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(f"{__package__}."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def first_of(names: Sequence[str]) -> str:
    return f"{names[0]} and {len(names) - 1} more" if len(names) > 1 else names[0]


def param_name(group: dict[str, Any], group_index: int, index: int) -> str:
    names = group.get("param_names", ())
    if len(names) == len(group["params"]):
        return str(names[index])
    return f"param_groups[{group_index}]['params'][{index}]"


def group_label(group: dict[str, Any], index: int) -> str:
    names = group.get("param_names")
    return f"param_groups[{index}] ({first_of(names)})" if names else f"param_groups[{index}]"


def list_params(groups: Sequence[dict[str, Any]]) -> Iterator[Listed]:
    """Yields the parameters in order, and refuses one that comes twice."""
    seen: dict[int, str] = {}
    for group_index, group in enumerate(groups):
        for index, param in enumerate(group["params"]):
            name = param_name(group, group_index, index)
            if id(param) in seen:
                raise ValueError(
                    f"{name}: the same parameter is already listed as {seen[id(param)]}, so it would be "
                    "updated twice. List each parameter once, tied weights too."
                )
            seen[id(param)] = name
            yield Listed(param, name, group_index)
