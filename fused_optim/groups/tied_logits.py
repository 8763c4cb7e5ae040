"""μP multiplies the logits of a head that shares the embedding's weight."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fused_optim_kernels.introspection import warn

from ..common import validate
from ..tensors import dtensor
from .model_tree import ModelTree, Node
from .multipliers import multiplied

# Attributes of the model's modules. A release's pickles have the first, on a head that scales its input.
FACTOR = "_fused_optim_logit_scale"
_FEATURE_FACTOR = "_fused_optim_feature_scale"
_FED_BY = "_fused_optim_logits_scaled_at"
_CALLS = "_fused_optim_head_calls"

_FINAL_NORM = re.compile(r"(.*_)?(norm|ln|ln_f|ln_out|norm_f|final_?(layer_?)?norm)")


def is_scaled(head: nn.Module) -> bool:
    return FACTOR in vars(head) or _FED_BY in vars(head)


def node_at(nodes: Sequence[Node], at: str | None) -> Node | None:
    by_name = {".".join(node.path): node for node in nodes}
    if at is not None and at not in by_name:
        raise ValueError(f"at={at!r} is no module of this model.{validate.suggestion(at, by_name)}")
    return None if at is None else by_name[at]


def _entrance(head: Node) -> nn.Module:
    """Returns the head, or peft's wrapper, which calls a copy of the head in its place."""
    return (head.parent if head.label == "original_module" and head.parent else head).module


def find_source(tree: ModelTree, head: Node, at: str | None, *, is_only_head: bool) -> nn.Module:
    """Returns the module to hook. The final norm also serves a fused loss, which never calls the head."""
    named = node_at([node for node in tree.nodes if node.chunk == head.chunk], at)
    if not is_scaled(head.module):
        found = named or (_final_norm(tree, head) if is_only_head else None)
        return found.module if found else _entrance(head)
    source: nn.Module = vars(head.module).get(_FED_BY, [head.module])[0]
    if named and named.module is not source:
        raise ValueError(f"at={at!r} contradicts an earlier call, which scales these logits elsewhere.")
    return source


def scale_logits(head: Node, source: nn.Module, factor: float) -> None:
    """Multiplies the output of `source`, or its input if it is the head. A second call changes the factor."""
    is_head = source in (head.module, _entrance(head))
    if not is_scaled(head.module):
        if source is not head.module:
            setattr(head.module, _FED_BY, [source])  # in a list, or it would become a child
        if is_head:
            source.register_forward_pre_hook(scale_input)
        else:
            source.register_forward_hook(_scale_output)
    setattr(source, FACTOR if is_head else _FEATURE_FACTOR, factor)


def _final_norm(tree: ModelTree, head: Node) -> Node | None:
    """Returns the norm between the blocks and the head, if nothing else there has weights."""
    earlier = tree.nodes[: tree.nodes.index(head)]
    before = [node for node in earlier if node.params and node.chunk == head.chunk]
    if len(before) < 2 or not any(map(str.isdigit, before[-2].path)):
        return None
    norm = before[-1]
    is_early = re.search("emb|in|pre", norm.label.replace("final", ""))
    is_named = _FINAL_NORM.fullmatch(norm.label) and not is_early
    is_norm = all(param.ndim == 1 for _, param in norm.params)
    return norm if is_named and is_norm and not norm.in_numbered_block else None


def _scale_output(norm: nn.Module, inputs: Any, output: Any) -> Any:
    return multiplied(output, getattr(norm, _FEATURE_FACTOR))


def scale_input(head: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    if torch.is_grad_enabled() and (calls := getattr(head, _CALLS, None)) is not None:
        calls["any"] = True
    return inputs[0] * getattr(head, FACTOR), *inputs[1:]


class TiedLogits:
    """This step hook notices a head that scales its own input but is never called."""

    def __init__(self, head: Node):
        self._head, self._name = head.module, ".".join(head.path)
        self._calls = vars(head.module).setdefault(_CALLS, {})
        self._calls["any"] = False

    def __call__(self, *_: object) -> None:
        if not self._calls["any"] and _is_nonzero(getattr(self._head.weight, "grad", None)):
            self._calls["any"] = True
            warn(
                f"{self._name} has a gradient but was never called. If a fused loss reads its weight, those "
                f"logits lack μP's factor of {getattr(self._head, FACTOR):g}. Name the module whose output "
                'the loss reads, as in scale_tied_logits(model, at="model.norm").'
            )


def _is_nonzero(grad: Tensor | None) -> bool:
    """The dummy step of `torch.distributed.checkpoint` has gradients of zero."""
    return grad is not None and bool(dtensor.local(grad).any())


def scaled_logits(heads: Sequence[Node]) -> list[TiedLogits]:
    return [TiedLogits(head) for head in heads if vars(head.module).get(FACTOR, 1) != 1]
