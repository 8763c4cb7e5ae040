import contextlib
import dataclasses
import math

import pytest
import torch
import yaml
from omegaconf import OmegaConf
from torch import nn

from fused_optim import AdamW, Muon, OptimizerConfig
from tests.support.models import Moe, by_name, mlp, train

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

AS_WRITTEN = """
_target_: verl.workers.config.McoreOptimizerConfig
optimizer: Muon
lr: 1e-2
min_lr: 1E-3
betas: (0.9, 0.95)
eps: None
clip_grad: "0.5"
total_training_steps: 1e2
lr_warmup_steps: null
lr_warmup_steps_ratio: .1
lr_decay_style: wsd
lr_wsd_decay_steps: 2_0
lr_wsd_decay_style: Minus-Sqrt
use_checkpoint_opt_param_scheduler: "True"
params_dtype: torch.bfloat16
mup: {width: 8, base_width: "4"}
rules:
  - {pattern: 'layers\\.0', lr_scale: 5e-1}
override_optimizer_config: {ns_steps: "3", skip_nonfinite: yes, ns_dtype: FP32}
"""
CLEAN = OptimizerConfig(
    optimizer="muon",
    lr=0.01,
    min_lr=0.001,
    betas=(0.9, 0.95),
    clip_grad=0.5,
    total_training_steps=100,
    lr_warmup_steps=10,
    lr_decay_style="WSD",
    lr_wsd_decay_steps=20,
    lr_wsd_decay_style="minus_sqrt",
    use_checkpoint_opt_param_scheduler=True,
    mup={"width": 8, "base_width": 4},
    rules=[{"pattern": r"layers\.0", "lr_scale": 0.5}],
    override_optimizer_config={"ns_steps": 3, "skip_nonfinite": True, "ns_dtype": torch.float32},
)


def built(config, model=None):
    optimizer = config.build_optimizer(model or Moe())
    return optimizer, config.build_scheduler(optimizer)


@pytest.mark.parametrize("parse", [yaml.safe_load, OmegaConf.create])
def test_a_config_as_people_write_it_gives_what_a_clean_one_does(parse):
    def outcome(config):
        optimizer, scheduler = built(config)
        attributes = type(optimizer), optimizer.max_grad_norm, optimizer.skip_nonfinite
        return attributes, optimizer.state_dict()["param_groups"], scheduler.state_dict()

    assert outcome(OptimizerConfig.from_dict(parse(AS_WRITTEN))) == outcome(CLEAN)
    assert outcome(CLEAN)[0] == (Muon, 0.5, True)


def test_the_defaults_train_as_torch_does_with_megatrons_groups_clipping_and_schedule():
    ours, theirs = Moe(32), Moe(32)  # wide enough to be clipped
    optimizer, scheduler = built(OptimizerConfig(total_training_steps=8, weight_decay=10), ours)
    train(ours, optimizer, range(6), scheduler)
    assert type(optimizer) is AdamW

    matrices, vectors = ([p for p in theirs.parameters() if (p.ndim > 1) == wide] for wide in (True, False))
    reference = torch.optim.AdamW(
        [{"params": matrices, "weight_decay": 10}, {"params": vectors, "weight_decay": 0}]
    )
    norms = []
    reference.register_step_pre_hook(
        lambda *_: norms.append(nn.utils.clip_grad_norm_(theirs.parameters(), 1))
    )
    train(theirs, reference, range(6), torch.optim.lr_scheduler.LambdaLR(reference, lambda t: 1 - t / 8))
    assert max(norms) > 1
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("given", "warmup", "decay"),
    [
        ({"lr_warmup_steps": 7, "lr_warmup_steps_ratio": 0.5}, 7, 100),
        ({"lr_warmup_steps": 0, "lr_warmup_steps_ratio": 0.255}, 25, 100),
        ({"lr_warmup_steps_ratio": 0.1, "lr_decay_steps": 50}, 5, 50),
        ({"lr_decay_steps": -1}, 0, 100),
    ],
)
def test_the_schedules_lengths(given, warmup, decay):
    saved = built(OptimizerConfig(total_training_steps=100, **given))[1].state_dict()
    assert (saved["lr_warmup_steps"], saved["lr_decay_steps"], saved["wd_incr_steps"]) == (warmup, decay, 100)


def test_the_total_can_be_set_after_the_optimizer_is_built():
    config = OptimizerConfig(total_training_steps=-1, start_weight_decay=0, weight_decay_incr_style="linear")
    optimizer = config.build_optimizer([Moe(), Moe()])
    with pytest.raises(ValueError, match="A schedule needs total_training_steps"):
        config.build_scheduler(optimizer)
    config.total_training_steps = "10"
    config.build_scheduler(optimizer).step(5)
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["weight_decay"]) == (5e-4, 5e-3)


@pytest.mark.parametrize(("given", "limit"), [(0, None), (None, None), ("inf", math.inf), (2, 2)])
def test_clipping(given, limit):
    assert OptimizerConfig(clip_grad=given).build_optimizer(Moe()).max_grad_norm == limit


def test_overrides_come_last_and_reach_the_scheduler():
    overrides = {
        "lr": "0.5",
        "adam_beta2": "0.5",
        "adam_eps": 1e-3,
        "no_decay_params": ["embed"],
        "backend": "eager",
    }
    optimizer, _ = built(OptimizerConfig(lr=1, total_training_steps=5, override_optimizer_config=overrides))
    assert [optimizer.param_groups[0][key] for key in ("lr", "betas", "eps")] == [0.5, (0.9, 0.5), 1e-3]
    assert (optimizer.backend, by_name(optimizer, "weight_decay")["embed.weight"]) == ("eager", 0)


@pytest.mark.parametrize(("use_checkpoint", "lr"), [(False, 1.0), (True, 0.5)])
def test_the_config_overrides_a_checkpoints_schedule_unless_told_not_to(use_checkpoint, lr):
    config = OptimizerConfig(lr=1, total_training_steps=10, use_checkpoint_opt_param_scheduler=use_checkpoint)
    saved, resumed = built(config), built(dataclasses.replace(config, lr=2))
    saved[1].step(5)
    overwriting = pytest.warns(UserWarning, match=r"overwrites this optimizer's lr \(2.0 becomes 1.0")
    with overwriting if use_checkpoint else contextlib.nullcontext():
        resumed[0].load_state_dict(saved[0].state_dict())
    resumed[1].load_state_dict(saved[1].state_dict())
    assert resumed[0].param_groups[0]["lr"] == lr


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, (True, False, torch.bfloat16, None, None)),
        ({"fp16": True}, (False, True, torch.float16, 32768, 1)),
        ({"params_dtype": "half", "initial_loss_scale": 8}, (False, True, torch.float16, 8, 1)),
        ({"bf16": False}, (False, False, torch.float32, None, None)),
    ],
)
def test_the_precision_fields_settle_each_other(given, expected):
    config = OptimizerConfig(**given)
    assert (
        config.bf16,
        config.fp16,
        config.params_dtype,
        config.initial_loss_scale,
        config.min_loss_scale,
    ) == expected


@pytest.mark.parametrize(
    ("given", "dtype", "moments", "master"),
    [
        ({}, torch.float32, torch.float32, None),
        ({}, torch.bfloat16, torch.float32, torch.float32),
        ({"store_param_remainders": True}, torch.bfloat16, torch.float32, torch.int16),
        ({"use_precision_aware_optimizer": True}, torch.bfloat16, torch.bfloat16, torch.float32),
        ({"fp16": True}, torch.float16, torch.float32, torch.float32),
        ({"override_optimizer_config": {"master_weights": "None"}}, torch.bfloat16, torch.bfloat16, None),
        (
            {"override_optimizer_config": {"master_weights": "Stochastic", "state_dtype": "torch.int8"}},
            *(torch.bfloat16, torch.int8, None),
        ),
    ],
)
def test_the_precision_fields_choose_the_state(given, dtype, moments, master):
    for entry in OptimizerConfig.from_dict(given).build_optimizer(Moe().to(dtype)).state.values():
        assert (entry["exp_avg"].dtype, getattr(entry.get("master_param"), "dtype", None)) == (
            moments,
            master,
        )


@pytest.mark.parametrize(
    ("given", "scales"),
    [
        ({"fp16": True}, [32768, 16384, 8192]),
        ({"fp16": True, "initial_loss_scale": 8, "min_loss_scale": 3}, [8, 4, 3]),
        ({"initial_loss_scale": 8}, [1, 1, 1]),
    ],
)
def test_only_float16_gets_a_scaler_that_scales(given, scales):
    config, model = OptimizerConfig(**given), nn.Linear(2, 2)
    optimizer, scaler = config.build_optimizer(model), config.build_loss_scaler(hysteresis=1)
    # Under loss scaling an overflow is routine, so only the unscaled run warns of it.
    with contextlib.nullcontext() if config.fp16 else pytest.warns(UserWarning, match="of weight had a NaN"):
        for scale in scales:
            assert scaler.scale(torch.ones(())) == scale
            model(torch.full((2,), math.inf)).sum().backward()
            scaler.step(optimizer)
            scaler.update()
    assert optimizer.skipped_steps == 3


def test_float16_weights_without_loss_scaling_are_not_passed_over_in_silence():
    with pytest.warns(UserWarning, match="float16 weights, but without fp16=True"):
        OptimizerConfig().build_optimizer(Moe().half())
    with pytest.raises(ValueError, match="state_dtype must be float32, bfloat16 or int8, but is 'fp8'"):
        OptimizerConfig().build_optimizer(Moe(), state_dtype="fp8")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"lr_warmup_step": 1}, "'lr_warmup_step' is not a config key. Did you mean 'lr_warmup_steps'"),
        ({"LR": 1}, "Did you mean 'lr'"),
        ({"max_grad_norm": 1}, "Call it clip_grad"),
        ({"ns_steps": 1}, "Put it in override_optimizer_config"),
        (
            {"override_optimizer_config": {"bakend": "cpu"}},
            "override_optimizer_config: .*Did you mean 'backend'",
        ),
        ({"override_optimizer_config": [1]}, "must be a mapping"),
        ({"optimizer": "sgd"}, "optimizer must be one of"),
        ({"lr": "1e-4x"}, "lr must be a number, but is '1e-4x'"),
        ({"lr": "0,001"}, "lr must be a number"),
        ({"lr": ""}, "lr must be a number"),
        ({"lr": True}, "lr must be a number"),
        ({"betas": [0.9]}, "betas must be a pair"),
        ({"betas": [0.9, 1]}, r"betas\[1\] must be at least 0 and below 1"),
        ({"clip_grad": -1}, "clip_grad must be at least 0"),
        ({"lr_warmup_steps": 0.1}, "lr_warmup_steps must be an integer"),
        ({"lr_warmup_steps_ratio": 10}, "lr_warmup_steps_ratio must be below 1"),
        ({"fp16": "maybe"}, "fp16 must be True or False"),
        ({"min_lr": 1}, "min_lr=1.0 must not be above lr=0.001"),
        ({"lr_decay_style": "WSD"}, "needs lr_wsd_decay_steps"),
        ({"start_weight_decay": 0}, "contradicts weight_decay_incr_style"),
        ({"bf16": True, "fp16": True}, "bf16=True contradicts fp16=True"),
        ({"fp16": True, "params_dtype": "bf16"}, "fp16=True contradicts params_dtype"),
        ({"fp16": True, "store_param_remainders": True}, "store_param_remainders contradicts fp16"),
        ({"rules": [{"pattern": "(", "lr": 1}]}, "not a valid regular expression"),
        ({"mup": "spectal"}, "Did you mean 'spectral'"),
    ],
)
def test_bad_input(given, message):
    with pytest.raises(ValueError, match=message):
        OptimizerConfig.from_dict(given)


@pytest.mark.parametrize(
    ("given", "later"),
    [
        ({}, {"fp16": True}),
        ({}, {"bf16": False}),
        ({}, {"params_dtype": torch.float16}),
        ({"fp16": True}, {"fp16": False}),
    ],
)
def test_a_precision_field_can_be_set_later(given, later):
    config = OptimizerConfig(**given)
    replaced = dataclasses.replace(config, **later)
    for name, value in later.items():
        setattr(config, name, value)
    assert config == replaced == OptimizerConfig(**given | later)
    config.build_optimizer(mlp().to(config.params_dtype))


def test_a_misspelt_field_that_is_set_later_warns():
    with pytest.warns(UserWarning, match="Did you mean 'total_training_steps'"):
        OptimizerConfig().total_steps = 7
