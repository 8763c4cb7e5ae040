import io
import re
import warnings
from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf
from torch import nn

from fused_optim import AdamW, Muon, MuP, build_optimizer
from fused_optim.algorithms.selection import ALGORITHMS, options_of
from fused_optim.groups.name_rules import PARSERS
from tests.support.models import Moe, by_name, train

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def settings(optimizer):
    return [{key: value for key, value in g.items() if key != "params"} for g in optimizer.param_groups]


def test_the_defaults_give_one_adamw_group():
    optimizer = build_optimizer(Moe())
    (group,) = optimizer.param_groups
    assert type(optimizer) is AdamW
    assert [group[key] for key in ("lr", "betas", "eps", "weight_decay")] == [1e-3, (0.9, 0.95), 1e-8, 1e-2]


def test_a_run_follows_torch_with_the_groups_written_out():
    ours, theirs = Moe(), Moe()
    optimizer = build_optimizer(
        ours,
        lr=0.01,
        weight_decay=0.5,
        no_decay_modules=["LayerNorm"],
        no_decay_params=["BIAS"],
        lr_scaling_plan=[{"match": r"layers\.0", "scale": 0.25}],
        rules=[
            {"pattern": "experts", "lr_scale": 2, "betas": (0.5, 0.6)},
            {"pattern": "embed", "frozen": True},
        ],
    )
    groups = [
        {
            "params": [param],
            "lr": 0.01 * (0.25 if name.startswith("layers.0") else 1) * (2 if "experts" in name else 1),
            "weight_decay": 0 if "norm" in name or "bias" in name else 0.5,
            "betas": (0.5, 0.6) if "experts" in name else (0.9, 0.95),
        }
        for name, param in theirs.named_parameters()
        if name != "embed.weight"
    ]
    train(ours, optimizer, range(4))
    train(theirs, torch.optim.AdamW(groups), range(4))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert len(optimizer.param_groups) == 6


def test_muon_is_the_same_through_either_front():
    built, direct = Moe(), Moe()
    arguments = {
        "betas": (0.8, 0.9),
        "eps": 1e-3,
        "muon_momentum": 0.7,
        "ns_steps": 3,
        "matched_adamw_rms": 0.4,
    }
    train(built, build_optimizer(built, 0.01, optimizer_type="Muon", **arguments), range(3))
    options = {"adamw_betas": (0.8, 0.9), "adamw_eps": 1e-3, "ns_steps": 3, "matched_adamw_rms": 0.4}
    train(direct, Muon(direct, 0.01, 0.01, 0.7, **options), range(3))
    torch.testing.assert_close(built.state_dict(), direct.state_dict(), rtol=0, atol=0)


PATTERNS = st.sampled_from([".", r"^layers\.1", "weight$", "experts", "norm|gate", "out", "absent"])
OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "lr_scale": st.sampled_from([0, 0.5, 1, 3]),
        "weight_decay": st.sampled_from([0, 0.01, 0.3]),
        "maximize": st.booleans(),
    },
).filter(bool)


@given(st.lists(st.tuples(PATTERNS, OPTIONS), max_size=5), st.sampled_from(["adamw", "muon"]))
def test_the_first_rule_to_set_an_option_wins_and_equal_settings_share_a_group(rules, rule):
    model = Moe()
    listed = [{"pattern": pattern, **options} for pattern, options in rules]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "rules")
        optimizer = build_optimizer(model, 1.0, optimizer_type=rule, rules=listed)

    def expected(key, default):
        return {
            name: next((o[key] for p, o in rules if key in o and re.search(p, name)), default)
            for name, _ in model.named_parameters()
        }

    assert by_name(optimizer, "lr") == expected("lr_scale", 1)
    assert by_name(optimizer, "weight_decay") == expected("weight_decay", 0.01)
    assert by_name(optimizer, "maximize") == expected("maximize", False)
    keys = ("lr", "weight_decay", "maximize", "use_muon", "transposed")
    assert len({tuple(map(g.get, keys)) for g in optimizer.param_groups}) == len(optimizer.param_groups)
    assert optimizer.param_groups[0]["lr"] == 1 or 1 not in by_name(optimizer, "lr").values()


def test_a_rule_can_set_every_group_option():
    keys = {option.name for option in options_of(ALGORITHMS)}
    assert keys - PARSERS.keys() == {"differentiable", "decoupled_weight_decay"}  # both refused


def test_rules_change_the_rule_and_reach_only_the_options_that_it_has():
    rules = [
        {"pattern": r"0\.mix", "use_muon": False},
        {"pattern": "^out", "use_muon": True, "eps": 1e-20, "adjust_lr_fn": "original"},
        {"pattern": ".", "eps": 1e-3, "momentum": 0.5, "amsgrad": True},
    ]
    model = Moe()
    optimizer = build_optimizer(model, optimizer_type="muon", rules=rules)
    names = ("layers.0.mix.weight", "layers.1.mix.weight", "out.weight")
    assert [by_name(optimizer, "use_muon")[name] for name in names] == [False, True, True]
    assert [by_name(optimizer, "eps")[name] for name in names] == [1e-3, 1e-7, 1e-20]
    assert by_name(optimizer, "adjust_lr_fn")["out.weight"] == "original"
    train(model, optimizer, [0])
    assert "max_exp_avg_sq" in optimizer.state[model.embed.weight]


def test_a_rule_reaches_a_tied_weight_by_either_name():
    optimizer = build_optimizer(Moe(tied=True), 1.0, rules=[{"pattern": "^out", "lr_scale": 0.5}])
    assert {name: lr for name, lr in by_name(optimizer, "lr").items() if lr != 1} == {"embed.weight": 0.5}


def test_frozen_parameters_are_left_out_and_get_no_gradient():
    model = Moe()
    model.out.requires_grad_(False)
    rules = [{"pattern": "norm", "frozen": False}, {"pattern": "layers|embed", "frozen": True}]
    names = list(by_name(build_optimizer(model, rules=rules), "lr"))
    assert names == [f"layers.{i}.norm.{kind}" for i in (0, 1) for kind in ("weight", "bias")]
    assert [name for name, param in model.named_parameters() if param.requires_grad] == names


@pytest.mark.parametrize("item", [dict, SimpleNamespace, namedtuple("Item", "match scale")])
def test_a_plans_first_match_from_the_start_wins(item):
    plan = [item(match=r".*\.mix", scale=0.5), item(match=r"layers\.0|weight", scale=0.25)]
    lrs = by_name(build_optimizer(Moe(), 1.0, lr_scaling_plan=plan), "lr")
    assert [lrs[name] for name in ("layers.0.mix.bias", "layers.0.norm.bias", "out.weight")] == [0.5, 0.25, 1]


def test_nothing_beneath_a_no_decay_module_decays():
    decays = by_name(build_optimizer(Moe(), no_decay_modules="MoeBlock"), "weight_decay")
    assert [name for name, decay in decays.items() if decay] == ["embed.weight", "out.weight"]


def test_vectors_can_go_without_decay():
    decays = by_name(build_optimizer(Moe(layers=1), decay_vectors=False), "weight_decay")
    assert [name[9:] for name, decay in decays.items() if not decay] == [
        "norm.weight",
        "norm.bias",
        "mix.bias",
    ]


def test_given_groups_compose_with_the_plan_the_lists_routing_and_mup():
    model, temperature = Moe(layers=1), nn.Parameter(torch.ones(()))
    given = [
        {"params": model.layers.parameters(), "lr": 2.0, "name": "body"},
        {"params": [model.embed.weight, model.out.weight, ("temperature", temperature)], "weight_decay": 0.3},
    ]
    optimizer = build_optimizer(
        model,
        1.0,
        optimizer_type="muon",
        param_groups=given,
        no_decay_params=["bias", "embed"],
        lr_scaling_plan=[{"match": ".*mix", "scale": 0.5}],
        mup=MuP(width=8, base_width=2),
    )
    found = {
        name: (group["use_muon"], group["lr"], group["weight_decay"], group.get("name"))
        for group in optimizer.param_groups
        for name in group["param_names"]
    }
    assert found["layers.0.mix.weight"] == (True, 0.5, 0.005, "body")
    assert found["layers.0.mix.bias"] == (False, 1, 0, "body")
    assert found["embed.weight"] == found["temperature"] == (False, 1, 0.3, None)
    assert found["out.weight"] == (False, 0.25, 0.3, None)
    assert given[0].keys() == {"params", "lr", "name"}


def test_given_groups_that_leave_a_parameter_out_warn():
    model = Moe()
    with pytest.warns(UserWarning, match="leaves out embed.weight and 1 more"):
        optimizer = build_optimizer(model, param_groups=[{"params": model.layers.parameters()}])
    assert "embed.weight" not in by_name(optimizer, "lr")


def test_a_tensor_lr_is_scaled_too():
    model = Moe()
    optimizer = build_optimizer(model, torch.tensor(0.5), rules=[{"pattern": "layers", "lr_scale": 0.5}])
    assert [group["lr"].item() for group in optimizer.param_groups] == [0.5, 0.25]
    train(model, optimizer, [0])


def test_a_stage_without_parameters_still_steps_and_has_an_lr():
    optimizer = build_optimizer(nn.Identity(), 0.5, optimizer_type="muon", max_grad_norm=1.0)
    optimizer.step()
    assert (optimizer.param_groups[0]["lr"], optimizer.grad_norm) == (0.5, 0)
    with pytest.warns(UserWarning, match="Every parameter of this model is frozen"):
        build_optimizer(Moe().requires_grad_(False))


@pytest.mark.parametrize("rule", ["adamw", "muon"])
def test_values_as_people_write_them_give_the_same_groups_and_a_plain_checkpoint(rule):
    clean = {
        "lr": 1e-4,
        "betas": (0.9, 0.99),
        "rules": [{"pattern": "mix", "lr_scale": 0.1, "betas": (0, 0.5)}],
    }
    messy = OmegaConf.create(
        {
            "lr": "1e-4",
            "betas": ["0.9", 0.99],
            "eps": None,
            "ns_steps": "5",
            "no_decay_params": "None",
            "max_grad_norm": None,
            "skip_nonfinite": "False",
            "rules": [{"pattern": "mix", "lr_scale": "1e-1", "betas": "(0, 0.5)", "weight_decay": None}],
        }
    )
    optimizer = build_optimizer(Moe(), optimizer_type=rule.upper(), **messy)
    assert settings(optimizer) == settings(build_optimizer(Moe(), optimizer_type=rule, **clean))
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    optimizer.load_state_dict(torch.load(file, weights_only=True))


def rule(**options):
    return {"rules": [{"pattern": "embed", "frozen": True}, {"pattern": "mix", **options}]}


MUON = {"optimizer_type": "muon"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (rule(pattern="mix(", lr=1), r"rules\[1\]: 'mix\(' is not a valid regular expression: missing \)"),
        (rule(pattern="*.bias", lr=1), "not globs"),
        (rule(pattern=None, lr=1), "the pattern must be a string"),
        ({"rules": [{"lr": 1}]}, "no 'pattern'"),
        ({"rules": ["mix"]}, "a rule must be a mapping"),
        (rule(match="mix"), "under the key 'pattern', not 'match'"),
        (rule(), "sets no option"),
        (rule(weight_decy=0), r"rules\[1\]: 'weight_decy' is not an option.*Did you mean 'weight_decay'"),
        (rule(lr_scale=-1), "lr_scale must be at least 0"),
        (rule(lr_scale="fast"), "lr_scale must be a number"),
        (rule(lr_scale=float("nan")), "lr_scale must be at least 0 and finite"),
        (rule(role="hiden"), "Did you mean 'hidden'"),
        (rule(lr=1, lr_scale=2), "lr contradicts lr_scale"),
        (rule(frozen=True, lr_scale=2), "lr_scale contradicts frozen=True"),
        (rule(use_muon=False, split=2), "split contradicts use_muon=False"),
        (rule(use_muon=True, betas=(0, 0)), "betas contradicts use_muon=True"),
        (
            rule(use_muon=True),
            "layers.0.mix.weight: use_muon=True contradicts this optimizer, which is AdamW",
        ),
        (rule(use_muon=True) | MUON, "layers.0.mix.bias: Muon updates real matrices"),
        (rule(split=3) | MUON, "layers.0.mix.weight: split=3 does not divide"),
        (rule(adjust_lr_fn="original") | MUON | {"mup": MuP()}, "spectral μP contradicts adjust_lr_fn"),
        (MUON | {"mup": MuP(), "matched_adamw_rms": 0.3}, "matched_adamw_rms contradicts spectral"),
        (MUON | {"adjust_lr_fn": "original", "matched_adamw_rms": 0.3}, "matched_adamw_rms contradicts"),
        ({"lr_scaling_plan": [{"match": "(", "scale": 1}]}, r"lr_scaling_plan\[0\]: '\(' is not a valid"),
        ({"lr_scaling_plan": [{"match": "a", "scal": 1}]}, "Did you mean 'scale'"),
        ({"lr_scaling_plan": [{"match": "a"}]}, "needs a 'match' and a 'scale'"),
        ({"no_decay_params": [""]}, "no_decay_params must hold names"),
        ({"optimizer_type": "moun"}, "Did you mean 'muon'"),
        ({"nesterov": False}, 'nesterov contradicts optimizer_type="adamw"'),
        ({"max_grad_nrom": 1}, "no argument 'max_grad_nrom'. Did you mean 'max_grad_norm'"),
        ({"split": 2}, "Set it in a rule or a group"),
        ({"mup": {"widht": 8}}, "Did you mean 'width'"),
        (
            {"param_groups": [{"params": [], "weightdecay": 0}]},
            r"param_groups\[0\].*Did you mean 'weight_decay'",
        ),
        ({"param_groups": [{"lr": 1}]}, "no 'params'"),
        ({"param_groups": [torch.ones(1)]}, "must be a dict"),
    ],
)
def test_bad_input_is_refused_with_the_model_unchanged(arguments, message):
    model = Moe()
    with pytest.raises((ValueError, TypeError), match=message):
        build_optimizer(model, **arguments)
    assert all(param.requires_grad for param in model.parameters())


def test_parameters_in_place_of_a_model_are_refused():
    with pytest.raises(TypeError, match=r"model must be an nn\.Module or a list of them, but is generator"):
        build_optimizer(Moe().parameters())


def test_a_tied_weight_in_two_groups_must_have_one_set_of_options():
    model = Moe(layers=0, tied=True)
    groups = [{"params": model.embed.weight}, {"params": model.out.weight}]
    assert list(by_name(build_optimizer(model, param_groups=groups), "lr")) == ["embed.weight"]
    with pytest.raises(ValueError, match=r"embed.weight is also in param_groups\[0\], with other options"):
        build_optimizer(model, param_groups=[groups[0], groups[1] | {"lr": 0.5}])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"rules": [{"pattern": r".*exprts\.up", "lr": 1}]},
            "no parameter. The nearest are layers.0.experts.up,",
        ),
        ({"lr_scaling_plan": [{"match": "gate", "scale": 1}]}, "are layers.0.gate.weight.*from the start"),
        ({"no_decay_params": ["nrom"]}, "no_decay_params: 'nrom' .* nearest are layers.0.norm"),
        ({"no_decay_modules": ["layernorm"]}, "no module class. The nearest are LayerNorm,"),
        (
            {"rules": [{"pattern": ".", "lr": 1}, {"pattern": "mix", "lr": 2}]},
            r"rules\[1\]: 'mix' has no effect",
        ),
        ({"rules": [{"pattern": "mix", "split": 2}]}, "has no effect"),
        ({"rules": [{"pattern": r"mix\.weight", "betas": (0, 0)}], **MUON}, "has no effect"),
    ],
)
def test_an_idle_rule_warns_at_the_callers_line(arguments, message):
    with pytest.warns(UserWarning, match=message) as caught:
        build_optimizer(Moe(), **arguments)
    assert [w.filename for w in caught] == [__file__]
