"""What `optimizer.state` is before any state has been made."""

import inspect
import traceback
from collections import defaultdict
from collections.abc import Callable, MutableMapping
from typing import Any

from torch import Tensor

from .formats import Entry

# torch.distributed.checkpoint and its copies take a dummy step if the state is empty, which would count as
# one, and under a pipeline would wait forever. VeOmni would leave the optimizer out of a checkpoint.
_NEED_STATE = ("init_optim_state", "_sparse_state_dict")

_DELEGATED = """
__getitem__ __setitem__ __delitem__ __contains__ __iter__ __reversed__ __len__ __eq__ __ne__ __or__ __ror__
__ior__ __repr__ __reduce_ex__ copy keys values items get pop popitem setdefault update clear
"""


class UnmadeState(defaultdict[Tensor, Entry]):
    """A mapping that is false, as torch's empty state is. Any use but asking that makes the state."""

    def __init__(self, entries: MutableMapping[Tensor, Entry], make: Callable[[], None]):
        self.entries, self._make = entries, make

    def __copy__(self) -> Any:
        return self.copy()

    def __bool__(self) -> bool:
        callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(inspect.currentframe()))
        return bool(self.entries) or any(name.endswith(_NEED_STATE) for name in callers)


def _delegate(name: str) -> Callable[..., Any]:
    def method(self: UnmadeState, *arguments: Any, **keywords: Any) -> Any:
        self._make()
        return getattr(self.entries, name)(*arguments, **keywords)

    return method


for _name in _DELEGATED.split():
    setattr(UnmadeState, _name, _delegate(_name))
