"""Spells out each of torch's operations that a rule may use, in the few that the kernels have."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fused_optim_kernels.rule import MOST_OPERATIONS, Op

_COMPARISONS = (Op.LT, Op.LE, Op.EQ)


class Unsupported(Exception):
    """This says what a rule does that the kernels cannot."""


@dataclass(eq=False)
class Expression:
    """An Expression is an input, a constant, or an operation on earlier ones."""

    owner: "Expressions"
    is_scalar: bool  # it is the same for all of a parameter's elements
    is_flag: bool = False  # it would be a bool in torch
    constant: float | None = None
    op: Op | None = None
    arguments: "tuple[Expression, ...]" = ()


class Expressions:
    """This makes one rule's expressions, each only once."""

    def __init__(self) -> None:
        self.made: list[Expression] = []
        self._known: dict[object, Expression] = {}

    def input(self, *, is_scalar: bool, is_flag: bool = False) -> Expression:
        return self._add(object(), Expression(self, is_scalar, is_flag))

    def constant(self, value: Any) -> Expression:
        return self._add(repr(value), Expression(self, True, isinstance(value, bool), float(value)))

    def operation(self, op: Op, arguments: tuple[Expression, ...], is_flag: bool) -> Expression:
        is_scalar = all(one.is_scalar for one in arguments)
        return self._add((op, arguments), Expression(self, is_scalar, is_flag, None, op, arguments))

    def _add(self, key: object, expression: Expression) -> Expression:
        if key not in self._known:
            if len(self.made) >= MOST_OPERATIONS:
                raise Unsupported(
                    f"it computes more than {MOST_OPERATIONS} intermediate values. Simplify the rule."
                )
            self.made.append(self._known.setdefault(key, expression))
        return self._known[key]


def _apply(op: Op, *given: Expression | float) -> Expression:
    owner = next(one.owner for one in given if isinstance(one, Expression))
    arguments = tuple(one if isinstance(one, Expression) else owner.constant(one) for one in given)
    are_flags = all(one.is_flag for one in arguments[op == Op.WHERE :])
    if are_flags and op in (Op.ADD, Op.SUB):  # where torch has `or`, or raises
        raise Unsupported("it adds or subtracts two comparisons. Use |, or multiply one by 1.0 first.")
    is_flag = op in _COMPARISONS or (are_flags and op in (Op.MUL, Op.MAX, Op.MIN, Op.WHERE))
    return owner.operation(op, arguments, is_flag)


def _binary(op: Op) -> Callable[..., Expression]:
    return lambda input, other: _apply(op, input, other)


def _times(factor: Expression, value: Expression) -> Expression:
    return value if factor.constant == 1 else _apply(Op.MUL, factor, value)


def _flag(value: Expression) -> Expression:
    if not value.is_flag:
        raise Unsupported(
            "the operands of &, | and ~, and the condition of where, must be comparisons, or options that "
            "are True or False."
        )
    return value


def _not(input: Expression) -> Expression:
    return _apply(Op.EQ, _flag(input), 0)


def _power(input: Expression, exponent: Expression) -> Expression:
    """Spells out the usual powers, which are then exact and far faster."""
    if exponent.constant not in (-2, -1, -0.5, 0.5, 1, 2, 3, 4):
        return _apply(Op.POW, input, exponent)
    size = abs(exponent.constant)
    found = _apply(Op.SQRT, input) if size == 0.5 else input
    for _ in range(int(size) - 1):
        found = _apply(Op.MUL, found, input)
    return found if exponent.constant > 0 else _apply(Op.DIV, 1, found)


def _clamp(input: Expression, min: Expression | None = None, max: Expression | None = None) -> Expression:
    input = input if min is None else _apply(Op.MAX, input, min)
    return input if max is None else _apply(Op.MIN, input, max)


def _log(input: Expression) -> Expression:
    if not input.is_scalar:
        raise Unsupported(
            "it uses log on a tensor. A rule can take the log only of an option or of the step."
        )
    return _apply(Op.LOG, input)


# fmt: off
_BY_NAMES: dict[str, Callable[..., Expression]] = {
    "add": lambda input, other, alpha=1: _apply(Op.ADD, input, _times(alpha, other)),
    "sub subtract": lambda input, other, alpha=1: _apply(Op.SUB, input, _times(alpha, other)),
    "mul multiply": _binary(Op.MUL),
    "truediv div divide true_divide": _binary(Op.DIV),
    "addcmul": lambda input, tensor1, tensor2, value=1:
        _apply(Op.ADD, input, _apply(Op.MUL, _times(value, tensor1), tensor2)),
    "addcdiv": lambda input, tensor1, tensor2, value=1:
        _apply(Op.ADD, input, _apply(Op.DIV, _times(value, tensor1), tensor2)),
    "neg negative": lambda input: _apply(Op.MUL, -1, input),
    "pos": lambda input: input,
    "reciprocal": lambda input: _apply(Op.DIV, 1, input),
    "pow": _power,
    "square": lambda input: _apply(Op.MUL, input, input),
    "sqrt": lambda input: _apply(Op.SQRT, input),
    "rsqrt": lambda input: _apply(Op.DIV, 1, _apply(Op.SQRT, input)),
    "log": _log,
    "abs absolute": lambda input: _apply(Op.ABS, input),
    "sign sgn": lambda input: _apply(Op.SIGN, input),
    "clamp clip": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min=min),
    "clamp_max": lambda input, max: _clamp(input, max=max),
    "lerp": lambda input, end, weight:
        _apply(Op.ADD, _apply(Op.MUL, _apply(Op.SUB, 1, weight), input), _apply(Op.MUL, weight, end)),
    "maximum max": _binary(Op.MAX),
    "minimum min": _binary(Op.MIN),
    "lt less": _binary(Op.LT),
    "le": _binary(Op.LE),
    "gt greater": lambda input, other: _apply(Op.LT, other, input),
    "ge": lambda input, other: _apply(Op.LE, other, input),
    "eq": _binary(Op.EQ),
    "ne": lambda input, other: _not(_apply(Op.EQ, input, other)),
    "and_ logical_and": lambda input, other: _apply(Op.MIN, _flag(input), _flag(other)),
    "or_ logical_or": lambda input, other: _apply(Op.MAX, _flag(input), _flag(other)),
    "invert logical_not": _not,
    "where": lambda condition, input, other: _apply(Op.WHERE, _flag(condition), input, other),
}
# fmt: on
OPERATIONS = {name: function for names, function in _BY_NAMES.items() for name in names.split()}
"""These are by their names in torch and in `operator`, and have torch's names for their arguments."""
