"""This gives timm's optimizer factory a name for our optimizers, and reads the groups that it makes."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer
from typing_extensions import Unpack

from ..algorithms import AdamWAlgorithm
from ..algorithms.selection import naming
from ..groups.user_groups import hide_scales, show_scales
from ..optimizer import FusedOptimizer
from ..presets import ADAMW
from ..tensors.frameworks import FRAMEWORKS, Framework
from ..types import Group
from . import _their_groups
from ._trainer_options import type_of
from .veomni import ConfigOptions, build_optimizer

# timm reads only what follows a name's last underscore, so `fused_muon` would be its own Muon.
_NAME = "fused-optim"


def use_in_timm(**given: Unpack[ConfigOptions]) -> None:
    """Registers the optimizer name `"fused-optim"` with timm's `create_optimizer_v2`.

    Pass the model to `create_optimizer_v2`, not its parameters. timm's weight decay, `layer_decay` and
    `fallback_list` keep their meaning. timm's `momentum` sets Muon's momentum.

    Args:
        given: Options of `build_optimizer`, such as `optimizer_type`. Keywords that you pass to
            `create_optimizer_v2`, or in `--opt-kwargs`, can also set these options, and take precedence.

    Examples:
        >>> from timm.optim import create_optimizer_v2
        >>> from torch import nn
        >>> from fused_optim import use_in_timm
        >>> model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 8), nn.Linear(8, 10))
        >>> use_in_timm(optimizer_type="muon")
        >>> optimizer = create_optimizer_v2(model, "fused-optim", lr=1e-3, weight_decay=0.05)
        >>> type(optimizer).__name__
        'Muon'
    """
    from timm.optim._optim_factory import OptimInfo, default_registry

    type_of(given)
    build: Any = _build  # timm only calls it, though it asks for a class
    info = OptimInfo(
        _NAME, build, "fused_optim's optimizers", has_momentum=True, has_betas=True, defaults=dict(given)
    )
    if _NAME not in default_registry.list_optimizers():
        default_registry.create_optimizer = partial(_create, default_registry.create_optimizer)  # type: ignore[method-assign]
    default_registry.register(info)


def _create(create: Any, model_or_params: Any, opt: str, *args: Any, **options: Any) -> Any:
    """Passes on the model, which routing needs, and of which the factory hands over only bare groups."""
    if opt.lower().split("_")[-1] == _NAME and isinstance(model_or_params, nn.Module):
        options.setdefault("model", model_or_params)
    return create(model_or_params, opt, *args, **options)


def _build(
    params: Iterable[Any],
    *,
    model: nn.Module | None = None,
    momentum: float | None = None,
    foreach: bool | None = None,  # which chooses among torch's implementations of one result
    **options: Any,
) -> Optimizer:
    if model is None:
        raise ValueError(
            f"opt={_NAME!r} needs the model. Pass the model instead of its parameters, or as model=."
        )
    optimizer_type, groups = type_of(options), _their_groups.as_groups(params)
    if optimizer_type == "muon" and momentum is not None:
        options.setdefault("muon_momentum", momentum)
    if optimizer_type in ("adam", "adamw"):
        options.setdefault("betas", ADAMW.betas)  # as timm's "adamw" has
    optimizer = build_optimizer(model, param_groups=hide_scales(groups), **options)
    show_scales(optimizer.param_groups)
    if optimizer_type != "muon" and isinstance(optimizer, FusedOptimizer):
        _their_groups.lay_out_as(groups, optimizer)
    return optimizer


class _Timm(Framework):
    """This reads `use_fallback`, by which timm keeps a group from Muon."""

    def read_group(self, group: Group, *, muon: bool, mup: bool) -> Group | None:
        if muon and group.get("use_fallback") is True:
            return naming(AdamWAlgorithm) | group
        return None


FRAMEWORKS.append(_Timm())
