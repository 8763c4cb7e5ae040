"""By default, a gradient that is not finite reaches no weight and no moment."""

import copy
import math
import warnings

import pytest
import torch
from torch import nn

from fused_optim import AdamW, DynamicLossScaler, MultiOptimizer, Muon, OptimizerConfig, build_optimizer
from tests.support.graphs import capturing
from tests.support.models import mixed_optimizer, mlp, model_optimizer
from tests.support.modes import BF16, FP32, INT8, every_mode
from tests.support.operations import second_step
from tests.support.targets import CPU, HAS_GPU, Target
from tests.support.tensors import assert_identical, params_of, snapshot, take_steps, through_a_file, twin

pytestmark = pytest.mark.filterwarnings("ignore:.* had a NaN, an infinity")

BAD = [math.nan, math.inf, -math.inf]
MATRIX_RULES = {
    "muon": (Muon, {}),
    "muon without nesterov": (Muon, {"nesterov": False}),
    "normuon": (Muon, {"algorithm": "normuon"}),
    "hyperball": (Muon, {"hyperball": True}),
    "sinkhorn": (Muon, {"algorithm": "sinkhorn"}),
    "sinkhorn without nesterov": (Muon, {"algorithm": "sinkhorn", "nesterov": False}),
    "adamw with hyperball": (AdamW, {"hyperball": True}),
}


def assert_finite(optimizer):
    tensors = [value for entry in optimizer.state_dict()["state"].values() for value in entry.values()]
    assert all(tensor.isfinite().all() for tensor in (*tensors, *params_of(optimizer)))


@pytest.mark.parametrize("bad", [*BAD, 1e21])
@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_adamw_leaves_just_those_elements_as_they_were(target, dtype, bad):
    """They lie in a whole vector, and in the tail. The square of the last value overflows."""
    param, places = target.param(1030, dtype=dtype), [5, 700, 1027]
    clean = twin(param)
    ours, oracle = (AdamW([p], lr=0.1, amsgrad=True, backend=target.backend) for p in (param, clean))
    for optimizer in (ours, oracle):
        optimizer.step()
    (before,) = snapshot(ours)
    param.grad[places] = bad
    for optimizer in (ours, oracle):
        optimizer.step()
    (expected,) = snapshot(oracle)
    for key in expected.keys() - {"step"}:
        expected[key][places] = before[key][places]
    assert_identical(snapshot(ours), [expected])
    assert (ours.skipped_steps, oracle.skipped_steps) == (1, 0)


@every_mode
def test_gradients_that_are_all_nan_change_nothing_in_any_mode(target, kind, dtype, options):
    optimizer = mixed_optimizer(kind, target, dtype, **options)
    optimizer.step()
    weights, before = snapshot(optimizer), through_a_file(optimizer.state_dict())["state"]
    for param in params_of(optimizer):
        param.grad.fill_(math.nan)
    optimizer.step()
    after = optimizer.state_dict()["state"]
    assert_identical(params_of(optimizer), [entry["param"] for entry in weights])
    for index, entry in before.items():
        assert_identical(after[index], entry | {"step": entry["step"] + 1})


@pytest.mark.parametrize("state_dtype", [None, INT8])
@pytest.mark.parametrize(("rule", "options"), MATRIX_RULES.values(), ids=MATRIX_RULES)
def test_a_matrix_waits_for_a_sound_gradient_and_its_batch_goes_on(target, rule, options, state_dtype):
    params = [target.param(6, 20), target.param(6, 20)]
    twins = list(map(twin, params))
    options = options | {"lr": 0.1, "state_dtype": state_dtype, "backend": target.backend}
    ours, oracle = rule(zip("ab", params), **options), rule(zip("ab", twins), **options)
    for bad in (None, *BAD[:2]):
        before = params[0].detach().clone()
        if bad:
            params[0].grad[2, 3] = bad
        ours.step()
        oracle.step()
        assert params[0].equal(before) == bool(bad)
        assert ours.nonfinite_gradients() == (["a"] if bad else [])
        assert_identical(snapshot(ours)[1], snapshot(oracle)[1])
        assert_finite(ours)
    take_steps(ours, [0])
    assert not params[0].equal(before)
    assert ours.skipped_steps == 2


def test_an_orthogonalize_fn_never_sees_one(target):
    def checked(batch):
        assert batch.isfinite().all()
        return batch

    param = target.param(4, 6)
    param.grad[0, 0], before = math.inf, param.detach().clone()
    Muon([param], orthogonalize_fn=checked, backend=target.backend).step()
    assert_identical(param.detach(), before)


BUILDERS = {
    "max_grad_norm": lambda model: Muon(model, max_grad_norm=1.0),
    "only measured": lambda model: AdamW(model.named_parameters(), max_grad_norm=math.inf),
    "a scope": lambda model: build_optimizer(model, rules=[{"pattern": "^4", "max_grad_norm": 1}]),
    "a config": lambda model: OptimizerConfig().build_optimizer(model),
}


@pytest.mark.parametrize("bad", BAD)
@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
def test_a_step_that_measures_the_norm_is_skipped_whole(build, bad):
    optimizer = build(model := mlp())
    take_steps(optimizer, [0])
    before, model[2].weight.grad[1, 1] = snapshot(optimizer), bad
    with pytest.warns(UserWarning, match=r"^The gradient of 2\.weight had a NaN"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)
    assert optimizer.skipped_steps == 1


def test_a_finite_norm_does_not_let_a_square_overflow(target):
    param = target.param(40)
    param.grad[3] = 1e21
    optimizer = AdamW([param], skip_nonfinite=True, backend=target.backend)
    optimizer.step()
    assert_finite(optimizer)
    assert optimizer.skipped_steps == 1


@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
def test_turned_off_it_is_torchs(target, max_grad_norm):
    param = target.param(40)
    param.grad[3] = math.nan
    theirs = twin(param)
    ours = AdamW([param], max_grad_norm=max_grad_norm, skip_nonfinite=False, backend=target.backend)
    ours.step()
    if max_grad_norm:
        nn.utils.clip_grad_norm_(theirs, max_grad_norm)
    torch.optim.AdamW([theirs]).step()
    torch.testing.assert_close(param, theirs, equal_nan=True)
    assert ours.skipped_steps == 0


@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
def test_the_first_is_named_once_and_a_run_of_them_is_not_silent(target, kind, max_grad_norm):
    optimizer = mixed_optimizer(kind, target, max_grad_norm=max_grad_norm)
    grad = params_of(optimizer)[1].grad
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for is_bad in [False, True, False, *[True] * 10]:
            grad[0, 0, 0] = math.nan if is_bad else 0
            optimizer.step()
        assert optimizer.skipped_steps == 11
    first, streak = (str(one.message) for one in caught if one.category is UserWarning)
    assert first.startswith("The gradient of stack had a NaN")
    assert streak.startswith("At least 10 steps in a row")
    assert "in the gradient of stack." in streak


@pytest.mark.filterwarnings("error")
def test_an_overflow_under_a_loss_scaler_is_routine():
    optimizer, scaler = AdamW([CPU.param(3)]), DynamicLossScaler()
    params_of(optimizer)[0].grad[0] = math.inf
    scaler.step(optimizer)
    assert optimizer.skipped_steps == 1


def test_the_count_survives_a_checkpoint_and_a_copy():
    optimizer, fresh = mixed_optimizer(AdamW, CPU), mixed_optimizer(AdamW, CPU)
    params_of(optimizer)[0].grad[0, 0] = math.nan
    optimizer.step()
    fresh.load_state_dict(through_a_file(optimizer.state_dict()))
    for other in (fresh, copy.deepcopy(optimizer)):
        params_of(other)[0].grad = torch.full((8, 20), math.inf)
        other.step()
        assert other.skipped_steps == 2


def test_children_count_each_step_once():
    model = nn.Linear(2, 2)
    optimizer = MultiOptimizer(model, {name: AdamW([param]) for name, param in model.named_parameters()})
    for bad in (["weight"], ["bias"], [], ["weight", "bias"]):
        for name, param in model.named_parameters():
            param.grad = torch.full_like(param, math.nan if name in bad else 1)
        optimizer.step()
        assert optimizer.nonfinite_gradients() == bad
    assert optimizer.skipped_steps == 3


def test_a_step_in_the_backward_pass_is_guarded_as_an_ordinary_one(kind):
    models = mlp(), mlp()
    ours, oracle = (model_optimizer(kind, model, lr=0.1) for model in models)
    for is_bad in (False, True, False, True):
        losses = [model(torch.ones(8)).sum() for model in models]
        if is_bad:  # in the first bucket and in the last
            losses = [loss + (m[4].bias[0] + m[0].weight[0, 0]) * math.nan for loss, m in zip(losses, models)]
        with ours.step_in_backward(buckets=6):
            losses[0].backward()
        losses[1].backward()
        oracle.step()
        oracle.zero_grad()
        assert sorted(ours.nonfinite_gradients()) == (["0.weight", "4.bias"] if is_bad else [])
    assert_identical(snapshot(ours), snapshot(oracle))
    assert_finite(ours)
    assert ours.skipped_steps == 2


def test_replays_guard_and_count(kind):
    target = Target("triton", "cuda") if HAS_GPU else CPU
    optimizer = mixed_optimizer(kind, target, capturable=True)
    optimizer.step()
    with capturing(target.device) as graph:
        optimizer.step()
    for value in (math.nan, 0, math.inf):
        params_of(optimizer)[0].grad[0, 0] = value
        graph.replay()
    with pytest.warns(UserWarning, match="The gradient of wide"):
        assert optimizer.skipped_steps == 2
    assert_finite(optimizer)


@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
def test_guarding_and_counting_add_no_operation(kind, max_grad_norm):
    guarded, bare = (
        mixed_optimizer(kind, CPU, max_grad_norm=max_grad_norm, skip_nonfinite=on) for on in (None, False)
    )
    assert second_step(guarded).counts == second_step(bare).counts
