"""DeepSpeed's ZeRO, which gives the optimizer flat partitions in the place of its parameters."""

import contextlib
import functools
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from fused_optim import AdamW, Muon, build_optimizer
from fused_optim.integrations.accelerate import use_in_accelerate
from tests.support.checkpoints import shared_folder

RANKS = 2
pytestmark = pytest.mark.ranks
STAGES = pytest.mark.parametrize("stage", [1, 2, 3])

LR = 3e-3


@functools.cache
def _deepspeed():
    rank = str(dist.get_rank())
    os.environ.update(DS_ACCELERATOR="cpu", RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=str(RANKS))
    import deepspeed

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # or it compiles for a minute
    return deepspeed


def _engine(stage, make_optimizer):
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(16, 16), nn.GELU()) for _ in range(3))
    model = nn.Sequential(nn.Embedding(32, 16), *blocks, nn.Linear(16, 32))
    config = {
        "train_micro_batch_size_per_gpu": 16,
        "gradient_clipping": 0.1,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 4096, "allgather_bucket_size": 4096},
        "zero_allow_untested_optimizer": True,
    }
    return _deepspeed().initialize(model=model, optimizer=make_optimizer(model), config=config)[0]


def _train(engine, steps):
    from deepspeed.utils import safe_get_full_fp32_param

    for step in steps:
        text = torch.randint(32, (RANKS, 17), generator=torch.Generator().manual_seed(step))[dist.get_rank()]
        engine.backward(nn.functional.cross_entropy(engine(text[:-1]), text[1:]))
        engine.step()
    return [safe_get_full_fp32_param(param).clone() for param in engine.parameters()]


def _torchs(model):
    return torch.optim.AdamW(model.parameters(), lr=LR, betas=(0.9, 0.95))


def _ours(model):
    return AdamW(model.parameters(), lr=LR, betas=(0.9, 0.95))


@STAGES
@pytest.mark.parametrize("make", [_ours, functools.partial(build_optimizer, lr=LR)], ids=["AdamW", "built"])
def test_adamw_follows_torchs(stage, make):
    engine = _engine(stage, make)
    start, weights = _train(engine, ()), _train(engine, range(5))
    expected = _train(_engine(stage, _torchs), range(5))
    assert (weights[0] - start[0]).abs().max() > LR
    assert_close(weights, expected, rtol=0, atol=LR / 1000)


@STAGES
def test_a_resume_is_exact(stage):
    unbroken, resumed = _engine(stage, _ours), _engine(stage, _ours)
    _train(unbroken, range(3))
    with shared_folder() as folder:
        unbroken.save_checkpoint(folder)
        resumed.load_checkpoint(folder)
    assert_close(_train(resumed, range(3, 6)), _train(unbroken, range(3, 6)), rtol=0, atol=0)


def _clipping(model):
    return AdamW(model.parameters(), max_grad_norm=1.0)


@STAGES
@pytest.mark.parametrize("make", [Muon, _clipping], ids=["Muon", "max_grad_norm"])
def test_what_needs_whole_tensors_is_refused(stage, make):
    with pytest.raises((ValueError, RuntimeError), match="ZeRO"):
        _train(_engine(stage, make), range(1))


@contextlib.contextmanager
def _launched():
    """As by torchrun. Accelerate takes up DeepSpeed only if it is not told to stay on the CPU."""
    from accelerate.state import AcceleratorState

    _deepspeed()
    variables = {"MASTER_ADDR": "127.0.0.1", "LOCAL_WORLD_SIZE": str(RANKS), "OMP_NUM_THREADS": "1"}
    with mock.patch.dict(os.environ, variables), shared_folder() as folder:
        try:
            yield Path(folder)
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)


def _trainer(folder, stage, options, more=None, **arguments):
    from tests.support.hugging_face import llama, trainer_of

    sizes = {"reduce_bucket_size": 4096, "allgather_bucket_size": 4096}
    config = dict.fromkeys(
        ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"
    )
    config |= {"zero_optimization": {"stage": stage, **sizes}} | (more or {})
    return trainer_of(llama(), folder, options, deepspeed=config, use_cpu=False, **arguments)


def _outcome(trainer, **keywords):
    from deepspeed.utils import safe_get_full_fp32_param

    trainer.train(**keywords)
    assert trainer.model_wrapped.zero_optimization()
    logs = [[entry[key] for key in ("loss", "grad_norm")] for entry in trainer.state.log_history[:-1]]
    return torch.tensor(logs), [safe_get_full_fp32_param(p).clone() for p in trainer.model.parameters()]


@STAGES
def test_in_a_trainer_adamw_follows_torchs_and_each_resumes_the_other(stage):
    with _launched() as folder:
        theirs = _outcome(_trainer(folder / "torch", stage, None))
        assert (theirs[0][:, 1] > 0.5).all()  # so clipping acts
        trainer = _trainer(folder / "ours", stage, {})
        ours = _outcome(trainer)
        assert type(trainer.model_wrapped.optimizer.optimizer) is AdamW
        assert_close(ours, theirs, rtol=1e-5, atol=1e-6)
        for options, source, tolerance in (({}, "ours", 0), ({}, "torch", 1), (None, "ours", 1)):
            checkpoint = str(folder / source / "checkpoint-4")
            resumed = _outcome(
                _trainer(folder / "resumed", stage, options), resume_from_checkpoint=checkpoint
            )
            assert_close(resumed, ours, rtol=1e-5 * tolerance, atol=1e-6 * tolerance)


def _from_pretrained_under_zero_3(folder, options):
    """`from_pretrained` then partitions each weight as it is made, which leaves it without a shape."""
    from tests.support.hugging_face import llama

    llama().save_pretrained(folder / "model")
    dist.barrier()
    trainer = _trainer(folder, 3, options)
    trainer.model = trainer.model_wrapped = type(trainer.model).from_pretrained(folder / "model")
    assert trainer.model.lm_head.weight.shape == (0,)
    return trainer


def test_in_a_trainer_weights_that_are_partitioned_from_the_start_decay_as_under_torchs():
    with _launched() as folder:
        theirs = _outcome(_from_pretrained_under_zero_3(folder / "torch", None))
        ours = _outcome(_from_pretrained_under_zero_3(folder / "ours", {}))
        assert_close(ours, theirs, rtol=1e-5, atol=1e-6)


@STAGES
def test_in_a_trainer_8_bit_state_resumes_exactly(stage):
    with _launched() as folder:
        unbroken = _outcome(trainer := _trainer(folder, stage, {}, optim="adamw_8bit"))
        state = trainer.model_wrapped.optimizer.optimizer.state
        assert {entry["exp_avg"].element_size() for entry in state.values()} == {1}
        again = _trainer(folder / "resumed", stage, {}, optim="adamw_8bit")
        resumed = _outcome(again, resume_from_checkpoint=str(folder / "checkpoint-4"))
        assert_close(resumed, unbroken, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "config", "message"),
    [
        ({"optimizer_type": "muon"}, {}, "Muon needs whole matrices"),
        ({"keep_options": True}, {}, "keep_options cannot be used"),
        ({"decay_vectors": "false"}, {"zero_optimization": {"stage": 3}}, "hides their shapes"),
        ({}, {"optimizer": {"type": "AdamW"}}, "would replace fused_optim's optimizer"),
        ({}, {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}, "zero_force_ds"),
    ],
)
def test_what_a_trainer_cannot_do_under_deepspeed_raises_at_once(options, config, message):
    with _launched() as folder, pytest.raises(ValueError, match=message):
        _trainer(folder, 2, options, config)


def test_use_in_accelerate_leaves_clipping_to_deepspeed():
    with _launched() as folder:
        trainer = _trainer(folder, 2, None)
        with pytest.raises(ValueError, match="gradient_clipping"):
            use_in_accelerate(trainer.accelerator, trainer.model, max_grad_norm=1)
