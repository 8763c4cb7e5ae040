"""Whatever a program does with a `torch.optim` optimizer works with ours."""

import copy
import inspect
import pickle
import subprocess
import sys
from array import array

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import fused_optim
from fused_optim import AdamW, Muon
from fused_optim.planning.hyperparameters import Hyperparameters
from fused_optim_kernels.interface import GROUP_WIDTH
from tests.support.models import mixed_optimizer, mlp, model_optimizer
from tests.support.targets import CPU
from tests.support.tensors import assert_identical, params_of, snapshot, take_steps, twin


def test_the_public_names():
    assert set(fused_optim.__all__) == {
        *("AdamW", "Muon", "MultiOptimizer", "build_optimizer", "clip_grad_norm_", "describe"),
        *("MuP", "coordinate_check", "ParametrizationMethod", "get_custom_lr_for_named_parameters"),
        *("OptimizerConfig", "OptimizerParamScheduler", "DynamicLossScaler", "use_in_trainer"),
        *("load_checkpoint", "plot_norms", "get_megatron_optimizer", "use_in_nanotron"),
        *("fuse", "Lion", "AdEMAMix", "adopt_state", "use_in_accelerate", "use_in_timm", "log_norms"),
        # Types, which only annotations need
        *("FusedOptimizer", "MegatronOptimizer", "CoordinateCheck", "Norms", "ParamNorms"),
        *("AdamWOptions", "MuonOptions", "BuildOptions", "TrainerOptions", "ConfigOptions", "RankOptions"),
        *("LossScalerOptions", "RuleOptimizer", "RuleOptions"),
    }


@pytest.mark.e2e
def test_importing_does_not_import_triton():
    code = "import sys, fused_optim; sys.exit('triton' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_takes_torchs_arguments_and_has_its_group_keys(kind):
    theirs = getattr(torch.optim, kind.__name__)
    ours_first, all_theirs = (list(inspect.signature(cls).parameters.values()) for cls in (kind, theirs))
    assert [(p.name, p.kind, p.default) for p in ours_first[: len(all_theirs)]] == [
        (p.name, p.kind, p.default) for p in all_theirs
    ]
    params = [CPU.param(4, 4)]
    assert kind(params).param_groups[0].items() >= theirs(params).param_groups[0].items()


def test_foreach_fused_and_capturable_change_nothing():
    flagged = mixed_optimizer(AdamW, CPU, foreach=True, fused=True, capturable=True)
    plain = mixed_optimizer(AdamW, CPU)
    flagged.step()
    plain.step()
    assert_identical(snapshot(flagged), snapshot(plain))


def test_a_closure_runs_with_gradients_and_between_the_hooks(kind):
    model, events = mlp(), []
    optimizer = model_optimizer(kind, model, lr=0.1)
    before = model[0].weight.clone()
    optimizer.register_step_pre_hook(lambda *_: events.append("pre"))
    optimizer.register_step_post_hook(lambda *_: events.append(torch.equal(model[0].weight, before)))

    def closure():
        events.append("closure")
        model(torch.ones(8)).sum().backward()
        return 7.0

    with torch.no_grad():
        assert optimizer.step(closure) == 7.0
    assert events == ["pre", "closure", False]


def test_an_added_group_starts_at_step_one(target):
    first, second = target.param(5), target.param(7)
    twins = twin(first), twin(second)
    for cls, params in [
        (lambda p: AdamW(p, backend=target.backend), (first, second)),
        (torch.optim.AdamW, twins),
    ]:
        optimizer = cls([params[0]])
        take_steps(optimizer, [0])
        optimizer.add_param_group({"params": iter(params[1:]), "lr": 0.1})
        take_steps(optimizer, [1, 2])
    torch.testing.assert_close((first, second), twins)


def test_the_callers_dict_is_the_group_and_an_empty_one_is_fine(kind):
    group = {"params": [("w", CPU.param(4, 4))], "label": "mine"}
    optimizer = kind([group, {"params": []}])
    assert optimizer.param_groups[0] is group
    assert (group["label"], group["param_names"]) == ("mine", ["w"])
    group["lr"] = 0
    before = params_of(optimizer)[0].clone()
    optimizer.step()
    assert_identical(params_of(optimizer)[0], before)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=8),
        lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, step_size_up=2),
        lambda o: lr_scheduler.CosineAnnealingLR(o, 5),
        lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 1)], [2]),
    ],
)
@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.filterwarnings("error::UserWarning")
def test_torchs_schedulers_steer_it_as_they_steer_torch(kind, schedule, as_tensor):
    def run(cls):
        param = nn.Parameter(torch.zeros(8, 24))
        optimizer = cls([param], lr=torch.tensor(0.1) if as_tensor else 0.1)
        scheduler = schedule(optimizer)
        for seed in range(6):
            take_steps(optimizer, [seed])
            scheduler.step()
        return param.detach(), optimizer.state[param].get("momentum_buffer")

    (ours, our_momentum), (theirs, their_momentum) = run(kind), run(getattr(torch.optim, kind.__name__))
    torch.testing.assert_close(our_momentum, their_momentum)
    assert (ours - theirs).norm() / theirs.norm() < (1e-6 if kind is AdamW else 0.06)  # torch's bfloat16


def test_tensor_options_are_read_on_every_step(target, kind):
    name = "betas" if kind is AdamW else "momentum"
    lr, beta = (torch.tensor([0.5], device=target.device) for _ in range(2))
    tensors = mixed_optimizer(kind, target, lr=lr, **{name: (beta, 0.9) if kind is AdamW else beta})
    floats = mixed_optimizer(kind, target)
    for value in (0.5, 0.25):
        lr.fill_(value)
        beta.fill_(value)
        for group in floats.param_groups:
            group.update({"lr": value, name: (value, 0.9) if kind is AdamW else value})
        tensors.step()
        floats.step()
    assert_identical(snapshot(tensors), snapshot(floats))


def test_options_on_a_device_reach_the_table_without_being_read():
    on_device = {0: torch.tensor([0.5]), GROUP_WIDTH + 1: torch.tensor(0.1, dtype=torch.float64)}
    table = Hyperparameters(
        [], array("d", range(2 * GROUP_WIDTH)), on_device, None, 0, None, False, None, None, False, {}
    ).to(torch.device("cpu"))
    assert table.tolist() == [
        [0.5, *range(1, GROUP_WIDTH)],
        [GROUP_WIDTH, 0.1, *range(GROUP_WIDTH + 2, 2 * GROUP_WIDTH)],
    ]

    optimizer = mixed_optimizer(AdamW, CPU)
    lr, beta = torch.empty((), device="meta"), torch.empty((), device="meta")  # reading these raises
    optimizer.param_groups[1].update(lr=lr, betas=(0.9, beta))
    found = optimizer._runtime.reader.read(optimizer.param_groups).on_device
    assert {position: id(tensor) for position, tensor in found.items()} == {
        GROUP_WIDTH: id(lr),
        GROUP_WIDTH + 3: id(beta),
    }


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("weight_decay", 0.5),
        ("momentum", 0.5),
        ("nesterov", False),
        ("ns_steps", 2),
        ("split", 2),
        ("maximize", True),
    ],
)
def test_an_option_changed_between_steps_takes_effect(option, value):
    changed, untouched, rebuilt = (mixed_optimizer(Muon, CPU) for _ in range(3))
    for optimizer in (changed, untouched, rebuilt):
        take_steps(optimizer, [0])
    changed.param_groups[0][option] = rebuilt.param_groups[0][option] = value
    rebuilt = copy.deepcopy(rebuilt)
    for optimizer in (changed, untouched, rebuilt):
        take_steps(optimizer, [1])
    assert_identical(snapshot(changed), snapshot(rebuilt))
    assert not torch.equal(params_of(changed)[0], params_of(untouched)[0])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))])
@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_copy_carries_on_by_itself(target, kind, clone, steps_before):
    original = mixed_optimizer(kind, target, torch.bfloat16, max_grad_norm=0.5, skip_nonfinite=True)
    take_steps(original, range(steps_before))
    duplicate, before = clone(original), snapshot(original)
    take_steps(duplicate, [5])
    assert_identical(snapshot(original), before)
    take_steps(original, [5])
    assert_identical(snapshot(duplicate), snapshot(original))


@pytest.mark.parametrize(
    "context",
    [torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16), lambda: torch.device("meta")],
)
def test_the_callers_context_does_not_reach_the_step(target, kind, context):
    inside, outside = (mixed_optimizer(kind, target, max_grad_norm=1, skip_nonfinite=True) for _ in range(2))
    with context():
        inside.step()
    inside.step()
    outside.step()
    outside.step()
    assert_identical(snapshot(inside), snapshot(outside))


@pytest.mark.slow
def test_works_inside_a_compiled_training_step(kind):
    def run(wrap):
        model = mlp()
        optimizer = model_optimizer(kind, model, lr=0.1)

        def train():
            optimizer.zero_grad()
            model(torch.ones(8)).sum().backward()
            optimizer.step()

        for _ in range(2):
            wrap(train)()
        return snapshot(optimizer)

    assert_identical(run(torch.compile(backend="eager")), run(lambda function: function))


def test_lazy_modules_can_be_listed_before_their_first_batch(kind):
    model = nn.Sequential(nn.LazyLinear(4), nn.Linear(4, 2))
    optimizer = model_optimizer(kind, model)
    assert len(optimizer.state_dict()["state"]) == 2
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    assert optimizer.state[model[0].weight]["step"] == 1
