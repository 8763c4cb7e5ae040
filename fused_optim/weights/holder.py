"""What an edit of the weights between steps needs of one optimizer."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor
from torch.nn.parameter import is_lazy

from ..common.param_groups import Group, list_params
from ..distributed.parallelism import Parallelism
from ..group_list import GroupList
from ..state.store import StateStore


@dataclass
class Holder:
    """One optimizer's parameters, with their state and their ranks."""

    list: GroupList
    store: StateStore
    parallelism: Parallelism
    averaged: str | None = None  # the name of a parameter that holds its average now
    is_stepping: bool = False  # inside `step_in_backward`
    scalings: dict[int, int] = field(default_factory=dict)  # since the last step, by the parameter's id

    def params(self) -> Iterator[tuple[Tensor, str, Group]]:
        groups = self.list.groups
        return (
            (param, name, groups[index]) for param, name, index in list_params(groups) if not is_lazy(param)
        )
