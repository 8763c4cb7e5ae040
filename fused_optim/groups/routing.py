"""This decides what each of a model's parameters is for, and so whether it suits Muon."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import get_args

from torch import Size, Tensor, nn

from ..tensors import frameworks
from .heads import Heads
from .layers import Role, Use, classify
from .model_tree import ModelTree, Node, Site, Weight

_PRECEDENCE = get_args(Role)  # of a tied weight's roles


class Routing:
    """This finds each weight's use, from what its layer says and from where that layer stands in the model.

    Attributes:
        heads: The layers that give the model's outputs.
        tied_heads: The heads whose weight is also an embedding.
    """

    def __init__(self, tree: ModelTree):
        self._uses = {site: classify(site, one.param) for one in tree.weights.values() for site in one.sites}
        heads = Heads(tree, self._uses)
        for node in heads.inner:
            self._change(node, suits_muon=False)
        for node in heads.outputs | heads.others:
            self._change(node, role="output", suits_muon=False)
        self._mark_input_layer(tree)
        for firsts in heads.beside:
            if any(self._uses[Site(node, "weight")].role == "input" for node in firsts):
                heads.stems |= firsts - heads.outputs - heads.others
        for node in heads.stems:
            self._change(node, role="input")
        self.heads = heads.outputs
        self._no_decay = {id(param) for node in tree.nodes for param in _declared_no_decay(node.module)}

        self.tied_heads: list[Node] = []
        tables = {w.param.shape for w in tree.weights.values() if self._has_table(w)}
        for node in tree.nodes:
            if _borrowed_weight(node) is not None:
                self.tied_heads.append(node)
            elif isinstance(node.module, nn.Linear) or node in heads.outputs:
                weight = tree.weights.get(id(dict(node.params).get("weight")))
                if weight and self._is_tied(node, weight, node in heads.outputs, tables):
                    self._change(node, role="embedding", suits_muon=False)
                    self.tied_heads.append(node)

    def use(self, weight: Weight) -> Use:
        """Returns a weight's use. One with several gets AdamW if any of them needs it."""
        uses = [self._uses[site] for site in weight.sites]
        if len(uses) < 2:
            return uses[0] if uses else Use("unknown" if weight.param.ndim > 1 else "vector")
        return min(uses, key=lambda use: (_PRECEDENCE.index(use.role), use.suits_muon))

    def is_marked_no_decay(self, weight: Weight) -> bool:
        """Returns whether the model exempts it from decay, by an attribute or by timm's methods."""
        return id(weight.param) in self._no_decay or getattr(weight.param, "_no_weight_decay", False)

    def _change(self, node: Node, **changes: object) -> None:
        site = Site(node, "weight")
        if site in self._uses:  # a parametrized layer keeps its weight elsewhere
            self._uses[site] = self._uses[site]._replace(**changes)  # type: ignore[arg-type]

    def _mark_input_layer(self, tree: ModelTree) -> None:
        """Marks the first layer as reading the data, unless an embedding or an earlier stage does."""
        for (node, attribute), use in self._uses.items():
            if isinstance(node.module, nn.Embedding | nn.EmbeddingBag):
                return
            if use.role in ("hidden", "output"):
                is_convolution = "batch_dims" in use.view
                has_tables = any(isinstance(n.module, nn.Embedding | nn.EmbeddingBag) for n in tree.nodes)
                if use.role == "hidden" and not node.in_numbered_block and (is_convolution or not has_tables):
                    self._uses[Site(node, attribute)] = use._replace(role="input")
                return

    def _has_table(self, weight: Weight) -> bool:
        return any(self._uses[site].role == "embedding" for site in weight.sites)

    def _is_tied(self, node: Node, weight: Weight, is_head: bool, tables: set[Size]) -> bool:
        if self._has_table(weight):
            return True
        if not is_head:
            return False
        # The embedding may be on another pipeline stage, where its copy must get the same settings.
        if frameworks.attributes_of(weight.param).tie():
            return True
        config = getattr(node.parent.module, "config", None) if node.parent else None
        is_declared = getattr(config, "tie_word_embeddings", False) and node.label == "lm_head"
        return bool(is_declared) and weight.param.shape not in tables


def _borrowed_weight(node: Node) -> Tensor | None:
    """Returns the embedding's weight for a head that has none of its own, and is handed it in each call."""
    parent = node.parent
    if parent is None or "weight" in dict(node.params):
        return None
    return frameworks.ask(lambda framework: framework.borrowed_weight(parent.module, node.label))


def tied_weight(head: Node) -> Tensor:
    borrowed = _borrowed_weight(head)
    return dict(head.params)["weight"] if borrowed is None else borrowed


def _declared_no_decay(module: nn.Module) -> Iterator[Tensor]:
    """Yields what timm's methods exempt. They give names, globs, modules' names and parts of names."""
    methods = (
        getattr(type(module), name, None) and getattr(module, name)
        for name in ("no_weight_decay", "no_weight_decay_keywords")
    )
    names, keywords = (list(method()) if callable(method) else [] for method in methods)
    if names or keywords:
        for weight in ModelTree(module).weights.values():
            is_named = any(fnmatchcase(f"{n}.", f"{glob}.*") for n in weight.names for glob in names)
            if is_named or any(keyword in weight.name for keyword in keywords):
                yield weight.param
