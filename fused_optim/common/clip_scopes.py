"""The options by which a group is clipped apart from the others."""

import math
from typing import Any, NamedTuple

from . import parse, validate
from .option import Option, read_options
from .param_groups import Group


def _check_limit(name: str, value: Any) -> float:
    return validate.positive(f"{name} (inf leaves a group unclipped)", value, finite=False)


def _parse_limit(name: str, value: Any) -> float:
    # Configs write 0 for "off".
    return parse.norm_limit(f"{name} (inf leaves a group unclipped)", value) or math.inf


def _check_name(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError(f"{name} must be a name, but is {value!r}.")
    return value


OPTIONS = (
    Option("max_grad_norm", validate.optional(_check_limit), _parse_limit, default=None, is_omitted=True),
    Option("clip_scope", validate.optional(_check_name), _check_name, default=None, is_omitted=True),
)


class ClipScope(NamedTuple):
    """What a group is clipped by, if not by the optimizer's norm."""

    limit: float | None  # `None` is the optimizer's
    name: str | None  # groups of one name share a norm. Without one, the group is alone.

    def threshold(self, optimizers_limit: float | None) -> float:
        return self.limit or optimizers_limit or math.inf


def has_scope(group: Group) -> bool:
    return any(group.get(option.name) is not None for option in OPTIONS)


def scope_of(group: Group) -> ClipScope | None:
    return ClipScope(*read_options(OPTIONS, group).values()) if has_scope(group) else None


def named(options: Group, name: str) -> Group:
    """A rule's or a group's options, such that all the groups that come of it still share their norm."""
    is_unnamed = has_scope(options) and options.get("clip_scope") is None
    return options | {"clip_scope": name} if is_unnamed else options
