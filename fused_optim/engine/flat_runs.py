"""This warns of what keeps a loss flat: no gradients, an lr that stays 0, or a layer that no optimizer has.

It reads only what the host knows. A sound step comes here once, and again after a model has got a new layer.
"""

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

from fused_optim_kernels.introspection import warn

from ..common import torch_private
from ..common.param_groups import first_of
from ..tensors.gradients import gradient_of, is_covered
from . import new_layers, other_optimizers
from .runtime import Runtime

_FLAT_STEPS_AT_THE_START = 10
# A schedule may end at 0, and a trainer holds a warm-up at 0 while a loss scaler looks for its scale.
_FLAT_STEPS_LATER = 100
_STEPS_OF_LISTENING = 8  # for other optimizers, before a warning of flat steps
_STEPS_WITHOUT_AN_OPTIMIZER = 5
_STEPS_BETWEEN_LOOKS = 20  # at a new layer that has no gradient yet


@dataclass(eq=False)
class Watcher:
    """This is what the checks remember of one optimizer. No result depends on it, so it is never saved.

    Attributes:
        steps_to_wait: A sound step calls `look` when this has run down.
        assignments: The count in `new_layers` at the last look.
        is_excused: Flat steps are no longer counted, after a warning or because another optimizer trains.
    """

    steps_to_wait: float = 0
    assignments: int = -1
    is_excused: bool = False
    _steps_without_gradients: int = 0  # in a row
    _steps_without_lr: int = 0
    _limit: int = _FLAT_STEPS_AT_THE_START
    _useful_steps: int = 0  # of other optimizers, at the last look

    def look(
        self, runtimes: Sequence[Runtime], *, has_gradients: bool, has_lr: bool, is_scaled: bool
    ) -> None:
        """Counts a step, gives any warning that is due, and decides when to look again."""
        if is_scaled or (has_gradients and has_lr):
            self._limit = _FLAT_STEPS_LATER
        self._steps_without_gradients = 0 if has_gradients else self._steps_without_gradients + 1
        self._steps_without_lr = 0 if has_lr else self._steps_without_lr + 1
        if self.steps_to_wait <= 0 or self.assignments != new_layers.assignments:
            self.assignments = new_layers.assignments
            self.steps_to_wait = _look_at_new_layers(runtimes)

        streak = 0 if self.is_excused else max(self._steps_without_gradients, self._steps_without_lr)
        steps_left = self._limit - streak
        if steps_left < _STEPS_OF_LISTENING and other_optimizers.useful_steps > self._useful_steps:
            self.is_excused = True
        self._useful_steps = other_optimizers.useful_steps
        other_optimizers.listen(self.steps_to_wait == 1 or 0 < steps_left <= _STEPS_OF_LISTENING)
        if streak:
            self.steps_to_wait = 1  # so that a sound step ends the streak
        if steps_left <= 0 and not self.is_excused:
            self.is_excused = True
            self._warn(runtimes)

    def _warn(self, runtimes: Sequence[Runtime]) -> None:
        trainable = {id(p): name for runtime in runtimes for p, name, _ in runtime.params() if is_covered(p)}
        if not trainable:  # as on a pipeline stage without parameters
            return
        if self._steps_without_gradients >= self._limit:
            warn(
                f"None of this optimizer's parameters ({first_of(list(trainable.values()))}) has had a "
                f"gradient for {self._limit} steps, so it trains nothing. {_why_no_gradients(set(trainable))}"
            )
        if self._steps_without_lr >= self._limit:
            warn(
                f"The lr has been 0 in every group for {self._limit} steps, so no weight has changed. Check "
                "the lr, the schedule's number of steps, and how often scheduler.step() is called."
            )


def _why_no_gradients(ids: set[int]) -> str:
    sharded = torch_private.fsdp2_groups_by_parameter_id()
    if sharded and ids.isdisjoint(sharded):
        return (
            "The optimizer holds none of the parameters that fully_shard created. Build the optimizer after "
            "calling fully_shard."
        )
    return (
        "Was the optimizer built on another copy of the model, or before the model's parameters were "
        "replaced? Or does zero_grad() come between backward() and step()?"
    )


WATCHERS: "weakref.WeakKeyDictionary[Runtime, Watcher]" = weakref.WeakKeyDictionary()
"""Optimizers that step together have the watcher of the first."""


def start_watching(runtime: Runtime) -> Watcher:
    return WATCHERS.setdefault(runtime, Watcher())


def _look_at_new_layers(runtimes: Sequence[Runtime]) -> float:
    """Warns of those that have gradients and no optimizer. Returns in how many steps to look again."""
    if not new_layers.NEW_LAYERS:
        return math.inf
    names = {id(param): name for runtime in runtimes for param, name, _ in runtime.params()}
    held, lacking, wait = other_optimizers.held_ids(), list[str](), math.inf
    for key, layer in list(new_layers.NEW_LAYERS.items()):
        if layer.neighbour_id in held and layer.neighbour_id not in names:
            continue  # it is for another optimizer to look into
        named = layer.named_parameters(names) if layer.neighbour_id in names else ()
        unheld = {name: param for name, param in named if param.requires_grad and id(param) not in held}
        with_gradients = [name for name, param in unheld.items() if gradient_of(param) is not None]
        layer.unheld_steps += bool(with_gradients)
        if unheld and layer.unheld_steps < _STEPS_WITHOUT_AN_OPTIMIZER:
            wait = min(wait, 1 if with_gradients else _STEPS_BETWEEN_LOOKS)
        else:
            lacking += with_gradients
            new_layers.NEW_LAYERS.pop(key, None)
    if lacking:
        warn(
            f"No optimizer updates {first_of(lacking)}, although gradients arrive. That layer was put into "
            "the model after this optimizer was built. Build the optimizer later, or call add_param_group."
        )
    return wait
