"""`build_optimizer` in VeOmni's trainer, with its sharding, clipper, scheduler and checkpointer."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from fused_optim import Muon, build_optimizer
from tests.frameworks.veomni_on_cpu import Model, make_trainer, parallel, text_of
from tests.support.checkpoints import shared_folder

LAYOUTS = {"fsdp": {}, "ep": {"ep": 2}, "ep+emb": {"ep": 2, "emb": 2}, "ep4+emb": {"ep": 4, "emb": 2}}
pytestmark = [pytest.mark.ranks, pytest.mark.parametrize("sizes", LAYOUTS.values(), ids=LAYOUTS)]

LR, MAX_NORM = 3e-3, 0.25
ADAMW = {
    "lr": LR,
    "weight_decay": 0.1,
    "no_decay_params": ["norm", "bias"],
    "max_grad_norm": MAX_NORM,
    "lr_decay_style": "cosine",
    "lr_warmup_ratio": 0.25,
    "lr_start": LR / 10,
}
MUON = ADAMW | {"type": "muon", "muon_lr": 2 * LR, "muon_weight_decay": 0.05, "muon_momentum": 0.9}


def _train(trainer, steps, clips_in_step=False):
    """In the order of its `train_step`. Returns the norms and the weights."""
    from veomni.distributed.clip_grad_norm import veomni_clip_grad_norm

    norms = []
    for step in steps:
        trainer.model(text_of(step)[dist.get_rank()]).backward()
        norm = None if clips_in_step else veomni_clip_grad_norm(trainer.model, MAX_NORM)
        trainer.optimizer.step()
        trainer.lr_scheduler.step()
        trainer.optimizer.zero_grad()
        norms.append(trainer.optimizer.grad_norm.item() if clips_in_step else norm)
    return norms, trainer.model.whole_weights()


def _assert_follows(run, expected):
    assert min(expected[0]) > MAX_NORM
    assert_close(run[0], expected[0], rtol=1e-5, atol=0)
    assert_close(run[1], expected[1], rtol=0, atol=LR / 1000)


@pytest.mark.parametrize("clips_in_step", [False, True], ids=["its clipper", "max_grad_norm"])
def test_adamw_follows_its_own(sizes, clips_in_step):
    builder = partial(build_optimizer, max_grad_norm=MAX_NORM) if clips_in_step else build_optimizer
    with parallel(sizes):
        its, ours = make_trainer(**ADAMW), make_trainer(builder, **ADAMW)
        if sizes:
            assert sorted(ours.optimizer.key_names) == sorted(its.optimizer.key_names)
        _assert_follows(_train(ours, range(5), clips_in_step), _train(its, range(5)))


def _unsharded_muon(steps):
    from veomni.optim import build_lr_scheduler

    model, groups, norms = Model(), [], []
    for name, param in model.named_parameters():
        if "proj" in name and param.ndim > 1:
            groups.append({"params": [param], "lr": 2 * LR, "weight_decay": 0.05})
        else:
            groups.append({"params": [param], "use_muon": False, "weight_decay": 0.1 * (param.ndim > 1)})
    optimizer = Muon(groups, lr=LR, momentum=0.9, matched_adamw_rms=0.2)
    schedule = build_lr_scheduler(optimizer, 8, **{k: v for k, v in MUON.items() if k.startswith("lr")})
    for step in steps:
        model(text_of(step)).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM).item())
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return norms, model.state_dict()


@pytest.mark.parametrize("whole_experts", [False, True], ids=["cut experts", "whole experts"])
def test_muon_follows_the_unsharded_run(sizes, whole_experts):
    with parallel(sizes):
        trainer = make_trainer(build_optimizer, **MUON, muon_expert_zero_comm=whole_experts)
        _assert_follows(_train(trainer, range(5)), _unsharded_muon(range(5)))


def _resumed_and_unbroken(sizes, first_builder, options, builder=build_optimizer):
    with parallel(sizes), shared_folder() as folder:
        from veomni.checkpoint.dcp_checkpointer import DistributedCheckpointer

        def state_of(trainer):
            extra = {"lr_scheduler": trainer.lr_scheduler.state_dict()}
            return {"model": trainer.model, "optimizer": trainer.optimizer, "extra_state": extra}

        unbroken, resumed = make_trainer(first_builder, **options), make_trainer(builder, **options)
        _train(unbroken, range(3))
        DistributedCheckpointer.save(folder, state_of(unbroken))
        loaded = DistributedCheckpointer.load(folder, state_of(resumed))
        resumed.lr_scheduler.load_state_dict(loaded["extra_state"]["lr_scheduler"])
        return _train(resumed, range(3, 6)), _train(unbroken, range(3, 6))


@pytest.mark.parametrize("options", [ADAMW, MUON], ids=["adamw", "muon"])
def test_a_resume_is_exact(sizes, options):
    assert_close(*_resumed_and_unbroken(sizes, build_optimizer, options), rtol=0, atol=0)


def test_a_run_of_its_adamw_goes_on_under_ours(sizes):
    _assert_follows(*_resumed_and_unbroken(sizes, None, ADAMW))


def test_state_for_rows_columns_and_matrices_resumes_exactly(sizes):
    builder = partial(build_optimizer, algorithm="normuon", hyperball=True, ema_decay=0.9)
    assert_close(*_resumed_and_unbroken(sizes, builder, MUON, builder), rtol=0, atol=0)
