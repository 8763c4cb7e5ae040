"""Accelerate wraps an optimizer without telling it, loads its state dict back, and saves only rank 0's."""

from typing import Any

from ..base import BaseOptimizer
from ..multi import MultiOptimizer
from ..optimizer import FusedOptimizer


def _before_prepare(optimizer: FusedOptimizer | MultiOptimizer) -> bool:
    """Accelerate reads `_is_accelerate_prepared` just before it wraps an optimizer."""
    for child in optimizer._ours if isinstance(optimizer, MultiOptimizer) else [optimizer]:
        child.register_state_dict_pre_hook(_check_that_all_is_saved)
        # `prepare` would otherwise make all the state, in its larger saved form, before the first step.
        child._runtime.defers_next_save = True
    return False


def _check_that_all_is_saved(optimizer: Any) -> None:
    runtime = optimizer._runtime
    if runtime.run.parallelism.divides_state and runtime.consolidated is None:
        raise RuntimeError(
            "use_distributed_optimizer shards the state, but Accelerate and Trainer save only rank 0's. "
            "Turn it off, or use FSDP2. Or prepare the optimizer with device_placement=False, and call "
            "its consolidate_state_dict() on every rank before each save."
        )


BaseOptimizer._is_accelerate_prepared = property(_before_prepare)  # type: ignore[attr-defined]
