"""The options of a Muon group that shape the work, and how they divide a parameter into matrices."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fused_optim_kernels.interface import Backend, Pass
from fused_optim_kernels.restarts import Step
from fused_optim_kernels.table import Operand, Row

from ..common import torch_private
from . import matrix_batches, shape_scale
from .base import Dtypes
from .matrix_batches import MatrixBucket
from .matrix_view import MatrixView

STATE = {"momentum_buffer": Operand.FIRST}


def noise_stream(noise_id: int, number: int) -> int:
    """One of many streams of rounding noise within a parameter."""
    return (noise_id + number * 0x9E3779B1) % 2**32


@dataclass(frozen=True)
class MuonRule:
    view: MatrixView
    steps: tuple[Step, ...]
    ns_dtype: torch.dtype | None
    scale: shape_scale.Scale

    @property
    def state(self) -> dict[str, Operand]:
        return STATE

    def check(self, param: Tensor) -> None:
        if param.ndim < 2 and torch_private.is_flattened_by_fsdp1(param):
            raise ValueError(
                "FSDP1 has flattened it, but Muon needs whole matrices. Use FSDP2 (fully_shard)."
            )
        if param.ndim < 2 or param.is_complex():
            found = f"dtype {param.dtype}" if param.is_complex() else f"shape {tuple(param.shape)}"
            raise ValueError(
                f"Muon updates real matrices, but this parameter has {found}. Put it in a group with "
                "use_muon=False, or pass the whole model, as Muon(model), to have it routed to AdamW. "
                "route=True does that for model.parameters()."
            )
        self.view.check(tuple(param.shape))

    def iteration_dtype(self, param_dtype: torch.dtype, backend: Backend) -> torch.dtype:
        return self.ns_dtype or (torch.float64 if param_dtype == torch.float64 else backend.matrix_dtype)

    def prelude(self, dtypes: Dtypes) -> Pass | None:
        return Pass.AVERAGE if dtypes[Operand.FIRST] == torch.int8 else None

    def rows(self, whole: Row, dtypes: Dtypes, backend: Backend) -> Iterator[tuple[MatrixBucket, Row]]:
        dtype = self.iteration_dtype(dtypes[Operand.PARAM], backend)
        for number, matrix in enumerate(self.view.matrices(whole)):
            bucket, row = matrix_batches.assign(matrix, dtype, self.steps, backend.matrix_alignment)
            gain = self.scale(matrix.fan_out, matrix.fan_in)
            yield bucket, row._replace(gain=gain, noise_id=noise_stream(row.noise_id, number))
