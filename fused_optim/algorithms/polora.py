"""PoLoRA (github.com/nikhilgsh/polora) steps the two factors of a LoRA pair, whose layer adds BA, together.

With Bᵀ in the place of B, both are r×n and follow one formula. For a factor F with gradient G, where a prime
marks the other factor's:

N = Muon's (Nesterov) momentum
S = diag(s/max s + δ)                            s has a running mean square for each of the n lines
R = (F S Fᵀ + δ·λmax)^−½
D = R′ · polar(R′ N S^−½) · S^−½
F ← F − lr/(‖F‖₂ + ‖F′‖₂) · D/‖D‖₂
s ← 0.99·s + 0.01·(column sums of (R′G)²)/r

So lr bounds the spectral norm of the change in BA. planning/pairs.py brings the factors here in batches.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fused_optim_kernels.eager.product import full_precision
from fused_optim_kernels.interface import Backend, Pass
from fused_optim_kernels.small_matrices import inverse_root, largest_eigenvalue, trace
from fused_optim_kernels.table import Formats, Segment

from ..types import Group
from .base import WITHOUT_EPS, Algorithm, GroupScalars, Launches, check_matrix
from .matrix_view import MatrixView
from .muon import MOMENTUM
from .options import named
from .slots import AVERAGE, Axis, Slots, StateSlot
from .tracing import trace as trace_rule

_DAMPING = 1e-4  # δ
_SMALLEST = 1e-12  # of an eigenvalue, and where s starts
_LINE_DECAY = 0.99
_LEAST_SINGULAR_VALUE = 1e-4  # that `polar` brings to 1, as a share of the Frobenius norm

_VIEW = MatrixView(batch_dims=0, transposed=False, split=None, interleaved=False)
LINES = (
    StateSlot("column_mean_square", along=Axis.COLUMNS, view=_VIEW),  # of A
    StateSlot("row_mean_square", along=Axis.ROWS, view=_VIEW),  # of B
)


def _momentum(grad: Tensor, buffer: Tensor, *, momentum: Tensor, nesterov: Tensor) -> tuple[Tensor, Tensor]:
    buffer = momentum * buffer + (1 - momentum) * grad
    return torch.where(nesterov, momentum * buffer + (1 - momentum) * grad, buffer), buffer


MOMENTUM_RULE = trace_rule(_momentum, "PoLoRA", ["buffer"], {"momentum": 0.0, "nesterov": True})
GRADIENT_RULE = trace_rule(lambda grad: grad, "PoLoRA", [], {})


@dataclass(frozen=True)
class PoloraAlgorithm(Algorithm):
    """This names PoLoRA's options and state."""

    NAME = "PoLoRA"
    OPTIONS = (*WITHOUT_EPS, *named("momentum", "nesterov", "hyperball"))
    STATE = (MOMENTUM, *LINES, AVERAGE)
    SAVED_MARK = "momentum"
    RULE = MOMENTUM_RULE

    @classmethod
    def from_options(cls, given: Group) -> tuple[Algorithm, GroupScalars]:
        if given["hyperball"]:
            raise ValueError('hyperball contradicts algorithm="polora". Remove one of them.')
        options = given["momentum"], given["nesterov"]
        return cls(slots=cls.slots_for(given)), GroupScalars.for_rule(given, MOMENTUM_RULE, options)

    @classmethod
    def slots_for(cls, group: Group) -> Slots:
        return cls.STATE[:-1] if group.get("ema_decay") is None else cls.STATE

    @classmethod
    def without_decay(cls, group: Group) -> str | None:
        return 'algorithm="polora"'

    def divide(self, whole: Segment, formats: Formats, backend: Backend) -> Launches:
        return [(Pass.SUM_SQUARES, whole)]

    def check(self, param: Tensor, shape: tuple[int, ...]) -> None:
        check_matrix(
            self.NAME, param, 'Leave this parameter out of the group or rule that sets algorithm="polora".'
        )


class Factors(NamedTuple):
    """These are whole factors of one shape, as (count, r, n). `find_directions` overwrites them all."""

    weights: Tensor
    gradients: Tensor
    momenta: Tensor  # N, and then the update for an lr of 1
    lines: Tensor  # s, as (count, 1, n)
    wide: Tensor  # in float64, on the memory of `gradients` and `momenta`


def _gram(matrices: Tensor) -> Tensor:
    return matrices @ matrices.mT


def find_directions(batches: Sequence[Factors], partners: Tensor) -> Tensor:
    """Leaves each factor's update and its new s in its batch. It returns ‖D‖₂², which shows a NaN.

    All r×r matrices form one batch, in which `partners` has the index of each one's other factor.
    """
    counts, wide, real = (
        [len(batch.weights) for batch in batches],
        batches[0].wide.dtype,
        batches[0].lines.dtype,
    )
    with full_precision(partners.device), torch.autocast(partners.device.type, enabled=False):
        plain, weighted, scales = [], [], []
        for weights, _, _, lines, _ in batches:
            lines.masked_fill_(lines.amax(2, keepdim=True) == 0, _SMALLEST)
            scales.append(lines.div(lines.amax(2, keepdim=True)).add_(_DAMPING).rsqrt_())
            plain.append(_gram(weights))
            weighted.append(_gram(weights.div_(scales[-1])))
        grams = torch.cat(plain + weighted).to(wide)
        squared_norms, largest = largest_eigenvalue(grams).chunk(2)
        grams = grams.chunk(2)[1]
        grams.diagonal(dim1=1, dim2=2).add_(largest.mul(_DAMPING).clamp_(min=_SMALLEST)[:, 0])
        roots = inverse_root(grams, (_DAMPING / grams.shape[1]) ** 0.5 / 2)[partners]
        unit_roots = roots / trace(roots)  # their size does not count in D, and float32 might not hold it

        grams = _whiten(batches, roots.to(real).split(counts), unit_roots.to(real).split(counts), scales)
        polar = inverse_root(grams, _LEAST_SINGULAR_VALUE)
        # The last three factors are 1, except in the directions that hold only rounding errors.
        mixes = (unit_roots @ polar @ polar @ grams @ polar).to(real).split(counts)
        for batch, mix, scale in zip(batches, mixes, scales):
            torch.bmm(mix, batch.weights, out=batch.momenta).mul_(scale)
        squares = largest_eigenvalue(torch.cat([_gram(batch.momenta) for batch in batches]).to(wide))

        norms = squared_norms.sqrt()
        divisors = squares.sqrt().mul_(norms + norms[partners])
        for batch, factor in zip(batches, torch.where(divisors == 0, 0, 1 / divisors).to(real).split(counts)):
            batch.momenta.mul_(factor)
    return squares.flatten()


def _whiten(
    batches: Sequence[Factors],
    roots: Sequence[Tensor],
    unit_roots: Sequence[Tensor],
    scales: Sequence[Tensor],
) -> Tensor:
    """Updates s, leaves R′ N S^−½ in the place of the weights, and returns its Gram matrices."""
    grams = []
    for (spare, gradients, momenta, lines, wide), root, unit_root, scale in zip(
        batches, roots, unit_roots, scales
    ):
        squares = torch.bmm(root, gradients, out=spare).square_().mean(1, keepdim=True)
        lines.lerp_(squares, 1 - _LINE_DECAY)
        # In float32, rounding would hide the singular values below 1e-3, or give them negative squares.
        grams.append(_gram(wide.copy_(torch.bmm(unit_root, momenta, out=spare).mul_(scale))))
    return torch.cat(grams)
