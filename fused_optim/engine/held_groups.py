"""A load writes into the list, the dicts and the tensors of options that a user may still hold."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..common.param_groups import Group
from ..state.metadata import LIST_KEYS
from .run_state import RunState


def _leaves(group: Group) -> Iterator[tuple[tuple[str, int], Any]]:
    """Yields each option, or each item of a pair such as `betas`, with its key and index."""
    for key, value in group.items():
        if key not in LIST_KEYS:
            items = enumerate(value) if isinstance(value, tuple | list) else [(-1, value)]
            yield from (((key, index), item) for index, item in items)


class Backup:
    """This is a run's groups as they are now, down to the values of their tensors."""

    def __init__(self, run: RunState):
        for link in run.links:
            link.follow()
        self.run, self._list = run, run.groups
        self.contents = [g | {key: list(g[key]) for key in LIST_KEYS if key in g} for g in run.groups]
        self._dicts = list(run.groups)
        tensors = {id(v): v for group in run.groups for _, v in _leaves(group) if isinstance(v, Tensor)}
        self._values = [(tensor, tensor.detach().clone()) for tensor in tensors.values()]

    @torch.no_grad()
    def restore(self) -> None:
        for group, contents in zip(self._dicts, self.contents):
            group.clear()
            dict.update(group, contents)  # past any CUDA graph's guard, since these are its own values
        for tensor, values in self._values:
            tensor.copy_(values)
        self._list[:] = self._dicts
        self.run.set_groups(self._list)


def write_into(held: list[Group], loaded: Sequence[Group]) -> None:
    """Makes `held` equal to `loaded`. Each dict goes to the first loaded group that has its parameters."""
    owners = {id(param): index for index, group in enumerate(held) for param in group["params"]}
    free, homes = dict(enumerate(held)), list[Group]()
    for index, group in enumerate(loaded):
        wanted = [owners.get(id(param), -1) for param in group["params"]] or [index]
        found = next((one for one in wanted if one in free), None)
        is_kept = found is not None and bool(group["params"] or not held[found]["params"])
        homes.append(free.pop(found) if found is not None and is_kept else {})
    contents = list(map(dict, loaded))
    _keep_tensors(homes, contents)
    for home, group in zip(homes, contents):
        home.clear()
        home.update(group)
    held[:] = homes


@torch.no_grad()
def _keep_tensors(held: Sequence[Group], loaded: Sequence[Group]) -> None:
    """Fills each tensor option with its loaded value, unless groups that share it need different ones."""
    uses = defaultdict[Tensor, list[tuple[Group, tuple[str, int], Any]]](list)
    for old, new in zip(held, loaded):
        values = dict(_leaves(new))
        for place, tensor in _leaves(old):
            if isinstance(tensor, Tensor) and tensor.numel() == 1 and values.get(place) is not None:
                uses[tensor].append((new, place, values[place]))
    for tensor, places in uses.items():
        if tensor.is_floating_point() and len(wanted := {float(value) for _, _, value in places}) == 1:
            tensor.fill_(wanted.pop())
            for group, (key, index), _ in places:
                group[key] = tensor if index < 0 else (*group[key][:index], tensor, *group[key][index + 1 :])
