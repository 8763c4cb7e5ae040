import math

import pytest
import torch
from torch import nn

from fused_optim import AdamW, DynamicLossScaler, MultiOptimizer, Muon, build_optimizer, describe
from tests.support.graphs import capturing
from tests.support.targets import CPU, HAS_GPU, Target
from tests.support.tensors import assert_identical, params_of, snapshot, through_a_file

# Each group's options, and the scope and limit that they come to beside a max_grad_norm of 1.
GROUPS = [
    ({}, "", 1),
    ({"max_grad_norm": None}, "", 1),
    ({"max_grad_norm": 0.5}, "param_groups[2]", 0.5),
    ({"max_grad_norm": 0.5}, "param_groups[3]", 0.5),
    ({"max_grad_norm": math.inf}, "param_groups[4]", math.inf),
    ({"clip_scope": "a"}, "a", 1),
    ({"clip_scope": "a", "max_grad_norm": None}, "a", 1),
    ({"clip_scope": "b", "max_grad_norm": 2}, "b", 2),
]


def build(kind, target, scoped, **options):
    torch.manual_seed(0)
    groups = [
        {"params": [target.param(4, 6), target.param(3, 3)], **(own if scoped else {})}
        for own, _, _ in GROUPS
    ]
    return kind(groups, backend=target.backend, **options)


def clip_by_hand(optimizer):
    squares = {}
    for group, (_, scope, _) in zip(optimizer.param_groups, GROUPS):
        own = sum(p.grad.double().square().sum().item() for p in group["params"] if p.grad is not None)
        squares[scope] = squares.get(scope, 0) + own
    for group, (_, scope, limit) in zip(optimizer.param_groups, GROUPS):
        for param in (p for p in group["params"] if p.grad is not None):
            param.grad *= min(1, limit / (squares[scope] ** 0.5 + 1e-6))
    return {scope: value**0.5 for scope, value in squares.items()}


def test_each_scope_is_clipped_by_its_own_norm(target, kind):
    ours, by_hand = build(kind, target, True, max_grad_norm=1), build(kind, target, False)
    for idle in (None, 5):
        for own, theirs in zip(params_of(ours), params_of(by_hand)):
            theirs.grad = own.grad.clone()
        if idle:
            params_of(ours)[idle].grad = params_of(by_hand)[idle].grad = None
        norms = clip_by_hand(by_hand)
        ours.step()
        by_hand.step()
        assert {name: norm.item() for name, norm in ours.scope_norms.items()} == pytest.approx(norms)
        assert ours.grad_norm.item() == pytest.approx(math.hypot(*norms.values()))
        torch.testing.assert_close(list(ours.state.values()), list(by_hand.state.values()), rtol=2e-6, atol=0)
    assert by_hand.scope_norms == {}


def test_a_nan_stays_in_its_scope_unless_the_step_skips(target):
    params = [target.param(40, dtype=torch.bfloat16) for _ in range(3)]
    groups = [{"params": params[:2], "max_grad_norm": 1}, {"params": params[2:]}]
    optimizer = AdamW(groups, skip_nonfinite=True, backend=target.backend)
    params[0].grad[0], before = math.nan, snapshot(optimizer)
    optimizer.step()
    assert_identical(snapshot(optimizer), before)
    optimizer.skip_nonfinite = False
    optimizer.step()
    assert [param.isnan().sum().item() for param in params] == [40, 40, 0]


def test_scopes_are_unscaled_and_replayed_and_saved(kind):
    target = Target("triton", "cuda") if HAS_GPU else CPU
    plain, scaled, replayed = (build(kind, target, True, capturable=True) for _ in range(3))
    scaler = DynamicLossScaler(256)
    for param in params_of(scaled):
        param.grad *= 256
    replayed.step()
    with capturing(target.device) as graph:
        replayed.step()
    graph.replay()
    for _ in range(2):
        plain.step()
        scaler.step(scaled)
        scaler.update()
    for other in (scaled, replayed):
        assert_identical((snapshot(other), other.scope_norms), (snapshot(plain), plain.scope_norms))
    resumed = build(kind, target, False, capturable=True)
    with pytest.warns(UserWarning, match="overwrites this optimizer's max_grad_norm"):
        resumed.load_state_dict(through_a_file(plain.state_dict()))
    resumed.step()
    assert_identical(resumed.scope_norms, plain.scope_norms)


def three_layers():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    return model


@pytest.mark.parametrize("way", ["rule", "given", "added", "children"])
def test_what_routing_divides_still_shares_its_norm(way):
    model, options = three_layers(), {"optimizer_type": "muon", "decay_vectors": False}
    own, others = list(model[1].parameters()), [*model[0].parameters(), *model[2].parameters()]
    if way == "rule":
        optimizer = build_optimizer(model, rules=[{"pattern": "^1", "max_grad_norm": "0.5"}], **options)
    elif way == "given":
        groups = [{"params": others}, {"params": own, "max_grad_norm": 0.5}]
        optimizer = build_optimizer(model, param_groups=groups, **options)
    elif way == "added":
        model[1].requires_grad_(False)
        optimizer = Muon(model)
        optimizer.add_param_group({"params": own, "max_grad_norm": 0.5})
    else:
        groups = [[{"params": [p], "clip_scope": "own"}, {"params": others[n::2]}] for n, p in enumerate(own)]
        optimizer = MultiOptimizer(model, {"a": AdamW(groups[0]), "b": AdamW(groups[1])})
    optimizer.step()
    assert [norm.item() ** 2 for norm in optimizer.scope_norms.values()] == pytest.approx([40, 20])


@pytest.mark.parametrize("options", [{"max_grad_norm": 0}, {"max_grad_norm": "1"}, {"clip_scope": 1}])
def test_bad_values_name_the_group(kind, options):
    with pytest.raises(ValueError, match=rf"param_groups\[0\] \(w\): {next(iter(options))}"):
        kind([{"params": [("w", CPU.param(2, 2))], **options}])


@pytest.mark.parametrize("other", [{}, {"max_grad_norm": 2}])
def test_a_scope_has_one_threshold(other):
    rules = [
        {"pattern": "^0", "clip_scope": "a", "max_grad_norm": 0.1},
        {"pattern": "^1", "clip_scope": "a", **other},
    ]
    optimizer = build_optimizer(three_layers(), rules=rules, max_grad_norm=1)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="clip_scope 'a' must have the same max_grad_norm"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


def test_a_rule_for_everything_is_a_scope_that_describe_shows():
    optimizer = build_optimizer(three_layers(), rules=[{"pattern": "", "max_grad_norm": 0.1}])
    optimizer.step()
    assert list(optimizer.scope_norms) == ["", "."]
    assert "AdamW, scope '.' at 0.1" in describe(optimizer)
