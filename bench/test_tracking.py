"""What `track_norms` costs a clipped step, with the reading, on GPT-2 small's shapes."""

import statistics
import time

import pytest
import torch

from bench import shapes
from bench.modes import Mode
from fused_optim import AdamW, Muon

CASES = [
    pytest.param(kind, mode, id=f"{kind.__name__}-{mode}")
    for kind, mode in [
        (AdamW, Mode(torch.float32)),
        (AdamW, Mode(torch.bfloat16, "remainder")),
        (AdamW, Mode(torch.bfloat16, "stochastic")),
        (AdamW, Mode(torch.bfloat16, "stochastic", torch.int8)),
        (Muon, Mode(torch.float32)),
    ]
]
MOST_ADDED, CHEAPER_BY = 0.1, 3


@pytest.mark.parametrize(("kind", "mode"), CASES)
def test_tracking(report, make_params, device, kind, mode):
    params = make_params(shapes.gpt2() if kind is AdamW else shapes.gpt2_matrices()[:4], mode.dtype)
    optimizer = kind(params, max_grad_norm=1.0, **mode.options)
    grads, copies = [param.grad for param in params], [param.detach().clone() for param in params]

    def step(track):
        optimizer.track_norms = track
        optimizer.step()
        return optimizer.norms() if track else optimizer.grad_norm.item()

    @torch.no_grad()
    def by_hand():
        """The copy is allocated once, and the norms are of 16-bit sums where the tensors are."""
        torch._foreach_copy_(copies, params)
        step(False)
        torch._foreach_sub_(copies, params)
        return torch.stack(torch._foreach_norm([*grads, *copies, *params])).tolist()

    runs, times = [lambda: step(False), lambda: step(True), by_hand], [[], [], []]
    for _ in range(42):
        for run, own in zip(runs, times):
            start = time.perf_counter()
            run()
            own.append(time.perf_counter() - start)
    ours, theirs = (statistics.median(t / base - 1 for t, base in zip(own, times[0])) for own in times[1:])
    figures = {"`track_norms` adds": f"{ours:+.0%}", "by hand adds": f"{theirs:+.0%}"}
    report("tracking", f"{kind.__name__}: {mode}", figures)
    if device.type == "cpu":
        assert ours <= MOST_ADDED
        assert kind is Muon or ours <= theirs / CHEAPER_BY  # beside Newton-Schulz, both are lost in the noise
