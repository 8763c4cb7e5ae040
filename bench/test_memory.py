"""What a step allocates, and the workspace that it keeps, for GPT-2 small at two depths."""

import pytest

from bench import shapes
from fused_optim import AdamW, Muon
from tests.support.operations import second_step


@pytest.mark.parametrize("kind", [AdamW, Muon])
@pytest.mark.parametrize("layers", [2, 12])
def test_memory(report, make_params, kind, layers):
    params = make_params(shapes.gpt2_matrices()[: 4 * layers])
    optimizer = kind(params, max_grad_norm=1.0)
    allocated = second_step(optimizer).allocated
    (workspace,) = (device.memory.nbytes for device in optimizer._runtime.planner.plan.devices)
    figures = {"allocated in a step, bytes": f"{allocated:,}", "workspace, MiB": f"{workspace / 2**20:.1f}"}
    report("allocations", f"{kind.__name__}, {layers} layers", figures)
    assert allocated < 64 * len(params) + 1024  # a table of addresses, and no tensor's worth of data
    assert workspace <= 2**30
