"""μP's multipliers are hooks, which no weight shows. This keeps a saved model from losing one.

A state dict keeps its keys and values, so that checkpoints still resume, and a model without the multiplier
refuses it. What transformers' `save_pretrained` writes has the multiplier folded into its weights.
"""

import inspect
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

from torch import Tensor, nn

from ..common import torch_private

Weights = dict[str, Any]
_IS_FOLDED = "_is_folded"  # ends the name of an attribute of a model whose `save_pretrained` is replaced


def multiplied(output: Any, factor: float) -> Any:
    """Returns a module's output times `factor`. Of a tuple, it multiplies the first item."""
    return output * factor if isinstance(output, Tensor) else (output[0] * factor, *output[1:])


def is_pretrained(module: nn.Module) -> bool:
    """Returns whether a module is one of transformers' models."""
    return hasattr(type(module), "base_model_prefix")


class SavedFactor(dict[str, Any]):
    """This is a scaled module's metadata in a state dict. Loading it raises, unless a hook has accepted it.

    Each kind of multiplier has a subclass, which says how it is folded into weights.
    """

    ATTRIBUTE: ClassVar[str]  # in which a module holds the factor
    SCALED: ClassVar[str]  # what is multiplied, for a message
    METHOD: ClassVar[str]  # of MuP
    NEEDS_MARK: ClassVar[bool] = False  # whether a scaled model refuses the state dict of an unscaled one

    def __init__(self, metadata: dict[str, Any], factor: float):
        super().__init__(metadata)
        self.factor, self.is_accepted = factor, False

    def get(self, key: str, default: Any = None) -> Any:
        if key == torch_private.READ_BY_EVERY_LOAD:
            is_accepted, self.is_accepted = self.is_accepted, False
            if not is_accepted:
                raise self.refusal(self.factor)
        return super().get(key, default)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self), self.factor)

    @classmethod
    def refusal(cls, factor: float) -> RuntimeError:
        return RuntimeError(
            f"This state dict comes from a model in which μP multiplies the {cls.SCALED} by {factor:g}, "
            f"but this model lacks that multiplier. Call the same MuP's {cls.METHOD}(model) before loading."
        )

    @staticmethod
    def fold(model: Any, weights: Weights) -> dict[str, Any]:
        """Puts the factor into `weights`, and returns the saved config's changes, or {} if it did not."""
        raise NotImplementedError

    @staticmethod
    def unfold(model: Any, weights: Weights, prefix: str, *_: Any) -> None:
        """Undoes `fold` in weights that the scaled model is loading, as it does in a trainer's resume."""
        raise NotImplementedError


def would_lose(kind: type[SavedFactor], model: nn.Module) -> bool:
    """Returns whether a model has a `save_pretrained` that knows nothing of this kind of factor."""
    return is_pretrained(model) and kind.ATTRIBUTE + _IS_FOLDED not in vars(model)


def keep_factor(kind: type[SavedFactor], lineage: Sequence[nn.Module], factor: float) -> None:
    """Has saves and loads take account of a factor. `lineage` is the scaled module and all that holds it."""
    module, *holders = lineage
    if kind.ATTRIBUTE not in vars(module):
        module.register_state_dict_post_hook(partial(mark, kind))
        module.register_load_state_dict_pre_hook(partial(accept, kind))
    setattr(module, kind.ATTRIBUTE, factor)
    for model in holders:
        if would_lose(kind, model):
            setattr(model, kind.ATTRIBUTE + _IS_FOLDED, True)
            earlier = vars(model).get("save_pretrained")  # which may fold another kind
            vars(model)["save_pretrained"] = partial(save_folded, kind, earlier, model)
            model.register_load_state_dict_pre_hook(kind.unfold)


def mark(kind: type[SavedFactor], module: nn.Module, state_dict: Weights, prefix: str, metadata: Any) -> None:
    if (factor := getattr(module, kind.ATTRIBUTE)) != 1:
        torch_private.set_module_metadata(state_dict, prefix, kind(metadata, factor))


def accept(
    kind: type[SavedFactor], module: nn.Module, state_dict: Weights, prefix: str, metadata: Any, *_: Any
) -> None:
    factor = getattr(module, kind.ATTRIBUTE)
    if isinstance(metadata, kind):
        metadata.is_accepted = metadata.factor == factor
    elif kind.NEEDS_MARK and factor != 1 and "version" in metadata:  # which a bare dict of tensors lacks
        # Such weights may have the factor folded in, and would then get it twice.
        raise RuntimeError(
            f"{prefix[:-1]}: μP multiplies this model's {kind.SCALED} by {factor:g}, but the state dict "
            f"comes from a model without that multiplier. Call the same MuP's {kind.METHOD} on that model "
            "before you take its state dict. To load the weights as they are, pass dict(state_dict)."
        )


def save_folded(
    kind: type[SavedFactor], earlier: Callable[..., Any] | None, model: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """This replaces `save_pretrained`, and writes weights that give the same outputs without the hook."""
    original = partial(type(model).save_pretrained, model)
    save, call = earlier or original, inspect.signature(original).bind(*args, **kwargs)
    if call.arguments.get("distributed_checkpoint"):
        return save(*args, **kwargs)
    weights = dict(call.arguments.get("state_dict") or model.state_dict())
    changes = kind.fold(model, weights)
    if not changes:
        return save(*args, **kwargs)
    # In one file, since a resume tells a folded weight by the other keys beside it.
    call.arguments.update(state_dict=weights, max_shard_size=sys.maxsize)
    config = vars(model.config)
    before = {key: config[key] for key in changes if key in config}
    config.update(changes)
    try:
        return save(*call.args, **call.kwargs)
    finally:
        for key in changes:
            del config[key]
        config.update(before)
