"""This says what a parameter is, judging only by the module that owns it."""

import re
from typing import Literal, NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import ParametrizationList

from ..tensors import frameworks
from ..types import Group
from .model_tree import Node, Site, class_names

Role = Literal["embedding", "vector", "filter", "unknown", "output", "input", "hidden"]
MATRIX_ROLES = ("input", "hidden", "output")

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_GATES = {nn.LSTM: 4, nn.LSTMCell: 4, nn.GRU: 3, nn.GRUCell: 3}
_LEARNED_INPUT = re.compile(r"emb|token|(^|[._])(pos|position|positions|positional|pe|wpe|cls)($|[._])")
_ROUTER = re.compile(r"(^|[._])(router|gate)(\.weight|_weight)?$")
_ELEMENTWISE = ("A_log",)  # Mamba's rates, one for each channel and state
_EXPERT_COUNTS = ("num_experts", "n_experts", "num_local_experts", "n_routed_experts")


class Use(NamedTuple):
    """This says how a model uses a parameter. `view` and `fused` are group options."""

    role: Role
    view: Group = {}  # noqa: RUF012
    fused: Group = {}  # noqa: RUF012  # the split that `split_fused` asks for
    shards: tuple[int, int] = (1, 1)  # of the fan-out and fan-in, where a layer shards a plain tensor
    suits_muon: bool = False
    is_stack: bool = False


def _matrix(view: Group | None = None, fused: Group | None = None, shards: tuple[int, int] = (1, 1)) -> Use:
    return Use("hidden", view or {}, fused or {}, shards, suits_muon=True)


def expert_counts(module: nn.Module) -> set[int]:
    return {count for name in _EXPERT_COUNTS if isinstance(count := getattr(module, name, None), int)}


def classify(site: Site, param: Tensor) -> Use:
    (node, attribute), module = site, site.node.module
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return Use("embedding")
    if param.is_complex() or "bias" in attribute:
        return Use("vector")
    if use := _layer_weight(node, attribute, param):
        return use
    if is_lazy(param) or "norm" in type(module).__name__.lower() or attribute in _ELEMENTWISE:
        return Use("vector")
    return _bare_parameter(node, attribute, param)


def _bare_parameter(node: Node, attribute: str, param: Tensor) -> Use:
    """Judges a parameter of no known layer by its name and shape."""
    module = node.module
    is_listed = isinstance(module, nn.ParameterDict | nn.ParameterList)
    words = f"{node.label}.{attribute}" if is_listed or attribute == "weight" else attribute
    if _LEARNED_INPUT.search(words.lower()) and not expert_counts(module):
        return Use("embedding")
    if sum(size > 1 for size in param.shape) < 2:
        return Use("vector")
    is_factor = isinstance(module, (*_CONVOLUTIONS, *_TRANSPOSED_CONVOLUTIONS, ParametrizationList))
    holds_experts = expert_counts(module) or "expert" in node.label
    if param.ndim == 3 and not is_factor and (_may_be_stack(*param.shape) or holds_experts):
        is_head = attribute.rpartition("_")[2] in ("head", "heads") and not node.in_numbered_block
        return Use("output") if is_head else _expert_stack(node, attribute)
    is_router = param.ndim == 2 and (param.shape[0] in expert_counts(module) or _ROUTER.search(words))
    return Use("output" if is_router else "unknown")


def _layer_weight(node: Node, attribute: str, param: Tensor) -> Use | None:
    module = node.module
    if isinstance(module, nn.MultiheadAttention):
        return _matrix({"split": 3} if attribute == "in_proj_weight" else {})
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        gates = [count for kind, count in _GATES.items() if isinstance(module, kind)]
        return _matrix(fused={"split": gates[0]} if gates and "_hr" not in attribute else {})
    if attribute != "weight":
        return None
    if isinstance(module, (*_CONVOLUTIONS, *_TRANSPOSED_CONVOLUTIONS)):
        if 1 < module.groups == module.in_channels:
            return Use("filter")  # each channel has its own, so no matrix mixes them
        is_plain = isinstance(module, _CONVOLUTIONS)
        return _matrix({"batch_dims": 0} if is_plain else {"batch_dims": 0, "transposed": True})
    return _linear_weight(node, param)


def _linear_weight(node: Node, param: Tensor) -> Use | None:
    module = node.module
    if "Conv1D" in class_names(module):  # GPT-2's linear layer
        parts = param.shape[-1] // param.shape[0] if node.label == "c_attn" else 1
        return _matrix({"transposed": True}, {"split": parts} if parts > 1 else {})
    if sharded := _sharded_layer(node, param):
        return sharded
    if _is_like_linear(module, param) and param.ndim > 2:  # stacked experts, or gate and up
        return _matrix({"batch_dims": param.ndim - 2} if param.ndim > 3 else {})._replace(is_stack=True)
    if isinstance(module, nn.Linear) or _is_like_linear(module, param):
        return _matrix(fused={"split": 2} if node.label == "gate_up_proj" else {})
    return None


def _is_like_linear(module: nn.Module, param: Tensor) -> bool:
    sides = getattr(module, "out_features", None), getattr(module, "in_features", None)
    return not is_lazy(param) and sides == tuple(param.shape)[-2:]


def _sharded_layer(node: Node, param: Tensor) -> Use | None:
    """Returns the use of a tensor-parallel layer's weight, which has the shape of one shard."""
    layer = frameworks.ask(lambda framework: framework.sharded_layer(node.module, node.label, param))
    if layer is None and not (_is_like_linear(node.module, param) and param.ndim == 2):
        return None
    shard = frameworks.shard_of(param)
    if layer is None:
        if not (shard and shard.ranks):
            return None
        layer = frameworks.ShardedLayer((1, len(shard.ranks)) if shard.dim else (len(shard.ranks), 1))
    fused = layer.fused
    if fused is None and shard and shard.dim == 0 and len(shard.chunks) > 1:
        fused = {"split": tuple(size * layer.shards[0] for size in shard.chunks)}
    return _matrix(fused=fused, shards=layer.shards)


def _may_be_stack(count: int, rows: int, columns: int) -> bool:
    """Rules out a convolution's (out, in, taps), and attention's (width, heads, head size)."""
    is_kernel = columns < 16 and count >= 4 * columns
    return min(count, rows, columns) > 1 and not is_kernel and count != rows * columns


def _expert_stack(node: Node, attribute: str) -> Use:
    module, shapes = node.module, {name: param.shape for name, param in node.params}
    transposed = getattr(module, "is_transposed", None)
    if transposed is None and {"gate_up_proj", "down_proj"} <= shapes.keys():
        # Llama4 has no flag. Neither shape tells alone, but gate and up have twice down's inputs.
        transposed = shapes["gate_up_proj"][1:] == (shapes["down_proj"][2], 2 * shapes["down_proj"][1])
    fused: Group = {}
    if attribute == "gate_up_proj" and getattr(module, "has_gate", True):
        fused = {"split": 2, "interleaved": not getattr(module, "is_concatenated", True)}
    return _matrix({"transposed": True} if transposed else {}, fused)._replace(is_stack=True)
