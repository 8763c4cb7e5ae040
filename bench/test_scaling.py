import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from bench import shapes
from fused_optim import AdamW, MultiOptimizer, Muon, MuP, OptimizerConfig, build_optimizer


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


def test_first_gradients_in_every_step(compare, make_params):
    """Three of 3,000 tensors get their first in each step, as idle experts do. The baseline is steady."""
    steady, waking = (make_params(shapes.small_tensors(3000)) for _ in range(2))
    idle = [(param, param.grad) for param in waking[::15]]
    for param, _ in idle:
        param.grad = None
    optimizer = AdamW(waking)

    def step():
        for _ in range(3):
            param, param.grad = idle.pop()
        optimizer.step()

    compare(step, AdamW(steady).step, rounds=41, at_least=1 / 2)


def adding_groups(count, kind=AdamW):
    params = [nn.Parameter(torch.zeros(4, 4)) for _ in range(count)]

    def add():
        optimizer = kind(params[:1])
        for param in params[1:]:
            optimizer.add_param_group({"params": [param]})

    return add


def scheduling(count, build=None):
    optimizer = AdamW([{"params": [nn.Parameter(torch.zeros(4, 4))]} for _ in range(count)])
    optimizer.step()
    return (build or OptimizerConfig(total_training_steps=10**6).build_scheduler)(optimizer).step


def looking_up_state(count):
    model = nn.ParameterList(torch.zeros(4, 4) for _ in range(count))
    params = list(model)
    optimizer = MultiOptimizer(model, {"odd": AdamW(params[1::2]), "even": AdamW(params[::2])})
    return lambda: [optimizer.state[param] for param in params]


@pytest.mark.parametrize("job", [adding_groups, scheduling, looking_up_state])
def test_ten_times_the_groups_or_entries(compare, job):
    compare(job(3000), job(300), rounds=21, at_least=1 / 11)


def test_adding_groups_beside_torch(compare):
    compare(adding_groups(1000), adding_groups(1000, torch.optim.AdamW), rounds=9, at_least=1.0)


def test_the_scheduler_beside_lambda_lr(compare):
    baseline = scheduling(1000, lambda optimizer: LambdaLR(optimizer, lambda step: 1 - step / 10**6))
    compare(scheduling(1000), baseline, rounds=41, at_least=1.0)
