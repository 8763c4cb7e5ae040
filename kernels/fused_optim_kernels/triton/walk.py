"""Runs a whole table in one launch: each program finds its chunk of a segment and walks it."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import Pass, unknown_pass
from ..rule import Rule
from ..table import Norm, Operand, Operands, Table
from . import constants as c
from .floats import store
from .launch import Kernel, compiled, target_of
from .passes import PASSES, raise_flag, rule_coefficients, run_block, segment_constants
from .rules import of_elements
from .variant import Variant, skips_of, variant_for

THREADS = 128
REGISTERS = 168  # three programs fit a multiprocessor, even where all are used
SUM_BLOCK = 512  # chunks
_DENSE_BLOCK = tl.constexpr(1024)  # 16 bytes a thread, even for 16-bit types
_STRIDED_BLOCK = tl.constexpr(256)  # 64-bit offsets for every element must not crowd the registers
_OPERANDS = tl.constexpr(len(Operand))
ALREADY_PACKED = tl.constexpr(-1.0)  # in the place of a coarse scale


@triton.jit
def _address(segment: tl.tensor, addresses: tl.tensor, OPERAND: tl.constexpr) -> tl.tensor:
    return tl.load(addresses + tl.load(segment + c.TENSOR + OPERAND)) + tl.load(
        segment + c.BYTE_OFFSET + OPERAND
    )


@triton.jit
def _scales_origin(
    segment: tl.tensor, addresses: tl.tensor, OPERAND: tl.constexpr, VARIANT: tl.constexpr
) -> tl.tensor:
    """Returns what to add to an 8-bit element's address to get `BLOCK` times its scale's address."""
    if VARIANT.int8 and VARIANT.used[OPERAND]:
        codes = addresses + tl.load(segment + c.TENSOR + OPERAND)
        return tl.load(codes + 1) * c.BLOCK - tl.load(codes)
    else:
        return tl.zeros((), tl.int64)


@triton.jit
def locate(segment: tl.tensor, addresses: tl.tensor, matrices: tl.tensor, VARIANT: tl.constexpr) -> tl.tuple:
    """Returns each operand's first address, and each moment's `_scales_origin`."""
    bases = (
        _address(segment, addresses, c.PARAM),
        _address(segment, addresses, c.GRAD),
        _address(segment, addresses, c.STATE0),
        _address(segment, addresses, c.STATE1),
        _address(segment, addresses, c.STATE2),
        tl.load(segment + c.BYTE_OFFSET + c.MATRIX) + matrices,
        _address(segment, addresses, c.MASTER),
        _address(segment, addresses, c.AVERAGE),
    )
    origins = (
        _scales_origin(segment, addresses, c.STATE0, VARIANT),
        _scales_origin(segment, addresses, c.STATE1, VARIANT),
        _scales_origin(segment, addresses, c.STATE2, VARIANT),
    )
    return bases, origins


@triton.jit
def scale_at(origin: tl.tensor, address: tl.tensor) -> tl.tensor:
    return ((origin + address).to(tl.uint64) // c.BLOCK).to(tl.pointer_type(tl.uint8))


@triton.jit
def _pointer(
    bases: tl.tuple, OPERAND: tl.constexpr, ALIGNED: tl.constexpr, VARIANT: tl.constexpr
) -> tl.tensor:
    pointer = bases[OPERAND].to(tl.pointer_type(tl.dtype(VARIANT.stored[OPERAND])))
    if ALIGNED:
        # The hint only counts here, on the pointer, in the function that made it.
        BYTES: tl.constexpr = VARIANT.alignments[OPERAND]
        pointer = tl.multiple_of(pointer, BYTES)
    return pointer


@triton.jit
def _plus_totals(totals: tl.tuple, sums: tl.tuple, PASS: tl.constexpr, VARIANT: tl.constexpr) -> tl.tuple:
    """Adds up only the sums that the pass keeps, because each reduction has barriers."""
    gradients, updates, weights, directions, guarded = totals
    if PASS == c.SUM_SQUARES or VARIANT.tracks_gradient:
        gradients += tl.sum(sums[0])
    if VARIANT.tracks_weights:
        updates += tl.sum(sums[1])
        weights += tl.sum(sums[2])
    if PASS == c.MOMENTUM_AND_NORM:
        directions += tl.sum(sums[3])
    if VARIANT.guards and VARIANT.updates_moments:
        guarded |= tl.max(sums[4].to(tl.int32))
    return gradients, updates, weights, directions, guarded


@triton.jit
def _walk_dense(
    bases: tl.tuple,
    origins: tl.tuple,
    start: tl.tensor,
    blocks: tl.tensor,
    constants: tl.tuple,
    coefficients: tl.tuple,
    is_sound_matrix: tl.tensor,
    totals: tl.tuple,
    GRAD_ALIGNED: tl.constexpr,
    PASS: tl.constexpr,
    RULE: tl.constexpr,
    VARIANT: tl.constexpr,
) -> tl.tuple:
    """Walks whole blocks of a contiguous segment. A mask would turn vector loads into scalar ones."""
    nothing = tl.zeros((_DENSE_BLOCK,), tl.float64)
    sums = (nothing, nothing, nothing, nothing, tl.zeros((_DENSE_BLOCK,), tl.int1))
    block = 0
    while block < blocks:
        first = start + block * _DENSE_BLOCK
        position = first + tl.arange(0, _DENSE_BLOCK)
        at = (
            _pointer(bases, c.PARAM, True, VARIANT) + position,
            _pointer(bases, c.GRAD, GRAD_ALIGNED, VARIANT) + position,
            _pointer(bases, c.STATE0, True, VARIANT) + position,
            _pointer(bases, c.STATE1, True, VARIANT) + position,
            _pointer(bases, c.STATE2, True, VARIANT) + position,
            _pointer(bases, c.MATRIX, True, VARIANT) + position,
            _pointer(bases, c.MASTER, True, VARIANT) + position,
            _pointer(bases, c.AVERAGE, True, VARIANT) + position,
        )
        numbers = tl.arange(0, _DENSE_BLOCK // c.BLOCK)
        scales = (
            scale_at(origins[0], bases[c.STATE0] + first) + numbers,
            scale_at(origins[1], bases[c.STATE1] + first) + numbers,
            scale_at(origins[2], bases[c.STATE2] + first) + numbers,
        )
        sums = run_block(
            at, scales, position, None, constants, coefficients, is_sound_matrix, sums, PASS, RULE, VARIANT
        )
        block += 1
    return _plus_totals(totals, sums, PASS, VARIANT)


@triton.jit
def _moved(at: tl.tuple, index: tl.tensor, dim: tl.tensor) -> tl.tuple:
    return (
        at[c.PARAM] + index * tl.load(dim + 1 + c.PARAM),
        at[c.GRAD] + index * tl.load(dim + 1 + c.GRAD),
        at[c.STATE0] + index * tl.load(dim + 1 + c.STATE0),
        at[c.STATE1] + index * tl.load(dim + 1 + c.STATE1),
        at[c.STATE2] + index * tl.load(dim + 1 + c.STATE2),
        at[c.MATRIX] + index * tl.load(dim + 1 + c.MATRIX),
        at[c.MASTER] + index * tl.load(dim + 1 + c.MASTER),
        at[c.AVERAGE] + index * tl.load(dim + 1 + c.AVERAGE),
    )


@triton.jit
def _walk_strided(
    bases: tl.tuple,
    origins: tl.tuple,
    dims: tl.tensor,
    ndim: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    constants: tl.tuple,
    coefficients: tl.tuple,
    is_sound_matrix: tl.tensor,
    totals: tl.tuple,
    active: tl.tensor,
    PASS: tl.constexpr,
    RULE: tl.constexpr,
    VARIANT: tl.constexpr,
) -> tl.tuple:
    """Walks elements with any strides and alignment, such as the tail of a contiguous segment."""
    nothing = tl.zeros((_STRIDED_BLOCK,), tl.float64)
    sums = (nothing, nothing, nothing, nothing, tl.zeros((_STRIDED_BLOCK,), tl.int1))
    zeros = tl.zeros((_STRIDED_BLOCK,), tl.int64)
    while start < end:
        position = start + tl.arange(0, _STRIDED_BLOCK)
        at = (
            _pointer(bases, c.PARAM, False, VARIANT) + zeros,
            _pointer(bases, c.GRAD, False, VARIANT) + zeros,
            _pointer(bases, c.STATE0, False, VARIANT) + zeros,
            _pointer(bases, c.STATE1, False, VARIANT) + zeros,
            _pointer(bases, c.STATE2, False, VARIANT) + zeros,
            _pointer(bases, c.MATRIX, False, VARIANT) + zeros,
            _pointer(bases, c.MASTER, False, VARIANT) + zeros,
            _pointer(bases, c.AVERAGE, False, VARIANT) + zeros,
        )
        outer = position
        d = 0
        while d < ndim - 1:
            size = tl.load(dims + d * c.DIM_WORDS)
            quotient = outer // size
            at = _moved(at, outer - quotient * size, dims + d * c.DIM_WORDS)
            outer = quotient
            d += 1
        at = _moved(at, outer, dims + d * c.DIM_WORDS)
        if active:
            scales = (
                scale_at(origins[0], at[c.STATE0].to(tl.int64)),
                scale_at(origins[1], at[c.STATE1].to(tl.int64)),
                scale_at(origins[2], at[c.STATE2].to(tl.int64)),
            )
            sums = run_block(
                at,
                scales,
                position,
                position < end,
                constants,
                coefficients,
                is_sound_matrix,
                sums,
                PASS,
                RULE,
                VARIANT,
            )
        elif PASS == c.PACK:
            # An idle matrix is still multiplied with its batch.
            store(at[c.MATRIX], zeros.to(tl.float32), position < end)
        start += _STRIDED_BLOCK
    return _plus_totals(totals, sums, PASS, VARIANT)


@triton.jit
def store_norm(norm_sums: tl.tensor, NORM: tl.constexpr, total: tl.tensor) -> None:
    tl.store(norm_sums + NORM * tl.num_programs(0).to(tl.int64) + tl.program_id(0), total)


@triton.jit
def _store_norms(norm_sums: tl.tensor, totals: tl.tuple, PASS: tl.constexpr, VARIANT: tl.constexpr) -> None:
    if PASS == c.SUM_SQUARES or VARIANT.tracks_gradient:
        store_norm(norm_sums, c.GRADIENT_NORM, totals[0])
    if VARIANT.tracks_weights:
        store_norm(norm_sums, c.UPDATE_NORM, totals[1])
        store_norm(norm_sums, c.WEIGHT_NORM, totals[2])


@triton.jit
def _report_nonfinite(
    step_scalars: tl.tensor, skips: tl.tensor, totals: tl.tuple, PASS: tl.constexpr, VARIANT: tl.constexpr
) -> None:
    if PASS == c.SUM_SQUARES:
        if totals[0] * 0 != 0:  # NaN or infinite
            raise_flag(step_scalars + c.IS_NONFINITE)
    elif VARIANT.guards and VARIANT.updates_moments:  # noqa: SIM102 - a test at compile time
        if totals[4] != 0:
            raise_flag(step_scalars + c.IS_NONFINITE)
            raise_flag(skips + c.LATEST_SKIP)


@triton.jit(do_not_specialize=["matrices"])
def _run_chunk(
    segments: tl.tensor,
    dims: tl.tensor,
    chunk_segments: tl.tensor,
    addresses: tl.tensor,
    step_scalars: tl.tensor,
    chunk_sums: tl.tensor,
    segment_sums: tl.tensor,
    norm_sums: tl.tensor,
    skips: tl.tensor,
    matrices: tl.int64,
    PASS: tl.constexpr,
    RULE: tl.constexpr,
    VARIANT: tl.constexpr,
    FINGERPRINT: tl.constexpr,
) -> None:
    chunk = tl.program_id(0)
    segment_index = tl.load(chunk_segments + chunk).to(tl.int64)
    segment = segments + segment_index * c.SEGMENT_WORDS
    step_scalars += tl.load(segment + c.PARAM_INDEX) * c.STEP_SCALARS
    if PASS == c.SUM_SQUARES:
        active = tl.load(addresses + tl.load(segment + c.TENSOR + c.GRAD)) != 0
    else:
        active = tl.load(step_scalars + c.ACTIVE) != 0
    if VARIANT.is_coarse and PASS == c.PACK:  # noqa: SIM102 - a test at compile time
        if tl.load(segment_sums + segment_index) == ALREADY_PACKED:
            return
    is_sound_matrix = active
    if VARIANT.guards and (PASS == c.PACK or PASS == c.APPLY):
        is_sound_matrix = tl.load(segment_sums + segment_index) < float("inf")
        if PASS == c.PACK:
            active &= is_sound_matrix
    constants = segment_constants(segment, step_scalars, segment_sums + segment_index, PASS, VARIANT)
    coefficients = rule_coefficients(step_scalars, RULE, VARIANT)
    bases, origins = locate(segment, addresses, matrices, VARIANT)
    start = (chunk - tl.load(segment + c.FIRST_CHUNK)) * c.CHUNK
    end = tl.minimum(start + c.CHUNK, tl.load(segment + c.NUMEL))

    # A GPU trusts an alignment hint, so every one is checked against this step's addresses.
    dense = active & (tl.load(segment + c.DENSE) != 0)
    for operand in tl.static_range(_OPERANDS):
        if operand != c.GRAD and VARIANT.used[operand]:
            dense &= bases[operand] % VARIANT.alignments[operand] == 0
    if VARIANT.int8:  # a matrix of a batch may start inside a block
        dense &= tl.load(segment + c.BYTE_OFFSET + c.STATE0) % c.BLOCK == 0
    blocks = tl.where(dense, (end - start) // _DENSE_BLOCK, 0).to(tl.int32)

    # The tail goes first, so that nothing it needs takes up registers in the main loop.
    zero = tl.zeros((), tl.float64)
    totals = (zero, zero, zero, zero, tl.zeros((), tl.int32))
    tail = start + blocks * _DENSE_BLOCK
    if (tail < end) & (active | (PASS == c.PACK)):
        dims += tl.load(segment + c.FIRST_DIM) * c.DIM_WORDS
        totals = _walk_strided(
            bases,
            origins,
            dims,
            tl.load(segment + c.NDIM),
            tail,
            end,
            constants,
            coefficients,
            is_sound_matrix,
            totals,
            active,
            PASS,
            RULE,
            VARIANT,
        )
    if blocks > 0:
        # FSDP2's gradients are views at odd offsets. The other operands keep their vector loads.
        if bases[c.GRAD] % VARIANT.alignments[c.GRAD] == 0:
            totals = _walk_dense(
                bases,
                origins,
                start,
                blocks,
                constants,
                coefficients,
                is_sound_matrix,
                totals,
                True,
                PASS,
                RULE,
                VARIANT,
            )
        else:
            totals = _walk_dense(
                bases,
                origins,
                start,
                blocks,
                constants,
                coefficients,
                is_sound_matrix,
                totals,
                False,
                PASS,
                RULE,
                VARIANT,
            )
    _store_norms(norm_sums, totals, PASS, VARIANT)
    if PASS == c.MOMENTUM_AND_NORM:
        tl.store(chunk_sums + chunk, totals[3])
    _report_nonfinite(step_scalars, skips, totals, PASS, VARIANT)


@triton.jit
def sum_of_segment(segment: tl.tensor, chunk_sums: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    chunk = tl.load(segment + c.FIRST_CHUNK)
    end = chunk + tl.cdiv(tl.load(segment + c.NUMEL), c.CHUNK)
    sums = tl.zeros((BLOCK,), tl.float64)
    while chunk < end:
        chunks = chunk + tl.arange(0, BLOCK)
        sums += tl.load(chunk_sums + chunks, chunks < end, other=0)
        chunk += BLOCK
    return tl.sum(sums)


@triton.jit
def _sum_segments(
    segments: tl.tensor,
    chunk_sums: tl.tensor,
    segment_sums: tl.tensor,
    BLOCK: tl.constexpr,
    FINGERPRINT: tl.constexpr,
) -> None:
    segment = segments + tl.program_id(0).to(tl.int64) * c.SEGMENT_WORDS
    tl.store(segment_sums + tl.program_id(0), sum_of_segment(segment, chunk_sums, BLOCK))


@functools.cache
def _chunk_kernel(
    kind: Pass, rule: Rule | None, variant: Variant, device: torch.device
) -> tuple[Kernel, tuple[Any, ...]]:
    """Returns the kernel and its constants. Each tensor that it takes is a whole allocation, so aligned."""
    constants = int(kind), rule and of_elements(rule), variant, c.FINGERPRINT
    tensors = (torch.int64, torch.int64, torch.int32, torch.int64, *[torch.float64] * 5)
    warps = THREADS // target_of(device).warp_size
    return compiled(_run_chunk, device, (*tensors, 0, *constants), REGISTERS, num_warps=warps), constants


@functools.cache
def _sum_kernel(device: torch.device) -> Kernel:
    return compiled(
        _sum_segments, device, (torch.int64, torch.float64, torch.float64, SUM_BLOCK, c.FINGERPRINT)
    )


def run_chunks(
    kind: Pass, table: Table, operands: Operands, matrices: Tensor | None, scales: Tensor | None = None
) -> None:
    """Launches a pass. With coarse `scales`, it packs each segment by its own, and not by its norm."""
    variant = variant_for(kind, table, operands, is_coarse=scales is not None)
    kernel, constants = _chunk_kernel(kind, table.rule, variant, table.device)
    kernel(
        table.chunk_segments.numel(),
        table.records,
        table.dims,
        table.chunk_segments,
        operands.addresses,
        operands.step_scalars,
        table.chunk_sums,
        table.segment_sums if scales is None else scales,
        table.norm_sums,
        skips_of(operands),
        0 if matrices is None else matrices.data_ptr(),
        *constants,
    )


def update(kind: Pass, table: Table, operands: Operands, matrices: Tensor | None = None) -> None:
    if kind not in PASSES:
        raise unknown_pass("triton", kind)
    run_chunks(kind, table, operands, matrices)
    if kind == Pass.MOMENTUM_AND_NORM:
        _sum_by_segment(table, table.chunk_sums)


def _sum_by_segment(table: Table, chunk_sums: Tensor) -> None:
    _sum_kernel(table.device)(
        len(table.segments), table.records, chunk_sums, table.segment_sums, SUM_BLOCK, c.FINGERPRINT
    )


def sum_squares(table: Table, operands: Operands) -> Tensor:
    update(Pass.SUM_SQUARES, table, operands)
    return table.norm_sums[Norm.GRADIENT].sum()


def segment_squares(table: Table, operands: Operands) -> Tensor:
    update(Pass.SUM_SQUARES, table, operands)
    _sum_by_segment(table, table.norm_sums[Norm.GRADIENT])
    return table.segment_sums
