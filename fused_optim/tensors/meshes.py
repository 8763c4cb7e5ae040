"""Reads what the names of a device mesh's dimensions say about a parameter."""

from collections.abc import Sequence
from typing import Any

from ..common import torch_private
from . import dtensor

EXPERT_DIMS = ("ep", "efsdp", "ep_fsdp")


def dim_names(mesh: Any) -> Sequence[str]:
    return mesh.mesh_dim_names or ()


def root_size(mesh: Any, name: str) -> int | None:
    """Returns the size of a named dimension of the mesh that this one was sliced from."""
    root = torch_private.root_mesh(mesh)
    return int(root.size(dim_names(root).index(name))) if name in dim_names(root) else None


def is_expert(param: Any, dims: Sequence[str]) -> bool:
    return dtensor.is_dtensor(param) and not set(dims).isdisjoint(dim_names(param.device_mesh))


def lost_dim(mesh: Any) -> str | None:
    """Returns the dimension along which a framework has sharded by hand, outside the DTensor, if any."""
    # For example, experts or embeddings are split along `ep`, and each part is then sharded on `ep_fsdp`.
    for name in dim_names(mesh):
        lost = "ep" if name in EXPERT_DIMS else name.removesuffix("_fsdp")
        if lost not in dim_names(mesh) and (name in EXPERT_DIMS or root_size(mesh, lost)):
            return lost
    return None
