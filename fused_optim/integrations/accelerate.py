"""Accelerate wraps an optimizer without telling it, loads its state dict back, and saves only rank 0's."""

import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any

from ..base import BaseOptimizer
from ..common.param_groups import unwrapped
from ..multi import MultiOptimizer
from ..optimizer import FusedOptimizer
from ..schedule import OptimizerParamScheduler
from ..state.settings import SETTINGS


class _PassedOn:
    """This is an attribute of Accelerate's wrapper that stands for that of our object inside it.

    Around any other object, it behaves as an ordinary attribute does.
    """

    def __init__(self, name: str, inside: Callable[[Any], Any]):
        self._name, self._inside = name, inside

    def __get__(self, wrapper: Any, owner: type) -> Any:
        if wrapper is None:
            return self
        if (ours := self._inside(wrapper)) is not None:
            return getattr(ours, self._name)
        if self._name not in vars(wrapper):
            raise AttributeError(f"{owner.__name__!r} object has no attribute {self._name!r}")
        return vars(wrapper)[self._name]

    def __set__(self, wrapper: Any, value: Any) -> None:
        if (ours := self._inside(wrapper)) is not None:
            setattr(ours, self._name, value)
        else:
            vars(wrapper)[self._name] = value

    def __delete__(self, wrapper: Any) -> None:
        if self._name not in vars(wrapper):
            raise AttributeError(self._name)
        del vars(wrapper)[self._name]


def _our_optimizer(wrapper: Any) -> BaseOptimizer | None:
    inner = unwrapped(wrapper)
    return inner if isinstance(inner, BaseOptimizer) else None


def _our_scheduler(wrapper: Any) -> OptimizerParamScheduler | None:
    inner = vars(wrapper).get("scheduler")
    return inner if isinstance(inner, OptimizerParamScheduler) else None


def _pass_on(wrapper: Any, names: Iterable[str], inside: Callable[[Any], Any]) -> None:
    for name in names if wrapper else ():
        if not hasattr(wrapper, name):
            setattr(wrapper, name, _PassedOn(name, inside))


def _pass_on_attributes(_: object = None) -> bool:
    """Has Accelerate's wrappers pass on our settings and reads, if it is imported. They would keep them."""
    optimizer = getattr(sys.modules.get("accelerate.optimizer"), "AcceleratedOptimizer", None)
    _pass_on(optimizer, [*SETTINGS, "grad_norm", "scope_norms", "skipped_steps"], _our_optimizer)
    scheduler = getattr(sys.modules.get("accelerate.scheduler"), "AcceleratedScheduler", None)
    _, *arguments = inspect.signature(OptimizerParamScheduler).parameters
    _pass_on(scheduler, [*arguments, "num_steps"], _our_scheduler)
    return False


def _before_prepare(optimizer: FusedOptimizer | MultiOptimizer) -> bool:
    """Accelerate reads `_is_accelerate_prepared` just before it wraps an optimizer."""
    _pass_on_attributes()
    for child in optimizer._ours if isinstance(optimizer, MultiOptimizer) else [optimizer]:
        child.register_state_dict_pre_hook(_check_that_all_is_saved)
        # `prepare` would otherwise make all the state, in its larger saved form, before the first step.
        child._runtime.defers_next_save = True
    return False


def _check_that_all_is_saved(optimizer: Any) -> None:
    runtime = optimizer._runtime
    if runtime.run.parallelism.divides_state and runtime.consolidated is None:
        raise RuntimeError(
            "use_distributed_optimizer shards the state, but Accelerate and Trainer save only rank 0's. "
            "Turn it off, or use FSDP2. Or prepare the optimizer with device_placement=False, and call "
            "its consolidate_state_dict() on every rank before each save."
        )


BaseOptimizer._is_accelerate_prepared = property(_before_prepare)  # type: ignore[attr-defined]
OptimizerParamScheduler._is_accelerate_prepared = property(_pass_on_attributes)  # type: ignore[attr-defined]
_pass_on_attributes()  # for a wrapper that is unpickled, or made without `prepare`
