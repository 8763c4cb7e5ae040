"""Trainer on two processes, over gloo. They see no GPU, or FSDP2 would shard onto it."""

import contextlib
import functools
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from fused_optim import AdamW, build_optimizer
from fused_optim.integrations.accelerate import use_in_accelerate
from fused_optim.integrations.trainer_norms import log_norms
from tests.support.hugging_face import (
    Branching,
    assert_follows,
    killed_and_resumed,
    llama,
    outcome,
    trainer_of,
)
from tests.support.ranks import Ranks, counting_collectives
from tests.support.tensors import assert_identical, take_steps

pytestmark = pytest.mark.e2e

MUON = {"optimizer_type": "muon"}


@pytest.fixture(scope="module")
def ranks():
    pool = Ranks(2)
    yield pool
    pool.stop()


@contextlib.contextmanager
def launched(fsdp=False):
    """As by `accelerate launch`. Accelerate offers FSDP only on GPUs, so for that it is told of some."""
    from accelerate import DistributedType, PartialState
    from accelerate.state import AcceleratorState

    def start(self, *args, run=PartialState.__init__, **kwargs):
        run(self, *args, **kwargs)
        if fsdp and self.distributed_type == DistributedType.MULTI_CPU:
            self.distributed_type = DistributedType.MULTI_GPU

    rank = str(dist.get_rank())
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    variables |= {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    with mock.patch.dict(os.environ, variables), mock.patch.object(PartialState, "__init__", start):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)


def with_unused_branches(folder):
    def run(options):
        trainer = trainer_of(
            Branching(), folder, options, ddp_find_unused_parameters=True, gradient_accumulation_steps=1
        )
        with counting_collectives() as counts:
            result = outcome(trainer)
        assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
        steps = [int(trainer.optimizer.state[branch.weight]["step"]) for branch in trainer.model.branches]
        assert 0 < min(steps) <= max(steps) < 8  # each branch was used in some steps, and not in others
        return result, counts.total()

    with launched():
        assert_follows(run({})[0], run(None)[0])
        (split, more), (alone, fewer) = run(MUON), run(MUON | {"process_group": None})
        assert_follows(split, alone)
        assert more > fewer
    return split


@pytest.mark.thorough
def test_ddp_with_a_branch_that_comes_and_goes(ranks, tmp_path):
    first, second = ranks.run(with_unused_branches, folder=tmp_path)
    assert_identical(first, second)


def resumed_under_ddp(folder, options):
    def build(name="killed"):
        return trainer_of(llama().bfloat16(), folder / name, options | {"master_weights": "remainder"})

    with launched():
        assert_identical(killed_and_resumed(build), outcome(build("unbroken")))


@pytest.mark.parametrize("options", [{}, MUON], ids=str)
def test_ddp_resumes_from_rank_0s_file(ranks, tmp_path, options):
    ranks.run(resumed_under_ddp, folder=tmp_path, options=options)


def under_fsdp2(folder, options, state_dict_type):
    def build(name="killed"):
        config = {"version": 2, "fsdp_version": 2, "state_dict_type": state_dict_type}
        return trainer_of(llama(), folder / name, options, fsdp=True, fsdp_config=config)

    with launched():
        replicated = outcome(trainer_of(llama(), folder / "ddp", options or None))
    with launched(fsdp=True):
        trainer = build("unbroken")
        unbroken = outcome(trainer)
        assert all(hasattr(param, "placements") for param in trainer.optimizer.state)
        assert_identical(killed_and_resumed(build), unbroken)
    torch.testing.assert_close(unbroken, replicated, rtol=1e-4, atol=1e-4 if options else 1e-6)


@pytest.mark.parametrize("state_dict_type", ["SHARDED_STATE_DICT", "FULL_STATE_DICT"])
@pytest.mark.parametrize("options", [{}, MUON], ids=str)
def test_fsdp2_follows_ddp_and_resumes(ranks, tmp_path, options, state_dict_type):
    ranks.run(under_fsdp2, folder=tmp_path, options=options, state_dict_type=state_dict_type)


def with_zero_1(folder):
    from accelerate import Accelerator

    def build(model):
        return AdamW(model.parameters(), process_group=dist.group.WORLD, use_distributed_optimizer=True)

    with launched():
        trainer = trainer_of(model := llama(), folder)
        trainer.optimizer = build(model)
        with pytest.raises(RuntimeError, match="save only rank 0's"):
            trainer.train()
    with launched():
        accelerator, model = Accelerator(cpu=True), llama()
        with pytest.raises(RuntimeError, match="save only rank 0's"):
            accelerator.prepare(build(model))
        accelerator.prepare(optimizer := build(model), device_placement=[False])
        take_steps(optimizer, [0])
        with pytest.raises(RuntimeError, match="consolidate_state_dict"):
            accelerator.save_state(folder)
        optimizer.consolidate_state_dict()
        accelerator.save_state(folder)
        accelerator.wait_for_everyone()
        take_steps(oracle := torch.optim.AdamW(llama().parameters()), [0])
        saved = torch.load(folder / "optimizer.bin")
        torch.testing.assert_close(saved["state"], oracle.state_dict()["state"])


def test_zero_1_is_saved_whole_or_raises(ranks, tmp_path):
    ranks.run(with_zero_1, folder=tmp_path)


def in_accelerate(folder):
    from accelerate import Accelerator

    def run(steps, is_split=True):
        matrices = 0  # in the last step

        def orthogonalize(update):
            nonlocal matrices
            matrices += update.shape[:-2].numel()
            return update / update.norm(dim=(-2, -1), keepdim=True)

        accelerator, model, options = (
            Accelerator(cpu=True),
            llama(),
            MUON | {"orthogonalize_fn": orthogonalize},
        )
        build = functools.partial(use_in_accelerate, accelerator) if is_split else build_optimizer
        model, optimizer = accelerator.prepare(model, build(model, lr=0.01, max_grad_norm=0.5, **options))
        if steps.start:
            accelerator.load_state(folder, map_location="cpu")
        for step in steps:
            seed = torch.Generator().manual_seed(2 * step + dist.get_rank())
            tokens = torch.randint(32, (2, 12), generator=seed)
            accelerator.backward(model(tokens, labels=tokens).loss)
            matrices = 0
            optimizer.step()
            optimizer.zero_grad()
        accelerator.save_state(folder)
        accelerator.wait_for_everyone()
        return model.state_dict(), matrices

    with launched():
        (split, share), (alone, whole) = run(range(4)), run(range(4), is_split=False)
        assert 0 < share < whole == 14
        assert_follows(split, alone)
        run(range(2))
        assert_identical(run(range(2, 4))[0], split)
    return share


def test_use_in_accelerate_splits_muons_work_and_resumes(ranks, tmp_path):
    assert sum(ranks.run(in_accelerate, folder=tmp_path)) == 14


def out_of_fsdp2(folder, state_dict_type):
    def build(options, name="", **arguments):
        config = {"version": 2, "fsdp_version": 2, "state_dict_type": state_dict_type}
        model = llama()
        for param in model.parameters():
            param.requires_grad_(param.ndim > 1)  # as under LoRA, one of the Trainer's groups is empty
        return trainer_of(model, folder / name, options, fsdp=True, fsdp_config=config, **arguments)

    halfway = {"resume_from_checkpoint": str(folder / "checkpoint-4")}
    with launched(fsdp=True):
        log_norms(trainer := build({}), "lm_head", "weight_norm")
        ours = outcome(trainer)
        logged = trainer.state.log_history[-2]["weight_norm/lm_head.weight"]
        assert logged == pytest.approx(ours["lm_head.weight"].norm().item())
        assert_identical(outcome(build({}, "again"), **halfway), ours)
        assert_follows(outcome(build(None, "torch"), **halfway), ours)
        with pytest.warns(UserWarning, match="saved under another algorithm"):
            slower = outcome(build(MUON | {"keep_options": True}, "muon", learning_rate=0.005), **halfway)
    torch.testing.assert_close(slower["learning_rate"][4:], ours["learning_rate"][4:] / 2)


@pytest.mark.thorough
@pytest.mark.parametrize("state_dict_type", ["SHARDED_STATE_DICT", "FULL_STATE_DICT"])
def test_fsdp2_logs_norms_and_goes_on_under_torchs_adamw_or_muon(ranks, tmp_path, state_dict_type):
    ranks.run(out_of_fsdp2, folder=tmp_path, state_dict_type=state_dict_type)
