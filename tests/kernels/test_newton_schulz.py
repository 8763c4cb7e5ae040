import functools
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from fused_optim import Muon
from fused_optim_kernels import newton_schulz
from fused_optim_kernels.interface import matrix_scale
from tests.support import reference
from tests.support.reference import relative_error
from tests.support.spectra import SPECTRA, matrix_with, orthogonalized
from tests.support.targets import CPU


@functools.cache
def torchs_error(spectrum):
    matrix = matrix_with(spectrum)
    return relative_error(orthogonalized(torch.optim.Muon, matrix), reference.newton_schulz(matrix))


@pytest.mark.parametrize("spectrum", SPECTRA)
def test_the_error_is_at_most_half_of_torchs(target, spectrum):
    matrix = matrix_with(spectrum)
    result = orthogonalized(Muon, matrix.to(target.device), backend=target.backend)
    assert relative_error(result, reference.newton_schulz(matrix)) <= torchs_error(spectrum) / 2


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


def rounding_backend(flops=None):
    """Multiplies in float32 and rounds each result, as tensor cores do, fast enough for large matrices."""

    def product(left, right, out, *, alpha=1.0, addend=None, beta=0.0, symmetric=False):
        result = alpha * (left.float() @ right.float()) + (0 if addend is None else beta * addend.float())
        out.copy_(result.tril() + result.tril(-1).mT if symmetric else result)
        if flops is not None:
            flops.append((1 if symmetric else 2) * out.numel() * left.shape[2])

    return SimpleNamespace(product=product)


def iterate(matrix, steps, dtype, backend):
    workspace = torch.empty(newton_schulz.workspace_bytes(*matrix.shape, dtype), dtype=torch.uint8)
    buffers = newton_schulz.carve(workspace, 1, *matrix.shape, dtype)
    buffers[0][0] = matrix / matrix.norm() * matrix_scale(dtype)
    return newton_schulz.orthogonalize(buffers, steps, backend)[0].double() / matrix_scale(dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("steps", [[reference.JORDAN] * 12, reference.POLAR_EXPRESS[:12]])
@pytest.mark.parametrize("spectrum", [*SPECTRA, "rank 1"])
def test_the_gram_form_never_overshoots(dtype, steps, spectrum):
    matrix = matrix_with(spectrum, 128, 512)
    for count in (3, 5, 8, 12):
        largest = torch.linalg.matrix_norm(iterate(matrix, steps[:count], dtype, rounding_backend()), 2)
        # The most that these steps make of any singular value in [0, 1].
        values = torch.logspace(-8, 0, 100_000, dtype=torch.float64)
        for a, b, c in steps[:count]:
            values = a * values + b * values**3 + c * values**5
        assert largest < 1.05 * values.max()


def test_float16_stays_exact_when_most_entries_are_tiny():
    # One dominant entry leaves the rest near 1e-6 of the norm, where unscaled float16 has four bits.
    matrix = 1e-6 * torch.randn(64, 4096)
    matrix[0, 0] = 1
    steps = [reference.JORDAN] * 5
    result = iterate(matrix, steps, torch.float16, rounding_backend())
    assert relative_error(result[1:], reference.newton_schulz(matrix, steps)[1:]) < 0.002


@pytest.mark.parametrize(
    ("dtype", "aspect", "expected"),
    [(torch.float16, 1, 20), (torch.float16, 4, 38), (torch.float32, 4, 29), (torch.bfloat16, 4, 65)],
)
def test_five_steps_take_the_documented_flops(dtype, aspect, expected):
    flops = []
    iterate(torch.randn(16, 16 * aspect), [reference.JORDAN] * 5, dtype, rounding_backend(flops))
    assert sum(flops) == expected * 16**3
    assert newton_schulz.flops(16, 16 * aspect, dtype, [reference.JORDAN] * 5) == sum(flops)


def test_the_cpu_skips_most_of_the_upper_triangle():
    left, out = torch.randn(1, 768, 32), torch.empty(1, 768, 768)
    with FlopCounterMode(display=False) as counter:
        CPU.kernels().product(left, left.mT, out, symmetric=True)
    assert counter.get_total_flops() == 7 / 12 * 2 * 768 * 768 * 32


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
