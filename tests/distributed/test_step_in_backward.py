import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

from fused_optim import AdamW
from fused_optim.planning import planner
from tests.support.host_memory import apart_from_the_host
from tests.support.layouts import mesh, start
from tests.support.modes import MODES
from tests.support.ranks import device
from tests.support.tensors import assert_identical

pytestmark = pytest.mark.ranks


def local_state(optimizer):
    values = (value for entry in optimizer.state.values() for value in entry.values())
    return [value.to_local() if hasattr(value, "to_local") else value for value in values]


def assert_as_the_ordinary_step(layout, rule, dtype, options):
    results = []
    for is_ours in (True, False):
        run = start(layout, dtype)
        options = options | {"max_grad_norm": None, "track_norms": True}
        optimizer = run.optimizer(rule, **options)
        for step in range(3):
            if step == 1:
                run.backward(10)  # an earlier microbatch
            is_steady = mock.patch.object(planner, "Plan", side_effect=AssertionError("planned again"))
            with (
                is_steady if step == 1 else contextlib.nullcontext(),
                optimizer.step_in_backward(buckets=3) if is_ours else contextlib.nullcontext(),
            ):
                run.backward(step)
                waiting = sum(p.grad is not None for group in optimizer.param_groups for p in group["params"])
            if not is_ours:
                optimizer.step()
                optimizer.zero_grad()
            if step == 1 and is_ours:  # saved and resumed in the host's memory
                with apart_from_the_host():
                    optimizer.offload()
                    saved, optimizer = copy.deepcopy(optimizer.state_dict()), run.optimizer(rule, **options)
                    optimizer.offload()
                    optimizer.load_state_dict(saved)
                    optimizer.reload()
        assert all(param.grad is None for param in run.model.parameters())
        results.append((run.weights(), local_state(optimizer), optimizer.norms().flat(), waiting))
    ours, theirs = results
    assert_identical(ours[:2], theirs[:2])
    assert ours[2] == pytest.approx(theirs[2], rel=1e-6)
    assert ours[3] < theirs[3]


@pytest.mark.parametrize("mode", MODES)
def test_fsdp2_has_the_ordinary_steps_bits_in_every_mode(mode):
    assert_as_the_ordinary_step("fsdp", "all", *MODES[mode])


@pytest.mark.parametrize(
    "layout",
    ["fsdp", "offload", "hsdp", "tp", "sequence", "fsdp+tp", "ep+fsdp1", "ep stripped", "pp+fsdp+tp"],
)
def test_other_layouts(layout):
    assert_as_the_ordinary_step(layout, "muon", torch.float32, {"state_dtype": torch.int8})


def test_unreduced_gradients_are_refused():
    for layout in ("ddp", "zero1"):
        run = start(layout)
        with pytest.raises(ValueError, match=r"DistributedDataParallel.*fully_shard"):
            run.optimizer("adamw", max_grad_norm=None).step_in_backward().__enter__()
    model = nn.Linear(2, 2, device=device())
    with pytest.raises(ValueError, match="process_group that contains only this rank"):
        AdamW(model.parameters()).step_in_backward().__enter__()
    optimizer = AdamW(model.parameters(), process_group=mesh(others=-1, alone=1)["alone"])
    with optimizer.step_in_backward():
        model(torch.ones(2, device=device())).sum().backward()
    assert optimizer.state[model.bias]["step"] == 1


def test_ranks_whose_gradients_differ_all_raise():
    params = [nn.Parameter(distribute_tensor(torch.ones(8), mesh(dp=-1), [Shard(0)])) for _ in range(2)]
    loss = params[dist.get_rank() == 0].to_local().sum()
    with pytest.raises(RuntimeError, match="same DTensors"), AdamW(params).step_in_backward():
        loss.backward()


def test_ranks_whose_buckets_differ_all_raise():
    optimizer = start("fsdp").optimizer("adamw", max_grad_norm=None)
    with pytest.raises(ValueError, match="the same value of buckets"):
        optimizer.step_in_backward(2 + dist.get_rank()).__enter__()


@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_rank_that_calls_step_raises_with_those_in_the_block(steps_before):
    optimizer = (run := start("fsdp")).optimizer("adamw", max_grad_norm=None)
    for _ in range(steps_before):
        with optimizer.step_in_backward():
            run.backward(0)
    run.backward(1)
    begin = optimizer.step_in_backward().__enter__ if dist.get_rank() else optimizer.step
    with pytest.raises(RuntimeError, match=r"step_in_backward\(\) with.*same kind of step"):
        begin()
    optimizer.step()


def two_vectors():
    return [nn.Parameter(distribute_tensor(torch.ones(8), mesh(dp=-1), [Shard(0)])) for _ in range(2)]


def test_a_dtensor_waits_on_all_ranks_if_one_has_an_alias():
    aliases = [
        lambda weight: weight.detach().to_local(),
        lambda weight: weight.data.to_local(),
        torch.no_grad()(lambda weight: weight.to_local()),
    ]
    results = []
    for is_ours in (True, False):
        optimizer = AdamW(params := two_vectors(), lr=0.1)
        first, last = params
        for alias in aliases:
            factor = alias(last) if dist.get_rank() else alias(last).clone()
            x = checkpoint(factor.mul, first.to_local(), use_reentrant=False)
            with optimizer.step_in_backward() if is_ours else contextlib.nullcontext():
                (x * last.to_local()).square().sum().backward()
            if not is_ours:
                optimizer.step()
                optimizer.zero_grad()
        results.append(local_state(optimizer))
    assert_identical(*results)


def test_a_stepped_dtensor_cannot_be_read_nor_its_gradient_clipped():
    first, last = params = two_vectors()
    optimizer, kind = AdamW(zip(("first", "last"), params)), type(last)
    x = checkpoint(lambda x: x * last.detach().to_local(), first.to_local(), use_reentrant=False)
    with pytest.raises(RuntimeError, match="last was read in the backward"), optimizer.step_in_backward():
        (x * last.to_local()).sum().backward()
    actions = (first * last).to_local().sum().backward, lambda: nn.utils.clip_grad_norm_(params, 1)
    with pytest.raises(RuntimeError, match="its gradient was read"), optimizer.step_in_backward():
        [action() for action in actions]
    assert type(last) is kind


def test_fsdp2_cannot_gather_a_stepped_weight_again():
    model = nn.Sequential(*(nn.Linear(4, 4, device=device()) for _ in range(2)))
    for module in (*model, model):
        fully_shard(module, mesh=mesh(dp=-1))
    x = torch.ones(4, device=device(), requires_grad=True)
    x.register_hook(torch.no_grad()(model[1]))
    optimizer, loss = AdamW(model.named_parameters()), model(x).sum()
    with pytest.raises(RuntimeError, match=r"1\.\w+ was read in the backward"), optimizer.step_in_backward():
        loss.backward()
