"""torch's own inputs and error inputs for AdamW and Muon, against ours.

Importing them freezes `torch.backends`' flags, so test_torchs_cases.py runs this file in its own process.
"""

import copy

import pytest
import torch
from torch.testing._internal.common_optimizers import OptimizerErrorEnum, optim_db

import fused_optim
from tests.support.reference import relative_error
from tests.support.targets import CPU
from tests.support.tensors import take_steps, twin

INFOS = [info for info in optim_db if info.optim_cls in (torch.optim.AdamW, torch.optim.Muon)]
# Those for CUDA are a superset, and hold no CUDA tensor.
INPUTS = [(info.optim_cls, case) for info in INFOS for case in info.optim_inputs_func(device="cuda")]
ERRORS = [
    (i.optim_cls, case)
    for i in INFOS
    for case in i.optim_error_inputs_func(device="cpu", dtype=torch.float32)
]

# The deliberate differences, by part of torch's message. docs/migrating.md explains each.
ACCEPTED = ("as a Tensor is not supported", "both floats or both Tensors", "only supports 2D")
REFUSED_AT_ONCE = ("duplicate parameters", "does not support complex")


def test_torch_still_has_its_cases():
    assert len(INFOS) == 2
    assert min(len(INPUTS), len(ERRORS)) >= 15


@pytest.mark.parametrize(("theirs", "case"), INPUTS, ids=[f"{c.__name__}: {case.desc}" for c, case in INPUTS])
def test_input(theirs, case, target):
    is_muon = theirs is torch.optim.Muon
    dtypes = [torch.float32] if is_muon else [torch.float32, torch.complex64]
    params = [target.param(16, 40, dtype=dtype) for dtype in dtypes]
    starts, twins = [param.detach().clone() for param in params], list(map(twin, params))
    ours = getattr(fused_optim, theirs.__name__)(params, **copy.deepcopy(case.kwargs), backend=target.backend)
    oracle = theirs(twins, **{key: value for key, value in case.kwargs.items() if key != "capturable"})
    for optimizer in (ours, oracle):
        take_steps(optimizer, range(3))
    for param, other, start in zip(params, twins, starts):
        if is_muon:  # torch iterates in bfloat16
            assert relative_error(param - start, other - start) < 0.06
        else:
            torch.testing.assert_close(param, other, rtol=3e-7, atol=1e-7)


@pytest.mark.parametrize(
    ("theirs", "case"), ERRORS, ids=[f"{c.__name__}: {case.error_regex}" for c, case in ERRORS]
)
def test_error_input(theirs, case):
    given = case.optimizer_error_input
    params = [CPU.param(2, 2)] if given.params is None else given.params

    def build():
        return getattr(fused_optim, theirs.__name__)(params, **given.kwargs)

    if any(part in case.error_regex for part in ACCEPTED):
        build().step()
    elif any(part in case.error_regex for part in REFUSED_AT_ONCE):
        with pytest.raises(ValueError, match=r"listed as|real matrices"):
            build()
    else:
        assert case.error_on == OptimizerErrorEnum.CONSTRUCTION_ERROR
        with pytest.raises(case.error_type):
            build()
