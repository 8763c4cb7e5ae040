"""This puts our optimizers into Hugging Face's `Trainer`, and so into the stacks that are built on it."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial, partialmethod, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import Unpack

from fused_optim_kernels.introspection import callers_variable, warn

from ..algorithms.selection import algorithm_of
from ..common import parse
from ..common.param_groups import params_of, unwrapped
from ..optimizer import FusedOptimizer
from ..tensors.frameworks import FRAMEWORKS, Framework
from ..types import Group, Model
from . import _their_groups, deepspeed
from ._trainer_options import OptimName, Options, idle_option, rates_of, type_of, with_optim_args
from ._trainer_resume import resume
from .accelerate import is_fsdp1, use_in_accelerate
from .veomni import TrainerOptions


def use_in_trainer(trainer: Any, *, keep_options: bool = False, **given: Unpack[TrainerOptions]) -> None:
    """Makes a `transformers.Trainer` use a fused_optim optimizer, which clips gradients inside its step.

    The optimizer is built by `build_optimizer`. The learning rate, betas, eps, weight decay, clipping
    threshold and schedule still come from the `TrainingArguments`. Parameters that the Trainer exempts from
    weight decay stay exempt, unless you pass `decay_vectors`. Groups that a Trainer subclass makes, as for
    LoRA+, keep their options. An `optim` such as `"adamw_8bit"` sets `state_dtype`.

    Args:
        trainer: The Trainer, before it has an optimizer.
        keep_options: If true, resuming loads the checkpoint's state and its position in the schedule, but
            keeps this run's learning rate, algorithm and other options.
        **given: Any other options of `build_optimizer`, such as `optimizer_type`, `rules` and `mup`. You can
            also write them in `optim_args`, as in `"optimizer_type=muon,state_dtype=int8"`.

    Examples:
        >>> from torch import nn
        >>> from transformers import Trainer, TrainingArguments
        >>> from fused_optim import use_in_trainer
        >>> model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 8), nn.Linear(8, 10))
        >>> trainer = Trainer(model, TrainingArguments("output", learning_rate=1e-3))
        >>> use_in_trainer(trainer, optimizer_type="muon")  # then call trainer.train() as usual
    """
    kept = {"keep_options": True} if parse.flag("keep_options", keep_options) else {}
    Setup(trainer, {**given, **kept}, is_from_config=False)


def check_trainer(trainer: Any) -> None:
    if not hasattr(trainer, "optimizer_cls_and_kwargs"):
        raise TypeError(f"trainer must be a transformers.Trainer, but is {type(trainer).__name__}.")


class Setup:
    """A Setup attaches itself to one Trainer, and builds and resumes that Trainer's optimizer.

    The Trainer, or a stack's subclass of it, groups the parameters as it always does. It then asks
    `Trainer.get_optimizer_cls_and_kwargs` for a class to give the groups to, and gets ours.

    Args:
        is_from_config: Its user writes no code. It says what it has built, and an `optim` that names another
            optimizer is an error.
    """

    def __init__(self, trainer: Any, given: Mapping[str, Any], *, is_from_config: bool):
        check_trainer(trainer)
        options = with_optim_args(given, trainer.args.optim_args)
        has_one = trainer.optimizer is not None or trainer.optimizer_cls_and_kwargs is not None
        if has_one or hasattr(trainer, "_fused_optim"):
            raise ValueError(
                "This Trainer has already been given an optimizer. Remove its optimizers= or "
                "optimizer_cls_and_kwargs=, or an earlier use_in_trainer."
            )
        self._keep_options = parse.flag("keep_options", options.pop("keep_options", False))
        self._options = _options_of_optim(trainer.args, type_of(options), is_from_config) | options
        if problem := idle_option(options):
            _object(problem, is_from_config)
        if trainer.is_deepspeed_enabled:
            deepspeed.check_options(trainer.accelerator, type_of(options), options)
            if self._keep_options:
                raise ValueError(
                    "keep_options cannot be used under DeepSpeed, which loads the optimizer itself. Remove "
                    "keep_options."
                )
        self._trainer, self._is_from_config = trainer, is_from_config
        self._clipping = _ClippingInTheStep(trainer.accelerator)
        self.built: Optimizer | None = None

        trainer._fused_optim = self
        for name, around in (
            ("create_optimizer", self._create),
            ("create_optimizer_and_scheduler", self._create),
            ("_load_optimizer_and_scheduler", self._resume),
        ):
            method = getattr(trainer, name)
            setattr(trainer, name, update_wrapper(partial(around, method), method))

    def _create(self, create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        from transformers import Trainer

        trainer = self._trainer
        wrapped = (one for one in (*args, *kwargs.values()) if isinstance(one, nn.Module))  # by FSDP1
        build = partial(self._build, next(wrapped, trainer.model))

        class FusedOptim(Optimizer):
            """Trainers give their groups only to a subclass of `Optimizer`."""

            def __new__(cls, params: Iterable[Any], **defaults: Any) -> Any:
                return build([defaults | group for group in _their_groups.as_groups(params)])

        def choose(args: Any, model: Any = None) -> tuple[type, Options]:
            return FusedOptim, {"lr": args.learning_rate}

        with _replaced(Trainer, "get_optimizer_cls_and_kwargs", staticmethod(choose)):
            result = create(*args, **kwargs)
        made = unwrapped(trainer.optimizer)
        if made is not self.built:
            raise ValueError(
                f"{type(trainer).__name__} has made its own {type(made).__name__} instead of fused_optim's "
                "optimizer. Turn off the setting that chooses it, such as use_galore or use_muon."
            )
        return result

    def _build(self, model: nn.Module, groups: list[Group]) -> Optimizer:
        trainer, options = self._trainer, dict(self._options)
        rates = rates_of(trainer.args, options)
        decayed = set(trainer.get_decay_parameter_names(model))
        exempt = {id(param) for name, param in model.named_parameters() if name not in decayed}
        options["rules"] = _their_groups.rules_for(model, groups, rates, exempt, options)
        if set(map(id, params_of(groups))) != {id(p) for p in model.parameters() if p.requires_grad}:
            options.setdefault("param_groups", groups)  # a subclass trains more than the model, or less

        optimizer = use_in_accelerate(trainer.accelerator, model, **rates, **options)
        if isinstance(optimizer, FusedOptimizer):
            _their_groups.name_their_checkpoints(model, groups, optimizer)
            if type_of(options) != "muon":
                _their_groups.lay_out_as(groups, optimizer)
        self._clipping.serve(optimizer)
        self.built = optimizer
        if self._is_from_config and trainer.args.process_index == 0:
            print(_summary(optimizer, self._options), file=sys.stderr, flush=True)
        return optimizer

    def _resume(self, load: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        from transformers import Trainer

        stock = Trainer._load_optimizer_and_scheduler
        ours = partialmethod(resume, keep_options=self._keep_options, stock=stock)
        if getattr(load, "__func__", None) is stock:
            load = ours.__get__(self._trainer)
        # A subclass's own method still runs, and finds ours through `super()`.
        with _replaced(Trainer, "_load_optimizer_and_scheduler", ours):
            load(*args, **kwargs)


@contextmanager
def _replaced(owner: type, name: str, value: Any) -> Iterator[None]:
    original = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _object(problem: str, is_from_config: bool) -> None:
    """Raises for a config, and warns in a script, whose call says plainly which optimizer is meant."""
    if is_from_config:
        raise ValueError(problem)
    warn(problem)


def _options_of_optim(args: Any, optimizer_type: str, is_from_config: bool) -> Options:
    optim = OptimName(args)
    if problem := optim.contradiction(optimizer_type):
        _object(problem, is_from_config)
        return {}
    if optim.is_paged:
        warn(
            f"optim={optim.name!r} asks for paging, but fused_optim does not page, and keeps the state on "
            "the same device as the weights."
        )
    return optim.options()


def _summary(optimizer: Optimizer, options: Options) -> str:
    counts: dict[str, int] = {}
    for group in filter(lambda group: group["params"], optimizer.param_groups):
        name = algorithm_of(group).NAME if type_of(options) == "muon" else type(optimizer).__name__
        counts[name] = counts.get(name, 0) + len(group["params"])
    rules = " and ".join(f"{count} tensors with {name}" for name, count in counts.items())
    chosen = ", ".join(f"{key}={value}" for key, value in options.items())
    return f"fused_optim trains {rules}. Options: {chosen or 'none'}."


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
        if is_fsdp1(self._accelerator) or deepspeed.is_enabled(self._accelerator):
            return  # only they know the norm of their flat shards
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
