"""A GPU step's launches, bytes and FLOPs, in float32. They are counted, and need no GPU."""

import pytest

from bench.count_gpu_work import MODELS, SIDES, SMALL
from tests.support.stand_in import report_of


@pytest.fixture(scope="module")
def counts():
    return report_of("bench.count_gpu_work")


@pytest.mark.parametrize("case", ["AdamW", "AdamW, clipped", "Muon, clipped", "Muon, clipped, degree9"])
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


def test_the_preset_of_degree_9_saves_15_percent_on_llama(report, counts):
    share = counts["llama3_8b: Muon, clipped, degree9"]["flops"] / counts["llama3_8b: Muon, clipped"]["flops"]
    report({"of the default's FLOPs": f"{share:.3f}"})
    assert share <= 0.85


@pytest.mark.parametrize("shape", SMALL, ids=str)
def test_small_matrices_iterate_in_one_launch(counts, shape):
    found = counts[f"small {shape}"]
    assert found["kernels"] == {"_prepare": 1, "_run_chunk": 3, "_sum_rows": 1, "_iterate": 1}
    assert found["launches"] == 6
