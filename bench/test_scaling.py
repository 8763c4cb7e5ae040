import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from bench import shapes
from fused_optim import AdamW, MultiOptimizer, Muon, MuP, OptimizerConfig, build_optimizer


def times_as_long(speed):
    return {"times as long": f"{1 / speed:.2f}"}


@pytest.mark.parametrize("optimizer", [AdamW, Muon])
@pytest.mark.parametrize("count", [100, 1000])
def test_ten_times_the_tensors(compare, make_params, optimizer, count):
    """The baseline is our own step on a tenth of the tensors, so the ratio must be at least 1/11."""
    few, many = (
        optimizer(make_params(shapes.small_tensors(n)), max_grad_norm=1) for n in (count, 10 * count)
    )
    row = "scaling", f"{optimizer.__name__}'s step on {10 * count:,} tensors, against {count:,}"
    compare(row, many.step, few.step, rounds=41, at_least=1 / 11, show=times_as_long)


@pytest.mark.parametrize("rule", ["AdamW", "Muon"])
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
            optimizer_type=rule.lower(),
            param_groups=groups,
            rules=[{"pattern": rf"{digit}\.1\.weight", "lr_scale": 1 / digit} for digit in range(1, 6)],
            lr_scaling_plan=[{"match": r"\d*7\.", "scale": 0.5}],
            no_decay_modules=["LayerNorm"],
            no_decay_params=["bias"],
            mup=MuP(width=8, base_width=4),
        )

    row = "scaling", f"grouping 20,000 parameters for {rule}, against 2,000"
    compare(row, builder(20_000), builder(2_000), rounds=9, at_least=1 / 12, show=times_as_long)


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

    row = "scaling", "a step in which 3 of 3,000 tensors get their first gradient, against a steady step"
    compare(row, step, AdamW(steady).step, rounds=41, at_least=1 / 2, show=times_as_long)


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


JOBS = {
    "3,000 calls of `add_param_group`": adding_groups,
    "our scheduler on 3,000 groups": scheduling,
    "3,000 look-ups in `MultiOptimizer.state`": looking_up_state,
}


@pytest.mark.parametrize("name", JOBS)
def test_ten_times_the_groups_or_entries(compare, name):
    row, job = ("scaling", f"{name}, against 300"), JOBS[name]
    compare(row, job(3000), job(300), rounds=21, at_least=1 / 11, show=times_as_long)


def test_adding_groups_beside_torch(compare):
    baseline = adding_groups(1000, torch.optim.AdamW)
    row = "scaling", "1,000 calls of `add_param_group`, against torch's"
    compare(row, adding_groups(1000), baseline, rounds=9, at_least=1.0, show=times_as_long)


def test_the_scheduler_beside_lambda_lr(compare):
    baseline = scheduling(1000, lambda optimizer: LambdaLR(optimizer, lambda step: 1 - step / 10**6))
    row = "scaling", "our scheduler on 1,000 groups, against `LambdaLR`"
    compare(row, scheduling(1000), baseline, rounds=41, at_least=1.0, show=times_as_long)
