"""The bytes a second of the traced rules, as a share of AdamW's. A rule moves each of its tensors once."""

import pytest
import torch

from bench import shapes
from bench.modes import Mode
from fused_optim import AdamW, AdEMAMix, Lion


def bytes_moved(optimizer):
    """The gradient is read, and the weight and the state are read and written."""
    optimizer.step()
    (group,) = optimizer.param_groups
    state = sum(value.nbytes for entry in optimizer.state.values() for value in entry.values())
    return 3 * sum(param.nbytes for param in group["params"]) + 2 * state


@pytest.mark.parametrize("kind", [Lion, AdEMAMix])
@pytest.mark.parametrize(
    ("mode", "target"),
    [
        (Mode(torch.float32), 0.85),
        (Mode(torch.bfloat16, "remainder"), None),
        (Mode(torch.bfloat16), None),
        (Mode(torch.bfloat16, None, torch.int8), None),
    ],
    ids=str,
)
def test_bytes_a_second(compare, make_params, kind, mode, target):
    ours, adamw = (one(make_params(shapes.gpt2(), mode.dtype), **mode.options) for one in (kind, AdamW))
    work = bytes_moved(ours) / bytes_moved(adamw)
    row, show = ("rules", str(mode)), lambda speed: {kind.__name__: f"{speed:.2f}×"}
    compare(row, ours.step, adamw.step, rounds=21, at_least=target, work=work, show=show)
