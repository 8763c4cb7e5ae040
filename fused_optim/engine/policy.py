"""A step's policy says what it measures, and turns that into a decision to clip, unscale or skip."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..planning.device_plan import ClipDecision
from ..planning.hyperparameters import Hyperparameters
from ..state.settings import Settings
from ..tensors import dtensor
from .scopes import Scopes

_LIMITS = ("max_grad_norm", "skip_above", "skip_above_median")
STEP_SETTINGS = (*_LIMITS, "skip_nonfinite", "track_norms")
"""Optimizers that step together must agree in these."""


class LossScale(NamedTuple):
    """A loss scaler leaves this on an optimizer for one step, which then skips if a gradient overflowed."""

    grad_scale: Tensor | None = None  # None once the gradients have been unscaled
    found_inf: Tensor | None = None  # None if the step must find out

    @classmethod
    def left_on(cls, optimizer: object) -> "LossScale | None":
        values = [getattr(optimizer, name, None) for name in cls._fields]
        if all(value is None for value in values):
            return None
        found = (torch.tensor(v, device="cpu") if isinstance(v, int | float) else v for v in values)
        return cls(*(v if v is None else dtensor.local(v).reshape(()) for v in found))


class GradNorm(NamedTuple):
    """This is what a step has measured of its gradients. It stays on the device."""

    sum_squares: Tensor  # of the unscaled gradients. Without `dtype`, it only says if they are finite.
    dtype: torch.dtype | None
    spiked: Tensor | None = None  # `sum_squares`, but infinite above a threshold, if there is one
    loss_scale: Tensor | None = None  # only where norms are tracked
    by_scope: Tensor | None = None  # the sums of the groups without a scope, and then of each of `scopes`
    scopes: Sequence[str] = ()

    @property
    def deciding(self) -> Tensor:
        """This is not finite in a step that must be skipped."""
        return self.sum_squares if self.spiked is None else self.spiked

    def value(self) -> Tensor | None:
        """Returns the norm. Working it out only when it is read saves a step two launches."""
        return None if self.dtype is None else self.sum_squares.sqrt().to(self.dtype)

    def copy_(self, other: "GradNorm") -> None:
        for own, theirs in zip(self, other):
            if isinstance(own, Tensor) and isinstance(theirs, Tensor):
                own.copy_(theirs)


class Policy(NamedTuple):
    """This says what one step must find out before it updates anything."""

    measures: bool  # whether a pass sums the gradients' squares
    tracks: bool  # whether `norms()` is wanted
    loss_scale: LossScale | None = None
    scopes: Scopes | None = None

    @classmethod
    def of(cls, all_settings: Sequence[Settings], loss_scale: LossScale | None) -> "Policy":
        tracks = any(settings["track_norms"] for settings in all_settings)
        has_limit = any(settings[name] is not None for settings in all_settings for name in _LIMITS)
        measures = has_limit or any(settings["skip_nonfinite"] for settings in all_settings)
        if loss_scale:  # a step that is skipped has no other pass over the gradients
            measures = measures or loss_scale.found_inf is None or tracks
        return cls(measures, tracks, loss_scale)

    @property
    def needs_norm(self) -> bool:
        """This says whether the ranks must share a sum, if only to agree on an overflow."""
        return self.measures or self.loss_scale is not None

    def decision(self, number: int, hyper: Hyperparameters, norm: GradNorm | None) -> ClipDecision:
        """Returns the decision for one of the step's optimizers."""
        if norm is None:
            return ClipDecision()
        factors = None
        if self.scopes and norm.by_scope is not None:
            factors = self.scopes.clip_factors(number, hyper, norm.by_scope)
        grad_scale = self.loss_scale.grad_scale if self.loss_scale else None
        return ClipDecision(norm.deciding, grad_scale, factors, self.measures)
