"""Restates the layouts of table.py and interface.py as constants that a kernel is allowed to read."""

import zlib

import triton.language as tl

from .. import int8_formats, interface, line_table, table
from ..interface import GroupScalar, Pass, Skips, StepScalar
from ..line_table import LinePass, Place
from ..table import Operand, SegmentField


def _constants(*values: float) -> list[tl.constexpr]:
    return [tl.constexpr(int(value) if isinstance(value, int) else value) for value in values]


CHUNK, DIM_WORDS = _constants(table.CHUNK, table.DIM_WORDS)
CLIP_EPS, SMALLEST_EPS, LINE_EPS = _constants(interface.CLIP_EPS, interface.SMALLEST_EPS, line_table.LINE_EPS)
EARLIER_SKIPS, SKIP_STREAK, LATEST_SKIP = _constants(*Skips)
BLOCK, SMALLEST_SCALE, INFINITE_SCALE = _constants(
    int8_formats.BLOCK, int8_formats.SMALLEST_SCALE, int8_formats.INFINITE_SCALE
)
GROUP_SCALARS, STEP_SCALARS = _constants(interface.GROUP_WIDTH, interface.STEP_WIDTH)
(COEFFICIENTS,) = _constants(len(StepScalar))

SUM_SQUARES, ADAMW, MOMENTUM_AND_NORM, PACK, APPLY, MOMENTUM, RULE, DIRECTION = _constants(*Pass)
PARAM, GRAD, STATE0, STATE1, STATE2, MATRIX, MASTER, AVERAGE = _constants(*Operand)
GRADIENT_NORM, UPDATE_NORM, WEIGHT_NORM = _constants(*table.Norm)
SUM_ALONG, SUM_ACROSS, SUM_PRODUCTS, APPLY_LINES, SUM_BOTH = _constants(*LinePass)
(
    MATRIX_NUMBER,
    OUTER_START,
    OUTER_STEP,
    INNER_START,
    INNER_STEP,
    ALONG_LAYER,
    ACROSS_LAYER,
    PRODUCTS_LAYER,
    PLACE_WORDS,
) = _constants(*range(len(Place._fields) + 1))
(
    PARAM_INDEX,
    NUMEL,
    FIRST_CHUNK,
    NDIM,
    FIRST_DIM,
    DENSE,
    NOISE_ID,
    GAIN,
    TENSOR,
    BYTE_OFFSET,
    SEGMENT_WORDS,
) = _constants(*SegmentField)
(
    GROUP_LR,
    GROUP_WEIGHT_DECAY,
    GROUP_BETA1,
    GROUP_BETA2,
    GROUP_EPS,
    GROUP_GRAD_FACTOR,
    GROUP_DEBIAS,
    GROUP_NESTEROV,
    GROUP_CAUTIOUS,
    GROUP_EMA_DECAY,
    GROUP_RULE,
) = _constants(*GroupScalar)
(
    ACTIVE,
    CLOCK,
    GRAD_SCALE,
    DECAY,
    STEP_SIZE,
    BETA1,
    ONE_MINUS_BETA1,
    BETA2,
    ONE_MINUS_BETA2,
    ROOT_DEBIAS2,
    EPS,
    NESTEROV,
    CAUTIOUS,
    LR,
    ONE_MINUS_EMA_DECAY,
    IS_NONFINITE,
    WAS_NONFINITE,
    IS_UNDECAYED,
) = _constants(*StepScalar)

FINGERPRINT = zlib.crc32(
    repr([item for item in globals().items() if isinstance(item[1], tl.constexpr)]).encode()
)
"""Kernels take this as `FINGERPRINT`: Triton's disk cache does not notice a change in another module."""
