"""Plain tensors with Megatron's marks, against a step on the whole ones."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fused_optim import AdamW, Muon, build_optimizer, clip_grad_norm_
from tests.support.layouts import mesh
from tests.support.ranks import device

pytestmark = pytest.mark.ranks

# Each one's shape, the dimension and stride of its cut, and its group's options.
WEIGHTS = {
    "qkv": ((16, 6), 0, 1, {"split": (4, 2, 2), "interleaved": True}),
    "fc1": ((12, 5), 0, 2, {"split": 2}),
    "fc2": ((5, 6), 1, 1, {}),
    "router": ((3, 5), None, 1, {}),
    "bias": ((12,), 0, 2, {"use_muon": False}),
    "expert": ((8, 3), 0, 2, {}),
}


def whole(name, seed, expert=0):
    generator = torch.Generator().manual_seed(100 * seed + 10 * list(WEIGHTS).index(name) + expert)
    return torch.randn(WEIGHTS[name][0], generator=generator, dtype=torch.float64).to(device())


def shard(name, values, tp):
    _, dim, stride, _ = WEIGHTS[name]
    return (
        values
        if dim is None
        else torch.cat(values.chunk(stride * tp.size(), dim)[tp.get_local_rank() :: tp.size()], dim)
    )


def marked(name, tp, expert=0, dtype=torch.float64):
    param, (_, dim, stride, _) = (
        nn.Parameter(shard(name, whole(name, 0, expert), tp).to(dtype)),
        WEIGHTS[name],
    )
    marks = {"tensor_model_parallel": dim is not None, "partition_dim": dim or 0, "partition_stride": stride}
    vars(param).update(marks, allreduce=name != "expert")
    return param


def balls(groups, lr, **arguments):
    return Muon(groups, lr, algorithm="normuon", hyperball=True, ema_decay=0.5, **arguments)


def sinkhorn(groups, lr, **arguments):
    return Muon(groups, lr, algorithm="sinkhorn", **arguments)


def build(kind, params, **arguments):
    groups = [
        {"params": [p], **({} if kind is AdamW else WEIGHTS[name][3])} for (name, _), p in params.items()
    ]
    return kind(groups, 0.1, max_grad_norm=1, track_norms=True, **arguments)


@pytest.mark.parametrize("kind", [AdamW, Muon, balls, sinkhorn])
@pytest.mark.parametrize("is_zero", [False, True])
@pytest.mark.parametrize("ep", [1, 2])
def test_shards_and_experts_step_as_the_whole_model(kind, is_zero, ep):
    grid = mesh(plain_dp=-1, plain_ep=ep, plain_tp=2)
    tp, own = grid["plain_tp"], grid["plain_ep"].get_local_rank()
    ours = {(name, own * (name == "expert")): marked(name, tp, own * (name == "expert")) for name in WEIGHTS}
    keys = [(name, e) for name in WEIGHTS for e in range(ep if name == "expert" else 1)]
    single = {key: nn.Parameter(whole(key[0], 0, key[1])) for key in keys}
    groups = {"tensor_parallel_group": tp, "expert_parallel_group": grid["plain_ep"]}
    groups["process_group"] = dist.group.WORLD if is_zero else grid["plain_dp"]
    optimizer, expected = build(kind, ours, use_distributed_optimizer=is_zero, **groups), build(kind, single)
    for step in (1, 2):
        for (name, expert), param in single.items():
            param.grad = whole(name, step, expert)
        for key, param in ours.items():
            param.main_grad = shard(key[0], single[key].grad, tp)
        optimizer.step()
        expected.step()
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        torch.testing.assert_close(optimizer.grad_norm, expected.grad_norm)
    # Each rank's experts have the same labels, and count as one parameter.
    totals = [torch.tensor(list(one.norms().values())) for one in (optimizer, expected)]
    torch.testing.assert_close(*(torch.cat([t[:, :3].norm(dim=0), t[:, 3:].sum(0)]) for t in totals))
    for key, param in ours.items():
        torch.testing.assert_close(param, shard(key[0], single[key], tp), rtol=0, atol=1e-10)
    torch.testing.assert_close(clip_grad_norm_(ours.values(), 1, **groups), expected.grad_norm)


def test_an_experts_replicas_round_alike():
    grid = mesh(plain_dp=-1, plain_ep=2, plain_tp=1)
    param = marked("expert", grid["plain_tp"], dtype=torch.bfloat16)
    groups = {"tensor_parallel_group": grid["plain_tp"], "expert_parallel_group": grid["plain_ep"]}
    param.grad = torch.ones_like(param)
    AdamW([param], master_weights="stochastic", process_group=dist.group.WORLD, **groups).step()
    everyones = [torch.empty_like(param) for _ in range(dist.get_world_size())]
    dist.all_gather(everyones, param.detach())
    assert [torch.equal(everyones[0], other) for other in everyones[:4]] == [True, False, True, False]


def test_marks_without_their_group_are_refused_where_it_matters():
    tp = mesh(plain_dp=-1, plain_tp=2)["plain_tp"]
    with pytest.raises(ValueError, match=r"w: .*Pass that group as tensor_parallel_group"):
        Muon([("w", marked("fc1", tp))])
    dense = {"tensor_parallel_group": tp, "process_group": dist.group.WORLD}
    for name, given, needed in [("fc1", {}, "tensor"), ("expert", dense, "expert")]:
        param = marked(name, tp)
        param.grad = torch.ones_like(param)
        optimizer = AdamW([param], **given)
        if not given:
            optimizer.step()  # each element's update is its own
        optimizer.max_grad_norm, before = 1, param.clone()
        with pytest.raises(ValueError, match=f"{needed}_parallel_group"):
            optimizer.step()
        assert torch.equal(param, before)


def test_a_reduce_scattered_main_grad_is_gathered():
    count, rank = dist.get_world_size(), dist.get_rank()
    model, reduced = (
        nn.Linear(count, 3, bias=False, device=device()),
        torch.arange(3.0 * count, device=device()),
    )
    buffer = torch.where(reduced // 3 == rank, reduced, torch.nan)
    vars(model.weight).update(main_grad=buffer.view(3, count), grad_added_to_main_grad=False)
    bucket = SimpleNamespace(grad_data=buffer, params={model.weight})
    model.ddp_config, model.expert_parallel_buffers = SimpleNamespace(use_distributed_optimizer=True), []
    vars(model).update(buffers=[SimpleNamespace(buckets=[bucket], data_parallel_group=dist.group.WORLD)])
    model.param_to_bucket_group = {model.weight: None}
    (optimizer := AdamW(model.parameters(), max_grad_norm=1)).step()
    torch.testing.assert_close(optimizer.grad_norm, reduced.norm())


def test_embeddings_that_are_cut_by_hand_on_a_mesh_of_their_own():
    from torch.distributed.fsdp import fully_shard

    grid = mesh(emb_fsdp=-1, emb=2)
    torch.manual_seed(grid["emb"].get_local_rank())
    model = nn.ModuleDict({"embed": fully_shard(nn.Embedding(4, 4, device=device()), mesh=grid["emb_fsdp"])})
    model._fqn2spec_info = {"embed.weight": SimpleNamespace(placement=torch.distributed.tensor.Shard(0))}
    optimizer = build_optimizer(model, max_grad_norm=1)
    model.embed.weight.grad = torch.ones_like(model.embed.weight)
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(32**0.5)
    assert optimizer.key_names == ["emb"]
    assert model._extra_parallel_param_groups["emb"][0] is model.embed.weight
    with pytest.raises(
        ValueError, match=r"embed\.weight: the parallel plan splits this parameter's matrices"
    ):
        build_optimizer(model, optimizer_type="muon", rules=[{"pattern": "embed", "use_muon": True}])
