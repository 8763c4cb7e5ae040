"""Megatron's distributed optimizer: what travels, the overlapped gather, and others' checkpoints."""

import collections
import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fused_optim
from tests.frameworks.megatron_on_cpu import backward, gather, needs_0_21
from tests.frameworks.test_megatron import MUON, assert_close, checkpoint, start, train
from tests.support.checkpoints import shared_folder
from tests.support.tensors import through_a_file

pytestmark = pytest.mark.ranks

# Three buckets or so, whose ranges cut through some of the matrices.
OVERLAP = {"overlap_grad_reduce": True, "overlap_param_gather": True, "bucket_size": 1500}
OPENING = 74  # bytes: the norm, and the flags by which the ranks compare their options


def assert_equal(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def ours(**options):
    return lambda config, chunks: fused_optim.get_megatron_optimizer(config, chunks, **options)


@contextlib.contextmanager
def counting_bytes():
    """Counts the bytes that this rank gives to each kind of message, beneath torch's Python functions."""
    counts = collections.Counter()
    inputs = {"allreduce": 0, "send": 0, "broadcast": 0, "allgather": 1, "alltoall_base": 1}
    inputs |= dict.fromkeys(("_allgather_base", "all_gather_single", "allgather_into_tensor_coalesced"), 1)
    inputs |= dict.fromkeys(("all_gather_single_coalesced", "all_to_all_single"), 1)

    def counted(name):
        function = getattr(dist.ProcessGroup, name)

        def call(group, *args, **kwargs):
            given = args[inputs[name]]
            size = sum(tensor.nbytes for tensor in (given if isinstance(given, list) else [given]))
            counts["gather" if "gather" in name else name] += size * (group.size() > 1)
            return function(group, *args, **kwargs)

        return call

    names = [name for name in inputs if hasattr(dist.ProcessGroup, name)]
    with mock.patch.multiple(dist.ProcessGroup, **{name: counted(name) for name in names}):
        yield counts


def bytes_of_a_step(run):
    train(run, range(2))
    backward(run[0], 2)
    with counting_bytes() as counts:
        run[1].step()
    return +counts


@pytest.mark.parametrize("layout", ["zero", "tp+zero", "ep+zero"])
def test_adamw_gathers_no_more_than_megatrons_and_moves_no_gradient(layout):
    theirs, own = (bytes_of_a_step(start(layout, build, dtype=torch.bfloat16)) for build in (None, ours()))
    assert 1000 < own["gather"] <= theirs["gather"]
    assert own.total() - own["gather"] == OPENING


def test_muon_sends_only_the_matrices_that_a_range_cuts():
    run = start("zero", dtype=torch.bfloat16, **MUON)
    (buffer,) = run[0].buffers
    counts, share = bytes_of_a_step(run), buffer.grad_data.nbytes / dist.get_world_size()
    assert counts["gather"] == buffer.param_data.nbytes / dist.get_world_size()
    assert 0 < counts["send"] < share


@needs_0_21
def test_muon_sends_only_the_weights_under_the_layer_wise_layout():
    run = start("zero", wrapping={"layer_wise": "padded"}, dtype=torch.bfloat16, **MUON)
    counts = bytes_of_a_step(run)
    assert counts["gather"] == sum(one.param_data.nbytes for one in run[0].buffers) / dist.get_world_size()
    assert counts.total() - counts["gather"] == OPENING


@pytest.mark.parametrize("options", [{}, MUON], ids=["adamw", "muon"])
@pytest.mark.parametrize("layout", ["zero", "tp+zero", "pp+zero", "ep+zero"])
def test_the_gather_overlaps_the_forward_pass(layout, options):
    expected = train(start("moe" if "ep" in layout else "dp", **options), range(4))
    run = start(layout, wrapping=OVERLAP, overlap_param_gather=True, **options)
    assert_close(train(run, range(4)), expected)
    if layout != "tp+zero":  # whose step gathers any matrix that its tensor-parallel ranks both hold
        backward(run[0], 4)
        with counting_bytes() as counts:
            run[1].step()
        assert not counts["gather"]


@needs_0_21
@pytest.mark.parametrize("layout", ["zero", "tp+zero", "ep+zero"])
def test_muon_follows_the_unsharded_run_under_the_layer_wise_layout(layout):
    expected = train(start("moe" if "ep" in layout else "dp", **MUON), range(3))
    options = MUON | {"use_layer_wise_distributed_optimizer": True, "overlap_param_gather": True}
    assert_close(
        train(start(layout, wrapping=OVERLAP | {"layer_wise": "padded"}, **options), range(3)), expected
    )


def test_two_instances_of_the_distributed_optimizer_follow_the_unsharded_run():
    for options in ({}, MUON):
        run = start("zero", wrapping={"num_distributed_optimizer_instances": 2}, **options)
        result = train(run, range(3))
        assert_close(result, train(start("dp", **options), range(3)))


@pytest.mark.parametrize(
    "options",
    [
        {"rules": [{"pattern": "linear_", "algorithm": "normuon"}]},
        {"hyperball": True},
        {"ema_decay": 0.5},
        {"other_algorithm": "ademamix"},
    ],
    ids=["normuon", "hyperball", "ema", "ademamix"],
)
def test_other_options_follow_the_unsharded_run(options):
    results = []
    for layout, wrapping in (("dp", {}), ("zero", OVERLAP)):
        run = start(layout, ours(track_norms=True, **options), wrapping=wrapping, **MUON)
        results.append(
            [train(run, range(3)), {name: tuple(one) for name, one in run[1].optimizer.norms().items()}]
        )
        if "ema_decay" in options:
            with run[1].optimizer.averaged():
                results[-1].append(gather(run[0].module))
    assert_close(*results)


def test_copies_of_a_weight_round_alike():
    for layout in ("tp+zero", "pp+zero"):
        run = start(layout, ours(master_weights=None, state_dtype=torch.bfloat16), dtype=torch.bfloat16)
        before = gather(run[0].module)
        _, after = train(run, range(3))  # which compares the copies
        assert not any(torch.equal(before[name], after[name]) for name in before)


def test_a_change_that_the_ranges_would_miss_raises():
    chunk, optimizer, _ = start("zero")
    backward(chunk, 0)
    optimizer.param_groups[0]["ema_decay"] = 0.9
    with pytest.raises(RuntimeError, match="before this one had its current options"):
        optimizer.step()
    del optimizer.param_groups[0]["ema_decay"]
    weight = chunk.module.decoder.final_layernorm.weight
    weight.data = weight.data.clone()
    with pytest.raises(RuntimeError, match=r"final_layernorm\.weight is no longer in Megatron's buffer"):
        optimizer.step()


def without_ranges(config, chunks):
    """Builds what earlier releases did, whose state is that of our ZeRO-1."""
    with mock.patch("fused_optim.integrations.megatron.Ranges.of", return_value=None):
        return fused_optim.get_megatron_optimizer(config, chunks)


def resumed_from_each_ranks_file(first, second):
    second[0].module.load_state_dict(first[0].module.state_dict())
    second[1].load_state_dict(through_a_file(first[1].state_dict()))
    second[2].load_state_dict(first[2].state_dict())
    return second


@pytest.mark.parametrize("options", [{}, MUON], ids=["adamw", "muon"])
@pytest.mark.parametrize("layout", ["tp+zero", "ep+zero"])
def test_each_ranks_own_file_resumes(layout, options):
    for build, compare in ((ours(), assert_equal), (without_ranges, assert_close)):
        train(first := start(layout, build, **options), range(2))
        second = resumed_from_each_ranks_file(first, start(layout, **options))
        compare(train(second, range(2, 4)), train(first, range(2, 4)))


def test_a_file_of_other_ranges_raises():
    train(first := start("zero"), range(1))
    with pytest.raises(ValueError, match="Give each rank the file that it saved and keep"):
        resumed_from_each_ranks_file(first, start("zero", wrapping=OVERLAP))


@pytest.mark.parametrize(
    ("layout", "dtype", "form"),
    [
        ("tp", torch.float32, None),
        ("tp+pp", torch.bfloat16, None),
        ("tp+zero", torch.bfloat16, "dp_reshardable"),
        ("ep+zero", torch.float32, "dp_reshardable"),
        # Megatron 0.16 cannot read this form itself without Transformer Engine.
        pytest.param("ep+zero", torch.float32, "fully_reshardable", marks=needs_0_21),
        ("zero", torch.float16, "dp_reshardable"),
    ],
)
def test_a_run_of_megatrons_adam_goes_on_under_ours(layout, dtype, form):
    options = {"dtype": dtype, "initial_loss_scale": 64, "loss_scale_window": 2}
    first = start(layout, None, **options)
    from megatron.core import dist_checkpointing

    metadata = {"distrib_optim_sharding_type": form} if form else {}
    train(first, range(3))
    with shared_folder() as folder:
        dist_checkpointing.save(checkpoint(first, metadata=metadata), folder)
        expected = train(first, [3])
        second = start(layout, ours(resumes_megatrons_adam=True), **options)
        loaded = dist_checkpointing.load(checkpoint(second, is_loading=True, metadata=metadata), folder)
    for part, key in zip((second[0].module, *second[1:]), ("model", "optimizer", "scheduler")):
        part.load_state_dict(loaded[key])
    assert_close(train(second, [3]), expected)
    assert second[1].get_loss_scale() == first[1].get_loss_scale()
    assert "moments" in checkpoint(second, is_loading=True)["optimizer"]


@pytest.mark.parametrize(
    ("is_megatrons", "advice"), [(True, "resumes_megatrons_adam=True"), (False, "Leave")]
)
def test_the_other_kind_of_checkpoint_names_the_argument(is_megatrons, advice):
    train(first := start("dp", None if is_megatrons else ours()), range(1))
    second = start("dp", ours(resumes_megatrons_adam=not is_megatrons))
    from megatron.core import dist_checkpointing

    with shared_folder() as folder:
        dist_checkpointing.save(checkpoint(first), folder)
        loaded = dist_checkpointing.load(checkpoint(second, is_loading=True), folder)
    with pytest.raises(ValueError, match=advice):
        second[1].load_state_dict(loaded["optimizer"])


def test_betas_that_differ_from_those_of_megatrons_checkpoint_are_named():
    train(first := start("dp", None, adam_beta2=0.9), range(1))
    second = start("dp", ours(resumes_megatrons_adam=True), adam_beta2=0.5)
    from megatron.core import dist_checkpointing

    with shared_folder() as folder:
        dist_checkpointing.save(checkpoint(first), folder)
        loaded = dist_checkpointing.load(checkpoint(second, is_loading=True), folder)
    with pytest.warns(UserWarning, match=r"saved with betas=\(0.9, 0.9\), but"):
        second[1].load_state_dict(loaded["optimizer"])
