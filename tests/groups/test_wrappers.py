"""Wrappers, model chunks and shards change no name, rule or factor."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore

from fused_optim import Muon, MuP, build_optimizer, describe, get_custom_lr_for_named_parameters
from tests.support.models import Moe, by_name, train


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture
def four_ranks():
    """As the last of them. Building groups needs no communication."""
    dist.init_process_group("fake", store=FakeStore(), rank=3, world_size=4)
    yield init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    dist.destroy_process_group()


def groups(model):
    optimizer = build_optimizer(
        model,
        optimizer_type="muon",
        rules=[{"pattern": r"^layers\.1\.mix\.weight$", "lr_scale": 0.5}],
        no_decay_modules=["LayerNorm", "Experts"],
        mup=MuP(),
    )
    return [{key: value for key, value in g.items() if key != "params"} for g in optimizer.param_groups]


def each_block(wrap):
    def apply(model):
        for index, block in enumerate(model.layers):
            block.gate, block.experts = wrap(block.gate), wrap(block.experts)
            model.layers[index] = wrap(block)
        model.out = wrap(model.out)
        return model

    return apply


WRAPPERS = {
    "ddp": DistributedDataParallel,
    "compile": torch.compile,
    "compiled blocks": each_block(torch.compile),
    "checkpointing": each_block(checkpoint_wrapper),
    "fsdp1": lambda model: FullyShardedDataParallel(
        model, device_id=torch.device("cpu"), use_orig_params=True
    ),
    "all": lambda model: torch.compile(DistributedDataParallel(each_block(checkpoint_wrapper)(model))),
}


@pytest.mark.filterwarnings("ignore:FSDP")
@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.slow
def test_a_wrapper_changes_no_group(wrapper):
    assert groups(WRAPPERS[wrapper](Moe())) == groups(Moe())


@pytest.mark.usefixtures("four_ranks")
def test_fsdp1s_flattened_matrices_are_refused_where_their_shape_matters():
    model = WRAPPERS["fsdp1"](Moe())
    assert by_name(build_optimizer(model), "lr") == by_name(build_optimizer(Moe()), "lr")
    with pytest.raises(ValueError, match=r"layers.0.mix.weight: μP needs this matrix's full shape"):
        build_optimizer(model, mup=MuP())
    with pytest.raises(ValueError, match="FSDP1 has flattened"):
        Muon(FullyShardedDataParallel(Moe(), device_id=torch.device("cpu")))


def shard(mesh):
    model = Moe()
    for block in model.layers:
        parallelize_module(block, mesh["tp"], {"mix": ColwiseParallel(), "gate": RowwiseParallel()})
        fully_shard(block.experts, mesh=mesh["dp"])
        fully_shard(block, mesh=mesh["dp"])
    return fully_shard(model, mesh=mesh["dp"])


def test_fsdp2_and_tensor_parallelism_change_no_group(four_ranks):
    assert groups(shard(four_ranks)) == groups(Moe())


def test_nanotrons_lrs_come_from_global_shapes(four_ranks):
    def lrs(model):
        found = get_custom_lr_for_named_parameters("spectral_mup", 1.0, model.named_parameters(), model)
        return {group["named_params"][0][0]: group["lr"] for group in found}

    assert lrs(shard(four_ranks)) == lrs(Moe())


def test_state_bytes_are_this_ranks(four_ranks):
    model = fully_shard(nn.Linear(8, 8, bias=False), mesh=four_ranks["dp"])
    assert describe(build_optimizer(model)).split()[-2:] == ["64", str(2 * 32 * 4 + 4)]


def test_a_models_own_submodule_may_be_called_module():
    model = nn.ModuleDict({"module": nn.Linear(2, 2, bias=False)})
    assert list(by_name(build_optimizer(model), "lr")) == ["module.weight"]


@pytest.mark.usefixtures("one_rank")
def test_a_rule_can_freeze_what_ddp_already_waits_for():
    model = DistributedDataParallel(Moe())
    train(model, build_optimizer(model, rules=[{"pattern": "embed", "frozen": True}]), range(3))
    assert model.module.embed.weight.grad is None
    assert torch.equal(model.module.embed.weight, Moe().embed.weight)


def test_chunks_with_the_whole_models_names_get_its_groups():
    first, last = Moe(), Moe()
    del first.layers[1], first.out, last.embed
    last.layers = nn.ModuleDict({"1": last.layers[1]})
    assert groups([first, last]) == groups(Moe())


def test_chunks_that_repeat_names_are_told_apart_and_share_a_tied_weight():
    first, last = Moe(layers=1), Moe(layers=1)
    del first.out, last.embed
    last.out.weight = first.embed.weight
    rules = [{"pattern": r"^chunk1\.", "weight_decay": 0}, {"pattern": r"^layers\.0\.mix", "lr_scale": 0.5}]
    optimizer = build_optimizer([first, last], 1.0, rules=rules)
    lrs, decays = by_name(optimizer, "lr"), by_name(optimizer, "weight_decay")
    assert len(lrs) == len({*first.parameters(), *last.parameters()})
    assert [(lrs[name], decays[name]) for name in (f"chunk{i}.layers.0.mix.bias" for i in (0, 1))] == [
        (0.5, 0.01),
        (0.5, 0),
    ]
    assert by_name(Muon([first, last]), "lr").keys() == lrs.keys()
