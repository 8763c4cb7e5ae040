"""Nothing is read or written past the end of a storage that has become too small."""

import pytest
import torch

from fused_optim import AdamW
from tests.support.targets import CPU
from tests.support.tensors import assert_identical, snapshot


def shrink(tensor):
    """Frees it, and allocates a few bytes less. The allocator often gives it the same address."""
    storage = tensor.untyped_storage()
    size = storage.nbytes()
    storage.resize_(0)
    storage.resize_(size - tensor.itemsize)


@pytest.mark.parametrize("key", ["the parameter", "the gradient", "exp_avg", "master_param", "step"])
def test_a_step_raises_even_if_the_address_is_the_same(key):
    for size in range(1000, 20_000, 1000):
        other, param = (CPU.param(size, dtype=torch.bfloat16) for _ in range(2))
        optimizer = AdamW([("other", other), ("weight", param)], master_weights="remainder")
        optimizer.step()
        before = snapshot(optimizer)[0]["param"]
        tensor = {"the parameter": param, "the gradient": param.grad, **optimizer.state[param]}[key]
        address = tensor.data_ptr()
        shrink(tensor)
        with pytest.raises(RuntimeError, match=f"^weight: {key} reaches past the end"):
            optimizer.step()
        assert_identical(other.detach(), before)
        if tensor.data_ptr() == address:
            break


@pytest.mark.parametrize("key", ["the parameter", "master_param"])
def test_scaling_raises(key):
    optimizer = AdamW([("weight", param := CPU.param(9, dtype=torch.bfloat16))], master_weights="remainder")
    shrink(optimizer.state[param].get(key, param))
    with pytest.raises(RuntimeError, match=f"^weight: {key} reaches past the end"):
        optimizer.scale_weight_(param, 2)
