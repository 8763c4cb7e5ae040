"""Walks a model's modules and parameters, and names them as if no wrapper were there."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..common import torch_private
from ..common.torch_private import WRAPPED_MODULE_NAMES, is_gathered_by_fsdp2
from ..tensors.memory import RESHARD
from ..types import Model

# These keep the model in `module`, a name that a model may also use for a part of itself.
_MODULE_WRAPPERS = {"DistributedDataParallel", "DataParallel", "Float16Module", "DeepSpeedEngine"}

Statistics = dict[str, tuple[dict[str, Any], dict[str, Any]]]
"""These are the layers with running statistics, by name: the dicts of their parameters and their buffers."""


def has_statistics(module: nn.Module) -> bool:
    return bool(vars(module).get("track_running_stats")) and isinstance(module.running_mean, Tensor)


def class_names(module: nn.Module) -> set[str]:
    """Returns the names of a module's class and its bases, since FSDP2 and parametrizations subclass it."""
    return {base.__name__ for base in type(module).__mro__}


@dataclass(eq=False, slots=True)
class Node:
    """A Node is a module at one place in the model."""

    module: nn.Module
    path: tuple[str, ...]
    parent: "Node | None"
    chunk: int
    under_ddp: bool
    params: list[tuple[str, nn.Parameter]]  # its own
    children: list["Node"] = field(default_factory=list)

    @property
    def label(self) -> str:
        return self.path[-1] if self.path else ""

    @property
    def in_numbered_block(self) -> bool:
        return any(map(str.isdigit, self.path[:-1]))

    def lineage(self) -> Iterator["Node"]:
        node: Node | None = self
        while node:
            yield node
            node = node.parent


class Site(NamedTuple):
    """A Site is a place where a parameter is registered."""

    node: Node
    attribute: str


@dataclass(eq=False, slots=True)
class Weight:
    """A Weight is a parameter, with every name and place that it has in the model."""

    param: Tensor
    names: list[str]  # all that a rule can match; the first is unique, and is the one that groups keep
    sites: list[Site]  # more than one if it is tied

    @property
    def name(self) -> str:
        return self.names[0]


def chunks_of(model: Any) -> Sequence[Any]:
    return model if isinstance(model, list | tuple) else [model]


def is_model(value: object) -> bool:
    chunks = chunks_of(value)
    return bool(chunks) and all(isinstance(chunk, nn.Module) for chunk in chunks)


def unwrap(module: nn.Module) -> tuple[nn.Module, bool]:
    """Returns the module inside all wrappers, and whether one of them is DDP."""
    under_ddp = False
    while len(children := list(module.named_children())) == 1:
        label, child = children[0]
        is_wrapper = label == "module" and class_names(module) & _MODULE_WRAPPERS
        if not is_wrapper and label not in WRAPPED_MODULE_NAMES:
            break
        under_ddp |= "DistributedDataParallel" in class_names(module)
        module = child
    return module, under_ddp


class ModelTree:
    """A ModelTree lists a model's modules and weights in torch's order, with each parameter once."""

    def __init__(self, model: Model):
        if not is_model(model):
            raise TypeError(f"model must be an nn.Module or a list of them, but is {type(model).__name__}.")
        self.nodes: list[Node] = []
        for index, chunk in enumerate(chunks_of(model)):
            self._visit(chunk, (), None, index)

        self.weights: dict[int, Weight] = {}  # by the parameter's id
        for node in self.nodes:
            for attribute, param in node.params:
                weight = self.weights.setdefault(id(param), Weight(param, [], []))
                weight.names.append(".".join((*node.path, attribute)))
                weight.sites.append(Site(node, attribute))
        # Chunks that each count their layers from 0 repeat names.
        if len({weight.name for weight in self.weights.values()}) < len(self.weights):
            for weight in self.weights.values():
                weight.names.insert(0, f"chunk{weight.sites[0].node.chunk}.{weight.name}")

    def statistics(self) -> Statistics:
        found = (node for node in self.nodes if has_statistics(node.module))
        return {
            f"chunk{node.chunk}." * bool(node.chunk) + ".".join(node.path): (
                torch_private.parameter_table(node.module),
                torch_private.buffer_table(node.module),
            )
            for node in found
        }

    def check_sharded(self) -> None:
        for node in self.nodes:
            if is_gathered_by_fsdp2(node.module):
                name = ".".join(node.path) or "The model"
                raise ValueError(f"{name} holds the temporary whole weights that FSDP2 gathers. {RESHARD}")

    def _visit(self, wrapped: nn.Module, path: tuple[str, ...], parent: Node | None, chunk: int) -> Node:
        module, under_ddp = unwrap(wrapped)
        params = list(module.named_parameters(recurse=False, remove_duplicate=False))
        node = Node(module, path, parent, chunk, under_ddp or bool(parent and parent.under_ddp), params)
        self.nodes.append(node)
        for label, child in module.named_children():
            if not any(child is above.module for above in node.lineage()):  # a module may refer to its owner
                node.children.append(self._visit(child, (*path, label), node, chunk))
        return node
