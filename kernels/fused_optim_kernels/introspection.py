"""This is the one module that reads the call stack or the heap.

Each function serves a documented program that passes us too little to work otherwise. It stands in this
package because the kernels give warnings too.
"""

import gc
import inspect
import traceback
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any, TypeVar

from torch import nn

from .text import printable_message

T = TypeVar("T")

# torch wraps an optimizer's methods, and calls back into them.
_LIBRARY = ("fused_optim", "fused_optim_kernels", "torch", "contextlib")


def _callers() -> Iterator[tuple[str, FrameType]]:
    """Yields the module's name and the frame of each running function, from the one that iterates."""
    own = inspect.currentframe()
    for frame, _ in traceback.walk_stack(own and own.f_back):
        yield frame.f_globals.get("__name__", ""), frame


def warn(message: str) -> None:
    """Warns at the first line outside the library, however deep the call."""
    level = 1
    for module, _ in _callers():
        if module.partition(".")[0] not in _LIBRARY:
            break
        level += 1
    warnings.warn(printable_message(message), stacklevel=level)


def is_called_from(*packages: str) -> bool:
    """Returns whether a function of one of these packages is running."""
    return any(module.startswith(packages) for module, _ in _callers())


def callers_variable(package: str, name: str) -> Any:
    """Returns a local variable of the innermost running function of a package, or `None`."""
    return next(
        (frame.f_locals.get(name) for module, frame in _callers() if module.startswith(package)), None
    )


def is_dummy_step() -> bool:
    """Returns whether `torch.distributed.checkpoint`, or a copy of it, is stepping only to create state."""
    return any(
        frame.f_code.co_name == "_init_optim_state" and module.endswith("distributed.checkpoint.state_dict")
        for module, frame in _callers()
    )


def module_behind(params: object) -> nn.Module | None:
    """Returns the module whose `parameters()` or `named_parameters()` this is, if it is whole and unread."""
    methods = nn.Module.parameters, nn.Module.named_parameters
    if not inspect.isgenerator(params) or params.gi_code not in [method.__code__ for method in methods]:
        return None
    arguments = inspect.getgeneratorlocals(params)
    is_whole = inspect.getgeneratorstate(params) == inspect.GEN_CREATED and arguments["recurse"]
    return arguments["self"] if is_whole else None


def instances_of(base: type[T], made_after: object) -> list[T]:
    """Returns a class's live instances. It takes as long as a garbage collection, so it is for rare events.

    `gc.freeze()` hides objects. If it has hidden `made_after`, it may have hidden the instances too, so the
    heap is unfrozen for a moment.
    """
    objects = gc.get_objects()
    if id(made_after) not in map(id, objects):
        del objects
        gc.collect()  # or freezing again would keep this garbage for good
        gc.unfreeze()
        objects = gc.get_objects()
        gc.freeze()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, base)}
    return [one for one in objects if type(one) in kinds]
