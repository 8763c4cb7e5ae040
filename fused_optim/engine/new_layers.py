"""This notes the layers that a model gets after its optimizer was built, such as a new head.

torch reports each assignment to a module, so it also works for an optimizer that was given bare tensors.
"""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice

import torch
from torch import Tensor, nn

from .late_params import LIVE_RUNS

_MOST_SEARCHED = 64  # parameters of a module, so that building a large model stays quick


@dataclass(eq=False)
class NewLayer:
    """This is an attribute that was assigned in a module of which an optimizer had a parameter.

    It refers to no parameter, since even a weak reference would make `torch.utils.swap_tensors` raise.
    """

    parent: "weakref.ref[nn.Module]"
    attribute: str
    neighbour_id: int  # of that parameter
    neighbour_name: str  # within the parent
    unheld_steps: int = 0  # in which it had a gradient, but no optimizer

    def named_parameters(self, names: Mapping[int, str]) -> list[tuple[str, Tensor]]:
        """Returns what is there now, named as the optimizer names the neighbour, if it does."""
        if (parent := self.parent()) is None:
            return []
        known, prefix = names.get(self.neighbour_id, ""), f"{type(parent).__name__}."
        if known.endswith(self.neighbour_name):
            prefix = known.removesuffix(self.neighbour_name)
        return [(prefix + name, param) for name, param in _parameters_at(parent, self.attribute)]


NEW_LAYERS: dict[tuple[int, str], NewLayer] = {}
"""These are the layers that no optimizer has looked into yet, by their parent's id and their attribute."""
assignments = 0


def _parameters_at(module: nn.Module, attribute: str) -> Iterator[tuple[str, Tensor]]:
    try:
        value = nn.Module.__getattr__(module, attribute)  # which runs no property
    except AttributeError:
        return
    if isinstance(value, nn.Parameter):
        yield attribute, value
    elif isinstance(value, nn.Module):
        yield from nn.Module.named_parameters(value, attribute)


def _note_assignment(module: nn.Module, attribute: str, value: object) -> None:
    """torch calls this for every module in the process, just before it sets the attribute."""
    global assignments
    if torch.compiler.is_compiling() or not LIVE_RUNS or value is None:
        return
    held = [run.listed_ids() for run in list(LIVE_RUNS)]
    if any(id(value) in ids for ids in held):  # as FSDP puts its parameters back in each step
        return
    with contextlib.suppress(AttributeError, TypeError):  # a module may be half built, or have no hash
        nearby = chain(_parameters_at(module, attribute), nn.Module.named_parameters(module))
        names = {id(param): name for name, param in islice(nearby, _MOST_SEARCHED)}
        if neighbours := set[int]().union(*(ids.intersection(names) for ids in held)):
            key, neighbour = (id(module), attribute), next(filter(neighbours.__contains__, names))
            parent = weakref.ref(
                module, partial(NEW_LAYERS.pop, key)
            )  # which gets the reference as a default
            NEW_LAYERS[key] = NewLayer(parent, attribute, neighbour, names[neighbour])
            assignments += 1


nn.modules.module.register_module_module_registration_hook(_note_assignment)
nn.modules.module.register_module_parameter_registration_hook(_note_assignment)
