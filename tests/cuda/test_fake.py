"""The fake CUDA reports each mistake that the other tests rely on it to report."""

import pytest
import torch
import torch.distributed as dist

from tests.cuda import fake
from tests.cuda.fake.records import Launch, Message, Operation, Wait, unpaired

pytestmark = pytest.mark.fake_cuda

WAITS = {
    "item": lambda tensor: tensor[0].item(),
    "cpu": lambda tensor: tensor.cpu(),
    "upload": lambda tensor: tensor.copy_(torch.ones(4)),
    "pageable": lambda tensor: torch.empty(4).copy_(tensor, non_blocking=True),
    "stream": lambda tensor: torch.cuda.current_stream().synchronize(),
    "event": lambda tensor: torch.cuda.current_stream().record_event().synchronize(),
    "device": lambda tensor: torch.cuda.synchronize(),
}


@pytest.mark.parametrize("way", WAITS)
def test_a_wait_is_reported(way):
    tensor = torch.ones(4, device="cuda")
    with fake.recording() as quiet:
        tensor.add_(1).to("cpu", non_blocking=True)
    with fake.recording() as waiting:
        WAITS[way](tensor)
    assert quiet.of(Launch)
    assert not quiet.of(Wait)
    assert waiting.of(Wait)


def test_streams_are_ordered_only_by_events_and_waits():
    tensor, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    with fake.recording() as log:
        tensor.add_(1)
        with torch.cuda.stream(side):
            tensor.add_(1)
            side.wait_stream(torch.cuda.default_stream())
            tensor.add_(1)
        tensor.add_(1)
        side.synchronize()
        tensor.add_(1)
    first, racing, after_event, before_wait, after_wait = log.of(Operation)
    assert not first.precedes(racing)
    assert first.precedes(after_event)
    assert not after_event.precedes(before_wait)
    assert after_event.precedes(after_wait)
    assert not after_wait.precedes(first)


def test_on_a_busy_device_a_copy_lands_only_when_its_own_stream_is_waited_for():
    source, pinned, side = torch.ones(4).cuda(), torch.zeros(4).pin_memory(), torch.cuda.Stream()
    with fake.busy():
        with torch.cuda.stream(side):
            pinned.copy_(source, non_blocking=True)
        event = side.record_event()
        torch.cuda.current_stream().synchronize()
        assert (pinned.sum(), event.query()) == (0, False)
        side.synchronize()
        assert (pinned.sum(), event.query()) == (4, True)


def test_what_a_capture_forbids_is_reported():
    tensor, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    event = side.record_event()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        tensor.add_(1)
        assert not fake.take_violations()
        event.query()
        origin = torch.cuda.current_stream()
        with torch.cuda.stream(side):
            tensor.add_(1)
            side.wait_stream(origin)
            tensor.add_(1)
    query, outside, unjoined = fake.take_violations()
    assert "cudaEventQuery" in query
    assert "outside the graph" in outside
    assert "unjoined" in unjoined


@pytest.mark.fake_cuda(devices=4)
def test_a_pointer_a_stream_and_a_kernel_of_another_device_are_reported():
    from tests.cuda.fake.toy_kernel import clear  # here, since Triton may be missing

    near, far = torch.ones(1, device="cuda:0"), torch.ones(1, device="cuda:1")
    compiled = clear[(1,)](near)
    assert not fake.take_violations()
    clear[(1,)](far)
    assert fake.take_violations() == ["an argument of a Triton kernel is not on device 0"]
    compiled[(1, 1, 1)](near, stream=torch.cuda.Stream(1).cuda_stream)
    assert fake.take_violations() == ["clear is on a stream of another device than the current one"]
    with torch.cuda.device(1):
        compiled[(1, 1, 1)](far)
    assert fake.take_violations() == ["clear was loaded on another device"]
    assert {0, 1} <= set(fake.contexts())


def test_the_peak_is_that_of_torchs_allocator():
    assert fake.peak_of(lambda: torch.empty(2**30, device="cuda").neg()) == 2 * 4 * 2**30


def exchange(sent, received):
    dist.all_to_all_single(
        torch.empty(sum(received), device="cuda"), torch.empty(sum(sent), device="cuda"), received, sent
    )


def reduce(size):
    dist.all_reduce(torch.empty(size, device="cuda"))


MISMATCHES = {
    "none": (lambda rank: exchange([1, 2] if rank else [3, 4], [4, 2] if rank else [3, 1]), None),
    "a receive of another size": (lambda rank: exchange([1, 2], [1, 2]), "sends"),
    "a collective of another size": (lambda rank: reduce(1 + rank), "collectives"),
    "a collective of one rank": (lambda rank: rank and reduce(1), "collectives"),
}


@pytest.mark.fake_cuda(ranks=2)
@pytest.mark.parametrize("mismatch", MISMATCHES)
def test_an_unpaired_message_is_reported(mismatch):
    communicate, expected = MISMATCHES[mismatch]
    reduce(1)  # both ranks must make the communicator
    communicate(dist.get_rank())
    both = [None, None]
    dist.all_gather_object(both, fake.whole_log().of(Message), group=dist.new_group(backend="gloo"))
    fake.whole_log().clear()
    problems = unpaired(both[0] + both[1])
    assert bool(problems) == bool(expected)
    assert all(expected in problem for problem in problems)
