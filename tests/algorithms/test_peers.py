"""The same runs in other libraries, on random shapes, in float32."""

import random
import sys
from unittest import mock

import pytest
import torch
from torch import nn

from fused_optim import AdamW, Muon
from tests.support.peers import emerging
from tests.support.reference import JORDAN, NS_ERROR, newton_schulz

pytestmark = pytest.mark.slow

LR = 0.02


def in_rows(params):
    """Its own Newton-Schulz is in bfloat16, whose error would hide any other."""
    peer = pytest.importorskip("pytorch_optimizer").NorMuon(
        [{"params": params, "use_muon": True}], LR, foreach=False
    )
    exact = mock.patch.object(
        sys.modules[type(peer).__module__],
        "zero_power_via_newton_schulz_5",
        lambda x, *_, **__: newton_schulz(x, [JORDAN] * 5).float(),
    )
    return mock.Mock(step=exact(peer.step))


PAIRS = {
    "normuon": (
        {"algorithm": "normuon"},
        lambda p: emerging("AdaptiveMuon", p, LR, moment2_method="normuon", eps=1e-10),
    ),
    "normuon rows": (
        {"algorithm": "normuon", "normuon_rows": True, "weight_decay": 0, "matched_adamw_rms": None},
        in_rows,
    ),
    "hyperball": ({"hyperball": True}, lambda p: emerging("MuonHyperball", p, LR, 0)),
    "deepseek_v4": (
        {"ns_coefficients": "deepseek_v4", "ns_steps": 10},
        lambda p: emerging("Muon", p, LR, coefficient_type="deepseekv4", num_ns_steps=10),
    ),
    "per_head": ({"per_head": 4}, lambda p: emerging("Muon", p, LR)),
}


@pytest.mark.parametrize(("options", "peer"), PAIRS.values(), ids=PAIRS)
def test_runs_agree(options, peer):
    rng = random.Random(0)
    for _ in range(10):
        shape = [4 * rng.randint(2, 8), 4 * rng.randint(16, 24)][
            :: rng.choice([1, 1 if options.get("normuon_rows") else -1])
        ]
        start = torch.randn(shape)
        ours = nn.Parameter(start.clone())
        parts = [nn.Parameter(part.clone()) for part in start.split(options.get("per_head", len(start)))]
        optimizers = Muon([{"params": [ours], **options}], LR), peer(parts)
        for _ in range(3):
            ours.grad = torch.randn(shape) * torch.rand(shape[0], 1).add(0.2) * torch.rand(shape[1]).add(0.2)
            for part, grad in zip(parts, ours.grad.chunk(len(parts))):
                part.grad = grad.clone()
            for optimizer in optimizers:
                optimizer.step()
        assert (ours - torch.cat(parts)).norm() < NS_ERROR[torch.float32] * (ours - start).norm()


def test_qk_clip_agrees_with_muon_clip():
    ours, theirs = (nn.ModuleDict({name: nn.Linear(8, 16) for name in ("query", "key")}) for _ in range(2))
    theirs.load_state_dict(ours.state_dict())
    ours.head_dim, maxima = 4, torch.tensor([30.0, 120, 900, 100])
    AdamW(ours.parameters()).qk_clip_({ours: maxima}, alpha=0.3)
    groups = [
        {"params": list(layer.parameters()), "use_muon": False, "qk_clip": name, "attention_name": "a"}
        for name, layer in theirs.items()
    ]
    pytest.importorskip("pytorch_optimizer").MuonClip(groups, qk_clip_alpha=0.3).step(
        attention_max_logits={"a": maxima}
    )
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
