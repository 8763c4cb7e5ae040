"""What only GPUs can show, on as many as there are, up to four."""

import contextlib

import pytest
import torch
import torch.distributed as dist

from fused_optim import clip_grad_norm_
from tests.support.layouts import MAX_NORM, start
from tests.support.ranks import Ranks, device

pytestmark = pytest.mark.ranks

GPUS = max(count for count in (0, 1, 2, 4) if count <= torch.cuda.device_count())
NEEDED = {"fsdp": 1, "ddp": 1, "zero1": 1, "sequence": 2, "hsdp": 2, "ep+fsdp1": 2, "pp+fsdp+tp": 4}


def needs(count):
    return pytest.mark.skipif(count > GPUS, reason=f"needs {count} GPUs" if count > 1 else "needs a GPU")


@pytest.fixture(scope="module")
def ranks():
    pool = Ranks(GPUS, prefer_gpus=True)
    yield pool
    pool.stop()


@contextlib.contextmanager
def refusing_to_wait():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("rule", ["adamw", "muon"])
@pytest.mark.parametrize("layout", [pytest.param(name, marks=needs(count)) for name, count in NEEDED.items()])
def test_no_steady_step_waits_for_the_gpu(layout, rule):
    run = start(layout, torch.float32)
    group = {"process_group": dist.group.WORLD} if layout == "ddp" else {}
    optimizer = run.optimizer(rule, skip_nonfinite=True, **group)
    run.train(optimizer, [0])
    for step in (1, 2):
        run.backward(step)
        with refusing_to_wait():
            optimizer.step()
        optimizer.zero_grad()
    assert all(entry["step"] == 3 for entry in optimizer.state.values())


@needs(2)
@pytest.mark.parametrize("layout", ["ddp", "zero1"])
def test_ranks_that_all_have_the_same_current_gpu(layout):
    """As after `model.to(rank)` without `set_device`."""
    single, run = start("single"), start(layout)
    single.train(single.optimizer("muon"), range(2))
    with torch.cuda.device(0):
        optimizer = run.optimizer("muon", process_group=dist.group.WORLD)
        run.train(optimizer, range(2))
        run.backward(2)
        norm = clip_grad_norm_(run.model.parameters(), MAX_NORM, process_group=dist.group.WORLD)
    assert norm.device == optimizer.grad_norm.device == device()
    torch.testing.assert_close(run.weights(), single.weights(), rtol=0, atol=1e-10)
