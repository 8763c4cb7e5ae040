import copy
import math

import pytest
import torch
from torch import nn

from fused_optim import MuP, build_optimizer, coordinate_check
from fused_optim.demo.model import GPT
from tests.support.models import Moe, by_name

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

EMBEDDING, VECTOR, HEAD, ROUTER = "embed.weight", "layers.0.mix.bias", "out.weight", "layers.0.gate.weight"
SQUARE, WIDENING, NARROWING = "layers.0.mix.weight", "layers.0.experts.up", "layers.0.experts.down"
BASE_FORMS = {"widths": MuP(width=64, base_width=4), "model": MuP(base_model=Moe(4, layers=1))}


def factors(mup, **options):
    """Of the lr and the decay."""
    optimizer = build_optimizer(Moe(64), 1.0, weight_decay=1.0, mup=mup, **options)
    lrs, decays = by_name(optimizer, "lr"), by_name(optimizer, "weight_decay")
    assert all(lrs[name.replace(".1.", ".0.")] == lr for name, lr in lrs.items())
    assert (lrs[EMBEDDING], decays[EMBEDDING]) == (lrs[VECTOR], decays[VECTOR]) == (1, 1)
    assert optimizer.param_groups[0]["lr"] == 1
    return {name: pytest.approx((lrs[name], decays[name])) for name in lrs}


def test_spectral_adamw_divides_by_the_fan_in():
    found = factors(MuP())
    assert [found[name] for name in (SQUARE, WIDENING, HEAD, ROUTER)] == [(1 / 64, 1)] * 4
    assert found[NARROWING] == (1 / 128, 1)


def test_spectral_muon_scales_once_by_its_own_rule():
    found = factors("Spectral", optimizer_type="muon")
    assert [found[name] for name in (WIDENING, NARROWING, HEAD)] == [(1, 1 / 64), (1, 1 / 128), (1 / 64, 1)]


@pytest.mark.parametrize("form", BASE_FORMS)
@pytest.mark.parametrize(
    ("options", "hidden"),
    [
        ({}, (1 / 16, 1)),
        ({"optimizer_type": "muon"}, (1 / 4, 1 / 4)),
        ({"optimizer_type": "muon", "adjust_lr_fn": "original"}, (1, 1 / 16)),
        ({"optimizer_type": "muon", "adjust_lr_fn": "spectral_unclamped"}, (1, 1 / 16)),
    ],
)
def test_sixteen_times_the_base_width(form, options, hidden):
    found = factors(BASE_FORMS[form], **options)
    assert [found[name] for name in (SQUARE, WIDENING, NARROWING)] == [hidden] * 3
    assert [found[HEAD], found[ROUTER]] == [(1 / 16, 1)] * 2


@pytest.mark.parametrize("rule", ["adamw", "muon"])
def test_nothing_changes_at_the_base_width(rule):
    assert all(
        found == (1, 1) for found in factors({"width": 64, "base_width": "64"}, optimizer_type=rule).values()
    )


@pytest.mark.parametrize("rule", ["adamw", "muon"])
@pytest.mark.parametrize("shape", [(64, 64), (256, 16), (16, 256), (8, 128)])
def test_an_updates_spectral_norm_follows_the_root_of_the_aspect_ratio(rule, shape):
    """The condition itself, on a gradient of rank 1, whichever side grows from the base's 8 × 16."""

    def size(shape, mup):
        model = nn.Sequential(nn.Sequential(nn.Linear(*shape[::-1], bias=False)))
        weight = model[0][0].weight
        before = weight.detach().clone()
        weight.grad = torch.outer(torch.randn(shape[0]), torch.randn(shape[1]))
        build_optimizer(model, 1.0, weight_decay=0, optimizer_type=rule, mup=mup).step()
        return torch.linalg.matrix_norm(weight - before, 2).item() / math.sqrt(shape[0] / shape[1])

    for mup in (MuP(), MuP(base_model=nn.Sequential(nn.Sequential(nn.Linear(16, 8))))):
        assert size(shape, mup) == pytest.approx(size((8, 16), mup), rel=1e-3)


def test_the_first_layers_fan_in_is_the_datas_and_does_not_grow():
    model = nn.Sequential(nn.Linear(10, 64), nn.Linear(64, 64), nn.Linear(64, 2))
    lrs = by_name(build_optimizer(model, 1.0, mup=BASE_FORMS["widths"]), "lr")
    assert [lrs[f"{i}.weight"] for i in range(3)] == [1, 1 / 16, 1 / 16]


@pytest.mark.parametrize(
    ("mup", "options", "expected"),
    [
        (MuP(), {}, [1, 1 / 16, 1 / 16, math.sqrt(256) / 512, math.sqrt(11) / 256]),
        (MuP(width=256, base_width=16), {}, [0.02, 0.005, 0.005, 0.005, 0.02 / 16]),
        (MuP(base_model=Moe(16)), {"std": 1.0}, [1, 0.25, 0.25, 0.25, 1 / 16]),
    ],
)
def test_initialisation(mup, options, expected):
    model = Moe(256, layers=1)
    vector = model.get_parameter(VECTOR).clone()
    mup.initialize(model, **options)
    found = [
        model.get_parameter(name).std().item() for name in (EMBEDDING, SQUARE, WIDENING, NARROWING, HEAD)
    ]
    assert found == pytest.approx(expected, rel=0.05)  # four standard errors, in the smallest
    assert torch.equal(model.get_parameter(VECTOR), vector)


def test_initialisation_keeps_frozen_weights_and_the_padding_row():
    model = nn.Sequential(nn.Embedding(5, 8, padding_idx=2), nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].requires_grad_(False)
    before = copy.deepcopy(model)
    MuP().initialize(model, rules=[{"pattern": "^2", "frozen": True}, {"pattern": "^0", "use_muon": True}])
    assert [torch.equal(a.weight, b.weight) for a, b in zip(model, before)] == [False, True, True]
    assert not model[0].weight[2].any()


@pytest.mark.parametrize(
    ("mup", "factor"), [(MuP(), 1 / 64), *((mup, 1 / 16) for mup in BASE_FORMS.values())]
)
def test_a_tied_head_keeps_the_embeddings_lr_and_scales_its_logits_once(mup, factor):
    model, tokens = Moe(64, tied=True), torch.arange(5)
    with pytest.warns(UserWarning, match=r"out shares the embedding's weight.*scale_tied_logits"):
        build_optimizer(model, mup=mup)
    plain = model(tokens)
    assert mup.scale_tied_logits(model) == mup.scale_tied_logits(model) == factor
    torch.testing.assert_close(copy.deepcopy(model)(tokens), factor * plain)
    assert by_name(build_optimizer(model, 1.0, mup=mup), "lr")[EMBEDDING] == 1


def test_a_bare_matrix_warns_until_a_rule_gives_its_role():
    model = nn.ParameterDict({"w": nn.Parameter(torch.ones(4, 8))})
    with pytest.warns(UserWarning, match="μP cannot tell what w is for"):
        build_optimizer(model, mup=MuP())
    rules = [{"pattern": "w", "role": "hidden", "transposed": True}]
    assert by_name(build_optimizer(model, 1.0, mup=MuP(), rules=rules), "lr") == {"w": 1 / 4}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MuP(width=8), "width and base_width go together"),
        (lambda: MuP(width=8, base_width=0), "base_width must be an integer of at least 1"),
        (lambda: MuP(width=8, base_width=4, base_model=Moe()), "base_model contradicts"),
        (lambda: MuP().initialize(Moe(), std=0.1), "std is for the base-width form"),
        (lambda: MuP().initialize(nn.LazyLinear(3)), "weight: μP needs .* not initialised yet"),
        (
            lambda: MuP(base_model=Moe(layers=0)).initialize(Moe()),
            "mix.weight: base_model has no parameter that matches",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_refused_initialisation_changes_nothing():
    model = Moe()
    with pytest.raises(ValueError, match="no parameter that matches"):
        MuP(base_model=Moe(layers=0)).initialize(model)
    assert torch.equal(model.embed.weight, Moe().embed.weight)


@pytest.mark.parametrize("rule", ["adamw", "muon"])
@pytest.mark.parametrize("form", ["standard", "spectral", "base-width", "tied"])
@pytest.mark.slow
def test_activations_move_alike_at_every_width_only_under_mup(rule, form):
    def build(width):
        model = GPT(context=8, width=width, layers=1, heads=width // 16)
        if form == "standard":
            return model, build_optimizer(model, 2e-3, optimizer_type=rule)
        mup = MuP() if form == "spectral" else MuP(width=width, base_width=32)
        if form == "tied":
            model.head.weight = model.tokens.weight
            mup.scale_tied_logits(model)
        mup.initialize(model)
        return model, build_optimizer(
            model, 2e-2 if form == "spectral" else 2e-3, optimizer_type=rule, mup=mup
        )

    batches = torch.randint(16, (4, 16, 9))
    check = coordinate_check(build, lambda model, batch: model(batch), batches, (32, 256), steps=3, seeds=1)
    assert check.spread > 4 if form == "standard" else check.spread < 2, check


def test_an_adapters_rank_does_not_grow():
    def build(width):
        adapter = {"lora_A": nn.Linear(width, 32, bias=False), "lora_B": nn.Linear(32, width, bias=False)}
        return nn.Sequential(nn.ModuleDict(adapter))

    by_widths, by_model = (
        by_name(build_optimizer(build(256), 1.0, mup=mup), "lr")
        for mup in (MuP(width=256, base_width=64), MuP(base_model=build(64)))
    )
    assert by_widths == by_model == {"0.lora_A.weight": 1 / 4, "0.lora_B.weight": 1}


def test_a_loss_that_bypasses_a_scaled_head_is_noticed_and_can_be_served():
    mup, tokens = MuP(width=64, base_width=8), torch.arange(5)
    mup.scale_tied_logits(model := Moe(64, tied=True))
    optimizer = build_optimizer(model, mup=mup)
    (model.layers(model.embed(tokens)) @ model.out.weight.T).sum().backward()
    with pytest.warns(UserWarning, match=r"out has a gradient but was never called.*factor of 0.125.*at="):
        optimizer.step()

    mup.scale_tied_logits(model := Moe(64, tied=True), at="layers")
    expected = Moe(64, tied=True)(tokens) / 8
    torch.testing.assert_close(model.layers(model.embed(tokens)) @ model.out.weight.T, expected)
    torch.testing.assert_close(model(tokens), expected)
    with pytest.raises(ValueError, match=r"at='layer' is no module.*layers"):
        mup.scale_tied_logits(model, at="layer")
