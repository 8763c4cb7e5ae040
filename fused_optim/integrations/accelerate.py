"""Accelerate wraps an optimizer without telling it, loads its state dict back, and saves only rank 0's."""

import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist
from torch import nn
from typing_extensions import Unpack

from ..base import BaseOptimizer
from ..common.param_groups import unwrapped
from ..multi import MultiOptimizer
from ..optimizer import FusedOptimizer
from ..presets import BUILDER
from ..schedule import OptimizerParamScheduler
from ..state.settings import SETTINGS
from ..tensors import dtensor
from ..types import Scalar
from . import deepspeed
from ._trainer_options import type_of
from .veomni import ConfigOptions, build_optimizer


def use_in_accelerate(
    accelerator: Any,
    model: nn.Module,
    lr: Scalar = BUILDER.lr,
    weight_decay: float = BUILDER.weight_decay,
    **given: Unpack[ConfigOptions],
) -> FusedOptimizer | MultiOptimizer:
    """Builds an optimizer, with `build_optimizer`, for a model that `accelerator.prepare` is about to wrap.

    Pass the result to `prepare`, together with the model. Under DDP the ranks divide Muon's work, and rank
    0's checkpoint is still complete. Under DeepSpeed, an option that needs whole tensors raises an error
    here.

    Args:
        accelerator: The `Accelerator`.
        model: The model, before `prepare` wraps it.
        lr: The learning rate.
        weight_decay: The decoupled weight decay.
        **given: Any other options of `build_optimizer`, such as `optimizer_type` and `max_grad_norm`.

    Examples:
        >>> from accelerate import Accelerator
        >>> from torch import nn
        >>> from fused_optim import use_in_accelerate
        >>> accelerator, model = Accelerator(), nn.Linear(8, 4)
        >>> optimizer = use_in_accelerate(accelerator, model, lr=1e-3, max_grad_norm=1.0)
        >>> model, optimizer = accelerator.prepare(model, optimizer)
    """
    if not hasattr(accelerator, "distributed_type"):
        raise TypeError(f"accelerator must be an Accelerator, but is {type(accelerator).__name__}.")
    # Trainer cannot save a MultiOptimizer, and one optimizer takes any mix of meshes.
    options: dict[str, Any] = {"expert_mesh_dims": (), **given}
    if deepspeed.is_enabled(accelerator):
        deepspeed.check_options(accelerator, type_of(options), options)
    elif type_of(options) == "muon" and _will_be_replicated(model, accelerator):
        options.setdefault("process_group", dist.group.WORLD)  # which splits Muon's work
    return build_optimizer(model, lr=lr, weight_decay=weight_decay, **options)


def _will_be_replicated(model: nn.Module, accelerator: Any) -> bool:
    is_multi = accelerator.distributed_type.name.startswith("MULTI_") and accelerator.num_processes > 1
    return is_multi and not any(map(dtensor.is_dtensor, model.parameters()))


def is_fsdp1(accelerator: Any) -> bool:
    return accelerator.distributed_type.name == "FSDP" and not accelerator.is_fsdp2


class _PassedOn:
    """This is an attribute of Accelerate's wrapper that stands for that of our object inside it.

    Around any other object, it behaves as an ordinary attribute does.
    """

    def __init__(self, name: str, inside: Callable[[Any], Any]):
        self._name, self._inside = name, inside

    def __get__(self, wrapper: Any, owner: type) -> Any:
        if wrapper is None:
            return self
        if (ours := self._inside(wrapper)) is not None:
            return getattr(ours, self._name)
        if self._name not in vars(wrapper):
            raise AttributeError(f"{owner.__name__!r} object has no attribute {self._name!r}")
        return vars(wrapper)[self._name]

    def __set__(self, wrapper: Any, value: Any) -> None:
        if (ours := self._inside(wrapper)) is not None:
            setattr(ours, self._name, value)
        else:
            vars(wrapper)[self._name] = value

    def __delete__(self, wrapper: Any) -> None:
        if self._name not in vars(wrapper):
            raise AttributeError(self._name)
        del vars(wrapper)[self._name]


def _our_optimizer(wrapper: Any) -> BaseOptimizer | None:
    inner = unwrapped(wrapper)
    return inner if isinstance(inner, BaseOptimizer) else None


def _our_scheduler(wrapper: Any) -> OptimizerParamScheduler | None:
    inner = vars(wrapper).get("scheduler")
    return inner if isinstance(inner, OptimizerParamScheduler) else None


def _pass_on(wrapper: Any, names: Iterable[str], inside: Callable[[Any], Any]) -> None:
    for name in names if wrapper else ():
        if not hasattr(wrapper, name):
            setattr(wrapper, name, _PassedOn(name, inside))


def _pass_on_attributes(_: object = None) -> bool:
    """Has Accelerate's wrappers pass on our settings and reads, if it is imported. They would keep them."""
    optimizer = getattr(sys.modules.get("accelerate.optimizer"), "AcceleratedOptimizer", None)
    reads = "grad_norm", "scope_norms", "skipped_steps", "norms", "nonfinite_gradients"
    _pass_on(optimizer, [*SETTINGS, *reads], _our_optimizer)
    scheduler = getattr(sys.modules.get("accelerate.scheduler"), "AcceleratedScheduler", None)
    _, *arguments = inspect.signature(OptimizerParamScheduler).parameters
    _pass_on(scheduler, [*arguments, "num_steps"], _our_scheduler)
    return False


def _before_prepare(optimizer: FusedOptimizer | MultiOptimizer) -> bool:
    """Accelerate reads `_is_accelerate_prepared` just before it wraps an optimizer."""
    _pass_on_attributes()
    for child in optimizer._ours if isinstance(optimizer, MultiOptimizer) else [optimizer]:
        child.register_state_dict_pre_hook(_check_that_all_is_saved)
        # `prepare` would otherwise make all the state, in its larger saved form, before the first step.
        child._runtime.defers_next_save = True
    return False


def _check_that_all_is_saved(optimizer: Any) -> None:
    runtime = optimizer._runtime
    if runtime.run.parallelism.divides_state and runtime.consolidated is None:
        raise RuntimeError(
            "use_distributed_optimizer shards the state, but Accelerate and Trainer save only rank 0's "
            "shard. Turn it off, or use FSDP2. Or prepare the optimizer with device_placement=False, and "
            "call its consolidate_state_dict() on every rank before each save."
        )


BaseOptimizer._is_accelerate_prepared = property(_before_prepare)  # type: ignore[attr-defined]
OptimizerParamScheduler._is_accelerate_prepared = property(_pass_on_attributes)  # type: ignore[attr-defined]
_pass_on_attributes()  # for a wrapper that is unpickled, or made without `prepare`
