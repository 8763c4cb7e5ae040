"""This schedules the learning rate and the weight decay, with Megatron-LM's arguments and formulas."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any, NamedTuple, get_args

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.hooks import RemovableHandle

from .common import parse, validate
from .common.param_groups import Group, error_context, group_label, unwrapped
from .common.schedulers import OWN_SCHEDULERS
from .types import DecayStyle, FinalDecayStyle, IncreaseStyle

FORMAT_VERSION = 1
_LIMITS = frozenset({"max_lr", "min_lr", "start_wd", "end_wd"})  # that a group can have
_FLAGS = {"use_checkpoint_opt_param_scheduler": "_takes_saved", "override_opt_param_scheduler": "_keeps_own"}

# Each falls from 1 to 0 as its argument goes from 0 to 1.
_FALLS: dict[str, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "exponential": lambda done: 2 * 0.5**done - 1,
    "minus_sqrt": lambda done: 1 - math.sqrt(done),
}


@dataclass
class _Curves:
    """These curves give the learning rate and the weight decay after a number of steps."""

    init_lr: Annotated[float, parse.real]
    max_lr: Annotated[float, parse.real]
    min_lr: Annotated[float, parse.real]
    lr_warmup_steps: Annotated[int, parse.integer(least=0)]
    lr_decay_steps: Annotated[int, parse.integer(least=1)]
    lr_decay_style: Annotated[str, parse.one_of(*get_args(DecayStyle))]
    start_wd: Annotated[float, parse.real]
    end_wd: Annotated[float, parse.real]
    wd_incr_steps: Annotated[int | None, parse.optional(parse.integer(least=0))]
    wd_incr_style: Annotated[str, parse.one_of(*get_args(IncreaseStyle))]
    wsd_decay_steps: Annotated[int | None, parse.optional(parse.integer(least=0))]
    lr_wsd_decay_style: Annotated[str | None, parse.one_of(None, *_FALLS)]

    def __post_init__(self) -> None:
        for name, read in _PARSERS.items():
            setattr(self, name, read(name, getattr(self, name)))
        self.lr_wsd_decay_style = self.lr_wsd_decay_style or "exponential"

        for low, high in (("min_lr", "max_lr"), ("init_lr", "max_lr"), ("start_wd", "end_wd")):
            if getattr(self, low) > getattr(self, high):
                raise ValueError(f"{self._show(low)} must not be above {self._show(high)}.")
        if self.lr_warmup_steps >= self.lr_decay_steps:
            raise ValueError(
                f"{self._show('lr_warmup_steps')} must be below {self._show('lr_decay_steps')}, "
                "which includes the warm-up."
            )
        if self.lr_decay_style == "WSD" and not self.wsd_decay_steps:
            raise ValueError(f"WSD needs wsd_decay_steps above 0, but it is {self.wsd_decay_steps}.")
        self._check_constant_decay()
        if self.wd_incr_style != "constant" and not self.wd_incr_steps:
            raise ValueError(f"{self._show('wd_incr_style')} needs wd_incr_steps above 0.")

    def _check_constant_decay(self) -> None:
        if self.wd_incr_style == "constant" and self.start_wd != self.end_wd:
            limits = f"{self._show('start_wd')} and {self._show('end_wd')}"
            raise ValueError(
                f"wd_incr_style='constant' contradicts {limits}. Make them equal, or choose 'linear' or "
                "'cosine'."
            )

    def _show(self, name: str) -> str:
        return f"{name}={getattr(self, name)!r}"

    def of_group(self, group: Mapping[str, Any], lr_mult: float) -> "_Curves":
        """Returns the curves with a group's own limits. Its `max_lr` takes the place of its multiplier."""
        scale = 1.0 if "max_lr" in group else lr_mult
        scaled = {key: getattr(self, key) * scale for key in ("init_lr", "max_lr", "min_lr")}
        own = copy.copy(self)
        vars(own).update(scaled, **{key: parse.real(key, group[key]) for key in _LIMITS if key in group})
        own._check_constant_decay()
        return own

    def lr(self, steps: int) -> float:
        warmup, end, style = self.lr_warmup_steps, self.lr_decay_steps, self.lr_decay_style
        if steps < warmup:
            return self.init_lr + (self.max_lr - self.init_lr) * steps / warmup
        if style == "constant" or steps == warmup:
            return self.max_lr
        if steps > end:
            return self.min_lr
        if style == "inverse-square-root":
            return max(self.min_lr, self.max_lr * math.sqrt(max(warmup, 1) / steps))
        length = end - warmup
        if style == "WSD":
            assert self.wsd_decay_steps
            assert self.lr_wsd_decay_style
            length, style = self.wsd_decay_steps, self.lr_wsd_decay_style
            if steps <= end - length:
                return self.max_lr
        return self.min_lr + _FALLS[style](1 - (end - steps) / length) * (self.max_lr - self.min_lr)

    def weight_decay(self, steps: int) -> float:
        if self.wd_incr_style == "constant" or not self.wd_incr_steps or steps >= self.wd_incr_steps:
            return self.end_wd
        risen = _FALLS[self.wd_incr_style](1 - steps / self.wd_incr_steps)
        return self.start_wd + risen * (self.end_wd - self.start_wd)


_PARSERS = {name: hint.__metadata__[0] for name, hint in _Curves.__annotations__.items()}


class OptimizerParamScheduler(LRScheduler):
    """This is a scheduler for both the learning rate and the weight decay, with Megatron-LM's interface.

    It sets each group's `lr` and `weight_decay` to the scheduled value times the group's `lr_mult` or
    `wd_mult`. If a group has no such multiplier, the scheduler computes one from the ratio of the group's
    value to the optimizer's. A group with a scaled learning rate, or without weight decay, therefore stays
    that way. A group's own `max_lr`, `min_lr`, `start_wd` and `end_wd` override the schedule's. The arguments
    are also available as attributes.

    Args:
        optimizer: A torch optimizer, or the result of a `get_megatron_optimizer`. In that, a multiplier that
            a group does not set is 1.
        init_lr: The learning rate at the start of the warm-up.
        max_lr: The learning rate at the end of the warm-up.
        min_lr: The learning rate at the end of the decay.
        lr_warmup_steps: The length of the linear warm-up.
        lr_decay_steps: The step at which the learning rate reaches `min_lr`. The count includes the warm-up.
        lr_decay_style: `"constant"`, `"linear"`, `"cosine"`, `"inverse-square-root"` or `"WSD"` (warm-up,
            stable, decay).
        start_wd: The weight decay at the first step.
        end_wd: The weight decay from step `wd_incr_steps` on.
        wd_incr_steps: The number of steps over which the weight decay goes from `start_wd` to `end_wd`. It
            can be `None` if `wd_incr_style` is `"constant"`.
        wd_incr_style: `"constant"`, `"linear"` or `"cosine"`.
        use_checkpoint_opt_param_scheduler: If true, loading a checkpoint replaces this schedule with the
            saved one. It is true by default only for the result of a `get_megatron_optimizer`.
        override_opt_param_scheduler: If true, loading a checkpoint keeps this schedule. If neither option is
            true, the two schedules must match.
        wsd_decay_steps: The length of the final decay of the `"WSD"` style.
        lr_wsd_decay_style: The shape of that final decay: `"exponential"` (the default), `"linear"`,
            `"cosine"` or `"minus_sqrt"`.

    Examples:
        >>> from torch import nn
        >>> from fused_optim import AdamW, OptimizerParamScheduler
        >>> optimizer = AdamW(nn.Linear(8, 4), lr=0.01, weight_decay=0.1)
        >>> scheduler = OptimizerParamScheduler(
        ...     optimizer, init_lr=0.0, max_lr=0.01, min_lr=0.001,
        ...     lr_warmup_steps=10, lr_decay_steps=100, lr_decay_style="cosine",
        ...     start_wd=0.1, end_wd=0.1, wd_incr_steps=100, wd_incr_style="constant",
        ... )
        >>> scheduler.step(5)  # halfway through the warm-up
        >>> optimizer.param_groups[0]["lr"]
        0.005
    """

    _rewrite: RemovableHandle | None = None

    def __init__(
        self,
        optimizer: Any,
        init_lr: float,
        max_lr: float,
        min_lr: float,
        lr_warmup_steps: int,
        lr_decay_steps: int,
        lr_decay_style: DecayStyle,
        start_wd: float,
        end_wd: float,
        wd_incr_steps: int | None,
        wd_incr_style: IncreaseStyle,
        use_checkpoint_opt_param_scheduler: bool | None = None,
        override_opt_param_scheduler: bool = False,
        wsd_decay_steps: int | None = None,
        lr_wsd_decay_style: FinalDecayStyle | None = None,
    ):
        flag = parse.optional(parse.flag)
        if not hasattr(optimizer, "param_groups"):
            raise TypeError(f"optimizer must be an Optimizer, but is {type(optimizer).__name__}.")
        lr = init_lr, max_lr, min_lr, lr_warmup_steps, lr_decay_steps, lr_decay_style
        decay = start_wd, end_wd, wd_incr_steps, wd_incr_style
        self._curves = curves = _Curves(*lr, *decay, wsd_decay_steps, lr_wsd_decay_style)
        self._takes_saved = flag("use_checkpoint_opt_param_scheduler", use_checkpoint_opt_param_scheduler)
        self._keeps_own = flag("override_opt_param_scheduler", override_opt_param_scheduler)
        if self._takes_saved and self._keeps_own:
            raise ValueError(
                "use_checkpoint_opt_param_scheduler contradicts override_opt_param_scheduler. Set at most "
                "one of them to True."
            )
        self._lr = _GroupFactors.of(optimizer, "lr", "lr_mult", [curves.max_lr])
        self._decay = _GroupFactors.of(optimizer, "weight_decay", "wd_mult", [curves.end_wd, curves.start_wd])
        self._own_values(optimizer.param_groups, 0)  # a bad one is refused before any group is written
        OWN_SCHEDULERS.add(self)
        if isinstance(optimizer, Optimizer):
            super().__init__(optimizer)
            return
        self._takes_saved = not self._keeps_own if self._takes_saved is None else self._takes_saved
        self.optimizer, self.last_epoch = optimizer, 0
        self._write(0)

    def __getattr__(self, name: str) -> Any:
        if name in _PARSERS:
            return getattr(self._curves, name)
        if name in _FLAGS:
            return bool(getattr(self, _FLAGS[name]))
        raise AttributeError(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _PARSERS:
            self._curves = replace(self._curves, **{name: value})
        elif name in _FLAGS:
            super().__setattr__(_FLAGS[name], parse.optional(parse.flag)(name, value))
        else:
            super().__setattr__(name, value)

    @property
    def num_steps(self) -> int:
        """This is the sum of all increments so far. After you set it, call `step(0)` to update the groups."""
        return self.last_epoch

    @num_steps.setter
    def num_steps(self, value: int) -> None:
        self.last_epoch = parse.integer(least=0)("num_steps", value)

    def step(self, increment: int = 1) -> None:  # type: ignore[override]
        """Advances the schedule by `increment`, and updates each group's learning rate and weight decay.

        `increment` can count samples or tokens, if the schedule's lengths use the same unit.
        """
        steps = self.last_epoch + parse.integer(least=0)("increment", increment)
        self._write(steps)
        self.last_epoch = steps
        self._stop_rewriting()

    def get_lr(self, param_group: Group | None = None) -> Any:
        """Returns the learning rate of `param_group`, or by default a list for all groups, as in torch."""
        if param_group is None:
            return list(map(self.get_lr, self.optimizer.param_groups))
        if (multiplier := self._lr.peek(param_group)) is None and "max_lr" not in param_group:
            return float(param_group["lr"])
        return self._curves.of_group(param_group, multiplier or 0.0).lr(max(self.last_epoch, 0))

    def get_wd(self, param_group: Group | None = None) -> float:
        """Returns the scheduled weight decay, before it is multiplied by a group's `wd_mult`."""
        return self._curves.of_group(param_group or {}, 1.0).weight_decay(max(self.last_epoch, 0))

    def get_last_lr(self) -> list[float | Tensor]:
        lrs = [group["lr"] for group in self.optimizer.param_groups]
        return [lr.clone() if isinstance(lr, Tensor) else lr for lr in lrs]

    def _own_values(self, groups: Sequence[Group], steps: int) -> tuple[dict[int, float], dict[int, float]]:
        """Returns the lrs and the decays of the groups that have limits of their own, by the group's id."""
        lrs, decays = {}, {}
        for index, group in enumerate(groups):
            for key in ("lr_mult", "wd_mult"):
                multiplier = group.get(key)
                if multiplier is not None and not (type(multiplier) is float and 0 <= multiplier < math.inf):
                    with error_context(group_label(group, index)):
                        validate.scalar(key, multiplier)
            if not group.keys().isdisjoint(_LIMITS):
                lr_mult, wd_mult = self._lr.peek(group), self._decay.peek(group)
                with error_context(group_label(group, index)):
                    curves = self._curves.of_group(group, lr_mult or 0.0)
                if lr_mult is not None or "max_lr" in group:
                    lrs[id(group)] = curves.lr(steps)
                if wd_mult is not None:
                    decays[id(group)] = curves.weight_decay(steps) * wd_mult
        return lrs, decays

    def _write(self, steps: int) -> None:
        """Sets the groups' values for this step. A bad group raises before any is written."""
        groups = self.optimizer.param_groups
        lrs, decays = self._own_values(groups, steps)
        self._lr.write(self._curves.lr(steps), groups, lrs)
        self._decay.write(self._curves.weight_decay(steps), groups, decays)

    def state_dict(self) -> dict[str, Any]:
        """Returns the scheduler's state as numbers and strings. It does not depend on the groups."""
        # Under SequentialLR or ChainedScheduler, another scheduler may have set the lr since.
        pairs = zip(self.get_lr(), self.get_last_lr())
        sets_lr = self.last_epoch >= 0 and all(math.isclose(ours, now, rel_tol=1e-6) for ours, now in pairs)
        progress = {"num_steps": self.last_epoch, "sets_lr": sets_lr}
        return {"format_version": FORMAT_VERSION, **progress, **asdict(self._curves)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads a state dict from this class or from Megatron's. If it raises, nothing is changed."""
        validate.state_dict(state_dict)
        if (version := state_dict.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise ValueError(
                f"The scheduler's checkpoint has format version {version!r}, but this fused_optim reads "
                f"version {FORMAT_VERSION}. Upgrade fused_optim."
            )
        if "num_steps" not in state_dict:
            raise ValueError("This is not an OptimizerParamScheduler's state dict: it has no num_steps.")
        with error_context("The scheduler's checkpoint"):
            steps = parse.integer(least=-1)("num_steps", state_dict["num_steps"])
            before = curves = self._curves
            if not self._keeps_own:
                fields = {key: state_dict[key] for key in _PARSERS if key in state_dict}
                saved = replace(self._curves, **fields)
                curves = saved if self._takes_saved else self._matching(saved)
        self._curves, sets_lr = curves, state_dict.get("sets_lr", True)
        try:
            if sets_lr:
                self._write(steps)
        except ValueError:  # a group's own limits do not fit the saved schedule
            self._curves = before
            raise
        self.last_epoch = steps
        self._stop_rewriting()
        # The optimizer's checkpoint, if it comes second, has the old schedule's lr.
        if sets_lr and self._keeps_own and isinstance(self.optimizer, Optimizer):
            inner = unwrapped(self.optimizer)
            self._rewrite = inner.register_load_state_dict_post_hook(lambda _: self._write(self.last_epoch))

    def _stop_rewriting(self) -> None:
        if self._rewrite:
            self._rewrite.remove()
            del self._rewrite

    def __getstate__(self) -> dict[str, Any]:
        plain = {"_curves": asdict(self._curves), "_lr": tuple(self._lr), "_decay": tuple(self._decay)}
        return {key: value for key, value in vars(self).items() if key != "_rewrite"} | plain

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _curves=_Curves(**state["_curves"]))
        self._lr, self._decay = _GroupFactors(*state["_lr"]), _GroupFactors(*state["_decay"])
        OWN_SCHEDULERS.add(self)

    def _matching(self, saved: _Curves) -> _Curves:
        for name, value in asdict(saved).items():
            if value != (own := getattr(self._curves, name)):
                raise ValueError(
                    f"{name} is {value!r}, but this scheduler's is {own!r}. Build the scheduler with "
                    "use_checkpoint_opt_param_scheduler=True to use the checkpoint's schedule, or "
                    "override_opt_param_scheduler=True to keep this one."
                )
        return saved


class _GroupFactors(NamedTuple):
    """This reads and writes one option's multipliers. They stand in the groups, so checkpoints save them."""

    option: str
    key: str
    unit: float  # the value that stands for a multiplier of 1
    is_foreign: bool  # the optimizer is not of torch's kind, and its groups' values say nothing

    @classmethod
    def of(cls, optimizer: Any, option: str, key: str, peaks: Sequence[float]) -> "_GroupFactors":
        own = cls(option, key, peaks[0], is_foreign=not isinstance(optimizer, Optimizer))
        return own if own.is_foreign else own._replace(unit=own._find_unit(optimizer, peaks))

    def _has_own_peak(self, group: Group) -> bool:
        return ("max_lr" if self.option == "lr" else "end_wd") in group

    def _value(self, group: Group) -> float:
        """Returns the group's value as it was before any scheduler."""
        return float(group.get(f"initial_{self.option}") or group.get(self.option) or 0.0)

    def _find_unit(self, optimizer: Optimizer, peaks: Sequence[float]) -> float:
        """Returns the value that stands for a multiplier of 1. No group may have the constructor's."""
        default = float(optimizer.defaults.get(self.option, 0.0))
        groups = enumerate(optimizer.param_groups)
        lacking = {i: group for i, group in groups if self.key not in group and not self._has_own_peak(group)}
        values = set(map(self._value, lacking.values())) - {0.0}
        if not values or (default and (default == peaks[0] or len(lacking) < len(optimizer.param_groups))):
            return default
        for unit in (default, *peaks):
            if any(math.isclose(unit, value, rel_tol=1e-6) for value in values):  # a tensor may be float32
                return unit
        if len(values) > 1:
            index, group = next(iter(lacking.items()))
            raise ValueError(
                f"{group_label(group, index)}: no group has the optimizer's {self.option} ({default}) or the "
                f"schedule's ({peaks[0]}), so this group's multiplier cannot be inferred. Build the "
                f"optimizer with {self.option}={peaks[0]}, or give each group its {self.key}."
            )
        return values.pop()

    def peek(self, group: Group) -> float | None:
        """Returns a group's multiplier, or `None` if its value must be left alone."""
        multiplier: float | None = group.get(self.key, 1.0)
        if self.key in group or self.is_foreign or self._has_own_peak(group) or self.option not in group:
            return multiplier
        value = self._value(group)
        is_plain = math.isclose(value, self.unit, rel_tol=1e-6)
        return 1.0 if is_plain else value / self.unit if self.unit else None

    def write(self, value: float, groups: Sequence[Group], own: Mapping[int, float]) -> None:
        """Sets each group's value. `own` has some groups' whole values, by their ids."""
        option, key = self.option, self.key
        filled: dict[int, tuple[float, float | None]] = {}
        for group in groups:
            if key not in group:
                group[key] = self.peek(group)
            held, multiplier = group.get(option), group[key]
            scaled = float(group[option]) if multiplier is None else value * multiplier
            if own and id(group) in own:
                scaled, multiplier = own[id(group)], id(group)  # so that it parts from a shared tensor
            if type(held) is float or not isinstance(held, Tensor):  # the first test is far quicker
                group[option] = scaled
            elif filled.setdefault(id(held), (scaled, multiplier)) == (scaled, multiplier):
                held.fill_(scaled)  # in place, as torch does, for compiled code that holds it
            else:  # groups share the constructor's tensor. They part at once, before a graph can hold it.
                group[option] = held.clone().fill_(scaled)
