import functools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from fused_optim import Muon
from fused_optim_kernels import newton_schulz
from fused_optim_kernels.eager import product as blas
from fused_optim_kernels.interface import Product
from tests.support import reference
from tests.support.iterations import TensorCores, iterate, methods_for
from tests.support.reference import relative_error
from tests.support.spectra import SPECTRA, matrix_with, orthogonalized
from tests.support.targets import TARGETS


@functools.cache
def torchs_error(spectrum, shape):
    matrix = matrix_with(spectrum, *shape)
    return relative_error(orthogonalized(torch.optim.Muon, matrix), reference.newton_schulz(matrix))


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.slow
def test_the_error_is_at_most_half_of_torchs(target, spectrum):
    shape = (128, 512) if target == ("triton", "cpu") else (256, 1024)  # bench/ interprets the larger too
    matrix = matrix_with(spectrum, *shape)
    result = orthogonalized(Muon, matrix.to(target.device), backend=target.backend)
    assert relative_error(result, reference.newton_schulz(matrix)) <= torchs_error(spectrum, shape) / 2


@pytest.mark.parametrize(
    ("dtype", "allowed"),
    [(torch.bfloat16, 0.03), (torch.float16, 0.004), (torch.float32, 2e-5), (torch.float64, 1e-6)],
)
@pytest.mark.parametrize("shape", [(40, 100), (100, 40)])
def test_each_ns_dtype_is_as_exact_as_its_rounding(target, dtype, allowed, shape):
    """About four roundings' worth in 16 bits. In float64, the float32 momentum's rounding is what is left."""
    matrix = target.randn(*shape)
    result = orthogonalized(Muon, matrix, ns_dtype=dtype, backend=target.backend)
    assert relative_error(result, reference.newton_schulz(matrix)) < allowed


@pytest.mark.parametrize("target", [target for target in TARGETS if target.backend == "triton"], ids=str)
@pytest.mark.parametrize("shape", [(16, 272), (144, 32), (48, 48), (112, 64), (208, 128)])
@pytest.mark.parametrize("steps", [[reference.JORDAN] * 5, reference.DEGREE_9], ids=["default", "degree9"])
def test_every_method_gives_the_same_result(target, shape, steps):
    batch = target.randn(2, *shape)
    batch[1] *= torch.logspace(0, -1, shape[1], device=target.device)
    expected = torch.stack([reference.newton_schulz(matrix.cpu(), steps) for matrix in batch])
    methods = methods_for(target.kernels(), shape, torch.float16, target.device)
    assert (methods[0].form == "on-chip") == (min(shape) <= 64)
    for method in methods:
        if method.general in ("", method.symmetric):  # the others only mix these kernels
            result = iterate(target.kernels(), batch, steps, torch.float16, method)
            assert relative_error(result, expected) < 0.012, method


@pytest.mark.parametrize("target", [target for target in TARGETS if target.backend == "triton"], ids=str)
@pytest.mark.parametrize("shape", [(16, 2048), (2048, 32), (64, 512)])
def test_split_operands_leave_only_the_rounding_of_the_input_and_result(target, shape):
    matrix = target.randn(*shape)
    with mock.patch("fused_optim_kernels.triton.on_chip._splits", return_value=True):  # as on Hopper
        result = orthogonalized(Muon, matrix, backend="triton")
    assert relative_error(result, reference.newton_schulz(matrix.cpu())) < 5e-4


@pytest.mark.parametrize("shape", [(40, 100), (100, 40), (96, 96), (3, 5)])
@pytest.mark.parametrize("norm", [1, 1e-8, 1e-10, 0])
def test_the_preset_of_degree_9_follows_its_formula(target, shape, norm):
    """Below `eps`, the rescaling makes up for a norm under 1, and then meets its own floor."""
    matrix = target.randn(*shape)
    matrix *= norm / matrix.norm()
    result = orthogonalized(Muon, matrix, ns_coefficients="degree9", ns_steps=3, backend=target.backend)
    expected = reference.newton_schulz(matrix.cpu(), reference.DEGREE_9)
    allowed = reference.NS_ERROR[target.kernels().matrix_dtype]
    assert (result.cpu() - expected).norm() <= allowed * expected.norm()


@pytest.mark.parametrize(("dtype", "allowed"), [(torch.bfloat16, 0.03), (torch.float16, 0.004)])
@pytest.mark.parametrize("step", [(1.5, -0.5, 0), (1.2, 0, -0.2), (0, 1, 0), (1, 0, 0)])
def test_a_coefficient_may_be_zero(target, dtype, allowed, step):
    matrix = target.randn(64, 80)  # large enough for the CPU's 16-bit library
    matrix += 0.5  # so that one singular value is large
    options = {"ns_coefficients": step, "ns_steps": 2, "ns_dtype": dtype, "backend": target.backend}
    result = orthogonalized(Muon, matrix, **options)
    assert relative_error(result, reference.newton_schulz(matrix.cpu(), [step] * 2)) < allowed


@pytest.mark.parametrize("backend", ["cpu", "eager"])
@pytest.mark.parametrize("shape", [(383, 768), (384, 768), (900, 530)])
@pytest.mark.parametrize("schedule", reference.SCHEDULES)
@pytest.mark.slow
def test_float32_is_accurate_on_low_rank_matrices_with_and_without_panels(backend, shape, schedule):
    options, steps = reference.SCHEDULES[schedule]
    for rank in (1, 3):
        matrix = torch.randn(shape[0], rank) @ torch.randn(rank, shape[1])
        result = orthogonalized(Muon, matrix, **options, backend=backend)
        assert relative_error(result, reference.newton_schulz(matrix, steps)) < 2e-3


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("steps", [[reference.JORDAN] * 12, reference.POLAR_EXPRESS[:12]])
@pytest.mark.parametrize("spectrum", [*SPECTRA, "rank 1"])
@pytest.mark.slow
def test_the_gram_form_never_overshoots(dtype, steps, spectrum):
    matrix = matrix_with(spectrum, 128, 512)
    for count in (3, 5, 8, 12):
        largest = torch.linalg.matrix_norm(iterate(TensorCores(), matrix[None], steps[:count], dtype)[0], 2)
        # The most that these steps make of any singular value in [0, 1].
        values = torch.logspace(-8, 0, 100_000, dtype=torch.float64)
        for a, b, c in steps[:count]:
            values = a * values + b * values**3 + c * values**5
        assert largest < 1.05 * values.max()


@pytest.mark.parametrize("shape", [(128, 128), (128, 144), (192, 128)])
def test_float16_keeps_the_tiny_singular_values_of_a_nearly_square_matrix(shape):
    batch = torch.randn(4, *shape)
    result = iterate(TensorCores(), batch, [reference.JORDAN] * 5, torch.float16)
    assert relative_error(result, torch.stack(list(map(reference.newton_schulz, batch)))) < 0.003


def test_float16_stays_exact_when_most_entries_are_tiny():
    # One dominant entry leaves the rest near 1e-6 of the norm, where unscaled float16 has four bits.
    matrix = 1e-6 * torch.randn(64, 4096)
    matrix[0, 0] = 1
    steps = [reference.JORDAN] * 5
    result = iterate(TensorCores(), matrix[None], steps, torch.float16)[0]
    assert relative_error(result[1:], reference.newton_schulz(matrix, steps)[1:]) < 0.002


@pytest.mark.parametrize(
    ("schedule", "dtype", "aspect", "expected"),
    [
        ("default", torch.float16, 1, 20),
        ("default", torch.float16, 4, 38),
        ("default", torch.float32, 4, 29),
        ("default", torch.bfloat16, 4, 65),
        ("polar_express", torch.float16, 4, 47),
        ("degree9", torch.float16, 1, 15),
        ("degree9", torch.float16, 4, 34),
    ],
)
def test_a_schedule_takes_the_documented_flops(schedule, dtype, aspect, expected):
    steps, backend = tuple(reference.SCHEDULES[schedule][1]), TensorCores()
    iterate(backend, torch.randn(1, 16, 16 * aspect), steps, dtype)
    assert backend.flops == newton_schulz.flops(16, 16 * aspect, dtype, steps) == expected * 16**3


def test_the_cpu_skips_most_of_the_upper_triangle():
    left, out = torch.randn(1, 768, 32), torch.empty(1, 768, 768)
    with FlopCounterMode(display=False) as counter:
        for launch in blas.bind(Product(left, left.mT, out, symmetric=True)):
            launch()
    assert counter.get_total_flops() == 9 / 16 * 2 * 768 * 768 * 32


def test_a_lowered_matmul_precision_does_not_reach_the_iteration():
    seen = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if "baddbmm" in str(operation):
                seen.add(torch.backends.mkldnn.matmul.fp32_precision)
            return operation(*args, **(kwargs or {}))

    param = nn.Parameter(torch.ones(4, 8))
    param.grad = torch.ones(4, 8)
    torch.set_float32_matmul_precision("medium")
    try:
        with Watch():
            Muon([param]).step()
        assert torch.backends.mkldnn.matmul.fp32_precision == "bf16"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == {"ieee"}


@pytest.mark.parametrize("allowed", [True, False, (False, False)])
def test_cublas_sums_in_float32_and_the_users_settings_come_back(allowed):
    settings = torch.backends.cuda.matmul
    reductions = [f"allow_{dtype}_reduced_precision_reduction" for dtype in ("fp16", "bf16")]
    flags = [*reductions, "allow_fp16_accumulation"]

    def read():
        return [getattr(settings, name) for name in (*flags, *(f"{name}_split_k" for name in reductions))]

    original = read()
    try:
        for name in flags:
            setattr(settings, name, allowed if name in reductions else allowed is True)
        before = read()
        with blas.full_precision(torch.device("cuda")):
            assert read()[:3] == [False] * 3
        assert read() == before
    finally:
        for name, value in zip(flags, original):
            setattr(settings, name, value)
