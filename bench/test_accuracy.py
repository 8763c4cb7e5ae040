"""Newton-Schulz's error against the same iteration in float64, and its worst overshoot."""

import pytest
import torch

from fused_optim import Muon
from tests.support import reference
from tests.support.iterations import TensorCores, coarse_gains, iterate, largest_singular_value, low_rank
from tests.support.spectra import SPECTRA, matrix_with, orthogonalized
from tests.support.targets import HAS_GPU, HAS_TRITON

DRAWS = [(30_000, 2, 16), (30_000, 4, 64), (20_000, 16, 4), (19_000, 8, 24), (1000, 64, 128)]
BOUNDS = {
    "default": ([[reference.JORDAN] * count for count in range(5, 21)], 1.3),
    "polar_express": ([reference.POLAR_EXPRESS[:count] for count in range(5, 21)], 1.3),
    "degree9": ([reference.DEGREE_9], 1.4),
}
SHAPES = [(96, 384), (383, 768), (384, 768), (3072, 768), (1536, 1536), (4096, 6144)]


@pytest.mark.sweep
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_newton_schulz_error(report, spectrum):
    matrix = matrix_with(spectrum)
    results = {
        "`torch.optim.Muon`": orthogonalized(torch.optim.Muon, matrix),
        "CPU, float32": orthogonalized(Muon, matrix),
    }
    if HAS_TRITON:
        on_device = matrix.cuda() if HAS_GPU else matrix
        results["Triton, float16"] = orthogonalized(Muon, on_device, backend="triton")
    errors = {
        name: reference.relative_error(x, reference.newton_schulz(matrix)) for name, x in results.items()
    }
    report("error", spectrum, {name: f"{error:.2g}" for name, error in errors.items()})
    torchs = errors.pop("`torch.optim.Muon`")
    assert max(errors.values()) <= torchs / 2
    assert spectrum != "Gaussian" or max(errors.values()) <= 0.0017


def largest_gain(steps):
    """Returns the largest singular value of 100,000 results. Zero rows change nothing, so small matrices do.

    Each draw runs twice: normalised, as a sharded matrix is packed, and with a coarse scale.
    """
    generator, largest = torch.Generator().manual_seed(len(steps)), 0
    for draws, *shape in DRAWS:
        batch = low_rank(draws, *shape, generator)
        for gains in (None, coarse_gains(draws, torch.Generator().manual_seed(len(steps)))):
            result = iterate(TensorCores(gains=gains), batch, steps, torch.float16)
            largest = max(largest, largest_singular_value(result))
    return largest


@pytest.mark.sweep
@pytest.mark.parametrize("schedule", BOUNDS)
def test_low_rank_input_stays_bounded_in_the_float16_gram_form(report, schedule):
    schedules, bound = BOUNDS[schedule]
    largest = max(map(largest_gain, schedules))
    report("low rank", f"`{schedule}`", {"largest singular value in float16": f"{largest:.3f}"})
    assert largest < bound


def error_on_low_rank(schedule, shape, rank, has_equal_rows):
    """The iteration acts on a small core alone, which spares float64 the full size."""
    options, steps = reference.SCHEDULES[schedule]
    torch.manual_seed(0)
    left, right = (torch.linalg.qr(torch.randn(side, rank, dtype=torch.float64)).Q for side in shape)
    if has_equal_rows:
        left.fill_(shape[0] ** -0.5)
    core = torch.randn(rank, rank, dtype=torch.float64)
    result = orthogonalized(Muon, (left @ core @ right.T).float(), **options)
    return reference.relative_error(result, left @ reference.newton_schulz(core, steps) @ right.T)


@pytest.mark.sweep
@pytest.mark.parametrize("schedule", reference.SCHEDULES)
@pytest.mark.parametrize("has_equal_rows", [False, True], ids=["random", "equal rows"])
def test_float32_error_on_low_rank_input(report, schedule, has_equal_rows):
    ranks, column = ((1,), "with equal rows") if has_equal_rows else ((1, 4), "error in float32")
    shapes = SHAPES[:-1] if has_equal_rows else SHAPES
    worst = max(
        error_on_low_rank(schedule, shape, rank, has_equal_rows) for shape in shapes for rank in ranks
    )
    report("low rank", f"`{schedule}`", {column: f"{worst:.2g}"})
    assert worst < 2e-3
