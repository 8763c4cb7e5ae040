"""Chooses the rank that orthogonalises each matrix, and the round in which it does.

A round lasts as long as its busiest rank takes. So matrices go out in order of cost, each to the rank of
its pool with the least work in the round, until that rank's share of the round's bytes is spent.
"""

import heapq
from collections.abc import Mapping, Sequence
from typing import NamedTuple

Pool = tuple[int, ...]  # the ranks that hold a part or a replica of a matrix

_GOLDEN = 0.6180339887498949


class Cost(NamedTuple):
    """A Cost is the work and the memory that one matrix takes on its owner."""

    flops: int
    message_bytes: int
    workspace_bytes: int


class OwnerChoice(NamedTuple):
    """An OwnerChoice says in which round, and on which rank, one matrix is transformed."""

    round: int
    owner: int


class _RoundLoad(NamedTuple):
    """A _RoundLoad is the work that one pool has put into a round."""

    byte_limit: float
    loads: dict[int, tuple[int, int]]  # each busy rank's FLOPs and bytes


def choose_owners(pools: Mapping[Pool, Sequence[Cost]], round_bytes: float) -> dict[Pool, list[OwnerChoice]]:
    """Returns the owner and the round of each pool's matrices.

    Every rank of a pool gets the same answer, though it sees only its own pools. A pool works around the load
    of the pools that contain it, which all of its ranks know. So the owner of a large dense matrix gets fewer
    experts.
    """
    choices: dict[Pool, list[OwnerChoice]] = {}
    rounds: dict[Pool, list[_RoundLoad]] = {}
    for pool in sorted(pools, key=lambda pool: (-len(pool), pool)):
        above = [found for other, found in rounds.items() if set(pool) < set(other)]
        choices[pool], rounds[pool] = _fill_rounds(pool, pools[pool], above, round_bytes)
    return choices


def _fill_rounds(
    pool: Pool, costs: Sequence[Cost], above: Sequence[Sequence[_RoundLoad]], round_bytes: float
) -> tuple[list[OwnerChoice], list[_RoundLoad]]:
    waiting = sorted(range(len(costs)), key=lambda index: (costs[index], -index))  # the costliest is last
    choices, rounds = [OwnerChoice(0, 0)] * len(costs), list[_RoundLoad]()
    while waiting:
        others = [found[len(rounds)] for found in above if len(rounds) < len(found)]
        # A round may hold as much as its largest matrix needs for scratch anyway.
        limit = max(round_bytes, costs[waiting[-1]].workspace_bytes, *(other.byte_limit for other in others))
        ranks = []
        for number, rank in enumerate(pool):
            inherited = [other.loads.get(rank, (0, 0)) for other in others]
            # Ties are broken in a scattered order, so that no smaller pool gets all the busy ranks.
            order = (number + len(rounds)) * _GOLDEN % 1
            ranks.append((sum(flops for flops, _ in inherited), order, sum(b for _, b in inherited), rank))
        heapq.heapify(ranks)

        loads: dict[int, tuple[int, int]] = {}
        while waiting and ranks[0][2] + costs[waiting[-1]].message_bytes <= limit:
            index = waiting.pop()
            (flops, order, size, rank), cost = ranks[0], costs[index]
            heapq.heapreplace(ranks, (flops + cost.flops, order, size + cost.message_bytes, rank))
            own_flops, own_size = loads.get(rank, (0, 0))
            loads[rank] = own_flops + cost.flops, own_size + cost.message_bytes
            choices[index] = OwnerChoice(len(rounds), rank)
        rounds.append(_RoundLoad(limit, loads))
    return choices, rounds
