"""Costs that can be counted. Times are in bench/."""

import sys
from unittest import mock

import pytest
import torch
from torch import nn

from fused_optim import AdamW, Muon
from fused_optim.planning import planner
from fused_optim_kernels import newton_schulz
from tests.support.models import mixed_optimizer
from tests.support.operations import second_step
from tests.support.targets import CPU, HAS_GPU, TARGETS, Target
from tests.support.tensors import params_of

compiled_targets = pytest.mark.parametrize("target", [t for t in TARGETS if t.backend != "eager"], ids=str)


@compiled_targets
def test_operations_do_not_grow_with_tensors_or_groups(target, kind):
    def count(copies):
        groups = [{"params": [target.param(4, 6)], "lr": 0.1 / (copy + 1)} for copy in range(copies)]
        return second_step(kind(groups, max_grad_norm=1, skip_nonfinite=True, backend=target.backend)).counts

    assert count(1) == count(6)


@pytest.mark.parametrize("layout", [lambda t: t, lambda t: t.mT.contiguous().mT])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_step_allocates_nothing_that_grows_with_the_weights(kind, layout, dtype):
    def allocated(side):
        params = [CPU.param(side, side, dtype=dtype), CPU.param(3, side, 2 * side, dtype=dtype)]
        for param in params:
            param.grad = layout(param.grad)
        return second_step(kind(params, max_grad_norm=1, backend="cpu")).allocated

    assert allocated(8) == allocated(128) < 1024


def test_no_step_reads_a_value_on_the_host(target, kind):
    optimizer = mixed_optimizer(kind, target, max_grad_norm=1, skip_nonfinite=True)
    assert not second_step(optimizer).counts.keys() & {"_local_scalar_dense", "item", "nonzero", "equal"}


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_no_step_waits_for_a_gpu(kind):
    lr = torch.tensor(0.1, device="cuda")
    optimizer = mixed_optimizer(kind, Target("triton", "cuda"), lr=lr, max_grad_norm=1, skip_nonfinite=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(entry["step"] == 2 for entry in optimizer.state.values())


def test_an_ordinary_run_plans_once(kind):
    optimizer = mixed_optimizer(kind, CPU)
    with mock.patch.object(planner, "DevicePlan", wraps=planner.DevicePlan) as planning:
        for step in range(5):
            for index, param in enumerate(params_of(optimizer)):
                param.data = param.data.clone()
                param.grad = None if index + 1 == step else torch.ones_like(param)
            optimizer.param_groups[0].update(lr=0.1 / (step + 1), weight_decay=0.1 * step)
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
    assert planning.call_count == 1


@pytest.mark.parametrize(("cap", "matrices"), [(0, 1), (2.5, 2), (100, 6)])
def test_the_workspace_keeps_to_its_cap_or_to_one_matrix(target, cap, matrices):
    one = newton_schulz.workspace_bytes(16, 32, target.kernels().matrix_dtype)
    optimizer = Muon([target.param(6, 16, 32)], max_workspace_bytes=int(cap * one), backend=target.backend)
    optimizer.step()
    assert [device.memory.nbytes for device in optimizer._runtime.planner.plan.devices] == [matrices * one]


def test_adamw_needs_no_workspace():
    optimizer = mixed_optimizer(AdamW, CPU)
    optimizer.step()
    assert [device.memory.nbytes for device in optimizer._runtime.planner.plan.devices] == [0]


def test_first_gradients_that_keep_arriving_plan_twice_in_all(kind):
    params = [nn.Parameter(torch.ones(4, 4)) for _ in range(9)]
    optimizer = kind(params)
    with mock.patch.object(planner, "DevicePlan", wraps=planner.DevicePlan) as planning:
        for param in params:
            param.grad = torch.eye(4)
            optimizer.step()
    assert planning.call_count == 2
    assert [optimizer.state[param]["step"] for param in params] == list(range(9, 0, -1))


def calls_of(action):
    events = []
    sys.setprofile(lambda *_: events.append(None))
    try:
        action()
    finally:
        sys.setprofile(None)
    return len(events)


def test_scaling_every_weight_takes_linear_time():
    def calls(count):
        params = [nn.Parameter(torch.ones(2, dtype=torch.bfloat16), n % 2 == 0) for n in range(count)]
        optimizer = AdamW(params, master_weights="remainder")
        return calls_of(lambda: [optimizer.scale_weight_(param, 0.5) for param in params])

    calls(2)
    assert calls(100) < 11 * calls(10)


def test_a_bucket_for_each_weight_takes_linear_time():
    def calls(count):
        params = [nn.Parameter(torch.ones(2)) for _ in range(count)]
        optimizer = AdamW([{"params": [param]} for param in params])

        def step():
            with optimizer.step_in_backward(count):
                sum(params).sum().backward()

        return calls_of(step), calls_of(step)

    calls(2)
    assert all(many < 11 * few for many, few in zip(calls(100), calls(10)))
