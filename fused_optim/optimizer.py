"""The `torch.optim` interface that our optimizers share."""

import warnings
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any, ClassVar, TypeVar, overload

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from fused_optim_kernels import BACKEND_NAMES

from .algorithms.base import Algorithm
from .algorithms.muon import MuonAlgorithm
from .algorithms.selection import Choices, options_of
from .common import parse, torch_private, validate
from .common.errors import blaming
from .common.option import Option, read_options
from .common.param_groups import Group, group_label, list_params, params_of
from .distributed.parallelism import Parallelism
from .groups.named_params import StageGroups, as_torch_group
from .planning.cuda_graphs import GraphGuard
from .planning.hyperparameters import OptionReader
from .state import checkpoint
from .state.formats import Entry
from .state.precision import Precision
from .state.store import StateStore
from .step import Engine, GradNorm, LossScale, StepInput, step
from .tensors.gradients import zero_main_grads

Loss = TypeVar("Loss")


class _NothingToMake(dict[Tensor, Entry]):
    """The state of a stage without parameters. A dummy step there would wait for the other stages forever."""

    def __bool__(self) -> bool:
        return True


def _check_limit(name: str, value: Any) -> float:
    return validate.positive(f"{name} (None turns clipping off)", value, finite=False)


class FusedOptimizer(Optimizer):
    """The base of `AdamW` and `Muon`, which add a signature and name their algorithms."""

    _ALGORITHMS: ClassVar[Choices]
    _ATTRIBUTES: ClassVar[tuple[Option, ...]] = (
        Option("max_grad_norm", validate.optional(_check_limit), parse.norm_limit),
        Option("skip_nonfinite", validate.flag, parse.flag),
        Option("fused_grad_scaler", parse=parse.flag),
        Option(
            "backend", partial(validate.choice, choices=(None, *BACKEND_NAMES)), parse.one_of(*BACKEND_NAMES)
        ),
    )

    max_grad_norm: float | None
    skip_nonfinite: bool
    backend: str | None

    def __init__(self, params: ParamsT, defaults: Group, arguments: Mapping[str, Any]):
        """`arguments` are all those of the subclass's constructor."""
        of_ranks = ("process_group", "pipeline_group", "replicas", "use_distributed_optimizer")
        self._parallelism = Parallelism(*(arguments[name] for name in of_ranks))
        self._precision = Precision.read(arguments["master_weights"], arguments["state_dtype"])
        for option in self._ATTRIBUTES:
            setattr(self, option.name, arguments[option.name])
        read_options(self._ATTRIBUTES, arguments)
        self._reset_runtime()
        self._constructing = True
        if isinstance(params, StageGroups) and not params:
            params = [{"params": []}]
        super().__init__(params, {key: validate.as_tuples(value) for key, value in defaults.items()})
        self._constructing = False
        self._check_groups(self.param_groups)

    def _reset_runtime(self) -> None:
        self._constructing = self._state_is_complete = False
        self._group_keys = [option.name for option in options_of(self._ALGORITHMS)]
        self._store = StateStore(self._ALGORITHMS, self._parallelism.state_template, self._precision)
        reader = OptionReader(self._ALGORITHMS, self._ATTRIBUTES, self._fixed_options())
        self._engine = Engine(reader, self._store, self._parallelism, GraphGuard(self._group_keys))

    def _fixed_options(self) -> Group:
        """Those of the whole optimizer that only its constructor sets."""
        return vars(self._precision)

    def _attributes(self) -> dict[str, Any]:
        return {option.name: getattr(self, option.name) for option in self._ATTRIBUTES}

    def __setattr__(self, name: str, value: Any) -> None:
        if "_engine" in vars(self) and any(name == option.name for option in self._ATTRIBUTES):
            self._engine.graphs.check_attribute(name, getattr(self, name), value)
        super().__setattr__(name, value)

    @property
    def master_weights(self) -> str | None:
        """Like `state_dtype`, it is fixed. To change either, load the state into a new optimizer."""
        return self._precision.master_weights

    @property
    def state_dtype(self) -> torch.dtype | None:
        return self._precision.state_dtype

    @property
    def fused_grad_scaler(self) -> bool:
        return torch_private.takes_grad_scale(self)

    @fused_grad_scaler.setter
    def fused_grad_scaler(self, value: bool) -> None:
        torch_private.set_takes_grad_scale(self, validate.flag("fused_grad_scaler", value))

    # The step

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], Loss]) -> Loss: ...
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient, and returns what `closure` returns."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        step([self._step_input()], LossScale.left_on(self))
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in torch. A `main_grad` is always zeroed in place."""
        super().zero_grad(set_to_none)
        zero_main_grads(params_of(self.param_groups))

    def _step_input(self) -> StepInput:
        return self._engine, self.param_groups, self._attributes()

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's gradient norm before clipping: a new 0-d tensor on the device.

        `None` until a step has run with `max_grad_norm`, `skip_nonfinite` or a `DynamicLossScaler`.
        """
        norm = self._engine.norm
        return norm.value() if isinstance(norm, GradNorm) else norm

    @grad_norm.setter
    def grad_norm(self, value: Tensor | None) -> None:
        self._engine.graphs.refuse("a new grad_norm")
        self._engine.norm = value

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped for an Inf or NaN gradient. Reading it waits for the device."""
        return int(self._engine.skipped)

    # Groups

    def _fill_in(self, group: Group) -> None:
        """Sets the options of a new group that `defaults` cannot give."""

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group, as `torch.optim.Optimizer` does. A bad one is refused with nothing changed."""
        if not isinstance(param_group, dict):
            raise TypeError(f"A parameter group must be a dict, but is {type(param_group).__name__}.")
        self._engine.graphs.refuse("a new group")
        existing = self.param_groups
        label = group_label(param_group, len(existing))
        with blaming(label):
            param_group = as_torch_group(param_group, muon=MuonAlgorithm in self._ALGORITHMS)
        group = dict(param_group)
        if "params" not in group:
            raise ValueError(f"{label} has no 'params'.")
        with blaming(label):
            self._fill_in(group)
        group.update({key: validate.as_tuples(group[key]) for key in self._group_keys if key in group})
        checkpoint.stamp([group], skipped_steps=0, state={})

        # torch sees the group alone, since it compares each with all before it in quadratic time.
        self.param_groups = []
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*duplicate parameters")  # refused below, by name
                super().add_param_group(group)
        finally:
            self.param_groups = existing
        if not self._constructing:
            self._check_groups([*existing, group])
        # As in torch, the caller's dict becomes the group.
        param_group.clear()
        param_group.update(group)
        existing.append(param_group)
        self._state_is_complete = False

    def _check_groups(self, groups: list[Group]) -> list[Algorithm]:
        if len({"param_names" in group for group in groups if group["params"]}) > 1:
            raise ValueError("Either all parameter groups must have names, or none.")
        algorithms, _, _ = self._engine.reader.read_groups(groups)
        for param, name, group in list_params(groups):
            if not is_lazy(param):
                with blaming(name):
                    algorithms[group].check(param)
                    if param.requires_grad:
                        self._precision.check(param)
        return algorithms

    # State and checkpoints

    @property  # type: ignore[override]
    def state(self) -> MutableMapping[Tensor, Entry]:
        """As in torch, but never seen empty: `torch.distributed.checkpoint` would run a dummy step."""
        if not (self._state_is_complete and self._store.entries):
            self._complete_state()
        if not self._store.entries and not self._parallelism.is_default:
            return _NothingToMake()
        return self._store.entries

    @state.setter
    def state(self, entries: MutableMapping[Tensor, Entry]) -> None:
        self._store.entries = entries
        self._state_is_complete = False

    def _complete_state(self) -> None:
        self._store.complete(self.param_groups)
        self._state_is_complete = True

    def state_dict(self) -> dict[str, Any]:
        """As in torch, with an entry for every trainable parameter and a format version in each group."""
        self._complete_state()
        checkpoint.stamp(self.param_groups, self.skipped_steps, self._store.entries)
        with self.register_state_dict_post_hook(
            lambda _, saved: checkpoint.export(saved, self.param_groups, self._store), prepend=True
        ):
            return super().state_dict()

    @torch_private.never_compiled
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies in a checkpoint, ours or torch's. One that does not fit is refused with nothing changed."""
        self._prepare_load(state_dict)()

    def _groups_to_load_into(self, state_dict: dict[str, Any]) -> list[Group]:
        return self.param_groups

    def _prepare_load(self, state_dict: dict[str, Any]) -> Callable[[], None]:
        """Checks a checkpoint, and returns the function that loads it."""
        self._engine.graphs.refuse("a loaded checkpoint")
        state_dict = torch_private.run_load_pre_hooks(self, dict(state_dict))
        saved = checkpoint.Checkpoint(state_dict, self._groups_to_load_into(state_dict))
        groups = saved.merge_groups(self._ALGORITHMS)
        algorithms = self._check_groups(groups)
        saved.check_state(algorithms, self._store)

        def load() -> None:
            saved.restore_state(algorithms, self._store)
            self.param_groups = groups
            self._engine.skipped = saved.skipped_steps
            self._state_is_complete = False
            torch_private.run_load_post_hooks(self)

        return load

    def __getstate__(self) -> dict[str, Any]:
        checkpoint.stamp(self.param_groups, self.skipped_steps, self._store.entries)
        return {
            "defaults": self.defaults,
            "param_groups": self.param_groups,
            "state": self._store.entries,
            "grad_norm": self.grad_norm,
            **vars(self._precision),
            **({} if self._parallelism.is_default else {"_parallelism": self._parallelism}),
            **self._attributes(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._parallelism = state.get("_parallelism") or Parallelism()
        state = dict(state)
        self._precision = Precision(state.pop("master_weights", None), state.pop("state_dtype", None))
        self.fused_grad_scaler = state.pop("fused_grad_scaler", False)
        self._reset_runtime()
        self.state, self.grad_norm = state.pop("state"), state.pop("grad_norm", None)
        super().__setstate__(state)
        self._engine.skipped = checkpoint.skipped_steps(self.param_groups)
