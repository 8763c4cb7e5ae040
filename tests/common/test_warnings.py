"""Each case reaches its warning from another package, and some through torch's wrappers."""

import inspect
from unittest import mock

import pytest
import torch
from torch import nn

import fused_optim_kernels
from fused_optim import AdamW, Muon, OptimizerConfig, build_optimizer
from fused_optim.algorithms.ns_coefficients import bounded_in
from fused_optim_kernels.cpu import library
from tests.support.models import mlp
from tests.support.ranks import Ranks
from tests.support.targets import CPU

TIGHT = {"ns_coefficients": [(8.2872, -23.5959, 17.3004), (4.1071, -2.9478, 0.5448)], "ns_steps": 2}


def narrow(master_weights):
    return AdamW([CPU.param(4, dtype=torch.bfloat16)], master_weights=master_weights)


def with_a_nan():
    param = CPU.param(4)
    param.grad[0] = torch.nan
    return AdamW([param], backend="eager")


CASES = {
    "matches no": lambda: build_optimizer(mlp(), rules=[{"pattern": "absent", "lr": 0.1}]),
    "no hidden matrix": lambda: Muon(nn.Embedding(4, 4)),
    "float16 weights": lambda: OptimizerConfig().build_optimizer(mlp().half()),
    "Rounding errors in": lambda: Muon([CPU.param(4, 4)], ns_dtype=torch.bfloat16, **TIGHT),
    "are dropped": lambda: narrow("stochastic").load_state_dict(narrow("float32").state_dict()),
    "had a NaN": lambda: with_a_nan().step(),
    "slower eager": lambda: AdamW([CPU.param(4)]).step(),
}


@pytest.mark.parametrize("text", CASES)
def test_a_warning_points_at_the_callers_line(text):
    bounded_in.cache_clear()
    fused_optim_kernels._warn_of_eager.cache_clear()
    with mock.patch.object(library, "why_missing", return_value="absent"), pytest.warns(match=text) as caught:
        CASES[text]()
    line = inspect.getsourcelines(CASES[text])[1]
    assert [(one.filename, one.lineno) for one in caught] == [(__file__, line)]


def warn_of_no_matrix():
    Muon(nn.Embedding(4, 4))


@pytest.mark.e2e
def test_on_a_rank_an_unexpected_warning_of_ours_fails_the_test():
    with pytest.raises(AssertionError, match="UserWarning: Muon found no hidden matrix"):
        Ranks(1).run(warn_of_no_matrix)
