"""torchtitan's parameter update, with our optimizer. Importing this imports torchtitan."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torchtitan.components.optim import AdamW, GradientClipper, Optim, OptimizersContainer

from ..algorithms import AdamWAlgorithm
from ..common import parse
from ..common.param_groups import first_of, params_of
from ..multi import MultiOptimizer
from ..state.flat_checkpoint import by_prefix
from ..state.metadata import read_metadata
from .veomni import build_optimizer

__all__ = ["FusedOptim"]

_OF_A_PATTERN = ("lr", "betas", "eps", "weight_decay")
_SET_ELSEWHERE = {
    **{key: f"Write AdamW.Config({key}=...)." for key in _OF_A_PATTERN},
    "max_grad_norm": "Write FusedOptim.Config(max_norm=...).",
    "skip_nonfinite": "Leave it out: torchtitan stops training when the gradient norm is not finite.",
    "pipeline_group": "Leave it out: torchtitan's pp mesh is used.",
    "expert_mesh_dims": "Leave it out: a single optimizer also updates the experts.",
}
# Its load fails on a key that the file lacks, so an AdamW group has none but those of its own AdamW.
_SAVED_OF_ADAMW = (*_OF_A_PATTERN, "initial_lr", "amsgrad", "maximize")


class FusedOptim(Optim):
    """torchtitan's `Optim`, with one optimizer of ours for all the model's parts, which clips in its step.

    Write `FusedOptim.Config` in the place of `Optim.Config`. The last `AdamW.Config` gives `lr`, `betas`,
    `eps` and `weight_decay`, and each earlier one becomes a rule, after those in `options`.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(Optim.Config):
        """`Optim.Config`, with `build_optimizer`'s other arguments as `options`."""

        options: dict[str, Any] = field(default_factory=dict)

    def __init__(
        self, config: Config, *, model_parts: list[nn.Module], parallelism_context: Any, **others: Any
    ):
        _check(config)  # here, since recipes change a config after they have made it
        _check_covered(config.optimizer.optimizers, model_parts)
        arguments = _arguments(config) | {"pipeline_group": parallelism_context.get_optional_mesh("pp")}
        container, clipper = _Container.Config(arguments=arguments), _LeftToTheStep.Config()
        parts: dict[str, Any] = {"optimizer": container, "gradient_clipper": clipper}
        config = replace(config, **parts)
        super().__init__(config, model_parts=model_parts, parallelism_context=parallelism_context, **others)

    def _update(self, loss: Tensor) -> Tensor:
        super()._update(loss)
        norm: Tensor = self.optimizers.optimizers[0].grad_norm
        return norm


class _LeftToTheStep(GradientClipper):
    """A clipper that does nothing, so that torchtitan checks only the loss before the step."""

    @dataclass(kw_only=True, slots=True)
    class Config(GradientClipper.Config):
        """By which torchtitan builds it."""

    def clip_grad_norm_(self, parameters: list[nn.Parameter], *_: Any, **__: Any) -> Tensor:
        return torch.zeros((), device="cpu")


class _Container(OptimizersContainer):
    """One optimizer, with a state dict that is keyed as torchtitan's is."""

    @dataclass(kw_only=True, slots=True)
    class Config(OptimizersContainer.Config):
        """With all of `build_optimizer`'s arguments."""

        arguments: dict[str, Any]

    def __init__(self, config: Config, *, model_parts: list[nn.Module], enable_cuda_graph: bool = False):
        optimizer = build_optimizer(model_parts, expert_mesh_dims=(), **config.arguments)
        self.model_parts, self.optimizers = model_parts, [optimizer]
        self._by_name = MultiOptimizer(model_parts, {"all": optimizer})
        self._post_init([{"params": params_of(optimizer.param_groups)}])
        if enable_cuda_graph:
            _make_capturable(optimizer, next(model_parts[0].parameters()).device)

    def step(self, closure: None = None) -> None:
        """The check comes before the model's hooks, some of which change weights."""
        (optimizer,) = self.optimizers
        optimizer.step(closure)
        assert optimizer.grad_norm is not None
        message = "The gradient norm is not finite. Stopping, with no weight changed."
        torch._assert_async(optimizer.grad_norm.isfinite(), message)

    def state_dict(self) -> dict[str, Any]:
        flat = self._by_name.state_dict()
        for prefix, options in by_prefix(flat).items():
            if prefix.startswith("param_groups.") and AdamWAlgorithm.SAVED_MARK in options:
                for key in options.keys() - _SAVED_OF_ADAMW:
                    del flat[f"{prefix}.{key}"]
        return flat

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._by_name.load_state_dict(state_dict)


def _make_capturable(optimizer: Optimizer, device: torch.device) -> None:
    """Lets a graph hold the step. Its checkpoints stay those of a run without a graph."""
    usual = {key: value for key, value in optimizer.param_groups[0].items() if key == "capturable"}

    def prepare(_: Optimizer) -> None:
        for group in optimizer.param_groups:
            group.setdefault("initial_lr", float(group["lr"]))  # which the scheduler reads on the host
            group["capturable"] = True
            if not isinstance(group["lr"], Tensor):  # the scheduler fills it, and a replay reads it
                group["lr"] = torch.tensor(group["lr"], dtype=torch.float32, device=device)

    def after_save(_: Optimizer, saved: dict[str, Any]) -> None:
        for group in saved["param_groups"]:
            metadata = read_metadata(group)
            extras = dict(metadata.extras)
            for options in (group, extras):
                options.pop("capturable", None)
                options.update(usual)
            group["lr"] = float(group["lr"])
            metadata._replace(extras=extras).stamp(group)

    def before_load(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        return saved | {"param_groups": [group | {"capturable": True} for group in saved["param_groups"]]}

    prepare(optimizer)
    optimizer.register_state_dict_post_hook(after_save)
    optimizer.register_load_state_dict_pre_hook(before_load)
    optimizer.register_load_state_dict_post_hook(prepare)  # a load may have made new groups


def _check(config: FusedOptim.Config) -> None:
    if not config.max_norm:
        raise ValueError("max_norm=0 would zero every gradient. To clip nothing, write max_norm=math.inf.")
    if type(config.gradient_clipper) is not GradientClipper.Config:
        raise ValueError(
            "FusedOptim clips the gradients inside its step, to max_norm. Leave gradient_clipper out."
        )
    if type(config.optimizer) is not OptimizersContainer.Config or not config.optimizer.optimizers:
        raise ValueError(
            'FusedOptim needs optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*")]).'
        )
    for one in config.optimizer.optimizers:
        if type(one) is not AdamW.Config:
            raise ValueError(
                f"FusedOptim does not support the {type(one).__qualname__} given for pattern "
                f'{one.pattern!r}. Write AdamW.Config, and for Muon add options={{"optimizer_type": '
                '"muon"}.'
            )
    for key in parse.fields("options", config.options):
        if key in _SET_ELSEWHERE:
            raise ValueError(f"options cannot have {key}. {_SET_ELSEWHERE[key]}")


def _check_covered(configs: Sequence[Any], model_parts: Sequence[nn.Module]) -> None:
    names = (name for part in model_parts for name, param in part.named_parameters() if param.requires_grad)
    if left := [name for name in names if not any(re.search(one.pattern, name) for one in configs)]:
        raise ValueError(
            f"No pattern matches {first_of(left)}. End the list of optimizers with "
            'AdamW.Config(pattern=".*").'
        )


def _arguments(config: FusedOptim.Config) -> dict[str, Any]:
    *earlier, last = config.optimizer.optimizers
    options = dict(config.options)
    if any(one.moment_dtype != last.moment_dtype for one in earlier):
        raise ValueError(
            "FusedOptim keeps all moments in one dtype. Write the same moment_dtype in every AdamW.Config."
        )
    if last.moment_dtype == "bfloat16":
        if "state_dtype" in options:
            raise ValueError(
                'options cannot have state_dtype together with moment_dtype="bfloat16". Leave one out.'
            )
        options["state_dtype"] = torch.bfloat16
    rules = [{key: getattr(one, key) for key in ("pattern", *_OF_A_PATTERN)} for one in earlier]
    options |= {key: getattr(last, key) for key in _OF_A_PATTERN}
    options["rules"] = [*parse.items("rules", options.get("rules")), *rules]
    return options | {"max_grad_norm": config.max_norm, "skip_nonfinite": True}
