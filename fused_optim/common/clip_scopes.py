"""With these options, a group is clipped apart from the others."""

import math
from typing import Annotated, Any, NamedTuple

from typing_extensions import TypedDict

from . import parse, validate
from .option import Kind, declared, option, read_options
from .param_groups import Group


def _check_limit(name: str, value: Any) -> float:
    return validate.positive(f"{name} (inf leaves a group unclipped)", value, finite=False)


def _parse_limit(name: str, value: Any) -> float:
    # Configs write 0 for "off".
    return parse.norm_limit(f"{name} (inf leaves a group unclipped)", value) or math.inf


def _check_name(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError(f"{name} must be a name, but is {validate.shown(value)}.")
    return value


# fmt: off
class _ScopeOptions(TypedDict, total=False):
    """A group or a rule sets these."""

    max_grad_norm: Annotated[float | None, option(Kind(validate.optional(_check_limit), _parse_limit),
        "The largest gradient norm for this group, which is then clipped separately from the others. `inf` "
        "leaves the group unclipped.", None, is_omitted=True)]
    clip_scope: Annotated[str | None, option(Kind(validate.optional(_check_name), _check_name),
        "A name for a set of groups. Groups with the same name are clipped together, by their joint "
        "norm.", None, is_omitted=True)]
# fmt: on


OPTIONS = tuple(declared(_ScopeOptions).values())


class ClipScope(NamedTuple):
    """This says what a group is clipped by, if not by the optimizer's norm."""

    limit: float | None  # `None` is the optimizer's
    name: str | None  # groups of one name share a norm. Without one, the group is alone.

    def threshold(self, optimizers_limit: float | None) -> float:
        return self.limit or optimizers_limit or math.inf


def has_scope(group: Group) -> bool:
    return any(group.get(one.name) is not None for one in OPTIONS)


def scope_of(group: Group) -> ClipScope | None:
    return ClipScope(*read_options(OPTIONS, group).values()) if has_scope(group) else None


def named(options: Group, name: str) -> Group:
    """Names the scope of a rule or a group, so that all the groups that come of it share their norm."""
    is_unnamed = has_scope(options) and options.get("clip_scope") is None
    return options | {"clip_scope": name} if is_unnamed else options
