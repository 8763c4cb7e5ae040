"""All that a run remembers is in its plain form, and nothing depends on the caller or on the heap's state."""

import copy
import gc
import io
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.optim import lr_scheduler

import fused_optim
from fused_optim import AdamW, Muon, MuP, build_optimizer
from fused_optim.engine.run_state import RunState
from tests.support import public_objects
from tests.support.models import Moe, by_name, mlp, train
from tests.support.tensors import assert_identical, snapshot

OPTIONS = {
    "ema_decay": 0.9,
    "skip_above_median": 2.0,
    "rules": [{"pattern": "experts|embed", "lr_scale": 0.5}],
}


def eventful(kind):
    """A run with a frozen layer, idle state, a group that follows another, and a scaled weight."""
    model = Moe().bfloat16()
    for layer in model.layers:
        layer.experts.requires_grad_(False)
    optimizer = kind(model, 0.01, **OPTIONS)
    train(model, optimizer, range(2))
    model.layers[0].requires_grad_()
    train(model, optimizer, [2])
    optimizer.add_param_group({"params": [("idle", nn.Parameter(torch.ones(4)))], "use_muon": False})
    assert len(optimizer.state)
    optimizer.param_groups[0]["lr"] /= 2
    optimizer.scale_weight_(model.out.weight, 1.001)
    return model, optimizer


def go_on(model, optimizer):
    optimizer.scale_weight_(model.out.weight, 1.001)
    train(model.requires_grad_(), optimizer, range(3, 6))
    return snapshot(optimizer), optimizer.state_dict()["param_groups"]


def without_caches(model, optimizer):
    optimizer._start(RunState(optimizer._runtime.run.to_plain()))
    return model, optimizer


@pytest.mark.parametrize(
    "detour",
    [without_caches, lambda *run: copy.deepcopy(run), lambda *run: pickle.loads(pickle.dumps(run))],
    ids=["caches", "deepcopy", "pickle"],
)
def test_the_plain_form_is_the_whole_run(kind, detour):
    (found, groups), (expected, expected_groups) = go_on(*detour(*eventful(kind))), go_on(*eventful(kind))
    assert_identical(found, expected)
    assert groups == expected_groups


def names_in_pickle(value):
    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("fused_optim"):
                names.add(name)
            return super().find_class(module, name)

    names = set()
    Recorder(io.BytesIO(pickle.dumps(value))).load()
    return names


def test_a_pickle_names_only_public_classes(kind):
    objects = public_objects.make()
    hooks_and_groups = {"a tied model", "nanotron's groups"}  # torch and nanotron hold these themselves
    values = [value for name, value in objects.items() if name not in hooks_and_groups]
    assert names_in_pickle([eventful(kind), MuP(base_model=mlp()), *values]) <= set(fused_optim.__all__)


def test_state_is_the_same_to_every_caller(kind):
    def _init_optim_state(optimizer):
        return bool(optimizer.state)

    def _sparse_state_dict(optimizer):
        return bool(optimizer.state)

    optimizer = kind(model := Moe())
    for is_made in (False, True):
        assert [_init_optim_state(optimizer), _sparse_state_dict(optimizer), bool(optimizer.state)] == [
            is_made
        ] * 3
        train(model, optimizer, [0])


def test_a_step_counts_whatever_its_caller_is_called(kind):
    def _init_optim_state():
        train(model, optimizer, [0])

    optimizer = kind(model := Moe(), lr=0.0)
    _init_optim_state()
    assert optimizer.state[model.out.weight]["step"] == 1


@pytest.mark.parametrize("grad_dtype", [torch.bfloat16, torch.float32])
def test_torchs_checkpoint_functions_take_no_step(kind, grad_dtype):
    model, twin = Moe().bfloat16(), Moe().bfloat16()
    for param in (*model.parameters(), *twin.parameters()):
        param.grad_dtype = grad_dtype
    saved = get_optimizer_state_dict(model, asked := kind(model, max_grad_norm=1.0))
    assert all(entry["step"] == 0 for entry in saved["state"].values())
    set_optimizer_state_dict(twin, loaded := kind(twin), saved)
    train(model, asked, [0])
    train(twin, loaded, [0])
    assert_identical(twin.state_dict(), model.state_dict())


def unfreeze_under_a_scheduler(freezes_the_heap):
    model = Moe()
    for layer in model.layers:
        layer.experts.requires_grad_(False)
    optimizer = build_optimizer(model, optimizer_type="muon")
    parts = [
        lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
        lr_scheduler.CosineAnnealingLR(optimizer, 9),
    ]
    scheduler, count = lr_scheduler.SequentialLR(optimizer, parts, [3]), len(optimizer.param_groups)
    if freezes_the_heap:
        gc.freeze()
    train(model, optimizer, range(1), scheduler)
    train(model.requires_grad_(), optimizer, range(1, 5), scheduler)
    assert len(optimizer.param_groups) > count
    return by_name(optimizer, "lr"), model.state_dict()


def test_a_layer_can_be_unfrozen_under_a_scheduler_after_gc_freeze():
    rates, weights = unfreeze_under_a_scheduler(freezes_the_heap=True)
    assert gc.get_freeze_count()
    expected_rates, expected = unfreeze_under_a_scheduler(freezes_the_heap=False)
    assert rates == expected_rates
    assert_identical(weights, expected)


@pytest.mark.e2e
def test_unfreezing_leaves_a_heap_that_was_not_frozen_as_it_was():
    program = f"""
import gc, {__name__} as tests
gc.collect()
before = gc.get_freeze_count()
tests.unfreeze_under_a_scheduler(False)
assert gc.get_freeze_count() < before + 1000
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_copy_keeps_the_marks_that_copying_its_parameters_drops():
    model = nn.Linear(2, 2)
    model.weight._no_weight_decay = True
    model, optimizer = copy.deepcopy((model, AdamW(model.parameters(), lr=0.1, weight_decay=0.5)))
    before = copy.deepcopy(model.state_dict())
    for param in model.parameters():
        param.grad = torch.zeros_like(param)
    optimizer.step()
    assert_identical(model.weight.detach(), before["weight"])
    torch.testing.assert_close(model.bias.detach(), 0.95 * before["bias"])


def test_an_optimizer_dies_without_the_collector():
    optimizer = Muon(model := Moe())
    train(model, optimizer, [0])
    optimizer.load_state_dict(optimizer.state_dict())
    train(model, optimizer, [1])
    moment = weakref.ref(optimizer.state[model.out.weight]["exp_avg"])
    gc.disable()
    try:
        del optimizer
        assert moment() is None
    finally:
        gc.enable()
