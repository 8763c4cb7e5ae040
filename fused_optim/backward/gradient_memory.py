"""Decides when the memory of a gradient from FSDP2 may be read, and when it may be used again.

FSDP2 expects its gradients to be read after the backward pass, and to live until then.
"""

from collections.abc import Sequence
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


class AllReduceBuffers:
    """Takes HSDP's all-reduce buffers from FSDP2, which would keep every layer's until the pass ends.

    Gradients are views or copies of those buffers, so freeing the gradients alone would save nothing.
    """

    def __init__(self, params: Sequence[Tensor]):
        self._groups: dict[int, Any] = {}
        self._last_group: Any = None
        if any(map(dtensor.is_dtensor, params)):
            try:
                self._groups = torch_private.fsdp2_groups_by_parameter_id()
            except (AttributeError, ImportError) as error:
                warn(f"Under HSDP, step_in_backward() cannot free gradients early in this torch: {error}")

    def release_before(self, param: Tensor) -> None:
        """Releases the previous layer's buffer. FSDP2 stores a layer's own only after its hooks have run."""
        group = self._groups.get(id(param))
        if group is None or group is self._last_group:
            return
        if self._last_group is not None:
            torch_private.release_all_reduce_buffer(self._last_group)
        self._last_group = group
