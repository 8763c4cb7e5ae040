"""torch's `GradScaler` leaves out a step whose gradients have overflowed. The reads must still show it."""

from collections.abc import Sequence

import torch

from ..common.clip_scopes import has_scope
from ..tensors.frameworks import is_distributed
from ..tensors.gradients import gradient_of
from .policy import LossScale, Policy
from .runtime import Runtime, shared_skips
from .step import step


def record_skip(runtimes: Sequence[Runtime]) -> None:
    """Counts a skipped step, and leaves its norms where a step would have measured them."""
    if not runtimes:
        return
    policy = Policy.of([runtime.run.settings for runtime in runtimes], None)
    has_scopes = any(has_scope(group) for runtime in runtimes for group in runtime.run.groups)
    if policy.measures or policy.tracks or has_scopes:
        step(runtimes, LossScale(found_inf=torch.ones((), device="cpu")))
        return
    if not is_distributed() and _has_overflow(runtimes):  # measuring finds it again, and the names
        step(runtimes, LossScale())
        return
    # A step that measures nothing may send no message to other ranks, so this sends none either.
    skips = shared_skips(runtimes)
    skips.raise_to(skips.total() + 1)
    for runtime in runtimes:
        runtime.last, runtime.run.grad_norm = None, None


def _has_overflow(runtimes: Sequence[Runtime]) -> bool:
    """Returns whether the gradients still show it, which they do not once they are clipped by value."""
    grads = (gradient_of(param) for runtime in runtimes for param, _, _ in runtime.params())
    return any(grad is not None and not grad.isfinite().all() for grad in grads)
