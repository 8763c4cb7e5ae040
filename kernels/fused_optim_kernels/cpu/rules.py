"""Encodes a rule for the interpreter in csrc/rule.h."""

import ctypes
import functools
from collections import Counter
from typing import Any

from ..rule import Op, Program, Rule
from . import library

_BLEND = len(Op)  # ax + by, where a and b are coefficients. It is most of any rule, and saves two loops.
_Operation = tuple[int, tuple[int, ...]]


def _blended(program: Program, coefficients: range) -> dict[int, _Operation]:
    """Returns the operations, by the number of their result. Each blend has taken in its two products."""
    found: dict[int, _Operation] = dict(enumerate(program.operations, program.inputs))
    uses = Counter([*program.outputs, *(number for _, numbers in program.operations for number in numbers)])

    def scaled(number: int) -> list[int]:
        op, factors = found.get(number, (None, ()))
        factors = tuple(sorted(factors, key=lambda factor: factor not in coefficients))
        return list(factors) if op == Op.MUL and uses[number] == 1 and factors[0] in coefficients else []

    for number, (op, terms) in list(found.items()):
        if op == Op.ADD and all(map(scaled, terms)):
            found[number] = _BLEND, (*scaled(terms[0]), *scaled(terms[1]))
            del found[terms[0]], found[terms[1]]
    return found


def _array(kind: Any, values: Any) -> Any:
    return (kind * len(values))(*values)


def _encoded(program: Program, operations: dict[int, _Operation]) -> library.Program:
    """Gives each result a register. It takes one that no later operation reads, so that few are in use."""
    last_read = {n: number for number, (_, numbers) in operations.items() for n in numbers}
    register_of, free, count = {n: n for n in range(program.inputs)}, list[int](), program.inputs
    instructions = []
    for number, (op, numbers) in operations.items():
        done = {n for n in numbers if last_read[n] == number and n >= program.inputs} - {*program.outputs}
        free += map(register_of.__getitem__, done)
        register_of[number] = free.pop() if free else count
        count = max(count, register_of[number] + 1)
        instructions.append(
            library.Instruction(op, register_of[number], tuple(map(register_of.get, numbers)))
        )
    outputs = _array(ctypes.c_int32, [register_of[number] for number in program.outputs])
    return library.Program(
        _array(library.Instruction, instructions), outputs, len(instructions), len(outputs), count
    )


@functools.cache
def encoded(rule: Rule) -> library.Rule:
    of_options, of_elements = rule.of_options, rule.of_elements
    return library.Rule(
        _encoded(of_options, dict(enumerate(of_options.operations, of_options.inputs))),
        _encoded(of_elements, _blended(of_elements, range(1 + rule.moments, of_elements.inputs))),
        _array(ctypes.c_double, rule.constants),
        len(rule.constants),
        rule.options,
        rule.number,
    )


@functools.cache
def all_encoded(rules: tuple[Rule, ...]) -> Any:
    return _array(library.Rule, list(map(encoded, rules)))
