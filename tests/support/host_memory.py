"""Without a GPU, ordinary CPU memory stands in for a device's, and `offload`'s own buffers for the host's."""

import contextlib
import weakref
from unittest import mock

import torch

from fused_optim.state import offload


@contextlib.contextmanager
def apart_from_the_host():
    """Yields the mock that allocates each buffer."""
    buffers, allocate, is_really_on_host = weakref.WeakSet(), offload.host_buffer, offload.is_on_host

    def host_buffer(like):
        buffers.add((buffer := allocate(like)).untyped_storage())
        return buffer

    def is_on_host(tensor):
        return is_really_on_host(tensor) if torch.cuda.is_available() else tensor.untyped_storage() in buffers

    allocations = mock.Mock(side_effect=lambda: None)
    with mock.patch.multiple(
        offload, is_on_host=is_on_host, host_buffer=lambda like: (allocations(), host_buffer(like))[1]
    ):
        yield allocations
