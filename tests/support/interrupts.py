"""Ctrl-C, inside the package."""

import contextlib
import inspect
import sys
from pathlib import Path

import fused_optim

_PACKAGE = str(Path(fused_optim.__file__).parent)


@contextlib.contextmanager
def interrupted_at(call):
    """Interrupts the package as it enters its `call`th function. Yields the functions entered."""
    entered = []

    def trace(frame, event, _):
        # A generator may be entered by the garbage collector, which drops what it raises.
        if frame.f_code.co_filename.startswith(_PACKAGE) and not frame.f_code.co_flags & inspect.CO_GENERATOR:
            entered.append(frame.f_code.co_name)
            if len(entered) == call:
                raise KeyboardInterrupt

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        yield entered
    finally:
        sys.settrace(earlier)
