import copy
import functools
import math
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from fused_optim import AdamW, MultiOptimizer, describe, fuse
from tests.support.models import Moe, mlp, train
from tests.support.modes import every_mode
from tests.support.rules import adam_rule
from tests.support.targets import CPU, Target
from tests.support.tensors import (
    WRITABLE_LAYOUTS,
    Fenced,
    assert_identical,
    copy_weights,
    snapshot,
    take_steps,
    through_a_file,
    twin,
)

Adam = fuse(adam_rule, nonnegative=["exp_avg_sq"])
SHAPES = (9300,), (33, 40), (5,), ()


def lion(grad, exp_avg, *, beta1=0.9, beta2=0.99):
    direction = (beta1 * exp_avg + (1 - beta1) * grad).sign()
    return direction, beta2 * exp_avg + (1 - beta2) * grad


def everything(grad, a, b, c, *, step, gain=-0.5, pair=(0.25, 1.5), is_on=True):
    low, high = pair
    a = torch.lerp(a, grad, low).clamp(-high, max=0.75)
    b = torch.maximum(b * 0.9, abs(grad) ** high) + (1 + grad.square()).rsqrt() - 2**-step
    mixed = torch.where((a > 0) & ~(grad <= 0.1) | (grad == 7), grad**3, -b.sqrt()).minimum(c + 1)
    mixed = mixed.where(a != c, 1 / (1 + grad**2)) + (grad >= a) * grad.sign() + (grad < 0.3) * 1.5**a
    mixed = torch.addcdiv(mixed, a, b + 1, value=0.5).sub(grad**5, alpha=0.01)
    return torch.where(is_on, gain * mixed, grad) / step**0.5, a, b, a * 1 - c


def by_hand(rule, weight, grads, lr, decay, **options):
    """Calls the rule itself on float64 tensors."""
    weight, count = weight.detach().cpu().double(), rule.__code__.co_argcount - 1
    moments, given = [torch.zeros_like(weight)] * count, (rule.__kwdefaults__ or {}) | options
    given = {key: torch.tensor(value) if isinstance(value, bool) else value for key, value in given.items()}
    for step, grad in enumerate(grads, 1):
        counted = {"step": step} if "step" in rule.__code__.co_varnames else {}
        found = rule(grad.cpu().double(), *moments, **given, **counted)
        direction, *moments = found if isinstance(found, tuple) else [found]
        weight = (1 - lr * decay) * weight - lr * direction
    return weight, moments


def assert_follows(rule, target, dtype, tolerance, **options):
    params = [target.param(*shape, dtype=dtype) for shape in SHAPES]
    starts, grads = (
        [p.detach().clone() for p in params],
        [[torch.randn_like(p) for _ in range(3)] for p in params],
    )
    optimizer = fuse(rule)(params, lr=0.1, weight_decay=0.2, backend=target.backend, **options)
    for step in range(3):
        for param, own in zip(params, grads):
            param.grad = own[step]
        optimizer.step()
    for param, start, own in zip(params, starts, grads):
        weight, moments = by_hand(rule, start, own, 0.1, 0.2, **options)
        found = [param.detach(), *(value for key, value in optimizer.state[param].items() if key != "step")]
        for ours, expected in zip(found, [weight, *moments], strict=True):
            expected = torch.as_tensor(expected, dtype=torch.float64).expand(ours.shape)
            torch.testing.assert_close(ours.cpu().double(), expected, rtol=tolerance, atol=tolerance)
    assert optimizer.skipped_steps == 0


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-5)])
def test_every_operation_against_float64(target, dtype, tolerance):
    assert_follows(everything, target, dtype, tolerance)
    assert_follows(everything, target, dtype, tolerance, gain=2, pair=(0.5, 2.0), is_on=False)


@pytest.mark.parametrize(
    "rule",
    [
        pytest.param(lambda grad: grad.sign(), id="no moment"),
        pytest.param(lambda grad, last, older: (grad - older, grad, last), id="passes its inputs on"),
        pytest.param(lambda grad, count, *, gain=3.0: (gain, 0.5), id="returns numbers"),
        pytest.param(lambda grad, total: (1 / grad.abs().sqrt(), total + 1), id="no zeros beyond the end"),
    ],
)
def test_unusual_rules(target, rule):
    assert_follows(rule, target, torch.float64, 1e-12)


def random_rule(rng):
    """A random program, which reads values again long after they were made."""
    unary = [abs, torch.neg, lambda x: 0.5 * x, lambda x: x.clamp(-1, 1), lambda x: (x * x + 1).rsqrt()]
    binary = [
        torch.add,
        torch.sub,
        torch.minimum,
        lambda x, y: 0.25 * x + y * 0.75,
        lambda x, y: x / (1 + y * y),
    ]
    steps = [(rng.choice([*unary, *binary, *binary]), rng.random(), rng.random()) for _ in range(25)]
    outputs = rng.sample(range(28), 3)

    def rule(grad, first, second):
        values = [grad, first, second]
        for function, *places in steps:
            values.append(
                function(*(values[int(at * len(values))] for at in places[: 1 + (function in binary)]))
            )
        return tuple(values[number] for number in outputs)

    return rule


@pytest.mark.parametrize("seed", range(11))
def test_the_cpus_interpreter_on_random_programs(seed):
    assert_follows(random_rule(random.Random(seed)), CPU, torch.float64, 1e-11)


@pytest.mark.parametrize(
    "options",
    [
        {"max_grad_norm": 1.0, "maximize": True, "track_norms": True},
        {"cautious_weight_decay": True, "ema_decay": 0.5, "track_norms": True},
        {"hyperball": True, "weight_decay": 0, "ema_decay": 0.5, "track_norms": True},
    ],
    ids=["clipped", "cautious", "hyperball"],
)
def test_a_traced_adam_is_adamw_with_all_its_features(target, options):
    ours = [target.param(*shape, dtype=torch.float64) for shape in [(33, 40), (3, 8, 5), (33, 40)]]
    theirs, options = (
        list(map(twin, ours)),
        {"lr": 0.1, "weight_decay": 0.3, "backend": target.backend} | options,
    )
    traced, written = Adam(ours, **options), AdamW(theirs, **options)
    for optimizer, params in ((traced, ours), (written, theirs)):
        take_steps(optimizer, range(2))
        params[0].grad = None
        optimizer.step()
    torch.testing.assert_close(snapshot(traced), snapshot(written), rtol=1e-11, atol=1e-12)
    torch.testing.assert_close(*(list(map(tuple, one.norms().values())) for one in (traced, written)))


def test_complex_parameters_are_pairs_of_reals(target):
    ours = target.param(7, 3, dtype=torch.complex128)
    theirs = twin(ours)
    for optimizer in Adam([ours], backend=target.backend), torch.optim.AdamW([theirs], weight_decay=0):
        optimizer.step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-14)


def three_moments(grad, fast, peak, slow, *, beta=0.9):
    fast, peak = beta * fast + (1 - beta) * grad, torch.maximum(0.99 * peak, grad.abs()) + 0.125
    return (fast + slow) / peak, fast, peak, 0.99 * slow + 0.01 * grad


@every_mode
def test_each_backend_has_the_eager_ones_bits(target, dtype, options):
    found = []
    for one in (target, Target("eager", target.device)):
        torch.manual_seed(0)
        params = [one.param(*shape, dtype=dtype) for shape in SHAPES]
        kind = fuse(three_moments, nonnegative="peak")
        optimizer = kind(params, 0.01, weight_decay=0.1, ema_decay=0.9, backend=one.backend, **options)
        take_steps(optimizer, range(3))
        found.append(snapshot(optimizer))
    assert_identical(*found)


@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_layouts_change_nothing_and_nothing_else_is_written(target, state_dtype):
    values, grad, found = torch.randn(5, 70, 3), torch.randn(5, 70, 3), []
    for layout in WRITABLE_LAYOUTS:
        weight, gradient = Fenced(values, layout, target.device), Fenced(grad, layout, target.device)
        (param := nn.Parameter(weight.tensor)).grad = gradient.tensor
        optimizer = fuse(three_moments, "peak")([param], state_dtype=state_dtype, backend=target.backend)
        optimizer.step(), optimizer.step()
        weight.assert_intact()
        found.append(param.detach().contiguous())
    assert_identical(found[1:], found[:1] * (len(found) - 1))
    assert not torch.equal(found[0].cpu(), values)


@pytest.mark.parametrize("bad", [math.nan, math.inf, 0.0])  # the last gives this rule a 0/0
def test_nothing_that_is_not_finite_reaches_a_weight_or_a_moment(target, bad):
    param = target.param(2100)
    param.grad[[3, 2099]] = bad
    before = param.detach().clone()
    optimizer = fuse(lambda grad, total: (grad / grad.abs(), total + 1))([param], 1, backend=target.backend)
    with pytest.warns(UserWarning, match="had a NaN"):  # noqa: PT031
        optimizer.step()
        assert optimizer.skipped_steps == 1
    is_sound = param.grad.isfinite() & (param.grad != 0)
    assert torch.equal(param.detach(), torch.where(is_sound, before - param.grad.sign(), before))
    assert torch.equal(optimizer.state[param]["total"], is_sound.float())


def test_options_are_data(target):
    params = [target.param(9, dtype=torch.float64) for _ in range(2)]
    gain, start = torch.tensor(1.0, device=target.device), [param.detach().clone() for param in params]
    groups = [{"params": params[:1]}, {"params": params[1:], "gain": gain}]
    optimizer = fuse(lambda grad, *, gain=0.0: gain * grad)(groups, lr=1, backend=target.backend)
    plans = set()
    for value in (2, -5, 4):
        optimizer.param_groups[0]["gain"] = value
        gain.fill_(10 * value)
        optimizer.step()
        plans.add(optimizer._runtime.planner.plan)
    assert len(plans) == 1
    for param, first, total in zip(params, start, (1, 10)):
        torch.testing.assert_close(param.detach(), first - total * param.grad)


def test_a_model_with_rules_for_the_rules_own_options(recwarn):
    rules = [{"pattern": "bias", "beta1": "0.5", "lr_scale": 2}]
    optimizer = fuse(lion)(mlp(), lr=0.1, beta2=0.7, rules=rules, decay_vectors=False, weight_decay=0.1)
    found = [(g["lr"], g["beta1"], g["beta2"]) for g in optimizer.param_groups]
    assert set(found) == {(0.1, 0.9, 0.7), (0.2, 0.5, 0.7)}
    assert "Lion" in describe(optimizer)
    assert not recwarn.list


@every_mode
def test_a_resume_is_exact(dtype, options):
    def build():
        return fuse(three_moments, "peak")([CPU.param(*shape, dtype=dtype) for shape in SHAPES], **options)

    first, second = build(), build()
    take_steps(first, range(2))
    copy_weights(first, second)
    saved = through_a_file(first.state_dict())
    assert saved["state"][0].keys() >= {"step", "fast", "peak", "slow"}
    second.load_state_dict(saved)
    for optimizer in (first, second):
        take_steps(optimizer, range(2, 4))
    assert_identical(snapshot(second), snapshot(first))


def test_another_rules_checkpoint_is_refused():
    param = CPU.param(4)
    optimizers = [kind([param]) for kind in (fuse(lion), Adam, AdamW, fuse(lambda grad: grad))]
    for saver in optimizers:
        saver.step()
        for loader in optimizers:
            if loader is saver:
                loader.load_state_dict(saver.state_dict())
            else:
                with pytest.raises(ValueError, match="but the saved group did not"):
                    loader.load_state_dict(saver.state_dict())


def test_copies_and_pickles_need_no_function():
    model = Moe()
    optimizer = fuse(lambda grad, total, *, gain=0.5: (total, total + gain * grad))(model, lr=0.1)
    train(model, optimizer, range(2))
    copies = [copy.deepcopy((model, optimizer)), pickle.loads(pickle.dumps((model, optimizer)))]
    train(model, optimizer, range(2))
    for pair in copies:
        train(*pair, range(2))
        assert type(pair[1]) is type(optimizer)
        assert_identical(snapshot(pair[1]), snapshot(optimizer))


class Subclass(Adam):
    pass


@pytest.mark.slow
def test_a_pickle_opens_in_a_new_process():
    assert type(pickle.loads(pickle.dumps(Subclass([CPU.param(3)])))) is Subclass
    script = "import pickle, sys; o = pickle.load(sys.stdin.buffer); print(o.param_groups[0]['beta1'])"
    data = pickle.dumps(fuse(lion)([CPU.param(3)], beta1=0.25))
    assert subprocess.check_output([sys.executable, "-c", script], input=data).strip() == b"0.25"


def test_it_steps_in_the_backward_pass_and_beside_other_optimizers():
    models = [mlp() for _ in range(3)]
    plain, early = (fuse(lion)(model) for model in models[:2])
    params = list(models[2].parameters())
    multi = MultiOptimizer(models[2], {"a": fuse(lion)(params[:2]), "b": fuse(lion)(params[2:])})
    for model, optimizer in ((models[0], plain), (models[2], multi)):
        model(torch.ones(8)).sum().backward()
        optimizer.step()
    with early.step_in_backward():
        models[1](torch.ones(8)).sum().backward()
    assert_identical([model.state_dict() for model in models[1:]], [models[0].state_dict()] * 2)


def test_a_partial_fixes_the_defaults():
    optimizer = fuse(functools.partial(lion, beta1=0.5))([CPU.param(3)])
    assert optimizer.defaults["beta1"] == 0.5


def test_numpys_scalars_can_stand_on_either_side():
    assert_follows(lambda g, m: (np.sqrt(2) * m - g * np.float32(0.5), g), CPU, torch.float64, 1e-12)


def test_given_groups_beside_a_model_have_the_rules_own_options():
    kind, model = fuse(lambda g, *, beta=0.9, momentum=2.0: beta * momentum * g), mlp()
    (group,) = kind([{"params": model.parameters(), "beta": 0.5, "momentum": "-3"}], route=model).param_groups
    assert (group["beta"], group["momentum"]) == (0.5, -3)


def with_an_alias(grad, total):
    old = total
    total += grad
    return old, total


TABLE = torch.ones(3)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda g: torch.exp(g), "uses exp"),
        (lambda g: g.log(), "uses log"),
        (lambda g: g / g.norm(), "uses norm"),
        (lambda g: g / g.max(), "uses max"),
        (lambda g: g / g.max(0), "uses max"),
        (lambda g: g * (g > 0).float(), "uses float.*Leave the cast out"),
        (lambda g: g @ g, "uses matmul"),
        (lambda g: g.T * 1, "uses T"),
        (lambda g: g[0], "uses getitem"),
        (lambda g: g // 2, "uses floordiv"),
        (lambda g: g.div(2, rounding_mode="floor"), "it calls div with arguments that a rule does not"),
        (lambda g, m: (g, m.mul_(0.9)), "uses mul_.*change nothing in place"),
        (lambda g: g if g > 0 else -g, "branches.*torch.where"),
        (lambda g, *, step: g * min(step, 3), "branches"),
        (lambda g, *, b=0.5: g * math.exp(b), "uses exp"),
        (lambda g: (g > 0) + (g < 1), "two comparisons"),
        (lambda g: torch.where(g, g, g), "must be comparisons"),
        (lambda g: g * TABLE, "reads a tensor"),
        (lambda g: g * float(g), "raised TypeError"),
    ],
)
def test_an_operation_that_it_cannot_take_is_named_with_its_line(rule, message):
    with pytest.raises(
        ValueError, match=f"(?s){message}.*test_fuse.py, line {rule.__code__.co_firstlineno}: "
    ):
        fuse(rule)


@pytest.mark.parametrize(
    ("rule", "nonnegative", "message"),
    [
        (lambda g, m: g, (), "must return the direction, the new m, but returns 1"),
        (lambda g, m: (g, None), (), "NoneType"),
        (lambda g, a, b, c, d: (g, a, b, c, d), (), "4 moments, but the kernels support at most 3"),
        (lambda g, m, beta=0.9: (g, m), (), r"Write \* before"),
        (lambda g, *moments: g, (), "must name each"),
        (lambda: 0, (), "gradient as its first"),
        (lambda g, ema: (g, ema), (), "already uses that key"),
        (lambda g, param: (g, param), (), "cannot read the weight"),
        (lambda g, *, lr=0.1: g, (), "option lr, but the optimizer already has"),
        (lambda g, *, maximize=False: g, (), "option maximize"),
        (lambda g, *, kind="a": g, (), "kind must be a number"),
        (lambda g, *, many=(0.5,) * 17: g, (), "17 numbers"),
        (lambda g: sum(g * n for n in range(2, 30)), (), "but the kernels support at most 24"),
        (lambda g: functools.reduce(lambda x, _: x * g, range(10**6), g), (), "more than 256"),
        (lambda g, *, max_lr=1.0: g, (), "option max_lr"),
        (
            lambda g, *, flag=False: g if flag is True else -g,
            (),
            "different direction on real tensors than when it is traced",
        ),
        (lambda g, *, a=0.5: g * a if isinstance(a, float) else g, (), "different direction"),
        (with_an_alias, (), "different direction"),
        (lion, ["exp_av"], "Did you mean 'exp_avg'"),
        (lion, ["exp_avg"], "makes that moment negative"),
    ],
)
def test_a_bad_rule_is_refused(rule, nonnegative, message):
    with pytest.raises(ValueError, match=message):
        fuse(rule, nonnegative)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"beta": 0.5}, TypeError, "Did you mean 'beta"),
        ({"amsgrad": True}, TypeError, "no argument 'amsgrad'"),
        ({"beta1": math.nan}, ValueError, "beta1 must be a number"),
        ({"beta1": (0.5, 0.5)}, ValueError, "beta1 must be a number"),
        ({"rules": [{"pattern": "bias", "algorithm": "adamw"}]}, ValueError, "Only Muon"),
    ],
)
def test_a_bad_option_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        fuse(lion)(mlp(), **options)


def test_an_option_without_a_default_must_be_given():
    kind = fuse(lambda grad, *, gain: gain * grad)
    assert kind([CPU.param(2)], gain=2).defaults["gain"] == 2
    with pytest.raises(TypeError, match="needs the argument 'gain'"):
        kind([CPU.param(2)])


def test_a_second_moment_in_the_signed_format_is_named():
    with pytest.warns(UserWarning, match=r"nonnegative=\['exp_avg_sq'\]"):
        fuse(adam_rule)([CPU.param(2)], state_dtype="int8")
