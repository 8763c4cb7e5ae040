import pytest
import torch
from torch import nn

from fused_optim import Muon
from fused_optim.demo.model import GPT
from tests.support.models import Experts, Moe, mlp


def routes(model):
    """Each parameter's name, with its rule or the options that view it as matrices."""
    found = {}
    for group in Muon(model).param_groups:
        view = {key: group[key] for key in ("batch_dims", "transposed", "split") if group[key] is not None}
        view = {key: value for key, value in view.items() if value is not False}
        found |= dict.fromkeys(group["param_names"], view if group["use_muon"] else "adamw")
    return found


def test_a_transformers_hidden_matrices_get_muon_and_the_rest_adamw():
    model = GPT(context=8, width=16, layers=1)
    found = routes(model)
    assert found.keys() == dict(model.named_parameters()).keys()
    assert [name for name, route in found.items() if route != "adamw"] == [
        "blocks.0.qkv.weight",
        "blocks.0.attention_out.weight",
        "blocks.0.mlp.1.weight",
        "blocks.0.mlp.3.weight",
    ]


def test_a_layer_is_viewed_by_its_kind():
    model = nn.ModuleDict(
        {
            "head": nn.Linear(4, 4, bias=False),
            "conv1": nn.Conv1d(4, 4, 3, bias=False),
            "up": nn.ConvTranspose2d(4, 4, 3, bias=False),
            "raw": nn.ParameterDict(
                {"experts": nn.Parameter(torch.ones(2, 4, 4)), "token": nn.Parameter(torch.ones(1, 1, 4))}
            ),
            "blocks": nn.ModuleList([nn.MultiheadAttention(4, 2, bias=False)]),
        }
    )
    assert routes(model) == {
        "head.weight": "adamw",
        "conv1.weight": {"batch_dims": 0},
        "up.weight": {"batch_dims": 0, "transposed": True},
        "raw.experts": {},
        "raw.token": "adamw",
        "blocks.0.in_proj_weight": {"split": 3},
        "blocks.0.out_proj.weight": {},
    }


def test_a_reparametrised_convolution_is_not_taken_for_experts():
    normed = nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 4, 3))
    found = routes(nn.Sequential(nn.Conv1d(4, 4, 3), normed))
    assert [name for name, route in found.items() if route != "adamw"] == ["0.weight"]


def test_a_tied_weight_comes_once_and_a_frozen_one_not_at_all():
    model = nn.Sequential(nn.Linear(4, 4), nn.Embedding(4, 4), nn.Linear(4, 4), nn.Linear(4, 2))
    model[1].weight = model[0].weight
    model[3].requires_grad_(False)
    assert routes(model) == {"0.weight": "adamw", "0.bias": "adamw", "2.weight": {}, "2.bias": "adamw"}


def test_a_declared_head_is_believed():
    model = mlp()
    model.get_output_embeddings = lambda: model[0]
    assert [name for name, route in routes(model).items() if route == {}] == ["2.weight", "4.weight"]


@pytest.mark.parametrize(
    ("options", "scale"),
    [
        ({}, ("match_rms_adamw", 0.2)),
        ({"matched_adamw_rms": 0.4}, ("match_rms_adamw", 0.4)),
        ({"adjust_lr_fn": "original"}, ("original", None)),
    ],
)
def test_a_model_matches_adamws_rms_unless_told_otherwise(options, scale):
    group = Muon(mlp(), **options).param_groups[0]
    assert (group["adjust_lr_fn"], group["matched_adamw_rms"]) == scale


def test_warns_when_nothing_gets_muon():
    with pytest.warns(UserWarning, match="no hidden matrix"):
        Muon(nn.Linear(4, 4))


def test_a_plain_mixture_of_experts():
    assert {name: route for name, route in routes(Moe(layers=1)).items() if route != "adamw"} == {
        "layers.0.mix.weight": {},
        "layers.0.experts.up": {"transposed": True},
        "layers.0.experts.down": {"transposed": True},
    }


def in_a_block(**modules):
    return nn.Sequential(nn.ModuleDict(modules))


def test_a_router_is_known_by_its_experts_and_a_gated_mlp_is_not_one():
    experts = nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(3))
    assert routes(in_a_block(pick=nn.Linear(8, 3), experts=experts))["0.pick.weight"] == "adamw"
    # Under expert parallelism, a rank holds only some of them.
    assert routes(in_a_block(gate=nn.Linear(8, 6), experts=experts))["0.gate.weight"] == "adamw"
    assert routes(in_a_block(gate=nn.Linear(8, 3), up=nn.Linear(8, 3)))["0.gate.weight"] == {}


def test_names_alone_do_not_take_a_hidden_matrix_from_muon():
    names = ("embed_proj", "norm_proj", "output", "sa_head", "token_mixer", "unbiased", "gate_proj")
    found = routes(in_a_block(**{name: nn.Linear(8, 8, bias=False) for name in names}))
    assert list(found.values()) == [{}] * len(names)


def test_a_head_need_not_come_last():
    model = nn.ModuleDict({"head": nn.Linear(8, 2), "a": nn.Linear(8, 8), "b": nn.Linear(8, 8)})
    assert [name for name, route in routes(model).items() if route == {}] == ["a.weight", "b.weight"]


def test_bare_parameters():
    shapes = {"pos_embed": (4, 4, 8), "table": (4, 8), "expert_bias": (3, 4, 8), "w1": (3, 4, 8)}
    model = nn.ParameterDict({name: nn.Parameter(torch.ones(shape)) for name, shape in shapes.items()})
    assert [name for name, route in routes(model).items() if route == {}] == ["w1"]


def test_a_rank_with_one_expert_still_has_a_stack():
    assert routes(nn.ModuleDict({"experts": Experts(1, 8)}))["experts.up"] == {"transposed": True}


def test_recurrent_and_lazy_layers():
    model = nn.Sequential(nn.LSTM(4, 4), nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.LazyLinear(2))
    found = [name for name, route in routes(model).items() if route == {}]
    assert found == ["0.weight_ih_l0", "0.weight_hh_l0", "1.weight"]


def test_a_module_that_refers_to_its_owner():
    model = mlp()
    model[0].owner = model
    assert routes(model) == routes(mlp())
