import pytest
import torch
from torch import nn

from bench import shapes
from fused_optim import AdamW, Muon, MuP, build_optimizer


@pytest.mark.parametrize("optimizer", [AdamW, Muon])
@pytest.mark.parametrize("count", [100, 1000])
def test_ten_times_the_tensors(compare, make_params, optimizer, count):
    """The baseline is our own step on a tenth of the tensors, so the ratio must be at least 1/11."""
    few, many = (
        optimizer(make_params(shapes.small_tensors(n)), max_grad_norm=1) for n in (count, 10 * count)
    )
    compare(many.step, few.step, rounds=41, at_least=1 / 11)


@pytest.mark.parametrize("rule", ["adamw", "muon"])
def test_ten_times_the_parameters_to_group(compare, rule):
    """20,000 against 2,000, with every way of setting an option. The groups grow in number too."""

    def builder(count):
        with torch.device("meta"):
            model = nn.Sequential(
                *(nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8)) for _ in range(count // 4))
            )
        groups = [
            {"params": list(model[i : i + 10].parameters()), "tag": i} for i in range(0, len(model), 10)
        ]
        return lambda: build_optimizer(
            model,
            optimizer_type=rule,
            param_groups=groups,
            rules=[{"pattern": rf"{digit}\.1\.weight", "lr_scale": 1 / digit} for digit in range(1, 6)],
            lr_scaling_plan=[{"match": r"\d*7\.", "scale": 0.5}],
            no_decay_modules=["LayerNorm"],
            no_decay_params=["bias"],
            mup=MuP(width=8, base_width=4),
        )

    compare(builder(20_000), builder(2_000), rounds=9, at_least=1 / 12)
