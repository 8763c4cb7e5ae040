"""Wraps a process group, with the few collectives that a step needs."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..common import torch_private
from .host_group import host_group


def _finish(work: Any, received: Tensor, carried: Tensor) -> None:
    work.wait()
    received.copy_(carried)


class RankGroup:
    """A RankGroup is a process group whose ranks step together.

    What their hosts must read travels over gloo, so that none waits for its GPU. The bulk of CPU offload
    travels by this rank's GPU if the group has no backend for the CPU.
    """

    # A release's pickle lacks these.
    devices: Sequence[torch.device] = ()
    _sums_device: torch.device | None = None

    def __init__(self, group: Any, devices: Iterable[torch.device] = ()):
        """Wraps `group`, or this rank alone if it is `None`. `devices` hold this rank's parameters."""
        self.group, self.devices = group, list(devices)
        self.global_ranks: list[int] = dist.get_process_group_ranks(group) if group else [dist.get_rank()]
        self.size, self.rank = len(self.global_ranks), dist.get_rank(group) if group else 0
        self._device_types = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]

    @classmethod
    def of_ranks(cls, ranks: Sequence[int]) -> "RankGroup":
        """Returns a group of `ranks`, which alone must call it. It reuses one, since each costs memory."""
        if len(ranks) == 1:
            return cls(None)
        for group in torch_private.process_groups():  # the default one first
            is_alike = dist.get_backend_config(group) == dist.get_backend_config()
            if is_alike and sorted(dist.get_process_group_ranks(group)) == sorted(ranks):
                return cls(group)
        return cls(torch_private.new_group_of_members(sorted(ranks)))

    def __deepcopy__(self, memo: object) -> "RankGroup":
        return self

    def start_over(self) -> None:
        """Makes the next `sum` choose its device again. All ranks must call this at the same point."""
        self._sums_device = None

    def _accelerator(self) -> torch.device:
        """Returns this rank's GPU. The current one comes last: without `set_device`, all ranks share it."""
        kinds = [kind for kind in self._device_types if kind != "cpu"]
        bound = [group.bound_device_id for group in (self.group, dist.group.WORLD) if group]
        for device in (*self.devices, *bound):
            if device is not None and device.type in kinds:
                return device
        module = torch.get_device_module(kinds[0])
        current = module.current_device()
        # A stage without parameters still has had its activations somewhere.
        used = [index for index in (current, *range(module.device_count())) if module.memory_reserved(index)]
        return torch.device(kinds[0], used[0] if used else current)

    def _carried(self, tensor: Tensor) -> Tensor:
        if tensor.device.type in self._device_types:
            return tensor
        return tensor.to("cpu" if "cpu" in self._device_types else self._accelerator())

    def why_not_capturable(self, device: torch.device) -> str | None:
        """Says why a CUDA graph cannot hold this group's collectives, if it cannot."""
        if self.size > 1 and f"{device.type}:nccl" not in dist.get_backend_config(self.group):
            return (
                f"the ranks exchange tensors over {dist.get_backend_config(self.group)}, but a capture needs "
                "NCCL."
            )
        if self.size > 1 and "cpu" not in self._device_types and not host_group(self.group):
            return (
                "the ranks could not connect over gloo, so messages between their hosts go through the GPU."
            )
        return None

    def _route(self, tensor: Tensor) -> tuple[Tensor, Any]:
        """Returns a small tensor on the device on which it travels, and the group that carries it."""
        if tensor.is_cpu and "cpu" not in self._device_types and (hosts := host_group(self.group)):
            return tensor, hosts
        return self._carried(tensor), self.group

    def all_reduce(self, tensor: Tensor, operation: str = "SUM") -> Tensor:
        """Reduces `tensor` in place. It must be on the CPU on all ranks, or on none."""
        if self.size > 1:
            carried, group = self._route(tensor)
            dist.all_reduce(carried, getattr(dist.ReduceOp, operation), group)
            tensor.copy_(carried)
        return tensor

    def sum(self, part: Tensor) -> Tensor:
        """Returns the sum over the ranks. A rank without parameters moves its part to a GPU if others do."""
        if self.size == 1:
            return part
        if self._sums_device is None:
            is_on_gpu = not part.is_cpu and part.device.type in self._device_types
            is_astray = self.any_of([is_on_gpu])[0] and not is_on_gpu
            self._sums_device = self._accelerator() if is_astray else part.device
        if part.is_cpu and self._sums_device.type == "cuda":
            return self.all_reduce(part.pin_memory().to(self._sums_device, non_blocking=True))
        return self.all_reduce(part.to(self._sums_device))

    def any_of(self, flags: Sequence[bool]) -> list[bool]:
        votes = torch.frombuffer(bytearray(flags), dtype=torch.uint8)
        return list(map(bool, self.all_reduce(votes, "MAX").tolist()))

    def differ_in(self, number: int) -> bool:
        """Returns whether any two ranks pass different numbers."""
        return bool(self.all_reduce(torch.tensor([number, -number], device="cpu"), "MAX").sum())

    def all_gather_objects(self, value: Any) -> list[Any]:
        """Returns every rank's value. torch's `all_gather_object` would send them by the current device."""
        if self.size == 1:
            return [value]
        data = pickle.dumps(value)
        size = int(self.all_reduce(torch.tensor([len(data)], device="cpu"), "MAX"))
        received = bytearray(size * self.size)
        own, group = self._route(torch.frombuffer(bytearray(data.ljust(size)), dtype=torch.uint8))
        everyones = own.new_empty(self.size, size)
        dist.all_gather(list(everyones), own, group)
        torch.frombuffer(received, dtype=torch.uint8).copy_(everyones.flatten())
        # pickle stops at its own end, before the padding.
        return [pickle.loads(received[start : start + size]) for start in range(0, len(received), size)]

    def all_gather(self, everyones: Tensor, own: Tensor) -> None:
        self.start_all_gather(everyones, own)()

    def start_all_gather(self, everyones: Tensor, own: Tensor) -> Callable[[], None]:
        """Starts an all-gather, and returns the function that waits for it."""
        carried = self._carried(everyones)
        all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # its older name
        return partial(
            _finish, all_gather(carried, self._carried(own), self.group, async_op=True), everyones, carried
        )

    def start_all_to_all(
        self, received: Tensor, received_sizes: list[int], sent: Tensor, sent_sizes: list[int]
    ) -> Callable[[], None]:
        """Starts an all-to-all, and returns the function that waits for it."""
        carried = self._carried(received)
        work = dist.all_to_all_single(
            carried, self._carried(sent), received_sizes, sent_sizes, self.group, async_op=True
        )
        return partial(_finish, work, received, carried)

    @contextmanager
    def failing_together(self, pooled: set[Any] | None = None) -> Iterator[None]:
        """Raises on all ranks if the block raises on any, so that none is left waiting in a collective.

        Otherwise `pooled`, which the block may fill, becomes the union of all the ranks' sets.
        """
        try:
            yield
        except Exception as error:
            self.any_of([True])
            self.all_gather_objects((f"{type(error).__name__}: {error}", None))
            raise
        if self.any_of([bool(pooled)])[0]:
            for rank, (problem, theirs) in zip(self.global_ranks, self.all_gather_objects((None, pooled))):
                if problem:
                    raise RuntimeError(f"The step failed on rank {rank}, and changed nothing. {problem}")
                if pooled is not None:
                    pooled |= theirs
