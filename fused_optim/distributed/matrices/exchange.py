"""Takes sharded matrices to their owners, orthogonalises them there, and brings the pieces back.

Each piece is divided by its whole matrix's norm before it is rounded to the iteration's dtype, so it is
rounded once, as in a single process.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fused_optim_kernels import newton_schulz
from fused_optim_kernels.copies import Copies
from fused_optim_kernels.interface import Backend, Pass
from fused_optim_kernels.table import Operand, Operands, Row, Table, upload_integers, wide_dtype

from ...algorithms.base import Dtypes, OnePass
from ...algorithms.matrix_batches import MatrixBucket, in_batches
from ...algorithms.muon import noise_stream
from ...tuning import Tuner
from ..rank_group import Team
from .ownership import Job, Lane, Shared
from .pieces import Piece

_IN_FLIGHT = 3  # while one round is computed, the next arrives and the last leaves
_BUFFER_ALIGNMENT = 256

DtypeKey = tuple[tuple[Operand, torch.dtype], ...]


class Traveller(NamedTuple):
    """A weight with sharded matrices, and this rank's shard of it, which may be empty."""

    shared: Shared
    whole: Row
    dtypes: Dtypes

    def rows(self) -> Iterator[tuple[Job, Piece, Row]]:
        spans, regions, number = self.shared.sharding.spans(), self.whole.regions, 0
        for job in self.shared.jobs:
            for piece in job.part.pieces(spans):
                placed = {op: job.part.in_shard(piece, job.batch, region) for op, region in regions.items()}
                noise_id, number = noise_stream(self.whole.noise_id, number), number + 1
                yield job, piece, Row(self.whole.owner, piece.shape, placed, noise_id, job.part.gain)


class _Batch:
    """Matrices of one shape that this rank owns in a round."""

    def __init__(
        self, bucket: MatrixBucket, matrices: Sequence[list[tuple[Job, Piece, int]]], device: torch.device
    ):
        self._bucket, self._count = bucket, len(matrices)
        boxes = [
            (piece.shape, job.part.in_message(piece, offset), job.part.in_slot(piece, slot))
            for slot, pieces in enumerate(matrices)
            for job, piece, offset in pieces
        ]
        self._to_slots = Copies(boxes, bucket.dtype, device)
        self._to_message = Copies(
            [(shape, slot, message) for shape, message, slot in boxes], bucket.dtype, device
        )
        self.workspace_bytes = len(matrices) * newton_schulz.workspace_bytes(*bucket[:3])

    def bind(self, scratch: Tensor, tuner: Tuner) -> None:
        self._slots, self._iteration = self._bucket.bind(self._count, scratch, tuner)

    def run(self, backend: Backend, inbox: Tensor) -> None:
        self._to_slots.run(backend, inbox, self._slots.zero_())
        self._iteration.run()
        self._to_message.run(backend, self._iteration.result, inbox)


def _lay_out(sizes_by_rank: Sequence[tuple[int, int]], ranks: int) -> tuple[list[int], list[int]]:
    """Places pieces, given as (rank, size), in a buffer sorted by rank. Returns offsets and ranks' totals."""
    offsets, totals, end = [0] * len(sizes_by_rank), [0] * ranks, 0
    for index in sorted(range(len(sizes_by_rank)), key=lambda index: sizes_by_rank[index][0]):
        rank, size = sizes_by_rank[index]
        offsets[index], end = end, end + size
        totals[rank] += size
    return offsets, totals


class _Round:
    """The outbox holds this rank's pieces, and the inbox its matrices. Results return in place."""

    def __init__(
        self,
        sent: Sequence[tuple[Traveller, Job, Piece, Row]],
        owned: Sequence[tuple[Shared, Job]],
        lane: Lane,
        ranks: int,
        cap: int,
    ):
        pairs = [(t.shared.sharding.grid.rank_at[job.owner], piece.message_size) for t, job, piece, _ in sent]
        offsets, self.outbox_sizes = _lay_out(pairs, ranks)
        by_dtypes: dict[DtypeKey, list[tuple[Row, int]]] = defaultdict(list)
        for (traveller, job, piece, row), offset in zip(sent, offsets):
            row = row._replace(regions=row.regions | {Operand.MATRIX: job.part.in_message(piece, offset)})
            by_dtypes[(*traveller.dtypes.items(), (Operand.MATRIX, lane.dtype))].append((row, job.norm_slot))
        self.tables = [
            (
                Table([row for row, _ in rows], dict(key), lane.device),
                upload_integers([n for _, n in rows], lane.device),
            )
            for key, rows in by_dtypes.items()
        ]

        arriving = [
            (number, shared.sharding.grid.rank_at[place], job, piece)
            for number, (shared, job) in enumerate(owned)
            for place in shared.sharding.grid.places_along(shared.cut_axes, job.owner)
            for piece in job.part.pieces(shared.sharding.spans(place))
        ]
        offsets, self.inbox_sizes = _lay_out([(rank, p.message_size) for _, rank, _, p in arriving], ranks)
        by_bucket: dict[MatrixBucket, dict[int, list[tuple[Job, Piece, int]]]] = defaultdict(dict)
        for (number, _, job, piece), offset in zip(arriving, offsets):
            by_bucket[job.part.bucket].setdefault(number, []).append((job, piece, offset))
        self.batches = [
            _Batch(bucket, batch, lane.device)
            for bucket, matrices in by_bucket.items()
            for batch in in_batches(list(matrices.values()), bucket, cap)
        ]


class Exchange:
    """Every rank of the team runs the same collectives, whatever it holds and whichever gradients exist.

    Attributes:
        momenta: Updates that must run first, each with its parameters' number of replicas.
    """

    def __init__(
        self, travellers: Sequence[Traveller], lane: Lane, team: Team, rounds: int, norm_count: int, cap: int
    ):
        self._lane, self._team = lane, team
        sent: list[list[tuple[Traveller, Job, Piece, Row]]] = [[] for _ in range(rounds)]
        owned: list[list[tuple[Shared, Job]]] = [[] for _ in range(rounds)]
        by_kind: dict[tuple[DtypeKey, int], list[tuple[Row, int]]] = defaultdict(list)
        for traveller in travellers:
            shared = traveller.shared
            kind = tuple(traveller.dtypes.items()), shared.sharding.replicas
            axes = shared.sharding.axes(None)
            for job in shared.jobs:
                if job.owner == shared.sharding.grid.place:
                    owned[job.round].append((shared, job))
            for job, piece, row in traveller.rows():
                # Every replica keeps the momentum, but only the owner's is measured and sent.
                is_sent = shared.is_in_replica(job, axes)
                by_kind[kind].append((row, job.norm_slot if is_sent else norm_count))
                if is_sent:
                    sent[job.round].append((traveller, job, piece, row))

        self.momenta: list[tuple[OnePass, int]] = []
        self._slots: list[Tensor] = []
        for (dtypes, replicas), rows in by_kind.items():
            table = Table([row for row, _ in rows], dict(dtypes), lane.device)
            self.momenta.append((OnePass(Pass.MOMENTUM, table), replicas))
            self._slots.append(upload_integers([slot for _, slot in rows], lane.device))
        self._sums = torch.zeros(norm_count + 1, dtype=wide_dtype(lane.device), device=lane.device)
        self.rounds = [_Round(*pair, lane, team.size, cap) for pair in zip(sent, owned)]

        def largest(sizes: Callable[[_Round], list[int]]) -> int:
            return _aligned(max((sum(sizes(one)) for one in self.rounds), default=0) * lane.dtype.itemsize)

        self._box_bytes = [largest(lambda r: r.outbox_sizes), largest(lambda r: r.inbox_sizes)]
        self._box_bytes *= min(_IN_FLIGHT, rounds)
        scratch = max((batch.workspace_bytes for one in self.rounds for batch in one.batches), default=0)
        self.workspace_bytes = sum(self._box_bytes) + scratch

    def bind(self, workspace: Tensor, tuner: Tuner) -> None:
        for one in self.rounds:
            for batch in one.batches:
                batch.bind(workspace[sum(self._box_bytes) :], tuner)

    def run(self, backend: Backend, operands: Operands, workspace: Tensor) -> None:
        self._sums.zero_()
        for (momentum, _), slots in zip(self.momenta, self._slots):
            # Unlike `index_add_`, this adds in a fixed order on a GPU.
            self._sums.index_put_((slots,), momentum.table.row_sums, accumulate=True)
        self._team.reduce(self._sums)

        boxes = workspace[: sum(self._box_bytes)].split(self._box_bytes)
        flights = [
            self._fly(one, backend, operands, *boxes[2 * (index % _IN_FLIGHT) :][:2])
            for index, one in enumerate(self.rounds)
        ]
        for tick in range(len(flights) + _IN_FLIGHT - 1):
            for index in range(tick, tick - _IN_FLIGHT, -1):  # the newest first, so that it travels meanwhile
                if 0 <= index < len(flights):
                    next(flights[index], None)

    def _fly(
        self, one: _Round, backend: Backend, operands: Operands, outbox: Tensor, inbox: Tensor
    ) -> Iterator[None]:
        """One round, which yields while its messages travel."""
        outbox = outbox.view(self._lane.dtype)[: sum(one.outbox_sizes)]
        inbox = inbox.view(self._lane.dtype)[: sum(one.inbox_sizes)]
        for table, slots in one.tables:
            torch.index_select(self._sums, 0, slots, out=table.row_sums)
            backend.update(Pass.PACK, table, operands, outbox)
        wait = self._team.start_swap(inbox, one.inbox_sizes, outbox, one.outbox_sizes)
        yield
        wait()
        for batch in one.batches:
            batch.run(backend, inbox)
        wait = self._team.start_swap(outbox, one.outbox_sizes, inbox, one.inbox_sizes)
        yield
        wait()
        for table, _ in one.tables:
            backend.update(Pass.APPLY, table, operands, outbox)


def _aligned(size: int) -> int:
    return -(-size // _BUFFER_ALIGNMENT) * _BUFFER_ALIGNMENT
