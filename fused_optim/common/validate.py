"""Checks the values of options. Each check raises a `ValueError` that names the option."""

import difflib
import math
import numbers
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

Scalar = float | Tensor


def is_sequence(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


def real(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ValueError(f"{name} must be a number, but is {value!r} ({type(value).__name__}).")
    return float(value)


def scalar(name: str, value: Any, below: float = math.inf) -> Scalar:
    """Checks for a number in [0, below). A tensor on a device passes unread, to avoid waiting for it."""
    if isinstance(value, Tensor):
        if value.numel() != 1 or value.is_complex():
            raise ValueError(f"a tensor {name} must hold one real number, but is {value!r}.")
        if not value.is_cpu:
            return value
        value = value.item()
    number = real(name, value)
    if not 0 <= number < below:
        limit = "finite" if below == math.inf else f"below {below:g}"
        raise ValueError(f"{name} must be at least 0 and {limit}, but is {number}.")
    return number


def positive(name: str, value: Any, *, finite: bool = True) -> float:
    number = real(name, value)
    if not number > 0 or (finite and number == math.inf):
        raise ValueError(f"{name} must be above 0{' and finite' if finite else ''}, but is {number}.")
    return number


def integer(name: str, value: Any, least: float, below: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) < below:
        limits = "" if least == -math.inf else f" of at least {least}"
        limits += "" if below == math.inf else f" and below {below:g}"
        raise ValueError(f"{name} must be an integer{limits}, but is {value!r}.")
    return int(value)


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise ValueError(f"{name} must be True or False, but is {value!r}.")
    return bool(value)


def optional(check: Callable[[str, Any], Any]) -> Callable[[str, Any], Any]:
    return lambda name, value: None if value is None else check(name, value)


def suggestion(value: object, choices: Iterable[Any], cutoff: float = 0.6) -> str:
    """Returns a sentence for an error that offers the nearest choice, or "" if none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices if isinstance(choice, str)}
    near = difflib.get_close_matches(str(value).lower(), by_lower_case, n=1, cutoff=cutoff)
    return f" Did you mean {by_lower_case[near[0]]!r}?" if near else ""


def choice(name: str, value: Any, choices: Sequence[Any]) -> Any:
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name} must be one of {listed}, but is {value!r}.{suggestion(value, choices)}")
    return value


def known_keys(what: str, keys: Iterable[Any], known: Sequence[str]) -> None:
    for key in keys:
        if key not in known:
            hint = suggestion(key, known) or f" The known ones are {', '.join(known)}."
            raise ValueError(f"{key!r} is not {what}.{hint}")


def pattern(value: Any) -> re.Pattern[str]:
    if not isinstance(value, str | re.Pattern):
        raise ValueError(f"the pattern must be a string, but is {value!r}.")
    try:
        return re.compile(value)
    except re.error as error:
        hint = " It is not a glob: write .* for *." if str(value).startswith("*") else ""
        raise ValueError(f"{value!r} is not a valid regular expression: {error}.{hint}") from None


def betas(name: str, value: Any) -> tuple[Scalar, Scalar]:
    if not is_sequence(value) or len(value) != 2:
        raise ValueError(f"{name} must be a pair of numbers, but is {value!r}.")
    return scalar(f"{name}[0]", value[0], below=1), scalar(f"{name}[1]", value[1], below=1)


def as_tuples(value: Any) -> Any:
    """Turns lists, such as a config library's, into plain tuples, which hash and load anywhere."""
    return tuple(map(as_tuples, value)) if is_sequence(value) else value
