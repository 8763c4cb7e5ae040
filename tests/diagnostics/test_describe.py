import re

import pytest
import torch
from torch import nn

from fused_optim import AdamW, build_optimizer, describe
from tests.support.models import Moe, train


def cells(optimizer):
    return [
        re.split(r"\s\s+", line.strip())
        for line in describe(optimizer).partition("\ngroup")[2].splitlines()[1:]
    ]


def test_the_table():
    rules = [{"pattern": r"layers\.2\.experts", "frozen": True}, {"pattern": "mix.w", "lr_scale": 0.5}]
    optimizer = build_optimizer(Moe(layers=4), optimizer_type="muon", rules=rules, decay_vectors=False)
    assert cells(optimizer) == [
        [
            "0",
            "Muon match_rms_adamw transposed",
            "0.001",
            "0.01",
            "6",
            "2,304",
            "9,240",
            "layers.{0-1,3}.experts.up",
        ],
        ["layers.{0-1,3}.experts.down"],
        ["1", "Muon match_rms_adamw", "0.0005", "0.01", "4", "256", "1,040", "layers.{0-3}.mix.weight"],
        ["2", "AdamW", "0.001", "0.01", "6", "272", "2,200", "embed.weight"],
        ["layers.{0-3}.gate.weight"],
        ["out.weight"],
        ["3", "AdamW", "0.001", "0", "12", "96", "816", "layers.{0-3}.norm.weight"],
        ["layers.{0-3}.norm.bias"],
        ["layers.{0-3}.mix.bias"],
        ["total", "28", "2,928", "13,296"],
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rule", ["adamw", "muon"])
def test_state_is_foreseen_without_being_made(rule, dtype):
    model = Moe().to(dtype)
    optimizer = build_optimizer(model, optimizer_type=rule)
    before = describe(optimizer)
    assert not optimizer._runtime.run.store.entries
    train(model, optimizer, [0])
    held = sum(value.nbytes for entry in optimizer.state.values() for value in entry.values())
    assert describe(optimizer) == before
    assert cells(optimizer)[-1][-1] == f"{held:,}"


def test_layers_and_experts_are_joined_only_where_they_share_a_group():
    model = nn.ModuleList(nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in range(12)) for _ in range(3))
    optimizer = build_optimizer(model, rules=[{"pattern": r"^1\.5\.", "frozen": True}])
    assert [row[-1] for row in cells(optimizer)[:-1]] == ["{0,2}.{0-11}.weight", "1.{0-4,6-11}.weight"]


@pytest.mark.slow
def test_torchs_optimizers_unnamed_parameters_and_accelerates_wrapper():
    from accelerate import Accelerator

    params = [nn.Parameter(torch.ones(shape)) for shape in ((2, 3), (2, 3))]
    assert cells(torch.optim.SGD(params, 0.1))[0] == ["0", "SGD", "0.1", "0", "2", "12", "0", "2 × (2, 3)"]
    assert describe(Accelerator(cpu=True).prepare(AdamW(params))) == describe(AdamW(params))
