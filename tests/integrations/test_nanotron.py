import copy

import pytest
import torch
from torch import nn

from fused_optim import AdamW, Muon, MuP, ParametrizationMethod, build_optimizer
from fused_optim import get_custom_lr_for_named_parameters as get_groups
from tests.support.models import Moe, by_name, train

STANDARD, SPECTRAL_MUP = ParametrizationMethod.STANDARD, ParametrizationMethod.SPECTRAL_MUP


def lrs(method, model):
    groups = get_groups(method, 1, model.named_parameters(remove_duplicate=False), model)
    assert all(group.keys() == {"lr", "named_params"} and type(group["lr"]) is float for group in groups)
    return {name: group["lr"] for group in groups for name, _ in group["named_params"]}


def test_standard_gives_every_parameter_the_lr_once():
    model = Moe(tied=True)
    assert lrs(STANDARD, model) == dict.fromkeys(dict(model.named_parameters()), 1)


@pytest.mark.parametrize("tied", [False, True])
def test_spectral_multiplies_matrices_by_their_aspect_ratio(tied):
    expected = {"layers.0.gate.weight": 3 / 8, "layers.0.experts.up": 2, "layers.0.experts.down": 1 / 2}
    expected |= {} if tied else {"out.weight": 11 / 8}
    assert {
        name: lr for name, lr in lrs(SPECTRAL_MUP, Moe(layers=1, tied=tied)).items() if lr != 1
    } == expected


class TensorParallelColumnLinear(nn.Linear):
    """As nanotron's, it has a shard's shape."""

    world_size = 2


class TensorParallelRowLinear(nn.Linear):
    world_size = 2


class RowParallelLinear(nn.Module):
    """As Megatron's."""

    output_size, input_size = 8, 32

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(8, 16))


def test_layers_that_shard_by_hand_give_their_global_fans_and_muon_refuses_them():
    model = nn.Sequential(
        TensorParallelColumnLinear(8, 16), TensorParallelRowLinear(16, 8), RowParallelLinear()
    )
    model = nn.Sequential(model)
    assert [lrs(SPECTRAL_MUP, model)[f"0.{i}.weight"] for i in range(3)] == [4, 1 / 4, 1 / 4]
    for params in (model, get_groups(STANDARD, 1.0, model.named_parameters(), model)):
        with pytest.raises(ValueError, match=r"0\.0\.weight: its layer holds one shard"):
            Muon(params)


def test_a_head_tied_to_another_stages_embedding_keeps_its_lr():
    stage = nn.ModuleDict({"lm_head": nn.Linear(8, 32, bias=False)})
    assert lrs(SPECTRAL_MUP, stage) == {"lm_head.weight": 4}
    stage.lm_head.weight.is_tied = True
    assert lrs(SPECTRAL_MUP, stage) == {"lm_head.weight": 1}


def test_a_stage_without_parameters(kind):
    groups = get_groups(SPECTRAL_MUP, 1.0, [], nn.Identity())
    assert groups == []
    kind(groups).step()
    with pytest.raises(ValueError, match="empty parameter list"):
        kind([])


@pytest.mark.parametrize("build", [AdamW, lambda groups, model: build_optimizer(model, param_groups=groups)])
def test_adamw_takes_the_groups_and_saves_no_weight_in_them(build):
    ours, theirs = Moe(), Moe()
    groups = get_groups(SPECTRAL_MUP, 0.01, ours.named_parameters(), ours)
    optimizer = AdamW(groups, betas=(0.9, 0.95)) if build is AdamW else build(groups, ours)
    written_out = [{"params": [p], "lr": g["lr"]} for p, g in zip(theirs.parameters(), groups)]
    train(ours, optimizer, range(3))
    train(theirs, torch.optim.AdamW(written_out, betas=(0.9, 0.95)), range(3))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert not any("named_params" in group for group in optimizer.state_dict()["param_groups"])
    assert all(group.keys() == {"lr", "named_params"} for group in groups)


def test_muon_routes_the_groups_and_does_not_scale_twice():
    model = Moe(layers=1)
    groups = get_groups(SPECTRAL_MUP, 1.0, model.named_parameters(), model)
    for optimizer in (Muon(groups), build_optimizer(model, optimizer_type="muon", param_groups=groups)):
        for key in ("use_muon", "transposed"):
            assert by_name(optimizer, key) == by_name(Muon(model), key)
        assert by_name(optimizer, "lr")["layers.0.experts.up"] == 1
        assert by_name(optimizer, "adjust_lr_fn")["layers.0.experts.up"] == "spectral_unclamped"
        train(model, optimizer, [0])
    with pytest.raises(ValueError, match="mup= would scale again"):
        build_optimizer(model, param_groups=groups, mup=MuP())


def test_bad_input():
    model = Moe()
    with pytest.raises(ValueError, match="Did you mean 'SPECTRAL_MUP'"):
        get_groups("spectral", 1.0, model.named_parameters(), model)
    with pytest.raises(ValueError, match=r"embed\.weight is not a parameter of this model"):
        get_groups(STANDARD, 1.0, copy.deepcopy(model).named_parameters(), model)
    with pytest.raises(ValueError, match="both 'params' and 'named_params'"):
        AdamW([{"params": model.parameters(), "named_params": []}])
