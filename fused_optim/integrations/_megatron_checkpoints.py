"""This puts our state into Megatron's distributed checkpoints, and reads the state of its own Adam."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fused_optim_kernels.introspection import warn

from ..common.param_groups import Group, list_params, params_of
from ..distributed.plain_shards import Stretch
from ..distributed.rank_group import RankGroup
from ..optimizer import FusedOptimizer
from ..state.formats import MASTER_KEY, Entry
from ..state.metadata import plain, read_metadata
from ..tensors import dtensor

_GROUP_IDENTITY = ("lr_mult", "wd_mult", "max_lr", "end_wd")


def sharded_state(optimizer: FusedOptimizer, model_sharded: Any, is_loading: bool) -> dict[str, Any]:
    """Returns moments that are sharded as the model is, and numbers that are the same on every rank."""
    from megatron.core.dist_checkpointing import optimizer as sharding

    saved, params = optimizer.state_dict(), params_of(optimizer.param_groups)
    totals = _totals(optimizer, saved)
    like = sharding.get_param_id_to_sharded_param_map(model_sharded, params)
    stretches = optimizer._runtime.run.parallelism.stretches

    def sharded(index: int, key: str, value: Any) -> Any:
        param = params[index]
        if is_loading:  # not the live one, so that a failed load changes nothing
            value = torch.empty(param.shape, dtype=value.dtype, device="cpu")
        elif param in stretches:  # one tensor at a time is whole on the device
            value = stretches[param].joined(value, param).cpu()
        elif dtensor.is_dtensor(value):
            value = value.full_tensor().cpu()
        return sharding.make_sharded_optimizer_tensor(like[index], value, f"optimizer.state.{key}")

    moments = {
        index: {key: sharded(index, key, entry[key]) for key in sorted(entry) if key != "step"}
        for index, entry in sorted(saved["state"].items())
    }
    return {"moments": moments, **totals}


def _totals(optimizer: FusedOptimizer, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the counts and rates of all ranks. It raises on all if one's state cannot be sharded."""
    how, steps, problems = optimizer._runtime.run.parallelism, set(), []
    for index, (param, name, _) in enumerate(list_params(optimizer.param_groups)):
        if (entry := saved["state"].get(index)) and not how.steps_none_of(param):
            steps.add(float(entry["step"]))
            shape = how.stretches[param].of(param).shape if param in how.stretches else param.shape
            problems += [
                f"{name}: Megatron's distributed checkpoints cannot shard its {key}, whose shape differs "
                "from the parameter's. Save each rank's state_dict() instead."
                for key, value in entry.items()
                if key != "step" and value.shape != shape
            ]
    counts = read_metadata(saved["param_groups"][0])
    rates = {_identity(g): [float(g["lr"]), float(g["weight_decay"])] for g in saved["param_groups"]}
    everyones: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, (problems[:1], steps, counts.clock or 0, rates))
    all_problems, all_steps, clocks, all_rates = zip(*everyones)
    for (problem,) in filter(None, all_problems):
        raise ValueError(problem)
    if len(steps := set().union(*all_steps)) > 1:
        raise ValueError(
            f"Megatron's checkpoints hold one step count, but the parameters have {steps}. Save each rank's "
            "state_dict() instead."
        )
    return {
        "step": max(steps, default=0.0),
        "clock": max(clocks),
        "skipped_steps": counts.skipped_steps,
        **({"recent_norms": json.dumps(counts.recent_norms)} if counts.recent_norms else {}),
        "rates": {key: value for one in all_rates for key, value in one.items()},
    }


def load_sharded(optimizer: FusedOptimizer, saved: Mapping[str, Any]) -> None:
    """Loads what `sharded_state` has saved. It has the lr and the decay, and the other options are kept."""
    groups = torch.optim.Optimizer.state_dict(optimizer)["param_groups"]
    for group in groups:
        totals = {key: saved[key] for key in ("clock", "skipped_steps")}
        totals["recent_norms"] = json.loads(saved.get("recent_norms", "[]"))
        read_metadata(group)._replace(**totals).stamp(group)
    state = {index: {"step": saved["step"], **entry} for index, entry in saved["moments"].items()}
    optimizer.load_state_dict({"state": state, "param_groups": groups}, keep_options=True)
    for group in optimizer.param_groups:
        group.update(zip(("lr", "weight_decay"), saved["rates"].get(_identity(group), ())))


def _identity(group: Group) -> str:
    """Returns what marks a schedule, which groups on any stage may share."""
    return repr(tuple(map(group.get, _GROUP_IDENTITY)))


def ready_to_load(theirs: Any) -> Any:
    """Returns Megatron's optimizer. Without Transformer Engine, it cannot load until it has some state."""
    for part in theirs.chained_optimizers:
        if type(part.optimizer) is torch.optim.AdamW:
            for param in params_of(part.param_groups):
                moments = {key: torch.zeros_like(param) for key in ("exp_avg", "exp_avg_sq")}
                part.optimizer.state[param] = {"step": torch.zeros((), device="cpu"), **moments}
    return theirs


def state_of_adam(theirs: Any, optimizer: FusedOptimizer) -> dict[str, Any]:
    """Returns the state of Megatron's own optimizer, on the host, for `load_sharded`. It is a collective."""
    parts = [one for one in theirs.chained_optimizers if not one.is_stub_optimizer]
    how = optimizer._runtime.run.parallelism
    places = {param: index for index, param in enumerate(params_of(optimizer.param_groups))}
    moments = {}
    for param, entry in (found for part in parts for found in _adams_entries(part)):
        if param in places:
            if param.itemsize > 2:  # its master is the weight
                del entry[MASTER_KEY]
            own = how.stretches[param].of if param in how.stretches else Tensor.detach
            moments[places[param]] = {key: own(value).to("cpu", copy=True) for key, value in entry.items()}
    # Transformer Engine's Adam counts in its groups, and torch's in its entries.
    counters = (one for part in parts for one in (*part.param_groups, *part.optimizer.state.values()))
    steps = [float(one["step"]) for one in counters if "step" in one]
    everyones: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, max(steps, default=0.0))
    if not (step := max(everyones)):
        raise ValueError("The checkpoint of Megatron's Adam has no step count, which its moments need.")
    return {"moments": moments, "step": step, "clock": int(step), "skipped_steps": 0, "rates": {}}


def warn_of_other_options(saved: list[Group], own: list[Group]) -> None:
    """Megatron's Adam would go on with its checkpoint's betas and eps, where ours keeps the config's."""
    for key in ("betas", "eps"):
        theirs, ours = ({plain(group[key]) for group in groups if key in group} for groups in (saved, own))
        if lost := theirs - ours:
            warn(
                f"Megatron's Adam was saved with {key}={lost.pop()}, but this run continues with its "
                f"config's {ours.pop()}. To keep the saved value, set it in the config."
            )


def _adams_entries(part: Any) -> Iterator[tuple[Tensor, Entry]]:
    """Yields each of the model's parameters in one of Megatron's optimizers, with its whole state."""
    keys = {"exp_avg": "exp_avg", "exp_avg_sq": "exp_avg_sq", MASTER_KEY: "param"}
    if not hasattr(part, "gbuf_ranges"):
        pairs = zip(getattr(part, "fp32_from_float16_groups", ()), getattr(part, "float16_groups", ()))
        weights = {master: param for pair in pairs for master, param in zip(*pair)}
        for master in params_of(part.param_groups):
            found = part.optimizer.state[master] | {"param": master}
            yield weights.get(master, master), {key: found[name].detach() for key, name in keys.items()}
        return
    ranks = RankGroup(part.data_parallel_group)
    for param in (param for buffer in part.buffers for param in buffer.param_index_map):
        stretch, found = Stretch(0, 0, ranks), dict.fromkeys(keys.values(), torch.empty(0))
        if param in part.model_param_gbuf_map:
            held = part._get_model_param_range_map(param)["param"]
            stretch, found = (
                Stretch(held.start, held.end, ranks),
                part._get_main_param_and_optimizer_states(param),
            )
        shape = stretch.of(param).shape
        yield (
            param,
            {k: stretch.joined(found[name].detach().float().view(shape), param) for k, name in keys.items()},
        )
