"""Lion, AdEMAMix and PoLoRA on ranks, against the same optimizer on whole tensors."""

import math
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from fused_optim import Muon, build_optimizer
from tests.distributed.test_placements import VIEWS, compare, draw, spread
from tests.support.checkpoints import plain_load, save, shared_folder
from tests.support.layouts import full, mesh
from tests.support.ranks import device, warning_of_a_nan
from tests.support.rules import adapted_mlp
from tests.support.tensors import assert_identical

pytestmark = pytest.mark.ranks


@pytest.mark.parametrize("seed", range(6))
def test_elementwise_rules_under_any_mix_of_layouts(seed):
    rng, cases = random.Random(seed), []
    torch.manual_seed(seed)
    for _ in range(12):
        shape, view = rng.choice(VIEWS)
        has_ball = "use_muon" not in view and rng.random() < 0.6
        options = {"algorithm": rng.choice(["lion", "ademamix"])} | (
            {"hyperball": True, **view} if has_ball else {}
        )
        cases.append(draw(rng, torch.float64, (shape, options)))
    options = {"max_workspace_bytes": seed % 2 * 2**30, "use_distributed_optimizer": seed % 3 == 0}
    compare(cases, rng, 1e-10, backend="eager" if seed == 1 else None, **options)


@pytest.mark.parametrize("seed", range(6))
def test_pairs_under_any_mix_of_layouts(seed):
    rng, cases = random.Random(seed), {}
    torch.manual_seed(seed)
    for number in range(8):
        shapes = rng.choice([((2, 9), (7, 2)), ((2, 9), (9, 2)), ((5, 3, 2, 2), (6, 5, 1, 1))])
        cases |= {
            f"{number}.lora_{side}": draw(rng, torch.float64, (shape, {}))
            for side, shape in zip("AB", shapes)
        }
    wholes = {name: nn.Parameter(spread(case[0], None, None)) for name, case in cases.items()}
    parts = {name: nn.Parameter(spread(case[0], *case[2:])) for name, case in cases.items()}
    common = {
        "lr": 0.3,
        "algorithm": "polora",
        "max_grad_norm": 1.0,
        "backend": "eager" if seed == 1 else None,
    }
    own = {"max_workspace_bytes": seed % 2 * 2**30, "use_distributed_optimizer": seed % 3 == 0}
    single, sharded = (
        Muon(wholes.items(), **common),
        Muon(parts.items(), process_group=dist.group.WORLD, **common, **own),
    )
    for _ in range(4):
        for name, case in cases.items():
            grad = wholes[name].grad = torch.randn_like(wholes[name]) if rng.random() < 0.8 else None
            parts[name].grad = None if grad is None else spread(grad, *case[2:])
        single.step()
        sharded.step()
    for name, case in cases.items():
        pair = parts[name].detach(), spread(wholes[name].detach(), *case[2:])
        torch.testing.assert_close(*(one.to_local() if case[2] else one for one in pair), rtol=0, atol=1e-9)


def run(model, optimizer, steps, rows):
    for step in steps:
        inputs = torch.randn(8 * dist.get_world_size(), 20, generator=torch.Generator().manual_seed(step))
        inputs = inputs[rows].to(next(model.parameters()).dtype).to(device())
        (model(inputs) - inputs[:, :2].sin()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def wrapped(way, dtype=torch.float64, **options):
    model = adapted_mlp()[:4].append(nn.Linear(11, 2).requires_grad_(False)).to(device(), dtype)
    if way == "DDP":
        model = DistributedDataParallel(model)
    elif way:
        for module in (*model[:4], model):
            fully_shard(module, mesh=mesh(dp=-1) if way == "FSDP2" else mesh(copies=2, dp=-1))
    return model, build_optimizer(
        model, 0.1, optimizer_type="muon", algorithm="polora", max_grad_norm=0.01, **options
    )


def own_rows():
    return slice(dist.get_rank(), None, dist.get_world_size())


@pytest.mark.parametrize("way", ["DDP", "FSDP2", "HSDP"])
def test_polora_trains_as_one_process_does(way):
    (alone, single), (model, optimizer) = wrapped(None), wrapped(way)
    run(alone, single, range(4), slice(None))
    run(model, optimizer, range(4), own_rows())
    torch.testing.assert_close(
        list(map(full, model.parameters())), list(alone.parameters()), rtol=0, atol=1e-8
    )


def test_sharded_16_bit_adapters_resume_exactly():
    (model, optimizer), (resumed, second) = (
        wrapped("FSDP2", torch.bfloat16, state_dtype="int8") for _ in range(2)
    )
    run(model, optimizer, range(2), own_rows())
    with shared_folder() as folder:
        save(model, optimizer, folder)
        plain_load(resumed, second, folder)
    resumed.load_state_dict(model.state_dict())
    for pair in ((model, optimizer), (resumed, second)):
        run(*pair, range(2, 4), own_rows())
    assert_identical(*(list(map(full, one.parameters())) for one in (resumed, model)))


def test_a_nan_in_one_shard_keeps_the_whole_factor():
    model, optimizer = wrapped("FSDP2")
    run(model, optimizer, range(2), own_rows())
    optimizer.max_grad_norm, before = None, [full(factor).clone() for factor in model[0].factors]
    for factor in model[0].factors:
        factor.grad = torch.ones_like(factor)
    if dist.get_rank() == 0:
        model[0].lora_B.weight.grad.to_local()[0, 0] = math.nan
    with warning_of_a_nan("The gradient of 0.lora_B.weight" if dist.get_rank() == 0 else None):
        optimizer.step()
        assert optimizer.skipped_steps == (dist.get_rank() == 0)
    assert [torch.equal(full(factor), old) for factor, old in zip(model[0].factors, before)] == [False, True]
