"""Times the methods, and binds each batch to the best."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fused_optim_kernels.interface import Backend, Iteration, Launch, Method
from fused_optim_kernels.introspection import warn
from fused_optim_kernels.restarts import Polynomial
from fused_optim_kernels.table import matrix_scale

from .cache import Cache, Choice, ShapeClass
from .modes import begin_plan, current_mode, first_proposed, ranks_can_agree
from .progress import Progress

CLASS_SECONDS, PLAN_SECONDS = 60.0, 180.0  # after which no further method is tried. Compiling counts.

_OFF = "tuning is off"
_REPEATS = 3
_MARGIN = 0.97  # a method must beat the best so far by more than the timer's noise


def _seconds_on_gpu(run: Launch, device: torch.device) -> float:
    with torch.cuda.device(device):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        run()
        end.record()
        end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


TIMERS: dict[str, Callable[[Launch, torch.device], float]] = {"cuda": _seconds_on_gpu}
"""This has the timer for each type of device. Other devices are not tuned."""


class Decision(NamedTuple):
    """A Decision is a choice, with where this process got it."""

    choice: Choice
    source: str


_decisions: dict[tuple[torch.device, ShapeClass], Decision] = {}


def describe_choices(device: torch.device, cached: bool = False) -> list[str]:
    """Returns a line for each choice made in this process, and with `cached`, for the others on disk."""
    found = [(shape.label, *made) for (own, shape), made in _decisions.items() if own == device]
    lines: list[str] = []
    if cached and device.type in TIMERS:
        others, lines = Cache(device).others(shape for own, shape in _decisions if own == device)
        found += [(label, choice, "cached") for label, choice in others]
    for label, (method, seconds), source in found:
        timing = ", untimed" * (source != _OFF)
        if method in seconds:
            first, its_seconds = next(iter(seconds.items()))
            timing = f", {1e3 * seconds[method]:.3g} ms"
            timing += f" against {1e3 * its_seconds:.3g} for {first}" * (first != method)
        lines.append(f"{label}: {method} ({source}{timing})")
    return lines


def _fastest(default: str, seconds: dict[str, float]) -> str:
    best = default
    for name, own in seconds.items():
        if own < _MARGIN * seconds.get(best, math.inf):
            best = name
    return best


def _in_stages(methods: dict[str, Method], seconds: dict[str, float]) -> Iterator[tuple[str, int]]:
    """Yields each method to time, and about how many follow it. The caller fills in `seconds` meanwhile.

    The first stage has each symmetric kernel's first method. The second has the winner's other forms and
    general kernels. It has the other form of BLAS too, since that compiles nothing.
    """
    by_kernel: dict[str, list[str]] = {}
    for name, method in methods.items():
        by_kernel.setdefault(method.symmetric, []).append(name)

    def second_stage() -> list[str]:
        winner = methods[_fastest(next(iter(methods)), seconds)].symmetric
        return [name for kernel in by_kernel if kernel in (winner, "blas") for name in by_kernel[kernel][1:]]

    for done, names in enumerate(by_kernel.values(), 1):
        yield names[0], len(by_kernel) - done + len(second_stage())
    names = second_stage()
    for done, name in enumerate(names, 1):
        yield name, len(names) - done


class Tuner:
    """A Tuner binds each batch of one device's plan to the best method for its shape."""

    def __init__(self, backend: Backend, device: torch.device, shapes: int):
        """`shapes` is about how many shape classes the plan has. Only the progress lines use it."""
        self._backend, self._device = backend, device
        self._mode = begin_plan()
        self._is_tuning: bool | None = None  # known once there is a choice
        self._deadline = time.monotonic() + PLAN_SECONDS
        self._progress = Progress(device, shapes)
        self._methods: dict[ShapeClass, Method] = {}
        self._iterations: dict[tuple[ShapeClass, int, int], Iteration] = {}

    def is_out_of_date(self) -> bool:
        return self._is_tuning is not None and self._mode != current_mode()

    def forget_buffers(self) -> None:
        self._iterations.clear()

    def iteration(self, buffers: Sequence[Tensor], steps: tuple[Polynomial, ...]) -> Iteration:
        """Returns the best method's iteration on these buffers. Tuning may overwrite them."""
        count, rows, columns = buffers[0].shape
        shape = ShapeClass(rows, columns, buffers[0].dtype, steps)
        if shape not in self._methods:
            self._methods[shape] = self._choose(shape, buffers)
        key = shape, count, buffers[0].data_ptr()
        if key not in self._iterations:
            self._iterations[key] = self._backend.iteration(buffers, steps, self._methods[shape])
        return self._iterations[key]

    def _choose(self, shape: ShapeClass, buffers: Sequence[Tensor]) -> Method:
        methods = {str(method): method for method in self._backend.methods(buffers[0])}
        default = next(iter(methods))
        if len(methods) == 1 or not shape.steps or self._device.type not in TIMERS:
            return methods[default]
        if self._is_tuning is None:
            self._is_tuning = (ranks_can_agree(self._mode) and self._mode == "on") or self._mode == "pinned"
        if self._is_tuning:
            decision = self._decide(shape, buffers, methods)
        else:
            decision = Decision(Choice(default, {}), _OFF)
        _decisions[self._device, shape] = decision
        return methods[decision.choice.method]

    def _decide(self, shape: ShapeClass, buffers: Sequence[Tensor], methods: dict[str, Method]) -> Decision:
        cache, is_pinned = Cache(self._device), self._mode == "pinned"
        cached = cache.load(shape, methods, must_exist=is_pinned)
        own = cached or self._measure(shape, buffers, methods, cache)
        agreed = first_proposed(cache.key(shape), own.method) or own.method
        if agreed not in methods or (agreed != own.method and is_pinned):
            raise RuntimeError(
                f"For {shape.label}, this rank has the method {own.method}, from {cache.folder}, but another "
                f"rank has {agreed}. Give every rank the same release and the same tuning folder."
            )
        choice = own._replace(method=agreed)
        if choice != cached:
            cache.save(shape, choice)
        source = "pinned" if is_pinned else "cached" if cached else "measured"
        return Decision(choice, source if agreed == own.method else "another rank's choice")

    def _measure(
        self, shape: ShapeClass, buffers: Sequence[Tensor], methods: dict[str, Method], cache: Cache
    ) -> Choice:
        deadline = min(self._deadline, time.monotonic() + CLASS_SECONDS)
        seconds: dict[str, float] = {}
        for name, remaining in _in_stages(methods, seconds):
            if time.monotonic() >= deadline:
                cache.warn_once(
                    "time",
                    f"Tuning ran out of time at {shape.label}, and keeps the best method so far. To tune "
                    f"again, now that more kernels are compiled, delete {cache.folder} before the next run.",
                )
                break
            self._progress.report(len(self._methods) + 1, shape, name, remaining)
            try:
                iteration = self._backend.iteration(buffers, shape.steps, methods[name])
            except Exception as error:  # Triton's errors share no class
                warn(
                    f"Tuning leaves out the method {name}, which cannot be built for {self._device}: {error}"
                )
                continue
            seconds[name] = self._time(iteration, buffers[0])
        return Choice(_fastest(next(iter(methods)), seconds), seconds)

    def _time(self, iteration: Iteration, batch: Tensor) -> float:
        # On zeros a GPU draws less power, and runs faster. The global generator is the user's.
        generator = torch.Generator(self._device)
        deviation = matrix_scale(batch.dtype) / math.sqrt(batch[0].numel())
        times = []
        for _ in range(1 + _REPEATS):  # the first warms up
            batch.normal_(std=deviation, generator=generator)
            times.append(TIMERS[self._device.type](iteration.run, self._device))
        return min(times[1:])
