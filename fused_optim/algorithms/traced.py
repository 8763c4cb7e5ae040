"""Makes an algorithm from an update rule in plain Python, whose signature names its state and options."""

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from fused_optim_kernels import int8_formats
from fused_optim_kernels.interface import MOMENTS, Backend, Pass
from fused_optim_kernels.rule import Op, Program, Rule
from fused_optim_kernels.table import Formats, Segment

from ..common import parse, validate
from ..common.option import FLAG, Kind, Option
from ..types import Group, Scalar
from . import hyperball
from .base import WITHOUT_EPS, Algorithm, GroupScalars, Launches
from .elementwise import BALL_OPTIONS, ElementwiseAlgorithm
from .slots import AVERAGE, StateSlot
from .tracing import trace

_KEYS_OF_ANY_ENTRY = ("step", "master_param", AVERAGE.key, hyperball.RADIUS.key)


class Definition(NamedTuple):
    """This is all that was read from a rule's function. A pickle holds it, and so needs no function."""

    name: str
    moments: tuple[str, ...]
    nonnegative: tuple[str, ...]
    options: tuple[tuple[str, Any], ...]  # each with its default, which is `None` if it must be given
    has_step: bool
    rule: Rule

    def to_plain(self) -> dict[str, Any]:
        def plain(program: Program) -> tuple[Any, ...]:
            return program.inputs, tuple((op.name, on) for op, on in program.operations), program.outputs

        rule = self.rule
        return self._asdict() | {"rule": (rule.constants, plain(rule.of_options), plain(rule.of_elements))}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "Definition":
        constants, *programs = plain["rule"]
        programs = [Program(n, tuple((Op[op], on) for op, on in ops), out) for n, ops, out in programs]
        return cls(**{**plain, "rule": Rule(constants, *programs)})

    @classmethod
    def of(cls, function: Callable[..., Any], nonnegative: str | Iterable[str] = ()) -> "Definition":
        if not callable(function) or isinstance(function, type):
            raise TypeError(f"rule must be a function, but is {validate.shown(function)}.")
        name = getattr(getattr(function, "func", function), "__name__", type(function).__name__).strip("<>")
        moments, options = _read_signature(function, name)
        nonnegative = [nonnegative] if isinstance(nonnegative, str) else list(nonnegative)
        validate.known_keys(
            f"a moment of {name}, which each name in nonnegative must be", nonnegative, moments
        )
        rule, has_step = trace(function, name, moments, options), options.pop("step", ()) != ()
        unsigned = tuple(filter(nonnegative.__contains__, moments))
        return cls(name, moments, unsigned, tuple(options.items()), has_step, rule)


def _read_signature(function: Callable[..., Any], name: str) -> tuple[tuple[str, ...], dict[str, Any]]:
    """Returns the moments' names, and the keyword arguments with their defaults."""
    tensors, options = [], {}
    for one in inspect.signature(function).parameters.values():
        if one.kind == one.KEYWORD_ONLY:
            is_given = one.default is one.empty or one.name == "step"
            options[one.name] = None if is_given else _default(f"{name}'s {one.name}", one.default)
        elif one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            raise ValueError(f"{name} has {one}, but a rule must name each of its moments and options.")
        elif one.default is not one.empty or one.name == "step":
            raise ValueError(f"{name} has {one} among its moments. Write * before the first option.")
        else:
            tensors.append(one.name)
    if not tensors:
        raise ValueError(f"{name} must take the gradient as its first argument.")
    for moment in tensors[1:]:
        if moment in _KEYS_OF_ANY_ENTRY or moment.removesuffix("_scales") in set(tensors) - {moment}:
            raise ValueError(
                f"{name} has a moment {moment}, but the optimizer's state already uses that key. Rename the "
                "moment."
            )
        if moment in ("param", "p", "weight"):
            raise ValueError(
                f"{name} has an argument {moment}, but a rule cannot read the weight. The argument would be "
                "a moment that starts at zero. Remove or rename it."
            )
    return tuple(tensors[1:]), options


def _default(name: str, value: Any) -> Any:
    value = validate.as_plain(value)
    if isinstance(value, tuple) and value:
        return tuple(validate.real(f"each of {name}", item) for item in value)
    return value if isinstance(value, bool) else validate.real(f"the default of {name}", value)


def _number(name: str, value: Any) -> Scalar:
    """Checks for a number of either sign, or for a tensor of one."""
    if isinstance(value, Tensor) and not (value.is_cpu and value.numel() == 1):
        return validate.scalar(name, value)
    number = validate.real(name, value.item() if isinstance(value, Tensor) else value)
    if math.isnan(number):
        raise ValueError(f"{name} must be a number, but is {number}.")
    return number


def _parse_number(name: str, value: Any) -> Any:
    checked = _number(name, parse.as_number(value))
    return value if isinstance(value, Tensor) else checked


NUMBER = Kind(_number, _parse_number)


def tuple_of(count: int, kind: Kind) -> Kind:
    def read(each: Any, name: str, value: Any) -> tuple[Any, ...]:
        value = validate.as_plain(value)
        if not validate.is_sequence(value) or len(value) != count:
            raise ValueError(f"{name} must be {count} numbers, but is {validate.shown(value)}.")
        return tuple(each(f"{name}[{index}]", item) for index, item in enumerate(value))

    return Kind(
        functools.partial(read, kind.check),
        lambda name, value: read(kind.parse, name, parse.as_sequence(value)),
    )


@dataclass(frozen=True)
class TracedAlgorithm(ElementwiseAlgorithm):
    """A TracedAlgorithm is one pass of its rule. Its groups carry its name, as `algorithm`."""

    DEFINITION: ClassVar[Definition]
    OWN_OPTIONS: ClassVar[tuple[Option, ...]]
    RULE: ClassVar[Rule]
    SAVED_MARK = "algorithm"

    def __repr__(self) -> str:  # which ranks compare
        return f"{self.NAME}({self.RULE}, {self.ball_view})"

    @classmethod
    def from_options(cls, given: Group) -> tuple[Algorithm, GroupScalars]:
        values = [given[option.name] for option in cls.OWN_OPTIONS]
        numbers = (number for value in values for number in (value if isinstance(value, tuple) else [value]))
        algorithm = cls(cls.ball_view_of(given), slots=cls.slots_for(given))
        return algorithm, GroupScalars.for_rule(given, cls.RULE, numbers)

    @classmethod
    def own_defaults(cls) -> Group:
        return {name: default for name, default in cls.DEFINITION.options if default is not None}

    def divide(self, whole: Segment, formats: Formats, backend: Backend) -> Launches:
        return [(Pass.SUM_SQUARES if self.ball_view else self.RULE, whole)]


def algorithm_for(definition: Definition, kinds: Mapping[str, Kind] | None = None) -> type[TracedAlgorithm]:
    """Returns a new algorithm. An option that is not in `kinds` takes any values of its default's form."""
    own = []
    for name, default in definition.options:
        kind = tuple_of(len(default), NUMBER) if isinstance(default, tuple) else NUMBER
        option = Option(name, *(kinds or {}).get(name, FLAG if isinstance(default, bool) else kind))
        own.append(option if default is None else option._replace(default=default))
    signed, unsigned = int8_formats.ADAM_FIRST, int8_formats.ADAM_SECOND
    moments = (
        StateSlot(
            key, operand, unsigned if key in definition.nonnegative else signed, None, definition.has_step
        )
        for key, operand in zip(definition.moments, MOMENTS)
    )
    attributes = {"NAME": definition.name, "DEFINITION": definition, "RULE": definition.rule}
    attributes.update(OWN_OPTIONS=tuple(own), OPTIONS=(*WITHOUT_EPS, *own, *BALL_OPTIONS))
    attributes.update(STATE=(*moments, hyperball.RADIUS, AVERAGE))
    return type(definition.name, (TracedAlgorithm,), attributes)


users_algorithm = functools.cache(algorithm_for)
"""This gives equal definitions one algorithm, so that a copy of an optimizer has its original's."""
