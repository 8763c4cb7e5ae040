"""This saves μP's factor on tied logits. `save_pretrained` folds it into a head with a weight of its own."""

from typing import Any

import torch
from torch import Tensor, nn

from ..tensors import dtensor
from . import multipliers
from .multipliers import SavedFactor, Weights

_FACTOR = "_fused_optim_saved_logit_scale"  # an attribute of the head
_UNTIED = "fused_optim_untied_head"  # a key of a saved config, with the factor


class ScaledHead(SavedFactor):
    """This is a tied head's metadata in a state dict. Checkpoints name this class, so it cannot move."""

    ATTRIBUTE, SCALED, METHOD = _FACTOR, "tied logits", "scale_tied_logits"

    @staticmethod
    def fold(model: Any, weights: Weights) -> dict[str, Any]:
        names = _names(model)
        if names is None:
            return {}
        head, embedding, factor = names
        if factor == 1 or embedding not in weights:  # only some weights may be saved, such as adapters
            return {}
        weights[head] = weights[embedding] * factor
        # A model that ties other weights too needs the flag for those. transformers never ties unequal ones.
        shared = len(list(model.named_parameters(remove_duplicate=False))) - len(list(model.parameters()))
        return {_UNTIED: factor, "tie_word_embeddings": shared > 1}

    @staticmethod
    def unfold(model: Any, weights: Weights, prefix: str, *_: Any) -> None:
        if names := _names(model):
            head, embedding = (weights.get(prefix + name) for name in names[:2])
            if (
                isinstance(head, Tensor)
                and isinstance(embedding, Tensor)
                and _is_multiple(head, embedding, names[2])
            ):
                weights[prefix + names[0]] = embedding


torch.serialization.add_safe_globals([ScaledHead])


def _names(model: Any) -> tuple[str, str, float] | None:
    """Returns the keys of a transformers model's scaled head and of its embedding, and the factor."""
    head = model.get_output_embeddings()
    if head is None or _FACTOR not in vars(head):
        return None
    own = next((f"{name}.weight" for name, module in model.named_modules() if module is head), None)
    others = (name for name, p in model.named_parameters(remove_duplicate=False) if p is head.weight)
    embedding = next((name for name in others if name != own), None)
    return (own, embedding, getattr(head, _FACTOR)) if own and embedding else None


def _is_multiple(head: Tensor, embedding: Tensor, factor: float) -> bool:
    if head.shape != embedding.shape or head.is_meta or embedding.is_meta:
        return False
    head, embedding = dtensor.local(head), dtensor.local(embedding)
    if head.data_ptr() == embedding.data_ptr():
        return False
    # It may have been rounded to 16 bits.
    return torch.allclose(head, (embedding * factor).to(head), rtol=2**-6, atol=2**-23)


def was_untied(model: nn.Module) -> bool:
    """Returns whether transformers has made this model from the files of a scaled one."""
    return multipliers.is_pretrained(model) and bool(getattr(model.config, _UNTIED, False))


def check_saved_factor(model: Any, factor: float) -> None:
    if (saved := getattr(model.config, _UNTIED)) != factor:
        raise ValueError(
            f"This model was saved with its logits times {saved:g}, but this MuP's widths give {factor:g}. "
            "Use the MuP with which the model was trained."
        )


def tie_again(model: Any) -> None:
    if was_untied(model):  # the models inside it share its config
        delattr(model.config, _UNTIED)
        model.config.tie_word_embeddings = True
        model.tie_weights()
