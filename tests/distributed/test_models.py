"""Real forward and backward passes under each layout, against one process."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from fused_optim import MultiOptimizer, MuP, OptimizerConfig, clip_grad_norm_
from fused_optim.planning import planner
from tests.support.layouts import LAYOUTS, MAX_NORM, mesh, start
from tests.support.ranks import warning_of_a_nan

pytestmark = pytest.mark.ranks

SHARDED = [layout for layout in LAYOUTS if layout != "single"]
# float64, in which only the order of sums differs. Newton-Schulz magnifies that on gradients of low rank.
CLOSE = {"rtol": 0, "atol": 1e-10}


def assert_matches(layout, run, single):
    found, expected = run.weights(), single.weights()
    for name in found:
        if layout == "ep stripped" and "experts" in name:
            expected[name] = expected[name].chunk(2)[mesh(efsdp=-1, ep=2)["ep"].get_local_rank()]
    torch.testing.assert_close(found, {name: expected[name] for name in found}, **CLOSE)


@pytest.mark.parametrize("rule", ["adamw", "muon"])
@pytest.mark.parametrize("layout", SHARDED)
def test_weights_and_norms_match_one_process(layout, rule):
    single, run = start("single"), start(layout)
    optimizer = run.optimizer(rule)
    norms = run.train(optimizer, [0])
    with mock.patch.object(planner, "Plan", side_effect=AssertionError("a steady run plans only once")):
        norms += run.train(optimizer, range(1, 4))
    assert isinstance(optimizer, MultiOptimizer) == layout.startswith("ep")
    assert all(type(norm) is torch.Tensor and norm > MAX_NORM for norm in norms)
    torch.testing.assert_close(norms, single.train(single.optimizer(rule), range(4)), **CLOSE)
    assert_matches(layout, run, single)


@pytest.mark.parametrize("layout", ["ddp", "sequence", "ep+fsdp1", "ep stripped", "pp+fsdp+tp"])
def test_standalone_clipping_matches_torchs_in_one_process(layout):
    single, run = start("single"), start(layout)
    norms = []
    for one, clip in ((single, torch.nn.utils.clip_grad_norm_), (run, clip_grad_norm_)):
        optimizer = one.optimizer("adamw", max_grad_norm=None, eps=1.0)  # so that the gradients' size counts
        one.backward(0)
        norms.append(clip(one.model.parameters(), MAX_NORM))
        optimizer.step()
    torch.testing.assert_close(*norms, **CLOSE)
    assert_matches(layout, run, single)


@pytest.mark.parametrize("rule", ["adamw", "muon"])
@pytest.mark.parametrize("layout", ["ddp", "zero1", "hsdp", "ep+fsdp0", "pp+tp"])
def test_a_nan_on_one_rank_skips_the_step_on_all(layout, rule):
    single, run = start("single"), start(layout)
    group = {"process_group": dist.group.WORLD} if layout == "ddp" else {}
    optimizer = run.optimizer(rule, skip_nonfinite=True, **group)
    run.train(optimizer, [0])
    run.backward(1)
    if dist.get_rank() == 0:
        grad = next(p.grad for name, p in run.model.named_parameters() if "experts" in name)
        (grad.to_local() if hasattr(grad, "to_local") else grad)[0, 0, 0] = torch.nan
    # Every rank skips, and so warns. Only the rank that holds the NaN knows its name.
    culprit = "The gradient of layers.0.experts.up" if dist.get_rank() == 0 else "A gradient or an update"
    with warning_of_a_nan(culprit):
        optimizer.step()
        assert optimizer.skipped_steps == 1  # on a GPU, this brings the warning
    optimizer.zero_grad()
    run.train(optimizer, [2])
    single.train(single.optimizer(rule), [0, 2])
    assert optimizer.skipped_steps == 1
    assert_matches(layout, run, single)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rule", ["adamw", "muon"])
@pytest.mark.parametrize("layout", ["ddp", "zero1"])
def test_replicas_stay_identical(layout, rule, dtype):
    run = start(layout, dtype)
    optimizer = run.optimizer(rule, process_group=dist.group.WORLD)
    run.train(optimizer, range(3))
    state = [] if layout == "zero1" else list(optimizer.state.values())
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, (run.weights(), state))
    torch.testing.assert_close(everyones[0], everyones[dist.get_rank()], rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("shards_state", [False, True])
def test_the_config_shards_the_state_over_ddps_group(shards_state):
    config = OptimizerConfig(use_distributed_optimizer=shards_state)
    model = start("ddp").model
    moment = config.build_optimizer(model).state[model.module.layers["0"].experts.up]["exp_avg"]
    held = moment.to_local() if shards_state else moment
    assert held.numel() * (dist.get_world_size() if shards_state else 1) == moment.numel()


@pytest.mark.parametrize("layout", ["fsdp+tp", "ep+fsdp1"])
def test_mup_initialises_shards_as_it_does_the_whole(layout):
    single, run = start("single"), start(layout)
    for one in (single, run):
        one.model.embed.padding_idx = 7
        torch.manual_seed(1)
        MuP().initialize(one.model)
    assert not single.model.embed.weight[7].any()
    assert_matches(layout, run, single)
