"""Loaders that build an optimizer from an import path and keyword arguments."""

import importlib
import subprocess
import sys

import pytest
import torch
from hydra.utils import instantiate
from omegaconf import OmegaConf

from fused_optim import AdamW, Muon, build_optimizer
from tests.support.models import Moe, train
from tests.support.tensors import assert_identical, snapshot, through_a_file


def as_verl_does(model, text):
    config = OmegaConf.create(f"{{optimizer_impl: fused_optim, lr: 1e-2, weight_decay: 0.1, {text}}}")
    keys = ["lr", "weight_decay"] + ["betas"] * ("adam" in config.optimizer.lower())
    kind = getattr(importlib.import_module(config.optimizer_impl), config.optimizer)
    return kind(model.parameters(), **{key: config[key] for key in keys}, **config.override_optimizer_config)


def as_hydra_does(text, **given):
    return instantiate(OmegaConf.create(f"{{lr: 1e-2, weight_decay: 0.1, {text}}}"), **given)


LOADED = {
    "verl's AdamW": lambda model: as_verl_does(
        model, "optimizer: AdamW, betas: [0.8, 0.9], override_optimizer_config: {state_dtype: int8}"
    ),
    "Hydra's AdamW": lambda model: as_hydra_does(
        "_target_: fused_optim.AdamW, betas: [0.8, 0.9], state_dtype: int8", params=model.parameters()
    ),
    "verl's Muon": lambda model: as_verl_does(
        model,
        "optimizer: Muon, override_optimizer_config: {route: true, ns_dtype: fp64, adamw_betas: [0.8, 0.9]}",
    ),
    "Hydra's Muon": lambda model: as_hydra_does(
        "_target_: fused_optim.Muon, route: true, ns_dtype: fp64, adamw_betas: [0.8, 0.9]",
        params=model.named_parameters(),
    ),
    "Hydra's partial Muon": lambda model: as_hydra_does(
        "_target_: fused_optim.Muon, _partial_: true, ns_dtype: fp64, adamw_betas: [0.8, 0.9]"
    )(model),
    "Hydra's builder": lambda model: as_hydra_does(
        "_target_: fused_optim.build_optimizer, rules: [{pattern: embed, lr_scale: 2}]", model=model
    ),
}
BY_HAND = {
    "AdamW": lambda model: AdamW(
        model.parameters(), 1e-2, (0.8, 0.9), weight_decay=0.1, state_dtype=torch.int8
    ),
    "Muon": lambda model: Muon(model, 1e-2, 0.1, ns_dtype=torch.float64, adamw_betas=(0.8, 0.9)),
    "builder": lambda model: build_optimizer(
        model, 1e-2, weight_decay=0.1, rules=[{"pattern": "embed", "lr_scale": 2}]
    ),
}


@pytest.mark.parametrize("name", LOADED)
def test_a_loaded_optimizer_is_the_one_built_by_hand(name):
    def run(build):
        optimizer = build(model := Moe())
        train(model, optimizer, range(3))
        return snapshot(optimizer), through_a_file(optimizer.state_dict())[
            "param_groups"
        ]  # plain values only

    (loaded, loaded_groups), (built, built_groups) = run(LOADED[name]), run(BY_HAND[name.split()[-1]])
    assert_identical(loaded, built)
    assert loaded_groups == built_groups


def test_state_survives_verls_offloading(kind):
    def run(offloads):
        model = Moe()
        optimizer = kind(model if kind is Muon else model.parameters(), lr=0.01, state_dtype="int8")
        for step in range(3):
            train(model, optimizer, [step])
            for entry in optimizer.state.values() if offloads else ():
                entry.update({key: value.to("cpu", copy=True) for key, value in entry.items()})
        return snapshot(optimizer)

    assert_identical(run(offloads=True), run(offloads=False))


def partly_read(model):
    next(params := model.parameters())
    return params


@pytest.mark.parametrize(
    "params",
    [
        lambda model: list(model.parameters()),
        lambda model: (param for param in model.parameters()),
        lambda model: model.out.parameters(recurse=False),
        partly_read,
    ],
)
def test_routing_refuses_parameters_that_are_not_a_whole_model(params):
    with pytest.raises(ValueError, match="route=True needs a model"):
        Muon(params(Moe()), route=True)


def test_a_misspelt_dtype_is_refused():
    with pytest.raises(ValueError, match="state_dtype must be float32, bfloat16 or int8, but is 'int4'"):
        AdamW(Moe().parameters(), state_dtype="int4")


@pytest.mark.e2e
def test_importing_needs_no_trainer():
    extras = {"transformers", "accelerate", "lightning", "peft", "hydra", "omegaconf", "matplotlib"}
    program = f"import sys, fused_optim; sys.exit(bool({extras} & sys.modules.keys()))"
    subprocess.run([sys.executable, "-c", program], check=True)
