"""How a model's weights come by `algorithm`, `hyperball` and `per_head`."""

import copy

import pytest
import torch
from torch import nn

from fused_optim import Muon, MuP, OptimizerConfig, build_optimizer
from fused_optim.demo.model import GPT
from tests.support.families import MLA, tiny

QKV, OUT, NORM = "blocks.0.qkv.weight", "blocks.0.attention_out.weight", "norm.weight"


def gpt():
    return GPT(8, 32, layers=1, heads=4)


def settings(optimizer, *keys):
    groups = optimizer.param_groups
    return {name: tuple(g.get(key) for key in keys) for g in groups for name in g["param_names"]}


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("family", "changes", "expected"),
    [
        ("llama", {"num_key_value_heads": 2}, {"q_proj": 8, "k_proj": 8, "v_proj": 8}),
        ("qwen3", {"num_key_value_heads": 1, "head_dim": 16}, {"q_proj": 16, "k_proj": 16, "v_proj": 16}),
        ("deepseek_v3", MLA | {"q_lora_rank": 8}, {"q_b_proj": (6, 4), "kv_b_proj": (6, 5)}),
        ("phi3", {"num_key_value_heads": 2}, {"qkv_proj": 8}),
        ("gpt2", {}, {"c_attn": 8}),
        ("gpt_neox", {}, {"query_key_value": 8}),
        ("bert", {}, {"query": 8, "key": 8, "value": 8}),
        ("t5", {"d_kv": 6, "d_ff": 32}, {"q": 6, "k": 6, "v": 6}),
    ],
)
def test_head_sizes_come_from_the_model(family, changes, expected):
    found = settings(Muon(tiny(family, **changes), per_head=True), "per_head")
    assert {name.split(".")[-2]: size for name, (size,) in found.items() if size} == expected


def test_torchs_attention_and_rules():
    model = nn.ModuleDict({"layers": nn.ModuleList([nn.TransformerEncoderLayer(16, 4, 32)])})
    found = settings(Muon(model, per_head=True), "per_head", "split")
    assert found["layers.0.self_attn.in_proj_weight"] == (4, None)
    for rule, expected in [
        ({"per_head": "(6, 2)"}, ((6, 2), None)),
        ({"per_head": "false"}, (None, None)),
        ({"split": 3}, (None, 3)),
    ]:
        optimizer = build_optimizer(
            gpt(), optimizer_type="muon", per_head=True, rules=[{"pattern": "qkv", **rule}]
        )
        assert settings(optimizer, "per_head", "split")[QKV] == expected


def test_heads_that_cannot_be_found_are_said():
    with pytest.warns(UserWarning, match="per_head=True did not find a projection"):
        Muon(nn.Sequential(*(nn.Linear(8, 8) for _ in range(3))), per_head=True)
    with pytest.raises(ValueError, match=f"{OUT}: per_head=True, but the model does not show"):
        build_optimizer(gpt(), optimizer_type="muon", rules=[{"pattern": "attention_out", "per_head": True}])
    with pytest.raises(ValueError, match="needs the model"):
        Muon([nn.Parameter(torch.ones(4, 4))], per_head=True)


@pytest.mark.parametrize(
    "build",
    [
        lambda m, **k: Muon(m, **k),
        lambda m, **k: build_optimizer(m, optimizer_type="muon", weight_decay=0.1, **k),
    ],
)
def test_the_arguments_are_for_the_hidden_matrices_late_ones_too(build):
    model = gpt()
    model.blocks[0].qkv.requires_grad_(False)
    optimizer = build(model, algorithm="normuon", hyperball=True, per_head=True)
    model.requires_grad_()
    model(torch.randint(256, (2, 9))).backward()
    optimizer.step()
    found = settings(optimizer, "algorithm", "hyperball", "per_head", "weight_decay")
    assert found[QKV] == ("normuon", True, 8, 0)
    assert found[OUT] == ("normuon", True, None, 0)
    assert found[NORM] == found["tokens.weight"] == ("adamw", False, None, 0.1)
    fresh = build(copy.deepcopy(model), algorithm="normuon", hyperball=True, per_head=True)
    fresh.load_state_dict(optimizer.state_dict())
    assert settings(fresh, "algorithm", "hyperball", "per_head", "weight_decay") == found


def test_a_config_with_rules_as_people_type_them():
    rules = [
        {"pattern": "tokens", "algorithm": "Sinkhorn", "sinkhorn_scale": "0.2", "lr_scale": 5},
        {"pattern": "head", "hyperball": "true"},
        {"pattern": "attention_out", "algorithm": "muon"},
    ]
    overrides = {"algorithm": "NorMuon", "per_head": "yes", "ema_decay": "0.99", "normuon_beta2": "0.9"}
    overrides |= {"ns_coefficients": "DeepSeek-V4", "ns_steps": 10}
    config = OptimizerConfig.from_dict(
        {"optimizer": "muon", "rules": rules, "override_optimizer_config": overrides}
    )
    found = settings(config.build_optimizer(gpt()), "algorithm", "hyperball", "weight_decay", "ema_decay")
    assert found["tokens.weight"] == ("sinkhorn", None, 0, 0.99)
    assert found["head.weight"] == ("adamw", True, 0, 0.99)
    assert (found[QKV][0], found[OUT][0]) == ("normuon", "muon")


def test_adamw_gives_hyperball_to_hidden_matrices_whose_lr_mup_leaves():
    optimizer = build_optimizer(gpt(), hyperball=True, mup=MuP(width=32, base_width=16))
    found = settings(optimizer, "hyperball", "lr_mult")
    assert (found[QKV], found[NORM], found["head.weight"]) == ((True, 1), (None, 1), (None, 0.5))


def test_a_program_without_them_gains_no_key():
    new = {"algorithm", "hyperball", "per_head", "ema_decay", "normuon_beta2", "normuon_rows"}
    for optimizer in (Muon(gpt()), build_optimizer(gpt())):
        assert all(new.isdisjoint(group) for group in optimizer.state_dict()["param_groups"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"algorithm": "sinkhorn"}, "is for embeddings and heads"),
        ({"algorithm": "normoun"}, "Did you mean 'normuon'"),
        ({"algorithm": "normuon", "optimizer_type": "adamw"}, "contradicts optimizer_type"),
        ({"rules": [{"pattern": "qkv", "algorithm": "normuon", "use_muon": False}]}, "contradicts use_muon"),
        ({"rules": [{"pattern": "qkv", "hyperball": True, "weight_decay": 0.1}]}, "has no weight decay"),
        ({"rules": [{"pattern": "tokens", "algorithm": "sinkhorn", "ns_steps": 3}]}, "ns_steps contradicts"),
        ({"rules": [{"pattern": "norm", "hyperball": True}]}, "norm.weight: Hyperball updates real matrices"),
    ],
)
def test_contradictions_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        build_optimizer(gpt(), **{"optimizer_type": "muon"} | arguments)
