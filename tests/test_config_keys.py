"""Megatron's fields, read from a stand-in for its dataclass. `tests/frameworks` has the real one."""

from dataclasses import make_dataclass

import pytest

from fused_optim import Lion, OptimizerConfig
from tests.support.models import Moe, by_name

OF_ADAM = {"optimizer": "adam", "decoupled_weight_decay": True, "adam_beta1": 0.8, "adam_eps": 1e-4}


def megatrons(**defaults):
    return make_dataclass("Config", [(key, object, value) for key, value in (OF_ADAM | defaults).items()])


def test_the_fields_of_an_optimizer_that_is_not_chosen_are_no_error():
    kind = megatrons(soap_new=1, adaptive_muon_new=1, muon_new=1, lion_beta1=0.5, muon_split_mla_qkv=False)
    config = OptimizerConfig.from_dict(kind(soap_new=2, muon_new=2, muon_split_mla_qkv=True))
    assert config.build_optimizer(Moe()).param_groups[0]["betas"] == (0.8, 0.999)


@pytest.mark.parametrize(("key", "optimizer"), [("muon_new", "muon"), ("adam_new", "muon"), ("new", "adam")])
def test_an_unknown_field_that_may_count_is_named(key, optimizer):
    kind = megatrons(optimizer=optimizer, **{key: 1})
    with pytest.warns(UserWarning, match=f"{key} is not implemented, and is left at 1"):
        OptimizerConfig.from_dict(kind())
    with pytest.raises(ValueError, match=key):
        OptimizerConfig.from_dict(kind(**{key: 2}))


def test_a_misspelt_key_of_another_config_still_raises():
    with pytest.raises(ValueError, match="muon_momentun"):
        OptimizerConfig.from_dict({"muon_momentun": 0.9})


@pytest.mark.parametrize(
    "given",
    [
        {"embedding_min_norm": 0.1},
        {"dsa_indexer_clip_grad": 1.0},
        {"optimizer_cuda_graph": True},
        {"rmsnorm_weight_decay_mult": 0.5},
        {"muon_split_mla_qkv": True},
        {"layer_wise_param_layout": "compact"},
        {"muon_split_qkv_per_head": True},
    ],
    ids=lambda given: next(iter(given)),
)
def test_a_field_that_cannot_be_honoured_raises(given):
    with pytest.raises(ValueError, match=next(iter(given))):
        OptimizerConfig.from_dict(given | {"optimizer": "muon"}).build_optimizer(Moe())


def test_lion_takes_its_own_betas_and_leaves_adams_eps():
    kind = megatrons(lion_beta1=0.5, lion_beta2=0.6, muon_scalar_optimizer="lion")
    lion = OptimizerConfig.from_dict(kind(optimizer="lion")).build_optimizer(Moe())
    assert type(lion) is Lion
    assert set(by_name(lion, "betas").values()) == {(0.5, 0.6)}
    muon = OptimizerConfig.from_dict(kind(optimizer="muon")).build_optimizer(Moe())
    others = [group for group in muon.param_groups if not group["use_muon"]]
    assert {(group["algorithm"], group["betas"]) for group in others} == {("lion", (0.5, 0.6))}


@pytest.mark.parametrize(("given", "expected"), [(float("inf"), None), (5.0, 5.0)])
def test_its_threshold_is_skip_above(given, expected):
    config = OptimizerConfig.from_dict({"grad_norm_skip_threshold": given})
    assert config.build_optimizer(Moe()).skip_above == expected
