import pytest
import torch

from fused_optim import AdamW, build_optimizer
from tests.support.models import mixed_optimizer, mlp
from tests.support.reference import exact
from tests.support.targets import CPU
from tests.support.tensors import assert_identical, params_of, take_steps, twin


@pytest.mark.parametrize("maximize", [False, True])
def test_only_elements_that_the_update_shrinks_decay(target, kind, maximize):
    cautious = mixed_optimizer(kind, target, weight_decay=0.5, cautious_weight_decay=True, maximize=maximize)
    undecayed = mixed_optimizer(kind, target, weight_decay=0, maximize=maximize)
    for seed in range(2):  # in the second, the update's sign is not the gradient's
        before = list(map(exact, params_of(cautious)))
        for param in params_of(undecayed):
            param.data.zero_()
        take_steps(cautious, [seed])
        take_steps(undecayed, [seed])
        for ours, move, weight in zip(params_of(cautious), map(exact, params_of(undecayed)), before):
            expected = weight + move - 0.1 * 0.5 * weight * (move * weight <= 0)
            torch.testing.assert_close(exact(ours), expected, rtol=1e-6, atol=1e-7)


def test_a_zero_update_still_decays_as_in_the_paper(target, kind):
    param = target.param(4, 4)
    param.grad.zero_()
    expected = param.detach() * 0.75
    kind([param], lr=0.5, weight_decay=0.5, cautious_weight_decay=True, backend=target.backend).step()
    assert_identical(param.detach(), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_group_has_its_own_and_it_can_change(target, dtype):
    first = target.param(100, dtype=dtype)
    first.grad = -first.detach().clone()  # so that a cautious group does not decay
    second, third = twin(first), twin(first)
    groups = [{"params": [first], "cautious_weight_decay": True}, {"params": [second]}, {"params": [third]}]
    optimizer = AdamW(groups, lr=0.1, weight_decay=1, master_weights="nearest", backend=target.backend)
    optimizer.param_groups[2]["weight_decay"] = 0
    optimizer.step()
    assert_identical(first, third)
    assert not first.equal(second)
    second.data.copy_(third)
    optimizer.param_groups[1]["cautious_weight_decay"] = True
    optimizer.step()
    torch.testing.assert_close(second, third)  # bfloat16 moments have noise of their own


def test_it_is_off_by_default_and_then_adds_no_group_key(kind):
    """A new key would stop `dcp.load` from opening a checkpoint that lacks it."""
    assert "cautious_weight_decay" not in kind([CPU.param(2, 2)]).state_dict()["param_groups"][0]
    with pytest.raises(ValueError, match="cautious_weight_decay must be True or False"):
        kind([CPU.param(2, 2)], cautious_weight_decay="yes")


@pytest.mark.parametrize("rule", ["adamw", "muon"])
@pytest.mark.parametrize("default", [False, True])
def test_rules_can_set_it(rule, default):
    rules = [{"pattern": "^0", "cautious_weight_decay": not default}]
    optimizer = build_optimizer(mlp(), optimizer_type=rule, rules=rules, cautious_weight_decay=str(default))
    for group in optimizer.param_groups:
        for name in group["param_names"]:
            assert group.get("cautious_weight_decay", False) == (name.startswith("0") != default)
