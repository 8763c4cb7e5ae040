"""The host hears of a non-finite gradient without waiting. The tests raise the flags that a kernel would."""

import warnings

import pytest
import torch

from fused_optim import AdamW
from fused_optim_kernels.interface import Skips, StepScalar
from tests.cuda import fake
from tests.cuda.fake.records import Wait
from tests.cuda.models import STEADY_STEPS, layers, with_gradients


def copy_into(tensor, value):
    """Copies move their bytes here, where a `fill_` would do nothing."""
    tensor.copy_(torch.full(tensor.shape, value, dtype=tensor.dtype))


@pytest.mark.fake_cuda
def test_the_warning_comes_once_the_copies_have_landed():
    optimizer = AdamW(with_gradients(layers()))
    optimizer.step()
    (plan,) = optimizer._runtime.planner.plan.devices
    counts, _ = optimizer._runtime.run.skips.on(plan.device)
    copy_into(counts[Skips.EARLIER], 1)
    copy_into(plan.operands.step_scalars[1, StepScalar.WAS_NONFINITE], 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with fake.busy(), fake.recording() as log:
            for _ in range(STEADY_STEPS):
                optimizer.step()
        assert not log.of(Wait), log.of(Wait)
        assert not caught, caught
        torch.cuda.synchronize()
        with fake.recording() as log:
            for _ in range(STEADY_STEPS):
                optimizer.step()
    assert not log.of(Wait), log.of(Wait)
    assert ["had a NaN" in str(one.message) for one in caught] == [True], caught
    assert optimizer.skipped_steps == 1


@pytest.mark.fake_cuda(devices=4)
def test_counting_over_several_devices_and_the_cpu_never_waits():
    params = [param for device in ("cpu", "cuda:1", "cuda:2") for param in with_gradients(layers(1, device))]
    params[0].grad.zero_()
    optimizer = AdamW(params)
    optimizer.step()
    with fake.busy(), fake.recording() as log:
        for _ in range(STEADY_STEPS):
            optimizer.step()
    assert not log.of(Wait), log.of(Wait)
