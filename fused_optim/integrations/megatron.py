"""This is Megatron's interface to an optimizer, and what the core needs to know of its models."""

import json
import math
import sys
import weakref
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from typing_extensions import Unpack

from fused_optim_kernels.introspection import instances_of

from ..common import parse
from ..common.param_groups import Group, list_params, params_of
from ..distributed.rank_group import RankGroup
from ..groups.model_tree import ModelTree, chunks_of, class_names
from ..groups.name_rules import read_rules
from ..optimizer import FusedOptimizer
from ..state.formats import MASTER_KEY
from ..state.metadata import read_metadata
from ..tensors import dtensor
from ..tensors.frameworks import FRAMEWORKS, Framework, ParallelAttributes, Shard, ShardedLayer, is_alone
from ..types import Model
from .veomni import ConfigOptions
from .verl import OptimizerConfig

# Megatron turns these into overrides.
_OF_OVERRIDES = ("decoupled_lr", "decoupled_min_lr", "apply_wd_to_qk_layernorm")
_GROUP_IDENTITY = ("lr_mult", "wd_mult", "max_lr", "end_wd")
# For each of our arguments: its name in Megatron's `ProcessGroupCollection`, and in `parallel_state`.
_PROCESS_GROUPS = {
    "process_group": ("dp_cp", "data_parallel"),
    "pipeline_group": ("pp", "pipeline_model_parallel"),
    "tensor_parallel_group": ("tp", "tensor_model_parallel"),
    "expert_parallel_group": ("ep", "expert_model_parallel"),
    "expert_tensor_parallel_group": ("expt_tp", "expert_tensor_parallel"),
}

_wrappers: "weakref.WeakSet[Any]" = weakref.WeakSet()  # Megatron's DDPs, to which no parameter refers


def get_megatron_optimizer(
    config: Any,
    model_chunks: Model,
    config_overrides: Mapping[Any, Any] | None = None,
    use_gloo_process_groups: bool = True,
    pg_collection: Any = None,
    dump_param_to_param_group_map: None = None,
    **options: Unpack[ConfigOptions],
) -> "MegatronOptimizer":
    """A replacement for Megatron's function of this name. All ranks must call it together.

    The result's `step()` returns success, the gradient norm and `None` for the count of zeros. It also has
    `scale_loss`, `get_loss_scale`, `reload_model_params` and `sharded_state_dict`, and ours as `optimizer`.

    Args:
        config: Megatron's `OptimizerConfig`, or ours.
        config_overrides: Megatron's. By default they are the standard ones of its config.
        use_gloo_process_groups: Changes nothing.
        pg_collection: Megatron's process groups. By default they are the model's.
        dump_param_to_param_group_map: Is refused. Use `describe`.
        options: These are `build_optimizer`'s, such as `rules`, `mup` and `state_dtype`.
    """
    if dump_param_to_param_group_map is not None:
        raise ValueError(
            "dump_param_to_param_group_map is not implemented. Print describe(result.optimizer)."
        )
    ours, arguments = config, dict[str, Any](options)
    if not isinstance(config, OptimizerConfig):
        fields = parse.fields("config", config)
        fields["optimizer"] = arguments.get("optimizer_type") or fields.get("optimizer")
        ours = OptimizerConfig.from_dict({key: fields[key] for key in fields if key not in _OF_OVERRIDES})
        if config_overrides is None:
            from megatron.core.optimizer import get_standard_config_overrides

            config_overrides = get_standard_config_overrides(config)
            rules = read_rules(arguments.get("rules"))
            if "decay_vectors" in arguments or any("weight_decay" in rule.options for rule in rules):
                # Its wd_mult of 0 for vectors would silence those, so ours takes its place.
                if fields.get("apply_wd_to_qk_layernorm"):
                    raise ValueError("apply_wd_to_qk_layernorm contradicts decay_vectors and rules of decay.")
                config_overrides = {key: own for key, own in config_overrides.items() if "wd_mult" not in own}
                arguments.setdefault("decay_vectors", False)
    if config_overrides is not None:
        groups = _groups(model_chunks, config_overrides)
        arguments = {"param_groups": groups, "decay_vectors": True} | arguments
    defaults = {"max_grad_norm": ours.clip_grad or math.inf} | _process_groups(model_chunks, pg_collection)
    optimizer = ours.build_optimizer(model_chunks, **defaults | arguments)
    if not isinstance(optimizer, FusedOptimizer):
        raise ValueError("Megatron's FSDP is not supported. Use its DistributedDataParallel.")
    return MegatronOptimizer(optimizer, ours, config)


def _groups(model: Model, overrides: Mapping[Any, Any]) -> list[Group]:
    groups: dict[frozenset[Any], list[Tensor]] = {frozenset(): []}
    for weight in ModelTree(model).weights.values():
        matching = (own for key, own in overrides.items() if key.matches(weight.param, weight.names[-1]))
        items = frozenset(item for own in matching for item in own.items())
        if len(dict(items)) < len(items):
            raise ValueError(f"{weight.name}: config_overrides contradict each other: {sorted(items)}.")
        groups.setdefault(items, []).append(weight.param)
    return [dict(sorted(items), params=params) for items, params in groups.items()]


class MegatronOptimizer:
    """One of our optimizers and its loss scaler, behind Megatron's methods."""

    is_stub_optimizer = False

    def __init__(self, optimizer: FusedOptimizer, ours: OptimizerConfig, config: Any):
        self.optimizer, self.config, self.grad_scaler = optimizer, config, ours.build_loss_scaler()
        self.chained_optimizers = [self]
        for group in optimizer.param_groups:  # Megatron's scheduler reads limits, and no `lr_mult`
            group["initial_lr"] = group["lr"]
            if (scale := group.get("lr_mult", 1)) != 1 and "max_lr" not in group:
                group.update(max_lr=group["lr"], min_lr=group.get("min_lr", ours.min_lr * (scale or 0)))
            if group.get("wd_mult", 1) is None:
                group.update(start_wd=group["weight_decay"], end_wd=group["weight_decay"], wd_mult=1.0)
            group["default_config"] = "max_lr" not in group
        optimizer._runtime.make_state()  # now, since verl frees the weights before it reads the state

    @property
    def param_groups(self) -> list[Group]:
        return self.optimizer.param_groups

    @property
    def state(self) -> MutableMapping[Tensor, Any]:
        return self.optimizer.state

    def get_parameters(self) -> list[Tensor]:
        return params_of(self.param_groups)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in Megatron, the `main_grad`s are left to `zero_grad_buffer`."""
        torch.optim.Optimizer.zero_grad(self.optimizer, set_to_none)

    def scale_loss(self, loss: Tensor) -> Tensor:
        return self.grad_scaler.scale(loss)

    def get_loss_scale(self) -> Tensor:
        params = self.get_parameters()
        return self.scale_loss(torch.ones(1, device=params[0].device if params else None))

    def step(self) -> tuple[bool, float | None, None]:
        self.grad_scaler.step(self.optimizer)
        self.grad_scaler.update()
        assert self.optimizer.grad_norm is not None
        norm = self.optimizer.grad_norm.item()
        record = self.optimizer._runtime.last
        is_skipped = bool(record and record.was_skipped())
        return not is_skipped, None if is_skipped else norm, None

    def reload_model_params(self, state_dict: None = None) -> None:
        """Starts the masters again from the weights."""
        if state_dict is not None:
            raise ValueError(
                "Masters cannot be loaded from a model's state_dict. They start from its weights."
            )
        for entry in self.state.values():
            entry.pop(MASTER_KEY, None)
        self.optimizer._runtime.run.store.is_just_loaded = True
        self.optimizer._runtime.make_state()

    def state_dict(self) -> dict[str, Any]:
        """This rank's own. Under the distributed optimizer, every rank must save it."""
        return {"optimizer": self.optimizer.state_dict(), "grad_scaler": self.grad_scaler.state_dict()}

    def sharded_state_dict(
        self, model_sharded_state_dict: Any, is_loading: bool = False, metadata: Any = None
    ) -> dict[str, Any]:
        """A collective. The moments are sharded as the model is, and all else is the same on every rank."""
        from megatron.core.dist_checkpointing import optimizer as sharding

        saved = self.optimizer.state_dict()
        for index, (param, name, _) in enumerate(list_params(self.param_groups)):
            for key, value in saved["state"].get(index, {}).items():
                if key != "step" and value.shape != param.shape:
                    raise ValueError(
                        f"{name}: Megatron's distributed checkpoints cannot shard its {key}, which is not "
                        "of its shape. Save each rank's state_dict()."
                    )
        like = sharding.get_param_id_to_sharded_param_map(model_sharded_state_dict, self.get_parameters())

        def sharded(index: int, key: str, value: Tensor) -> Any:
            whole = _whole(value, is_loading)
            return sharding.make_sharded_optimizer_tensor(like[index], whole, f"optimizer.state.{key}")

        moments = {
            index: {key: sharded(index, key, value) for key, value in entry.items() if key != "step"}
            for index, entry in saved["state"].items()
        }
        counts = read_metadata(saved["param_groups"][0])
        steps = {float(entry["step"]) for entry in saved["state"].values()}
        rates = {_identity(g): (float(g["lr"]), float(g["weight_decay"])) for g in saved["param_groups"]}
        everyones: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyones, (steps, counts.clock or 0, rates))
        if len(steps := set().union(*(one[0] for one in everyones))) > 1:
            raise ValueError(f"Megatron's checkpoints hold one step count, but the parameters have {steps}.")
        return {
            "moments": moments,
            "step": max(steps, default=0.0),
            "clock": max(one[1] for one in everyones),
            "skipped_steps": counts.skipped_steps,
            **({"recent_norms": json.dumps(counts.recent_norms)} if counts.recent_norms else {}),
            "rates": {key: list(value) for one in everyones for key, value in one[2].items()},
            "grad_scaler": self.grad_scaler.state_dict(),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes either of ours. A sharded one has the lr and decay, and the other options are kept."""
        if "moments" not in state_dict and "format_version" not in state_dict.get("grad_scaler", {}):
            raise ValueError("This is not a checkpoint of fused_optim's. Megatron's own do not open here.")
        if "moments" in state_dict:
            self._load_sharded(state_dict)
        else:
            self.optimizer.load_state_dict(state_dict["optimizer"])
        self.grad_scaler.load_state_dict(state_dict["grad_scaler"])

    def _load_sharded(self, saved: Mapping[str, Any]) -> None:
        groups = torch.optim.Optimizer.state_dict(self.optimizer)["param_groups"]
        for group in groups:
            totals = {key: saved[key] for key in ("clock", "skipped_steps")}
            totals["recent_norms"] = json.loads(saved.get("recent_norms", "[]"))
            read_metadata(group)._replace(**totals).stamp(group)
        state = {index: {"step": saved["step"], **entry} for index, entry in saved["moments"].items()}
        self.optimizer.load_state_dict({"state": state, "param_groups": groups}, keep_options=True)
        for group in self.param_groups:
            group.update(zip(("lr", "weight_decay"), saved["rates"].get(_identity(group), ())))


def _identity(group: Group) -> str:
    """Of a schedule, which groups on any stage may share."""
    return repr(tuple(map(group.get, _GROUP_IDENTITY)))


def _whole(value: Any, is_loading: bool) -> Tensor:
    """ZeRO-1's slices are gathered on the host, one tensor at a time."""
    if is_loading:  # not the live one, so that a failed load changes nothing
        return torch.empty(value.shape, dtype=value.dtype, device="cpu")
    whole: Tensor = value.full_tensor().cpu() if dtensor.is_dtensor(value) else value
    return whole


def _global_group(name: str) -> Any:
    """Returns one of this rank's groups from `parallel_state`, if Megatron has been set up."""
    state = sys.modules.get("megatron.core.parallel_state")
    if state is None or not state.is_initialized():
        return None
    options = {"with_context_parallel": True} if name == "data_parallel" else {}
    return getattr(state, f"get_{name}_group")(**options)


def _is_megatrons(param: Tensor) -> bool:
    return hasattr(param, "tensor_model_parallel") or hasattr(param, "allreduce")


def _process_groups(model: Model, collection: Any = None) -> dict[str, Any]:
    tree = ModelTree(model)
    params = [weight.param for weight in tree.weights.values()]
    if is_alone() or any(map(dtensor.is_dtensor, params)):
        return {}
    _wrappers.update(module for chunk in chunks_of(model) for module in chunk.modules() if _is_ddp(module))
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
            "Without expert parallelism Megatron does not mark its experts, so "
            "expert_tensor_parallel_size must be tensor_model_parallel_size."
        )


def _is_ddp(module: nn.Module) -> bool:
    return "param_to_bucket_group" in vars(module)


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
            "it alive, or turn its use_distributed_optimizer off."
        )
    return list(dict.fromkeys(filter(None, wrappers)))


def _gather(gradients: Tensor, ranks: RankGroup) -> None:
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
            raise ValueError(f"partition_dim={dim} is no dimension of {shape}.")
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
        return _process_groups(model) or None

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
            id(bucket.grad_data): partial(_gather, bucket.grad_data, RankGroup(buffer.data_parallel_group))
            for wrapper in _wrappers_of(buffered)
            if wrapper.ddp_config.use_distributed_optimizer
            for buffer in (*wrapper.buffers, *wrapper.expert_parallel_buffers)
            for bucket in buffer.buckets
            if buffer.data_parallel_group.size() > 1 and not ours.isdisjoint(bucket.params)
        }


FRAMEWORKS.append(_Megatron())
