"""Finds what a framework knows but does not pass on, among the live objects and the callers."""

import gc
import inspect
import traceback
from types import FrameType
from typing import Any


def instances_of(base: type) -> list[Any]:
    """All that are alive. It takes as long as a garbage collection, so it is for rare events."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, base)}
    return [one for one in objects if type(one) in kinds]


def caller_in(*modules: str) -> FrameType | None:
    """The innermost running function of a module whose name starts with one of these."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next((frame for frame in frames if frame.f_globals.get("__name__", "").startswith(modules)), None)
