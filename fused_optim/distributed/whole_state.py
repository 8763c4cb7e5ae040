"""Turns state that is sharded over the ranks into whole tensors on the host."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..common import torch_private
from ..state.formats import State
from ..tensors import dtensor
from .rank_group import RankGroup


def shards_in(state: State) -> list[tuple[Any, str, Any]]:
    """Returns each DTensor in the state, as (parameter's key, state key, DTensor)."""
    entries = ((index, entry) for index, entry in state.items() if isinstance(entry, Mapping))
    return [(i, key, one) for i, entry in entries for key, one in entry.items() if dtensor.is_dtensor(one)]


def _replaced(state: State, found: Mapping[tuple[Any, str], Tensor]) -> dict[Any, Any]:
    whole = dict(state)
    for (index, key), value in found.items():
        whole[index] = {**whole[index], key: value}
    return whole


def consolidated(state: State, devices: Mapping[Any, torch.device], keeps: bool) -> dict[Any, Any]:
    """Returns the state with whole tensors on the host, on a rank that `keeps` them. It is a collective.

    One whole tensor at a time is on its parameter's device, in `devices`. Offloaded state goes there too.
    """
    found = {}
    for index, key, shard in shards_in(state):
        whole = torch_private.with_local_tensor(shard, dtensor.local(shard).to(devices[index])).full_tensor()  # type: ignore[attr-defined]
        if keeps:
            found[index, key] = whole.to("cpu", copy=True)
    return _replaced(state, found)


def joined(state: State, devices: list[torch.device]) -> State:
    """Joins the files that the ranks of a ZeRO-1 run have each saved, for an optimizer without ZeRO-1.

    It is a collective of the ranks that saved them. Any other state is returned as it is.
    """
    shards = [one for one in shards_in(state) if one[2].device_mesh.size() > 1]
    meshes = {tuple(shard.device_mesh.mesh.tolist()) for _, _, shard in shards if shard.device_mesh.ndim == 1}
    if len(meshes) != 1 or any(shard.device_mesh.ndim > 1 for _, _, shard in shards):
        return state
    (members,) = meshes
    if not dist.is_initialized() or max(members) >= dist.get_world_size() or dist.get_rank() not in members:
        return state
    ranks = RankGroup.of_ranks(members)
    ranks.devices = devices
    saved_by = ranks.all_gather_objects(members[shards[0][2].device_mesh.get_coordinate()[0]])
    if sorted(saved_by) != sorted(members):
        raise ValueError(
            f"This checkpoint is one rank's shard of a run on ranks {list(members)}, but the ranks were "
            f"given the files of {saved_by}. Give each rank the file that it saved."
        )
    found = {}
    for index, key, shard in shards:
        parts = dict(zip(saved_by, ranks.all_gather_objects(dtensor.local(shard).to("cpu", copy=True))))
        (placement,) = dtensor.placements_of(shard)
        held = [parts[rank] for rank in members if parts[rank].numel()] or [parts[members[0]]]
        found[index, key] = torch.cat(held, placement.dim) if placement else held[0]
    return _replaced(state, found)
