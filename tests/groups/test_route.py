"""`route=model`, for the bare tensors and groups that factories pass."""

import pytest
import torch

from fused_optim import AdamW, Muon
from tests.support.models import Moe, by_name, train
from tests.support.tensors import assert_identical


def two_groups(model):
    return [
        {"params": (p for p in model.parameters() if p.ndim > 1), "weight_decay": 0.2, "name": "matrices"},
        {"params": (p for p in model.parameters() if p.ndim < 2), "weight_decay": 0.0, "lr": 0.03},
    ]


@pytest.mark.parametrize("kind", [AdamW, Muon])
@pytest.mark.parametrize(
    "bare",
    [Moe.parameters, Moe.named_parameters, lambda model: list(model.parameters())],
    ids=["generator", "named", "list"],
)
def test_bare_tensors_train_as_the_model_does(kind, bare):
    model, expected = Moe(), Moe()
    train(model, kind(bare(model), lr=0.01, route=model), range(3))
    train(expected, kind(expected, lr=0.01), range(3))
    assert_identical(model.state_dict(), expected.state_dict())


def test_groups_are_routed_and_keep_their_options_and_labels():
    model = Moe()
    optimizer = Muon(two_groups(model), lr=0.01, route=model)
    assert by_name(optimizer, "use_muon") == by_name(Muon(model), "use_muon")
    for group in optimizer.param_groups:
        for param in group["params"]:
            expected = (0.01, 0.2, "matrices") if param.ndim > 1 else (0.03, 0, None)
            assert (group["lr"], group["weight_decay"], group.get("name")) == expected


def test_adamws_groups_follow_torchs():
    model, expected = Moe().double(), Moe().double()
    train(model, AdamW(two_groups(model), lr=0.01, route=model), range(3))
    train(expected, torch.optim.AdamW(two_groups(expected), lr=0.01), range(3))
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_rules_reach_bare_groups():
    model = Moe()
    optimizer = Muon(two_groups(model), lr=0.01, route=model, rules=[{"pattern": "embed", "lr_scale": 3}])
    assert by_name(optimizer, "lr")["embed.weight"] == pytest.approx(0.03)


def test_a_parameter_that_is_left_out_is_named_and_not_trained():
    model = Moe()
    with pytest.warns(UserWarning, match="leaves out embed.weight"):
        optimizer = Muon(model.layers.parameters(), route=model)
    train(model, optimizer, range(2))
    assert model.embed.weight.equal(Moe().embed.weight)


def test_two_models_raise():
    with pytest.raises(ValueError, match="params is a model too"):
        Muon(Moe(), route=Moe())


def test_another_copy_of_the_model_raises():
    with pytest.raises(ValueError, match="None of these parameters is in the model"):
        Muon(two_groups(Moe()), route=Moe())
