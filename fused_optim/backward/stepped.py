"""This keeps the rest of a block from reading a weight that has been stepped, or a gradient that is gone.

Autograd notices that for a parameter that it has saved. It does not for an alias, nor for a parameter that a
checkpointed region reads again without a gradient. Every earlier layer's gradient would then be wrong. So a
weight with an alias waits for the end of the block, and any other raises if it is read after its update.
"""

import threading
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn

from ..common import torch_private
from ..tensors import dtensor
from . import gradient_memory

GET_GRAD = cast(Any, Tensor.grad).__get__
CLIPPING = "Clipping and unscaling need all the gradients before any update. Use step()."
# These read a tensor's values, and yet return no tensor.
_READS = {
    *("item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "__setitem__"),
    *("__array__", "__bool__", "__complex__", "__float__", "__int__"),
}

_guarded: dict[int, tuple["Readers", str]] = {}  # by the parameter's id, with its name


class _FreedGradient(Tensor):
    """This stands in for a gradient that has been freed. Any use of it raises."""

    name_of_parameter: str

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = torch_private.nested_tensors((args, kwargs))
        _refuse_gradient(next(one.name_of_parameter for one in given if isinstance(one, cls)))


def _refuse_gradient(name: str) -> NoReturn:
    raise RuntimeError(
        f"{name}: its gradient was read after step_in_backward() had used and freed it. {CLIPPING} "
        "track_norms=True gives each gradient's norm."
    )


def _checked_call(_: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """Serves as a stepped parameter's `__torch_function__`. Its metadata can still be read."""
    result = nn.Parameter.__torch_function__(function, types, args, kwargs or {})
    is_in_backward = torch_private.is_in_backward()
    if function == GET_GRAD and is_in_backward:
        return result
    given = torch_private.nested_tensors((args, kwargs))
    for readers, name in filter(None, map(_guarded.get, map(id, given))):
        if function == GET_GRAD:
            return readers.gradient_of(args[0], name)
        if not is_in_backward and readers.thread != threading.get_ident():
            continue  # it would see a mix of weights during step() too
        if getattr(function, "__name__", None) in _READS or torch_private.nested_tensors(result):
            readers.note_read(name)
    return result


@cache
def _stepped_class(kind: type[Tensor]) -> type[Tensor]:
    """Returns the class that a parameter has from its update until the block ends."""
    members = {"__slots__": (), "own_class": kind, "__torch_function__": classmethod(_checked_call)}
    return type(f"Stepped{kind.__name__}", (kind,), members)


class Readers:
    """This knows who may still read the weights of one block, and guards those that have been stepped."""

    def __init__(self, params: Sequence[Tensor]):
        self.thread, self.fsdp_groups = threading.get_ident(), gradient_memory.fsdp_groups(params)
        self._flat_shards = torch_private.fsdp2_flat_shards(set(self.fsdp_groups.values()))
        self._params, self._last_id = params, 0
        self._hooked_groups, self._hooks = set[Any](), ExitStack()
        self._read_too_soon: str | None = None

    def may_miss(self, param: Tensor) -> bool:
        """Returns whether something could read the weight without meeting its guard."""
        if dtensor.is_dtensor(param):
            torch_private.renew_local_tensor(param)
        elif type(param) not in (nn.Parameter, Tensor):  # a subclass has its own __torch_function__
            return True
        flat_shard = self._flat_shards.get(id(param))
        has_alias = torch_private.has_other_holders(
            [param, flat_shard()] if flat_shard else [param], dtensor.local
        )
        return has_alias or torch_private.is_saved_by_autograd(param)

    def guard(self, param: Tensor, name: str) -> None:
        _guarded[id(param)], self._last_id = (self, name), id(param)
        param.__class__ = _stepped_class(type(param))
        group = self.fsdp_groups.get(id(param))
        if group is not None and group not in self._hooked_groups:  # FSDP2 would gather it from an alias
            self._hooked_groups.add(group)
            for module in group.modules:
                hook = partial(self.note_read, name)
                self._hooks.enter_context(module.register_forward_pre_hook(hook, prepend=True))

    def note_read(self, name: str, *_: object) -> None:
        """Raises for a read inside the backward pass. One after it harms no update, and raises at the end."""
        if torch_private.is_in_backward():
            raise RuntimeError(
                f"{name} was read in the backward pass after step_in_backward() had updated it. If "
                "checkpointed regions share this weight, pass use_reentrant=False to checkpoint(). If a "
                "region or a hook reads the weight without computing its gradient, give that region or hook "
                "a copy."
            )
        self._read_too_soon = self._read_too_soon or name

    def check_none_was_read(self) -> None:
        if self._read_too_soon:
            raise RuntimeError(
                f"The step has been taken, but {self._read_too_soon} was read inside step_in_backward(), "
                "where the weights are a mix of old and new. End the block after backward()."
            )

    def gradient_of(self, param: Tensor, name: str) -> Tensor | None:
        """Returns a stepped parameter's `grad` after the backward pass, or raises for a clipper."""
        if not torch.is_grad_enabled():  # as in torch's clippers and scalers, and in ours
            _refuse_gradient(name)
        if id(param) != self._last_id:
            return None
        # A loop of the user's own passes over every `None`, and would find a norm of 0.
        freed = torch.empty(0, device="cpu").as_subclass(_FreedGradient)
        freed.name_of_parameter = name
        return freed

    def release(self, params: Iterable[Tensor]) -> None:
        for param in params:
            if _guarded.pop(id(param), None):
                param.__class__ = getattr(type(param), "own_class", type(param))

    def release_all(self) -> None:
        self.release(self._params)
        self._hooks.close()
