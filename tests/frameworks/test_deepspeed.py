"""DeepSpeed's ZeRO, which gives the optimizer flat partitions in the place of its parameters."""

import functools
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from fused_optim import AdamW, Muon, build_optimizer
from tests.support.checkpoints import shared_folder

RANKS = 2
pytestmark = [pytest.mark.ranks, pytest.mark.parametrize("stage", [1, 2, 3])]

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


@pytest.mark.parametrize("make", [_ours, functools.partial(build_optimizer, lr=LR)], ids=["AdamW", "built"])
def test_adamw_follows_torchs(stage, make):
    engine = _engine(stage, make)
    start, weights = _train(engine, ()), _train(engine, range(5))
    expected = _train(_engine(stage, _torchs), range(5))
    assert (weights[0] - start[0]).abs().max() > LR
    assert_close(weights, expected, rtol=0, atol=LR / 1000)


def test_a_resume_is_exact(stage):
    unbroken, resumed = _engine(stage, _ours), _engine(stage, _ours)
    _train(unbroken, range(3))
    with shared_folder() as folder:
        unbroken.save_checkpoint(folder)
        resumed.load_checkpoint(folder)
    assert_close(_train(resumed, range(3, 6)), _train(unbroken, range(3, 6)), rtol=0, atol=0)


def _clipping(model):
    return AdamW(model.parameters(), max_grad_norm=1.0)


@pytest.mark.parametrize("make", [Muon, _clipping], ids=["Muon", "max_grad_norm"])
def test_what_needs_whole_tensors_is_refused(stage, make):
    with pytest.raises((ValueError, RuntimeError), match="ZeRO"):
        _train(_engine(stage, make), range(1))
