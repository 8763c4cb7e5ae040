import copy

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict
from torch.distributed.checkpoint.stateful import Stateful

from fused_optim import AdamW, MultiOptimizer, Muon, OptimizerParamScheduler, clip_grad_norm_
from tests.support.models import Moe, train
from tests.support.tensors import assert_identical, snapshot


def halves(model):
    named = list(model.named_parameters())
    return [pair for pair in named if "experts" in pair[0]], [
        pair for pair in named if "experts" not in pair[0]
    ]


def multi(model, **options):
    experts, others = halves(model)
    return MultiOptimizer(
        model, {"ep": Muon(experts, **options), "non_ep": AdamW(others, **options)}, ["ep", "non_ep"]
    )


def one(model, **options):
    experts, others = halves(model)
    adamw = {"use_muon": False, "betas": (0.9, 0.999), "weight_decay": 0.01}
    return Muon([{"params": experts}, {"params": others, **adamw}], **options)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("schedule", ["torch's", "ours"])
def test_it_clips_and_is_scheduled_as_one_optimizer(schedule):
    results = []
    for build in (multi, one):
        model = Moe()
        optimizer = build(model, lr=0.1, max_grad_norm=0.1)
        if schedule == "ours":
            scheduler = OptimizerParamScheduler(optimizer, 0, 0.1, 0, 1, 5, "linear", 0.1, 0.1, 5, "constant")
        else:
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        train(model, optimizer, range(4), scheduler)
        results.append((model.state_dict(), optimizer.grad_norm))
    torch.testing.assert_close(*results)


def test_a_nan_in_one_child_skips_all():
    model = Moe()
    optimizer = multi(model)
    optimizer.skip_nonfinite = True
    model(torch.arange(3)).sum().backward()
    model.out.weight.grad[0, 0] = torch.nan
    optimizer.step()
    assert_identical(model.state_dict(), Moe().state_dict())
    assert optimizer.skipped_steps == 1


def test_the_interface():
    model, calls = Moe(), []
    optimizer = multi(model)
    assert isinstance(optimizer, torch.optim.Optimizer)
    assert isinstance(optimizer, Stateful)
    assert (len(optimizer), len(optimizer.param_groups), len(optimizer.state)) == (
        2,
        2,
        len([*model.parameters()]),
    )
    for name, hooked in (("all", optimizer), ("ep", optimizer.optimizers_dict["ep"])):
        hooked.register_step_pre_hook(lambda *_, name=name: calls.append(f"before {name}"))
        hooked.register_step_post_hook(lambda *_, name=name: calls.append(f"after {name}"))

    def closure():
        calls.append("closure")
        model(torch.arange(3)).sum().backward()
        return 7

    assert optimizer.step(closure) == 7
    assert calls == ["before all", "closure", "before ep", "after ep", "after all"]
    optimizer.zero_grad()
    assert all(param.grad is None for param in model.parameters())


def test_the_state_dict_has_torchs_flat_keys_and_resumes():
    model, resumed_model = Moe(), Moe()
    optimizer, resumed = multi(model, lr=0.1), multi(resumed_model)
    train(model, optimizer, range(2))
    flat = StateDictOptions(flatten_optimizer_state_dict=True)
    theirs = get_optimizer_state_dict(model, optimizer.optimizers_dict.values(), options=flat)
    assert optimizer.state_dict().keys() == theirs.keys()
    resumed_model.load_state_dict(model.state_dict())
    resumed.load_state_dict(optimizer.state_dict())
    copied = copy.deepcopy(optimizer)
    for run in (optimizer, resumed, copied):
        train(run.model, run, range(2, 4))
    assert_identical(snapshot(resumed), snapshot(optimizer))
    assert_identical(snapshot(copied), snapshot(optimizer))


def test_torchs_optimizers_can_be_children_unless_it_clips():
    def build(model):
        experts, others = halves(model)
        return MultiOptimizer(model, {"ep": Muon(experts), "non_ep": torch.optim.AdamW(others)})

    model, expected = Moe(), Moe()
    first, second = build(model), build(model)
    train(model, first, range(2))
    second.load_state_dict(first.state_dict())
    train(model, second, range(2, 4))
    train(expected, one(expected), range(4))
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    with pytest.raises(ValueError, match="needs every child"):
        first.max_grad_norm = 1.0


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda saved: saved.update({"state.out.weight.exp_avg": torch.ones(1)}),
            "out.weight: saved exp_avg has",
        ),
        (lambda saved: saved.update({"param_groups.out.weight.lr": 9}), "were saved in different groups"),
        (lambda saved: saved.clear(), "is not in the checkpoint, which must be a flat one"),
    ],
)
def test_a_checkpoint_that_does_not_fit_one_child_changes_none(damage, message):
    model = Moe()
    optimizer = multi(model)
    saved = copy.deepcopy(optimizer.state_dict())
    train(model, optimizer, [0])
    before = snapshot(optimizer)
    damage(saved)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_identical(snapshot(optimizer), before)


def test_bad_input():
    model = Moe()
    twice = MultiOptimizer(model, {key: AdamW(model.named_parameters()) for key in "ab"})
    with pytest.raises(KeyError, match="and in another child"):
        twice.state_dict()
    with pytest.raises(ValueError, match="would be updated twice"):
        twice.step()
    with pytest.raises(ValueError, match="key_names must list each"):
        MultiOptimizer(model, twice.optimizers_dict, ["a"])
    twice.optimizers_dict["a"].max_grad_norm = 1.0
    with pytest.raises(ValueError, match="with the same max_grad_norm"):
        MultiOptimizer(model, twice.optimizers_dict)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"process_group": 0}, "process_group must be a process group"),
        ({"use_distributed_optimizer": True}, "needs a process_group"),
        ({"replicas": {"(": 1}}, "not a valid regular expression"),
        ({"replicas": {"a": 0}}, "each count in replicas must be an integer of at least 1"),
    ],
)
def test_bad_arguments_about_ranks(kind, options, message):
    with pytest.raises(ValueError, match=message):
        kind([nn.Parameter(torch.ones(2, 2))], **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize("limit", [0.5, 1e3])
def test_standalone_clipping_is_torchs_in_one_process(dtype, limit):
    ours = [nn.Parameter(torch.ones(shape, dtype=dtype)) for shape in ((3, 5), (), (0,), (9000,), (2,))]
    for param in ours[:-1]:
        param.grad = torch.randn(param.shape[::-1], dtype=dtype).t()
    theirs = copy.deepcopy(ours)
    for param, original in zip(theirs[:-1], ours):
        param.grad = original.grad.clone()
    torch.testing.assert_close(
        clip_grad_norm_([*ours, ours[0]], limit), nn.utils.clip_grad_norm_(theirs, limit)
    )
    torch.testing.assert_close([p.grad for p in ours], [p.grad for p in theirs])


def test_standalone_clipping_does_not_overflow_and_refuses_bad_input():
    param = nn.Parameter(torch.ones(4))
    param.grad = torch.full((4,), 1e20)
    assert clip_grad_norm_(param, 2.0) == pytest.approx(2e20)
    torch.testing.assert_close(param.grad, torch.ones(4))
    param.grad[0] = torch.inf
    with pytest.raises(RuntimeError, match="not finite"):
        clip_grad_norm_(param, 2.0, error_if_nonfinite=True)
    with pytest.raises(ValueError, match="norm_type must be 2"):
        clip_grad_norm_(param, 2.0, norm_type=1)


def test_state_is_a_view_through_which_writes_reach_the_children():
    train(model := Moe(), optimizer := multi(model), [0])
    param = model.out.weight
    (child,) = (child for child in optimizer.optimizers_dict.values() if param in child.state)
    entry = optimizer.state[param]
    del optimizer.state[param]
    assert param not in child.state
    assert optimizer.state.get(param) is None
    optimizer.state[param] = entry
    assert child.state[param] is entry
    assert set(optimizer.state) == set(model.parameters())
    optimizer.state.clear()
    train(model, optimizer, [1])
    assert {int(entry["step"]) for entry in optimizer.state.values()} == {1}
    with pytest.raises(KeyError, match="not a parameter of any of the MultiOptimizer's children"):
        optimizer.state[torch.ones(1)] = {}


def test_state_that_was_set_aside_can_be_put_back():
    optimizer = multi(model := Moe())
    train(model, optimizer, range(2))
    before, aside = snapshot(optimizer), optimizer.state
    optimizer.state = {}
    assert not any(entry["step"] for entry in optimizer.state.copy().values())
    optimizer.state = aside
    assert_identical(snapshot(optimizer), before)
