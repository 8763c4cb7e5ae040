import math
from unittest import mock

import pytest
import torch

from fused_optim_kernels import cpu
from fused_optim_kernels.eager import product as blas
from fused_optim_kernels.interface import Product
from tests.support.products import KERNELS, run
from tests.support.reference import exact
from tests.support.tensors import Fenced

CASES = [
    ((3, 16, 16, 16), torch.float16),
    ((2, 80, 48, 144), torch.float16),
    ((2, 80, 48, 144), torch.bfloat16),
    ((2, 80, 48, 144), torch.float32),
    ((1, 592, 16, 528), torch.float32),  # many small tiles, and several panels on the CPU
    ((2, 272, 80, 144), torch.float16),  # several large tiles, with ragged edges
]
TMA_CASES = [((1, 400, 464, 272), torch.bfloat16)]  # several wide tiles, and more turns than any has stages


@pytest.mark.parametrize(
    ("kernel", "shape", "dtype"),
    [
        (kernel, shape, dtype)
        for kernel in KERNELS
        for shape, dtype in CASES + TMA_CASES * kernel.name.startswith("tma")
        if dtype != torch.float32 or kernel.name in ("panels", "blas", "tile64")
    ],
    ids=str,
)
@pytest.mark.parametrize("form", ["plain", "left transposed", "right transposed", "symmetric"])
def test_a_product_is_exact_but_for_its_rounding(kernel, shape, dtype, form):
    count, height, depth, width = shape

    def batch(rows, columns, values=None):
        values = torch.randn(count, rows, columns) if values is None else values
        return Fenced(values.to(dtype), "contiguous", kernel.device)

    left = batch(depth, height).tensor.mT if form == "left transposed" else batch(height, depth).tensor
    right = batch(width, depth).tensor.mT if form == "right transposed" else batch(depth, width).tensor
    addend = batch(height, width).tensor
    if form == "symmetric":
        square = torch.randn(count, height, height)
        right, addend, width = left.mT, batch(height, height, square + square.mT).tensor, height

    for given, beta, gain, shift in [(addend, -2.0, 1.0, 3.0), (None, 0.0, 2.0, 0.0)]:
        out = batch(height, width, torch.full(addend.shape, math.nan))
        expected = 0.5 * exact(left) @ exact(right) + beta * exact(addend)
        terms = 0.5 * exact(left).abs() @ exact(right).abs() + abs(beta) * exact(addend).abs()
        product = Product(left, right, out.tensor, 0.5, given, beta)
        if form == "symmetric":
            product = product._replace(symmetric=True, diagonal_gain=gain, diagonal_shift=shift)
            for matrix in (expected, terms):
                matrix.diagonal(dim1=1, dim2=2).mul_(gain).add_(shift)
        run(kernel, product)
        # Some BLAS paths round the product before adding the addend. Sums are in float32.
        roundings = max(torch.finfo(dtype).eps, 8 * torch.finfo(torch.float32).eps)
        assert ((exact(out.tensor) - expected).abs() <= roundings * terms).all()
        out.assert_intact()


@pytest.mark.parametrize("kernel", [kernel for kernel in KERNELS if kernel.is_triton], ids=str)
@pytest.mark.parametrize("side", [48, 144, 400])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_symmetric_product_is_its_lower_half_mirrored(kernel, side, dtype):
    """Newton-Schulz's factors commute only up to rounding, but their product must be symmetric to the bit."""
    left = torch.randint(-3, 4, (1, side, 48)).to(kernel.device, dtype)
    right = torch.randint(-3, 4, (1, 48, side)).to(kernel.device, dtype)
    out = left.new_empty(1, side, side)
    run(kernel, Product(left, right, out, symmetric=True))
    lower = exact((exact(left) @ exact(right)).to(dtype)).tril()
    assert torch.equal(exact(out), lower + lower.tril(-1).mT)


@pytest.mark.parametrize("kernel", [k for k in KERNELS if k.is_triton and k.name != "blas"], ids=str)
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_each_matrix_has_its_own_gain(kernel, symmetric, dtype):
    left = torch.randint(-2, 3, (3, 144, 16)).to(kernel.device, dtype)
    addend, gains = left @ left.mT, torch.tensor([0.5, 1.0, 0.125], device=kernel.device)
    out, shift = torch.empty_like(addend), 4.0 * symmetric
    run(kernel, Product(left, left.mT, out, 1.0, addend, 2.0, symmetric, 1.0, shift, gains))
    assert torch.equal(exact(out), (3 * exact(addend) + shift * torch.eye(144)) * exact(gains)[:, None, None])


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((64, 4096), []),
        ((256, 512), ["tma", "tma-persistent"]),
        ((3072, 768), ["tma", "tma-persistent", "tma-deep"]),
        ((1152, 1152), ["tma", "tma-persistent"]),  # half of its last wide tiles would be padding
        ((1024, 4096), ["tma", "tma-wide-persistent", "tma-wide", "tma-persistent", "tma-deep"]),
        ((4096, 14336), ["tma", "tma-wide-persistent", "tma-wide"]),
    ],
    ids=str,
)
@pytest.mark.parametrize("capability", [80, 90, 100, 120])
@pytest.mark.interpreter
def test_a_tma_configuration_is_offered_only_where_it_could_win(shape, expected, capability):
    methods = pytest.importorskip("fused_optim_kernels.triton.methods")
    with mock.patch.object(methods, "target_of", return_value=methods.Target("cuda", capability, 32)):
        offered = methods.methods(torch.empty(0, *shape, dtype=torch.float16))
    names = dict.fromkeys(method.symmetric for method in offered if method.symmetric.startswith("tma"))
    assert list(names) == (expected if capability in (90, 100) else [])


@pytest.mark.parametrize("side", [384, 385, 401, 639, 1025])
def test_a_product_in_panels_is_symmetric_to_the_bit(side):
    left, right, out = torch.randn(2, side, 8), torch.randn(2, 8, side), torch.empty(2, side, side)
    for launch in blas.bind(Product(left, right, out, symmetric=True)):
        launch()
    assert torch.equal(out, out.mT)
    torch.testing.assert_close(out.diagonal(dim1=1, dim2=2), (left @ right).diagonal(dim1=1, dim2=2))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_the_cpus_mirror_copies_the_lower_half_and_nothing_else(dtype):
    for side in (1, 3, 4, 31, 32, 33, 66, 387):
        matrix = Fenced(torch.randn(side, side).to(dtype), "contiguous", "cpu")
        lower = matrix.tensor.tril()
        for launch in cpu.mirror(matrix.tensor, 96):
            launch()
        assert torch.equal(matrix.tensor, lower + lower.tril(-1).T)
        matrix.assert_intact()


@pytest.fixture
def precisions():
    """Puts torch's float32 precisions back as a new process has them."""
    yield
    for settings in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
        with torch.backends.__allow_nonbracketed_mutation():
            settings.fp32_precision = "none"


@pytest.mark.usefixtures("precisions")
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("is_inherited", [False, True])
def test_a_float32_precision_is_overridden_and_then_is_inherited_or_not_as_before(device, is_inherited):
    matmul = (torch.backends.cuda if device == "cuda" else torch.backends.mkldnn).matmul
    with torch.backends.__allow_nonbracketed_mutation():  # torch's own test helpers freeze these settings
        (torch.backends if is_inherited else matmul).fp32_precision = "tf32"
        with blas.full_precision(torch.device(device)):
            assert matmul.fp32_precision == "ieee"
        assert matmul.fp32_precision == "tf32"
        torch.backends.fp32_precision = "ieee"
    assert matmul.fp32_precision == ("ieee" if is_inherited else "tf32")
