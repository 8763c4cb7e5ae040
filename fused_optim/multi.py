"""A `MultiOptimizer` has several optimizers act as one."""

from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .base import BaseOptimizer
from .common import torch_private, validate
from .common.param_groups import Group, list_params, params_of, unwrapped
from .common.schedulers import MomentumCycle
from .engine import late_params, loading, reports
from .engine.policy import STEP_SETTINGS, LossScale
from .engine.runtime import Runtime
from .groups.model_tree import ModelTree
from .optimizer import FusedOptimizer
from .state import flat_checkpoint
from .state.overwritten import Overwritten, warn_of_overwritten
from .state.settings import SETTINGS
from .types import Model

_PICKLED = ("model", "optimizers_dict", "key_names", "defaults", "_group_order")


class _StateView(ChainMap[Tensor, Any]):
    """This shows the state of several optimizers as one mapping. A look-up's cost does not grow with it."""

    def __init__(self, children: Iterable[Any]):
        self.children, self._owners = list(children), dict[int, Any]()

    @property
    def maps(self) -> list[MutableMapping[Tensor, Any]]:  # type: ignore[override]
        return [child.state for child in self.children]

    def owner(self, key: object) -> Any:
        """Returns the child that a key belongs to. A user's own key goes to the first."""
        if (known := self._owners.get(id(key))) and key in known.state:
            return known
        holder = next((child for child in self.children if key in child.state), None)
        if not isinstance(key, Tensor):
            return holder or self.children[0]
        if id(key) not in self._owners:
            self._owners = {id(p): child for child in self.children for p in params_of(child.param_groups)}
        if not (holder or id(key) in self._owners):
            raise KeyError("This tensor is not a parameter of any of the MultiOptimizer's children.")
        return holder or self._owners[id(key)]

    def __getitem__(self, param: Tensor) -> Any:
        return self.owner(param).state[param]  # as in torch, one without an entry gets an empty one

    def __setitem__(self, param: Tensor, entry: Any) -> None:
        self.owner(param).state[param] = entry

    def __delitem__(self, param: Tensor) -> None:
        self.pop(param)

    def __iter__(self) -> Iterator[Tensor]:
        return iter([param for state in self.maps for param in state])

    def __len__(self) -> int:
        return sum(map(len, self.maps))

    def pop(self, param: Tensor, *default: Any) -> Any:
        return (self.owner(param).state if param in self else {}).pop(param, *default)

    def setdefault(self, param: Tensor, default: Any = None) -> Any:
        return self.owner(param).state.setdefault(param, default)

    def clear(self) -> None:
        for state in self.maps:
            state.clear()

    def copy(self) -> Any:
        return dict(self)

    __copy__ = copy


class MultiOptimizer(BaseOptimizer):
    """This steps several optimizers together, so that they clip by one norm and skip the same steps.

    The child optimizers must have the same settings for clipping and skipping, such as `max_grad_norm`.
    Setting such an attribute on the `MultiOptimizer` sets it on every child.

    `state_dict()` returns a flat dict that is keyed by the parameter names in `root_model`. Pass that dict
    directly to `dcp.save` and `dcp.load`, because `get_optimizer_state_dict` does not accept a
    `MultiOptimizer`.

    Args:
        root_model: The model, or the list of model chunks, that holds all the children's parameters.
        optimizers: The child optimizers, by name. They are available as `optimizers_dict`. A torch optimizer
            can be a child if nothing is clipped or skipped.
        key_names: The children's names, in the order in which they step.

    Examples:
        >>> import torch
        >>> from torch import nn
        >>> from fused_optim import AdamW, Lion, MultiOptimizer
        >>> model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4))
        >>> children = {"body": Lion(model[0].parameters()), "head": AdamW(model[1].parameters())}
        >>> optimizer = MultiOptimizer(model, children)
        >>> optimizer.max_grad_norm = 1.0
        >>> model(torch.ones(8)).sum().backward()
        >>> optimizer.step()
    """

    def __init__(
        self, root_model: Model, optimizers: Mapping[str, Optimizer], key_names: Iterable[str] | None = None
    ):
        key_names = list(optimizers if key_names is None else key_names)
        if not optimizers or sorted(key_names) != sorted(optimizers):
            raise ValueError(
                f"key_names must list each of the optimizers {list(optimizers)}, but is {key_names}."
            )
        for key, child in optimizers.items():
            if not isinstance(child, Optimizer) or isinstance(child, MultiOptimizer):
                raise TypeError(f"optimizers[{key!r}] must be one Optimizer, but is {type(child).__name__}.")
        # Loggers show the first group's lr.
        order = sorted(key_names, key=lambda key: optimizers[key].param_groups[0].get("lr_mult", 1) != 1)
        children, defaults = {key: optimizers[key] for key in key_names}, dict(optimizers[order[0]].defaults)
        momenta = [one.defaults["momentum"] for one in children.values() if "momentum" in one.defaults]
        if momenta and defaults.pop("betas", None):  # so that `OneCycleLR` writes a key that any group takes
            defaults["momentum"] = momenta[0]
        self.optimizers_dict: dict[str, Optimizer] = children
        self._check_alike()  # before the children are numbered
        self.__setstate__(dict(zip(_PICKLED, (root_model, children, key_names, defaults, order))))

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in _PICKLED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.model: Model
        self._group_order: list[str]
        super().__setstate__(state | {"defaults": {}})  # to which torch would add a key
        self.defaults = state["defaults"]
        self._state, self._cycle = _StateView(self.optimizers_dict.values()), MomentumCycle()
        for number, child in enumerate(self._ours):
            child._runtime.run.sibling = number

    def __len__(self) -> int:
        return len(self.optimizers_dict)

    @property
    def _ours(self) -> list[FusedOptimizer]:
        return [child for child in self.optimizers_dict.values() if isinstance(child, FusedOptimizer)]

    @property
    def _runtimes(self) -> Sequence[Runtime]:  # type: ignore[override]
        return [child._runtime for child in self._ours]

    def _all_runtimes(self, feature: str) -> Sequence[Runtime]:
        if len(self._ours) < len(self):
            raise ValueError(
                f"{feature} needs every child of the MultiOptimizer to be a fused_optim optimizer, such as "
                "its AdamW or Muon."
            )
        return self._runtimes

    @property
    def param_groups(self) -> list[Group]:  # type: ignore[override]
        """These are the children's parameter groups. Add new groups to a child in `optimizers_dict`."""
        groups = [group for key in self._group_order for group in self.optimizers_dict[key].param_groups]
        if groups and "max_momentum" in groups[0] and "betas" not in self.defaults:
            self._cycle.follow(groups)
        return groups

    @property  # type: ignore[override]
    def state(self) -> MutableMapping[Tensor, Any]:
        """This is a view of the children's state. Writing to it changes the children's state."""
        return self._state

    @state.setter
    def state(self, entries: Mapping[Tensor, Any]) -> None:
        entries = dict(entries)
        old, owners = self._state, list(map(self._state.owner, entries))
        # As a dict that has been replaced would, the old view keeps its entries.
        old.__init__(SimpleNamespace(state=c.state, param_groups=c.param_groups) for c in old.children)  # type: ignore[misc]
        self._state = _StateView(self.optimizers_dict.values())
        for child in self._state.children:
            child.state = defaultdict(dict)
        for owner, (param, entry) in zip(owners, entries.items()):
            owner.state[param] = entry

    def add_param_group(self, param_group: Group) -> None:
        raise ValueError(
            "A MultiOptimizer has no groups of its own. Add the group to one of the optimizers in its "
            "optimizers_dict."
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name in SETTINGS and not hasattr(type(self), name):
            raise AttributeError(f"Set {name} on this MultiOptimizer's children, in optimizers_dict.")
        super().__setattr__(name, value)

    def _get_setting(self, name: str) -> Any:
        children = self.optimizers_dict.items()
        values = {key: getattr(child, name, SETTINGS[name].default) for key, child in children}
        ours = {key: values[key] for key, child in children if isinstance(child, FusedOptimizer)}
        if ours and not any(values.values()):  # torch's neither clip nor skip, whatever ours do about a NaN
            values = ours
        if len(set(values.values())) > 1:
            raise ValueError(
                f"The children of a MultiOptimizer must be fused_optim optimizers with the same {name}, but "
                f"have {values}."
            )
        return next(iter(values.values()))

    def _set_setting(self, name: str, value: Any) -> None:
        if value:
            self._all_runtimes(name)
        for child in self._ours:
            child._set_setting(name, value)

    def _check_alike(self) -> None:
        for name in STEP_SETTINGS:
            self._get_setting(name)

    def _report_names(self) -> reports.Names:
        if all("param_names" in group for group in self.param_groups if group["params"]):
            return super()._report_names()
        return list(self._names().values())

    @contextmanager
    def _as_childrens_step(self) -> Iterator[None]:
        """Runs our children's step hooks around the block."""
        params = params_of(self.param_groups)
        if len(set(map(id, params))) < len(params):
            list(list_params(self.param_groups))  # which names the one that comes twice
        with ExitStack() as stack:
            for child in self._ours:
                stack.enter_context(torch_private.stepping(child))
            yield

    def _step(self, loss_scale: LossScale | None) -> None:
        if loss_scale:
            self._all_runtimes("Unscaling in the step")
        with self._as_childrens_step():
            self._check_alike()  # after the hooks, which may set them
            super()._step(loss_scale)
        for other in self.optimizers_dict.values():
            if not isinstance(other, FusedOptimizer):
                other.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        for child in self.optimizers_dict.values():
            child.zero_grad(set_to_none)

    # Checkpoints

    def _names(self) -> dict[str, list[str]]:
        weights, names = ModelTree(self.model).weights, {}
        for key, child in self.optimizers_dict.items():
            listed = list(list_params(child.param_groups))
            for param, name, group in listed:
                if id(param) not in weights and "param_names" not in child.param_groups[group]:
                    raise ValueError(
                        f"{name} of optimizers[{key!r}] has no name, and is not in root_model. Pass a "
                        "root_model that holds it, or build that optimizer from named_parameters()."
                    )
            names[key] = [weights[id(p)].name if id(p) in weights else name for p, name, _ in listed]
        return names

    def state_dict(self) -> dict[str, Any]:
        """Returns a flat state dict, keyed by parameter name.

        The keys are those that `get_optimizer_state_dict` gives with `flatten_optimizer_state_dict=True`. A
        parameter name that is in two children raises a `KeyError`.
        """
        return torch_private.run_save_hooks(self, self._flat_state_dict)

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Calls `consolidate_state_dict` on each child that has that method."""
        for child in self.optimizers_dict.values():
            if hasattr(child, "consolidate_state_dict"):
                child.consolidate_state_dict(to)

    def _flat_state_dict(self) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for runtime in self._runtimes:
            runtime.settle_groups()
        for key, names in self._names().items():
            child = self.optimizers_dict[key]
            if isinstance(child, FusedOptimizer):
                own = flat_checkpoint.flatten(child.state_dict(), names)
            else:
                from torch.distributed.checkpoint import state_dict as dcp  # importing it takes a second

                options = dcp.StateDictOptions(flatten_optimizer_state_dict=True)
                own = dcp.get_optimizer_state_dict(self.model, child, options=options)  # type: ignore[arg-type]
            if clashing := own.keys() & merged.keys():
                raise KeyError(
                    f"{min(clashing)} is in optimizers[{key!r}] and in another child. Each parameter name "
                    "can be in only one child optimizer."
                )
            merged |= own
        return merged

    def load_state_dict(self, state_dict: dict[str, Any], *, keep_options: bool = False) -> None:
        """Loads a flat state dict. In all other ways it works like `FusedOptimizer.load_state_dict`."""
        validate.state_dict(state_dict)
        self._load(state_dict, keep_options)

    @torch_private.never_compiled
    def _load(self, state_dict: dict[str, Any], keep_options: bool, *, may_alias: bool = False) -> None:
        if keep_options:
            self._all_runtimes("keep_options")
        others = [child for child in self.optimizers_dict.values() if not isinstance(child, FusedOptimizer)]
        with loading.all_or_nothing(self._runtimes, others):
            prefixes = flat_checkpoint.by_prefix(torch_private.run_load_pre_hooks(self, dict(state_dict)))
            parts: list[tuple[FusedOptimizer, dict[str, Any]]] = []
            absent = late_params.divide_absent([runtime.run for runtime in self._runtimes], others)
            for key, names in self._names().items():
                if isinstance(child := self.optimizers_dict[key], FusedOptimizer):
                    run = child._runtime.run
                    parts.append((child, loading.own_part(run, prefixes, names, keep_options, absent[run])))
                else:
                    child.load_state_dict(flat_checkpoint.unflatten(prefixes, child.param_groups, names))
            # A child without parameters finds no settings in a flat checkpoint.
            saved = loading.saved_settings([group for _, part in parts for group in part["param_groups"]])
            shared = {name: saved[name] for name in (*STEP_SETTINGS, "fused_grad_scaler") if name in saved}
            overwritten: list[Overwritten] = []
            for child, part in parts:
                overwritten += loading.load(child, child._runtime, part, keep_options, may_alias, shared)
            torch_private.run_load_post_hooks(self)
            warn_of_overwritten(overwritten)


def ours_in(optimizer: Any) -> FusedOptimizer | MultiOptimizer:
    """Returns our optimizer from inside any wrapper, or raises if it is another library's."""
    found = unwrapped(optimizer)
    if not isinstance(found, FusedOptimizer | MultiOptimizer):
        kind = f"{type(found).__module__}.{type(found).__name__}"  # torch has an AdamW too
        raise TypeError(f"optimizer must be one of fused_optim's, but is {kind}.")
    return found
