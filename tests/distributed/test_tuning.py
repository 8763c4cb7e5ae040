"""Ranks whose timers disagree must still choose one method."""

import json
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

pytest.importorskip("triton")

from fused_optim import Muon, tuning
from tests.support.ranks import device
from tests.support.targets import Target
from tests.support.timers import favouring, new_process

METHODS = ["on-chip", "gram/blas/blas", "plain/blas/blas", "gram/tile64/blas"]


def own_favourite():
    return favouring(METHODS[dist.get_rank() % len(METHODS)])


def step(columns):
    """As under DDP, the optimizer is told of no group. Each test has its own shape."""
    torch.manual_seed(0)
    param = Target("triton", device()).param(16, columns)
    with mock.patch.object(tuning, "_STORE_PREFIX", f"test/{columns}/"):  # the store outlives a test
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


def test_ranks_in_different_modes_are_refused():
    with tempfile.TemporaryDirectory() as folder:
        with new_process(folder, own_favourite()):
            step(80)
        with (
            new_process(folder, None, "off"),
            pytest.raises(RuntimeError, match="FUSED_OPTIM_TUNING is 'off' here, but was 'on' on a rank"),
        ):
            step(80)
