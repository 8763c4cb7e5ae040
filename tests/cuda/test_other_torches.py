"""The library on devices and versions of torch that CI does not have."""

import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from fused_optim_kernels.table import sum_dtype


@pytest.mark.parametrize(("has_fp64", "expected"), [(True, torch.float64), (False, torch.float32)])
def test_sums_are_in_float64_only_on_an_xpu_that_has_it(has_fp64, expected):
    device, properties = torch.device("xpu", 1), SimpleNamespace(has_fp64=has_fp64)
    with mock.patch.object(torch.xpu, "get_device_properties", return_value=properties) as asked:
        assert sum_dtype(device) == expected
    asked.assert_called_once_with(device)


WITHOUT_TENSOR_GUARDS = """
import torch

del torch._C._dynamo.guards.TensorGuards
import fused_optim

ours, theirs = (torch.nn.Parameter(torch.ones(3, 4)) for _ in range(2))
optimizers = fused_optim.AdamW([ours]), torch.optim.AdamW([theirs])
for grad in (torch.randn(3, 4), torch.randn(3, 4), torch.randn(4, 3).T):
    ours.grad = theirs.grad = grad
    for optimizer in optimizers:
        optimizer.step()
torch.testing.assert_close(ours, theirs)
"""


@pytest.mark.slow
def test_a_torch_without_tensor_guards_steps_correctly_and_warns_that_it_is_slower():
    run = subprocess.run([sys.executable, "-c", WITHOUT_TENSOR_GUARDS], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stderr.count("has no TensorGuards") == 1
