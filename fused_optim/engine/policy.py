"""A step's policy says what it measures, and turns that into a decision to clip, unscale or skip."""

import math
from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fused_optim_kernels.interface import CLIP_EPS
from fused_optim_kernels.table import upload, upload_integers

from ..planning.device_plan import ClipDecision
from ..planning.hyperparameters import Hyperparameters
from ..state.settings import Settings
from ..tensors import dtensor

WINDOW = 32
"""The median is taken over this many norms. Spikes count too, or a lasting rise would stop the run."""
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


def scope_names(hypers: Sequence[Hyperparameters]) -> list[dict[int, str]]:
    """Returns the names of the scopes, for each optimizer of a step, by group."""
    prefixes = [f"optimizers[{number}]." if len(hypers) > 1 else "" for number in range(len(hypers))]
    return [
        {index: scope.name or f"{prefix}param_groups[{index}]" for index, scope in hyper.scopes.items()}
        for prefix, hyper in zip(prefixes, hypers)
    ]


class Scopes:
    """These are the scopes of one step. Number 0 is that of the groups which have none.

    Attributes:
        of_groups: For each optimizer, each group's number.
    """

    def __init__(self, hypers: Sequence[Hyperparameters], of_all_stages: Iterable[str] | None):
        """Numbers them alike on all pipeline stages, whichever scopes each has itself."""
        own = scope_names(hypers)
        own_names = {name for names in own for name in names.values()}
        self.names = sorted(own_names if of_all_stages is None else of_all_stages)
        numbers = {name: number for number, name in enumerate(self.names, 1)}
        self.of_groups = [[0] * len(hyper.algorithms) for hyper in hypers]
        limits: dict[str, float] = {}
        for hyper, of_groups, names in zip(hypers, self.of_groups, own):
            for index, name in names.items():
                limit = hyper.scopes[index].threshold(hyper.max_grad_norm)
                if limits.setdefault(name, limit) != limit:
                    raise ValueError(
                        f"The groups of clip_scope {name!r} must have the same max_grad_norm, but "
                        f"param_groups[{index}] has {limit}, and an earlier group has {limits[name]}. A "
                        "group that sets no max_grad_norm uses the optimizer's."
                    )
                of_groups[index] = numbers[name]

    def clip_factors(self, number: int, hyper: Hyperparameters, by_scope: Tensor) -> Tensor:
        """Returns the factors for the groups of optimizer `number`, from each scope's sum of squares."""
        values = array("d", [hyper.max_grad_norm or math.inf]) * len(hyper.algorithms)
        for index, scope in hyper.scopes.items():
            values[index] = scope.threshold(hyper.max_grad_norm)
        limits = upload(values, torch.float64, by_scope.device)
        norms = by_scope.sqrt()[upload_integers(self.of_groups[number], by_scope.device)]
        # The C++ kernels rely on a NaN without a payload.
        factors = (limits / (norms + CLIP_EPS)).clamp(max=1).nan_to_num(nan=math.nan)
        return torch.where(limits < math.inf, factors, 1)


def recent_norms(saved: Sequence[float]) -> Tensor | None:
    """Returns the window of saved norms, oldest first. A norm that has not been seen yet is infinite."""
    if not saved:
        return None
    return torch.tensor([*[math.inf] * WINDOW, *saved][-WINDOW:], dtype=torch.float64, device="cpu")


def saved_norms(recent: Tensor | None) -> Sequence[float]:
    return () if recent is None else list(filter(math.isfinite, recent.tolist())) or ()


def detect_spike(
    sum_squares: Tensor, limit: float | None, factor: float | None, recent: Tensor | None
) -> Tensor:
    """Returns `sum_squares`, or infinity for a spike. With a `factor`, the norm joins `recent`."""
    norm = sum_squares.sqrt()
    is_spike = norm > (limit or math.inf)
    if factor:
        assert recent is not None
        is_spike = is_spike | ((recent * factor < norm).sum() > WINDOW // 2)  # a median, without a sort
        counts = (norm > 0) & (norm < math.inf)
        recent.copy_(torch.where(counts, torch.cat([recent[1:], norm[None]]), recent))
    return torch.where(is_spike, math.inf, sum_squares)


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
