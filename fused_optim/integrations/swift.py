"""Importing this file, from one of ms-swift's `--external_plugins`, adds `--optimizer fused_optim`."""

from typing import Any

from swift.optimizers import optimizers_map

from .transformers import Setup


def _groups_asked_for(args: Any, model: Any) -> str:
    """Returns the optimizer that ms-swift would have chosen without `--optimizer`, for its groups."""
    if args.use_galore:
        raise ValueError("use_galore contradicts --optimizer fused_optim. Remove one of them.")
    adapters = getattr(model, "peft_config", {}).values()  # which alone hold the ratio
    has_lora_plus = any(getattr(adapter, "lorap_lr_ratio", None) for adapter in adapters)
    has_vision_rates = args.vit_lr is not None or args.aligner_lr is not None
    if has_lora_plus and has_vision_rates:
        raise ValueError(
            "ms-swift cannot apply lorap_lr_ratio together with vit_lr or aligner_lr. Remove one of them."
        )
    if has_lora_plus:
        return "lorap"
    return "multimodal" if has_vision_rates else "default"


def _callback(args: Any, trainer: Any) -> Any:
    """ms-swift calls this before the Trainer is initialised, so the set-up waits for `train`."""

    def train(*arguments: Any, **keywords: Any) -> Any:
        if not hasattr(trainer, "_fused_optim"):
            groups = _groups_asked_for(args, trainer.model)
            trainer.optimizer_callback = optimizers_map[groups](args, trainer)
            Setup(trainer, {}, is_from_config=True)
        return type(trainer).train(trainer, *arguments, **keywords)

    trainer.train = train
    return optimizers_map["default"](args, trainer)


optimizers_map["fused_optim"] = _callback
