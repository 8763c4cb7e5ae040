"""What VeOmni passes to `build_optimizer`, and what its clipper and its checkpoints expect of the result."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from fused_optim_kernels.introspection import warn

from ..algorithms import shape_scale
from ..algorithms.adamw import AdamWAlgorithm
from ..algorithms.matrix_view import MatrixView
from ..algorithms.muon import MuonAlgorithm
from ..algorithms.selection import ALGORITHM_KEY, algorithm_of, naming
from ..common import parse, validate
from ..common.errors import error_context, first_of
from ..common.param_groups import Group, list_params
from ..common.validate import Scalar
from ..tensors import dtensor
from ..tensors.meshes import lost_dim
from .model_tree import Model, ModelTree, class_names
from .name_rules import MUON_EPS, parse_options

OTHERS = "non_extra_parallel"
_OPTIONS = (
    "lr",
    "momentum",
    "nesterov",
    "weight_decay",
    "ns_steps",
    "ns_coefficients",
    "eps",
    "adjust_lr_fn",
)
_OF_ITS_KERNELS = ("ns_implementation", "gram_ns_reset_iterations", "expert_zero_comm", "head_split_modules")
_ORIGINAL_LR_FACTOR = 25  # VeOmni's, from AdamW's lr to that of Muon with its original scale


class Children(dict[str, Optimizer]):
    """Those of a `MultiOptimizer` under VeOmni's names, which still answer to ours."""

    def __missing__(self, key: str) -> Optimizer:
        if key == "non_ep" and OTHERS in self:
            return self[OTHERS]
        raise KeyError(key)


def has_cut(model: Model) -> bool:
    return getattr(model, "_fqn2spec_info", None) is not None


def muon_options(optimizer_config: Any, muon_kwargs: Any, lr: Scalar) -> Group:
    """The options of Muon's groups, with VeOmni's defaults, if either of its arguments was given."""
    if optimizer_config is None and muon_kwargs is None:
        return {}
    fields = {} if optimizer_config is None else parse.fields("optimizer_config", optimizer_config)
    given = {key.removeprefix("muon_"): value for key, value in fields.items() if key.startswith("muon_")}
    given |= {} if muon_kwargs is None else parse.fields("muon_kwargs", muon_kwargs)
    validate.known_keys("an option of VeOmni's Muon", given, [*_OPTIONS, *_OF_ITS_KERNELS, "head_group_size"])
    if given.get("head_group_size"):
        raise ValueError("muon_head_group_size is not read. Give those weights a rule with a split.")
    defaults = {"weight_decay": 0.0, "adjust_lr_fn": shape_scale.MATCH_RMS}
    options = parse_options(naming(MuonAlgorithm) | defaults | {k: given[k] for k in _OPTIONS if k in given})
    if options.get("adjust_lr_fn") != shape_scale.MATCH_RMS:
        options.setdefault("lr", _ORIGINAL_LR_FACTOR * lr)
    return {"eps" if k == MUON_EPS else k: value for k, value in options.items() if k != ALGORITHM_KEY.name}


def _parallelism_of(param: Any) -> str:
    return (dtensor.is_dtensor(param) and lost_dim(param.device_mesh)) or OTHERS


def child_of(param: Tensor, options: Mapping[str, Any], *, is_cut: bool) -> str:
    """Its checkpoints hold a scheduler for each child, by these names."""
    is_muon = ALGORITHM_KEY.name in options and algorithm_of(options) is not AdamWAlgorithm
    if not is_cut:
        return "muon" if is_muon else "adamw"
    return "muon_" * is_muon + _parallelism_of(param)


def check_whole_matrices(model: Model, groups: Sequence[Group]) -> None:
    """A mesh that has lost a dimension does not show where VeOmni has cut a weight."""
    for group in groups:
        if group.get(ALGORITHM_KEY.name) or group.get("hyperball"):
            for name, param in group["params"]:
                placement = getattr(
                    (getattr(model, "_fqn2spec_info", None) or {}).get(name), "placement", None
                )
                with error_context(name):
                    if getattr(placement, "dim", -math.inf) >= MatrixView.of(group).count_batch_dims(
                        param.shape
                    ):
                        raise ValueError(
                            f"the parallel plan cuts through its matrices, which Muon needs whole. Give it a "
                            f"rule with {ALGORITHM_KEY.name}=False."
                        )


def shared_adapters(model: Model) -> list[Tensor]:
    """They lie on the experts' mesh, but are the same on every expert rank."""
    nodes = ModelTree(model).nodes if has_cut(model) else ()
    modules = (node.module for node in nodes if "LoraSharedExperts" in class_names(node.module))
    return [param for module in modules for param in module.parameters() if param.requires_grad]


def leave_lists(model: Model) -> None:
    """For its clipper, in today's form and in that of earlier versions."""
    if not isinstance(model, nn.Module):
        return
    lists: dict[str, list[Tensor]] = {OTHERS: []}
    for param in model.parameters():
        lists.setdefault(_parallelism_of(param), []).append(param)
    if len(lists) > 1:
        vars(model).update(
            _extra_parallel_param_groups=lists,
            _ep_param_groups={"ep": lists.get("ep", []), "non_ep": lists[OTHERS]},
            _ep_replicated_lora_param_ids=set(map(id, shared_adapters(model))),
        )


def warn_of_unread_state(optimizer: Optimizer) -> None:
    """A load hook. Its checkpointer passes over the keys that a checkpoint lacks."""

    def is_blank(param: Tensor) -> bool:
        values = (dtensor.local(v) for k, v in optimizer.state.get(param, {}).items() if k != "master_param")
        return not any(value.any() for value in values if isinstance(value, Tensor))

    listed = [(p, name) for p, name, _ in list_params(optimizer.param_groups) if dtensor.local(p).numel()]
    if 0 < len(blank := [name for param, name in listed if is_blank(param)]) < len(listed):
        warn(
            f"The checkpoint has no state for {first_of(blank)}, which starts without. If it was saved under "
            f"another algorithm, give it that one by a rule with {ALGORITHM_KEY.name}. VeOmni's own builder "
            "gives routers Muon."
        )


def restore_placements(optimizer: Optimizer, flat: dict[str, Any]) -> None:
    """A load hook. Its checkpointer hands back all state as if it were sharded as the weight is."""
    for param, name, _ in list_params(optimizer.param_groups):
        for key, live in optimizer.state.get(param, {}).items():
            saved = flat.get(f"state.{name}.{key}")
            if dtensor.is_dtensor(saved) and dtensor.is_dtensor(live) and live.shape != param.shape:
                own, sizes = dtensor.local(saved), {"shape": live.shape, "stride": live.stride()}
                if own.shape == dtensor.local(live).shape:
                    flat[f"state.{name}.{key}"] = type(live).from_local(
                        own, live.device_mesh, live.placements, **sizes
                    )
