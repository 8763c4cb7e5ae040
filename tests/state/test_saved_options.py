"""A checkpoint keeps the options of the whole optimizer."""

import copy
import json
import math
import pickle

import pytest
import torch
from torch import nn

from fused_optim import AdamW, MultiOptimizer, Muon, OptimizerConfig, load_checkpoint
from tests.support import checkpoints
from tests.support.models import mlp, model_optimizer
from tests.support.modes import BF16, INT8
from tests.support.tensors import assert_identical, snapshot, take_steps, through_a_file

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests", "ignore:torch.distributed is disabled")

OPTIONS = {
    "max_grad_norm": 0.5,
    "skip_nonfinite": False,
    "skip_above": math.inf,
    "skip_above_median": 4.0,
    "track_norms": True,
    "fused_grad_scaler": True,
    "master_weights": "remainder",
    "state_dtype": INT8,
}
OTHERS = dict(zip(OPTIONS, [math.inf, True, 9.0, 2.0, False, False, "float32", BF16]))
DEFAULTS = dict.fromkeys(OPTIONS) | {"track_norms": False, "fused_grad_scaler": False}


def options_of(optimizer):
    return {name: getattr(optimizer, name) for name in OPTIONS}


def trained(kind, **options):
    optimizer = model_optimizer(kind, model := mlp().to(BF16), lr=0.01, **options)
    take_steps(optimizer, range(2))
    return model, optimizer


def halved(batch):
    return batch / 2


@pytest.mark.parametrize("way", ["file", pytest.param("folder", marks=pytest.mark.slow), "after a step"])
@pytest.mark.parametrize("options", [OPTIONS, {"master_weights": "nearest"}, {"master_weights": "float32"}])
def test_an_optimizer_without_options_goes_on_as_the_unbroken_run(kind, options, way, tmp_path):
    model, unbroken = trained(kind, **options)
    resumed = model_optimizer(kind, other := mlp().to(BF16), lr=0.01)
    if way == "after a step":  # its plan is for other formats
        take_steps(resumed, [9])
    other.load_state_dict(model.state_dict())
    if way == "folder":
        load_checkpoint(resumed, checkpoints.save(model, unbroken, tmp_path))
    else:
        resumed.load_state_dict(through_a_file(unbroken.state_dict()))
    assert options_of(resumed) == DEFAULTS | options
    for optimizer in (unbroken, resumed):
        take_steps(optimizer, [2, 3])
    assert_identical(snapshot(resumed), snapshot(unbroken))


@pytest.mark.slow
@pytest.mark.parametrize("flat", [False, True])
def test_dcp_load_restores_them_and_says_which_masters_it_has_not_read(tmp_path, flat):
    folder = checkpoints.save(*trained(Muon, **OPTIONS), tmp_path, flat)
    resumed = Muon(model := mlp().to(BF16), lr=0.01)
    with pytest.warns(UserWarning, match="master weights for 0.weight .* were not read.*load_checkpoint"):
        checkpoints.plain_load(model, resumed, folder, flat)
    assert options_of(resumed) == OPTIONS


@pytest.mark.parametrize("by_attribute", [False, True])
def test_what_the_user_has_set_stays(kind, by_attribute):
    fixed = {name: OTHERS[name] for name in ("master_weights", "state_dtype")}
    own = OTHERS | ({"max_grad_norm": None, "skip_nonfinite": None} if by_attribute else {})
    resumed = model_optimizer(kind, mlp().to(BF16), lr=0.01, **(fixed if by_attribute else own))
    for name in own.keys() - fixed.keys() if by_attribute else ():
        setattr(resumed, name, own[name])
    for optimizer in (resumed, copy.deepcopy(resumed), pickle.loads(pickle.dumps(resumed))):
        optimizer.load_state_dict(trained(kind, **OPTIONS)[1].state_dict())
        assert options_of(optimizer) == own


def test_keep_options_keeps_the_defaults_too(kind):
    resumed = model_optimizer(kind, mlp().to(BF16))
    with pytest.warns(UserWarning, match="master weights for .*, but they are dropped"):
        resumed.load_state_dict(trained(kind, **OPTIONS)[1].state_dict(), keep_options=True)
    assert options_of(resumed) == DEFAULTS


def test_each_load_decides_anew(kind):
    resumed = model_optimizer(kind, mlp().to(BF16), lr=0.01)
    for options in (OPTIONS, OTHERS, {}):
        resumed.load_state_dict(trained(kind, **options)[1].state_dict())
        assert options_of(resumed) == DEFAULTS | options


def test_the_workspace_is_kept_and_the_backend_is_not():
    resumed = Muon(mlp().to(BF16), lr=0.01)
    resumed.load_state_dict(trained(Muon, max_workspace_bytes=0, backend="eager")[1].state_dict())
    assert (resumed.max_workspace_bytes, resumed.backend) == (0, None)


def test_a_config_that_turns_clipping_off_has_said_so():
    resumed = OptimizerConfig(clip_grad=0).build_optimizer(mlp())
    resumed.load_state_dict(OptimizerConfig().build_optimizer(mlp()).state_dict())
    assert resumed.max_grad_norm is None


def test_a_missing_orthogonalize_fn_is_an_error():
    saved = trained(Muon, orthogonalize_fn=halved, max_grad_norm=1.0)[1].state_dict()
    _, plain = trained(Muon)
    before = snapshot(plain)
    with pytest.raises(ValueError, match=r"orthogonalize_fn=halved.*keep_options=True"):
        plain.load_state_dict(saved)
    assert_identical(snapshot(plain), before)
    plain.load_state_dict(saved, keep_options=True)
    trained(Muon, orthogonalize_fn=lambda batch: batch)[1].load_state_dict(saved)


@pytest.mark.parametrize("damage", ["state", "max_grad_norm", "state_dtype"])
def test_a_load_that_fails_restores_none(kind, damage):
    saved, (_, optimizer) = through_a_file(trained(kind, **OPTIONS)[1].state_dict()), trained(kind)
    if damage == "state":
        saved["state"][0]["master_param"] = torch.ones(1)
    for group in saved["param_groups"]:
        fields = json.loads(group["fused_optim"])
        group["fused_optim"] = json.dumps(fields | {"options": fields["options"] | {damage: "x"}})
    with pytest.raises(ValueError, match="master_param" if damage == "state" else damage):
        optimizer.load_state_dict(saved)
    assert options_of(optimizer) == DEFAULTS
    _, untouched = trained(kind)
    for one in (optimizer, untouched):
        take_steps(one, [2])
    assert_identical(snapshot(optimizer), snapshot(untouched))


def test_a_child_without_parameters_gets_the_others_options():
    def build(**options):
        model = nn.Linear(2, 2)
        children = {"a": AdamW(model.parameters(), **options), "b": AdamW([{"params": []}], **options)}
        return MultiOptimizer(model, children)

    resumed = build()
    resumed.load_state_dict(build(max_grad_norm=0.5).state_dict())
    take_steps(resumed, [0])
    assert resumed.max_grad_norm == 0.5
