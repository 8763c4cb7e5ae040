"""Tells a user who is waiting for the first step what tuning is doing."""

import logging
import math
import time

import torch

from .cache import ShapeClass
from .modes import is_first_rank_to

_SECONDS_BETWEEN_LINES = 4.0

_logger = logging.getLogger("fused_optim.tuning")


class Progress:
    """A Progress logs a line every few seconds while one device's plan is tuned.

    The lines have the level WARNING, because Python shows no lower level by default.
    """

    def __init__(self, device: torch.device, shapes: int):
        self._device, self._shapes = device, shapes
        self._has_started = False
        self._last_line = -math.inf
        self._speaks = False

    def report(self, number: int, shape: ShapeClass, method: str, remaining: int) -> None:
        """Notes that `method` is about to be compiled and timed, and that about `remaining` follow it."""
        # Rank 0 may own no matrix, or find its choices in the cache, while the job waits for another rank.
        if not self._has_started and is_first_rank_to("report progress"):
            self._speaks = True
            _logger.warning(
                "fused_optim: compiling and timing Muon's kernels on %s. Later runs reuse the results.",
                self._device,
            )
        self._has_started = True
        if self._speaks and time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            _logger.warning(
                "fused_optim: tuning shape %d of %d, %s: %s, then about %d more methods",
                *(number, self._shapes, shape.label, method, remaining),
            )
