"""The smallest Triton kernel, for testing what the fake driver checks of a launch."""

import triton
import triton.language as tl


@triton.jit
def clear(pointer):
    tl.store(pointer, 0.0)
