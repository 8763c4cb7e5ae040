"""Warns of a group that asks for something by a key that is not read. Any other key is a user's label."""

import functools
from collections.abc import Sequence

from torch.nn.parameter import is_lazy

from fused_optim_kernels.introspection import warn

from ..algorithms import MatrixAlgorithm
from ..algorithms.selection import ALGORITHMS, BY_NAME, NAME_KEY, Choices, algorithm_of, named_by, options_of
from ..common import validate
from ..common.param_groups import Group, group_label, param_name

NEAR_ENOUGH_FOR_A_TYPO = 0.8
_DIONS = {
    "mu": "momentum",
    "num_heads": "per_head, with the size of one",
    "split_sizes": "split",
    "beta1": "betas",
    "beta2": "betas",
    "epsilon": "eps",
    "adjust_lr": "adjust_lr_fn",
    "cautious_wd": "cautious_weight_decay",
    "flatten": "batch_dims",
    "rank_fraction": "nothing: Dion's own low-rank update is not here",
}
_OPTIONS = ("lr", *(option.name for option in options_of(ALGORITHMS)))
_OF_OTHERS = ("max_momentum", "base_momentum", "initial_momentum")  # torch's schedulers'
_WIDEST_KERNEL = 32


@functools.lru_cache(maxsize=256)
def _advice(key: str) -> str:
    if key in _DIONS:
        return f" It is dion's. Write {_DIONS[key]}."
    if key in (*_OPTIONS, *_OF_OTHERS):
        return ""
    return validate.suggestion(key, _OPTIONS, NEAR_ENOUGH_FOR_A_TYPO)


def warn_of_stray_keys(group: Group, index: int, choices: Choices) -> None:
    algorithm = algorithm_of(group, choices)
    if NAME_KEY.name in group and named_by(group) is not algorithm:
        advice = f"Muon has {', '.join(BY_NAME)}.{validate.suggestion(group[NAME_KEY.name], BY_NAME)}"
        warn(f"{group_label(group, index)}: algorithm={group[NAME_KEY.name]!r} is not read. {advice}")
    for key in filter(lambda key: isinstance(key, str) and _advice(key), group):
        warn(f"{group_label(group, index)}: {key}={group[key]!r} is not read.{_advice(key)}")
    if issubclass(algorithm, MatrixAlgorithm) and group.get("batch_dims") is None:
        for place, param in enumerate(group["params"]):
            kernel = () if is_lazy(param) or param.ndim != 4 else param.shape[2:]
            if kernel and min(kernel) > (_WIDEST_KERNEL if kernel[0] == kernel[1] else 7):
                warn(
                    f"{param_name(group, index, place)} of shape {tuple(param.shape)} is taken for a "
                    "convolution. Give its group batch_dims=2 if it is a stack of matrices, or else 0."
                )
                break


def warn_of_idle_options(groups: Sequence[Group], defaults: Group) -> None:
    """Warns of options that only one algorithm has, but that a constructor or a group sets for another."""
    for name, algorithm in BY_NAME.items():
        for key in (option.name for option in algorithm.OPTIONS if option.name.startswith(f"{name}_")):
            holders = [group for group in groups if group["params"] and key in group]
            idle = [group for group in holders if algorithm_of(group) is not algorithm]
            if idle and (key not in defaults or len(idle) == len(holders)):
                warn(f"{key}={idle[0][key]!r} is not read, since it needs algorithm={name!r}.")
