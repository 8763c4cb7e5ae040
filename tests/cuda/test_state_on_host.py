"""`state_device="cpu"`: its memory, and the order of its three streams."""

import gc
import itertools

import pytest
import torch
from torch import nn

from fused_optim import AdamW, Muon
from tests.cuda import fake
from tests.cuda.fake.records import PINNED, Copy, Wait
from tests.cuda.models import (
    STEADY_STEPS,
    layers,
    loss_of,
    sharded,
    start_cublas,
    step_in_backward,
    with_gradients,
)

on_one_gpu = pytest.mark.fake_cuda


def state_bytes(optimizer):
    return sum(
        value.nbytes for entry in optimizer.state.values() for key, value in entry.items() if key != "step"
    )


def copies(log):
    """Returns the state's copies to the device and from it. The launches' own numbers are far smaller."""
    large = [copy for copy in log.of(Copy) if copy.size > 2**14]
    return [c for c in large if c.source_home == PINNED], [c for c in large if c.destination_home == PINNED]


@on_one_gpu
@pytest.mark.parametrize(
    "options", [{}, {"max_grad_norm": 1.0, "skip_above": 9.0, "track_norms": True}], ids=str
)
def test_a_steady_step_never_waits_and_a_read_does(kind, options):
    optimizer = kind(with_gradients(layers(8)), state_device="cpu", **options)
    optimizer.step()
    size = state_bytes(optimizer)
    with fake.busy():
        with fake.recording() as log:
            for _ in range(STEADY_STEPS):
                optimizer.step()
        assert not log.of(Wait), log.of(Wait)
        for read in (lambda: optimizer.state, optimizer.state_dict):
            optimizer.step()
            with fake.recording() as reading:
                read()
            assert reading.of(Wait)
    inward, outward = (sum(copy.size for copy in some) / STEADY_STEPS / size for some in copies(log))
    assert outward == 1
    assert inward == 1 or (kind is Muon and inward == 2)  # whose batch here is larger than the ring


@on_one_gpu
def test_copies_in_both_directions_overlap_the_kernels_and_no_buffer_is_reused_early():
    optimizer = AdamW(with_gradients(layers(8)), state_device="cpu")
    optimizer.step()
    with fake.busy(), fake.recording() as log:
        optimizer.step()
        optimizer.step()
    buckets, (inward, outward) = [], copies(log)
    kernels = [launch for launch in log.triton_launches() if launch.name == "_run_chunk"]
    place = {id(record): number for number, record in enumerate(log)}
    edges = [-1, *(place[id(kernel)] for kernel in kernels), len(log)]
    for kernel, before, after in zip(kernels, itertools.pairwise(edges), itertools.pairwise(edges[1:])):
        own = (
            [c for c in some if low < place[id(c)] < high]
            for some, (low, high) in ((inward, before), (outward, after))
        )
        buckets.append((next(own), kernel, next(own)))
    assert len(buckets) > 24
    for fetched, kernel, returned in buckets:
        assert fetched
        assert all(a.precedes(kernel) and kernel.precedes(b) for a, b in zip(fetched, returned, strict=True))
    for (_, kernel, returned), (fetched, next_kernel, _) in itertools.pairwise(buckets):
        assert not kernel.precedes(fetched[-1])
        assert not returned[0].precedes(next_kernel)
    for (used, _, returned), (fetched, _, _) in itertools.combinations(buckets, 2):
        spans = [[(c.destination, c.destination + c.size) for c in some] for some in (used, fetched)]
        if any(a < d and c < b for (a, b), (c, d) in itertools.product(*spans)):
            assert returned[-1].precedes(fetched[0])


@on_one_gpu
def test_the_next_step_reads_the_hosts_state_only_once_it_is_back():
    optimizer = AdamW([nn.Parameter(torch.empty(2**14, device="cuda"))], state_device="cpu")
    with_gradients(nn.ParameterList(optimizer.param_groups[0]["params"]))
    optimizer.step()
    with fake.busy(), fake.recording() as log:
        optimizer.step()
        optimizer.step()
    inward, outward = copies(log)
    assert len(inward) == len(outward) == 4
    assert outward[1].precedes(inward[2])


@on_one_gpu
def test_the_state_is_never_whole_on_the_device_not_even_in_a_load():
    def build():
        params = [nn.Parameter(torch.empty(2**25, device="cuda", dtype=torch.bfloat16))]
        with_gradients(nn.ParameterList(params))
        return AdamW(params, master_weights="float32", ema_decay=0.9, state_device="cpu")

    start_cublas()
    gc.collect()
    first, second, pinned = build(), build(), fake.pinned_bytes()
    peak = fake.peak_of(first.step)
    size = state_bytes(first)
    assert peak < 0.4 * size
    assert 1 <= (fake.pinned_bytes() - pinned) / size < 1.01
    assert fake.peak_of(lambda: second.load_state_dict(first.state_dict())) < 0.01 * size
    (entry,) = second.state.values()
    assert all(value.is_pinned() for key, value in entry.items() if key != "step")
    before = torch.cuda.memory_allocated()
    first.offload()
    assert before - torch.cuda.memory_allocated() > 0.3 * size


@on_one_gpu
def test_state_that_a_trainer_moves_to_the_device_goes_back():
    optimizer = AdamW(params := with_gradients(layers(1)), state_device="cpu")
    optimizer.step()
    entry = optimizer.state[params[0]]
    entry["exp_avg"] = entry["exp_avg"].cuda()
    optimizer.step()
    assert entry["exp_avg"].is_pinned()


@on_one_gpu
def test_a_capture_is_refused():
    optimizer = AdamW(with_gradients(layers(1)), state_device="cpu", capturable=True)
    optimizer.step()
    with pytest.raises(RuntimeError, match="state_device"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()


@pytest.mark.fake_cuda(ranks=2)
def test_under_fsdp2_it_never_waits_in_a_step_or_in_the_backward_pass(kind):
    model = sharded(layers(3))
    optimizer = kind(model.parameters(), state_device="cpu")

    def step():
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()

    for one in (step, lambda: step_in_backward(model, optimizer, buckets=3)):
        one()
        with fake.busy(), fake.recording() as log:
            one()
            one()
        assert all(copies(log))
        assert not log.of(Wait), log.of(Wait)
    optimizer.load_state_dict(optimizer.state_dict())
    moments = [value for entry in optimizer.state.values() for key, value in entry.items() if key != "step"]
    assert all(value.to_local().is_pinned() for value in moments)
