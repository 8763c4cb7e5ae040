"""A parameter that is unfrozen later joins one optimizer only, however many were built from its model."""

import gc
import weakref
from collections.abc import Mapping, Sequence

from torch import Tensor
from torch.optim import Optimizer

from ..common.param_groups import list_params, params_of
from ..tensors.gradients import gradient_of
from .run_state import RunState

LIVE_RUNS: "weakref.WeakSet[RunState]" = weakref.WeakSet()
"""These are the runs of all of this process's optimizers."""


def _held_by_others(run: RunState, params: Mapping[str, Tensor]) -> set[str]:
    """Returns those that another optimizer has. One that has all our first parameters stands in for us."""
    joined = run.joined(run.groups)
    first = {id(param) for param, name, _ in list_params(run.groups) if name not in joined}
    others = (other.listed_ids(recount=True) for other in list(LIVE_RUNS) if other is not run)
    held = set[int]().union(*(ids for ids in others if not (first and first <= ids)))
    return {name for name, param in params.items() if id(param) in held}


def leave_to_others(run: RunState, params: Mapping[str, Tensor]) -> set[str]:
    """Stops waiting for those that another optimizer updates, and returns their names."""
    if not _held_by_others(run, params):
        return set()
    gc.collect()  # that optimizer may have been deleted
    assert run.model_info
    run.model_info.stop_waiting_for(taken := _held_by_others(run, params))
    return taken


def release_newcomers(run: RunState) -> None:
    """Gives up parameters that joined before their own optimizer was built. Their first gradient decides."""
    due = {name: param for name, param in run.newcomers.items() if gradient_of(param) is not None}
    if not due:
        return
    run.newcomers = {name: param for name, param in run.newcomers.items() if name not in due}
    if taken := leave_to_others(run, due):
        for group in (group for group in run.groups if group["params"]):
            kept = [pair for pair in zip(group["param_names"], group["params"]) if pair[0] not in taken]
            group.update(param_names=[name for name, _ in kept], params=[param for _, param in kept])
        run.set_groups(run.groups)


def divide_absent(runs: Sequence[RunState], others: Sequence[Optimizer]) -> dict[RunState, list[str]]:
    """Gives each parameter that no child has to one child, since a flat checkpoint names no owner."""
    groups = [*(g for run in runs for g in run.groups), *(g for one in others for g in one.param_groups)]
    taken, found = set(map(id, params_of(groups))), {run: list[str]() for run in runs}
    for must_wait in (True, False):
        for run in runs:
            for name, param in run.absent().items():
                assert run.model_info
                if id(param) not in taken and run.model_info.left_out[name].joins_when_trainable == must_wait:
                    taken.add(id(param))
                    found[run].append(name)
    return found
