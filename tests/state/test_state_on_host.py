"""`state_device="cpu"`, with CPU memory standing in for both sides, against the ordinary step."""

import copy
import math
import random

import pytest
import torch
from torch import nn

from fused_optim import AdamW, Lion, Muon, build_optimizer, describe
from fused_optim.state import offload
from fused_optim_kernels.buckets import buckets_of, size_of
from fused_optim_kernels.table import CHUNK, Operand, Region, Segment, Table
from tests.support.host_memory import streaming_in_small_buckets
from tests.support.models import mlp
from tests.support.modes import MODES
from tests.support.rules import adapted_mlp
from tests.support.targets import CPU
from tests.support.tensors import assert_identical, params_of, snapshot, take_steps, through_a_file

GROUPS = {
    "adamw": ({"algorithm": "adamw", "amsgrad": True}, [(20011,), (5,), (70, 3, 90)]),
    "ademamix": ({"algorithm": "ademamix"}, [(20011,), ()]),
    "muon": ({}, [(48, 400), (48, 400), (3, 33, 41)]),
    "split": ({"split": 3, "transposed": True}, [(200, 96)]),
    "normuon": ({"algorithm": "normuon", "per_head": 16}, [(48, 400)]),
    "sinkhorn": ({"algorithm": "sinkhorn", "sinkhorn_steps": 5}, [(530, 40), (130, 264)]),
    "adam ball": ({"algorithm": "adamw", "hyperball": True}, [(530, 40)]),
    "lion ball": ({"algorithm": "lion", "hyperball": True}, [(530, 40)]),
}
PRECISIONS = {"float32": (torch.float32, {}), **MODES}


@pytest.fixture
def brought():
    with streaming_in_small_buckets() as brought:
        yield brought


def build(target, names, dtype, **options):
    torch.manual_seed(0)
    groups = [
        {"params": [target.param(*shape, dtype=dtype) for shape in GROUPS[name][1]], **GROUPS[name][0]}
        for name in names
    ]
    return Muon(groups, lr=0.01, ema_decay=0.5, track_norms=True, backend=target.backend, **options)


def run(optimizer, steps):
    """The second step lacks a gradient, and the third has a NaN."""
    first, *_, last = params_of(optimizer) * 2
    for step in steps:
        for param in params_of(optimizer):
            param.grad = torch.randn(param.shape, generator=torch.Generator().manual_seed(step)).to(param)
        first.grad.view(-1)[-1] *= math.nan if step == 2 else 1
        last.grad = None if step == 1 and last is not first else last.grad
        optimizer.step()
    return on_the_cpu([snapshot(optimizer), optimizer.state_dict()["state"]]), list(
        map(tuple, optimizer.norms().values())
    )


def on_the_cpu(values):
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, values)


@pytest.mark.filterwarnings("ignore:The gradient of")
@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_every_rule_has_the_ordinary_steps_bits(brought, precision, max_grad_norm):
    dtype, options = PRECISIONS[precision]
    plain, streamed = (
        build(CPU, GROUPS, dtype, max_grad_norm=max_grad_norm, state_device=where, **options)
        for where in (None, "cpu")
    )
    assert_identical(run(streamed, range(4)), run(plain, range(4)))
    assert brought.call_count > 4 * len(params_of(plain))


@pytest.mark.parametrize("precision", ["bf16+remainder", "fp32+int8"])
@pytest.mark.parametrize("name", GROUPS)
def test_and_on_each_backend(target, brought, name, precision):
    dtype, options = PRECISIONS[precision]
    plain, streamed = (build(target, [name], dtype, state_device=where, **options) for where in (None, "cpu"))
    if target.backend == "eager":
        with pytest.raises(ValueError, match="needs the Triton backend"):
            streamed.step()
        return
    assert_identical(run(streamed, range(1, 2)), run(plain, range(1, 2)))
    assert brought.call_count > 1


def test_polora_and_a_step_in_the_backward_pass(brought):
    found = []
    for where in (None, "cpu"):
        paired = Muon(
            adapted_mlp().bfloat16(), 0.1, algorithm="polora", master_weights="float32", state_device=where
        )
        take_steps(paired, range(3))
        early = Muon(model := mlp(), ema_decay=0.5, state_device=where)
        for _ in range(3):
            with early.step_in_backward(buckets=3):
                model(torch.ones(8)).sum().backward()
        found.append([snapshot(paired), snapshot(early)])
    assert_identical(*found)
    assert brought.called


@pytest.mark.parametrize(("before", "after"), [(None, "cpu"), ("cpu", None), ("cpu", "cpu")])
def test_a_checkpoint_does_not_depend_on_where_the_state_is(brought, before, after):
    dtype, options = MODES["bf16+remainder+bf16"]
    first, second = (
        build(CPU, ["adamw", "normuon"], dtype, state_device=where, **options) for where in (before, after)
    )
    take_steps(first, range(2))
    for old, new in zip(params_of(first), params_of(second)):
        new.data.copy_(old)
    second.load_state_dict(through_a_file(first.state_dict()))
    assert second.state_dict()["param_groups"] == first.state_dict()["param_groups"]
    assert offload.is_on_host(second.state[params_of(second)[0]]["master_param"]) == (after == "cpu")
    for optimizer in (first, second, third := copy.deepcopy(second)):
        take_steps(optimizer, range(2, 4))
    assert_identical([snapshot(second), snapshot(third)], [snapshot(first)] * 2)


def test_state_that_a_user_edits_or_lays_out_otherwise_is_read_afresh(brought):
    found = []
    for where in (None, "cpu"):
        torch.manual_seed(0)
        optimizer = AdamW([param := CPU.param(300, 70), small := CPU.param(3)], state_device=where)
        take_steps(optimizer, [0])
        optimizer.state[small]["exp_avg"].fill_(2)
        optimizer.state[param]["exp_avg"] = optimizer.state[param]["exp_avg"].mT.contiguous().mT
        take_steps(optimizer, [1])
        optimizer.offload()
        take_steps(optimizer, [2])
        found.append(snapshot(optimizer))
    assert_identical(*found)
    assert offload.is_on_host(optimizer.state[small]["exp_avg"])


@pytest.mark.parametrize("seed", range(8))
def test_buckets_cover_each_chunk_once_and_hold_all_that_it_touches(seed):
    rng, segments = random.Random(seed), []
    for number in range(6):
        shape = rng.choice([(5 * CHUNK + 3,), (7,), (300, 90), (2, 70, 130)])
        strides = torch.empty([size + rng.randrange(2) for size in shape]).stride()
        state = Region(2 + number % 3, rng.randrange(99), rng.choice([strides, strides, strides[::-1]]))
        regions = {
            Operand.PARAM: Region(0, 0, strides),
            Operand.GRAD: Region(1, 0, strides),
            Operand.STATE0: state,
        }
        segments.append(Segment(number, shape, regions, 0))
    table = Table(segments, dict.fromkeys(regions, torch.float32), torch.device("cpu"))
    touched = []
    for segment in table.segments:
        tensor, offset, strides = segment.regions[Operand.STATE0]
        offsets = torch.arange(2 * 10**6).as_strided(segment.shape, strides, offset)
        touched += [(tensor, 4 * chunk) for chunk in offsets.flatten().split(CHUNK)]
    buckets = list(buckets_of(table, [Operand.STATE0], limit := rng.choice([1, 10**5])))
    assert [chunk for bucket in buckets for chunk in bucket.chunks] == list(table.chunks)
    for bucket in buckets:
        assert bucket.chunks
        assert size_of(bucket.spans) <= limit or len(bucket.spans) == 1
        for tensor, places in map(touched.__getitem__, bucket.chunks):
            assert bucket.spans[tensor].start <= places.min() <= places.max() + 4 <= bucket.spans[tensor].end


def test_for_parameters_on_the_cpu_it_is_where_the_state_is_anyway():
    optimizers = [Lion(mlp(), state_device=where) for where in (None, "cpu", torch.device("cpu"))]
    optimizers.append(
        build_optimizer(mlp(), 1e-4, optimizer_type="lion", weight_decay=0, state_device=" CPU")
    )
    for optimizer in optimizers:
        take_steps(optimizer, range(2))
    assert_identical(list(map(snapshot, optimizers[1:])), [snapshot(optimizers[0])] * 3)
    assert [optimizer.state_device for optimizer in optimizers] == [None, "cpu", "cpu", "cpu"]
    assert ["in host memory" in describe(optimizer) for optimizer in optimizers[:2]] == [False, True]
    with pytest.raises(ValueError, match="state_device must be one of None, 'cpu'"):
        AdamW([nn.Parameter(torch.ones(2))], state_device="cuda")
