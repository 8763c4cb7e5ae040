"""This lists the residual blocks whose forward passes are known, and the weights that end their branches.

A block is known by its class, since equal names of children say nothing of where the residual is added.
"""

from dataclasses import replace
from typing import NamedTuple

from torch import nn

from .model_tree import Node, class_names


class Branch(NamedTuple):
    """A Branch says where one residual branch of a block ends, by paths from the block."""

    at: str  # the module whose output is multiplied
    source: str = ""  # if that module is a dropout, the one that feeds it
    is_optional: bool = False


class LastLayer(NamedTuple):
    """This is a layer whose output is in proportion to its parameters, once `offset` is added to them."""

    node: Node
    offset: float = 0.0


def _branches(*paths: str, optional: str = "") -> tuple[Branch, ...]:
    return *map(Branch, paths), *([Branch(optional, is_optional=True)] if optional else [])


def _transformers(families: str, kind: str = "DecoderLayer") -> tuple[str, ...]:
    return tuple(f"transformers.{family}{kind}" for family in families.split())


_LIKE_LLAMA = """Cohere DeepseekV2 DeepseekV3 Gemma Glm4Moe GptOss Granite Llama Ministral Mistral Mixtral
Olmo Olmoe Phi Phi3 Qwen2 Qwen2Moe Qwen3 Qwen3Moe SmolLM3 StableLm Starcoder2"""
_TORCH = "torch.nn.modules.transformer.Transformer"
# Where it can, a branch ends at no linear layer, which an adapter may wrap or a fused kernel may bypass.
_LAYOUTS = {
    _transformers(_LIKE_LLAMA): _branches("self_attn", "mlp"),
    _transformers("Gemma2 Gemma3 Olmo2 Olmo3"): _branches(
        "post_attention_layernorm", "post_feedforward_layernorm"
    ),
    _transformers("Glm4"): _branches("post_self_attn_layernorm", "post_mlp_layernorm"),
    _transformers("GPT2 GPTBigCode GPTJ", "Block"): _branches("attn", "mlp", optional="crossattention"),
    _transformers("ModernBert", "EncoderLayer"): _branches("attn", "mlp"),
    _transformers("GPTNeoX ViT", "Layer"): _branches("attention", "mlp"),
    _transformers("Falcon"): _branches("self_attention", "mlp"),
    _transformers("Bloom", "Block"): _branches("self_attention.dense", "mlp.dense_4h_to_h"),
    _transformers("Bart OPT"): _branches("self_attn", "fc2", optional="encoder_attn"),
    _transformers("Bart", "EncoderLayer"): _branches("self_attn", "fc2"),
    _transformers("Bert Electra Roberta XLMRoberta", "Layer"): (
        Branch("attention.output.dropout", "attention.output.dense"),
        Branch("crossattention.output.dropout", "crossattention.output.dense", is_optional=True),
        Branch("output.dropout", "output.dense"),
    ),
    _transformers("MT5 T5", "LayerSelfAttention"): _branches("SelfAttention"),
    _transformers("MT5 T5", "LayerCrossAttention"): _branches("EncDecAttention"),
    _transformers("MT5 T5", "LayerFF"): _branches("DenseReluDense"),
    ("timm.models.vision_transformer.Block",): _branches("attn", "mlp"),
    # A hook on any of its modules turns off the encoder layer's fast path, which would skip them.
    (f"{_TORCH}EncoderLayer",): (Branch("dropout1", "self_attn"), Branch("dropout2", "linear2")),
    (f"{_TORCH}DecoderLayer",): (
        Branch("dropout1", "self_attn"),
        Branch("dropout2", "multihead_attn"),
        Branch("dropout3", "linear2"),
    ),
}
BLOCKS = {name: branches for names, branches in _LAYOUTS.items() for name in names}

# These are the last layers of the attention and MLP modules of those blocks.
_LAST = "o_proj out_proj c_proj dense o Wo proj down_proj fc2 fc_out dense_4h_to_h wo".split()  # noqa: SIM905
_EXPERTS = ("experts", "shared_expert", "shared_experts")
_PROPORTIONAL = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.LayerNorm, nn.RMSNorm)
_OFFSETS = dict.fromkeys(("Conv1D", "Glm4RMSNorm", "Olmo2RMSNorm", "Olmo3RMSNorm"), 0.0)
_OFFSETS |= dict.fromkeys(("Gemma2RMSNorm", "Gemma3RMSNorm"), 1.0)


def _forward_class(module: nn.Module) -> str:
    """Names the class that defines `forward`, so that FSDP2's subclass is known and a user's is not."""
    owner = next(base for base in type(module).__mro__ if "forward" in vars(base))
    package = "transformers" if owner.__module__.startswith("transformers.") else owner.__module__
    return f"{package}.{owner.__name__}"


def descendant(node: Node, path: str) -> Node | None:
    label, _, rest = path.partition(".")
    child = next((child for child in node.children if child.label == label), None)
    return descendant(child, rest) if child and rest else child


def branches_of(block: Node) -> dict[Node, Node]:
    """Returns each branch's end, and the module that computes its output. An unknown block has none."""
    found = {}
    for branch in BLOCKS.get(_forward_class(block.module), ()):
        end, source = descendant(block, branch.at), descendant(block, branch.source or branch.at)
        if end and source:
            found[end] = source
        elif not branch.is_optional:
            return {}
    return found


def last_layers(end: Node) -> list[LastLayer]:
    """Returns the layers into which a factor on a branch's output folds, or none if they are not known."""
    for block in end.lineage():
        if source := branches_of(block).get(end):
            return _as_layer(source) or _inside_known_branch(source)
    return _as_layer(end)


def _as_layer(node: Node) -> list[LastLayer]:
    if base := descendant(node, "base_layer"):
        return _as_layer(base)
    if _forward_class(node.module) == "torch.nn.modules.container.Sequential":
        layers = [child for child in node.children if not isinstance(child.module, nn.Dropout | nn.Identity)]
        return _as_layer(layers[-1]) if layers else []
    offsets = [_OFFSETS[name] for name in class_names(node.module) if name in _OFFSETS]
    if not offsets and not isinstance(node.module, _PROPORTIONAL):
        return []
    return [LastLayer(node, *offsets)] if _has_only(node, "weight", "bias") else []


def _inside_known_branch(node: Node) -> list[LastLayer]:
    if experts := [child for child in node.children if child.label in _EXPERTS]:
        layers = list(map(_inside_known_branch, experts))
        return [layer for own in layers for layer in own] if all(layers) else []
    if "down_proj" in dict(node.params):  # stacked experts
        stack = replace(node, params=[item for item in node.params if item[0].startswith("down_proj")])
        return [LastLayer(stack)] if _has_only(stack, "down_proj", "down_proj_bias") else []
    last = [child for child in node.children if child.label in _LAST]
    return _as_layer(last[0]) if len(last) == 1 else []


def _has_only(node: Node, weight: str, bias: str) -> bool:
    """Rules out a layer that is quantized or reparametrized."""
    params = dict(node.params)
    are_plain = all(param.is_floating_point() and param.element_size() > 1 for param in params.values())
    return are_plain and params.keys() - {bias} == {weight}
