"""An option is declared once, as a field of a `TypedDict`, with its type, check, default and doc.

    class StepOptions(TypedDict, total=False):
        track_norms: Annotated[bool, option(FLAG, "If true, each step measures the norms.", False)]

A type checker reads the field through `**options: Unpack[StepOptions]`. The constructors, the step, the
rules, the configs and the reference read it through `declared`.
"""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from textwrap import TextWrapper
from typing import Any, NamedTuple, TypeVar, get_args, get_type_hints

from . import parse, validate
from .param_groups import Group
from .parse import Parser

T = TypeVar("T")

_REQUIRED: Any = inspect.Parameter.empty
_ARGUMENT_WRAPPER = TextWrapper(
    100, initial_indent=" " * 4, subsequent_indent=" " * 8, break_on_hyphens=False
)


class Kind(NamedTuple):
    """A kind of value has two readers. Each takes a name and a value, and returns that or raises."""

    check: Parser  # for a value from Python
    parse: Parser | None  # for one from a config, which may be text. Without it, no rule can set the option.

    def or_none(self) -> "Kind":
        return Kind(validate.optional(self.check), self.parse and parse.optional(self.parse))


def integer(least: int, below: float = math.inf) -> Kind:
    return Kind(partial(validate.integer, least=least, below=below), parse.integer(least))


def one_of(literal: Any) -> Kind:
    """Returns the kind whose values are those of a `Literal`, or `None`."""
    choices = (None, *get_args(literal))
    return Kind(partial(validate.choice, choices=choices), parse.one_of(*choices))


ANY = Kind(lambda name, value: value, None)
FLAG = Kind(validate.flag, parse.flag)
SCALAR = Kind(validate.scalar, parse.scalar)
RATE = Kind(validate.rate, parse.scalar)
BETAS = Kind(validate.betas, parse.betas)


class Option(NamedTuple):
    """This is one declared option: a key of a parameter group, or a setting of the whole optimizer.

    Attributes:
        is_omitted: Whether new groups go without the key while it has its default. Every group option that a
            release lacked needs this, since `dcp.load` fails on a key that its checkpoint lacks.
        is_saved: Whether a checkpoint keeps this setting. If so, `None` leaves it unset, for a load to fill.
        is_fixed: Whether only the constructor can set this setting.
    """

    name: str
    check: Parser = ANY.check
    parse: Parser | None = None
    default: Any = _REQUIRED
    doc: str = ""
    is_omitted: bool = False
    is_saved: bool = False
    is_fixed: bool = False


def option(kind: Kind, doc: str, default: Any = _REQUIRED, **flags: bool) -> Option:
    """Declares an option. One without a default has it from each entry point's preset."""
    return Option("", kind.check, kind.parse, default, doc, **flags)


@cache
def declared(*fields: type) -> dict[str, Option]:
    """Returns the options that these `TypedDict`s declare, by name."""
    hints = (item for one in fields for item in get_type_hints(one, include_extras=True).items())
    return {name: hint.__metadata__[0]._replace(name=name) for name, hint in hints}


def read_options(options: Iterable[Option], given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the checked value of each option."""
    values = {}
    for one in options:
        if (value := given.get(one.name, one.default)) is _REQUIRED:
            raise ValueError(f"the option {one.name!r} is missing.")
        values[one.name] = one.check(one.name, value)
    return values


def group_defaults(options: Iterable[Option], arguments: Mapping[str, Any]) -> Group:
    """Returns an optimizer's `defaults`, from its constructor's arguments."""
    defaults = {}
    for one in options:
        value = arguments.get(one.name, one.default)
        if not one.is_omitted or (value := one.check(one.name, value)) != one.default:
            defaults[one.name] = validate.as_plain(value)
    return defaults


def parsers_of(options: Iterable[Option]) -> dict[str, Parser]:
    return {one.name: one.parse for one in options if one.parse}


def keyword_defaults(fields: type, preset: Any) -> dict[str, Any]:
    """Returns the default of each of a `TypedDict`'s options, as a signature shows it."""
    options = declared(fields).values()
    return {one.name: getattr(preset, one.name, None if one.is_saved else one.default) for one in options}


def with_defaults(caller: str, given: Mapping[str, Any], fields: type, preset: Any) -> dict[str, Any]:
    """Returns all the keyword options of a call. An unknown one is a `TypeError`, as Python's own."""
    defaults = keyword_defaults(fields, preset)
    for key in given:
        if key not in defaults:
            raise TypeError(f"{caller} has no argument {key!r}.{validate.suggestion(key, defaults)}")
    return defaults | dict(given)


def spelt_out(fields: type, preset: Any, others: Mapping[str, Option], like: Any = None) -> Callable[[T], T]:
    """Decorates a class or a function, so that its signature and docstring show each of its `**options`.

    `others` declares its named arguments. Arguments that the callable `like` has come first, in its order.
    The docstring must end with its `Args:` section, or with that and then `Examples:`.
    """

    def decorate(target: Any) -> Any:
        function: Any = target.__init__ if inspect.isclass(target) else target
        signature, types = inspect.signature(function), get_type_hints(fields)
        parameters = list(signature.parameters.values())[:-1] + [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=types[name])
            for name, default in keyword_defaults(fields, preset).items()
        ]
        places = {name: place for place, name in enumerate(inspect.signature(like or function).parameters)}
        keywords = [one for one in parameters if one.kind == one.KEYWORD_ONLY]
        parameters[-len(keywords) :] = sorted(keywords, key=lambda one: places.get(one.name, math.inf))
        function.__signature__ = signature.replace(parameters=parameters)

        doc, heading, examples = inspect.cleandoc(target.__doc__ or "").partition("\n\nExamples:")
        options = {**others, **declared(fields)}
        for name in [one.name for one in parameters if one.name in options]:
            if f"    {name}: " not in doc:
                doc += "\n" + _ARGUMENT_WRAPPER.fill(f"{name}: {options[name].doc}")
        target.__doc__ = doc + heading + examples
        return target

    return decorate
