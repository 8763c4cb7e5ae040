"""Random runs of the algorithms that sum over rows and columns, in float64, with every buffer fenced."""

import contextlib
import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fused_optim import Muon
from tests.support.fences import Fences, checked_accesses
from tests.support.formulas import Formulas, draw_options
from tests.support.tensors import Fenced, through_a_file, torch_seeds, writable_layouts

pytestmark = pytest.mark.slow

EVENTS = ["step", "step", "idle", "skip", "resume", "copy", "move", "average"]


@settings(max_examples=max(1, settings().max_examples // 15))
@given(seed=torch_seeds, rng=st.randoms(use_true_random=False), data=st.data())
def test_runs(target, seed, rng, data):
    fences, fenced, is_interpreted = Fences(), [], (target.backend, target.device) == ("triton", "cpu")

    def lay_out(values):
        with fences:
            fenced.append(Fenced(values, data.draw(writable_layouts), target.device))
        return fenced[-1].tensor

    cases = [draw_options(rng) for _ in range(1 if is_interpreted else 3)]
    params = [nn.Parameter(lay_out(torch.randn(shape, dtype=torch.float64))) for shape, _ in cases]
    expected = [Formulas(param, options, 0.1) for param, (_, options) in zip(params, cases)]

    def build():
        groups = [
            {"params": [param], "ema_decay": 0.0, **options} for param, (_, options) in zip(params, cases)
        ]
        return Muon(groups, 0.1, skip_nonfinite=True, backend=target.backend)

    optimizer = build()
    for event in data.draw(
        st.lists(st.sampled_from(EVENTS), min_size=1, max_size=2 if is_interpreted else 6)
    ):
        if event == "resume":
            saved, optimizer = through_a_file(optimizer.state_dict()), build()
            with fences:
                optimizer.load_state_dict(saved)
        elif event == "copy" and not is_interpreted:
            params, optimizer = copy.deepcopy((params, optimizer))
        elif event == "move":
            params[0].data = lay_out(params[0].detach().cpu())
        elif event == "average":
            with fences, optimizer.averaged():
                for param, one in zip(params, expected):
                    average = one.average if "ema_decay" in one.options else one.weight
                    torch.testing.assert_close(param.detach().cpu(), average, rtol=0, atol=1e-9)
        for number, (param, one) in enumerate(zip(params, expected)):
            grad = torch.randn(param.shape, dtype=torch.float64) * (
                torch.inf if (event, number) == ("skip", 0) else 1
            )
            param.grad = None if (event, number) == ("idle", 0) else lay_out(grad)
            if param.grad is not None and event != "skip":
                one.step(grad)
        with checked_accesses(fences) if is_interpreted else contextlib.nullcontext(), fences:
            optimizer.step()
        torch.testing.assert_close(
            [p.detach().cpu() for p in params], [one.weight for one in expected], rtol=0, atol=1e-9
        )
    for one in (fences, *fenced):
        one.assert_intact()
