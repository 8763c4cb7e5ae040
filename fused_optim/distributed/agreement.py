"""Checks that the ranks of a stage have the same parameters, and shares what they must all know."""

import bisect
import hashlib
import itertools
import zlib
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..algorithms import Algorithm
from ..common.param_groups import Group, error_context, list_params
from ..planning.operands import DeviceOperands, ParamInfo
from ..state.noise import noise_id_of
from ..tensors import dtensor
from ..tensors.gradients import gradient_of, is_covered
from ..tensors.memory import check_addressable, check_writable
from ..tensors.sharding import Mesh
from .parallelism import Parallelism
from .rank_group import RankGroup

GradPlacement = tuple[tuple[Any, ...], torch.dtype]
"""This is the placements and dtype of a gradient that is placed differently from its parameter."""

_Seen = Mapping[int, GradPlacement | None]  # by the parameter's number

_SAMPLES = 8
_DRIFT = 0.1  # replicas may have drifted apart by rounding, but unrelated values differ by more


class NoiseSalt(NamedTuple):
    """A NoiseSalt makes an optimizer's rounding noise differ from its siblings' and from other stages'."""

    value: int = 0
    has_stages: bool = False
    late: Container[
        str
    ] = ()  # the parameters that draw by name, since their places depend on when they joined


def grad_placement(param: Any) -> GradPlacement | None:
    """Returns the gradient's placements and dtype, or `None` if it is placed as its parameter is."""
    grad = gradient_of(param)
    if dtensor.is_dtensor(grad) and dtensor.is_dtensor(param) and grad.placements != param.placements:
        return tuple(grad.placements), grad.dtype
    return None


def check_global_gradient(param: Any, name: str) -> None:
    grad = gradient_of(param)
    if dtensor.is_dtensor(grad) != dtensor.is_dtensor(param):
        raise RuntimeError(
            f"{name}: the parameter and its gradient must both be DTensors, or neither, but only one of them "
            "is."
        )
    if dtensor.is_dtensor(grad) and grad.device_mesh != param.device_mesh:
        raise RuntimeError(
            f"{name}: the gradient is on {grad.device_mesh}, but the parameter on {param.device_mesh}."
        )
    if grad.shape != param.shape:
        raise RuntimeError(
            f"{name}: the gradient has shape {tuple(grad.shape)}, but the parameter has {tuple(param.shape)}."
        )
    check_addressable(f"{name}: the gradient", dtensor.local(grad), dtensor.local(param).device)


def find_params(
    groups: Sequence[Group], algorithms: list[Algorithm], how: Parallelism, stage: RankGroup, salt: NoiseSalt
) -> list[ParamInfo]:
    """Checks and returns the parameters that the step covers on this rank."""
    infos, meshes, common, alike = [], dict[Any, Mesh](), 0, Counter[Any]()
    early = -1
    for position, (param, name, group) in enumerate(list_params(groups)):
        early += name not in salt.late
        if is_covered(param) and not how.steps_none_of(param):
            values = dtensor.checked_local(f"{name}: the parameter", param)
            check_writable(f"{name}: the parameter", values, values.device)
            with error_context(name):
                sharding = how.sharding(param, name, stage, meshes)
                algorithms[group].check(param, sharding.shape)
            # Replicas must draw the same rounding noise, whatever parameters of their own they have.
            shard = [index for index, placed in zip(sharding.mesh.coordinate, sharding.placements) if placed]
            stream: object = name if name in salt.late else common
            if sharding.is_marked and sharding.copies == 1:
                stream = (
                    stage.global_ranks[min(sharding.mesh.coordinate_of)],
                    name if name in salt.late else early,
                )
            elif sharding.is_marked:  # its copies may have other names and positions, but have its shape
                alike[sharding.shape, sharding.copies] += not salt.has_stages
                stream = sharding.shape, alike[sharding.shape, sharding.copies]
            is_shared = sharding.is_marked and sharding.copies > 1
            noise_id = zlib.crc32(repr((stream, shard)).encode(), 0 if is_shared else salt.value)
            if how.rounds_as_if_alone(param, name):
                noise_id = noise_id_of(early, name, salt.late, salt.value)
            infos.append(ParamInfo(param, name, position, group, algorithms[group], sharding, noise_id))
            common += sharding.is_common and name not in salt.late
    for info in infos:
        if gradient_of(info.param) is not None:
            check_global_gradient(info.param, info.name)
    return infos


class Agreement:
    """An Agreement records the parameters that the ranks of a stage share. Making one is a collective.

    A parameter's number is its index in `common`, which is the same on every rank.

    Attributes:
        grad_placements: The placements of the gradients that must be redistributed, by number.
        replicated: The plain tensors of which every rank has a copy, each with the index of its flag.
    """

    def __init__(
        self, stage: RankGroup, params: list[ParamInfo], settings: str, earlier: Mapping[int, GradPlacement]
    ):
        """Compares the ranks. `earlier` has the gradient placements seen so far, by parameter id."""
        self._stage, self.params = stage, params
        self.common = [one for one in params if one.sharding.is_common]
        self.own = [one for one in params if not one.sharding.is_common]
        self.groups = list(dict.fromkeys(one.group for one in self.common))
        meshes = list(dict.fromkeys(one.sharding.mesh for one in self.common))
        lines = self._describe(settings, meshes)
        given = [(n, one.param) for n, one in enumerate(self.common) if gradient_of(one.param) is not None]
        seen = {number: grad_placement(param) for number, param in given}
        news = {number: seen[number] for number, param in given if seen[number] or id(param) in earlier}
        digest = hashlib.sha256("\n".join(lines).encode()).digest()
        report = digest, [min(mesh.coordinate_of) for mesh in meshes], news
        digests, leaders, reports = zip(*stage.all_gather_objects(report))
        if len(set(digests)) > 1:
            raise self._disagreement(lines, digests)

        # A mesh that covers only part of the stage has copies on the other ranks. This numbers ours.
        self._copy_of = {
            mesh: sorted(set(lowest)).index(min(mesh.coordinate_of))
            for mesh, lowest in zip(meshes, zip(*leaders))
        }
        self.flag_indices, self.flag_count = self.number([1] * len(self.common))
        self.replicated = [pair for pair in zip(self.common, self.flag_indices) if self._is_on_all(pair[0])]
        self.grad_placements = self._merge_placements(earlier, reports, seen)

    def _is_on_all(self, one: ParamInfo) -> bool:
        is_plain = not (dtensor.is_dtensor(one.param) or one.sharding.is_marked)
        return is_plain and len(one.sharding.mesh) == self._stage.size == one.sharding.mesh.sizes[-1]

    def _merge_placements(
        self, earlier: Mapping[int, GradPlacement], reports: Sequence[_Seen], seen: _Seen
    ) -> dict[int, GradPlacement]:
        """Merges all the ranks' reports, and raises on every rank if one has `seen` something else."""
        known = {n: earlier.get(id(one.param)) for n, one in enumerate(self.common)}
        known |= {number: placed for report in reports for number, placed in report.items()}
        with self._stage.failing_together():
            for number, placed in seen.items():
                if placed != known[number]:
                    raise RuntimeError(
                        f"{self.common[number].name}: ranks disagree on the DTensor placements of this "
                        "parameter's gradient."
                    )
        return {number: placed for number, placed in known.items() if placed}

    def number(self, counts: Sequence[int]) -> tuple[list[int], int]:
        """Gives each copy of parameter i `counts[i]` entries of a vector. Returns our starts and its size."""
        starts, total = [], 0
        for one, count in zip(self.common, counts):
            mesh = one.sharding.mesh
            starts.append(total + self._copy_of[mesh] * count)
            total += self._stage.size // len(mesh) * count
        return starts, total

    def _describe(self, settings: str, meshes: list[Mesh]) -> list[str]:
        orders = {mesh: hash(tuple(mesh.coordinate_of)) for mesh in meshes if len(mesh) == self._stage.size}
        devices = list(dict.fromkeys(dtensor.local(one.param).device for one in self.common))
        lines = [settings]
        for one in self.common:
            sharding, device = one.sharding, dtensor.local(one.param).device
            name = "a marked parameter" if sharding.is_marked else one.name
            placements = getattr(one.param, "placements", "ZeRO-1" if sharding.is_zero else "plain")
            lines.append(
                f"{name}: {sharding.shape}, {one.param.dtype}, on {device.type}, {placements}, "
                f"mesh {sharding.mesh.sizes}, {sharding.copies} copies | {sharding.placements}, "
                f"{one.algorithm}, {len(one.algorithm.slots)} moments, "
                f"device {devices.index(device)}, order {orders.get(sharding.mesh)}"
            )
        return lines

    def _disagreement(self, lines: list[str], digests: Sequence[bytes]) -> RuntimeError:
        stage, other = self._stage, next(rank for rank, digest in enumerate(digests) if digest != digests[0])
        everyones = stage.all_gather_objects(lines if stage.rank in (0, other) else None)
        nothing = "no more trainable parameters"
        pairs = itertools.zip_longest(everyones[0], everyones[other], fillvalue=nothing)
        first, second = next(pair for pair in pairs if pair[0] != pair[1])
        hint, short = "", (first.partition(" | ")[0], second.partition(" | ")[0])
        if short[0] != short[1]:
            first, second = short
            hint = (
                "If these ranks are pipeline stages, pass pipeline_group, and each stage's own "
                "process_group. If a parameter exists on only some ranks, list it in replicas."
            )
        return RuntimeError(
            f"Ranks disagree on the optimizer. Rank {stage.global_ranks[0]} has {first}, where rank "
            f"{stage.global_ranks[other]} has {second}.{hint}"
        )

    def check_step_counts(self, plans: Sequence[DeviceOperands]) -> None:
        """Raises if ranks that share a parameter have taken different numbers of steps with it."""
        counts = {info.position: n for one in plans for info, n in zip(one.infos, _read(one.steps))}
        table = torch.full((2, self.flag_count), -torch.inf, device="cpu")
        own = torch.tensor([counts[one.position] for one in self.common], dtype=table.dtype, device="cpu")
        table[:, self.flag_indices] = torch.stack([own, -own])
        most, least = self._stage.all_reduce(table, "MAX").tolist()
        if differing := [index for index in range(self.flag_count) if most[index] > -least[index]]:
            firsts = [i - self._copy_of[one.sharding.mesh] for i, one in zip(self.flag_indices, self.common)]
            name = self.common[bisect.bisect_right(firsts, differing[0]) - 1].name
            raise RuntimeError(
                f"{name}: ranks disagree on its step count, from {-least[differing[0]]:g} to "
                f"{most[differing[0]]:g}. All ranks must load the same checkpoint, and reset the same state."
            )

    def check_replicas(self, checked: Container[str]) -> set[str]:
        """Raises if presumed replicas differ, and returns the names that were not `checked` yet.

        Only its values can show that a plain tensor, such as an expert's, belongs to one rank.
        """
        unknown = (one for one in self.common if not (one.sharding.is_marked or one.name in checked))
        presumed = [one for one in unknown if one.sharding.copies > 1 or not dtensor.is_dtensor(one.param)]
        if not presumed or self._stage.size == 1:
            return set()
        tables = []
        for one in presumed:
            mesh, is_plain = one.sharding.mesh, not dtensor.is_dtensor(one.param)
            replicas = mesh.sizes[-1] if is_plain else 1
            table = torch.full((len(mesh) // replicas, 2, _SAMPLES), -torch.inf, device="cpu")
            sample = _sample(dtensor.local(one.param))
            table[list(mesh.rank_at).index(mesh.coordinate) // replicas] = torch.stack([sample, -sample])
            tables.append(table)
        extremes = self._stage.all_reduce(torch.cat(tables), "MAX").split([len(table) for table in tables])
        for one, table in zip(presumed, extremes):
            if table.sum(1).norm() > _DRIFT * table.abs().amax(1).norm():
                raise RuntimeError(
                    f"{one.name}: ranks hold different values of this parameter, but the optimizer assumes "
                    "that it is the same on all of them. Broadcast it. If it is meant to differ between "
                    "ranks, as an expert does, list it in replicas. If it is a tensor-parallel shard, set "
                    "its tensor-parallel attributes and pass tensor_parallel_group."
                )
        return {one.name for one in presumed}


def _read(counts: Tensor) -> list[float]:
    return counts.tolist()


def _sample(values: Tensor) -> Tensor:
    if not values.numel():
        return torch.zeros(_SAMPLES, device="cpu")
    positions = torch.arange(_SAMPLES, device=values.device) * (values.numel() - 1) // (_SAMPLES - 1)
    return values.detach().take(positions).real.to("cpu", torch.float32).nan_to_num(0, 0, 0)
