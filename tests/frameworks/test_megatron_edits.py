"""What reads or edits whole weights and moments, while Megatron's ranges divide them."""

import pytest
import torch
import torch.distributed as dist

from tests.frameworks.megatron_on_cpu import gather
from tests.frameworks.test_megatron import MUON, start, train
from tests.frameworks.test_megatron_ranges import OVERLAP, assert_equal, ours, without_ranges

pytestmark = [pytest.mark.ranks, pytest.mark.parametrize("options", [{}, MUON], ids=["adamw", "muon"])]


def test_qk_clip_scales_the_masters_and_every_ranks_weights(options):
    results = []
    for build in (ours(), without_ranges):
        run = chunk, optimizer, _ = start("tp+zero", build, dtype=torch.bfloat16, wrapping=OVERLAP, **options)
        before = gather(chunk.module)
        layers = {layer.self_attention: torch.tensor([400.0, 1.0]) for layer in chunk.module.decoder.layers}
        optimizer.optimizer.qk_clip_(layers, 100.0)
        for param in chunk.parameters():
            optimizer.optimizer.scale_weight_(param, 0.5)
        after = gather(chunk.module)
        assert not any(torch.equal(before[name], after[name]) for name in before)
        results.append((after, train(run, range(1))[1]))
    assert_equal(*results)


def test_consolidating_gives_one_rank_the_whole_state(options):
    states = []
    for build in (ours(), without_ranges):
        run = start("zero", build, **options)
        train(run, range(1))
        run[1].optimizer.consolidate_state_dict()
        states.append(run[1].optimizer.state_dict()["state"])
    if dist.get_rank() == 0:
        torch.testing.assert_close(*states)
