"""Finds the layers whose outputs are scores rather than hidden features: heads and MoE routers."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from torch import nn
from torch.nn.parameter import is_lazy

from .layers import Use, expert_counts
from .model_tree import ModelTree, Node, Site, unwrap

_HEADS = {"head", "lm_head", "classifier", "score"}
# Inside a block, these name hidden layers.
_TOP_LEVEL_HEADS = {"output", "output_layer", "embed_out", "unembed", "logits", "qa_outputs"}
# These also name hidden layers, so they count only where the model does not go on with the output.
_HINT = re.compile(
    r"(.*_)?(heads?|classifier|clf|logits|score|pred|predictor)(_.*)?|(class|bbox)_embed"
    r"|(.*_)?(conv|proj)_(out|post)(_.*)?|(.*_)?(out|output|final)_(conv|layer|linear|proj|projection)"
)
_CONDITIONING = re.compile(
    r"(^|[._])(time|timestep|t_?emb|cond|condition|caption|adaln|modulation|embedder)($|[._])", re.IGNORECASE
)
_ACTOR = re.compile(r"(.*_)?actor(_.*)?")
_READERS_OF_A_WIDTH = 3  # an output's size is read by fewer: a denoiser's first layer, or a decoder's
_COLOURS = 4


class Heads:
    """This finds the linear and convolutional layers of a model that are not hidden layers.

    Attributes:
        outputs: Layers that give the model's own outputs.
        others: Routers, gates with one output, and adapters on either.
        inner: The hidden layers of a head that has several.
        stems: Convolutions that read pixels or samples, wherever they stand.
        beside: Sets of first layers that read the same input, as an actor's and a critic's do.
    """

    def __init__(self, tree: ModelTree, uses: Mapping[Site, Use]):
        self._uses = uses
        hidden = [site for site, use in uses.items() if use.role == "hidden" and not use.is_stack]
        self._layers = {node for node, attribute in hidden if attribute == "weight"}
        self._experts: dict[Node, set[int]] = {}
        self.outputs: set[Node] = set()
        self.others: set[Node] = set()
        self.inner: set[Node] = set()

        self._add_evident_heads(tree)
        layers = [node for node in tree.nodes if node in self._layers]
        self._readers = Counter(self._fans(node)[1] for node in layers[1:])  # the first reads the data
        found = {layer for node in tree.nodes for layer in self._hinted_at(node)}
        found |= self._last_layer(tree, layers, found)
        self.outputs |= found - self.others - self.inner
        self.beside: list[set[Node]] = []
        for node in tree.nodes:
            self._add_sibling_heads(node)
        self.outputs |= set(filter(self._is_twin, layers)) - self.others - self.inner
        self.stems = set(filter(self._is_stem, layers)) - self.outputs - self.others

    def _add_evident_heads(self, tree: ModelTree) -> None:
        declared = {head for node in tree.nodes if (head := _declared_head(node.module))}
        for node in tree.nodes:
            if node.module in declared or self._is_named_as_head(node):
                self._add_head(node, self.outputs)
            elif self._is_router(node) or (node in self._layers and self._fans(node)[0] == 1):
                self._add_head(node, self.others)
            for child in _beside_base_model(node):
                self._add_head(child, self.outputs)

    def _fans(self, node: Node) -> tuple[int, int]:
        """Returns a layer's numbers of outputs and inputs, or zeros while it is lazy."""
        param, use = dict(node.params)["weight"], self._uses[Site(node, "weight")]
        if is_lazy(param) or param.ndim < 2:
            return 0, 0
        groups: int = vars(node.module).get("groups", 1)
        sizes = param.shape[0], param.shape[1] * (groups if self._is_convolution(node) else 1)
        fan_out, fan_in = sizes[::-1] if use.view.get("transposed") else sizes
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
        """Returns the numbers of experts that a module seems to choose among."""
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

    def _is_convolution(self, node: Node) -> bool:
        return "batch_dims" in self._uses[Site(node, "weight")].view

    def _is_stem(self, node: Node) -> bool:
        fan_out, fan_in = self._fans(node)
        most = _COLOURS - node.in_numbered_block  # a small block's own bottleneck may have four channels
        is_dense = self._is_convolution(node) and vars(node.module)["groups"] == 1
        return is_dense and 0 < fan_in <= most < fan_out and self._readers[fan_in] < _READERS_OF_A_WIDTH

    def _is_read(self, node: Node, times: int = 1) -> bool:
        """Returns whether `times` layers take inputs of its output's size. A lazy layer counts as read."""
        fan_out = self._fans(node)[0]
        return not fan_out or self._readers[fan_out] >= times

    def _hinted_at(self, node: Node) -> Iterator[Node]:
        """Yields the final layers of a module whose name suggests a head."""
        if node.in_numbered_block or not _HINT.fullmatch(node.label):
            return
        for layer in (part for part in _beneath(node) if part in self._layers):
            assert layer.parent
            fan_out, fan_in = self._fans(layer)
            is_last = layer is [child for child in layer.parent.children if child in self._layers][-1]
            is_end = is_last or _HINT.fullmatch(layer.label) or layer.parent.label.endswith("heads")
            if fan_out < fan_in:
                gives_scores = fan_out <= _COLOURS or not self._is_read(layer, _READERS_OF_A_WIDTH)
            else:  # a multiple of the width is split into features
                gives_scores = not (self._is_read(layer) or layer.in_numbered_block or fan_out % fan_in == 0)
            if is_end and gives_scores and not _is_aside(layer):
                yield layer

    def _last_layer(self, tree: ModelTree, layers: Sequence[Node], hinted: set[Node]) -> set[Node]:
        """Guesses the output layer. The more that is known of other heads, the more evidence it needs."""
        linears = [node for node in tree.nodes if isinstance(node.module, nn.Linear)]
        linear = next((node for node in reversed(linears) if not _is_conditioning(node)), None)
        if linear and (
            (linear.in_numbered_block and not self._ends_an_mlp(linear, layers)) or linear in self.others
        ):
            linear = None
        if linear in self._layers and not self._is_read(linear):
            return {linear}
        convolution = next((node for node in reversed(layers) if self._is_convolution(node)), None)
        if convolution and self._ends_in(convolution, layers):
            return {convolution}
        if not linear or self.outputs:
            return set()
        is_hidden = hinted and (linear not in self._layers or self._is_read(linear, _READERS_OF_A_WIDTH))
        return set() if is_hidden else {linear}

    def _ends_an_mlp(self, linear: Node, layers: Sequence[Node]) -> bool:
        """Returns whether nested `Sequential`s end in this layer, which narrows to a size that is new."""
        if self.outputs or len(layers) < 2 or linear is not layers[-1] or self._is_read(linear):
            return False
        fan_out, fan_in = self._fans(linear)
        is_chain = all(isinstance(node.module, nn.Sequential) for node in list(linear.lineage())[1:3])
        is_fed = self._fans(layers[-2])[0] == fan_in
        return is_chain and is_fed and fan_out < fan_in and fan_out != self._fans(layers[0])[1]

    def _add_sibling_heads(self, parent: Node) -> None:
        """Finds the networks at a module's end that run beside one with a head, as an actor does."""
        known, unknown = self._last_networks(parent)
        inputs = {self._fans(layers[0])[1] for layers in known}
        for child, layers in unknown if known else ():
            fan_in, (fan_out, width) = self._fans(layers[0])[1], self._fans(layers[-1])
            # A critic may read the actor's output too.
            is_judged = len(layers) > 1 and fan_in + fan_out in inputs and fan_out < width
            if fan_in in inputs or is_judged or _ACTOR.fullmatch(child.label):
                self.outputs.add(layers[-1])
                known.append(layers)
        for size in inputs:
            self.beside.append({own[0] for own in known if len(own) > 1 and self._fans(own[0])[1] == size})

    def _last_networks(self, parent: Node) -> tuple[list[list[Node]], list[tuple[Node, list[Node]]]]:
        """Returns the layers of a module's last children that end in a head, and those that may."""
        known, unknown = list[list[Node]](), list[tuple[Node, list[Node]]]()
        if isinstance(parent.module, nn.Sequential) or len(parent.children) < 2:
            return known, unknown
        for child in reversed(parent.children):
            layers = [node for node in _beneath(child) if node in self._layers and not _is_aside(node)]
            if not layers:
                continue
            if layers[-1] in self.outputs or layers[-1] in self.others:
                if not (self._is_read(layers[-1], 2) or self._is_router(layers[-1])):
                    known.append(layers)
            elif self._may_give_scores(child, layers[-1]):
                unknown.append((child, layers))
            else:
                break
        return known, unknown

    def _may_give_scores(self, network: Node, last: Node) -> bool:
        fan_out, fan_in = self._fans(last)
        if not fan_in or self._is_convolution(last) or last in self.inner or fan_out % fan_in == 0:
            return False
        if _ACTOR.fullmatch(network.label):
            return True
        # A trunk of blocks may hold some projection of its own after them.
        is_trunk = any(isinstance(node.module, nn.ModuleList) for node in _beneath(network))
        return not (is_trunk and fan_out > fan_in) and not (last.in_numbered_block or self._is_read(last))

    def _ends_in(self, convolution: Node, layers: Sequence[Node]) -> bool:
        fan_out, fan_in = self._fans(convolution)
        if self._is_read(convolution, 2) or _is_aside(convolution):
            return False
        if fan_out <= _COLOURS < fan_in or (fan_out == self._fans(layers[0])[1] < fan_in):
            return True
        is_pointwise = set(convolution.module.kernel_size) == {1}  # type: ignore[arg-type]
        is_at_the_end = convolution is layers[-1] and not convolution.in_numbered_block
        return is_at_the_end and (fan_out < fan_in or is_pointwise) and not self._is_read(convolution)

    def _is_twin(self, node: Node) -> bool:
        """Returns whether a layer looks like a second head, by having as many outputs as a known one."""
        if node.in_numbered_block or self._is_read(node) or _is_aside(node):
            return False
        return any(self._fans(head)[0] == self._fans(node)[0] for head in self.outputs & self._layers)


def _is_conditioning(node: Node) -> bool:
    """Returns whether a layer feeds a timestep or a prompt into the model."""
    return bool(_CONDITIONING.search(".".join(node.path)))


def _is_aside(node: Node) -> bool:
    return _is_conditioning(node) or "lora_A" in node.path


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
    """Returns the modules that follow the trunk of a transformers model, which are its task's heads."""
    if not _is_transformers_model(node):
        return []
    labels = [child.label for child in node.children]
    trunk = node.module.base_model_prefix
    following = node.children[labels.index(trunk) + 1 :] if trunk in labels else []  # type: ignore[arg-type]
    return [child for child in following if not _is_transformers_model(child)]


def _outside_blocks(node: Node) -> Iterator[Node]:
    """Yields a module and all beneath it, except lists of blocks: a large head has hidden layers too."""
    yield node
    for child in node.children:
        if not (isinstance(node.module, nn.ModuleList) and child.children):
            yield from _outside_blocks(child)


def _beneath(node: Node) -> Iterator[Node]:
    yield node
    for child in node.children:
        yield from _beneath(child)
