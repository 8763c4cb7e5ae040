"""A step leaves a record. This counts the skipped ones, and warns of the first NaN and of a long streak.

A step never waits for a GPU, so there a warning may come a few steps late.
"""

import math
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_optim_kernels.interface import Skips
from fused_optim_kernels.introspection import warn
from fused_optim_kernels.table import Norm, upload

from ..distributed.rank_group import RankGroup
from ..planning.norm_sums import StepSums
from ..planning.operands import ParamInfo
from ..tensors.frameworks import is_distributed
from .policy import GradNorm

_STREAK, _STREAK_UNDER_LOSS_SCALING = 10, 50  # a scaler skips while it looks for its scale
_STEPS_BETWEEN_LOOKS = 5  # at a GPU's count
_MOST_NAMED = 3


class StepRecord(NamedTuple):
    """This is one optimizer's last step, on this rank."""

    sums: Sequence[StepSums]
    infos: Sequence[Sequence[ParamInfo]]  # all that it could have updated, by device
    norm: GradNorm | None
    may_skip: bool  # for a non-finite gradient: the whole step if there is a norm, or else its elements
    is_tracked: bool
    stage: RankGroup | None
    pipeline: RankGroup | None

    @property
    def has_gradients(self) -> bool:
        return self.is_tracked or bool(self.norm and self.norm.dtype)

    def was_skipped(self) -> bool:
        """Returns whether the whole step was skipped. It waits for the device."""
        return bool(self.may_skip and self.norm and not self.norm.deciding.isfinite())


class _HostCopies:
    """Copies of some tensors are on their way to the host. `then` gets their values once they are there."""

    def __init__(self, tensors: Sequence[Tensor], then: Callable[..., None]):
        gpus = {tensor.device for tensor in tensors if tensor.device.type in ("cuda", "xpu")}
        self._copies = [t.to("cpu", non_blocking=t.device in gpus, copy=bool(gpus)) for t in tensors]
        self._events = [torch.get_device_module(gpu).current_stream(gpu).record_event() for gpu in gpus]
        self._then = then

    def have_arrived(self, wait: bool) -> bool:
        for event in self._events if wait else ():
            event.synchronize()
        return all(event.query() for event in self._events)

    def deliver(self) -> None:
        self._then(*(tensor.tolist() for tensor in self._copies))


class SkipCounter:
    """This counts the steps that were skipped, wholly or in part. Optimizers that step together share one.

    The kernels do the counting, in three numbers on each device (`Skips`), so it adds no launch.
    """

    def __init__(self, earlier: int = 0):
        self._earlier = earlier
        self._counts: dict[torch.device, Tensor] = {}
        self._opened: dict[torch.device, Tensor] = {}  # those of the step that is under way
        self._home: Tensor | None = None  # those that had the last step's decision
        self._records: Sequence[StepRecord] = ()
        self._is_scaled = False
        self._steps = 0
        self._pending: list[_HostCopies] = []
        self._seen = 0.0  # the count at the last look
        self._has_warned = False  # of a non-finite gradient
        self._warned_streak = -1.0  # the count before the last streak that was warned of

    def total(self) -> int:
        """Returns the count. It waits for the device, and gives any warning that is due."""
        self.look(wait=True)
        return self._earlier + int(sum(_count(counts.tolist()) for counts in self._counts.values()))

    def raise_to(self, count: int) -> None:
        self._earlier += max(0, count - self.total())

    def begin_step(self) -> None:
        self._opened = {}

    def on(self, device: torch.device) -> tuple[Tensor, bool]:
        """Returns a device's numbers, and whether this is their first use in the step."""
        if device not in self._counts:
            self._counts[device] = upload(array("d", [0] * len(Skips)), torch.float64, device)
        opens_step = device not in self._opened
        self._opened[device] = self._counts[device]
        return self._counts[device], opens_step

    def end_step(self, records: Sequence[StepRecord], is_scaled: bool) -> None:
        """Counts the step once. `records` are those of all its optimizers."""
        self._records, self._is_scaled = records, is_scaled
        if not self._opened:  # a pipeline stage without parameters still counts the skips of the others
            if records[0].may_skip and (norm := records[0].norm):
                self.on(norm.deciding.device)[0][Skips.EARLIER] += ~(norm.deciding < math.inf)
            return
        self._home, *others = sorted(self._opened.values(), key=lambda counts: counts.is_cpu)
        for other in others:  # a step counts once, however many devices have met it
            latest = other[Skips.LATEST]
            self._home[Skips.LATEST].add_(latest if other.is_cpu else latest.to(self._home.device))
            latest.zero_()

    def look(self, *, wait: bool = False) -> None:
        """Gives the warnings whose facts have reached the host, and now and then sends for the count."""
        self._steps += 1
        self._deliver(wait)
        if self._home is None or self._pending:
            return
        if wait or self._home.is_cpu or self._steps % _STEPS_BETWEEN_LOOKS == 0:
            self._pending.append(_HostCopies([self._home], self._read_count))
            self._deliver(wait)

    def _deliver(self, wait: bool) -> None:
        while self._pending and self._pending[0].have_arrived(wait):
            self._pending.pop(0).deliver()

    def _read_count(self, counts: list[float]) -> None:
        count, seen = _count(counts), self._seen
        self._seen = count
        if count > seen and not (self._has_warned or self._is_scaled):
            self._send_for(StepSums.ever_nonfinite, partial(self._warn_of_first, self._records[0]))
        streak = counts[Skips.STREAK] + 1 if counts[Skips.LATEST] else 0
        limit = _STREAK_UNDER_LOSS_SCALING if self._is_scaled else _STREAK
        if streak >= limit and count - streak != self._warned_streak:
            self._warned_streak = count - streak
            self._send_for(lambda sums: sums.collect()[Norm.GRADIENT], partial(_warn_of_streak, int(streak)))

    def _send_for(
        self, read: Callable[[StepSums], Tensor], then: Callable[[dict[str, float], list[float]], None]
    ) -> None:
        """Sends for what `read` gives of the last step, by name, and for its `sum_squares` and `deciding`."""
        sums, norm = [one for record in self._records for one in record.sums], self._records[0].norm
        names = [info.name for one in sums for info in one.infos]
        totals = torch.stack([norm.sum_squares, norm.deciding]) if norm else torch.empty(0, device="cpu")

        def by_name(totals: list[float], *rows: list[float]) -> None:
            values = dict.fromkeys(names, 0.0)
            for name, value in zip(names, (value for some in rows for value in some)):
                values[name] += value
            then(values, totals)

        self._pending.append(_HostCopies([totals, *map(read, sums)], by_name))

    def _warn_of_first(self, record: StepRecord, flags: dict[str, float], _: Any) -> None:
        names = [name for name, flag in flags.items() if flag]
        if not names and record.norm and record.norm.spiked is not None:
            return  # it may have been a spike
        self._has_warned = True
        culprit = f"The gradient of {_listed(names)}" if names else "A gradient or an update"
        warn(
            f"{culprit} had a NaN, an infinity or a value that would overflow, which was kept out of the "
            "weights. A step that measures the gradient norm, as for clipping, skips every parameter. Any "
            "other step still updates the rest. optimizer.skipped_steps counts both kinds, and this warning "
            "is shown only once."
        )


def _count(counts: Sequence[float]) -> float:
    return counts[Skips.EARLIER] + (counts[Skips.LATEST] != 0)


def _listed(names: Sequence[str]) -> str:
    others = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + others


def _warn_of_streak(length: int, squares: dict[str, float], totals: list[float]) -> None:
    """Warns without a collective, so it knows only this rank's shards."""
    where = " on this rank" if is_distributed() else ""
    total, deciding = totals or (0.0, 0.0)
    blame = ""  # by now the streak may have ended, and these gradients be sound
    if names := [name for name, value in squares.items() if not math.isfinite(value)]:
        blame = (
            f" The last one had a NaN or an infinity{where} in the gradient of {_listed(names)}. "
            "nonfinite_gradients() lists them all."
        )
    elif not math.isfinite(total):
        blame = " The last one had a NaN or an infinity. nonfinite_gradients() lists the parameters."
    elif squares and not math.isfinite(deciding):
        largest = sorted(squares, key=squares.__getitem__, reverse=True)[:_MOST_NAMED]
        shown = [name for name in largest if squares[name] >= 0.01 * squares[largest[0]]]
        blame = (
            f" The last one had a gradient norm of {math.sqrt(total):.3g}, with the largest gradients{where} "
            f"in {', '.join(shown)}. If such norms are normal now, raise skip_above or skip_above_median."
        )
    warn(f"At least {length} steps in a row were skipped{'' if totals else ', wholly or in part'}.{blame}")
