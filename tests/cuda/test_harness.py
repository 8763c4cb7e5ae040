"""A test on the fake CUDA fails for a violation or an unpaired message, whatever it asserts itself."""

import pytest
import torch
import torch.distributed as dist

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
