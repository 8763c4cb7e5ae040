"""What a user holds stays live across a load, and a load that fails leaves it as it was."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

from fused_optim import AdamW, MultiOptimizer, Muon
from tests.support.models import Moe, by_name, train
from tests.support.tensors import assert_identical, through_a_file

pytestmark = pytest.mark.filterwarnings("ignore:The checkpoint overwrites")


def refuse(_):
    raise ValueError("not this one")


def weights_of(model):
    return copy.deepcopy(model.state_dict())


@pytest.mark.parametrize("held", ["list", "dicts", "tensor"])
@pytest.mark.parametrize("way", ["plain", "keep_options", "children"])
def test_an_lr_that_is_set_through_a_held_object_arrives_after_a_load(kind, held, way):
    model, lr = Moe(), torch.tensor(0.25)
    optimizer = kind(model, lr if held == "tensor" else 0.25)
    optimizer = MultiOptimizer(model, {"all": optimizer}) if way == "children" else optimizer
    groups = list(optimizer.param_groups) if held == "dicts" else optimizer.param_groups
    train(model, optimizer, [0])
    saved = copy.deepcopy(optimizer.state_dict())
    lr.fill_(0.5)
    optimizer.load_state_dict(saved, keep_options=way == "keep_options")
    if held == "tensor":
        assert lr == (0.5 if way == "keep_options" else 0.25)
        lr.zero_()
    else:
        for group in groups:
            group["lr"] = 0.0
    before = weights_of(model)
    train(model, optimizer, [1])
    assert_identical(model.state_dict(), before)


def test_a_held_state_shows_what_was_loaded(kind):
    train(model := Moe(), optimizer := kind(model), [0])
    saved, state = copy.deepcopy(optimizer.state_dict()), optimizer.state
    train(model, optimizer, [1, 2])
    optimizer.load_state_dict(saved)
    assert state[model.out.weight]["step"] == 1


def test_groups_that_share_a_tensor_but_were_saved_apart_get_their_own_rates():
    def build(rates):
        return AdamW([{"params": [nn.Parameter(torch.ones(2))], "lr": lr} for lr in rates])

    optimizer = build([torch.tensor(1.0)] * 2)
    optimizer.load_state_dict(build([0.5, 0.25]).state_dict())
    assert [float(group["lr"]) for group in optimizer.param_groups] == [0.5, 0.25]


@pytest.mark.parametrize("keep_options", [False, True])
@pytest.mark.parametrize("make", [float, torch.tensor])
def test_a_load_that_fails_late_leaves_the_groups_and_the_schedule(keep_options, make):
    def start(lr):
        optimizer = AdamW(model := Moe(), make(lr))
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    model, other, scheduler = start(0.5)
    train(model, other, range(2), scheduler)
    model, optimizer, scheduler = start(0.25)
    groups, (group,) = optimizer.param_groups, optimizer.param_groups
    optimizer.register_load_state_dict_post_hook(refuse)
    with pytest.raises(ValueError, match="not this one"):
        optimizer.load_state_dict(other.state_dict(), keep_options=keep_options)
    assert optimizer.param_groups is groups
    assert groups[0] is group
    assert group["lr"] == group["initial_lr"] == 0.25
    train(model, optimizer, [0], scheduler)
    assert group["lr"] == 0.125


def test_a_load_that_fails_undoes_the_regrouping_of_its_hook():
    optimizer = AdamW(params := [nn.Parameter(torch.ones(2)) for _ in range(2)])
    groups = optimizer.param_groups

    def regroup(optimizer, _):
        optimizer.param_groups = [groups[0] | {"params": [param]} for param in params]

    optimizer.register_load_state_dict_pre_hook(regroup)
    with pytest.raises(ValueError, match="parameters"):
        optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.param_groups is groups
    assert len(groups) == 1


def test_a_master_that_is_lost_some_steps_after_a_load_is_named():
    optimizer = AdamW(model := Moe().bfloat16(), master_weights="float32")
    train(model, optimizer, [0])
    optimizer.load_state_dict(optimizer.state_dict())
    train(model, optimizer, [1])
    del optimizer.state[model.out.weight]["master_param"]
    with pytest.warns(UserWarning, match="out.weight has state but no master"):
        train(model, optimizer, [2])


def test_a_named_checkpoint_that_has_lost_a_master_is_refused(kind):
    optimizer = kind(model := Moe().bfloat16(), master_weights="float32")
    train(model, optimizer, [0])
    saved = copy.deepcopy(get_optimizer_state_dict(model, optimizer))
    del saved["state"]["out.weight"]["master_param"]
    with pytest.raises(ValueError, match=r"out\.weight: the checkpoint is truncated"):
        set_optimizer_state_dict(model, optimizer, saved)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_hyperball_keeps_the_norm_of_weights_that_are_loaded_in_mid_run(kind, dtype):
    param = nn.Parameter(torch.randn(32, 16, dtype=dtype))
    param.grad = torch.randn_like(param)
    optimizer = kind([param], 1e-3, hyperball=True, weight_decay=0.0)
    optimizer.step()
    radius = optimizer.state[param]["radius"].clone()
    for _ in range(5):
        optimizer.step()
    assert torch.equal(optimizer.state[param]["radius"], radius)
    other = param.detach().mul_(3).clone()
    optimizer.step()
    assert (param - other).norm() < 0.01 * other.norm()


def test_a_frozen_weights_master_does_not_outlive_a_step_in_float32():
    optimizer = Muon(model := Moe().bfloat16(), master_weights="remainder")
    train(model, optimizer, [0])
    model.float().out.requires_grad_(False)
    with pytest.warns(UserWarning, match="its master weight is dropped"):
        train(model, optimizer, [1])
    assert not any("master_param" in entry for entry in optimizer.state.values())


@pytest.mark.parametrize("scale", [None, 2, 5])
def test_a_loaded_group_follows_a_tensor_lr_at_its_saved_scale(scale):
    def start(scale):
        (model := Moe()).out.requires_grad_(False)
        lr, rules = torch.tensor(0.5), [{"pattern": "^out|embed", "lr_scale": scale}] if scale else None
        return model, lr, AdamW(model, lr, rules=rules)

    model, _, old = start(2)
    train(model.requires_grad_(), old, [0])
    model, lr, optimizer = start(scale)
    optimizer.load_state_dict(copy.deepcopy(old.state_dict()))
    lr.fill_(0.125)
    train(model.requires_grad_(), optimizer, [1])
    rates = {name: float(rate) for name, rate in by_name(optimizer, "lr").items()}
    assert rates == {name: 0.25 if name.startswith(("out", "embed")) else 0.125 for name in rates}


def test_all_parts_of_an_added_group_follow_its_lr_under_a_scheduler():
    (model := Moe()).layers[0].requires_grad_(False)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer := Muon(model, 0.5), 1, 0.5)
    count = len(optimizer.param_groups)
    optimizer.add_param_group({"params": model.layers[0].requires_grad_().parameters(), "lr": 0.25})
    train(model, optimizer, [0], scheduler)
    optimizer.param_groups[-1]["lr"] = 0.01
    train(model, optimizer, [1])
    assert [group["lr"] for group in optimizer.param_groups[count:]] == [0.01] * 3


def test_a_run_with_small_state_goes_on_in_float64():
    optimizer = Muon(model := Moe(), algorithm="normuon", hyperball=True, ema_decay=0.5)
    train(model, optimizer, [0])
    resumed = Muon(twin := copy.deepcopy(model).double(), algorithm="normuon", hyperball=True, ema_decay=0.5)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    train(model.double(), optimizer, [1])
    train(twin, resumed, [1])
    assert_identical(model.state_dict(), twin.state_dict())


def test_an_array_of_betas_is_saved_as_numbers():
    optimizer = AdamW(Moe())
    optimizer.param_groups[0]["betas"] = np.array([0.5, 0.75])
    assert through_a_file(optimizer.state_dict())["param_groups"][0]["betas"] == (0.5, 0.75)
