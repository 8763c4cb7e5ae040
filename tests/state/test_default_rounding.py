"""With no option, 16-bit weights lose no update. The oracle is the same run in float32."""

import pytest
import torch
from torch import nn

from fused_optim import AdamW, Muon, OptimizerConfig, build_optimizer
from tests.support.models import mixed_optimizer
from tests.support.modes import BF16, FP16, FP32, saved
from tests.support.ranks import device
from tests.support.tensors import assert_identical, copy_weights, snapshot, take_steps, through_a_file

narrow = pytest.mark.parametrize("dtype", [BF16, FP16])
# Each update below is about a hundredth of the spacing under 1, so that to nearest nothing would move.
SMALL = {BF16: 4e-5, FP16: 5e-6}


def layer(dtype, device="cpu"):
    model = nn.Sequential(nn.Linear(64, 64, bias=False)).to(device, dtype)
    nn.init.ones_(model[0].weight)
    return model


def assert_moves_as_float32(weights, oracle):
    """Four standard deviations of a mean over 4,096 weights, after about one spacing each, are 7%."""
    assert (1 - weights.double()).mean().item() == pytest.approx(
        (1 - oracle.double()).mean().item(), rel=0.07
    )
    assert (weights == 1).float().mean() < 0.5  # about 1/e stay, if every step draws anew


BUILDERS = {
    "AdamW": lambda model, lr: AdamW(model.parameters(), lr, weight_decay=0),
    "Muon": lambda model, lr: Muon(model.parameters(), 64 * lr, weight_decay=0),
    "build_optimizer": lambda model, lr: build_optimizer(model, lr, weight_decay=0),
    "decay alone": lambda model, lr: AdamW(model.parameters(), lr, eps=1e9, weight_decay=1),
}


@narrow
@pytest.mark.parametrize("steps_a_round", [100, 5, 1])
@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
@pytest.mark.slow
def test_small_updates_add_up_even_if_the_optimizer_is_built_anew(dtype, build, steps_a_round):
    def run(model):
        for step in range(100):
            if step % steps_a_round == 0:
                optimizer = build(model, SMALL[dtype])
            model[0].weight.grad = torch.ones_like(model[0].weight)  # the hardest case: it never changes
            optimizer.step()
        return model[0].weight.detach()

    assert_moves_as_float32(run(layer(dtype)), run(layer(FP32)))


@pytest.mark.ranks
def test_replicas_that_are_built_anew_move_and_stay_identical():
    def run(model):
        own = nn.Parameter(torch.randn(9).to(model[0].weight) + torch.distributed.get_rank())
        for step in range(100):
            if step % 5 == 0:
                optimizer = AdamW([model[0].weight, own], SMALL[BF16], weight_decay=0)
            values = 1 + torch.rand(64, 64, generator=torch.Generator().manual_seed(step)) * 3
            model[0].weight.grad, own.grad = values.to(own), torch.ones_like(own)
            optimizer.step()
        return model[0].weight.detach()

    weights = run(layer(BF16, device()))
    assert_moves_as_float32(weights, run(layer(FP32, device())))
    first = weights.clone()
    torch.distributed.broadcast(first, 0)
    assert_identical(weights, first)


@narrow
def test_the_default_is_stochastic_and_resumes_to_the_same_bits(target, kind, dtype):
    named = mixed_optimizer(kind, target, dtype, master_weights="stochastic")
    take_steps(named, range(3))
    first, second = mixed_optimizer(kind, target, dtype), mixed_optimizer(kind, target, dtype)
    take_steps(first, range(2))
    second.load_state_dict(through_a_file(first.state_dict()))
    copy_weights(first, second)
    take_steps(second, [2])
    assert_identical(snapshot(second), snapshot(named))


def test_nearest_is_torchs_rounding(target):
    ours, theirs = layer(BF16, target.device), layer(BF16, target.device)
    optimizers = AdamW(ours.parameters(), 1e-4, master_weights="nearest", backend=target.backend)
    for optimizer in (optimizers, torch.optim.AdamW(theirs.parameters(), 1e-4)):
        take_steps(optimizer, range(3))
    assert_identical(ours[0].weight, theirs[0].weight)


def test_the_config_keeps_its_masters():
    assert OptimizerConfig().build_optimizer(layer(BF16)).master_weights == "float32"


@narrow
@pytest.mark.parametrize("is_built_anew", [False, True])
@pytest.mark.parametrize("master_weights", [None, "float32"])
def test_scalings_add_up_before_the_first_step(dtype, master_weights, is_built_anew):
    weight, factor = layer(dtype)[0].weight, 1 - SMALL[dtype]
    weight.requires_grad_(not (master_weights and is_built_anew))  # a frozen weight has no master
    for count in range(100):
        if is_built_anew or not count:
            optimizer = AdamW([weight], master_weights=master_weights)
        optimizer.scale_weight_(weight, factor)
    expected = torch.full(weight.shape, factor**100)
    if masters := saved(optimizer, "master_param"):
        torch.testing.assert_close(masters[0], expected, rtol=1e-5, atol=0)
    else:
        assert_moves_as_float32(weight.detach(), expected)
    assert bool(masters) == bool(master_weights and not is_built_anew)


def test_a_scaled_master_outlives_state_that_is_made_again():
    weight = layer(BF16)[0].weight
    optimizer = AdamW([weight], lr=0, master_weights="float32")
    optimizer.scale_weight_(weight, 0.999)
    optimizer.param_groups[0]["amsgrad"] = True
    take_steps(optimizer, [0])
    assert_identical(saved(optimizer, "master_param"), [torch.full((64, 64), 0.999)])


def test_a_mild_qk_clip_counts():
    attention = nn.MultiheadAttention(64, 2, bias=False).to(BF16)
    nn.init.ones_(attention.in_proj_weight)
    optimizer = AdamW(attention.parameters())
    for _ in range(100):
        optimizer.qk_clip_({attention: torch.full((2,), 100 * (1 + 2 * SMALL[BF16]))})
    query, key, value = attention.in_proj_weight.detach().chunk(3)
    for weights in (query, key):
        assert_moves_as_float32(weights, torch.tensor((1 - SMALL[BF16]) ** 100))
    assert (value == 1).all()
