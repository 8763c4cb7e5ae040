"""The CPU seconds of Muon's first step with empty caches, on the fake CUDA: nearly all of it is compiling."""

import os

import pytest
import torch

from bench import shapes
from fused_optim import Muon
from fused_optim.algorithms.ns_coefficients import DEFAULT
from fused_optim_kernels import select_backend
from tests.cuda.fake import build
from tests.cuda.fake.processes import FakeRanks
from tests.support.iterations import bind, methods_for

TARGET_SECONDS = 45
MODELS = {"GPT-2 small": shapes.gpt2_matrices(), "Llama-3-8B": shapes.llama3_8b_matrices()}


def cpu_seconds():
    """Returns this process's time with that of its children, such as ptxas and the C compiler."""
    return sum(os.times()[:4])


def first_step(model):
    """Returns the step's seconds, and those with every kernel that any outcome of the timings would add."""
    params = [torch.nn.Parameter(torch.empty(shape, device="cuda")) for shape in MODELS[model]]
    for param in params:
        param.grad = torch.empty_like(param)
    start = cpu_seconds()
    Muon(params).step()
    seconds = cpu_seconds() - start

    # The fake finds all methods equally fast. On a GPU others win, and tuning's second stage follows them.
    backend = select_backend(params[0].device, "triton")
    for shape in set(MODELS[model]):
        for method in methods_for(backend, shape, torch.float16, "cuda"):
            bind(backend, torch.empty(1, *shape, device="cuda"), (DEFAULT,) * 5, torch.float16, method)
    return seconds, cpu_seconds() - start


@pytest.mark.parametrize("model", MODELS)
def test_a_cold_first_step(report, tmp_path, monkeypatch, model):
    if reason := build.obstacle():
        pytest.skip(reason)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setenv("FUSED_OPTIM_TUNING_DIR", str(tmp_path / "tuning"))
    monkeypatch.setenv("FUSED_OPTIM_TUNING", "on")
    process = FakeRanks(ranks=0, devices=1, backend=None)
    try:
        [(seconds, at_most)] = process.run(first_step, model=model)
    finally:
        process.stop()
    report(
        "first step",
        model,
        {"CPU seconds": f"{seconds:.0f}", "with every candidate kernel": f"{at_most:.0f}"},
    )
    assert len(list(tmp_path.glob("tuning/*/*.json"))) == len(set(MODELS[model]))
    assert any(tmp_path.glob("triton/*/_tma_product.cubin"))  # so both caches were the empty ones
    assert at_most <= TARGET_SECONDS
