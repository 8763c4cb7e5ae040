"""Works out what the elementwise kernel is specialised on."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..int8_formats import Int8Format
from ..interface import OPERANDS_OF, UPDATES_MOMENTS, Pass, guard_limit
from ..line_table import LinePass, operands_of
from ..table import Format, Operand, Operands, Table, Tracking, matrix_scale
from .floats import STORED_AS


class Variant(NamedTuple):
    """A Variant is one compiled form of a kernel, in values Triton can serialise. Tuples go by operand."""

    stored: tuple[str, ...]
    used: tuple[bool, ...]
    alignments: tuple[int, ...]
    int8_formats: tuple[tuple[int, ...], ...]
    real: str
    int8: bool
    stochastic: bool
    matrix_scale: float
    tracks_weights: bool
    tracks_gradient: bool
    guards: bool
    guard_limit: float
    is_coarse: bool  # whether it packs by the scales of coarse.py
    updates_moments: bool


def variant_for(
    kind: Pass | LinePass,
    table: Table,
    operands: Operands,
    *,
    is_coarse: bool = False,
    updates_moments: bool = False,
) -> Variant:
    formats, guards = tuple(table.formats.items()), operands.skips is not None
    modes = operands.stochastic, operands.tracking, guards, is_coarse, updates_moments
    return variant_of(kind, formats, table.compute_dtype, *modes)


def skips_of(operands: Operands) -> Tensor:
    """Returns the kernel's `skips`. A variant without the guard takes any float64 tensor, and ignores it."""
    return operands.step_scalars if operands.skips is None else operands.skips


@functools.lru_cache(maxsize=None, typed=True)  # the two kinds of pass share their numbers
def variant_of(
    kind: Pass | LinePass,
    formats: tuple[tuple[Operand, Format], ...],
    real: torch.dtype,
    stochastic: bool,
    tracking: Tracking,
    guards: bool,
    is_coarse: bool,
    updates_moments: bool,
) -> Variant:
    if isinstance(kind, LinePass):
        needed, updates_weights = operands_of(kind, dict(formats), updates_moments), kind == LinePass.APPLY
        guards &= updates_weights or updates_moments
    else:
        needed, updates_weights = OPERANDS_OF[kind], Operand.PARAM in OPERANDS_OF[kind]
        updates_moments = kind in UPDATES_MOMENTS
        guards &= kind != Pass.SUM_SQUARES
    if is_coarse:
        needed = needed | {Operand.MATRIX}
    used = {operand: format for operand, format in formats if operand in needed}
    each = [used.get(operand, torch.float32) for operand in Operand]
    stored = [torch.int8 if isinstance(format, Int8Format) else format for format in each]
    # Each thread takes as many elements of every operand as fill 16 bytes of the widest.
    # With more of a narrower one, Triton would shuffle them through shared memory.
    lanes = 16 // max(format.itemsize for format in used.values())
    return Variant(
        stored=tuple(STORED_AS[dtype] for dtype in stored),
        used=tuple(operand in used for operand in Operand),
        alignments=tuple(lanes * dtype.itemsize for dtype in stored),
        int8_formats=tuple(tuple(map(int, one)) if isinstance(one, Int8Format) else (0,) for one in each),
        real=STORED_AS[real],
        int8=torch.int8 in stored,
        stochastic=stochastic and stored[Operand.PARAM].itemsize == 2,
        matrix_scale=matrix_scale(stored[Operand.MATRIX]),
        tracks_weights=bool(tracking) and updates_weights,
        tracks_gradient=tracking == Tracking.EVERYTHING and updates_moments,
        guards=guards,
        guard_limit=guard_limit(real),
        is_coarse=is_coarse,
        updates_moments=updates_moments,
    )
