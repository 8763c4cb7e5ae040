"""Loads the C++ kernels in csrc/."""

import ctypes
import functools
import importlib.util
import os

import torch  # noqa: F401 - loaded first, so that the library shares torch's OpenMP threads

from ..table import Operand

_ABI_VERSION = 10
_INSTRUCTION_SETS = ("avx512", "avx2", "neon", "portable")  # fastest first
_OVERRIDE = "FUSED_OPTIM_CPU_ISA"


class Instruction(ctypes.Structure):
    """This is one operation of a rule, as in csrc/launch.h."""

    _fields_ = (("op", ctypes.c_int32), ("result", ctypes.c_int32), ("arguments", ctypes.c_int32 * 4))


class Program(ctypes.Structure):
    """This is one of a rule's programs, as in csrc/launch.h."""

    _fields_ = (
        ("instructions", ctypes.POINTER(Instruction)),
        ("outputs", ctypes.POINTER(ctypes.c_int32)),
        ("instruction_count", ctypes.c_int32),
        ("output_count", ctypes.c_int32),
        ("register_count", ctypes.c_int32),
    )


class Rule(ctypes.Structure):
    """This is a rule, as in csrc/launch.h."""

    _fields_ = (
        ("of_options", Program),
        ("of_elements", Program),
        ("constants", ctypes.POINTER(ctypes.c_double)),
        ("constant_count", ctypes.c_int32),
        ("option_count", ctypes.c_int32),
        ("number", ctypes.c_int32),
    )


class Control(ctypes.Structure):
    """These are the arguments of `prepare`, as in csrc/launch.h."""

    _fields_ = (
        ("group_scalars", ctypes.c_void_p),
        ("groups", ctypes.c_void_p),
        ("steps", ctypes.c_void_p),
        ("sum_squares", ctypes.c_void_p),
        ("skips", ctypes.c_void_p),
        ("max_norm", ctypes.c_double),
        ("param_count", ctypes.c_int64),
        ("skip_nonfinite", ctypes.c_int64),
        ("opens_step", ctypes.c_int64),
        ("rules", ctypes.POINTER(Rule)),
        ("rule_count", ctypes.c_int64),
    )


class Lines(ctypes.Structure):
    """These are the extra arguments of a pass over rows and columns, as in csrc/launch.h."""

    _fields_ = (
        ("places", ctypes.c_void_p),
        ("outer_factors", ctypes.c_void_p),
        ("inner_factors", ctypes.c_void_p),
        ("numbers", ctypes.c_void_p),
        ("layer_size", ctypes.c_int64),
        ("kind", ctypes.c_int32),
        ("updates_moments", ctypes.c_int32),
    )


class Arguments(ctypes.Structure):
    """These are the arguments of a pass, which csrc/launch.h calls `Launch`."""

    _fields_ = (
        ("segments", ctypes.c_void_p),
        ("dims", ctypes.c_void_p),
        ("chunk_segments", ctypes.c_void_p),
        ("addresses", ctypes.c_void_p),
        ("step_scalars", ctypes.c_void_p),
        ("chunk_sums", ctypes.c_void_p),
        ("segment_sums", ctypes.c_void_p),
        ("norm_sums", ctypes.c_void_p),
        ("skips", ctypes.c_void_p),
        ("matrices", ctypes.c_void_p),
        ("matrix_scale", ctypes.c_double),
        ("segment_count", ctypes.c_int64),
        ("chunk_count", ctypes.c_int64),
        ("formats", ctypes.c_int32 * len(Operand)),
        ("kind", ctypes.c_int32),
        ("stochastic", ctypes.c_int32),
        ("tracking", ctypes.c_int32),
        ("lines", ctypes.POINTER(Lines)),
        ("rule", ctypes.POINTER(Rule)),
    )


@functools.cache
def load() -> ctypes.CDLL:
    spec = importlib.util.find_spec(f"{__package__}._native")
    if spec is None:
        raise OSError("the C++ kernels were not built (install a C++17 compiler, then reinstall)")
    library = ctypes.CDLL(spec.origin)
    if library.fused_optim_abi_version() != _ABI_VERSION:
        raise OSError(
            "the C++ kernels were built from a different version of the source code (reinstall the package)"
        )
    library.fused_optim_find_kernel.argtypes = (ctypes.c_char_p,)
    library.fused_optim_find_kernel.restype = ctypes.c_void_p
    library.fused_optim_prepare.argtypes = (ctypes.POINTER(Control), ctypes.c_void_p)
    library.fused_optim_prepare.restype = None
    library.fused_optim_mirror.argtypes = (ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_int)
    library.fused_optim_mirror.restype = None
    library.fused_optim_run.argtypes = (
        ctypes.c_void_p,
        ctypes.POINTER(Arguments),
        *[ctypes.c_int64] * 2,
        ctypes.c_int,
    )
    library.fused_optim_run.restype = ctypes.c_bool
    return library


def why_missing() -> str | None:
    try:
        load()
    except OSError as error:
        return str(error)
    return None


def supported_kernels() -> dict[str, int]:
    """Returns the entry point of each instruction set that this CPU can run, fastest first."""
    found = {name: load().fused_optim_find_kernel(name.encode()) for name in _INSTRUCTION_SETS}
    return {name: kernel for name, kernel in found.items() if kernel}


def choose_kernel() -> tuple[str, int]:
    kernels = supported_kernels()
    name = os.environ.get(_OVERRIDE) or next(iter(kernels))
    if name not in kernels:
        raise RuntimeError(f"{_OVERRIDE}={name}, but this CPU can only run {', '.join(kernels)}.")
    return name, kernels[name]
