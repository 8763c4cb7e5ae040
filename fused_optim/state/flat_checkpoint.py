"""State dicts keyed by parameter name, as `torch.distributed.checkpoint`'s flattened ones are."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ..common.param_groups import Group

_LISTS = ("params", "param_names")


def flatten(state_dict: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """`names` are those of the optimizer's parameters, in order."""
    flat: dict[str, Any] = {}
    for group in state_dict["param_groups"]:
        for index in group["params"]:
            name = names[index]
            flat |= {
                f"state.{name}.{key}": value for key, value in state_dict["state"].get(index, {}).items()
            }
            # torch repeats the group's whole list of names for each member, which takes quadratic space.
            options = group | ({"param_names": [name]} if "param_names" in group else {})
            flat |= {f"param_groups.{name}.{key}": value for key, value in options.items() if key != "params"}
    return flat


def by_prefix(flat: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    prefixes: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in flat.items():
        prefix, _, option = str(key).rpartition(".")
        prefixes[prefix][option] = value
    return dict(prefixes)


def unflatten(prefixes: Mapping[str, Group], groups: Sequence[Group], names: Sequence[str]) -> dict[str, Any]:
    """The state dict of an optimizer with these groups. Other parameters' keys are passed over."""
    state, saved_groups, position = {}, [], 0
    for group in groups:
        indices, position = range(position, position + len(group["params"])), position + len(group["params"])
        first = None
        for index, param in zip(indices, group["params"]):
            name = names[index]
            if f"param_groups.{name}" not in prefixes or (
                param.requires_grad and f"state.{name}" not in prefixes
            ):
                raise ValueError(f"{name} is not in the checkpoint, which must be a flat one.")
            state[index] = prefixes.get(f"state.{name}", {})
            options = _options(prefixes[f"param_groups.{name}"])
            first = first or (name, options)
            if differing := [
                key
                for key in options | first[1]
                if key != "fused_optim" and not _same(options.get(key), first[1].get(key))
            ]:
                raise ValueError(
                    f"{name} and {first[0]} share a group, but were saved with different {differing[0]}."
                )
        saved_groups.append((first[1] if first else _options(group)) | {"params": list(indices)})
    return {"state": state, "param_groups": saved_groups}


def _options(group: Group) -> Group:
    return {key: value for key, value in group.items() if key not in _LISTS}


def _same(first: Any, second: Any) -> bool:
    equal = first == second
    return bool(equal.all() if isinstance(equal, Tensor) else equal)
