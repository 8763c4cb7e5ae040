"""No save loses state: ZeRO-1 must be asked for, and its state can be made whole."""

import io

import pytest
import torch
import torch.distributed as dist

from fused_optim import OptimizerConfig
from tests.support.layouts import full, start
from tests.support.modes import BF16
from tests.support.tensors import assert_identical

pytestmark = pytest.mark.ranks


def from_rank(rank, state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    dist.broadcast_object_list(files := [file.getvalue()], rank)
    return torch.load(io.BytesIO(files[0]), weights_only=True)


def whole(optimizer):
    entries = optimizer.state_dict()["state"].items()
    return {
        index: {key: full(value).cpu().clone() for key, value in entry.items()} for index, entry in entries
    }


@pytest.mark.parametrize("name", ["adam", "muon"])
def test_rank_0s_file_of_a_default_config_is_a_checkpoint(name):
    run = start("ddp")
    first, second = (OptimizerConfig(optimizer=name).build_optimizer(run.model) for _ in range(2))
    run.train(first, range(2))
    second.load_state_dict(from_rank(0, first.state_dict()))
    assert_identical(whole(second), whole(first))
    asked = OptimizerConfig(optimizer=name, use_distributed_optimizer=True).build_optimizer(run.model)
    assert any(hasattr(value, "placements") for value in asked.state[run.model.module.head.weight].values())


def test_consolidating_gives_one_rank_a_whole_checkpoint_until_the_next_step():
    lean = {"master_weights": "remainder", "state_dtype": "int8"}
    for layout, rule, options, to in (
        ("zero1", "adamw", {}, 0),
        ("zero1", "all", lean, 1),
        ("fsdp", "muon", {}, 2),
        ("ddp", "adamw", {}, 0),
    ):
        run = start(layout, BF16)
        optimizer, fresh = run.optimizer(rule, **options), run.optimizer(rule, **options)
        for step in range(2):
            run.train(optimizer, [step])
            expected = whole(optimizer)
            assert any(hasattr(v, "placements") for v in optimizer.state_dict()["state"][0].values()) == (
                layout != "ddp"
            )
            optimizer.consolidate_state_dict(to)
            saved = from_rank(to, optimizer.state_dict())
            torch.testing.assert_close(saved["state"], expected, rtol=0, atol=0, check_device=False)
        fresh.load_state_dict(saved)
        assert_identical(whole(fresh), expected)


def test_consolidating_to_no_rank_is_refused():
    optimizer = start("zero1").optimizer("adamw")
    with pytest.raises(ValueError, match="to must be an integer"):
        optimizer.consolidate_state_dict(dist.get_world_size())


def test_each_ranks_own_file_of_zero_1_opens_without_it():
    run = start("zero1")
    sharded, plain = run.optimizer("all"), run.optimizer("all", use_distributed_optimizer=False)
    run.train(sharded, range(2))
    files = [from_rank(rank, sharded.state_dict()) for rank in range(dist.get_world_size())]
    with pytest.raises(ValueError, match=r"one rank's shard .* the files of \[0, 0"):
        plain.load_state_dict(files[0])
    plain.load_state_dict(files[dist.get_rank()])
    assert_identical(whole(plain), whole(sharded))
