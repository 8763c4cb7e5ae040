"""The `torch.optim` interface that our optimizers share."""

import itertools
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from functools import partial
from typing import Any, ClassVar, TypeVar, overload

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from fused_optim_kernels import BACKEND_NAMES

from .algorithms.base import Algorithm
from .algorithms.matrix import MatrixAlgorithm
from .algorithms.selection import Choices, algorithm_of, options_of
from .algorithms.transforms import UserTransform
from .backward import Buckets, StepsInBackward
from .common import parse, torch_private, validate
from .common.errors import error_context
from .common.option import Option, read_options
from .common.param_groups import Group, group_label, param_name, params_of
from .common.schedulers import resize_schedulers
from .distributed import whole_state
from .distributed.parallelism import Parallelism
from .group_list import GroupList
from .groups.late import LateParams
from .groups.named_params import StageGroups
from .loading import Loading, load_together
from .monitoring import Monitoring, Source, spikes
from .monitoring.record import GradNorm
from .monitoring.skips import SkipCounter
from .planning.cuda_graphs import GraphGuard
from .planning.hyperparameters import OptionReader
from .state import checkpoint, saved_options
from .state.formats import Entry
from .state.metadata import read_metadata
from .state.overwritten import warn_of_overwritten
from .state.precision import Precision
from .state.saved_options import ATTRIBUTE_DEFAULTS
from .state.store import StateStore
from .state.unmade import UnmadeState
from .state.unread import UnreadState
from .step import Engine, LossScale, StepInput, step
from .tensors import dtensor
from .tensors.gradients import zero_main_grads
from .weights import Holder, WeightEdits

Loss = TypeVar("Loss")


def _check_limit(name: str, value: Any) -> float:
    return validate.positive(f"{name} (None turns clipping off)", value, finite=False)


def _check_threshold(name: str, value: Any) -> float:
    return validate.positive(f"{name} (None turns it off)", value, finite=False)


def _check_factor(name: str, value: Any) -> float:
    if not validate.real(name, value) > 1:
        raise ValueError(f"{name} multiplies the usual norm, so it must be above 1, but is {value}.")
    return float(value)


class FusedOptimizer(Optimizer, Monitoring, StepsInBackward, WeightEdits, Loading):
    """The base of `AdamW` and `Muon`, which add a signature and name their algorithms."""

    _ALGORITHMS: ClassVar[Choices]
    _ATTRIBUTES: ClassVar[tuple[Option, ...]] = (
        Option("max_grad_norm", validate.optional(_check_limit), parse.norm_limit),
        Option("skip_nonfinite", validate.optional(validate.flag), parse.flag),
        Option("skip_above", validate.optional(_check_threshold), parse.norm_limit),
        Option("skip_above_median", validate.optional(_check_factor), parse.norm_limit),
        Option("track_norms", validate.flag, parse.flag),
        Option("fused_grad_scaler", parse=parse.flag),
        Option(
            "backend", partial(validate.choice, choices=(None, *BACKEND_NAMES)), parse.one_of(*BACKEND_NAMES)
        ),
    )

    max_grad_norm: float | None
    skip_nonfinite: bool | None
    backend: str | None
    # A release's pickle lacks these.
    skip_above: float | None = None
    skip_above_median: float | None = None
    track_norms: bool = False

    def __init__(self, params: ParamsT, defaults: Group, arguments: Mapping[str, Any]):
        """`arguments` are all those of the subclass's constructor."""
        self._parallelism = Parallelism(**{name: arguments[name] for name in Parallelism.ARGUMENTS})
        precision = Precision.read(arguments["master_weights"], arguments["state_dtype"])
        self._unset = {name for name in saved_options.NAMES if arguments.get(name, True) is None}
        for option in self._ATTRIBUTES:
            given = arguments[option.name]
            super().__setattr__(option.name, ATTRIBUTE_DEFAULTS.get(option.name) if given is None else given)
        read_options(self._ATTRIBUTES, self._attributes())
        self._reset_runtime(precision)
        if isinstance(params, StageGroups) and not params:
            params = [{"params": []}]
        super().__init__(params, {key: validate.as_tuples(value) for key, value in defaults.items()})

    def _reset_runtime(self, precision: Precision) -> None:
        self._is_under_accelerate = self._is_being_prepared = False
        self._consolidated = None
        self._state_is_complete = False
        self._exported = None
        self._after_load = []
        self._list = GroupList(self._ALGORITHMS)
        self._store = StateStore(
            self._ALGORITHMS, self._parallelism.state_template, self._list.is_undecayed, precision
        )
        reader = OptionReader(self._ALGORITHMS, self._ATTRIBUTES, self._fixed_options())
        graphs = GraphGuard([option.name for option in options_of(self._ALGORITHMS)])
        self._engine = Engine(reader, self._store, self._parallelism, graphs)
        self._buckets: Buckets | None = None
        self._holder = Holder(self._list, self._store, self._parallelism)

    def _fixed_options(self) -> Group:
        """Those of the whole optimizer that only its constructor sets."""
        return vars(self._store.precision)

    def _attributes(self) -> dict[str, Any]:
        return {option.name: getattr(self, option.name) for option in self._ATTRIBUTES}

    def __setattr__(self, name: str, value: Any) -> None:
        if "_engine" in vars(self) and any(name == option.name for option in self._ATTRIBUTES):
            self._engine.graphs.check_attribute(name, getattr(self, name), value)
            self._unset = self._unset - {name}
        super().__setattr__(name, value)

    def _saved_options(self) -> dict[str, Any]:
        function = self._fixed_options().get(saved_options.FUNCTION)
        name = None if function is None else UserTransform.of(function).name
        return saved_options.as_saved(
            read_options(self._ATTRIBUTES, self._attributes()), self._store.precision, name
        )

    def _restore_options(self, saved: Mapping[str, Any]) -> None:
        """Gives each option that the user has not set its saved value, or else its default."""
        if saved.get(saved_options.FUNCTION) and self._fixed_options().get(saved_options.FUNCTION) is None:
            raise ValueError(
                f"The checkpoint's run had orthogonalize_fn={saved[saved_options.FUNCTION]}, which cannot be "
                "saved. Pass it to the constructor, or load with keep_options=True to go on without it."
            )
        restored = {name: saved.get(name, ATTRIBUTE_DEFAULTS.get(name)) for name in self._unset}
        with error_context("The checkpoint's options"):
            fixed = {name: restored.pop(name, value) for name, value in vars(self._store.precision).items()}
            precision = Precision.read(**fixed)
            read_options(self._ATTRIBUTES, self._attributes() | restored)
        for name, value in restored.items():
            super().__setattr__(name, value)
        if precision != self._store.precision:  # a plan knows which tensors each entry has
            self._store.precision, self._buckets = precision, None
            self._engine.planner.forget()

    @property
    def master_weights(self) -> str | None:
        """Like `state_dtype`, it cannot be set. To change either, load the state into a new optimizer."""
        return self._store.precision.master_weights

    @property
    def state_dtype(self) -> torch.dtype | None:
        return self._store.precision.state_dtype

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

    @torch_private.never_compiled
    def _step_input(self) -> StepInput:
        self._refuse_inside_block("A step")
        self._store.reload()
        self._holder.scalings.clear()
        self._consolidated = None
        groups = self._settled_groups()
        while self._after_load:
            self._after_load.pop()(groups)
        return self._engine, groups, self._attributes()

    def _steppers(self, feature: str) -> list["FusedOptimizer"]:
        return [self]

    @property
    def grad_norm(self) -> Tensor | None:
        """The norm of all the last step's gradients, before clipping: a new 0-d tensor on the device.

        `None` unless that step measured it: for clipping, for a threshold, for `skip_nonfinite=True` or for a
        `DynamicLossScaler`.
        """
        norm = self._engine.norm
        return norm.value() if isinstance(norm, GradNorm) else norm

    @grad_norm.setter
    def grad_norm(self, value: Tensor | None) -> None:
        self._engine.graphs.refuse("a new grad_norm")
        self._engine.norm = value

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped, wholly or in part, for a spike or for a gradient that was not finite.

        Reading it waits for the device. A step that measures no norm counts only on the ranks that met it.
        """
        return self._engine.skips.total()

    def _sources(self, reader: str) -> list[Source]:
        return [Source(self._engine.last, self._list.groups, self._store)]

    # Groups

    def _fill_in(self, group: Group) -> None:
        """Sets the options of a new group that `defaults` cannot give."""
        whole = self.defaults | group
        if algorithm_of(whole, self._ALGORITHMS).without_decay(whole):
            group.setdefault("weight_decay", 0.0)

    @property
    def param_groups(self) -> list[Group]:
        """As in torch. If it was built from a model, a parameter that is unfrozen later joins them."""
        # Not at once: a callback that unfreezes a layer may be about to add a group for it. But before the
        # step: a loss scaler and a clipper find the gradients here.
        if self._list.late and self._list.late.places and not self._engine.graphs.is_captured:
            self._admit_thawed(with_a_gradient=True)
        return self._list.groups

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:
        self._list.replace(groups)
        self._state_is_complete = False

    def _adopt(self, late: LateParams, hooks: Iterable[Callable[..., None]] = ()) -> None:
        """Takes what grouping a model has found."""
        self._list.late = late
        for hook in hooks:
            self.register_step_pre_hook(hook)

    def _settled_groups(self) -> list[Group]:
        """As a step takes them."""
        self._admit_thawed(with_a_gradient=False)
        self._list.follow_leaders()
        return self._list.groups

    @torch_private.never_compiled
    def _admit_thawed(self, *, with_a_gradient: bool) -> None:
        late, groups = self._list.late, self._list.groups
        if late and (names := late.thawed(groups, with_a_gradient=with_a_gradient)):
            self._engine.graphs.refuse(f"the unfrozen {names[0]}")
            count = len(groups)
            self._admit(names)
            resize_schedulers(groups, count)

    def _admit(self, names: Sequence[str]) -> None:
        self._list.admit(names, self.defaults, self._fill_in, self._check_group)
        self._state_is_complete = False

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group, as in torch. A bad one is refused with nothing changed.

        If the optimizer was built from a model, a group of tensors is named and routed, which may divide it.
        """
        if not isinstance(param_group, dict):
            raise TypeError(f"A parameter group must be a dict, but is {type(param_group).__name__}.")
        self._engine.graphs.refuse("a new group")
        self._list.add(param_group, self.defaults, self._fill_in, self._check_group)
        self._state_is_complete = False

    def _check_group(self, group: Group, index: int) -> Algorithm:
        with error_context(group_label(group, index)):
            validate.scalar("lr", group.get("lr"))
            algorithm, _ = self._engine.reader.read_group(group)
        for place, param in enumerate(group["params"]):
            if not is_lazy(param):
                with error_context(param_name(group, index, place)):
                    is_matrix = isinstance(algorithm, MatrixAlgorithm) or algorithm.stacked_view
                    algorithm.check(
                        param, self._parallelism.whole_shape(param) if is_matrix else tuple(param.shape)
                    )
                    if param.requires_grad:
                        self._store.precision.check(param)
        return algorithm

    # State and checkpoints

    @property  # type: ignore[override]
    def state(self) -> MutableMapping[Tensor, Entry]:
        """As in torch, but reading it makes all of it. Before that it is false, and asking makes nothing."""
        entries = self._store.entries

        def make() -> None:
            if self._store.entries is entries and not (self._state_is_complete and entries):
                self._complete_state()

        if not entries:
            return UnmadeState(entries, make)
        make()
        return entries

    @state.setter
    def state(self, entries: MutableMapping[Tensor, Entry]) -> None:
        self._store.entries = entries.entries if isinstance(entries, UnmadeState) else entries
        self._state_is_complete = False

    @torch_private.never_compiled
    def offload(self) -> None:
        """Moves the state, masters and averages to pinned host memory, and frees the scratch memory.

        Saving and loading leave them there. A step brings them back first, as `reload` does. If either call
        fails, nothing has moved. Both wait for the device, and neither is a collective.
        """
        self._refuse_inside_block("offload()")
        self._engine.graphs.refuse("an offload")
        self._engine.leave_devices()
        if self._buckets:
            self._buckets.leave_devices()
        self._store.offload()

    @torch_private.never_compiled
    def reload(self) -> None:
        """Moves back what `offload` has moved, if anything."""
        self._store.reload()

    def _complete_state(self) -> None:
        self._admit_thawed(with_a_gradient=False)
        self._store.complete(self._list.groups)
        self._state_is_complete = True

    def _holders(self) -> list[Holder]:
        return [self._holder]

    def state_dict(self) -> dict[str, Any]:
        """As in torch, with an entry for every trainable parameter. One that would not load is refused."""
        self._refuse_inside_block("Saving the optimizer")
        self._check_that_accelerate_saves_all()
        self._settled_groups()
        is_being_prepared, self._is_being_prepared = self._is_being_prepared, False
        if is_being_prepared and not self._store.entries:
            return torch_private.run_save_hooks(self, self._state_dict_without_state)
        self._complete_state()
        with self.register_state_dict_post_hook(self._export, prepend=True):
            return super().state_dict()

    def _packed(self) -> dict[str, Any]:
        """Returns the state dict of the state that exists, without running any hook."""
        places, entries = itertools.count(), self._store.entries
        groups = [group | {"params": [next(places) for _ in group["params"]]} for group in self._list.groups]
        state = {place: entries[p] for place, p in enumerate(params_of(self._list.groups)) if p in entries}
        self._export(self, packed := {"state": state, "param_groups": groups})
        return packed

    def _state_dict_without_state(self) -> dict[str, Any]:
        return self._packed() | {"state": UnreadState(lambda: self.state_dict()["state"])}

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate asks this just before it wraps an optimizer, which has no other way to hear of that."""
        self._is_under_accelerate = self._is_being_prepared = True
        return False

    def _check_that_accelerate_saves_all(self) -> None:
        if self._is_under_accelerate and self._parallelism.divides_state and self._consolidated is None:
            raise RuntimeError(
                "use_distributed_optimizer shards the state, but Accelerate and Trainer save only rank 0's. "
                "Turn it off, or use FSDP2. Or prepare the optimizer with device_placement=False, and call "
                "its consolidate_state_dict() on every rank before each save."
            )

    @torch_private.never_compiled
    def consolidate_state_dict(self, to: int = 0) -> None:
        """Gathers sharded state on one rank's host, as torch's `ZeroRedundancyOptimizer` does. A collective.

        Until the next step or load, `state_dict()` on that rank is a whole checkpoint, which loads under any
        layout. The other ranks still get their own shards. If no state is sharded, it does nothing.

        Args:
            to: That rank, counted within the optimizer's process group.
        """
        self._refuse_inside_block("Saving the optimizer")
        params = params_of(self._settled_groups())
        stage, _ = self._parallelism.find_ranks(params, measures=False)
        if stage is None or not (self._parallelism.divides_state or any(map(dtensor.is_dtensor, params))):
            return
        to = validate.integer("to", to, least=0, below=stage.size)
        self._complete_state()
        self._consolidated = None
        saved = self._packed()
        devices = {index: dtensor.local(param).device for index, param in enumerate(params)}
        whole = whole_state.consolidated(saved["state"], devices, keeps=stage.rank == to)
        self._consolidated = whole if stage.rank == to else {}

    def _export(self, _: Optimizer, state_dict: dict[str, Any]) -> None:
        groups, rng_counter = self._list.groups, self._store.rng_counter
        totals = {
            "skipped_steps": self.skipped_steps,
            "recent_norms": spikes.saved_norms(self._engine.recent_norms),
            "clock": None if rng_counter is None else int(rng_counter),
            "late": len(self._list.joined(groups)),
            "options": self._saved_options(),
        }
        algorithms, _values, _tensors = self._engine.reader.read_groups(groups)
        checkpoint.export(state_dict, groups, algorithms, self._store, totals)
        self._exported = state_dict["param_groups"]
        for place, entry in (self._consolidated or {}).items():
            state_dict["state"][place] = dict(entry)

    @torch_private.never_compiled
    def load_state_dict(self, state_dict: dict[str, Any], *, keep_options: bool = False) -> None:
        """Copies in a checkpoint, ours or torch's. If that fails or is interrupted, nothing is changed.

        Args:
            keep_options: Takes the state alone, and keeps this optimizer's groups and options. Otherwise the
                saved groups' options replace ours, with a warning that names any that were set differently,
                and the checkpoint supplies each option of the whole optimizer that was left unset.
        """
        load_together([self], lambda: warn_of_overwritten(self._load(state_dict, keep_options)))

    def __getstate__(self) -> dict[str, Any]:
        rng_counter = self._store.rng_counter
        return {
            "defaults": self.defaults,
            "param_groups": self._list.groups,
            "state": self._store.entries,
            "grad_norm": self.grad_norm,
            "skipped_steps": self.skipped_steps,
            "clock": None if rng_counter is None else rng_counter.clone(),
            "recent_norms": spikes.saved_norms(self._engine.recent_norms),
            "provisional": self._store.provisional,
            "late": self._list.late,
            "homes": self._store.homes,
            "_unset": self._unset,
            **vars(self._store.precision),
            **({} if self._parallelism.is_default else {"_parallelism": self._parallelism}),
            **self._attributes(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._parallelism = state.get("_parallelism") or Parallelism()
        state = dict(state)
        if "_unset" not in state:  # a release's pickle, in which skip_nonfinite=False was the default
            state["skip_nonfinite"] = state["skip_nonfinite"] or None
            known = [name for name in saved_options.NAMES if name in state or name != "max_workspace_bytes"]
            state["_unset"] = {n for n in known if state.get(n) in (None, ATTRIBUTE_DEFAULTS.get(n))}
        precision = Precision(state.pop("master_weights", None), state.pop("state_dtype", None))
        self.fused_grad_scaler = state.pop("fused_grad_scaler", False)
        self._reset_runtime(precision)
        self._list.late, self.param_groups = state.pop("late", None), state.pop("param_groups")
        self.state, self.grad_norm = state.pop("state"), state.pop("grad_norm", None)
        self._store.rng_counter, self._store.provisional = (
            state.pop("clock", None),
            state.pop("provisional", {}),
        )
        self._store.homes = state.pop("homes", None)
        # A release's pickles have the count in their groups.
        in_groups = max((read_metadata(group).skipped_steps for group in self._list.groups), default=0)
        self._engine.skips = SkipCounter(state.pop("skipped_steps", in_groups))
        self._engine.recent_norms = spikes.recent_norms(state.pop("recent_norms", ()))
        super().__setstate__(state | {"defaults": {}})  # to which torch would add a key
        self.defaults = state["defaults"]
