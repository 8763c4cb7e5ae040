"""Without a GPU, a stand-in records and replays the step. See tests/support/graphs.py."""

import copy
import math

import pytest
import torch
from torch import nn

from fused_optim import AdamW, DynamicLossScaler, MultiOptimizer, OptimizerParamScheduler, build_optimizer
from tests.support.formulas import one_of_each
from tests.support.graphs import capturing, device_number
from tests.support.models import mixed_optimizer, mlp
from tests.support.modes import every_mode
from tests.support.targets import CPU, HAS_GPU, Target
from tests.support.tensors import assert_identical, params_of, snapshot

TARGET = Target("triton", "cuda") if HAS_GPU else CPU
DEVICE = TARGET.device


def rehearsed(kind, dtype=torch.float32, **options):
    optimizer = mixed_optimizer(kind, TARGET, dtype, **{"capturable": True, **options})
    optimizer.step()
    return optimizer


def capture(optimizer):
    with capturing(DEVICE) as graph:
        optimizer.step()
    return graph


def fill(grads, seed):
    torch.manual_seed(seed)
    for grad in grads:
        grad.copy_(torch.randn(grad.shape) * (math.inf if seed == 2 else 1))


def new_gradients(optimizer):
    for param in params_of(optimizer):
        param.grad = torch.zeros_like(param)
    return [param.grad for param in params_of(optimizer)]


def assert_same_progress(ours, theirs):
    assert_identical(snapshot(ours), snapshot(theirs))
    assert_identical(ours.grad_norm, theirs.grad_norm)
    assert ours.skipped_steps == theirs.skipped_steps


@every_mode
def test_replays_are_steps_and_mix_with_them(kind, dtype, options):
    options = {**options, "max_grad_norm": 1, "skip_nonfinite": True}
    lr = device_number(0.1, DEVICE)
    ours, theirs = rehearsed(kind, dtype, lr=lr, **options), rehearsed(kind, dtype, **options)
    static = new_gradients(ours)
    graph = capture(ours)
    assert_same_progress(ours, theirs)  # capturing is no step

    for step in range(6):
        lr.fill_(0.1 / (step + 1))
        for group in theirs.param_groups:
            group["lr"] = 0.1 / (step + 1)
        fill(new_gradients(theirs), step)
        theirs.step()
        fill(new_gradients(ours) if step == 3 else static, step)
        ours.step() if step in (0, 3) else graph.replay()
        assert_same_progress(ours, theirs)
    assert ours.skipped_steps == 1


def test_a_graph_keeps_its_addresses_when_a_later_step_has_others(kind):
    ours, theirs = rehearsed(kind), rehearsed(kind)
    static, graph = [param.grad for param in params_of(ours)], capture(ours)
    for optimizer in (ours, theirs):
        fill(new_gradients(optimizer), 0)
        optimizer.step()
    litter = [torch.zeros(size, dtype=torch.int64, device=DEVICE) for size in range(1, 40) for _ in range(8)]
    fill(static, 1)
    graph.replay()
    fill(new_gradients(theirs), 1)
    theirs.step()
    assert_same_progress(ours, theirs)
    assert not any(map(torch.any, litter))


def test_our_scheduler_drives_a_graph_whose_groups_have_other_scales():
    def run(lr, captures):
        model = mlp().to(DEVICE)
        optimizer = AdamW(
            [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr_mult": 3.0}],
            lr=lr,
            capturable=True,
        )
        scheduler = OptimizerParamScheduler(optimizer, 0, 0.1, 0, 2, 9, "cosine", 0.01, 0.01, 9, "constant")
        fill(new_gradients(optimizer), 0)
        optimizer.step()
        step = capture(optimizer).replay if captures else optimizer.step
        for _ in range(4):
            scheduler.step()
            step()
        return snapshot(optimizer)

    assert_identical(run(device_number(0.1, DEVICE), True), run(0.1, False))


def test_a_multi_optimizer_is_captured_whole():
    def build():
        model = mlp().to(DEVICE)
        options = {"capturable": True, "max_grad_norm": 1}
        children = {"a": build_optimizer(model[:3], optimizer_type="muon", **options)}
        optimizer = MultiOptimizer(model, children | {"b": AdamW(model[4].parameters(), **options)})
        fill(new_gradients(optimizer), 0)
        optimizer.step()
        return optimizer

    ours, theirs = build(), build()
    capture(ours).replay()
    theirs.step()
    assert_same_progress(ours, theirs)


CHANGES = {
    "a new lr": lambda optimizer: optimizer.param_groups[0].__setitem__("lr", 0.5),
    "a new weight_decay": lambda optimizer: optimizer.param_groups[1].update(weight_decay=0.5),
    "a new max_grad_norm": lambda optimizer: setattr(optimizer, "max_grad_norm", 2.0),
    "a new group": lambda optimizer: optimizer.add_param_group({"params": [("new", TARGET.param(4, 4))]}),
    "a loaded checkpoint": lambda optimizer: optimizer.load_state_dict(optimizer.state_dict()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_that_replays_would_miss_is_refused_until_the_graph_is_given_up(kind, change):
    ours, theirs = rehearsed(kind), rehearsed(kind)
    graph = capture(ours)
    with pytest.raises(RuntimeError, match=f"would miss {change}"):
        CHANGES[change](ours)
    graph.replay()
    theirs.step()
    assert_same_progress(ours, theirs)

    ours.param_groups[0]["capturable"] = False
    for optimizer in (ours, theirs):
        torch.manual_seed(0)
        CHANGES[change](optimizer)
        optimizer.step()
    assert_same_progress(ours, theirs)


def test_a_scheduler_that_replaces_a_float_lr_is_refused():
    optimizer = rehearsed(AdamW)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    capture(optimizer)
    with pytest.raises(RuntimeError, match="pass it as a tensor on the GPU"):
        scheduler.step()


def replace_a_step_count(optimizer):
    entry = optimizer.state[params_of(optimizer)[0]]
    entry["step"] = entry["step"].clone()


def transpose_a_gradient(optimizer):
    param = params_of(optimizer)[0]
    param.grad = param.grad.mT.contiguous().mT


@pytest.mark.parametrize("change", [replace_a_step_count, transpose_a_gradient])
def test_no_step_plans_again_in_a_graph_or_after_one(kind, change):
    before, after = rehearsed(kind), rehearsed(kind)
    capture(after)
    for optimizer in (before, after):
        change(optimizer)
    with pytest.raises(RuntimeError, match="take one ordinary step with the same settings first"):
        capture(before)
    with pytest.raises(RuntimeError, match="would miss a change in its parameters"):
        after.step()


def test_a_copy_is_held_by_no_graph(kind):
    optimizer = rehearsed(kind)
    capture(optimizer)
    for groups in (copy.deepcopy(optimizer).param_groups, optimizer.state_dict()["param_groups"]):
        assert {type(group) for group in groups} == {dict}


def test_what_cannot_be_captured_says_why(kind):
    def refused(optimizer, reason):
        with pytest.raises(RuntimeError, match=f"cannot be captured in a CUDA graph: .*{reason}"):
            capture(optimizer)

    refused(rehearsed(kind, capturable=False), "needs capturable=True")
    refused(
        mixed_optimizer(kind, TARGET, capturable=True), "take one ordinary step with the same settings first"
    )
    refused(rehearsed(kind, lr=torch.tensor(0.1)), "lr of .* is a tensor on the CPU")
    optimizer = rehearsed(kind)
    optimizer.skip_nonfinite = True
    refused(optimizer, "take one ordinary step with the same settings first")
    optimizer.add_param_group({"params": [("far", nn.Parameter(torch.empty(4, 4, device="meta")))]})
    refused(optimizer, "far is on meta")
    scaler, optimizer = DynamicLossScaler(), rehearsed(kind)
    with pytest.raises(RuntimeError, match="DynamicLossScaler"), capturing(DEVICE):
        scaler.step(optimizer)


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_a_step_runs_on_the_current_stream(kind):
    ours, theirs, stream = rehearsed(kind), rehearsed(kind), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)  # a launch on another stream would overtake the doubling
        for param in params_of(ours):
            param.grad *= 2
        ours.step()
    torch.cuda.synchronize()
    for param in params_of(theirs):
        param.grad *= 2
    theirs.step()
    assert_same_progress(ours, theirs)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_each_tensor_is_updated_on_its_own_device(kind):
    def run(devices):
        torch.manual_seed(0)
        params = [Target("triton", device).param(32, 48) for device in devices]
        kind(params, max_grad_norm=1e9).step()
        return [param.detach().cpu() for param in params]

    assert_identical(run(["cuda:1", "cuda:0"]), run(["cuda:0", "cuda:0"]))


@pytest.mark.parametrize("options", [{}, {"master_weights": "stochastic", "state_dtype": torch.int8}])
def test_sums_over_rows_and_columns_and_averages_replay(options):
    options = options | {"capturable": True, "skip_nonfinite": True}
    ours, theirs = (one_of_each(TARGET, torch.bfloat16, **options)[1] for _ in range(2))
    ours.step()
    theirs.step()
    static, graph = new_gradients(ours), capture(ours)
    for step in range(4):
        fill(new_gradients(theirs), step)
        theirs.step()
        fill(static, step)
        graph.replay()
        assert_same_progress(ours, theirs)


@pytest.mark.parametrize("is_inside", [False, True])
def test_replays_see_the_gradients_that_follow_a_default_zero_grad(kind, is_inside):
    ours, theirs = rehearsed(kind), rehearsed(kind)
    with capturing(DEVICE) as graph:
        ours.step()
        if is_inside:
            ours.zero_grad()
    for step in range(2):
        for optimizer in (ours, theirs):
            if not (is_inside and step and optimizer is ours):
                optimizer.zero_grad()
            torch.manual_seed(step)
            sum((param * torch.randn_like(param)).sum() for param in params_of(optimizer)).backward()
        graph.replay()
        theirs.step()
        assert_same_progress(ours, theirs)


def test_gradients_that_were_kept_for_one_graph_are_not_summed_by_another():
    optimizer = rehearsed(AdamW)
    capture(optimizer)
    optimizer.zero_grad()
    with pytest.raises(RuntimeError, match="would add to them at each replay"):
        capture(optimizer)
    optimizer.param_groups[0]["capturable"] = False
    optimizer.zero_grad()
    assert all(param.grad is None for param in params_of(optimizer))
