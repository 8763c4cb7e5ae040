import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fused_optim import AdamW, Muon
from tests.support.models import mixed_optimizer
from tests.support.reference import exact
from tests.support.tensors import assert_identical, params_of, snapshot, take_steps

BAD_VALUES = [math.inf, -math.inf, math.nan]


def true_norm(optimizer):
    return math.sqrt(sum(exact(p.grad).square().sum() for p in params_of(optimizer) if p.grad is not None))


@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        (torch.float32, 1),
        (torch.float32, 1e20),
        (torch.float32, 1e-30),
        (torch.bfloat16, 1e20),
        (torch.float16, 1e4),
    ],
)
def test_the_norm_neither_overflows_nor_underflows(target, kind, dtype, size):
    optimizer = mixed_optimizer(kind, target, dtype, max_grad_norm=1.0)
    for param in params_of(optimizer):
        param.grad *= size
    optimizer.step()
    assert type(optimizer.grad_norm) is torch.Tensor
    assert (optimizer.grad_norm.shape, optimizer.grad_norm.dtype) == ((), torch.float32)
    assert optimizer.grad_norm.item() == pytest.approx(true_norm(optimizer), rel=2e-7, abs=0)


@pytest.mark.parametrize("size", [1, 1e20])
def test_clipping_comes_before_the_momentum(target, kind, size):
    fused, by_hand = mixed_optimizer(kind, target, max_grad_norm=0.5), mixed_optimizer(kind, target)
    factor = 0.5 / true_norm(by_hand)
    for ours, theirs in zip(params_of(fused), params_of(by_hand)):
        ours.grad *= size
        theirs.grad *= factor
    fused.step()
    by_hand.step()
    torch.testing.assert_close(list(fused.state.values()), list(by_hand.state.values()), rtol=2e-6, atol=0)


def test_an_infinite_limit_only_measures(target, kind):
    measuring, plain = (
        mixed_optimizer(kind, target, max_grad_norm=limit, skip_nonfinite=False) for limit in (math.inf, None)
    )
    for optimizer in (measuring, plain):
        params_of(optimizer)[-1].grad[0] = math.nan
        optimizer.step()
    assert measuring.grad_norm.isnan()
    assert plain.grad_norm is None
    assert_identical(snapshot(measuring), snapshot(plain))


def test_without_skipping_a_nan_norm_spreads_as_in_torch(target, kind):
    optimizer = mixed_optimizer(kind, target, torch.bfloat16, max_grad_norm=1.0, skip_nonfinite=False)
    params_of(optimizer)[-1].grad[0] = math.nan
    optimizer.step()
    assert all(param.isnan().all() for param in params_of(optimizer))


def test_earlier_norms_are_not_overwritten(target):
    param = target.param(4)
    optimizer, norms = AdamW([param], max_grad_norm=1, backend=target.backend), []
    for grad in (torch.ones_like(param), torch.full_like(param, 2), None):
        param.grad = grad
        optimizer.step()
        norms.append(optimizer.grad_norm)
    assert [norm.item() for norm in norms] == [2, 4, 0]


@given(
    bad=st.sampled_from(BAD_VALUES),
    place=st.tuples(st.integers(0, 3), st.sampled_from([0, 17, -1])),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    max_norm=st.sampled_from([None, 1.0]),
    kind=st.sampled_from([AdamW, Muon]),
)
def test_a_skipped_step_changes_nothing(target, bad, place, dtype, max_norm, kind):
    optimizer = mixed_optimizer(kind, target, dtype, max_grad_norm=max_norm, skip_nonfinite=True)
    for entry in optimizer.state.values():
        for value in entry.values():
            value += 1
    before = snapshot(optimizer)
    params_of(optimizer)[place[0]].grad.view(-1)[place[1]] = bad
    optimizer.step()
    assert_identical(snapshot(optimizer), before)
    assert optimizer.skipped_steps == 1
    assert not optimizer.grad_norm.isfinite()


def test_a_run_goes_on_as_if_a_skipped_step_never_came(target, kind):
    skipping = mixed_optimizer(kind, target, torch.bfloat16, skip_nonfinite=True)
    plain = mixed_optimizer(kind, target, torch.bfloat16)
    for seed, bad in enumerate(BAD_VALUES[1:]):
        params_of(skipping)[0].grad[0, 0] = bad
        skipping.step()
        take_steps(skipping, [seed])
        take_steps(plain, [seed])
    assert_identical(snapshot(skipping), snapshot(plain))
    assert skipping.skipped_steps == 2


def test_a_huge_finite_gradient_is_not_skipped(target):
    param = target.param(64)
    param.grad.fill_(3e38)  # even the norm is beyond float32
    optimizer = AdamW([param], max_grad_norm=1e3, skip_nonfinite=True, backend=target.backend)
    optimizer.step()
    assert optimizer.skipped_steps == 0
    torch.testing.assert_close(optimizer.state[param]["exp_avg"], torch.full_like(param, 0.1 * 1e3 / 8))


@pytest.mark.parametrize("overflow", [False, True])
def test_a_grad_scaler_unscales_once_and_skips(target, kind, overflow):
    scaled, plain = (mixed_optimizer(kind, target, max_grad_norm=1e3) for _ in range(2))
    scaler = torch.amp.GradScaler(target.device, init_scale=1024.0)
    for optimizer, scale in [(scaled, scaler.scale), (plain, nn.Identity())]:
        optimizer.zero_grad()
        scale(sum(param.square().sum() for param in params_of(optimizer))).backward()
    if overflow:
        params_of(scaled)[0].grad[0, 0] = math.inf
    else:
        plain.step()
    scaler.unscale_(scaled)
    scaler.step(scaled)
    assert_identical(snapshot(scaled), snapshot(plain))
