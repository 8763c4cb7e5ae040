"""Norms, skips and clipping scopes on several ranks, against whole tensors and one process."""

import functools
import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from fused_optim import AdamW, Muon
from tests.support.formulas import RULES
from tests.support.layouts import LAYOUTS, full, mesh, start
from tests.support.modes import MODES
from tests.support.norms import assert_norms, exact_weights, true_norms
from tests.support.ranks import counting_collectives, device, warning_of_a_nan
from tests.support.tensors import assert_identical

pytestmark = pytest.mark.ranks


@functools.cache
def three_ranks():
    return DeviceMesh(device().type, [0, 1, 2])


def test_three_ranks_with_an_empty_shard_in_every_mode():
    if (on := three_ranks()).get_coordinate() is None:
        return
    rules = [RULES[name] for name in ("muon", "normuon", "sinkhorn", "adam ball")] + [{"use_muon": False}]

    def build(dtype, **options):
        torch.manual_seed(0)
        groups = []
        for number, rule in enumerate(rules):
            weight, grad = (distribute_tensor(t, on, [Shard(0)]) for t in torch.randn(2, 4, 9).to(dtype))
            (param := nn.Parameter(weight)).grad = grad  # rows: 2, 2 and none
            groups.append({"params": [(f"w{number}", param)], **rule})
        return Muon(groups, 0.05, process_group=on, **options)

    for number, (dtype, options) in enumerate([(torch.float32, {}), *MODES.values()]):
        options = options | {"max_grad_norm": 1.0 if number % 2 else None}
        tracked, plain = build(dtype, track_norms=True, **options), build(dtype, **options)
        before = exact_weights(tracked)
        tracked.step()
        plain.step()
        assert_norms(tracked.norms(), true_norms(tracked, before))
        assert_identical(exact_weights(tracked), exact_weights(plain))


def assert_same_norms(found, expected):
    assert found.keys() == expected.keys()
    for name, own in expected.items():
        assert tuple(found[name]) == pytest.approx(tuple(own), rel=1e-8), name
    assert found.skipped == expected.skipped


@pytest.mark.parametrize("layout", [layout for layout in LAYOUTS if layout != "single"])
def test_every_layout_reports_and_skips_as_one_process(layout):
    runs = start(layout), start("single")
    optimizers = [run.optimizer("all", track_norms=True) for run in runs]
    for step, limit in enumerate([None, 1e-6]):
        for run, optimizer in zip(runs, optimizers):
            optimizer.skip_above = limit
            run.train(optimizer, [step])
        assert_same_norms(*(optimizer.norms() for optimizer in optimizers))
        assert optimizers[0].skipped_steps == step

    run, optimizer = runs[0], optimizers[0]
    optimizer.track_norms = False
    run.backward(2)
    if dist.get_rank() == 0:
        grad = next(p for name, p in run.model.named_parameters() if "0.narrow" in name).grad
        (grad.to_local() if hasattr(grad, "to_local") else grad)[0, 0] = math.nan
    # Every rank skips. One that does not hold the NaN cannot tell it from a spike, which gives no warning.
    with warning_of_a_nan("The gradient of layers.0.narrow.weight" if dist.get_rank() == 0 else None):
        optimizer.step()
        assert optimizer.skipped_steps == 2  # on a GPU, this brings the warning
    assert optimizer.nonfinite_gradients() == ["layers.0.narrow.weight"]


@pytest.mark.parametrize("layout", ["zero1", "ep+fsdp1", "pp+fsdp+tp"])
def test_scopes_share_the_one_all_reduce(layout):
    rules = [{"pattern": "embed", "max_grad_norm": 0.01}, {"pattern": "narrow|up", "max_grad_norm": 0}]
    counts, results = [], []
    for run, own in ((start(layout), []), (start(layout), rules), (start("single"), rules)):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*matches no parameter")  # one stage has no embedding
            optimizer = run.optimizer("adamw", eps=1.0, rules=own, track_norms=True)  # so that sizes count
        run.train(optimizer, range(2))
        run.backward(2)
        with counting_collectives() as count:
            optimizer.step()
        counts.append(count)
        results.append((optimizer.norms(), {k: v.item() for k, v in optimizer.scope_norms.items()}))
    assert counts[0] == counts[1]
    assert_same_norms(results[1][0], results[2][0])
    assert results[1][1] == pytest.approx(results[2][1])
    assert list(results[1][1]) == ["", "embed", "narrow|up"]


def test_stages_with_the_same_names_are_told_apart():
    param = nn.Parameter(torch.ones(2, device=device()))
    param.grad = torch.full_like(param, dist.get_rank())
    optimizer = AdamW([("w", param)], track_norms=True, pipeline_group=mesh(stages=-1))
    optimizer.step()
    found = {name: own.gradient_rms for name, own in optimizer.norms().items()}
    assert found == pytest.approx({f"stage{rank}.w": rank for rank in range(dist.get_world_size())})

    optimizer.track_norms = dist.get_rank() > 0
    optimizer.step()
    with pytest.raises(RuntimeError, match="track_norms=True"):
        optimizer.norms()
    optimizer.param_groups[0]["max_grad_norm"] = 1
    with pytest.raises(ValueError, match="on every stage"):
        optimizer.step()


@pytest.mark.parametrize("name", ["skip_above", "skip_above_median"])
def test_a_threshold_that_one_rank_alone_has_raises_on_all(name):
    run = start("fsdp")
    optimizer = run.optimizer("adamw", **{name: 100})
    run.train(optimizer, range(2))
    before = run.weights()
    for value in (2, None):
        setattr(optimizer, name, value if dist.get_rank() == 1 else 100)
        with pytest.raises((RuntimeError, ValueError), match=name):
            run.train(optimizer, [2])
    assert_identical(run.weights(), before)
    setattr(optimizer, name, 200)
    run.train(optimizer, [2])


def test_a_nan_in_one_ranks_shard_reaches_no_weight_on_any():
    for layout, rule, max_grad_norm in (
        ("fsdp", "adamw", None),
        ("fsdp", "muon", None),
        ("fsdp+tp", "all", None),
        ("fsdp", "muon", 1.0),
    ):
        run = start(layout)
        optimizer = run.optimizer(rule, max_grad_norm=max_grad_norm)
        run.train(optimizer, [0])
        before = run.weights()
        run.backward(1)
        spoilt = ["embed.weight", "layers.0.narrow.weight"]
        for name in spoilt if dist.get_rank() == 0 else ():
            run.model.get_parameter(name).grad.to_local()[0, 0] = math.nan
        with warnings.catch_warnings(record=True) as caught:
            optimizer.step()
            count = optimizer.skipped_steps
        after = run.weights()
        assert all(
            full(tensor).isfinite().all()
            for entry in (after, *optimizer.state.values())
            for tensor in entry.values()
        )
        assert after[spoilt[1]].equal(before[spoilt[1]]) == (rule != "adamw")
        assert after["head.weight"].equal(before["head.weight"]) == bool(max_grad_norm)
        assert sorted(optimizer.nonfinite_gradients()) == spoilt
        if dist.get_rank() == 0 or max_grad_norm:
            assert (count, len(caught)) == (1, 1)
