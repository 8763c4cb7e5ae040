import functools
import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from omegaconf import OmegaConf

import fused_optim
from fused_optim import OptimizerConfig
from tests.frameworks import megatron_on_cpu
from tests.frameworks.on_cpu import stand_in_for
from tests.support.checkpoints import shared_folder
from tests.support.hugging_face import llama
from tests.support.layouts import full, mesh
from tests.support.models import Moe, by_name

pytestmark = pytest.mark.ranks

RANKS = 2


@functools.cache
def set_up():
    import peft  # noqa: F401  # it and transformers must see which packages are really there
    import transformers.generation.utils  # noqa: F401

    os.environ["VERL_USE_EXTERNAL_PLUGINS"] = "none"
    megatron_on_cpu.set_up()
    stand_in_for("ray", "pandas", "pyarrow", "datasets", "dill", "transfer_queue", "wandb")
    import verl

    return Path(verl.__file__).parent


def shipped(name, **changes):
    return OmegaConf.merge(OmegaConf.load(set_up() / f"trainer/config/optim/{name}.yaml"), changes)


def as_dataclass(config):
    from verl.utils.config import omega_conf_to_dataclass

    return omega_conf_to_dataclass(config)


def lrs(optimizer, scheduler):
    return [(optimizer.param_groups[0]["lr"], optimizer.step(), scheduler.step())[0] for _ in range(10)]


@pytest.mark.parametrize(
    ("name", "style"), [("megatron", "constant"), ("fsdp", "constant"), ("veomni", "cosine")]
)
def test_its_default_configs_are_taken_as_shipped(name, style):
    for given in (shipped(name), as_dataclass(shipped(name))):
        config = OptimizerConfig.from_dict(given)
        assert (config.lr, config.betas, config.lr_decay_style) == (1e-3, (0.9, 0.999), style)
        assert config.decay_vectors == (name != "megatron")


def test_an_fsdp_config_gives_its_engines_schedule():
    given = shipped(
        "fsdp", lr_scheduler_type="cosine", min_lr_ratio=0.1, lr_warmup_steps=2, total_training_steps=9
    )
    engine, config = fsdp_engine(given, "fsdp2"), OptimizerConfig.from_dict(given)
    optimizer = config.build_optimizer(model := Moe())
    for param in model.parameters():  # or the optimizer would warn that it trains nothing
        param.grad = torch.zeros_like(param)
    assert lrs(optimizer, config.build_scheduler(optimizer)) == pytest.approx(
        lrs(engine.optimizer, engine.lr_scheduler)
    )


def test_its_float16_config_has_float32_moments():
    given = shipped("megatron")
    from megatron.core.optimizer import OptimizerConfig as Megatrons
    from verl.utils.megatron import optimizer as theirs

    with mock.patch.object(Megatrons, "__post_init__"):  # which looks for Transformer Engine
        config = OptimizerConfig.from_dict(theirs.init_megatron_optim_config(as_dataclass(given), fp16=True))
    assert config.build_optimizer(Moe().half()).state_dtype == torch.float32
    assert config.build_loss_scaler().get_scale() == 32768


def fsdp_engine(config, strategy):
    set_up()
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
    from verl.workers.engine.fsdp.transformer_impl import FSDPEngine

    torch.manual_seed(0)
    engine, model = object.__new__(FSDPEngine), llama()
    if strategy == "fsdp":
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    elif strategy == "fsdp2":
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh(fsdp=-1))
    vars(engine).update(
        module=model, rank=dist.get_rank(), optimizer_config=as_dataclass(config), _qat_enabled=False
    )
    engine.optimizer = engine._build_optimizer(model)
    engine.lr_scheduler = engine._build_lr_scheduler(engine.optimizer)
    return engine


def train_fsdp(engine, steps):
    from verl.utils.fsdp_utils import load_fsdp_optimizer, offload_fsdp_optimizer

    norms = []
    for step in steps:
        tokens = torch.randint(32, (4, 6), generator=torch.Generator().manual_seed(step))
        engine.optimizer_zero_grad()
        engine.module(tokens, labels=tokens).loss.backward()
        load_fsdp_optimizer(engine.optimizer, "cpu")
        norms.append(engine.optimizer_step())
        engine.lr_scheduler_step()
        offload_fsdp_optimizer(engine.optimizer)
    return norms, [full(param).clone() for param in engine.module.parameters()]


SCHEDULED = {"lr": 0.01, "lr_scheduler_type": "cosine", "total_training_steps": 9}
ADAMW = SCHEDULED | {"override_optimizer_config": {"eps": 1e-4}}
OURS = {"optimizer_impl": "fused_optim"}
MUON = SCHEDULED | OURS | {"optimizer": "Muon", "override_optimizer_config": {"route": True}}


def assert_close(first, second):
    torch.testing.assert_close(first, second, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("strategy", ["fsdp", "fsdp2"])
def test_adamw_follows_torchs_in_the_fsdp_engine(strategy):
    runs = [
        train_fsdp(fsdp_engine(shipped("fsdp", **ADAMW, **own), strategy), range(3)) for own in (OURS, {})
    ]
    assert_close(*runs)


def test_muon_follows_the_unsharded_run_and_names_fsdp2_under_fsdp1():
    config = shipped("fsdp", **MUON)
    assert_close(*(train_fsdp(fsdp_engine(config, strategy), range(3)) for strategy in ("fsdp2", None)))
    with pytest.raises(ValueError, match="strategy: fsdp2"):
        fsdp_engine(config, "fsdp")


@pytest.mark.parametrize("options", [ADAMW | OURS, MUON], ids=["adamw", "muon"])
def test_the_fsdp_engines_checkpoint_resumes_exactly(options):
    first, second = (fsdp_engine(shipped("fsdp", **options), "fsdp2") for _ in range(2))
    from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

    def manager(engine):
        return FSDPCheckpointManager(engine.module, engine.optimizer, engine.lr_scheduler)

    train_fsdp(first, range(2))
    with shared_folder() as folder:
        manager(first).save_checkpoint(folder)
        manager(second).load_checkpoint(folder)
    torch.testing.assert_close(
        train_fsdp(second, range(2, 4)), train_fsdp(first, range(2, 4)), rtol=0, atol=0
    )


def megatron_engine(config, **layout):
    from verl.workers.engine.megatron.transformer_impl import MegatronEngine

    engine, chunk = object.__new__(MegatronEngine), megatron_on_cpu.gpt(scatters=True, **layout)
    chunk.config.finalize_model_grads_func = None  # verl sets it
    vars(engine).update(module=[chunk], optimizer_config=as_dataclass(config), param_dtype=torch.float32)
    engine.engine_config = SimpleNamespace(use_distributed_optimizer=True)
    engine.optimizer = engine._build_optimizer()
    engine.lr_scheduler = engine._build_lr_scheduler()
    return engine


def train_megatron(engine, steps):
    from verl.utils.megatron_utils import load_megatron_optimizer, offload_megatron_optimizer

    norms = []
    for step in steps:
        offload_megatron_optimizer(engine.optimizer)
        load_megatron_optimizer(engine.optimizer)
        engine.optimizer_zero_grad()
        megatron_on_cpu.backward(engine.module[0], step)
        norms.append((float(engine.optimizer_step()), engine.lr_scheduler_step()))
    return norms, megatron_on_cpu.gather(engine.module[0].module)


def with_ours():
    return mock.patch(
        "verl.utils.megatron.optimizer.get_megatron_optimizer_native", fused_optim.get_megatron_optimizer
    )


@pytest.mark.parametrize("tp", [1, 2])
def test_adamw_follows_megatrons_in_the_megatron_engine(tp):
    changes = {"lr_decay_style": "cosine", "override_optimizer_config": {"adam_eps": 1e-4}}
    config = shipped("megatron", lr=0.01, total_training_steps=9, **changes)
    theirs = train_megatron(megatron_engine(config, tp=tp), range(3))
    with with_ours():
        assert_close(train_megatron(megatron_engine(config, tp=tp), range(3)), theirs)


def test_muon_in_the_megatron_engine_is_the_same_under_either_layout():
    changes = {"optimizer": "muon", "muon_tp_mode": "duplicated", "muon_match_adamw_update_rms": True}
    config = shipped("megatron", lr=0.01, total_training_steps=9, **changes)
    with with_ours():
        runs = [train_megatron(engine := megatron_engine(config, tp=tp), range(3)) for tp in (1, 2)]
    assert_close(*runs)
    scales = by_name(engine.optimizer, "matched_adamw_rms")
    assert scales["decoder.layers.0.mlp.linear_fc1.weight"] == pytest.approx((0.1 / 1.9) ** 0.5)
