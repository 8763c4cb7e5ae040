"""What a model marks as free of decay is not decayed, however the optimizer is built."""

import copy

import pytest
import torch
from torch import nn

from fused_optim import AdamW, Muon, OptimizerConfig, build_optimizer, describe
from tests.support.models import mlp

BUILDERS = {
    "Muon(model)": lambda model: Muon(model, lr=0.1),
    "route": lambda model: Muon(model.parameters(), lr=0.1, route=True),
    "build_optimizer": lambda model: build_optimizer(model, lr=0.1),
    "given groups": lambda model: build_optimizer(
        model, lr=0.1, param_groups=[{"params": list(model.parameters()), "weight_decay": 0.5}]
    ),
    "config": lambda model: OptimizerConfig(lr=0.1, decay_vectors=True).build_optimizer(model),
}


class Declaring(nn.Module):
    """In timm's way."""

    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def no_weight_decay(self):
        return {"layers.2.weight"}

    def no_weight_decay_keywords(self):
        return {"0.bias"}


def marking():
    """In Mamba's way."""
    model = nn.ModuleDict({"layers": mlp()})
    model["layers"][2].weight._no_weight_decay = model["layers"][0].bias._no_weight_decay = True
    return model


MARKED = {"layers.2.weight", "layers.0.bias"}


def undecayed(model, optimizer):
    """Gradients of zeros leave only the decay."""
    before = copy.deepcopy(model.state_dict())
    for param in model.parameters():
        param.grad = torch.zeros_like(param)
    optimizer.step()
    return {name for name, param in model.named_parameters() if param.equal(before[name])}


@pytest.mark.parametrize("make", [marking, Declaring])
@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
def test_marks_count_from_the_start_in_a_copy_and_after_unfreezing(make, build):
    optimizer = build(model := make())
    assert undecayed(model, optimizer) == MARKED
    assert undecayed(*copy.deepcopy((model, optimizer))) == MARKED

    model = make()
    model.get_submodule("layers.2").requires_grad_(False)
    optimizer = build(model)
    model.requires_grad_(True)
    assert undecayed(model, optimizer) == MARKED


def test_a_mark_on_a_bare_tensor_counts(target):
    model = marking().to(target.device)
    assert undecayed(model, AdamW(model.parameters(), lr=0.1, backend=target.backend)) == MARKED


def test_a_rule_alone_overrides_a_mark():
    optimizer = build_optimizer(model := marking(), lr=0.1, rules=[{"pattern": "bias", "weight_decay": 0.5}])
    assert undecayed(model, optimizer) == {"layers.2.weight"}


def test_a_schedule_of_decay_leaves_them_alone():
    config = OptimizerConfig(
        lr=0.1,
        decay_vectors=True,
        total_training_steps=9,
        start_weight_decay=0,
        weight_decay_incr_style="linear",
    )
    optimizer = config.build_optimizer(model := marking())
    config.build_scheduler(optimizer).step()
    assert undecayed(model, optimizer) == MARKED


def test_describe_shows_them():
    lines = describe(Muon(Declaring())).splitlines()
    assert {line.split()[-3] for line in lines if line.endswith("(no decay)")} == MARKED
