"""Keeps torch's schedulers, whose lists have an item for each group, in step with an optimizer's groups."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from .callers import instances_of
from .param_groups import Group

_RATES = ("base_lrs", "max_lrs", "min_lrs", "_last_lr")
_OTHERS = ("lr_lambdas", "base_momentums", "max_momentums")


def schedulers_of(groups: Sequence[Group]) -> Iterator[tuple[Any, list[Group], int]]:
    """Each with all its groups, and the place of these. An optimizer has no reference to its schedulers."""
    for scheduler in instances_of(LRScheduler):
        scheduled = list(getattr(vars(scheduler).get("optimizer"), "param_groups", ()))
        for start in (index for index, group in enumerate(scheduled) if group is groups[0]):
            yield scheduler, scheduled, start


def is_positional(scheduler: Any) -> bool:
    """Ours keeps nothing for each group."""
    return not hasattr(scheduler, "num_steps")


def resize_schedulers(groups: Sequence[Group], old_count: int) -> None:
    """A new group gets the first one's schedule, at its own lr."""
    for scheduler, scheduled, start in schedulers_of(groups) if len(groups) != old_count else ():
        for name in (*_RATES, *_OTHERS):
            values = vars(scheduler).get(name)
            if not isinstance(values, list) or len(values) == len(scheduled):
                continue
            new = [values[start]] * (len(groups) - old_count)
            if name in _RATES and (unit := _first_lr(groups[0])):
                new = [value * (_first_lr(group) / unit) for value, group in zip(new, groups[old_count:])]
            kept = start + min(old_count, len(groups))
            setattr(scheduler, name, [*values[:kept], *new, *values[start + old_count :]])


def rebase_schedulers(groups: Sequence[Group]) -> None:
    """Puts the groups' own rates back into schedulers that have loaded those of other groups."""
    for scheduler, scheduled, _ in schedulers_of(groups):
        if is_positional(scheduler) and "base_lrs" in vars(scheduler):
            scheduler.base_lrs = list(map(_first_lr, scheduled))


def _first_lr(group: Group) -> float:
    return float(group["initial_lr" if "initial_lr" in group else "lr"])
