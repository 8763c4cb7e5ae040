"""The time that the host needs to launch a step on a GPU, beside torch's, on the fake CUDA.

torch's and Triton's launch code is real there. The driver's own time, a few µs a launch, is left out.
"""

import os
import statistics
import time

import pytest
import torch
from torch import nn

from bench import shapes
from fused_optim import AdamW, Muon
from tests.cuda import fake
from tests.cuda.fake import build
from tests.cuda.fake.processes import FakeRanks

CASES = {
    "AdamW, GPT-2": ("AdamW", shapes.gpt2(), 301, 1.3),
    "AdamW, Llama-3-8B": ("AdamW", shapes.llama3_8b(), 301, None),
    "Muon, GPT-2": ("Muon", shapes.gpt2_matrices(), 101, None),
    "Muon, Llama-3-8B": ("Muon", shapes.llama3_8b_matrices(), 41, 3.0),
}


def with_new_gradients(params):
    """Gives each a new tensor in the old one's memory, as `zero_grad()` and a backward pass do."""
    for param in params:
        param.grad = None
        param.grad = torch.empty_like(param)


def seconds_of_steps(algorithm, model, rounds, renews):
    """Returns our times and torch's, from steps that alternate."""
    os.environ["FUSED_OPTIM_TUNING"] = (
        "off"  # times mean nothing here, so this takes an H100's untuned methods
    )
    ours, theirs = ([nn.Parameter(torch.empty(shape, device="cuda")) for shape in model] for _ in range(2))
    with_new_gradients(ours + theirs)
    if algorithm == "AdamW":
        optimizers = AdamW(ours), torch.optim.AdamW(theirs, fused=True)
    else:
        optimizers = Muon(ours), torch.optim.Muon(theirs)
    times = [], []
    with fake.unlogged():
        for _ in range(3 + rounds):
            for optimizer, params, own in zip(optimizers, (ours, theirs), times):
                with_new_gradients(params if renews else [])
                start = time.thread_time()
                optimizer.step()
                own.append(time.thread_time() - start)
    return [own[3:] for own in times]


@pytest.fixture(scope="module")
def process():
    if reason := build.obstacle():
        pytest.skip(reason)
    pool = FakeRanks(0, 1, "nccl")
    yield pool
    pool.stop()


@pytest.mark.parametrize("gradients", ["kept", "new"])
@pytest.mark.parametrize("case", CASES)
def test_host_time(report, process, case, gradients):
    algorithm, model, rounds, target = CASES[case]
    ((ours, theirs),) = process.run(
        seconds_of_steps, algorithm=algorithm, model=model, rounds=rounds, renews=gradients == "new"
    )
    ratio = statistics.median(other / own for own, other in zip(ours, theirs))
    figures = {
        "ours, ms": f"{1e3 * statistics.median(ours):.2f}",
        "torch's, ms": f"{1e3 * statistics.median(theirs):.2f}",
        "speed": f"{ratio:.2f}×",
    }
    report("host", f"{case}, {gradients} gradients", figures)
    assert target is None or ratio >= target
