"""This gives one runtime the interface of `torch.optim`: groups, `state` and state dicts."""

from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from . import builder
from .algorithms import selection
from .base import BaseOptimizer, Setting
from .common import derived, torch_private, validate
from .common.param_groups import Group, params_of, restored_on_error
from .distributed.parallelism import Parallelism
from .engine import growth, loading, saving
from .engine.run_state import RunState
from .engine.runtime import Runtime
from .engine.skipped import record_skip
from .groups.adapters import check_pairs, warn_of_shared_lr
from .groups.stray_keys import warn_of_idle_options
from .state import settings
from .state.lazy import LazyState
from .state.metadata import with_builtin_values
from .state.overwritten import warn_of_overwritten
from .tensors.gradients import zero_main_grads
from .types import BackendName, MasterWeights


def _record_skip(optimizer: BaseOptimizer) -> None:
    record_skip(optimizer._runtimes)


class FusedOptimizer(BaseOptimizer):
    """This is the base class of every fused_optim optimizer except `MultiOptimizer`.

    Use it in type annotations and with `isinstance`.

    These options are also attributes that you can set between steps: `max_grad_norm`, `skip_nonfinite`,
    `skip_above`, `skip_above_median`, `track_norms`, `fused_grad_scaler`, `backend` and
    `max_workspace_bytes`. The attributes `master_weights`, `state_dtype`, `state_device` and
    `orthogonalize_fn` are read-only. To change one of those, build a new optimizer and load the state into
    it.

    Examples:
        >>> from torch import nn
        >>> from fused_optim import AdamW, FusedOptimizer
        >>> optimizer = AdamW(nn.Linear(8, 4))
        >>> isinstance(optimizer, FusedOptimizer)
        True
        >>> optimizer.max_grad_norm = 1.0  # clips from the next step on
    """

    backend = Setting[BackendName | None]()
    master_weights = Setting[MasterWeights | None]()
    state_dtype = Setting[torch.dtype | None]()
    state_device = Setting[str | None]()
    _is_adding_routed = False

    @classmethod
    def _from(cls, blueprint: builder.Blueprint) -> Self:
        optimizer = cls.__new__(cls)
        optimizer._build(blueprint)
        return optimizer

    def _build(self, blueprint: builder.Blueprint) -> None:
        plain = {"algorithms": selection.to_plain(blueprint.choices), "defaults": blueprint.defaults}
        plain["parallelism"] = Parallelism.of(blueprint.arguments).to_plain()
        plain["settings"], plain["unset"] = settings.from_arguments(blueprint.arguments)
        self._start(RunState(plain))
        self._is_adding_routed = blueprint.found is not None
        with restored_on_error(blueprint.params) as params:
            super().__init__(params, blueprint.defaults)  # which calls `add_param_group` for each
            if blueprint.muon:
                warn_of_idle_options(self.param_groups, self.defaults)
                check_pairs(self.param_groups)
                warn_of_shared_lr(self.param_groups, self.param_groups)
        del self._is_adding_routed
        if blueprint.found:
            derived.separate(self.param_groups)
            self._runtime.run.set_model_info(blueprint.found.model_info)
            for hook in blueprint.found.hooks:
                self.register_step_pre_hook(hook)
            builder.freeze(blueprint.found.frozen, self)

    def _start(self, run: RunState) -> None:
        self._runtime = Runtime(run)
        self._runtimes = [self._runtime]
        torch_private.call_when_a_scaler_skips(_record_skip)

    def __getstate__(self) -> dict[str, Any]:
        run = self._runtime.run
        self._runtime.reader.catch_up(run.groups)
        return run.to_plain() | {"derived": derived.links_of(run.groups)}

    def __setstate__(self, plain: dict[str, Any]) -> None:
        if "settings" not in plain:
            from ._old_pickles import plain_form

            plain = plain_form(plain)
        self._start(RunState(plain | {"defaults": {}}))
        super().__setstate__({})  # which makes the tables of hooks, and would add a key to the defaults
        self.defaults = plain["defaults"]
        for link in plain.get("derived", ()):
            derived.link(*link)

    def _get_setting(self, name: str) -> Any:
        return self._runtime.run.settings[name]

    def _set_setting(self, name: str, value: Any) -> None:
        if settings.SETTINGS[name].is_fixed:
            way = "load the state into a new optimizer"
            if name.startswith("adamw_"):
                way = f"set {name.removeprefix('adamw_')} in AdamW's param_groups"
            raise AttributeError(f"{name} cannot be set. To change it, {way}.")
        if name == "fused_grad_scaler":  # which `GradScaler` reads before the step does
            value = validate.flag(name, value)
        run = self._runtime.run
        self._runtime.graphs.check_attribute(name, run.settings[name], value)
        run.settings[name] = value
        run.unset.discard(name)

    @property
    def defaults(self) -> Group:
        return self._runtime.run.defaults

    @defaults.setter
    def defaults(self, defaults: Group) -> None:
        self._runtime.run.defaults = defaults

    @property
    def param_groups(self) -> list[Group]:
        """These are the parameter groups, as in torch.

        If the optimizer was built from a model, a parameter that you unfreeze later joins the groups.
        """
        runtime = self._runtime
        # It joins once it has a gradient. That is after a callback that unfreezes it may have added a group
        # for it, and before a loss scaler or a clipper looks for the gradients here.
        if runtime.run.model_info and runtime.run.model_info.left_out and not runtime.graphs.is_captured:
            runtime.admit_unfrozen(with_a_gradient=True)
        runtime.reader.catch_up(runtime.run.groups)
        return runtime.run.groups

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:
        self._runtime.run.set_groups(groups)
        self._runtime.has_all_state = False

    def add_param_group(self, param_group: Group) -> None:
        """Adds a parameter group, as in torch. An invalid group raises an error, and changes nothing.

        If the optimizer was built from a model, the new tensors get their names and algorithms from that
        model. This may split the group into several groups.
        """
        if not isinstance(param_group, dict):
            raise TypeError(f"A parameter group must be a dict, but is {type(param_group).__name__}.")
        self._runtime.graphs.refuse("a new group")
        run, count = self._runtime.run, len(self._runtime.run.groups)
        growth.add_group(run, param_group, is_routed=self._is_adding_routed)
        if run.model_info:  # which it has only once it is built
            warn_of_shared_lr(run.groups[count:], run.groups)
        self._runtime.has_all_state = False

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the gradients.

        A `main_grad`, or a gradient that a CUDA graph reads but does not write, is zeroed in place even with
        `set_to_none=True`.
        """
        with self._runtime.graphs.keeping_inputs(self.param_groups, set_to_none):
            super().zero_grad(set_to_none)
        zero_main_grads(params_of(self.param_groups))

    @property  # type: ignore[override]
    def state(self) -> MutableMapping[Tensor, dict[str, Any]]:
        """This is each parameter's state, as in torch.

        Before the first step, `bool(optimizer.state)` is false. Any other read allocates all of the state.
        """
        runtime = self._runtime
        entries = runtime.run.store.entries
        runtime.run.store.wait()

        def make() -> None:
            if runtime.run.store.entries is entries and not (runtime.has_all_state and entries):
                runtime.make_state()

        # For a false state, `torch.distributed.checkpoint` assigns gradients, which fails on a `grad_dtype`.
        params = () if entries else params_of(runtime.run.groups)
        if not entries and all(p.grad_dtype in (None, p.dtype) for p in params if p.is_leaf):
            return LazyState(entries, make)
        make()
        return entries

    @state.setter
    def state(self, entries: MutableMapping[Tensor, dict[str, Any]]) -> None:
        self._runtime.run.store.entries = entries.entries if isinstance(entries, LazyState) else entries
        self._runtime.has_all_state = False

    @torch_private.never_compiled
    def state_dict(self) -> dict[str, Any]:
        """Returns the state and the groups in torch's format, with an entry for every trainable parameter.

        It raises an error if the result could not be loaded again.
        """
        self._refuse_inside_block("Saving the optimizer")
        return torch_private.run_save_hooks(
            self, lambda: with_builtin_values(saving.state_dict(self._runtime))
        )

    @torch_private.never_compiled
    def consolidate_state_dict(self, to: int = 0) -> None:
        """Gathers sharded state into one rank's host memory, as `ZeroRedundancyOptimizer` does.

        All ranks must call this method together. Until the state next changes, `state_dict()` on the
        receiving rank returns a complete checkpoint, which loads under any sharding. On the other ranks it
        still returns their own shards. If no state is sharded, this method does nothing.

        Args:
            to: The rank that receives the state, counted within the optimizer's process group.
        """
        self._refuse_inside_block("Saving the optimizer")
        saving.consolidate(self._runtime, to)

    def load_state_dict(self, state_dict: dict[str, Any], *, keep_options: bool = False) -> None:
        """Loads a state dict that fused_optim or torch saved.

        The tensors are copied. If the load fails or is interrupted, nothing is changed.

        Args:
            state_dict: The result of an optimizer's `state_dict()`.
            keep_options: If true, only the state is loaded, and you keep your groups and options. By default
                the saved groups' options replace yours, with a warning that names any that you set
                differently. By default, too, each optimizer-wide option that you left unset gets its saved
                value.

        Examples:
            >>> from torch import nn
            >>> from fused_optim import AdamW
            >>> model = nn.Linear(8, 4)
            >>> saved = AdamW(model, lr=0.01).state_dict()
            >>> optimizer = AdamW(model, lr=0.002)
            >>> optimizer.load_state_dict(saved, keep_options=True)
            >>> optimizer.param_groups[0]["lr"]
            0.002
        """
        validate.state_dict(state_dict)
        self._load(state_dict, keep_options)

    @torch_private.never_compiled
    def _load(self, state_dict: dict[str, Any], keep_options: bool, *, may_alias: bool = False) -> None:
        with loading.all_or_nothing(self._runtimes):
            warn_of_overwritten(loading.load(self, self._runtime, state_dict, keep_options, may_alias))
