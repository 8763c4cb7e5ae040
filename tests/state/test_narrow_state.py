import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fused_optim import AdamW, Muon, describe
from fused_optim_kernels import int8_formats
from fused_optim_kernels.eager import int8, walk
from tests.support import reference
from tests.support.models import mixed_optimizer
from tests.support.modes import BF16, FP16, FP32, INT8, every_mode, saved
from tests.support.operations import second_step
from tests.support.reference import exact, relative_error
from tests.support.targets import CPU, Target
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

ADAMW = {"lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.1}
# Mantissa bits, and how many binades below a block's largest value its subnormals start.
FORMATS = {"exp_avg": (3, 14), "exp_avg_sq": (3, 29), "max_exp_avg_sq": (3, 29), "momentum_buffer": (5, 2)}


def spacing(values, key):
    """Of the 8-bit values around each of these, from the format's definition in the manual."""
    bits, binades = FORMATS[key]
    padded = nn.functional.pad(values.abs().flatten(), (0, -values.numel() % 32)).view(-1, 32)
    top = (padded.amax(1, keepdim=True) * (1 + 2**-bits)).log2().floor()
    exponents = torch.maximum(padded.log2().floor(), top - binades)
    return (2 ** (exponents - bits)).flatten()[: values.numel()].view(values.shape)


def assert_next_to(stored, wanted, key):
    assert ((exact(stored) - wanted).abs() <= spacing(wanted, key) * (1 + 1e-5)).all()


@settings(max_examples=20)
@given(
    torch_seeds,
    st.sampled_from([(), (1,), (33,), (7, 5, 3), (3, 96), (9, 1000)]),
    st.sampled_from([FP32, torch.float64]),
    writable_layouts,
    gradient_layouts,
    st.booleans(),
)
def test_an_adamw_step_from_8_bit_state_is_exact_until_it_is_stored(
    target, seed, shape, dtype, layout, grad_layout, amsgrad
):
    fenced = Fenced(torch.randn(shape, dtype=dtype), layout, target.device)
    param = nn.Parameter(fenced.tensor)
    optimizer = AdamW([param], **ADAMW, amsgrad=amsgrad, state_dtype=INT8, backend=target.backend)
    sizes = 10 ** (torch.randn(shape, dtype=dtype) - 2)
    for _ in range(3):
        param.grad = Fenced(sizes * torch.randn(shape), grad_layout, target.device).tensor
        before = {key: exact(value) for key, value in optimizer.state_dict()["state"][0].items()}
        weight, state = reference.adamw(exact(param), exact(param.grad), before, **ADAMW, amsgrad=amsgrad)
        optimizer.step()
        torch.testing.assert_close(exact(param), weight, rtol=1e-5, atol=1e-6)
        for key in state.keys() - {"step"}:
            assert_next_to(saved(optimizer, key)[0], state[key], key)
    fenced.assert_intact()


@pytest.mark.parametrize(
    ("shape", "view"),
    [
        ((32, 64), {}),
        ((3, 32, 33), {}),
        ((3, 5, 7), {}),
        ((24, 10), {"split": (12, 6, 6)}),
        ((2, 6, 28), {"split": 2, "interleaved": True, "transposed": True}),
        ((6, 3, 2, 2), {}),
    ],
)
@pytest.mark.parametrize("layout", ["contiguous", "reversed"])
def test_muon_orthogonalises_the_8_bit_momentum_as_stored(target, shape, view, layout):
    param = nn.Parameter(Fenced(torch.zeros(shape), layout, target.device).tensor)
    options = {"momentum": 0.9, "weight_decay": 0, "ns_dtype": FP32, "backend": target.backend}
    optimizer = Muon([{"params": [param], **view}], lr=1.0, state_dtype=INT8, **options)
    for _ in range(2):
        param.grad, before = target.randn(*shape), exact(param)
        momentum = 0.9 * exact(saved(optimizer, "momentum_buffer")[0]) + 0.1 * exact(param.grad)
        optimizer.step()
        (stored,) = saved(optimizer, "momentum_buffer")
        assert_next_to(stored, momentum, "momentum_buffer")
        update = reference.muon_update(0.9 * exact(stored) + 0.1 * exact(param.grad), **view)
        assert relative_error(before - exact(param), update) < 1e-4  # float32's, in Newton-Schulz


@every_mode
def test_every_backend_stores_the_same_moments(target, kind, dtype, options):
    def moments(on):
        optimizer = mixed_optimizer(kind, on, dtype, **options)
        take_steps(optimizer, range(2))
        kept = snapshot(optimizer)
        return [{key: value.cpu() for key, value in entry.items() if "param" not in key} for entry in kept]

    assert_identical(moments(target), moments(CPU))


def test_eagers_pieces_keep_to_whole_blocks(kind):
    def run():
        torch.manual_seed(0)
        optimizer = kind([CPU.param(70, 9)], state_dtype=INT8, backend="eager")
        take_steps(optimizer, range(2))
        return snapshot(optimizer)

    whole = run()
    with mock.patch.object(walk, "_SLAB", 50):
        torch.testing.assert_close(run(), whole)


@pytest.mark.parametrize("code", [int8_formats.ADAM_FIRST, int8_formats.ADAM_SECOND, int8_formats.MOMENTUM])
def test_every_8_bit_value_is_a_bfloat16_and_encodes_to_itself(code):
    every = torch.arange(256).to(torch.int8)
    every = every[: 256 if code.signed else code.binades << code.mantissa_bits]
    for scale in range(int8_formats.SMALLEST_SCALE, (code.limit >> 23) + 16 - code.binades):
        values = int8.decode(every, torch.tensor([scale]), code)
        assert_identical(values.bfloat16().float(), values)
        values = values[torch.randperm(len(values))]
        again, scales = int8.encode(values, torch.randint(-(2**31), 2**31, values.shape).int(), code)
        assert_identical(int8.decode(again, scales.repeat_interleave(32)[: len(values)], code), values)


@pytest.mark.parametrize("state_dtype", [BF16, INT8])
@pytest.mark.parametrize("busy_neighbours", [False, True])
@pytest.mark.slow
def test_the_second_moment_decays_at_0_999(state_dtype, busy_neighbours):
    """Busy neighbours hold the block's scale still. Every backend stores these bits."""
    param = CPU.param(2**14)
    optimizer = AdamW([param], state_dtype=state_dtype)
    optimizer.step()
    start = saved(optimizer, "exp_avg_sq")[0][1::2].double()
    param.grad[1::2] = 0
    param.grad[::2] *= busy_neighbours
    for _ in range(1000):
        optimizer.step()
    kept = saved(optimizer, "exp_avg_sq")[0][1::2].double().sum() / start.sum()
    assert kept == pytest.approx(0.999**1000, rel=0.03)  # 5 deviations of the mean of 8-bit walks


@pytest.mark.parametrize("key", ["exp_avg", "exp_avg_sq", "momentum_buffer"])
def test_8_bit_rounding_is_unbiased_down_to_subnormals(key):
    grad = torch.tensor([1.0] + [-0.37, 3e-3, -1.3e-4, 2e-5 if key == "exp_avg_sq" else 1e-6] * 7 + [0] * 3)
    param = nn.Parameter(torch.zeros(4096, 32))
    param.grad = grad.expand_as(param)
    options = {"momentum": 0, "ns_steps": 0} if key == "momentum_buffer" else {"betas": (0, 0)}
    optimizer = (Muon if "momentum" in options else AdamW)([param], state_dtype=INT8, **options)
    optimizer.step()
    wanted = exact(grad) ** (2 if key == "exp_avg_sq" else 1)
    error = exact(saved(optimizer, key)[0]).mean(0) - wanted
    assert (error.abs() <= 4 * spacing(wanted, key) / 2 / math.sqrt(4096)).all()


@pytest.mark.parametrize("size", [0, 1e-45, 1e-39, 1e-30, 1e-20, 1e19, 1e25, 3e38])
@pytest.mark.parametrize("everywhere", [False, True])
def test_extreme_gradients_leave_8_bit_state_finite_and_steps_small(target, kind, size, everywhere):
    param = nn.Parameter(torch.zeros(4, 20, device=target.device))
    optimizer = kind([param], lr=1.0, weight_decay=0, state_dtype=INT8, backend=target.backend)
    for step in range(4):
        param.grad, before = target.randn(4, 20) * (step < 3), param.detach().clone()
        if step < 2:
            extreme = param.grad[...] if everywhere else param.grad[:, ::7]
            extreme.copy_(size * extreme.sign())
        optimizer.step()
        assert all(value.isfinite().all() for value in optimizer.state_dict()["state"][0].values())
        assert (param - before).abs().max() < 2


def test_an_element_far_below_its_block_gets_no_large_step():
    """Its first moment may be rounded up to a whole unit, while its second is rounded to nothing."""
    param = nn.Parameter(torch.zeros(2048, 32))
    optimizer = AdamW([param], lr=1.0, eps=1e-30, weight_decay=0, state_dtype=INT8)
    for _ in range(30):
        param.grad, before = torch.randn_like(param) * torch.logspace(0, -9, 32), param.detach().clone()
        optimizer.step()
        assert (param - before).abs().max() < 3.2  # Adam's own bound is 0.1 / √0.001


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_8_bit_state_does_not_hide_a_gradient_that_is_not_finite(target, kind, bad):
    param = target.param(4, 16)
    param.grad[0, 0] = bad
    extra = {"nesterov": False} if kind is Muon else {}
    optimizer = kind([param], state_dtype=INT8, skip_nonfinite=False, backend=target.backend, **extra)
    optimizer.step()
    assert param[0, 0].isnan()
    assert not saved(optimizer, "momentum_buffer" if extra else "exp_avg")[0][0, 0].isfinite()


@every_mode
def test_a_skipped_step_and_a_missing_gradient_change_nothing(target, kind, dtype, options):
    optimizer = mixed_optimizer(kind, target, dtype, skip_nonfinite=True, **options)
    optimizer.step()
    before, params = snapshot(optimizer), params_of(optimizer)
    params[1].grad[0, 0, 0] = math.inf
    optimizer.step()
    assert_identical(snapshot(optimizer), before)
    params[1].grad = params[3].grad = None
    optimizer.step()
    assert_identical(snapshot(optimizer)[1::2], before[1::2])


@pytest.mark.parametrize("grad_dtype", [FP32, BF16, FP16])
@pytest.mark.parametrize("state_dtype", [FP32, BF16, INT8])
@pytest.mark.parametrize(
    ("dtype", "master"),
    [
        (FP32, None),
        (BF16, "float32"),
        (BF16, "remainder"),
        (BF16, "stochastic"),
        (FP16, "float32"),
        (FP16, "stochastic"),
    ],
)
def test_parameter_gradient_and_state_dtypes_are_independent(dtype, master, state_dtype, grad_dtype):
    def run(target):
        torch.manual_seed(0)
        param = nn.Parameter(target.randn(1000, dtype=dtype))
        optimizer = AdamW([param], master_weights=master, state_dtype=state_dtype, backend=target.backend)
        for _ in range(3):
            param.main_grad = target.randn(1000, dtype=grad_dtype)
            optimizer.step()
        assert optimizer.state[param]["exp_avg"].dtype == state_dtype
        return [*saved(optimizer, "exp_avg"), *saved(optimizer, "exp_avg_sq")], saved(
            optimizer, "master_param"
        ) or [param]

    (moments, weights), (eager_moments, eager_weights) = run(CPU), run(Target("eager", "cpu"))
    assert_identical(moments, eager_moments)
    torch.testing.assert_close(weights, eager_weights)  # torch's square root can be off by one bit


@pytest.mark.parametrize(
    ("kind", "dtype", "options", "expected"),
    [
        (AdamW, BF16, {"master_weights": "float32"}, 12),
        (AdamW, BF16, {"master_weights": "remainder"}, 10),
        (AdamW, BF16, {"master_weights": "stochastic"}, 4),
        (AdamW, FP16, {"master_weights": "stochastic"}, 8),
        (AdamW, BF16, {"master_weights": "stochastic", "state_dtype": INT8}, 2 + 1 / 16),
        (Muon, BF16, {"master_weights": "stochastic", "state_dtype": INT8}, 1 + 1 / 32),
        (Muon, FP32, {"state_dtype": BF16}, 2),
    ],
)
def test_the_bytes_of_state_an_element(kind, dtype, options, expected):
    param = CPU.param(32, 32, dtype=dtype)
    optimizer = kind([param], **options)
    promised = describe(optimizer)
    optimizer.step()
    total = sum(value.untyped_storage().nbytes() for value in optimizer.state[param].values())
    assert total == expected * 1024 + 4
    assert f"{total:,}" in promised


@every_mode
def test_no_mode_allocates_a_temporary_that_grows_with_the_weights(kind, dtype, options):
    def allocated(side):
        params = [CPU.param(side, side, dtype=dtype), CPU.param(3, side, 2 * side, dtype=dtype)]
        return second_step(kind(params, max_grad_norm=1, **options)).allocated

    assert allocated(8) == allocated(128) < 1024


@pytest.mark.parametrize(
    ("dtype", "options", "message"),
    [
        (FP16, {"master_weights": "remainder"}, 'w: master_weights="remainder" needs bfloat16.*"float32"'),
        (BF16, {"master_weights": "remainders"}, "master_weights must be one of .*Did you mean 'remainder'"),
        (BF16, {"master_weights": True}, "master_weights must be one of"),
        (BF16, {"state_dtype": FP16}, "state_dtype must be one of"),
        (torch.complex64, {"state_dtype": INT8}, "w: state_dtype=torch.int8 has no complex form"),
        (torch.complex64, {"state_dtype": BF16}, "has no complex form"),
    ],
)
def test_impossible_combinations_are_refused(dtype, options, message):
    with pytest.raises(ValueError, match=message):
        AdamW([("w", CPU.param(4, dtype=dtype))], **options)


def test_precision_belongs_to_the_whole_optimizer_and_is_fixed():
    with pytest.raises(ValueError, match="state_dtype applies to the whole optimizer"):
        AdamW([{"params": [CPU.param(4)], "state_dtype": INT8}])
    with pytest.raises(AttributeError):
        AdamW([CPU.param(4)]).master_weights = "float32"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda p, e: e.update(exp_avg_scales=e["exp_avg_scales"][:1]), r"exp_avg_scales must be .* \(5,\)"),
        (lambda p, e: e.pop("exp_avg_sq_scales"), "exp_avg_sq_scales must be"),
        (lambda p, e: e["exp_avg_scales"].untyped_storage().resize_(0), "past the end of its storage"),
        (lambda p, e: e.update(exp_avg_scales=e["exp_avg_sq_scales"]), "shares memory"),
        (lambda p, e: e.update(exp_avg=e["exp_avg"].T.contiguous().T), "exp_avg must be contiguous"),
        (lambda p, e: e.update(exp_avg=e["exp_avg"].float()), "exp_avg has dtype torch.float32, but must"),
        (lambda p, e: e.update(master_param=p.detach().float()), "master_param has dtype torch.float32"),
        (lambda p, e: e.update(master_param=e["master_param"][:1]), r"master_param has shape \(1, 20\)"),
        (lambda p, e: setattr(p, "data", p.data.half()), "needs bfloat16"),
    ],
)
def test_live_state_that_does_not_fit_is_refused_with_nothing_changed(damage, message):
    optimizer = mixed_optimizer(AdamW, CPU, BF16, master_weights="remainder", state_dtype=INT8)
    optimizer.step()
    first, *others = params_of(optimizer)
    before = [param.detach().clone() for param in others]
    damage(first, optimizer.state[first])
    with pytest.raises((RuntimeError, ValueError), match=message):
        optimizer.step()
    assert_identical([param.detach() for param in others], before)
