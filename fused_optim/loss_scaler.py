"""This scales the loss for float16 gradients. The floor and the hysteresis follow Megatron-LM."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import TypedDict

from .backward import scaled_losses
from .base import BaseOptimizer
from .common import validate
from .common.param_groups import error_context
from .planning import cuda_graphs

_FORMAT_VERSION = 1
_COUNTERS = ("growth_tracker", "hysteresis_tracker", "overflows_at_floor")
_LARGEST_SCALE = 2.0**127  # float32's; with gradients of zero, nothing else would stop the growth


class LossScalerOptions(TypedDict, total=False):
    """These are the arguments of `DynamicLossScaler`, for type checkers."""

    initial_scale: float
    min_scale: float
    growth_factor: float
    backoff_factor: float
    growth_interval: int
    hysteresis: int
    patience: int
    enabled: bool


class DynamicLossScaler:
    """This is a loss scaler for float16 training, with a minimum scale and hysteresis.

    Use it like `torch.amp.GradScaler`: call `scale(loss).backward()`, `step(optimizer)` and `update()`. The
    optimizer finds an overflow while it measures the gradient norm, and its kernels unscale before they clip,
    so the gradients are neither scanned twice nor rewritten. All the ranks and pipeline stages that share a
    gradient norm skip the same steps, and so keep the same scale.

    Args:
        initial_scale: The scale at the first step.
        min_scale: The scale never falls below this value.
        growth_factor: The factor by which the scale is multiplied when it grows.
        backoff_factor: The factor by which the scale is multiplied when it shrinks after an overflow.
        growth_interval: The number of consecutive steps without an overflow after which the scale grows.
        hysteresis: The number of overflows, since the scale last grew, at which it first shrinks. Each later
            overflow shrinks it again.
        patience: After this many consecutive overflows at `min_scale`, `update` raises an error. The weights
            are still intact then.
        enabled: If false, nothing is scaled or skipped, so that one training loop serves every precision.

    Examples:
        >>> import torch
        >>> from torch import nn
        >>> from fused_optim import AdamW, DynamicLossScaler
        >>> model = nn.Linear(8, 4)
        >>> optimizer, scaler = AdamW(model), DynamicLossScaler(initial_scale=1024)
        >>> with torch.autocast("cpu", dtype=torch.float16):
        ...     loss = model(torch.ones(8)).float().mean()
        >>> scaler.scale(loss).backward()
        >>> scaler.step(optimizer)
        >>> scaler.update()
        >>> scaler.get_scale()
        1024.0
    """

    def __init__(
        self,
        initial_scale: float = 2.0**15,
        min_scale: float = 1.0,
        *,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 1000,
        hysteresis: int = 2,
        patience: int = 10,
        enabled: bool = True,
    ):
        self._min_scale = _as_scale("min_scale", min_scale)
        if (initial_scale := _as_scale("initial_scale", initial_scale)) < self._min_scale:
            raise ValueError(f"min_scale={min_scale} must not be above initial_scale={initial_scale}.")
        self._growth = validate.positive("growth_factor", growth_factor)
        self._backoff = validate.positive("backoff_factor", backoff_factor)
        if not self._backoff < 1 <= self._growth:
            raise ValueError(
                f"backoff_factor must be below 1 and growth_factor at least 1, but they are {backoff_factor} "
                f"and {growth_factor}."
            )
        self._interval = validate.integer("growth_interval", growth_interval, least=1)
        self._hysteresis = validate.integer("hysteresis", hysteresis, least=1)
        self._patience = validate.integer("patience", patience, least=1)
        self._enabled = validate.flag("enabled", enabled)
        self._start_at(initial_scale, [0, self._hysteresis, 0])

    def _start_at(self, scale: float, counters: list[int]) -> None:
        self._scale = torch.tensor(scale, dtype=torch.float32, device="cpu")
        self._counters = torch.tensor(counters, device="cpu")
        self._norms: dict[int, Tensor] = {}  # of the optimizers that have stepped since the last update
        self._updates_until_check = self._updates_until_stuck(scale, counters[-1])

    def get_scale(self) -> float:
        """Returns the current scale. Reading it waits for the device."""
        return self._scale.item() if self._enabled else 1.0

    def scale(self, loss: Tensor) -> Tensor:
        """Returns the loss times the scale."""
        if not self._enabled:
            return loss
        return scaled_losses.marked(loss * self._scale.to(loss.device))

    def step(self, optimizer: Optimizer) -> None:
        """Steps the optimizer on the unscaled gradients, or skips the step if a gradient is not finite.

        The optimizer's `grad_norm` is the norm of the unscaled gradients.
        """
        if not self._enabled:
            optimizer.step()
            return
        if not isinstance(optimizer, BaseOptimizer):
            raise TypeError(
                f"DynamicLossScaler needs an optimizer of fused_optim, but got {type(optimizer).__name__}. "
                "If that is a wrapper, pass the optimizer inside it. Otherwise use torch.amp.GradScaler."
            )
        if cuda_graphs.capturing_device():
            raise cuda_graphs.refuse_capture("DynamicLossScaler's scale is a new tensor after every update.")
        if id(optimizer) in self._norms:
            raise RuntimeError("This optimizer has already stepped. Call update() after each iteration.")
        attributes = vars(optimizer)
        attributes["grad_scale"] = self._scale
        try:
            optimizer.step()
        finally:
            del attributes["grad_scale"]
        norm = optimizer.grad_norm
        assert norm is not None
        self._norms[id(optimizer)] = norm

    def update(self) -> None:
        """Adjusts the scale, according to whether this iteration's steps overflowed."""
        if not self._enabled:
            return
        if not self._norms:
            raise RuntimeError("No step to update the scale for. Call scaler.step(optimizer) first.")
        norms, self._norms = list(self._norms.values()), {}
        device = norms[0].device
        is_clean = torch.stack([norm.to(device).isfinite() for norm in norms]).all()
        scale, (clean_steps, hysteresis, at_floor) = self._scale.to(device), self._counters.to(device)

        clean_steps = (clean_steps + 1) * is_clean
        grows = clean_steps >= self._interval
        hysteresis = torch.where(grows, self._hysteresis, hysteresis - (~is_clean).long())
        backs_off = ~is_clean & (hysteresis <= 0)
        at_floor = (at_floor + 1) * (~is_clean & (scale <= self._min_scale))
        scale = torch.where(grows, scale * self._growth, torch.where(backs_off, scale * self._backoff, scale))
        self._scale = scale.clamp(self._min_scale, _LARGEST_SCALE)
        self._counters = torch.stack([clean_steps * ~grows, hysteresis, at_floor])
        self._check_not_stuck()

    def _check_not_stuck(self) -> None:
        """Reads the count only when patience could have run out, since that waits for the device."""
        self._updates_until_check -= 1
        if self._updates_until_check > 0:
            return
        at_floor = int(self._counters[-1])
        self._updates_until_check = self._updates_until_stuck(self.get_scale(), at_floor)
        if at_floor >= self._patience:
            raise RuntimeError(
                f"The loss scale is stuck at min_scale={self._min_scale:g}: the last {at_floor} steps at "
                "that scale had an Inf or NaN gradient. They were skipped, so the weights and the state are "
                "intact. Look for an overflow in the forward pass, or lower min_scale, or train in bfloat16."
            )

    def _updates_until_stuck(self, scale: float, at_floor: int) -> int:
        return self._patience - at_floor + int(math.log(self._min_scale / scale, self._backoff))

    def state_dict(self) -> dict[str, Any]:
        """Returns the scale and three counters."""
        counters = dict(zip(_COUNTERS, self._counters.tolist()))
        return {"format_version": _FORMAT_VERSION, "scale": self._scale.item(), **counters}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads a state dict from this class or from Megatron's. If it raises, nothing is changed."""
        saved = {
            "format_version": _FORMAT_VERSION,
            "overflows_at_floor": 0,
            **validate.state_dict(state_dict),
        }
        saved = {key: value.item() if isinstance(value, Tensor) else value for key, value in saved.items()}
        with error_context("The loss scaler's checkpoint"):
            if saved["format_version"] != _FORMAT_VERSION:
                raise ValueError(
                    f"it has format version {saved['format_version']!r}, but this fused_optim reads version "
                    f"{_FORMAT_VERSION}. Upgrade fused_optim."
                )
            if missing := [key for key in ("scale", *_COUNTERS) if key not in saved]:
                raise ValueError(f"it has no {missing[0]}.")
            scale = max(_as_scale("scale", saved["scale"]), self._min_scale)
            counters = [validate.integer(key, saved[key], least=-math.inf) for key in _COUNTERS]
        self._start_at(scale, counters)


def _as_scale(name: str, value: Any) -> float:
    """Returns the scale as float32 holds it."""
    if not 1 / _LARGEST_SCALE <= validate.positive(name, value) <= _LARGEST_SCALE:
        raise ValueError(f"{name} must be between 2**-127 and 2**127, but is {value}.")
    return torch.tensor(value, dtype=torch.float32, device="cpu").item()
