"""Stepping inside the backward pass, so that the gradients never all exist at once."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol, cast

from torch.optim import Optimizer

from ..common import torch_private, validate
from ..step import Engine, StepInput, begin_counting
from ..weights import Holder
from . import session
from .buckets import Buckets

__all__ = ["Buckets", "StepsInBackward"]


class _Stepper(Protocol):
    """What it needs of one of our optimizers."""

    _buckets: Buckets | None
    _engine: Engine
    _holder: Holder

    def _step_input(self) -> StepInput: ...


class StepsInBackward:
    """The method for that, which our optimizers and `MultiOptimizer` share."""

    def _steppers(self, feature: str) -> Sequence[Any]:
        raise NotImplementedError

    @contextmanager
    def step_in_backward(self, buckets: int = 32) -> Iterator[None]:
        """A block around `loss.backward()` that takes the place of `step()` and `zero_grad()`.

        Parameters are stepped as their gradients become final, and those are freed. The result is that of
        `step()`. With accumulation, wrap the last microbatch. Clipping, skipping whole steps, loss scaling
        and DDP are refused. On several ranks it is a collective. docs/memory.md has the rest.

        Args:
            buckets: About how many parts the parameters are stepped in. More of them take less memory.
        """
        count = validate.integer("buckets", buckets, least=1)
        steppers: Sequence[_Stepper] = self._steppers("step_in_backward()")
        with ExitStack() as stack:
            for one in (self, *(child for child in steppers if child is not cast(object, self))):
                stack.enter_context(torch_private.stepping(cast(Optimizer, one), is_outermost=one is self))
            prepared = _prepare(steppers, count)
            for stepper in steppers:
                stack.callback(setattr, stepper._holder, "is_stepping", False)
                stepper._holder.is_stepping = True
            engines = [one._engine for one in steppers]
            skips = begin_counting(engines)
            with session.stepping_on_arrival(prepared):
                yield
            skips.end_step([engine.last for engine in engines if engine.last], is_scaled=False)
            skips.look()


@torch_private.never_compiled
def _prepare(steppers: Sequence[_Stepper], count: int) -> list[Buckets]:
    inputs = [one._step_input() for one in steppers]
    all_groups, prepared = [group for _, groups, _ in inputs for group in groups], []
    for engine, _, attributes in inputs:  # they span the ranks that one optimizer of all would
        engine.find_ranks(all_groups, attributes["track_norms"])
    for one, own in zip(steppers, inputs):
        one._buckets = session.prepare(one._buckets, *own, count)
        prepared.append(one._buckets)
    return prepared
