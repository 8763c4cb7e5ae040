import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fused_optim import AdamW
from tests.support import reference
from tests.support.reference import exact
from tests.support.tensors import (
    Fenced,
    assert_identical,
    gradient_layouts,
    params_of,
    snapshot,
    take_steps,
    torch_seeds,
    twin,
    writable_layouts,
)

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex64]
# The fixed ones straddle a vector, a Triton block and a chunk.
shapes = st.lists(st.integers(0, 6), max_size=4).map(tuple) | st.sampled_from(
    [(17,), (1024,), (1025,), (3, 70), (8192 + 1030,), (2, 3, 200)]
)
group_options = st.fixed_dictionaries(
    {
        "lr": st.sampled_from([1e-3, 0.1, 0.0]),
        "betas": st.tuples(st.sampled_from([0.9, 0.5, 0.0]), st.sampled_from([0.999, 0.95, 0.0])),
        "eps": st.sampled_from([1e-8, 1e-3]),
        "weight_decay": st.sampled_from([0.1, 0.0]),
        "amsgrad": st.booleans(),
        "maximize": st.booleans(),
    }
)
max_norms = st.sampled_from([None, 0.5, 1e9])


def assert_rounded(actual, expected, terms, stochastic=False):
    """Allows one rounding to `actual`'s dtype, and a few in the arithmetic on terms of the given size."""
    storage = torch.finfo(actual.dtype)
    # In float64, 1 - β^t has lost three digits by cancellation, in the reference too.
    arithmetic = 1e-12 if actual.dtype == torch.float64 else 4 * torch.finfo(torch.float32).eps
    rounding = storage.eps * (1 if stochastic else 0.5) * expected.abs().clamp(min=storage.tiny)
    assert ((exact(actual) - expected).abs() <= rounding + arithmetic * terms).all()


@given(
    seed=torch_seeds,
    data=st.data(),
    groups=st.lists(group_options, min_size=1, max_size=3),
    max_norm=max_norms,
)
def test_each_step_is_the_float64_step_rounded(target, seed, data, groups, max_norm):
    fences, members = [], []

    def fenced(values, layouts):
        fences.append(Fenced(values, data.draw(layouts), target.device))
        return fences[-1].tensor

    for options in groups:
        for shape, dtype in data.draw(
            st.lists(st.tuples(shapes, st.sampled_from(DTYPES)), min_size=1, max_size=2)
        ):
            members.append((nn.Parameter(fenced(torch.randn(shape, dtype=dtype), writable_layouts)), options))
    optimizer = AdamW(
        [{"params": [p for p, own in members if own is options], **options} for options in groups],
        max_grad_norm=max_norm,
        master_weights="nearest",
        backend=target.backend,
    )
    for entry in optimizer.state.values():
        for key in sorted(entry.keys() - {"step"}):
            entry[key] = fenced(entry[key], writable_layouts)

    for _ in range(3):
        for param, _ in members:
            values = torch.randn(param.shape, dtype=param.dtype)
            param.grad = fenced(values, gradient_layouts) if data.draw(st.integers(0, 3)) < 3 else None
        before = snapshot(optimizer)
        grads = [None if param.grad is None else exact(param.grad) for param, _ in members]
        optimizer.step()

        clip = reference.clip_factor(grads, max_norm)
        for (param, options), grad, old, new in zip(members, grads, before, snapshot(optimizer)):
            if grad is None:
                assert_identical(new, old)
                continue
            assert_identical(exact(param.grad), grad)
            old = {key: exact(value) for key, value in old.items()}
            expected, state = reference.adamw(old["param"], grad * clip, old, **options)
            # The same step with nothing cancelling gives the size of the terms.
            magnitudes = {key: value.abs() for key, value in old.items()}
            adding = options | {"lr": -options["lr"], "maximize": False}
            param_terms, terms = reference.adamw(magnitudes["param"], grad.abs() * clip, magnitudes, **adding)
            assert_rounded(new["param"], expected, param_terms)
            assert new["step"] == state.pop("step")
            for key, value in state.items():
                assert_rounded(new[key], value, terms[key], stochastic=new[key].dtype == torch.bfloat16)
    for fence in fences:
        fence.assert_intact()


@given(
    seed=torch_seeds,
    members=st.lists(st.tuples(shapes, group_options), min_size=1, max_size=3),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.complex64]),
    max_norm=max_norms,
    missing=st.sets(st.tuples(st.integers(0, 3), st.integers(0, 2))),
)
def test_follows_torch(target, seed, members, dtype, max_norm, missing):
    ours = [target.param(*shape, dtype=dtype) for shape, _ in members]
    theirs = list(map(twin, ours))

    def groups(params):
        return [{"params": [param], **options} for param, (_, options) in zip(params, members)]

    optimizer = AdamW(groups(ours), max_grad_norm=max_norm, backend=target.backend)
    oracle = torch.optim.AdamW(groups(theirs), foreach=False)
    for step in range(4):
        for index, (our, their) in enumerate(zip(ours, theirs)):
            # Away from zero: with β₂ = 0, a tiny gradient after a large one magnifies any rounding.
            grad = target.randn(*our.shape, dtype=dtype)
            real = torch.view_as_real(grad) if grad.is_complex() else grad
            real += real.sign()
            our.grad, their.grad = (None, None) if (step, index) in missing else (grad, grad.clone())
        if max_norm:
            nn.utils.clip_grad_norm_(theirs, max_norm)
        optimizer.step()
        oracle.step()
    tolerance = 1e-12 if dtype == torch.float64 else 2e-6  # a few roundings in each of four steps
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)
    for our, their in zip(ours, theirs):
        if their in oracle.state:
            torch.testing.assert_close(
                optimizer.state[our], oracle.state[their], rtol=tolerance, atol=tolerance, check_device=False
            )


def test_bias_correction_is_exact_late_in_a_run(target):
    param = target.param(40)
    param.data.zero_()
    options = {"lr": 1.0, "betas": (0.9999, 0.999999), "eps": 1e-8, "weight_decay": 0.0}
    optimizer = AdamW([param], **options, backend=target.backend)
    optimizer.state[param]["step"] = torch.tensor(30_000.0)
    old = {key: exact(value) for key, value in optimizer.state[param].items()}
    expected, _ = reference.adamw(exact(param), exact(param.grad), old, **options)
    optimizer.step()
    assert_rounded(param, expected, expected.abs())


def test_float16_weights_get_float32_moments(target):
    param = nn.Parameter(torch.zeros(32, dtype=torch.float16, device=target.device))
    param.grad = torch.full_like(param, 1e-3)
    optimizer = AdamW([param], lr=1e-2, master_weights="nearest", backend=target.backend)
    optimizer.step()
    assert optimizer.state[param]["exp_avg_sq"].dtype == torch.float32
    assert_identical(param.detach(), torch.full_like(param, -1e-2))


@pytest.mark.slow
def test_a_bfloat16_second_moment_decays(target):
    steps = 100 if target == ("triton", "cpu") else 1000  # the interpreter is slow
    param = target.param(1024, dtype=torch.bfloat16)
    param.grad.zero_()
    optimizer = AdamW([param], backend=target.backend)
    second = optimizer.state[param]["exp_avg_sq"].fill_(1)
    for _ in range(steps):
        optimizer.step()
    # Each element wanders by about 7% in 1,000 steps, and so the mean by 0.2%.
    assert second.dtype == torch.bfloat16
    assert second.float().mean().item() == pytest.approx(0.999**steps, rel=0.01)
    assert second.float().std().item() < 0.1 * 0.999**steps


def test_rounding_noise_repeats_but_differs_between_parameters(target):
    def run():
        params = [nn.Parameter(torch.ones(300, dtype=torch.bfloat16, device=target.device)) for _ in range(2)]
        optimizer = AdamW(params, backend=target.backend)
        take_steps(optimizer, range(2))
        return snapshot(optimizer)

    first, second = run(), run()
    assert_identical(first, second)
    assert not torch.equal(first[0]["exp_avg_sq"], first[1]["exp_avg_sq"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_backends_draw_the_same_noise_and_round_alike(target, dtype, monkeypatch):
    monkeypatch.setattr("fused_optim_kernels.eager.walk._SLAB", 5000)

    def run(backend, device):
        param = nn.Parameter(torch.linspace(-2, 2, 9300).to(device, dtype))
        optimizer = AdamW([param], amsgrad=True, backend=backend)
        take_steps(optimizer, range(2))
        return {key: value.cpu() for key, value in optimizer.state[param].items()}

    assert_identical(run(*target), run("cpu" if target.backend == "eager" else "eager", "cpu"))


def test_float32_gradients_on_bfloat16_weights(target):
    param = target.param(1100, dtype=torch.bfloat16)
    param.grad = None
    param.grad_dtype = torch.float32
    param.grad = target.randn(1100)
    options = {"lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.1}
    optimizer = AdamW([param], **options, master_weights="nearest", backend=target.backend)
    old = {key: exact(value) for key, value in optimizer.state[param].items()}
    expected, _ = reference.adamw(exact(param), exact(param.grad), old, **options)
    optimizer.step()
    assert_rounded(param, expected, expected.abs() + 0.1)


@pytest.mark.parametrize("eps", [1e-8, 0.0])
def test_a_zero_gradient_only_decays(target, eps):
    param = target.param(40)
    param.grad.zero_()
    expected = param.detach() * 0.75
    AdamW([param], lr=0.5, weight_decay=0.5, eps=eps, backend=target.backend).step()
    assert_identical(param.detach(), expected)


@pytest.mark.parametrize("dtype", DTYPES[:4])
def test_a_nan_gradient_stays_nan_and_stays_put(target, dtype):
    param = target.param(1030, dtype=dtype)
    param.grad[[5, 1027]] = float("nan")
    optimizer = AdamW([param], amsgrad=True, skip_nonfinite=False, backend=target.backend)
    optimizer.step()
    for key, value in snapshot(optimizer)[0].items():
        assert value.isnan().flatten().nonzero().flatten().tolist() == ([] if key == "step" else [5, 1027])


def test_a_lazily_conjugated_or_negated_gradient_is_read_by_value(target):
    ours = [target.param(9, dtype=torch.complex64), target.param(9)]
    ours[0].grad = ours[0].grad.conj()
    ours[1].grad = target.randn(9, dtype=torch.complex64).conj().imag
    assert ours[1].grad.is_neg()
    theirs = list(map(twin, ours))
    AdamW(ours, lr=0.1, backend=target.backend).step()
    torch.optim.AdamW(theirs, lr=0.1).step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.slow
@pytest.mark.thorough
def test_there_is_no_limit_on_the_number_of_tensors(target):
    count = 200 if target == ("triton", "cpu") else 21_000  # 200 still spans two blocks of the prologue
    start, grads = target.randn(count, 3), target.randn(count, 3)
    params = [nn.Parameter(row.clone()) for row in start]
    for param, grad in zip(params, grads):
        param.grad = grad
    optimizer = AdamW(params, lr=0.1, backend=target.backend)
    optimizer.step()
    whole = nn.Parameter(start)
    whole.grad = grads
    torch.optim.AdamW([whole], lr=0.1).step()
    torch.testing.assert_close(torch.stack(params_of(optimizer)), whole)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_tie_between_two_16_bit_weights_goes_to_even(target, dtype):
    values = torch.arange(128, 256).to(target.device, dtype) * (1 if dtype == torch.bfloat16 else 8.03125)
    param = nn.Parameter(values.clone())
    param.grad = torch.zeros_like(param)
    AdamW([param], lr=1, weight_decay=0.25, master_weights="nearest", backend=target.backend).step()
    assert_identical(param.detach(), (values.float() * 0.75).to(dtype))
