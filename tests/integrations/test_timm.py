"""timm's factory after `use_in_timm`, and its bare groups with `route=model`."""

import copy

import pytest
import torch
from torch.testing import assert_close

from fused_optim import AdamW, Muon, build_optimizer
from fused_optim.integrations.timm import use_in_timm
from tests.support.models import by_name
from tests.support.tensors import assert_identical, through_a_file

pytestmark = pytest.mark.e2e

NAME = "fused-optim"


def vit():
    from timm.models import VisionTransformer

    torch.manual_seed(0)
    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2, "num_classes": 5}
    return VisionTransformer(**sizes).double()


def create(model, /, opt=NAME, **options):
    from timm.optim import create_optimizer_v2

    return create_optimizer_v2(model, opt, **{"lr": 0.01, "weight_decay": 0.1} | options)


def train(model, optimizer, steps=range(6)):
    """Returns the weights, and each parameter's lr in each step, under a schedule that reads `lr_scale`."""
    from timm.scheduler import CosineLRScheduler

    schedule, rates = CosineLRScheduler(optimizer, 6, lr_min=1e-3, warmup_t=2, warmup_lr_init=2e-3), []
    names = {param: name for name, param in model.named_parameters()}
    for step in steps:
        schedule.step(step)
        rates.append({names[p]: group["lr"] for group in optimizer.param_groups for p in group["params"]})
        images = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(step)).double()
        torch.nn.functional.cross_entropy(model(images), torch.arange(4)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return copy.deepcopy(model.state_dict()), rates


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"layer_decay": 0.5},
        {"layer_decay": 0.5, "weight_decay": 0, "layer_decay_no_opt_scale": 0.2},
        {"betas": (0.8, 0.9), "eps": 1e-5, "foreach": True, "filter_bias_and_bn": False},
    ],
    ids=str,
)
def test_adamw_follows_timms_and_each_resumes_the_other(options):
    use_in_timm()
    expected = train(model := vit(), create(model, "adamw", **options))
    ours = create(model := vit(), **options)
    assert type(ours) is AdamW
    assert_close(train(model, ours), expected)
    for first, second in ((NAME, "adamw"), ("adamw", NAME)):
        train(model := vit(), before := create(model, first, **options), range(3))
        (after := create(model, second, **options)).load_state_dict(through_a_file(before.state_dict()))
        assert_close(train(model, after, range(3, 6))[0], expected[0])


def test_muon_is_routed_and_keeps_the_factorys_settings():
    use_in_timm(optimizer_type="muon")
    options = {"layer_decay": 0.5, "fallback_list": ["blocks.1.mlp.*"], "momentum": 0.8, "foreach": True}
    ours = create(model := vit(), **options)
    routed = by_name(Muon(vit()), "use_muon")
    assert routed["blocks.1.mlp.fc1.weight"]
    assert by_name(ours, "use_muon") == {n: uses and "blocks.1.mlp" not in n for n, uses in routed.items()}
    assert {group["momentum"] for group in ours.param_groups if group["use_muon"]} == {0.8}
    weights, rates = train(model, ours)
    _, timms_rates = train(model := vit(), create(model, "adamw", **options))
    assert rates == timms_rates

    train(model := vit(), before := create(model, **options), range(3))
    (after := create(model, **options)).load_state_dict(through_a_file(before.state_dict()))
    assert_identical(train(model, after, range(3, 6))[0], weights)


def test_the_factorys_keywords_are_options_and_come_first():
    use_in_timm(optimizer_type="muon", state_dtype="int8")
    optimizer = create(vit(), optimizer_type="adamw")
    assert (type(optimizer), optimizer.state_dtype) == (AdamW, torch.int8)
    with pytest.raises(TypeError, match="Did you mean 'state_dtype'"):
        create(vit(), state_type="int8")


def test_bare_parameters_need_their_model():
    use_in_timm(optimizer_type="muon")
    model = vit()
    with pytest.raises(ValueError, match="needs the model"):
        create(model.parameters())
    assert by_name(create(model.parameters(), model=model), "use_muon") == by_name(Muon(model), "use_muon")


@pytest.mark.parametrize("kind", [AdamW, Muon])
def test_layer_wise_decay_is_applied_once_with_route(kind):
    from timm.optim import param_groups_layer_decay

    def rates(make):
        return train(model := vit(), make(param_groups_layer_decay(model, layer_decay=0.5), model))[1]

    ours = rates(lambda groups, model: kind(groups, lr=0.01, route=model))
    theirs = rates(lambda groups, _: torch.optim.AdamW(groups, lr=0.01))
    assert len(set(theirs[2].values())) > 2
    assert ours == theirs


def test_build_optimizer_gives_the_recipe_for_layer_decay():
    with pytest.raises(TypeError, match=r"use_in_timm.*lr_scale"):
        build_optimizer(vit(), layer_decay=0.75)
