"""Batched Newton-Schulz orthogonalisation.

With X wide, one step with coefficients (a, b, c) is R = XXᵀ, Z = bR + cR², X ← (aI + Z)X. Every
square product in it is symmetric, which halves its cost.

The Gram form (from Dao-AILab's gram-newton-schulz) runs several steps without touching X: it keeps
Q, the product of the factors (aI + Z), and carries R forward as (aI + Z)R(aI + Z). Rounding gives R
small negative eigenvalues that grow with each step, so a run is cut short and restarts from X ← QX.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .interface import Backend, matrix_scale

Step = tuple[float, float, float]


def _longest_runs(rows: int, columns: int, dtype: torch.dtype) -> tuple[int, int]:
    """How many steps the first run and each later one may take. A run of one is the plain form."""
    # Square matrices gain no FLOPs from the Gram form, and in bfloat16 it overshoots.
    if rows == columns or dtype == torch.bfloat16:
        return 1, 1
    return (2, 3) if dtype == torch.float16 else (5, 5)


def _square_buffers(rows: int, columns: int, dtype: torch.dtype) -> int:
    return 2 if _longest_runs(rows, columns, dtype) == (1, 1) else 4


def workspace_bytes(rows: int, columns: int, dtype: torch.dtype) -> int:
    """What each matrix of a batch needs."""
    squares = _square_buffers(rows, columns, dtype) * min(rows, columns) ** 2
    return (2 * rows * columns + squares) * dtype.itemsize


def flops(rows: int, columns: int, dtype: torch.dtype, steps: Sequence[Step]) -> int:
    """For one matrix, counting half of each symmetric product."""
    first, later = _longest_runs(rows, columns, dtype)
    runs = 1 + -(-max(0, len(steps) - first) // later) if steps else 0
    side = min(rows, columns)
    return 3 * runs * side * rows * columns + (4 * len(steps) - 3 * runs) * side**3


def carve(workspace: Tensor, count: int, rows: int, columns: int, dtype: torch.dtype) -> list[Tensor]:
    """Divides raw bytes into the buffers of `orthogonalize`. The input goes into the first."""
    side = min(rows, columns)
    shapes = [(rows, columns)] * 2 + [(side, side)] * _square_buffers(rows, columns, dtype)
    memory = workspace[: count * workspace_bytes(rows, columns, dtype)].view(dtype)
    pieces = memory.split([count * height * width for height, width in shapes])
    return [piece.view(count, *shape) for piece, shape in zip(pieces, shapes)]


def orthogonalize(buffers: Sequence[Tensor], steps: Sequence[Step], backend: Backend) -> Tensor:
    """Iterates on `buffers[0]`, and returns the buffer that holds the result.

    The input has spectral norm at most 1. It and the result are stored times `matrix_scale`.
    """
    x, next_x, r, *squares = buffers
    _, rows, columns = x.shape
    tall = rows > columns  # multiplied from the right, rather than transposed in memory
    length, later_length = _longest_runs(rows, columns, x.dtype)
    while steps:
        run, steps, length = steps[:length], steps[length:], later_length
        left, right = (x.mT, x) if tall else (x, x.mT)
        backend.product(left, right, r, alpha=1 / matrix_scale(x.dtype), symmetric=True)
        factor, a = _run_factor(r, squares, run, backend)
        left, right = (x, factor) if tall else (factor, x)
        backend.product(left, right, next_x, addend=x if a else None, beta=a)
        x, next_x = next_x, x
    return x


def _run_factor(
    r: Tensor, squares: Sequence[Tensor], run: Sequence[Step], backend: Backend
) -> tuple[Tensor, float]:
    """Returns (F, a) such that the run takes X to FX + aX. R is scaled as X is; Z and Q are not."""
    scale = matrix_scale(r.dtype)
    z = squares[0]

    def polynomial(b: float, c: float) -> None:
        backend.product(r, r, z, alpha=c / scale**2, addend=r, beta=b / scale, symmetric=True)

    def times_factor(matrix: Tensor, a: float, out: Tensor) -> None:
        # aI stays out of Z: rounding their sum would lose Z's small entries.
        backend.product(matrix, z, out, addend=matrix, beta=a, symmetric=True)

    a, b, c = run[0]
    polynomial(b, c)
    if len(run) == 1:
        return z, a
    _, q, spare = squares
    q.copy_(z).diagonal(dim1=1, dim2=2).add_(a)
    for next_a, b, c in run[1:]:
        times_factor(r, a, out=spare)
        times_factor(spare, a, out=r)
        a = next_a
        polynomial(b, c)
        times_factor(q, a, out=spare)
        q, spare = spare, q
    return q, 0.0
