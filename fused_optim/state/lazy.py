"""These mappings stand in for state that has not been made yet."""

from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Callable, MutableMapping
from functools import cached_property
from typing import Any

from torch import Tensor

from .formats import Entry

_DELEGATED = """
__getitem__ __setitem__ __delitem__ __contains__ __iter__ __reversed__ __len__ __eq__ __ne__ __or__ __ror__
__ior__ __repr__ __reduce_ex__ copy keys values items get pop popitem setdefault update clear
"""


class LazyState(defaultdict[Tensor, Entry]):
    """This is `optimizer.state` before the first step. It is false, and any other use makes the state."""

    def __init__(self, entries: MutableMapping[Tensor, Entry], make: Callable[[], None]):
        self.entries, self._make = entries, make

    def __copy__(self) -> Any:
        return self.copy()

    def __bool__(self) -> bool:
        return bool(self.entries)


def _delegate(name: str) -> Callable[..., Any]:
    def method(self: LazyState, *arguments: Any, **keywords: Any) -> Any:
        self._make()
        return getattr(self.entries, name)(*arguments, **keywords)

    return method


for _name in _DELEGATED.split():
    setattr(LazyState, _name, _delegate(_name))


class DeferredState(UserDict[Any, Any]):
    """This is the `"state"` of a state dict that a trainer takes only to load it back.

    It makes the state when it is first used, and loads as no state before that. It is no `dict`, so a trainer
    that moves every tensor of a state dict leaves it alone.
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
