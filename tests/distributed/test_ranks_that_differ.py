"""Ranks that hold different things, on purpose or by mistake. None may hang."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parameter import is_lazy

from fused_optim import AdamW, Muon, build_optimizer, clip_grad_norm_, describe
from fused_optim.common import torch_private
from fused_optim.distributed import data_parallel, step_sync
from tests.support.layouts import full, mesh, start
from tests.support.ranks import device

pytestmark = pytest.mark.ranks


def weight(*shape, placement=None, seed=0, on=None):
    generator = torch.Generator().manual_seed(seed)
    values, grad = torch.randn(2, *shape, dtype=torch.float64, generator=generator).to(device())
    if placement:
        values, grad = (
            distribute_tensor(t, on or mesh(dp=-1), [placement], src_data_rank=None) for t in (values, grad)
        )
    param = nn.Parameter(values.clone())
    param.grad = grad.clone()
    return param


def local_values(optimizer):
    params = [p.detach() for group in optimizer.param_groups for p in group["params"] if not is_lazy(p)]
    return [(p.to_local() if isinstance(p, DTensor) else p).clone() for p in params]


def assert_refused(optimizer, message):
    before = local_values(optimizer)
    for _ in range(2):  # the ranks are still in step afterwards
        with pytest.raises((RuntimeError, ValueError), match=message):
            optimizer.step()
    torch.testing.assert_close(local_values(optimizer), before, rtol=0, atol=0)


ODD_ONES = {
    "shape": (lambda: {"b": weight(4, 5)}, {}, r"Rank 0 has b: \(4, 4\).*where rank 1 has b: \(4, 5\)"),
    "name": (lambda: {"c": weight(4, 4)}, {}, "Rank 0 has b: .*where rank 1 has c: .*pipeline_group"),
    "missing": (dict, {}, "where rank 1 has no more trainable parameters"),
    "placement": (lambda: {"b": weight(4, 4, placement=Shard(1))}, {}, r"plain.*Shard\(dim=1\)"),
    "rule": (lambda: {"b": weight(4, 4)}, {"ns_steps": 3}, "Rank 0 has a: .*steps="),
    "clipping": (
        lambda: {"b": weight(4, 4)},
        {"max_grad_norm": 1.0},
        "clips=False.*clips=True",
    ),
    "values": (lambda: {"b": weight(4, 4, seed=1)}, {}, "b: ranks hold different values.*replicas"),
}


@pytest.mark.parametrize("case", ODD_ONES)
def test_ranks_that_disagree_all_get_an_error(case):
    named, options, message = ODD_ONES[case]
    first = weight(8, 4, placement=Shard(0))
    named, options = (named(), options) if dist.get_rank() == 1 else ({"b": weight(4, 4)}, {})
    assert_refused(Muon([("a", first), *named.items()], **options), message)


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("fault", ["lr", "sparse", "frozen"])
def test_a_fault_on_one_rank_is_an_error_on_all_and_can_be_mended(fault, steps_before):
    params = [weight(8, 4, placement=Shard(0)), weight(4, 4)]
    optimizer, grad = Muon(zip("ab", params), 0.1), params[1].grad
    for _ in range(steps_before):
        optimizer.step()
    if dist.get_rank() == 2:
        optimizer.param_groups[0]["lr"] = -1.0 if fault == "lr" else 0.1
        params[1].grad = {"lr": grad, "sparse": grad.to_sparse(), "frozen": None}[fault]
        params[1].requires_grad_(fault != "frozen")
    assert_refused(
        optimizer, {"lr": "lr must be", "sparse": "b: the gradient is sparse", "frozen": "no more"}[fault]
    )

    optimizer.param_groups[0]["lr"], params[1].grad, params[1].requires_grad = 0.1, grad, True
    optimizer.step()
    whole = [weight(8, 4), weight(4, 4)]
    single = Muon(whole, 0.1)
    for _ in range(steps_before + 1):
        single.step()
    torch.testing.assert_close(list(map(full, params)), list(map(full, whole)))


def add_one(entry):
    entry["step"] += 1


DRIFTS = {
    "lr": (lambda o: o.param_groups[0].update(lr=0.5), "lr=0.25 for a, where rank 1 has lr=0.5 for a"),
    "betas": (lambda o: o.param_groups[1].update(betas=(0.5, 0.5)), "beta1=0.5 for b"),
    "clipping": (lambda o: setattr(o, "max_grad_norm", 2.0), "max_grad_norm=1.0.*max_grad_norm=2.0"),
    "count": (
        lambda o: add_one(o.state[o.param_groups[1]["params"][0]]),
        "b: ranks disagree on its step count",
    ),
    "reset": (lambda o: o.state.clear(), "a: ranks disagree on its step count"),
}


@pytest.mark.parametrize("case", DRIFTS)
def test_numbers_that_drift_apart_on_one_rank_are_an_error_on_all(case):
    groups = [{"params": [("a", weight(8, 4, placement=Shard(0)))]}, {"params": [("b", weight(4, 4))]}]
    optimizer, (change, message) = AdamW(groups, 0.25, max_grad_norm=1.0), DRIFTS[case]
    for _ in range(3):
        optimizer.step()
    if dist.get_rank() == 1:
        change(optimizer)
    assert_refused(optimizer, message)


def test_a_ranks_own_parameters_may_have_their_own_lr():
    own, shared = weight(4, 4), weight(4, 4, seed=1)
    groups = [{"params": [own], "lr": 0.1 * dist.get_rank()}, {"params": [shared]}]
    AdamW(groups, process_group=dist.group.WORLD, replicas={own: 1}).step()
    assert torch.equal(own, weight(4, 4)) == (dist.get_rank() == 0)


def test_a_rank_that_steps_inside_averaged_stops_the_others_too():
    optimizer = AdamW([("a", weight(4, 4))], ema_decay=0.5, process_group=dist.group.WORLD)
    optimizer.step()
    with optimizer.averaged() if dist.get_rank() == 1 else contextlib.nullcontext():
        assert_refused(optimizer, "a currently holds its moving average")


@pytest.mark.parametrize("steps_before", [0, 3])
def test_state_that_does_not_fit_on_one_rank_is_an_error_on_all(steps_before):
    param = weight(8, 4, placement=Shard(0))
    optimizer = AdamW([("a", param)], max_grad_norm=1.0)
    for _ in range(steps_before):
        optimizer.step()
    if dist.get_rank() == 3:
        optimizer.state[param]["exp_avg"] = torch.zeros(8, 4, device=device())
    assert_refused(optimizer, "a: exp_avg is not sharded as the parameter is")


def test_ranks_that_disagree_on_a_gradients_placements():
    param = weight(4, 4, placement=Replicate())
    if dist.get_rank():
        param.grad = DTensor.from_local(param.grad.to_local(), mesh(dp=-1), [Partial()])
    assert_refused(AdamW([("a", param)]), "a: ranks disagree on the DTensor placements of this")


def test_layouts_that_cannot_be_handled_are_refused_by_name():
    on, size = mesh(dp=-1), dist.get_world_size()
    partial = nn.Parameter(DTensor.from_local(torch.ones(4, 4), on, [Partial()]))
    assert_refused(Muon([("a", partial)]), r"a: this DTensor has the placement Partial")
    rows = torch.ones(size + 1 if dist.get_rank() == 0 else 1, 4)  # not as torch.chunk would divide them
    ragged = nn.Parameter(DTensor.from_local(rows, on, [Shard(0)], shape=(2 * size, 4), stride=(4, 1)))
    assert_refused(Muon([("a", ragged)]), r"a: its placements .* imply a local shape \(2, 4\)")
    too_few = mesh(a=2, b=-1)["a"]
    assert_refused(
        Muon([("a", weight(8, 4, placement=Shard(0)))], process_group=too_few), "a: its mesh has rank"
    )
    flattened = FullyShardedDataParallel(nn.Linear(8, 8), device_id=device(), use_orig_params=True)
    with pytest.raises(ValueError, match="weight: Muon needs whole matrices, but FSDP1 has flattened it"):
        Muon(flattened.named_parameters())


@pytest.mark.parametrize("by_name", [False, True])
def test_each_ranks_own_experts_count_once_and_stay_its_own(by_name):
    rank, size = dist.get_rank(), dist.get_world_size()
    # Each is on two ranks, and the odd ranks have two.
    everyones = {f"experts.{seed}": weight(4, 6, seed=seed) for seed in range(size) if seed % 4 < 3}
    own_seeds = [4 * (rank // 4) + seed for seed in ([1, 2] if rank % 2 else [0])]
    own = {f"experts.{seed}": weight(4, 6, seed=seed) for seed in own_seeds}
    dense, whole = weight(6, 6, seed=99), weight(6, 6, seed=99)
    replicas = {"experts": 2} if by_name else dict.fromkeys(own.values(), 2)
    options = {"process_group": dist.group.WORLD, "replicas": replicas}
    optimizer = Muon(
        [*own.items(), ("dense", dense)], 0.1, max_grad_norm=1, use_distributed_optimizer=True, **options
    )
    single = Muon([*everyones.values(), whole], 0.1, max_grad_norm=1)
    optimizer.step()
    single.step()
    torch.testing.assert_close(optimizer.grad_norm, single.grad_norm)
    torch.testing.assert_close(
        clip_grad_norm_([*own.items(), ("dense", dense)], 1, **options), single.grad_norm
    )
    torch.testing.assert_close([*own.values(), dense], [*(everyones[name] for name in own), whole])


def test_a_weight_tied_across_stages_counts_once_and_a_stage_may_be_empty():
    grid = mesh(pp=4, dp=-1)
    index = grid["pp"].get_local_rank()
    held = [{"tied": 0, "first": 1}, {}, {"middle": 2}, {"last": 3, "tied": 0}][index]
    model = nn.ParameterDict([(name, weight(4, 4, seed=seed)) for name, seed in held.items()])
    groups = {
        "process_group": grid["dp"],
        "pipeline_group": grid["pp"],
        "replicas": {"tied": 2 * grid["dp"].size()},
    }
    optimizer = build_optimizer(model, max_grad_norm=1.0, **groups)
    get_optimizer_state_dict(model, optimizer)  # a dummy step on the empty stage would hang
    whole = nn.ParameterList(weight(4, 4, seed=seed) for seed in range(4))
    single = build_optimizer(whole, max_grad_norm=1.0)
    optimizer.step()
    single.step()
    torch.testing.assert_close(optimizer.grad_norm.double(), single.grad_norm, rtol=1e-7, atol=0)
    torch.testing.assert_close(list(model.values()), [whole[seed] for seed in held.values()])
    norm = clip_grad_norm_(model.named_parameters(), 1.0, **groups)
    torch.testing.assert_close(norm.double(), single.grad_norm, rtol=1e-7, atol=0)


@pytest.mark.parametrize("steps_before", [0, 2])
def test_an_error_in_one_stage_reaches_the_others(steps_before):
    optimizer = AdamW([("a", weight(4))], max_grad_norm=1.0, pipeline_group=dist.group.WORLD)
    for _ in range(steps_before):
        optimizer.step()
    optimizer.param_groups[0]["eps"] = -1 if dist.get_rank() == 1 else 1e-8
    assert_refused(optimizer, "eps must be at least 0")


def test_one_stage_may_plan_again_while_the_others_do_not():
    optimizer = AdamW([weight(4)], max_grad_norm=1.0, pipeline_group=dist.group.WORLD)
    optimizer.step()
    if dist.get_rank() == 1:
        optimizer.add_param_group({"params": weight(4)})
    optimizer.step()
    torch.testing.assert_close(
        optimizer.grad_norm, weight(4).grad.norm() * (dist.get_world_size() + 1) ** 0.5
    )


def test_a_norm_that_leaves_ranks_out_warns():
    optimizer = AdamW(
        [weight(4, 4, placement=Shard(0), on=mesh(outer=-1, inner=2)["inner"])], max_grad_norm=1.0
    )
    with pytest.warns(UserWarning, match="The gradient norm covers only the 2 ranks"):
        optimizer.step()


def test_adamw_under_fsdp1_clips_once_its_shards_are_marked():
    whole, sharded = (nn.Linear(8, 8, device=device()) for _ in range(2))
    sharded.load_state_dict(whole.state_dict())
    sharded = FullyShardedDataParallel(sharded, device_id=device(), use_orig_params=True)
    for model in (whole, sharded):
        model(torch.ones(8, device=device())).sum().backward()
    with mock.patch.dict(data_parallel._WRAPPERS, clear=True):  # as if it was made before our import
        assert_refused(AdamW(sharded.parameters(), max_grad_norm=1.0), "ranks over which FSDP1 has sharded")
    optimizer = AdamW(
        sharded.parameters(), max_grad_norm=1.0, process_group=dist.group.WORLD, replicas={".": 1}
    )
    optimizer.step()
    torch.testing.assert_close(optimizer.grad_norm, nn.utils.clip_grad_norm_(whole.parameters(), 1.0))


def test_stages_on_two_dimensional_meshes_make_a_group_only_if_they_have_none():
    def step(on):
        param = nn.Parameter(
            distribute_tensor(torch.ones(8, 8), on, [Shard(0), Shard(1)], src_data_rank=None)
        )
        param.grad = param.detach().clone()
        optimizer = AdamW([param], max_grad_norm=1.0)
        optimizer.step()
        return optimizer.grad_norm

    on = mesh(pp=2, rows=-1, columns=2)["rows", "columns"]
    assert step(on).item() == pytest.approx(128**0.5)
    with mock.patch.object(torch_private, "new_group_of_members") as making:
        step(on)
    assert not making.called


CHANGES = {
    "dtype": lambda a, b: setattr(b, "data", b.data.float()) or setattr(b, "grad", b.grad.float()),
    "shape": lambda a, b: setattr(b, "data", b.data[:2]) or setattr(b, "grad", b.grad[:2]),
    "frozen": lambda a, b: b.requires_grad_(False),
    "placements": lambda a, b: setattr(
        a, "grad", DTensor.from_local(a.grad.to_local(), a.device_mesh, [Partial()])
    ),
    "mesh": lambda a, b: setattr(
        a, "grad", DTensor.from_local(a.grad.to_local(), mesh(other=-1), [Replicate()])
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_steady_steps_check_nothing_again_until_something_changes(change):
    a, b = weight(4, 4, placement=Replicate()), weight(4, 4)
    optimizer, _ = AdamW([("a", a), ("b", b), ("lazy", nn.UninitializedParameter())]), mesh(other=-1)
    b.grad = None if change == "frozen" else b.grad
    for _ in range(2):
        optimizer.step()
    a.grad = a.grad.clone()
    with mock.patch.object(step_sync, "_signature", side_effect=AssertionError):
        optimizer.step()
    if dist.get_rank() == 1:
        CHANGES[change](a, b)
    assert_refused(optimizer, "(?i)ranks disagree|the gradient is on")


def test_parameters_can_be_sharded_and_groups_added_after_a_step():
    whole, late = [weight(8, 4), weight(4, 8, seed=1)], weight(4, 8, placement=Shard(1), seed=1)
    single, optimizer = Muon(whole[:1], 0.1, max_grad_norm=1.0), Muon([weight(8, 4)], 0.1, max_grad_norm=1.0)
    for one, added in ((single, whole[1]), (optimizer, late)):
        one.step()
        one.add_param_group({"params": added})
        one.step()
    copied = copy.deepcopy(optimizer)
    copied.step()
    torch.testing.assert_close(full(late), full(whole[1]))
    torch.testing.assert_close(optimizer.grad_norm, single.grad_norm)


def test_the_experts_get_their_own_optimizer_with_the_same_options():
    run = start("ep+fsdp0")
    optimizer = run.optimizer("muon", lr_scaling_plan=[{"match": ".*experts", "scale": 0.5}])
    experts, others = (optimizer.optimizers_dict[key].param_groups for key in ("ep", "non_ep"))
    assert {(name.split(".")[2], group["lr"]) for group in experts for name in group["param_names"]} == {
        ("experts", 0.025)
    }
    assert not any("experts" in name for group in others for name in group["param_names"])
    assert optimizer.param_groups[0]["lr"] == 0.05
    assert "layers.{0-1}.experts.up" in describe(optimizer)
    assert type(run.optimizer("muon", expert_mesh_dims=["other"])) is Muon


def test_grad_scaler_unscales_shards_and_skips_on_all_ranks():
    scaled, plain, scaler = (
        start("ep+fsdp0", torch.float32),
        start("ep+fsdp0", torch.float32),
        torch.amp.GradScaler(device().type),
    )
    optimizer = scaled.optimizer("muon")
    for step in range(3):
        scaled.backward(step)
        for param in scaled.model.parameters():
            param.grad.to_local().mul_(scaler.scale(torch.ones((), device=device())))
        if step == 1 and dist.get_rank() == 0:
            scaled.model.head.weight.grad.to_local().fill_(torch.inf)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    plain.train(plain.optimizer("muon"), [0, 2])
    torch.testing.assert_close(scaled.weights(), plain.weights(), rtol=0, atol=0)


@pytest.mark.parametrize("how", ["unfrozen", "added"])
def test_a_late_weight_that_differs_between_ranks_is_refused_as_an_early_one_is(how):
    late = weight(4, 4, seed=dist.get_rank())
    grad, late.grad = late.requires_grad_(False).grad, None
    named = [("a", weight(4, 4)), ("b", late)]
    optimizer = Muon(named if how == "unfrozen" else named[:1], process_group=dist.group.WORLD)
    optimizer.step()
    late.requires_grad_(True).grad = grad
    if how == "added":
        optimizer.add_param_group({"params": named[1:]})
    assert_refused(optimizer, "b: ranks hold different values")


@pytest.mark.parametrize("layout", ["fsdp", "ep+fsdp1"])
def test_a_sharded_layer_that_is_unfrozen_follows_the_unsharded_run(layout):
    weights = []
    for run in (start(layout), start("single")):
        run.model.layers["0"].requires_grad_(False)
        run.train(optimizer := run.optimizer("muon"), [0])
        run.model.requires_grad_(True)
        run.train(optimizer, [1, 2])
        weights.append(run.weights())
    torch.testing.assert_close(*weights)


def test_weights_that_fsdp2_has_left_gathered_are_named_as_the_cause():
    run = start("fsdp")
    with torch.no_grad():
        run.model(torch.arange(4, device=device()))
    with pytest.raises(ValueError, match=r"FSDP2.*reshard"):
        run.optimizer("muon")
    optimizer = AdamW(run.model.parameters())
    run.backward(0)
    with pytest.raises(RuntimeError, match=r"FSDP2.*reshard"):
        optimizer.step()


def test_a_layer_that_is_unfrozen_while_fsdp2_has_it_gathered_trains():
    weights = []
    for run in (start("fsdp"), start("single")):
        run.model.head.requires_grad_(False)
        optimizer = run.optimizer("muon")
        with torch.no_grad():
            run.model(torch.arange(4, device=device()))
        run.model.head.requires_grad_()
        optimizer.state_dict()
        run.train(optimizer, [0, 1])
        weights.append(run.weights())
    torch.testing.assert_close(*weights)


@pytest.mark.parametrize("factor", [None, 3.0])
def test_experts_with_a_wrong_divide_factor_are_refused(factor):
    run = start("ep+fsdp0")
    run.model.layers["1"].experts.set_gradient_divide_factor(factor)
    with pytest.raises(
        ValueError, match=r"layers\.1\.experts\.up: FSDP2 divides.*set_gradient_divide_factor"
    ):
        AdamW(run.model)
