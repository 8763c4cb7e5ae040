"""Every use of a private torch API."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache, partial
from operator import attrgetter
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._pytree import tree_leaves

from fused_optim_kernels.introspection import warn

from .param_groups import unwrapped

F = TypeVar("F", bound=Callable[..., Any])

FSDP1_MODULE_NAME = "_fsdp_wrapped_module"
WRAPPED_MODULE_NAMES = ("_orig_mod", "_checkpoint_wrapped_module", FSDP1_MODULE_NAME)
"""Where `torch.compile`, activation checkpointing and FSDP1 keep the module that they wrap."""


def never_compiled(function: F) -> F:
    """`torch.compiler.disable`, without importing Dynamo (and so Triton) until the first call."""
    return cast(F, _disable_dynamo(function))


def is_in_backward() -> bool:
    """Whether autograd has called this code, as it does a hook or a recomputation."""
    return torch._C._current_graph_task_id() != -1


def backward_pass_id() -> int:
    """Numbers the backward pass that has called this code. A reentrant checkpoint runs one of its own."""
    return torch._C._current_graph_task_id()


def call_after_backward_pass(callback: Callable[[], None]) -> None:
    """Has the running pass call this at its end. The pass holds it until then, or until it fails."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def has_other_holders(known: Sequence[Tensor], unwrap: Callable[[Tensor], Tensor]) -> bool:
    """Whether the first tensor has an alias besides these, their bases, and what all of those wrap."""
    outer = [*known, *(local_tensor(one) for one in known if hasattr(one, "_local_tensor"))]
    inner = [unwrap(one) for view in outer for one in (view, view._base) if one is not None]
    holders = {id(one): one for view in inner for one in (view, view._base) if one is not None}
    storage = inner[0].untyped_storage()
    count = sum(one.untyped_storage()._cdata == storage._cdata for one in holders.values())
    return bool(torch._C._storage_Use_Count(storage._cdata) > count + 1)  # `storage` counts too


def is_saved_by_autograd(leaf: Any) -> bool:
    """Whether a graph holds it, other than in the node that accumulates its gradient."""
    return bool(leaf._use_count() > 2)


def renew_local_tensor(dtensor: Any) -> None:
    """Replaces the local tensor with an alias, so that whoever still has the old one is another holder."""
    if type(old := dtensor._local_tensor) is Tensor:
        dtensor._local_tensor = old.detach().requires_grad_(old.requires_grad)


def nested_tensors(nest: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]


def has_own_dispatch(kind: type[Tensor]) -> bool:
    """Whether a tensor class, such as DTensor, may keep its values somewhere other than `data_ptr()`."""
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def tensors_in(subclass: Any) -> dict[str, Tensor]:
    """Those that it declares, or else its attributes'."""
    declares = hasattr(subclass, "__tensor_flatten__")
    names = subclass.__tensor_flatten__()[0] if declares else [n for n in vars(subclass) if n != "main_grad"]
    return {name: held for name in names if isinstance(held := getattr(subclass, name), Tensor)}


def metadata_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A check that as many other tensors match these in all but their addresses and values.

    It compares class, device, dtype, shape, strides and lazy views, eight times as fast as Python
    can. It may say no for other reasons, such as a tensor given twice.
    """
    guards = _tensor_guards()
    if guards is None:
        return lambda *others: False
    check: Callable[..., bool] = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    return check


@cache
def _tensor_guards() -> Any:
    try:
        from torch._C._dynamo.guards import TensorGuards
    except ImportError:
        warn(f"torch {torch.__version__} has no TensorGuards, so each step checks its tensors more slowly.")
        return None
    return TensorGuards


def _through(hooks: Iterable[Any], optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    for hook in hooks:
        result = hook(optimizer, state_dict)
        state_dict = state_dict if result is None else result
    return state_dict


def run_load_pre_hooks(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    return _through(optimizer._optimizer_load_state_dict_pre_hooks.values(), optimizer, state_dict)


def run_load_post_hooks(optimizer: Optimizer) -> None:
    for hook in optimizer._optimizer_load_state_dict_post_hooks.values():
        hook(optimizer)


def run_save_hooks(optimizer: Optimizer, make: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    for pre_hook in optimizer._optimizer_state_dict_pre_hooks.values():
        pre_hook(optimizer)
    return _through(optimizer._optimizer_state_dict_post_hooks.values(), optimizer, make())


@contextmanager
def stepping(optimizer: Optimizer, *, is_outermost: bool = False) -> Iterator[None]:
    """Shows an optimizer's hooks and schedulers a step that something else takes for it."""
    optimizer._opt_called = True  # type: ignore[attr-defined]
    before = _global_optimizer_pre_hooks.values() if is_outermost else ()
    for hook in (*before, *optimizer._optimizer_step_pre_hooks.values()):
        hook(optimizer, (optimizer,), {})
    yield
    after = _global_optimizer_post_hooks.values() if is_outermost else ()
    for hook in (*optimizer._optimizer_step_post_hooks.values(), *after):
        hook(optimizer, (optimizer,), {})


class TakesGradScale:
    """With `fused_grad_scaler`, this base tells `GradScaler` to leave unscaling and skipping to the step."""

    fused_grad_scaler: Any

    @property
    def _step_supports_amp_scaling(self) -> bool:
        return bool(self.fused_grad_scaler)


def local_tensor(dtensor: Any) -> Tensor:
    """`to_local()`, without autograd, and with any collective that fills it waited for."""
    tensor = dtensor._local_tensor
    return cast(Tensor, tensor.wait() if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor)


def with_local_tensor(dtensor: Any, local: Tensor) -> Tensor:
    """`from_local` would move it to the mesh's device. And `deepcopy` fails on a wrapper with an offset."""
    without_offset = local.as_strided(local.shape, local.stride(), 0)
    found = type(dtensor)(without_offset, dtensor._spec, requires_grad=False)
    found._local_tensor = local
    return cast(Tensor, found)


def local_tensors(dtensors: Sequence[Any]) -> list[Tensor]:
    """`local_tensor` of each, without a Python call for any, unless a collective is under way."""
    found = list(map(attrgetter("_local_tensor"), dtensors))
    return found if set(map(type, found)) <= {Tensor} else list(map(local_tensor, dtensors))


def meshes_and_placements(dtensors: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The public properties each cost a Python call."""
    specs = list(map(attrgetter("_spec"), dtensors))
    return list(map(attrgetter("mesh"), specs)), list(map(attrgetter("placements"), specs))


def stripes_of(placement: Any) -> int | None:
    """1 for `Shard`, the split factor of FSDP2's strided shards, and `None` for any other placement."""
    name = type(placement).__name__
    return int(placement.split_factor) if name == "_StridedShard" else 1 if name == "Shard" else None


def root_mesh(mesh: Any) -> Any:
    """The mesh that this one was sliced from, or itself."""
    return mesh._get_root_mesh()


def process_groups() -> list[Any]:
    """All that this rank is in, oldest first."""
    return list(torch.distributed.distributed_c10d._world.pg_map)


def new_group_of_members(ranks: list[int]) -> Any:
    """A group like the default one. Only its members call this, and other ranks are not affected.

    `new_group(use_local_synchronization=True)` does not do that. After `init_process_group(device_id=...)`
    it splits NCCL's communicator, which every rank must join. And it names groups by counting them, so
    ranks that have made different numbers of groups never meet.
    """
    c10d = torch.distributed.distributed_c10d
    world = c10d._get_default_group()
    backend, store = c10d._world.pg_map[world]
    name: Any = "fused_optim_" + hashlib.sha256(repr(ranks).encode()).hexdigest()[:16]
    bound, world.bound_device_id = world.bound_device_id, None
    try:
        group: Any = c10d._new_process_group_helper(
            len(ranks), ranks.index(world.rank()), ranks, backend, store, name, timeout=timeout_of(world)
        )[0]
    finally:
        world.bound_device_id = bound
    c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    return group


def timeout_of(group: Any) -> timedelta:
    """How long its collectives wait, or torch's default if its backend does not say."""
    try:
        return cast(timedelta, group._get_backend(group._device_types[0]).options._timeout)
    except (AttributeError, IndexError, RuntimeError):
        return torch.distributed.constants.default_pg_timeout


def set_timeout(gloo: Any, timeout: timedelta) -> None:
    gloo._set_default_timeout(timeout)


def is_flat_parameter(param: Tensor) -> bool:
    """FSDP1 replaces a module's parameters with one vector, unless it has `use_orig_params`."""
    return bool(getattr(param, "_is_flat_param", False))


def is_flattened_by_fsdp1(param: Tensor) -> bool:
    return is_flat_parameter(param) or bool(getattr(param, "_fsdp_flattened", False))


def fsdp1_shard_count(flat: Any) -> int | None:
    """Returns over how many ranks it is sharded, which only a flat parameter shows."""
    if not is_flat_parameter(flat):
        return None
    whole = getattr(flat, "_padded_unsharded_size", None)
    return int(whole.numel() // flat._sharded_size.numel()) if whole else 1


def fsdp1_shards(chunks: Sequence[torch.nn.Module]) -> tuple[Any, list[Tensor]] | None:
    """Returns the one group over which FSDP1 shards a model, and the parameters that it has sharded."""
    wrappers: list[Any] = [one for chunk in chunks for one in chunk.modules() if "_handle" in vars(one)]
    handles = [one._handle for one in wrappers if getattr(one._handle, "uses_sharded_strategy", False)]
    if len({handle.process_group for handle in handles}) != 1:
        return None
    flats = [handle.flat_param for handle in handles]
    return handles[0].process_group, [param for flat in flats for param in (flat, *(flat._params or ()))]


def is_whole_wrapper(wrapper: torch.nn.Module) -> bool:
    """Returns false for a DDP or an FSDP1 whose constructor has not finished."""
    return not vars(wrapper).keys().isdisjoint(("_comm_hooks", "_handle"))


def ignored_by_ddp(module: Any) -> list[Tensor]:
    """Returns the parameters whose gradients DDP does not reduce, from its wrapper or from the model."""
    names = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
    return [param for name, param in module.named_parameters() if name in names]


def is_marked_as_ignored_by_ddp(param: Tensor) -> bool:
    return bool(getattr(param, "_ddp_ignored", False))


def reduces_all_that_trains(ddp: Any) -> bool:
    """Returns false if more parameters are trainable now than when DDP wrapped the model."""
    count = sum(param.requires_grad for param in ddp._module_parameters)
    return not hasattr(ddp, "reducer") or count <= ddp._get_ddp_logging_data()["num_parameter_tensors"]


def is_joining(ddp: Any) -> bool:
    return bool(ddp._join_config.enable)


def comm_hook_names(ddp: Any) -> set[str]:
    return {getattr(hook, "__name__", "") for hook, _ in ddp._comm_hooks}


def writes_to_each(tensors: Sequence[Tensor]) -> list[int]:
    """Counts each tensor's changes in place, as `writes_to` does, without a Python call for any."""
    return list(map(attrgetter("_version"), tensors))


def is_gathered_by_fsdp2(module: Any) -> bool:
    """Whether `fully_shard` has put temporary whole weights in the place of this module's own."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return False
    return any(not group.is_sharded for group in _fsdp2_groups_of(module))


def _fsdp2_groups_of(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group]


def _all_fsdp2_groups() -> list[Any]:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return []
    from torch.distributed._composable_state import _module_state_mapping

    modules = [module for module in _module_state_mapping if hasattr(type(module), "_get_fsdp_state")]
    return [group for module in modules for group in _fsdp2_groups_of(module)]


def fsdp2_shards_by_gathered_id() -> dict[int, Tensor]:
    """Maps each temporary weight that FSDP2 puts into a module to the real, sharded parameter."""
    params = [param for group in _all_fsdp2_groups() for param in group.fsdp_params]
    kinds = "_unsharded_param", "_sharded_post_forward_param"
    found = ((getattr(param, kind, None), param.sharded_param) for param in params for kind in kinds)
    return {id(gathered): shard for gathered, shard in found if gathered is not None}


def fsdp2_divisors() -> dict[int, float]:
    """Maps each parameter that `fully_shard` has made to what the sum of its gradients is divided by."""
    found = {}
    for group in _all_fsdp2_groups():
        mesh, factor = group.mesh_info.mesh, group.gradient_divide_factor
        for param in group.fsdp_params:
            dtype = group.mp_policy.reduce_dtype or group.mp_policy.param_dtype or param.sharded_param.dtype
            sums = group.force_sum_reduction_for_comms or dtype not in (torch.float32, torch.bfloat16)
            is_twice = sums and getattr(group.mesh_info, "shard_mesh_size", 1) == 1
            found[id(param.sharded_param)] = mesh.size() if factor is None else factor ** (1 + is_twice)
    return found


def fsdp2_groups_by_parameter_id() -> dict[int, Any]:
    """Maps each parameter that `fully_shard` has made to the group with which its gradient is reduced."""
    groups = _all_fsdp2_groups()
    if not all(hasattr(group, "_all_reduce_state") for group in groups):
        raise AttributeError(
            "this version of FSDP2 keeps its all-reduce buffers where fused_optim cannot find them."
        )
    return {id(param.sharded_param): group for group in groups for param in group.fsdp_params}


def fsdp2_flat_shards(groups: Iterable[Any]) -> dict[int, Callable[[], Tensor]]:
    """Maps each parameter of FSDP2's groups to a getter of the alias from which it is gathered."""
    params = (param for group in groups for param in group.fsdp_params)
    return {id(param.sharded_param): partial(getattr, param, "_sharded_param_data") for param in params}


def release_all_reduce_buffer(group: Any) -> None:
    """Drops the reference by which an FSDP2 group keeps its buffer from being reused during the all-reduce.

    On a GPU, the allocator is told to wait for the all-reduce's stream in its place.
    """
    state = group._all_reduce_state
    buffer = None if state is None else state.all_reduce_input
    if buffer is None or not (buffer.is_cuda or buffer.is_cpu):
        return
    if buffer.is_cuda:
        buffer.record_stream(group.comm_ctx.all_reduce_stream)
    group._all_reduce_state = state._replace(all_reduce_input=None)


def parameter_table(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own parameters by attribute, which follows any that is replaced."""
    return module._parameters


READ_BY_EVERY_LOAD = "assign_to_params_buffers"
"""A module's load gets this key from its metadata, after its hooks and before it copies anything."""


def set_module_metadata(state_dict: Any, prefix: str, metadata: dict[str, Any]) -> None:
    """Replaces what a model's state dict keeps about one module, beside its keys."""
    if hasattr(state_dict, "_metadata"):
        state_dict._metadata[prefix[:-1]] = metadata


def writes_to(tensor: Tensor) -> int:
    """Counts a tensor's changes in place, without waiting for its device."""
    return 0 if tensor.is_inference() else tensor._version


@cache
def call_when_a_scaler_skips(notify: Callable[[Any], None]) -> None:
    """`GradScaler` calls this when it leaves out a step of one of our optimizers. It has no hook for that."""
    maybe_step = torch.amp.GradScaler._maybe_opt_step

    def notifying(scaler: Any, optimizer: Any, optimizer_state: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(unwrapped(optimizer), TakesGradScale):
            return maybe_step(scaler, optimizer, optimizer_state, *args, **kwargs)
        if any(flag.item() for flag in optimizer_state["found_inf_per_device"].values()):
            return notify(unwrapped(optimizer))
        return optimizer.step(*args, **kwargs)

    torch.amp.GradScaler._maybe_opt_step = notifying  # type: ignore[method-assign,assignment]


def buffer_table(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def multiply_all(tensors: list[Tensor], factor: Tensor) -> None:
    torch._foreach_mul_(tensors, factor)
