import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fused_optim import AdamW, Muon
from tests.support import reference
from tests.support.reference import NS_ERROR, exact, relative_error
from tests.support.tensors import (
    Fenced,
    assert_identical,
    snapshot,
    take_steps,
    torch_seeds,
    twin,
    writable_layouts,
)

ORACLE_ERROR = 0.06  # torch's own, in bfloat16


def ns_error(target, dtype=torch.float32):
    return NS_ERROR[torch.float64 if dtype == torch.float64 else target.kernels().matrix_dtype]


@st.composite
def weights(draw):
    """A shape, and the group options that view it as matrices."""
    batch = tuple(draw(st.lists(st.integers(1, 2), max_size=2)))
    kernel = tuple(draw(st.lists(st.integers(1, 3), max_size=2)))
    split = draw(st.sampled_from([None, 2, 3, (4, 2, 2), (1, 3)]))
    interleaved = split is not None and draw(st.booleans())
    if isinstance(split, tuple):
        fan_out = sum(split) * (draw(st.integers(1, 3)) if interleaved else 1)
    else:
        fan_out = (split or 1) * draw(st.sampled_from([1, 5, 16, 33]))
    sides = (fan_out, draw(st.sampled_from([1, 5, 16, 64])))
    transposed = draw(st.booleans())
    view = {"batch_dims": len(batch), "transposed": transposed, "split": split, "interleaved": interleaved}
    return (*batch, *(sides[::-1] if transposed else sides), *kernel), view


torch_options = st.fixed_dictionaries(
    {
        "lr": st.sampled_from([0.5, 2.0]),  # large, so that the update is not lost in the weight's rounding
        "weight_decay": st.sampled_from([0.1, 0.0]),
        "momentum": st.sampled_from([0.95, 0.5, 0.0]),
        "nesterov": st.booleans(),
        "ns_steps": st.sampled_from([5, 0, 1, 3]),
        "adjust_lr_fn": st.sampled_from([None, "original", "match_rms_adamw"]),
    }
)
our_options = st.fixed_dictionaries(
    {"maximize": st.booleans()},
    optional={"ns_coefficients": st.just("polar_express"), "adjust_lr_fn": st.just("spectral_unclamped")},
)


@given(
    seed=torch_seeds,
    data=st.data(),
    members=st.lists(st.tuples(weights(), torch_options, our_options), min_size=1, max_size=2),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.float64]),
    max_norm=st.sampled_from([None, 0.5]),
    cap=st.sampled_from([2**30, 20_000]),
)
def test_each_step_is_the_float64_step(target, seed, data, members, dtype, max_norm, cap):
    fences = [
        Fenced(0.01 * torch.randn(w[0], dtype=dtype), data.draw(writable_layouts), target.device)
        for w, *_ in members
    ]
    params = [nn.Parameter(fence.tensor) for fence in fences]
    groups = [{"params": [param], **w[1], **base, **more} for param, (w, base, more) in zip(params, members)]
    optimizer = Muon(groups, max_grad_norm=max_norm, max_workspace_bytes=cap, backend=target.backend)
    for entry in optimizer.state.values():
        fences.append(Fenced(entry["momentum_buffer"], data.draw(writable_layouts), target.device))
        entry["momentum_buffer"] = fences[-1].tensor

    for _ in range(2):
        for param in params:
            values = torch.randn(param.shape, dtype=dtype)
            grad = Fenced(values, data.draw(writable_layouts), target.device).tensor
            param.grad = grad if data.draw(st.integers(0, 3)) < 3 else None
        before, grads = snapshot(optimizer), [None if p.grad is None else exact(p.grad) for p in params]
        optimizer.step()

        clip = reference.clip_factor(grads, max_norm)
        for group, ((_, view), *_), grad, old, new in zip(
            groups, members, grads, before, snapshot(optimizer)
        ):
            if grad is None:
                assert_identical(new, old)
                continue
            assert_identical(exact(group["params"][0].grad), grad)
            mu, lr, grad = group["momentum"], group["lr"], grad * (-clip if group["maximize"] else clip)
            terms = mu * exact(old["momentum_buffer"]), (1 - mu) * grad
            momentum, eps = exact(new["momentum_buffer"]), torch.finfo(new["momentum_buffer"].dtype).eps
            roundings = 1.01 if dtype == torch.bfloat16 else 8
            norm_error = 1e-14 if max_norm else 0  # of a long float64 sum, in the reference too
            allowed = (roundings * eps + norm_error) * sum(map(abs, terms))
            assert ((momentum - sum(terms)).abs() <= allowed).all()

            polar = group["ns_coefficients"] == "polar_express"
            update = lr * reference.muon_update(
                mu * momentum + (1 - mu) * grad if group["nesterov"] else momentum,
                steps=(reference.POLAR_EXPRESS if polar else [reference.JORDAN] * 5)[: group["ns_steps"]],
                adjust_lr_fn=group["adjust_lr_fn"],
                **view,
            )
            expected = exact(old["param"]) * (1 - lr * group["weight_decay"]) - update
            allowed = ns_error(target, dtype) * update.norm() + torch.finfo(dtype).eps * expected.norm()
            assert (exact(new["param"]) - expected).norm() <= allowed
    for fence in fences:
        fence.assert_intact()


@given(
    seed=torch_seeds,
    shape=st.sampled_from([(8, 24), (40, 16), (1, 9), (64, 16)]),
    options=torch_options,
    layout=writable_layouts,
)
def test_follows_torch(target, seed, shape, options, layout):
    ours = nn.Parameter(torch.zeros(shape, device=target.device))
    theirs = twin(ours)
    optimizer, oracle = Muon([ours], **options, backend=target.backend), torch.optim.Muon([theirs], **options)
    for _ in range(2):
        ours.grad = Fenced(torch.randn(shape), layout, target.device).tensor
        theirs.grad = ours.grad.clone()
        optimizer.step()
        oracle.step()
    assert relative_error(ours, theirs) < ORACLE_ERROR
    torch.testing.assert_close(
        optimizer.state[ours]["momentum_buffer"], oracle.state[theirs]["momentum_buffer"]
    )


def update_of(target, grad, group=None, **options):
    """s·O of a first step."""
    param = nn.Parameter(torch.zeros(grad.shape, dtype=grad.dtype, device=target.device))
    param.grad = grad.to(target.device)
    Muon([{"params": [param], **(group or {})}], lr=1, backend=target.backend, **options).step()
    return -exact(param)


def stepped_alone(matrices):
    return [reference.muon_update(exact(matrix)) for matrix in matrices]


def test_a_3d_weight_is_a_stack_of_experts(target):
    grad = torch.randn(3, 24, 8) * torch.tensor([1e-3, 1, 1e3]).view(3, 1, 1)
    assert relative_error(update_of(target, grad), torch.stack(stepped_alone(grad))) < ns_error(target)


def test_a_convolution_is_scaled_by_its_flattened_shape(target):
    grad = torch.randn(36, 2, 3, 3)
    expected = math.sqrt(36 / 18) * reference.newton_schulz(grad.flatten(1)).view_as(grad)
    assert relative_error(update_of(target, grad), expected) < ns_error(target)


def test_grouped_query_attention_splits_into_q_k_and_v(target):
    q, k, v = torch.randn(32, 12), torch.randn(8, 12), torch.randn(8, 12)

    def by_head_group(parts):  # two groups of four query heads, a key head and a value head
        return torch.cat([half for halves in zip(*(part.chunk(2) for part in parts)) for half in halves])

    for fuse, view in [
        (torch.cat, {"split": (32, 8, 8)}),
        (by_head_group, {"split": (16, 4, 4), "interleaved": True}),
    ]:
        update = update_of(target, fuse([q, k, v]), view)
        assert relative_error(update, fuse(stepped_alone([q, k, v]))) < ns_error(target)


@pytest.mark.parametrize("shape", [(150, 2 * 130), (2 * 72, 2 * 128)], ids=["padded", "strided"])
def test_a_matrix_that_is_walked_in_many_pieces(target, monkeypatch, shape):
    monkeypatch.setattr("fused_optim_kernels.eager.walk._SLAB", 1000)
    if target.backend == "triton":
        monkeypatch.setattr("fused_optim_kernels.triton.walk.SUM_BLOCK", 2)
    grad, view = torch.randn(shape), {"transposed": True, "split": 2}
    # With no iteration to even it out, any error in the norm shows.
    update = update_of(target, grad, view, ns_steps=0)
    assert relative_error(update, reference.muon_update(exact(grad), steps=[], **view)) < 5e-4  # float16


def test_an_expanded_gradient_is_read_by_index(target):
    grad = torch.randn(1, 32).expand(16, 32)
    update = update_of(target, grad, ns_dtype=torch.float64)
    assert relative_error(update, reference.muon_update(exact(grad))) < 1e-4  # float32 momentum, times a⁵


@pytest.mark.parametrize("eps", [1e-7, 0.0])
def test_a_zero_expert_only_decays(target, eps):
    param = target.param(3, 8, 20)
    param.grad[1] = 0
    expected = param[1].detach() * 0.75
    Muon([param], lr=0.5, weight_decay=0.5, eps=eps, backend=target.backend).step()
    assert_identical(param[1].detach(), expected)
    assert param.isfinite().all()


@pytest.mark.parametrize(
    ("size", "dtype"),
    [(1e20, torch.float32), (1e-10, torch.float32), (1e-25, torch.float32), (1e4, torch.float16)],
)
def test_the_update_does_not_depend_on_the_size_of_the_gradient(target, size, dtype):
    grad = (torch.randn(16, 48) * size).to(dtype)
    expected = reference.muon_update(exact(grad), eps=0)
    allowed = ns_error(target) + torch.finfo(dtype).eps
    assert relative_error(update_of(target, grad, eps=1e-30), expected) < allowed


def test_eps_is_a_floor_under_the_norm(target):
    grad = torch.randn(16, 48) * 1e-10
    expected = reference.muon_update(exact(grad) * (1 - 0.95**2))
    assert expected.norm() < 0.5 * reference.muon_update(exact(grad), eps=0).norm()
    assert relative_error(update_of(target, grad), expected) < ns_error(target)


@pytest.mark.parametrize(
    ("options", "group", "scale"),
    [
        ({}, {}, 2.0),
        ({"matched_adamw_rms": 0.5}, {}, 4.0),
        ({}, {"matched_adamw_rms": 0.5}, 4.0),
        ({"adjust_lr_fn": "match_rms_adamw"}, {}, 1.6),
        ({"matched_adamw_rms": 0.5}, {"adjust_lr_fn": "original"}, 2.0),
        ({"matched_adamw_rms": 0.5}, {"adjust_lr_fn": None}, 2.0),
        ({"adjust_lr_fn": "spectral_unclamped"}, {"transposed": True}, 0.5),
    ],
)
def test_the_nearest_choice_of_scale_wins(target, options, group, scale):
    grad = torch.randn(64, 16)
    update = update_of(target, grad, group, **options)
    assert relative_error(update, scale * reference.newton_schulz(grad)) < ns_error(target)


def test_each_step_can_have_its_own_coefficients(target):
    grad, steps = torch.randn(16, 48), [[3.0, -3.2, 1.2], [1.5, -0.5, 0.0]]
    update = update_of(target, grad, ns_coefficients=steps, ns_steps=2)
    assert relative_error(update, reference.newton_schulz(grad, steps)) < ns_error(target)


def test_polar_express_converges_with_more_steps(target):
    update = update_of(target, torch.randn(16, 48), ns_coefficients="polar_express", ns_steps=9)
    assert (torch.linalg.svdvals(update) - 1).abs().max() < 5e-3  # float16's rounding


@pytest.mark.parametrize(
    ("given_to_muon", "in_group", "expected"),
    [
        ({"eps": 0.5}, {}, {"betas": (0.9, 0.95), "eps": 1e-8}),
        ({"adamw_betas": (0.5, 0.6), "adamw_eps": 0.1}, {}, {"betas": (0.5, 0.6), "eps": 0.1}),
        ({"adamw_eps": 0.1}, {"betas": (0.1, 0.2), "eps": 0.3}, {"betas": (0.1, 0.2), "eps": 0.3}),
        ({"maximize": True}, {"amsgrad": True}, {"betas": (0.9, 0.95), "amsgrad": True, "maximize": True}),
    ],
)
def test_other_groups_get_exactly_adamw(target, given_to_muon, in_group, expected):
    vector = target.param(30)
    alone = twin(vector)
    groups = [{"params": [target.param(8, 8)]}, {"params": [vector], "use_muon": False, **in_group}]
    take_steps(Muon(groups, **given_to_muon, backend=target.backend), range(3))
    take_steps(AdamW([alone], weight_decay=0.1, **expected, backend=target.backend), range(3))
    assert_identical(vector, alone)


def test_the_workspace_cap_does_not_change_the_result(target):
    def run(cap):
        params = [nn.Parameter(torch.zeros(16, 48, device=target.device)) for _ in range(5)]
        for seed, param in enumerate(params):
            param.grad = torch.randn(16, 48, generator=torch.Generator().manual_seed(seed)).to(param)
        Muon(params, lr=1, max_workspace_bytes=cap, backend=target.backend).step()
        return torch.stack(params)

    for cap in (0, 25_000):
        assert relative_error(run(cap), run(2**30)) < 1e-5  # BLAS may add in another order


def test_one_matrix_cannot_poison_its_batch_or_a_later_step(target):
    poisoned, healthy = target.param(5, 20), target.param(5, 20)  # padded, on Triton
    alone = twin(healthy)
    optimizer = Muon([poisoned, healthy], lr=0.1, skip_nonfinite=False, backend=target.backend)
    oracle = Muon([alone], lr=0.1, backend=target.backend)
    poisoned.grad[0, 0] = math.nan
    for _ in range(2):
        optimizer.step()
        oracle.step()
        poisoned.grad = None
    assert poisoned.isnan().all()
    torch.testing.assert_close(healthy, alone)


def test_empty_weights_are_passed_over(target):
    params = [target.param(0, 4), target.param(2, 4, 0), target.param(4, 6)]
    expected = exact(params[2]) - reference.muon_update(exact(params[2].grad))
    Muon(params, lr=1, weight_decay=0, backend=target.backend).step()
    assert relative_error(params[2], expected) < ns_error(target)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((16, 48), {}),
        ((16, 48), {"ns_coefficients": "degree9", "ns_steps": 3}),
        ((80, 144), {}),
        ((144, 80), {"ns_coefficients": "degree9", "ns_steps": 3}),
        ((80, 80), {}),
    ],
    ids=str,
)
def test_neither_a_gradients_size_nor_the_last_ones_changes_the_update(target, shape, options):
    """A GPU packs each matrix by a power of 8 that it takes from the last step, if that still fits."""
    grads = target.randn(3, *shape) * torch.tensor([1e-3, 3.0, 1e20], device=target.device)[:, None, None]

    def update(*earlier):
        param = torch.nn.Parameter(torch.zeros_like(grads))
        optimizer = Muon([param], 1.0, 0, momentum=0, backend=target.backend, **options)
        for param.grad in (*earlier, grads):
            param.data.zero_()
            optimizer.step()
        return param.detach()

    fresh = update()
    # The first matrix's scale stays, the second's would overflow, and the third's would underflow.
    assert torch.equal(
        update(grads * torch.tensor([1, 1e-6, 1e9], device=target.device)[:, None, None]), fresh
    )
    exact = torch.nn.Parameter(torch.zeros(3, *shape, dtype=torch.float64))
    exact.grad = grads.double().cpu()
    Muon([exact], 1.0, 0, momentum=0, backend="eager", **options).step()
    errors = (fresh.cpu() - exact).norm(dim=(1, 2)) / exact.norm(dim=(1, 2))
    assert errors.max() < (0.02 if options else 0.007)  # about twice the error of normalising first


@pytest.mark.parametrize("backend", ["cpu", "eager"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_matrixs_place_in_its_batch_changes_no_bit(backend, dtype):
    """A resumed run has other batches if a matrix is idle in its first step."""
    for shape in [(24, 5), (24, 17), (33, 129), (3, 50)]:
        grads = torch.randn(3, *shape, dtype=dtype)
        results = []
        for some in (grads, grads[1:]):
            params = [torch.nn.Parameter(torch.zeros_like(grad)) for grad in some]
            for param, grad in zip(params, some):
                param.grad = grad
            Muon(params, backend=backend).step()
            results.append(torch.stack(params[-2:]))
        assert torch.equal(*results)
