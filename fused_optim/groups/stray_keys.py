"""Warns of a group that asks for something by a key that is not read. Any other key is a user's label."""

import functools

from torch.nn.parameter import is_lazy

from fused_optim_kernels.warning import warn

from ..algorithms.muon import MuonAlgorithm
from ..algorithms.selection import ALGORITHMS, Choices, algorithm_of, options_of
from ..common import validate
from ..common.param_groups import Group, group_label, param_name

NEAR_ENOUGH_FOR_A_TYPO = 0.8
_DIONS = {
    "algorithm": "use_muon=True or False, in Muon",
    "mu": "momentum",
    "num_heads": "split",
    "split_sizes": "split",
    "beta1": "betas",
    "beta2": "betas",
    "epsilon": "eps",
    "adjust_lr": "adjust_lr_fn",
    "cautious_wd": "cautious_weight_decay",
    "flatten": "batch_dims",
}
_OPTIONS = ("lr", *(option.name for option in options_of(ALGORITHMS)))
_OF_OTHERS = ("max_momentum", "base_momentum", "initial_momentum")  # torch's schedulers'
_WIDEST_KERNEL = 32


@functools.lru_cache(maxsize=256)
def _advice(key: str) -> str:
    if key in _DIONS:
        return f" It is dion's. Write {_DIONS[key]}."
    return (
        "" if key in (*_OPTIONS, *_OF_OTHERS) else validate.suggestion(key, _OPTIONS, NEAR_ENOUGH_FOR_A_TYPO)
    )


def warn_of_stray_keys(group: Group, index: int, choices: Choices) -> None:
    algorithm = algorithm_of(group, choices)
    for key in filter(lambda key: isinstance(key, str) and _advice(key), group):
        if key != "algorithm" or str(group[key]).lower() != algorithm.NAME.lower():
            warn(f"{group_label(group, index)}: {key}={group[key]!r} is not read.{_advice(key)}")
    if algorithm is MuonAlgorithm and group.get("batch_dims") is None:
        for place, param in enumerate(group["params"]):
            sides = () if is_lazy(param) or param.ndim != 4 else param.shape[2:]
            if sides and min(sides) > (_WIDEST_KERNEL if sides[0] == sides[1] else 7):
                warn(
                    f"{param_name(group, index, place)} of shape {tuple(param.shape)} is taken for a "
                    "convolution. Give its group batch_dims=2 if it is a stack of matrices, or else 0."
                )
                break
