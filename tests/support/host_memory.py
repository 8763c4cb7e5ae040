"""Without a GPU, ordinary CPU memory stands in for a device's, and `offload`'s own buffers for the host's."""

import contextlib
import weakref
from unittest import mock

import torch

from fused_optim.state import offload
from fused_optim_kernels import streaming


@contextlib.contextmanager
def apart_from_the_host():
    """Yields the mock that allocates each buffer."""
    buffers, allocate, is_really_on_host = weakref.WeakSet(), offload.host_buffer, offload.is_on_host

    def host_buffer(like, device):
        buffers.add((buffer := allocate(like, device)).untyped_storage())
        return buffer

    def is_on_host(tensor):
        return is_really_on_host(tensor) if torch.cuda.is_available() else tensor.untyped_storage() in buffers

    allocations = mock.Mock(side_effect=lambda: None)
    with mock.patch.multiple(
        offload,
        is_on_host=is_on_host,
        is_ready_to_stream=lambda tensor: is_on_host(tensor) or not tensor.numel(),
        has_memory_of_its_own=lambda device: device.type != "meta",
        host_buffer=lambda *given: (allocations(), host_buffer(*given))[1],
    ):
        yield allocations


@contextlib.contextmanager
def streaming_in_small_buckets():
    """Yields the mock that has each bucket's copies. Buffers are spoilt after use, so a stale read shows."""
    bring = streaming.Streamer._bring

    def spoiling(streamer, copies, size):
        for buffer in streamer._buffers:
            if not buffer.holds and buffer.memory.is_cpu:
                buffer.memory.fill_(0xFF)
        return bring(streamer, copies, size)

    with (
        apart_from_the_host(),
        mock.patch.object(streaming, "SMALLEST_BUFFER", 1),
        mock.patch.object(streaming.Streamer, "_bring", autospec=True, side_effect=spoiling) as brought,
    ):
        yield brought
