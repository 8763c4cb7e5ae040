"""`AdamW(model)` and `Muon(model)` build as `build_optimizer` does, but for their presets."""

import copy
import inspect

import pytest
import torch
from torch import nn

from fused_optim import AdamW, Muon, MuP, OptimizerConfig, build_optimizer, presets
from tests.support.models import Moe, by_name, mlp, train
from tests.support.tensors import assert_identical, params_of, through_a_file

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

RULES = [{"pattern": "embed", "lr_scale": 3, "weight_decay": 0}, {"pattern": r"1\.mix", "frozen": True}]
OPTIONS = {
    "rules": {"rules": RULES},
    "spectral": {"mup": "spectral"},
    "widths": {"mup": MuP(width=8, base_width=4)},
    "vectors": {"decay_vectors": False},
    "hyperball": {"hyperball": True, "decay_vectors": False},
    "all": {
        "rules": RULES,
        "mup": {"width": 8, "base_width": 2},
        "decay_vectors": False,
        "max_grad_norm": 0.1,
    },
}


def built(kind, model, **options):
    """`build_optimizer` with the constructor's preset."""
    preset = presets.MUON if kind is Muon else presets.ADAMW
    defaults = {"weight_decay": preset.weight_decay, "betas": preset.betas}
    return build_optimizer(model, 0.01, optimizer_type=kind.__name__.lower(), **defaults, **options)


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_a_constructor_trains_and_saves_as_the_builder_does(kind, options):
    model, twin = Moe(), Moe()
    ours, expected = kind(model, 0.01, **options), built(kind, twin, **options)
    train(model, ours, range(3))
    train(twin, expected, range(3))
    assert_identical(model.state_dict(), twin.state_dict())
    assert ours.state_dict()["param_groups"] == expected.state_dict()["param_groups"]


def test_adamw_of_a_model_is_torchs_adamw_of_its_parameters():
    model, twin = Moe(), Moe()
    ours, torchs = AdamW(model, 0.01), torch.optim.AdamW(twin.parameters(), 0.01)
    train(model, ours, range(2))
    train(twin, torchs, range(2))
    ours.load_state_dict(through_a_file(torchs.state_dict()))
    train(model, ours, range(2, 4))
    train(twin, torchs, range(2, 4))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_rules_have_torchs_meaning_of_the_groups_that_they_stand_for():
    model = mlp()
    twin, rules = copy.deepcopy(model), [{"pattern": r"^0\.weight", "lr_scale": 4}]
    ours = AdamW(model, 0.01, weight_decay=0.5, rules=rules, decay_vectors=False)
    groups = [
        {
            "params": [param],
            "lr": 0.04 if name == "0.weight" else 0.01,
            "weight_decay": 0.5 * (param.ndim > 1),
        }
        for name, param in twin.named_parameters()
    ]
    for one, optimizer in ((model, ours), (twin, torch.optim.AdamW(groups))):
        one(torch.ones(8)).square().sum().backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_a_plain_model_gains_no_key(kind):
    plain = kind([nn.Parameter(torch.ones(4, 4))]).param_groups[0].keys()
    assert kind(nn.Sequential(*(nn.Linear(4, 4, False) for _ in range(3)))).param_groups[
        0
    ].keys() - plain == {"param_names"}


def test_a_layer_that_is_unfrozen_joins_adamw_too():
    (model := Moe()).layers[0].requires_grad_(False)
    optimizer = AdamW(model, rules=[{"pattern": r"0\.mix|embed", "lr_scale": 3}])
    train(model.requires_grad_(), optimizer, [0])
    assert set(params_of(optimizer)) == set(model.parameters())
    assert by_name(optimizer, "lr")["layers.0.mix.weight"] == 3e-3


def test_route_finds_the_model_for_the_rules(kind):
    optimizer = kind(Moe().parameters(), route=True, rules=RULES[:1])
    assert by_name(optimizer, "lr")["embed.weight"] == 3e-3


@pytest.mark.parametrize("name", ["rules", "spectral", "vectors"])
def test_an_option_that_needs_the_model_raises_without_it(kind, name):
    with pytest.raises(
        ValueError, match=rf"{next(iter(OPTIONS[name]))} needs the model, as in {kind.__name__}"
    ):
        kind([nn.Parameter(torch.ones(4, 4))], **OPTIONS[name])


def test_a_misspelt_keyword_gets_the_right_one(kind):
    with pytest.raises(
        TypeError, match=rf"{kind.__name__} has no argument 'max_grad_nrom'. Did you mean 'max_grad_norm'"
    ):
        kind(mlp(), max_grad_nrom=1.0)


def test_a_constructor_that_raises_freezes_nothing(kind):
    model = Moe()
    with pytest.raises(ValueError, match="max_grad_norm"):
        kind(model, rules=RULES, max_grad_norm=-1)
    assert all(param.requires_grad for param in model.parameters())


@pytest.mark.parametrize(
    ("preset", "build"),
    [
        (presets.ADAMW, AdamW),
        (presets.MUON, Muon),
        (presets.BUILDER, build_optimizer),
        (presets.CONFIG, lambda model: OptimizerConfig().build_optimizer(model)),
    ],
)
def test_each_entry_point_has_its_row_of_the_table(preset, build):
    optimizer = build(Moe())
    (group,) = (group for group in optimizer.param_groups if "out.weight" in group["param_names"])
    found = {key: group[key] for key in ("lr", "weight_decay", "betas", "eps")}
    found |= {key: getattr(optimizer, key) for key in ("max_grad_norm", "master_weights")}
    found["decay_vectors"] = by_name(optimizer, "weight_decay")["layers.0.mix.bias"] > 0
    found["has_multipliers"] = "lr_mult" in optimizer.param_groups[0]
    assert found.items() <= preset._asdict().items()


@pytest.mark.parametrize("function", [AdamW, Muon, build_optimizer])
def test_help_shows_every_argument(function):
    for name, parameter in inspect.signature(function).parameters.items():
        assert parameter.kind != parameter.VAR_KEYWORD
        assert f"\n    {name}: " in function.__doc__
