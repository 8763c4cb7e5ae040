"""Which algorithm a group has. This is the one module that reads or writes `use_muon`."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..common import parse, validate
from ..common.option import Option, read_options
from ..common.param_groups import Group
from .adamw import AdamWAlgorithm
from .base import Algorithm, GroupScalars
from .muon import MuonAlgorithm

Choices = Sequence[type[Algorithm]]
"""The algorithms that an optimizer has. The first is its default."""

ALGORITHMS: Choices = (MuonAlgorithm, AdamWAlgorithm)
ALGORITHM_KEY = Option("use_muon", validate.flag, parse.flag)


def algorithm_of(group: Mapping[str, Any], choices: Choices = ALGORITHMS) -> type[Algorithm]:
    """Of a live group, a saved one, or a rule's options. It checks nothing."""
    if len(choices) == 1 or "use_muon" not in group:
        return choices[0]
    return MuonAlgorithm if group["use_muon"] else AdamWAlgorithm


def naming(algorithm: type[Algorithm]) -> Group:
    """The options by which a group has this algorithm."""
    return {"use_muon": algorithm is MuonAlgorithm}


def spelling(algorithm: type[Algorithm]) -> str:
    """The same, for a message."""
    return f"use_muon={algorithm is MuonAlgorithm}"


def options_of(choices: Choices) -> list[Option]:
    """All that a group is read for, but its learning rate."""
    own = {option.name: option for algorithm in choices for option in algorithm.OPTIONS}
    return [*[ALGORITHM_KEY] * (len(choices) > 1), *own.values()]


def read_group(group: Group, choices: Choices, fixed: Group) -> tuple[Algorithm, GroupScalars]:
    """Checks a group's options. `fixed` are those that the optimizer was built with."""
    algorithm = algorithm_of(group, choices)
    if len(choices) > 1:
        read_options([ALGORITHM_KEY], group)
        if algorithm is AdamWAlgorithm and "amsgrad" not in group:
            raise ValueError("use_muon=False must be set before the group is added.")
        if algorithm is not AdamWAlgorithm and group.get("amsgrad"):
            raise ValueError("amsgrad=True needs use_muon=False.")
    return algorithm.from_options(read_options(algorithm.OPTIONS, group) | fixed)


def merge_saved(group: Group, saved: Group, choices: Choices) -> Group:
    algorithm = algorithm_of(group, choices)
    named = algorithm_of(saved) if "use_muon" in saved else None
    is_marked = algorithm.SAVED_MARK in saved or named is MuonAlgorithm  # other Muons save no `ns_steps`
    if named not in (None, algorithm) or not is_marked:
        raise ValueError(
            f"it uses {algorithm.NAME}, but the saved group did not. To keep it, load with keep_options=True."
        )
    return algorithm.merge_saved(group, saved)
