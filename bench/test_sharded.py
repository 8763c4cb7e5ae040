"""Real processes on gloo, with one thread each."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor

from bench import shapes
from fused_optim import Muon
from fused_optim.tensors.dtensor import local
from tests.support.layouts import mesh
from tests.support.ranks import Ranks, counting_collectives

_steps = {}  # in each rank's process


@pytest.fixture
def start():
    pools = []
    yield lambda count: pools.append(Ranks(count)) or pools[-1]
    for pool in pools:
        pool.stop()


def make(sizes, layout):
    params = []
    for shape in sizes:
        pair = [0.02 * torch.randn(shape), 0.01 * torch.randn(shape)]
        if layout == "fsdp":
            pair = [distribute_tensor(t, mesh(dp=-1), [Shard(0)], src_data_rank=None) for t in pair]
        params.append(nn.Parameter(pair[0]))
        params[-1].grad = pair[1]
    return params


def set_up(layout):
    ours = Muon(make(shapes.gpt2_matrices(), layout), process_group=dist.group.WORLD)
    parts, wholes = make(shapes.gpt2_matrices(), layout), make(shapes.gpt2_matrices(), "ddp")
    everywhere = Muon(wholes)

    def gather_everything():
        for part, whole in zip(parts, wholes):
            whole.grad = part.grad.full_tensor()
        everywhere.step()
        for part, whole in zip(parts, wholes):
            local(part).data.copy_(whole.data.chunk(dist.get_world_size())[dist.get_rank()])

    _steps.update(ours=ours.step, baseline=gather_everything if layout == "fsdp" else everywhere.step)


def take_step(which):
    _steps[which]()


@pytest.mark.parametrize("layout", ["fsdp", "ddp"])
def test_muon_on_two_ranks(compare, start, layout):
    """The baseline has every rank orthogonalise all of GPT-2's matrices, with our kernels."""
    ranks = start(2)
    ranks.run(set_up, layout=layout)
    steps = (lambda which=which: ranks.run(take_step, which=which) for which in ("ours", "baseline"))
    compare(("sharded", {"fsdp": "FSDP2", "ddp": "DDP"}[layout]), *steps, rounds=5, at_least=1.7)


def count_collectives(sizes):
    optimizer = Muon(make(sizes, "fsdp"), max_grad_norm=1.0, ns_steps=0)
    optimizer.step()
    with counting_collectives() as counts:
        optimizer.step()
    exchange = optimizer._runtime.planner.plan.devices[0].tasks[-1]
    return len(exchange.rounds), counts.total()


@pytest.mark.parametrize("case", ["10 small matrices", "1000 small matrices", "GPT-2 small"])
def test_collectives_in_a_step(start, report, case):
    sizes = shapes.gpt2_matrices() if case == "GPT-2 small" else shapes.small_tensors(int(case.split()[0]))
    rounds, collectives = start(2).run(count_collectives, sizes=sizes)[0]
    report("collectives", case, {"rounds": rounds, "collectives": collectives})
    assert collectives == 3 + 2 * rounds  # the opening flags, the gradients' norm and the matrices' norms


def state_bytes(layout):
    """Made on the meta device, and so counted without the memory."""

    def held(params, **options):
        groups = [{"params": [param], "use_muon": param.shape in shapes.gpt2_matrices()} for param in params]
        return sum(
            local(t).nbytes for entry in Muon(groups, **options).state.values() for t in entry.values()
        )

    wholes = [nn.Parameter(torch.empty(shape, device="meta")) for shape in shapes.gpt2()]
    if layout == "zero1":
        return held(wholes, process_group=dist.group.WORLD, use_distributed_optimizer=True) / held(wholes)
    parts = [
        nn.Parameter(distribute_tensor(w.detach(), mesh(dp=-1), [Shard(0)], src_data_rank=None))
        for w in wholes
    ]
    return held(parts) / held(wholes)


@pytest.mark.parametrize("count", [2, 7])
def test_state_on_each_rank(start, report, count):
    ranks = start(count)
    shares = {layout: max(ranks.run(state_bytes, layout=layout)) * count for layout in ("fsdp", "zero1")}
    report("shares", str(count), {"FSDP2": f"{shares['fsdp']:.4f}", "ZeRO-1": f"{shares['zero1']:.4f}"})
    assert max(shares.values()) <= 1.1
