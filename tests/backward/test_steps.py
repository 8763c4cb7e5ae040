"""The ordinary step is the oracle."""

import contextlib
import copy
import gc
import random
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.checkpoint import checkpoint

from fused_optim import AdamW, DynamicLossScaler, MultiOptimizer, Muon, build_optimizer
from fused_optim.planning import planner
from tests.support.formulas import RULES
from tests.support.modes import MODES
from tests.support.tensors import assert_identical, snapshot, through_a_file

ALL_MODES = [*MODES.values(), *((dtype, {}) for dtype in (torch.float32, torch.bfloat16, torch.float64))]


class Net(nn.Module):
    """With a tied head, a layer that is never used, and experts of which only some are."""

    def __init__(self, width=8, depth=4):
        super().__init__()
        self.embed, self.unused = nn.Embedding(11, width), nn.Linear(width, 3)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.Tanh()) for _ in range(depth)
        )
        self.experts = nn.ModuleList(nn.Linear(width, 2 * width, bias=False) for _ in range(3))

    def forward(self, seed=0, experts=(0, 1, 2), reentrant=None):
        tokens = torch.randint(11, (2, 5), generator=torch.Generator().manual_seed(seed))
        inputs, targets = tokens.to(self.embed.weight.device)
        x = self.embed(inputs)
        for layer in self.layers:
            x = x + (layer(x) if reentrant is None else checkpoint(layer, x, use_reentrant=reentrant))
        for number in experts:
            x = x + self.experts[number](x).tanh().chunk(2, -1)[0]
        return nn.functional.cross_entropy((x @ self.embed.weight.T).float(), targets)


def train(model, optimizer, microbatches, buckets):
    """In the backward pass, or with `buckets=None` after it."""
    for arguments in microbatches[:-1]:
        model(**arguments).backward()
    loss = model(**microbatches[-1])
    with optimizer.step_in_backward(buckets) if buckets else contextlib.nullcontext():
        loss.backward()
    if not buckets:
        optimizer.step()
        optimizer.zero_grad()
    assert all(param.grad is None for param in model.parameters())


@pytest.mark.parametrize("seed", range(len(ALL_MODES)))
@pytest.mark.slow
def test_it_has_the_bits_of_the_ordinary_step_across_a_resume(target, seed):
    rng, (dtype, options) = random.Random(seed), ALL_MODES[seed]
    is_slow = target == ("triton", "cpu")
    torch.manual_seed(seed)
    first = Net(depth=1 if is_slow else 4).to(target.device, dtype)
    rules = rng.sample([*RULES.values(), {"use_muon": False}], 3)
    options = (
        options | rng.choice([{}, {"ema_decay": 0.5}]) | {"max_workspace_bytes": rng.choice([0, 3000, 2**30])}
    )

    def build(model):
        groups = [{"params": [], **rule} for rule in (*rules, {"use_muon": False})]
        for name, param in model.named_parameters():
            groups[3 if param.ndim < 2 else ["layers" in name, "experts" in name, True].index(True)][
                "params"
            ].append((name, param))
        return Muon(groups, 0.05, backend=target.backend, track_norms=bool(seed % 2), **options)

    models = first, copy.deepcopy(first)
    ours, theirs = map(build, models)
    for step in range(2 if is_slow else 6):
        microbatches = [
            {
                "seed": rng.randrange(99),
                "experts": rng.sample(range(3), rng.randint(0, 3)),
                "reentrant": rng.choice([None, True, False]),
            }
            for _ in range(rng.choice([1, 1, 2]))
        ]
        train(models[0], ours, microbatches, None if step == 4 else [2, 5, 32][seed % 3])
        train(models[1], theirs, microbatches, None)
        assert_identical(snapshot(ours), snapshot(theirs))
        if ours.track_norms:
            assert ours.norms().flat() == pytest.approx(theirs.norms().flat(), rel=1e-6)
        if step == 2:
            saved, ours = through_a_file(ours.state_dict()), build(models[0])
            assert saved["param_groups"] == theirs.state_dict()["param_groups"]
            ours.load_state_dict(saved)
            theirs.load_state_dict(saved)  # which gives 8-bit zeros other scales


@pytest.mark.parametrize("cap", [200_000, 2**30])
def test_matrices_keep_their_batches(cap):
    """With two threads, MKL rounds a lone product of this size otherwise than one of a batch."""
    models = [first := Net(width=64), copy.deepcopy(first)]
    optimizers, threads = (
        [Muon(model, 0.05, max_workspace_bytes=cap) for model in models],
        torch.get_num_threads(),
    )
    torch.set_num_threads(2)
    try:
        for model, optimizer, buckets in zip(models, optimizers, (32, None)):
            train(model, optimizer, [{}], buckets)
    finally:
        torch.set_num_threads(threads)
    assert_identical(*map(snapshot, optimizers))


@pytest.mark.parametrize("idle", [False, True])
def test_gradients_are_freed_as_the_pass_goes_on_and_plans_last(kind, idle):
    layers = [nn.Linear(8, 8, bias=False) for _ in range(32)]
    optimizer = kind(
        [layer.weight for layer in layers], **({"max_workspace_bytes": 0} if kind is Muon else {})
    )
    alive, most = weakref.WeakSet(), []
    for layer in layers:
        layer.weight.register_post_accumulate_grad_hook(
            lambda p: (alive.add(p.grad.untyped_storage()), most.append(len(alive)))[0]
        )

    def step(used):
        with optimizer.step_in_backward(buckets=8):
            nn.Sequential(*used)(torch.ones(8)).sum().backward()

    step(layers)
    most.clear()
    with mock.patch.object(planner, "Plan", side_effect=AssertionError("planned again")):
        step([layer for number, layer in enumerate(layers) if number % 4 or not idle])
    assert max(most) == (9 if idle else 4)  # with one idle layer in every bucket, none ever fills
    assert not alive


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("is_multi", [False, True])
def test_it_is_one_step_to_hooks_and_schedulers(is_multi):
    def build(model):
        if not is_multi:
            return build_optimizer(model, optimizer_type="muon", master_weights="stochastic")
        parts = {
            "a": model.experts.parameters(),
            "b": [*model.embed.parameters(), *model.layers.parameters()],
        }
        return MultiOptimizer(
            model, {key: AdamW(own, master_weights="stochastic") for key, own in parts.items()}
        )

    results = []
    for buckets in (4, None):
        torch.manual_seed(0)
        optimizer, calls = build(model := Net().bfloat16()), []
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        with contextlib.ExitStack() as stack:
            owners = [optimizer, *getattr(optimizer, "optimizers_dict", {}).values()]
            registers = [register_optimizer_step_pre_hook, register_optimizer_step_post_hook]
            registers += [
                r for one in owners for r in (one.register_step_pre_hook, one.register_step_post_hook)
            ]
            for number, register in enumerate(registers):
                stack.enter_context(register(lambda *_, number=number, calls=calls: calls.append(number)))
            for experts in ([], [0], [1, 2]):
                train(model, optimizer, [{"experts": experts}], buckets)
                scheduler.step()
        results.append((calls, list(model.parameters())))
    assert_identical(*results)


def test_late_and_lazy_parameters_are_stepped():
    model = nn.Sequential(nn.Linear(3, 3), nn.LazyLinear(2))
    model[0].requires_grad_(False)
    optimizer = build_optimizer(model)
    for _ in range(2):
        with optimizer.step_in_backward():
            model(torch.ones(3)).sum().backward()
        model.requires_grad_(True)
    assert [optimizer.state[param]["step"] for param in model.parameters()] == [1, 1, 2, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_grad_norm": 1}, r"max_grad_norm=1.* Use step\(\), or assign optimizer\.max_grad_norm = None"),
        ({"skip_nonfinite": True}, "skip_nonfinite=True"),
        ({"skip_above": 9}, "skip_above=9"),
        ({"skip_above_median": 9}, "skip_above_median=9"),
        ({"rules": [{"pattern": "embed", "max_grad_norm": 1}]}, "embed.weight.*a group's max_grad_norm"),
        ({"fused_grad_scaler": True}, "scaled loss.*bfloat16"),
    ],
)
def test_what_needs_all_the_gradients_is_refused_on_entering(options, message):
    with pytest.raises(ValueError, match=message):
        build_optimizer(Net(), **options).step_in_backward().__enter__()


def test_a_loss_scaler_is_refused_with_nothing_changed():
    optimizer, scaler = Muon(model := Net()), DynamicLossScaler()
    loss, before = scaler.scale(model()), snapshot(optimizer)
    with pytest.raises(ValueError, match="scaled loss"), optimizer.step_in_backward():
        loss.backward()
    assert_identical(snapshot(optimizer), before)
    scaler.scale(model()).backward()
    scaler.step(optimizer)
    with pytest.raises(ValueError, match="scaled loss"):
        optimizer.step_in_backward().__enter__()


def test_bad_state_and_main_grads_are_refused_on_entering():
    optimizer = Muon(model := Net())
    optimizer.state[model.embed.weight]["exp_avg"] = torch.zeros(1)
    with pytest.raises(RuntimeError, match=r"^embed\.weight: exp_avg has shape"):
        optimizer.step_in_backward().__enter__()
    model.embed.weight.main_grad = torch.zeros_like(model.embed.weight)
    with pytest.raises(ValueError, match=r"^embed\.weight.*main_grad"):
        optimizer.step_in_backward().__enter__()
    with pytest.raises(ValueError, match="buckets"):
        optimizer.step_in_backward(0).__enter__()


def test_the_block_is_the_step():
    optimizer = Muon(model := Net())
    with optimizer.step_in_backward():
        model().backward()
        for action in (
            optimizer.step,
            optimizer.state_dict,
            optimizer.offload,
            optimizer.step_in_backward().__enter__,
        ):
            with pytest.raises(RuntimeError, match="end of the step_in_backward"):
                action()


def test_a_block_without_gradients_warns():
    with pytest.warns(UserWarning, match="No parameter had a gradient") as caught:
        in_a_block(Muon(Net()))
    assert caught[0].filename == __file__


def in_a_block(optimizer, *actions, buckets=32):
    with optimizer.step_in_backward(buckets):
        for action in actions:
            action()


def test_a_second_gradient_or_a_removed_one_is_an_error():
    optimizer = Muon(model := Net())
    with pytest.raises(RuntimeError, match=r"partial.*experts\.2\.weight got a second gradient"):
        in_a_block(optimizer, model().backward, lambda: model().backward())
    optimizer.zero_grad()
    with pytest.raises(RuntimeError, match=r"^\S+ had its gradient removed"):
        in_a_block(optimizer, model().backward, optimizer.zero_grad, buckets=1)


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_a_pass_that_fails_half_way_says_so_and_the_run_can_go_on(error):
    optimizer = AdamW((model := Net()).parameters())
    with pytest.raises(error):  # nothing has been stepped
        in_a_block(optimizer, mock.Mock(side_effect=error))

    before = snapshot(optimizer)
    with model.layers[1].register_full_backward_pre_hook(mock.Mock(side_effect=error)):
        loss = model()
        if error is KeyboardInterrupt:
            with pytest.warns(UserWarning, match="partial") as caught, pytest.raises(error):
                in_a_block(optimizer, loss.backward)
            message = caught[0].message
        else:
            with pytest.raises(RuntimeError, match=r"partial.*ZeroDivisionError") as caught:
                in_a_block(optimizer, loss.backward)
            message = caught.value
    changed = sum(
        not torch.equal(old["param"], new["param"]) for old, new in zip(before, snapshot(optimizer))
    )
    assert f"{changed} of {len(before)} parameters" in str(message)

    assert all(type(param) is nn.Parameter and param.grad is None for param in model.parameters())
    other, twin = copy.deepcopy((model, optimizer))
    train(model, optimizer, [{}], 32)
    train(other, twin, [{}], None)
    assert_identical(snapshot(optimizer), snapshot(twin))


READS = {
    "detached": lambda x, weight: x @ weight.detach(),
    "data": lambda x, weight: x @ weight.data,
    "no_grad": lambda x, weight: x * torch.no_grad()(torch.matmul)(x, other=weight),
    "in parts": lambda x, weight: x * torch.no_grad()(weight.unbind)()[0],
}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("read", READS)
def test_a_recomputation_cannot_read_a_weight_that_was_stepped(read, reentrant):
    def run(weight_of, buckets):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        optimizer, weight = AdamW(model.named_parameters(), lr=1), weight_of(model[1].weight)

        def region(x):
            return READS[read](x.to(model[1].weight.dtype).view(model[1].weight.shape[1]), weight).tanh()

        def forward():
            return model[1](checkpoint(region, model[0](torch.ones(4)), use_reentrant=reentrant)).sum()

        train(mock.Mock(side_effect=forward, parameters=model.parameters), optimizer, [{}], buckets)
        return snapshot(optimizer)

    with pytest.raises(RuntimeError, match=r"partial.*1\.weight was read in the backward pass"):
        run(lambda weight: weight, 32)
    assert_identical(run(lambda weight: weight.detach().clone(), 32), run(lambda weight: weight, None))


def test_the_state_goes_with_the_optimizer(kind):
    model = Net()
    optimizer = kind(model if kind is Muon else model.parameters())
    gc.disable()
    try:
        train(model, optimizer, [{}], 4)
        moment = weakref.ref(optimizer.state[model.embed.weight]["exp_avg"])
        del optimizer
        assert moment() is None
    finally:
        gc.enable()
