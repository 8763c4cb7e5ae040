"""Newton-Schulz's error against the same iteration in float64, and its worst overshoot."""

import pytest
import torch

from fused_optim import Muon
from tests.support import reference
from tests.support.iterations import TensorCores, coarse_gains, iterate, largest_singular_value, low_rank
from tests.support.spectra import SPECTRA, matrix_with, orthogonalized
from tests.support.targets import HAS_GPU, HAS_TRITON


@pytest.mark.parametrize("spectrum", SPECTRA)
def test_newton_schulz_error(report, spectrum):
    matrix = matrix_with(spectrum)
    results = {"torch": orthogonalized(torch.optim.Muon, matrix), "cpu": orthogonalized(Muon, matrix)}
    if HAS_TRITON:
        results["triton"] = orthogonalized(Muon, matrix.cuda() if HAS_GPU else matrix, backend="triton")
    errors = {
        name: reference.relative_error(x, reference.newton_schulz(matrix)) for name, x in results.items()
    }
    report({name: f"{error:.2g}" for name, error in errors.items()})
    torchs = errors.pop("torch")
    assert max(errors.values()) <= torchs / 2
    assert spectrum != "Gaussian" or max(errors.values()) <= 0.0017


@pytest.mark.parametrize(
    ("schedule", "count"),
    [*((name, count) for name in ("default", "polar_express") for count in range(5, 21)), ("degree9", 3)],
)
def test_low_rank_input_stays_bounded_in_the_float16_gram_form(report, schedule, count):
    """Each count has 100,000 draws. Zero rows change nothing, so these stand for larger matrices too.

    Each draw runs twice: normalised, as a sharded matrix is packed, and with a coarse scale.
    """
    steps = {"default": [reference.JORDAN] * count, "polar_express": reference.POLAR_EXPRESS[:count]}
    steps = steps.get(schedule, reference.DEGREE_9)
    generator, largest = torch.Generator().manual_seed(count), 0
    for draws, *shape in [
        (30_000, 2, 16),
        (30_000, 4, 64),
        (20_000, 16, 4),
        (19_000, 8, 24),
        (1000, 64, 128),
    ]:
        batch = low_rank(draws, *shape, generator)
        for gains in (None, coarse_gains(draws, torch.Generator().manual_seed(count))):
            result = iterate(TensorCores(gains=gains), batch, steps, torch.float16)
            largest = max(largest, largest_singular_value(result))
    report({"largest singular value": f"{largest:.3f}"})
    assert largest < (1.4 if schedule == "degree9" else 1.3)


@pytest.mark.parametrize("schedule", reference.SCHEDULES)
@pytest.mark.parametrize(
    "shape", [(96, 384), (383, 768), (384, 768), (3072, 768), (1536, 1536), (4096, 6144)], ids=str
)
def test_float32_error_on_low_rank_input(report, schedule, shape):
    options, steps = reference.SCHEDULES[schedule]
    torch.manual_seed(0)
    errors = {}
    for rank in (1, 4):
        # The iteration acts on the small core alone, which spares float64 the full size.
        left, right = (torch.linalg.qr(torch.randn(side, rank, dtype=torch.float64)).Q for side in shape)
        core = torch.randn(rank, rank, dtype=torch.float64)
        result = orthogonalized(Muon, (left @ core @ right.T).float(), **options)
        errors[f"rank {rank}"] = reference.relative_error(
            result, left @ reference.newton_schulz(core, steps) @ right.T
        )
    report({name: f"{error:.2g}" for name, error in errors.items()})
    assert max(errors.values()) < 2e-3
