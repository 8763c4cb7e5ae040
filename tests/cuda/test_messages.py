"""Steps on two NCCL ranks. Any test here also fails if the ranks' messages do not pair up."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from fused_optim import AdamW, Muon
from fused_optim.distributed import planner
from tests.cuda import fake
from tests.cuda.fake.records import Message, Wait
from tests.cuda.models import LAYER_BYTES, STEADY_STEPS, layers, loss_of, sharded, step_in_backward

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


@pytest.mark.parametrize(("optimizer_class", "layout"), [(AdamW, "zero1"), (Muon, "zero1"), (Muon, "ddp")])
def test_gathers_travel_while_later_weights_are_updated(optimizer_class, layout):
    model = DistributedDataParallel(layers(24))
    options = {"process_group": dist.group.WORLD, "use_distributed_optimizer": layout == "zero1"}
    with mock.patch.object(planner, "_GATHERS_SHARE_OF_THE_WORKSPACE", 4 if optimizer_class is Muon else 256):
        cap = {"max_workspace_bytes": 16 * LAYER_BYTES} if optimizer_class is Muon else {}
        optimizer = optimizer_class(model.parameters(), **options, **cap)
        loss_of(model).backward()
        optimizer.step()
    with fake.busy(), fake.recording() as log:
        optimizer.step()
    gathers = [message for message in log.of(Message) if message.name == "all_gather"]
    updates = [launch for launch in log.triton_launches() if launch.name == "_run_chunk"]
    assert not updates[-1].precedes(gathers[len(gathers) // 3])
    assert updates[-1].precedes(gathers[-1])
    overlapped = [any(not (one.precedes(it) or it.precedes(one)) for one in updates) for it in gathers]
    assert sum(overlapped) >= (len(gathers) - 1 if optimizer_class is AdamW else 2), overlapped
