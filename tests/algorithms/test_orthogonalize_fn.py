import copy
import functools
import io
import pickle

import pytest
import torch
from torch import nn

from fused_optim import Muon, OptimizerConfig, build_optimizer, describe
from tests.support import reference
from tests.support.models import mlp
from tests.support.targets import CPU
from tests.support.tensors import Fenced, assert_identical, snapshot
from tests.support.transforms import lopsided, polar

VIEWS = [
    ((18, 7), {}),
    ((1, 5), {}),
    ((5, 1), {"transposed": True}),
    ((12, 6), {"split": (4, 1, 1), "interleaved": True}),
    ((3, 6, 14), {"split": 2, "transposed": True}),
    ((6, 3, 2, 2), {}),
]
PLAIN = {"lr": 1.0, "weight_decay": 0, "momentum": 0, "adjust_lr_fn": "spectral_unclamped"}


@pytest.mark.parametrize("layout", ["contiguous", "reversed", "channels_last"])
@pytest.mark.parametrize(("ns_dtype", "tolerance"), [(None, 2e-6), (torch.float16, 1e-2)])  # a few roundings
def test_it_gets_each_matrix_as_fan_out_by_fan_in_with_norm_1(target, layout, ns_dtype, tolerance):
    params = [nn.Parameter(Fenced(torch.zeros(shape), layout, target.device).tensor) for shape, _ in VIEWS]
    for param in params:
        param.grad = target.randn(*param.shape)
    groups = [{"params": [param], **view} for param, (_, view) in zip(params, VIEWS)]
    Muon(groups, **PLAIN, orthogonalize_fn=lopsided, ns_dtype=ns_dtype, backend=target.backend).step()
    for param, (shape, view) in zip(params, VIEWS):
        grad, found = (reference.exact(tensor).flatten() for tensor in (param.grad, param))
        for indices in reference.matrix_indices(shape, **view):
            scale = (indices.shape[0] / indices.shape[1]) ** 0.5
            expected = -scale * lopsided((grad[indices] / grad[indices].norm())[None])[0]
            torch.testing.assert_close(found[indices], expected, rtol=0, atol=tolerance)


def test_newton_schulz_as_a_users_function_follows_the_built_in_one():
    models = [mlp().double()]
    models.append(copy.deepcopy(models[0]))
    own = {"orthogonalize_fn": lambda batch: torch.stack(list(map(reference.newton_schulz, batch)))}
    for model, options in zip(models, ({}, own)):
        optimizer = Muon(model, lr=0.1, max_grad_norm=1.0, **options)
        for step in range(3):
            optimizer.zero_grad()
            model(torch.arange(8.0).double().roll(step)).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=1e-10)


@pytest.mark.parametrize(
    "function", [lambda x: x.neg_(), lambda x: x.neg_().transpose_(1, 2).mT, lambda x: -x.mT.mT]
)
def test_it_may_work_in_place(function):
    param = CPU.param(4, 6)
    expected = param.detach() + 2 * (4 / 6) ** 0.5 * param.grad / param.grad.norm()
    optimizer = Muon([param], **PLAIN, orthogonalize_fn=function)
    optimizer.step()
    optimizer.step()
    torch.testing.assert_close(param.detach(), expected)


def named_optimizer(function, **options):
    named = [("bias", CPU.param(3)), ("wide", CPU.param(4, 6)), ("tall", CPU.param(6, 4))]
    groups = [{"params": named[:1], "use_muon": False}, {"params": named[1:]}]
    return Muon(groups, orthogonalize_fn=function, **options)


@pytest.mark.parametrize(
    ("wrong", "found"),
    [
        (lambda x: x.mT, r"returned a torch.float32 tensor of shape \(1, 4, 6\)"),
        (lambda x: x[0], r"shape \(6, 4\)"),
        (torch.Tensor.bfloat16, "returned a torch.bfloat16"),
        (lambda x: x.to("meta"), "on meta"),
        (lambda x: None, "returned a NoneType"),
        (torch.linalg.svd, "returned a linalg_svd"),
        (lambda x: x @ x, "raised RuntimeError"),
    ],
)
def test_a_wrong_result_for_the_last_shape_names_it_before_anything_changes(wrong, found):
    optimizer = named_optimizer(lambda x: wrong(x) if x.shape[1] > x.shape[2] else x)
    before = snapshot(optimizer)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=rf"^tall: orthogonalize_fn was given .*{found}"):
            optimizer.step()
    assert_identical(snapshot(optimizer), before)


def test_a_result_that_goes_wrong_later_is_never_applied():
    dtype = torch.float32
    optimizer = Muon([("weight", param := CPU.param(4, 6))], orthogonalize_fn=lambda x: x.to(dtype))
    optimizer.step()
    dtype, before = torch.float64, param.detach().clone()
    with pytest.raises(RuntimeError, match=r"^weight: .*already changed the momentum"):
        optimizer.step()
    assert torch.equal(param, before)


@pytest.mark.parametrize("idle", ["no gradient", "skipped"])
def test_what_it_makes_of_an_idle_matrix_is_dropped(target, idle):
    params = [target.param(4, 6), target.param(4, 6)]
    optimizer = Muon(
        params, orthogonalize_fn=lambda x: x / x.abs(), skip_nonfinite=True, backend=target.backend
    )
    optimizer.step()
    params[0].grad = None if idle == "no gradient" else params[0].grad * torch.inf
    before = params[0].detach().clone()
    optimizer.step()
    assert torch.equal(params[0], before)
    assert params[1].isfinite().all()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: named_optimizer("polar"), "must be a function"),
        (lambda: named_optimizer(polar, ns_steps=3), "contradict orthogonalize_fn"),
        (lambda: named_optimizer(polar, ns_coefficients="polar_express"), "contradict orthogonalize_fn"),
        (lambda: Muon([{"params": [CPU.param(2, 2)], "orthogonalize_fn": polar}]), "the whole optimizer"),
        (lambda: build_optimizer(mlp(), orthogonalize_fn=polar), 'contradicts optimizer_type="adamw"'),
    ],
)
def test_it_is_never_ignored(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_it_cannot_be_set_later():
    with pytest.raises(AttributeError):
        named_optimizer(None).orthogonalize_fn = polar


def test_copies_keep_it_and_a_checkpoint_gains_no_key():
    optimizer, file = named_optimizer(functools.partial(polar)), io.BytesIO()
    optimizer.step()
    torch.save(optimizer.state_dict(), file)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    (plain := named_optimizer(None)).step()
    assert list(map(set, saved["param_groups"])) == list(map(set, plain.state_dict()["param_groups"]))
    copies = [copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))]
    for one in (optimizer, *copies):
        for param in one.param_groups[1]["params"] + one.param_groups[0]["params"]:
            param.grad = torch.ones_like(param)
        one.step()
    for one in copies:
        assert_identical(snapshot(one), snapshot(optimizer))


def test_the_builders_pass_it_on_and_describe_shows_it():
    config = OptimizerConfig(optimizer="muon", override_optimizer_config={"orthogonalize_fn": polar})
    for optimizer in (
        build_optimizer(mlp(), optimizer_type="muon", orthogonalize_fn=polar),
        config.build_optimizer(mlp()),
    ):
        assert optimizer.orthogonalize_fn is polar
        assert "Muon match_rms_adamw by polar" in describe(optimizer)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: torch.linalg.solve(x @ x.mT, x), "raised _?LinAlgError.* zeros"),
        (lambda x: x * torch.nan, "an Inf or NaN"),
        (lambda x: x.to_sparse(), "returned a torch.sparse_coo tensor"),
    ],
)
def test_the_trials_find_what_a_later_step_would_meet(function, message):
    optimizer = Muon([("weight", CPU.param(4, 6))], orthogonalize_fn=function)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=f"^weight: .*{message}"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


def test_an_error_in_a_later_call_names_the_parameter():
    param = CPU.param(4, 6)
    param.grad[0, 0] = torch.inf
    with pytest.raises(RuntimeError, match=r"(?s)^weight: .*already changed the momentum"):
        Muon([("weight", param)], orthogonalize_fn=polar, skip_nonfinite=False).step()


def test_autocast_does_not_reach_it():
    def run(enabled):
        torch.manual_seed(0)
        optimizer = Muon([CPU.param(4, 6)], orthogonalize_fn=polar)
        with torch.autocast("cpu", enabled=enabled):
            optimizer.step()
        return snapshot(optimizer)

    assert_identical(run(True), run(False))
