import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
)

from fused_optim import load_checkpoint
from tests.support.checkpoints import load, read, shared_folder
from tests.support.layouts import full, start

pytestmark = pytest.mark.ranks


def identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("layout", "rule", "flat", "asynchronous"),
    [
        ("fsdp", "adamw", False, False),
        ("fsdp", "muon", True, True),
        ("hsdp", "muon", False, True),
        ("ddp", "muon", False, False),
        ("zero1", "adamw", False, True),
        ("zero1", "muon", True, False),
        ("fsdp+tp", "muon", False, False),
        ("ep+fsdp1", "muon", True, True),
        ("pp+fsdp+tp", "adamw", True, False),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_resumed_run_is_the_unbroken_run(layout, rule, flat, asynchronous, dtype):
    unbroken, resumed = start(layout, dtype), start(layout, dtype)
    optimizer, fresh = unbroken.optimizer(rule), resumed.optimizer(rule, weight_decay=0.7)
    unbroken.train(optimizer, range(2))
    resumed.backward(0)  # DDP reorders its buckets, and so its sums, after its first backward pass
    fresh.zero_grad()
    with shared_folder() as folder:
        if asynchronous:  # training goes on while it is written, so its collectives need their own group
            group = dist.new_group(backend="gloo")
            saving = dcp.async_save(
                read(unbroken, optimizer, flat), checkpoint_id=folder, process_group=group
            )
        else:
            dcp.save(read(unbroken, optimizer, flat), checkpoint_id=folder)
        norms = unbroken.train(optimizer, range(2, 4))
        if asynchronous:
            saving.result()
        with pytest.warns(UserWarning, match="overwrites this optimizer's weight_decay"):
            load(resumed, fresh, folder, flat)
    identical(resumed.train(fresh, range(2, 4)), norms)
    identical(resumed.weights(), unbroken.weights())


@pytest.mark.parametrize("rule", ["adamw", "muon"])
@pytest.mark.parametrize(
    ("saver", "loader", "flat"),
    [
        ("fsdp", "single", False),
        ("single", "zero1", False),
        ("zero1", "hsdp", False),
        ("hsdp", "fsdp+tp", True),
        ("ep+fsdp0", "single", True),
        ("ep+fsdp1", "pp+tp", True),
        ("pp+fsdp+tp", "ep+fsdp0", True),
    ],
)
def test_a_run_resumes_under_another_layout(saver, loader, flat, rule):
    single, first, second = start("single"), start(saver), start(loader)
    single.train(single.optimizer(rule), range(4))
    optimizer, fresh = first.optimizer(rule), second.optimizer(rule)
    first.train(optimizer, range(2))
    with shared_folder() as folder:
        dcp.save(read(first, optimizer, flat), checkpoint_id=folder)
        load(second, fresh, folder, flat, alone=loader == "single")
    second.train(fresh, range(2, 4))
    found, expected = second.weights(), single.weights()
    torch.testing.assert_close(found, {name: expected[name] for name in found}, rtol=0, atol=1e-10)


@pytest.mark.parametrize("layout", ["fsdp", "zero1", "ep+fsdp0"])
def test_saving_and_loading_a_fresh_optimizer_changes_nothing(layout):
    plain, saved = start(layout), start(layout)
    optimizer = saved.optimizer("muon")
    with shared_folder() as folder:
        dcp.save(read(saved, optimizer, True), checkpoint_id=folder)
        load(saved, optimizer, folder, True)
    identical(saved.weights(), plain.weights())
    identical(saved.train(optimizer, range(2)), plain.train(plain.optimizer("muon"), range(2)))
    identical(saved.weights(), plain.weights())


def as_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    return file.getvalue()


def from_file(data):
    return torch.load(io.BytesIO(data), weights_only=False)  # torch 2.11 does not allow its strided shards


def moments(optimizer):
    return [{key: full(value).clone() for key, value in entry.items()} for entry in optimizer.state.values()]


@pytest.mark.parametrize("layout", ["fsdp+tp", "zero1"])
def test_a_whole_checkpoint_and_a_ranks_own_file_load_directly(layout):
    single, run = start("single"), start(layout)
    whole, optimizer, again = single.optimizer("muon"), run.optimizer("muon"), run.optimizer("muon")
    single.train(whole, range(2))
    optimizer.load_state_dict(whole.state_dict())
    again.load_state_dict(from_file(as_file(optimizer.state_dict())))
    identical(moments(again), moments(whole))
    gathered = get_optimizer_state_dict(run.model, again, options=StateDictOptions(full_state_dict=True))
    identical(gathered["state"], get_optimizer_state_dict(single.model, whole)["state"])


@pytest.mark.parametrize("layout", ["fsdp", "zero1"])
def test_another_ranks_file_is_refused_with_nothing_changed(layout):
    run = start(layout)
    optimizer = run.optimizer("adamw")
    run.train(optimizer, [0])
    files = [None] * dist.get_world_size()
    dist.all_gather_object(files, as_file(optimizer.state_dict()))
    run.train(optimizer, [1])
    before = moments(optimizer)
    with pytest.raises(ValueError, match="exp_avg holds a different shard from the one that this rank"):
        optimizer.load_state_dict(from_file(files[dist.get_rank() - 1]))
    identical(moments(optimizer), before)


def test_a_checkpoint_of_another_size_is_refused_with_nothing_changed():
    run = start("ep+fsdp0")
    optimizer = run.optimizer("muon")
    run.train(optimizer, [0])
    saved = copy.deepcopy(optimizer.state_dict()) | {"state.head.weight.exp_avg": torch.ones(12, 8)}
    run.train(optimizer, [1])
    before = moments(optimizer)
    with pytest.raises(ValueError, match=r"head.weight: saved exp_avg has shape \(12, 8\)"):
        optimizer.load_state_dict(saved)
    with shared_folder() as folder:
        dcp.save({"optimizer": saved}, checkpoint_id=folder)
        with pytest.raises(dcp.CheckpointException, match="Size mismatch"):
            dcp.load({"optimizer": optimizer}, checkpoint_id=folder)
    identical(moments(optimizer), before)


@pytest.mark.parametrize(
    ("saver", "loader", "flat"),
    [("fsdp", "zero1", False), ("ep+fsdp1", "fsdp+tp", True), ("pp+tp", "ep", True)],
)
def test_load_checkpoint_reshards_after_the_rules_have_changed(saver, loader, flat):
    first, second = start(saver), start(loader)
    first.train(optimizer := first.optimizer("muon"), range(2))
    rules = [{"pattern": r"wide\.weight", "split": (6, 12)}, {"pattern": "scale", "use_muon": True}]
    fresh = second.optimizer("muon", rules=[*rules, {"pattern": "0.norm", "lr_scale": 3}])
    with shared_folder() as folder:
        dcp.save(read(first, optimizer, flat), checkpoint_id=folder)
        with pytest.warns(UserWarning, match="overwrites this optimizer's lr"):
            load_checkpoint(fresh, folder)
        dcp.load(weights := {"model": get_model_state_dict(second.model)}, checkpoint_id=folder)
    set_model_state_dict(second.model, weights["model"])
    torch.testing.assert_close(second.train(fresh, range(2, 4)), first.train(optimizer, range(2, 4)))
