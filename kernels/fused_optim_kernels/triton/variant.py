"""What the elementwise kernel is specialised on."""

import functools
from typing import NamedTuple

import torch

from ..interface import Pass, matrix_scale
from ..table import Operand, code_of
from .floats import STORED_AS


class Format(NamedTuple):
    """In values that Triton can serialise. Each tuple has an item for each operand."""

    stored: tuple[str, ...]
    used: tuple[bool, ...]
    alignments: tuple[int, ...]
    codes: tuple[tuple[int, ...], ...]
    real: str
    coded: bool
    stochastic: bool
    matrix_scale: float


_WEIGHTS = {Operand.PARAM, Operand.MASTER}
_USED = {
    Pass.SUM_SQUARES: {Operand.GRAD},
    Pass.ADAMW: {*_WEIGHTS, Operand.GRAD, Operand.FIRST, Operand.SECOND, Operand.PEAK},
    Pass.MOMENTUM: {Operand.GRAD, Operand.FIRST},
    Pass.AVERAGE: {Operand.GRAD, Operand.FIRST},
    Pass.PACK: {Operand.GRAD, Operand.FIRST, Operand.MATRIX},
    Pass.APPLY: {*_WEIGHTS, Operand.MATRIX},
}


@functools.cache
def format_of(
    kind: Pass, dtypes: tuple[tuple[Operand, torch.dtype], ...], real: torch.dtype, stochastic: bool
) -> Format:
    used = {operand: dtype for operand, dtype in dtypes if operand in _USED[kind]}
    stored = [used.get(operand, torch.float32) for operand in Operand]
    # Each thread takes as many elements of every operand as fill 16 bytes of the widest.
    # With more of a narrower one, Triton would shuffle them through shared memory.
    lanes = 16 // max(dtype.itemsize for dtype in used.values())
    return Format(
        stored=tuple(STORED_AS[dtype] for dtype in stored),
        used=tuple(operand in used for operand in Operand),
        alignments=tuple(lanes * dtype.itemsize for dtype in stored),
        codes=tuple(tuple(map(int, code_of(operand, used))) for operand in Operand),
        real=STORED_AS[real],
        coded=torch.int8 in stored,
        stochastic=stochastic and stored[Operand.PARAM].itemsize == 2,
        matrix_scale=matrix_scale(stored[Operand.MATRIX]),
    )
