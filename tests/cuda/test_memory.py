"""Peaks, as torch's CUDA allocator counts them."""

import pytest
import torch

from fused_optim import AdamW, Muon
from tests.cuda import fake
from tests.cuda.models import LAYER_BYTES, layers, loss_of, start_cublas, step_in_backward, with_gradients

pytestmark = pytest.mark.fake_cuda

LAYERS = 64
MODEL_BYTES = LAYERS * LAYER_BYTES
TABLES = 0.01 * MODEL_BYTES  # launch tables, sums and counters


def test_adamws_first_step_takes_its_two_moments():
    peak = fake.peak_of(AdamW(with_gradients(layers(LAYERS)), max_grad_norm=1.0).step)
    assert 2 * MODEL_BYTES <= peak <= 2 * MODEL_BYTES + TABLES, peak / MODEL_BYTES


def test_8_bit_moments_are_never_held_in_float32():
    params = with_gradients(layers(LAYERS, dtype=torch.bfloat16))
    peak = fake.peak_of(AdamW(params, master_weights="stochastic", state_dtype=torch.int8).step)
    assert peak <= 2.1 / 4 * MODEL_BYTES + TABLES, peak / MODEL_BYTES  # 2.1 bytes a parameter


def test_muons_first_step_takes_its_momentum_and_at_most_the_workspace():
    cap = 8 * LAYER_BYTES
    start_cublas()
    peak = fake.peak_of(Muon(with_gradients(layers(LAYERS)), max_workspace_bytes=cap).step)
    assert MODEL_BYTES < peak <= MODEL_BYTES + cap + TABLES, peak / MODEL_BYTES


def test_a_steady_step_allocates_next_to_nothing(kind):
    optimizer = kind(with_gradients(layers(LAYERS)), max_grad_norm=1.0)
    optimizer.step()
    peak = fake.peak_of(optimizer.step)
    assert peak <= TABLES, peak / MODEL_BYTES


def test_a_step_in_the_backward_pass_holds_a_bucket_of_gradients():
    model = layers(LAYERS)
    optimizer = AdamW(model.parameters())
    step_in_backward(model, optimizer)
    peak = fake.peak_of(lambda: step_in_backward(model, optimizer))
    assert peak <= MODEL_BYTES / 32 + TABLES, peak / MODEL_BYTES
    assert fake.peak_of(lambda: loss_of(model).backward()) >= MODEL_BYTES
