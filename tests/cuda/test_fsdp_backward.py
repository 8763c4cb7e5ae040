"""A step in the backward pass under FSDP2, which hands over gradients on streams of its own."""

import collections
import itertools
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy

from fused_optim import AdamW
from fused_optim.common import torch_private
from tests.cuda import fake
from tests.cuda.fake.records import Copy, Message, Operation
from tests.cuda.models import LAYER_BYTES, layers, loss_of, sharded, step_in_backward

pytestmark = pytest.mark.fake_cuda(ranks=2)


def fsdp(count):
    return sharded(layers(count))


def hsdp(count, **options):
    """It reduces over a replicating axis of two ranks, and its shards are whole."""
    mesh = init_device_mesh("cuda", (2, 1), mesh_dim_names=("replicate", "shard"))
    return sharded(layers(count), mesh=mesh, **options)


def hsdp_reducing_in_bfloat16(count):
    """Its gradients are then copies of the buffers that it reduces."""
    return hsdp(count, mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.bfloat16))


def with_all_reduce_hooks(count):
    """Each layer has its own stream for its hook, and so for our step."""
    model = fsdp(count)
    for layer in model:
        layer.set_all_reduce_hook(lambda reduced: None, stream=torch.cuda.Stream())
    return model


def with_one_hook_stream(count):
    model, stream = fsdp(count), torch.cuda.Stream()
    for layer in model:
        layer.set_all_reduce_hook(lambda reduced: None, stream=stream)
    return model


def second_step(model, optimizer):
    """Returns its log. Each layer is a bucket."""
    step_in_backward(model, optimizer, buckets=len(model))
    with fake.busy(), fake.recording() as log:
        step_in_backward(model, optimizer, buckets=len(model))
        torch.ones(1, device="cuda")  # stands for whatever the program does next
    return log


@pytest.mark.parametrize("build", [fsdp, hsdp, with_all_reduce_hooks])
def test_kernels_follow_their_gradients_and_each_other_and_precede_what_comes_next(kind, build):
    model = build(4)
    log = second_step(model, kind(model.parameters()))
    kernels = log.triton_launches()
    assert {kernel.stream for kernel in kernels} - {torch.cuda.current_device()}, "all on the default stream"
    # They share a workspace.
    assert all(first.precedes(second) for first, second in itertools.pairwise([*kernels, log[-1]]))
    reduction = None
    for record in log:
        if isinstance(record, Message) and record.name in ("reduce_scatter", "all_reduce"):
            reduction = record
        elif record in kernels:
            assert reduction.precedes(record), record


def fills_a_buffer(record):
    """A reduce-scatter fills a layer's buffer. With whole shards, a copy on FSDP2's stream does."""
    is_side_copy = (
        isinstance(record, Copy) and record.stream != record.device and record.size >= LAYER_BYTES / 2
    )
    return is_side_copy or record.name == "reduce_scatter"


@pytest.mark.parametrize("build", [fsdp, hsdp, hsdp_reducing_in_bfloat16, with_one_hook_stream])
def test_a_gradients_buffer_is_not_filled_again_while_it_may_be_in_use(build):
    model = build(8)
    log = second_step(model, AdamW(model.parameters()))
    users, fills, kernels = collections.defaultdict(list), [], log.triton_launches()
    for record in log.of(Operation):
        if fills_a_buffer(record):
            assert all(user.precedes(record) for user in users[record.destination]), f"layer {len(fills)}"
            fills.append(record)
        elif record.name == "all_reduce" or record in kernels:
            users[fills[-1].destination].append(record)
    assert len(fills) == 8, len(fills)
    assert all(users.values())


@pytest.mark.parametrize(("build", "shards"), [(fsdp, 2), (hsdp, 1), (hsdp_reducing_in_bfloat16, 1)])
def test_few_of_the_gradients_are_held_at_once(build, shards):
    model, gradient_bytes = build(64), 64 * LAYER_BYTES / shards
    optimizer = AdamW(model.parameters())
    step_in_backward(model, optimizer)
    share = fake.peak_of(lambda: step_in_backward(model, optimizer)) / gradient_bytes
    assert share < 0.25, share  # a bucket, and the few whole layers that FSDP2 has in flight
    assert fake.peak_of(lambda: loss_of(model).backward()) >= gradient_bytes


def copying_without_blocking(tensor, *arguments, to=torch.Tensor.to, **options):
    """As FSDP2 copies a gradient to the host in torch 2.11 and 2.12, even if a hook is about to read it."""
    if "non_blocking" in options:
        options["non_blocking"] = True
    return to(tensor, *arguments, **options)


def test_under_cpu_offload_each_layer_steps_on_its_own_gradient():
    model, signs = sharded(layers(4), offload_policy=CPUOffloadPolicy()), [1.0, -1.0, 1.0, -1.0]
    for layer, sign in zip(model, signs):
        layer.weight.detach().to_local().zero_()
        # Kernels compute nothing here, but a copy gives the gradient its values.
        layer.set_all_reduce_hook(lambda reduced, sign=sign: reduced.copy_(torch.full(reduced.shape, sign)))
    optimizer = AdamW(model.parameters(), lr=0.1, weight_decay=0)
    with fake.busy(), mock.patch.object(torch.Tensor, "to", copying_without_blocking):
        step_in_backward(model, optimizer)
    means = [layer.weight.to_local().mean().item() for layer in model]
    assert means == pytest.approx([-0.1 * sign for sign in signs]), means


def test_a_torch_that_hides_its_buffers_elsewhere_steps_and_says_what_it_costs():
    model = hsdp(2)
    optimizer = AdamW(model.parameters())
    with (
        mock.patch.object(torch_private, "fsdp2_groups_by_parameter_id", side_effect=AttributeError("moved")),
        pytest.warns(UserWarning, match="cannot free gradients early in this torch: moved"),
        fake.recording() as log,
    ):
        step_in_backward(model, optimizer)
    assert log.triton_launches()
