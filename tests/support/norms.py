"""Each parameter's norms, from whole float64 copies."""

import pytest
import torch

from fused_optim import MultiOptimizer
from fused_optim.common.param_groups import list_params
from tests.support.layouts import full


def _wide(tensor):
    whole = full(tensor) if hasattr(tensor, "full_tensor") else tensor.detach()
    return whole.to("cpu", torch.complex128 if tensor.is_complex() else torch.float64, copy=True)


def exact_weights(optimizer):
    """The masters, where there are any. A collective."""
    found = {}
    for one in optimizer.optimizers_dict.values() if isinstance(optimizer, MultiOptimizer) else [optimizer]:
        state = one.state_dict()["state"]
        for index, (param, name, _) in enumerate(list_params(one.param_groups)):
            found[name] = _wide(state.get(index, {}).get("master_param", param))
    return found


def true_norms(optimizer, before, scale=1):
    after = exact_weights(optimizer)
    return {
        name: (
            0 if param.grad is None else _wide(param.grad).norm().item() / scale,
            (after[name] - before[name]).norm().item(),
            after[name].norm().item(),
            param.numel(),
        )
        for param, name, _ in list_params(optimizer.param_groups)
    }


def assert_norms(found, expected):
    """The C++ kernels sum the squares of updates and weights in float32, and all else in float64."""
    assert found.keys() == expected.keys()
    for name, norms in expected.items():
        assert found[name].gradient == pytest.approx(norms[0], rel=1e-12, abs=0), name
        assert found[name][1:] == pytest.approx(norms[1:], rel=1e-6, abs=0), name
