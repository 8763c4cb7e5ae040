"""Warns of a run that skips step after step. It never waits for the device, so it may be a few steps late."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_optim_kernels.table import Norm
from fused_optim_kernels.warning import warn

from .record import StepRecord

STREAK, STREAK_UNDER_LOSS_SCALING = 10, 50  # a scaler skips while it looks for its scale

_STEPS_BETWEEN_LOOKS = 5
_MOST_NAMED = 3


class _HostCopies:
    """Copies of some tensors, which are on their way to the host."""

    def __init__(self, tensors: Sequence[Tensor]):
        self._copies = [t.to("cpu", non_blocking=t.is_cuda, copy=True) for t in tensors]
        devices = {tensor.device for tensor in tensors if tensor.is_cuda}
        self._events = [torch.cuda.current_stream(device).record_event() for device in devices]

    def values(self, wait: bool) -> list[Any] | None:
        """`None` until they have arrived."""
        for event in self._events if wait else ():
            event.synchronize()
        return [one.tolist() for one in self._copies] if all(e.query() for e in self._events) else None


class StreakWatch:
    """The count of skipped steps rises while the clock, which counts the others, stands still."""

    def __init__(self) -> None:
        self._steps = 0
        self._counters: Sequence[Tensor] = ()
        self._look: _HostCopies | None = None
        self._evidence: tuple[int, list[str], _HostCopies] | None = None
        self._start: tuple[float, float] = (math.inf, -1)  # the skips and the clock when that last moved

    def after_step(self, skipped: Tensor, clock: Tensor, records: Sequence[StepRecord], streak: int) -> None:
        """`records` are those of all the optimizers in the step."""
        self._counters, self._records, self._streak = (skipped, clock), records, streak

    def look(self, *, wait: bool = False) -> None:
        self._steps += 1
        if self._counters and (wait or not (self._look or self._steps % _STEPS_BETWEEN_LOOKS)):
            self._look = _HostCopies(self._counters)
        if self._look and (found := self._look.values(wait)):
            (skipped, clock), self._look = found, None
            if clock != self._start[1]:
                self._start = skipped, clock
            elif (count := skipped - self._start[0]) >= self._streak:
                self._start = math.inf, clock  # one warning for each streak
                self._evidence = int(count), *self._gradients()
        if self._evidence and (found := self._evidence[2].values(wait)):
            (count, names, _), self._evidence = self._evidence, None
            deciding, total, *sums = found
            squares = dict(zip(names, (value for some in sums for value in some)))
            # By now the streak may have ended, and these gradients be sound.
            blame = "" if math.isfinite(deciding) or not squares else _blame(squares, total)
            warn(f"At least {count} steps in a row were skipped.{blame}")

    def _gradients(self) -> tuple[list[str], _HostCopies]:
        norm = self._records[0].norm
        assert norm
        sums = [one for record in self._records if record.has_gradients for one in record.sums]
        tensors = [norm.deciding, norm.sum_squares, *(one.collect()[Norm.GRADIENT] for one in sums)]
        return [info.name for one in sums for info in one.infos], _HostCopies(tensors)


def _blame(squares: dict[str, float], total: float) -> str:
    """It takes no collective, so it knows this rank's shards alone."""
    where = " on this rank" if torch.distributed.is_available() and torch.distributed.is_initialized() else ""
    if math.isfinite(total):
        largest = sorted(squares, key=squares.__getitem__, reverse=True)[:_MOST_NAMED]
        shown = [name for name in largest if squares[name] >= 0.01 * squares[largest[0]]]
        return (
            f" The last had a gradient norm of {math.sqrt(total):.3g}, with the largest gradients{where} in "
            f"{', '.join(shown)}. If such norms are normal now, raise skip_above or skip_above_median."
        )
    if not (names := [name for name, value in squares.items() if not math.isfinite(value)]):
        return " The last had a NaN or an infinity on another rank. nonfinite_gradients() says where."
    others = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
    return (
        f" The last had a NaN or an infinity{where} in the gradient of {', '.join(names[:_MOST_NAMED])}"
        f"{others}. nonfinite_gradients() lists them all."
    )
