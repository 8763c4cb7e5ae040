"""The contracts of other libraries that need none of them installed. tests/frameworks has the real ones."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import fused_optim
from fused_optim import AdamW, Muon, OptimizerConfig, build_optimizer, get_megatron_optimizer
from tests.support.models import Moe, mlp, train
from tests.support.tensors import assert_identical, through_a_file

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Wrapper(torch.Tensor):
    FACTOR = 1

    def __new__(cls, held):
        return torch.Tensor._make_wrapper_subclass(
            cls, held.shape, held.stride(), dtype=held.dtype, device=held.device
        )

    def __init__(self, held):
        self.held = held

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func is torch.ops.aten.detach.default:
            return cls(args[0].held)
        return func(*tree_map_only(cls, lambda one: one.held * cls.FACTOR, args), **kwargs or {})


class Doubling(Wrapper):
    FACTOR = 2


def test_a_wrapper_subclass_steps_as_the_tensor_in_it(kind, target):
    def run(wrap):
        values = torch.arange(12.0).view(3, 4).sin().to(target.device, torch.bfloat16)
        optimizer = kind(
            [param := nn.Parameter(wrap(values))], backend=target.backend, master_weights="remainder"
        )
        for _ in range(2):
            param.grad = values.cos()
            optimizer.step()
            optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
        assert {type(value) for value in optimizer.state[param].values()} == {torch.Tensor}
        return values, optimizer.state[param]

    assert_identical(run(Wrapper), run(lambda values: values))


def test_a_subclass_that_changes_the_values_is_refused():
    (param := nn.Parameter(Doubling(torch.ones(2)))).grad = torch.ones(2)
    with pytest.raises(RuntimeError, match="w: the parameter is a Doubling, whose values differ from those"):
        AdamW([("w", param)]).step()


@pytest.mark.parametrize(
    ("option", "advice"),
    [
        ({"algorithm": "dion"}, "Muon's algorithms are muon, normuon"),
        ({"num_heads": 2}, "per_head"),
        ({"split_sizes": (1, 3)}, "split"),
        ({"mu": 0.9}, "momentum"),
        ({"momentun": 0.9}, "Did you mean 'momentum'"),
    ],
)
def test_a_group_key_that_is_not_read_warns(option, advice):
    with pytest.warns(UserWarning, match=f"is ignored.*{advice}"):
        Muon([{"params": [torch.ones(4, 4)], **option}])
    Muon([{"params": [torch.ones(4, 4)], "algorithm": "muon", "name": "body", "max_lr": 1, "lr_mult": 1}])


def test_a_stack_of_four_dimensions_is_routed_and_by_hand_it_warns():
    experts = nn.Module()
    experts.weight, experts.out_features, experts.in_features = nn.Parameter(torch.ones(3, 2, 12, 8)), 12, 8
    model = nn.Sequential(nn.Embedding(4, 8), nn.ModuleDict({"w13": experts}))
    (group,) = [group for group in Muon(model).param_groups if group["use_muon"]]
    assert (group["param_names"], group["batch_dims"]) == (["1.w13.weight"], 2)
    with pytest.warns(UserWarning, match="is treated as a convolution. Give its group batch_dims=2"):
        Muon([experts.weight])
    Muon([nn.Conv2d(3, 8, 16).weight])


def test_deepspeeds_flat_partitions_are_refused_by_name():
    engine = {"__name__": "deepspeed.runtime.zero.stage_1_and_2"}
    for optimizer in (Muon([torch.ones(2, 2)]), AdamW([torch.ones(2, 2)], max_grad_norm=1)):
        optimizer.param_groups[0]["params"] = [flat := torch.ones(2)]
        flat.grad = torch.ones(2)
        with pytest.raises(ValueError, match="DeepSpeed's ZeRO has flattened it"):
            exec("optimizer.step()", engine | {"optimizer": optimizer})


def test_veomnis_trainer_gets_its_children_and_its_muon_options():
    config = SimpleNamespace(
        lr=1, muon_lr=None, muon_momentum=0.5, muon_adjust_lr_fn="original", muon_ns_implementation="gram"
    )
    optimizer = build_optimizer(
        model := Moe(), 0.01, weight_decay=0.1, optimizer_type="muon", optimizer_config=config
    )
    assert optimizer._is_multi_optimizer
    assert optimizer.key_names == ["muon", "adamw"]
    muon, adamw = (child.param_groups[0] for child in optimizer.optimizers_dict.values())
    assert (muon["lr"], muon["weight_decay"], muon["momentum"], muon["adjust_lr_fn"]) == (
        0.25,
        0,
        0.5,
        "original",
    )
    assert (adamw["lr"], adamw["weight_decay"]) == (0.01, 0.1)
    train(model, optimizer, [0])
    optimizer.load_state_dict(saved := optimizer._sparse_state_dict())
    with pytest.warns(UserWarning, match=r"no state for out\.weight"):
        optimizer.load_state_dict(saved | {k: 0 * v for k, v in saved.items() if k.startswith("state.out.")})
    assert type(build_optimizer(Moe(), optimizer_config=config)) is AdamW
    with pytest.raises(ValueError, match="muon_head_group_size is not supported"):
        build_optimizer(Moe(), optimizer_type="muon", muon_kwargs={"head_group_size": 1})


@pytest.mark.parametrize(
    ("foreign", "ours"),
    [
        (
            {
                "optimizer": "AdamW",
                "optimizer_impl": "torch.optim",
                "lr": "1e-2",
                "min_lr_ratio": 0.5,
                "num_cycles": 3,
            },
            {"optimizer": "adamw", "lr": 0.01, "min_lr": 0.005, "decay_vectors": True},
        ),
        (
            {"lr_scheduler_type": "cosine", "lr_min": 1e-4, "lr_start": 1e-5, "lr_decay_ratio": 1.0},
            {"lr_decay_style": "cosine", "min_lr": 1e-4, "lr_warmup_init": 1e-5, "decay_vectors": True},
        ),
        (
            {
                "adam_beta2": 0.9,
                "adam_eps": 1e-6,
                "decoupled_weight_decay": True,
                "store_param_remainders": True,
            }
            | {"fp16": True, "params_dtype": torch.float32, "muon_scale_mode": "any", "pin_cpu_grads": True},
            {"betas": (0.9, 0.9), "eps": 1e-6, "fp16": True},
        ),
    ],
)
def test_other_libraries_keys_are_translated(foreign, ours):
    assert OptimizerConfig.from_dict(foreign) == OptimizerConfig(**ours)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"optimizer_cpu_offload": "true"}, "optimizer_cpu_offload='true' is not implemented"),
        ({"override_optimizer_config": {"decoupled_lr": 1}}, "decoupled_lr=1 is not implemented"),
        ({"lr_scheduler_type": "cosine", "num_cycles": 1}, "Leave it at 0.5"),
        (
            {"optimizer_impl": "torch.optim", "optimizer": "Adam"},
            "is not an optimizer that fused_optim provides",
        ),
        ({"exp_avg_dtype": "bf16"}, "needs use_precision_aware_optimizer"),
        ({"exp_avg_dtype": "bf16", "exp_avg_sq_dtype": "fp32"}, "both moments are kept in one dtype"),
        ({"optimizer": "muon", "muon_scale_mode": "shape_scaling", "muon_extra_scale_factor": 2}, "only for"),
        ({"lr_min": 0, "min_lr": 1e-4}, "lr_min=0 contradicts min_lr"),
    ],
)
def test_a_key_that_would_change_something_is_refused(given, message):
    with pytest.raises(ValueError, match=message):
        OptimizerConfig.from_dict(given)


@pytest.mark.parametrize(("name", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16)])
def test_the_moments_are_as_exp_avg_dtype_says(name, dtype):
    config = OptimizerConfig(fp16=True, use_precision_aware_optimizer=True, exp_avg_dtype=name)
    assert config.build_optimizer(mlp().half()).state_dtype == dtype


def test_megatrons_loop_scales_skips_and_reloads():
    config = OptimizerConfig(fp16=True, hysteresis=1, min_lr=1e-4, rules=[{"pattern": "^0", "lr_scale": 2}])
    optimizer = get_megatron_optimizer(config, [model := mlp().half()])
    scaled = next(group for group in optimizer.param_groups if "0.weight" in group["param_names"])
    assert (scaled["max_lr"], scaled["min_lr"], scaled["default_config"]) == (2e-3, 2e-4, False)
    results = []
    for value in (torch.inf, 1.0):
        for param in model.parameters():
            param.main_grad = optimizer.scale_loss(torch.full(param.shape, value))
        results.append(optimizer.step())
    count = sum(param.numel() for param in model.parameters())
    assert results == [(False, None, None), (True, pytest.approx(count**0.5), None)]
    assert optimizer.get_loss_scale().item() == 2**14
    weight = model[0].weight
    assert not torch.equal(optimizer.state[weight]["master_param"], weight.float())
    optimizer.reload_model_params()
    assert torch.equal(optimizer.state[weight]["master_param"], weight.float())
    (fresh := get_megatron_optimizer(config, [mlp().half()])).load_state_dict(optimizer.state_dict())
    assert_identical(fresh.state_dict()["optimizer"]["state"], optimizer.state_dict()["optimizer"]["state"])
    assert fresh.get_loss_scale().item() == 2**14


def test_megatrons_muon_keys_count_under_the_optimizer_that_is_built():
    keys = {"muon_momentum": 0.8, "muon_coefficient_type": "quintic", "muon_num_ns_steps": 6}
    config, model = OptimizerConfig.from_dict(keys), nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))
    config.optimizer = "muon"
    defaults = config.build_optimizer(model).defaults
    assert (defaults["momentum"], defaults["matched_adamw_rms"]) == (0.8, 1)
    assert defaults["ns_coefficients"][5] == defaults["ns_coefficients"][0]
    config.optimizer = "adam"
    assert "momentum" not in config.build_optimizer(model).defaults
    with pytest.warns(UserWarning, match="Only from_dict reads"):
        config.grad_clip = 0.1


def test_a_tied_weights_copies_round_alike_wherever_they_stand():
    def stepped(others):
        tied = nn.Parameter(torch.ones(8, 8, dtype=torch.bfloat16))
        tied.shared_embedding, tied.grad = True, torch.ones_like(tied)
        fused_optim.AdamW([*others, tied], master_weights="stochastic").step()
        return tied

    assert torch.equal(stepped([]), stepped([nn.Parameter(torch.ones(1))]))
