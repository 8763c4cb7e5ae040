"""What keeps a step on NCCL from hanging, or from waiting for the GPU, as far as CPUs can show it."""

import contextlib
import datetime
import os
import re
import time
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.overrides import TorchFunctionMode

from fused_optim import AdamW, clip_grad_norm_
from fused_optim.common import torch_private
from fused_optim.distributed import host_group, rank_group
from fused_optim.distributed.rank_group import RankGroup
from tests.support.layouts import start
from tests.support.ranks import device

pytestmark = pytest.mark.ranks


def without_a_cpu_backend(**options):
    """Like a plain "nccl" group, it refuses a tensor on the CPU."""
    return dist.new_group(backend="cuda:gloo", **options)


def weight(value):
    param = nn.Parameter(torch.ones(4))
    param.grad = torch.full((4,), value)
    return param


def assert_clips_and_fails_together(group):
    size, own = dist.get_world_size(), weight(float(dist.get_rank()))
    options = {"process_group": group, "replicas": {own: 1}}
    optimizer = AdamW([own, weight(1.0)], max_grad_norm=1.0, **options)
    norm = (4 + 4 * sum(rank**2 for rank in range(size))) ** 0.5
    for _ in range(2):
        optimizer.step()
        assert optimizer.grad_norm.item() == pytest.approx(norm)
    assert clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0, **options).item() == pytest.approx(norm)
    optimizer.param_groups[0]["lr"] = -1.0 if dist.get_rank() == 1 else 0.1
    with pytest.raises((RuntimeError, ValueError), match="lr must be"):
        optimizer.step()


def test_hosts_agree_without_a_backend_for_the_cpu():
    group = without_a_cpu_backend()
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1), group=group)
    with mock.patch.object(dist, "ProcessGroupGloo", wraps=dist.ProcessGroupGloo) as making:
        assert_clips_and_fails_together(group)
    assert [call.args[2] for call in making.call_args_list] == [1, dist.get_world_size()]  # and never again


def test_a_store_that_an_earlier_group_has_used_serves_again():
    group = without_a_cpu_backend()
    for _ in range(2):
        assert RankGroup(group).any_of([dist.get_rank() == 1]) == [True]
        del host_group._made[group]


@pytest.mark.parametrize("early", [0, 1])
def test_a_store_serves_again_after_an_attempt_that_only_one_rank_reached(early):
    """torchrun keeps its store when it restarts the ranks."""
    group, moment = without_a_cpu_backend(), datetime.timedelta(seconds=0.1)
    with mock.patch.object(host_group, "_CONNECT_TIMEOUT", moment):
        if dist.get_rank() == early:
            with (
                mock.patch.object(torch_private, "timeout_of", return_value=moment),
                pytest.raises(RuntimeError, match=r"(?i)time"),
            ):
                host_group.host_group(group)
    dist.barrier()
    with mock.patch.object(torch_private, "timeout_of", return_value=datetime.timedelta(seconds=20)):
        assert RankGroup(group).any_of([dist.get_rank() == 1, False]) == [True, False]


def test_a_late_rank_gets_the_groups_own_timeout():
    group = without_a_cpu_backend(timeout=datetime.timedelta(seconds=100))
    with mock.patch.object(host_group, "_CONNECT_TIMEOUT", datetime.timedelta(seconds=2)):
        for _ in range(2):  # before they connect, and after
            time.sleep(2.5 if dist.get_rank() == 1 else 0)
            assert RankGroup(group).any_of([dist.get_rank() == 1, False]) == [True, False]


@contextlib.contextmanager
def unreachable():
    def connect(store, rank, size, timeout, real=dist.ProcessGroupGloo):
        if size > 1:
            raise RuntimeError("no route")
        return real(store, rank, size, timeout)

    with mock.patch.object(dist, "ProcessGroupGloo", connect):
        yield


@pytest.mark.parametrize("fault", ["no interface", "no route"])
def test_if_one_rank_cannot_join_gloo_all_do_without_and_warn_once(fault):
    group = without_a_cpu_backend()
    broken = (
        unreachable() if fault == "no route" else mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="absent")
    )
    with (
        broken if dist.get_rank() == 2 else contextlib.nullcontext(),
        mock.patch.object(host_group, "_CONNECT_TIMEOUT", datetime.timedelta(seconds=2)),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        assert [host_group.host_group(group) for _ in range(2)] == [None, None]
    (warning,) = caught
    assert "Each step will wait for the GPU" in str(warning.message)
    assert "Rank 2 got RuntimeError" in str(warning.message)


def test_without_gloo_the_hosts_messages_go_by_the_ranks_device():
    with (
        mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"),
        mock.patch.object(rank_group, "host_group", return_value=None),
        mock.patch.object(RankGroup, "_accelerator", return_value=device()) as asked,
    ):
        assert_clips_and_fails_together(dist.group.WORLD)
    assert asked.called


@pytest.mark.parametrize(
    ("params", "bound", "used", "expected"),
    [(["cpu", "cuda:3"], 2, [1], 3), (["cpu"], 2, [1], 2), ([], None, [1], 1), ([], None, [], 0)],
)
def test_the_current_gpu_is_the_last_choice(params, bound, used, expected):
    """It is 0 on every rank of a program that never calls `set_device`."""
    cuda = SimpleNamespace(
        current_device=lambda: 0, device_count=lambda: 4, memory_reserved=used.__contains__
    )
    with bound_to(bound), mock.patch.object(torch, "get_device_module", return_value=cuda):
        with mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"):
            ranks = RankGroup(dist.group.WORLD, map(torch.device, params))
        assert ranks._accelerator() == torch.device("cuda", expected)


def test_a_rank_without_parameters_adds_up_where_the_others_do():
    """The meta device stands for the GPUs."""
    group, gpu, reduce = dist.new_group(backend="gloo"), torch.device("meta"), dist.all_reduce
    with mock.patch.object(dist, "get_backend_config", return_value="cpu:gloo,meta:nccl"):
        ranks = RankGroup(group)
    with (
        mock.patch.object(RankGroup, "_accelerator", return_value=gpu),
        mock.patch.object(dist, "all_reduce", lambda tensor, *rest: tensor.is_meta or reduce(tensor, *rest)),
    ):
        assert ranks.sum(torch.ones(())).item() == dist.get_world_size()
        ranks.start_over()
        assert ranks.sum(torch.ones((), device=gpu if dist.get_rank() else "cpu")).is_meta


@contextlib.contextmanager
def bound_to(index):
    """As `init_process_group(device_id=...)` leaves the default group."""
    world = dist.group.WORLD
    before, world.bound_device_id = (
        world.bound_device_id,
        None if index is None else torch.device("cuda", index),
    )
    try:
        yield
    finally:
        world.bound_device_id = before


def test_a_new_team_needs_only_its_members_and_leaves_later_groups_alone():
    rank, members = dist.get_rank(), [0, 1, 3]
    dist.new_group([0])  # so that the members are in different numbers of groups
    if rank in members:
        splitting = mock.patch.object(dist.distributed_c10d, "_get_split_source", side_effect=AssertionError)
        with bound_to(rank), splitting:
            ranks = RankGroup.of_ranks(members)
            assert dist.group.WORLD.bound_device_id == torch.device("cuda", rank)
        assert ranks.all_gather_objects("x" * 100 * rank) == ["x" * 100 * member for member in members]
        assert ranks.all_reduce(torch.tensor(rank, device=device())).item() == sum(members)
        assert RankGroup.of_ranks(members).group is ranks.group
    assert RankGroup(dist.new_group()).all_gather_objects(rank) == list(range(dist.get_world_size()))


class HostReads(TorchFunctionMode):
    """Notes each call that would make the host wait, were its tensor on a GPU."""

    _NAMES = re.compile("__(bool|float|index|int)__|allclose|cpu|equal|item|nonzero|numpy|tolist|unique")

    def __init__(self):
        super().__init__()
        self.reads = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if self._NAMES.fullmatch(function.__name__):
            self.reads.append((function.__name__, args[0].dtype, args[0].device.type))
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("layout", ["zero1", "hsdp", "sequence", "ep+fsdp1", "pp+fsdp+tp"])
def test_a_steady_step_reads_nothing_but_the_roll_call_and_a_cpus_skip_count(layout):
    run = start(layout, torch.float32)
    optimizer = run.optimizer("muon", skip_nonfinite=True)
    run.train(optimizer, [0])
    run.backward(1)
    with HostReads() as host:
        optimizer.step()
    children = len(getattr(optimizer, "optimizers_dict", [optimizer]))
    # Stages that share a norm also ask each other for errors, so that none waits for one that has raised.
    roll_calls = [("tolist", torch.uint8, "cpu")] * (children + layout.startswith("pp"))
    # A GPU's count comes by a copy that nothing waits for, as tests/cuda/test_skips.py shows.
    skip_count = [("tolist", torch.float64, "cpu")] if device().type == "cpu" else []
    assert host.reads == roll_calls + skip_count, host.reads
