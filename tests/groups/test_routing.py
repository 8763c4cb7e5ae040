import re

import pytest
import torch
from torch import nn

from fused_optim import Muon, build_optimizer
from fused_optim.demo.model import GPT
from tests.support.models import Experts, Moe, by_name, mlp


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
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))
    model.get_output_embeddings = lambda: model[0]
    assert [name for name, route in routes(model).items() if route == {}] == ["1.weight", "2.weight"]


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


def on_adamw(model):
    return [name for name, route in routes(model).items() if route == "adamw" and "bias" not in name]


@pytest.mark.parametrize("kind", [nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d])
@pytest.mark.parametrize("multiplier", [1, 2])
def test_a_depthwise_filter_gets_adamw_and_still_decays(kind, multiplier):
    model = in_a_block(
        dense=kind(8, 8, 4), grouped=kind(8, 8, 4, groups=2), own=kind(8, 8 * multiplier, 4, groups=8)
    )
    assert on_adamw(model) == ["0.own.weight"]
    assert by_name(build_optimizer(model, decay_vectors=False), "weight_decay")["0.own.weight"] == 0.01


@pytest.mark.parametrize("head", ["conv_out", "last"])
@pytest.mark.parametrize("timestep", ["time_mlp", "mlp"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_denoisers_head_is_its_last_convolution_and_not_its_timestep_mlp(head, timestep, order):
    ends = [
        (head, nn.Conv1d(64, 4, 3)),
        (timestep, nn.ModuleDict({"up": nn.Linear(64, 256), "down": nn.Linear(256, 64)})),
    ]
    blocks = nn.Sequential(*(in_a_block(conv=nn.Conv1d(64, 64, 3)) for _ in range(2)))
    model = nn.ModuleDict([("conv_in", nn.Conv1d(4, 64, 3)), ("blocks", blocks), *ends[::order]])
    assert on_adamw(model) == [f"{head}.weight"]


def test_a_convolution_before_a_flattening_head_is_hidden():
    model = nn.Sequential(nn.Conv2d(3, 64, 3), nn.Conv2d(64, 32, 3), nn.Flatten(), nn.Linear(32 * 49, 10))
    assert on_adamw(model) == ["3.weight"]


def test_a_second_head_is_known_by_its_size_and_a_hidden_layer_of_that_size_is_not_one():
    layers = {
        "a": nn.Linear(4, 16),
        "b": nn.Linear(16, 16),
        "other": nn.Linear(16, 10),
        "fc": nn.Linear(16, 10),
    }
    assert on_adamw(nn.ModuleDict(layers)) == ["other.weight", "fc.weight"]
    assert on_adamw(nn.Sequential(nn.Linear(4, 10), nn.Linear(10, 10))) == ["1.weight"]


def bare(*shape):
    block = nn.ModuleDict({"mix": nn.Linear(16, 16), "mlp": nn.ParameterDict({"w": torch.ones(shape)})})
    return nn.Sequential(block)


@pytest.mark.parametrize(
    ("shape", "batch_dims"), [((64, 16), None), ((2, 2, 16, 16), 2), ((16, 16, 3), 0), ((16, 4, 4), 0)]
)
def test_a_large_share_on_adamw_is_announced_with_a_rule_that_works(shape, batch_dims):
    with pytest.warns(
        UserWarning, match=r"\d\d% of the weights that may be hidden matrices, .* 0.mlp.w is for"
    ) as caught:
        Muon(bare(*shape))
    rules = eval(re.search(r"rules=(\[.*\])", str(caught[0].message))[1])
    optimizer = build_optimizer(bare(*shape), optimizer_type="muon", rules=rules)
    assert (by_name(optimizer, "use_muon")["0.mlp.w"], by_name(optimizer, "batch_dims")["0.mlp.w"]) == (
        True,
        batch_dims,
    )
    build_optimizer(bare(*shape), optimizer_type="muon", rules=[{"pattern": "mlp", "use_muon": False}])


def test_split_fused_says_when_it_finds_nothing():
    with pytest.warns(UserWarning, match="split_fused found no fused weight"):
        build_optimizer(mlp(), optimizer_type="muon", split_fused=True)


def test_mambas_no_decay_mark_counts_unless_a_rule_overrides_it():
    model = mlp()
    model[2].weight._no_weight_decay = True
    for options, decay in (({}, 0), ({"rules": [{"pattern": "2.weight", "weight_decay": 0.5}]}, 0.5)):
        decays = by_name(build_optimizer(model, decay_vectors=False, **options), "weight_decay")
        assert (decays["0.weight"], decays["2.weight"]) == (0.01, decay)
