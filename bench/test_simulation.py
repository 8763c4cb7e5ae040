"""Plans a GPU's Muon step for huge models, on torch's fake process group and meta tensors."""

import contextlib
import copy
import functools
import itertools
import time
from collections import Counter, defaultdict

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore

from bench import shapes
from fused_optim import Muon
from fused_optim.algorithms.selection import ALGORITHMS, read_group
from fused_optim.distributed.agreement import Agreement
from fused_optim.distributed.matrices.ownership import Ownership
from fused_optim.distributed.parallelism import Parallelism
from fused_optim.distributed.planner import sharded_tasks
from fused_optim.distributed.rank_group import RankGroup
from fused_optim.planning.device_plan import DevicePlan
from fused_optim.planning.operands import DeviceOperands, ParamInfo
from fused_optim.state.precision import Precision
from fused_optim.state.store import StateStore
from fused_optim.tensors import dtensor, memory
from fused_optim_kernels.eager import EagerBackend

CAP = 2**30
_names = itertools.count()


class LikeTriton(EagerBackend):
    matrix_dtype, matrix_alignment = torch.float16, 16


class SilentGroup(RankGroup):
    """The fake group moves no data, so every rank is taken to say what this one does."""

    def all_gather_objects(self, value):
        return [value] * self.size


def new_mesh(*shape):
    """torch's caches would take it for an equal mesh of a process group that is gone, but for its names."""
    return init_device_mesh("cpu", shape, mesh_dim_names=tuple(f"dim{next(_names)}" for _ in shape))


def weight(shape, mesh, placements):
    cuts = [dtensor.Placement(p.dim, getattr(p, "split_factor", 1)) for p in placements]
    spans = dtensor.spans_at(shape, cuts, mesh.shape, mesh.get_coordinate())
    own = torch.empty([sum(span.length for span in dim) for dim in spans], device="meta")
    strides = torch.empty(shape, device="meta").stride()
    return torch.nn.Parameter(
        DTensor.from_local(own, mesh, placements, shape=torch.Size(shape), stride=strides)
    )


def llama_fsdp():
    mesh = new_mesh(512)
    return [weight(shape, mesh, [Shard(0)]) for shape, _ in shapes.llama3_70b_matrices()]


def llama_fsdp_tp():
    mesh = new_mesh(64, 8)
    layouts = [_StridedShard(0, split_factor=8), Shard(0)], [Shard(0), Shard(1)]
    return [weight(shape, mesh, layouts[dim]) for shape, dim in shapes.llama3_70b_matrices()]


def deepseek_fsdp_ep():
    dense_mesh, expert_mesh = new_mesh(2048), new_mesh(32, 64)
    dense, stacks = shapes.deepseek_v3_matrices()
    experts = [weight(shape, expert_mesh, [Shard(1), Shard(0)]) for shape in stacks]
    return [weight(shape, dense_mesh, [Shard(0)]) for shape in dense] + experts


@contextlib.contextmanager
def as_rank(rank, count):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=count)
    try:
        yield SilentGroup(dist.group.WORLD)
    finally:
        dist.destroy_process_group()


def agree(params, stage):
    group = Muon(params).param_groups[0]
    algorithm, _ = read_group(group, ALGORITHMS, {"orthogonalize_fn": None})
    how, grids = Parallelism(), {}
    infos = [
        ParamInfo(p, str(i), i, 0, algorithm, how.sharding(p, str(i), stage, grids), i)
        for i, p in enumerate(params)
    ]
    return Agreement(stage, infos, "", {})


def seen_from(agreement, rank):
    moved, grids = copy.copy(agreement), {}
    for grid in {one.sharding.mesh for one in agreement.common}:
        grids[grid] = type(grid)(grid.sizes, list(grid.coordinate_of), rank, grid.groups)
    moved.common = [
        one._replace(sharding=one.sharding._replace(mesh=grids[one.sharding.mesh]))
        for one in agreement.common
    ]
    moved._copy_of = dict.fromkeys(grids.values(), 0)
    return moved


def all_choices(agreement, ranks):
    """Each matrix's round, owner and FLOPs, from the own plans of ranks that between them hold all."""
    choices = {}
    for rank in ranks:
        weights = Ownership(seen_from(agreement, rank), lambda _: LikeTriton(), CAP).weights
        for weight in (weight for parts in weights.values() for weight in parts):
            for job in weight.jobs:
                choice = job.round, weight.sharding.mesh.rank_at[job.owner], job.part.cost.flops
                assert choices.setdefault(job.norm_index, choice) == choice
    return list(choices.values())


CASES = {  # each with its ranks and its matrices
    "Llama-3-70B, FSDP2 512": (llama_fsdp, 512, 560),
    "Llama-3-70B, FSDP2 64 × TP 8": (llama_fsdp_tp, 512, 560),
    "DeepSeek-V3, FSDP2 32 × EP 64": (deepseek_fsdp_ep, 2048, 45032),
}


@pytest.mark.parametrize("case", CASES)
def test_planning(report, monkeypatch, case):
    monkeypatch.setattr(memory, "check_addressable", lambda *_: None)  # a real step refuses meta tensors
    build, count, matrices = CASES[case]
    with as_rank(0, count) as stage:
        choices = all_choices(agree(build(), stage), range(64))
    assert len(choices) == matrices
    loads, totals = defaultdict(Counter), Counter()
    for number, owner, flops in choices:
        loads[number][owner] += flops
        totals[owner] += flops
    achieved = sum(max(load.values()) for load in loads.values())
    bound = max(totals.total() / count, *(flops for _, _, flops in choices))  # no schedule can beat either

    owned = Counter(owner for _, owner, _ in choices)
    seconds, sent, workspace = [], [], []
    for rank in {totals.most_common(1)[0][0], owned.most_common(1)[0][0]}:  # most FLOPs, and most matrices
        with as_rank(rank, count) as stage:
            params = build()
            store = StateStore(ALGORITHMS, Precision(), lambda param, name: param)
            store.entries = {param: {"momentum_buffer": param.detach()} for param in params}
            start = time.perf_counter()
            agreement = agree(params, stage)
            jobs = Ownership(agreement, lambda _: LikeTriton(), CAP)
            operands = DeviceOperands(agreement.params, [None] * len(params), store)
            plan = DevicePlan(
                operands, LikeTriton(), CAP, functools.partial(sharded_tasks, jobs, stage, CAP), None
            )
            seconds.append(time.perf_counter() - start)
        exchange = plan.tasks[-1]
        sent.append(sum(2 * sum(one.outbox_sizes + one.inbox_sizes) for one in exchange.rounds))
        workspace.append(plan.workspace_bytes)
    report(
        "simulation",
        case,
        {
            "planning, s": f"{max(seconds):.2f}",
            "rounds": len(loads),
            "TFLOP": f"{achieved / 1e12:.2f}",
            "over the bound": f"{achieved / bound:.3f}",
            "sent, MiB": f"{max(sent) / 2**20:.0f}",
            "workspace, MiB": f"{max(workspace) / 2**20:.0f}",
        },
    )
    assert achieved <= 1.15 * bound
