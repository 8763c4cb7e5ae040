"""μP's factor on tied logits is a hook, which no weight shows. This keeps a saved model from losing it.

A state dict keeps its keys and values, so that checkpoints still resume, and a model without the factor
refuses it. What transformers' `save_pretrained` writes has the factor in a head of its own.
"""

import inspect
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..common import torch_private
from ..tensors import dtensor

_FACTOR = "_fused_optim_saved_logit_scale"  # an attribute of the head
_UNTIED = "fused_optim_untied_head"  # a key of a saved config, with the factor


class ScaledHead(dict[str, Any]):
    """This is a head's metadata in a state dict. Loading it raises, unless the head's hook has accepted it.

    Checkpoints name this class, so it cannot move.
    """

    def __init__(self, metadata: dict[str, Any], factor: float):
        super().__init__(metadata)
        self.factor, self.is_accepted = factor, False

    def get(self, key: str, default: Any = None) -> Any:
        if key == torch_private.READ_BY_EVERY_LOAD:
            is_accepted, self.is_accepted = self.is_accepted, False
            if not is_accepted:
                raise RuntimeError(
                    f"This state dict is of a model whose tied logits μP multiplies by {self.factor:g}, but "
                    "this model's are not. Call the same MuP's scale_tied_logits(model) before loading."
                )
        return super().get(key, default)

    def __reduce__(self) -> tuple[Any, ...]:
        return ScaledHead, (dict(self), self.factor)


torch.serialization.add_safe_globals([ScaledHead])


def keep_factor(lineage: Sequence[nn.Module], factor: float) -> None:
    """Has saves and loads take account of a head's factor. `lineage` is the head and all that holds it."""
    head, *holders = lineage
    is_new = _FACTOR not in vars(head)
    setattr(head, _FACTOR, factor)
    if not is_new:
        return
    head.register_state_dict_post_hook(_mark)
    head.register_load_state_dict_pre_hook(_accept)
    for model in holders:
        if hasattr(type(model), "base_model_prefix") and _names(model):
            vars(model)["save_pretrained"] = partial(_save_pretrained, model)
            model.register_load_state_dict_pre_hook(_drop_untied_head)


def _mark(head: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
    if (factor := getattr(head, _FACTOR)) != 1:
        torch_private.set_module_metadata(state_dict, prefix, ScaledHead(metadata, factor))


def _accept(head: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: Any, *_: Any) -> None:
    if isinstance(metadata, ScaledHead):
        metadata.is_accepted = metadata.factor == getattr(head, _FACTOR)


def _names(model: Any) -> tuple[str, str, float] | None:
    """Returns the keys of a transformers model's scaled head and of its embedding, and the factor."""
    head = model.get_output_embeddings()
    if head is None or _FACTOR not in vars(head):
        return None
    own = next((f"{name}.weight" for name, module in model.named_modules() if module is head), None)
    others = (name for name, p in model.named_parameters(remove_duplicate=False) if p is head.weight)
    embedding = next((name for name in others if name != own), None)
    return (own, embedding, getattr(head, _FACTOR)) if own and embedding else None


def _save_pretrained(model: Any, *arguments: Any, **keywords: Any) -> Any:
    """Saves the head as a weight of its own, times the factor, so that any loader gives the same logits."""
    save = type(model).save_pretrained
    call = inspect.signature(save).bind(model, *arguments, **keywords)
    names = _names(model)
    if names is None or names[2] == 1 or call.arguments.get("distributed_checkpoint"):
        return save(model, *arguments, **keywords)
    head, embedding, factor = names
    weights = dict(call.arguments.get("state_dict") or model.state_dict())
    if embedding not in weights:  # only some weights are saved, such as adapters
        return save(model, *arguments, **keywords)
    weights[head] = weights[embedding] * factor
    # In one file, since a resume knows this head by the embedding beside it.
    call.arguments.update(state_dict=weights, max_shard_size=sys.maxsize)
    # A model that ties other weights too needs the flag for those. transformers never ties unequal ones.
    shared = len(list(model.named_parameters(remove_duplicate=False))) - len(list(model.parameters()))
    config, before = vars(model.config), dict(vars(model.config))
    config.update({_UNTIED: factor, "tie_word_embeddings": shared > 1})
    try:
        return save(*call.args, **call.kwargs)
    finally:
        del config[_UNTIED], config["tie_word_embeddings"]
        config.update({key: before[key] for key in ["tie_word_embeddings"] if key in before})


def _drop_untied_head(model: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Loads what `_save_pretrained` wrote into the tied model, as a trainer's resume does."""
    if names := _names(model):
        head, embedding = (state_dict.get(prefix + name) for name in names[:2])
        if (
            isinstance(head, Tensor)
            and isinstance(embedding, Tensor)
            and _is_multiple(head, embedding, names[2])
        ):
            state_dict[prefix + names[0]] = embedding


def _is_multiple(head: Tensor, embedding: Tensor, factor: float) -> bool:
    if head.shape != embedding.shape or head.is_meta or embedding.is_meta:
        return False
    head, embedding = dtensor.local(head), dtensor.local(embedding)
    if head.data_ptr() == embedding.data_ptr():
        return False
    # It may have been rounded to 16 bits.
    return torch.allclose(head, (embedding * factor).to(head), rtol=2**-6, atol=2**-23)


def was_untied(model: nn.Module) -> bool:
    """Returns whether transformers has made this model from the files of `_save_pretrained`."""
    is_pretrained = hasattr(type(model), "base_model_prefix")
    return is_pretrained and bool(getattr(model.config, _UNTIED, False))


def check_saved_factor(model: Any, factor: float) -> None:
    if (saved := getattr(model.config, _UNTIED)) != factor:
        raise ValueError(
            f"This model was saved with its logits times {saved:g}, but this MuP gives {factor:g}."
        )


def tie_again(model: Any) -> None:
    if was_untied(model):  # the models inside it share its config
        delattr(model.config, _UNTIED)
        model.config.tie_word_embeddings = True
        model.tie_weights()
