"""Warns of a group that asks for something by a key that is not read. Any other key is a user's label."""

import functools
from collections.abc import Sequence

from torch.nn.parameter import is_lazy

from fused_optim_kernels.introspection import warn

from ..algorithms import Algorithm, MatrixAlgorithm
from ..algorithms.selection import (
    ALGORITHMS,
    BY_NAME,
    NAME_KEY,
    Choices,
    algorithm_of,
    is_named,
    options_of,
    per_algorithm,
)
from ..common import validate
from ..common.param_groups import Group, group_label, param_name

_DIONS = {
    "mu": "momentum",
    "num_heads": "per_head, with the size of one head",
    "split_sizes": "split",
    "beta1": "betas",
    "beta2": "betas",
    "epsilon": "eps",
    "adjust_lr": "adjust_lr_fn",
    "cautious_wd": "cautious_weight_decay",
    "flatten": "batch_dims",
    "rank_fraction": "nothing, because Dion's low-rank update is not implemented",
}
_OF_OTHERS = ("max_momentum", "base_momentum", "initial_momentum")  # torch's schedulers'
_WIDEST_KERNEL = 32


@per_algorithm
def _known_keys(algorithm: type[Algorithm]) -> tuple[str, ...]:
    return "lr", *(option.name for option in options_of([*ALGORITHMS, algorithm]))


@functools.lru_cache(maxsize=256)
def _advice(key: str, options: tuple[str, ...]) -> str:
    if key in (*options, *_OF_OTHERS):
        return ""
    if key in _DIONS:
        return f" That is an option of the dion package. In its place, write {_DIONS[key]}."
    return validate.suggestion(key, options, validate.NEAR_ENOUGH_FOR_A_TYPO)


def warn_of_stray_keys(group: Group, index: int, choices: Choices) -> None:
    algorithm = algorithm_of(group, choices)
    if NAME_KEY.name in group and not (algorithm.RULE or is_named(group, algorithm)):
        advice = (
            f"Muon's algorithms are {', '.join(BY_NAME)}.{validate.suggestion(group[NAME_KEY.name], BY_NAME)}"
        )
        label = validate.shown(group[NAME_KEY.name])
        warn(f"{group_label(group, index)}: algorithm={label} is ignored. {advice}")
    for key in group:
        if isinstance(key, str) and (advice := _advice(key, _known_keys(algorithm))):
            warn(f"{group_label(group, index)}: {key}={validate.shown(group[key])} is ignored.{advice}")
    if issubclass(algorithm, MatrixAlgorithm) and group.get("batch_dims") is None:
        for place, param in enumerate(group["params"]):
            kernel = () if is_lazy(param) or param.ndim != 4 else param.shape[2:]
            if kernel and min(kernel) > (_WIDEST_KERNEL if kernel[0] == kernel[1] else 7):
                warn(
                    f"{param_name(group, index, place)} of shape {tuple(param.shape)} is treated as a "
                    "convolution. Give its group batch_dims=2 if it is a stack of matrices, or batch_dims=0 "
                    "if it is a convolution."
                )
                break


def refuse_bare_kernels(group: Group, index: int) -> None:
    """Raises for a 3-D weight that would be taken for a stack of matrices, but looks like a `Conv1d`'s."""
    if group.get("batch_dims") is not None:
        return
    for place, param in enumerate(group["params"]):
        name = param_name(group, index, place)
        if not is_lazy(param) and param.ndim == 3 and _is_like_a_kernel(name.lower(), *param.shape):
            raise ValueError(
                f"{name}: shape {tuple(param.shape)} may be a Conv1d's weight, or a stack of matrices. Give "
                "its group batch_dims=0 for a convolution, or batch_dims=1 for a stack. Or pass the model."
            )


def _is_like_a_kernel(name: str, outputs: int, inputs: int, taps: int) -> bool:
    if "expert" in name or not outputs * inputs * taps:
        return False
    # A stack's matrices are rarely so narrow, or of an odd width. Adapters of rank 8 and more are common.
    is_short = taps < 8 and outputs >= 2 * taps
    is_odd = taps % 2 == 1 and taps < min(outputs, _WIDEST_KERNEL)
    return is_short or is_odd or "conv" in name


def warn_of_idle_options(groups: Sequence[Group], defaults: Group) -> None:
    """Warns of options that only one algorithm has, but that a constructor or a group sets for another."""
    for name, algorithm in BY_NAME.items():
        for key in (option.name for option in algorithm.OPTIONS if option.name.startswith(f"{name}_")):
            holders = [group for group in groups if group["params"] and key in group]
            idle = [group for group in holders if algorithm_of(group) is not algorithm]
            if idle and (key not in defaults or len(idle) == len(holders)):
                warn(f"{key}={validate.shown(idle[0][key])} is ignored, because it needs algorithm={name!r}.")
