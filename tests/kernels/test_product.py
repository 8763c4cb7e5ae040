import math

import pytest
import torch

from tests.support.reference import exact
from tests.support.targets import TARGETS
from tests.support.tensors import Fenced


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((3, 16, 16, 16), torch.float16),
        ((2, 80, 48, 144), torch.float16),
        ((2, 80, 48, 144), torch.bfloat16),
        ((2, 80, 48, 144), torch.float32),
        ((1, 592, 16, 528), torch.float32),  # past one band of tiles, and several panels on the CPU
        ((1, 656, 80, 528), torch.float16),  # the large tiles, with ragged edges
    ],
)
@pytest.mark.parametrize("form", ["plain", "left transposed", "right transposed", "symmetric"])
def test_a_product_is_exact_but_for_its_rounding(target, shape, dtype, form):
    count, height, depth, width = shape

    def batch(rows, columns, values=None):
        values = torch.randn(count, rows, columns) if values is None else values
        return Fenced(values.to(dtype), "contiguous", target.device)

    left = batch(depth, height).tensor.mT if form == "left transposed" else batch(height, depth).tensor
    right = batch(width, depth).tensor.mT if form == "right transposed" else batch(depth, width).tensor
    addend = batch(height, width).tensor
    if form == "symmetric":
        square = torch.randn(count, height, height)
        right, addend, width = left.mT, batch(height, height, square + square.mT).tensor, height

    for given, beta in [(addend, -2.0), (None, 0.0)]:
        out = batch(height, width, torch.full(addend.shape, math.nan))
        target.kernels().product(
            left, right, out.tensor, alpha=0.5, addend=given, beta=beta, symmetric=form == "symmetric"
        )
        expected = 0.5 * exact(left) @ exact(right) + beta * exact(addend)
        terms = 0.5 * exact(left).abs() @ exact(right).abs() + abs(beta) * exact(addend).abs()
        # Some BLAS paths round the product before adding the addend. Sums are in float32.
        roundings = max(torch.finfo(dtype).eps, 8 * torch.finfo(torch.float32).eps)
        assert ((exact(out.tensor) - expected).abs() <= roundings * terms).all()
        out.assert_intact()


@pytest.mark.parametrize("target", [target for target in TARGETS if target.backend == "triton"], ids=str)
@pytest.mark.parametrize("side", [48, 144])
def test_a_symmetric_product_is_its_lower_half_mirrored(target, side):
    """Newton-Schulz's factors commute only up to rounding, but their product must be symmetric to the bit."""
    left, right = torch.randint(-3, 4, (2, 1, side, side)).to(target.device, torch.float16)
    out = torch.empty_like(left)
    target.kernels().product(left, right, out, symmetric=True)
    lower = (exact(left) @ exact(right)).tril()
    assert torch.equal(exact(out), lower + lower.tril(-1).mT)
