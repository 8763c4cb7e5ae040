"""The models and optimizers that this tier's tests share, so that Triton compiles few kernels."""

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

WIDTH = 512  # from which Newton-Schulz uses both TMA and cuBLAS
LAYER_BYTES = 4 * WIDTH * WIDTH
# Enough steps to include any work that only every few steps do.
STEADY_STEPS = 12


def layers(count=3, device="cuda", dtype=torch.float32):
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, False, device, dtype) for _ in range(count)))


def sharded(model, **options):
    for layer in model:
        fully_shard(layer, **options)
    return fully_shard(model, **options)


def loss_of(model, device="cuda", dtype=torch.float32):
    return model(torch.empty(2, WIDTH, device=device, dtype=dtype)).sum()


def start_cublas():
    """Makes the workspace that torch keeps for cuBLAS, which a forward pass would have made by now."""
    loss_of(layers(1))


def with_gradients(model):
    """Returns the parameters."""
    params = list(model.parameters())
    for param in params:
        param.grad = torch.empty_like(param)
    return params


def step_in_backward(model, optimizer, **options):
    loss = loss_of(model)
    with optimizer.step_in_backward(**options):
        loss.backward()
