"""This reports the last step's norms, by turning the ranks' sums into those of whole parameters."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from fused_optim_kernels.eager import masters
from fused_optim_kernels.norms import sum_squares
from fused_optim_kernels.table import Norm

from ..algorithms import Algorithm, MatrixAlgorithm
from ..common.param_groups import list_params
from ..distributed.rank_group import RankGroup
from ..planning.norm_sums import IS_UPDATED
from ..planning.operands import ParamInfo
from ..state.formats import MASTER_KEY
from ..state.store import StateStore
from ..tensors import dtensor, memory
from ..tensors.sharding import Sharding
from .norms import Norms, ParamNorms
from .record import StepRecord
from .runtime import Runtime

Totals = dict[str, list[float]]
"""This has, by name, the sum of squares of each `Norm`, and the number of elements."""

Names = Sequence[Sequence[str] | None]
"""This has each optimizer's names for its parameters, if they are not those in its groups."""


def norms(runtimes: Sequence[Runtime], names: Names) -> Norms:
    problem = (
        "norms() needs a step that tracked the norms. Pass track_norms=True, or set optimizer.track_norms = "
        "True, on every rank, and then take a step."
    )
    record = _require(runtimes, lambda record: record.is_tracked, problem)
    found = {
        name: ParamNorms(math.sqrt(gradient), math.sqrt(update), math.sqrt(weight), round(numel))
        for name, (gradient, update, weight, numel) in _totals(runtimes, names, with_weights=True).items()
    }
    return Norms(found, record.was_skipped())


def nonfinite_gradients(runtimes: Sequence[Runtime], names: Names) -> list[str]:
    problem = (
        "nonfinite_gradients() needs a step that checked the gradients. Take a step first. With "
        "skip_nonfinite=False, also set max_grad_norm or track_norms."
    )
    first = runtimes[0].last
    if first and first.norm and first.norm.sum_squares.isfinite():  # as it then is on every rank
        return []
    _require(runtimes, lambda record: record.has_gradients or (record.may_skip and not record.norm), problem)
    totals = _totals(runtimes, names, with_weights=False)
    return [name for name, own in totals.items() if not math.isfinite(own[Norm.GRADIENT])]


def _require(runtimes: Sequence[Runtime], test: Callable[[StepRecord], bool], problem: str) -> StepRecord:
    """Returns the first optimizer's record. If one rank's step fails the test, all raise."""
    records = [runtime.last for runtime in runtimes if runtime.last]
    fails = len(records) < len(runtimes) or not all(map(test, records))
    for group in (records[0].stage, records[0].pipeline) if records else ():
        fails = group.any_of([fails])[0] if group else fails
    if fails:
        raise RuntimeError(problem)
    return records[0]


def _totals(runtimes: Sequence[Runtime], names: Names, *, with_weights: bool) -> Totals:
    """Adds up the ranks' shares. It is a collective of the stage, and then of the pipeline."""
    totals: Totals = {}
    pipeline, uses = None, Counter[str]()
    for runtime, own_names in zip(runtimes, names):
        assert runtime.last
        totals |= _over_stage(list(_shares(runtime, own_names, with_weights, uses)), runtime.last.stage)
        pipeline = pipeline or runtime.last.pipeline
    if pipeline is None:
        return totals
    stages = pipeline.all_gather_objects(totals)
    uses = Counter(name for stage in stages for name in stage)
    return {
        f"stage{number}.{name}" if uses[name] > 1 else name: values
        for number, stage in enumerate(stages)
        for name, values in stage.items()
    }


class _Share(NamedTuple):
    """This is what this rank adds to one parameter's `Totals`."""

    name: str
    sharding: Sharding
    values: list[float]


def _unique(name: str, uses: Counter[str]) -> str:
    """Numbers a name that has been used, in this optimizer or in another of the same step."""
    uses[name] += 1
    return name if uses[name] == 1 else _unique(f"{name}#{uses[name]}", uses)


def _shares(
    runtime: Runtime, names: Sequence[str] | None, with_weights: bool, uses: Counter[str]
) -> Iterator[_Share]:
    record, groups, store = runtime.last, runtime.run.groups, runtime.run.store
    assert record
    infos = {id(info.param): info for some in record.infos for info in some}
    sums: dict[int, list[float]] = {}
    nothing = [0.0] * (IS_UPDATED + 1)
    for one in record.sums:  # a step inside the backward pass may have several for a parameter
        for key, values in zip((id(info.param) for info in one.infos), one.collect().T.tolist()):
            sums[key] = list(map(sum, zip_longest(sums.get(key, nothing), values, fillvalue=0.0)))
    scale = record.norm.loss_scale.item() if record.norm and record.norm.loss_scale is not None else 1.0

    for position, (param, name, group) in enumerate(list_params(groups)):
        info = infos.get(id(param))
        if info is None:  # a local plan leaves out what has never had a gradient
            if record.stage or is_lazy(param) or not param.requires_grad:
                continue
            info = ParamInfo(param, name, position, group, Algorithm(), Sharding.alone(param), 0)
        name = _unique(names[position] if names else name, uses)
        own, sharding = sums.get(id(param), nothing), info.sharding
        # Of a mesh's replicas, only a matrix's owner updates it.
        writers = sharding.copies if isinstance(info.algorithm, MatrixAlgorithm) else sharding.replicas
        values = [own[Norm.GRADIENT] / scale**2 / sharding.replicas, own[Norm.UPDATE] / writers]
        if own[IS_UPDATED] or not with_weights:
            values.append(own[Norm.WEIGHT] / writers)
        else:
            values.append(_weight_squares(info, store) / sharding.replicas)
        values.append(sharding.local(param).numel() / sharding.replicas)
        yield _Share(name, sharding, values)


def _weight_squares(info: ParamInfo, store: StateStore) -> float:
    """Sums the squares of a weight that no kernel has passed over in this step."""
    weight = info.sharding.local(info.param).detach()
    if weight.is_meta or not memory.is_backed(weight):
        return torch.nan
    master = dtensor.local(store.entries.get(info.param, {}).get(MASTER_KEY))
    if isinstance(master, Tensor) and store.precision.master(weight.dtype):
        if not memory.is_backed(master):
            return torch.nan
        weight = masters.join(weight, master.to(weight.device).view(weight.shape))
    return sum_squares([weight]).item()


def _over_stage(shares: Sequence[_Share], stage: RankGroup | None) -> Totals:
    """Sums over a stage. Ranks' own parameters of one name, such as experts, count as the parts of one."""
    if stage is None:
        return {share.name: share.values for share in shares}
    sizes = {share.name: torch.Size(share.sharding.shape).numel() for share in shares}
    # The others' names are known to be the same on every rank, and so need not travel.
    own = {s.name: sizes[s.name] for s in shares if s.sharding.is_marked or not s.sharding.is_common}
    names = [name for name in sizes if name not in own]
    everyones = {name: size for theirs in stage.all_gather_objects(own) for name, size in theirs.items()}
    names, sizes = list(dict.fromkeys([*names, *everyones])), sizes | everyones
    if not names:
        return {}
    by_name = {share.name: share.values for share in shares}
    rows = [by_name.get(name, [0.0] * (len(Norm) + 1)) for name in names]
    table = stage.all_reduce(torch.tensor(rows, dtype=torch.float64, device="cpu"))
    # A weight that is tied to another stage's has had only this stage's share counted.
    copies = table.new_tensor([sizes[name] for name in names]) / table[:, -1]
    return dict(zip(names, (table * copies.nan_to_num(1).round().clamp(min=1)[:, None]).tolist()))
