"""The GPU memory of Llama-3-8B in bfloat16 with `state_device="cpu"`, by torch's allocator on the fake CUDA.

The state is really on the host, and all of it would take 30 GiB. So this has fewer layers, in buckets of the
whole model's size, and adds the other layers' weights to the peak.
"""

import math
import os

import pytest
import torch
from torch import nn

from bench import shapes
from fused_optim import Muon
from tests.cuda import fake
from tests.cuda.fake import build
from tests.cuda.fake.processes import FakeRanks
from tests.cuda.fake.records import PINNED, Copy

LAYERS, GIB = 4, 2**30
WHOLE = 2 * sum(map(math.prod, shapes.llama3_8b()))


def measure(algorithm, is_in_backward):
    """Returns the peak beside the weights, and the shares of the state that are pinned and copied."""
    os.environ["FUSED_OPTIM_TUNING"] = "off"
    embedding, *_, head = shapes.llama3_8b()
    sizes = [embedding, *shapes.llama3_8b_matrices(LAYERS), head]
    params = [nn.Parameter(torch.empty(size, device="cuda", dtype=torch.bfloat16)) for size in sizes]
    groups = [
        {"params": params[1:-1], "algorithm": algorithm},
        {"params": params[:: len(sizes) - 1], "use_muon": False},
    ]
    optimizer, pinned = Muon(groups, state_device="cpu"), fake.pinned_bytes()
    buckets = round(32 * sum(param.nbytes for param in params) / WHOLE)
    for param in () if is_in_backward else params:
        param.grad = torch.empty_like(param)

    def step():
        if not is_in_backward:
            return optimizer.step()
        loss = sum(param.sum() for param in params)
        with optimizer.step_in_backward(buckets):
            loss.backward()

    peak = fake.peak_of(lambda: (step(), step()))
    with fake.recording() as log:
        step()
    state = sum(value.nbytes for entry in optimizer.state.values() for value in entry.values())
    inward = sum(copy.size for copy in log.of(Copy) if copy.source_home == PINNED)
    outward = sum(copy.size for copy in log.of(Copy) if copy.destination_home == PINNED)
    return peak, (fake.pinned_bytes() - pinned) / state, inward / state, outward / state


@pytest.mark.parametrize("is_in_backward", [False, True], ids=["step", "in backward"])
@pytest.mark.parametrize("algorithm", ["AdamW", "Muon"])
def test_llama(report, algorithm, is_in_backward):
    if reason := build.obstacle():
        pytest.skip(reason)
    pool = FakeRanks(0, 1, "nccl")
    try:
        ((peak, *shares),) = pool.run(measure, algorithm=algorithm.lower(), is_in_backward=is_in_backward)
    finally:
        pool.stop()
    peak, target = (peak + WHOLE, 20) if is_in_backward else (peak, 2)
    figures = dict(zip(("pinned", "copied in", "copied out"), map("{:.0%}".format, shares)))
    how = (
        "`step_in_backward()`, with the weights"
        if is_in_backward
        else "`step()`, beside weights and gradients"
    )
    report("state on the host", f"{algorithm}, {how}", {"peak, GiB": f"{peak / GIB:.2f}", **figures})
    assert peak <= target * GIB
    assert shares[0] <= 1.1
