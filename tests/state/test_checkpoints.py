import copy
import math

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from fused_optim import AdamW, Muon
from tests.support.fixtures import released
from tests.support.models import mixed_optimizer, mlp, model_optimizer
from tests.support.reference import relative_error
from tests.support.targets import CPU
from tests.support.tensors import (
    assert_identical,
    copy_weights,
    params_of,
    snapshot,
    take_steps,
    through_a_file,
    twin,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_resumed_run_is_the_unbroken_run(target, kind, dtype):
    unbroken = mixed_optimizer(kind, target, dtype, weight_decay=0.3, skip_nonfinite=True)
    params_of(unbroken)[0].grad[0, 0] = math.nan
    unbroken.step()
    take_steps(unbroken, [0])
    resumed = mixed_optimizer(kind, target, dtype, lr=9.0, skip_nonfinite=True)
    take_steps(resumed, [7])  # so that it has tables of its own
    copy_weights(unbroken, resumed)
    resumed.load_state_dict(through_a_file(unbroken.state_dict()))
    take_steps(unbroken, [1])
    take_steps(resumed, [1])
    assert_identical(snapshot(resumed), snapshot(unbroken))
    assert resumed.skipped_steps == 1


@pytest.mark.parametrize("ours_saves", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (AdamW, {}),
        (AdamW, {"amsgrad": True, "fused": True}),
        (AdamW, {"foreach": True}),
        (Muon, {}),
        (Muon, {"adjust_lr_fn": "match_rms_adamw", "nesterov": False}),
    ],
)
def test_checkpoints_go_to_and_from_torch(kind, options, ours_saves):
    classes = kind, getattr(torch.optim, kind.__name__)
    saver, loader = classes if ours_saves else classes[::-1]
    first = saver([nn.Parameter(torch.zeros(8, 24))], lr=0.1, **options)
    take_steps(first, range(3))
    second = loader([nn.Parameter(torch.zeros(8, 24))])
    second.load_state_dict(through_a_file(first.state_dict()))
    copy_weights(second, first)
    take_steps(first, range(3, 5))
    take_steps(second, range(3, 5))
    error = relative_error(params_of(second)[0], params_of(first)[0])
    assert error < (1e-6 if kind is AdamW else 0.06)  # torch's bfloat16


def test_muon_loads_torchs_adamw_into_its_adamw_groups():
    theirs = torch.optim.AdamW([CPU.param(5)], lr=0.1, eps=0.5)
    take_steps(theirs, [0])
    ours = Muon([{"params": map(twin, params_of(theirs)), "use_muon": False}])
    ours.load_state_dict(theirs.state_dict())
    take_steps(theirs, [1])
    take_steps(ours, [1])
    torch.testing.assert_close(snapshot(ours), snapshot(theirs))


def test_torchs_checkpoint_keeps_our_split_and_brings_its_own_scale():
    ours = Muon([{"params": [CPU.param(8, 4)], "split": 2}], matched_adamw_rms=0.5)
    ours.load_state_dict(torch.optim.Muon([CPU.param(8, 4)]).state_dict())
    assert (
        ours.param_groups[0].items() >= {"split": 2, "adjust_lr_fn": None, "matched_adamw_rms": None}.items()
    )


def test_loading_shares_nothing(kind):
    source, loaded = (mixed_optimizer(kind, CPU, lr=torch.tensor(0.1)) for _ in range(2))
    source.step()
    before = snapshot(source)
    loaded.load_state_dict(source.state_dict())
    loaded.param_groups[0]["lr"].fill_(5)
    loaded.step()
    assert_identical(snapshot(source), before)
    assert source.param_groups[0]["lr"] == torch.tensor(0.1)


@pytest.mark.parametrize(
    ("saved", "weights", "kept"),
    [
        (torch.float32, torch.bfloat16, torch.float32),
        (torch.float16, torch.float16, torch.float32),
        (torch.bfloat16, torch.float32, torch.float32),
        (torch.float64, torch.float32, torch.float64),
    ],
)
def test_loading_never_rounds_and_the_state_can_be_stepped(target, saved, weights, kept):
    theirs = torch.optim.AdamW([CPU.param(40, dtype=saved)])
    theirs.step()
    ours = AdamW([target.param(40, dtype=weights)], backend=target.backend)
    ours.load_state_dict(theirs.state_dict())
    moment, expected = snapshot(ours)[0]["exp_avg"], snapshot(theirs)[0]["exp_avg"].to(target.device, kept)
    assert_identical(moment, expected)
    ours.step()
    torch.testing.assert_close(
        snapshot(ours)[0]["exp_avg"], expected.lerp(params_of(ours)[0].grad.to(kept), 0.1)
    )


def test_state_follows_the_logical_index_into_another_memory_format(target, kind):
    def build(memory_format):
        param = nn.Parameter(torch.zeros(4, 3, 2, 2, device=target.device).to(memory_format=memory_format))
        return kind([param], lr=1.0, backend=target.backend)

    saved, resumed = build(torch.channels_last), build(torch.contiguous_format)
    take_steps(saved, [0])
    copy_weights(saved, resumed)
    resumed.load_state_dict(saved.state_dict())
    take_steps(saved, [1])
    take_steps(resumed, [1])
    torch.testing.assert_close(list(resumed.state.values()), list(saved.state.values()), rtol=0, atol=0)


def named_optimizer(*groups, prefix=""):
    """A group for each string and a parameter for each letter, whose state shows which letter it is."""
    optimizer = AdamW(
        [{"params": [(prefix + n, CPU.param(3)) for n in g], "lr": ord(min(g))} for g in groups]
    )
    for name, param in zip("".join(groups), params_of(optimizer)):
        param.grad.fill_(ord(name))
    optimizer.step()
    return optimizer


@pytest.mark.parametrize("prefix", ["", "module._orig_mod."])
def test_parameters_and_groups_are_matched_by_name(prefix):
    loaded = named_optimizer("c", "ba")
    expected = snapshot(loaded)
    loaded.state.clear()
    loaded.load_state_dict(named_optimizer("ab", "c", prefix=prefix).state_dict())
    assert_identical(snapshot(loaded), expected)
    assert [(g["param_names"], g["lr"]) for g in loaded.param_groups] == [(["c"], 99), (["b", "a"], 97)]


def test_renamed_parameters_are_matched_by_position():
    saved, loaded = named_optimizer("ab"), named_optimizer("ax")
    loaded.load_state_dict(saved.state_dict())
    assert_identical(list(loaded.state.values()), list(saved.state.values()))


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (["bx"], "a is only in the optimizer"),
        (["abc"], "c is only in the checkpoint"),
        (["a", "b"], "different groups"),
    ],
)
def test_names_that_cannot_be_matched_are_refused(saved, message):
    with pytest.raises(ValueError, match=message):
        named_optimizer("ab").load_state_dict(named_optimizer(*saved).state_dict())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda s: s["state"][3].update(exp_avg=torch.ones(4, 4)),
            r"short: saved exp_avg .*\(4, 4\).*\(20,\)",
        ),
        (
            lambda s: s["state"][3].update(exp_avg=torch.ones(20, device="meta")),
            "short: saved exp_avg is on meta",
        ),
        (lambda s: s["state"][3].pop("exp_avg_sq"), "short: saved state .* need exp_avg_sq"),
        (lambda s: s["state"][3].pop("step"), "short: saved state has no step count"),
        (lambda s: s["param_groups"][1].update(lr=-1), "long.*lr must be"),
        (lambda s: s["param_groups"][1].update(format_version=2), "format version 2.*Upgrade"),
        (lambda s: s["param_groups"][1].update(fused_optim="{"), "damaged"),
        (lambda s: s["param_groups"][1].pop("betas"), "this group uses AdamW, but the saved group did not"),
        (lambda s: s["param_groups"][1]["params"].pop(), r"groups are \[2, 1\].*are \[2, 2\]"),
        (lambda s: s.pop("state"), "not an optimizer's state dict"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(kind, damage, message):
    source, optimizer = mixed_optimizer(kind, CPU, lr=0.5), mixed_optimizer(kind, CPU)
    take_steps(source, [0, 1])
    take_steps(optimizer, [2])
    state_dict, before = through_a_file(source.state_dict()), snapshot(optimizer)
    damage(state_dict)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(state_dict)
    assert_identical(snapshot(optimizer), before)
    assert [group["lr"] for group in optimizer.param_groups] == [0.1, 0.1]


def test_muon_refuses_adamws_checkpoint():
    with pytest.raises(ValueError, match="this group uses Muon, but the saved group did not"):
        mixed_optimizer(Muon, CPU).load_state_dict(mixed_optimizer(AdamW, CPU).state_dict())


def test_hooks_run_and_users_own_keys_survive(kind):
    source, loaded, seen = mixed_optimizer(kind, CPU), mixed_optimizer(kind, CPU), []
    source.state[params_of(source)[0]]["note"] = [1]
    source.state["epoch"] = 3
    source.register_state_dict_post_hook(lambda _, saved: {"wrapped": saved})
    loaded.register_load_state_dict_pre_hook(lambda _, saved: saved["wrapped"])
    loaded.register_load_state_dict_post_hook(
        lambda o: seen.append((o.state["epoch"], snapshot(o)[0]["note"]))
    )
    loaded.load_state_dict(source.state_dict())
    assert seen == [(3, [1])]


@pytest.mark.parametrize("then", [nn.Identity(), nn.Module.bfloat16, nn.Module.double])
def test_reading_a_fresh_optimizer_changes_no_later_step(kind, then):
    def run(read):
        model = mlp()
        optimizer = model_optimizer(kind, model, lr=0.1)
        if read:
            get_optimizer_state_dict(model, optimizer)
            optimizer.load_state_dict(optimizer.state_dict())
        then(model)
        take_steps(optimizer, [0])
        return snapshot(optimizer)

    assert_identical(run(read=True), run(read=False))


def test_parameters_can_be_swapped_after_a_read(kind):
    """Accelerate does this when it shards a model."""
    swapped, plain = mixed_optimizer(kind, CPU), mixed_optimizer(kind, CPU)
    swapped.load_state_dict(swapped.state_dict())
    for group in swapped.param_groups:
        group["params"] = list(map(twin, group["params"]))
    swapped.step()
    plain.step()
    assert_identical(swapped.state_dict()["state"], plain.state_dict()["state"])


@pytest.mark.parametrize("route", ["state_dict", "nested", "flat"])
def test_distributed_checkpoint_fills_a_fresh_optimizer(kind, route, tmp_path):
    options = StateDictOptions(flatten_optimizer_state_dict=route == "flat")

    def read(model, optimizer):
        if route == "state_dict":
            return optimizer.state_dict()
        return get_optimizer_state_dict(model, optimizer, options=options)

    model, fresh_model = mlp(), mlp()
    saved = model_optimizer(kind, model, lr=0.1, skip_nonfinite=True)
    for value in (1.0, math.nan):
        model[:3](torch.full((8,), value)).sum().backward()  # the last layer never gets a gradient
        saved.step()
    dcp.save({"optimizer": read(model, saved)}, checkpoint_id=tmp_path)

    fresh = model_optimizer(kind, fresh_model)
    fresh_model[0].bias.grad = torch.ones(8)  # with a leftover gradient, torch's optimizers restore nothing
    template = {"optimizer": read(fresh_model, fresh)}
    dcp.load(template, checkpoint_id=tmp_path)
    if route == "state_dict":
        fresh.load_state_dict(template["optimizer"])
    else:
        set_optimizer_state_dict(fresh_model, fresh, template["optimizer"], options=options)
    copy_weights(saved, fresh)
    take_steps(saved, [1])
    take_steps(fresh, [1])
    assert_identical(snapshot(fresh), snapshot(saved))
    assert fresh.skipped_steps == 1


def test_distributed_checkpoint_written_by_torchs_optimizer(tmp_path):
    model, fresh_model = mlp(), mlp()
    saved, fresh = torch.optim.AdamW(model.parameters()), AdamW(fresh_model.parameters())
    take_steps(saved, [0])
    dcp.save(get_optimizer_state_dict(model, saved), checkpoint_id=tmp_path)
    template = get_optimizer_state_dict(fresh_model, fresh)
    dcp.load(template, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    set_optimizer_state_dict(fresh_model, fresh, template)
    assert_identical(fresh.state_dict()["state"], saved.state_dict()["state"])


def test_distributed_checkpoint_in_another_order_is_not_reordered_twice():
    model = mlp()
    saved, loaded = AdamW(model.named_parameters()), AdamW(list(model.named_parameters())[::-1])
    model(torch.ones(8)).sum().backward()
    saved.step()
    set_optimizer_state_dict(model, loaded, copy.deepcopy(get_optimizer_state_dict(model, saved)))
    assert_identical(snapshot(loaded), snapshot(saved)[::-1])


def test_format_version_1_opens_and_carries_on(kind):
    """The fixture is a release's own output. Never write it again."""
    fixture = released("format_version_1.pt")[kind.__name__]
    model = mlp()
    model.load_state_dict(fixture["model"])
    optimizer = model_optimizer(kind, model)
    optimizer.load_state_dict(fixture["optimizer"])
    assert_identical(optimizer.state_dict()["state"], fixture["optimizer"]["state"])
    assert optimizer.skipped_steps == 1

    model(torch.ones(8)).sum().backward()
    optimizer.step()
    torch.testing.assert_close(model.state_dict(), fixture["model_after_one_more_step"], rtol=0, atol=1e-4)
