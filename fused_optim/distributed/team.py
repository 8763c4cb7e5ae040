"""A process group, and the few collectives that a step needs of it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import torch_private


class Team:
    """A tensor on a device that the group has no backend for, as under CPU offload, travels by another."""

    def __init__(self, group: Any):
        """With `None`, it is this rank alone."""
        self.group = group
        self.global_ranks: list[int] = dist.get_process_group_ranks(group) if group else [dist.get_rank()]
        self.size, self.rank = len(self.global_ranks), dist.get_rank(group) if group else 0
        self._device_types = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]

    @classmethod
    def of_ranks(cls, ranks: Sequence[int]) -> "Team":
        """Only these ranks need to call it.

        A group that exists is preferred. A new one costs memory, and if only some ranks make one, torch
        may name their later groups apart from the others'.
        """
        if len(ranks) == 1:
            return cls(None)
        for group in torch_private.process_groups():  # the default one first
            is_alike = dist.get_backend_config(group) == dist.get_backend_config()
            if is_alike and sorted(dist.get_process_group_ranks(group)) == sorted(ranks):
                return cls(group)
        return cls(dist.new_group(sorted(ranks), use_local_synchronization=True))

    def __deepcopy__(self, memo: object) -> "Team":
        return self

    def _carried(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.device.type in self._device_types else tensor.to(self._device_types[0])

    def reduce(self, tensor: Tensor, operation: str = "SUM") -> Tensor:
        """In place, on every rank."""
        if self.size > 1:
            carried = self._carried(tensor)
            dist.all_reduce(carried, getattr(dist.ReduceOp, operation), self.group)
            tensor.copy_(carried)
        return tensor

    def any_of(self, flags: Sequence[bool]) -> list[bool]:
        """Without a CPU backend in the group, this waits for the device."""
        return list(
            map(bool, self.reduce(torch.tensor(flags, dtype=torch.uint8, device="cpu"), "MAX").tolist())
        )

    def gather_objects(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def common_device(self, own: torch.device) -> torch.device:
        """A rank without parameters has only the CPU, but must reduce where the others do."""
        kinds = set(self.gather_objects(own.type)) - {"cpu"}
        return own if own.type in kinds or not kinds else torch.device(min(kinds))

    def gather(self, everyones: Tensor, own: Tensor) -> None:
        carried = self._carried(everyones)
        all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # its older name
        all_gather(carried, self._carried(own), self.group)
        everyones.copy_(carried)

    def start_swap(
        self, received: Tensor, received_sizes: list[int], sent: Tensor, sent_sizes: list[int]
    ) -> Callable[[], None]:
        """An all-to-all. Returns the function that waits for it."""
        carried = self._carried(received)
        work = dist.all_to_all_single(
            carried, self._carried(sent), received_sizes, sent_sizes, self.group, async_op=True
        )

        assert work

        def wait() -> None:
            work.wait()
            received.copy_(carried)

        return wait

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the block raises on any rank, it raises on all, so that none is left in a collective."""
        try:
            yield
        except Exception as error:
            self.any_of([True])
            self.gather_objects(f"{type(error).__name__}: {error}")
            raise
        if self.any_of([False])[0]:
            rank, problem = next(
                pair for pair in zip(self.global_ranks, self.gather_objects(None)) if pair[1]
            )
            raise RuntimeError(f"The step failed on rank {rank}, and changed nothing. {problem}")
