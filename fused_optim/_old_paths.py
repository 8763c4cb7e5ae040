"""Lets a release's pickles find the modules that have moved since. Pickle imports the package first."""

import sys
from types import ModuleType

from . import multi, schedule
from .diagnostics import coordinate_check, describe
from .distributed.rank_group import RankGroup
from .groups import named_params
from .integrations import nanotron, transformers

_team = ModuleType("team")
vars(_team)["Team"] = RankGroup

_MOVED = {
    "coordinates": coordinate_check,
    "curves": schedule,
    "description": describe,
    "distributed.multi": multi,
    "distributed.team": _team,
    "groups.nanotron": nanotron,
    "named_params": named_params,
    "trainer": transformers,
}
sys.modules.update({f"{__package__}.{old}": module for old, module in _MOVED.items()})
