"""The state in a state dict that Accelerate takes only to load it back."""

from collections import OrderedDict, UserDict
from collections.abc import Callable
from functools import cached_property
from typing import Any


class UnreadState(UserDict[Any, Any]):
    """This mapping makes the optimizer's state when it is first used, and loads as no state before that.

    `accelerator.prepare` moves every tensor of a state dict to one device, and loads it back. That would make
    all of the state, in its larger saved form, before the first step. It leaves alone what is not a dict.
    """

    def __init__(self, make: Callable[[], dict[Any, Any]]):
        self._make = make

    @cached_property
    def data(self) -> dict[Any, Any]:  # type: ignore[override]
        return self._make()

    @property
    def is_unread(self) -> bool:
        return "data" not in vars(self)

    def copy(self) -> Any:
        return dict(self.data)

    __copy__ = copy

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.data.items())  # which `weights_only=True` can load
