"""This is QK-clip (Kimi K2). With S a head's largest logit and γ = τ / max(S, τ), it scales these rows:

Q, and under MLA its rows without rotation      γ^α
K, and under MLA its rows without rotation      γ^(1 − α)
MLA's rotary rows of Q, whose K is shared       γ

Heads that share a K take the largest S among them.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..common import parse, validate
from ..common.param_groups import error_context
from ..distributed.parallelism import as_rank_group
from ..distributed.rank_group import RankGroup
from ..groups.attention import Kind, projection_at
from ..groups.layers import classify
from ..groups.model_tree import ModelTree
from ..tensors import dtensor, frameworks
from .scaling import Target, Targets, scale

_NORM_OF_Q_OR_K = re.compile(r"(q|k|qk|query|key)_?(layer_?)?norm|norm_[qk]")
_LAYOUTS = (("q", "k"), ("q", "kv"), ("qkv",))


class _Projection(NamedTuple):
    """This is one of a layer's projections, with what is scaled with it."""

    head: tuple[int, ...]
    rows: int
    targets: list[tuple[Target, int]]  # the weight and any bias, each with the dimension of its outputs
    is_interleaved: bool | None


def _projections(layer: nn.Module, targets: Targets) -> dict[Kind, _Projection]:
    tree, found = ModelTree(layer), dict[Kind, _Projection]()
    if "CodeGen" in type(layer).__name__:
        raise ValueError(
            "this layer's fused QKV rows are in an order that qk_clip_ does not support. Scale them with "
            "scale_weight_."
        )
    for node in tree.nodes:
        if _NORM_OF_Q_OR_K.fullmatch(node.label) and "Identity" not in type(node.module).__name__:
            raise ValueError(f"this layer has a {node.label}, which would undo QK-clip.")
    for weight in tree.weights.values():
        site = weight.sites[0]
        use = classify(site, weight.param)
        if (projection := projection_at(site, weight.param, use)) is None or projection.kind == "v":
            continue
        if projection.kind in found:
            raise ValueError(
                "this module has several attention layers. Give each one its own entry in max_logits."
            )
        dim = int(use.view.get("transposed", False))
        bias = dict(site.node.params).get(site.attribute.replace("weight", "bias"))
        scaled = [(targets.find(weight.param, weight.name), dim)]
        scaled += [] if bias is None else [(targets.find(bias, f"the bias of {weight.name}"), 0)]
        is_known = use.fused or use.view.get("split")
        is_interleaved = bool(use.fused.get("interleaved")) if is_known else None
        found[projection.kind] = _Projection(projection.head, weight.param.shape[dim], scaled, is_interleaved)
    if not any(found.keys() == set(layout) for layout in _LAYOUTS):
        raise ValueError(
            "this layer's projections for Q and K, or the size of a head, were not found. Pass the attention "
            "module itself, or scale the rows with scale_weight_."
        )
    return found


def _count_k_heads(found: Mapping[Kind, _Projection], heads: int, is_interleaved: bool | None) -> int:
    first = found.get("q") or found["qkv"]
    blocks, rest = divmod(first.rows, sum(first.head))
    if "qkv" in found:
        count, odd = divmod(blocks - heads, 2)
        if is_interleaved is None and first.is_interleaved is None:
            raise ValueError(
                "the order of this layer's fused QKV rows cannot be inferred. Pass interleaved=False if they "
                "are all of Q, then K, then V. Pass interleaved=True if each K head's queries, key and value "
                "are adjacent."
            )
    else:
        key = found.get("k") or found["kv"]
        count, odd = key.rows // sum(key.head), blocks - heads
    if rest or odd or count < 1 or heads % count:
        raise ValueError(
            f"the weight has {first.rows} rows, in heads of {sum(first.head)}, which do not fit {heads} "
            "maxima. Give one maximum for each of the weight's query heads, and 0 for a head that another "
            "rank computes."
        )
    return count


def _factors(
    found: Mapping[Kind, _Projection], gamma: Tensor, k_heads: int, alpha: float, is_interleaved: bool | None
) -> Iterator[tuple[_Projection, Tensor]]:
    shared = gamma.view(k_heads, -1).amin(1, keepdim=True)
    query = shared.expand(-1, len(gamma) // k_heads) ** alpha
    key, value = shared ** (1 - alpha), torch.ones_like(shared)
    for kind, one in found.items():
        if kind == "qkv":
            by_group = one.is_interleaved if is_interleaved is None else is_interleaved
            parts = [query, key, value] if by_group else [part.reshape(1, -1) for part in (query, key, value)]
            yield one, torch.cat(parts, 1).repeat_interleave(one.head[0])
        else:
            parts = {"q": [query.reshape(-1, 1), shared], "k": [key], "kv": [key, value]}[kind]
            yield one, torch.cat([part.expand(-1, size) for part, size in zip(parts, one.head)], 1).flatten()


def _ranks(target: Target, process_group: Any) -> RankGroup | None:
    ranks = as_rank_group("process_group", process_group)
    ranks = ranks or target.runtime.run.parallelism.replicas_of(target.param)
    if ranks is None and not frameworks.is_alone():
        raise ValueError(
            "QK-clip needs the largest logits from every rank that holds these layers. Pass those ranks as "
            "process_group."
        )
    if ranks:
        ranks.devices = ranks.devices or [dtensor.local(target.param).device]
    return ranks


@torch.no_grad()
def qk_clip(
    targets: Targets,
    max_logits: Mapping[nn.Module, Tensor],
    threshold: float,
    alpha: float,
    is_interleaved: bool | None,
    process_group: Any,
) -> None:
    if not isinstance(max_logits, Mapping):
        raise ValueError(
            f"max_logits must map attention modules to vectors, but is a {type(max_logits).__name__}."
        )
    if (alpha := parse.real("alpha", alpha)) > 1:
        raise ValueError(f"alpha must be at most 1, but is {alpha}.")
    threshold = parse.positive("threshold", threshold)
    is_interleaved = validate.optional(validate.flag)("interleaved", is_interleaved)
    layers = []
    for number, (layer, maxima) in enumerate(max_logits.items()):
        with error_context(f"max_logits, layer {number} ({type(layer).__name__})"):
            if not isinstance(layer, nn.Module) or not isinstance(maxima, Tensor) or maxima.ndim != 1:
                raise ValueError(
                    "the key must be an attention module, and the value a vector with one maximum for each "
                    "query head."
                )
            found = _projections(layer, targets)
        with error_context(next(iter(found.values())).targets[0][0].name):
            layers.append((found, _count_k_heads(found, len(maxima), is_interleaved)))
    if not layers:
        return
    first = next(iter(layers[0][0].values())).targets[0][0]
    ranks, device = _ranks(first, process_group), dtensor.local(first.param).device
    vectors: list[Any] = list(max_logits.values())
    wholes = (vector.full_tensor() if dtensor.is_dtensor(vector) else vector for vector in vectors)
    largest = torch.cat([whole.to(device, torch.float32) for whole in wholes])
    largest = largest.nan_to_num(0, 0, 0)  # from a step that overflowed, which says nothing of the weights
    gammas = threshold / (ranks.all_reduce(largest, "MAX") if ranks else largest).clamp(min=threshold)
    for (found, k_heads), gamma in zip(layers, gammas.split(list(map(len, vectors)))):
        for projection, factor in _factors(found, gamma, k_heads, alpha, is_interleaved):
            for target, dim in projection.targets:
                scale(target, factor.view([-1 if d == dim else 1 for d in range(target.param.ndim)]))
