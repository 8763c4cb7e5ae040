"""The layouts of table.py and interface.py, as the constants that a kernel is allowed to read."""

import zlib

import triton.language as tl

from .. import int8_formats, interface, table
from ..interface import Coefficient, Option, Pass
from ..table import Operand, RowField


def _constants(*values: float) -> list[tl.constexpr]:
    return [tl.constexpr(int(value) if isinstance(value, int) else value) for value in values]


CHUNK, DIM_WORDS = _constants(table.CHUNK, table.DIM_WORDS)
CLIP_EPS, SMALLEST_EPS = _constants(interface.CLIP_EPS, interface.SMALLEST_EPS)
BLOCK, SMALLEST_SCALE, INFINITE_SCALE = _constants(
    int8_formats.BLOCK, int8_formats.SMALLEST_SCALE, int8_formats.INFINITE_SCALE
)
OPTIONS, COEFFICIENTS = _constants(len(Option), len(Coefficient))

SUM_SQUARES, ADAMW, MOMENTUM, PACK, APPLY, AVERAGE = _constants(*Pass)
PARAM, GRAD, FIRST, SECOND, PEAK, MATRIX, MASTER = _constants(*Operand)
OWNER, NUMEL, FIRST_CHUNK, NDIM, FIRST_DIM, DENSE, NOISE_ID, GAIN, TENSOR, BYTE_OFFSET, ROW_WORDS = (
    _constants(*RowField)
)
(
    OPTION_LR,
    OPTION_WEIGHT_DECAY,
    OPTION_BETA1,
    OPTION_BETA2,
    OPTION_EPS,
    OPTION_GRAD_FACTOR,
    OPTION_DEBIAS,
    OPTION_NESTEROV,
    OPTION_CAUTIOUS,
) = _constants(*Option)
(
    ACTIVE,
    STEP,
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
) = _constants(*Coefficient)

FINGERPRINT = zlib.crc32(
    repr([item for item in globals().items() if isinstance(item[1], tl.constexpr)]).encode()
)
"""Kernels take this as `COLUMNS`: Triton's disk cache does not notice a change in another module."""
