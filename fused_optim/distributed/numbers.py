"""These are the numbers on which the ranks must agree in each step, and which may change in each."""

import itertools
import zlib
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fused_optim_kernels.interface import GROUP_WIDTH, GroupScalar

from .agreement import Agreement
from .rank_group import RankGroup

_NAMES = [column.name.lower() for column in GroupScalar]
_NAMES += [f"number {n + 1} of the rule's options" for n in range(GROUP_WIDTH - len(GroupScalar))]


class Numbers(NamedTuple):
    """This is what one rank's step goes by. Only the groups of parameters that ranks share are compared."""

    of_step: str  # its kind and its limits
    of_groups: Sequence[float] = ()  # groups x GROUP_WIDTH

    def digest(self, agreement: Agreement) -> list[bool]:
        """Returns a hash in which each bit goes with its opposite, so that every rank sees a difference."""
        values = array("f", self.of_groups)  # and not doubles, in which hosts' `cos` may differ
        rows = dict.fromkeys(
            values[i * GROUP_WIDTH : (i + 1) * GROUP_WIDTH].tobytes() for i in agreement.groups
        )
        bits = format(zlib.crc32(b"".join([self.of_step.encode(), *rows])), "032b")
        return [bit == value for bit in bits for value in "01"]

    def _spelt_out(self, agreement: Agreement) -> Iterator[str]:
        yield self.of_step
        values = array("f", self.of_groups)
        for one in agreement.common if values else ():
            for column, name in enumerate(_NAMES):
                yield f"{name}={values[one.group * GROUP_WIDTH + column]:.9g} for {one.name}"

    def disagreement(self, agreement: Agreement, stage: RankGroup) -> RuntimeError:
        """Returns the error that names the first difference. It is a collective."""
        digests = stage.all_gather_objects(self.digest(agreement))
        other = next(rank for rank, digest in enumerate(digests) if digest != digests[0])
        everyones = stage.all_gather_objects(
            list(self._spelt_out(agreement)) if stage.rank in (0, other) else ()
        )
        pairs = itertools.zip_longest(everyones[0], everyones[other])
        first, second = next(pair for pair in pairs if pair[0] != pair[1])
        return RuntimeError(
            f"Ranks disagree on this step, which has changed nothing. Rank {stage.global_ranks[0]} has "
            f"{first}, where rank {stage.global_ranks[other]} has {second}. All ranks must take the same "
            "kind of step, with the same thresholds and options, and must all call step() on any scheduler."
        )
