"""The learning rate and weight decay after a number of steps. The formulas are Megatron-LM's."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from . import written

# Each falls from 1 to 0 as its argument goes from 0 to 1.
_FALLS: dict[str, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "exponential": lambda done: 2 * 0.5**done - 1,
    "minus_sqrt": lambda done: 1 - math.sqrt(done),
}
READERS: dict[str, written.Reader] = {
    "init_lr": written.real,
    "max_lr": written.real,
    "min_lr": written.real,
    "lr_warmup_steps": written.integer(least=0),
    "lr_decay_steps": written.integer(least=1),
    "lr_decay_style": written.one_of("constant", "linear", "cosine", "inverse-square-root", "WSD"),
    "start_wd": written.real,
    "end_wd": written.real,
    "wd_incr_steps": written.optional(written.integer(least=0)),
    "wd_incr_style": written.one_of("constant", "linear", "cosine"),
    "wsd_decay_steps": written.optional(written.integer(least=0)),
    "lr_wsd_decay_style": written.one_of(None, *_FALLS),
}


@dataclass
class Curves:
    init_lr: float
    max_lr: float
    min_lr: float
    lr_warmup_steps: int
    lr_decay_steps: int
    lr_decay_style: str
    start_wd: float
    end_wd: float
    wd_incr_steps: int | None
    wd_incr_style: str
    wsd_decay_steps: int | None
    lr_wsd_decay_style: str | None

    def __post_init__(self) -> None:
        for name, read in READERS.items():
            setattr(self, name, read(name, getattr(self, name)))
        self.lr_wsd_decay_style = self.lr_wsd_decay_style or "exponential"

        for low, high in (("min_lr", "max_lr"), ("init_lr", "max_lr"), ("start_wd", "end_wd")):
            if getattr(self, low) > getattr(self, high):
                raise ValueError(f"{self._show(low)} must not be above {self._show(high)}.")
        if self.lr_warmup_steps >= self.lr_decay_steps:
            raise ValueError(
                f"{self._show('lr_warmup_steps')} must be below {self._show('lr_decay_steps')}, "
                "which includes the warm-up."
            )
        room = self.lr_decay_steps - self.lr_warmup_steps
        if self.lr_decay_style == "WSD" and not 0 < (self.wsd_decay_steps or 0) <= room:
            raise ValueError(
                f"WSD needs wsd_decay_steps from 1 to the {room} steps after the warm-up, "
                f"but it is {self.wsd_decay_steps}."
            )
        if self.wd_incr_style == "constant" and self.start_wd != self.end_wd:
            raise ValueError(
                f"wd_incr_style='constant' contradicts {self._show('start_wd')} and {self._show('end_wd')}."
            )
        if self.wd_incr_style != "constant" and not self.wd_incr_steps:
            raise ValueError(f"{self._show('wd_incr_style')} needs wd_incr_steps above 0.")

    def _show(self, name: str) -> str:
        return f"{name}={getattr(self, name)!r}"

    def lr(self, steps: int) -> float:
        warmup, end, style = self.lr_warmup_steps, self.lr_decay_steps, self.lr_decay_style
        if steps < warmup:
            return self.init_lr + (self.max_lr - self.init_lr) * steps / warmup
        if style == "constant" or steps == warmup:
            return self.max_lr
        if steps > end:
            return self.min_lr
        if style == "inverse-square-root":
            return max(self.min_lr, self.max_lr * math.sqrt(max(warmup, 1) / steps))
        length = end - warmup
        if style == "WSD":
            assert self.wsd_decay_steps
            assert self.lr_wsd_decay_style
            length, style = self.wsd_decay_steps, self.lr_wsd_decay_style
            if steps <= end - length:
                return self.max_lr
        return self.min_lr + _FALLS[style](1 - (end - steps) / length) * (self.max_lr - self.min_lr)

    def weight_decay(self, steps: int) -> float:
        if self.wd_incr_style == "constant" or not self.wd_incr_steps or steps >= self.wd_incr_steps:
            return self.end_wd
        risen = _FALLS[self.wd_incr_style](1 - steps / self.wd_incr_steps)
        return self.start_wd + risen * (self.end_wd - self.start_wd)
