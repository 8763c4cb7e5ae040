"""Turns a batch of normalised momenta into updates, by Newton-Schulz or by a user's function."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from fused_optim_kernels import newton_schulz
from fused_optim_kernels.interface import Backend, Iteration
from fused_optim_kernels.restarts import Polynomial
from fused_optim_kernels.table import matrix_scale

from ..common.param_groups import first_of
from ..tensors.memory import is_plain
from ..tuning.tuner import Tuner
from .ns_coefficients import bounded_in

BoundBatch = tuple[Tensor, Iteration]


class BatchKind(NamedTuple):
    """A BatchKind is what matrices must share to be in one batch. The sizes include a slot's padding."""

    rows: int
    columns: int
    dtype: torch.dtype
    transform: "MatrixTransform"


@dataclass(frozen=True)
class MatrixTransform:
    """This is a function of whole matrices, run on batches in the workspace. Ranks compare its `repr`.

    Its input and its result are stored times `matrix_scale`. The defaults here suit torch operations.
    """

    # Whether transposing or permuting a matrix does the same to the result. If not, a slot is (out, in).
    is_equivariant: ClassVar[bool] = False

    def default_dtype(self, backend: Backend) -> torch.dtype:
        return torch.float32

    def alignment(self, backend: Backend) -> int:
        """Returns the multiple to which a slot's rows and columns are padded with zeros."""
        return 1

    def in_dtype(self, dtype: torch.dtype) -> "MatrixTransform":
        """Returns the transform that runs in this dtype. Raises a `ValueError` if none can."""
        return self

    def workspace_bytes(self, kind: BatchKind) -> int:
        """Returns the workspace that one matrix needs."""
        return 2 * kind.rows * kind.columns * kind.dtype.itemsize

    def flops(self, kind: BatchKind) -> int:
        """Returns the cost of one matrix, up to a factor. Ranks share out the matrices by it."""
        return kind.rows * kind.columns * min(kind.rows, kind.columns)

    def bind(self, kind: BatchKind, names: Sequence[str], workspace: Tensor, tuner: Tuner) -> BoundBatch:
        """Returns a slot for each of `names`, and their iteration. It runs before anything is changed."""
        raise NotImplementedError


@dataclass(frozen=True)
class NewtonSchulz(MatrixTransform):
    """This is the backend's Newton-Schulz iteration, with a polynomial for each step."""

    is_equivariant = True

    steps: tuple[Polynomial, ...]

    def default_dtype(self, backend: Backend) -> torch.dtype:
        return backend.matrix_dtype

    def alignment(self, backend: Backend) -> int:
        return backend.matrix_alignment

    def in_dtype(self, dtype: torch.dtype) -> MatrixTransform:
        return NewtonSchulz(bounded_in(dtype, self.steps))

    def workspace_bytes(self, kind: BatchKind) -> int:
        return newton_schulz.workspace_bytes(*kind[:3])

    def flops(self, kind: BatchKind) -> int:
        return newton_schulz.flops(*kind[:3], self.steps)

    def bind(self, kind: BatchKind, names: Sequence[str], workspace: Tensor, tuner: Tuner) -> BoundBatch:
        buffers = newton_schulz.carve(workspace, len(names), *kind[:3])
        return buffers[0], tuner.iteration(buffers, self.steps)


@dataclass(frozen=True)
class UserTransform(MatrixTransform):
    """This wraps `orthogonalize_fn`, which gets each matrix as (fan-out, fan-in), unpadded and unscaled."""

    name: str  # unlike a function's `repr`, the same in every process
    function: Callable[[Tensor], Tensor] = field(compare=False)  # which may not be hashable
    identity: int

    def __repr__(self) -> str:
        return f"orthogonalize_fn={self.name}"

    @classmethod
    def of(cls, function: Callable[[Tensor], Tensor]) -> "UserTransform":
        named = function.func if isinstance(function, partial) else function
        return cls(getattr(named, "__name__", type(named).__name__), function, id(function))

    def bind(self, kind: BatchKind, names: Sequence[str], workspace: Tensor, tuner: Tuner) -> BoundBatch:
        memory = workspace[: len(names) * self.workspace_bytes(kind)].view(kind.dtype)
        slots, results = memory.view(2, len(names), kind.rows, kind.columns)
        scale, label = matrix_scale(kind.dtype), first_of(list(dict.fromkeys(names)))

        def call(consequence: str) -> None:
            batch = slots.view_as(slots)  # which the function may transpose in place
            given = f"{label}: orthogonalize_fn was given {_show(slots)}"
            try:
                with torch.autocast(slots.device.type, enabled=False):
                    found = self.function(batch if scale == 1 else batch.div_(scale))
            except Exception as error:
                raise RuntimeError(
                    f"{given}, and {self.name} raised {type(error).__name__}: {error} {consequence}"
                ) from error
            if _show(found) != _show(slots):
                raise RuntimeError(
                    f"{given}, and must return a tensor of the same shape, dtype and device, but {self.name} "
                    f"returned {_show(found)}. " + consequence
                )
            torch.mul(found.detach(), scale, out=results)

        # Trials, so that a wrong function is found now, and not between two batches' updates.
        slots.normal_(std=scale / math.sqrt(slots[0].numel()), generator=torch.Generator(slots.device))
        call("No weight was changed.")
        if not results.isfinite().all():
            raise RuntimeError(f"{label}: orthogonalize_fn returned an Inf or NaN for a random matrix.")
        slots.zero_()
        call(
            "The input was a batch of zeros, which a skipped step passes to the function. No weight was "
            "changed."
        )
        harm = (
            "The function passed its earlier trial calls, so this step has already changed the momentum, and "
            "may have changed other weights."
        )
        return slots, Iteration(partial(call, harm), results)


def _show(value: Any) -> str:
    if isinstance(value, Tensor) and value.layout != torch.strided:
        return f"a {value.layout} tensor"
    if not is_plain(value):
        return f"a {type(value).__name__}"
    return f"a {value.dtype} tensor of shape {tuple(value.shape)} on {value.device}"
