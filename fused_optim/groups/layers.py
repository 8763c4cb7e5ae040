"""What a parameter is, judging by the module that owns it alone."""

import re
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import ParametrizationList

from ..common.param_groups import Group
from ..tensors import frameworks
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
    """How a model uses a parameter. `view` and `fused` are group options."""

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

    # A bare parameter, whose name is all that says what it is.
    is_listed = isinstance(module, nn.ParameterDict | nn.ParameterList)
    words = f"{node.label}.{attribute}" if is_listed or attribute == "weight" else attribute
    if _LEARNED_INPUT.search(words.lower()) and not expert_counts(module):
        return Use("embedding")
    if sum(size > 1 for size in param.shape) < 2:
        return Use("vector")
    is_factor = isinstance(module, (*_CONVOLUTIONS, *_TRANSPOSED_CONVOLUTIONS, ParametrizationList))
    if param.ndim == 3 and not is_factor and (_may_be_stack(*param.shape) or _holds_experts(node)):
        is_head = attribute.rpartition("_")[2] in ("head", "heads") and not node.in_numbered_block
        return Use("output") if is_head else _expert_stack(node, attribute)
    is_router = param.ndim == 2 and (param.shape[0] in expert_counts(module) or _ROUTER.search(words))
    return Use("output" if is_router else "unknown")


def _layer_weight(node: Node, attribute: str, param: Tensor) -> Use | None:
    module, kinds = node.module, class_names(node.module)
    if isinstance(module, nn.MultiheadAttention):
        return _matrix({"split": 3} if attribute == "in_proj_weight" else {})
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        gates = [count for kind, count in _GATES.items() if isinstance(module, kind)]
        return _matrix(fused={"split": gates[0]} if gates and "_hr" not in attribute else {})
    if attribute != "weight":
        return None
    is_convolution = isinstance(module, (*_CONVOLUTIONS, *_TRANSPOSED_CONVOLUTIONS))
    if is_convolution and 1 < module.groups == module.in_channels:  # type: ignore[operator]
        return Use("filter")  # each channel has its own, so no matrix mixes them
    if isinstance(module, _CONVOLUTIONS):
        return _matrix({"batch_dims": 0})
    if isinstance(module, _TRANSPOSED_CONVOLUTIONS):
        return _matrix({"batch_dims": 0, "transposed": True})
    if "Conv1D" in kinds:  # GPT-2's linear layer
        parts = param.shape[-1] // param.shape[0] if node.label == "c_attn" else 1
        return _matrix({"transposed": True}, {"split": parts} if parts > 1 else {})
    if shards := _hand_made_shards(module, kinds, param):
        return _matrix(fused=_fused_by_hand(node, param, shards[0]), shards=shards)
    if _is_like_linear(module, param) and param.ndim > 2:  # torchtitan's gate and up, and its experts
        return _matrix({"batch_dims": param.ndim - 2} if param.ndim > 3 else {})._replace(is_stack=True)
    if isinstance(module, nn.Linear) or _is_like_linear(module, param):
        return _matrix(fused={"split": 2} if node.label == "gate_up_proj" else {})
    return None


def _is_like_linear(module: nn.Module, param: Tensor) -> bool:
    sides = getattr(module, "out_features", None), getattr(module, "in_features", None)
    return not is_lazy(param) and sides == tuple(param.shape)[-2:]


def _hand_made_shards(module: Any, kinds: set[str], param: Tensor) -> tuple[int, int] | None:
    """The tensor-parallel layers of nanotron and Megatron, whose weights have a shard's shape."""
    if "TensorParallelColumnLinear" in kinds:
        return module.world_size, 1
    if "TensorParallelRowLinear" in kinds:
        return 1, module.world_size
    if kinds & {"ColumnParallelLinear", "RowParallelLinear"} and hasattr(module, "output_size"):
        return module.output_size // param.shape[0], module.input_size // param.shape[1]
    if (
        _is_like_linear(module, param)
        and param.ndim == 2
        and (shard := frameworks.shard_of(param))
        and shard.ranks
    ):
        return (1, len(shard.ranks)) if shard.dim else (len(shard.ranks), 1)  # Transformer Engine's
    return None


def _fused_by_hand(node: Node, param: Tensor, count: int) -> Group:
    """Megatron stores Q, K and V by query group. Other fused weights show their parts in their marks."""
    config: Any = getattr(node.module, "config", None)
    if node.label == "linear_qkv" and hasattr(config, "num_query_groups"):
        size = config.kv_channels
        queries = config.num_attention_heads // config.num_query_groups * size
        if param.shape[0] * count == config.num_query_groups * (queries + 2 * size):  # it has no gate
            return {"split": (queries, size, size), "interleaved": True}
    shard = frameworks.shard_of(param)
    is_fused = shard and shard.dim == 0 and len(shard.chunks) > 1
    return {"split": tuple(size * count for size in shard.chunks)} if shard and is_fused else {}


def _may_be_stack(count: int, rows: int, columns: int) -> bool:
    """And not a convolution's (out, in, taps), nor attention's (width, heads, head size)."""
    is_kernel = columns < 16 and count >= 4 * columns
    return min(count, rows, columns) > 1 and not is_kernel and count != rows * columns


def _holds_experts(node: Node) -> bool:
    return bool(expert_counts(node.module)) or "expert" in node.label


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
