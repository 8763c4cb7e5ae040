"""What frameworks leave on a plain tensor to say that it is a part of something larger."""

import sys
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from ..common import torch_private
from ..common.callers import caller_in

ORIGINAL = "_fused_optim_original"
"""An attribute of a float32 copy that is stepped in a parameter's place, which holds that parameter."""

WHOLE_SHAPE = "_fused_optim_whole_shape"
"""An attribute of the template of a plain shard's state."""

_MEGATRON_GROUPS = {
    "tp": "get_tensor_model_parallel_group",
    "pp": "get_pipeline_model_parallel_group",
    "ep": "get_expert_model_parallel_group",
    "expt_tp": "get_expert_tensor_parallel_group",
    "embd": "get_embedding_group",
    "dp_cp": "get_data_parallel_group",
}


class Shard(NamedTuple):
    """How tensor parallelism has cut a parameter. The whole has blocks, and a rank holds a chunk of each."""

    dim: int
    chunks: tuple[int, ...]  # their sizes in this rank's tensor
    ranks: tuple[int, ...] | None  # that hold the shards, if the framework says


def is_alone() -> bool:
    return not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1


def megatron_group(name: str) -> Any:
    """One of this rank's, by its name in Megatron's `ProcessGroupCollection`, if Megatron has been set up."""
    state = sys.modules.get("megatron.core.parallel_state")
    if state is None or not state.is_initialized():
        return None
    options = {"with_context_parallel": True} if name == "dp_cp" else {}
    return getattr(state, _MEGATRON_GROUPS[name])(**options)


def _marked(param: Tensor) -> Any:
    return getattr(param, ORIGINAL, param)


def is_megatrons(param: Tensor) -> bool:
    return hasattr(param, "tensor_model_parallel") or hasattr(param, "allreduce")


def is_own_expert(param: Tensor) -> bool:
    return not getattr(param, "allreduce", True)


def shard_of(param: Tensor) -> Shard | None:
    """Both frameworks also mark the one shard of a model without tensor parallelism."""
    marked = _marked(param)
    if getattr(marked, "tensor_model_parallel", False) and param.ndim:
        dim, stride = getattr(marked, "partition_dim", 0), getattr(marked, "partition_stride", 1)
        if not -param.ndim <= dim < param.ndim:
            raise ValueError(f"partition_dim={dim} is no dimension of {tuple(param.shape)}.")
        dim %= param.ndim
        if stride < 1 or param.shape[dim] % stride:
            raise ValueError(
                f"partition_stride={stride} does not divide dimension {dim} of {tuple(param.shape)}."
            )
        group = megatron_group("expt_tp" if is_own_expert(param) else "tp")
        ranks = tuple(dist.get_process_group_ranks(group)) if group else (0,) if is_alone() else None
        return Shard(dim, (param.shape[dim] // stride,) * stride, ranks)
    if not (hasattr(marked, "get_sharded_info") and marked.is_sharded):
        return None
    info = marked.get_sharded_info()
    pairs = [pair.global_slices for pair in info.local_global_slices_pairs]
    dim = next(dim for dim, part in enumerate(pairs[0]) if part != slice(None))
    chunks = tuple(int(parts[dim].stop - parts[dim].start) for parts in pairs)
    return Shard(dim, chunks, tuple(map(int, info.global_ranks)))


def place_of(param: Tensor) -> tuple[int, ...]:
    """What tells this rank's shard or expert from the others'. It is empty if there are none."""
    shard, experts = shard_of(param), is_own_expert(param) and megatron_group("ep")
    ranks = shard.ranks if shard and shard.ranks and len(shard.ranks) > 1 else ()
    return (*([ranks.index(dist.get_rank())] if ranks else []), *([experts.rank()] if experts else []))


def stages_sharing(param: Tensor, stage: set[int]) -> int:
    """How many pipeline stages hold a copy of it, as of a tied embedding. `stage` has this one's ranks."""
    marked = _marked(param)
    if getattr(marked, "shared_embedding", False):
        return group.size() if (group := megatron_group("embd")) else 2
    if hasattr(marked, "get_tied_info") and marked.is_tied:
        ranks = set(map(int, marked.get_tied_info().global_ranks))
        return len(ranks) // max(1, len(ranks & stage))
    return 1


def tie_of(param: Tensor) -> str | None:
    """A name that all the copies of a tied weight share, whatever their places in their optimizers."""
    marked = _marked(param)
    if hasattr(marked, "get_tied_info") and marked.is_tied:
        return f"{marked.get_tied_info().name} {tuple(param.shape)}"
    return str(tuple(param.shape)) if getattr(marked, "shared_embedding", False) else None


def flat_partition(param: Tensor) -> str | None:
    """If it is a stretch of some flattened weights: who made it, and the setting that does not."""
    if hasattr(_marked(param), "sliced_flat_tensor"):
        return "nanotron's ZeRO-1 has flattened it. Set zero_stage=0"
    if hasattr(param, "ds_id") or caller_in("deepspeed.runtime.zero", "deepspeed.runtime.bf16_optimizer"):
        return "DeepSpeed's ZeRO has flattened it. Use ZeRO stage 0 in float32 or autocast, or FSDP2"
    if torch_private.is_flattened_by_fsdp1(param):
        return "FSDP1 has flattened it. Use FSDP2 (fully_shard, or in verl strategy: fsdp2)"
    return None
