"""These functions keep schedulers in step with an optimizer whose groups change.

torch's schedulers have lists with an item for each group, and an optimizer has no reference to them, so they
are found on the heap. `owner` is any object that is as old as the optimizer.
"""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from fused_optim_kernels.introspection import instances_of

from . import validate
from .param_groups import Group

OWN_SCHEDULERS: "weakref.WeakSet[Any]" = weakref.WeakSet()  # these keep nothing for each group

_RATES = ("base_lrs", "max_lrs", "min_lrs", "_last_lr")
_OTHERS = ("lr_lambdas", "base_momentums", "max_momentums")


def _scheduling(groups: Sequence[Group], among: Iterable[Any]) -> Iterator[tuple[Any, list[Group], int]]:
    """Yields each scheduler of these groups, with all the groups that it has, and where these start."""
    for scheduler in among:
        scheduled = list(getattr(vars(scheduler).get("optimizer"), "param_groups", ()))
        for start in (index for index, group in enumerate(scheduled) if group is groups[0]):
            yield scheduler, scheduled, start


def own_schedulers(groups: Sequence[Group]) -> list[Any]:
    return [scheduler for scheduler, _, _ in _scheduling(groups, list(OWN_SCHEDULERS))]


def torch_schedulers(groups: Sequence[Group], owner: object) -> list[tuple[Any, list[Group], int]]:
    found = instances_of(LRScheduler, made_after=owner)
    return list(_scheduling(groups, [one for one in found if one not in OWN_SCHEDULERS]))


def resize_schedulers(groups: Sequence[Group], old_count: int, owner: object) -> None:
    """Gives each new group the first group's schedule, at its own lr."""
    if len(groups) == old_count:
        return
    for scheduler, scheduled, start in torch_schedulers(groups, owner):
        for name in (*_RATES, *_OTHERS):
            values = vars(scheduler).get(name)
            if not isinstance(values, list) or len(values) == len(scheduled):
                continue
            new = [values[start]] * (len(groups) - old_count)
            if name in _RATES and (unit := peak_lr(groups[0])):
                new = [value * (peak_lr(group) / unit) for value, group in zip(new, groups[old_count:])]
            kept = start + min(old_count, len(groups))
            setattr(scheduler, name, [*values[:kept], *new, *values[start + old_count :]])


def rebase_schedulers(groups: Sequence[Group], owner: object) -> None:
    """Puts the groups' own rates back into schedulers that have loaded those of other groups."""
    for scheduler, scheduled, _ in torch_schedulers(groups, owner):
        if "base_lrs" in vars(scheduler):
            scheduler.base_lrs = list(map(peak_lr, scheduled))


class MomentumCycle:
    """This passes on to AdamW's β₁ the momentum that `OneCycleLR` or `CyclicLR` gives to each group.

    They write one key in all groups, which is `momentum` unless the optimizer's defaults have `betas`.
    """

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}  # each group's momentum, by the group's id

    def follow(self, groups: Sequence[Group]) -> None:
        for group in groups:
            if "max_momentum" not in group or "betas" not in group or "momentum" not in group:
                continue
            momentum, betas = group["momentum"], group["betas"]
            if not (validate.is_sequence(betas) and len(betas) >= 2) or betas[0] is momentum:
                self._seen[id(group)] = momentum
            elif self._seen.get(id(group)) is momentum:  # the user has set β₁, which a resume must keep
                self._seen[id(group)] = group["momentum"] = betas[0]
            else:
                self._seen[id(group)], group["betas"] = momentum, (momentum, *betas[1:])


def peak_lr(group: Group) -> float:
    """Returns a group's lr from before any schedule."""
    return float(group["initial_lr" if "initial_lr" in group else "lr"])
