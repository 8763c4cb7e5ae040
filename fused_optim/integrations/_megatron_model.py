"""This is what the core needs to know of Megatron's models: their groups, shards and gradient buffers."""

import sys
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from fused_optim_kernels.introspection import instances_of

from ..distributed.rank_group import RankGroup
from ..groups.model_tree import ModelTree, chunks_of, class_names
from ..tensors import dtensor
from ..tensors.frameworks import FRAMEWORKS, Framework, ParallelAttributes, Shard, ShardedLayer, is_alone
from ..types import Model

# For each of our arguments: its name in Megatron's `ProcessGroupCollection`, and in `parallel_state`.
_PROCESS_GROUPS = {
    "process_group": ("dp_cp", "data_parallel"),
    "pipeline_group": ("pp", "pipeline_model_parallel"),
    "tensor_parallel_group": ("tp", "tensor_model_parallel"),
    "expert_parallel_group": ("ep", "expert_model_parallel"),
    "expert_tensor_parallel_group": ("expt_tp", "expert_tensor_parallel"),
}

_wrappers: "weakref.WeakSet[Any]" = weakref.WeakSet()  # Megatron's DDPs, to which no parameter refers
_left_scattered: set[int] = set()  # the ids of some of those, inside `left_scattered`


def _global_group(name: str) -> Any:
    """Returns one of this rank's groups from `parallel_state`, if Megatron has been set up."""
    state = sys.modules.get("megatron.core.parallel_state")
    if state is None or not state.is_initialized():
        return None
    options = {"with_context_parallel": True} if name == "data_parallel" else {}
    return getattr(state, f"get_{name}_group")(**options)


def _is_megatrons(param: Tensor) -> bool:
    return hasattr(param, "tensor_model_parallel") or hasattr(param, "allreduce")


def model_groups(model: Model, collection: Any = None) -> dict[str, Any]:
    """Returns a model's process groups, as the optimizers' arguments."""
    tree = ModelTree(model)
    params = [weight.param for weight in tree.weights.values()]
    if is_alone() or any(map(dtensor.is_dtensor, params)):
        return {}
    _wrappers.update(wrappers_in(model))
    collections = (vars(node.module).get("pg_collection") for node in tree.nodes)
    collection = collection or next((one for one in collections if hasattr(one, "tp")), None)
    if not (collection or any(map(_is_megatrons, params))):
        return {}
    found = {
        argument: getattr(collection, field, None) or _global_group(name)
        for argument, (field, name) in _PROCESS_GROUPS.items()
    }
    _check_experts_are_marked(tree, found)
    return {argument: group for argument, group in found.items() if group}


def _check_experts_are_marked(tree: ModelTree, groups: Mapping[str, Any]) -> None:
    _, _, tensor, expert, expert_tensor = (group.size() if group else 1 for group in groups.values())
    if expert == 1 and expert_tensor != tensor and any(".experts." in w.name for w in tree.weights.values()):
        raise ValueError(
            "Without expert parallelism Megatron does not mark its experts, so expert_tensor_parallel_size "
            "must equal tensor_model_parallel_size."
        )


def _is_ddp(module: nn.Module) -> bool:
    return "param_to_bucket_group" in vars(module)


def wrappers_in(model: Model) -> list[Any]:
    return [module for chunk in chunks_of(model) for module in chunk.modules() if _is_ddp(module)]


def buffers_of(wrapper: Any) -> list[Any]:
    return [*wrapper.buffers, *wrapper.expert_parallel_buffers]


def scattered_buffers(wrapper: Any) -> list[Any]:
    """Returns the buffers whose gradients are reduce-scattered. Those of the compact layout are not."""
    buffers = buffers_of(wrapper) if wrapper.ddp_config.use_distributed_optimizer else []
    return [buffer for buffer in buffers if getattr(buffer, "num_optimizer_shards", 1) is not None]


@contextmanager
def left_scattered(wrappers: Iterable[Any]) -> Iterator[None]:
    """Has a step gather none of these wrappers' gradients, since each rank has those that it reads."""
    ids = set(map(id, wrappers))
    _left_scattered.update(ids)
    try:
        yield
    finally:
        _left_scattered.difference_update(ids)


def _wrappers_of(params: Sequence[Tensor]) -> list[Any]:
    """Returns the DDP wrappers that hold these parameters, in the same order on every rank."""

    def find(param: Tensor) -> Any:
        return next((wrapper for wrapper in _wrappers if param in wrapper.param_to_bucket_group), None)

    if not all(map(find, params)):  # the optimizer was given bare tensors
        _wrappers.update(filter(_is_ddp, instances_of(nn.Module, made_after=params[0])))
    wrappers = list(map(find, params))
    # Only the distributed optimizer also puts the weights in a buffer.
    if any(not w and p.untyped_storage().nbytes() > p.nbytes for p, w in zip(params, wrappers)):
        raise RuntimeError(
            "These main_grads seem to be reduce-scattered, but Megatron's DDP wrapper cannot be found. Keep "
            "a reference to the wrapper, or turn its use_distributed_optimizer off."
        )
    return list(dict.fromkeys(filter(None, wrappers)))


def _gather(wrapper_id: int, gradients: Tensor, ranks: RankGroup) -> None:
    if wrapper_id not in _left_scattered:
        ranks.all_gather(gradients, gradients.view(ranks.size, -1)[ranks.rank])


class _Attributes(ParallelAttributes):
    """This reads Megatron's attributes of a parameter."""

    def __init__(self, param: Tensor):
        self._param, self.is_own_expert = param, not getattr(param, "allreduce", True)
        self._is_tied = getattr(param, "shared_embedding", False)

    def shard(self) -> Shard | None:
        param, shape = self._param, tuple(self._param.shape)
        if not (getattr(param, "tensor_model_parallel", False) and shape):
            return None
        dim, stride = getattr(param, "partition_dim", 0), getattr(param, "partition_stride", 1)
        if not -len(shape) <= dim < len(shape):
            raise ValueError(f"partition_dim={dim} is not a dimension of shape {shape}.")
        dim %= len(shape)
        if stride < 1 or shape[dim] % stride:
            raise ValueError(f"partition_stride={stride} does not divide dimension {dim} of {shape}.")
        ranks: tuple[int, ...] | None = (0,) if is_alone() else None
        name = "expert_tensor_parallel" if self.is_own_expert else "tensor_model_parallel"
        if group := _global_group(name):
            ranks = tuple(dist.get_process_group_ranks(group))
        return Shard(dim, (shape[dim] // stride,) * stride, ranks)

    def expert_rank(self) -> int | None:
        group = self.is_own_expert and _global_group("expert_model_parallel")
        return group.rank() if group else None

    def pipeline_size(self) -> int:
        group = _is_megatrons(self._param) and _global_group("pipeline_model_parallel")
        return group.size() if group else 1

    def tie(self) -> str | None:
        return str(tuple(self._param.shape)) if self._is_tied else None

    def stages_sharing(self, stage: set[int]) -> int:
        if not self._is_tied:
            return 1
        return group.size() if (group := _global_group("embedding")) else 2


class _Megatron(Framework):
    """This answers the core's questions about Megatron's models."""

    def attributes_of(self, param: Tensor) -> ParallelAttributes | None:
        return _Attributes(param) if _is_megatrons(param) or hasattr(param, "shared_embedding") else None

    def process_groups(self, model: Model) -> dict[str, Any] | None:
        return model_groups(model) or None

    def sharded_layer(self, layer: Any, label: str, weight: Tensor) -> ShardedLayer | None:
        is_parallel = class_names(layer) & {"ColumnParallelLinear", "RowParallelLinear"}
        if is_parallel and hasattr(layer, "output_size"):
            shards = layer.output_size // weight.shape[0], layer.input_size // weight.shape[1]
        elif label == "linear_qkv" and (shard := _Attributes(weight).shard()) and shard.ranks:
            shards = len(shard.ranks), 1  # Transformer Engine's
        else:
            return None
        config: Any = getattr(layer, "config", None)
        if label == "linear_qkv" and hasattr(config, "num_query_groups"):  # stored by query group
            size = config.kv_channels
            queries = config.num_attention_heads // config.num_query_groups * size
            if weight.shape[0] * shards[0] == config.num_query_groups * (queries + 2 * size):  # no gate
                return ShardedLayer(shards, {"split": (queries, size, size), "interleaved": True})
        return ShardedLayer(shards)

    def borrowed_weight(self, parent: Any, label: str) -> Tensor | None:
        is_tied = label == "output_layer" and getattr(parent, "share_embeddings_and_output_weights", False)
        return parent.shared_embedding_or_output_weight() if is_tied else None

    def before_step(self, params: Sequence[Tensor]) -> dict[Hashable, Callable[[], None]] | None:
        """Completes the `main_grad`s that Megatron has reduce-scattered for its distributed optimizer.

        Each rank has only one stretch of each bucket reduced. Those stretches ignore the weights' shapes, so
        they are gathered, in place, and our own ZeRO-1 divides the state. Gathering twice changes nothing.
        """
        buffered = [param for param in params if hasattr(param, "grad_added_to_main_grad")]
        if not buffered or is_alone():
            return None
        ours = set(buffered)
        return {
            id(bucket.grad_data): partial(
                _gather, id(wrapper), bucket.grad_data, RankGroup(buffer.data_parallel_group)
            )
            for wrapper in _wrappers_of(buffered)
            for buffer in scattered_buffers(wrapper)
            for bucket in buffer.buckets
            if buffer.data_parallel_group.size() > 1 and not ours.isdisjoint(bucket.params)
        }


FRAMEWORKS.append(_Megatron())
