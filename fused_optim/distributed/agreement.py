"""The ranks of a stage check that they have the same parameters, and settle what they must all know."""

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ..algorithms.base import Rule
from ..common.errors import blaming
from ..common.param_groups import Group, list_params
from ..tensors import dtensor
from ..tensors.gradients import gradient_of
from ..tensors.memory import check_addressable, check_writable
from ..tensors.sharding import Grid, Sharding
from .parallelism import Parallelism
from .rank_group import Team

Oddity = tuple[tuple[Any, ...], torch.dtype]  # the placements and dtype of a gradient unlike its parameter

_SAMPLES = 8
_DRIFT = 0.1  # replicas may have drifted apart by rounding, but unrelated values differ by more


class Held(NamedTuple):
    """A parameter that the step covers on this rank."""

    param: Tensor
    name: str
    position: int  # among all the optimizer's parameters
    group: int
    rule: Rule | None
    sharding: Sharding

    @property
    def is_common(self) -> bool:
        """Whether every rank of the stage has a counterpart of it."""
        return bool(self.sharding.cuts)


def is_covered(param: Any) -> bool:
    if is_lazy(param) or (dtensor.is_dtensor(param) and param.device_mesh.get_coordinate() is None):
        return False
    return bool(param.requires_grad or gradient_of(param) is not None)


def oddity(param: Any) -> Oddity | None:
    grad = gradient_of(param)
    if dtensor.is_dtensor(grad) and dtensor.is_dtensor(param) and grad.placements != param.placements:
        return tuple(grad.placements), grad.dtype
    return None


def check_global_gradient(param: Any, name: str) -> None:
    grad = gradient_of(param)
    if dtensor.is_dtensor(grad) != dtensor.is_dtensor(param):
        raise RuntimeError(f"{name}: one of the parameter and its gradient is a DTensor, but not the other.")
    if dtensor.is_dtensor(grad) and grad.device_mesh != param.device_mesh:
        raise RuntimeError(
            f"{name}: the gradient is on {grad.device_mesh}, but the parameter on {param.device_mesh}."
        )
    if grad.shape != param.shape:
        raise RuntimeError(
            f"{name}: the gradient has shape {tuple(grad.shape)}, but the parameter has {tuple(param.shape)}."
        )
    check_addressable(f"{name}: the gradient", dtensor.local(grad), dtensor.local(param).device)


def find_held(
    groups: Sequence[Group], rules: Sequence[Rule | None], how: Parallelism, team: Team
) -> list[Held]:
    held, grids = [], dict[Any, Grid]()
    for position, (param, name, group) in enumerate(list_params(groups)):
        if is_covered(param):
            values = dtensor.local(param)
            check_writable(f"{name}: the parameter", values, values.device)
            with blaming(name):
                if rule := rules[group]:
                    rule.check(param)
                held.append(Held(param, name, position, group, rule, how.sharding(param, name, team, grids)))
    for one in held:
        if gradient_of(one.param) is not None:
            check_global_gradient(one.param, one.name)
    return held


class Agreement:
    """Building one is a collective. Its numbering is that of `common`, which is the same on every rank.

    Attributes:
        oddities: The gradients that must be brought to their parameters' placements, by number.
    """

    def __init__(self, team: Team, held: list[Held], settings: str, earlier: Mapping[int, Oddity]):
        """`earlier` has the oddities seen so far, by the parameter's id."""
        self._team, self.held = team, held
        self.common = [one for one in held if one.is_common]
        self.own = [one for one in held if not one.is_common]
        grids = list(dict.fromkeys(one.sharding.grid for one in self.common))
        lines = self._describe(settings, grids)
        seen = {
            number: oddity(one.param)
            for number, one in enumerate(self.common)
            if gradient_of(one.param) is not None
        }
        news = {
            number: odd for number, odd in seen.items() if odd or id(self.common[number].param) in earlier
        }
        digest = hashlib.sha256("\n".join(lines).encode()).digest()
        digests, leaders, reports = zip(
            *team.gather_objects((digest, [min(g.place_of) for g in grids], news))
        )
        if len(set(digests)) > 1:
            raise self._disagreement(lines, digests)

        # Where a mesh covers part of the stage, each of its like has a number.
        self._copy_of = {
            grid: sorted(set(lowest)).index(min(grid.place_of)) for grid, lowest in zip(grids, zip(*leaders))
        }
        self.slots, self.slot_count = self.number([1] * len(self.common))
        known = {n: earlier.get(id(one.param)) for n, one in enumerate(self.common)}
        known |= {number: odd for report in reports for number, odd in report.items()}
        self.oddities = {number: odd for number, odd in known.items() if odd}
        with team.failing_together():
            for number, odd in seen.items():
                if odd != known[number]:
                    raise RuntimeError(
                        f"{self.common[number].name}: ranks disagree on its gradient's placements."
                    )

    def number(self, counts: Sequence[int]) -> tuple[list[int], int]:
        """Gives each copy of parameter i `counts[i]` places in a vector. Returns our first, and its size."""
        starts, total = [], 0
        for one, count in zip(self.common, counts):
            grid = one.sharding.grid
            starts.append(total + self._copy_of[grid] * count)
            total += self._team.size // len(grid) * count
        return starts, total

    def _describe(self, settings: str, grids: list[Grid]) -> list[str]:
        orders = {
            grid: hash(tuple(grid.place_of)) if len(grid) == self._team.size else None for grid in grids
        }
        devices = list(dict.fromkeys(dtensor.local(one.param).device for one in self.common))
        lines = [settings]
        for one in self.common:
            sharding, device = one.sharding, dtensor.local(one.param).device
            name = "a marked parameter" if sharding.is_marked else one.name
            placements = getattr(one.param, "placements", "ZeRO-1" if sharding.is_zero else "plain")
            lines.append(
                f"{name}: {sharding.shape}, {one.param.dtype}, on {device.type}, {placements}, "
                f"mesh {sharding.grid.sizes}, {sharding.copies} copies | "
                f"{one.rule}, device {devices.index(device)}, order {orders[sharding.grid]}"
            )
        return lines

    def _disagreement(self, lines: list[str], digests: Sequence[bytes]) -> RuntimeError:
        team, other = self._team, next(rank for rank, digest in enumerate(digests) if digest != digests[0])
        everyones = team.gather_objects(lines if team.rank in (0, other) else None)
        pairs = itertools.zip_longest(
            everyones[0], everyones[other], fillvalue="no more trainable parameters"
        )
        first, second = next(pair for pair in pairs if pair[0] != pair[1])
        if (short := (first.partition(" | ")[0], second.partition(" | ")[0]))[0] != short[1]:
            first, second = short
        return RuntimeError(
            f"Ranks disagree on the optimizer. Rank {team.global_ranks[0]} has {first}, where rank "
            f"{team.global_ranks[other]} has {second}. If they are pipeline stages, pass pipeline_group, and "
            "each stage's own process_group. If a parameter is a rank's own, list it in replicas."
        )

    def check_replicas(self) -> None:
        """Nothing shows that a plain tensor is a rank's own, such as an expert's, except its values."""
        presumed = [
            one
            for one in self.common
            if not one.sharding.is_marked and (one.sharding.copies > 1 or not dtensor.is_dtensor(one.param))
        ]
        if not presumed or self._team.size == 1:
            return
        tables = []
        for one in presumed:
            grid, is_plain = one.sharding.grid, not dtensor.is_dtensor(one.param)
            table = torch.full((1 if is_plain else len(grid), 2, _SAMPLES), -torch.inf, device="cpu")
            sample = _sample(dtensor.local(one.param))
            table[0 if is_plain else list(grid.rank_at).index(grid.place)] = torch.stack([sample, -sample])
            tables.append(table)
        extremes = self._team.reduce(torch.cat(tables), "MAX").split([len(table) for table in tables])
        for one, table in zip(presumed, extremes):
            if table.sum(1).norm() > _DRIFT * table.abs().amax(1).norm():
                raise RuntimeError(
                    f"{one.name}: ranks hold different values of it, but it is taken to be the same on all. "
                    "Broadcast it, or if it is a rank's own, as an expert is, list it in replicas."
                )


def _sample(values: Tensor) -> Tensor:
    if not values.numel():
        return torch.zeros(_SAMPLES, device="cpu")
    positions = torch.arange(_SAMPLES, device=values.device) * (values.numel() - 1) // (_SAMPLES - 1)
    return values.detach().take(positions).real.to("cpu", torch.float32).nan_to_num(0, 0, 0)
