"""Keeps torch's schedulers working when an optimizer changes its own number of groups."""

import gc
from collections.abc import Sequence

from torch.optim.lr_scheduler import LRScheduler

from .param_groups import Group

_RATES = ("base_lrs", "max_lrs", "min_lrs", "_last_lr")
_OTHERS = ("lr_lambdas", "base_momentums", "max_momentums")


def resize_schedulers(groups: Sequence[Group], old_count: int) -> None:
    """Their lists have an item for each group. A new group gets the first one's schedule, at its own lr.

    An optimizer has no reference to its schedulers, so they are searched for. That is rare, and takes as
    long as a garbage collection.
    """
    if len(groups) == old_count:
        return
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, LRScheduler)}
    for scheduler in (one for one in objects if type(one) in kinds):
        scheduled = getattr(vars(scheduler).get("optimizer"), "param_groups", ())
        start = next((index for index, group in enumerate(scheduled) if group is groups[0]), None)
        for name in (*_RATES, *_OTHERS):
            values = vars(scheduler).get(name)
            if start is None or not isinstance(values, list) or len(values) == len(scheduled):
                continue
            new = [values[start]] * (len(groups) - old_count)
            if name in _RATES and (unit := _first_lr(groups[0])):
                new = [value * (_first_lr(group) / unit) for value, group in zip(new, groups[old_count:])]
            kept = start + min(old_count, len(groups))
            setattr(scheduler, name, [*values[:kept], *new, *values[start + old_count :]])


def _first_lr(group: Group) -> float:
    return float(group["initial_lr" if "initial_lr" in group else "lr"])
