"""Provides and checks the coefficients of each Newton-Schulz step."""

import functools
import math
import re
from typing import Any

import torch

from fused_optim_kernels import restarts
from fused_optim_kernels.introspection import warn
from fused_optim_kernels.restarts import Polynomial

from ..common import parse, validate

PRESETS = ("polar_express", "degree9", "deepseek_v4")

DEFAULT: Polynomial = (3.4445, -4.7750, 2.0315)
"""These are Keller Jordan's coefficients, which are the same for every step."""

# Amsel, Persson, Musco and Gower, "The Polar Express", arXiv 2505.16932.
_POLAR_EXPRESS = (
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
)
_CLASSICAL: Polynomial = (1.875, -1.25, 0.375)
# Rounding can push a singular value past the range that a step was fitted to. The margin is the same
# in every dtype, so that backends agree.
_SAFETY = 1.05

# They flatten the spectrum as far as five default steps do, once X has been divided by √‖XXᵀ‖.
_DEGREE_9 = (
    (14.42498, -132.0339, 418.8313, -515.3876, 215.0192),
    (6.668484, -15.52774, 12.63268, -3.994021, 0.4284265),
    (4.224816, -8.647057, 7.524504, -2.680527, 0.3309248),
)

# Eight steps bring the singular values near 1, and two settle them there.
_DEEPSEEK_V4 = (DEFAULT,) * 8 + ((2.0, -1.5, 0.5),) * 2


def schedule(coefficients: Any, count: int) -> tuple[Polynomial, ...]:
    """Returns each step's polynomial, from one triple, a triple for each step, or a preset's name."""
    coefficients = validate.as_plain(coefficients)
    if isinstance(coefficients, str):
        return _preset(validate.choice("a named ns_coefficients", coefficients, PRESETS), count)
    if validate.is_sequence(coefficients) and coefficients and validate.is_sequence(coefficients[0]):
        if len(coefficients) != count:
            raise ValueError(
                f"ns_coefficients has {len(coefficients)} triples, but ns_steps is {count}. Give one triple "
                "for each step, or a single triple for all steps."
            )
        return _stable(tuple(map(_triple, coefficients)))
    return _stable((_triple(coefficients),) * count)


def _preset(name: str, count: int) -> tuple[Polynomial, ...]:
    if name == "polar_express":
        return (restarts.with_safety(_POLAR_EXPRESS, _SAFETY) + (_CLASSICAL,) * count)[:count]
    steps = _DEGREE_9 if name == "degree9" else _DEEPSEEK_V4
    if count != len(steps):
        raise ValueError(
            f"ns_coefficients={name!r} has {len(steps)} steps, but ns_steps is {count}. Pass "
            f"ns_steps={len(steps)}."
        )
    return steps


@functools.lru_cache(maxsize=256)
def _stable(steps: tuple[Polynomial, ...]) -> tuple[Polynomial, ...]:
    for number, peak in enumerate(restarts.exact_peaks(steps), 1):
        if peak > restarts.DIVERGED:
            raise ValueError(
                f"ns_coefficients diverge, even in float64: step {number}, {steps[number - 1]}, can take a "
                f"singular value to {peak:.3g}, and the limit is {restarts.DIVERGED:g}. "
                "A step (a, b, c) maps x to ax + bx³ + cx⁵, and x starts anywhere in [0, 1]."
            )
    return steps


@functools.lru_cache(maxsize=256)  # so that the warning comes once
def bounded_in(dtype: torch.dtype, steps: tuple[Polynomial, ...]) -> tuple[Polynomial, ...]:
    """Returns the steps, with a safety factor if this dtype's rounding could make them diverge."""
    safety = restarts.least_safety(steps, torch.finfo(dtype).eps)
    # R would underflow, and the step that scales X back up would overflow.
    vanishes = dtype == torch.float16 and any(0 < peak < 2**-8 for peak in restarts.exact_peaks(steps)[:-1])
    if safety is None or vanishes:
        raise ValueError(
            f"ns_coefficients diverge because of rounding errors in {dtype}. Pass a more precise ns_dtype."
        )
    if safety != 1:
        warn(
            f"Rounding errors in {dtype} could make these ns_coefficients diverge, so each Newton-Schulz "
            f"step divides its input by {safety}. A more precise ns_dtype needs a smaller safety factor, or "
            "none."
        )
    return restarts.with_safety(steps, safety)


def _triple(value: Any) -> Polynomial:
    if validate.is_sequence(value) and len(value) == 3:
        numbers = (one.item() if isinstance(one, torch.Tensor) and not one.ndim else one for one in value)
        a, b, c = (validate.real("each of ns_coefficients", number) for number in numbers)
        if math.isfinite(a + b + c):
            return a, b, c
    raise ValueError(
        f"ns_coefficients must be three finite numbers (a, b, c), but is {validate.shown(value)}."
    )


def parse_coefficients(name: str, value: Any) -> Any:
    """Parses a preset's name, one triple or several triples, as a config writes them."""
    triples = re.findall(r"[(\[]([^()\[\]]*)[)\]]", value) if isinstance(value, str) else []
    value = triples if len(triples) > 1 else parse.as_sequence(value)
    if isinstance(value, str):
        return parse.one_of(*PRESETS)(name, value)

    def nested(item: Any, depth: int) -> Any:
        item = parse.as_sequence(item)
        if depth and validate.is_sequence(item) and validate.is_small(item):
            return tuple(nested(part, depth - 1) for part in item)
        return validate.real(name, parse.as_number(item))

    return nested(validate.as_plain(value), depth=2)
