"""The memory and the speed of each precision mode, on GPT-2 small's shapes."""

import pytest
import torch

from bench import shapes
from bench.modes import MODES, Mode
from fused_optim import AdamW, Muon
from tests.support.operations import second_step

LEANEST = Mode(torch.bfloat16, "stochastic", torch.int8)
MOST_BYTES = {AdamW: 6.3, Muon: 5.2}
LEAST_SPEED = {Mode(torch.bfloat16, "stochastic"): 1.3, LEANEST: 1.0}


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize("kind", [AdamW, Muon])
def test_bytes(report, make_params, kind, mode):
    params = make_params(shapes.gpt2_matrices()[:8], mode.dtype)
    optimizer = kind(params, max_grad_norm=1.0, **mode.options)
    allocated = second_step(optimizer).allocated
    held = [tensor for p in params for tensor in (p, p.grad, *optimizer.state[p].values())]
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in held}
    each = sum(storages.values()) / sum(map(torch.numel, params))
    report("modes", str(mode), {f"{kind.__name__}'s bytes": f"{each:.2f}"})
    assert allocated < 2048
    assert mode != LEANEST or each <= MOST_BYTES[kind]


@pytest.mark.parametrize("mode", MODES[1:], ids=str)  # test_adamw_speed.py has plain float32
def test_adamw_against_fused_float32(compare, make_params, mode):
    ours = AdamW(make_params(shapes.gpt2(), mode.dtype), **mode.options)
    theirs = torch.optim.AdamW(make_params(shapes.gpt2()), fused=True)
    row, show = ("modes", str(mode)), lambda speed: {"AdamW's speed": f"{speed:.2f}×"}
    compare(row, ours.step, theirs.step, rounds=21, at_least=LEAST_SPEED.get(mode, 0.8), show=show)


@pytest.mark.parametrize("kind", [AdamW, Muon])
def test_remainders_follow_the_float32_master(make_params, kind):
    runs = [
        kind(make_params([(256, 768), (768, 256)], torch.bfloat16), lr=1e-4, master_weights=master)
        for master in ("float32", "remainder")
    ]
    for step in range(200):
        for run in runs:
            torch.manual_seed(step)
            for param in run.param_groups[0]["params"]:
                param.grad.normal_()
            run.step()
    copies, joined = (
        torch.cat([entry["master_param"].flatten() for entry in run.state_dict()["state"].values()])
        for run in runs
    )
    differing = int((copies.view(torch.int32) != joined.view(torch.int32)).sum())
    assert differing == 0
