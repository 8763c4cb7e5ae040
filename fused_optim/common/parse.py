"""Reads values as people write them in configs and on command lines.

YAML reads `1e-4`, `None` and `(0.9, 0.95)` as strings, and config libraries have lists of their own. Each
reader takes an option's name and its value, and returns the clean value or raises a `ValueError`.
"""

import contextlib
import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from . import validate
from .validate import Scalar

Parser = Callable[[str, Any], Any]

_FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_DTYPES = {
    torch.bfloat16: ("bfloat16", "bf16"),
    torch.float16: ("float16", "fp16", "half"),
    torch.float32: ("float32", "fp32", "float"),
    torch.float64: ("float64", "fp64", "double"),
    torch.int8: ("int8",),
}
_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def is_none(value: object) -> bool:
    """Returns whether a value spells `None`. An empty string, often an unset shell variable, does not."""
    return value is None or (isinstance(value, str) and value.strip().lower() in ("none", "null"))


def optional(read: Parser) -> Parser:
    return lambda name, value: None if is_none(value) else read(name, value)


def as_number(value: Any) -> Any:
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return float(value)
    return value


def real(name: str, value: Any) -> float:
    """Parses a finite number of at least 0."""
    return float(validate.scalar(name, as_number(value)))


def scalar(name: str, value: Any) -> Scalar:
    """Parses a number as `real` does, but leaves a tensor as a tensor."""
    checked = validate.scalar(name, as_number(value))
    return value if isinstance(value, torch.Tensor) else checked


def fraction(name: str, value: Any) -> Scalar:
    return validate.scalar(name, scalar(name, value), below=1)


def positive(name: str, value: Any) -> float:
    return validate.positive(name, as_number(value))


def norm_limit(name: str, value: Any) -> float:
    return math.inf if as_number(value) == math.inf else real(name, value)


def integer(least: float) -> Parser:
    def read(name: str, value: Any) -> int:
        number = as_number(value)
        if isinstance(number, float) and number.is_integer():
            number = int(number)
        return validate.integer(name, number, least)

    return read


def flag(name: str, value: Any) -> bool:
    return validate.flag(name, _FLAGS.get(value.strip().lower(), value) if isinstance(value, str) else value)


def spelling(text: str) -> str:
    """Returns a name without the differences that do not count: case, spaces, and `-` for `_`."""
    return re.sub(r"[-_\s]+", "_", text.strip().lower())


def one_of(*choices: str | None) -> Parser:
    """Returns a parser of these choices, which ignores letter case and treats `-` and `_` alike."""
    by_spelling = {spelling(choice): choice for choice in choices if choice}

    def read(name: str, value: Any) -> Any:
        if isinstance(value, str):
            value = None if is_none(value) else by_spelling.get(spelling(value), value)
        return validate.choice(name, value, choices)

    return read


def dtype(name: str, value: Any, choices: Sequence[torch.dtype] = _FLOATS) -> torch.dtype:
    spelt = (
        str(validate.as_builtin(value) if validate.is_small(value) else "")
        .strip()
        .lower()
        .removeprefix("torch.")
    )
    for choice in choices:
        if spelt in _DTYPES[choice]:
            return choice
    *others, last = (_DTYPES[choice][0] for choice in choices)
    raise ValueError(f"{name} must be {', '.join(others)} or {last}, but is {validate.shown(value)}.")


def as_sequence(value: Any) -> Any:
    if isinstance(value, str) and "," in value:
        return [part.strip() for part in value.strip().strip("()[]").split(",") if part.strip()]
    return value


def betas(name: str, value: Any) -> tuple[Scalar, Scalar]:
    value = validate.as_plain(as_sequence(value))
    is_pair = validate.is_sequence(value) and len(value) == 2
    return validate.betas(name, tuple(map(as_number, value)) if is_pair else value)


def all_betas(name: str, value: Any) -> tuple[Scalar, ...]:
    """Parses AdEMAMix's three, or a pair."""
    value = validate.as_plain(as_sequence(value))
    if validate.is_sequence(value) and len(value) == 3:
        return (*betas(name, value[:2]), fraction(f"{name}[2]", value[2]))
    return betas(name, value)


def sizes(name: str, value: Any) -> int | tuple[int, ...]:
    value, read = validate.as_plain(as_sequence(value)), integer(least=1)
    if isinstance(value, tuple):
        return tuple(read(name, size) for size in value)
    return int(read(name, value))


def items(name: str, value: Any) -> list[Any]:
    """Parses a list. `None` is an empty one, and a lone item stands for a list of one."""
    if is_none(value):
        return []
    if isinstance(value, set | frozenset):
        raise ValueError(f"{name} must be a list, since a set has no order.")
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]


def fields(name: str, value: Any) -> dict[str, Any]:
    """Returns the items of a mapping, or the attributes of a dataclass, named tuple or namespace."""
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Sequence) and hasattr(value, "_asdict"):
        return dict(value._asdict())
    if hasattr(value, "__dict__") and not isinstance(value, Iterable):
        return dict(vars(value))
    raise ValueError(f"{name} must be a mapping, but is {validate.shown(value)}.")
