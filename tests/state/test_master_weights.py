import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fused_optim import AdamW, MultiOptimizer, Muon, clip_grad_norm_
from tests.support.models import mixed_optimizer
from tests.support.modes import BF16, FP16, FP32, saved
from tests.support.targets import CPU
from tests.support.tensors import (
    Fenced,
    assert_identical,
    gradient_layouts,
    params_of,
    snapshot,
    take_steps,
    torch_seeds,
    writable_layouts,
)

exact_masters = pytest.mark.parametrize(
    ("dtype", "master"), [(BF16, "float32"), (BF16, "remainder"), (FP16, "float32")], ids=str
)


@exact_masters
def test_the_master_is_the_float32_run_and_the_weight_is_nearest_to_it(target, kind, dtype, master):
    narrow = mixed_optimizer(kind, target, dtype, lr=1e-3, master_weights=master, max_grad_norm=1)
    wide = mixed_optimizer(kind, target, lr=1e-3, max_grad_norm=1)
    for ours, theirs in zip(params_of(narrow), params_of(wide)):
        theirs.data.copy_(ours)
    for _ in range(3):
        for ours, theirs in zip(params_of(narrow), params_of(wide)):
            theirs.grad.copy_(ours.grad.normal_())
        narrow.step()
        wide.step()
    assert_identical(saved(narrow, "master_param"), [param.detach() for param in params_of(wide)])
    for ours, theirs in zip(params_of(narrow), params_of(wide)):
        assert_identical((ours - theirs).abs(), (theirs.to(dtype) - theirs).abs())  # a tie may go either way


@settings(max_examples=12)
@given(
    torch_seeds, st.sampled_from([(5, 7), (3, 2, 9), (33, 64)]), writable_layouts, gradient_layouts, st.data()
)
def test_remainders_follow_the_float32_master_bit_for_bit(
    target, kind, seed, shape, layout, grad_layout, data
):
    values, grads = torch.randn(shape) * 10.0 ** data.draw(st.integers(-41, 30)), torch.randn(2, *shape)
    options = {"state_dtype": data.draw(st.sampled_from([None, BF16, torch.int8])), "backend": target.backend}
    results = []
    for master in ("float32", "remainder"):
        fenced = Fenced(values.to(BF16), layout, target.device)
        param = nn.Parameter(fenced.tensor)
        optimizer = kind([param], lr=values.abs().mean().item() / 100, master_weights=master, **options)
        for grad in grads:
            param.grad = Fenced(grad.to(BF16), grad_layout, target.device).tensor
            optimizer.step()
        fenced.assert_intact()
        results.append((param.view(torch.int16), saved(optimizer, "master_param")[0].view(torch.int32)))
    assert_identical(*results)


@pytest.mark.parametrize("master", ["float32", "remainder"])
def test_a_master_half_way_between_two_weights_survives(target, master):
    param = nn.Parameter(torch.tensor([1.0, 1 + 2**-7, -1.0, -1 - 2**-7], dtype=BF16, device=target.device))
    start, param.grad = param.detach().float(), -param.detach().sign()
    options = {"betas": (0, 0), "eps": 0, "weight_decay": 0, "backend": target.backend}
    optimizer = AdamW([param], lr=2**-8, master_weights=master, **options)
    for step in (1, 2):
        optimizer.step()
        assert_identical(saved(optimizer, "master_param")[0], start + step * 2**-8 * start.sign())
        assert_identical(param.detach().float(), start + 2**-7 * start.sign())


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("master", [None, "float32", "stochastic", "nearest"])
@pytest.mark.slow
def test_updates_far_below_the_spacing_add_up_unless_rounded_to_nearest(dtype, master):
    param = nn.Parameter(torch.full((4096,), 1.5, dtype=dtype))
    param.grad = torch.ones_like(param)
    optimizer = AdamW([param], lr=1e-4, weight_decay=0, master_weights=master)
    for _ in range(1000):
        optimizer.step()
    # Each element's random walk has a deviation of 0.03 at most, and the mean's is 64 times less.
    assert param.float().mean().item() == pytest.approx(1.5 if master == "nearest" else 1.4, abs=2e-3)


@pytest.mark.parametrize(
    ("dtype", "value", "spacing"),
    [(BF16, 1.5, 2**-7), (BF16, -3 * 2**-100, 2**-106), (FP16, -1.5, 2**-10), (FP16, 5 * 2**-24, 2**-24)],
)
@pytest.mark.parametrize("fraction", [0, 0.03, 0.75])
def test_stochastic_rounding_picks_a_neighbour_in_proportion(target, dtype, value, spacing, fraction):
    count = 20_000
    param = nn.Parameter(torch.full((count,), value, dtype=dtype, device=target.device))
    param.grad = torch.ones_like(param)
    options = {"weight_decay": 0, "master_weights": "stochastic", "backend": target.backend}
    AdamW([param], lr=fraction * spacing, **options).step()
    moves = (value - param.detach().double()) / spacing
    assert set(moves.tolist()) <= {0, 1}
    assert abs(moves.mean() - fraction) <= 4 * math.sqrt(fraction * (1 - fraction) / count)


def test_rounding_noise_differs_between_parameters_and_steps_but_not_between_runs(target):
    def moves():
        params = [nn.Parameter(torch.full((4000,), 1.5, dtype=BF16, device=target.device)) for _ in range(2)]
        optimizer = AdamW(params, 2**-8, weight_decay=0, master_weights="stochastic", backend=target.backend)
        found = []
        for _ in range(2):
            for param in params:
                param.data.fill_(1.5)
                param.grad = torch.ones_like(param)
            optimizer.step()
            found += [param.detach().float() for param in params]
        return torch.stack(found)

    first = moves()
    torch.manual_seed(1)
    assert_identical(moves(), first)
    assert (first.corrcoef().cpu() - torch.eye(4)).abs().max() < 4 / math.sqrt(4000)


@exact_masters
@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize(
    "overwrite",
    [
        lambda param, values: param.data.copy_(values),
        lambda param, values: param.detach().copy_(values),
        lambda param, values: setattr(param, "data", values.clone()),
    ],
)
def test_the_master_follows_an_overwritten_weight(target, kind, dtype, master, steps_before, overwrite):
    param = target.param(8, 16, dtype=dtype)
    optimizer = kind([param], lr=1e-3, master_weights=master, backend=target.backend)
    optimizer.state_dict()
    take_steps(optimizer, range(steps_before))
    values = target.randn(8, 16, dtype=dtype) + 20
    values[:4] = torch.tensor([0.0, -0.0, math.inf, -math.inf])[:, None]
    overwrite(param, values)
    optimizer.param_groups[0]["lr"] = 0.0
    optimizer.step()
    assert_identical(param.detach(), values)
    (found,) = saved(optimizer, "master_param")
    if master == "float32" or not steps_before:
        assert_identical(found, values.float())
    else:  # nothing shows that a remainder is stale, but it is below half of the weight's spacing
        torch.testing.assert_close(found[[0, 1, 4, 5]], values[[0, 1, 4, 5]].float(), rtol=2**-8, atol=1e-40)


@exact_masters
def test_overwriting_some_elements_keeps_the_others_masters(target, dtype, master):
    pruned, whole = (mixed_optimizer(AdamW, target, dtype, lr=1e-4, master_weights=master) for _ in range(2))
    for optimizer in (pruned, whole):
        optimizer.step()
    params_of(pruned)[0].data[0] = 0
    for optimizer in (pruned, whole):
        optimizer.step()
    ours, theirs = saved(pruned, "master_param")[0], saved(whole, "master_param")[0]
    assert_identical(ours[1:], theirs[1:])
    torch.testing.assert_close(ours[0].abs(), torch.full_like(ours[0], 1e-4))


@pytest.mark.parametrize("master", ["float32", "remainder", "stochastic"])
def test_a_nan_gradient_shows_in_the_weight(target, master):
    param = target.param(3, dtype=BF16)
    param.grad[1] = torch.tensor(-1, dtype=torch.int16).view(BF16)  # all bits set, as a GPU's NaN has
    AdamW([param], master_weights=master, skip_nonfinite=False, backend=target.backend).step()
    assert param.isnan().tolist() == [False, True, False]


@pytest.mark.parametrize("master", ["float32", "remainder", "stochastic"])
def test_wide_parameters_are_left_as_they_are(kind, master):
    ours, plain = mixed_optimizer(kind, CPU, master_weights=master), mixed_optimizer(kind, CPU)
    ours.step()
    plain.step()
    assert_identical(snapshot(ours), snapshot(plain))


@pytest.mark.parametrize("master", ["float32", "remainder"])
def test_a_model_can_be_cast_between_steps(master):
    layer = nn.Linear(4, 4, bias=False)
    optimizer = AdamW(layer.parameters(), master_weights=master)
    for dtype in (FP32, BF16, FP32, BF16):
        before = layer.to(dtype).weight.detach().float().clone()
        take_steps(optimizer, [0])
        masters = saved(optimizer, "master_param")
        assert len(masters) == (dtype == BF16)
        step = ((masters or [layer.weight])[0] - before).abs()
        torch.testing.assert_close(step, torch.full_like(step, 1e-3), rtol=0.02, atol=0)  # with the decay


@pytest.mark.parametrize("place", ["main_grad", "grad"])
def test_float32_gradients_of_bfloat16_weights_are_not_rounded(target, kind, place):
    narrow = mixed_optimizer(kind, target, BF16, master_weights="remainder", max_grad_norm=1)
    wide = mixed_optimizer(kind, target, max_grad_norm=1)
    for ours, theirs in zip(params_of(narrow), params_of(wide)):
        theirs.data.copy_(ours)
        if place == "grad":  # otherwise it stays, and must be passed over
            ours.grad, ours.grad_dtype = None, FP32
        setattr(ours, place, theirs.grad.clone())
    narrow.step()
    wide.step()
    assert_identical(saved(narrow, "master_param"), [param.detach() for param in params_of(wide)])
    assert_identical(clip_grad_norm_(params_of(narrow), 1), wide.grad_norm)
    assert clip_grad_norm_(params_of(narrow), 1) == pytest.approx(1)


def test_main_grad_is_zeroed_in_place_and_is_stale_once_frozen():
    params, buffer = [nn.Parameter(torch.ones(2, 2)) for _ in range(2)], torch.ones(2, 2, 2)
    for param, view in zip(params, buffer):
        param.main_grad = view
    optimizer = Muon(params)
    params[1].requires_grad_(False)
    optimizer.step()
    optimizer.zero_grad()
    assert [bool((param == 1).all()) for param in params] == [False, True]
    assert not buffer[0].any()


def one_per_cent_steps(optimizer, count, between=lambda step: None):
    """How many spacings each weight has moved after steps of a hundredth of one."""
    for step in range(count):
        for param in params_of(optimizer):
            param.grad = -torch.ones_like(param)
        optimizer.step()
        between(step)
    return [(param.float() - 1) * 128 for param in params_of(optimizer)]


def ones(target=CPU):
    param = nn.Parameter(torch.ones(2000, dtype=BF16, device=target.device))
    return AdamW([param], 0.01 / 128, weight_decay=0, master_weights="stochastic", backend=target.backend)


@pytest.mark.parametrize("reset", ["clear", "delete", "past 2²⁴"])
@pytest.mark.slow
def test_rounding_noise_never_repeats(reset):
    optimizer = ones()

    def between(step):
        if reset == "past 2²⁴" and step == 0:
            state_dict = optimizer.state_dict()
            entry = state_dict["state"][0]
            entry["step"].fill_(2**24)
            entry["exp_avg"].fill_(-1)
            entry["exp_avg_sq"].fill_(1)
            state_dict["param_groups"][0].pop("fused_optim")  # as a checkpoint without a clock has it
            optimizer.load_state_dict(state_dict)
        elif reset == "clear" and step % 10 == 9:
            optimizer.state.clear()
        elif reset == "delete":
            del optimizer.state[params_of(optimizer)[0]]

    (moved,) = one_per_cent_steps(optimizer, 1000, between)
    # A binomial of 1,000 draws at 1%.
    assert (moved.mean().item(), moved.std().item()) == pytest.approx((10, 9.9**0.5), rel=0.06)


def test_noise_goes_on_after_a_reset_on_every_backend(target):
    optimizer = ones(target)
    first = one_per_cent_steps(optimizer, 1)[0]
    optimizer.state.clear()
    second = one_per_cent_steps(optimizer, 1)[0] - first
    assert min(first.sum(), second.sum()) > 5 > (first * second).sum()


def test_the_children_of_a_multi_optimizer_share_no_noise():
    children = {"a": ones(), "b": ones()}
    model = nn.ParameterList(params_of(child)[0] for child in children.values())
    assert torch.corrcoef(torch.stack(one_per_cent_steps(MultiOptimizer(model, children), 100)))[0, 1] < 0.1
