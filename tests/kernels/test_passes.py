import enum

import pytest
import torch

from fused_optim import Muon
from fused_optim_kernels import int8_formats
from fused_optim_kernels.interface import STEP_WIDTH, Pass
from fused_optim_kernels.table import Operand, Operands, Region, Segment, Table, upload_integers
from tests.support.models import mixed_optimizer
from tests.support.targets import CPU
from tests.support.tensors import assert_identical, snapshot

Later = enum.IntEnum("Later", {"LION": len(Pass), "NEGATIVE": -1})


def launch(target, kind, formats, match):
    tensors = [target.randn(64) for _ in Operand]
    before, device = [tensor.clone() for tensor in tensors], tensors[0].device
    segment = Segment(0, (8,), {operand: Region(operand, 0, (1,)) for operand in formats}, 0)
    scalars = torch.ones(1, STEP_WIDTH, dtype=torch.float64, device=device)
    operands = Operands(tensors, upload_integers(map(torch.Tensor.data_ptr, tensors), device), scalars)
    with pytest.raises(NotImplementedError, match=f"{target.backend} backend has no kernel .*{match}"):
        target.kernels().update(kind, Table([segment], formats, device), operands, tensors[Operand.MATRIX])
    assert all(map(torch.equal, tensors, before))


@pytest.mark.parametrize("kind", Later)
def test_an_unknown_pass_is_refused_by_name(target, kind):
    launch(target, kind, dict.fromkeys(list(Operand)[:-1], torch.float32), kind.name)


@pytest.mark.parametrize(
    ("kind", "first", "second"),
    [
        (Pass.ADAMW, int8_formats.MOMENTUM, int8_formats.ADAM_SECOND),
        (Pass.ADAMW, int8_formats.ADAM_FIRST, torch.float32),
        (Pass.ADAMW, torch.float32, int8_formats.ADAM_SECOND),
        (Pass.MOMENTUM, torch.float32, torch.float32),
        (Pass.MOMENTUM, int8_formats.MOMENTUM._replace(binades=3), torch.float32),
    ],
)
def test_the_cpu_refuses_a_format_that_its_loop_was_not_compiled_for(kind, first, second):
    floats = dict.fromkeys((Operand.PARAM, Operand.GRAD), torch.float32)
    launch(CPU, kind, floats | {Operand.STATE0: first, Operand.STATE1: second}, kind.name)


def test_a_step_that_needs_a_missing_pass_changes_nothing(target, monkeypatch):
    optimizer = mixed_optimizer(Muon, target)
    before = snapshot(optimizer)
    monkeypatch.setattr(type(target.kernels()), "passes", set(Pass) - {Pass.ADAMW})
    with pytest.raises(NotImplementedError, match=r"^long: .*ADAMW"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)
