"""What a step shows of itself: each parameter's norms, its skips, and the gradients behind them."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from ..common import torch_private
from .gathering import Source, totals_of
from .norms import Norms, ParamNorms
from .record import StepRecord

__all__ = ["Monitoring", "Source"]


class Monitoring:
    """The methods for that, which our optimizers and `MultiOptimizer` share."""

    def _sources(self, reader: str) -> Sequence[Source]:
        raise NotImplementedError

    @torch_private.never_compiled
    def norms(self) -> Norms:
        """Each trainable parameter's gradient, update and weight norms in the last step, by name.

        That step needs `track_norms`. The norms are of whole tensors, under any sharding. It waits for the
        device, and on several ranks it is a collective, with the same result on all.
        """
        sources = self._sources("norms()")
        problem = (
            "norms() needs a step that tracked them. Pass track_norms=True, or set optimizer.track_norms = "
            "True, on every rank, and then take a step."
        )
        record = _require(sources, lambda record: record.is_tracked, problem)
        totals = totals_of(sources, with_weights=True)
        found = {
            name: ParamNorms(math.sqrt(gradient), math.sqrt(update), math.sqrt(weight), round(numel))
            for name, (gradient, update, weight, numel) in totals.items()
        }
        return Norms(found, record.was_skipped())

    @torch_private.never_compiled
    def nonfinite_gradients(self) -> list[str]:
        """The names of the parameters whose gradients held a NaN or an infinity in the last step.

        With `skip_nonfinite=False`, that step must have clipped or tracked norms. It waits for the device,
        and on several ranks it is a collective, with the same result on all.
        """
        sources = self._sources("nonfinite_gradients()")
        problem = (
            "nonfinite_gradients() needs a step that looked at the gradients. Take a step first, without "
            "skip_nonfinite=False, or with max_grad_norm or track_norms."
        )
        first = sources[0].record
        if first and first.norm and first.norm.sum_squares.isfinite():  # as it then is on every rank
            return []
        _require(
            sources, lambda record: record.has_gradients or (record.may_skip and not record.norm), problem
        )
        return [
            name for name, own in totals_of(sources, with_weights=False).items() if not math.isfinite(own[0])
        ]

    @property
    def scope_norms(self) -> dict[str, Tensor]:
        """The last step's gradient norm in each clipping scope, as 0-d tensors on the device.

        The groups without a scope are under `""`. It is empty if no group has one, and is no collective.
        """
        record = self._sources("scope_norms")[0].record
        if not (record and (norm := record.norm) and norm.by_scope is not None):
            return {}
        return dict(zip(["", *norm.scopes], norm.by_scope.sqrt().to(norm.dtype)))


def _require(sources: Sequence[Source], test: Callable[[StepRecord], bool], problem: str) -> StepRecord:
    """If one rank's step fails the test, all raise."""
    records = [source.record for source in sources if source.record]
    fails = len(records) < len(sources) or not all(map(test, records))
    for group in (records[0].stage, records[0].pipeline) if records else ():
        fails = group.any_of([fails])[0] if group else fails
    if fails:
        raise RuntimeError(problem)
    return records[0]
