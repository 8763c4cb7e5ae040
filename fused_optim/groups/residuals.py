"""μP in depth multiplies the output of each residual branch. This finds the branches, and hooks them."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from fused_optim_kernels.introspection import warn

from ..common import parse, validate
from ..common.param_groups import first_of
from .known_blocks import branches_of, descendant
from .model_tree import ModelTree, Node, Weight
from .multipliers import keep_factor, multiplied, would_lose
from .saved_residuals import FACTOR, ScaledBranch, is_scaled, name_of, scaled_ends

_IS_BLOCK = "_fused_optim_residual_block"  # an attribute of the module that holds a scaled branch
_HOW_TO_NAME = (
    "Name the modules whose outputs are added to the residual stream, as in "
    'scale_residuals(model, branches=["attn.out_proj", "mlp.down_proj"]).'
)


def find_ends(tree: ModelTree, branches: Any) -> list[Node]:
    """Returns the module at the end of each branch, after checking that all of them can be scaled."""
    earlier = scaled_ends(tree.nodes)
    if branches is None:
        chosen = {*earlier, *_known_ends(tree, earlier)}
    else:
        chosen = _named_ends(tree, branches)
        if missing := [name_of(end) for end in earlier if end not in chosen]:
            raise ValueError(f"branches contradicts an earlier call, which scaled {first_of(missing)}.")
    if not chosen:
        raise ValueError(f"scale_residuals found no residual block in this model. {_HOW_TO_NAME}")
    ends = [node for node in tree.nodes if node in chosen]
    for end in ends:
        _check_end(end, chosen)
    return ends


def _below(node: Node) -> Iterator[Node]:
    yield node
    for child in node.children:
        yield from _below(child)


def _known_ends(tree: ModelTree, earlier: Sequence[Node]) -> list[Node]:
    """Returns the ends in all known blocks, except those that an earlier call has dealt with."""
    done = set(map(_block_of, earlier))
    ends = [end for node in tree.nodes if node not in done for end in branches_of(node)]
    blocks = done | set(map(_block_of, ends))
    holders = {above for block in blocks for above in block.lineage()}
    for node in tree.nodes:
        if node.label.isdigit() and node not in holders and blocks.isdisjoint(node.lineage()):
            matrices = sum(param.ndim > 1 for inner in _below(node) for _, param in inner.params)
            is_layer = not node.children or descendant(node, "base_layer")
            if matrices > 1 and not is_layer:
                raise ValueError(
                    f"{name_of(node)}: scale_residuals does not know the branches of the class "
                    f"{type(node.module).__name__}. {_HOW_TO_NAME}"
                )
    return ends


def _named_ends(tree: ModelTree, branches: Any) -> set[Node]:
    chosen = set()
    for given in parse.items("branches", branches):
        try:
            pattern = validate.pattern(given)
        except ValueError as error:
            raise ValueError(f"branches: {error}") from None
        found = [node for node in tree.nodes if node.path and _ends_with(name_of(node), pattern)]
        if not found:
            tails = {".".join(node.path[-pattern.pattern.count(".") - 1 :]) for node in tree.nodes}
            hint = validate.suggestion(pattern.pattern, sorted(tails))
            raise ValueError(f"branches: {pattern.pattern!r} matches the end of no module's name.{hint}")
        chosen.update(found)
    return chosen


def _ends_with(name: str, pattern: re.Pattern[str]) -> bool:
    """Returns whether a pattern matches the last parts of a name, with or without the dot before them."""
    starts = [0, *(index + after for index, char in enumerate(name) if char == "." for after in (0, 1))]
    return any(pattern.fullmatch(name, start) for start in starts)


def _check_end(end: Node, ends: set[Node]) -> None:
    name, holder = name_of(end), end.parent.module if end.parent else None
    if outer := next((above for above in end.lineage() if above is not end and above in ends), None):
        raise ValueError(f"branches: {name} is inside {name_of(outer)}, so it would be scaled twice.")
    if branches_of(end):
        raise ValueError(f"branches: {name} is a whole block, whose output includes its input.")
    # Bloom's slow_but_exact reads the layer's weight in slices.
    is_sliced = getattr(holder, "slow_but_exact", False) and getattr(holder, "pretraining_tp", 1) > 1
    has_forward = type(end.module).forward is not nn.Module.forward
    if is_sliced or isinstance(holder, nn.MultiheadAttention) or not has_forward:
        raise ValueError(
            f"{name} is never called, so its output cannot be scaled. "
            + ("Turn slow_but_exact off." if is_sliced else "Give branches a module that is called.")
        )
    _hooked(end)


def _hooked(end: Node) -> list[Node]:
    """Returns the modules to hook. They are inside peft's wrappers, which a merge throws away."""
    original, copies = descendant(end, "original_module"), descendant(end, "modules_to_save")
    if original and copies:
        return [original, *copies.children]
    base, adapters = descendant(end, "base_layer"), descendant(end, "lora_B")
    if base is None:
        return [end]
    if adapters is None or getattr(end.module, "lora_variant", None):
        raise ValueError(
            f"{name_of(end)} ends a residual branch, and has an adapter other than plain LoRA, whose output "
            "cannot be scaled. Leave this layer out of the adapter's target_modules."
        )
    return [base, *adapters.children]


def _block_of(end: Node) -> Node:
    """Returns the known block that holds a branch, or else the nearest numbered module, or its parent."""
    above = list(end.lineage())[1:-1]  # the whole model is no block, unless it is a known one
    known = (node for node in end.lineage() if branches_of(node))
    numbered = (node for node in (*above, end) if node.label.isdigit())
    return next(known, None) or next(numbered, None) or next(iter(above), end)


def scale(ends: Sequence[Node], factor: float) -> None:
    """Multiplies the output of each branch. A second call changes the factor."""
    for end in ends:
        setattr(_block_of(end).module, _IS_BLOCK, True)
        for node in _hooked(end):
            if not is_scaled(node.module):
                node.module.register_forward_hook(_scale_output)
            keep_factor(ScaledBranch, [above.module for above in node.lineage()], factor)


def _scale_output(end: nn.Module, inputs: Any, output: Any) -> Any:
    if not isinstance(output, Tensor | tuple | list):
        raise TypeError(
            f"branches names a {type(end).__name__}, which returns a {type(output).__name__}. A residual "
            "branch must return a tensor, or a tuple that starts with one."
        )
    factor = getattr(end, FACTOR)
    return output if factor == 1 else multiplied(output, factor)


def is_in_block(weight: Weight) -> bool:
    """Returns whether a weight is in a residual block. In a model that scales itself, those are numbered."""
    node = weight.sites[0].node
    return node.in_numbered_block or any(_IS_BLOCK in vars(above.module) for above in node.lineage())


def warn_of_unscaled(nodes: Sequence[Node], factor: float) -> None:
    hooked = [node for end in scaled_ends(nodes) for node in _hooked(end)]
    wrong = [name_of(node) for node in hooked if getattr(node.module, FACTOR, 1) != factor]
    if wrong:
        warn(
            f"Under this MuP's depth, the output of {first_of(wrong)} needs a multiplier of {factor:g}, but "
            "has another or none. Call this MuP's scale_residuals(model) after adding any adapters."
        )
    elif not hooked and factor != 1:
        warn(
            f"Under this MuP's depth, the residual branches need a multiplier of {factor:g}. "
            "Call MuP.scale_residuals(model) first, unless the model scales them by 1/depth itself."
        )
    elif factor != 1 and any(would_lose(ScaledBranch, n.module) for node in hooked for n in node.lineage()):
        warn(
            "scale_residuals was given only a part of this model, so save_pretrained would lose its "
            "multiplier. Call it on the whole model."
        )
