"""The `torch.optim` interface that both rules share."""

import math
import warnings
from collections.abc import Callable, Collection, MutableMapping
from typing import Any, ClassVar, TypeVar, overload

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from fused_optim_kernels import BACKEND_NAMES

from .algorithms.base import Rule, Settings
from .collector import Collector, Request
from .common import torch_private, validate
from .common.errors import blaming
from .common.param_groups import Group, group_label, list_params
from .distributed.parallelism import Parallelism
from .groups.named_params import StageGroups, as_torch_group
from .planning.cuda_graphs import GraphGuard
from .planning.hyperparameters import GroupReader
from .state import checkpoint
from .state.precision import Precision
from .state.store import Entry, StateStore
from .step import Measurement, Participant, Scaling, Stepper
from .tensors.gradients import zero_main_grads

Loss = TypeVar("Loss")

DEFAULT_WORKSPACE_BYTES = 2**30


class _NothingToMake(dict[Tensor, Entry]):
    """The state of a stage without parameters. A dummy step there would wait for the other stages forever."""

    def __bool__(self) -> bool:
        return True


class FusedOptimizer(Optimizer):
    """Subclasses say how a group's options become a rule. Everything else is here."""

    _OPTION_KEYS: ClassVar[tuple[str, ...]]  # all that `_parse` reads
    _ATTRIBUTES: ClassVar[tuple[str, ...]] = (
        "max_grad_norm",
        "skip_nonfinite",
        "fused_grad_scaler",
        "backend",
    )

    @staticmethod
    def _parse(group: Group) -> Settings:
        raise NotImplementedError

    @staticmethod
    def _moment_keys(group: Group) -> Collection[str]:
        """The rule's state keys. Unlike `_parse`, this works on a group with a bad option."""
        raise NotImplementedError

    def _fill_in(self, group: Group) -> None:
        """Sets the options of a new group that `defaults` cannot give."""

    @staticmethod
    def _merge_saved(group: Group, saved: Group) -> Group:
        """Returns the options that `group` takes from a checkpoint, which torch may have written."""
        raise NotImplementedError

    def _groups_to_load_into(self, state_dict: dict[str, Any]) -> list[Group]:
        return self.param_groups

    def _workspace_cap(self) -> int:
        return DEFAULT_WORKSPACE_BYTES

    def __init__(
        self,
        params: ParamsT,
        defaults: Group,
        max_grad_norm: float | None,
        skip_nonfinite: bool,
        fused_grad_scaler: bool,
        backend: str | None,
        parallelism: Parallelism,
        precision: Precision,
    ):
        self._parallelism, self._precision = parallelism, precision
        self.fused_grad_scaler = fused_grad_scaler
        self.max_grad_norm = max_grad_norm
        self.skip_nonfinite = skip_nonfinite
        self.backend = backend
        self._check_attributes()
        self._reset_runtime()
        self._constructing = True
        if isinstance(params, StageGroups) and not params:
            params = [{"params": []}]
        super().__init__(params, {key: validate.as_tuples(value) for key, value in defaults.items()})
        self._constructing = False
        self._check_groups(self.param_groups)

    def _reset_runtime(self) -> None:
        self._norm: Measurement | Tensor | None = None
        self._skipped: int | Tensor = 0
        self._constructing = False
        self._reader = GroupReader(
            self._parse, self._OPTION_KEYS, (*self._ATTRIBUTES, *vars(self._precision))
        )
        self._store = StateStore(self._moment_keys, self._parallelism.state_template, self._precision)
        self._state_is_complete = False
        self._graphs = GraphGuard(self._OPTION_KEYS)
        self._collector, self._stepper = Collector(self._parallelism, self._store, self._graphs), Stepper()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._ATTRIBUTES and "_graphs" in vars(self):
            self._graphs.check_attribute(name, getattr(self, name), value)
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
        measures = self.max_grad_norm is not None or bool(self.skip_nonfinite)
        self._record(self._stepper.step([self._participant()], measures, Scaling.left_on(self)))
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in torch. A `main_grad` is always zeroed in place."""
        super().zero_grad(set_to_none)
        zero_main_grads(param for group in self.param_groups for param in group["params"])

    def _participant(self) -> Participant:
        return Participant(self._collector, self.param_groups, self._read)

    def _read(self) -> Request:
        self._check_attributes()
        max_norm = None if self.max_grad_norm is None else float(self.max_grad_norm)
        hyper = self._reader.read(self.param_groups)
        return Request(hyper, self.backend, self._workspace_cap(), max_norm, bool(self.skip_nonfinite))

    @torch_private.never_compiled
    def _record(self, measured: Measurement | None) -> None:
        # A graph's replays and the steps between them must all write to the same tensors.
        if self._graphs.is_captured and isinstance(self._norm, Measurement) and measured:
            self._norm.sum_squares.copy_(measured.sum_squares)
        else:
            self._norm = measured
        if measured and measured.skips:
            skipped = (measured.sum_squares < math.inf).logical_not()
            if isinstance(self._skipped, Tensor) and self._skipped.device == skipped.device:
                self._skipped += skipped
            else:
                with torch.inference_mode(False):
                    self._skipped = skipped.long() + self.skipped_steps

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's gradient norm before clipping, on the device.

        `None` until a step has run with `max_grad_norm`, `skip_nonfinite` or a `DynamicLossScaler`.
        """
        return self._norm.norm() if isinstance(self._norm, Measurement) else self._norm

    @grad_norm.setter
    def grad_norm(self, value: Tensor | None) -> None:
        self._graphs.refuse("a new grad_norm")
        self._norm = value

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped for an Inf or NaN gradient. Reading it waits for the device."""
        return int(self._skipped)

    def _check_attributes(self) -> None:
        if self.max_grad_norm is not None:
            validate.positive("max_grad_norm (None turns clipping off)", self.max_grad_norm, finite=False)
        validate.flag("skip_nonfinite", self.skip_nonfinite)
        validate.choice("backend", self.backend, (None, *BACKEND_NAMES))

    # Groups

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group, as `torch.optim.Optimizer` does. A bad one is refused with nothing changed."""
        if not isinstance(param_group, dict):
            raise TypeError(f"A parameter group must be a dict, but is {type(param_group).__name__}.")
        self._graphs.refuse("a new group")
        existing = self.param_groups
        label = group_label(param_group, len(existing))
        with blaming(label):
            param_group = as_torch_group(param_group, muon="use_muon" in self.defaults)
        group = dict(param_group)
        if "params" not in group:
            raise ValueError(f"{label} has no 'params'.")
        with blaming(label):
            self._fill_in(group)
        group.update({key: validate.as_tuples(group[key]) for key in self._OPTION_KEYS if key in group})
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

    def _check_groups(self, groups: list[Group]) -> list[Rule]:
        if len({"param_names" in group for group in groups if group["params"]}) > 1:
            raise ValueError("Either all parameter groups must have names, or none.")
        rules = self._reader.read(groups).rules
        for param, name, group in list_params(groups):
            if not is_lazy(param):
                with blaming(name):
                    rules[group].check(param)
                    if param.requires_grad:
                        self._precision.check(param)
        return rules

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

    def _prepare_load(self, state_dict: dict[str, Any]) -> Callable[[], None]:
        """Checks a checkpoint, and returns the function that loads it."""
        self._graphs.refuse("a loaded checkpoint")
        state_dict = torch_private.run_load_pre_hooks(self, dict(state_dict))
        saved = checkpoint.Checkpoint(state_dict, self._groups_to_load_into(state_dict))
        groups = saved.merge_groups(self._merge_saved)
        rules = self._check_groups(groups)
        saved.check_state(rules, self._store)

        def load() -> None:
            saved.restore_state(rules, self._store)
            self.param_groups = groups
            self._skipped = saved.skipped_steps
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
            **{name: getattr(self, name) for name in self._ATTRIBUTES},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._parallelism = state.get("_parallelism") or Parallelism()
        state = dict(state)
        self._precision = Precision(state.pop("master_weights", None), state.pop("state_dtype", None))
        self.fused_grad_scaler = state.pop("fused_grad_scaler", False)
        self._reset_runtime()
        self.state, self.grad_norm = state.pop("state"), state.pop("grad_norm", None)
        super().__setstate__(state)
        self._skipped = checkpoint.skipped_steps(self.param_groups)
