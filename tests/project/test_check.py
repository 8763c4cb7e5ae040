import sys
from unittest import mock

import pytest
import torch

from fused_optim.__main__ import main
from fused_optim.check.cases import CASES
from fused_optim_kernels.cpu import CpuBackend
from fused_optim_kernels.interface import Pass
from tests.support.targets import HAS_TRITON


@pytest.fixture(autouse=True)
def _command(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["fused_optim", "check"])


@pytest.mark.interpreter
def test_it_passes_on_every_backend_here(capsys):
    main()
    printed = capsys.readouterr().out
    assert "backend 'cpu' with" in printed
    assert ("backend 'triton'" in printed) == HAS_TRITON
    assert printed.count("  ok  ") == len(CASES) * printed.count(": backend") + printed.count("Schulz by")
    assert ("ok      Newton-Schulz by gram/blas/blas" in printed) == HAS_TRITON


@pytest.mark.parametrize("broken", Pass)
@pytest.mark.slow
def test_it_fails_if_any_pass_does_nothing(broken, capsys):
    def update(self, kind, *arguments, run=CpuBackend.update):
        if kind != broken:
            run(self, kind, *arguments)

    with (
        mock.patch.object(CpuBackend, "update", update),
        mock.patch("fused_optim.check._targets", return_value=[(torch.device("cpu"), None)]),
        pytest.raises(SystemExit, match="1"),
    ):
        main()
    assert "FAILED" in capsys.readouterr().out


def test_a_backend_that_cannot_run_is_a_failure_with_its_cause(monkeypatch, capsys):
    monkeypatch.setenv("FUSED_OPTIM_CPU_ISA", "mmx")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(SystemExit, match="1"):
        main()
    assert "FUSED_OPTIM_CPU_ISA=mmx" in capsys.readouterr().out
