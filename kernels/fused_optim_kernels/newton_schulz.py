"""Runs batched Newton-Schulz orthogonalisation as a list of matrix products.

With X wide, one step with coefficients (a, b, c) is R = XXᵀ, Z = bR + cR², X ← (aI + Z)X. Every
square product in it is symmetric, which halves its cost.

The Gram form (from Dao-AILab's gram-newton-schulz) runs several steps without touching X: it keeps
Q, the product of the factors (aI + Z), and carries R forward as (aI + Z)R(aI + Z). Rounding gives R
small negative eigenvalues that grow with each step, so a run is cut short and restarts from X ← QX.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from . import restarts
from .interface import Iteration, Launch, Product
from .restarts import Polynomial, Run
from .table import matrix_scale

SMALLEST_RESCALE = 0.01
"""A schedule of degree 9 first divides X by √‖XXᵀ‖, which bounds its spectral norm, or by this if larger."""


def is_degree_9(steps: Sequence[Polynomial]) -> bool:
    return any(len(step) == 5 for step in steps)


def _has_gram_form(rows: int, columns: int, dtype: torch.dtype) -> bool:
    # Square matrices gain no FLOPs from it, and in bfloat16 even two steps overshoot.
    return rows != columns and dtype != torch.bfloat16


def forms(batch: Tensor) -> tuple[str, ...]:
    """Returns the forms of the iteration that suit this batch, with the fewest FLOPs first."""
    return ("gram", "plain") if _has_gram_form(batch.shape[1], batch.shape[2], batch.dtype) else ("plain",)


def runs_of(
    steps: tuple[Polynomial, ...], rows: int, columns: int, dtype: torch.dtype, form: str = "gram"
) -> tuple[Run, ...]:
    """Divides the steps into the runs between restarts. A run of one step is the plain form."""
    if form == "plain" or not _has_gram_form(rows, columns, dtype):
        return tuple(zip(steps))
    # A nearly square matrix has tiny singular values, which a long run blurs. And its restarts are cheap.
    is_blurred = dtype == torch.float16 and max(rows, columns) <= 1.5 * min(rows, columns)
    return restarts.longest_runs(steps, torch.finfo(dtype).eps, 2 if is_blurred else math.inf)


def _square_buffers(rows: int, columns: int, dtype: torch.dtype) -> int:
    return 4 if _has_gram_form(rows, columns, dtype) else 2


def workspace_bytes(rows: int, columns: int, dtype: torch.dtype) -> int:
    """Returns the workspace that each matrix of a batch needs, in any form."""
    squares = _square_buffers(rows, columns, dtype) * min(rows, columns) ** 2
    return (2 * rows * columns + squares) * dtype.itemsize


def flops(rows: int, columns: int, dtype: torch.dtype, steps: tuple[Polynomial, ...]) -> int:
    """Returns the FLOPs of one matrix in its cheapest form, counting half of each symmetric product."""
    side, squares = min(rows, columns), 0
    runs = runs_of(steps, rows, columns, dtype)
    for run in runs:
        squares += 4 * len(run) - 3 + (2 * len(run) - 1) * is_degree_9(run)
    return 3 * len(runs) * side * rows * columns + squares * side**3


def carve(workspace: Tensor, count: int, rows: int, columns: int, dtype: torch.dtype) -> list[Tensor]:
    """Divides raw bytes into the buffers of an iteration. The input goes into the first."""
    side = min(rows, columns)
    shapes = [(rows, columns)] * 2 + [(side, side)] * _square_buffers(rows, columns, dtype)
    memory = workspace[: count * workspace_bytes(rows, columns, dtype)].view(dtype)
    pieces = memory.split([count * height * width for height, width in shapes])
    return [piece.view(count, *shape) for piece, shape in zip(pieces, shapes)]


def bind(
    buffers: Sequence[Tensor],
    steps: tuple[Polynomial, ...],
    form: str,
    bind_product: Callable[[Product], Sequence[Launch]],
    context: Callable[[torch.device], AbstractContextManager[object]],
    gains: Tensor | None = None,
) -> Iteration:
    """Does all the host's work that need not be repeated. The launches then run inside `context`.

    With `gains`, the input counts as multiplied by their second row. The first has their squares.
    """
    x, next_x, r, *squares = buffers
    device, launches = x.device, list[Launch]()
    for index, run in enumerate(runs_of(steps, x.shape[1], x.shape[2], x.dtype, form)):
        squared, gain = (None, None) if index or gains is None else gains
        launches += bind_product(_gram_matrix(x, r, run)._replace(gains=squared))
        if index == 0 and is_degree_9(steps):
            launches.append(_rescaling(x, r))
        for item in _run(run, x, next_x, r, squares, gain):
            launches += bind_product(item) if isinstance(item, Product) else [item]
        x, next_x = next_x, x

    def run_all() -> None:
        with context(device):
            for launch in launches:
                launch()

    return Iteration(run_all, x)


def shrinkage(run: Run, eps: float) -> float:
    """Returns the share by which R's entries off the diagonal are shrunk before a long run.

    Rounding errs most where a few rows hold all of X, and those have a large diagonal. One rounding's worth
    of it keeps the small eigenvalues from being underrated, which is what overshoots.
    """
    return eps / 2 if len(run) > 2 else 0.0


def _gram_matrix(x: Tensor, r: Tensor, run: Run) -> Product:
    left, right = (x.mT, x) if x.shape[1] > x.shape[2] else (x, x.mT)
    share = shrinkage(run, torch.finfo(x.dtype).eps) if x.dtype == torch.float16 else 0.0
    alpha = (1 - share) / matrix_scale(x.dtype)
    return Product(left, right, r, alpha, symmetric=True, diagonal_gain=1 / (1 - share))


def _rescaling(x: Tensor, r: Tensor) -> Launch:
    wide = torch.promote_types(x.dtype, torch.float32)
    of_rows, norms = r.new_empty(*r.shape[:2], 1, dtype=wide), r.new_empty(len(r), 1, 1, dtype=wide)

    def rescale() -> None:
        # In two sums, since one long one loses digits that the first step magnifies.
        torch.linalg.vector_norm(r, dim=2, keepdim=True, dtype=wide, out=of_rows)
        torch.linalg.vector_norm(of_rows, dim=1, keepdim=True, out=norms)
        r.div_(norms.div_(matrix_scale(x.dtype)).clamp_(min=SMALLEST_RESCALE**2))
        x.div_(norms.sqrt_())

    return rescale


def _run(
    run: Run, x: Tensor, next_x: Tensor, r: Tensor, squares: Sequence[Tensor], gains: Tensor | None
) -> Iterator[Product | Launch]:
    """Takes X, whose R is given, through a run and into `next_x`. R is scaled as X is; Z and Q are not."""
    polynomial = functools.partial(_polynomial, r=r, scratch=next_x.view(-1)[: r.numel()].view_as(r))
    is_tall = x.shape[1] > x.shape[2]  # multiplied from the right, rather than transposed in memory

    def times(factor: Tensor, a: float, matrix: Tensor, out: Tensor, symmetric: bool) -> Product:
        """Returns (aI + factor)·matrix. Rounding aI into the factor would lose its small entries."""
        left, right = (matrix, factor) if is_tall else (factor, matrix)
        return Product(left, right, out, addend=matrix if a else None, beta=a, symmetric=symmetric)

    z, a = squares[0], run[0][0]
    if len(run) == 1:
        yield from polynomial(run[0], 0.0, z)
        yield times(z, a, x, next_x, symmetric=False)._replace(gains=gains)
        return

    _, q, spare = squares
    if x.dtype == torch.float16:
        yield from polynomial(run[0], a, q)
        factor, a = q, 0.0
    else:  # where sums are no more precise than entries, a large diagonal would cost later products accuracy
        yield from polynomial(run[0], 0.0, z)
        yield functools.partial(Tensor.copy_, q, z)
        yield functools.partial(Tensor.add_, q.diagonal(dim1=1, dim2=2), a)
        factor = z
    for number, step in enumerate(run[1:], 2):
        # Rounded factors commute only nearly. In this order, R follows what Q does to X.
        left, right = (factor, r) if is_tall else (r, factor)
        yield Product(left, right, spare, addend=r if a else None, beta=a, symmetric=True)
        yield times(factor, a, spare, r, symmetric=True)
        factor, a = z, step[0]
        yield from polynomial(step, 0.0, z)
        # A step of degree 9 is too steep for the error of mirroring.
        product = times(z, a, q, spare, symmetric=not is_degree_9(run))
        yield product._replace(gains=gains if number == len(run) else None)
        q, spare = spare, q
    yield times(q, 0.0, x, next_x, symmetric=False)


def _polynomial(step: Polynomial, shift: float, out: Tensor, r: Tensor, scratch: Tensor) -> Iterator[Product]:
    """Sets `out` to the step's Z + shift·I."""
    scale = matrix_scale(r.dtype)
    if len(step) == 3:
        _, b, c = step
        yield Product(r, r, out, c / scale**2, r, b / scale, symmetric=True, diagonal_shift=shift)
        return
    (p, h, v, k), e = restarts.completed_square(step), step[4]
    yield Product(r, r, scratch, 1 / scale, r, p, symmetric=True, diagonal_shift=h * scale)
    yield Product(scratch, scratch, out, e / scale**2, r, v / scale, symmetric=True, diagonal_shift=k + shift)
