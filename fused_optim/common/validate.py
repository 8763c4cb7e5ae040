"""Checks the values of options. Each check raises a `ValueError` that names the option."""

import difflib
import math
import numbers
import os
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

Scalar = float | Tensor

LARGEST_RATE = 1e32
"""The kernels work in float32, which must still hold a rate after its division by 1 − β."""
NEAR_ENOUGH_FOR_A_TYPO = 0.8
_LONGEST = (2**16, 16)  # of an option's list, and of a list inside that. None is nested more deeply.
_DEEPEST = 8  # of a user's label that is still compared and saved by its items
_SHORT = reprlib.Repr()
_SHORT.maxlevel, _SHORT.maxstring, _SHORT.maxother = 3, 200, 200


def shown(value: object) -> str:
    """Returns a value for a message, cut short if it is long or deeply nested."""
    return _SHORT.repr(value)


def is_sequence(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


def _is_numpys(value: object) -> bool:
    return hasattr(value, "__array_interface__")


def real(name: str, value: Any) -> float:
    value = as_builtin(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ValueError(f"{name} must be a number, but is {shown(value)} ({type(value).__name__}).")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} is an integer that is too large for a float.") from None


def scalar(name: str, value: Any, below: float = math.inf) -> Scalar:
    """Checks for a number in [0, below). A tensor on a device passes unread, to avoid waiting for it."""
    if isinstance(value, Tensor):
        if value.numel() != 1 or value.is_complex():
            raise ValueError(f"a tensor {name} must hold one real number, but is {shown(value)}.")
        if not value.is_cpu:
            return value
        value = value.item()
    number = real(name, value)
    if not 0 <= number < below:
        limit = "finite" if below == math.inf else f"below {below:g}"
        raise ValueError(f"{name} must be at least 0 and {limit}, but is {number}.")
    return number


def rate(name: str, value: Any) -> Scalar:
    """Checks a learning rate, or another factor of a whole update."""
    number = scalar(name, value)
    if isinstance(number, float) and number > LARGEST_RATE:
        raise ValueError(f"{name} must be at most {LARGEST_RATE:g}, or it would overflow, but is {number}.")
    return number


def positive(name: str, value: Any, *, finite: bool = True) -> float:
    number = real(name, value)
    if not number > 0 or (finite and number == math.inf):
        raise ValueError(f"{name} must be above 0{' and finite' if finite else ''}, but is {number}.")
    return number


def integer(name: str, value: Any, least: float, below: float = math.inf) -> int:
    value = as_builtin(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) < below:
        limits = "" if least == -math.inf else f" of at least {least}"
        limits += "" if below == math.inf else f" and below {below:g}"
        raise ValueError(f"{name} must be an integer{limits}, but is {shown(value)}.")
    return int(value)


def flag(name: str, value: Any) -> bool:
    if math.prod(getattr(value, "shape", ())) != 1 or value not in (True, False):
        raise ValueError(f"{name} must be True or False, but is {shown(value)}.")
    return bool(value)


def optional(check: Callable[[str, Any], Any]) -> Callable[[str, Any], Any]:
    return lambda name, value: None if value is None else check(name, value)


def suggestion(value: object, choices: Iterable[Any], cutoff: float = 0.6) -> str:
    """Returns a sentence for an error that offers the nearest choice, or "" if none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices if isinstance(choice, str)}
    text = value if isinstance(value, str) else shown(value)
    near = difflib.get_close_matches(text.lower(), by_lower_case, n=1, cutoff=cutoff)
    return f" Did you mean {by_lower_case[near[0]]!r}?" if near else ""


def choice(name: str, value: Any, choices: Sequence[Any]) -> Any:
    if getattr(value, "ndim", 0) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(
            f"{name} must be one of {listed}, but is {shown(value)}.{suggestion(value, choices)}"
        )
    return value


def known_keys(what: str, keys: Iterable[Any], known: Sequence[str]) -> None:
    for key in keys:
        if key not in known:
            hint = suggestion(key, known) or f" The known ones are {', '.join(known)}."
            raise ValueError(f"{key!r} is not {what}.{hint}")


def pattern(value: Any) -> re.Pattern[str]:
    if not isinstance(value, str | re.Pattern):
        raise ValueError(f"the pattern must be a string, but is {shown(value)}.")
    try:
        return re.compile(value)
    except re.error as error:
        hint = " Patterns are not globs: write .* instead of *." if str(value).startswith("*") else ""
        raise ValueError(f"{shown(value)} is not a valid regular expression: {error}.{hint}") from None


def betas(name: str, value: Any) -> tuple[Scalar, Scalar]:
    value = as_plain(value)
    if not is_sequence(value) or len(value) != 2:
        raise ValueError(f"{name} must be a pair of numbers, but is {shown(value)}.")
    return scalar(f"{name}[0]", value[0], below=1), scalar(f"{name}[1]", value[1], below=1)


def state_dict(value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        is_path = isinstance(value, str | bytes | os.PathLike)
        hint = " Read a file with torch.load first, or give a folder to load_checkpoint." if is_path else ""
        raise TypeError(f"state_dict must be a dict, but is a {type(value).__name__}.{hint}")
    return value


def as_builtin(value: Any) -> Any:
    """Turns a NumPy scalar, or an enum's string, into the built-in value, which loads anywhere."""
    if isinstance(value, str):
        return str.__str__(value)
    return value.item() if _is_numpys(value) and not value.ndim else value


def as_plain(value: Any, longest: Sequence[int] = _LONGEST) -> Any:
    """Turns an option's lists and arrays into tuples of built-in values, which hash and load anywhere.

    What is too long or too deep to be an option is left as it is, for the option's check to refuse.
    """
    is_array = value.numel() > 1 if isinstance(value, Tensor) else _is_numpys(value) and value.ndim
    if longest and (is_array or is_sequence(value)) and len(value) <= longest[0]:
        return tuple(as_plain(item, longest[1:]) for item in value)
    return as_builtin(value)


def is_small(value: Any) -> bool:
    """Returns whether a value's lists are short and shallow enough to be walked."""
    level = [value]
    for _ in range(_DEEPEST):
        lists = list(filter(is_sequence, level))
        if not lists:
            return True
        if sum(map(len, lists)) > _LONGEST[0]:
            return False
        level = [item for one in lists for item in one]
    return False
