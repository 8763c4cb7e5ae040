"""These are functions of small positive semidefinite matrices, in batches.

They use only products, since `torch.linalg.eigh` waits for a GPU, and raises on a NaN.
"""

import torch
from torch import Tensor


def trace(matrices: Tensor) -> Tensor:
    """Returns the traces, as (count, 1, 1). They are never zero, so they can divide."""
    sums = matrices.diagonal(dim1=1, dim2=2).sum(1)
    return sums.clamp_(min=torch.finfo(sums.dtype).tiny)[:, None, None]


def largest_eigenvalue(matrices: Tensor) -> Tensor:
    """Returns the eigenvalues' mean, with each weighted by its 4,096th power. That is within 0.1%."""
    power = matrices / trace(matrices)
    for _ in range(4):
        for _ in range(3):
            power = torch.bmm(power, power)
        power = power.div_(trace(power))
    return power.mul_(matrices).sum((1, 2), keepdim=True)


def inverse_root(matrices: Tensor, least: float) -> Tensor:
    """Returns M^−½, for the eigenvalues of at least `least`² times the trace. It magnifies no other more.

    This is the coupled Newton-Schulz iteration, with the scaling of Chen and Chow (2014).
    """
    traces = trace(matrices)
    identity = torch.eye(matrices.shape[1], dtype=matrices.dtype, device=matrices.device).expand_as(matrices)
    shift = 64 * torch.finfo(matrices.dtype).eps  # a negative eigenvalue, from rounding, would diverge
    root, inverse = torch.add(matrices / traces, identity, alpha=shift).div_(1 + 2 * shift), identity
    while least < 1 - 1e-9:
        gain = (3 / (1 + least + least**2)) ** 0.5
        factor = torch.baddbmm(identity, inverse, root, beta=1.5 * gain, alpha=-0.5 * gain**3)
        root, inverse = torch.bmm(root, factor), torch.bmm(factor, inverse)
        least *= 1.5 * gain - 0.5 * gain**3 * least**2
    return torch.where(traces > torch.finfo(traces.dtype).tiny, inverse / traces.sqrt(), inverse * 0)
