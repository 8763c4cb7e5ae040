"""Tries a traced rule on random gradients, for the faults that tracing cannot see."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fused_optim_kernels.eager import rules

from .traced import Definition

_STEPS, _ELEMENTS = 4, 256
_Step = tuple[int, list[Tensor], list[Tensor]]  # its count, the rule's tensors, and the traced results


def _defaults(definition: Definition) -> dict[str, Any]:
    return {name: 0.5 if default is None else default for name, default in definition.options}


def _steps(definition: Definition, options: Mapping[str, Any]) -> Iterator[_Step]:
    numbers = [number for one in options.values() for number in (one if isinstance(one, tuple) else [one])]
    rule, row = definition.rule, torch.tensor(numbers, dtype=torch.float64, device="cpu")
    grads = row.new_empty(_STEPS, _ELEMENTS).normal_(generator=torch.Generator().manual_seed(0))
    moments = [torch.zeros_like(grads[0])] * rule.moments
    for step, grad in enumerate(grads, 1):
        coefficients = rules.coefficients(rule, row.new_tensor(step), row)
        results = [
            one.expand_as(grad) for one in rule.of_elements.run(rules.apply, [grad, *moments, *coefficients])
        ]
        yield step, [grad, *moments], results
        moments = results[1:]


@functools.cache
def negative_moments(definition: Definition) -> set[str]:
    """Returns the moments that become negative in a few steps."""
    steps = _steps(definition, _defaults(definition))
    return {
        name for *_, results in steps for name, new in zip(definition.moments, results[1:]) if (new < 0).any()
    }


def _as_tensors(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_as_tensors, value))
    return torch.tensor(value, dtype=torch.bool if isinstance(value, bool) else torch.float64, device="cpu")


def _called(function: Callable[..., Any], tensors: list[Tensor], keywords: Mapping[str, Any]) -> list[Any]:
    """Calls the rule with Python's numbers, or if it has used their tensor methods, with tensors."""
    try:
        found = function(*map(Tensor.clone, tensors), **keywords)
    except (AttributeError, TypeError, ArithmeticError, ValueError):
        found = function(
            *map(Tensor.clone, tensors), **{key: _as_tensors(one) for key, one in keywords.items()}
        )
    return list(found) if isinstance(found, tuple | list) else [found]


def check_faithful(function: Callable[..., Any], definition: Definition) -> None:
    """Raises if the function gives other results than its trace. Each flag is tried both ways."""
    defaults = _defaults(definition)
    flipped = [defaults | {name: not value} for name, value in defaults.items() if isinstance(value, bool)]
    for options in (defaults, *flipped):
        for step, tensors, traced in _steps(definition, options):
            called = _called(function, tensors, options | ({"step": step} if definition.has_step else {}))
            for name, ours, theirs in zip(("direction", *definition.moments), traced, called):
                is_close = torch.isclose(ours, torch.as_tensor(theirs).to(ours), 1e-4, 1e-7, equal_nan=True)
                if is_close.sum() < 0.98 * _ELEMENTS:  # rounding may tip a comparison
                    raise ValueError(
                        f"{definition.name} cannot be fused: it computes a different {name} on real tensors "
                        "than when it is traced. A rule cannot test an argument with `is` or isinstance, use "
                        "+= or *= on a tensor that another variable also refers to, draw random numbers, or "
                        "keep state."
                    )
