import io
import json
import math
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler

from fused_optim import AdamW, Muon, MuP, OptimizerParamScheduler, build_optimizer
from tests.support.fixtures import FIXTURES
from tests.support.models import Moe, by_name, train

SCHEDULE = {
    **{"init_lr": 1, "max_lr": 9, "min_lr": 1, "lr_warmup_steps": 4, "lr_decay_steps": 20},
    **{"lr_decay_style": "linear", "start_wd": 0.1, "end_wd": 0.1, "wd_incr_steps": 20},
    "wd_incr_style": "constant",
}
RISING = {"start_wd": 0, "end_wd": 0.4, "wd_incr_steps": 6, "wd_incr_style": "linear"}


def plain(*groups, kind=AdamW, **options):
    return kind([{"params": [nn.Parameter(torch.ones(1))], **group} for group in groups or [{}]], **options)


def schedule(optimizer=None, **options):
    return OptimizerParamScheduler(optimizer or plain(), **SCHEDULE | options)


def values(scheduler, key="lr"):
    return [float(group[key]) for group in scheduler.optimizer.param_groups]


def trace(scheduler, steps, key="lr"):
    found = []
    for _ in range(steps):
        found.append(values(scheduler, key)[0])
        scheduler.optimizer.step()
        scheduler.step()
    return found


def wsd(style):
    return {"lr_decay_style": "WSD", "wsd_decay_steps": 8, "lr_wsd_decay_style": style}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {0: 1, 1: 3, 4: 9, 8: 7, 20: 1, 30: 1}),
        ({"lr_decay_style": "Constant"}, {2: 5, 8: 9, 30: 9}),
        ({"lr_decay_style": "cosine"}, {8: 5 + 4 / math.sqrt(2), 12: 5, 20: 1}),
        ({"lr_decay_style": "inverse_square_root"}, {4: 9, 9: 6, 16: 4.5, 21: 1}),
        (
            {"lr_decay_style": "inverse-square-root", "lr_warmup_steps": 0, "min_lr": 4},
            {0: 9, 1: 9, 4: 4.5, 9: 4},
        ),
        ({"lr_warmup_steps": 0}, {0: 9, 10: 5}),
        (wsd("linear"), {4: 9, 12: 9, 14: 7, 20: 1, 21: 1}),
        (wsd("COSINE"), {12: 9, 14: 5 + 4 / math.sqrt(2), 16: 5}),
        (wsd(None), {12: 9, 16: 1 + 8 * (math.sqrt(2) - 1), 20: 1}),
        (wsd("minus_sqrt"), {12: 9, 14: 5, 20: 1}),
    ],
)
def test_each_style_of_lr(options, expected):
    found = trace(schedule(**options), 31)
    assert {step: found[step] for step in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("style", "expected"), [("linear", [0, 2 / 15, 0.2, 0.4]), ("cosine", [0, 0.1, 0.2, 0.4])]
)
def test_each_style_of_decay(style, expected):
    found = trace(schedule(**RISING | {"wd_incr_style": style}), 9, "weight_decay")
    assert [found[step] for step in (0, 2, 3, 8)] == pytest.approx(expected)


@given(st.integers(0, 20), st.integers(1, 20), st.sampled_from(["linear", "cosine"]))
@pytest.mark.slow
def test_it_agrees_with_transformers_schedules(warmup, rest, style):
    import transformers

    total = warmup + rest
    ours = schedule(init_lr=0, min_lr=0, lr_warmup_steps=warmup, lr_decay_steps=total, lr_decay_style=style)
    theirs = transformers.get_scheduler(style, plain(lr=9), warmup, total)
    assert trace(ours, total + 1) == pytest.approx(trace(theirs, total + 1))


def test_an_increment_counts_as_that_many_steps():
    scheduler = schedule()
    scheduler.step(increment=8)
    scheduler.step(0)
    assert (scheduler.num_steps, scheduler.get_last_lr()) == (8, [7])
    with pytest.raises(ValueError, match="increment must be an integer of at least 0"):
        scheduler.step(-1)


@pytest.mark.parametrize(("lr", "weight_decay"), [(9, 0.4), (1e-3, 0.01), (0, 0)])
def test_scales_mup_and_no_decay_groups_survive_whatever_the_optimizer_was_built_with(lr, weight_decay):
    def build(lr, weight_decay):
        rules = [{"pattern": ".", "lr_scale": 0.5}]
        options = {"rules": rules, "no_decay_params": ["bias"], "mup": MuP(width=8, base_width=2)}
        return build_optimizer(Moe(), lr, weight_decay=weight_decay, optimizer_type="muon", **options)

    scheduler = schedule(build(lr, weight_decay), **RISING)
    for increment, (now, decay) in ((0, (1, 0)), (3, (7, 0.2)), (30, (1, 0.4))):
        scheduler.step(increment)
        for key in ("lr", "weight_decay"):
            assert by_name(scheduler.optimizer, key) == pytest.approx(by_name(build(now, decay), key))


@pytest.mark.parametrize("kind", [AdamW, torch.optim.AdamW])
@pytest.mark.parametrize(
    ("groups", "options", "lrs", "decays"),
    [
        ([{}, {"lr": 1e-4, "weight_decay": 0}], {}, [9, 0.9], [0.1, 0]),
        ([{"lr": 9, "weight_decay": 0.1}, {"lr": 3, "weight_decay": 0}], {}, [9, 3], [0.1, 0]),
        ([{"lr": 3, "weight_decay": 0.05}], {"lr": 9, "weight_decay": 0.1}, [3], [0.05]),
        ([{"lr": 3, "weight_decay": 0.3}, {"lr": 3}], {"weight_decay": 0}, [9, 9], [0.1, 0]),
        ([{}], {"lr": 0, "weight_decay": 0}, [9], [0.1]),
        ([{"lr_mult": 0.5, "wd_mult": 0}, {}], {}, [4.5, 9], [0, 0.1]),
        ([{"lr_mult": 0.5}, {}], {"lr": torch.tensor(1e-3)}, [4.5, 9], [0.1, 0.1]),
    ],
)
def test_hand_made_groups_keep_their_ratios(kind, groups, options, lrs, decays):
    scheduler = schedule(plain(*groups, kind=kind, **options))
    scheduler.step(4)
    assert values(scheduler) == pytest.approx(lrs)
    assert values(scheduler, "weight_decay") == pytest.approx(decays)


def test_a_ratio_that_cannot_be_told_is_refused_with_the_optimizer_unchanged():
    optimizer = plain({"weight_decay": 0.2}, {"weight_decay": 0.3})
    with pytest.raises(ValueError, match=r"with weight_decay=0\.1, or give each group its wd_mult"):
        schedule(optimizer)
    assert not {"lr_mult", "initial_lr"} & optimizer.param_groups[0].keys()


def test_a_rules_own_decay_outlives_a_schedule_without_any():
    optimizer = build_optimizer(Moe(), weight_decay=0, rules=[{"pattern": "mix", "weight_decay": 0.3}])
    assert values(schedule(optimizer, start_wd=0, end_wd=0), "weight_decay") == [0, 0.3]


def test_a_group_added_later_is_scheduled_by_its_ratio():
    scheduler = schedule(plain(lr=2))
    scheduler.optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))], "lr": 1})
    scheduler.step(4)
    assert scheduler.get_last_lr() == [9, 4.5]


def test_a_tensor_lr_is_filled_in_place():
    lr = torch.tensor(1.0)
    scheduler = schedule(plain(lr=lr))
    first = scheduler.get_last_lr()
    scheduler.step()
    assert (first, lr) == ([1], 3)


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
@pytest.mark.parametrize("route", ["file", "dcp", "scheduler built after loading"])
@pytest.mark.parametrize(
    "build", [Muon, lambda model: build_optimizer(model, mup=MuP(), decay_vectors=False)]
)
def test_a_resumed_run_is_the_unbroken_run(route, build, tmp_path):
    options = RISING | {"init_lr": 0, "min_lr": 0, "max_lr": 0.1} | wsd("minus_sqrt")
    model, resumed_model = Moe(), Moe()
    optimizer, resumed = build(model), build(resumed_model)
    scheduler = schedule(optimizer, **options)
    train(model, optimizer, range(3), scheduler)
    saved = {"optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict()}

    resumed_model.load_state_dict(model.state_dict())
    resumed_scheduler = None if route == "scheduler built after loading" else schedule(resumed, **options)
    if route == "dcp":
        dcp.save(saved, checkpoint_id=tmp_path)
        saved = {"optimizer": resumed.state_dict(), "scheduler": resumed_scheduler.state_dict()}
        dcp.load(saved, checkpoint_id=tmp_path)
    else:
        file = io.BytesIO()
        torch.save(saved, file)
        saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed.load_state_dict(saved["optimizer"])
    resumed_scheduler = resumed_scheduler or schedule(resumed, **options)
    resumed_scheduler.load_state_dict(saved["scheduler"])
    train(model, optimizer, range(3, 15), scheduler)
    train(resumed_model, resumed, range(3, 15), resumed_scheduler)
    torch.testing.assert_close(resumed_model.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_the_flags_choose_whose_schedule_goes_on():
    saver = schedule()
    saver.step(8)
    for flag, lr in (("use_checkpoint_opt_param_scheduler", 7), ("override_opt_param_scheduler", 4)):
        loader = schedule(max_lr=5, **{flag: True})
        for _ in range(2):  # loading sets the count, and does not add to it
            loader.load_state_dict(saver.state_dict())
        assert values(loader) == [lr]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_lr": 5}, r"max_lr is 5\.0, but this scheduler's is 9\.0.*override_opt_param_scheduler=True"),
        ({"lr_decay_style": "?"}, "checkpoint: lr_decay_style must be one of"),
        ({"num_steps": 1.5}, "num_steps must be an integer"),
        ({"format_version": 2}, "format version 2.*Upgrade"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(change, message):
    scheduler = schedule()
    before = scheduler.state_dict()
    with pytest.raises(ValueError, match=message):
        scheduler.load_state_dict(before | {"num_steps": 8} | change)
    assert (scheduler.state_dict(), values(scheduler)) == (before, [1])


def test_megatrons_checkpoint_opens_and_torchs_is_refused():
    scheduler = schedule()
    scheduler.load_state_dict(
        {key: value for key, value in SCHEDULE.items() if key != "init_lr"} | {"num_steps": 8}
    )
    assert values(scheduler) == [7]
    with pytest.raises(ValueError, match="it has no num_steps"):
        scheduler.load_state_dict(lr_scheduler.ExponentialLR(plain(), 0.5).state_dict())


def test_format_version_1_opens_and_carries_on():
    """The fixture is a release's own output. Never write it again."""
    saved = json.loads((FIXTURES / "scheduler_format_version_1.json").read_text())
    scheduler = schedule(max_lr=1, use_checkpoint_opt_param_scheduler=True)
    scheduler.load_state_dict(saved)
    assert values(scheduler) + values(scheduler, "weight_decay") == pytest.approx([7, 0.2])
    scheduler.step(11)
    assert values(scheduler) + values(scheduler, "weight_decay") == pytest.approx([5, 0.4])


@pytest.mark.parametrize("ours_first", [False, True])
@pytest.mark.parametrize("break_at", [1, 5])
def test_it_runs_and_resumes_inside_sequential_lr(ours_first, break_at):
    def build():
        optimizer = plain(lr=9)
        stages = [schedule(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.5)]
        return lr_scheduler.SequentialLR(optimizer, stages if ours_first else stages[::-1], [3])

    expected = [1, 3, 5, 9, 4.5, 2.25, 1.125] if ours_first else [9, 4.5, 2.25, 1, 3, 5, 7]
    broken, resumed = build(), build()
    before = trace(broken, break_at)
    resumed.optimizer.load_state_dict(broken.optimizer.state_dict())
    resumed.load_state_dict(broken.state_dict())
    assert before + trace(resumed, 7 - break_at) == expected


@pytest.mark.slow
def test_accelerate_prepares_and_steps_it():
    from accelerate import Accelerator

    scheduler = schedule()
    optimizer, prepared = Accelerator(cpu=True).prepare(scheduler.optimizer, scheduler)
    optimizer.step()
    prepared.step()
    assert prepared is not scheduler
    assert prepared.get_last_lr() == [optimizer.param_groups[0]["lr"]] == [3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr_decay_style": "cosin"}, "Did you mean 'cosine'"),
        ({"min_lr": 10}, r"min_lr=10\.0 must not be above max_lr=9\.0"),
        ({"init_lr": 10}, "init_lr=.* must not be above max_lr"),
        ({"max_lr": math.nan}, "max_lr must be at least 0 and finite"),
        ({"lr_warmup_steps": 20}, "lr_warmup_steps=20 must be below lr_decay_steps=20"),
        ({"lr_warmup_steps": 0.1}, "lr_warmup_steps must be an integer"),
        ({"lr_decay_style": "wsd"}, "WSD needs wsd_decay_steps"),
        ({"end_wd": 0.2}, "wd_incr_style='constant' contradicts"),
        (RISING | {"start_wd": 0.5}, "start_wd=0.5 must not be above end_wd"),
        (RISING | {"wd_incr_steps": 0}, "needs wd_incr_steps above 0"),
        ({"use_checkpoint_opt_param_scheduler": True, "override_opt_param_scheduler": True}, "contradicts"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        schedule(**options)


@pytest.mark.parametrize("lr", [9.0, torch.tensor(9.0)])
def test_a_groups_own_limits_replace_the_schedules(lr):
    groups = {}, {"max_lr": 5, "lr": 5}, {"min_lr": 3}, {"start_wd": 0.2, "end_wd": 0.8}
    scheduler = schedule(plain(*groups, lr=lr, weight_decay=0.4), **RISING)
    scheduler.step(3)
    assert values(scheduler, "weight_decay") == pytest.approx([0.2, 0.2, 0.2, 0.5])
    scheduler.num_steps = 12
    scheduler.step(0)
    assert values(scheduler) == scheduler.get_lr() == [5, 3, 6, 5]
    assert (scheduler.get_lr({"max_lr": 3}), scheduler.get_wd(), scheduler.max_lr) == (2, 0.4, 9)


def test_rules_and_mup_scale_a_groups_own_limits():
    groups = [
        {
            "params": (model := Moe()).parameters(),
            "lr": 4,
            "max_lr": 4,
            "weight_decay": 1,
            "start_wd": 1,
            "end_wd": 1,
        }
    ]
    optimizer = build_optimizer(model, 9, param_groups=groups, rules=[{"pattern": "embed", "lr_scale": 2}])
    schedule(optimizer).step(4)
    assert [by_name(optimizer, "lr")[name] for name in ("embed.weight", "out.weight")] == [8, 4]
    assert set(by_name(optimizer, "weight_decay").values()) == {1}


def test_an_optimizer_of_megatrons_kind_takes_a_checkpoints_schedule():
    scheduler = schedule(SimpleNamespace(param_groups=[{"lr": 0.0, "wd_mult": 0.5}]))
    scheduler.load_state_dict({"num_steps": 4, "max_lr": 7})
    assert values(scheduler) + values(scheduler, "weight_decay") == [7, 0.05]


def test_wsd_may_begin_inside_the_warm_up():
    scheduler = schedule(lr_decay_style="WSD", wsd_decay_steps=20, lr_wsd_decay_style="linear")
    assert trace(scheduler, 6)[3:6] == [7, 9, 7]
