"""A GPU step's launches, bytes and FLOPs, in float32. They are counted, and need no GPU."""

import pytest

from bench.count_gpu_work import MODELS, SIDES
from tests.support.stand_in import report_of


@pytest.fixture(scope="module")
def counts():
    return report_of("bench.count_gpu_work")


@pytest.mark.parametrize("case", ["AdamW", "AdamW, clipped", "Muon, clipped"])
@pytest.mark.parametrize("model", MODELS)
def test_step(report, counts, model, case):
    found = counts[f"{model}: {case}"]
    each = found["bytes"] / found["parameters"]
    report(
        {
            "launches + uploads": f"{found['launches']} + {found['uploads']}",
            "bytes a parameter": f"{each:.4g}",
            "TFLOP": f"{found['flops'] / 1e12:.4g}",
            "of the plain form": f"{found['flops'] / found['plain_flops']:.3f}",
            "host, ms": f"{1e3 * found['host_seconds']:.2f}",
        }
    )
    if case.startswith("AdamW"):
        assert each == (32 if "clipped" in case else 28)
        assert found["launches"] <= 4


@pytest.mark.parametrize("side", SIDES)
def test_newton_schulz_at_aspect_4(report, counts, side):
    report({"of the plain FLOPs": f"{counts[f'side {side}']:.3f}"})
    assert counts[f"side {side}"] <= 0.5
