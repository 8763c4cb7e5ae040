"""This reads what torch's DDP and FSDP1 do to a model's gradients, so that a step assumes nothing else."""

import weakref
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..common import torch_private
from ..groups.model_tree import ModelTree, chunks_of
from ..tensors import dtensor, frameworks
from ..types import Model
from .rank_group import RankGroup

_AVERAGING_HOOKS = {"allreduce_hook", "fp16_compress_hook", "bf16_compress_hook", "powerSGD_hook"}
_LOCAL_HOOKS = {"post_localSGD_hook", "noop_hook"}


_WRAPPERS: "weakref.WeakKeyDictionary[nn.Module, int]" = weakref.WeakKeyDictionary()  # numbered by age
wrappers_made = 0


def _note_wrapper(module: nn.Module, label: str, _: object) -> None:
    """Trainers wrap a model after its optimizer is built, and tell it nothing. torch calls this for each."""
    global wrappers_made
    is_ddp = label == "module" and isinstance(module, DistributedDataParallel)
    if is_ddp or label == torch_private.FSDP1_MODULE_NAME:
        _WRAPPERS[module] = wrappers_made = wrappers_made + 1


nn.modules.module.register_module_module_registration_hook(_note_wrapper)


def wrappers_of(params: Sequence[Tensor]) -> list[nn.Module]:
    """Returns the newest of torch's wrappers around each of these parameters."""
    left, found = set(map(id, params)) if _WRAPPERS else set(), []
    for wrapper in sorted(_WRAPPERS, key=_WRAPPERS.__getitem__, reverse=True):
        is_wanted = left and torch_private.is_whole_wrapper(wrapper)
        if is_wanted and not left.isdisjoint(held := set(map(id, wrapper.parameters()))):
            left -= held
            found.append(wrapper)
    return found


class RanksApart(Exception):
    """All ranks raise this when they find that each is to take its own step."""


@dataclass(eq=False)
class DataParallel:
    """This is what is known of the ranks that hold the model's plain tensors. A pickle or a copy has none.

    Attributes:
        ranks: The wrapper's group, or the `process_group` if the model came without its wrapper.
        own: The parameters that each rank has to itself: those that DDP ignores, and FSDP1's shards.
        unchecked: By name, the parameters that were frozen when DDP chose which gradients to reduce.
        splits_work: Whether the ranks are to divide Muon's work, though no `process_group` was given.
        is_apart: Whether the ranks have been found to take steps of their own, as in local SGD.
    """

    ranks: RankGroup
    own: set[Tensor]
    wrappers: Sequence["weakref.ref[Any]"] = ()
    unchecked: dict[str, Tensor] = field(default_factory=dict)
    splits_work: bool = False
    is_apart: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    @classmethod
    def of(cls, model: Model, stage: RankGroup | None) -> "DataParallel | None":
        """Returns `None` if the model shows no such ranks. `stage` is the group that the user has named."""
        if not frameworks.is_distributed():
            return None
        if found := torch_private.fsdp1_shards(chunks_of(model)):
            return cls(RankGroup(found[0]), set(found[1]))
        group, wrappers = ddp_group(model), list(filter(None, map(_ddp_around, chunks_of(model))))
        if (ranks := RankGroup(group) if group else stage) is None:
            return None
        tree = ModelTree(model)
        roots = [node.module for node in tree.nodes if node.parent is None]
        own = {param for root in roots for param in torch_private.ignored_by_ddp(root)}
        weights = [one for one in tree.weights.values() if not dtensor.is_dtensor(one.param)]
        is_as_wrapped = all(map(torch_private.reduces_all_that_trains, wrappers))
        late = (one for one in weights if not (is_as_wrapped and one.param.requires_grad))
        unchecked = {one.name: one.param for one in late if one.param not in own}
        return cls(ranks, own, list(map(weakref.ref, wrappers)), unchecked)

    def is_joining(self) -> bool:
        """Returns whether `join()` lets ranks run out of batches, after which they take no more steps."""
        return any(torch_private.is_joining(ddp) for one in self.wrappers if (ddp := one()))

    def may_differ(self, *, is_asked_for: bool) -> bool:
        """Returns whether this step's gradients may be each rank's own. Unasked, any doubt counts."""
        for ddp in (one() for one in self.wrappers):
            if ddp is None:
                if not is_asked_for:
                    return True
                continue
            hooks = torch_private.comm_hook_names(ddp)
            if hooks & _LOCAL_HOOKS if is_asked_for else hooks - _AVERAGING_HOOKS:
                return True
            if not (ddp.require_backward_grad_sync and ddp.require_forward_param_sync):  # `no_sync()`
                return True
        return False

    def check_unfrozen(self, stepped: Container[int]) -> None:
        """Raises on all ranks if a layer was unfrozen behind DDP's back. Until then it is a collective."""
        if not any(map(attrgetter("requires_grad"), self.unchecked.values())):
            return
        due = {name: p for name, p in self.unchecked.items() if p.requires_grad and id(p) in stepped}
        if not due or self.is_apart or self.is_joining():
            return
        own = {name: _fingerprint(param.grad) for name, param in due.items()}
        everyones = self.ranks.all_gather_objects((own, self.may_differ(is_asked_for=True)))
        is_local = any(may_differ for _, may_differ in everyones)
        for name in due:
            found = {theirs.get(name) for theirs, _ in everyones}
            if len(found - {_NOT_FINITE}) > 1 and not is_local:
                raise RuntimeError(
                    f"{name}: its gradient differs between the ranks, so their copies would drift apart. DDP "
                    "reduces only the parameters that were trainable when it wrapped the model, so wrap the "
                    "model again."
                )
            if is_local or not found & {None, _NOT_FINITE}:
                del self.unchecked[name]


def first_that_differs(named: Sequence[tuple[str, Tensor]], ranks: RankGroup) -> str | None:
    """Names a parameter whose gradient is not the same on all ranks. It waits, and is a collective."""
    everyones = ranks.all_gather_objects({name: _fingerprint(param.grad) for name, param in named})
    return next((name for name in everyones[0] if len({one.get(name) for one in everyones}) > 1), None)


_NOT_FINITE = (0.0, 0.0)


def _fingerprint(grad: Tensor | None) -> tuple[float, ...] | None:
    """Returns `None` for a gradient that is missing or zero, and so shows nothing."""
    if grad is None or grad.is_sparse or not grad.any():
        return None
    extremes = torch.stack([*grad.real.aminmax(), grad.real.flatten()[grad.numel() // 2]])
    return tuple(extremes.tolist()) if extremes.isfinite().all() else _NOT_FINITE


def _ddp_around(module: Any) -> DistributedDataParallel | None:
    while isinstance(module, nn.Module) and not isinstance(module, DistributedDataParallel):
        children = module.named_children()
        module = next(
            (child for label, child in children if label in torch_private.WRAPPED_MODULE_NAMES), None
        )
    return module if isinstance(module, DistributedDataParallel) else None


def ddp_group(model: Model) -> Any:
    """Returns the process group of torch's DDP, if it wraps the model, or each chunk with the same one."""
    groups = {ddp and ddp.process_group for ddp in map(_ddp_around, chunks_of(model))}
    return groups.pop() if len(groups) == 1 else None
