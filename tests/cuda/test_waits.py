"""After its first step, an optimizer never makes the host wait for the device."""

import pytest
import torch

from fused_optim import AdamW, Lion, Muon, clip_grad_norm_
from tests.cuda import fake
from tests.cuda.fake.records import Launch, Wait
from tests.cuda.models import STEADY_STEPS, layers, step_in_backward, with_gradients
from tests.support.rules import adapted_mlp

pytestmark = pytest.mark.fake_cuda

MODES = {
    "default": {},
    "clipping and skipping": {"max_grad_norm": 1.0, "skip_nonfinite": True},
    "spikes": {"skip_above": 9.0, "skip_above_median": 3.0},
    "tracked norms": {"track_norms": True},
    "lr on the host": {"lr": torch.tensor(1e-3)},
}


def assert_never_waits(step):
    step()
    with fake.busy(), fake.recording() as log:
        for _ in range(STEADY_STEPS):
            step()
    assert len(log.of(Launch)) >= STEADY_STEPS
    assert not log.of(Wait), log.of(Wait)


@pytest.mark.parametrize("mode", MODES)
def test_a_steady_step_never_waits(kind, mode):
    assert_never_waits(kind(with_gradients(layers()), **MODES[mode]).step)


def test_nor_with_new_gradients_and_a_scheduled_lr_on_the_device(kind):
    model = layers()
    optimizer = kind(model.parameters(), lr=torch.tensor(1e-3, device="cuda"))

    def step():
        with_gradients(model)
        optimizer.param_groups[0]["lr"].mul_(0.5)
        optimizer.step()

    assert_never_waits(step)


def test_nor_with_stochastic_rounding_and_8_bit_state():
    params = with_gradients(layers(dtype=torch.bfloat16))
    assert_never_waits(AdamW(params, master_weights="stochastic", state_dtype=torch.int8).step)


def test_nor_under_normuon():
    assert_never_waits(Muon(with_gradients(layers()), algorithm="normuon").step)


def test_nor_under_a_traced_rule_which_has_adamws_launches():
    logs = []
    for kind in (AdamW, Lion):
        optimizer = kind(with_gradients(layers()), max_grad_norm=1.0)
        assert_never_waits(optimizer.step)
        with fake.recording() as log:
            optimizer.step()
        logs.append(len(log.of(Launch)))
    assert logs[0] == logs[1]


def test_nor_under_polora():
    model = adapted_mlp().cuda()
    for layer in model:
        for factor in layer.factors:
            factor.grad = torch.empty_like(factor)
    assert_never_waits(Muon(model, algorithm="polora", max_grad_norm=1.0).step)


def test_nor_with_a_clipping_scope():
    first, *others = with_gradients(layers())
    groups = [{"params": [first], "max_grad_norm": 0.5}, {"params": others}]
    assert_never_waits(AdamW(groups, max_grad_norm=1.0).step)


def test_nor_in_the_backward_pass(kind):
    model = layers()
    optimizer = kind(model.parameters())
    assert_never_waits(lambda: step_in_backward(model, optimizer))


def test_nor_does_clipping_by_itself():
    params = with_gradients(layers())
    assert_never_waits(lambda: clip_grad_norm_(params, 1.0))
