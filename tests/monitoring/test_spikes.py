import copy
import math
import pickle
import random
import statistics
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

from fused_optim import AdamW, DynamicLossScaler, MultiOptimizer
from fused_optim.demo.faults import LAYER, train_through
from fused_optim.demo.model import GPT
from fused_optim.demo.text import load_text
from fused_optim.demo.training import held_out_loss
from tests.support.graphs import capturing
from tests.support.models import mixed_optimizer
from tests.support.targets import CPU, HAS_GPU, Target
from tests.support.tensors import assert_identical, params_of, snapshot, take_steps, through_a_file

GRAPH_TARGET = Target("triton", "cuda") if HAS_GPU else CPU


def skips(optimizer, norms, step=None):
    """Whether each is skipped. The norm is all in the last parameter."""
    found = []
    for norm in norms:
        for param in params_of(optimizer):
            param.grad = torch.zeros_like(param) if param.grad is None else param.grad.zero_()
        param.grad.view(-1)[0], before = norm, optimizer.skipped_steps
        (step or optimizer.step)()
        found.append(optimizer.skipped_steps > before)
    return found


def test_a_skipped_spike_is_as_if_it_had_not_come(target, kind):
    options = {"master_weights": "stochastic", "max_grad_norm": 1}
    ours = mixed_optimizer(kind, target, torch.bfloat16, skip_above=1024, **options)
    theirs = mixed_optimizer(kind, target, torch.bfloat16, **options)
    assert skips(ours, [1024, math.nan, 1032]) == [False, True, True]
    assert ours.grad_norm == 1032
    skips(theirs, [1024])
    for optimizer in (ours, theirs):
        take_steps(optimizer, [0])
    assert_identical(snapshot(ours), snapshot(theirs))


def by_the_rule(norms, factor):
    recent, found = [math.inf] * 32, []
    for norm in norms:
        found.append(not norm <= factor * statistics.median_high(recent[-32:]) or norm == math.inf)
        recent += [norm] * (0 < norm < math.inf)
    return found


def random_norms(seed):
    rng = random.Random(seed)
    return [
        rng.choice([0, math.nan, math.inf, *(rng.randint(1, 9) ** 2 for _ in range(9))]) for _ in range(90)
    ]


@pytest.mark.parametrize("seed", range(3))
def test_the_relative_threshold_follows_the_median(seed):
    optimizer = AdamW([CPU.param(3)], skip_above_median=1.5)
    assert skips(optimizer, random_norms(seed)) == by_the_rule(random_norms(seed), 1.5)


def test_a_lasting_rise_warns_once_with_the_layer_and_becomes_normal():
    optimizer = AdamW(nn.Linear(2, 2).named_parameters(), skip_above_median=4)
    with pytest.warns(UserWarning, match="in a row were skipped.* of 100, .* in bias. ") as caught:
        assert skips(optimizer, [1] * 40 + [100] * 30) == [False] * 40 + [True] * 16 + [False] * 14
    assert [one.filename for one in caught] == [__file__]


def test_a_median_that_was_off_starts_again():
    optimizer = AdamW([CPU.param(3)])
    for factor, norms in [(4, [1] * 40), (None, [100]), (4, [100] * 17)]:
        optimizer.skip_above_median = factor
        assert not any(skips(optimizer, norms))
    assert skips(optimizer, [1000]) == [True]


def test_only_an_unbroken_streak_warns():
    optimizer = AdamW(nn.Linear(2, 2).named_parameters(), skip_nonfinite=True)
    with pytest.warns(UserWarning, match="is shown only once"):
        skips(optimizer, [math.nan, 1])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        skips(optimizer, ([math.nan] * 9 + [1]) * 4)
    for _ in range(2):
        with pytest.warns(UserWarning, match="NaN or an infinity in the gradient of bias"):
            skips(optimizer, [math.nan] * 15 + [1])


def test_a_spike_is_no_overflow_to_the_loss_scaler():
    optimizer, scaler = AdamW([CPU.param(3)], skip_above=10), DynamicLossScaler(8, hysteresis=1)
    assert skips(optimizer, [80, 88], lambda: (scaler.step(optimizer), scaler.update())) == [False, True]
    assert scaler.get_scale() == 8


def through_dcp(model, old, new, folder):
    dcp.save(get_optimizer_state_dict(model, old), checkpoint_id=folder)
    dcp.load(template := get_optimizer_state_dict(model, new), checkpoint_id=folder)
    set_optimizer_state_dict(model, new, template)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    "way", ["file", "multi", "pickle", "copy", pytest.param("dcp", marks=pytest.mark.slow)]
)
def test_recent_norms_survive_a_resume(way, tmp_path):
    model, norms = nn.Linear(2, 2), random_norms(0)

    def build():
        if way == "multi":
            return MultiOptimizer(
                model, {n: AdamW([p], skip_above_median=2) for n, p in model.named_parameters()}
            )
        return AdamW(model.parameters(), skip_above_median=2)

    old, new = build(), build()
    found = skips(old, norms[:30])
    if way == "dcp":
        through_dcp(model, old, new, tmp_path)
    elif way in ("file", "multi"):
        new.load_state_dict(through_a_file(old.state_dict()))
    else:
        new = copy.deepcopy(old) if way == "copy" else pickle.loads(pickle.dumps(old))
    assert found + skips(new, norms[30:]) == by_the_rule(norms, 2)


def test_replays_skip_and_the_count_warns(kind):
    optimizer = mixed_optimizer(kind, GRAPH_TARGET, skip_above=50, skip_above_median=1.5, capturable=True)
    norms = [1, *random_norms(1)[:50]]
    skips(optimizer, norms[:1])
    with capturing(GRAPH_TARGET.device) as graph:
        optimizer.step()
    expected = [is_spike or norm > 50 for is_spike, norm in zip(by_the_rule(norms, 1.5), norms)]
    assert skips(optimizer, norms[1:], graph.replay) == expected[1:]
    with pytest.warns(UserWarning, match="in a row"):
        skips(optimizer, [math.nan] * 12, graph.replay)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("skip_above", 0),
        ("skip_above", math.nan),
        ("skip_above", True),
        ("skip_above_median", 0.5),
        ("track_norms", "yes"),
    ],
)
def test_bad_values_are_named(kind, name, value):
    with pytest.raises(ValueError, match=name):
        kind([CPU.param(2, 2)], **{name: value})


@pytest.mark.slow
def test_the_demos_model_trains_through_a_spike_and_a_nan(capsys):
    training, held_out = load_text()

    def run(faults):
        torch.manual_seed(0)
        model = GPT(16, width=32, layers=2)
        records = train_through(model, training, 100, faults)
        return [step for step, norms in enumerate(records) if norms.skipped], held_out_loss(model, held_out)

    (none, usual), (skipped, loss) = run({}), run({40: 300, 60: math.nan})
    assert (none, skipped) == ([], [40, 60])
    said = [line for line in capsys.readouterr().out.splitlines() if line]
    assert [(line.endswith(f" in {LAYER}."), "NaN" in line) for line in said] == [(True, False), (True, True)]
    assert loss == pytest.approx(usual, rel=0.01)
    assert usual < 0.6 * math.log(256)
