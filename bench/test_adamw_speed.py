import pytest
import torch

from bench import shapes
from fused_optim import AdamW


@pytest.mark.parametrize(
    ("model", "dtype", "target"),
    [
        pytest.param(shapes.gpt2, torch.float32, 1.0, id="gpt2-float32"),
        pytest.param(shapes.gpt2, torch.bfloat16, 1.75, id="gpt2-bfloat16"),
        pytest.param(shapes.moe, torch.float32, None, id="moe-float32"),
        pytest.param(shapes.lora, torch.float32, None, id="lora-float32"),
    ],
)
def test_adamw_against_fused(compare, make_params, model, dtype, target):
    ours = AdamW(make_params(model(), dtype))
    theirs = torch.optim.AdamW(make_params(model(), dtype), fused=True)
    compare(ours.step, theirs.step, rounds=41, at_least=target)


def test_adamw_with_clipping(compare, make_params):
    ours = AdamW(make_params(shapes.gpt2()), max_grad_norm=1.0)
    params = make_params(shapes.gpt2())
    theirs = torch.optim.AdamW(params, fused=True)

    def clip_and_step():
        torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        theirs.step()

    compare(ours.step, clip_and_step, rounds=41, at_least=1.25)


def test_adamw_against_foreach_on_resnet(compare, make_params):
    ours = AdamW(make_params(shapes.resnet101()))
    theirs = torch.optim.AdamW(make_params(shapes.resnet101()), foreach=True)
    compare(ours.step, theirs.step, rounds=21, at_least=1.0)


def a_group_each(params):
    return [{"params": [param], "lr": 1e-3 * (1 + index / len(params))} for index, param in enumerate(params)]


def test_adamw_with_1000_groups(compare, make_params):
    ours = AdamW(a_group_each(make_params(shapes.small_tensors(1000))))
    theirs = torch.optim.AdamW(a_group_each(make_params(shapes.small_tensors(1000))), fused=True)
    compare(ours.step, theirs.step, rounds=101, at_least=5.0)
