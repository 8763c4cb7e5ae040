"""What keeps a loss flat is named once, and a sound run gets no warning."""

import copy
import gc
import warnings
import weakref
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, LinearLR

from fused_optim import AdamW, MultiOptimizer, Muon
from fused_optim.engine import other_optimizers
from tests.support.models import mlp

BUILDERS = {
    "model": Muon,
    "named": lambda model: AdamW(model.named_parameters()),
    "bare": lambda model: AdamW(model.parameters()),
}


@contextmanager
def warns_once(*patterns):
    """Expects one warning for each pattern, and no other."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    messages = [str(one.message) for one in caught]
    assert len(messages) == len(patterns), messages
    assert all(pattern in message for pattern, message in zip(patterns, messages)), messages


def run(model, *steppers, steps=12):
    for _ in range(steps):
        model(torch.ones(2, 8)).sum().backward()
        for stepper in steppers:
            stepper.step()
        model.zero_grad()


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
def test_an_optimizer_on_another_copy_of_the_model(build):
    optimizer = build(model := mlp())
    with warns_once(
        "has had a gradient for 10 steps, so it trains nothing. Was the optimizer built on another copy"
    ):
        run(copy.deepcopy(model), optimizer, steps=120)


def test_a_model_that_is_swapped_in_the_middle_of_a_run():
    run(model := mlp(), optimizer := AdamW(model))
    with warns_once("(0.weight and 5 more) has had a gradient for 100 steps"):
        run(mlp(), optimizer, steps=100)


@pytest.mark.ranks
def test_an_optimizer_from_before_fully_shard():
    from torch.distributed.fsdp import fully_shard

    early = AdamW(model := mlp())
    fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (torch.distributed.get_world_size(),)))
    with pytest.warns(UserWarning, match="none of the parameters that fully_shard created"):
        run(model, early)
    with warns_once():
        run(model, Muon(model))


@pytest.mark.parametrize("steps_before", [0, 3])
@pytest.mark.parametrize("way", BUILDERS)
def test_a_replaced_head(way, steps_before):
    model = nn.Sequential(mlp())
    run(model, optimizer := BUILDERS[way](model), steps=steps_before)
    model[0][4] = nn.Linear(8, 3)
    optimizer.load_state_dict(optimizer.state_dict())  # as a trainer does
    name = "Sequential.4.weight" if way == "bare" else "0.4.weight"
    with warns_once(f"No optimizer updates {name} and 1 more, although gradients arrive"):
        run(model, optimizer, steps=30)


def test_a_replaced_weight_an_added_layer_and_one_that_trains_later():
    optimizer = AdamW(model := mlp())
    model[0].weight = nn.Parameter(torch.ones(8, 8))
    with warns_once("No optimizer updates 0.weight"):
        run(model, optimizer)
    model.append(nn.Linear(2, 2, bias=False))
    with warns_once():
        run(model[:5], optimizer)
    with warns_once("No optimizer updates 5.weight"):
        run(model, optimizer, steps=25)


@pytest.mark.parametrize("remedy", ["add_param_group", "ours", "torch's", "frozen", "rebuilt"])
def test_a_new_head_that_is_taken_care_of(remedy):
    optimizers = [AdamW(model := mlp())]
    model[4] = head = nn.Linear(8, 3)
    if remedy == "add_param_group":
        optimizers[0].add_param_group({"params": head.parameters()})
    elif remedy == "frozen":
        head.requires_grad_(False)
    elif remedy == "rebuilt":
        optimizers = [AdamW(model)]
    else:
        optimizers.append((AdamW if remedy == "ours" else torch.optim.AdamW)(head.parameters(), fused=True))
    with warns_once():
        run(model, *optimizers)


def test_part_of_a_model_and_layers_without_gradients_are_the_users_choice():
    model = mlp()
    with warns_once():
        run(model, AdamW(model[4].parameters()))
        run(model[:3], AdamW(model))


@pytest.mark.parametrize("lr", [0.0, torch.tensor(0.0)], ids=["float", "tensor"])
def test_an_lr_that_stays_0(kind, lr):
    with warns_once("The lr has been 0 in every group for 10 steps"):
        run(model := mlp(), kind(model, lr=lr), steps=120)


def test_a_schedule_that_is_never_stepped_or_ends_long_before_the_run():
    LambdaLR(optimizer := AdamW(model := mlp()), lambda step: step / 100)
    with warns_once("0 in every group for 10 steps"):
        run(model, optimizer)
    scheduler = LinearLR(optimizer := AdamW(model), 1.0, 0.0, total_iters=5)
    with warns_once():
        run(model, optimizer, scheduler, steps=104)
    with warns_once("0 in every group for 100 steps"):
        run(model, optimizer, scheduler)


def test_a_warm_up_and_a_group_that_is_held_at_0():
    model = mlp()
    groups = [{"params": model[0].parameters(), "lr": 0}, {"params": model[2:].parameters()}]
    scheduler = LambdaLR(optimizer := AdamW(groups), lambda step: max(0, step - 8) / 100)
    with warns_once():
        run(model, optimizer, scheduler, steps=120)


def test_a_warm_up_that_waits_for_a_loss_scaler():
    scheduler = LambdaLR(optimizer := AdamW(model := mlp()), lambda step: step / 100)
    scaler = torch.amp.GradScaler("cpu")
    with warns_once():
        for step in range(20):
            scaler.scale(model(torch.ones(8)).sum() * (torch.inf if step < 15 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            if step >= 15:
                scheduler.step()


@pytest.mark.parametrize("partner", [AdamW, torch.optim.AdamW])
def test_one_of_a_pair_may_idle_or_be_held_at_0(partner):
    critic, generator = mlp(), mlp()
    with warns_once():
        run(generator, AdamW(critic), partner(generator.parameters()), steps=120)
        run(nn.Sequential(critic[:2], generator), AdamW(critic, lr=0), partner(generator.parameters()))
        children = {"idle": AdamW(critic[4].parameters()), "busy": partner(critic[:4].parameters())}
        run(critic[:4], MultiOptimizer(critic, children))
    assert other_optimizers._handle is None  # so later steps pay nothing for the listening


def test_stages_without_parameters_and_experts_that_idle():
    with warns_once():
        run(model := mlp(), AdamW([{"params": []}], lr=0), AdamW(mlp().requires_grad_(False).parameters()))
        optimizer = AdamW(experts := mlp())
        for idle in (9, 99, 99):
            run(model, optimizer, steps=idle)
            run(experts, optimizer, steps=1)


@pytest.mark.slow
def test_the_dummy_steps_of_torchs_checkpoints():
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    optimizer = AdamW(model := mlp())
    with warns_once():
        for _ in range(12):
            optimizer.state.clear()
            get_optimizer_state_dict(model, optimizer)


def test_watching_keeps_no_model_alive_and_no_tensor_from_being_swapped():
    optimizer = AdamW(model := mlp())
    model[4] = nn.Linear(8, 3)
    run(model, optimizer, steps=2)
    for param in (model[0].weight, model[4].weight):
        param.grad = None
        torch.utils.swap_tensors(param, nn.Parameter(torch.zeros_like(param)))
    alive = weakref.ref(model)
    del model
    gc.collect()  # building leaves cycles of its own
    assert alive() is None


@pytest.mark.fake_cuda
def test_doubtful_steps_never_wait_for_the_device():
    from tests.cuda import fake
    from tests.cuda.fake.records import Wait
    from tests.cuda.models import layers, with_gradients

    optimizer = AdamW(with_gradients(layers()), lr=torch.zeros((), device="cuda"))
    optimizer.step()
    with warns_once("0 in every group"), fake.recording() as log:
        for step in range(112):
            if step == 12:  # until now, only the device has known the lr
                optimizer.param_groups[0]["lr"] = 0.0
            optimizer.step()
    assert not log.of(Wait)
