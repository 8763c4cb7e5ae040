"""This saves μP's factor on residual branches. `save_pretrained` folds it into each branch's last weights."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fused_optim_kernels.introspection import warn

from ..common.torch_private import WRAPPED_MODULE_NAMES
from ..tensors import dtensor
from .known_blocks import last_layers
from .model_tree import ModelTree, Node
from .multipliers import SavedFactor, Weights, is_pretrained

FACTOR = "_fused_optim_residual_scale"  # an attribute of each hooked module
_FOLDED = "fused_optim_folded_residuals"  # a key of the saved config and weights, with the factor
_UNFOLDED = "fused_optim_unfolded"  # starts the keys of the weights that dividing would not restore exactly
_CANNOT_FOLD = (
    "save_pretrained must fold μP's multiplier into this branch's last weights, but they are unknown, "
    "quantized, shared, or experts with adapters. Name each branch's last linear layer in "
    "scale_residuals(model, branches=...), or save a state dict with torch.save."
)


def is_scaled(module: nn.Module) -> bool:
    return FACTOR in vars(module)


def name_of(node: Node) -> str:
    return ".".join(node.path)


def scaled_ends(nodes: Sequence[Node]) -> list[Node]:
    """Returns the end of each scaled branch: the hooked module, or peft's wrapper around it."""
    return list(dict.fromkeys(_wrapper_of(node) for node in nodes if is_scaled(node.module)))


def _wrapper_of(node: Node) -> Node:
    if node.parent and node.label in ("base_layer", "original_module"):
        return node.parent
    if node.parent and node.parent.parent and node.parent.label in ("lora_B", "modules_to_save"):
        return node.parent.parent
    return node


class _LastWeight(NamedTuple):
    """This is a parameter into which a branch's factor folds."""

    name: str
    param: Tensor
    offset: float

    def times(self, values: Tensor, factor: float) -> Tensor:
        """Returns the values that would multiply this layer's output by `factor`."""
        wide = values.detach().to(torch.promote_types(values.dtype, torch.float32))
        return ((wide + self.offset) * factor - self.offset).to(values.dtype)


def _last_weights(ends: Sequence[Node]) -> list[_LastWeight]:
    found = []
    for end in ends:
        layers = last_layers(end)
        if not layers:
            raise ValueError(f"{name_of(end)}: {_CANNOT_FOLD}")
        for node, offset in layers:
            found += [_LastWeight(f"{name_of(node)}.{name}", param, offset) for name, param in node.params]
    return found


class ScaledBranch(SavedFactor):
    """This is a scaled branch's metadata in a state dict. Checkpoints name this class, so it cannot move."""

    ATTRIBUTE, SCALED, METHOD = FACTOR, "residual branches", "scale_residuals"
    NEEDS_MARK = True

    @staticmethod
    def fold(model: Any, weights: Weights) -> dict[str, Any]:
        nodes = ModelTree(model).nodes
        factor, ends = _factor(nodes), scaled_ends(nodes)
        if factor == 1 or getattr(model, "_hf_peft_config_loaded", False):  # which saves only adapters
            return {}
        last, keys = _last_weights(ends), _keys_by_name(weights, "")
        _check_foldable(model, last)
        saved = {index: weight for index, weight in enumerate(last) if weight.name in keys}
        if not saved:
            return {}
        for index, weight in saved.items():
            values = _whole(weights[keys[weight.name]])
            if values.is_meta:
                raise ValueError(
                    f"{weight.name} is offloaded, so save_pretrained cannot fold μP's multiplier."
                )
            folded = weights[keys[weight.name]] = weight.times(values, factor)
            if not torch.equal(weight.times(folded, 1 / factor), values):
                weights[f"{_UNFOLDED}.{index}"] = values.clone()
        weights[_FOLDED] = torch.tensor(factor, dtype=torch.float64, device="cpu")
        sample = _sample([weights[keys[weight.name]] for weight in saved.values()])
        return {_FOLDED: {"factor": factor, "weights": len(last), "sample": sample.tolist()}}

    @staticmethod
    def unfold(model: Any, weights: Weights, prefix: str, *_: Any) -> None:
        if prefix + _FOLDED not in weights:
            return
        nodes, keys = ModelTree(model).nodes, _keys_by_name(weights, prefix)
        factor = weights.pop(prefix + _FOLDED).item()
        if factor != _factor(nodes):
            raise ScaledBranch.refusal(factor)
        for index, weight in enumerate(_last_weights(scaled_ends(nodes))):
            exact = weights.pop(f"{prefix}{_UNFOLDED}.{index}", None)
            if key := keys.get(weight.name):
                weights[key] = weight.times(weights[key], 1 / factor) if exact is None else exact


torch.serialization.add_safe_globals([ScaledBranch])


def _factor(nodes: Sequence[Node]) -> float:
    factors: set[float] = {getattr(node.module, FACTOR) for node in nodes if is_scaled(node.module)}
    if len(factors) > 1:
        raise ValueError(
            f"This model's residual branches have the multipliers {sorted(factors)}, but transformers' "
            "format can hold only one. Use a state dict with torch.save."
        )
    return next(iter(factors), 1.0)


def _keys_by_name(weights: Weights, prefix: str) -> dict[str, str]:
    """Returns the keys under a prefix, by the names that they would have without any wrapper."""
    parts = {key: key.removeprefix(prefix).split(".") for key in weights if key.startswith(prefix)}
    return {".".join(p for p in own if p not in WRAPPED_MODULE_NAMES): key for key, own in parts.items()}


def _check_foldable(model: nn.Module, last: Sequence[_LastWeight]) -> None:
    uses = Counter(id(param) for _, param in model.named_parameters(remove_duplicate=False))
    for weight in last:
        if uses[id(weight.param)] > 1:
            raise ValueError(f"{weight.name}: {_CANNOT_FOLD}")
        if "base_layer" in weight.name.split("."):
            raise ValueError(
                f"{weight.name} has an adapter, into which save_pretrained cannot fold μP's multiplier. "
                "Merge the adapter first, or save the peft model."
            )


def _whole(tensor: Any) -> Tensor:
    whole: Tensor = tensor.full_tensor() if dtensor.is_dtensor(tensor) else tensor
    return whole


def _sample(tensors: Sequence[Tensor]) -> Tensor:
    """Returns a few values, by which folded weights are told from others that have the same config."""
    return torch.cat([_whole(tensors[index]).detach().flatten()[:4].cpu().double() for index in (0, -1)])


def warn_if_unfoldable(ends: Sequence[Node]) -> None:
    for end in ends:
        models = [above.module for above in end.lineage() if is_pretrained(above.module)]
        saves_adapters = any(hasattr(model, "peft_config") for model in models)
        if models and not saves_adapters and not last_layers(end):
            warn(f"{name_of(end)}: save_pretrained will raise. {_CANNOT_FOLD}")
            return


def take_out_folded(tree: ModelTree, ends: Sequence[Node], factor: float) -> None:
    """Divides the weights that `from_pretrained` has read from a scaled model's files by the factor."""
    models = [node for node in tree.nodes if is_pretrained(node.module)]
    configs = {node: node.module.config for node in models if hasattr(node.module.config, _FOLDED)}
    last = []
    for node, config in configs.items():
        if any(above in configs for above in node.lineage() if above is not node):
            continue  # it has the config of the model that holds it
        own = _last_weights([end for end in ends if node in end.lineage()])
        _check_folded(getattr(config, _FOLDED), own, factor)
        last += own
    with torch.no_grad():
        for weight in last:
            weight.param.copy_(weight.times(weight.param, 1 / factor))
    for config in configs.values():
        vars(config).pop(_FOLDED, None)


def _check_folded(saved: dict[str, Any], last: Sequence[_LastWeight], factor: float) -> None:
    if saved["factor"] != factor:
        raise ValueError(
            f"This model was saved with its residual branches times {saved['factor']:g}, but this MuP's "
            f"depth and base_depth give {factor:g}. Use the MuP with which the model was trained."
        )
    if len(last) == saved["weights"] and not any(weight.param.is_meta for weight in last):
        found = _sample([weight.param for weight in last])
        expected = found.new_tensor(saved["sample"])
        # They may have been rounded to 16 bits.
        if found.shape == expected.shape and torch.allclose(found, expected, rtol=2**-7, atol=2**-23):
            return
    raise ValueError(
        "This model's config says that μP's multiplier is folded into its weights, but the last weights of "
        "these branches are not those that were saved. Call scale_residuals straight after from_pretrained, "
        f"with the same branches. If the weights are new, first `del model.config.{_FOLDED}`."
    )
