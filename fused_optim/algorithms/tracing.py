"""Traces an update rule in plain Python, with `torch.fx`, into the programs that the kernels run."""

import inspect
import numbers
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from fused_optim_kernels import rule as limits
from fused_optim_kernels.rule import Op, Program, Rule

from .expressions import OPERATIONS, Expression, Expressions, Unsupported

_TAKES = (
    "A rule can use arithmetic, powers, comparisons, sqrt, rsqrt, abs, sign, clamp, lerp, maximum, minimum "
    "and where."
)

_HINTS = dict.fromkeys(
    ("float", "to", "type_as", "dtype"), " Leave the cast out: a comparison counts as 0 or 1."
)
_HINTS |= dict.fromkeys(("zeros_like", "ones_like", "full_like"), " Write a plain number in its place.")


class _Proxy(fx.Proxy):
    """This stands in for a tensor or an option."""

    __array_ufunc__ = None  # so that a NumPy scalar on the left leaves the operation to it


class _Tracer(fx.Tracer):
    """This turns each operation into expressions as it is met, so that an error has the rule's line."""

    def __init__(self, expressions: Expressions):
        super().__init__()
        self._expressions, self._values = expressions, dict[fx.Node, Expression]()

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def proxy_of(self, value: Expression) -> fx.Proxy:
        node = self.graph.placeholder(f"input{len(self._values)}")
        self._values[node] = value
        return self.proxy(node)

    def value_of(self, given: Any) -> Expression:
        if isinstance(given, fx.Proxy | fx.Node):
            return self._values[given.node if isinstance(given, fx.Proxy) else given]
        if not isinstance(given, numbers.Real):
            raise Unsupported(f"it uses a {type(given).__name__} where a tensor or a number is needed.")
        return self._expressions.constant(given)

    def create_arg(self, given: Any) -> Any:
        if isinstance(given, Tensor) and given.ndim:
            raise Unsupported(
                "it reads a tensor that is not one of its arguments. Use only its arguments and plain "
                "numbers."
            )
        return (
            given.item()
            if isinstance(given, Tensor | numbers.Real) and hasattr(given, "item")
            else super().create_arg(given)
        )

    def create_node(
        self, kind: str, target: Any, args: Any, kwargs: Any, *more: Any, **named: Any
    ) -> fx.Node:
        node = super().create_node(kind, target, args, kwargs, *more, **named)
        if kind != "output":
            self._values[node] = self._translate(target, list(args), kwargs)
        return node

    def _translate(self, target: Any, args: list[Any], kwargs: Mapping[str, Any]) -> Expression:
        name = args[1] if target is getattr else getattr(target, "__name__", str(target))
        if target == "where":  # the method's own tensor is the first choice
            args[:2] = reversed(args[:2])
        is_reduction = name in ("max", "min") and not (len(args) == 2 and isinstance(args[1], fx.Node))
        if name not in OPERATIONS or target is getattr or is_reduction:
            hint = " Return the new value, and change nothing in place." if name[:-1] in OPERATIONS else ""
            raise Unsupported(f"it uses {name}. {_TAKES}{_HINTS.get(name, hint)}")
        function = OPERATIONS[name]
        try:
            call = inspect.signature(function).bind(*args, **kwargs)
        except TypeError as error:
            raise Unsupported(
                f"it calls {name} with arguments that a rule does not support: {error}."
            ) from None
        call.apply_defaults()
        return function(*(None if given is None else self.value_of(given) for given in call.args))

    def to_bool(self, proxy: fx.Proxy) -> bool:
        raise Unsupported(
            "it branches on a value (with if, and, or, min() or max()), but the same kernel must work for "
            "all values. Use torch.where, clamp, torch.minimum or torch.maximum."
        )

    def iter(self, proxy: fx.Proxy) -> Any:
        raise Unsupported(f"it iterates over a tensor or a number. {_TAKES}")


def trace(
    function: Callable[..., Any], name: str, moments: Sequence[str], options: Mapping[str, Any]
) -> Rule:
    """Returns a function's rule. `options` are its keyword arguments, whose defaults show their kinds."""
    expressions, results = Expressions(), list[Expression]()
    tracer = _Tracer(expressions)
    elements = [expressions.input(is_scalar=False) for _ in ("grad", *moments)]
    scalars = [step := expressions.input(is_scalar=True)]

    def stand_in(default: Any) -> Any:
        if isinstance(default, tuple):
            return tuple(map(stand_in, default))
        scalars.append(expressions.input(is_scalar=True, is_flag=isinstance(default, bool)))
        return tracer.proxy_of(scalars[-1])

    def call() -> None:
        keywords = {
            key: tracer.proxy_of(step) if key == "step" else stand_in(one) for key, one in options.items()
        }
        returned = function(*map(tracer.proxy_of, elements), **keywords)
        returned = returned if isinstance(returned, tuple | list) else [returned]
        if len(returned) != len(elements):
            wanted = ", ".join(["the direction", *(f"the new {moment}" for moment in moments)])
            raise Unsupported(f"it must return {wanted}, but returns {len(returned)} values.")
        results.extend(map(tracer.value_of, returned))

    try:
        tracer.trace(call)
    except Exception as error:
        cause = str(error) if isinstance(error, Unsupported) else f"it raised {error!r}. {_TAKES}"
        raise ValueError(f"{name} cannot be fused: {cause}{_place_of(error)}") from error
    return _checked(name, _split(expressions, scalars, elements, results))


def _place_of(error: Exception) -> str:
    """Returns the last line of the user's through which the error has passed."""
    ours = (__file__, inspect.getfile(Expression), str(Path(torch.__file__).parent / "_")[:-1])
    lines = [line for line in traceback.extract_tb(error.__traceback__) if not line.filename.startswith(ours)]
    return f"\n  {lines[-1].filename}, line {lines[-1].lineno}: {lines[-1].line}" if lines else ""


def _split(
    expressions: Expressions, scalars: list[Expression], elements: list[Expression], results: list[Expression]
) -> Rule:
    """Sets apart what is the same for all of a parameter's elements, and drops what no result needs."""
    needed = set(results)
    for one in reversed(expressions.made):
        needed.update(one.arguments if one in needed else ())
    used = [one for one in expressions.made if one in needed]
    read = [*results, *(argument for one in used if not one.is_scalar for argument in one.arguments)]
    coefficients = list(dict.fromkeys(one for one in read if one.is_scalar))
    constants = {one: one.constant for one in used if one.constant is not None}
    return Rule(
        tuple(constants.values()),
        _program([*scalars, *constants], [one for one in used if one.is_scalar], coefficients),
        _program([*elements, *coefficients], [one for one in used if not one.is_scalar], results),
    )


def _program(inputs: list[Expression], used: list[Expression], outputs: list[Expression]) -> Program:
    operations: dict[Expression, Op] = {one: one.op for one in used if one.op is not None}
    number_of = {one: number for number, one in enumerate([*inputs, *operations])}.__getitem__
    numbered = tuple((op, tuple(map(number_of, one.arguments))) for one, op in operations.items())
    return Program(len(inputs), numbered, tuple(map(number_of, outputs)))


def _checked(name: str, rule: Rule) -> Rule:
    for what, count, most in (
        ("moments", rule.moments, limits.MOST_MOMENTS),
        ("numbers in its options", rule.options, limits.MOST_OPTIONS),
        (
            "different scalar factors and terms in its tensor arithmetic",
            rule.coefficients,
            limits.MOST_COEFFICIENTS,
        ),
    ):
        if count > most:
            raise ValueError(
                f"{name} cannot be fused: it has {count} {what}, but the kernels support at most {most}."
            )
    return rule
