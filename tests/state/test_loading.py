"""A load loses nothing in silence: no option, no live state and no master."""

import copy
import itertools
import pickle

import pytest
import torch
from torch import nn

from fused_optim import AdamW, MultiOptimizer, Muon, OptimizerParamScheduler, build_optimizer, load_checkpoint
from tests.support.checkpoints import plain_load, save
from tests.support.fixtures import released
from tests.support.interrupts import interrupted_at
from tests.support.models import Moe, by_name, mixed_optimizer, mlp, model_optimizer
from tests.support.modes import BF16, saved
from tests.support.targets import CPU
from tests.support.tensors import assert_identical, params_of, snapshot, take_steps, through_a_file

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:torch.distributed is (disabled|unavailable)"
)


def options_of(optimizer):
    return [{key: value for key, value in g.items() if key != "params"} for g in optimizer.param_groups]


@pytest.mark.parametrize("keep", [False, True])
def test_one_group_loaded_into_two(keep):
    a, b = named = [(name, nn.Parameter(torch.ones(3))) for name in "ab"]
    take_steps(old := AdamW(named), [0])
    new = AdamW([{"params": [a]}, {"params": [b], "lr": 1e-4}])
    if keep:
        new.load_state_dict(old.state_dict(), keep_options=True)
    else:
        with pytest.warns(
            UserWarning, match=r"lr \(0.0001 becomes 0.001 for b\).*keep_options=True"
        ) as caught:
            new.load_state_dict(old.state_dict())
        assert [warning.filename for warning in caught] == [__file__]
    assert by_name(new, "lr") == {"a": 1e-3, "b": 1e-4 if keep else 1e-3}
    assert_identical(snapshot(new), snapshot(old))


@pytest.mark.parametrize(
    ("rule", "key", "value"),
    [({"lr_scale": 0.5}, "lr", 0.5), ({"split": 2}, "split", 2), ({"ns_steps": 3}, "ns_steps", 3)],
)
def test_a_new_rule_is_named_or_kept(rule, key, value):
    model = mlp()
    take_steps(old := build_optimizer(model, 1.0, optimizer_type="muon"), [0])
    lost, kept = (
        build_optimizer(model, 1.0, optimizer_type="muon", rules=[{"pattern": "2.weight", **rule}])
        for _ in "ab"
    )
    with pytest.warns(UserWarning, match=rf"{key} \({value} becomes .* for 2.weight\)") as caught:
        lost.load_state_dict(old.state_dict())
    assert len(caught) == 1
    assert by_name(lost, key) == by_name(old, key)
    kept.load_state_dict(old.state_dict(), keep_options=True)
    assert by_name(kept, key) == by_name(old, key) | {"2.weight": value}
    assert_identical([kept.state[p] for p in model.parameters()], [old.state[p] for p in model.parameters()])


def ours(optimizer):
    return OptimizerParamScheduler(optimizer, 0, 1e-3, 0, 10, 100, "cosine", 0.01, 0.1, 100, "linear")


SCHEDULERS = {
    "ours": ours,
    "lambda": lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "one cycle": lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=100),
}


def scheduled_run(kind, make, steps):
    optimizer = kind(model := mlp())
    scheduler = make(optimizer)
    take_steps(optimizer, [0])
    for _ in range(steps):
        scheduler.step()
    return model, optimizer, scheduler


BUILDERS = {
    "adamw": lambda model: AdamW(model.parameters()),
    "muon": Muon,
    "built": lambda model: build_optimizer(model, rules=[{"pattern": "bias", "lr_scale": 2}]),
}


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
@pytest.mark.parametrize("make", SCHEDULERS.values(), ids=SCHEDULERS)
@pytest.mark.parametrize("is_scheduled", [False, True])
def test_what_a_schedule_has_changed_is_no_cause_for_a_warning(build, make, is_scheduled):
    _, old, _ = scheduled_run(build, make, 55)
    new = build(mlp())
    if is_scheduled:
        make(new)
    new.load_state_dict(through_a_file(old.state_dict()))
    assert options_of(new) == options_of(old)


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("order", ["BOS", "BSO", "OBS"])
def test_a_distributed_resume_has_the_same_lr_in_any_order(build, flat, order, tmp_path):
    """B builds the scheduler, S loads it, and O loads the optimizer."""
    model, old, schedule = scheduled_run(build, ours, 55)
    old.param_groups[0].update(label="mine", cautious_weight_decay=True)
    save(model, old, tmp_path, flat)
    new = build(model := mlp())
    for action in order:
        if action == "B":
            scheduler = ours(new)
        elif action == "S":
            scheduler.load_state_dict(schedule.state_dict())
        else:
            with pytest.warns(UserWarning, match=r"optimizer's cautious_weight_decay \([^;]*$"):
                plain_load(model, new, tmp_path, flat)
    for _ in range(2):
        assert options_of(new) == options_of(old)
        scheduler.step()
        schedule.step()
    assert new.param_groups[0]["lr"] == pytest.approx(4.651e-4, rel=1e-3)


def test_a_users_own_tensor_that_autograd_made_loads(kind):
    take_steps(optimizer := mixed_optimizer(kind, CPU), range(2))
    state_dict, own = copy.deepcopy(optimizer.state_dict()), 2 * torch.ones(2, requires_grad=True)
    state_dict["state"][1]["mine"] = own
    optimizer.load_state_dict(state_dict)
    assert saved(optimizer, "step") == [2] * 4
    assert_identical(saved(optimizer, "mine"), [own])


def multi(model):
    children = {"a": Muon([model[0].weight]), "b": AdamW(model[2:].parameters())}
    return MultiOptimizer(model, children)


@pytest.mark.parametrize("build", [Muon, multi])
@pytest.mark.slow
def test_a_load_that_is_interrupted_anywhere_changes_nothing(build):
    take_steps(optimizer := build(mlp()), [0])
    state_dict = copy.deepcopy(optimizer.state_dict())
    take_steps(optimizer, [1])
    before = snapshot(optimizer)
    for call in itertools.count(1, 11):
        try:
            with interrupted_at(call):
                optimizer.load_state_dict(state_dict)
        except KeyboardInterrupt:
            assert_identical(snapshot(optimizer), before)
            continue
        break
    assert call > 100
    assert {int(entry["step"]) for entry in optimizer.state.values()} == {1}


def test_a_hook_that_fails_after_a_load_undoes_it(kind):
    optimizer, unbroken = (mixed_optimizer(kind, CPU, BF16, master_weights="stochastic") for _ in "ab")
    state_dict = copy.deepcopy(optimizer.state_dict())
    state_dict["param_groups"][0]["lr"] = 9.0
    take_steps(optimizer, range(2))
    optimizer.register_load_state_dict_post_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        optimizer.load_state_dict(state_dict)
    take_steps(optimizer, [2])
    take_steps(unbroken, range(3))
    assert_identical(snapshot(optimizer), snapshot(unbroken))


@pytest.mark.slow
def test_a_step_that_is_interrupted_while_it_plans_leaves_no_stale_cache(kind):
    def changed():
        take_steps(optimizer := mixed_optimizer(kind, CPU), [0])
        optimizer.param_groups[0].update(weight_decay=0.5, maximize=True)
        for param in params_of(optimizer):
            param.data, param.grad = param.data.clone(), torch.ones_like(param)
        return optimizer

    unbroken = changed()
    with interrupted_at(None) as entered:
        unbroken.step()
    for call in range(1, entered.index("apply"), 5):
        optimizer = changed()
        with pytest.raises(KeyboardInterrupt), interrupted_at(call):
            optimizer.step()
        optimizer.step()
        assert_identical(snapshot(optimizer), snapshot(unbroken))


def test_a_key_that_takes_anothers_place_in_a_group_is_read(kind):
    optimizer, expected = (mixed_optimizer(kind, CPU, weight_decay=0.5) for _ in "ab")
    optimizer.param_groups[0]["label"] = True
    for one in (optimizer, expected):
        take_steps(one, [0])
        one.param_groups[0].pop("label", None)
        one.param_groups[0]["cautious_weight_decay"] = True
        take_steps(one, [1])
    assert_identical(snapshot(optimizer), snapshot(expected))
    take_steps(plain := mixed_optimizer(kind, CPU, weight_decay=0.5), range(2))
    assert not torch.equal(params_of(plain)[0], params_of(optimizer)[0])


@pytest.mark.parametrize("mode", ["float32", "remainder"])
def test_reading_the_state_of_a_widened_model_keeps_its_masters(kind, mode):
    models = mlp().to(BF16), mlp().to(BF16)
    optimizer, unread = (model_optimizer(kind, model, master_weights=mode) for model in models)
    take_steps(unread, range(2))
    take_steps(optimizer, [0])
    masters = copy.deepcopy(saved(optimizer, "master_param"))
    models[0].float()
    assert len(optimizer.state) == 6
    assert_identical(saved(optimizer, "master_param"), masters)
    models[0].bfloat16()
    take_steps(optimizer, [1])
    assert_identical(snapshot(optimizer), snapshot(unread))


def test_a_step_says_when_it_drops_masters_or_finds_them_missing():
    take_steps(
        optimizer := AdamW((model := mlp().to(BF16)).named_parameters(), master_weights="float32"), [0]
    )
    model.float()
    with pytest.warns(UserWarning, match="0.weight and 5 more is no longer in 16 bits"):
        take_steps(optimizer, [1])
    model.bfloat16()
    with pytest.warns(UserWarning, match="0.weight and 5 more has state but no master weight"):
        take_steps(optimizer, [2])


@pytest.mark.parametrize(
    ("saver", "loader", "message"),
    [
        ("float32", "stochastic", "master weights for .*, but they are dropped"),
        (None, "float32", "no master weights"),
    ],
)
def test_a_distributed_load_says_when_masters_are_dropped_or_missing(saver, loader, message, tmp_path):
    model = mlp().to(BF16)
    take_steps(old := Muon(model, master_weights=saver), [0])
    save(model, old, tmp_path)
    with pytest.warns(UserWarning, match=message):
        load_checkpoint(Muon(model, master_weights=loader), tmp_path)
    if saver:
        with pytest.warns(UserWarning, match=message):
            plain_load(model, Muon(model, master_weights=loader), tmp_path)


@pytest.mark.parametrize("mode", [None, "float32", "remainder"])
def test_what_is_saved_while_a_weight_is_an_empty_placeholder_loads_or_is_refused(mode):
    take_steps(optimizer := mixed_optimizer(AdamW, CPU, BF16, master_weights=mode), [0])
    param, expected = params_of(optimizer)[0], copy.deepcopy(optimizer.state_dict()["state"])
    weight, param.data = param.data, torch.empty(0, dtype=BF16)
    if mode == "remainder":
        with pytest.raises(
            RuntimeError, match=r"wide: the weight is half of its master.*Put the weight back"
        ):
            optimizer.state_dict()
        param.data = weight
    state_dict = through_a_file(optimizer.state_dict())
    param.data = weight
    optimizer.load_state_dict(state_dict)
    assert_identical(optimizer.state_dict()["state"], expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_copy_takes_a_regrouped_checkpoint_as_its_original_does(duplicate):
    original, state_dict = Muon(Moe(layers=1)), released("first_routing.pt")["optimizer"]
    twin = duplicate(original)
    for one in (original, twin):
        with pytest.warns(UserWarning, match="The checkpoint's algorithm is used"):
            one.load_state_dict(state_dict)
        take_steps(one, [0])
    assert_identical(snapshot(twin), snapshot(original))
