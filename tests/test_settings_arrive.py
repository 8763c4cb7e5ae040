"""A setting that the user makes arrives, no read is stale, and a call that fails changes nothing."""

import copy
import math
import multiprocessing
import pickle

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from fused_optim import AdamW, MultiOptimizer, Muon, OptimizerConfig, OptimizerParamScheduler, build_optimizer
from tests.support.models import by_name, mlp
from tests.support.targets import CPU
from tests.support.tensors import assert_identical, params_of, snapshot, take_steps, through_a_file, twin

CYCLES = {
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8),
    "cyclic": lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, step_size_up=2),
}
SCHEDULES = {
    **CYCLES,
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step),
    "multiplicative": lambda optimizer: lr_scheduler.MultiplicativeLR(optimizer, lambda _: 0.9),
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 2),
    "multi-step": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [1, 3]),
    "constant": lambda optimizer: lr_scheduler.ConstantLR(optimizer, total_iters=3),
    "linear": lambda optimizer: lr_scheduler.LinearLR(optimizer, 0.1, 0, total_iters=4),
    "exponential": lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.9),
    "polynomial": lambda optimizer: lr_scheduler.PolynomialLR(optimizer, 4),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 4, 0.01),
    "restarts": lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 3),
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=1),
    "averaging": lambda optimizer: torch.optim.swa_utils.SWALR(optimizer, 0.01, 3),
}


def run(optimizer, scheduler, steps):
    for step in steps:
        take_steps(optimizer, [step])
        scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))


def adamws_part(optimizer):
    return [param for group in optimizer.param_groups if "betas" in group for param in group["params"]]


def assert_follows_torch(optimizer, schedule, lr=0.1):
    twins = list(map(twin, adamws_part(optimizer)))
    theirs = torch.optim.AdamW(twins, lr, (0.9, 0.95), weight_decay=0.1)
    run(optimizer, schedule(optimizer), range(6))
    run(theirs, schedule(theirs), range(6))
    torch.testing.assert_close(adamws_part(optimizer), twins)
    assert {g["betas"] for g in optimizer.param_groups if "betas" in g} == {theirs.param_groups[0]["betas"]}


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("make", [float, torch.tensor])
def test_each_of_torchs_schedulers_steers_muons_adamw_groups_as_it_steers_torch(schedule, make):
    assert_follows_torch(Muon(mlp(), make(0.1)), SCHEDULES[schedule], make(0.1))


@pytest.mark.parametrize("order", ["am", "ma"])
@pytest.mark.parametrize("kind", [AdamW, torch.optim.AdamW])
def test_momentum_cycles_in_each_child(order, kind):
    model = mlp()
    others = [param for param in model.parameters() if param is not model[0].weight]
    children = {"m": Muon([model[0].weight]), "a": kind(others, 0.1, (0.9, 0.95), weight_decay=0.1)}
    assert_follows_torch(MultiOptimizer(model, children, order), CYCLES["one cycle"])


def test_a_beta_that_is_set_after_a_cycle_counts_and_is_resumed():
    optimizer, resumed = Muon(mlp()), Muon(mlp())
    run(optimizer, CYCLES["cyclic"](optimizer), range(3))
    optimizer.param_groups[1]["betas"] = (0.5, 0.6)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    for one in (optimizer, resumed, copy.deepcopy(optimizer)):
        take_steps(one, [3])
        assert one.param_groups[1]["betas"] == (0.5, 0.6)


def test_a_momentum_that_is_set_by_hand_is_muons_alone():
    optimizer = Muon(mlp())
    for group in optimizer.param_groups:
        group["momentum"] = 0.5
    take_steps(optimizer, [0])
    assert optimizer.param_groups[1]["betas"] == (0.9, 0.95)


def test_a_late_group_starts_at_the_cycles_momentum(kind):
    model = mlp()
    model[4].requires_grad_(False)
    optimizer = kind(model, rules=[{"pattern": "^4", "lr_scale": 2}])
    scheduler = CYCLES["one cycle"](optimizer)
    run(optimizer, scheduler, range(2))
    model.requires_grad_(True)(torch.ones(8)).sum().backward()
    first, *_, late = optimizer.param_groups
    assert late["param_names"][0] == "4.weight"
    assert late["betas"][0] == (first["momentum"] if kind is Muon else first["betas"][0]) != 0.9


@pytest.mark.parametrize("key", ["lr", "weight_decay"])
@pytest.mark.parametrize("detour", ["none", "load", "copy", "pickle", "data"])
def test_filling_a_tensor_reaches_the_groups_that_scale_it(kind, key, detour):
    def build(value):
        mup, rules = {"width": 8, "base_width": 2}, [{"pattern": "^0", "lr_scale": 4}]
        return kind(mlp(), rules=rules, mup=mup, **{key: value})

    optimizer, expected = build(held := torch.tensor(0.5)), build(0.125)
    if detour == "load":
        optimizer.load_state_dict(optimizer.state_dict())
    elif detour == "copy":
        optimizer, held = copy.deepcopy((optimizer, held))
    elif detour == "pickle":
        optimizer, held = pickle.loads(pickle.dumps((optimizer, held)))
    (held.data if detour == "data" else held).fill_(0.125)
    for one in (optimizer, expected):
        take_steps(one, [0])
    assert_identical(snapshot(optimizer), snapshot(expected))


def test_a_group_that_is_given_its_own_value_keeps_it():
    optimizer = AdamW(mlp(), lr := torch.tensor(0.5), rules=[{"pattern": "^0", "lr_scale": 4}])
    optimizer.param_groups[1]["lr"].fill_(1)
    optimizer.param_groups[0]["lr"].fill_(0.125)
    take_steps(optimizer, [0])
    assert [group["lr"] for group in optimizer.param_groups] == [lr, 1]


def test_groups_with_equal_tensors_stay_apart():
    model, lrs = mlp(), [torch.tensor(0.5) for _ in range(3)]
    groups = [{"params": layer.parameters(), "lr": lr} for layer, lr in zip(model[::2], lrs)]
    optimizer = build_optimizer(model, param_groups=groups)
    lrs[1].fill_(0.25)
    assert [by_name(optimizer, "lr")[f"{layer}.bias"] for layer in (0, 2, 4)] == [0.5, 0.25, 0.5]


def test_a_groups_list_of_betas_stays_the_callers():
    def trained(kind):
        torch.manual_seed(0)
        optimizer = kind([{"params": [CPU.param(4)], "betas": (betas := [0.9, 0.99])}], 0.1)
        take_steps(optimizer, [0, 1])
        betas[0] = 0.5
        take_steps(optimizer, [2])
        return params_of(optimizer)

    torch.testing.assert_close(trained(AdamW), trained(torch.optim.AdamW))


@pytest.mark.parametrize("name", ["normuon ", " NorMuon"])
@pytest.mark.parametrize("where", ["model", "argument", "group"])
def test_an_algorithm_is_found_whatever_its_spaces_and_case(name, where):
    model = mlp()
    if where == "group":
        optimizer = Muon([{"params": [model[0].weight], "algorithm": name}])
    else:
        optimizer = Muon(model if where == "model" else [model[0].weight], algorithm=name)
    assert "row_exp_avg_sq" in optimizer.state[model[0].weight]


@pytest.mark.parametrize("name", ["normoun", "nor-muon", "adam", "dion", "lion"])
def test_no_step_is_taken_with_another_algorithm_than_was_asked_for(name):
    optimizer = Muon([CPU.param(4, 4)])
    optimizer.param_groups[0]["algorithm"] = name
    with pytest.raises(ValueError, match=f"algorithm must be one of .*{name}|{name}. contradicts use_muon"):
        optimizer.step()


def test_an_attribute_that_would_change_nothing_cannot_be_set():
    optimizer = Muon(model := mlp())
    with pytest.raises(AttributeError, match="set betas in AdamW's param_groups"):
        optimizer.adamw_betas = (0.5, 0.5)
    with pytest.raises(AttributeError, match=r"Set backend on .* children"):
        MultiOptimizer(model, {"only": optimizer}).backend = "eager"


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0}, {"track_norms": True}], ids=str)
@pytest.mark.parametrize("clips_values", [False, True])
def test_the_reads_show_a_step_that_torchs_scaler_skips(kind, options, clips_values):
    optimizer, scaler = kind(model := mlp(), **options), torch.amp.GradScaler("cpu")
    for overflows, skipped in ((False, 0), (True, 1), (True, 2), (False, 2)):
        scaler.scale(model(torch.ones(8)).sum()).backward()
        model[2].bias.grad[0] = math.inf if overflows else 0
        scaler.unscale_(optimizer)
        if clips_values:
            nn.utils.clip_grad_value_(model.parameters(), 1)
        before = snapshot(optimizer)
        scaler.step(optimizer)
        scaler.update()
        model.zero_grad()

        assert optimizer.skipped_steps == skipped
        if overflows:
            assert_identical(snapshot(optimizer), before)
        if "max_grad_norm" in options:
            assert optimizer.grad_norm.isfinite() != overflows
        if "track_norms" in options:
            assert optimizer.norms().skipped == overflows
        if not clips_values:
            assert optimizer.nonfinite_gradients() == ["2.bias"] * overflows


@pytest.mark.slow
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="it needs fork")
@pytest.mark.parametrize("steps_before", [0, 1])
def test_forked_workers_count_in_shared_state(steps_before):
    def trained(kind):
        param = nn.Parameter(torch.ones(4).share_memory_())
        optimizer = kind([param], 0.1)
        take_steps(optimizer, range(steps_before))
        blank = {"step": torch.zeros(()), "exp_avg": torch.zeros(4), "exp_avg_sq": torch.zeros(4)}
        for key, value in blank.items():
            optimizer.state[param].setdefault(key, value).share_memory_()
        for seeds in ([1, 2], [3]):
            worker = multiprocessing.get_context("fork").Process(target=take_steps, args=(optimizer, seeds))
            worker.start()
            worker.join()
        take_steps(optimizer, [4])
        return snapshot(optimizer)

    torch.testing.assert_close(trained(AdamW), trained(torch.optim.AdamW))


def test_a_constructor_that_fails_leaves_its_groups_as_they_were():
    model = mlp()
    groups = [{"params": iter([("w", model[0].weight)])}, {"params": model[2].named_parameters()}]
    with pytest.raises(ValueError, match="bias"):
        Muon(groups, lr=0.5)
    assert [list(group) for group in groups] == [["params"]] * 2
    optimizer = AdamW(groups)
    assert by_name(optimizer, "lr") == dict.fromkeys(["w", "weight", "bias"], 1e-3)


def test_a_call_that_fails_does_not_use_up_a_groups_generator():
    model = mlp()
    optimizer, group = AdamW(model[0].parameters()), {"params": model[2].parameters(), "lr": -1}
    with pytest.raises(ValueError, match="lr"):
        optimizer.add_param_group(group)
    assert len(list(group["params"])) == 2
    group = {"params": model.parameters()}
    with pytest.raises(ValueError, match="lr"):
        build_optimizer(model, param_groups=[group, {"params": [], "lr": -1}])
    assert len(list(group["params"])) == 6


@pytest.mark.parametrize(("key", "value"), [("max_lr", -1), ("lr_mult", "2"), ("wd_mult", math.nan)])
def test_a_scheduler_that_fails_has_not_moved(key, value):
    optimizer = Muon(mlp())
    scheduler = OptimizerParamScheduler(optimizer, 0, 1e-3, 0, 5, 9, "linear", 0.1, 0.1, 9, "constant")
    saved = scheduler.state_dict() | {"num_steps": 3}
    optimizer.param_groups[1][key] = value
    for call in (scheduler.step, lambda: scheduler.load_state_dict(saved)):
        with pytest.raises(ValueError, match=rf"param_groups\[1\].*{key}"):
            call()
        assert (scheduler.num_steps, scheduler.get_last_lr()) == (0, [0, 0])


def test_a_step_count_that_the_user_holds_stays_the_live_one():
    optimizer = AdamW([param := CPU.param(4)])
    count = optimizer.state[param]["step"]
    take_steps(optimizer, [0])
    optimizer.add_param_group({"params": [CPU.param(4)]})
    take_steps(optimizer, [1])
    assert count == 2
    count.fill_(7)
    take_steps(optimizer, [2])
    assert optimizer.state[param]["step"] == 8


def test_a_config_key_that_is_set_under_its_other_name_arrives():
    config = OptimizerConfig()
    with pytest.warns(UserWarning, match="clip_grad"):
        config.grad_clip = 0.25
    assert config.build_optimizer(mlp()).max_grad_norm == 0.25
