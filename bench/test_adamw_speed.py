import pytest
import torch

from bench import shapes
from fused_optim import AdamW

FUSED = "`AdamW(fused=True)`"
MODELS = {
    "GPT-2 small, float32": (shapes.gpt2, torch.float32, 1.0),
    "GPT-2 small, bfloat16": (shapes.gpt2, torch.bfloat16, 1.75),
    "a mixture of experts": (shapes.moe, torch.float32, None),
    "LoRA adapters": (shapes.lora, torch.float32, None),
}


@pytest.mark.parametrize("case", MODELS)
def test_adamw_against_fused(compare, make_params, case):
    model, dtype, target = MODELS[case]
    ours = AdamW(make_params(model(), dtype))
    theirs = torch.optim.AdamW(make_params(model(), dtype), fused=True)
    compare(("adamw", case), ours.step, theirs.step, rounds=41, at_least=target, against=FUSED)


def test_adamw_with_clipping(compare, make_params):
    ours = AdamW(make_params(shapes.gpt2()), max_grad_norm=1.0)
    params = make_params(shapes.gpt2())
    theirs = torch.optim.AdamW(params, fused=True)

    def clip_and_step():
        torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        theirs.step()

    row = "adamw", "GPT-2 small, float32, with clipping"
    compare(row, ours.step, clip_and_step, rounds=41, at_least=1.25, against=f"`clip_grad_norm_` and {FUSED}")


def test_adamw_against_foreach_on_resnet(compare, make_params):
    ours = AdamW(make_params(shapes.resnet101()))
    theirs = torch.optim.AdamW(make_params(shapes.resnet101()), foreach=True)
    row = "adamw", "ResNet-101"
    compare(row, ours.step, theirs.step, rounds=21, at_least=1.0, against="`AdamW(foreach=True)`")


def a_group_each(params):
    return [{"params": [param], "lr": 1e-3 * (1 + index / len(params))} for index, param in enumerate(params)]


def test_adamw_with_1000_groups(compare, make_params):
    ours = AdamW(a_group_each(make_params(shapes.small_tensors(1000))))
    theirs = torch.optim.AdamW(a_group_each(make_params(shapes.small_tensors(1000))), fused=True)
    row = "adamw", "1,000 tensors of 32×32, each in its own group"
    compare(row, ours.step, theirs.step, rounds=101, at_least=5.0, against=FUSED)
