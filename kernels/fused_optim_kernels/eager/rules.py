"""Runs a rule's programs in torch. It is the specification of their operations."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..rule import Op, Rule

_FUNCTIONS: dict[Op, Callable[..., Tensor]] = {
    Op.ADD: torch.add,
    Op.SUB: torch.sub,
    Op.MUL: torch.mul,
    Op.DIV: torch.div,
    Op.POW: torch.pow,
    Op.MAX: torch.maximum,
    Op.MIN: torch.minimum,
    Op.LT: torch.lt,
    Op.LE: torch.le,
    Op.EQ: torch.eq,
    Op.WHERE: lambda condition, first, second: torch.where(condition != 0, first, second),
    Op.SQRT: torch.sqrt,
    Op.ABS: torch.abs,
    Op.SIGN: torch.sign,
    Op.LOG: torch.log,
}


def apply(op: Op, arguments: list[Tensor]) -> Tensor:
    return _FUNCTIONS[op](*arguments).to(arguments[0].dtype)


def coefficients(rule: Rule, step: Tensor, options: Tensor) -> list[Tensor]:
    """Returns each coefficient, with a value for each of `step` and each row of `options`."""
    constants = [torch.full_like(step, constant) for constant in rule.constants]
    return rule.of_options.run(apply, [step, *options.unbind(-1)[: rule.options], *constants])
