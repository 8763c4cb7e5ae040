"""Derives from its coefficients where a Newton-Schulz schedule must restart to stay bounded.

Each step maps every singular value σ to σ·f(σ²), so a model of one number shows what rounding can do: it
gives each stored matrix the worst error of its dtype, and follows the largest singular value that results.
A run is a stretch of steps that takes σ² from R alone. The longer it is, the more R's error is magnified.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from operator import le

Polynomial = tuple[float, ...]
"""A Polynomial is the coefficients of x, x³ and x⁵, and in a step of degree 9 also of x⁷ and x⁹."""

Run = tuple[Polynomial, ...]

DIVERGED = 4.0
"""No schedule may take a singular value past this. At 8, R would overflow float16."""

# The model's worst case over exact arithmetic's, at any step. Real errors are far from all being the worst:
# searches find about a third of what it allows, up to here, and all of it from 1.214.
_OVERSHOOT = 1.21
_SAFETY_FACTORS = (1.0, 1.00001, 1.0001, 1.001, 1.002, 1.005, 1.01, 1.02, 1.05, 1.1, 1.2)
_LINEAR = [index / 64 for index in range(65)]
_GEOMETRIC = [2 ** (-index / 16) for index in range(193)]  # a run's first peak is at about 1 / its growth


def completed_square(step: Polynomial) -> tuple[float, float, float, float]:
    """Returns the (p, h, v, k) for which a step of degree 9 is f(r) = a + e(r² + pr + h)² + vr + k."""
    _, b, c, d, e = step
    p = d / (2 * e)
    h = (c - e * p * p) / (2 * e)
    return p, h, b - 2 * e * h * p, -e * h * h


def exact_peaks(steps: Sequence[Polynomial]) -> list[float]:
    """Returns, after each step, the most that exact arithmetic makes of a singular value in [0, 1]."""
    return list(_peaks(steps, 1.0, 0.0))


def with_safety(steps: Run, safety: float) -> Run:
    """Returns steps that each divide their input by `safety`."""
    return tuple(tuple(c / safety ** (2 * i + 1) for i, c in enumerate(step)) for step in steps)


@functools.lru_cache(maxsize=256)
def least_safety(steps: Run, eps: float) -> float | None:
    """Returns the least safety factor that keeps single steps bounded at this machine epsilon, if any does.

    It is 1 unless a step's peak lies so near the next one's edge that rounding can push it over.
    """
    limits = _limits(steps)
    for safety in _SAFETY_FACTORS:
        if all(map(le, _peaks(with_safety(steps, safety), 1.0, eps / 2), limits)):
            return safety
    return None


def _limits(steps: Run) -> list[float]:
    return [_OVERSHOOT * peak for peak in exact_peaks(steps)]


@functools.lru_cache(maxsize=256)
def longest_runs(steps: Run, eps: float, most_steps: float = math.inf) -> tuple[Run, ...]:
    """Divides steps that are bounded singly into the longest runs that stay bounded."""
    plain, limits = list(_peaks(steps, 1.0, eps / 2)), _limits(steps)
    # Q's largest eigenvalue is the product of the steps' slopes at 0, and multiplies its rounding error.
    most_growth = min(512, 0.05 / eps)

    def is_safe(peak: float, last: int) -> bool:
        """Returns whether single steps can finish the schedule, once step `last` has left this peak."""
        later = itertools.chain([peak], _peaks(steps[last + 1 :], peak, eps / 2))
        for index, found in enumerate(later, last):
            if found > limits[index]:
                return False
            if found <= plain[index] * (1 + eps / 100):
                break  # the run has left no trace
        return True

    runs, start, top = [], 0, 1.0
    while start < len(steps):
        end, peak = start + 1, _step_peak(steps[start], top, eps / 2)
        while end < min(len(steps), start + most_steps):
            if math.prod(abs(step[0]) for step in steps[start : end + 1]) > most_growth:
                break
            # Mirroring adds errors that the model lacks. They can compound only if more steps follow.
            longer = _run_peak(steps[start : end + 1], top, eps / 2 if end + 1 == len(steps) else eps)
            if not is_safe(longer, end):
                break
            end, peak = end + 1, longer
        runs.append(steps[start:end])
        start, top = end, peak
    return tuple(runs)


def _factor(step: Polynomial, square: float) -> float:
    total = 0.0
    for coefficient in reversed(step):
        total = total * square + coefficient
    return total


def _peaks(steps: Sequence[Polynomial], top: float, error: float) -> Iterator[float]:
    for step in steps:
        top = _step_peak(step, top, error)
        yield top


def _factor_error(step: Polynomial, top: float, error: float) -> float:
    """Returns the error from storing Z, and in degree 9 from storing the matrix that is squared."""
    squares = [(top * x) ** 2 for x in _LINEAR[::4]]
    size = max(abs(_factor(step, r) - step[0]) for r in squares)
    if len(step) == 5:
        p, h, _, _ = completed_square(step)
        size += abs(step[4]) * max((r * r + p * r + h) ** 2 for r in squares)
    return error * size


@functools.lru_cache(maxsize=4096)
def _step_peak(step: Polynomial, top: float, error: float) -> float:
    """Returns the most that one step makes of a singular value in [0, top], at this relative error."""
    if top > _OVERSHOOT * DIVERGED:
        return math.inf
    in_r, in_factor = error * top * top, _factor_error(step, top, error)

    def reached(x: float) -> float:
        return x * (max(abs(_factor(step, x * x - in_r)), abs(_factor(step, x * x + in_r))) + in_factor)

    peak = _maximum(reached, [top * x for x in _LINEAR]) * (1 + error)
    return math.inf if math.isnan(peak) else peak


def _maximum(function: Callable[[float], float], grid: Sequence[float]) -> float:
    """Finds the maximum to the last bits, since an optimal schedule's peak touches the next step's edge."""
    values = list(map(function, grid))
    best = max(values)
    for index in range(1, len(grid) - 1):
        if values[index - 1] < values[index] >= values[index + 1]:
            x, width = grid[index], grid[index + 1] - grid[index]
            for _ in range(24):
                width /= 2
                x = max((x - width, x, x + width), key=function)
            best = max(best, function(x))
    return best


def _run_peak(run: Run, top: float, error: float) -> float:
    tops = [top, *_peaks(run, top, error)]
    if (peak := tops[-1]) == math.inf:
        return peak
    errors = [(error * t * t, _factor_error(step, t, error)) for step, t in zip(run, tops)]
    for start, sign in itertools.product(_GEOMETRIC + _LINEAR, (-1, 1)):
        value = top * start
        square = value * value  # as R has it
        for step, (in_r, in_factor) in zip(run, errors):
            square += sign * in_r
            factor = abs(_factor(step, square)) + in_factor
            value, square = value * factor, square * factor * factor
            if not abs(square) < 4 * DIVERGED**2:
                return math.inf
        peak = max(peak, value)
    return peak
