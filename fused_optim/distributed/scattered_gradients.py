"""Completes the `main_grad`s that Megatron has reduce-scattered for its distributed optimizer.

Each rank has then only one stretch of each bucket reduced. Those stretches ignore the weights' shapes, so
they are gathered, in place, and our own ZeRO-1 divides the state.
"""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..common.callers import instances_of
from ..tensors import frameworks
from .rank_group import RankGroup

_wrappers: "weakref.WeakSet[Any]" = weakref.WeakSet()  # Megatron's DDPs, to which no parameter refers


class Bucket(NamedTuple):
    """A flat buffer of gradients, and the ranks that have each reduced an equal part of it."""

    gradients: Tensor
    ranks: RankGroup


def _wrapper_of(param: Tensor) -> Any:
    return next((wrapper for wrapper in _wrappers if param in wrapper.param_to_bucket_group), None)


def find_buckets(params: Sequence[Tensor]) -> list[Bucket]:
    """In the same order on every rank."""
    buffered = [param for param in params if hasattr(param, "grad_added_to_main_grad")]
    if not buffered or frameworks.is_alone():
        return []
    if not all(map(_wrapper_of, buffered)):
        _wrappers.update(one for one in instances_of(nn.Module) if "param_to_bucket_group" in vars(one))
    wrappers = list(map(_wrapper_of, buffered))
    # Only the distributed optimizer also puts the weights in a buffer.
    if any(not w and p.untyped_storage().nbytes() > p.nbytes for p, w in zip(buffered, wrappers)):
        raise RuntimeError(
            "These main_grads seem to be reduce-scattered, but Megatron's DDP wrapper cannot be found. Keep "
            "it alive, and take a step before gc.freeze(), or turn its use_distributed_optimizer off."
        )
    ours = set(buffered)
    return [
        Bucket(bucket.grad_data, RankGroup(buffer.data_parallel_group))
        for wrapper in dict.fromkeys(filter(None, wrappers))
        if wrapper.ddp_config.use_distributed_optimizer
        for buffer in (*wrapper.buffers, *wrapper.expert_parallel_buffers)
        for bucket in buffer.buckets
        if buffer.data_parallel_group.size() > 1 and not ours.isdisjoint(bucket.params)
    ]


def gather(buckets: Iterable[Bucket]) -> None:
    """A second call changes nothing."""
    for gradients, ranks in {id(bucket.gradients): bucket for bucket in buckets}.values():
        ranks.all_gather(gradients, gradients.view(ranks.size, -1)[ranks.rank])
