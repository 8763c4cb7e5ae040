"""The process groups that a model and its wrappers know."""

from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..common.torch_private import WRAPPED_MODULE_NAMES
from ..tensors import dtensor, frameworks
from .model_tree import Model, ModelTree

# Each argument's name in Megatron's `ProcessGroupCollection`, and in nanotron's `ParallelContext`.
_NAMES = {
    "process_group": ("dp_cp", "dp_cp_pg"),
    "pipeline_group": ("pp", "pp_pg"),
    "tensor_parallel_group": ("tp", "tp_pg"),
    "expert_parallel_group": ("ep", "ep_pg"),
    "expert_tensor_parallel_group": ("expt_tp", "tp_pg"),
}


def _chunks(model: Model) -> list[Any]:
    return list(model) if isinstance(model, list | tuple) else [model]


def ddp_group(model: Model) -> Any:
    """The process group of torch's DDP, if it wraps the whole model, or each chunk with the same one."""
    groups = set()
    for module in _chunks(model):
        while isinstance(module, nn.Module) and not isinstance(module, DistributedDataParallel):
            module = next((c for label, c in module.named_children() if label in WRAPPED_MODULE_NAMES), None)
        groups.add(module.process_group if isinstance(module, DistributedDataParallel) else None)
    return groups.pop() if len(groups) == 1 else None


def scatters_gradients(model: Model) -> bool:
    """Whether Megatron's DDP wraps it, and expects a distributed optimizer."""
    configs = (getattr(chunk, "ddp_config", None) for chunk in _chunks(model))
    return not frameworks.is_alone() and any(getattr(c, "use_distributed_optimizer", False) for c in configs)


def framework_groups(model: Model, collection: Any = None) -> dict[str, Any]:
    """Those of a model of Megatron's or nanotron's, as the optimizers' arguments."""
    if frameworks.is_alone():
        return {}
    tree = ModelTree(model)
    params = [weight.param for weight in tree.weights.values()]
    if any(map(dtensor.is_dtensor, params)):
        return {}
    if context := _first(tree, "parallel_context", having="tp_pg"):
        return {key: group for key, (_, name) in _NAMES.items() if (group := getattr(context, name, None))}
    collection = collection or _first(tree, "pg_collection", having="tp")
    if not (collection or any(map(frameworks.is_megatrons, params))):
        return {}
    found = {
        key: getattr(collection, name, None) or frameworks.megatron_group(name)
        for key, (name, _) in _NAMES.items()
    }
    sizes = {name: found[key].size() if found[key] else 1 for key, (name, _) in _NAMES.items()}
    if (
        sizes["ep"] == 1
        and sizes["expt_tp"] != sizes["tp"]
        and any(".experts." in w.name for w in tree.weights.values())
    ):
        raise ValueError(
            "Without expert parallelism Megatron does not mark its experts, so "
            "expert_tensor_parallel_size must be tensor_model_parallel_size."
        )
    return {key: group for key, group in found.items() if group}


def _first(tree: ModelTree, attribute: str, having: str) -> Any:
    found = (vars(node.module).get(attribute) for node in tree.nodes)
    return next((one for one in found if hasattr(one, having)), None)
