"""Newton-Schulz by a chosen method, and low-rank matrices that hunt for its divergence."""

import torch

from fused_optim_kernels import newton_schulz
from fused_optim_kernels.eager import product as blas
from fused_optim_kernels.interface import Method
from fused_optim_kernels.table import matrix_scale


def methods_for(backend, shape, dtype, device="cpu"):
    return backend.methods(torch.empty(0, *shape, dtype=dtype, device=device))


def bind(backend, batch, steps, dtype, method=None):
    """Returns the buffer for the input, and the iteration."""
    size = len(batch) * newton_schulz.workspace_bytes(*batch.shape[1:], dtype)
    workspace = torch.full((size,), 0xFF, dtype=torch.uint8, device=batch.device)  # NaN in every dtype
    buffers = newton_schulz.carve(workspace, *batch.shape, dtype)
    return buffers[0], backend.iteration(buffers, tuple(steps), method or backend.methods(buffers[0])[0])


def iterate(backend, batch, steps, dtype, method=None):
    slots, iteration = bind(backend, batch, steps, dtype, method)
    norms = batch.double().norm(dim=(1, 2), keepdim=True)
    if getattr(backend, "gains", None) is not None:
        norms *= backend.gains[:, None, None]
    slots.copy_(batch.double() / norms * matrix_scale(dtype))
    iteration.run()
    return iteration.result.double().cpu() / matrix_scale(dtype)


class TensorCores:
    """Sums in float32, rounds each result once and mirrors it, as the Triton products do, but quickly."""

    def __init__(self, mirrors=True, gains=None):
        """With `gains`, one for each matrix, it takes its input as a GPU packs it: divided by those."""
        self.flops, self._mirrors, self.gains = 0, mirrors, gains

    def methods(self, batch):
        return [Method(form) for form in newton_schulz.forms(batch)]

    def iteration(self, buffers, steps, method):
        def bind_product(product):
            return [lambda: self._run(*product)]

        gains = None if self.gains is None else torch.stack([self.gains.square(), self.gains])
        return newton_schulz.bind(buffers, steps, method.form, bind_product, blas.full_precision, gains)

    def _run(self, left, right, out, alpha, addend, beta, symmetric, gain, shift, gains):
        result = alpha * (left.float() @ right.float())
        if addend is not None:
            result += beta * addend.float()
        if symmetric:
            result.diagonal(dim1=1, dim2=2).mul_(gain).add_(shift)
        if symmetric and self._mirrors:
            result = torch.where(torch.ones(out.shape[1:], dtype=torch.bool).tril(), result, result.mT)
        out.copy_(result if gains is None else result * gains[:, None, None])
        self.flops += (1 if symmetric else 2) * out.numel() * left.shape[2]


def coarse_gains(count, generator):
    """Returns gains as a GPU's packing leaves them: above 1/8, and at most 1."""
    return 8 ** -torch.rand(count, generator=generator)


def low_rank(count, rows, columns, generator):
    """Of rank 1 to 4, with singular values down to 1e-3 of the largest, and often most rows zero.

    Few rows are the hard case: their Gram matrix has large entries, and so large rounding errors.
    """

    def uniform(*shape):
        return torch.rand(count, *shape, generator=generator)

    side, rank = min(rows, columns), min(rows, columns, 4)
    kept = uniform(side, 1) < 1.5 * uniform(1, 1) ** 2
    kept[:, :2] = True
    left = torch.randn(count, side, rank, generator=generator) * kept
    values = 10 ** (-3 * uniform(1, rank) ** 2) * (uniform(1, rank) < 0.6)
    values[..., 0] = 1
    wide = left * values @ torch.randn(count, rank, max(rows, columns), generator=generator)
    return wide if rows <= columns else wide.mT.contiguous()


def largest_singular_value(batch):
    """Infinity if an entry is not finite."""
    if not batch.isfinite().all():
        return torch.inf
    wide = batch if batch.shape[1] <= batch.shape[2] else batch.mT
    return torch.linalg.eigvalsh(wide @ wide.mT).max().sqrt().item()


def random_schedule(count, random):
    """Stable steps, each of which rises, dips and rises again over all that the one before can give."""
    steps, top = [], 1.0
    while len(steps) < count:
        peak, dip = (random.uniform(0.35, 0.6) * top) ** 2, (random.uniform(0.78, 0.98) * top) ** 2
        a, b, c = peak * dip, -(peak + dip) / 3, 1 / 5  # the slope is (x² − peak)(x² − dip)
        values = [x * (a + b * x**2 + c * x**4) for x in (peak**0.5, dip**0.5, top)]
        if values[1] > 0 and values[2] < 1.02 * values[0]:
            top = random.uniform(1, 2)
            steps.append(tuple(coefficient * top / max(values) for coefficient in (a, b, c)))
    return tuple(steps)
