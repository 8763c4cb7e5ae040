import copy
import math
import random

import pytest
import torch
from torch import nn

from fused_optim import AdamW, DynamicLossScaler, MultiOptimizer, Muon
from tests.support.models import mixed_optimizer, mlp, model_optimizer
from tests.support.modes import FP16, FP32
from tests.support.operations import Operations
from tests.support.targets import CPU
from tests.support.tensors import assert_identical, params_of, snapshot

WAITS = {"_local_scalar_dense", "item", "nonzero", "equal"}


def backward(optimizer, scale, overflow=False):
    optimizer.zero_grad()
    scale(sum(param.float().square().sum() for param in params_of(optimizer))).backward()
    if overflow:
        params_of(optimizer)[-1].grad.view(-1)[0] = math.inf


@pytest.mark.parametrize("clip", [None, 1.0])
@pytest.mark.parametrize(
    ("protocol", "dtype"),
    [("plain", FP32), ("fused", FP32), ("fused", FP16), ("unscaled first", FP32), ("ours", FP16)],
)
def test_a_scaled_run_is_the_unscaled_one_without_its_overflows(target, kind, protocol, dtype, clip):
    options = {"max_grad_norm": clip, "master_weights": "float32", "eps": 1e-2}  # such an eps shows any scale
    is_fused = protocol in ("fused", "unscaled first")
    scaled = mixed_optimizer(kind, target, dtype, fused_grad_scaler=is_fused, **options)
    plain = mixed_optimizer(kind, target, dtype, **options)
    scaler = (
        DynamicLossScaler(64, hysteresis=1)
        if protocol == "ours"
        else torch.amp.GradScaler(target.device, 64.0)
    )
    for overflow in (False, True, False):
        backward(scaled, scaler.scale, overflow)
        if protocol == "unscaled first":
            scaler.unscale_(scaled)
        scaler.step(scaled)
        scaler.update()
        if not overflow:
            backward(plain, nn.Identity())
            plain.step()
    assert_identical(snapshot(scaled), snapshot(plain))
    assert (scaler.get_scale(), scaled.skipped_steps) == (32, 1)
    if clip:
        assert_identical(scaled.grad_norm, plain.grad_norm)


@pytest.mark.parametrize("make", [DynamicLossScaler, lambda: torch.amp.GradScaler("cpu")])
def test_a_scaled_step_reads_nothing_on_the_host_and_writes_no_gradient(kind, make):
    optimizer, scaler = mixed_optimizer(kind, CPU, fused_grad_scaler=True), make()
    for _ in range(2):
        backward(optimizer, scaler.scale)
        grads = [param.grad.clone() for param in params_of(optimizer)]
        with Operations() as operations:
            scaler.step(optimizer)
            scaler.update()
    assert not operations.counts.keys() & WAITS
    assert_identical([param.grad for param in params_of(optimizer)], grads)


def test_the_fused_protocol_is_offered_only_when_asked_for(kind):
    """Lightning refuses to clip for an optimizer that offers it."""
    optimizer = mixed_optimizer(kind, CPU, fused=True) if kind is AdamW else mixed_optimizer(kind, CPU)
    assert not optimizer._step_supports_amp_scaling
    assert not {"grad_scale", "found_inf"} & set(dir(optimizer))
    optimizer.fused_grad_scaler = True
    assert copy.deepcopy(optimizer)._step_supports_amp_scaling


@pytest.mark.parametrize("make", [lambda: DynamicLossScaler(8), lambda: torch.amp.GradScaler("cpu", 8.0)])
def test_a_multi_optimizers_children_unscale_and_skip_together(make):
    def build():
        model = mlp()
        children = {"a": AdamW(model[0].parameters(), eps=1), "b": Muon([model[2].weight], eps=100)}
        return MultiOptimizer(model, children)

    scaled, plain, scaler = build(), build(), make()
    scaled.fused_grad_scaler = True
    for overflow in (True, False):
        backward(scaled, scaler.scale, overflow)
        scaler.step(scaled)
        scaler.update()
    backward(plain, nn.Identity())
    plain.step()
    assert_identical(snapshot(scaled), snapshot(plain))
    assert scaled.skipped_steps == 1


def iterate(scaler, optimizer, overflow):
    backward(optimizer, scaler.scale, overflow)
    scaler.step(optimizer)
    scaler.update()


@pytest.mark.parametrize("seed", range(4))
def test_the_scale_follows_megatrons_rule_and_resumes(seed):
    rng, optimizer = random.Random(seed), AdamW([CPU.param(3)])
    hysteresis, interval = rng.randint(1, 3), rng.randint(1, 4)
    options = {"growth_interval": interval, "hysteresis": hysteresis, "patience": 1000}
    scaler, (scale, clean, left) = DynamicLossScaler(16, 2, **options), (16, 0, hysteresis)
    for _ in range(100):
        iterate(scaler, optimizer, overflow := rng.random() < 0.4)
        clean, left = (0, left - 1) if overflow else (clean + 1, left)
        if overflow and left <= 0:
            scale = max(scale / 2, 2)
        if clean == interval:
            scale, clean, left = scale * 2, 0, hysteresis
        assert scaler.get_scale() == scale
        if rng.random() < 0.2:
            state_dict, scaler = scaler.state_dict(), DynamicLossScaler(1024, 2, **options)
            scaler.load_state_dict(state_dict)


def test_the_scale_stops_growing_before_it_is_infinite():
    optimizer, scaler = AdamW([nn.Parameter(torch.zeros(3))]), DynamicLossScaler(2.0**126, growth_interval=1)
    for _ in range(3):
        iterate(scaler, optimizer, overflow=False)
    assert (scaler.get_scale(), optimizer.skipped_steps) == (2.0**127, 0)


def test_one_optimizers_overflow_backs_the_scale_off_once():
    optimizers, scaler = [AdamW([CPU.param(3)]) for _ in range(3)], DynamicLossScaler(8, hysteresis=1)
    for optimizer, overflow in zip(optimizers, (False, True, True)):
        backward(optimizer, scaler.scale, overflow)
        scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 4


@pytest.mark.parametrize("clean_steps", [0, 5])
def test_a_scale_stuck_at_its_floor_is_an_error_with_nothing_lost(kind, clean_steps):
    optimizer = mixed_optimizer(kind, CPU, FP16, master_weights="float32")
    scaler = DynamicLossScaler(8, patience=3)
    for _ in range(clean_steps):
        iterate(scaler, optimizer, overflow=False)
    before = snapshot(optimizer)
    for _ in range(4 + 2):  # at 8, 8, 4 and 2, and then at the floor
        iterate(scaler, optimizer, overflow=True)
    with pytest.raises(RuntimeError, match=r"stuck at min_scale=1: the last 3 steps.*intact"):
        iterate(scaler, optimizer, overflow=True)
    assert_identical(snapshot(optimizer), before)
    for overflow in (False, True, True, False, True):  # the run can go on, and a clean step starts the count
        iterate(scaler, optimizer, overflow)


def test_scaling_saves_gradients_that_float16_would_flush(kind):
    def error(scaler):
        model, wide = mlp().half(), mlp().half().float()
        optimizer = model_optimizer(kind, model, master_weights="float32", max_grad_norm=math.inf)
        scaler.scale(1e-8 * model(torch.ones(8).half()).float().sum()).backward()
        scaler.step(optimizer)
        (1e-8 * wide(torch.ones(8)).sum()).backward()
        return abs(optimizer.grad_norm / nn.utils.get_total_norm([p.grad for p in wide.parameters()]) - 1)

    assert error(DynamicLossScaler()) < 1e-2 < 0.5 < error(DynamicLossScaler(enabled=False))


def test_misuse_is_refused():
    optimizer, scaler = AdamW([CPU.param(3)]), DynamicLossScaler()
    with pytest.raises(RuntimeError, match=r"Call scaler.step\(optimizer\) first"):
        scaler.update()
    with pytest.raises(TypeError, match="needs an optimizer of fused_optim, but got SGD"):
        scaler.step(torch.optim.SGD([CPU.param(3)]))
    model = mlp()
    with pytest.raises(ValueError, match="needs every child"):
        scaler.step(MultiOptimizer(model, {"theirs": torch.optim.SGD(model.parameters())}))
    optimizer.param_groups[0]["lr"] = -1
    with pytest.raises(ValueError, match="lr must be"):
        scaler.step(optimizer)
    assert not hasattr(optimizer, "grad_scale")
    optimizer.param_groups[0]["lr"] = 1
    scaler.step(optimizer)
    with pytest.raises(RuntimeError, match=r"already stepped. Call update"):
        scaler.step(optimizer)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"initial_scale": 0}, "initial_scale must be above 0"),
        ({"initial_scale": 1e39}, "initial_scale must be between"),
        ({"initial_scale": 2, "min_scale": 4}, "min_scale=4 must not be above"),
        ({"backoff_factor": 1}, "backoff_factor must be below 1"),
        ({"growth_factor": 0.5}, "growth_factor at least 1"),
        ({"hysteresis": 0}, "hysteresis must be an integer of at least 1"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        DynamicLossScaler(**arguments)


VERSION_1 = {
    "format_version": 1,
    "scale": 512.0,
    "growth_tracker": 7,
    "hysteresis_tracker": -1,
    "overflows_at_floor": 0,
}


@pytest.mark.parametrize(
    "state_dict",
    [VERSION_1, {"scale": torch.tensor([512.0]), "growth_tracker": 7, "hysteresis_tracker": -1}],
    ids=["version 1", "megatron"],
)
def test_checkpoints_open(state_dict):
    scaler = DynamicLossScaler()
    scaler.load_state_dict(state_dict)
    assert scaler.state_dict().items() >= VERSION_1.items()


@pytest.mark.parametrize(
    ("state_dict", "message"),
    [
        (VERSION_1 | {"format_version": 99}, "format version 99.*Upgrade"),
        ({"scale": 2.0}, "it has no growth_tracker"),
        (VERSION_1 | {"scale": math.nan}, "scale must be above 0"),
        (VERSION_1 | {"hysteresis_tracker": None}, "hysteresis_tracker must be an integer"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(state_dict, message):
    scaler = DynamicLossScaler()
    with pytest.raises(ValueError, match=message):
        scaler.load_state_dict(state_dict)
    assert scaler.state_dict() == DynamicLossScaler().state_dict()
