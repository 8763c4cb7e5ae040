import copy
import json
import math
import pickle

import pytest
import torch
from torch import nn

from fused_optim import AdamW, DynamicLossScaler, MultiOptimizer, Muon, build_optimizer, plot_norms
from tests.support.formulas import RULES
from tests.support.graphs import capturing
from tests.support.models import mixed_optimizer, mlp
from tests.support.modes import MODES
from tests.support.norms import assert_norms, exact_weights, true_norms
from tests.support.operations import second_step
from tests.support.targets import CPU, HAS_GPU, Target
from tests.support.tensors import assert_identical, params_of, snapshot

ALL_MODES = MODES | {str(dtype): (dtype, {}) for dtype in (torch.float32, torch.bfloat16, torch.float64)}


def of_every_algorithm(target, dtype=torch.float32, **options):
    """Several chunks, a tail, several matrices in one weight, and a transposed one."""
    torch.manual_seed(0)
    rules = [RULES[name] for name in ("muon", "normuon", "sinkhorn", "adam ball")] + [{"use_muon": False}]
    shapes = [(2, 6, 8), (6, 8), (9, 5), (4, 8), (9000,)]
    params = [target.param(*shape, dtype=dtype) for shape in shapes]
    params[2].data = params[2].data.T.contiguous().T
    groups = [{"params": [(f"w{n}", p)], **rule} for n, (p, rule) in enumerate(zip(params, rules))]
    return Muon(groups, 0.05, backend=target.backend, **options)


def assert_step_is_reported(optimizer, step=None, scale=1):
    before = exact_weights(optimizer)
    (step or optimizer.step)()
    assert_norms(optimizer.norms(), true_norms(optimizer, before, scale))


@pytest.mark.parametrize("mode", ALL_MODES)
def test_norms_are_those_of_float64_and_change_no_bit(target, mode):
    dtype, options = ALL_MODES[mode]
    tracked, plain = (of_every_algorithm(target, dtype, track_norms=on, **options) for on in (True, False))
    for limit in (None, 0.5):  # the gradients' norms then come from another pass
        tracked.max_grad_norm = plain.max_grad_norm = limit
        assert_step_is_reported(tracked)
        plain.step()
        assert_identical(snapshot(tracked), snapshot(plain))


def test_a_large_matrix_sums_over_its_tiles(target):
    shape = (130, 260) if target.is_triton else (300, 1100)
    assert_step_is_reported(
        AdamW(
            [target.param(*shape)], hyperball=True, weight_decay=0, track_norms=True, backend=target.backend
        )
    )


def test_complex_parameters_are_pairs_of_reals(target):
    params = [target.param(5, 3, dtype=torch.complex64)]
    assert_step_is_reported(AdamW(params, track_norms=True, backend=target.backend))


@pytest.mark.parametrize("limit", [None, 1.0])
def test_idle_parameters_and_skipped_steps_show_no_earlier_step(target, limit):
    options = {"master_weights": "remainder", "track_norms": True, "max_grad_norm": limit}
    optimizer = of_every_algorithm(target, torch.bfloat16, **options)
    params = params_of(optimizer)
    params[3].grad = None  # from the start
    optimizer.step()
    params[0].grad = params[4].grad = None
    assert_step_is_reported(optimizer)
    assert optimizer.norms()["w0"][:2] == (0, 0)
    assert not optimizer.norms().skipped
    optimizer.skip_above = 1e-3
    assert_step_is_reported(optimizer)
    assert optimizer.norms().skipped
    assert not any(own.update for own in optimizer.norms().values())


@pytest.mark.parametrize("limit", [None, 1.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_huge_gradients_are_finite_and_bad_ones_are_named(target, dtype, limit):
    optimizer = of_every_algorithm(target, dtype, track_norms=limit is None, max_grad_norm=limit)
    params = params_of(optimizer)
    params[4].grad.fill_(3e38)
    params[0].grad[1, 2, 3], params[2].grad[8, 4] = math.nan, -math.inf
    optimizer.step()
    assert optimizer.nonfinite_gradients() == ["w0", "w2"]
    if limit is None:
        assert optimizer.norms()["w4"].gradient == pytest.approx(3e38 * 9000**0.5, rel=0.01)
    params[0].grad, params[2].grad = None, torch.ones_like(params[2])
    optimizer.step()
    assert optimizer.nonfinite_gradients() == []


@pytest.mark.parametrize("scaler", [DynamicLossScaler, lambda scale: torch.amp.GradScaler("cpu", scale)])
def test_gradients_are_reported_unscaled(kind, scaler):
    optimizer, scaler = mixed_optimizer(kind, CPU, track_norms=True, fused_grad_scaler=True), scaler(64.0)
    scaler.scale(torch.ones(()))

    def step():
        scaler.step(optimizer)
        scaler.update()

    assert_step_is_reported(optimizer, step, scale=64)
    params_of(optimizer)[0].grad[0] = math.inf
    step()
    assert optimizer.norms().skipped
    assert optimizer.nonfinite_gradients() == list(optimizer.norms())[:1]


def test_reading_says_what_to_turn_on(kind):
    optimizer = mixed_optimizer(kind, CPU, skip_nonfinite=False)
    for track in (False, True, False):
        if not track:
            optimizer.track_norms = False
            optimizer.step()
            with pytest.raises(
                RuntimeError, match="skip_nonfinite=False, also set max_grad_norm or track_norms"
            ):
                optimizer.nonfinite_gradients()
        optimizer.track_norms = True  # too late for that step
        with pytest.raises(RuntimeError, match="track_norms=True"):
            optimizer.norms()
        assert_step_is_reported(optimizer)
        optimizer = pickle.loads(pickle.dumps(optimizer))
        assert optimizer.track_norms
        for param in params_of(optimizer):
            param.grad = torch.ones_like(param)


def test_tracking_adds_no_operation_and_no_key(kind):
    runs = [mixed_optimizer(kind, CPU, max_grad_norm=1, track_norms=on) for on in (True, False)]
    assert second_step(runs[0]).counts == second_step(runs[1]).counts
    tracked, plain = (list(map(set, run.state_dict()["param_groups"])) for run in runs)
    assert tracked == plain


def test_a_replay_is_reported(kind):
    target = Target("triton", "cuda") if HAS_GPU else CPU
    optimizer = mixed_optimizer(kind, target, track_norms=True, max_grad_norm=1, capturable=True)
    optimizer.step()
    with capturing(target.device) as graph:
        optimizer.step()
    params_of(optimizer)[0].grad *= 3
    assert_step_is_reported(optimizer, graph.replay)


def test_names_are_stable_and_never_shared():
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
    model(torch.ones(2)).backward()
    unnamed = AdamW(model[0].parameters(), track_norms=True)
    unnamed.add_param_group({"params": model[1].bias})
    twice = AdamW([("w", model[0].weight), ("w", model[1].weight)], track_norms=True)
    multi = MultiOptimizer(model, {key: AdamW(layer.parameters()) for key, layer in zip("ab", model)})
    multi.track_norms = True
    for optimizer in (unnamed, twice, multi):
        optimizer.step()
    assert list(unnamed.norms())[1:] == ["param_groups[0]['params'][1]", "param_groups[1]['params'][0]"]
    assert list(twice.norms()) == ["w", "w#2"]
    assert list(multi.norms()) == [name for name, _ in model.named_parameters()]


def test_the_flat_form_and_the_table():
    weight = nn.Parameter(torch.full((4,), 2.0))
    weight.grad = torch.full((4,), 3.0)
    optimizer = AdamW([("w", weight)], lr=0.5, eps=0, weight_decay=0.5, track_norms=True)
    optimizer.step()
    flat = copy.deepcopy(optimizer.norms()).flat()
    assert set(map(type, flat.values())) == {float}
    norms = {"gradient_norm/w": 6, "update_norm/w": 2, "weight_norm/w": 2, "update_ratio/w": 1, "skipped": 0}
    assert flat == pytest.approx(norms | {"gradient_rms/w": 3, "update_rms/w": 1, "weight_rms/w": 1})
    assert str(optimizer.norms()).split() == "gradient update weight ratio w 6 2 2 1".split()  # noqa: SIM905


@pytest.mark.slow
def test_the_plot_marks_skips_and_takes_a_loggers_records():
    model = mlp()
    optimizer = build_optimizer(model, track_norms="true", skip_above="1e3")
    name, param = list(model.named_parameters())[1]
    records = {}
    for step, factor in enumerate([1, 1, 1e6, 1, math.nan]):
        for one in model.parameters():
            one.grad = torch.ones_like(one) * (factor if one is param else 1)
        optimizer.step()
        records[10 * step] = optimizer.norms()
    logged = json.loads(json.dumps({step: norms.flat() | {"loss": 1} for step, norms in records.items()}))
    for given in (records, logged):
        figure = plot_norms(given)
        labels = [text.get_text() for text in figure.legends[0].get_texts()]
        assert {name, "skipped", f"not finite: {name}"} <= set(labels)
        for axes in figure.axes:
            assert [line.get_xdata()[0] for line in axes.lines if line.get_linestyle() == "--"] == [20, 40]
    for bad, message in [([], "no parameter"), (records[0], "single one"), ([1.0], r"records\[0\]")]:
        with pytest.raises(ValueError, match=message):
            plot_norms(bad)
    with pytest.raises(ValueError, match="that match 'nothing'"):
        plot_norms(records, "nothing")
