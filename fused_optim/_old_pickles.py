"""This is all that the pickles of earlier releases need.

They name modules that have moved, and classes that were internal. Pickle imports the package first, so each
old name is put back here. A class that has gone is replaced by one that unpickles into today's plain data.
"""

import sys
from functools import partial
from types import ModuleType
from typing import Any

from .algorithms.selection import ALGORITHMS
from .algorithms.slots import Axis
from .diagnostics.coordinate_check import CoordinateCheck, coordinate_check
from .diagnostics.describe import describe
from .distributed.rank_group import RankGroup
from .engine.norms import Norms, ParamNorms
from .groups import multipliers, tied_logits
from .groups.saved_logits import ScaledHead
from .integrations import nanotron, transformers, veomni, verl
from .multi import MultiOptimizer
from .state import settings
from .state.metadata import read_metadata


class _Fields(dict[str, Any]):
    """This unpickles an object as the dict of its attributes."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.update(state)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _BaseShapes(_Fields):
    """This unpickles the shapes of μP's base model."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.update({name: set(map(tuple, shapes)) for name, shapes in state["_any_layer"].items()})
        self.update({name: {tuple(like.shape)} for name, like in state["_exact"].items()})


class _Multipliers(list[Any]):
    """This unpickles a scheduler's multipliers of one option."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self += state["_option"], state["_key"], state["_unit"], state.get("_is_megatrons", False)


class _Place(tuple[Any, ...]):
    """This unpickles a named tuple as a tuple."""

    def __new__(cls, *fields: Any) -> Any:
        return fields


class _RoutedParams(nanotron.RoutedParams):
    """This unpickles nanotron's list of one parameter. The oldest have the route's fields one by one."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields = {"lr_factor": 1.0, "suits_muon": False, "is_shard": False, "muon_options": {}}
        values = (state.get(*item) for item in fields.items())
        self.route = state.get("route") or nanotron.Route(self[0][0], float("nan"), *values)
        self.__class__ = nanotron.RoutedParams  # type: ignore[assignment]


_NANOTRONS = {"Route": nanotron.Route, "RoutedParams": _RoutedParams, "StageGroups": nanotron.StageGroups}
_OLD_NAMES: dict[str, dict[str, Any]] = {
    "algorithms.slots": {"Side": Axis},
    "build": {"build_optimizer": veomni.build_optimizer},
    "config": {"OptimizerConfig": verl.OptimizerConfig},
    "coordinates": {"CoordinateCheck": CoordinateCheck, "coordinate_check": coordinate_check},
    "curves": {"Curves": _Fields},
    "description": {"describe": describe},
    "distributed.multi": {"MultiOptimizer": MultiOptimizer},
    "distributed.team": {"Team": RankGroup},
    "groups.late": {"LateParams": _Fields, "Place": _Place},
    "groups.mup": {"_BaseShapes": _BaseShapes, "_scale_input": tied_logits.scale_input},
    "groups.named_params": _NANOTRONS,
    "groups.nanotron": {name: getattr(nanotron, name) for name in nanotron.__all__},
    "groups.saved_logits": {
        "_mark": partial(multipliers.mark, ScaledHead),
        "_accept": partial(multipliers.accept, ScaledHead),
        "_save_pretrained": partial(multipliers.save_folded, ScaledHead, None),
        "_drop_untied_head": ScaledHead.unfold,
    },
    "groups.veomni": {"Children": dict},
    "monitoring.norms": {"Norms": Norms, "ParamNorms": ParamNorms},
    "named_params": _NANOTRONS,
    "schedule": {"Curves": _Fields, "_Multipliers": _Multipliers},
    "trainer": {"use_in_trainer": transformers.use_in_trainer},
}
for _path, _names in _OLD_NAMES.items():
    _path = f"{__package__}.{_path}"
    vars(sys.modules.setdefault(_path, ModuleType(_path))).update(_names)


def plain_form(old: dict[str, Any]) -> dict[str, Any]:
    """Turns the pickled state of an `AdamW` or a `Muon` into the plain form of its run."""
    is_muon = "adamw_betas" in old
    declared = settings.SETTINGS if is_muon else settings.ADAMW_SETTINGS
    own = {name: old.get(name, option.default) for name, option in declared.items()}
    own["skip_nonfinite"] = own["skip_nonfinite"] or None  # False was the default
    in_groups = max((read_metadata(group).skipped_steps for group in old["param_groups"]), default=0)
    unset = {name for name, option in declared.items() if option.is_saved and own[name] == option.default}
    store = {"entries": old["state"], "rng_counter": old.get("clock"), "homes": old.get("homes")}
    late = old.get("late")
    return {
        "algorithms": [one.NAME.lower() for one in ALGORITHMS] if is_muon else ["adamw"],
        "defaults": old["defaults"],
        "groups": old["param_groups"],
        "settings": own,
        "unset": unset,
        "parallelism": _parallelism(vars(old["_parallelism"])) if old.get("_parallelism") else {},
        "store": store | {"provisional": dict.fromkeys(old.get("provisional", ()), ())},
        "model_info": late
        and {"left_out": late["places"]} | {key: late[key] for key in ("options", "problems", "is_plain")},
        "skipped_steps": old.get("skipped_steps", in_groups),
        "recent_norms": old.get("recent_norms", ()),
        "grad_norm": old.get("grad_norm"),
    }


def _parallelism(old: dict[str, Any]) -> dict[str, Any]:
    stage = old.get("stage", old.get("team"))
    names = ("shards", "shards_state", "marked", "patterns")
    own = {name: old[f"_{name}"] for name in names if f"_{name}" in old}
    has_process_group = old.get("_has_process_group", stage is not None)
    return own | {"stage": stage, "pipeline": old["pipeline"], "has_process_group": has_process_group}
