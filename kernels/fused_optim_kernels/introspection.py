"""Warnings that point at the user's own line."""

import inspect
import warnings

# torch wraps an optimizer's methods, and calls back into them.
_BETWEEN = ("fused_optim", "fused_optim_kernels", "torch", "contextlib")


def warn(message: str) -> None:
    """Warns at the first line outside the library, however deep the call."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _BETWEEN:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
