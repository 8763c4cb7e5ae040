"""A CUDA graph's replay runs no Python, so a change that it would miss raises at the moment it is made."""

import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..common import validate
from ..common.param_groups import Group, group_label, list_params, params_of
from ..tensors import dtensor

_RELEASE = "If no graph will be replayed again, set capturable=False in a parameter group first."


def capturing_device() -> torch.device | None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return torch.device("cuda", torch.cuda.current_device())
    return None


def refuse_capture(reason: str) -> RuntimeError:
    return RuntimeError(f"This step cannot be captured in a CUDA graph: {reason}")


def _leaves(value: Any) -> Iterator[Any]:
    if validate.is_sequence(value):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _is_same(old: Any, new: Any) -> bool:
    olds, news = list(_leaves(old)), list(_leaves(new))
    return len(olds) == len(news) and all(
        a is b or (not isinstance(a, Tensor) and not isinstance(b, Tensor) and a == b)
        for a, b in zip(olds, news)
    )


def _made_by_no_graph(grads: Iterable[Tensor]) -> list[Tensor]:
    """Returns the gradients that lie outside every graph's own memory, so that no replay writes them anew."""
    segments = torch.cuda.memory_snapshot() if torch.cuda.is_initialized() else ()
    pools = [
        range(one["address"], one["address"] + one["total_size"])
        for one in segments
        if any(one["segment_pool_id"])
    ]
    addresses = ((grad, dtensor.local(grad).data_ptr()) for grad in grads)
    return [grad for grad, address in addresses if not any(address in pool for pool in pools)]


class GraphGuard:
    """This keeps one optimizer as its captured steps need it."""

    def __init__(self, option_keys: Collection[str]):
        self._keys = {"params", "lr", *option_keys}
        self.is_captured = False
        self._last_kind: object = None
        self._inputs = weakref.WeakValueDictionary[int, Tensor]()  # gradients that a graph reads, by id
        self._has_kept_inputs = False  # at the last `zero_grad`, which was to drop them

    def check_capture(self, groups: Sequence[Group], device: torch.device) -> None:
        if self._has_kept_inputs:
            raise refuse_capture(
                "zero_grad() has kept the gradients that an earlier graph reads, so a captured backward pass "
                "would add to them at each replay. Call zero_grad() inside the capture, or, if no backward "
                "pass is captured, zero_grad(set_to_none=False) before it."
            )
        for index, group in enumerate(groups):
            label = group_label(group, index)
            if not group.get("capturable"):
                raise refuse_capture(f"{label} needs capturable=True.")
            for key in self._keys - {"params"}:
                if any(isinstance(value, Tensor) and value.is_cpu for value in _leaves(group.get(key))):
                    raise refuse_capture(f"{key} of {label} is a tensor on the CPU. Put it on {device}.")
        for param, name, _ in list_params(groups):
            if param.requires_grad and (found := dtensor.local(param).device) != device:
                raise refuse_capture(f"{name} is on {found}, but the graph is on {device}.")

    def begin_step(self, kind: object) -> None:
        """Notes what a step measures. Steps of one kind keep their results in the same tensors."""
        if kind != self._last_kind:
            self.refuse_change("a change in which norms the step measures")
            self._last_kind = kind

    def refuse_change(self, change: str) -> None:
        self.refuse(change)
        if capturing_device():
            raise refuse_capture(
                "take one ordinary step with the same settings first, so that its state, tables and kernels "
                "exist before the capture."
            )

    def freeze(self, groups: list[Group]) -> None:
        self.is_captured = True
        grads = (param.grad for param in params_of(groups) if param.grad is not None)
        self._inputs.update({id(grad): grad for grad in _made_by_no_graph(grads)})
        groups[:] = [one if isinstance(one, _GuardedGroup) else _GuardedGroup(one, self) for one in groups]

    @contextmanager
    def keeping_inputs(self, groups: Sequence[Group], set_to_none: bool) -> Iterator[None]:
        """Wraps `zero_grad`, so that it zeroes in place the gradients whose memory a replay reads."""
        params = params_of(groups) if set_to_none and self._inputs else ()
        kept = [(param, param.grad) for param in params if id(param.grad) in self._inputs]
        yield
        for param, grad in kept:
            assert grad is not None
            dtensor.local(grad).detach().zero_()
            param.grad = grad
        self._has_kept_inputs = bool(kept) and not capturing_device()

    def refuse(self, change: str) -> None:
        if self.is_captured:
            raise RuntimeError(
                f"A CUDA graph has captured this optimizer's step, and its replays would miss {change}. "
                f"{_RELEASE}"
            )

    def check_attribute(self, name: str, old: Any, new: Any) -> None:
        if self.is_captured and not _is_same(old, new):
            self.refuse(f"a new {name}")

    def check_option(self, key: str, old: Any, new: Any) -> None:
        if key == "capturable" and not new:
            self.is_captured = False
            self._inputs.clear()
        elif self.is_captured and key in self._keys and not _is_same(old, new):
            self.refuse(
                f"a new {key}. To change a number between replays, pass it as a tensor on the GPU, and "
                "update that tensor with fill_()"
            )


class _GuardedGroup(Group):
    """This is a group whose options a graph has read."""

    def __init__(self, group: Group, guard: GraphGuard):
        super().__init__(group)
        self._guard = guard

    def __setitem__(self, key: str, value: Any) -> None:
        self._guard.check_option(key, self.get(key), value)
        super().__setitem__(key, value)

    def update(self, *given: Any, **named: Any) -> None:
        for key, value in dict(*given, **named).items():
            self[key] = value

    def __ior__(self, other: Any) -> Any:  # type: ignore[misc]
        self.update(other)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # no graph holds a copy
