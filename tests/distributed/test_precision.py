import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from fused_optim import AdamW, DynamicLossScaler, Muon
from fused_optim.tensors import dtensor
from tests.support.checkpoints import load, read, shared_folder
from tests.support.layouts import full, mesh, start
from tests.support.modes import BF16, FP16, FP32, INT8, MODES, saved
from tests.support.ranks import device
from tests.support.reference import relative_error
from tests.support.tensors import assert_identical, params_of

pytestmark = pytest.mark.ranks

SHAPES = [(18, 7), (1, 32), (3, 10, 6), (40, 33), (9,)]
PLACED = {
    "ddp": (None, {}),
    "zero1": (None, {"use_distributed_optimizer": True}),
    "fsdp": (lambda: (mesh(dp=-1), [Shard(0)]), {}),
    "hsdp": (lambda: (mesh(copy=2, dp=-1), [Replicate(), Shard(0)]), {}),
    "replicated twice": (lambda: (mesh(copy=2, dp=-1), [Replicate(), Replicate()]), {}),
}


def stepped(layout, dtype, use_muon, attribute="grad", **options):
    """Three steps on the same gradients, however the parameters lie. With no layout, on this rank alone."""
    where, arguments = PLACED.get(layout, (None, {}))
    arguments = arguments | ({"process_group": dist.group.WORLD} if layout else {})
    torch.manual_seed(0)

    def draw(shape):
        values = torch.randn(shape).to(BF16).to(device(), dtype)
        return distribute_tensor(values, *where(), src_data_rank=None) if where else values

    params = [nn.Parameter(draw(shape)) for shape in SHAPES]
    groups = [{"params": [param], "use_muon": use_muon and param.ndim > 1} for param in params]
    optimizer = Muon(groups, lr=1e-2, max_grad_norm=1, **arguments, **options)
    for _ in range(3):
        for param in params:
            grad = draw(param.shape)
            setattr(param, attribute, grad.float() if attribute == "main_grad" else grad)
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def assert_same_everywhere(values):
    everyones = [None] * dist.get_world_size()
    values = [value.cpu() for value in values]
    dist.all_gather_object(everyones, values)
    for theirs in everyones:
        assert_identical(theirs, values)


@pytest.mark.parametrize("layout", PLACED)
@pytest.mark.parametrize("use_muon", [False, True])
def test_sharded_masters_are_the_single_float32_run(layout, use_muon):
    expected = [param.detach() for param in params_of(stepped(None, FP32, use_muon))]
    masters = [
        list(map(full, saved(stepped(layout, BF16, use_muon, place, master_weights=master), "master_param")))
        for master, place in (("float32", "grad"), ("remainder", "grad"), ("remainder", "main_grad"))
    ]
    torch.testing.assert_close(masters[0], expected, rtol=1e-6, atol=1e-6)  # far below bfloat16's spacing
    assert_identical(masters[1:], masters[:1] * 2)
    assert_same_everywhere(masters[0])


@pytest.mark.parametrize("layout", PLACED)
@pytest.mark.parametrize("use_muon", [False, True])
def test_replicas_stay_identical_in_every_mode(layout, use_muon):
    for dtype, options in MODES.values():
        optimizer = stepped(layout, dtype, use_muon, **options)
        state = [value for entry in optimizer.state_dict()["state"].values() for value in entry.values()]
        assert_same_everywhere(list(map(full, params_of(optimizer) + state)))  # each gathers its own replica


@pytest.mark.parametrize("layout", ["zero1", "hsdp"])
@pytest.mark.parametrize("use_muon", [False, True])
def test_sharded_8_bit_state_moves_the_weights_as_float32_does(layout, use_muon):
    runs = stepped(None, FP32, use_muon), stepped(layout, FP32, use_muon, state_dtype=INT8)
    torch.manual_seed(0)
    origin = torch.cat([torch.randn(shape).to(BF16).flatten() for shape in SHAPES]).to(device())
    wanted, found = (torch.cat([full(p).flatten() for p in params_of(run)]) - origin for run in runs)
    assert relative_error(found, wanted) < 2**-4  # half of the spacing of three mantissa bits
    for entry in runs[1].state.values():
        for key in entry.keys() & {"exp_avg", "momentum_buffer"}:
            assert entry[f"{key}_scales"].numel() == math.ceil(dtensor.local(entry[key]).numel() / 32)


def exported(run, optimizer):
    state = get_optimizer_state_dict(run.model, optimizer, options=StateDictOptions(full_state_dict=True))
    return state["state"]


@pytest.mark.parametrize(
    ("layout", "rule", "flat", "mode"),
    [
        ("fsdp", "adamw", True, "bf16+stochastic+int8"),
        ("hsdp", "muon", False, "bf16+remainder"),
        ("ddp", "muon", False, "bf16+float32"),
        ("zero1", "adamw", True, "bf16+remainder+bf16"),
        ("zero1", "muon", False, "bf16+stochastic+int8"),
        ("ep+fsdp1", "muon", True, "fp32+int8"),
        ("pp+fsdp+tp", "muon", True, "bf16+remainder"),
    ],
)
def test_a_resumed_run_is_the_unbroken_run(layout, rule, flat, mode):
    dtype, options = MODES[mode]
    unbroken, resumed = start(layout, dtype), start(layout, dtype)
    optimizer, fresh = unbroken.optimizer(rule, **options), resumed.optimizer(rule, **options)
    unbroken.train(optimizer, range(2))
    resumed.backward(0)  # DDP reorders its sums after its first backward pass
    fresh.zero_grad()
    with shared_folder() as folder:
        dcp.save(read(unbroken, optimizer, flat), checkpoint_id=folder)
        load(resumed, fresh, folder, flat)
    assert_identical(resumed.train(fresh, range(2, 5)), unbroken.train(optimizer, range(2, 5)))
    assert_identical(resumed.weights(), unbroken.weights())


@pytest.mark.parametrize(("saver", "loader"), [("hsdp", "zero1"), ("ddp", "fsdp+tp"), ("zero1", "fsdp")])
@pytest.mark.parametrize("state_dtype", [FP32, INT8])
def test_remainders_and_8_bit_state_reshard(saver, loader, state_dtype):
    first, second = start(saver, BF16), start(loader, BF16)
    optimizer = first.optimizer("muon", master_weights="remainder", state_dtype=INT8)
    fresh = second.optimizer(
        "muon", master_weights="float32" if state_dtype == FP32 else "remainder", state_dtype=state_dtype
    )
    first.train(optimizer, range(2))
    with shared_folder() as folder:
        dcp.save(read(first, optimizer, False), checkpoint_id=folder)
        load(second, fresh, folder, False)
    found, expected = exported(second, fresh), exported(first, optimizer)
    for name, entry in expected.items():
        for key, value in entry.items():
            # In a new block it can be subnormal, at a spacing of up to 2^-7 of the largest value.
            is_exact = state_dtype == FP32 or key in ("step", "master_param")
            assert (found[name][key].float() - value).abs().max() <= (
                0 if is_exact else value.abs().max() / 2**8
            )


@pytest.mark.parametrize("layout", ["zero1", "fsdp+tp", "ep+fsdp1", "pp+fsdp+tp"])
@pytest.mark.parametrize("clip", [None, 0.1])
def test_one_ranks_overflow_gives_every_rank_and_stage_the_same_scale(layout, clip):
    scaled, plain, scaler = start(layout, FP32), start(layout, FP32), DynamicLossScaler(64, hysteresis=1)
    optimizer, other = (run.optimizer("muon", max_grad_norm=clip) for run in (scaled, plain))
    for step, overflows in enumerate((False, True, False)):
        scaled.backward(step)
        for param in params_of(optimizer):
            dtensor.local(param.grad).mul_(scaler.get_scale())
            if overflows and dist.get_rank() == 1:
                dtensor.local(param.grad).fill_(math.inf)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    plain.train(other, [0, 2])
    assert (scaler.get_scale(), optimizer.skipped_steps) == (32, 1)
    torch.testing.assert_close(scaled.weights(), plain.weights(), rtol=0, atol=1e-5)  # DDP reorders its sums


@pytest.mark.parametrize("layout", ["fsdp", "pp+tp"])
def test_a_found_inf_on_one_rank_skips_on_all(layout):
    run = start(layout, FP32)
    optimizer, before = run.optimizer("muon", max_grad_norm=None), run.weights()
    run.backward(0)
    optimizer.grad_scale, optimizer.found_inf = torch.tensor([2.0, dist.get_rank() == 1], device=device())
    optimizer.step()
    assert optimizer.skipped_steps == 1
    assert_identical(run.weights(), before)


@pytest.mark.parametrize("fused", [False, True])
def test_a_grad_scaler_on_dtensors(fused):
    scaled, plain, scaler = (
        start("fsdp", FP32),
        start("fsdp", FP32),
        torch.amp.GradScaler(device().type, 64.0),
    )
    optimizer, tokens = scaled.optimizer("muon", fused_grad_scaler=fused), torch.arange(8, device=device())
    other = plain.optimizer("muon")
    scaler.scale(scaled.model(tokens).sum()).backward()
    scaler.step(optimizer)
    plain.model(tokens).sum().backward()
    other.step()
    assert_identical(scaled.weights(), plain.weights())


def test_ranks_that_disagree_on_precision_all_get_an_error():
    param = nn.Parameter(torch.ones(4, dtype=FP16, device=device()))
    param.grad = torch.ones_like(param)
    optimizer = AdamW(
        [param], master_weights="float32" if dist.get_rank() else None, process_group=dist.group.WORLD
    )
    with pytest.raises(RuntimeError, match=r"Ranks disagree.*master_weights=None.*master_weights='float32'"):
        optimizer.step()
