"""`load_checkpoint`, which reads a distributed checkpoint by what it holds."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp

from fused_optim import AdamW, MultiOptimizer, Muon, build_optimizer, load_checkpoint
from tests.support.checkpoints import plain_load, save
from tests.support.models import Moe, mlp, train
from tests.support.modes import every_mode
from tests.support.tensors import assert_identical, snapshot, take_steps

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:torch.distributed is (disabled|unavailable)"
)
both_forms = pytest.mark.parametrize("flat", [False, True])


def built(model, *rules, **options):
    return build_optimizer(model, 0.01, optimizer_type="muon", rules=rules, **options)


def multi(model):
    others = [pair for pair in model.named_parameters() if ".experts." not in pair[0]]
    experts = [pair for pair in model.named_parameters() if ".experts." in pair[0]]
    return MultiOptimizer(model, {"ep": AdamW(experts), "non_ep": AdamW(others)})


def states(model, optimizer):
    return {name: optimizer.state[param] for name, param in model.named_parameters()}


@both_forms
@every_mode
def test_a_resumed_run_is_the_unbroken_run(flat, dtype, options, tmp_path):
    take_steps(unbroken := Muon(model := mlp().to(dtype), **options), range(2))
    resumed = Muon(copy.deepcopy(model), **options)
    load_checkpoint(resumed, save(model, unbroken, tmp_path, flat))
    for one in (unbroken, resumed):
        take_steps(one, [2])
    assert_identical(snapshot(resumed), snapshot(unbroken))


@both_forms
@pytest.mark.parametrize("rule", [{"lr_scale": 3}, {"use_muon": False}, {"ns_steps": 3}])
@pytest.mark.slow
def test_after_a_rule_is_added_the_run_goes_on_as_saved_or_takes_the_rule(flat, rule, tmp_path):
    train(model := Moe(), unbroken := built(model), range(2))
    save(model, unbroken, tmp_path, flat)
    rule = {"pattern": "0.mix.weight", **rule}
    resumed, ruled = built(twin := copy.deepcopy(model), rule), built(model, rule)
    groups = [dict(group) for group in ruled.param_groups]

    if "use_muon" in rule:
        with pytest.warns(
            UserWarning, match="0.mix.weight, the moments are reset, .* under another algorithm"
        ):
            load_checkpoint(ruled, tmp_path, keep_options=True)
    else:
        load_checkpoint(ruled, tmp_path, keep_options=True)
    assert ruled.param_groups == groups
    ours, theirs = states(model, ruled), states(model, unbroken)
    if "use_muon" in rule:
        del theirs["layers.0.mix.weight"]
        assert ours.pop("layers.0.mix.weight")["step"] == 0
    assert_identical(ours, theirs)

    with pytest.warns(UserWarning, match=r"layers.0.mix.weight.*keep_options=True"):
        load_checkpoint(resumed, tmp_path)
    train(model, unbroken, [2])
    train(twin, resumed, [2])
    assert_identical(twin.state_dict(), model.state_dict())


@pytest.mark.parametrize(("saver", "loader"), [("multi", "multi"), ("multi", "one"), ("one", "multi")])
def test_between_a_multi_optimizer_and_a_single_one(saver, loader, tmp_path):
    kinds = {"multi": multi, "one": lambda model: AdamW(model.named_parameters())}
    train(model := Moe(), old := kinds[saver](model), range(2))
    load_checkpoint(new := kinds[loader](model), save(model, old, tmp_path))
    assert_identical(states(model, new), states(model, old))


@pytest.mark.parametrize("saver", [AdamW, torch.optim.AdamW])
@pytest.mark.parametrize("by_torch", [False, True])
def test_parameters_without_names_and_torchs_checkpoints(saver, by_torch, tmp_path):
    take_steps(old := saver((model := mlp()).parameters()), range(2))
    if by_torch:
        save(model, old, tmp_path)
    else:
        dcp.save({"optimizer": old.state_dict()}, checkpoint_id=tmp_path)
    load_checkpoint(new := AdamW(model.parameters()), tmp_path)
    assert_identical(states(model, new), states(model, old))


@both_forms
def test_a_layer_that_was_unfrozen_before_the_save(flat, tmp_path):
    def start():
        (model := Moe()).layers[0].requires_grad_(False)
        return model, built(model, {"pattern": "0.norm|embed", "lr_scale": 2})

    (model, unbroken), (twin, resumed) = start(), start()
    train(model, unbroken, [0])
    model.requires_grad_(True)
    train(model, unbroken, [1])
    load_checkpoint(resumed, save(model, unbroken, tmp_path, flat))
    twin.requires_grad_(True).load_state_dict(model.state_dict())
    train(model, unbroken, [2])
    train(twin, resumed, [2])
    assert_identical(twin.state_dict(), model.state_dict())


def test_torchs_own_recipe_says_what_it_has_left_unread(tmp_path):
    def start():
        (model := Moe()).layers[0].requires_grad_(False)
        return model, Muon(model)

    model, old = start()
    train(model.requires_grad_(True), old, [0])
    with pytest.raises(
        ValueError, match=r"joined the optimizer during the run, .* not read.*load_checkpoint"
    ):
        plain_load(*start(), save(model, old, tmp_path))


def test_one_of_several_optimizers(tmp_path):
    model = mlp()
    first, second = Muon(model), Muon(model)
    take_steps(second, [0])
    dcp.save({"app": {"g": first.state_dict(), "d": second.state_dict()}}, checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match=r"key must be one of .*app.d.*app.g"):
        load_checkpoint(first, tmp_path)
    load_checkpoint(first, tmp_path, key="app.d")
    assert_identical(snapshot(first), snapshot(second))


@both_forms
def test_bad_input_changes_nothing(flat, tmp_path):
    train(model := Moe(), optimizer := Muon(model), [0])
    before = snapshot(optimizer)
    dcp.save({"model": model.state_dict()}, checkpoint_id=tmp_path / "model")
    for other, name in ((Moe(width=16), "wide"), (Moe(layers=1), "short")):
        save(other, Muon(other), tmp_path / name, flat)
    for name, error, message in [
        ("model", ValueError, "holds no optimizer"),
        ("wide", ValueError, r"weight: saved \w+ has shape .*16.*, but the parameter has"),
        ("short", ValueError, r"layers\.1\."),
        ("none", FileNotFoundError, "none"),
    ]:
        with pytest.raises(error, match=message):
            load_checkpoint(optimizer, tmp_path / name)
    with pytest.raises(
        TypeError, match=r"optimizer must be one of fused_optim's, but is torch\.optim\.sgd\.SGD"
    ):
        load_checkpoint(torch.optim.SGD(model.parameters()), tmp_path / "wide")
    assert_identical(snapshot(optimizer), before)
