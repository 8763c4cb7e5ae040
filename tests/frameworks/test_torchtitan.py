"""`FusedOptim` in torchtitan's own training engine."""

import dataclasses
import math
import re
from collections import OrderedDict

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

from fused_optim import Muon
from tests.frameworks.torchtitan_on_cpu import forward_backward, make_engine, set_up
from tests.support.checkpoints import shared_folder
from tests.support.ranks import warning_of_a_nan

pytestmark = pytest.mark.ranks

EP = {"expert_parallel": 2}
LAYOUTS = pytest.mark.parametrize(
    "layout",
    [EP, EP | {"tensor_parallel": 2}, EP | {"data_parallel_replicate": 2}],
    ids=["fsdp+ep", "fsdp+tp+ep", "hsdp+ep"],
)
MUON = {"optimizer_type": "muon"}
LR, MAX_NORM = 3e-3, 0.25


def _config(options=None, **of_adamw):
    """torchtitan's own, or with `options`, ours."""
    set_up()
    from torchtitan.components.optim import AdamW, LRSchedulersContainer, Optim, OptimizersContainer

    from fused_optim.integrations.torchtitan import FusedOptim

    patterns = [
        AdamW.Config(pattern="norm", lr=2 * LR, betas=(0.8, 0.9), eps=1e-6, weight_decay=0.0, **of_adamw),
        AdamW.Config(pattern=".*", lr=LR, **of_adamw),
    ]
    shared = {
        "optimizer": OptimizersContainer.Config(optimizers=patterns),
        "lr_scheduler": LRSchedulersContainer.Config(warmup_steps=2),
        "max_norm": MAX_NORM,
    }
    return Optim.Config(**shared) if options is None else FusedOptim.Config(**shared, options=options)


def _train(engine, steps):
    norms = []
    for _ in range(steps):
        forward_backward(engine)
        norms.append(engine.optim_step())
    return torch.stack(norms)


def _weights(engine):
    return {name: p.detach().full_tensor().clone() for name, p in engine.model_parts[0].named_parameters()}


def _assert_follows(weights, expected):
    assert_close(weights, expected, rtol=0, atol=LR / 1000)


@LAYOUTS
def test_adamw_follows_its_own(layout):
    with shared_folder() as folder:
        its, ours = (make_engine(_config(options), folder, **layout) for options in (None, {}))
        expected = _train(its, 5)
        assert expected.min() > MAX_NORM
        assert_close(_train(ours, 5), expected, rtol=1e-5, atol=0)
        _assert_follows(_weights(ours), _weights(its))


@LAYOUTS
def test_muon_follows_the_unsharded_run_on_each_matrix(layout):
    with shared_folder() as folder:
        engine = make_engine(_config(MUON), folder, **layout)
        whole = _weights(engine)
        assert whole["layers.0.feed_forward.routed_experts.w13.weight"].shape == (4, 2, 24, 32)

        def parts(name, tensor):
            is_hidden = re.search(r"\.(wqkv|wo|w13|w2)\.", name)
            return list(tensor.view(-1, *tensor.shape[-2:])) if is_hidden else [tensor]

        views = {name: parts(name, weight) for name, weight in whole.items()}
        of_norms = {"lr": 2 * LR, "betas": (0.8, 0.9), "eps": 1e-6, "weight_decay": 0.0}
        groups = [
            {"params": some, "use_muon": some[0] is not whole[name]} | (of_norms if "norm" in name else {})
            for name, some in views.items()
        ]
        plain = Muon(groups, lr=LR, weight_decay=0.1, matched_adamw_rms=0.2)
        schedule = _config().lr_scheduler.build(optimizers=[plain], training_steps=8)
        for _ in range(4):
            forward_backward(engine)
            for name, param in engine.model_parts[0].named_parameters():
                for view, grad in zip(views[name], parts(name, param.grad.full_tensor().clone())):
                    view.grad = grad
            norm = torch.nn.utils.clip_grad_norm_([v for some in views.values() for v in some], MAX_NORM)
            plain.step()
            schedule.step()
            assert_close(engine.optim_step(), norm, rtol=1e-5, atol=0)
        _assert_follows(_weights(engine), whole)


def _unbroken_and_resumed(first, second):
    with shared_folder() as folder:
        unbroken = make_engine(first, folder, **EP)
        _train(unbroken, 3)
        assert unbroken.save_checkpoint()
        resumed = make_engine(second, folder, **EP)
        assert resumed.load_checkpoint()
        return [(_train(engine, 3), _weights(engine)) for engine in (unbroken, resumed)]


@pytest.mark.parametrize(
    ("options", "moment_dtype"),
    [({}, "parameter"), (MUON, "parameter"), ({}, "bfloat16"), (MUON | {"state_dtype": "int8"}, "parameter")],
    ids=["adamw", "muon", "bfloat16", "int8"],
)
def test_a_resume_is_exact(options, moment_dtype):
    config = _config(options, moment_dtype=moment_dtype)
    assert_close(*_unbroken_and_resumed(config, config), rtol=0, atol=0)


def test_a_run_of_its_adamw_goes_on_under_ours():
    (its_norms, its), (norms, ours) = _unbroken_and_resumed(_config(), _config({}))
    assert_close(norms, its_norms, rtol=1e-5, atol=0)
    _assert_follows(ours, its)


def test_moment_dtype_and_rules_reach_the_optimizer():
    config = _config({"rules": [{"pattern": "q_norm", "weight_decay": 0.5}]}, moment_dtype="bfloat16")
    with shared_folder() as folder:
        engine = make_engine(config, folder, **EP)
        _train(engine, 1)
    saved = engine.optim.optimizers.state_dict()
    assert {value.dtype for key, value in saved.items() if key.endswith("exp_avg")} == {torch.bfloat16}
    group = "param_groups.layers.0.attention.q_norm.weight"
    assert (saved[f"{group}.weight_decay"], saved[f"{group}.initial_lr"]) == (0.5, 2 * LR)


@pytest.mark.parametrize("spoilt", ["loss", "gradient"])
def test_a_nan_on_one_rank_stops_all_with_no_weight_changed(spoilt):
    with shared_folder() as folder:
        engine = make_engine(_config(MUON), folder, **EP)
        _train(engine, 1)
        before = _weights(engine)
        forward_backward(engine)
        if dist.get_rank() == 1:
            expert = engine.model_parts[0].get_parameter("layers.1.feed_forward.routed_experts.w2.weight")
            (engine.loss if spoilt == "loss" else expert.grad.to_local()).fill_(math.nan)
        culprit = "A gradient or an update"
        if dist.get_rank() == 1:
            culprit = "The gradient of layers.1.feed_forward.routed_experts.w2.weight"
        warning = warning_of_a_nan(culprit if spoilt == "gradient" else None)
        with warning, pytest.raises(RuntimeError, match="not finite"):
            engine.optim_step()
        assert_close(_weights(engine), before, rtol=0, atol=0)


def test_two_stages_clip_by_one_norm():
    """Its pipeline schedules need a newer torch, so the gradients are made up."""
    configs = _config(), _config({})
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.distributed import ParallelismContext
    from torchtitan.distributed.utils import DistributedTopology

    with shared_folder() as folder:
        degrees = ParallelismConfig(pipeline_parallel_degree=2)
        context = ParallelismContext.from_config(degrees, DistributedTopology(4), dump_folder=folder)
    stage, results = context.get_mesh("pp").get_local_rank(), []
    for config in configs:
        torch.manual_seed(stage)
        parts = [
            nn.Sequential(OrderedDict({f"in{n}": nn.Linear(8, 8), f"norm{n}": nn.RMSNorm(8)}))
            for n in (stage, stage + 2)
        ]
        for part in parts:
            fully_shard(part, mesh=context.get_mesh("dp"))
        optim = config.build(
            model_parts=parts, parallelism_context=context, training_steps=8, pp_has_last_stage=stage == 1
        )
        for param in optim.parameters:
            param.grad = param.detach().sin()
        norm = optim.step(torch.ones(()), current_step=1)
        results.append((norm, [param.full_tensor() for param in optim.parameters]))
    assert_close(*results)


def test_what_it_cannot_honour_is_refused_with_what_to_write():
    good = _config({})
    from torchtitan.components import optim as its

    class OwnClipper(its.GradientClipper):
        @dataclasses.dataclass(kw_only=True, slots=True)
        class Config(its.GradientClipper.Config):
            pass

    def listing(*configs):
        return {"optimizer": its.OptimizersContainer.Config(optimizers=list(configs))}

    muon = its.DistMuon.Config(pattern="weight", compute_sharding_by_fqn={}, bucket_configs=[])
    rest, halved = its.AdamW.Config(pattern=".*"), its.AdamW.Config(pattern=".", moment_dtype="bfloat16")
    for change, advice in [
        (listing(its.Adam.Config(pattern=".*")), "Write AdamW.Config"),
        (listing(muon, rest), '"optimizer_type": "muon"'),
        (listing(), "optimizers=[AdamW.Config("),
        (listing(its.AdamW.Config(pattern="weight")), "No pattern matches bias"),
        (listing(halved, rest), "the same moment_dtype"),
        (listing(halved) | {"options": {"state_dtype": "int8"}}, "Leave one out"),
        ({"gradient_clipper": OwnClipper.Config()}, "Leave gradient_clipper out"),
        ({"max_norm": 0}, "max_norm=math.inf"),
        ({"options": {"lr": 1e-3}}, "AdamW.Config(lr=...)"),
        ({"options": {"max_grad_norm": 1.0}}, "max_norm=..."),
        ({"options": {"skip_nonfinite": False}}, "Leave it out"),
    ]:
        with pytest.raises(ValueError, match=re.escape(advice)):
            dataclasses.replace(good, **change).build(
                model_parts=[nn.Linear(2, 2)],
                parallelism_context=None,
                training_steps=8,
                pp_has_last_stage=True,
            )
