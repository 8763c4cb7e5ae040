import math

import pytest
import torch

from bench import shapes
from bench.page import has_bfloat16_units
from fused_optim import Muon

MODELS = {
    "GPT-2 small": (shapes.gpt2_matrices, 2.45),
    "a mixture of experts, each 256×512": (shapes.moe_matrices, None),
    "LoRA adapters of rank 16": (shapes.lora, None),
}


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


@pytest.mark.parametrize("case", MODELS)
def test_muon_against_a_plain_loop(compare, make_params, case):
    model, target = MODELS[case]
    ours, baseline = Muon(make_params(model())).step, plain_muon(make_params(model()))
    compare(("muon", case), ours, baseline, rounds=7, at_least=target, against="a plain loop")


@pytest.mark.parametrize(("ns_dtype", "target"), [(None, None), (torch.bfloat16, 1.5)], ids=str)
def test_muon_against_torch(compare, make_params, device, ns_dtype, target):
    model, label = shapes.gpt2_matrices(), "GPT-2 small"
    if device.type == "cpu" and not has_bfloat16_units():  # torch would need minutes for a single layer
        model = [(rows // 4, columns // 4) for rows, columns in model[:4]]
        label = "one layer of width 192, where the CPU emulates bfloat16"
    ours, theirs = Muon(make_params(model), ns_dtype=ns_dtype), torch.optim.Muon(make_params(model))
    row = "muon", f"{label}, with `ns_dtype={ns_dtype}`" if ns_dtype else f"{label}, with our defaults"
    compare(row, ours.step, theirs.step, rounds=5, at_least=target, against="`torch.optim.Muon`")
