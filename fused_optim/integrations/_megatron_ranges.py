"""This steps on the buffers of Megatron's distributed optimizer, and leaves the weights' gather to its DDP.

Megatron reduce-scatters each bucket of gradients, so that a rank has one range of it, and later all-gathers
the same ranges of the weights. The ranges ignore the weights' shapes.

- An elementwise algorithm steps each rank's range where it lies.
- So does any other algorithm for a weight that lies whole in one range, as in Megatron's layer-wise layout.
- The other weights go by rows to the ranks of our ZeRO-1, and come back to their ranges after the step.
"""

import enum
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from ..algorithms.polora import PoloraAlgorithm
from ..algorithms.selection import algorithm_of
from ..algorithms.slots import AVERAGE
from ..common.param_groups import Group, list_params
from ..distributed import whole_state
from ..distributed.plain_shards import Stretch
from ..distributed.rank_group import RankGroup
from ..optimizer import FusedOptimizer
from ..state.matching import pair_up, plain_names
from ..tensors import dtensor, frameworks
from ..tensors.gradients import gradient_of
from ._megatron_model import buffers_of, left_scattered, scattered_buffers


class _Need(enum.IntEnum):
    """This is how much of a weight its group's options must see together."""

    ELEMENTS = 0
    MATRICES = 1
    WEIGHTS = 2  # `averaged()` and PoLoRA work on all of them, so the step gathers those itself


class _Place(NamedTuple):
    """This says where a parameter lies in one of Megatron's buckets."""

    bucket: Any
    start: int
    ranks: RankGroup

    def held_by(self, rank: int, numel: int) -> range:
        """Returns the parameter's elements that are in a rank's range."""
        size = self.bucket.grad_data.numel() // self.ranks.size
        first, last = (min(max(edge * size - self.start, 0), numel) for edge in (rank, rank + 1))
        return range(first, last)


class _Move(NamedTuple):
    """This is a run of a parameter's elements that one rank has in its range, and another steps."""

    param: Tensor
    elements: range
    peer: int  # the other one's global rank
    is_held_here: bool
    returns: bool  # whether the updated weights go back the same way


def _need_of(group: Group, optimizer: FusedOptimizer) -> _Need:
    algorithm = algorithm_of(group, optimizer._runtime.run.algorithms)
    if algorithm is PoloraAlgorithm or AVERAGE in algorithm.slots_for(group):
        return _Need.WEIGHTS
    return _Need.ELEMENTS if algorithm.IS_ELEMENTWISE and not group.get("hyperball") else _Need.MATRICES


def _rows_of(param: Tensor, index: int, count: int) -> range:
    """Returns the elements of one of ZeRO-1's slices by rows."""
    size = -(-len(param) // count) * param[0].numel()
    return range(index * size, min((index + 1) * size, param.numel()))


class Ranges:
    """This divides an optimizer's work by Megatron's ranges. It must be made before the optimizer's state."""

    def __init__(self, optimizer: FusedOptimizer, wrappers: Sequence[Any]):
        self._optimizer, self._wrappers = optimizer, wrappers
        self._how = optimizer._runtime.run.parallelism
        self._places: dict[Tensor, _Place] = {}
        for buffer in (buffer for wrapper in wrappers for buffer in buffers_of(wrapper)):
            ranks = RankGroup(buffer.data_parallel_group)
            for param, (start, _, number) in buffer.param_index_map.items():
                self._places[param] = _Place(
                    buffer.buckets[number], start - buffer.buckets[number].offset, ranks
                )
        self._needs: dict[Tensor, _Need] = {}
        self._moves: dict[Any, list[_Move]] = {}  # by process group
        needs = [_need_of(group, optimizer) for group in optimizer.param_groups]
        for param, name, index in list_params(optimizer.param_groups):
            if param in self._places:
                self._needs[param] = self._divide(param, name, needs[index])
        optimizer.register_step_pre_hook(lambda *_: self._check())
        optimizer.register_step_post_hook(lambda *_: self._spread_weights())
        optimizer.register_load_state_dict_pre_hook(lambda _, saved: self._cut(saved))

    @classmethod
    def of(cls, optimizer: FusedOptimizer, wrappers: Sequence[Any]) -> "Ranges | None":
        """Returns `None` unless the optimizer and all the buffers are sharded, with no `replicas`."""
        how = optimizer._runtime.run.parallelism
        is_scattered = wrappers and all(scattered_buffers(one) == buffers_of(one) for one in wrappers)
        is_sharded = how.shards and how.divides_state and is_scattered
        has_replicas = any(how.mark(param, name) for param, name, _ in list_params(optimizer.param_groups))
        return cls(optimizer, wrappers) if is_sharded and not has_replicas else None

    def _divide(self, param: Tensor, name: str, need: _Need) -> _Need:
        """Chooses who steps each element of a parameter, and returns the most that this choice can serve."""
        assert self._how.shards
        place, numel = self._places[param], param.numel()
        (_, replicas), cut = self._how.shards.place(param)
        peers = place.ranks.global_ranks
        if not {*peers} <= {*replicas.global_ranks}:
            raise ValueError(
                f"{name}: Megatron reduces its gradient over ranks {peers}, but the optimizer's groups put "
                f"its replicas on {replicas.global_ranks}. Pass the model's own process groups."
            )
        held = [place.held_by(rank, numel) for rank in range(len(peers))]
        has_other_copies = replicas.size > len(peers)
        is_only_here = not (cut or has_other_copies or frameworks.attributes_of(param).tie())
        is_whole = is_only_here and numel in map(len, held)
        if need == _Need.ELEMENTS or (need == _Need.MATRICES and is_whole):
            own = held[place.ranks.rank]
            self._how.stretches[param] = Stretch(own.start, own.stop, place.ranks)
            return need
        stepped, returns = [range(numel)] * len(peers), False
        if numel > 1:  # or ZeRO-1 does not divide it
            stepped = [_rows_of(param, replicas.global_ranks.index(peer), replicas.size) for peer in peers]
            returns = self._how.by_rows[param] = need < _Need.WEIGHTS and not has_other_copies
        self._moves.setdefault(place.ranks.group, []).extend(
            _moves(param, place.ranks, held, stepped, returns)
        )
        return _Need.MATRICES if returns else _Need.WEIGHTS

    def _check(self) -> None:
        """Raises if the options or the weights have changed, so that the ranges no longer serve."""
        groups = self._optimizer.param_groups
        needs = [_need_of(group, self._optimizer) for group in groups]
        for param, name, index in list_params(groups):
            if (place := self._places.get(param)) is None:
                continue
            if param not in self._needs or needs[index] > self._needs[param]:
                raise RuntimeError(
                    f"{name}: Megatron's distributed optimizer divided the parameters among the ranks before "
                    "this one had its current options. Pass its group, algorithm, hyperball and ema_decay to "
                    "get_megatron_optimizer, instead of setting them later."
                )
            address = place.bucket.param_data.data_ptr() + place.start * param.itemsize
            if param.data_ptr() != address or not param.is_contiguous():
                raise RuntimeError(
                    f"{name} is no longer in Megatron's buffer, from which the ranks gather it. Change it "
                    "with copy_(), and do not assign to its data."
                )

    @contextmanager
    def gradients_in_place(self) -> Iterator[None]:
        """Brings each rank the gradients that it steps, for a step inside the block."""
        for group, moves in self._moves.items():
            trained = [move for move in moves if move.param.requires_grad]
            _exchange(group, [(move, move.is_held_here) for move in trained], gradient_of)
        with left_scattered(self._wrappers):
            yield

    def _spread_weights(self) -> None:
        for group, moves in self._moves.items():
            _exchange(group, [(move, not move.is_held_here) for move in moves if move.returns], Tensor.detach)
        for wrapper in self._wrappers:
            if not wrapper.ddp_config.overlap_param_gather:  # or its hooks gather in the next forward pass
                wrapper.start_param_sync()

    def layout(self) -> dict[str, list[int]]:
        """Returns this rank's stretch of each parameter, by name."""
        found = (
            (name, self._how.stretches.get(p)) for p, name, _ in list_params(self._optimizer.param_groups)
        )
        return {name: [stretch.start, stretch.stop] for name, stretch in found if stretch}

    def _cut(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Cuts whole moments, and those of a ZeRO-1 that did not follow the ranges, to this rank's part."""
        groups, state = self._optimizer.param_groups, dict(saved["state"])
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        params = [param for param, _, _ in list_params(groups)]
        ours, theirs = plain_names(groups), plain_names(saved["param_groups"])
        places = pair_up(ours, theirs, may_rename=True) if ours and theirs else range(len(keys))
        for param, place in zip(params, places):
            if place is not None and state.get(keys[place]):
                state[keys[place]] = self._own_entry(param, state[keys[place]])
        return saved | {"state": state}

    def _own_entry(self, param: Tensor, entry: dict[str, Any]) -> dict[str, Any]:
        stretch = self._how.stretches.get(param)
        cuts = [dtensor.placements_of(value)[0] for value in entry.values() if dtensor.is_dtensor(value)]
        if cuts and (stretch or (param in self._how.by_rows and any(cut and cut.dim for cut in cuts))):
            entry = whole_state.joined({0: entry}, [param.device])[0]
        if stretch is None:
            return entry
        wholes = (key for key, value in entry.items() if getattr(value, "shape", None) == param.shape)
        return entry | {key: stretch.of(entry[key]).clone() for key in wholes if key != "step"}


def _moves(
    param: Tensor, ranks: RankGroup, held: Sequence[range], stepped: Sequence[range], returns: bool
) -> Iterator[_Move]:
    for rank, peer in enumerate(ranks.global_ranks):
        for holder, stepper in [(ranks.rank, rank), (rank, ranks.rank)] if rank != ranks.rank else ():
            pair = held[holder], stepped[stepper]
            if shared := range(max(one.start for one in pair), min(one.stop for one in pair)):
                yield _Move(param, shared, peer, holder == ranks.rank, returns)


def _exchange(group: Any, moves: Sequence[tuple[_Move, bool]], tensor_of: Callable[[Tensor], Tensor]) -> None:
    """Sends or receives each move in place. Two ranks list the moves between them in the same order."""
    messages = []
    for move, is_sent in moves:
        values = tensor_of(move.param).view(-1)[move.elements.start : move.elements.stop]
        messages.append(dist.P2POp(dist.isend if is_sent else dist.irecv, values, move.peer, group))
    for work in dist.batch_isend_irecv(messages) if messages else ():
        work.wait()
