import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn, update_bn
from torch.testing import assert_close

from fused_optim import AdamW, MultiOptimizer, Muon, build_optimizer, describe
from tests.support.interrupts import interrupted_at
from tests.support.modes import every_mode, saved
from tests.support.targets import CPU
from tests.support.tensors import assert_identical


def layers(dtype=torch.float32, device="cpu"):
    return nn.Sequential(nn.Linear(8, 130), nn.Linear(130, 8), nn.Linear(8, 3)).to(device, dtype)


def train(model, optimizer):
    for param in model.parameters():
        param.grad = torch.randn_like(param)
    optimizer.step()


def test_it_follows_torchs_averaged_model(target):
    model = layers(device=target.device)
    optimizer, theirs = (
        Muon(model, 0.1, ema_decay=0.8, backend=target.backend),
        AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8)),
    )
    theirs.update_parameters(model)  # which copies
    for _ in range(2):
        train(model, optimizer)
        theirs.update_parameters(model)
    with optimizer.averaged():
        assert_close(model.state_dict(), theirs.module.state_dict())


@every_mode
def test_it_reads_the_master_changes_no_bit_and_is_undone_exactly(kind, dtype, options):
    param = CPU.param(9, 130, dtype=dtype)
    twin, expected = nn.Parameter(param.detach().clone()), param.detach().float().clone()
    twin.grad = param.grad
    optimizer, plain = kind([param], 0.01, ema_decay=0.5, **options), kind([twin], 0.01, **options)
    for _ in range(3):
        optimizer.step()
        plain.step()
        expected.lerp_(next(iter(saved(plain, "master_param")), twin.detach()).float(), 0.5)
        with pytest.raises(KeyboardInterrupt), optimizer.averaged():  # noqa: PT012
            assert torch.equal(param, optimizer.state[param]["ema"].to(dtype))
            raise KeyboardInterrupt
        assert_close(
            (param, saved(optimizer, "master_param")), (twin, saved(plain, "master_param")), rtol=0, atol=0
        )
    assert_close(optimizer.state[param]["ema"], expected)


def test_it_starts_as_the_weights_that_the_first_step_finds():
    param = CPU.param(4, dtype=torch.complex64)
    optimizer = AdamW([param], 0, ema_decay=0.9)
    optimizer.state_dict()
    param.data.fill_(3)
    optimizer.step()
    assert optimizer.state[param]["ema"].tolist() == [3] * 4


def test_it_can_begin_in_a_run_or_at_a_resume():
    model = layers()
    train(model, optimizer := AdamW(model.parameters()))
    checkpoint, resumed = copy.deepcopy(optimizer.state_dict()), AdamW(model.parameters(), ema_decay=0.75)
    with pytest.warns(UserWarning, match="has no ema"):
        resumed.load_state_dict(checkpoint, keep_options=True)
    optimizer.param_groups[0]["ema_decay"] = 0.75
    for one in (optimizer, resumed):
        before = model[0].weight.detach().clone()
        train(model, one)
        assert_close(one.state[model[0].weight]["ema"], before.lerp(model[0].weight, 0.25))
    assert "AdamW ema_decay=0.75" in describe(optimizer)


def test_a_rule_can_leave_a_weight_out_and_children_are_covered():
    model = layers()
    rules = [{"pattern": "bias", "ema_decay": None}]
    optimizer = MultiOptimizer(model, {"all": build_optimizer(model, ema_decay="0.5", rules=rules)})
    train(model, optimizer)
    before = copy.deepcopy(model[0])
    with optimizer.averaged():
        assert torch.equal(model[0].bias, before.bias)
        assert not torch.equal(model[0].weight, before.weight)


def test_what_needs_the_weights_is_refused_inside_the_block():
    model = layers()
    optimizer, weight = Muon(model, ema_decay=0.5), model[0].weight
    checkpoint = optimizer.state_dict()
    actions = [optimizer.step, optimizer.state_dict, lambda: optimizer.load_state_dict(checkpoint)]
    actions += [lambda: optimizer.scale_weight_(weight, 2), lambda: optimizer.averaged().__enter__()]
    with optimizer.averaged():
        for action in actions:
            with pytest.raises(RuntimeError, match=r"0\.weight currently holds its moving average"):
                action()
    train(model, optimizer)
    with pytest.raises(ValueError, match="Build the optimizer with ema_decay"), Muon(model).averaged():
        pass


def normed():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 2))


def train_normed(model, optimizer, batches):
    for batch in batches:
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("from_model", [True, False])
def test_the_averages_get_statistics_of_their_own_as_in_torch(from_model):
    model, batches = normed(), torch.randn(3, 8, 4)
    optimizer = AdamW(model if from_model else model.parameters(), 0.1, ema_decay=0.8)
    theirs = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8))
    theirs.update_parameters(model)
    for batch in batches:
        train_normed(model, optimizer, [batch])
        theirs.update_parameters(model)
    before = copy.deepcopy(model.eval().state_dict())
    with pytest.raises(RuntimeError, match="update_bn"), optimizer.averaged():
        model(batches[0])
    with optimizer.averaged(keep_statistics=True):
        model(batches[0])
    update_bn(batches, theirs)
    with optimizer.averaged(None if from_model else model):
        update_bn(batches, model)
        assert_close(model(batches[0]), theirs.eval()(batches[0]))
    assert_identical(model.state_dict(), before)


def test_a_frozen_norm_and_another_models_norm_need_nothing():
    model, other, batches = normed(), normed(), torch.randn(2, 8, 4)
    model[1].requires_grad_(False).eval()
    train_normed(model, optimizer := AdamW(model, ema_decay=0.5), batches)
    with optimizer.averaged():
        assert model(batches[0]).shape == other(batches[0]).shape


@pytest.mark.parametrize("is_cast_back", [False, True])
def test_a_cast_inside_the_block_rounds_no_training_weight(is_cast_back):
    model = normed()
    optimizer = AdamW(model, ema_decay=0.5, rules=[{"pattern": "bias", "ema_decay": None}])
    train_normed(model, optimizer, torch.randn(2, 8, 4))
    before = copy.deepcopy(model.state_dict())
    outcome = contextlib.nullcontext() if is_cast_back else pytest.raises(RuntimeError, match="was cast")
    with outcome, optimizer.averaged(keep_statistics=True):
        model.bfloat16().to(torch.float32 if is_cast_back else torch.bfloat16)
    assert_identical(model.state_dict(), before)


def test_ctrl_c_anywhere_leaves_the_training_weights():
    model = nn.Linear(4, 2)
    train_normed(model, optimizer := AdamW(model, 0.1, ema_decay=0.5), torch.randn(2, 8, 4))
    before = copy.deepcopy(model.state_dict())
    for _ in range(2):  # the first fills caches
        with interrupted_at(0) as entered, optimizer.averaged():
            pass
    for call in range(1, len(entered) + 1):
        with pytest.raises(KeyboardInterrupt), interrupted_at(call), optimizer.averaged():
            pass
        assert_identical(model.state_dict(), before)
    optimizer.step()


def test_an_idle_weights_average_starts_anew_after_it_was_turned_off():
    params = [CPU.param(4), CPU.param(4)]
    optimizer, grad = AdamW(params, 0.5, ema_decay=0.9), params[0].grad
    for decay, params[0].grad in [(0.9, grad), (0.9, grad), (None, None), (0.9, grad)]:
        optimizer.param_groups[0]["ema_decay"], before = decay, params[0].detach().clone()
        optimizer.step()
    assert_close(optimizer.state[params[0]]["ema"], before.lerp(params[0], 0.1))


@pytest.mark.parametrize("first", ["idle", "skipped"])
def test_an_average_follows_its_weight_until_an_update(first):
    params = [CPU.param(4), CPU.param(4)]
    optimizer, grad = AdamW(params, 0.0, ema_decay=0.9, skip_above=1e3), params[0].grad
    params[0].grad = None if first == "idle" else grad * 1e9
    optimizer.step()
    optimizer.scale_weight_(params[0], 3.0)
    params[0].grad = grad
    optimizer.step()
    assert_close(optimizer.state[params[0]]["ema"], params[0].detach())
