"""The records of the fake CUDA's log, and the questions that tests ask of them."""

import collections
import itertools
import json
from dataclasses import dataclass, field

PINNED, PAGEABLE = -1, -2  # the homes of memory that is on no device


@dataclass
class Wait:
    """The host has waited for a device."""

    call: str


@dataclass
class Violation:
    """A real GPU would refuse this call, or give wrong results."""

    problem: str


@dataclass
class Operation:
    """Work was put on a stream. `stream` is its handle, or the device's index for a default stream."""

    name: str
    device: int
    stream: int
    clock: dict[str, int] = field(repr=False)  # how many operations of each stream come no later

    def precedes(self, other):
        """Whether stream order, events or the host's waits make this finish before `other` starts."""
        stream = str(self.stream)
        return self is not other and other.clock.get(stream, 0) >= self.clock[stream]


@dataclass
class Launch(Operation):
    """A kernel was launched by "aten", "cublas" or "triton"."""

    library: str


@dataclass
class Replay(Operation):
    """A graph was launched."""


@dataclass
class Copy(Operation):
    """`size` bytes were copied. A home is a device's index, `PINNED` or `PAGEABLE`."""

    destination: int
    size: int
    source_home: int
    destination_home: int


@dataclass
class Message(Operation):
    """NCCL was given a collective, a send or a receive. `rank` and `peer` count within the communicator."""

    communicator: int
    rank: int
    ranks: int
    peer: int
    dtype: int
    size: int
    destination: int


_TYPES = {kind.__name__: kind for kind in (Wait, Violation, Launch, Replay, Copy, Message)}


def parse(line):
    fields = json.loads(line)
    return _TYPES[fields.pop("type")](**fields)


class Log(list):
    """A list of records, in the order of the host's calls."""

    def of(self, kind):
        return [record for record in self if isinstance(record, kind)]

    def triton_launches(self):
        return [launch for launch in self.of(Launch) if launch.library == "triton"]


def unpaired(messages):
    """Describes each mismatch among all ranks' messages. On NCCL, any of them would hang or corrupt data."""
    collectives, transfers = collections.defaultdict(list), collections.defaultdict(list)
    for message in messages:
        communicator, rank, peer = message.communicator, message.rank, message.peer
        earlier = collectives[communicator, rank]
        if message.name in ("send", "receive"):
            route = (rank, peer) if message.name == "send" else (peer, rank)
            # Both ends must also come after the same number of collectives.
            transfers[communicator, route, message.name].append((message.size, message.dtype, len(earlier)))
        else:
            earlier.append((message.name, message.size, message.dtype, peer))

    problems = []
    for communicator, ranks in {message.communicator: message.ranks for message in messages}.items():
        for rank in range(1, ranks):
            first, other = collectives[communicator, 0], collectives[communicator, rank]
            if first != other:
                problems.append(f"rank 0 has the collectives {first}, but rank {rank} has {other}")
        for route in itertools.product(range(ranks), repeat=2):
            sent, received = transfers[communicator, route, "send"], transfers[communicator, route, "receive"]
            if sent != received:
                problems.append(f"rank {route[0]} sends {sent}, but rank {route[1]} receives {received}")
    return problems
