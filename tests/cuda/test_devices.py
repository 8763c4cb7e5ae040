"""Each tensor is stepped on its own device. A pointer, stream or kernel of another fails any test here."""

import pytest
import torch

from fused_optim import AdamW, Muon
from tests.cuda import fake
from tests.cuda.fake.records import Operation, Wait
from tests.cuda.models import STEADY_STEPS, layers, with_gradients


@pytest.mark.fake_cuda(devices=4, fresh=True)
def test_a_model_on_one_device_makes_no_context_on_another():
    """A context takes hundreds of MiB, and on a shared machine they are another job's."""
    for kind in (AdamW, Muon):
        optimizer = kind(with_gradients(layers(device="cuda:2")), max_grad_norm=1.0, skip_nonfinite=True)
        for _ in range(STEADY_STEPS):
            optimizer.step()
        optimizer.offload()
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    assert fake.contexts() == [2], fake.contexts()
    assert {operation.device for operation in fake.whole_log().of(Operation)} == {2}


@pytest.mark.fake_cuda(devices=4)
def test_a_model_on_four_devices_is_stepped_on_each_without_a_wait(kind):
    params = [param for index in range(4) for param in with_gradients(layers(device=index))]
    optimizer = kind(params, max_grad_norm=1.0)
    optimizer.step()
    with fake.busy(), fake.recording() as log:
        for _ in range(STEADY_STEPS):
            optimizer.step()
    assert {launch.device for launch in log.triton_launches()} == {0, 1, 2, 3}
    assert not log.of(Wait), log.of(Wait)
    assert torch.cuda.current_device() == 0
    for param in params:
        assert {value.device for value in optimizer.state[param].values()} == {param.device}
