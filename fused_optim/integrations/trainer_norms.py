"""This logs the optimizer's norms wherever a `Trainer` logs its loss."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from ..base import BaseOptimizer
from ..common import parse, validate
from ..common.param_groups import list_params, unwrapped
from ..engine.norms import FLAT_KEYS
from .accelerate import is_fsdp1
from .transformers import check_trainer


def log_norms(
    trainer: Any, pattern: str = ".", kinds: Iterable[str] = ("gradient_norm", "update_ratio")
) -> None:
    """Makes a `transformers.Trainer` log each parameter's norms together with the loss.

    The keys look like `"update_ratio/lm_head.weight"`. The values come from the last step before each log,
    and reach every logger in the Trainer's `report_to`. Call this function on all ranks. The Trainer must
    have a fused_optim optimizer by the time training starts.

    Args:
        trainer: The Trainer, to which a callback is added.
        pattern: A regular expression. Only the parameters in whose names `re.search` finds it are logged. A
            tied weight matches by any of its names, and is logged under the first.
        kinds: The values to log: any of `"gradient_norm"`, `"update_norm"`, `"weight_norm"`,
            `"update_ratio"`, `"gradient_rms"`, `"update_rms"` and `"weight_rms"`.

    Examples:
        >>> from torch import nn
        >>> from transformers import Trainer, TrainingArguments
        >>> from fused_optim import log_norms, use_in_trainer
        >>> trainer = Trainer(nn.Linear(8, 4), TrainingArguments("output", logging_steps=10))
        >>> use_in_trainer(trainer)
        >>> log_norms(trainer, pattern="weight", kinds=["update_ratio"])
    """
    check_trainer(trainer)
    chosen = parse.items("kinds", kinds)
    validate.known_keys("a kind of norm", chosen, list(FLAT_KEYS))
    if not chosen:
        raise ValueError("kinds is empty, so there is nothing to log.")
    if trainer.is_deepspeed_enabled or is_fsdp1(trainer.accelerator):
        raise ValueError("log_norms needs whole tensors, but DeepSpeed and FSDP1 flatten them. Use FSDP2.")
    # It comes first, since the loggers are callbacks too, and must see what it adds.
    trainer.callback_handler.callbacks.insert(0, _NormsCallback(validate.pattern(pattern), chosen))


class _NormsCallback:
    """This has a `TrainerCallback`'s methods, without importing transformers for that class."""

    def __init__(self, pattern: re.Pattern[str], kinds: list[str]):
        self._pattern, self._kinds = pattern, kinds
        self._unlogged: BaseOptimizer | None = None  # the optimizer, if it has stepped since the last log

    def __getattr__(self, name: str) -> Callable[..., None]:
        if not name.startswith("on_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: None

    def on_train_begin(self, *_: Any, model: nn.Module, optimizer: Any, **__: Any) -> None:
        inner = unwrapped(optimizer)
        if not isinstance(inner, BaseOptimizer):
            raise TypeError(
                f"log_norms needs fused_optim's optimizer, but the Trainer has {type(inner).__name__}. Call "
                "use_in_trainer too."
            )
        if not self._chosen(model, inner):
            name = next(name for _, name, _ in list_params(inner.param_groups))
            raise ValueError(
                f"log_norms: {self._pattern.pattern!r} matches no trainable parameter, such as {name}."
            )
        inner.track_norms = True

    def _chosen(self, model: nn.Module, optimizer: BaseOptimizer) -> set[str]:
        """Returns the optimizer's names for the parameters that the pattern matches."""
        search = self._pattern.search
        matched = {
            id(param) for name, param in model.named_parameters(remove_duplicate=False) if search(name)
        }
        return {
            name for p, name, _ in list_params(optimizer.param_groups) if id(p) in matched or search(name)
        }

    def on_optimizer_step(self, *_: Any, optimizer: Any, **__: Any) -> None:
        self._unlogged = unwrapped(optimizer)  # type: ignore[assignment]

    def on_log(
        self, args: Any, state: Any, *_: Any, model: nn.Module, logs: dict[str, float], **__: Any
    ) -> None:
        if self._unlogged is None or "loss" not in logs:
            return
        norms, chosen = self._unlogged.norms(), self._chosen(model, self._unlogged)
        self._unlogged = None
        found = {
            f"{kind}/{name}": getattr(own, FLAT_KEYS[kind])
            for kind in self._kinds
            for name, own in norms.items()
            if name in chosen
        }
        logs.update(found)
        state.log_history[-1].update(found)  # the Trainer's copy of these logs
