"""Takes sharded matrices to their owners, transforms them there, and brings the pieces back.

Each piece is divided by its whole matrix's norm before it is rounded to the transform's dtype, so it is
rounded once, as in a single process.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_optim_kernels.copies import Copies
from fused_optim_kernels.interface import Backend, Pass
from fused_optim_kernels.table import (
    Formats,
    Operand,
    Operands,
    Segment,
    Table,
    sum_dtype,
    upload_integers,
)

from ...algorithms.parts import Piece
from ...algorithms.transforms import BatchKind
from ...planning.matrices import LocalMatrix
from ...planning.operands import LocalParam
from ...planning.stacks import MatrixStack
from ...planning.tasks import MatrixBatch, SinglePass, Task, in_batches
from ...tuning.tuner import Tuner
from ..rank_group import RankGroup
from .ownership import Channel, DistributedWeight, MatrixJob
from .pieces import message_size

_IN_FLIGHT = 3  # while one round is computed, the next arrives and the last leaves
_BUFFER_ALIGNMENT = 256

_Sent = tuple[LocalParam, MatrixJob, Piece, Segment]
_Owned = tuple[str, DistributedWeight, MatrixJob]
MakeStacks = Callable[[Iterable[LocalMatrix], torch.dtype], list[MatrixStack]]
_Received = list[tuple[MatrixJob, Piece, int]]  # one matrix's pieces, each with its offset in the inbox


def _lay_out(sizes_by_rank: Sequence[tuple[int, int]], ranks: int) -> tuple[list[int], list[int]]:
    """Places pieces, given as (rank, size), in a buffer sorted by rank. Returns offsets and ranks' totals."""
    offsets, totals, end = [0] * len(sizes_by_rank), [0] * ranks, 0
    for index in sorted(range(len(sizes_by_rank)), key=lambda index: sizes_by_rank[index][0]):
        rank, size = sizes_by_rank[index]
        offsets[index], end = end, end + size
        totals[rank] += size
    return offsets, totals


def _copies(matrices: Sequence[_Received], channel: Channel) -> tuple[Copies, Copies]:
    """Returns the copies from the inbox to a batch's slots, and those back to the inbox."""
    boxes = [
        (piece.shape, job.part.in_message(piece, offset), job.part.in_slot(piece, slot))
        for slot, pieces in enumerate(matrices)
        for job, piece, offset in pieces
    ]
    back = [(shape, slot, message) for shape, message, slot in boxes]
    return Copies(boxes, channel.dtype, channel.device), Copies(back, channel.dtype, channel.device)


class _Round:
    """A round is one all-to-all to the owners, the transform of their batches, and one all-to-all back.

    The outbox holds this rank's pieces, and the inbox its matrices. Results return in place.
    """

    def __init__(
        self,
        sent: Sequence[_Sent],
        owned: Sequence[_Owned],
        stacked: Sequence[tuple[LocalParam, MatrixJob]],
        channel: Channel,
        ranks: int,
        cap: int,
        make_stacks: MakeStacks,
    ):
        """Plans a round. A rank joins the sums of the `stacked` matrices even if it has no piece of them."""
        pairs = [(p.info.sharding.mesh.rank_at[job.owner], message_size(piece)) for p, job, piece, _ in sent]
        offsets, self.outbox_sizes = _lay_out(pairs, ranks)
        by_formats: dict[tuple[tuple[Any, ...], bool], list[tuple[Segment, int]]] = defaultdict(list)
        segments_of: dict[tuple[int, int], list[Segment]] = defaultdict(list)
        for (param, job, piece, segment), offset in zip(sent, offsets):
            regions = segment.regions | {Operand.MATRIX: job.part.in_message(piece, offset)}
            segment, is_plain = segment._replace(regions=regions), param.info.algorithm.stacked_view is None
            by_formats[(*param.formats.items(), (Operand.MATRIX, channel.dtype)), is_plain].append(
                (segment, job.norm_index)
            )
            segments_of[segment.param_index, job.number].append(segment)
        self.tables = [_table(pairs, dict(key), channel.device) for (key, _), pairs in by_formats.items()]
        self.plain_tables = [table for (table, _), (_, is_plain) in zip(self.tables, by_formats) if is_plain]
        self.stacks = make_stacks(
            (
                LocalMatrix.of(p, job.number, segments_of[p.whole.param_index, job.number])
                for p, job in stacked
            ),
            channel.dtype,
        )

        arriving = [
            (number, weight.sharding.mesh.rank_at[coordinate], job, piece)
            for number, (_, weight, job) in enumerate(owned)
            for coordinate in weight.sharding.mesh.coordinates_along(weight.sharded_axes, job.owner)
            for piece in job.part.pieces(weight.sharding.spans(coordinate))
        ]
        offsets, self.inbox_sizes = _lay_out([(rank, message_size(p)) for _, rank, _, p in arriving], ranks)
        by_kind: dict[BatchKind, dict[int, _Received]] = defaultdict(dict)
        for (number, _, job, piece), offset in zip(arriving, offsets):
            by_kind[job.part.bucket].setdefault(number, []).append((job, piece, offset))
        self.batches = [
            (MatrixBatch(kind, [owned[n][0] for n in some]), *_copies([matrices[n] for n in some], channel))
            for kind, matrices in by_kind.items()
            for some in in_batches(list(matrices), kind, cap)
        ]


def _table(
    pairs: Sequence[tuple[Segment, int]], formats: Formats, device: torch.device
) -> tuple[Table, Tensor]:
    """Returns the segments' table, and the index of each segment's matrix in the vector of norms."""
    segments, norm_indices = zip(*pairs)
    return Table(segments, formats, device), upload_integers(norm_indices, device)


class Exchange(Task):
    """An Exchange runs all the rounds of one channel.

    Every rank of the stage runs the same collectives, whatever it holds and whichever gradients exist.

    Attributes:
        momenta: The tasks that must run before it.
    """

    def __init__(
        self,
        weights: Sequence[tuple[DistributedWeight, LocalParam]],
        channel: Channel,
        stage: RankGroup,
        rounds: int,
        norm_count: int,
        cap: int,
        make_stacks: MakeStacks,
        after_round: Callable[[int, Operands], None],
    ):
        self._channel, self._stage, self._after_round = channel, stage, after_round
        sent: list[list[_Sent]] = [[] for _ in range(rounds)]
        owned: list[list[_Owned]] = [[] for _ in range(rounds)]
        stacked: list[list[tuple[LocalParam, MatrixJob]]] = [[] for _ in range(rounds)]
        by_key: dict[tuple[tuple[Any, ...], int], list[tuple[Segment, int]]] = defaultdict(list)
        for weight, param in weights:
            key, axes = (tuple(param.formats.items()), weight.sharding.replicas), weight.sharding.axes(None)
            for job in weight.jobs:
                if job.owner == weight.sharding.mesh.coordinate:
                    owned[job.round].append((param.info.name, weight, job))
                if param.info.algorithm.stacked_view and weight.is_in_replica(job, axes):
                    stacked[job.round].append((param, job))
            for job, piece, segment in weight.segments(param.whole):
                # Every replica keeps the momentum, but only the owner's is measured and sent.
                is_sent = weight.is_in_replica(job, axes)
                by_key[key].append((segment, job.norm_index if is_sent else norm_count))
                if is_sent:
                    sent[job.round].append((param, job, piece, segment))

        self._measured = [
            _table(pairs, dict(formats), channel.device) for (formats, _), pairs in by_key.items()
        ]
        self.momenta = [
            SinglePass(Pass.MOMENTUM_AND_NORM, table, replicas)
            for (table, _), (_, replicas) in zip(self._measured, by_key)
        ]
        self._sums = torch.zeros(norm_count + 1, dtype=sum_dtype(channel.device), device=channel.device)
        self.rounds = [
            _Round(*lists, channel, stage.size, cap, make_stacks) for lists in zip(sent, owned, stacked)
        ]

        def largest(sizes: Callable[[_Round], list[int]]) -> int:
            return _aligned(max((sum(sizes(one)) for one in self.rounds), default=0) * channel.dtype.itemsize)

        self._box_bytes = [largest(lambda r: r.outbox_sizes), largest(lambda r: r.inbox_sizes)]
        self._box_bytes *= min(_IN_FLIGHT, rounds)
        self.batches = [batch for one in self.rounds for batch, _, _ in one.batches]
        scratch = max((batch.workspace_bytes for batch in self.batches), default=0)
        self.workspace_bytes = sum(self._box_bytes) + scratch

    def bind(self, workspace: Tensor, tuner: Tuner) -> None:
        *self._boxes, scratch = workspace.tensor_split(list(itertools.accumulate(self._box_bytes)))
        for one in self.rounds:
            for batch, _, _ in one.batches:
                batch.bind(scratch, tuner)

    def run(self, backend: Backend, operands: Operands) -> None:
        self._sums.zero_()
        for table, norm_indices in self._measured:
            # Unlike `index_add_`, this adds in a fixed order on a GPU.
            self._sums.index_put_((norm_indices,), table.segment_sums, accumulate=True)
        self._stage.all_reduce(self._sums)

        running = [
            self._run_round(one, backend, operands, *self._boxes[2 * (index % _IN_FLIGHT) :][:2])
            for index, one in enumerate(self.rounds)
        ]
        for tick in range(len(running) + _IN_FLIGHT - 1):
            for index in range(tick, tick - _IN_FLIGHT, -1):  # the newest first, so that it travels meanwhile
                if 0 <= index < len(running):
                    next(running[index], None)
            if tick >= _IN_FLIGHT - 1:
                self._after_round(tick - _IN_FLIGHT + 1, operands)

    def weight_tables(self) -> Iterator[Table]:
        for one in self.rounds:
            yield from one.plain_tables
            yield from (table for stack in one.stacks for table in stack.tables)

    def _run_round(
        self, one: _Round, backend: Backend, operands: Operands, outbox: Tensor, inbox: Tensor
    ) -> Iterator[None]:
        """Runs one round, and yields while its messages travel."""
        outbox = outbox.view(self._channel.dtype)[: sum(one.outbox_sizes)]
        inbox = inbox.view(self._channel.dtype)[: sum(one.inbox_sizes)]
        for table, norm_indices in one.tables:
            torch.index_select(self._sums, 0, norm_indices, out=table.segment_sums)
            backend.update(Pass.PACK, table, operands, outbox)
        wait = self._stage.start_all_to_all(inbox, one.inbox_sizes, outbox, one.outbox_sizes)
        yield
        wait()
        for batch, to_slots, to_inbox in one.batches:
            to_slots.run(backend, inbox, batch.slots.zero_())
            to_inbox.run(backend, batch.transform(), inbox)
        wait = self._stage.start_all_to_all(outbox, one.outbox_sizes, inbox, one.inbox_sizes)
        yield
        wait()
        for table in one.plain_tables:
            backend.update(Pass.APPLY, table, operands, outbox)
        for stack in one.stacks:
            stack.run(operands, outbox)


def _aligned(size: int) -> int:
    return -(-size // _BUFFER_ALIGNMENT) * _BUFFER_ALIGNMENT
