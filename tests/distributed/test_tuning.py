"""Ranks whose timers disagree must still choose one method."""

import json
import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

pytest.importorskip("triton")

from fused_optim import Muon
from fused_optim.tuning import modes
from tests.support.ranks import device
from tests.support.targets import Target
from tests.support.timers import favouring, new_process

pytestmark = pytest.mark.ranks

METHODS = ["on-chip", "gram/blas/blas", "plain/blas/blas", "gram/tile64/blas"]


def own_favourite():
    return favouring(METHODS[dist.get_rank() % len(METHODS)])


def step(columns):
    """As under DDP, the optimizer is told of no group. Each test has its own shape."""
    torch.manual_seed(0)
    param = Target("triton", device()).param(16, columns)
    with mock.patch.object(modes, "_STORE_PREFIX", f"test/{columns}/"):  # the store outlives a test
        Muon([param], backend="triton").step()
    return param.detach()


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def test_replicas_get_the_same_bits_and_each_rank_caches_the_agreed_choice():
    with tempfile.TemporaryDirectory() as folder:
        with new_process(folder, own_favourite()) as (_, used):
            weights = step(48).cpu()
        assert gathered(used) == [used] * dist.get_world_size()
        assert all(torch.equal(weights, other) for other in gathered(weights))
        (file,) = Path(folder).glob("*/*")
        assert [json.loads(file.read_text())["method"]] == used


def test_a_rank_waits_for_no_other():
    with tempfile.TemporaryDirectory() as folder, new_process(folder, own_favourite()) as (_, used):
        for rank in (2, 1):
            if dist.get_rank() == rank:
                step(64)
            dist.barrier()
    assert used == [METHODS[2]] * (dist.get_rank() in (1, 2))


def test_all_ranks_may_pin_what_they_have_chosen():
    with tempfile.TemporaryDirectory() as folder, new_process(folder, own_favourite()) as (_, used):
        step(80)
        os.environ["FUSED_OPTIM_TUNING"] = "pinned"
        step(80)
    assert used[0] == used[1]


@pytest.mark.parametrize(("mode", "columns"), [("off", 96), ("deterministic", 112)])
def test_a_rank_in_another_mode_is_refused(mode, columns):
    is_odd = dist.get_rank() == 1
    with (
        tempfile.TemporaryDirectory() as folder,
        new_process(folder, own_favourite(), "off" if is_odd and mode == "off" else "on"),
        mock.patch.object(
            torch, "are_deterministic_algorithms_enabled", return_value=is_odd and mode != "off"
        ),
    ):
        if not is_odd:
            step(columns)
        dist.barrier()
        if is_odd:
            with pytest.raises(RuntimeError, match="Tuning is 'off' here, but 'on' on another rank"):
                step(columns)
