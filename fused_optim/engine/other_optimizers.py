"""This hears the steps of the process's other optimizers, for the few steps before a warning.

A layer that one optimizer lacks may be in another, and of a GAN's two optimizers, one may idle on purpose.
"""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from ..common import torch_private
from ..common.param_groups import Group, params_of
from ..tensors.gradients import gradient_of
from .late_params import LIVE_RUNS

_HEARD: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()
_handle: RemovableHandle | None = None
useful_steps = 0
"""This counts the steps that were heard, and had a gradient and an lr."""


def listen(is_needed: bool) -> None:
    """Adds or removes the hook. One optimizer may remove it for another, which adds it again in each step."""
    global _handle
    if is_needed and _handle is None:
        _handle = register_optimizer_step_post_hook(_hear)
    elif _handle is not None and not is_needed:
        _handle.remove()
        _handle = None


@torch_private.never_compiled
def _hear(optimizer: Optimizer, *_: Any) -> None:
    global useful_steps
    _HEARD.add(optimizer)
    useful_steps += any(_is_training(group) for group in optimizer.param_groups)


def _is_training(group: Group) -> bool:
    lr = group.get("lr")
    is_zero = lr is not None and not (isinstance(lr, Tensor) and not lr.is_cpu) and lr <= 0
    return not is_zero and any(gradient_of(param) is not None for param in group["params"])


def held_ids() -> set[int]:
    """Returns the ids of the parameters of all our optimizers, and of the others that were heard."""
    groups: list[Sequence[Group]] = [run.groups for run in list(LIVE_RUNS)]
    groups += [vars(optimizer).get("param_groups", ()) for optimizer in list(_HEARD)]
    return {id(param) for own in groups for param in params_of(own)}
