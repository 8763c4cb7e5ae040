"""The shipped example gives its experts the gradient of the mean loss, however they are divided."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, distribute_tensor

from fused_optim import Muon
from tests.support.layouts import full, mesh
from tests.support.ranks import device

pytestmark = pytest.mark.ranks

EXAMPLE = Path(__file__).parents[2] / "examples" / "moe_model.py"


def start(example):
    torch.manual_seed(0)
    return example["Transformer"](context=8, width=16, layers=1).to(device())


def batch_of(rank):
    return torch.randint(256, (2, 9), generator=torch.Generator().manual_seed(rank)).to(device())


@pytest.mark.parametrize("efsdp", [1, 2])
def test_gradients_are_those_of_one_process(efsdp):
    example, count = runpy.run_path(str(EXAMPLE)), dist.get_world_size()
    sharded, whole, alone = start(example), start(example), mesh(others=-1, alone=1)["alone"]
    example["shard"](sharded, mesh(dp=-1), mesh(efsdp=efsdp, ep=-1))
    Muon(sharded)  # which checks the divide factor
    sharded(batch_of(dist.get_rank())).backward()
    for name, param in list((experts := whole.blocks[0].moe.experts).named_parameters()):
        setattr(experts, name, torch.nn.Parameter(distribute_tensor(param.detach(), alone, [Replicate()])))
    (sum(whole(batch_of(rank)) for rank in range(count)) / count).backward()
    for ours, theirs in zip(sharded.parameters(), whole.parameters()):
        torch.testing.assert_close(full(ours.grad), full(theirs.grad))


def test_forcing_sums_on_a_mesh_of_one_rank_is_refused():
    example = runpy.run_path(str(EXAMPLE))
    example["shard"](model := start(example), mesh(dp=-1), mesh(efsdp=1, ep=-1))
    model.blocks[0].moe.experts.set_force_sum_reduction_for_comms(True)
    with pytest.raises(ValueError, match="divides twice"):
        Muon(model)
