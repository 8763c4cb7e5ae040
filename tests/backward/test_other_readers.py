"""Whatever else reads the weights or the gradients, the block gives step()'s result, or raises."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fused_optim import AdamW, DynamicLossScaler, Muon, clip_grad_norm_
from fused_optim.backward import buckets
from tests.support.tensors import assert_identical, snapshot


def chain(count=3):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(count)))


def loss_of(model):
    return model(torch.ones(4)).square().sum()


def step(optimizer, loss, in_backward):
    with optimizer.step_in_backward() if in_backward else contextlib.nullcontext():
        loss.backward()
    if not in_backward:
        optimizer.step()
        optimizer.zero_grad()


def assert_as_step(run):
    assert_identical(*(snapshot(run(in_backward)) for in_backward in (True, False)))


ALIASES = {
    "detached": torch.Tensor.detach,
    "data": lambda weight: weight.data,
    "frozen": lambda weight: nn.Parameter(weight.data, requires_grad=False),
    "view": lambda weight: weight.data.T,
    "through numpy": lambda weight: torch.from_numpy(weight.detach().numpy()),
}


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("alias", ALIASES)
def test_an_earlier_layer_can_read_an_alias(kind, alias, reentrant):
    def run(in_backward):
        first, second, last = model = chain()
        optimizer = kind(model.parameters(), lr=0.1)
        for number in range(3):
            # There is none in the first step, which fills the buckets.
            product = partial(torch.matmul, other=ALIASES[alias](last.weight) if number else torch.eye(4))
            x = first(torch.ones(4))
            x = product(x) if reentrant is None else checkpoint(product, x, use_reentrant=reentrant)
            step(optimizer, last(second(x)).square().sum(), in_backward)
        return optimizer

    assert_as_step(run)


def test_only_the_weight_with_an_alias_waits():
    optimizer, held = AdamW((model := chain()).parameters()), []
    model[0].weight.register_hook(lambda _: held.append([p.grad is not None for p in model.parameters()]))
    alias = model[2].weight.detach()
    step(optimizer, loss_of(model), in_backward=True)
    del alias
    step(optimizer, loss_of(model), in_backward=True)
    assert held == [[False, False, True], [False, False, False]]


def test_it_warns_if_aliases_cost_much_memory(monkeypatch):
    monkeypatch.setattr(buckets, "_NEGLIGIBLE_BYTES", 0)
    optimizer, _aliases = AdamW((model := chain()).named_parameters()), model.state_dict()
    with pytest.warns(UserWarning, match=r"kept the gradients of 2\.weight and 2 more"):
        step(optimizer, loss_of(model), in_backward=True)


def test_an_earlier_layer_can_use_the_weight_while_it_is_frozen():
    def run(in_backward):
        first, last = model = chain(2)
        optimizer, x = AdamW(model.parameters(), lr=0.1), first(torch.ones(4))
        x = (x * last.weight.requires_grad_(False)).sum(0)
        last.weight.requires_grad_(True)
        step(optimizer, last(x).square().sum(), in_backward)
        return optimizer

    assert_as_step(run)


def test_a_recomputation_can_read_a_subclass():
    class Tagged(nn.Parameter):
        pass

    def run(in_backward):
        first, last = model = chain(2)
        last.weight = Tagged(last.weight.data)
        optimizer = AdamW(model.parameters(), lr=0.1)
        x = checkpoint(lambda x: x @ last.weight.detach(), first(torch.ones(4)), use_reentrant=False)
        step(optimizer, last(x).square().sum(), in_backward)
        return optimizer

    assert_as_step(run)


@pytest.mark.parametrize("read", [float, torch.Tensor.item, torch.Tensor.detach])
@pytest.mark.parametrize("make", [nn.Parameter, torch.Tensor.requires_grad_])
def test_a_recomputation_cannot_read_the_value_of_a_stepped_tensor(make, read):
    first, last = make(torch.ones(())), make(torch.ones(()))
    kind, read = type(last), torch.no_grad()(read)
    loss = checkpoint(lambda x: (x * read(last)).tanh(), first * 2, use_reentrant=False) * last
    with pytest.raises(RuntimeError, match="last was read in the backward pass"):
        step(AdamW([("first", first), ("last", last)]), loss, in_backward=True)
    assert type(last) is kind


def in_a_block(optimizer, *actions):
    with optimizer.step_in_backward():
        for action in actions:
            action()


def test_a_forward_pass_cannot_see_half_of_the_step():
    optimizer = AdamW((model := chain()).named_parameters())
    with pytest.raises(RuntimeError, match=r"0\.weight was read inside"):
        in_a_block(optimizer, loss_of(model).backward, partial(loss_of, model))


CLIPPERS = {
    "norm": lambda params: nn.utils.clip_grad_norm_(params, 1),
    "value": lambda params: nn.utils.clip_grad_value_(params, 1),
    "of one layer": lambda params: nn.utils.clip_grad_norm_(params[-1], 1),
    "ours": lambda params: clip_grad_norm_(params, 1),
    "a loop": lambda params: [param.grad.data.norm() for param in params if param.grad is not None],
}


@pytest.mark.parametrize("clip", CLIPPERS)
def test_clipping_by_hand_raises(clip):
    optimizer = AdamW((model := chain()).named_parameters())
    with pytest.raises(RuntimeError, match=r"weight: its gradient was read .* Use step\(\)"):
        in_a_block(optimizer, loss_of(model).backward, partial(CLIPPERS[clip], list(model.parameters())))


def test_clipping_in_a_pre_hook_raises_with_nothing_changed():
    optimizer = AdamW((model := chain()).named_parameters())
    optimizer.register_step_pre_hook(lambda *_: CLIPPERS["norm"](model.parameters()))
    with pytest.raises(RuntimeError, match=r"^0\.weight: a step pre-hook"):
        optimizer.step_in_backward().__enter__()


SCALERS = {"torch's": partial(torch.amp.GradScaler, "cpu", init_scale=3.0), "ours": DynamicLossScaler}


def on_a_thread(action):
    with ThreadPoolExecutor() as pool:
        return pool.submit(action).result()


@pytest.mark.parametrize("where", ["before", "inside", "on a thread", "around a checkpoint"])
@pytest.mark.parametrize("scaler", SCALERS)
def test_a_scaled_loss_raises_with_nothing_changed(scaler, where):
    optimizer, scale = AdamW((model := chain()).parameters()), SCALERS[scaler]().scale
    before, x = snapshot(optimizer), torch.ones(4, requires_grad=True)
    backward = {
        "before": (scale(loss_of(model)) / 2).backward,
        "inside": lambda: scale(loss_of(model)).backward(),
        "on a thread": partial(on_a_thread, lambda: scale(loss_of(model)).backward()),
        "around a checkpoint": scale(checkpoint(model, x, use_reentrant=True).sum()).backward,
    }
    with pytest.raises(ValueError, match="scaled loss"):
        in_a_block(optimizer, backward[where])
    assert_identical(snapshot(optimizer), before)

    twin = AdamW((other := chain()).parameters())
    step(optimizer, torch.amp.GradScaler("cpu", enabled=False).scale(loss_of(model)), in_backward=True)
    step(twin, loss_of(other), in_backward=False)
    assert_identical(snapshot(optimizer), snapshot(twin))


@pytest.mark.parametrize("call", [on_a_thread, lambda action: action()], ids=["another thread", "this one"])
@pytest.mark.parametrize("scaler", SCALERS)
def test_another_optimizer_can_use_a_scaler_meanwhile(scaler, call):
    def train_another():
        optimizer, own = AdamW((model := chain()).parameters()), SCALERS[scaler]()
        own.scale(loss_of(model)).backward()
        own.step(optimizer)
        return snapshot(optimizer)

    optimizer = AdamW((model := chain()).parameters())
    with optimizer.step_in_backward():
        found = call(train_another)
        loss_of(model).backward()
    assert_identical(found, train_another())


def test_a_parameter_cannot_be_in_two_blocks():
    first, second = (AdamW(params) for params in [list(chain().named_parameters())] * 2)
    with pytest.raises(ValueError, match=r"^0\.weight is in another optimizer's"):
        in_a_block(first, second.step_in_backward().__enter__)


def test_an_option_that_is_set_inside_the_block_arrives_or_raises():
    optimizer, twin = AdamW((model := chain()).parameters()), AdamW((other := chain()).parameters(), lr=0.5)
    in_a_block(optimizer, partial(optimizer.param_groups[0].update, lr=0.5), loss_of(model).backward)
    step(twin, loss_of(other), in_backward=False)
    with pytest.raises(ValueError, match="max_grad_norm"):
        in_a_block(optimizer, partial(setattr, optimizer, "max_grad_norm", 1), loss_of(model).backward)
    assert_identical(snapshot(optimizer), snapshot(twin))


def test_state_that_goes_bad_between_steps_raises_on_entering():
    optimizer = AdamW((model := chain()).named_parameters())
    step(optimizer, loss_of(model), in_backward=True)
    optimizer.state[model[0].weight]["exp_avg"] = torch.zeros(1)
    with pytest.raises(RuntimeError, match=r"^0\.weight: exp_avg has shape"):
        optimizer.step_in_backward().__enter__()


def test_each_bucket_has_its_own_groups_options():
    def run(in_backward):
        model = chain(4)
        groups = [{"params": [p], "lr": torch.tensor(0.1 * n)} for n, p in enumerate(model.parameters())]
        groups[2] |= {"use_muon": False, "lr": 0.7}
        step(optimizer := Muon(groups, max_workspace_bytes=0), loss_of(model), in_backward)
        return optimizer

    assert_as_step(run)
