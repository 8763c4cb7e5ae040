"""Finds the layers whose outputs are scores rather than hidden features: heads and MoE routers."""

from collections.abc import Iterator, Mapping

from torch import nn
from torch.nn.parameter import is_lazy

from .layers import Use, expert_counts
from .model_tree import ModelTree, Node, Site, unwrap

_HEADS = {"head", "lm_head", "classifier", "score"}
# Inside a block, these name hidden layers.
_TOP_LEVEL_HEADS = {"output", "output_layer", "embed_out", "unembed", "logits", "qa_outputs"}


class Heads:
    """The linear and convolutional layers of a model that are not hidden ones.

    Attributes:
        outputs: Layers that give the model's own outputs.
        others: Routers, gates with one output, and adapters on either.
        inner: The hidden layers of a head that has several.
    """

    def __init__(self, tree: ModelTree, uses: Mapping[Site, Use]):
        self._uses = uses
        hidden = [site for site, use in uses.items() if use.role == "hidden" and not use.is_stack]
        self._layers = {node for node, attribute in hidden if attribute == "weight"}
        self._experts: dict[Node, set[int]] = {}
        self.outputs: set[Node] = set()
        self.others: set[Node] = set()
        self.inner: set[Node] = set()

        declared = {head for node in tree.nodes if (head := _declared_head(node.module))}
        for node in tree.nodes:
            if node.module in declared or self._is_named_as_head(node):
                self._add_head(node, self.outputs)
            elif self._is_router(node) or (node in self._layers and self._fans(node)[0] == 1):
                self._add_head(node, self.others)
            for child in _beside_base_model(node):
                self._add_head(child, self.outputs)
        if not self.outputs:
            self._guess_last_layer(tree)

    def _fans(self, node: Node) -> tuple[int, int]:
        """The outputs and inputs of a layer, or zeros while it is lazy."""
        param, use = dict(node.params)["weight"], self._uses[Site(node, "weight")]
        if is_lazy(param) or param.ndim < 2:
            return 0, 0
        fan_out, fan_in = param.shape[1::-1] if use.view.get("transposed") else param.shape[:2]
        return fan_out * use.shards[0], fan_in * use.shards[1]

    def _is_named_as_head(self, node: Node) -> bool:
        if node.label in _HEADS:
            # SigLIP's head pools by attention, and gives features.
            return not any(isinstance(part.module, nn.MultiheadAttention) for part in _outside_blocks(node))
        is_named = node.label in _TOP_LEVEL_HEADS or node.label.endswith("_head")
        return is_named and node in self._layers and not node.in_numbered_block

    def _add_head(self, head: Node, found: set[Node]) -> None:
        layers = [node for node in _outside_blocks(head) if node in self._layers]
        for node in layers:
            fan_out, fan_in = self._fans(node)
            is_one_of_many = node.parent is not None and isinstance(node.parent.module, nn.ModuleList)
            is_final = node is layers[-1] or is_one_of_many or node.label == "base_layer"
            if {"lora_A", "lora_B"} & set(node.path):
                self.others.add(node)
            elif not is_final and fan_in and fan_out % fan_in == 0:
                self.inner.add(node)
            else:
                found.add(node)

    def _is_router(self, node: Node) -> bool:
        if node.label.rpartition("_")[2] == "router":
            return True
        if node.parent is None or not (node in self._layers or node.label == "gate"):
            return False
        counts = expert_counts(node.module) | self._experts_in(node.parent)
        if node not in self._layers:
            return bool(counts)
        fan_out, fan_in = self._fans(node)
        # A rank may hold only some of the experts. A gate that widens belongs to a gated MLP.
        return fan_out in counts or (bool(counts) and node.label == "gate" and fan_out < fan_in)

    def _experts_in(self, block: Node) -> set[int]:
        """How many experts a module seems to choose among."""
        if block not in self._experts:
            counts = expert_counts(block.module)
            for node in (block, *block.children):
                counts |= {p.shape[0] for name, p in node.params if self._uses[Site(node, name)].is_stack}
                if node is not block and "expert" in node.label:
                    counts |= expert_counts(node.module)
                    if isinstance(node.module, nn.ModuleList | nn.ModuleDict):
                        counts.add(len(node.module))
            self._experts[block] = counts
        return self._experts[block]

    def _guess_last_layer(self, tree: ModelTree) -> None:
        linears = [node for node in tree.nodes if isinstance(node.module, nn.Linear)]
        if linears and not linears[-1].in_numbered_block and linears[-1] not in self.others:
            self.outputs.add(linears[-1])


def _declared_head(module: nn.Module) -> nn.Module | None:
    find = vars(module).get("get_output_embeddings") or getattr(type(module), "get_output_embeddings", None)
    try:
        head = module.get_output_embeddings() if find else None  # type: ignore[operator]
    except (AttributeError, NotImplementedError):  # a pipeline stage may have lost its head
        return None
    return unwrap(head)[0] if isinstance(head, nn.Module) else None


def _is_transformers_model(node: Node) -> bool:
    return hasattr(type(node.module), "base_model_prefix")


def _beside_base_model(node: Node) -> list[Node]:
    """In transformers, a task's heads follow the model's trunk."""
    if not _is_transformers_model(node):
        return []
    labels = [child.label for child in node.children]
    trunk = node.module.base_model_prefix
    following = node.children[labels.index(trunk) + 1 :] if trunk in labels else []  # type: ignore[arg-type]
    return [child for child in following if not _is_transformers_model(child)]


def _outside_blocks(node: Node) -> Iterator[Node]:
    """A module and all beneath it, except lists of blocks: a large head can have hidden layers too."""
    yield node
    for child in node.children:
        if not (isinstance(node.module, nn.ModuleList) and child.children):
            yield from _outside_blocks(child)
