"""Helps an error message name the parameter or group that it is about."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager


@contextmanager
def error_context(name: str) -> Iterator[None]:
    """Says which parameter or group a `ValueError` is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def first_of(names: Sequence[str]) -> str:
    return f"{names[0]} and {len(names) - 1} more" if len(names) > 1 else names[0]
