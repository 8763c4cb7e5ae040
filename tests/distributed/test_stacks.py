"""The algorithms that sum over rows and columns, averages and scalings, in a model under each parallelism."""

import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing import assert_close

from fused_optim import AdamW, Muon, load_checkpoint
from tests.support.checkpoints import load, read, shared_folder
from tests.support.formulas import RULES, Formulas
from tests.support.hugging_face import llama
from tests.support.layouts import VOCABULARY, full, mesh, start
from tests.support.ranks import counting_collectives, device

pytestmark = pytest.mark.ranks


def weights_and_averages(run, optimizer):
    with optimizer.averaged():
        averages = run.weights()
    return {name: (weight, averages[name]) for name, weight in run.weights().items()}


@pytest.mark.parametrize(
    ("saver", "loader", "flat"),
    [
        ("fsdp", "zero1", False),
        ("ddp", "fsdp+tp", False),
        ("hsdp", "ep+fsdp1", True),
        ("ep+fsdp0", "pp+tp", True),
    ],
)
def test_a_run_resumes_under_another_layout_as_the_single_process(saver, loader, flat):
    single, first, second = start("single"), start(saver), start(loader)
    whole, optimizer, fresh = (run.optimizer("all") for run in (single, first, second))
    single.train(whole, range(4))
    first.train(optimizer, range(2))
    with shared_folder() as folder:
        dcp.save(read(first, optimizer, flat), checkpoint_id=folder)
        load(second, fresh, folder, flat)
        if saver == "fsdp":
            load_checkpoint(fresh := second.optimizer("all"), folder)
    second.train(fresh, range(2, 4))
    found, expected = weights_and_averages(second, fresh), weights_and_averages(single, whole)
    assert_close(found, {name: expected[name] for name in found}, rtol=0, atol=1e-10)


@pytest.mark.parametrize("layout", ["hsdp", "zero1"])
def test_a_resume_is_exact_in_few_bits(layout):
    runs, options = (
        [start(layout, torch.bfloat16) for _ in range(2)],
        {"master_weights": "remainder", "state_dtype": "int8"},
    )
    optimizers = [run.optimizer("all", **options) for run in runs]
    runs[0].train(optimizers[0], range(2))
    runs[1].backward(0)  # DDP reorders its sums after its first backward pass
    optimizers[1].zero_grad()
    with shared_folder() as folder:
        dcp.save(read(runs[0], optimizers[0], False), checkpoint_id=folder)
        load(runs[1], optimizers[1], folder, False)
    for run, optimizer in zip(runs, optimizers):
        run.train(optimizer, range(2, 4))
    assert_close(*map(weights_and_averages, runs, optimizers), rtol=0, atol=0)


@pytest.mark.parametrize("count", [2, 3])
def test_uneven_rows_and_columns_on_fewer_ranks_follow_the_formulas(count):
    on = DeviceMesh(device().type, list(range(count)))
    if dist.get_rank() >= count:
        return
    torch.manual_seed(0)
    cases = [(shape, dim, rule) for shape in ((13, 5), (2, 7)) for dim in (0, 1) for rule in RULES.values()]

    def spread(tensor, dim):
        return distribute_tensor(tensor.to(device(), copy=True), on, [Shard(dim)], src_data_rank=None)

    wholes = [Formulas(torch.randn(shape), rule, 0.1) for shape, _, rule in cases]
    params = [nn.Parameter(spread(whole.weight, dim)) for whole, (_, dim, _) in zip(wholes, cases)]
    optimizer = Muon([{"params": [param], **case[2]} for param, case in zip(params, cases)], 0.1)
    for _ in range(2):
        for whole, param, (_, dim, _) in zip(wholes, params, cases):
            whole.step(grad := torch.randn_like(whole.weight))
            param.grad = spread(grad, dim)
        optimizer.step()
    assert_close(
        [full(param).cpu() for param in params], [whole.weight for whole in wholes], rtol=0, atol=1e-10
    )


def sharded(rows, dim=0):
    values = torch.randn(rows * dist.get_world_size(), 8, generator=torch.Generator().manual_seed(0))
    param = nn.Parameter(
        distribute_tensor(values.to(device()), mesh(dp=-1), [Shard(dim)], src_data_rank=None)
    )
    param.grad = param.detach().sin()
    return param


@pytest.mark.parametrize(
    ("options", "dim", "all_reduces", "travels"),
    [
        ({}, 0, 1, True),
        ({"ema_decay": 0.9}, 0, 1, True),
        ({"per_head": 3}, 0, 0, False),
        ({"per_head": 4}, 0, 1, True),
        ({"algorithm": "normuon"}, 0, 2, True),
        ({"algorithm": "normuon", "per_head": 3}, 0, 1, False),
        ({"algorithm": "sinkhorn"}, 0, 1 + 5, False),
        ({"algorithm": "sinkhorn"}, 1, 6, False),
        ({"algorithm": "adamw", "hyperball": True}, 0, 1, False),
    ],
)
def test_what_travels(options, dim, all_reduces, travels):
    optimizer = Muon([{"params": [sharded(6, dim)], **options}])
    optimizer.step()
    with counting_collectives() as counts:
        optimizer.step()
    assert counts == {"all_reduce": 1 + all_reduces} | ({"all_to_all_single": 2} if travels else {})


def test_hyperball_refuses_zeros_only_if_every_shard_is():
    param = sharded(2)
    param.data.to_local().mul_(dist.get_rank() == 1)
    AdamW([param], hyperball=True).step()
    param.data.zero_()
    with pytest.raises(ValueError, match="w: it is all zeros"):
        AdamW([("w", param)], hyperball=True).step()


def test_fsdp2_computes_with_the_averages_inside_the_block_alone():
    tokens, outputs = torch.arange(VOCABULARY, device=device()), []
    for run in (start("single"), start("fsdp")):
        run.train(optimizer := run.optimizer("adamw", ema_decay=0.5), range(2))
        with torch.no_grad():
            before = run.model(tokens)
            with optimizer.averaged():
                inside = run.model(tokens)
            outputs.append((before, inside, run.model(tokens)))
    assert_close(*outputs)


@pytest.mark.parametrize("layout", ["fsdp+tp", "zero1"])
def test_rows_are_scaled_through_sharded_masters(layout):
    run, factor = start(layout, torch.bfloat16), torch.linspace(0.5, 1, 18, device=device())
    run.train(optimizer := run.optimizer("adamw", master_weights="float32"), range(1))
    param = next(param for name, param in run.model.named_parameters() if "wide.weight" in name)
    expected = full(optimizer.state[param]["master_param"]) * factor[:, None]
    optimizer.scale_weight_(param, factor)
    assert torch.equal(full(optimizer.state[param]["master_param"]), expected)
    assert_close(full(param).float(), expected, rtol=2**-8, atol=0)


def test_qk_clip_takes_the_largest_of_all_ranks_logits():
    single, model = llama().to(device()), llama().to(device())
    fully_shard(model, mesh=mesh(dp=-1))
    heads, count = single.config.num_attention_heads, dist.get_world_size()
    maxima = torch.rand(count, heads, generator=torch.Generator().manual_seed(0)) * 300
    whole, attention = AdamW(single.parameters()), single.model.layers[0].self_attn
    with pytest.raises(ValueError, match="Pass those ranks as process_group"):
        whole.qk_clip_({attention: maxima.amax(0)})
    whole.qk_clip_({attention: maxima.amax(0)}, process_group=dist.group.WORLD)
    optimizer = AdamW(model.parameters())
    with counting_collectives() as counts:
        optimizer.qk_clip_({model.model.layers[0].self_attn: maxima[dist.get_rank()]})
    assert counts == {"all_reduce": 1}
    assert_close(list(map(full, model.parameters())), list(map(full, single.parameters())))


@pytest.mark.parametrize("steps", [1, 3])
def test_a_nan_on_one_rank_keeps_all_of_a_sinkhorn_matrix(steps):
    ranks = DeviceMesh(device().type, list(range(dist.get_world_size())))
    whole, grad = torch.randn(2, 13, 20, device=device())
    grad[0, 1] = torch.nan
    param = nn.Parameter(distribute_tensor(whole.clone(), ranks, [Shard(0)]))
    param.grad = distribute_tensor(grad, ranks, [Shard(0)])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*had a NaN")
        Muon([{"params": [param], "algorithm": "sinkhorn", "sinkhorn_steps": steps}]).step()
    assert torch.equal(param.full_tensor(), whole)
