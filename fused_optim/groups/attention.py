"""Finds attention's projections for Q, K and V, and the sizes of their heads."""

from typing import Any, Literal, NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .layers import Use
from .model_tree import Node, Site

Kind = Literal["q", "k", "v", "qkv", "kv"]  # the last is MLA's up-projection

_FORMS = ("{0}", "{1}", "w{0}", "c_{0}", "to_{0}", "{0}_proj", "{0}_lin", "{0}_proj_weight")
_WORDS: dict[Kind, str] = {"q": "query", "k": "key", "v": "value"}
_FUSED = ("qkv", "wqkv", "to_qkv", "qkv_proj", "linear_qkv", "c_attn", "query_key_value", "in_proj_weight")
_KINDS: dict[str, Kind] = {
    **{form.format(kind, word): kind for kind, word in _WORDS.items() for form in _FORMS},
    **dict.fromkeys(("q_b_proj", "wq_b", "linear_q_proj", "linear_q_up_proj"), "q"),
    **dict.fromkeys(("kv_b_proj", "wkv_b", "linear_kv_up_proj"), "kv"),
    **dict.fromkeys(_FUSED, "qkv"),
}
_SIZES = (
    *("head_dim", "head_size", "attention_head_size", "hidden_size_per_attention_head"),
    *("d_head", "d_qk", "key_value_proj_dim"),
)
_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "heads")
_OF_MLA = (  # two namings of the same three sizes
    ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"),
    ("qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim"),
)


class Projection(NamedTuple):
    """A Projection is a weight that computes heads of Q, K or V."""

    kind: Kind
    head: tuple[int, ...]  # its outputs for one head. Under MLA: (plain, rotary) in Q, and (K, V) in KV.


def _number(names: tuple[str, ...], *holders: Any) -> int | None:
    values = (getattr(holder, name, None) for holder in holders for name in names)
    return next((value for value in values if type(value) is int and value > 0), None)


def kind_at(site: Site) -> Kind | None:
    """Returns which projection a parameter is, going by its name alone."""
    return _KINDS.get((site.node.label if site.attribute == "weight" else site.attribute).lower())


def projection_at(site: Site, param: Tensor, use: Use) -> Projection | None:
    """Returns the projection, or `None` if it is not one or its layer does not show the size of a head."""
    if (kind := kind_at(site)) is None or use.role not in ("input", "hidden") or is_lazy(param):
        return None
    layers = list(site.node.lineage())[site.attribute == "weight" :][:2]  # a model may wrap its projections
    for layer in layers:
        if head := _head(layer, kind, param.shape[use.view.get("transposed", False)] * use.shards[0]):
            return Projection(kind, head)
    return None


def _head(layer: Node, kind: Kind, outputs: int) -> tuple[int, ...] | None:
    module = layer.module
    for names in _OF_MLA:
        plain, rotary, value = (_number((name,), module, getattr(module, "config", None)) for name in names)
        if plain and rotary and value and "kv" in (_KINDS.get(child.label) for child in layer.children):
            return {"q": (plain, rotary), "kv": (plain, value)}.get(kind)
    size, value = _number(_SIZES, module), _number(("v_head_dim",), module)
    if size is None:
        size = _size_from_head_count(layer, kind, outputs)
    if size is None or kind == "kv" or (kind == "qkv" and value not in (None, size)):
        return None
    return (value or size,) if kind == "v" else (size,)


def _size_from_head_count(layer: Node, kind: Kind, outputs: int) -> int | None:
    if not (count := _number(_COUNTS, layer.module)):
        return None
    parts = count * (3 if kind == "qkv" else 1)
    siblings = (child.module for child in layer.children if _KINDS.get(child.label) == "q")
    if kind in ("k", "v"):  # which may have fewer heads than Q
        outputs = next((q.out_features for q in siblings if isinstance(q, nn.Linear)), outputs)
    return outputs // parts if outputs % parts == 0 else None
