"""What NorMuon, Hyperball, Sinkhorn and averaging cost."""

import math

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.profiler import profile

from bench import shapes
from fused_optim import AdamW, Muon
from tests.support.peers import emerging

TABLE, HIDDEN = [(50257, 768)], shapes.gpt2_matrices()[:8]  # two layers
STACKED = {
    "NorMuon": ({"algorithm": "normuon"}, "AdaptiveMuon", {"moment2_method": "normuon"}),
    "Muon with Hyperball": ({"hyperball": True}, "MuonHyperball", {"weight_decay": 0}),
}


@pytest.mark.parametrize("name", STACKED)
def test_against_muon(compare, make_params, name):
    ours, muon = (Muon(make_params(HIDDEN), **options) for options in (STACKED[name][0], {}))
    compare(("algorithms", name), ours.step, muon.step, rounds=7, at_least=1 / 1.1, against="our Muon")


@pytest.mark.parametrize("name", STACKED)
def test_against_emerging_optimizers(compare, make_params, name):
    options, kind, its_options = STACKED[name]
    theirs = emerging(kind, make_params(HIDDEN), 1e-3, **its_options)
    ours = Muon(make_params(HIDDEN), **options)
    row, show = ("algorithms", name), lambda speed: {"speed against emerging-optimizers": f"{speed:.2f}×"}
    compare(row, ours.step, theirs.step, rounds=5, at_least=1.7, show=show)


def plain_sinkhorn(param):
    """As it would be written, with every division in place."""
    momentum = torch.zeros_like(param)

    @torch.no_grad()
    def step():
        update = param.grad.lerp(momentum.lerp_(param.grad, 0.05), 0.95)
        norms = update.norm(dim=1, keepdim=True)
        update *= norms > 1e-3 * norms.mean()
        for k in range(1, 12):
            update /= update.norm(dim=k % 2, keepdim=True) + 1e-20
        param.add_(update, alpha=-0.18e-3 * math.sqrt(param.shape[1]))

    return step


def test_sinkhorn_against_a_plain_loop(compare, make_params):
    ours = Muon(make_params(TABLE), algorithm="sinkhorn")
    baseline = plain_sinkhorn(*make_params(TABLE))
    compare(("algorithms", "Sinkhorn"), ours.step, baseline, rounds=7, at_least=2.0, against="a plain loop")


def test_sinkhorn_makes_no_full_size_temporary(make_params, report):
    (param,) = make_params(TABLE)
    optimizer = Muon([param], algorithm="sinkhorn")
    optimizer.step()
    with profile(profile_memory=True) as run:
        optimizer.step()
    largest = max(max(event.self_cpu_memory_usage, event.self_device_memory_usage) for event in run.events())
    report(
        "allocations",
        "Sinkhorn, on the embedding",
        {"largest temporary, bytes": f"{largest:,}"},
    )
    assert 0 < largest < 0.05 * param.nbytes


def test_averaging_against_averaged_model(compare, make_params):
    """Each side is a whole AdamW step of ours, so that only the averaging differs."""
    model = nn.ParameterList(make_params(shapes.gpt2()))
    plain, average = AdamW(model.parameters()), AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999))
    ours = AdamW(make_params(shapes.gpt2()), ema_decay=0.999)

    def baseline():
        plain.step()
        average.update_parameters(model)

    row = "algorithms", "AdamW with `ema_decay`"
    compare(row, ours.step, baseline, rounds=21, at_least=1.0, against="our AdamW and `AveragedModel`")
