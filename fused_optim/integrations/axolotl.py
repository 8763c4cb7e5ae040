"""This is axolotl's plugin: `plugins: [fused_optim.integrations.axolotl.Plugin]`."""

from collections.abc import Mapping
from typing import Any

from axolotl.integrations.base import BasePlugin

from ._trainer_options import with_optim_args
from .transformers import Setup


class Plugin(BasePlugin):
    """This has axolotl's trainer use our optimizer, with the options in the config's `optim_args`."""

    def register(self, cfg: Mapping[str, Any]) -> None:
        with_optim_args({}, cfg.get("optim_args"))  # so that a typo raises before the model is loaded

    def post_trainer_create(self, cfg: Mapping[str, Any], trainer: Any) -> None:
        if trainer.optimizer_cls_and_kwargs is not None:
            name = getattr(cfg["optimizer"], "value", cfg["optimizer"])
            raise ValueError(
                f"optimizer: {name} selects one of axolotl's own optimizers, which contradicts fused_optim's "
                "plugin. Remove that line, and choose with optim_args, as in optim_args: {optimizer_type: "
                "muon}."
            )
        trainer.args.optim_args = None  # axolotl's text of a mapping, in which lists are lost
        Setup(trainer, with_optim_args({}, cfg.get("optim_args")), is_from_config=True)
