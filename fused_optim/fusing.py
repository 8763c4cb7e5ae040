"""`fuse` makes an optimizer class from an update rule in plain Python."""

import copyreg
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT

from fused_optim_kernels.introspection import warn

from . import builder
from .algorithms.traced import Definition, TracedAlgorithm, users_algorithm
from .algorithms.trial import check_faithful, negative_moments
from .common import clip_scopes, validate
from .common.option import declared, keyword_defaults
from .optimizer import FusedOptimizer
from .presets import FUSED
from .state.metadata import LIST_KEYS, METADATA_KEYS
from .types import Model, Scalar

_OF_GROUPS: tuple[str, ...] = ("lr", "algorithm", "lr_scale", "role", "frozen", "pattern")
_OF_GROUPS += ("initial_lr", "lr_mult", "wd_mult", "max_lr", "min_lr", "start_wd", "end_wd")  # schedulers'


class RuleOptions(builder.SharedOptions, total=False):
    """These are the keyword options of `Lion`, `AdEMAMix` and `fuse`'s classes, for type checkers."""


class RuleOptimizer(FusedOptimizer):
    """This is the base class of `Lion`, `AdEMAMix` and the classes that `fuse` returns."""

    _algorithm: ClassVar[type[TracedAlgorithm]]

    def __init__(
        self,
        params: ParamsT | Model,
        lr: Scalar = FUSED.lr,
        *,
        weight_decay: float = FUSED.weight_decay,
        route: bool | Model = False,
        **options: Any,
    ):
        name, algorithm = type(self).__name__, self._algorithm
        defaults = keyword_defaults(RuleOptions, FUSED) | dict(algorithm.DEFINITION.options)
        for key in options.keys() - defaults.keys():
            raise TypeError(f"{name} has no argument {key!r}.{validate.suggestion(key, defaults)}")
        for key, default in algorithm.DEFINITION.options:
            if default is None and key not in options:
                raise TypeError(f"{name} needs the argument {key!r}, for which its rule has no default.")
        arguments = defaults | options | {"lr": lr, "weight_decay": weight_decay, "route": route}
        self._build(builder.blueprint(params, arguments, FUSED, [algorithm]))
        if self.state_dtype == torch.int8:
            definition = algorithm.DEFINITION
            for moment in sorted(
                {*definition.moments} - negative_moments(definition) - {*definition.nonnegative}
            ):
                warn(
                    f"{moment} seems never to be negative. In 8 bits its small values may become zero, "
                    f"unless you pass nonnegative=[{moment!r}] to fuse."
                )


def fuse(rule: Callable[..., Any], nonnegative: str | Iterable[str] = ()) -> type[RuleOptimizer]:
    """Turns an elementwise update rule into an optimizer class that runs the rule in one kernel.

    The class has all of `AdamW`'s features. Each step sets W ← (1 − lr·weight_decay)·W − lr·direction, where
    the rule computes the direction. The class takes `params`, `lr=1e-3`, `weight_decay=0`, the rule's own
    options, and the keyword options of `Lion`.

    Args:
        rule: A function that takes the gradient and up to three moments, and returns the direction and the
            new moments. The moments start at zero, and are saved under their argument names. Keyword-only
            arguments become group options, except `step`, which receives the step count, starting at 1.
            `fuse` calls the function to trace it. A step never calls it.
        nonnegative: The names of the moments that are never negative. With 8-bit state, these moments get the
            unsigned format.

    Examples:
        >>> import torch
        >>> from torch import nn
        >>> from fused_optim import fuse
        >>> def lion(grad, exp_avg, *, beta1=0.9, beta2=0.99):
        ...     direction = (beta1 * exp_avg + (1 - beta1) * grad).sign()
        ...     return direction, beta2 * exp_avg + (1 - beta2) * grad
        >>> model = nn.Linear(8, 4)
        >>> optimizer = fuse(lion)(model, lr=1e-4, weight_decay=0.1, max_grad_norm=1.0, state_dtype="int8")
        >>> model(torch.ones(8)).sum().backward()
        >>> optimizer.step()
    """
    definition = Definition.of(rule, nonnegative)
    algorithm = users_algorithm(definition)
    own = algorithm.OWN_OPTIONS
    shared = [option for option in (*algorithm.OPTIONS, *clip_scopes.OPTIONS) if option not in own]
    taken = {
        *declared(RuleOptions),
        *(option.name for option in shared),
        *_OF_GROUPS,
        *LIST_KEYS,
        *METADATA_KEYS,
    }
    for name in (option.name for option in own if option.name in {*taken, "route"}):
        raise ValueError(
            f"{definition.name} has an option {name}, but the optimizer already has an option of that name. "
            "Rename or remove the rule's option."
        )
    for moment in sorted(negative_moments(definition) & {*definition.nonnegative}):
        raise ValueError(
            f"nonnegative lists {moment}, but {definition.name} makes that moment negative. Remove it from "
            "nonnegative."
        )
    check_faithful(rule, definition)
    return _class_of(definition)


class _Made(type):
    """This is the type of `fuse`'s classes, by which they are pickled as their definitions."""


@functools.cache
def _class_of(definition: Definition) -> type[RuleOptimizer]:
    name = "".join(part[:1].upper() + part[1:] for part in definition.name.split("_"))
    doc = f"This is the optimizer that `fuse` has made from `{definition.name}`."
    made: Any = _Made(name, (RuleOptimizer,), {"_algorithm": users_algorithm(definition), "__doc__": doc})
    return made  # type: ignore[no-any-return]


def class_from_plain(plain: Mapping[str, Any]) -> type[RuleOptimizer]:
    """Pickles name this function, so it cannot move."""
    return _class_of(Definition.from_plain(plain))


def _reduce(made: Any) -> Any:
    if "_algorithm" not in vars(made):  # a user's subclass, which its module has
        return made.__qualname__
    return class_from_plain, (made._algorithm.DEFINITION.to_plain(),)


copyreg.pickle(_Made, _reduce)
