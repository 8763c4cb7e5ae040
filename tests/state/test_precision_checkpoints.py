import contextlib
import copy
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from fused_optim import AdamW, OptimizerConfig
from tests.support.fixtures import released
from tests.support.models import mixed_optimizer, mlp, model_optimizer
from tests.support.modes import BF16, FP32, INT8, MODES, every_mode, saved
from tests.support.reference import relative_error
from tests.support.targets import CPU
from tests.support.tensors import (
    assert_identical,
    copy_weights,
    params_of,
    snapshot,
    take_steps,
    through_a_file,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is (disabled|unavailable)", "error:.*checkpoint (has|is trunc)"
)


def values(optimizer):
    """All that decides later steps. Equal 8-bit values may have other codes and scales."""
    return [param.detach() for param in params_of(optimizer)], optimizer.state_dict()["state"]


@every_mode
@pytest.mark.parametrize("weights_first", [False, True])
def test_a_resumed_run_is_the_unbroken_run(kind, dtype, options, weights_first):
    unbroken, resumed = (mixed_optimizer(kind, CPU, dtype, lr=1e-3, **options) for _ in range(2))
    take_steps(unbroken, range(3))
    take_steps(resumed, [7])
    if weights_first:
        copy_weights(unbroken, resumed)
    resumed.load_state_dict(through_a_file(unbroken.state_dict()))
    copy_weights(unbroken, resumed)
    assert_identical(values(resumed), values(unbroken))
    take_steps(unbroken, range(3, 5))
    take_steps(resumed, range(3, 5))
    assert_identical(values(resumed), values(unbroken))


@every_mode
def test_a_checkpoint_has_floats_of_the_parameters_shape(kind, dtype, options):
    optimizer, seen = mixed_optimizer(kind, CPU, dtype, **options), []
    optimizer.step()
    before = snapshot(optimizer)
    optimizer.register_state_dict_post_hook(lambda _, state_dict: seen.append(state_dict["state"].copy()))
    state = optimizer.state_dict()["state"]
    for param, entry in zip(params_of(optimizer), state.values()):
        assert all(t.is_floating_point() and t.shape == param.shape for k, t in entry.items() if k != "step")
    assert_identical(seen, [state])
    assert_identical(snapshot(optimizer), before)


@every_mode
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_keeps_the_mode(kind, dtype, options, duplicate):
    optimizer = mixed_optimizer(kind, CPU, dtype, **options)
    optimizer.step()
    other = duplicate(optimizer)
    take_steps(optimizer, [1])
    take_steps(other, [1])
    assert_identical(snapshot(other), snapshot(optimizer))


@every_mode
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.slow
def test_distributed_checkpoint_keeps_every_value(kind, dtype, options, flat, tmp_path):
    how, models = StateDictOptions(flatten_optimizer_state_dict=flat), [mlp().to(dtype) for _ in range(2)]
    unbroken, resumed = (model_optimizer(kind, model, **options) for model in models)
    take_steps(unbroken, range(2))
    dcp.save(get_optimizer_state_dict(models[0], unbroken, options=how), checkpoint_id=tmp_path)
    template = get_optimizer_state_dict(models[1], resumed, options=how)
    dcp.load(template, checkpoint_id=tmp_path)
    set_optimizer_state_dict(models[1], resumed, template, options=how)
    copy_weights(unbroken, resumed)
    take_steps(unbroken, [2])
    take_steps(resumed, [2])
    assert_identical(values(resumed), values(unbroken))


@every_mode
def test_reading_a_fresh_optimizer_before_a_cast_changes_no_later_step(dtype, options):
    def run(read):
        model = mlp().to(BF16)
        optimizer = AdamW(model.parameters(), **options)
        if read:
            optimizer.state_dict()
        model.load_state_dict({name: 2 * value for name, value in model.to(dtype).state_dict().items()})
        take_steps(optimizer, [0])
        return snapshot(optimizer)

    assert_identical(run(read=True), run(read=False))


@every_mode
def test_meta_empty_scalar_and_frozen_parameters_go_round(dtype, options):
    for device in ("meta", "cpu"):
        params = [
            nn.Parameter(torch.ones(shape, dtype=dtype, device=device)) for shape in [(), (0, 3), (5,), (2,)]
        ]
        params[-1].requires_grad_(False)
        optimizer = AdamW(params, **options)
        optimizer.load_state_dict(optimizer.state_dict())
        assert optimizer.state_dict()["state"].keys() == {0, 1, 2}
    for param in params[:-1]:
        param.grad = torch.ones_like(param)
    optimizer.step()
    assert saved(optimizer, "exp_avg")[0].item() == pytest.approx(0.1, rel=2**-3)


def test_8_bit_state_is_the_same_under_another_memory_format(kind):
    def build(memory_format):
        param = nn.Parameter(torch.zeros(4, 30, 2, 2).to(memory_format=memory_format))
        return kind([param], state_dtype=INT8)

    first, second = build(torch.channels_last), build(torch.contiguous_format)
    take_steps(first, [0])
    second.load_state_dict(first.state_dict())
    take_steps(first, [1])
    take_steps(second, [1])
    assert_identical(second.state_dict()["state"], first.state_dict()["state"])


BF16_MODES = {name: options for name, (dtype, options) in MODES.items() if dtype == BF16}


@pytest.mark.parametrize("loader", BF16_MODES.values(), ids=BF16_MODES)
@pytest.mark.parametrize("saver", [{}, *BF16_MODES.values()], ids=["plain", *BF16_MODES])
def test_a_checkpoint_converts_to_any_mode(kind, saver, loader):
    first, second = (mixed_optimizer(kind, CPU, BF16, lr=1e-3, **options) for options in (saver, loader))
    take_steps(first, range(2))
    had, has = (options.get("master_weights") in ("float32", "remainder") for options in (saver, loader))
    note = "has master weights for .*, but they are dropped" if had else "has no master weights"
    with contextlib.nullcontext() if had == has else pytest.warns(UserWarning, match=note):
        second.load_state_dict(first.state_dict())
    copy_weights(first, second)
    for key in ("exp_avg", "exp_avg_sq", "momentum_buffer"):
        for ours, theirs in zip(saved(second, key), saved(first, key), strict=True):
            if loader.get("state_dtype") == INT8:
                assert relative_error(ours, theirs) <= 2**-4  # to nearest, with three bits of mantissa
            else:
                assert_identical(
                    ours,
                    theirs.to(loader.get("state_dtype") or torch.promote_types(ours.dtype, theirs.dtype)),
                )
    if loader["master_weights"] != "stochastic":
        expected = saved(first, "master_param") or [param.float() for param in params_of(first)]
        assert_identical(saved(second, "master_param"), expected)
    else:
        assert not saved(second, "master_param")
    take_steps(second, [2])
    assert saved(second, "step") == [3] * 4


def test_dropping_masters_is_not_silent():
    first, second = (
        mixed_optimizer(AdamW, CPU, BF16, master_weights="remainder"),
        mixed_optimizer(AdamW, CPU, BF16, master_weights="stochastic"),
    )
    first.step()
    with pytest.warns(UserWarning, match="has master weights for .*, but they are dropped"):
        second.load_state_dict(first.state_dict())
    assert not saved(second, "master_param")
    assert_identical(saved(second, "exp_avg"), saved(first, "exp_avg"))


@every_mode
def test_torchs_float32_adamw_carries_on_from_any_mode_and_back(dtype, options):
    ours = mixed_optimizer(AdamW, CPU, dtype, lr=1e-3, **options)
    take_steps(ours, range(2))
    weights = saved(ours, "master_param") or params_of(ours)
    params = [nn.Parameter(weight.detach().to(FP32, copy=True)) for weight in weights]
    theirs = torch.optim.AdamW([{"params": params[:2]}, {"params": params[2:]}])
    theirs.load_state_dict(through_a_file(ours.state_dict()))
    assert_identical(saved(theirs, "exp_avg_sq"), [moment.float() for moment in saved(ours, "exp_avg_sq")])

    state_dtype = ours.state_dtype or saved(ours, "exp_avg")[0].dtype  # by default, float32 would be kept
    back = mixed_optimizer(AdamW, CPU, dtype, **options | {"state_dtype": state_dtype})
    copy_weights(ours, back)
    back.load_state_dict(theirs.state_dict())
    assert_identical(values(back), values(ours))

    for own, other in zip(params_of(ours), params):
        other.grad = own.grad.float()
    ours.step()
    theirs.step()
    if options.get("master_weights") != "stochastic":
        torch.testing.assert_close(saved(ours, "master_param") or params_of(ours), params)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: s["state"][3].pop("master_param"), "short: the checkpoint is truncated: its master"),
        (lambda s: s["state"].pop(3), "short: the checkpoint is truncated: its state is missing"),
        (lambda s: s["state"].clear(), "wide: the checkpoint is truncated"),
        (lambda s: s["state"][3].update(master_param=torch.ones(19)), r"short: saved master_param .*\(19,\)"),
        (lambda s: s["state"][3].update(exp_avg=torch.ones(19)), r"short: saved exp_avg .*\(19,\)"),
        (lambda s: s["state"][3].update(exp_avg=torch.ones(20, dtype=INT8)), "exp_avg has dtype torch.int8"),
        (lambda s: s["param_groups"][0].update(format_version=99), "format version 99.*Upgrade"),
    ],
)
def test_a_truncated_or_newer_checkpoint_changes_nothing(kind, damage, message):
    options = {"master_weights": "remainder", "state_dtype": INT8}
    source, optimizer = (mixed_optimizer(kind, CPU, BF16, **options) for _ in range(2))
    take_steps(source, [0, 1])
    take_steps(optimizer, [2])
    state_dict, before = through_a_file(source.state_dict()), snapshot(optimizer)
    damage(state_dict)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(state_dict)
    assert_identical(snapshot(optimizer), before)


def test_state_can_be_left_out_on_purpose():
    optimizer = mixed_optimizer(AdamW, CPU, BF16, master_weights="float32")
    params_of(optimizer)[0].requires_grad_(False).grad = None
    optimizer.step()
    state_dict = through_a_file(optimizer.state_dict())
    state_dict["state"][3] = {}
    params_of(optimizer)[0].requires_grad_(True)
    optimizer.load_state_dict(state_dict)
    assert [optimizer.state[param]["step"] for param in params_of(optimizer)] == [0, 1, 1, 0]

    plain = mixed_optimizer(AdamW, CPU)
    state_dict = plain.state_dict()
    del state_dict["state"][3]
    with pytest.warns(UserWarning, match="short: the checkpoint is truncated"):
        plain.load_state_dict(state_dict)


@pytest.mark.parametrize("mode", MODES)
def test_each_modes_fixture_opens_and_carries_on(kind, mode):
    found = released("modes_format_version_1.pt")[kind.__name__][mode]
    model = mlp().to(MODES[mode][0])
    optimizer = model_optimizer(kind, model, **MODES[mode][1])
    model.load_state_dict(found["model"])
    optimizer.load_state_dict(found["optimizer"])
    assert_identical(optimizer.state_dict()["state"], found["optimizer"]["state"])
    take_steps(optimizer, [3])
    for key in ("exp_avg", "exp_avg_sq", "momentum_buffer"):
        assert_identical(saved(optimizer, key), found["after_one_more_step"][key])
    torch.testing.assert_close(model.state_dict(), found["after_one_more_step"]["model"])


@pytest.mark.parametrize("route", ["load_state_dict", "dcp"])
def test_a_configs_bfloat16_checkpoint_from_before_master_weights_opens(route, tmp_path):
    found, model = released("config_without_masters.pt"), mlp().to(BF16)
    optimizer = OptimizerConfig().build_optimizer(model)
    if route == "dcp":
        dcp.save(found["distributed"], checkpoint_id=tmp_path)
        template = get_optimizer_state_dict(model, optimizer)
        dcp.load(template, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
        set_optimizer_state_dict(model, optimizer, template)
    else:
        with pytest.warns(UserWarning, match="has no master weights for 0.weight"):
            optimizer.load_state_dict(found["optimizer"])
    model.load_state_dict(found["model"])
    for key in ("step", "exp_avg", "exp_avg_sq"):
        assert_identical(
            saved(optimizer, key), [entry[key].float() for entry in found["optimizer"]["state"].values()]
        )
    for group in optimizer.param_groups:
        group["lr"] = 0.0
    take_steps(optimizer, [0])
    assert_identical(model.state_dict(), found["model"])
    assert_identical(saved(optimizer, "master_param"), [param.float() for param in params_of(optimizer)])


def test_a_pickle_from_before_precision_modes_steps():
    optimizer = pickle.loads(released("config_without_masters.pt")["pickle"].numpy().tobytes())
    take_steps(optimizer, [0])
    assert (optimizer.master_weights, optimizer.fused_grad_scaler, saved(optimizer, "step")[0]) == (
        None,
        False,
        3,
    )
