import math

import pytest
import torch

from bench import shapes
from fused_optim import Muon


def plain_muon(params, lr=1e-3, weight_decay=0.1, momentum=0.95):
    """Muon as it is usually written, in float32, with fused `baddbmm`s and each stack as one batch."""
    buffers = [torch.zeros_like(param) for param in params]
    a, b, c = 3.4445, -4.7750, 2.0315

    @torch.no_grad()
    def step():
        for param, buffer in zip(params, buffers):
            fan_out, fan_in = param.shape[-2:]
            x = param.grad.lerp(buffer.lerp_(param.grad, 1 - momentum), momentum).view(-1, fan_out, fan_in)
            x = x.mT if fan_out > fan_in else x
            x /= x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
            for _ in range(5):
                gram = x @ x.mT
                x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
            update = (x.mT if fan_out > fan_in else x).view_as(param)
            param.mul_(1 - lr * weight_decay).add_(update, alpha=-lr * math.sqrt(max(1, fan_out / fan_in)))

    return step


@pytest.mark.parametrize(
    ("model", "target"),
    [
        pytest.param(shapes.gpt2_matrices, 2.45, id="gpt2"),
        pytest.param(shapes.moe_matrices, None, id="moe"),
        pytest.param(shapes.lora, None, id="lora"),
    ],
)
def test_muon_against_a_plain_loop(compare, make_params, model, target):
    compare(Muon(make_params(model())).step, plain_muon(make_params(model())), rounds=7, at_least=target)


def test_muon_against_torch(compare, make_params, device):
    features = torch.cpu.get_capabilities()
    has_bfloat16 = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    # Without bfloat16 units, torch needs minutes for a single layer of GPT-2.
    emulated = device.type == "cpu" and not has_bfloat16
    model = (
        [(rows // 4, columns // 4) for rows, columns in shapes.gpt2_matrices()[:4]]
        if emulated
        else shapes.gpt2_matrices()
    )
    ns_dtype = torch.bfloat16 if device.type == "cpu" and has_bfloat16 else None
    ours, theirs = Muon(make_params(model), ns_dtype=ns_dtype), torch.optim.Muon(make_params(model))
    compare(ours.step, theirs.step, rounds=5, at_least=1.5)
