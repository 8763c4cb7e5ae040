"""nanotron's real trainer, optimizer wrappers and checkpoints, on four ranks."""

import importlib.util

import pytest
import torch
from torch.testing import assert_close

from fused_optim import AdamW, Muon, MuP, build_optimizer, get_custom_lr_for_named_parameters
from tests.frameworks.nanotron_on_cpu import BETAS, CLIP, DECAY, EPS, LR, Run, shard, whole
from tests.support.checkpoints import shared_folder

pytestmark = [
    pytest.mark.ranks,
    pytest.mark.skipif(not importlib.util.find_spec("nanotron"), reason="NANOTRON must name a checkout"),
]

MUON = {"optimizer_type": "muon", "ns_dtype": "float32"}
STAGES = {"pp": 2, "tied": True}
EXACTLY = {"rtol": 0, "atol": 0}


def cases(name, *values):
    def label(value):
        return "-".join(f"{key}={one}" for key, one in value.items()) or "plain"

    return pytest.mark.parametrize(name, values, ids=label)


@cases(
    "settings",
    *({"zero": z, "accumulate": a, "mup": m} for z in (0, 1) for a in (False, True) for m in (False, True)),
    STAGES,
    STAGES | {"tp": 1, "zero": 1},
)
def test_adamw_follows_nanotrons_own(settings):
    ours, theirs = Run({}, **settings).train(4), Run(None, **settings).train(4)
    assert (type(ours.optimizer), type(theirs.optimizer)) == (AdamW, torch.optim.AdamW)
    assert_close(ours.weights(), theirs.weights())
    assert_close(ours.params, theirs.params)


def unsharded(params, rates, *, mup=False, split=False, clip=True):
    """This rank's shards, after steps on whole tensors in groups that are written out."""
    weights = {name: whole(name, param, "weight").requires_grad_() for name, param in params.items()}
    groups = []
    for name, weight in weights.items():
        group = {"params": [weight], "lr": LR, "use_muon": "_proj" in name}
        if "_proj" in name:
            group |= {"adjust_lr_fn": "spectral_unclamped"} if mup else {"matched_adamw_rms": 0.2}
            if split and (parts := {"qkv_proj": (16, 8, 8), "gate_up_proj": 2}.get(name.split(".")[-2])):
                group["split"] = parts
        elif mup and "lm_head" in name:
            group["lr"] *= 40 / 16
        groups.append(group)
    optimizer = Muon(groups, weight_decay=DECAY, adamw_betas=BETAS, adamw_eps=EPS, ns_dtype="float32")
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, [*rates, 0].__getitem__)
    for step in range(1, len(rates) + 1):
        factor = CLIP / norm(params, step) if clip else 1
        for name, weight in weights.items():
            weight.grad = whole(name, params[name], step) * factor
        optimizer.step()
        schedule.step()
    return {name: shard(weight.detach(), params[name]) for name, weight in weights.items()}


def norm(params, step):
    """Of the whole model's gradient, with a tied weight's once."""
    squares = [None] * torch.distributed.get_world_size()
    own = {name: whole(name, param, step).double().square().sum().item() for name, param in params.items()}
    torch.distributed.all_gather_object(squares, own)
    return sum({name: value for one in squares for name, value in one.items()}.values()) ** 0.5


@pytest.mark.parametrize("split", [False, True])
@cases("settings", {}, {"accumulate": True, "mup": True}, STAGES | {"accumulate": True}, {"pp": 2, "tp": 1})
def test_muon_follows_the_unsharded_run(settings, split):
    run = Run(MUON | {"split_fused": split}, **settings).train(4)
    assert_close(run.weights(), unsharded(run.params, [0, 0.5, 1, 1], mup="mup" in settings, split=split))


def fill_gradients(params, step):
    for name, param in params.items():
        param.grad = shard(whole(name, param, step), param)


def named_optimizer(run, build):
    from nanotron.optim import NamedOptimizer

    groups = get_custom_lr_for_named_parameters("SPECTRAL_MUP", LR, run.params.items(), run.model)
    return NamedOptimizer(groups, build)


def test_muon_in_a_named_optimizer_made_by_hand():
    run = Run(None)
    options = {"weight_decay": DECAY, "adamw_betas": BETAS, "adamw_eps": EPS, "ns_dtype": "float32"}
    group = run.trainer.parallel_context.tp_pg
    optimizer = named_optimizer(run, lambda groups: Muon(groups, tensor_parallel_group=group, **options))
    for step in (1, 2):
        fill_gradients(run.params, step)
        optimizer.step()
    assert_close(run.weights(), unsharded(run.params, [1, 1], mup=True, clip=False))
    with pytest.raises(ValueError, match="Pass that group as tensor_parallel_group"):
        named_optimizer(run, Muon)


@pytest.mark.parametrize("optimizer_type", ["adamw", "muon"])
@cases("settings", {}, STAGES, STAGES | {"tp": 1})
def test_the_builder_gives_every_rank_the_unsharded_norm(settings, optimizer_type):
    run = Run(None, **settings)
    optimizer = build_optimizer(run.trainer.model, optimizer_type=optimizer_type, max_grad_norm=1.0)
    fill_gradients(run.params, 1)
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(norm(run.params, 1), rel=1e-6)


@cases("options", {}, MUON, {"state_dtype": "int8"}, MUON | {"state_dtype": "int8"})
@cases("settings", {"accumulate": True, "mup": True}, STAGES)
def test_a_resume_is_exact(options, settings):
    with shared_folder() as folder:
        unbroken = Run(options, folder, **settings).train(2).save().train(2)
        resumed = Run(options, folder, resume=True, **settings).train(2)
    assert_close(resumed.weights(), unbroken.weights(), **EXACTLY)


@cases("settings", {"zero": 1}, {"zero": 1, "accumulate": True})
def test_a_resume_is_exact_under_zero(settings):
    test_a_resume_is_exact({"state_dtype": "int8"}, settings)


@cases("settings", {"mup": True}, {"zero": 1}, {"zero": 1, "accumulate": True})
def test_a_checkpoint_of_nanotrons_adamw_resumes(settings):
    with shared_folder() as folder:
        theirs = Run(None, folder, **settings).train(2).save().train(2)
        ours = Run({}, folder, resume=True, **settings).train(2)
    assert_close(ours.weights(), theirs.weights())


def test_loads_that_cannot_work_are_refused():
    with shared_folder() as folder:
        Run(MUON, folder).train(2).save()
        for layout in ({"tp": 4}, {"pp": 2}):
            with pytest.raises(
                ValueError, match=r"cannot reshard this optimizer\. Resume with tp=2 and pp=1"
            ):
                Run(MUON, folder, resume=True, **layout)
        with pytest.raises(ValueError, match="this group uses AdamW, but the saved group did not"):
            Run({}, folder, resume=True)
    with shared_folder() as folder:
        Run({}, folder, zero=1).train(2).save()
        with pytest.raises(FileNotFoundError, match="optimizer_pp"):
            Run({}, folder, resume=True)


def test_rules_and_our_mup_reach_the_copies():
    rules = [{"pattern": "o_proj", "use_muon": False, "lr_scale": 3}]
    run = Run(MUON | {"rules": rules, "decay_vectors": False}, accumulate=True, mup=True).train(2)
    groups = {group["param_names"][0].split(".")[-2]: group for group in run.optimizer.param_groups}
    found = {name: (g["use_muon"], g["lr"] / LR, g["weight_decay"]) for name, g in groups.items()}
    assert found["o_proj"] == (False, pytest.approx(3), DECAY)
    assert found["down_proj"] == (True, 1, DECAY)
    assert found["input_layernorm"] == (False, 1, 0)


def test_settings_that_cannot_work_are_refused():
    with pytest.raises(ValueError, match="Set zero_stage=0"):
        Run(MUON, zero=1)
    with pytest.raises(ValueError, match="ZeRO-1 slices would round it differently"):
        Run({"state_dtype": "int8"}, tp=1, zero=1, **STAGES)
    with pytest.raises(ValueError, match="'sgd', but use_in_nanotron needs 'adamW'"):
        Run({}, sgd=True)
    with pytest.raises(ValueError, match="mup= would scale again"):
        Run({"mup": MuP()}, mup=True)
    with pytest.raises(ValueError, match=r"token_embedding\.weight is tied across .* values of lr"):
        Run({"rules": [{"pattern": "token_embedding|norm", "lr_scale": 2}]}, **STAGES)
