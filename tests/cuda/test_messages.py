"""Steps on two NCCL ranks. Any test here also fails if the ranks' messages do not pair up."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from fused_optim import Muon
from tests.cuda import fake
from tests.cuda.fake.records import Message, Wait
from tests.cuda.models import STEADY_STEPS, layers, loss_of, sharded, step_in_backward

pytestmark = pytest.mark.fake_cuda(ranks=2)

# With three matrices, the two ranks own different numbers of them.
LAYOUTS = {
    "fsdp": lambda: (sharded(layers(3)), {}),
    "ddp": lambda: (DistributedDataParallel(layers(3)), {"process_group": dist.group.WORLD}),
    "zero1": lambda: (
        DistributedDataParallel(layers(3)),
        {"process_group": dist.group.WORLD, "use_distributed_optimizer": True},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_steady_steps_communicate_without_a_wait(kind, layout):
    model, options = LAYOUTS[layout]()
    optimizer = kind(model.parameters(), max_grad_norm=1.0, skip_nonfinite=True, **options)
    for step in range(1 + STEADY_STEPS):
        loss_of(model).backward()
        with fake.busy(), fake.recording() as log:
            optimizer.step()
        optimizer.zero_grad()
        assert step == 0 or not log.of(Wait), log.of(Wait)
    names = {message.name for message in log.of(Message)}
    assert "all_reduce" in names
    if layout == "zero1":
        assert "all_gather" in names, names
    if layout == "fsdp" and kind is Muon:
        assert {"send", "receive"} <= names, names
    assert fake.contexts() == [dist.get_rank()]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_next_forward_pass_comes_after_every_message_of_a_step(layout):
    model, options = LAYOUTS[layout]()
    optimizer = Muon(model.parameters(), **options)
    for _ in range(2):
        loss_of(model).backward()
        with fake.recording() as log:
            optimizer.step()
            torch.ones(1, device="cuda")
    assert log.of(Message)
    assert all(message.precedes(log[-1]) for message in log.of(Message))


def test_steps_in_the_backward_pass_communicate_without_a_wait():
    model = sharded(layers(3))
    optimizer = Muon(model.parameters())
    step_in_backward(model, optimizer, buckets=3)
    with fake.busy(), fake.recording() as log:
        for _ in range(STEADY_STEPS):
            step_in_backward(model, optimizer, buckets=3)
    assert {"reduce_scatter", "send", "receive"} <= {message.name for message in log.of(Message)}
    assert not log.of(Wait), log.of(Wait)
