"""Prints a rule's programs as Triton functions, which the kernels take as constants.

eager/rules.py is the specification.
"""

import functools
import linecache
import zlib
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from ..interface import GroupScalar, StepScalar
from ..rule import MOST_MOMENTS, Op, Program, Rule


# Plain float32 `sqrt` and `/` are approximate on a GPU, and the root flushes subnormals.
@triton.jit
def divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float64:
        return x / y
    else:
        return tl.div_rn(x, y)


@triton.jit
def root(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float64:
        return tl.sqrt(x)
    else:
        return tl.sqrt_rn(x)


@triton.jit
def power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """libdevice's pow does not run in the interpreter. In float64 this is exact enough."""
    x, y = base.to(tl.float64), exponent.to(tl.float64)
    size = tl.exp(y * tl.log(tl.abs(x)))
    signed = tl.where(tl.floor(y) != y, float("nan"), tl.where(tl.floor(y * 0.5) * 2 != y, -size, size))
    return tl.where((y == 0) | (x == 1), 1.0, tl.where(x < 0, signed, size)).to(base.dtype)


_CODE = {
    Op.ADD: "{0} + {1}",
    Op.SUB: "{0} - {1}",
    Op.MUL: "{0} * {1}",
    Op.DIV: "divide({0}, {1})",
    Op.POW: "power({0}, {1})",
    Op.MAX: "tl.where(({0} > {1}) | ({0} != {0}), {0}, {1})",
    Op.MIN: "tl.where(({0} < {1}) | ({0} != {0}), {0}, {1})",
    Op.LT: "({0} < {1}).to({0}.dtype)",
    Op.LE: "({0} <= {1}).to({0}.dtype)",
    Op.EQ: "({0} == {1}).to({0}.dtype)",
    Op.WHERE: "tl.where({0} != 0, {1}, {2})",
    Op.SQRT: "root({0})",
    Op.ABS: "tl.abs({0})",
    Op.SIGN: "tl.where({0} > 0, 1.0, tl.where({0} < 0, -1.0, 0.0)).to({0}.dtype)",
    Op.LOG: "tl.log({0})",
}


class _Printer:
    """This collects the lines of one function. Each value is a whole block, and has a name of its own."""

    def __init__(self, *parameters: str):
        self.lines = [f"def rule({', '.join(parameters)}):"]

    def assign(self, code: str) -> str:
        self.lines.append(f"v{len(self.lines)} = {code}")
        return f"v{len(self.lines) - 1}"

    def run(self, program: Program, inputs: Sequence[str]) -> list[str]:
        return program.run(
            lambda op, names: self.assign(_CODE[op].format(*names)), [*map(self.assign, inputs)]
        )

    def compiled(self) -> Any:
        source = "\n    ".join(self.lines) + "\n"
        name = f"<fused_optim rule {zlib.crc32(source.encode()):08x}>"
        linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name  # Triton reads it
        scope = {"__name__": __name__, "tl": tl, "divide": divide, "root": root, "power": power}
        exec(compile(source, name, "exec"), scope)
        return triton.jit(scope["rule"])


@functools.cache
def of_elements(rule: Rule) -> Any:
    """Returns the function that gives a block's direction and three moments, of which it may pass some on."""
    printer, moments = _Printer("grad", "moments", "coefficients"), range(MOST_MOMENTS)
    inputs = ["grad", *(f"moments[{n}]" for n in moments[: rule.moments])]
    inputs += [f"tl.broadcast_to(coefficients[{n}], grad.shape)" for n in range(rule.coefficients)]
    results = printer.run(rule.of_elements, inputs) + [f"moments[{n}]" for n in moments[rule.moments :]]
    printer.lines.append(f"return {', '.join(results)}")
    return printer.compiled()


@functools.cache
def of_options(rules: tuple[Rule, ...]) -> Any:
    """Returns the function that stores the coefficients of each parameter whose group has one of `rules`."""
    printer = _Printer("scalars", "step", "out", "inside")
    for rule in rules:
        is_its = printer.assign(f"inside & (tl.load(scalars + {GroupScalar.RULE:d}) == {rule.number})")
        inputs = ["step", *(f"tl.load(scalars + {len(GroupScalar) + n})" for n in range(rule.options))]
        inputs += [f"tl.full(step.shape, float('{constant!r}'), tl.float64)" for constant in rule.constants]
        for column, name in enumerate(printer.run(rule.of_options, inputs), len(StepScalar)):
            printer.lines.append(f"tl.store(out + {column}, {name}, {is_its})")
    return printer.compiled()
