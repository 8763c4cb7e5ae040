"""Hunts for low-rank input on which Newton-Schulz diverges. bench/test_accuracy.py hunts for longer."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fused_optim import Muon
from fused_optim.algorithms.ns_coefficients import bounded_in, parse_coefficients
from fused_optim_kernels import restarts
from tests.support import reference
from tests.support.iterations import (
    TensorCores,
    coarse_gains,
    iterate,
    largest_singular_value,
    low_rank,
    random_schedule,
)

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
BUILT_IN = {"default": [reference.JORDAN] * 20, "polar_express": reference.POLAR_EXPRESS}
# Without its safety factor, each step's peak is the very edge of the next one's range.
UNGUARDED = tuple((a * 1.05, b * 1.05**3, c * 1.05**5) for a, b, c in reference.POLAR_EXPRESS[:5])

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Rounding errors in")]


def draws(count, rows, columns, seed=0):
    return low_rank(count, rows, columns, torch.Generator().manual_seed(seed))


def half_of_them_coarse(count):
    """Returns tensor cores on which every other matrix is packed by a coarse scale."""
    gains = coarse_gains(count, torch.Generator().manual_seed(count))
    gains[::2] = 1
    return TensorCores(gains=gains)


def exact_peak(steps):
    values = torch.linspace(0, 1, 200_001, dtype=torch.float64)
    for step in steps:
        values = sum(c * values ** (2 * power + 1) for power, c in enumerate(step))
    return values.abs().max().item()


def update_of(target, batch, **options):
    param = nn.Parameter(torch.zeros_like(batch, device=target.device))
    param.grad = batch.to(target.device)
    Muon([param], lr=1, momentum=0, **options, backend=target.backend).step()
    return param.detach().double().cpu() / max(1, batch.shape[1] / batch.shape[2]) ** 0.5


@pytest.mark.parametrize("count", [5, 6, 7, 10, 12, 20])
@pytest.mark.parametrize("schedule", BUILT_IN)
def test_a_built_in_schedule_stays_below_1_3_in_float16(schedule, count):
    for shape in [(4, 16), (16, 4)]:
        batch = draws(3000, *shape, count).repeat_interleave(2, 0)
        result = iterate(half_of_them_coarse(6000), batch, BUILT_IN[schedule][:count], torch.float16)
        assert largest_singular_value(result) < 1.3


@pytest.mark.parametrize("shape", [(4, 16), (16, 4), (4, 4)])
def test_the_preset_of_degree_9_stays_below_1_4_in_float16(shape):
    batch = draws(5000, *shape).repeat_interleave(2, 0)
    result = iterate(half_of_them_coarse(10_000), batch, reference.DEGREE_9, torch.float16)
    assert largest_singular_value(result) < 1.4


@settings(max_examples=20)
@given(st.integers(0, 2**32), st.integers(2, 14), st.sampled_from([torch.float16, *DTYPES]), st.booleans())
def test_any_stable_schedule_stays_near_its_exact_peak(seed, count, dtype, mirrors):
    steps = random_schedule(count, random.Random(seed))
    result = iterate(TensorCores(mirrors), draws(1000, 4, 12, seed), bounded_in(dtype, steps), dtype)
    assert largest_singular_value(result) < 1.21 * exact_peak(steps)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("coefficients", "count", "limit"),
    [(reference.JORDAN, 12, 1.3), ("polar_express", 10, 1.3), (UNGUARDED, 5, 1.3), ("degree9", 3, 1.4)],
    ids=["default", "polar_express", "unguarded", "degree9"],
)
def test_every_backend_stays_bounded(target, dtype, coefficients, count, limit):
    is_interpreted = target == ("triton", "cpu")
    counts = {(4, 64): 200, (112, 64): 50}
    if is_interpreted:  # where only the kernel that stays on chip is quick
        counts = {(4, 64): 8, (112, 64): 4} if dtype == torch.float16 else {(4, 16): 1}
    for shape, matrices in counts.items():
        batch = draws(matrices, *shape)
        update = update_of(target, batch, ns_coefficients=coefficients, ns_steps=count, ns_dtype=dtype)
        assert 0.5 < largest_singular_value(update) < limit


def test_99_steps_stay_bounded():
    result = iterate(TensorCores(), draws(1000, 4, 16), [reference.JORDAN] * 99, torch.float16)
    assert largest_singular_value(result) < 1.3


@pytest.mark.parametrize(
    ("schedule", "dtype", "lengths"),
    [
        ("default", torch.float16, [2, 3]),
        ("default", torch.float32, [5]),
        ("polar_express", torch.float16, [2, 2, 1]),
        ("polar_express", torch.float32, [4, 1]),
        ("degree9", torch.float16, [1, 2]),
        ("degree9", torch.float32, [3]),
    ],
)
def test_the_built_in_schedules_restart_as_documented(schedule, dtype, lengths):
    steps, eps = tuple(reference.SCHEDULES[schedule][1]), torch.finfo(dtype).eps
    assert restarts.least_safety(steps, eps) == 1
    assert list(map(len, restarts.longest_runs(steps, eps))) == lengths


@given(st.integers(0, 2**32), st.integers(1, 3))
@settings(max_examples=10)
def test_the_exact_peak_is_that_of_a_fine_grid(seed, count):
    steps = random_schedule(count, random.Random(seed))
    assert restarts.exact_peaks(steps)[-1] == pytest.approx(exact_peak(steps), rel=1e-6)


@pytest.mark.parametrize(
    ("coefficients", "count"),
    [((3.4445, 4.775, 2.0315), 5), ((3.8, -4.775, 2.0315), 5), ((2, 0, 0), 20), ((1e300, 0, -1e300), 1)],
)
def test_a_schedule_that_diverges_in_float64_is_refused_when_built(coefficients, count):
    group = {"params": [("head.weight", nn.Parameter(torch.ones(2, 2)))], "ns_coefficients": coefficients}
    with pytest.raises(ValueError, match=r"head.weight.*ns_coefficients diverge, even in float64: step \d"):
        Muon([group], ns_steps=count)


def test_the_preset_of_degree_9_says_how_many_steps_it_has():
    with pytest.raises(ValueError, match=r"'degree9' has 3 steps, but ns_steps is 5\. Pass ns_steps=3"):
        Muon([nn.Parameter(torch.ones(2, 2))], ns_coefficients="degree9")


def test_a_safety_factor_is_announced_once_and_only_where_it_is_needed():
    bounded_in.cache_clear()
    dtypes = (torch.float32, torch.float16, torch.float16)
    groups = [{"params": [nn.Parameter(torch.ones(2, 2))], "ns_dtype": dtype} for dtype in dtypes]
    with pytest.warns(UserWarning, match=r"float16 could make .* divides its input by 1\.005") as warnings:
        Muon(groups, ns_coefficients=UNGUARDED)
    assert len(warnings) == 1


def test_a_schedule_that_leaves_float16s_range_is_refused_for_that_dtype_alone(target):
    options = {"ns_coefficients": [(1e-5, 0, 0), (1e5, 0, 0), reference.JORDAN], "ns_steps": 3}
    with pytest.raises(ValueError, match=r"errors in torch\.float16\. Pass a more precise ns_dtype"):
        update_of(target, torch.ones(1, 16, 48), **options, ns_dtype=torch.float16)
    update = update_of(target, torch.ones(1, 16, 48), **options, ns_dtype=torch.float32)
    assert largest_singular_value(update) == pytest.approx(sum(reference.JORDAN), rel=1e-4)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("Degree9", "degree9"),
        ("[(2,-1.5,.5), [3, -4, 2]]", ((2, -1.5, 0.5), (3, -4, 2))),
        ("(2, -1.5, .5)", (2, -1.5, 0.5)),
    ],
)
def test_coefficients_are_read_as_people_type_them(typed, meant):
    assert parse_coefficients("ns_coefficients", typed) == meant
