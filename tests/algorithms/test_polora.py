import math

import pytest
import torch
from torch import nn

from fused_optim import Muon, MuP
from fused_optim_kernels.small_matrices import inverse_root, largest_eigenvalue
from tests.support.models import by_name
from tests.support.modes import every_mode
from tests.support.rules import Adapted, Polora, adapted_mlp
from tests.support.tensors import assert_identical, snapshot, take_steps, through_a_file

LR = 0.3


def backward(model, seed):
    model.zero_grad()
    weight = model[0].lora_A.weight
    inputs = torch.randn(64, 20, generator=torch.Generator().manual_seed(seed)).to(weight)
    (model(inputs) - inputs[:, :2].sin()).square().mean().backward()


def assert_follows(model, oracles, tolerance):
    for layer, oracle in zip(model, oracles):
        found = [factor.detach().cpu().double().flatten(1) for factor in layer.factors]
        torch.testing.assert_close(found, [oracle.a, oracle.b], rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("cap", [0, 2**30])
def test_against_float64_with_clipping_and_missing_gradients(target, dtype, cap):
    model = adapted_mlp()[:4].to(target.device, dtype)
    options = {"momentum": 0.9, "max_grad_norm": 5.0, "max_workspace_bytes": cap, "backend": target.backend}
    optimizer = Muon(model, LR, algorithm="polora", **options)
    oracles = [Polora(*layer.factors, beta=0.9) for layer in model]
    for step in range(5):
        for number, layer in enumerate(model):
            for side, factor in enumerate(layer.factors):
                is_idle = (step + 2 * number + side) % 5 == 4 or (step, number) == (2, 1)
                factor.grad = (
                    None if is_idle else torch.randn_like(factor) * torch.rand(factor.shape[1]).to(factor)
                )
        grads = [param.grad for param in model.parameters() if param.grad is not None]
        clip = 5 / (nn.utils.get_total_norm(grads).item() + 1e-6)
        assert clip < 1
        optimizer.step()
        for layer, oracle in zip(model, oracles):
            oracle.step(*(None if f.grad is None else f.grad * clip for f in layer.factors), LR)
    assert_follows(model, oracles, 1e-4)
    state = optimizer.state[model[2].lora_A.weight]["column_mean_square"]
    torch.testing.assert_close(state.cpu().double().flatten(), oracles[2].q, rtol=1e-3, atol=0)


def test_on_real_gradients_lr_bounds_the_change_and_the_loss_falls():
    model = adapted_mlp().double()
    optimizer = Muon(model, 0.05, algorithm="polora", rules=[{"pattern": r"^0\.lora_B", "lr_scale": 0.5}])
    oracles, first = [Polora(*layer.factors) for layer in model], model[0].lora_A.weight.detach().clone()
    for step in range(4):
        backward(model, step)
        before = [(oracle.a, oracle.b) for oracle in oracles]
        for layer, oracle in zip(model, oracles):
            oracle.step(*(f.grad for f in layer.factors), 0.05, 0.025 if layer is model[0] else None)
        optimizer.step()
        assert torch.equal(model[0].lora_A.weight, first) == (step == 0)  # its gradient is zero while B is
        for layer, (a, b) in zip(model, before):
            change = b @ (layer.lora_A.weight - a) + (layer.lora_B.weight - b) @ a
            assert 0 < torch.linalg.matrix_norm(change, 2) <= 0.05 * 1.01
    assert_follows(model, oracles, 2e-4)


@pytest.mark.parametrize("scale", [1e-15, 1e-6, 1e6])
def test_the_size_of_the_gradients_does_not_matter(scale):
    found = []
    for factor in (1, scale):
        model = adapted_mlp()[:1]
        torch.nn.init.normal_(model[0].lora_B.weight)
        for param in model[0].factors:
            param.grad = factor * torch.randn_like(param)
        Muon(model, LR, algorithm="polora").step()
        found.append(model.state_dict())
    torch.testing.assert_close(*found)


def test_a_gradient_of_rank_one_moves_one_direction():
    model = nn.Sequential(Adapted(4000, 3000, 16))
    model[0].lora_B.weight.grad = torch.outer(torch.rand(3000), torch.randn(16))
    Muon(model, LR, algorithm="polora").step()
    values = torch.linalg.svdvals(model[0].lora_B.weight)
    assert values[0].item() == pytest.approx(
        LR / torch.linalg.matrix_norm(model[0].lora_A.weight, 2).item(), rel=2e-3
    )
    assert values[1] < 0.01 * values[0]


@pytest.mark.parametrize("seed", range(4))
def test_the_functions_of_small_matrices(seed):
    torch.manual_seed(seed)
    vectors = torch.linalg.qr(torch.randn(6, 64, 64, dtype=torch.float64))[0]
    values = 10 ** (
        -torch.rand(6, 1, 64, dtype=torch.float64) * torch.tensor([0, 1e-3, 0.01, 1, 3, 5])[:, None, None]
    )
    matrices = vectors * values @ vectors.mT
    torch.testing.assert_close(largest_eigenvalue(matrices), values.amax(2, keepdim=True), rtol=1e-3, atol=0)
    torch.testing.assert_close(
        inverse_root(matrices, 1e-4), vectors * values.rsqrt() @ vectors.mT, rtol=0, atol=1e-4
    )


@every_mode
def test_every_precision_follows_float32_and_resumes_exactly(target, dtype, options):
    def build(dtype_of_model=dtype, **own):
        model = adapted_mlp()[:3].to(dtype).to(target.device, dtype_of_model)
        return model, Muon(model, 0.1, algorithm="polora", ema_decay=0.5, backend=target.backend, **own)

    (model, optimizer), (wide, exact), (resumed, second) = (
        build(**options),
        build(torch.float32),
        build(**options),
    )
    for one in (optimizer, exact):
        take_steps(one, range(2))
    torch.testing.assert_close(model.state_dict(), wide.state_dict(), rtol=0, atol=6e-3, check_dtype=False)
    resumed.load_state_dict(model.state_dict())
    second.load_state_dict(through_a_file(optimizer.state_dict()))
    for one in (optimizer, second):
        take_steps(one, [2])
    assert_identical(snapshot(second), snapshot(optimizer))


@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
def test_a_nan_reaches_no_weight_and_no_state(target, max_grad_norm):
    model = adapted_mlp()[:2].to(target.device)
    optimizer = Muon(model, LR, algorithm="polora", max_grad_norm=max_grad_norm, backend=target.backend)
    take_steps(optimizer, range(2))
    before = snapshot(optimizer)
    model[0].lora_A.weight.grad[1, 2] = math.nan
    with pytest.warns(UserWarning, match="0.lora_A.weight"):  # noqa: PT031
        optimizer.step()
        assert optimizer.skipped_steps == 1
    after = snapshot(optimizer)
    assert all(value.isfinite().all() for entry in after for value in entry.values())
    moved = [not torch.equal(old["param"], new["param"]) for old, new in zip(before, after)]
    assert moved == [False, *[not max_grad_norm] * 3]
    assert torch.equal(before[0]["column_mean_square"], after[0]["column_mean_square"])


def test_the_norms_are_tracked(target):
    model = adapted_mlp()[:3].to(target.device)
    optimizer = Muon(model, LR, algorithm="polora", track_norms=True, backend=target.backend)
    before = {name: param.detach().clone() for name, param in model.named_parameters()}
    take_steps(optimizer, [0])
    for name, norms in optimizer.norms().items():
        param = model.get_parameter(name)
        expected = [values.norm().item() for values in (param.grad, param - before[name], param)]
        assert list(norms[:3]) == pytest.approx(expected, rel=1e-4)


def test_autocast_changes_nothing():
    found = []
    for is_on in (False, True):
        optimizer = Muon(adapted_mlp(), LR, algorithm="polora")
        with torch.autocast("cpu", enabled=is_on):
            take_steps(optimizer, range(2))
        found.append(snapshot(optimizer))
    assert_identical(*found)


def test_other_parameters_are_routed_as_before():
    model = adapted_mlp().requires_grad_()
    model[1].lora_A.requires_grad_(False)
    paired, plain = (by_name(Muon(model, algorithm=name), "use_muon") for name in ("polora", "muon"))
    names = by_name(optimizer := Muon(model, algorithm="polora"), "algorithm")
    factors = {f"{layer}.lora_{side}.weight" for layer in (0, 2, 3, 4) for side in "AB"}
    assert {name for name in names if names[name] == "polora"} == factors
    assert {name: plain[name] for name in names.keys() - factors}.items() <= paired.items()
    assert {name for name, decay in by_name(optimizer, "weight_decay").items() if not decay} == factors
    with pytest.warns(UserWarning, match="none of PoLoRA's pairs.*lr=0.3"):
        Muon(model, LR, algorithm="polora")


def test_a_layer_that_joins_later_is_warned_of_too_and_a_new_pair_can_be_added():
    optimizer = Muon(model := adapted_mlp(), LR, algorithm="polora")
    model[0].base.requires_grad_()
    backward(model, 0)
    with pytest.warns(UserWarning, match="0.base.*none of PoLoRA's pairs"):
        optimizer.step()
    added, unnamed = Adapted(3, 2, 5), Adapted(3, 3, 2)
    with pytest.warns(UserWarning, match="none of PoLoRA's pairs|its role is unknown") as caught:
        optimizer.add_param_group({"params": unnamed.factors})
    assert 'algorithm="polora"' in str(caught[-1].message)
    named = [(name, param) for name, param in added.named_parameters("new") if param.requires_grad]
    optimizer.add_param_group({"params": named, "algorithm": "polora"})
    oracle = Polora(*added.factors)  # whose rank exceeds both sides
    for seed in range(3):
        take_steps(optimizer, [seed])
        oracle.step(*(factor.grad for factor in added.factors), LR)
    assert_follows([added], [oracle], 2e-4)


def test_a_rule_of_decay_that_it_cannot_have_is_named():
    with pytest.warns(UserWarning, match="has no effect"):
        Muon(adapted_mlp(), algorithm="polora", rules=[{"pattern": "lora_", "weight_decay": 0.1}])


def test_mup_leaves_its_lr_and_an_unfrozen_pair_joins():
    model = adapted_mlp()
    model[1].requires_grad_(False)
    optimizer = Muon(model, LR, algorithm="polora", mup=MuP(width=40, base_width=10))
    for factor in model[1].factors:
        factor.requires_grad_()
    backward(model, 0)
    optimizer.step()
    assert (len(optimizer.param_groups), optimizer.param_groups[0]["lr"]) == (1, LR)
    assert model[1].lora_B.weight.any()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda m: Muon(nn.Linear(3, 3), algorithm="polora"), "this model has none"),
        (lambda m: Muon([m[0].lora_A.weight, m[0].lora_B.weight], algorithm="polora"), "pass the model"),
        (
            lambda m: Muon(m, algorithm="polora", rules=[{"pattern": "2.lora_A", "use_muon": False}]),
            "2.lora_B",
        ),
        (
            lambda m: Muon(
                m, algorithm="polora", rules=[{"pattern": "lora", "weight_decay": 0.1, "algorithm": "polora"}]
            ),
            "no weight decay",
        ),
        (lambda m: Muon(m, algorithm="polora").step_in_backward().__enter__(), "both factors"),
    ],
)
def test_what_it_cannot_do_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build(adapted_mlp())


def test_a_factor_that_is_frozen_later_is_named_with_nothing_changed():
    optimizer = Muon(model := adapted_mlp(), algorithm="polora")
    take_steps(optimizer, [0])
    model[1].lora_A.requires_grad_(False).zero_grad()
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=r"1\.lora_B\.weight.*no partner"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


@pytest.mark.slow
def test_pefts_layers():
    import peft

    layers = {
        "embed": nn.Embedding(30, 8),
        "conv": nn.Conv2d(3, 6, 3),
        "taps": nn.Conv1d(5, 6, 2),
        "head": nn.Linear(8, 9),
    }
    model = peft.get_peft_model(nn.ModuleDict(layers), peft.LoraConfig(r=4, target_modules=list(layers)))
    optimizer = Muon(model, LR, algorithm="polora")
    (group,) = optimizer.param_groups
    pairs = list(zip(group["params"][::2], group["params"][1::2]))
    oracles = [Polora(*pair) for pair in pairs]
    assert len(pairs) == 4
    for seed in range(3):
        take_steps(optimizer, [seed])
        for oracle, (a, b) in zip(oracles, pairs):
            oracle.step(a.grad, b.grad, LR)
    found = [[factor.detach().double().flatten(1) for factor in pair] for pair in pairs]
    torch.testing.assert_close(found, [[oracle.a, oracle.b] for oracle in oracles], rtol=0, atol=1e-4)
