"""A GPU step's launches, bytes and FLOPs, in float32. They are counted, and need no GPU."""

import pytest
import torch

from bench.count_gpu_work import MODELS, OTHER_ALGORITHMS, SIDES, SMALL, TRACKED
from bench.modes import Mode
from bench.training import held_out_losses
from fused_optim import Muon
from tests.support.stand_in import report_of

MOST_BYTES = {"Muon": 26, "AdamW, Hyperball": 44, "Sinkhorn": 80}


@pytest.fixture(scope="module")
def counts():
    return report_of("bench.count_gpu_work")


@pytest.mark.parametrize("case", ["AdamW", "AdamW, clipped", "Muon, clipped", "Muon, clipped, degree9"])
@pytest.mark.parametrize("model", MODELS)
def test_step(report, counts, model, case):
    found = counts[f"{model}: {case}"]
    each = found["bytes"] / found["parameters"]
    figures = {"launches": f"{found['launches']:,}", "bytes a parameter": f"{each:.3g}"}
    if found["flops"]:
        figures["TFLOP"] = f"{found['flops'] / 1e12:.3g}"
        figures["share of the plain form's FLOPs"] = f"{found['flops'] / found['plain_flops']:.3f}"
    report("counts", f"{model}: {case}", figures)
    if case.startswith("AdamW"):
        assert each == (32 if "clipped" in case else 28)
        assert found["launches"] <= 4


@pytest.mark.parametrize("case", OTHER_ALGORITHMS)
def test_other_algorithms_on_llama(report, counts, case):
    found = counts[case]
    each = found["bytes"] / found["parameters"]
    report("other counts", case, {"launches": f"{found['launches']:,}", "bytes a parameter": f"{each:.3g}"})
    assert each <= MOST_BYTES.get(case, each)
    if case in ("NorMuon", "Muon, Hyperball"):
        assert found["launches"] <= 1.3 * counts["Muon"]["launches"]
    if case.endswith("averaged"):
        assert found["launches"] == counts["Muon" if "Muon" in case else "Llama-3-8B: AdamW"]["launches"]


@pytest.mark.parametrize("case", [case for case in TRACKED if case.endswith("tracked")])
def test_tracking_adds_no_pass_and_no_launch(counts, case):
    found, plain = counts[case], counts[case.removesuffix(", tracked")]
    added = {key: found[key] - plain[key] for key in ("launches", "uploads", "bytes")}
    assert not any(added.values())


@pytest.mark.parametrize("side", SIDES)
def test_newton_schulz_at_aspect_4(report, counts, side):
    report("flops", "share of the plain form's FLOPs", {f"{side:,}": f"{counts[f'side {side}']:.3f}"})
    assert counts[f"side {side}"] <= 0.5


def test_the_preset_of_degree_9_saves_15_percent_on_llama(counts):
    share = (
        counts["Llama-3-8B: Muon, clipped, degree9"]["flops"] / counts["Llama-3-8B: Muon, clipped"]["flops"]
    )
    assert share <= 0.85


@pytest.mark.parametrize("shape", SMALL, ids=str)
def test_small_matrices_iterate_in_one_launch(counts, shape):
    found = counts[f"small {shape}"]
    assert found["kernels"] == {"_prepare": 1, "_run_chunk": 3, "_settle_scales": 1, "_iterate": 1}
    assert found["launches"] == 6


@pytest.mark.sweep
def test_few_matrices_are_packed_twice_in_training(report):
    """The count of 24 bytes holds while a matrix's norm keeps its power of 8. This trains on the CPU."""
    powers = []

    def note_the_powers(model, optimizer):
        clip = min(1, 1 / optimizer.grad_norm.item())
        moments = [
            (p, entry["momentum_buffer"])
            for p, entry in optimizer.state.items()
            if "momentum_buffer" in entry
        ]
        norms = torch.stack([(clip * p.grad).lerp(momentum, 0.95).norm() for p, momentum in moments])
        powers.append(((1024 / norms).log2() / 3).ceil())

    held_out_losses(Muon, Mode(torch.float32), 0, 0.01, "cpu", after_step=note_the_powers)
    share = (torch.stack(powers).diff(dim=0) != 0).float().mean().item()
    figures = {"matrices packed twice": f"{share:.1%}", "added bytes a parameter": f"{10 * share:.2f}"}
    report("packing", "the demo's GPT", figures)
    assert 24 + 10 * share <= MOST_BYTES["Muon"]
