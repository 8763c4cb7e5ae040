"""A fake CUDA runtime, driver, cuBLAS and NCCL, under which torch's real CUDA code runs without a GPU.

Kernels do nothing, so tensors have no meaningful values, except that copies of up to 4 MiB move their bytes.
These functions are for tests that are marked `fake_cuda`, which run in a process that has the library.
"""

import contextlib
import ctypes
import functools
import gc

import torch

from .records import Log, Violation, parse

_log = Log()  # of the running test


@functools.cache
def _library():
    library = ctypes.CDLL("libcuda.so.1")
    library.fake_read_log.restype = ctypes.c_char_p
    library.fake_has_context.restype = ctypes.c_bool
    library.fake_pinned_bytes.restype = ctypes.c_size_t
    library.fake_limit_pinned_bytes.argtypes = [ctypes.c_size_t]
    return library


def whole_log():
    """Returns all that the running test has asked of CUDA so far."""
    _log.extend(map(parse, _library().fake_read_log().splitlines()))
    return _log


@contextlib.contextmanager
def recording():
    """Yields a `Log`, which has the block's records once the block has ended."""
    start, log = len(whole_log()), Log()
    yield log
    log.extend(whole_log()[start:])


@contextlib.contextmanager
def unlogged():
    """In this block nothing is logged and no bytes move, so that the host's own time can be measured."""
    _library().fake_set_logging(False)
    try:
        yield
    finally:
        _library().fake_set_logging(True)


def take_violations():
    """Returns the problems so far. Any that a test does not take make it fail."""
    log = whole_log()
    problems = [violation.problem for violation in log.of(Violation)]
    log[:] = [record for record in log if not isinstance(record, Violation)]
    return problems


@contextlib.contextmanager
def busy():
    """In this block the devices lag: events complete, and copies to pinned memory land, only on a wait."""
    _library().fake_set_busy(True)
    try:
        yield
    finally:
        _library().fake_set_busy(False)


def contexts():
    """Returns the indices of the devices on which this process has a context."""
    return [index for index in range(torch.cuda.device_count()) if _library().fake_has_context(index)]


def pinned_bytes():
    return _library().fake_pinned_bytes()


@contextlib.contextmanager
def pinning_at_most(size):
    """In this block, pinning fails once `size` more bytes are pinned."""
    _library().fake_limit_pinned_bytes(pinned_bytes() + size)
    try:
        yield
    finally:
        _library().fake_limit_pinned_bytes(2**64 - 1)


def peak_of(work, device=None):
    """Calls `work`, and returns the most bytes that torch's allocator held beyond those it held before."""
    gc.collect()
    torch.empty(0, device=device or "cuda")  # the statistics start with a device's first allocation
    before = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    work()
    return torch.cuda.max_memory_allocated(device) - before
