"""Several optimizers that act as one, with VeOmni's interface."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .backward import StepsInBackward
from .common import torch_private
from .common.param_groups import Group, list_params, params_of
from .groups.model_tree import Model, ModelTree
from .loading import load_together
from .monitoring import Monitoring, Source
from .optimizer import FusedOptimizer
from .state import flat_checkpoint
from .state.overwritten import Overwritten, warn_of_overwritten
from .step import SHARED_ATTRIBUTES, LossScale, step
from .weights import Holder, WeightEdits


class _StateView(MutableMapping[Tensor, Any]):
    """The state of several optimizers, as one mapping. A look-up's cost does not grow with it."""

    def __init__(self, children: Mapping[str, Optimizer]):
        self._children = children
        self._owners: dict[int, Optimizer] = {}

    def _holder(self, param: Any) -> Optimizer | None:
        return next((child for child in self._children.values() if param in child.state), None)

    def owner(self, param: Tensor) -> Optimizer:
        """Anything but a tensor, such as a user's own key, goes to the first."""
        if (holder := self._holder(param)) is not None:
            return holder
        if not isinstance(param, Tensor):
            return next(iter(self._children.values()))  # type: ignore[unreachable,unused-ignore]
        if id(param) not in self._owners:
            self._owners = {id(p): c for c in self._children.values() for p in params_of(c.param_groups)}
        if id(param) not in self._owners:
            raise KeyError("This tensor is in none of the MultiOptimizer's children.")
        return self._owners[id(param)]

    def __contains__(self, param: object) -> bool:
        return self._holder(param) is not None

    def __getitem__(self, param: Tensor) -> Any:
        """As in torch, a parameter without an entry gets an empty one."""
        return self.owner(param).state[param]

    def get(self, param: Tensor, default: Any = None) -> Any:
        holder = self._holder(param)
        return default if holder is None else holder.state[param]

    def pop(self, param: Tensor, *default: Any) -> Any:
        holder = self._holder(param)
        return ({} if holder is None else holder.state).pop(param, *default)

    def setdefault(self, param: Tensor, default: Any = None) -> Any:
        return self.owner(param).state.setdefault(param, default)

    def __setitem__(self, param: Tensor, entry: Any) -> None:
        self.owner(param).state[param] = entry

    def __delitem__(self, param: Tensor) -> None:
        self.pop(param)  # a KeyError if it has none

    def __iter__(self) -> Iterator[Tensor]:
        return iter([param for child in self._children.values() for param in child.state])

    def __len__(self) -> int:
        return sum(len(child.state) for child in self._children.values())

    def __bool__(self) -> bool:
        return any(child.state for child in self._children.values())

    def clear(self) -> None:
        for child in self._children.values():
            child.state.clear()

    def copy(self) -> dict[Tensor, Any]:
        return dict(self)

    def detach(self) -> None:
        """It keeps the entries, as a dict that has been replaced would, and the children start anew."""
        children, self._owners = self._children, {}
        self._children = {key: _holder_of(child) for key, child in children.items()}
        for child in children.values():
            child.state = defaultdict(dict)


def _holder_of(child: Optimizer) -> Any:
    return SimpleNamespace(state=child.state, param_groups=child.param_groups)


def _shared_attribute(name: str, doc: str = "As `max_grad_norm`.") -> Any:
    default = SHARED_ATTRIBUTES.get(name, False)
    return property(
        lambda self: self._shared(name, default), lambda self, value: self._share(name, value), doc=doc
    )


class MultiOptimizer(Optimizer, torch_private.ScalesAsItsChildren, Monitoring, StepsInBackward, WeightEdits):
    """Several optimizers that step together, so that they clip by one norm and skip the same steps.

    Its `state_dict` is flat, and keyed by the names in `root_model`. Pass it to `dcp.save` and `dcp.load`
    as it is, since `get_optimizer_state_dict` cannot take it.

    Args:
        root_model: The model, or its chunks, that holds all the children's parameters.
        optimizers: The children, kept as `optimizers_dict`. One of torch's can be among them if nothing is
            clipped or skipped.
        key_names: The order in which they step.
    """

    _is_multi_optimizer = True  # by which VeOmni knows one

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
        self.__setstate__(
            {
                "model": root_model,
                "optimizers_dict": {key: optimizers[key] for key in key_names},
                "key_names": key_names,
                "defaults": dict(optimizers[order[0]].defaults),
                "_group_order": order,
            }
        )
        self._check_alike()

    def __getstate__(self) -> dict[str, Any]:
        return {
            k: vars(self)[k] for k in ("model", "optimizers_dict", "key_names", "defaults", "_group_order")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.model: Model
        self.optimizers_dict: dict[str, Optimizer]
        self._group_order: list[str]
        super().__setstate__(state | {"defaults": {}})  # to which torch would add a key
        self.defaults = state["defaults"]
        self._state = _StateView(self.optimizers_dict)
        for number, child in enumerate(self._ours):
            child._engine.sibling = number

    def __len__(self) -> int:
        return len(self.optimizers_dict)

    @property
    def _ours(self) -> list[FusedOptimizer]:
        return [child for child in self.optimizers_dict.values() if isinstance(child, FusedOptimizer)]

    def _holders(self) -> list[Holder]:
        return [child._holder for child in self._ours]

    @property
    def param_groups(self) -> list[Group]:  # type: ignore[override]
        """The children's own groups. Add a group to a child, in `optimizers_dict`."""
        return [group for key in self._group_order for group in self.optimizers_dict[key].param_groups]

    @property  # type: ignore[override]
    def state(self) -> MutableMapping[Tensor, Any]:
        """A view of the children's own state, through which writes reach them."""
        return self._state

    @state.setter
    def state(self, entries: Mapping[Tensor, Any]) -> None:
        entries = dict(entries)
        owners = list(map(self._state.owner, entries))
        self._state.detach()
        self._state = _StateView(self.optimizers_dict)
        for owner, (param, entry) in zip(owners, entries.items()):
            owner.state[param] = entry

    def add_param_group(self, param_group: Group) -> None:
        raise ValueError("Add the group to one of this MultiOptimizer's optimizers_dict.")

    # Clipping and skipping

    def _shared(self, name: str, default: Any) -> Any:
        values = {key: getattr(child, name, default) for key, child in self.optimizers_dict.items()}
        if not any(values.values()):  # a child of torch's neither clips nor skips, whatever ours do of a NaN
            values = {
                key: values[key] for key, child in self.optimizers_dict.items() if child in self._ours
            } or values
        if len(set(values.values())) > 1:
            raise ValueError(
                f"The children of a MultiOptimizer must be ours, with one {name}, but have {values}."
            )
        return next(iter(values.values()))

    def _require_ours(self, feature: str) -> None:
        if len(self._ours) < len(self):
            raise ValueError(
                f"{feature} needs every child of the MultiOptimizer to be an AdamW or Muon of ours."
            )

    def _share(self, name: str, value: Any) -> None:
        if value:
            self._require_ours(name)
        for child in self._ours:
            setattr(child, name, value)

    max_grad_norm = _shared_attribute(
        "max_grad_norm", "The children's, which must be equal. Setting it sets them all."
    )
    skip_nonfinite = _shared_attribute("skip_nonfinite")
    skip_above = _shared_attribute("skip_above")
    skip_above_median = _shared_attribute("skip_above_median")
    track_norms = _shared_attribute("track_norms")
    fused_grad_scaler = _shared_attribute("fused_grad_scaler")

    @property
    def grad_norm(self) -> Tensor | None:
        """The one norm of all the children's gradients."""
        return self._ours[0].grad_norm if self._ours else None

    @property
    def skipped_steps(self) -> int:
        """As in `AdamW`."""
        return max((child.skipped_steps for child in self._ours), default=0)

    def _check_alike(self) -> None:
        for name, default in SHARED_ATTRIBUTES.items():
            self._shared(name, default)

    def _sources(self, reader: str) -> list[Source]:
        self._require_ours(reader)
        has_names = all("param_names" in group for group in self.param_groups if group["params"])
        names = {} if has_names else self._names()
        return [
            child._sources(reader)[0]._replace(names=names.get(key))
            for key, child in zip(self.optimizers_dict, self._ours)
        ]

    # The step

    def _check_listed_once(self) -> None:
        groups = self.param_groups
        if len({id(p) for group in groups for p in group["params"]}) < sum(len(g["params"]) for g in groups):
            list(list_params(groups))  # names the one that comes twice

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Steps every child. The closure runs once. The children's own step hooks run too."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        ours = self._ours
        self._check_listed_once()
        if loss_scale := LossScale.left_on(self):
            self._require_ours("Unscaling in the step")
        with ExitStack() as stack:
            for child in ours:
                stack.enter_context(torch_private.stepping(child))
            self._check_alike()  # after the hooks, which may set them
            step([child._step_input() for child in ours], loss_scale)
        for other in self.optimizers_dict.values():
            if not isinstance(other, FusedOptimizer):
                other.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for child in self.optimizers_dict.values():
            child.zero_grad(set_to_none)

    def _steppers(self, feature: str) -> list[FusedOptimizer]:
        self._require_ours(feature)
        self._check_listed_once()
        return self._ours

    def offload(self) -> None:
        """Offloads each child, as in `AdamW`. If one fails, those before it stay offloaded."""
        self._require_ours("offload()")
        for child in self._ours:
            child.offload()

    def reload(self) -> None:
        """Reloads each child."""
        for child in self._ours:
            child.reload()

    # Checkpoints

    def _names(self) -> dict[str, list[str]]:
        weights, names = ModelTree(self.model).weights, {}
        for key, child in self.optimizers_dict.items():
            listed = list(list_params(child.param_groups))
            for param, name, group in listed:
                if id(param) not in weights and "param_names" not in child.param_groups[group]:
                    raise ValueError(f"{name} of optimizers[{key!r}] has no name, and is not in root_model.")
            names[key] = [weights[id(p)].name if id(p) in weights else name for p, name, _ in listed]
        return names

    def state_dict(self) -> dict[str, Any]:
        """Has the keys of `get_optimizer_state_dict` with `flatten_optimizer_state_dict=True`.

        A name that is in two children is a `KeyError`.
        """
        return torch_private.run_save_hooks(self, self._flat_state_dict)

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Consolidates each child that can be, as in `AdamW`."""
        for child in self.optimizers_dict.values():
            if hasattr(child, "consolidate_state_dict"):
                child.consolidate_state_dict(to)

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate asks this just before it wraps an optimizer. The children must hear of that too."""
        return any([child._is_accelerate_prepared for child in self._ours])  # noqa: C419

    def _sparse_state_dict(self) -> dict[str, Any]:
        """What VeOmni saves. Its own would leave out the children that have not stepped."""
        return self.state_dict()

    def _flat_state_dict(self) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for one in self._ours:
            one._settled_groups()
        for key, names in self._names().items():
            child = self.optimizers_dict[key]
            if isinstance(child, FusedOptimizer):
                own = flat_checkpoint.flatten(child.state_dict(), names)
            else:
                own = _torch_dcp().get_optimizer_state_dict(self.model, child, options=_flattened())
            if clashing := own.keys() & merged.keys():
                raise KeyError(f"{min(clashing)} is in optimizers[{key!r}] and in another child.")
            merged |= own
        return merged

    def load_state_dict(self, state_dict: dict[str, Any], *, keep_options: bool = False) -> None:
        """Takes a flat one, and is otherwise as `AdamW`'s."""
        self._load(state_dict, keep_options)

    def _load(self, state_dict: dict[str, Any], keep_options: bool, *, owns: bool = False) -> None:
        if keep_options:
            self._require_ours("keep_options")

        def load() -> None:
            prefixes = flat_checkpoint.by_prefix(torch_private.run_load_pre_hooks(self, dict(state_dict)))
            overwritten: list[Overwritten] = []
            for key, names in self._names().items():
                if isinstance(child := self.optimizers_dict[key], FusedOptimizer):
                    nested = child._unflatten(prefixes, names, keep_options)
                    overwritten += child._load(nested, keep_options, owns=owns, is_filtered=True)
                else:
                    child.load_state_dict(flat_checkpoint.unflatten(prefixes, child.param_groups, names))
            if not keep_options:
                self._share_restored_options()
            torch_private.run_load_post_hooks(self)
            warn_of_overwritten(overwritten)

        load_together(list(self.optimizers_dict.values()), load)

    def _share_restored_options(self) -> None:
        """A child without parameters finds no options in a flat checkpoint."""
        own = [child._saved_options() for child in self._ours]
        names = (*SHARED_ATTRIBUTES, "fused_grad_scaler")
        shared = {name: options[name] for options in own for name in names if name in options}
        for child, options in zip(self._ours, own):
            child._restore_options(shared | options)


def _torch_dcp() -> Any:
    """torch makes its own optimizers' lazy state, by a dummy step. Importing this takes a second."""
    from torch.distributed.checkpoint import state_dict

    return state_dict


def _flattened() -> Any:
    return _torch_dcp().StateDictOptions(flatten_optimizer_state_dict=True)
