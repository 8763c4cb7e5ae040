"""Lists torch's parameter groups, and names them and their parameters for messages."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from operator import itemgetter
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from fused_optim_kernels.text import printable_message

Group = dict[str, Any]


def unwrapped(optimizer: Optimizer) -> Optimizer:
    """Returns the optimizer inside any wrappers that a framework has put around it."""
    while isinstance(inner := getattr(optimizer, "__dict__", {}).get("optimizer"), Optimizer):
        optimizer = inner
    return optimizer


def params_of(groups: Sequence[Group]) -> list[Tensor]:
    return list(chain.from_iterable(map(itemgetter("params"), groups)))


def param_name(group: Group, group_index: int, index: int) -> str:
    names = group.get("param_names", ())
    if len(names) == len(group["params"]):
        return str(names[index])
    return f"param_groups[{group_index}]['params'][{index}]"


def group_label(group: Group, index: int) -> str:
    names = group.get("param_names")
    return f"param_groups[{index}] ({first_of(names)})" if names else f"param_groups[{index}]"


def list_params(groups: Sequence[Group]) -> Iterator[tuple[Tensor, str, int]]:
    """Yields each parameter, its name and its group's index, and raises if one comes twice."""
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
            yield param, name, group_index


@contextmanager
def error_context(name: str) -> Iterator[None]:
    """Says which parameter or group a `ValueError` is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(printable_message(f"{name}: {error}")) from None


def first_of(names: Sequence[str]) -> str:
    return f"{names[0]} and {len(names) - 1} more" if len(names) > 1 else names[0]


def keep_params(group: object) -> None:
    """Lists a given group's generator in place, as torch does, so that a call which fails leaves it whole."""
    if isinstance(group, dict) and isinstance(group.get("params"), Iterator):
        group["params"] = list(group["params"])


@contextmanager
def restored_on_error(params: Any) -> Iterator[Any]:
    """Yields a constructor's parameters, and puts the caller's groups back as they were if it fails."""
    if isinstance(params, Tensor):  # which torch refuses
        yield params
        return
    if not isinstance(params, Iterable):
        raise TypeError(
            f"params must be a model, or its parameters or groups, but is {type(params).__name__}."
        )
    listed = list(params)
    groups = [item for item in listed if isinstance(item, dict)]
    for group in groups:
        keep_params(group)
    copies = list(map(dict, groups))
    try:
        yield listed
    except BaseException:
        for group, before in zip(groups, copies):
            group.clear()
            group.update(before)
        raise
