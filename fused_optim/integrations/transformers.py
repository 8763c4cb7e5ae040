"""This puts our optimizers into Hugging Face's `Trainer`."""

import math
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import Unpack

from fused_optim_kernels.introspection import callers_variable

from ..common import parse, validate
from ..common.param_groups import params_of
from ..groups.model_tree import ModelTree
from ..resume import load_checkpoint
from ..state.matching import is_by_name
from ..tensors import dtensor
from ..tensors.frameworks import FRAMEWORKS, Framework
from ..types import Model
from .veomni import KEYWORDS, TrainerOptions, build_optimizer, read_optimizer_type

_OPTIMIZER_FILES = ("optimizer.pt", "optimizer.bin", "optimizer_0")  # the last two are FSDP2's
_THE_TRAINERS = {
    "lr": "learning_rate",
    "betas": "adam_beta1 and adam_beta2",
    "eps": "adam_epsilon",
    "weight_decay": "weight_decay",
    "max_grad_norm": "max_grad_norm",
}


def use_in_trainer(trainer: Any, **given: Unpack[TrainerOptions]) -> None:
    """Has a `transformers.Trainer` build its optimizer with `build_optimizer`, and clip inside the step.

    The learning rate, betas, eps, weight decay, clipping and schedule stay those of its `TrainingArguments`.
    The parameters that it exempts from decay stay exempt, unless `decay_vectors` is given.

    Args:
        given: These are `build_optimizer`'s other options, such as `optimizer_type`, `rules` and `mup`. They
            can also stand in `optim_args`, as `"optimizer_type=muon,state_dtype=int8"`.
    """
    if not hasattr(trainer, "optimizer_cls_and_kwargs"):
        raise TypeError(f"trainer must be a transformers.Trainer, but is {type(trainer).__name__}.")
    options = _with_optim_args(dict(given), trainer.args.optim_args)
    for name in _THE_TRAINERS.keys() & options.keys():
        raise ValueError(f"{name} comes from the Trainer. Set {_THE_TRAINERS[name]} in TrainingArguments.")
    if trainer.optimizer is not None or trainer.optimizer_cls_and_kwargs is not None:
        raise ValueError("This Trainer has already been given an optimizer.")
    if trainer.is_deepspeed_enabled:
        raise ValueError("DeepSpeed flattens and wraps the optimizer's parameters, which is not supported.")
    if parse.optional(parse.flag)("use_distributed_optimizer", options.get("use_distributed_optimizer")):
        raise ValueError("use_distributed_optimizer shards the state, of which Trainer saves only rank 0's.")
    clipping = _ClippingInTheStep(trainer.accelerator)
    keywords = {"trainer": trainer, "options": options, "clipping": clipping}
    trainer.optimizer_cls_and_kwargs = _Factory, keywords
    has_own_resume = type(trainer)._load_optimizer_and_scheduler.__module__ != "transformers.trainer"
    if not has_own_resume:
        trainer._load_optimizer_and_scheduler = partial(_resume_through_the_host, trainer)


def _resume_through_the_host(trainer: Any, checkpoint: str | None) -> None:
    """On several GPUs, Trainer would read the whole checkpoint onto each, beside the state that it fills."""
    folder = Path(checkpoint or "")
    found = [folder / name for name in _OPTIMIZER_FILES if (folder / name).exists()]
    is_unusual = _is_fsdp1(trainer.accelerator) or trainer.accelerator.device.type == "xla"
    if checkpoint is None or is_unusual or len(found) != 1 or not (folder / "scheduler.pt").is_file():
        type(trainer)._load_optimizer_and_scheduler(trainer, checkpoint)
        return
    if found[0].is_dir():
        load_checkpoint(trainer.optimizer, found[0])
    else:  # the ranks of a machine share the pages of a mapped file
        saved = torch.load(found[0], map_location="cpu", weights_only=True, mmap=True)
        trainer.optimizer.load_state_dict(_by_position(saved))
    trainer.lr_scheduler.load_state_dict(torch.load(folder / "scheduler.pt", weights_only=True))


def _by_position(saved: dict[str, Any]) -> dict[str, Any]:
    """Under FSDP2, a whole checkpoint has names in the place of the parameters' numbers."""
    if not is_by_name(saved["param_groups"]):
        return saved
    places = {name: place for place, name in enumerate(params_of(saved["param_groups"]))}
    groups = [
        {"param_names": group["params"]} | group | {"params": [places[name] for name in group["params"]]}
        for group in saved["param_groups"]
    ]
    return {"state": {places[name]: entry for name, entry in saved["state"].items()}, "param_groups": groups}


def _is_fsdp1(accelerator: Any) -> bool:
    return accelerator.distributed_type.name == "FSDP" and not accelerator.is_fsdp2


def _with_optim_args(options: dict[str, Any], optim_args: str | None) -> dict[str, Any]:
    found = dict(options)
    for item in filter(str.strip, re.split(r",(?![^(\[]*[)\]])", optim_args or "")):
        key, equals, value = map(str.strip, item.partition("="))
        if not equals:
            raise ValueError(f"optim_args must be written as key=value,key=value, but has {item!r}.")
        validate.known_keys("an argument of build_optimizer, but is in optim_args", [key], KEYWORDS)
        has_several = key.startswith("no_decay") and "," in value
        if has_several or key in ("rules", "param_groups", "lr_scaling_plan"):
            raise ValueError(f"{key} is a list, which optim_args cannot hold. Pass it to use_in_trainer.")
        if str(found.setdefault(key, value)) != value:
            raise ValueError(f"{key}={value} in optim_args contradicts {key}={found[key]!r}.")
    return found


class _Factory:
    """What Trainer builds its optimizer with, as `_Factory()(model, **keywords)`."""

    def __call__(
        self, model: nn.Module, trainer: Any, options: dict[str, Any], clipping: "_ClippingInTheStep"
    ) -> Optimizer:
        args = trainer.args
        # Trainer cannot save a MultiOptimizer, and one optimizer takes any mix of meshes.
        options = {"expert_mesh_dims": (), **options}
        if "decay_vectors" not in options and args.weight_decay:
            exempt = _no_decay_rules(model, trainer.get_decay_parameter_names(model))
            options["rules"] = [*parse.items("rules", options.get("rules")), *exempt]
        is_muon = read_optimizer_type("optimizer_type", options.get("optimizer_type", "adamw")) == "muon"
        if is_muon and _will_be_replicated(model, trainer.accelerator):
            options.setdefault("process_group", torch.distributed.group.WORLD)  # which splits Muon's work
        lr, betas = args.learning_rate, (args.adam_beta1, args.adam_beta2)
        optimizer = build_optimizer(model, lr, betas, args.adam_epsilon, args.weight_decay, **options)
        clipping.serve(optimizer)
        decayed = set(trainer.get_decay_parameter_names(model))
        ids = {id(param) for name, param in model.named_parameters() if name in decayed}
        optimizer.register_load_state_dict_pre_hook(partial(_group_as_the_trainer_does, ids))
        return optimizer


def _group_as_the_trainer_does(decayed: set[int], optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """Its own checkpoints have two groups, without names, even where neither has any decay."""
    saved = state_dict.get("param_groups", ())
    if len(optimizer.param_groups) == 1 and len(saved) == 2 and "param_names" not in saved[0]:
        (group,) = optimizer.param_groups
        named = list(zip(group["param_names"], group["params"]))
        parts = ([pair for pair in named if (id(pair[1]) in decayed) == decays] for decays in (True, False))
        optimizer.param_groups = [
            group | {"param_names": [name for name, _ in part], "params": [param for _, param in part]}
            for part in parts
        ]


def _no_decay_rules(model: nn.Module, decayed_names: Iterable[str]) -> list[dict[str, Any]]:
    decayed, weights = set(decayed_names), ModelTree(model).weights
    exempt = [weights[id(param)].name for name, param in model.named_parameters() if name not in decayed]
    return [{"pattern": f"^({'|'.join(map(re.escape, exempt))})$", "weight_decay": 0.0}] if exempt else []


def _will_be_replicated(model: nn.Module, accelerator: Any) -> bool:
    is_multi = accelerator.distributed_type.name.startswith("MULTI_") and accelerator.num_processes > 1
    return is_multi and not any(map(dtensor.is_dtensor, model.parameters()))


class _ClippingInTheStep:
    """A stand-in for `accelerator.clip_grad_norm_` that leaves the work to the optimizer's next step.

    Trainer reads the norm only when it logs, after the step, which has filled it in by then. Where Trainer
    clips without the accelerator, the step does not, so gradients are clipped once either way.
    """

    def __init__(self, accelerator: Any):
        self._accelerator, self._clip_now = accelerator, accelerator.clip_grad_norm_
        self._optimizer: Any = None
        self._norm: Tensor | None = None

    def serve(self, optimizer: Optimizer) -> None:
        optimizer.max_grad_norm = None  # type: ignore[attr-defined]  # so that no checkpoint sets it
        if _is_fsdp1(self._accelerator):
            return  # only FSDP1 knows the norm of its flat shards
        self._optimizer = optimizer
        optimizer.register_step_post_hook(self._finish)
        self._accelerator.clip_grad_norm_ = self

    def __call__(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Any:
        parameters = list(parameters)
        updated = set(map(id, params_of(self._optimizer.param_groups)))
        if norm_type != 2 or not updated.issubset(map(id, parameters)):
            return self._clip_now(parameters, max_norm, norm_type)  # a subclass's own clipping
        if self._norm is None:
            self._norm = torch.full((), math.nan, device=self._accelerator.device)  # until a step runs
        else:  # clipping twice is clipping by the lower limit
            max_norm = min(max_norm, self._optimizer.max_grad_norm)
        self._optimizer.max_grad_norm = max_norm
        return self._norm

    def _finish(self, optimizer: Any, *_: object) -> None:
        if self._norm is not None:
            self._norm.copy_(optimizer.grad_norm)
            self._norm = optimizer.max_grad_norm = None


class _Trainer(Framework):
    """This finds the model under `optimizer_cls_and_kwargs`, where Trainer passes only bare tensors."""

    def read_params(self, params: Any, *, route: bool, muon: bool) -> tuple[Model | None, Any] | None:
        if not (isinstance(params, list) and params):
            return None
        if not all(isinstance(one, dict) and one.keys() == {"params", "weight_decay"} for one in params):
            return None
        model = callers_variable("transformers.trainer", "opt_model") if route or muon else None
        if model is None or not (route or any(param.ndim < 2 for param in params_of(params))):
            return None
        return model, params


FRAMEWORKS.append(_Trainer())
