"""Offloading, with the memory that is really pinned."""

import gc
import io
from unittest import mock

import pytest
import torch
from torch import nn

from fused_optim import AdamW
from fused_optim.state import offload
from tests.cuda import fake
from tests.cuda.fake.records import PINNED, Copy, Wait
from tests.cuda.models import LAYER_BYTES, layers, start_cublas, with_gradients

pytestmark = pytest.mark.fake_cuda

MODELS = {
    "Llama-3-8B": [(4096, 4096)] * 2 + [(1024, 4096)] * 2 + [(14336, 4096)] * 3,
    "Qwen2.5-7B": [(3584, 3584)] * 2 + [(512, 3584)] * 2 + [(18944, 3584)] * 3,
}


def moments(optimizer):
    return [entry[key] for entry in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]


def pinned_now():
    gc.collect()  # earlier tests' optimizers
    return fake.pinned_bytes()


@pytest.mark.parametrize("is_made_later", [False, True])
@pytest.mark.parametrize("model", MODELS)
def test_just_the_state_is_pinned_and_only_until_it_is_reloaded(model, is_made_later):
    params = [nn.Parameter(torch.empty(shape, device="cuda")) for shape in MODELS[model] * 4]
    optimizer, state_bytes = AdamW(params), sum(2 * param.nbytes for param in params)
    if not is_made_later:
        optimizer.state_dict()
    before = pinned_now()
    optimizer.offload()
    assert all(moment.is_pinned() for moment in moments(optimizer))
    share = (fake.pinned_bytes() - before) / state_bytes
    assert 1 <= share <= 1.01, share
    optimizer.reload()
    share = (fake.pinned_bytes() - before) / state_bytes
    assert share < 1e-4, share  # torch may keep the small blocks by which numbers are uploaded


def test_the_device_is_left_with_counters_alone(kind):
    params = with_gradients(layers(16))
    start_cublas()
    gc.collect()
    optimizer, before = kind(params), torch.cuda.memory_allocated()
    optimizer.step()
    assert torch.cuda.memory_allocated() - before >= 16 * LAYER_BYTES
    optimizer.offload()
    left = torch.cuda.memory_allocated() - before
    assert left < 2**14, left


def with_random_moments():
    """Its moments are too large to share a copy, since joining them takes a kernel."""
    optimizer = AdamW(layers(2).parameters())
    values = [torch.randn(moment.shape) for moment in moments(optimizer)]
    for moment, value in zip(moments(optimizer), values):
        moment.copy_(value)
    return optimizer, values


def assert_equal(tensors, values):
    assert all(torch.equal(tensor.cpu(), value) for tensor, value in zip(tensors, values, strict=True))


@mock.patch.object(offload, "COPY_BYTES", LAYER_BYTES)
def test_values_survive_the_trip_and_a_saved_state_outlives_the_reload():
    (optimizer, values), file = with_random_moments(), io.BytesIO()
    with fake.busy(), fake.recording() as log:
        optimizer.offload()
        held = moments(optimizer)
        torch.save(held, file)
        optimizer.reload()
    assert all(PINNED in (copy.source_home, copy.destination_home) for copy in log.of(Copy))
    file.seek(0)
    for tensors in (moments(optimizer), held, torch.load(file)):
        assert_equal(tensors, values)
    assert all(moment.is_cuda for moment in moments(optimizer))


def test_memory_is_not_unpinned_under_a_trainers_own_copy():
    optimizer = AdamW(layers(1).parameters())
    optimizer.state_dict()
    optimizer.offload()
    before = pinned_now()
    with fake.recording() as log:
        for entry in optimizer.state.values():
            for key in entry:
                entry[key] = entry[key].to("cuda", non_blocking=True)
    assert fake.pinned_bytes() == before - 2 * LAYER_BYTES
    assert isinstance(log[-1], Wait)


@mock.patch.object(offload, "COPY_BYTES", LAYER_BYTES)
def test_if_pinning_fails_nothing_has_moved_and_training_goes_on():
    optimizer, values = with_random_moments()
    before = pinned_now()
    with fake.pinning_at_most(2 * LAYER_BYTES), pytest.raises(RuntimeError, match="could not pin"):
        optimizer.offload()
    assert pinned_now() == before
    assert all(moment.is_cuda for moment in moments(optimizer))
    assert_equal(moments(optimizer), values)
    torch.ones(1, device="cuda")  # would raise an error that CUDA still remembered
