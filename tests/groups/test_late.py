"""Parameters that are unfrozen or added after the optimizer was built from their model."""

import contextlib
import copy
import warnings

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from fused_optim import MultiOptimizer, Muon, MuP, OptimizerParamScheduler, build_optimizer
from tests.support.models import Moe, by_name, train
from tests.support.tensors import assert_identical, params_of, snapshot, through_a_file

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

RULES = [{"pattern": r"0\.mix|embed", "lr_scale": 3}]
BUILDERS = {
    "Muon": lambda model: Muon(model, 0.01),
    "adamw": lambda model: build_optimizer(model, 0.01, rules=RULES, decay_vectors=False),
    "muon": lambda model: build_optimizer(model, 0.01, optimizer_type="muon", rules=RULES, mup=MuP()),
}
SCHEDULERS = {
    "none": lambda optimizer: None,
    "ours": lambda o: OptimizerParamScheduler(o, 0, 0.01, 0, 1, 9, "cosine", 0.01, 0.1, 9, "linear"),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 9),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, total_iters=3), lr_scheduler.ExponentialLR(o, 0.5)], [3]
    ),
}
builders = pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)


def frozen_start(build):
    """Without any experts, so that they need a group of their own."""
    (model := Moe()).layers[0].requires_grad_(False)
    model.layers[1].experts.requires_grad_(False)
    return model, build(model)


def assert_close(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=1e-5, atol=1e-6)


@builders
@pytest.mark.parametrize("make", SCHEDULERS.values(), ids=SCHEDULERS)
def test_an_unfrozen_layer_trains_as_if_it_had_been_there_and_idle(build, make):
    model, optimizer = frozen_start(build)
    expected = build(twin := Moe())
    for param, like in zip(twin.parameters(), model.parameters()):
        param.requires_grad_(like.requires_grad)
    for one, its in ((model, optimizer), (twin, expected)):
        scheduler = make(its)
        train(one, its, range(2), scheduler)
        train(one.requires_grad_(True), its, range(2, 5), scheduler)
    assert by_name(optimizer, "lr") == pytest.approx(by_name(expected, "lr"))
    assert_close(model, twin)
    assert not torch.equal(model.layers[0].mix.weight, Moe().layers[0].mix.weight)


def test_a_layer_that_a_rule_froze_trains_once_it_is_unfrozen_and_its_gradients_are_cleared():
    optimizer = build_optimizer(model := Moe(), rules=[{"pattern": "layers.0", "frozen": True}])
    train(model, optimizer, [0])
    train(model.requires_grad_(True), optimizer, [1])
    assert optimizer.state[model.layers[0].mix.weight]["step"] == 1
    assert all(param.grad is None for param in model.parameters())


def test_a_loss_scaler_sees_the_first_gradients_of_an_unfrozen_layer():
    def run(enabled):
        model, optimizer = frozen_start(lambda model: build_optimizer(model, 0.1, eps=1.0))
        scaler = torch.amp.GradScaler("cpu", enabled=enabled)
        scaler.scale(model.requires_grad_(True)(torch.arange(5)).square().mean()).backward()
        scaler.step(optimizer)
        return model

    assert_close(run(True), run(False))


@builders
@pytest.mark.parametrize("is_late_at_save", [False, True])
@pytest.mark.parametrize("is_late_at_load", [False, True])
def test_a_checkpoint_from_before_or_after_loads_before_or_after(build, is_late_at_save, is_late_at_load):
    (model, unbroken), (twin, resumed) = frozen_start(build), frozen_start(build)
    train(model, unbroken, [0])
    train(model.requires_grad_(True) if is_late_at_save else model, unbroken, [1])
    train(twin.requires_grad_(True) if is_late_at_load else twin, resumed, [7])
    twin.load_state_dict(model.state_dict())
    resumed.load_state_dict(through_a_file(unbroken.state_dict()))
    train(model.requires_grad_(True), unbroken, range(2, 4))
    train(twin.requires_grad_(True), resumed, range(2, 4))
    assert_identical(twin.state_dict(), model.state_dict())


@builders
def test_a_program_that_unfreezes_nothing_saves_nothing_for_the_frozen(build):
    model, optimizer = frozen_start(build)
    train(model, optimizer, [0])
    assert len(optimizer.state_dict()["state"]) == sum(p.requires_grad for p in model.parameters())


@builders
def test_an_added_group_of_bare_tensors_is_named_and_routed(build):
    model, optimizer = frozen_start(build)
    optimizer.add_param_group({"params": model.layers[0].requires_grad_(True).parameters(), "lr": 0.001})
    whole = build(Moe())
    added = [f"layers.0.{name}" for name, _ in model.layers[0].named_parameters()]
    for key in {"use_muon", "transposed", "weight_decay"} & whole.defaults.keys():
        assert [by_name(optimizer, key)[name] for name in added] == [by_name(whole, key)[n] for n in added]
    lrs = [by_name(whole, "lr")[name] / 10 for name in added]
    assert [by_name(optimizer, "lr")[name] for name in added] == pytest.approx(lrs)

    optimizer.param_groups[-1]["lr"] *= 2  # as Lightning does, which takes it for the whole group
    train(model, optimizer, [0])
    assert [by_name(optimizer, "lr")[name] / 2 for name in added] == pytest.approx(lrs)


def test_a_layer_that_has_joined_unasked_can_still_be_added():
    model, optimizer = frozen_start(Muon)
    train(model.requires_grad_(True), optimizer, [0])
    optimizer.add_param_group({"params": [model.layers[0].mix.weight], "lr": 0.5})
    train(model, optimizer, [1])
    assert by_name(optimizer, "lr")["layers.0.mix.weight"] == 0.5
    assert optimizer.state[model.layers[0].mix.weight]["step"] == 2
    with pytest.raises(ValueError, match=r"already listed as out.weight"):
        optimizer.add_param_group({"params": [model.out.weight]})


def test_a_matrix_from_outside_the_model_gets_adamw_and_a_warning():
    optimizer = Muon(Moe())
    with pytest.warns(UserWarning, match="was not in the model .* use_muon=True or False"):
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(4, 4))]})
    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(4, 4))], "use_muon": True})
    assert [group["use_muon"] for group in optimizer.param_groups[-2:]] == [False, True]


def test_a_late_parameter_gets_the_checks_of_an_early_one_before_anything_changes():
    rules = [{"pattern": "1.mix.weight", "split": 2}, {"pattern": "mix.weight|embed", "split": 3, "lr": 0.1}]
    model, optimizer = frozen_start(lambda model: build_optimizer(model, optimizer_type="muon", rules=rules))
    train(model, optimizer, [0])
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=r"layers.0.mix.weight.*split"):
        train(model.requires_grad_(True), optimizer, [1])
    model.layers[0].requires_grad_(False)
    model.layers[1].experts.requires_grad_(False)
    assert_identical(snapshot(optimizer), before)


def test_a_copy_finds_its_own_models_layers():
    model, optimizer = copy.deepcopy(original := frozen_start(Muon))
    train(model.requires_grad_(True), optimizer, [0])
    assert set(params_of(optimizer)) == set(model.parameters())
    assert len(params_of(original[1])) < len(params_of(optimizer))


def test_a_late_group_beside_a_tensor_lr_starts_where_the_schedule_is():
    def lrs(lr):
        model, optimizer = frozen_start(lambda model: build_optimizer(model, lr, rules=rules))
        scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)
        train(model, optimizer, range(2), scheduler)
        train(model.requires_grad_(), optimizer, range(2), scheduler)
        return {name: float(lr) for name, lr in by_name(optimizer, "lr").items()}

    rules = [{"pattern": "experts", "lr_scale": 0.5}]
    warnings.filterwarnings("ignore", ".*frozen for now")
    assert lrs(torch.tensor(0.01)) == pytest.approx(lrs(0.01))


@pytest.mark.parametrize("make", [SCHEDULERS["lambda"], SCHEDULERS["cosine"]], ids=["lambda", "cosine"])
@pytest.mark.parametrize("keep_options", [False, True])
def test_a_resume_under_other_rules_keeps_the_schedule_and_one_sides_rates(make, keep_options):
    def run(rules, steps):
        optimizer = build_optimizer(model := Moe(), 0.01, rules=rules)
        train(model, optimizer, range(steps), scheduler := make(optimizer))
        return model, optimizer, scheduler

    old, new = (
        [{"pattern": "mix", "lr_scale": 9}],
        [{"pattern": "embed", "lr": 0.5}, {"pattern": "mix", "lr": 0.2}],
    )
    (_, saved, saved_scheduler), (model, optimizer, scheduler) = run(old, 3), run(new, 0)
    with contextlib.nullcontext() if keep_options else pytest.warns(UserWarning, match="overwrites"):
        optimizer.load_state_dict(saved.state_dict(), keep_options=keep_options)
    scheduler.load_state_dict(saved_scheduler.state_dict())
    for steps in (3, 4, 5):
        assert by_name(optimizer, "lr") == pytest.approx(
            by_name(run(new if keep_options else old, steps)[1], "lr")
        )
        train(model, optimizer, [steps], scheduler)


@pytest.mark.parametrize("flat", [False, True])
def test_a_second_stage_that_is_built_with_more_to_train(flat):
    def build(model):
        return MultiOptimizer(model, {"all": Muon(model)}) if flat else Muon(model)

    model, first = frozen_start(build)
    train(model, first, range(2))
    saved, second = copy.deepcopy(first.state_dict()), build(model.requires_grad_())
    with pytest.raises(
        ValueError, match="was frozen when the checkpoint was saved, load with keep_options=True"
    ):
        second.load_state_dict(saved)
    with pytest.warns(UserWarning, match=r"layers\.0.* starts without state"):
        second.load_state_dict(saved, keep_options=True)
    assert_identical(second.state[model.out.weight], first.state[model.out.weight])
    assert second.state[model.layers[0].mix.weight]["step"] == 0


def adapters():
    return nn.ModuleDict({name: nn.Linear(4, 4, bias=False) for name in ("base", "first", "second")})


def use_only(model, name):
    model.requires_grad_(False)[name].requires_grad_()


def names_in(optimizer):
    return [name for group in optimizer.param_groups for name in group["param_names"]]


@pytest.mark.parametrize("is_saved_between", [False, True])
def test_an_unfrozen_parameter_that_has_its_own_optimizer_joins_no_other(kind, is_saved_between):
    model = adapters()
    use_only(model, "first")
    hidden = [{"pattern": ".", "role": "hidden"}]
    first = kind(model, 0.1, rules=hidden)
    use_only(model, "second")
    if is_saved_between:
        first.state_dict()
    second, before = kind(model, 0.1, rules=hidden), model["second"].weight.detach().clone()
    model["second"](torch.ones(4)).sum().backward()
    first.step()
    assert torch.equal(model["second"].weight, before)
    assert (names_in(first), names_in(second)) == (["first.weight"], ["second.weight"])


def test_an_optimizer_that_is_gone_or_stands_in_keeps_no_parameter_from_joining():
    model = adapters()
    use_only(model, "second")
    gone = build_optimizer(model)
    gone.itself = gone  # so that only the collector frees it
    use_only(model, "first")
    optimizer = build_optimizer(model)
    model.requires_grad_()
    stand_in = build_optimizer(model)
    del gone
    optimizer.step()
    assert sorted(names_in(optimizer)) == sorted(names_in(stand_in))


def test_children_of_one_model_keep_their_own_parameters_in_a_load():
    model = adapters()
    groups = {name: [{"params": list(layer.parameters())}] for name, layer in model.items()}
    with pytest.warns(UserWarning, match="param_groups leaves out"):
        children = {name: build_optimizer(model, param_groups=some) for name, some in groups.items()}
    optimizer = MultiOptimizer(model, children)
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    assert [names_in(child) for child in children.values()] == [[f"{name}.weight"] for name in model]
