"""Decides when the memory of a gradient from FSDP2 may be read, and when it may be used again.

FSDP2 expects its gradients to be read after the backward pass, and to live until then.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_optim_kernels.introspection import warn

from ..common import torch_private
from ..tensors import dtensor


def wait_until_on_host(grad: Any) -> None:
    """Waits for an offloaded gradient: torch 2.11 and 2.12 call hooks while it is still being copied."""
    if dtensor.is_dtensor(grad) and grad.device_mesh.device_type != "cpu":
        values = dtensor.local(grad)
        if values.is_cpu and values.is_pinned():
            torch.get_device_module(grad.device_mesh.device_type).current_stream().synchronize()


def drop(param: Tensor) -> None:
    """Frees a gradient that kernels on the current stream may still be reading."""
    if dtensor.is_dtensor(param.grad):
        values = dtensor.local(param.grad)
        if values.is_cuda:  # or the stream that allocated it could reuse it at once, for the next layer
            values.record_stream(torch.cuda.current_stream(values.device))
    param.grad = None


def fsdp_groups(params: Sequence[Tensor]) -> dict[int, Any]:
    """Returns FSDP2's group for each of the parameters that has one, by id."""
    if not any(map(dtensor.is_dtensor, params)):
        return {}
    try:
        groups = torch_private.fsdp2_groups_by_parameter_id()
    except (AttributeError, ImportError) as error:
        warn(f"Under FSDP2, step_in_backward() cannot free gradients early in this torch: {error}")
        return {}
    return {key: groups[key] for key in map(id, params) if key in groups}


class AllReduceBuffers:
    """Takes HSDP's all-reduce buffers from FSDP2, which would keep every layer's until the pass ends.

    Gradients are views or copies of those buffers, so freeing the gradients alone would save nothing.
    """

    def __init__(self, groups: Mapping[int, Any]):
        self._groups = groups
        self._last_group: Any = None

    def release_before(self, param: Tensor) -> None:
        """Releases the previous layer's buffer. FSDP2 stores a layer's own only after its hooks have run."""
        group = self._groups.get(id(param))
        if group is None or group is self._last_group:
            return
        if self._last_group is not None:
            torch_private.release_all_reduce_buffer(self._last_group)
        self._last_group = group
