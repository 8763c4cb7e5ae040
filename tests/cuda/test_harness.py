"""A test on the fake CUDA fails for a violation or an unpaired message, whatever it asserts itself."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from fused_optim import AdamW
from tests.cuda.models import layers, with_gradients

pytestmark = pytest.mark.slow


def wait_in_a_capture():
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.cuda.synchronize()


def reduce_other_sizes():
    dist.all_reduce(torch.empty(1 + dist.get_rank(), device="cuda"))


def test_a_violation_fails_a_test(fake_cuda_pools):
    with pytest.raises(AssertionError, match="cudaDeviceSynchronize during a capture"):
        fake_cuda_pools.run_test(wait_in_a_capture, {})


def test_an_unpaired_message_fails_a_test(fake_cuda_pools):
    with pytest.raises(AssertionError, match="rank 0 has the collectives"):
        fake_cuda_pools.run_test(reduce_other_sizes, {}, ranks=2)


@pytest.mark.fake_cuda(ranks=2)
def test_stale_memory_does_not_make_replicas_differ():
    optimizer = AdamW(with_gradients(layers(1)), process_group=dist.group.WORLD)
    stale = torch.full((8,), 1.0 + dist.get_rank()).cuda()
    with mock.patch.object(torch.Tensor, "take", return_value=stale) as take:
        optimizer.step()
    assert take.called
