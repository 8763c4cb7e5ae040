"""What torch accepts is accepted, and what is wrong gets an error that names the cause."""

import enum

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.optim import lr_scheduler

from fused_optim import (
    AdamW,
    DynamicLossScaler,
    MultiOptimizer,
    Muon,
    OptimizerConfig,
    OptimizerParamScheduler,
    build_optimizer,
    load_checkpoint,
)
from fused_optim.algorithms.options import GROUP_OPTIONS
from fused_optim.state.settings import SETTINGS
from tests.support.models import mlp
from tests.support.targets import CPU
from tests.support.tensors import assert_identical, snapshot, take_steps, through_a_file

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


@pytest.mark.parametrize("make", [float, torch.tensor])
def test_a_schedule_may_end_a_rounding_error_below_zero(kind, make):
    lowest = 0.0
    for length in range(2, 12):
        optimizer = kind([CPU.param(4, 4)], make(0.01))
        scheduler = lr_scheduler.LinearLR(optimizer, 0.1, 0, length)
        for _ in range(length):
            optimizer.step()
            scheduler.step()
        lowest = min(lowest, float(scheduler.get_last_lr()[0]))
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.step()
    assert lowest < 0
    optimizer.param_groups[0]["lr"] = -1e-9
    with pytest.raises(ValueError, match="lr must be at least 0"):
        optimizer.step()


def test_a_run_whose_schedule_has_passed_zero_can_be_saved_but_not_stepped():
    optimizer = AdamW([CPU.param(4)])
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10, anneal_strategy="linear")
    for _ in range(10):
        optimizer.step()
        scheduler.step()
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    with pytest.raises(ValueError, match=r"lr must be at least 0.* -0\.01"):
        optimizer.step()


Scale = enum.Enum("Scale", {"ORIGINAL": "original", "NORMUON": "normuon"}, type=str)
SHARED = {"lr": np.float32(0.5), "weight_decay": np.array(0.25), "maximize": np.True_, "eps": np.float64(0.1)}
FOREIGN = {
    AdamW: [
        {"betas": (np.float64(0.5), np.float32(0.75)), "amsgrad": np.True_, "ema_decay": np.float32(0.5)},
        {"betas": np.array([0.5, 0.75]), "max_grad_norm": np.float32(2), "foreach": np.False_},
        {"betas": torch.tensor([0.5, 0.75])},
    ],
    Muon: [
        {"ns_steps": np.int64(3), "ns_coefficients": np.array([2.0, -1.5, 0.5]), "momentum": np.float16(0.5)},
        {"adamw_betas": np.array([0.5, 0.75]), "adamw_eps": np.float32(0.5), "algorithm": Scale.NORMUON},
        {"adjust_lr_fn": np.str_("original"), "ns_coefficients": torch.tensor([2.0, -1.5, 0.5])},
    ],
}


def builtin(value):
    if isinstance(value, tuple):
        return tuple(map(builtin, value))
    return value.value if isinstance(value, enum.Enum) else value.tolist()


@pytest.mark.parametrize("case", range(3))
def test_numpys_values_give_the_same_steps_and_a_checkpoint_for_weights_only(kind, case):
    options = SHARED | FOREIGN[kind][case]
    ours, plain = kind(mlp(), **options), kind(mlp(), **{key: builtin(v) for key, v in options.items()})
    for optimizer in (ours, plain):
        take_steps(optimizer, [0, 1])
    assert_identical(snapshot(ours), snapshot(plain))
    ours.param_groups[0].update(lr=np.cos(1), depth=np.int64(2))
    assert through_a_file(ours.state_dict())["param_groups"][0]["lr"] == np.cos(1)


@pytest.mark.parametrize("shape", [(32, 16, 3), (8, 8, 5), (16, 32, 1), (16, 8, 4), (64, 8, 31)])
def test_a_bare_conv1d_weight_needs_its_view(shape):
    weight = CPU.param(*shape)
    for build in (
        lambda: Muon([weight]),
        lambda: Muon(mlp()).add_param_group({"params": [weight], "use_muon": True}),
        lambda: AdamW([weight], hyperball=True),
    ):
        with pytest.raises(ValueError, match=r"may be a Conv1d's weight.*batch_dims=0"):
            build()
    for batch_dims in (0, 1):
        Muon([{"params": [weight], "batch_dims": batch_dims}]).step()
    Muon([("experts.up", weight)]).step()


@pytest.mark.parametrize("key", ["lr", "weight_decay", "matched_adamw_rms"])
@pytest.mark.parametrize("value", [1e300, 1e38, 10**400], ids=["1e300", "1e38", "an integer"])
def test_a_rate_that_would_overflow_raises(key, value):
    with pytest.raises(ValueError, match=f"{key} .*(overflow|too large)"):
        Muon([CPU.param(4, 4)], **{key: value})
    optimizer = Muon([CPU.param(4, 4)], matched_adamw_rms=0.2)
    optimizer.step()
    optimizer.param_groups[0][key] = value
    with pytest.raises(ValueError, match=f"{key} .*(overflow|too large)"):
        optimizer.step()


def _nested(kind):
    value = kind([0.5, 0.5])
    for _ in range(100):
        value = kind([value, value])
    return value


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", [lambda: _nested(list), lambda: _nested(tuple), lambda: range(1, 10**12)])
def test_no_option_is_walked_before_its_size_is_checked(make):
    def set_later(kind, options):
        optimizer = kind(model)
        optimizer.param_groups[0].update(options)
        return optimizer

    model, value = mlp(), make()
    for key in (*GROUP_OPTIONS, *SETTINGS, "clip_scope", "label", "mup", "per_head"):
        for build in (
            lambda options: AdamW(model, **options),
            lambda options: Muon(model, **options),
            lambda options: Muon([{"params": [model[0].weight], **options}]),
            lambda options: Muon(model, rules=[{"pattern": "0", **options}]),
            lambda options: build_optimizer(model, param_groups=[{"params": model.parameters(), **options}]),
            lambda options: OptimizerConfig.from_dict(options).build_optimizer(model),
            lambda options: set_later(AdamW, options),
            lambda options: set_later(Muon, options),
        ):
            try:
                optimizer = build({key: value})
                take_steps(optimizer, [0])
                optimizer.state_dict()
            except (ValueError, TypeError) as error:
                message = str(error)
            else:
                continue
            assert key in message
            assert len(message) < 2000


def test_a_path_is_no_state_dict(tmp_path):
    optimizer = AdamW(model := mlp())
    scheduler = OptimizerParamScheduler(optimizer, 0, 1e-3, 0, 5, 9, "linear", 0.1, 0.1, 9, "constant")
    for one in (optimizer, MultiOptimizer(model, {"only": optimizer}), scheduler, DynamicLossScaler()):
        for path in (tmp_path, "state.pt"):
            with pytest.raises(TypeError, match=r"state_dict must be a dict.*torch\.load"):
                one.load_state_dict(path)


@pytest.mark.parametrize(
    "damage",
    [{"state": None}, {"param_groups": None}, {"param_groups": [{}]}, {"param_groups": [3]}],
    ids=str,
)
def test_a_state_dict_of_the_wrong_form_raises(damage):
    optimizer = AdamW(mlp())
    with pytest.raises(ValueError, match=f"The checkpoint's {next(iter(damage))}"):
        optimizer.load_state_dict(optimizer.state_dict() | damage)


def _halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "damage", "error", "message"),
    [
        ("__0_0.distcp", _halve, ValueError, "__0_0.distcp is truncated"),
        ("__0_0.distcp", lambda path: path.unlink(), ValueError, "__0_0.distcp is missing"),
        ("__0_0.distcp", lambda path: path.write_bytes(bytes(path.stat().st_size)), ValueError, "is damaged"),
        (".metadata", _halve, ValueError, ".metadata is truncated"),
        (".metadata", lambda path: path.unlink(), FileNotFoundError, "its save did not finish"),
    ],
)
def test_a_damaged_folder_names_its_file(tmp_path, file, damage, error, message):
    optimizer = AdamW(mlp())
    dcp.save({"optimizer": optimizer.state_dict()}, checkpoint_id=tmp_path)
    damage(tmp_path / file)
    take_steps(optimizer, [0])
    before = snapshot(optimizer)
    with pytest.raises(error, match=message):
        load_checkpoint(optimizer, tmp_path)
    assert_identical(snapshot(optimizer), before)


@pytest.mark.slow
def test_load_checkpoint_needs_a_folder(tmp_path):
    optimizer = AdamW(nn.Linear(2, 2))
    torch.save(optimizer.state_dict(), tmp_path / "state.pt")
    with pytest.raises(ValueError, match="is a file"):
        load_checkpoint(optimizer, tmp_path / "state.pt")
    with pytest.raises(FileNotFoundError, match="does not exist"):
        load_checkpoint(optimizer, tmp_path / "other")
    with pytest.raises(TypeError, match="Give a state dict to load_state_dict"):
        load_checkpoint(optimizer, optimizer.state_dict())
