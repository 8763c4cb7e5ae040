"""Under torch's DDP and FSDP1, ranks that differ on purpose get their own right results."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import (
    PostLocalSGDState,
    post_localSGD_hook,
)
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from fused_optim import AdamW, Muon, build_optimizer, clip_grad_norm_
from tests.support.ranks import counting_collectives, device

pytestmark = pytest.mark.ranks

SHARED = {"lr": 0.1, "weight_decay": 0.1}
SPLITTING = {
    "unasked": lambda model, **options: build_optimizer(model, optimizer_type="muon", **SHARED, **options),
    "asked": lambda model, **options: Muon(model, process_group=dist.group.WORLD, **SHARED, **options),
}


def before_wrapping(model):
    optimizer = Muon(model.module, process_group=dist.group.WORLD, **SHARED)
    optimizer.load_state_dict(optimizer.state_dict())
    return optimizer


SPLITTING["inner model"] = lambda model, **_: before_wrapping(model)
every_way = pytest.mark.parametrize("way", SPLITTING)


def layers():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(6, 6) for _ in range(4))).to(device(), torch.float64)


def backward(model, step):
    generator = torch.Generator().manual_seed(100 * step + dist.get_rank())
    model.zero_grad()
    model(torch.randn(5, 6, generator=generator).to(device(), torch.float64)).square().mean().backward()


def assert_same_on_all_ranks(tensor):
    first = tensor.detach().clone()
    dist.broadcast(first, 0)
    assert torch.equal(first, tensor)


def train_beside_one_process(model, optimizer, take_gradients, steps):
    """The twin is stepped by this rank's gradients, and knows of no other rank."""
    twin = layers()
    alone = Muon(twin, **SHARED)
    for step in steps:
        take_gradients(step)
        for theirs, ours in zip(twin.parameters(), model.parameters()):
            theirs.grad = ours.grad.clone()
        optimizer.step()
        alone.step()
        assert_close(list(model.parameters()), list(twin.parameters()))


@every_way
@pytest.mark.parametrize("first_local", [0, 2])
def test_steps_under_no_sync_are_each_ranks_own(way, first_local):
    model = DistributedDataParallel(layers())

    def take_gradients(step):
        if step < first_local:
            return backward(model, step)
        with model.no_sync():
            return backward(model, step)

    steps = range(3 + dist.get_rank())  # local SGD need not keep in step
    train_beside_one_process(model, SPLITTING[way](model), take_gradients, steps)


@every_way
def test_torchs_post_local_sgd_hook_gives_each_rank_its_own_steps(way):
    model, (own, _) = DistributedDataParallel(layers()), dist.new_subgroups(1)
    model.register_comm_hook(PostLocalSGDState(None, own, start_localSGD_iter=1), post_localSGD_hook)
    train_beside_one_process(model, SPLITTING[way](model), lambda step: backward(model, step), range(3))


@every_way
def test_accumulating_under_no_sync_still_splits_the_work(way):
    optimizer = SPLITTING[way](model := DistributedDataParallel(layers()))
    for step in range(3):
        with model.no_sync():
            backward(model, step)
        backward(model, step)
        with counting_collectives() as counts:
            optimizer.step()
    assert (counts["all_reduce"], counts["all_gather"]) == (1, 1)


@every_way
def test_uneven_batches_under_join_train(way):
    optimizer = SPLITTING[way](model := DistributedDataParallel(layers()))
    with model.join():
        train_beside_one_process(model, optimizer, lambda step: backward(model, step), range(dist.get_rank()))
    assert_same_on_all_ranks(model.module[1].weight)


@pytest.mark.parametrize("block", ["no_sync", "join"])
@pytest.mark.parametrize("given", ["wrapper", "earlier wrapper", "tensors"])
def test_zero_refuses_steps_that_are_a_ranks_own(block, given):
    model = first = DistributedDataParallel(layers())
    params = [{"params": list(model.parameters())}] if given == "tensors" else model
    optimizer = AdamW(params, use_distributed_optimizer=True, process_group=dist.group.WORLD)
    if given == "earlier wrapper":
        model = DistributedDataParallel(first.module)
    with getattr(model, block)():
        backward(model, 0)
        with pytest.raises(RuntimeError, match=rf"{block}\(\).*With ZeRO-1"):
            optimizer.step()
    assert_close(model.module.state_dict(), layers().state_dict(), rtol=0, atol=0)


def with_an_ignored_layer():
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model := layers(), ["1.weight"])
    return DistributedDataParallel(model)


@pytest.mark.parametrize("way", [*SPLITTING, "zero"])
def test_a_weight_that_ddp_ignores_stays_each_ranks_own(way):
    model = with_an_ignored_layer()
    optimizer = SPLITTING.get(way, SPLITTING["unasked"])(model, use_distributed_optimizer=way == "zero")
    train_beside_one_process(model, optimizer, lambda step: backward(model, step), range(3))


@pytest.mark.parametrize("clips_from", [0, 1])
def test_clipping_beside_an_ignored_weight_keeps_the_others_equal(clips_from):
    optimizer = AdamW(model := with_an_ignored_layer(), 0.1)
    for step in range(3):
        optimizer.max_grad_norm = 1e-3 if step >= clips_from else None
        backward(model, step)
        optimizer.step()
    assert_same_on_all_ranks(optimizer.grad_norm)
    assert_same_on_all_ranks(model.module[2].weight)


def test_a_scheduler_that_holds_the_optimizer_can_be_saved():
    optimizer = SPLITTING["unasked"](model := DistributedDataParallel(layers()))
    backward(model, 0)
    optimizer.step()
    torch.save((model.module, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)), file := io.BytesIO())
    twin, scheduler = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for theirs, ours in zip(twin.parameters(), model.parameters()):
        theirs.grad = ours.grad.clone()
    scheduler.optimizer.step()
    optimizer.step()
    assert_close(twin.state_dict(), model.module.state_dict())


@pytest.mark.parametrize("way", [*SPLITTING, "alone", "tensors"])
@pytest.mark.parametrize("is_unfrozen_first", [False, True])
def test_a_layer_that_is_unfrozen_under_ddp_is_refused_until_it_is_wrapped_again(way, is_unfrozen_first):
    inner = layers()
    inner[1].requires_grad_(False)
    model = DistributedDataParallel(inner)
    inner[1].requires_grad_(is_unfrozen_first)
    optimizer = SPLITTING.get(way, AdamW)(list(inner.parameters()) if way == "tensors" else model)
    inner.requires_grad_()
    backward(model, 0)
    with pytest.raises(RuntimeError, match=r"1\.weight: its gradient differs.*wrap the model again"):
        optimizer.step()
    del model
    model = DistributedDataParallel(inner)
    for step in range(2):
        backward(model, step)
        optimizer.step()
    assert not torch.equal(inner[1].weight, layers()[1].weight)
    assert_same_on_all_ranks(inner[1].weight)


def test_an_optimizer_that_was_built_before_the_wrapper_refuses_an_unfrozen_layer():
    inner = layers()
    inner[1].requires_grad_(False)
    optimizer, model = AdamW(inner), DistributedDataParallel(inner)
    backward(model, 0)
    optimizer.step()
    inner.requires_grad_()
    backward(model, 1)
    with pytest.raises(RuntimeError, match="wrap the model again"):
        optimizer.step()


def test_a_layer_that_is_frozen_after_wrapping_can_be_unfrozen():
    model = DistributedDataParallel(inner := layers(), find_unused_parameters=True)
    inner[1].requires_grad_(False)
    optimizer = AdamW(inner)
    for step in range(3):
        backward(model, step)
        optimizer.step()
        inner.requires_grad_()
    assert not torch.equal(inner[1].weight, layers()[1].weight)
    assert_same_on_all_ranks(inner[1].weight)


def test_a_replica_with_a_gradient_on_only_some_ranks_is_refused():
    optimizer = SPLITTING["asked"](model := DistributedDataParallel(layers()))
    backward(model, 0)
    if dist.get_rank() == 1:
        model.module[2].bias.grad = None
    with pytest.raises(RuntimeError, match=r"2\.bias: some ranks have a gradient"):
        optimizer.step()


@pytest.mark.parametrize("options", [{"decay_vectors": False}, {"hyperball": True}, {"mup": "spectral"}])
def test_options_that_fsdp1s_flat_parameter_would_lose_are_refused(options):
    with pytest.raises(ValueError, match="FSDP1 has flattened them together"):
        AdamW(FullyShardedDataParallel(layers(), device_id=device()), **options)


@pytest.mark.parametrize("strategy", ["FULL_SHARD", "NO_SHARD"])
@pytest.mark.parametrize("given", ["model", "tensors"])
@pytest.mark.parametrize("use_orig_params", [False, True])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_under_fsdp1_the_norm_is_the_whole_models(strategy, given, use_orig_params):
    whole, options = layers(), {"sharding_strategy": ShardingStrategy[strategy], "device_id": device()}
    sharded = FullyShardedDataParallel(copy.deepcopy(whole), use_orig_params=use_orig_params, **options)
    params = {"model": sharded, "tensors": list(sharded.parameters())}
    optimizer = AdamW(params[given], max_grad_norm=1.0)
    for model in (whole, sharded):
        model(torch.ones(6, device=device(), dtype=torch.float64)).sum().backward()
    optimizer.step()
    assert_close(optimizer.grad_norm, nn.utils.clip_grad_norm_(whole.parameters(), 1.0))
    assert_close(clip_grad_norm_(sharded.parameters(), 1.0), optimizer.grad_norm)
