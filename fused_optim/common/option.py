"""An option's one declaration, for the constructor, the step, the rules and the configs."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from .param_groups import Group
from .parse import Parser

_REQUIRED: Any = object()


def _unchecked(name: str, value: Any) -> Any:
    return value


class Option(NamedTuple):
    """A key of a parameter group, or an attribute of an optimizer.

    Attributes:
        check: Takes the name and a value, and returns the value to use or raises a `ValueError`.
        parse: Does the same for a value as a config has it. Without one, no rule can set the option.
        default: What a group without the key means. Without one, the key is required.
        is_omitted: Whether new groups go without the key while it has its default. That is for every
            option that a release lacked, since `dcp.load` fails on a key that its checkpoint lacks.
    """

    name: str
    check: Parser = _unchecked
    parse: Parser | None = None
    default: Any = _REQUIRED
    is_omitted: bool = False


def read_options(options: Iterable[Option], given: Mapping[str, Any]) -> dict[str, Any]:
    """Their checked values."""
    values = {}
    for name, check, _, default, _ in options:
        if (value := given.get(name, default)) is _REQUIRED:
            raise ValueError(f"the option {name!r} is missing.")
        values[name] = check(name, value)
    return values


def group_defaults(options: Iterable[Option], arguments: Mapping[str, Any]) -> Group:
    """An optimizer's `defaults`, from its constructor's arguments."""
    defaults = {}
    for name, check, _, default, is_omitted in options:
        value = arguments.get(name, default)
        if not is_omitted or (value := check(name, value)) != default:
            defaults[name] = value
    return defaults


def parsers_of(options: Iterable[Option]) -> dict[str, Parser]:
    return {option.name: option.parse for option in options if option.parse}
